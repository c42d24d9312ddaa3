"""Sampling through Tinker's SDK, against PEFT in float64."""

import threading

import pytest
import tinker
import torch
from tinker import types

from burnish.sampling import LocalEngine
from burnish.server.tinker import samplers, sessions
from burnish.server.tinker.worker import TinkerWorker
from tests.helpers import reference, tiny
from tests.helpers.job_servers import wait_until
from tests.helpers.tinker_clients import new_client, plain_copy, plain_table, train

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")]

PROMPT = [1, 9, 20, 7, 33, 8]


def sample(sampler, count=1, options=None, **params):
    params = types.SamplingParams(**{"max_tokens": 6, "seed": 0, "stop": []} | params)
    return sampler.sample(types.ModelInput.from_ints(PROMPT), count, params, **options or {})


def plain_logprobs(model, tokens, temperature=1.0):
    return reference.logprobs(model, [(PROMPT, tokens)], temperature)[0].tolist()


def assert_from(model, future, temperature=1.0):
    for each in future.result().sequences:
        expected = plain_logprobs(model, each.tokens, temperature)
        assert each.logprobs == pytest.approx(expected, abs=1e-4)


def assert_top_k(found, table, k):
    assert [[token for token, _ in row] for row in found] == table.topk(k).indices.tolist()
    values = torch.tensor([[value for _, value in row] for row in found])
    torch.testing.assert_close(values, table.topk(k).values.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["tiny", "experts"])
def test_every_log_probability_is_the_plain_one(server, service, name, tmp_path):
    train(client := new_client(service, name))
    base = reference.plain_model(server.service.settings.models[name])
    assert_from(base, sample(service.create_sampling_client(base_model=name).result()))
    model = plain_copy(server, client, tmp_path, base)
    sampler = client.save_weights_and_get_sampling_client().result()
    path = client.save_weights_for_sampler("named").result().path
    state = client.save_state("state").result().path
    train(client)  # A snapshot keeps its weights.
    for each in (path, state):
        assert_from(model, sample(service.create_sampling_client(each).result()))

    wanted = torch.tensor([[4, -1], [-1, -1], [5, 6], [-1, 7], [-1, -1]])
    options = {"include_prompt_logprobs": True, "topk_prompt_logprobs": 3}
    more = {
        "topk_sample_logprobs": 2,
        "target_prompt_logprobs": types.TensorData.from_torch(wanted),
    }
    assert_from(model, future := sample(sampler, 3, options | more, temperature=0.7), 0.7)
    result, table = future.result(), plain_table(model, PROMPT)[:-1]
    expected = [None, *table[range(5), PROMPT[1:]].tolist()]
    assert result.prompt_logprobs == pytest.approx(expected, abs=1e-4)
    assert_top_k(result.topk_prompt_logprobs[1:], table, 3)
    others = (table.gather(1, wanted.clamp(0)) * (wanted >= 0)).float()
    torch.testing.assert_close(result.target_prompt_logprobs.to_torch(), others, atol=1e-4, rtol=0)
    assert len({tuple(each.tokens) for each in result.sequences}) == 3
    for each in result.sequences:
        assert_top_k(each.topk_logprobs, plain_table(model, PROMPT + each.tokens, 0.7)[5:-1], 2)

    sparse = types.TensorData([5, 7], "int64", [5, 2], [0, 0, 0, 1, 2, 2], [0, 1])
    more = {"prompt_logprobs_last_n": 2, "target_prompt_logprobs": sparse}
    result = sample(sampler, 1, options | more).result()
    assert result.prompt_logprobs == pytest.approx([None] * 4 + expected[4:], abs=1e-4)
    assert result.topk_prompt_logprobs[:4] == [None] * 4
    assert result.target_prompt_logprobs.data == pytest.approx(
        others[[2, 3], [0, 1]].tolist(), abs=1e-4
    )
    scored = sampler.compute_logprobs(types.ModelInput.from_ints(PROMPT)).result()
    assert scored == pytest.approx(expected, abs=1e-4)
    assert sampler.compute_logprobs(types.ModelInput.from_ints([5])).result() == [None]


def test_stops_and_limits(service):
    sampler = service.create_sampling_client(base_model="tiny").result()

    def one(**params):
        return sample(sampler, **{"max_tokens": 300} | params).result().sequences[0]

    whole = one()
    tokens, end = whole.tokens, whole.tokens.index(tiny.EOS) + 1
    assert (len(tokens), whole.stop_reason) == (300, "length") and end > 4
    assert one(stop=None, max_tokens=None).tokens == tokens[:end]
    assert one(stop=[tokens[2]]).tokens == tokens[: tokens.index(tokens[2]) + 1]
    stopped = one(stop=tiny.tokenizer().decode(tokens[2:4]))
    assert (stopped.tokens, stopped.stop_reason) == (tokens[:4], "stop")
    assert one(temperature=0, max_tokens=9).tokens == one(top_k=1, max_tokens=9).tokens
    with pytest.raises(tinker.RequestFailedError, match="context of 512"):
        one(max_tokens=512)
    with pytest.raises(tinker.APIStatusError, match="Use topk_prompt_logprobs"):
        sample(sampler, options={"prompt_alt_tokens_k": 2}).result()


def hold_engine(monkeypatch):
    """Let the engine run only while the event is set. The worker goes on taking calls."""
    running, step, batches = threading.Event(), LocalEngine.step, []

    def held(engine):
        if running.wait(0.01):
            step(engine)
            batches.append([(row.adapter, len(row.tokens)) for row in engine._running])

    monkeypatch.setattr(LocalEngine, "step", held)
    return running, batches


@pytest.mark.parametrize("ranks", [(1, 2, 5, 8), (16, 32, 16, 48)])  # The second suits a kernel.
def test_adapters_of_several_ranks_share_batches(server, service, tmp_path, monkeypatch, ranks):
    monkeypatch.setattr(samplers, "MAX_ADAPTERS", 3)
    clients = [new_client(service, rank=rank, seed=rank) for rank in ranks]
    for client in clients:
        train(client)
    models = [plain_copy(server, client, tmp_path) for client in clients]
    found = [client.save_weights_and_get_sampling_client().result() for client in clients]
    running, batches = hold_engine(monkeypatch)
    futures = [sample(sampler, 2) for sampler in found]
    wait_until(lambda: len(server.app.state.tinker.hosts["tiny"]._running) == 4)
    clients[0].save_state("after-the-samples").result()
    running.set()
    for model, future in zip(models, futures, strict=True):
        assert_from(model, future)
    assert max(len({adapter for adapter, _ in batch}) for batch in batches) == 3


def test_an_inflight_sampler_changes_weights_within_a_response(
    server, service, tmp_path, monkeypatch
):
    old = plain_copy(server, client := new_client(service), tmp_path)
    sampler = client.save_weights_and_get_sampling_client(kind="inflight").result()
    train(client)
    new, (running, batches) = plain_copy(server, client, tmp_path), hold_engine(monkeypatch)
    step, snapshot = LocalEngine.step, TinkerWorker.snapshot
    monkeypatch.setattr(
        LocalEngine, "step", lambda e: (step(e), len(batches) == 3 and running.clear())
    )
    running.set()
    future = sample(sampler, max_tokens=8)
    wait_until(lambda: len(batches) == 3)
    monkeypatch.setattr(TinkerWorker, "snapshot", lambda *given: (snapshot(*given), running.set()))
    client.save_weights_and_get_sampling_client(kind="inflight").result()
    (found,) = future.result().sequences
    expected = plain_logprobs(old, found.tokens)[:3] + plain_logprobs(new, found.tokens)[3:]
    assert len(found.tokens) == 8 and found.logprobs == pytest.approx(expected, abs=1e-4)
    assert_from(new, sample(sampler))


def test_the_least_recently_used_snapshot_is_dropped(service, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SNAPSHOTS", 2)
    save = new_client(service).save_weights_and_get_sampling_client
    first, second = save().result(), save().result()
    sample(first).result()
    save().result()
    sample(first).result()
    with pytest.raises(tinker.RequestFailedError, match="save_weights_for_sampler"):
        sample(second).result()


def test_an_empty_tensor_may_not_be_wider_than_a_full_one(service):
    sampler = service.create_sampling_client(base_model="tiny").result()
    wide = types.TensorData(data=[], dtype="int64", shape=[0, 2**23 + 1])
    with pytest.raises(tinker.RequestFailedError, match="Use fewer columns"):
        sample(sampler, options={"target_prompt_logprobs": wide}).result()


def test_a_response_that_has_ended_leaves_its_place_to_another_sample(service, monkeypatch):
    sampler = service.create_sampling_client(base_model="tiny").result()
    stops = [*range(0, 40, 8)]  # Some responses end soon, and others go on.
    running, batches = hold_engine(monkeypatch)
    waiting, add = [], samplers.Samplers.add
    monkeypatch.setattr(samplers.Samplers, "add", lambda *given: waiting.append(add(*given)))
    many = sample(sampler, 64, max_tokens=20, stop=stops)
    wait_until(lambda: len(waiting) == 1)
    single = sample(sampler, max_tokens=30)
    wait_until(lambda: len(waiting) == 2)
    running.set()
    longest = max(len(each.tokens) for each in many.result().sequences)
    single.result()
    assert longest > 5 and len(batches) < longest + 30

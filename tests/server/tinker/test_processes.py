"""Eight clients of a real `burnish serve`, which is then killed."""

from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import tinker
import torch
from tinker import types

from tests.helpers import reference, tiny
from tests.helpers.job_servers import live, wait_until
from tests.helpers.tinker_clients import (
    ADAM,
    KEYS,
    new_client,
    pointed_at,
    rest_for,
    service_for,
    supervised,
    train,
    weights_of,
)

pytestmark = pytest.mark.slow

OWNERS = [*KEYS] * 4


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its base has 100 MB, nearly all in the embedding, so that a copy would show."""
    folder = tmp_path_factory.mktemp("live")
    model = tiny.save_model(folder / "model", vocab_size=400_000)
    flags = "--tinker-precision", "fp32"
    with live(folder, model, *flags, keys=KEYS) as server, pointed_at(server.url):
        yield server


def worker_of(server):
    return max(server.descendants(), key=lambda process: process.create_time())


def run(number, service):
    client = new_client(service, rank=1 + number, seed=number, train_unembed=False)
    train(client, supervised(reference.random_pairs(number, 1, 3, 3)), steps=2)
    return client


def test_eight_clients_at_once_end_as_each_does_alone(server, tmp_path):
    alone = []
    for number, owner in enumerate(OWNERS):
        with service_for(owner) as service:
            alone.append(weights_of(server, run(number, service), tmp_path, owner))
    services, before = [*map(service_for, OWNERS)], worker_of(server).memory_info().rss
    with ThreadPoolExecutor(8) as threads:
        clients = [*threads.map(run, range(8), services)]
    assert worker_of(server).memory_info().rss - before < 50e6
    for client, owner, expected, service in zip(clients, OWNERS, alone, services, strict=True):
        assert torch.equal(weights_of(server, client, tmp_path, owner), expected)
        service.close("success").result()


def test_a_killed_server_keeps_its_checkpoints_and_leaves_no_client_waiting(server, tmp_path):
    client = run(0, service_for())
    expected, data = weights_of(server, client, tmp_path), supervised()
    saves = [client.save_state(f"save-{number}") for number in range(12)]
    later = [client.forward_backward(data, "cross_entropy") for _ in range(20)]
    acknowledged = [save.result().path for save in saves[:2]]
    worker = worker_of(server)
    server.kill()
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    server.start()
    failures = 0
    for future in (*saves[2:], *later, client.optim_step(ADAM)):
        try:
            acknowledged += filter(None, [getattr(future.result(timeout=120), "path", None)])
        except (tinker.RequestFailedError, tinker.NotFoundError):
            failures += 1
    assert failures
    client.holder.close()
    listed = rest_for().list_checkpoints(client.model_id).result().checkpoints
    states = {each.tinker_path for each in listed if each.checkpoint_type == "training"}
    assert states >= {*acknowledged}
    with service_for() as service:
        for path in states:
            resumed = service.create_training_client_from_state_with_optimizer(path).result()
            assert torch.equal(weights_of(server, resumed, tmp_path), expected)

        sampler = service.create_sampling_client(path).result()
        prompt = types.ModelInput.from_ints(tiny.tokenizer().encode("u:hi\na:"))
        greedy = types.SamplingParams(max_tokens=3, temperature=0)
        (sampled,) = sampler.sample(prompt, 1, greedy).result().sequences
        worker_of(server).kill()
        with pytest.raises(tinker.RequestFailedError, match="Go on from a checkpoint"):
            train(resumed)
    reply = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEYS["ada"]).chat.completions.create(
        model=path,
        messages=[{"role": "user", "content": "hi"}],
        max_tokens=3,
        temperature=0,
        logprobs=True,
    )
    chatted = [each.logprob for each in reply.choices[0].logprobs.content]
    assert chatted == pytest.approx(sampled.logprobs, abs=1e-4)

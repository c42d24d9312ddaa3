"""Training through Tinker's SDK, against PEFT in float64."""

import io
import itertools

import numpy as np
import pytest
import tinker
import torch
from tinker import types
from tinker.proto.request_conv import forward_backward_request_to_proto

from burnish.server.tinker import futures
from tests.helpers import reference, vision
from tests.helpers.tinker_clients import (
    ADAM,
    PAIRS,
    datum,
    new_client,
    plain_copy,
    plain_table,
    supervised,
    train,
    weights_at,
    weights_of,
)

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")]

BOUNDS = {"clip_low_threshold": 0.9, "clip_high_threshold": 1.1}


def clipped(ratio, advantage, low, high):
    return -torch.where(advantage > 0, ratio.clamp(max=high), ratio.clamp(min=low)) * advantage


def gspo(p, q, a, sampled):
    return clipped((p - q)[sampled].mean().exp(), a, 0.9, 1.1)


LOSSES = [
    ("cross_entropy", None, lambda p, q, a, _: -a * p),
    ("importance_sampling", None, lambda p, q, a, _: -(p - q).exp() * a),
    ("ppo", None, lambda p, q, a, _: clipped((p - q).exp(), a, 0.8, 1.2)),
    ("ppo", BOUNDS, lambda p, q, a, _: clipped((p - q).exp(), a, 0.9, 1.1)),
    ("cispo", BOUNDS, lambda p, q, a, _: -(p - q).exp().clamp(0.9, 1.1).detach() * a * p),
    ("dro", {"beta": 0.3}, lambda p, q, a, _: -(a * p - 0.15 * (p - q) ** 2)),
    ("gspo", BOUNDS, gspo),
]


def gradient_of_step(server, client, model, folder):
    """With no momentum and a huge epsilon, a step moves the weights by minus their gradient."""
    adam = types.AdamParams(learning_rate=1e9, beta1=0, beta2=0, eps=1e9)
    client.optim_step(adam).result()
    after = dict(plain_copy(server, client, folder).named_parameters())
    trained = (item for item in model.named_parameters() if item[1].requires_grad)
    return {f"model.{name}": (weight - after[name]).detach() for name, weight in trained}


@pytest.fixture
def client(service):
    train(client := new_client(service))  # So that both factors have a gradient.
    return client


@pytest.mark.parametrize(("name", "config", "formula"), LOSSES)
def test_a_loss_and_its_gradient_are_the_plain_ones(
    server, client, tmp_path, name, config, formula
):
    model, rng = plain_copy(server, client, tmp_path), np.random.default_rng(0)
    data, expected, total = [], [], 0
    for prompt, response in PAIRS:
        tokens = [*prompt, *response]
        p = plain_table(model, tokens[:-1])[range(len(tokens) - 1), tokens[1:]]
        sampled = np.arange(len(p)) >= len(prompt) - 1
        q = np.float32(sampled * (p.detach().numpy() + rng.normal(0, 0.3, len(p))))
        a = np.float32(sampled * rng.normal())
        inputs = {"weights": a} if name == "cross_entropy" else {"logprobs": q, "advantages": a}
        inputs |= {"sequence_ratio_mask": np.float32(sampled)} if name == "gspo" else {}
        data.append(datum(tokens[:-1], target_tokens=tokens[1:], **inputs))
        expected.append(p.detach().float())
        total += formula(p, torch.tensor(q), torch.tensor(a), torch.tensor(sampled)).sum()
    total.backward()
    for verb in (client.forward, client.forward_backward):
        result = verb(data, name, config).result()
        found = [each["logprobs"].to_torch() for each in result.loss_fn_outputs]
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        assert result.metrics["loss:sum"] == pytest.approx(total.item(), rel=1e-4)
    ours = gradient_of_step(server, client, model, tmp_path)
    reference.assert_gradients_close(ours, reference.gradients_of(model))


def test_a_custom_loss_and_sparse_top_k_targets_add_their_gradients(server, client, tmp_path):
    model, tokens = plain_copy(server, client, tmp_path), [5, 9, 7, 7, 20]
    targets, weights = torch.arange(4, 44).view(5, 8), torch.zeros(5, 8)
    weights[1, 2], weights[4, 0], weights[4, 7] = 0.5, -1, 2
    inputs = {"target_tokens": types.TensorData.from_torch(targets)}
    inputs["weights"] = types.TensorData.from_torch_sparse(weights)
    assert inputs["weights"].sparse_crow_indices
    wide = types.Datum(model_input=types.ModelInput.from_ints(tokens), loss_fn_inputs=inputs)

    def contrast(data, logprobs):
        return torch.sigmoid(logprobs[0].mean() - logprobs[1].mean()), {}

    pair = [datum(tokens, target_tokens=[8] * 5), datum(tokens[:3], target_tokens=[9, 30, 4])]
    client.forward_backward_custom(pair, contrast).result()
    (found,) = client.forward_backward([wide], "cross_entropy").result().loss_fn_outputs
    table = plain_table(model, tokens)
    picked = table.gather(1, targets)
    torch.testing.assert_close(found["logprobs"].to_torch(), picked.float(), atol=1e-4, rtol=0)
    custom, _ = contrast(None, [table[:, 8], table[range(3), [9, 30, 4]]])
    (custom - (picked * weights).sum()).backward()
    ours = gradient_of_step(server, client, model, tmp_path)
    reference.assert_gradients_close(ours, reference.gradients_of(model))


def test_steps_are_adamws(server, service, tmp_path):
    model = plain_copy(server, client := new_client(service), tmp_path)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-2, (0.8, 0.9), 1e-4, weight_decay=0.5)
    adam = {"beta1": 0.8, "beta2": 0.9, "eps": 1e-4, "weight_decay": 0.5, "grad_clip_norm": 2}
    for _ in range(3):
        train(client, adam=types.AdamParams(learning_rate=1e-2, **adam))
        (-torch.cat(reference.logprobs(model, PAIRS)).sum()).backward()
        torch.nn.utils.clip_grad_norm_(trained, 2)
        optimizer.step()
        optimizer.zero_grad()
    ours = plain_copy(server, client, tmp_path).state_dict()
    torch.testing.assert_close(ours, model.state_dict(), atol=1e-4, rtol=0)


def test_a_resumed_run_equals_an_unbroken_one(server, service, client, tmp_path):
    path = client.save_state("one").result().path
    resumed = service.create_training_client_from_state_with_optimizer(path).result()
    fresh = service.create_training_client_from_state(path).result()
    assert torch.equal(weights_of(server, fresh, tmp_path), weights_of(server, client, tmp_path))
    for each in (client, resumed, fresh):
        train(each, steps=2)
    unbroken = weights_of(server, client, tmp_path)
    assert torch.equal(weights_of(server, resumed, tmp_path), unbroken)
    assert not torch.equal(weights_of(server, fresh, tmp_path), unbroken)


def send(server, client, number, data=None):
    """Send a pass, or else a step, with a number of the test's choice."""
    head = {"model_id": client.model_id, "seq_id": number}
    if data is None:
        body = {**head, "adam_params": ADAM.model_dump()}
        return server.client.post("/api/v1/optim_step", json=body).json()
    inputs = types.ForwardBackwardInput(data=data, loss_fn="cross_entropy", loss_fn_config=None)
    request = types.ForwardBackwardRequest(forward_backward_input=inputs, **head)
    body = forward_backward_request_to_proto(request).SerializeToString()
    return server.client.post("/api/v1/forward_backward", content=body).json()


def fetch(server, future):
    return server.client.post("/api/v1/retrieve_future", json=future)


def test_pieces_out_of_order_or_twice_give_the_same_weights(server, service, tmp_path):
    data = supervised()
    requests = {1: data[:4], 2: data[4:8], 3: None, 4: data[8:], 5: None}
    found = []
    for order in ([1, 2, 3, 4, 5], [5, 3, 2, 2, 4, 3, 1, 1, 5]):
        client = new_client(service)
        sent = [send(server, client, number, requests[number]) for number in order]
        assert all(fetch(server, future).status_code == 200 for future in sent)
        fetch(server, send(server, client, 2, requests[2]))
        server.app.state.tinker.futures._futures.pop(f"{client.model_id}:4")  # As if it expired.
        assert "has run before" in fetch(server, send(server, client, 4, data)).json()["error"]
        client._request_id_counter = client._turn_counter = 5
        train(client)
        found.append(weights_of(server, client, tmp_path))
    assert torch.equal(*found)


def test_a_piece_that_never_comes_fails_those_behind_it(server, service, monkeypatch):
    monkeypatch.setattr(futures, "GAP_SECONDS", 0.2)
    client = new_client(service)
    sent = [send(server, client, 2, supervised()), send(server, client, 3)]
    assert all("never arrived" in fetch(server, future).json()["error"] for future in sent)
    assert "no gradient" in fetch(server, send(server, client, 4)).json()["error"]


def test_a_key_with_too_many_open_requests_waits(server, service, monkeypatch):
    client = new_client(service)
    monkeypatch.setattr(futures, "MAX_OPEN", 0)
    assert "too many open requests" in send(server, client, 2)["detail"]
    assert fetch(server, send(server, client, 1, supervised())).status_code == 200


def test_a_refused_request_names_its_cause_and_uses_up_its_number(service, client):
    good = supervised()

    def one(tokens=(5, 6), **inputs):
        return [datum([*tokens], **{"target_tokens": [6, 7], "weights": [1.0, 1.0]} | inputs)]

    for message, future in {
        "loss_fn=importance_sampling": client.forward_backward(good, "stable_reinforce"),
        "takes the loss_fn_inputs": client.forward_backward(good, "ppo"),
        "has no 'beta'": client.forward_backward(good, "ppo", {"beta": 1}),
        "ids below": client.forward_backward(one([5, 999]), "cross_entropy"),
        "token id 999": client.forward(one(target_tokens=[6, 999]), "cross_entropy"),
        r"data\[0\].* 3 inputs": client.forward(one([5, 6, 7]), "cross_entropy"),
        "finite number": client.forward(one(weights=[1.0, np.nan]), "cross_entropy"),
        "max_length": client.forward(supervised([([5] * 600, [6])]), "cross_entropy"),
        "only AdamW": client.optim_step(types.DimuonParams(learning_rate=1)),
        "no gradient": client.optim_step(ADAM),
        "path": client.save_state("../a"),
        "does not encrypt": client.save_weights_external("a", age_encryption_recipients=["age1"]),
    }.items():
        with pytest.raises(tinker.RequestFailedError, match=message):
            future.result()
    train(client)
    with pytest.raises(tinker.APIStatusError, match="not one of tiny"):
        new_client(service, "other")
    with pytest.raises(tinker.APIStatusError, match="only AdamW"):
        new_client(service, optimizer=types.DimuonOptimizerConfig())


@pytest.mark.parametrize("model", ["tiny", "experts"])
def test_the_flags_choose_the_layers(server, service, model, tmp_path):
    parts = {"train_mlp": "mlp", "train_attn": "self_attn", "train_unembed": "lm_head"}
    for chosen in itertools.chain(*(itertools.combinations(parts, count) for count in (1, 3))):
        client = new_client(service, model, **{flag: flag in chosen for flag in parts})
        names = weights_at(server, client.save_weights_external("a").result().path, tmp_path)
        found = {flag for flag, part in parts.items() for name in names if part in name}
        assert found == {*chosen}


def test_images_are_trained_on_and_sampled_from(server, service, tmp_path):
    folder, picture = server.service.settings.models["seeing"], vision.noise(0)
    prompt = vision.encode(folder, "<image>what", picture)
    start, length = prompt.tokens.index(vision.PLACEHOLDER), prompt.images[0].length
    picture.save(file := io.BytesIO(), "png")

    def model_input(expected=length):
        chunks = [
            types.EncodedTextChunk(tokens=prompt.tokens[:start]),
            types.ImageChunk(data=file.getvalue(), format="png", expected_tokens=expected),
            types.EncodedTextChunk(tokens=prompt.tokens[start + length :]),
        ]
        return types.ModelInput(chunks=chunks)

    count, client = len(prompt.tokens), new_client(service, "seeing")
    inputs = datum([], target_tokens=[9] * count, weights=[1.0] * count).loss_fn_inputs
    train(client, data := [types.Datum(model_input=model_input(), loss_fn_inputs=inputs)])
    model = plain_copy(server, client, tmp_path, vision.plain_model(folder))
    table = vision.plain_logits(model, folder, prompt.tokens, [picture]).log_softmax(-1).float()
    (found,) = client.forward(data, "cross_entropy").result().loss_fn_outputs
    torch.testing.assert_close(found["logprobs"].to_torch(), table[:, 9], atol=1e-4, rtol=0)
    sampler, one = client.save_weights_and_get_sampling_client().result(), {"max_tokens": 1}
    (sampled,) = sampler.sample(model_input(), 1, types.SamplingParams(**one)).result().sequences
    assert sampled.logprobs[0] == pytest.approx(table[-1, sampled.tokens[0]].item(), abs=1e-4)
    with pytest.raises(tinker.RequestFailedError, match=f"takes {length} tokens"):
        sampler.sample(model_input(length + 1), 1, types.SamplingParams(**one)).result()

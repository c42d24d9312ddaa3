"""Replaying the sampler's routing, against plain transformers with the routers' formulas."""

import json
import shutil
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from transformers.models.mixtral import modeling_mixtral

import burnish
from burnish import Episode, InputError
from burnish.batch import PrefixTree, TokenSequence
from burnish.batch.routing import shared_routing, tree_routing
from burnish.models import Hardware
from burnish.models.moe.routing import RoutingShape
from burnish.sampling import LocalEngine, Request, SamplingParams
from burnish.sampling.remote.vllm import VllmClient
from burnish.trainer import worker as worker_module
from tests.helpers import reference, tiny
from tests.helpers.adapter_checks import PAIRS
from tests.helpers.compiling import no_device_reads
from tests.helpers.engine_runs import on
from tests.helpers.fake_engines import StandInEngine
from tests.helpers.training import by_position, outcome, train_with
from tests.helpers.workers import backward, worker_for

pytestmark = pytest.mark.slow
GROUPED = {"n_routed_experts": 8, "n_group": 4, "topk_group": 1}
MANY = {"num_local_experts": 32, "num_experts_per_tok": 4, "num_hidden_layers": 6}


def normalized(weights):
    return weights / weights.sum(-1, keepdim=True)


def gemma4_weights(router, scores, ids):
    return normalized(scores.gather(1, ids)) * router.per_expert_scale[ids]


FORMULAS = {
    "qwen3_moe": ({}, lambda router, logits, ids: logits.softmax(-1).gather(1, ids)),
    "mixtral": ({}, lambda router, logits, ids: normalized(logits.softmax(-1).gather(1, ids))),
    "gpt_oss": ({}, lambda router, logits, ids: logits.gather(1, ids).softmax(-1)),
    "deepseek_v3": (
        GROUPED,
        lambda router, logits, ids: 2.5 * normalized(logits.sigmoid().gather(1, ids)),
    ),
    "gemma4_text": (tiny.GEMMA4_EXPERTS, gemma4_weights),
}


def plain(folder):
    return tiny.plain(folder, attn_implementation="eager", experts_implementation="eager").double()


@contextmanager
def hooked_routers(model, hook):
    with ExitStack() as hooks:
        routers = [m for m in model.modules() if type(m).__name__.endswith("Router")]
        for index, router in enumerate(routers):
            hooks.enter_context(
                router.register_forward_hook(lambda m, _, y, i=index: hook(i, m, y))
            )
        yield


def own_routing(model, tokens):
    chosen = []
    with hooked_routers(model, lambda index, router, outputs: chosen.append(outputs[2])):
        model(torch.tensor([tokens]))
    return np.sort(torch.stack(chosen, 1).numpy())


def made_up_routing(tokens, shape):
    """It has nothing to do with the router's scores, and depends only on the token's prefix."""
    draws = [np.random.default_rng(tokens[: i + 1]) for i in range(len(tokens))]
    sizes = len(shape.layers), shape.experts
    return np.stack([draw.random(sizes).argsort()[:, : shape.top_k] for draw in draws])


def routed(pair, routing):
    sequence = replace(TokenSequence.of_response(*pair), routing=routing)
    return Episode.from_sequences([sequence], weight=0.01)


def forced_logprobs(model, pair, routing, formula):
    def force(index, router, outputs):
        ids = outputs[2].clone()
        ids[: len(routing)] = torch.from_numpy(routing[:, index])
        return outputs[0], formula(router, outputs[0], ids).double(), ids

    with hooked_routers(model, force):
        return reference.logprobs(model, [pair])[0]


@pytest.mark.parametrize("kind", FORMULAS)
@pytest.mark.parametrize(("budget", "recomputes"), [(1, False), (999, True)])
def test_gradients_are_those_of_the_given_experts(tmp_path, monkeypatch, kind, budget, recomputes):
    overrides, formula = FORMULAS[kind]
    folder = tiny.save_model(tmp_path, kind, **overrides)
    (policy, _), model = tiny.load(folder), plain(folder)
    routings = [made_up_routing((*p, *r[:-1]), policy.routers.shape) for p, r in PAIRS]
    expected = [forced_logprobs(model, *row, formula) for row in zip(PAIRS, routings, strict=True)]
    (-0.01 * torch.cat(expected).sum()).backward()
    monkeypatch.setitem(worker_module.FEED_FORWARD_TILE, "cpu", 7)
    worker = worker_for(policy, {}, budget, checkpointing=recomputes, tiled_feed_forward=recomputes)
    episodes = [*map(routed, PAIRS, routings)]
    backward(worker, episodes)
    used = {k: g for k, g in reference.gradients_of(model).items() if g is not None}
    reference.assert_gradients_close({k: worker.gradients.by_name[k] for k in used}, used)
    scores = (torch.cat(worker.forward(episodes, reference=r))[:, 0] for r in (False, True))
    for ours, rows in zip(scores, (expected, reference.logprobs(model, PAIRS)), strict=True):
        torch.testing.assert_close(ours, torch.cat(rows).float(), atol=2e-4, rtol=0)


def test_an_expert_from_a_group_that_the_trainer_would_drop_keeps_its_weight(tmp_path, monkeypatch):
    """DeepSeek V2 takes its weights from scores in which the other groups are zero."""
    settings = tiny.RECENT["deepseek_v3"] | GROUPED | {"topk_method": "group_limited_greedy"}
    monkeypatch.setitem(tiny.RECENT, "deepseek_v2", settings)
    policy, _ = tiny.load(tiny.save_model(tmp_path, "deepseek_v2"))
    router, ids = policy.layers[1].mlp.gate, torch.tensor([[0, 7], [2, 5]])
    hidden = torch.randn(1, 2, 64, generator=torch.Generator().manual_seed(0))
    with policy.routers.replaying(ids[:, None]):
        _, weights, chosen = router(hidden)
    assert torch.equal(chosen, ids)
    torch.testing.assert_close(
        weights, F.linear(hidden[0], router.weight).softmax(-1).gather(1, ids)
    )


@given(st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=2), st.integers(0, 9)), min_size=1))
def test_a_shared_token_has_one_routing_whatever_its_micro_batch(rows):
    sequences = [
        replace(
            TokenSequence.of_response(tokens[:1], tokens[1:]),
            routing=np.full((known, 1, 1), index) if known else None,
        )
        for index, (tokens, known) in enumerate(rows)
    ]
    routing, seen = shared_routing(sequences), {}
    for batch in (sequences, *([sequence] for sequence in sequences)):
        tree = PrefixTree.of([s.inputs for s in batch])
        table = tree_routing(tree, batch, routing)
        for sequence, path in zip(batch, tree.paths, strict=True):
            for length, place in enumerate(path, 1):
                prefix, found = (
                    sequence.inputs[:length],
                    -1 if table is None else table[place].item(),
                )
                assert seen.setdefault(prefix, found) == found
                sampled = {
                    index
                    for index, (other, (_, known)) in enumerate(zip(sequences, rows, strict=True))
                    if other.inputs[:length] == prefix and known >= length
                }
                assert found in (sampled or {-1})


@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3", "qwen3_next", "nemotron_h"])
@pytest.mark.parametrize("reads_each_token", [True, False])
def test_the_engine_reports_transformers_routing_through_its_cache(
    model_folder, monkeypatch, kind, reads_each_token
):
    monkeypatch.setattr(Hardware, "reads_are_free", reads_each_token)
    (policy, _), model = tiny.load(model_folder(kind)), plain(model_folder(kind))
    system, params = tuple(range(4, 41)), SamplingParams(20, frozenset(range(4, 7)))
    prompts = [(*system, 9), (*system, 8, 7), (5, 6)]
    with LocalEngine(policy, 4, 48).serving(0) as sample:
        for _ in range(3):
            groups = sample([Request(prompt, (0, 1, 2)) for prompt in prompts], params)
            for prompt, response in (
                (p, r) for p, g in zip(prompts, groups, strict=True) for r in g
            ):
                expected = own_routing(model, (*prompt, *response.tokens[:-1]))
                assert np.array_equal(np.sort(response.routing), expected)
            prompts = [(*p, *g[1].tokens, 11) for p, g in zip(prompts, groups, strict=True)]


def test_neither_recording_nor_replaying_reads_the_device(model_folder, monkeypatch):
    policy, _ = tiny.load(model_folder("deepseek_v3"))
    router, hidden = policy.layers[1].mlp.gate, torch.randn(3, 64)
    table = torch.zeros(4, 1, 2, dtype=torch.int16)
    with no_device_reads(monkeypatch):
        with policy.routers.recording(table):
            sampled = router(hidden)[2]
        with policy.routers.replaying(table):
            replayed = router(-hidden)[2]
    assert torch.equal(replayed, sampled) and not torch.equal(router(-hidden)[2], sampled)


def test_replay_narrows_the_gap_in_bf16(recipe, tmp_path):
    """The model is wide and deep enough that the two seldom round a whole response alike."""
    sizes = {"hidden_size": 256, "intermediate_size": 32, "initializer_range": 0.08}
    settings = [f"model.name={tiny.save_model(tmp_path / 'model', 'mixtral', **MANY | sizes)}"]
    settings += ["precision=bf16", "sampling.max_new_tokens=64", "method.group_size=16"]

    def gap(replay):
        changes = f"output=run-{replay}", f"model.router_replay={replay}", "train.steps=1"
        return train_with(recipe, [by_position], *settings, *changes).metrics[0]["sampler_gap"]

    assert gap("auto") < 0.9 * gap("false")  # It is 0.5 to 0.7 of it, by the kernels.


@pytest.fixture
def replayed(monkeypatch):
    """Counts the tokens that training is given a routing for, and those it is not."""
    counts = Counter()

    def counting(tree, sequences, routing):
        table = tree_routing(tree, sequences, routing)
        counts.update([False] * len(tree) if table is None else (table >= 0).all((1, 2)).tolist())
        return table

    monkeypatch.setattr("burnish.trainer.routing_replay.tree_routing", counting)
    return counts


ENVIRONMENT = """
class Again:
    def reset(self, messages, row, seed):
        return row["prompt"]

    def step(self, reply):
        return "more", len(reply["content"]), False
"""


@pytest.mark.parametrize("turns", [False, True])
def test_pending_rollouts_resume_with_their_routing(recipe, tmp_path, replayed, turns):
    model = tiny.save_model(tmp_path / "model", "mixtral", **MANY | {"num_hidden_layers": 2})
    settings = [f"model.name={model}", "precision=bf16", "engine.lag=1", "train.save_every=1"]
    settings += ["train.keep_checkpoints=all", "train.steps=3", "optimizer.lr=1e-2"]
    if turns:
        Path("envs.py").write_text(ENVIRONMENT)
        settings += [
            "environment={name: envs.py:Again, max_turns: 3}",
            "sampling.max_new_tokens=80",
        ]
    train_with(recipe, [by_position], *settings)
    straight = outcome("run")
    for folder in ("model", "checkpoints/step-2", "checkpoints/step-3"):
        shutil.rmtree(Path("run", folder))
    train_with(recipe, [by_position], *settings)
    assert outcome("run") == straight and replayed[True] and not replayed[False]


def test_a_run_that_began_without_replay_goes_on_without(recipe, model_folder, replayed):
    settings = [f"model.name={model_folder('mixtral')}", "train.steps=1"]
    train_with(recipe, [by_position], *settings, "model.router_replay=false")
    manifest = json.loads((path := Path("run/manifest.json")).read_text())
    del manifest["recipe"]["model"]["router_replay"]
    path.write_text(json.dumps(manifest))
    assert len(train_with(recipe, [by_position], *settings, "train.steps=2").metrics) == 2
    assert not replayed and "router_replay: false" in Path("run/recipe.yaml").read_text()


@pytest.mark.parametrize(
    "kind", ["qwen3_5_moe_text", "granitemoehybrid", "nemotron_h", "kimi_linear"]
)
def test_hybrids_replay_with_their_experts_in_nf4(recipe, model_folder, replayed, caplog, kind):
    settings = f"model.name={model_folder(kind)}", "model.lora={}", "model.quantization=nf4"
    (line,) = train_with(recipe, [by_position], *settings, "train.steps=1").metrics
    assert line["sampler_gap"] < 1e-4 and line["grad_norm"] > 0
    assert replayed[True] and not replayed[False] and "not replayed" not in caplog.text


def test_a_router_without_a_top_k_is_left_alone_with_a_warning(model_folder, monkeypatch, caplog):
    def by_sorting(router, hidden):
        logits = F.linear(hidden, router.weight)
        weights, ids = logits.softmax(-1).sort(descending=True)
        return logits, weights[:, :2], ids[:, :2]

    monkeypatch.setattr(modeling_mixtral.MixtralTopKRouter, "forward", by_sorting)
    trainer = burnish.Trainer(model_folder("mixtral"), precision="fp32")
    ((response,),) = trainer.sampler().sample([[1, 5, 6]], max_new_tokens=4)
    (logprobs,) = trainer.target_logprobs([Episode.from_response(response)])
    assert logprobs.tolist() == pytest.approx(response.logprobs, abs=1e-4)
    assert caplog.text.count("MixtralTopKRouter does not choose experts by their top-k") == 1


def test_only_the_model_that_sampled_replays(model_folder, replayed):
    student, teacher = (
        burnish.Trainer(model_folder(kind), precision="fp32") for kind in ("mixtral", "qwen3_moe")
    )
    ((response,),) = student.sampler().sample([[1, 5, 6]], max_new_tokens=4, stop_ids=[])
    teacher.logprobs(episodes := [Episode.from_response(response)])
    assert replayed == {False: 6}
    student.forward_backward(episodes, lambda logprobs, _: logprobs[0].sum())
    assert replayed == {False: 6, True: 6}


@pytest.mark.parametrize(
    ("reported", "warning"),
    [
        (lambda routing: routing, None),
        (lambda routing: np.pad(routing, ((0, 0), (1, 0), (0, 0))), None),
        (None, "without its routing"),
        (lambda routing: 0 * routing, "with impossible routing"),
    ],
    ids=["layers with experts", "all layers", "nothing", "zeros"],
)
def test_vllms_routing_is_replayed(recipe, tmp_path, caplog, replayed, reported, warning):
    model = tiny.save_model(tmp_path / "model", "qwen3_moe", mlp_only_layers=[0])
    with StandInEngine("vllm", model) as server:
        server.routed_experts = reported
        settings = f"model.name={model}", "train.steps=1", *on(server)
        (line,) = train_with(recipe, [by_position], *settings).metrics
    assert line["sampler_gap"] < 1e-4 and bool(replayed[True]) == (warning is None)
    assert caplog.text.count(warning or "A response from") == bool(warning)


@pytest.mark.parametrize(
    "routing", [[[[0, 4]]], [[[-1, 2]]], [[[1, 1]]], [[[0.0, 1.0]]], [[[0, 1]], [[0, 1]]], [[0, 1]]]
)
def test_a_servers_impossible_routing_is_dropped(routing):
    shape = RoutingShape(layers=(0,), all_layers=1, experts=4, top_k=2)
    assert shape.checked(np.array([[[3, 0]]]), 1).tolist() == [[[3, 0]]]
    assert shape.checked(np.array(routing), 1) is None


@pytest.mark.parametrize(
    ("setting", "asks"),
    [
        ("engine.args=[]", True),
        ("engine.args=[--pipeline-parallel-size, '1']", True),
        ("engine.args=[--pipeline-parallel-size, '2']", False),
        ("engine.args=[-dcp=16]", False),
        ("engine.args=[--kv-transfer-config.kv_role, kv_both]", False),
        ("model.config.sliding_window=8", False),
        ("model.router_replay=false", False),
    ],
)
def test_vllm_is_asked_for_its_routing_where_it_can_give_it(
    recipe, model_folder, monkeypatch, setting, asks
):
    def start(engine, spec, *_):
        raise InputError(" ".join(VllmClient.arguments(spec)))

    monkeypatch.setattr("burnish.sampling.remote.launch.start_replicas", start)
    settings = [f"model.name={model_folder('mixtral')}", "engine.name=vllm", setting]
    settings += [f"engine.command={sys.executable}"]
    with pytest.raises(InputError, match="on a CPU, vLLM"):
        burnish.train(recipe, settings)
    monkeypatch.setattr("burnish.sampling.remote.checks.EngineSpec._missing_here", lambda _: ())
    with pytest.raises(InputError, match=r"^serve") as raised:
        burnish.train(recipe, settings)
    assert ("--enable-return-routed-experts" in str(raised.value)) == asks


def test_plan_counts_the_routing_on_the_host(recipe, model_folder):
    settings = [f"model.name={model_folder('mixtral')}", "engine.name=vllm"]
    settings += ["train.batch_size=3", "method.group_size=4", "sampling.max_new_tokens=38"]

    def memory(*others):
        return burnish.plan(recipe, [*settings, *others]).memory

    # A prompt has 11 tokens, and each takes a byte for its two experts in two layers.
    expected = 3 * 4 * (11 + 38) * 2 * 2
    assert memory()["routing"] == expected and "routing" not in memory("model.router_replay=false")
    on_a_gpu = "device=cuda", "train.max_memory=8GiB"
    assert memory(*on_a_gpu, "engine.lag=1")["host"] == 2 * expected


def test_asking_for_replay_where_it_cannot_act_is_refused(recipe, offline):
    with pytest.raises(InputError, match=r"router_replay: this model has no router"):
        burnish.plan(recipe, ["model.router_replay=true"])
    with pytest.raises(InputError, match=r"router_replay: sft samples nothing"):
        burnish.plan(offline("sft", "mixtral"), ["model.router_replay=true"])

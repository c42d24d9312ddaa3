"""The contract of every strategy: real processes give what one process gives."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch

import burnish
from burnish.models import shape
from tests.helpers import exact_routers, failed_updates, gpu_ranks, tiny
from tests.helpers.parallel_cases import (
    STRATEGIES,
    ZERO,
    assert_like_one_process,
    case_folder,
    recipe_of,
)
from tests.helpers.ranks import train_all
from tests.helpers.training import lines, outcome

pytestmark = pytest.mark.slow

RUNS = [(strategy, case) for strategy, (_, cases) in STRATEGIES.items() for case in cases]
RESUMES = [
    ("zero1", "zero1", "bf16"),
    ("zero2", "zero2", "fp16"),
    ("zero3", "zero3", "ppo"),
    ("zero2", "full", "sft"),
    ("full", "zero1", "sft"),
    ("zero3", "one", "sft"),
]
AS_ON_A_GPU = [
    *(("full", case) for case in ("grpo", "packed", "experts")),
    ("ulysses", "dpo"),
    ("zero2", "sft"),
    *(("zero3", case) for case in ("dpo", "grpo", "experts")),
]
RIDES = {
    "fsdp": ("fp32", {"shard": "full"}),
    "optimizer": ("bf16", {"shard": "optimizer"}),
    "optimizer-fp16": ("fp16", {"shard": "optimizer"}),
    **{
        f"zero{stage}-{precision}": (precision, {"strategy": "deepspeed", "stage": stage})
        for stage in (1, 2, 3)
        for precision in ("fp32", "bf16", "fp16")
    },
    "zero2-offloaded": ("fp32", {"strategy": "deepspeed", "stage": 2, "adam_offload": True}),
    "zero3-offloaded": ("fp32", {"strategy": "deepspeed", "stage": 3, "adam_offload": True}),
    "zero3-secondary": ("fp32", {"strategy": "deepspeed", "stage": 3, "secondary_size": 2}),
}
SHARDINGS = {
    "fsdp": {"shard": "full"},
    "fsdp-offloaded": {"shard": "full", "cpu_offload": True},
    **{f"zero{stage}": {"strategy": "deepspeed", "stage": stage} for stage in (2, 3)},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with case_folder(tmp_path_factory.mktemp("parallel")) as path:
        yield path


@pytest.fixture(scope="module")
def two_ranks(folder):
    def under(strategy, case, output, *others):
        layout = f"parallel={STRATEGIES[strategy][0]}"
        return recipe_of(case, output, layout, "parallel.processes=2", *others)

    recipes = [under(strategy, case, f"{strategy}-{case}") for strategy, case in RUNS]
    for first, then, case in RESUMES:
        output = f"{first}-{then}-{case}"
        recipes += [under(first, case, output, "train.steps=1")]
        recipes += [under(then, case, output)] if then != "one" else []
    recipes += [under("full", "ppo", "resumed", "train.steps=1")]
    burnish.train(recipe_of("ppo", "from-one", "train.steps=1"))
    recipes += [under("full", "ppo", output) for output in ("resumed", "from-one")]
    recipes += [under("full", "ppo", "to-one", "train.steps=1")]
    rides = [partial(failed_updates.ride, f"ride-{name}", *ride) for name, ride in RIDES.items()]
    rides += [partial(exact_routers.train, f"exact-{n}", layout) for n, layout in SHARDINGS.items()]
    rehearsed = [under(strategy, case, f"gpu-{strategy}-{case}") for strategy, case in AS_ON_A_GPU]

    train_all(recipes, 2, [*rides, partial(gpu_ranks.rehearse, rehearsed)])


@pytest.mark.parametrize(("strategy", "case"), RUNS)
def test_two_ranks_equal_one(two_ranks, strategy, case):
    assert_like_one_process(case, f"{strategy}-{case}")


@pytest.mark.parametrize(("strategy", "case"), AS_ON_A_GPU)
def test_a_gpus_fused_layers_work_on_sharded_weights(two_ranks, strategy, case):
    assert_like_one_process(case, f"gpu-{strategy}-{case}")


def test_the_ranks_show_what_one_process_shows(two_ranks):
    burnish.train(recipe_of("showcase", "one-showcase"))
    assert lines("full-showcase/showcase.jsonl") == lines("one-showcase/showcase.jsonl") != []


def test_a_resume_on_the_same_ranks_is_exact(two_ranks):
    assert outcome("resumed") == outcome("full-ppo")


def test_a_checkpoint_resumes_at_another_count(two_ranks):
    shards = json.loads(Path("to-one/checkpoints/step-1/state.json").read_text())["files"]
    assert {"optimizer.0.safetensors", "critic/optimizer.1.safetensors"} <= shards.keys()
    burnish.train(recipe_of("ppo", "to-one"))
    for output in ("to-one", "from-one"):
        assert_like_one_process("ppo", output)


@pytest.mark.parametrize(("first", "then", "case"), RESUMES)
def test_zero_resumes_exactly_and_shares_its_checkpoints(two_ranks, first, then, case):
    output = f"{first}-{then}-{case}"
    if then == "one":
        burnish.train(recipe_of(case, output))
    assert_like_one_process(case, output)
    assert first != then or outcome(output) == outcome(f"{first}-{case}")


@pytest.mark.parametrize("strategy", ["full", "zero2", "zero3"])
def test_offloading_while_sampling_changes_no_bit(two_ranks, strategy):
    assert outcome(f"{strategy}-parked-ppo") == outcome(f"{strategy}-ppo")


def assert_rode_like_one_process(output, precision):
    if not (expected := Path(f"ride-one-{precision}.json")).exists():
        failed_updates.ride(expected.stem, precision, {})
    ours, theirs = (json.loads(path.read_text()) for path in (Path(f"{output}.json"), expected))
    assert (ours["finite"], ours["version"], ours["held"]) == (False, 0, [0, 0])
    assert ours["start"] == ours["unmoved"] == ours["reference"] != ours["end"]
    for key in ("norms", "end"):
        assert ours[key] == pytest.approx(theirs[key], rel=1e-4 if precision == "fp32" else 0.05)


@pytest.mark.parametrize("name", RIDES)
def test_failed_updates_leave_no_trace_and_parking_frees_all(two_ranks, name):
    assert_rode_like_one_process(f"ride-{name}", RIDES[name][0])


@pytest.mark.parametrize("name", SHARDINGS)
def test_frozen_weights_that_transformers_keeps_in_fp32_are_not_rounded(two_ranks, name):
    exact_routers.train("exact-one", {})
    ours, alone = (torch.load(f"exact-{run}.pt") for run in (name, "one"))
    stock = tiny.plain("deepseek_v3", dtype=torch.bfloat16).model.layers[1].mlp.gate.weight
    assert ours["weights"] and not torch.equal(stock, stock.bfloat16().float())
    assert all(torch.equal(weight, stock) for weight in ours["weights"])
    assert ours["norm"] == pytest.approx(alone["norm"], rel=0.05)
    torch.testing.assert_close(ours["scores"], alone["scores"], atol=0.1, rtol=0)


def test_four_ranks_combine_sharding_and_ulysses(folder):
    layouts = {
        "sharded": "{sequence: 2, shard: full",
        "hybrid": "{sequence: 2, shard: hybrid, group: 2",
    }
    runs = [
        (f"{name}-{case}", case, layout)
        for name, layout in layouts.items()
        for case in ("odd-heads", "grpo")
    ]
    runs += [
        ("hybrid-ppo-lora", "ppo-lora", "{shard: hybrid, group: 2"),
        ("zero3-of-four", "grpo", f"{{{ZERO}: 3, sequence: 2, secondary_size: 2"),
    ]
    train_all(
        [
            recipe_of(case, output, f"parallel={layout}, processes: 4}}")
            for output, case, layout in runs
        ],
        4,
        [partial(failed_updates.ride, "ride-hybrid", "fp32", {"shard": "hybrid", "group": 2})],
        forked=True,
    )
    assert_rode_like_one_process("ride-hybrid", "fp32")
    for output, case, _ in runs:
        assert_like_one_process(case, output)


@pytest.mark.parametrize(
    ("case", "reason"), [("images", "has images"), ("recurrent", "recurrent layers")]
)
def test_plan_refuses_ulysses_where_it_cannot_work(folder, case, reason):
    with pytest.raises(burnish.InputError, match=rf"parallel\.sequence: .*{reason}"):
        burnish.plan(recipe_of(case, "refused", "parallel={processes: 2, sequence: 2}"))


@pytest.mark.parametrize(
    ("case", "layout", "message"),
    [
        ("nf4", f"{ZERO}: 3", "ZeRO-3 cannot shard nf4 weights"),
        ("packed", f"{ZERO}: 3", "ZeRO-3 cannot shard mxfp4 weights"),
        ("sft", f"{ZERO}: 4", "must be 1, 2 or 3"),
        ("sft", f"{ZERO}: 2, shard: none", "shard needs strategy: fsdp"),
        ("sft", "stage: 3", "stage needs strategy: deepspeed"),
        ("sft", f"{ZERO}: 2, secondary_size: 2", "needs stage: 3"),
        ("sft", f"{ZERO}: 1, overlap: true", "needs stage 2 or 3"),
        ("sft", f"{ZERO}: 2, accumulate_dtype: bf16", "needs precision bf16"),
        ("sft", "offload_while_sampling: optimizer", "sft samples nothing"),
        ("bf16", "offload_while_sampling: reference", "there is no reference"),
        ("grpo", f"{ZERO}: 2, offload_while_sampling: weights", "the trainer's own weights"),
        ("grpo", "cpu_offload: true, offload_while_sampling: weights", "always on the host"),
    ],
)
def test_plan_refuses_what_would_not_act(folder, case, layout, message):
    with pytest.raises(burnish.InputError, match=message):
        burnish.plan(recipe_of(case, "refused", f"parallel={{processes: 2, {layout}}}"))


def test_deepspeed_needs_its_extra_and_several_processes(folder, monkeypatch):
    with pytest.raises(burnish.InputError, match="2 or more"):
        recipe_of("sft", "refused", "parallel.strategy=deepspeed")
    monkeypatch.setattr("burnish.utils.errors.find_spec", lambda name: None)
    with pytest.raises(burnish.InputError, match=r"pip install .*'deepspeed"):
        burnish.plan(recipe_of("sft", "refused", "parallel={strategy: deepspeed, processes: 2}"))


@pytest.mark.parametrize("lora", ["null", "{}", "{target_modules: q_proj}"])
def test_plan_refuses_zero_for_experts_that_a_rank_may_skip(folder, monkeypatch, lora):
    def with_a_module_each(source):
        model = hf_model(source)
        model.model.layers[0].mlp.experts = torch.nn.ModuleList([torch.nn.Linear(1, 1)])
        return model

    hf_model = shape.new_meta_model
    monkeypatch.setattr(shape, "new_meta_model", with_a_module_each)
    layout = f"parallel={{processes: 2, {ZERO}: 2}}"
    recipe = recipe_of("sft", "refused", layout, f"model.lora={lora}")
    if "q_proj" in lora:
        assert burnish.plan(recipe).fits
    else:
        with pytest.raises(burnish.InputError, match="a module for each expert"):
            burnish.plan(recipe)

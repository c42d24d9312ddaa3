"""The layouts that `auto` chooses for models of real sizes, of which only the configs exist."""

import json
import shlex
import shutil
from types import SimpleNamespace

import pytest
import torch

import burnish
from benchmarks.cluster_plans import RECIPES, SHAPES, stand_ins
from burnish.config.model import ModelConfig
from burnish.config.overrides import flatten
from burnish.models import Hardware, open_model
from burnish.models.matmul import Matmul
from burnish.runs.manifest import describe, stored_form
from burnish.runs.plan.choices import settle
from burnish.runs.plan.plan import open_plan
from burnish.runs.plan.report import as_overrides
from burnish.runs.plan.servers import tensor_parallel_sizes
from burnish.trainer.config import resolve_config
from tests.helpers import tiny

pytestmark = pytest.mark.slow

GIB = 2**30
DENSE, MOE, LARGE = "dapo-8b-8gpu", "dapo-30b-a3b-8gpu", "dapo-32b-32gpu"
LOCAL, LORA, ALONE = "engine={name: local}", "model.lora.rank=32", "parallel.processes=1"
COLOCATED = "parallel.processes=32", "engine={name: vllm}"
# As published, in billions.
PARAMETERS = {"7b": 7.62, "8b": 8.19, "30b-a3b": 30.5, "32b": 32.8}


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("shapes"), tiny.tokenizer(tiny.TEMPLATE)
    found = {shape: stand_ins(folder, shape, tokenizer, "add " * 40) for shape in SHAPES}
    return SimpleNamespace(folder=folder, of=lambda name: found[RECIPES[name][0]])


@pytest.fixture(scope="module")
def plan(shapes):
    plans = {}

    def plan(name, *settings, target=None):
        if (key := (name, settings, target)) not in plans:
            overrides = [*shapes.of(name), *settings]
            plans[key] = burnish.plan(name, overrides, 0, target=target or RECIPES[name][1])
        return plans[key]

    return plan


def changed_moe(shapes, name, **changes):
    folder = shutil.copytree(shapes.folder / "30b-a3b", shapes.folder / name)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def advised(report):
    lines = (line.removeprefix("Set ").partition(", which")[0] for line in report.advice[1:])
    return [word for line in lines for word in shlex.split(line)]


@pytest.mark.parametrize("name", RECIPES)
def test_a_bundled_recipe_fits_and_mostly_computes(plan, name):
    report = plan(name)
    assert report.fits and report.peak_bytes <= 0.9 * report.limit_bytes
    assert report.recipe["train"]["micro_batch_tokens"] >= 4096
    seconds = report.step_parts
    assert seconds["communication"] + seconds["weight_sync"] < seconds["compute"] / 4
    if "engine" in report.memory:
        weights = report.engine_memory["weights"] * report.recipe["engine"]["tensor_parallel"]
        assert weights == pytest.approx(2e9 * PARAMETERS[RECIPES[name][0]], rel=0.002)
        engine = report.recipe["engine"]
        assert engine["replicas"] * engine["tensor_parallel"] == 8 and engine["sleep"]
        assert report.memory["engine"] == pytest.approx(engine["memory_share"] * 79 * GIB)
        assert report.host_memory["sleeping servers"] == pytest.approx(engine["replicas"] * weights)
    burnish.load_recipe(report.recipe)  # The choices are valid together.


def test_30b_does_not_fit_one_gpu_beside_its_server_but_does_with_the_local_engine(plan):
    report = plan(MOE, ALONE, LORA, target="H100")
    assert not report.fits and report.peak_bytes > 2 * 56.8 * GIB
    assert "for a server" in report.advice[0] and "learned" not in report.advice[1]
    assert advised(report) == ["engine.name=local", "model.lora.target_parameters=[]"]
    followed = plan(MOE, ALONE, LORA, *advised(report), target="H100")
    assert followed.fits and f"{followed.peak_bytes / GIB:.2f} GiB" in report.advice[-1]


def test_30b_on_eight_gpus_splits_its_experts_and_keeps_whole_micro_batches(plan):
    assert plan(MOE).choices["parallel.expert"] == 8
    assert plan(MOE).traffic_bytes < plan(MOE, "parallel.expert=1").traffic_bytes / 1.5
    short = "method={name: grpo}", "sampling.max_new_tokens=64", "parallel.cpu_offload=false"
    refused = plan(MOE, LOCAL, *short)
    assert not refused.fits and refused.recipe["train"]["micro_batch_tokens"] >= 512
    assert refused.traffic_bytes < 3000 * GIB
    (warning,) = plan(MOE, LOCAL).warnings
    assert warning.startswith("With engine.name=vllm, a step is estimated to be")


def test_an_adapter_needs_no_more_on_each_of_eight_gpus_than_on_one(plan):
    one, eight = plan(MOE, LOCAL, LORA, ALONE, target="H100"), plan(MOE, LOCAL, LORA)
    assert eight.fits and eight.peak_bytes <= one.peak_bytes and "sampler" not in eight.memory
    assert eight.traffic_bytes < 10 * GIB and eight.step_seconds < one.step_seconds / 7
    assert plan(MOE, LOCAL, LORA, "parallel.shard=full").peak_bytes <= 1.02 * one.peak_bytes


@pytest.mark.parametrize("name", ["dapo-7b-8gpu", "dapo-7b-64gpu"])
def test_7b_sends_its_gradients_and_weights_once_for_each_update(plan, name):
    report = plan(name)
    ranks = report.recipe["parallel"]["processes"]
    assert report.choices["parallel.shard"] == "optimizer"
    assert report.traffic_bytes == pytest.approx(4 * (1 - 1 / ranks) * 6 * 7.616e9, rel=1e-3)
    assert (report.network_bytes > 0) == (ranks > 8)


def test_less_memory_means_more_sharding(plan):
    settings = "dapo-7b-8gpu", "method={name: grpo}", "sampling.max_new_tokens=512", LOCAL
    reports = [
        plan(*settings, f"train.max_memory={gib}GiB", target="8xB200") for gib in (178, 110, 48)
    ]
    assert [r.choices["parallel.shard"] for r in reports[1:]] == ["optimizer", "full"]
    assert plan(*settings, LORA).choices["parallel.shard"] == "none"
    assert not any(r.choices["parallel.cpu_offload"] for r in reports)
    small = plan(DENSE, target="8xL4")
    assert small.choices["parallel.cpu_offload"]
    assert small.summary().splitlines()[1].endswith("GiB of a node's CPU memory.")


@pytest.mark.parametrize(
    ("given", "implied"),
    [
        ("parallel.group=4", {"parallel.shard": "hybrid"}),
        ("parallel.cpu_offload=true", {"parallel.offload_while_sampling": []}),
        ("parallel.reduce_dtype=bf16", {}),
        ("parallel.shard=gradients", {}),
        ("engine.replicas=8", {"engine.tensor_parallel": 1}),
        ("engine.tensor_parallel=8", {"engine.replicas": 1}),
        ("engine.memory_share=0.3", {}),
        ("engine.sleep=false", {}),
    ],
)
def test_a_given_setting_is_kept(plan, given, implied):
    report, (key, _, value) = plan(DENSE, given), given.partition("=")
    assert report.fits and key not in report.choices and report.choices.items() >= implied.items()
    assert as_overrides({key: dict(flatten(report.recipe))[key]}) == f"{key}={value}"
    burnish.load_recipe(report.recipe)


def test_a_server_that_stays_awake_counts_in_full_and_one_apart_not_at_all(plan):
    awake = plan(DENSE, "engine.sleep=false")
    assert awake.peak_bytes == sum(size for name, size in awake.memory.items() if name != "host")
    apart = plan(DENSE, "parallel.processes=4", "engine.devices=[4, 5, 6, 7]")
    assert "engine" not in apart.memory and apart.choices["engine.memory_share"] == 0.85
    assert "sleeping servers" not in apart.host_memory
    ahead = plan(DENSE, "parallel.processes=4", "engine.devices=[4, 5, 6, 7]", "engine.lag=1")
    seconds = ahead.step_parts
    assert seconds["sampling"] < ahead.step_seconds < seconds["sampling"] + seconds["compute"]


def test_servers_get_gpus_of_their_own_only_if_asked_and_if_that_is_faster(plan):
    # Few long responses gain little from more GPUs, and training takes about as long.
    few = "train.batch_size=8", "method.group_size=8", "method.epochs=4"
    settings = DENSE, "parallel={}", LORA, *few
    assert plan(*settings, "engine.lag=1").recipe["engine"]["devices"] == []
    assert plan(*settings, "engine.devices=auto").choices["engine.devices"] == []
    split = plan(*settings, "engine.lag=1", "engine.devices=auto")
    processes = split.needed_settings["parallel.processes"]
    assert processes == min(split.choices["engine.devices"])
    assert not any("engine.lag" in warning for warning in split.warnings)
    assert split.step_seconds < plan(*settings, "engine.lag=1").step_seconds


def test_a_server_whose_share_cannot_hold_one_sequence_is_refused(plan):
    # That is 17.4 GiB. The weights take 15.3, one sequence 1.0, and a prefill with its logits 1.4.
    report = plan(DENSE, "engine.tensor_parallel=1", "engine.memory_share=0.22")
    assert not report.fits and report.advice[0].startswith("A server needs over 17.6")
    assert advised(report) == ["engine.tensor_parallel=auto"]


def test_the_hosts_memory_limits_offloading_but_not_checkpoints(plan):
    assert plan(DENSE).choices["parallel.offload_while_sampling"] == ["optimizer"]
    small = plan(DENSE, target="8xH100,100GiB")
    assert small.fits and small.choices["parallel.offload_while_sampling"] == []
    assert small.host_memory["checkpoint"] == pytest.approx(14 * 8.19e9, rel=1e-3)
    refused = plan(DENSE, "parallel.cpu_offload=true", target="8xH100,100GiB")
    assert "of CPU memory, but a node can spare 90.00 GiB" in refused.advice[0]
    assert advised(refused) == ["parallel.cpu_offload=auto"]


def test_a_slower_network_keeps_shards_within_a_node_and_the_plan_says_how(plan):
    settings = LARGE, *COLOCATED, LORA
    usual, slow = plan(*settings), plan(*settings, target="32xH100,5Gb/s")
    assert slow.network_bytes < usual.network_bytes / 100
    assert usual.needed_settings == {"parallel.processes": 32}
    words = shlex.split(slow.summary().splitlines()[3].removeprefix("Train it there with ")[:-1])
    assert plan(*settings, *words).recipe == slow.recipe
    assert any("the other nodes' 24 GPUs wait" in warning for warning in usual.warnings)


def test_the_32b_recipe_keeps_all_of_its_gpus_busy(plan):
    split, colocated = plan(LARGE), plan(LARGE, *COLOCATED)
    seconds = split.step_parts
    assert not split.warnings and split.step_seconds < colocated.step_seconds / 2
    assert min(seconds["sampling"], seconds["compute"]) > 0.8 * split.step_seconds
    assert colocated.warnings[-1] == (
        "With parallel.processes=16 engine.lag=1 and your own servers on 2 other nodes as "
        f"engine.url, a step is estimated to be {colocated.step_seconds / split.step_seconds:.1f} "
        "times as fast."
    )


def test_the_32b_recipe_needs_the_addresses_of_real_servers(shapes):
    recipe = burnish.load_recipe(LARGE, shapes.of(LARGE))
    refused = pytest.raises(burnish.InputError, match="is a placeholder")
    with open_plan(recipe, {}, only_planning=True) as plan, refused:
        plan.algorithm.servers.check()


def test_a_plan_names_a_setting_that_slows_the_run_down(plan):
    (warning,) = plan(DENSE, "engine.memory_share=0.1").warnings
    assert warning.startswith("With engine.memory_share=auto, a step")
    assert not plan(DENSE).warnings and not plan(MOE).warnings


def test_servers_do_not_cut_the_blocks_of_a_quantized_base(shapes):
    blocks = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    folder = changed_moe(shapes, "fp8", quantization_config=blocks)
    adapted, whole = (ModelConfig(name=str(folder), lora=lora) for lora in ({"rank": 8}, None))
    assert tensor_parallel_sizes(open_model(adapted)) == [1, 2]  # An expert is 6 blocks wide.
    assert tensor_parallel_sizes(open_model(whole)) == [1, 2, 4, 8]


def test_a_split_must_suit_the_critics_experts_too(plan, shapes):
    changed_moe(shapes, "odd", num_local_experts=9)
    odd, dense = (
        f"method={{name: ppo, critic: {{model: {shapes.folder / name}}}}}" for name in ("odd", "8b")
    )
    assert "parallel.expert" not in plan(MOE, LORA, odd).choices
    assert plan(MOE, LORA, dense, "parallel.expert=8").fits
    with pytest.raises(burnish.InputError, match="for the critic, 8 does not divide the 9 experts"):
        plan(MOE, LORA, odd, "parallel.expert=8")


def test_a_teacher_is_sharded_only_if_it_must_be(plan, shapes):
    def taught_by(shape):
        method = f"method={{name: distill, teacher: {shapes.folder / shape}}}"
        return plan(DENSE, LORA, method, "sampling.max_new_tokens=256")

    small, large = taught_by("8b"), taught_by("32b")
    assert small.choices["parallel.frozen_shards"] == 1 < large.choices["parallel.frozen_shards"]
    assert small.memory["teacher"] == pytest.approx(2 * 8.19e9, rel=1e-3)
    assert large.fits and large.memory["teacher"] < 0.6 * 2 * 32.8e9


def test_advice_changes_the_layout_before_what_is_learned(plan):
    report = plan(DENSE, "parallel.shard=none")
    assert report.advice[1:] == [
        f"Set parallel.shard=auto, which leaves {plan(DENSE).peak_bytes / GIB:.2f} GiB."
    ]
    assert advised(plan(DENSE, ALONE)) == ["parallel.processes=2"]
    alone = plan(DENSE, ALONE, target="H100")
    assert "It would fit as it is on 4 GPUs" in alone.advice[0]
    assert advised(alone) == ["model.lora.rank=16"]
    assert alone.advice[1].endswith("That changes what is learned.")
    assert plan(DENSE, ALONE, *advised(alone), target="H100").fits


def test_advice_counts_a_critic_that_is_larger_than_the_policy(plan, shapes):
    method = f"method={{name: ppo, critic: {{model: {shapes.folder / '32b'}}}}}"
    settings = DENSE, ALONE, LOCAL, method
    report = plan(*settings, target="H100")
    followed = plan(*settings, *advised(report), target="H100")
    assert followed.fits and f"{followed.peak_bytes / GIB:.2f} GiB" in report.advice[-1]


def test_advice_prefers_an_optimizer_that_can_be_sharded_to_an_adapter(plan):
    assert advised(plan(DENSE, "optimizer.name=muon")) == ["optimizer.name=adamw"]


def test_shorter_responses_take_the_overlong_buffer_with_them(plan):
    settings = DENSE, ALONE, LOCAL, LORA, "model.quantization=nf4", "method.overlong_buffer=4096"
    settings += ("train.max_memory=9.5GiB",)
    words = advised(plan(*settings, target="H100"))
    assert "method.overlong_buffer=auto" in words and plan(*settings, *words, target="H100").fits


@pytest.fixture
def on_h100s(monkeypatch, shapes):
    """Settle a recipe as `train` would on H100s, and return that with the run's manifest."""
    gpu = SimpleNamespace(total_memory=85_017_493_504)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA H100 80GB HBM3")
    monkeypatch.setattr("burnish.trainer.sizes.host_memory_bytes", lambda: 2048 * GIB)

    def begin(name, *settings, earlier=None):
        recipe = burnish.load_recipe(name, [*shapes.of(name), *settings])
        with open_plan(recipe, {}, only_planning=True) as plan, monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", lambda: True)
            patch.setattr(torch.cuda, "device_count", lambda: 8)
            settled = settle(plan, earlier or {})
            stored = {"choices": settled.choices, "recipe": stored_form(settled.recipe)}
            return json.loads(json.dumps(describe(plan) | stored))

    return begin


@pytest.mark.parametrize("name", [DENSE, MOE])
def test_a_run_on_the_target_does_what_its_plan_showed(plan, on_h100s, name):
    assert on_h100s(name)["recipe"] == plan(name).recipe


def test_a_run_on_smaller_gpus_than_the_recipes_is_told_so(plan, on_h100s, caplog):
    report = plan(DENSE, "train.max_memory=130GiB")
    assert report.needed_settings == {"parallel.processes": 8, "train.max_memory": "79GiB"}
    assert on_h100s(DENSE, "train.max_memory=79GiB")["choices"] == report.choices
    assert "train.max_memory" not in caplog.text
    assert on_h100s(DENSE, "train.max_memory=130GiB")["choices"] != report.choices
    assert "laid out for 130.00 GiB, but the GPU has 79.00 GiB" in caplog.text


def test_a_resumed_run_keeps_its_layout_while_that_applies(on_h100s):
    first = on_h100s(DENSE, "parallel.shard=full", "engine.tensor_parallel=2")
    assert on_h100s(DENSE, earlier=first)["choices"]["parallel.shard"] == "optimizer"
    first["choices"] |= {"parallel.shard": "full", "engine.tensor_parallel": 2}
    assert on_h100s(DENSE, "train.steps=300", earlier=first)["choices"] == first["choices"]
    fewer = on_h100s(DENSE, "parallel.processes=4", earlier=first)
    assert fewer["choices"]["engine.replicas"] * fewer["choices"]["engine.tensor_parallel"] == 4
    other = on_h100s(DENSE, "engine.replicas=8", earlier=first)
    assert other["choices"]["engine.tensor_parallel"] == 1


def test_a_run_from_before_auto_keeps_the_layout_that_it_had(on_h100s):
    defaults = "parallel.shard=full", "engine.replicas=1", "engine.tensor_parallel=1"
    old = on_h100s(DENSE, *defaults)
    for name in ("expert", "frozen_shards", "restarts"):
        del old["recipe"]["parallel"][name]
    old["recipe"]["parallel"] |= {"cpu_offload": False, "offload_while_sampling": []}
    old["recipe"]["engine"] |= {"memory_share": "auto", "sleep": "auto"}
    old["choices"] = {key: v for key, v in old["choices"].items() if key.startswith("train.")}
    assert {*as_overrides(on_h100s(DENSE, earlier=old)["choices"]).split()} >= {*defaults}


@pytest.mark.parametrize(
    ("shape", "lora", "given", "expected"),
    [
        ("8b", {"rank": 8}, {}, {"shard": "none", "expert": 1}),
        ("8b", None, {}, {"shard": "full", "cpu_offload": False}),
        ("8b", {"rank": 8}, {"group": 4}, {"shard": "hybrid", "group": 4}),
        ("30b-a3b", None, {}, {"expert": 8}),
    ],
)
def test_a_trainer_resolves_auto_too(shapes, on_h100s, shape, lora, given, expected):
    recipe = burnish.load_recipe(DENSE, [f"model={{name: {shapes.folder / shape}}}"])
    model = recipe.model.model_validate({"name": recipe.model.name, "lora": lora})
    config = resolve_config(
        open_model(model),
        Hardware(torch.device("cuda"), "bf16", Matmul(), True),
        optimizer={},
        parallel=recipe.parallel.model_copy(update=given),
        per_node=8,
        train={},
    )
    assert config.parallel.model_dump(include={*expected}) == expected


def test_a_model_that_fits_is_not_sharded_and_so_may_use_any_optimizer(offline):
    report = burnish.plan(offline(), ["parallel.processes=2", "optimizer.name=muon"])
    assert report.choices["parallel.shard"] == "none"
    reduced = burnish.plan(offline(), ["parallel.processes=2", "parallel.reduce_dtype=bf16"])
    assert reduced.choices["parallel.shard"] == "optimizer"
    assert not any(key.startswith("parallel.") for key in burnish.plan(offline()).choices)

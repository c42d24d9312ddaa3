"""Default LoRA on the recent families: what it reaches, and that PEFT computes the same with it."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from transformers.models.granitemoehybrid import modeling_granitemoehybrid

import burnish
from burnish.batch import build_batch
from burnish.config.model import LoraConfig
from burnish.models import load_frozen, open_trained
from burnish.models.hf_config import model_class
from burnish.models.moe.grouped import GroupedExperts
from burnish.models.shape import measure_shape
from scripts import tiny_families
from tests.helpers import reference, tiny
from tests.helpers.adapter_checks import (
    assert_samples_as_it_scores,
    gradients,
    naive_gradients,
)
from tests.helpers.compiling import compiling_cpu
from tests.helpers.engine_runs import on
from tests.helpers.fake_engines import StandInEngine
from tests.helpers.saved_models import same, weights
from tests.helpers.training import by_position, train_with

pytestmark = pytest.mark.slow

LORA = "model.lora={rank: 4}"
EXPERTS = ["experts.down_proj", "experts.gate_up_proj"]
ROUTERS = ("gate.weight", "router.weight")
OTHER_LAYOUTS = ["llama4_text", "llama4", "jetmoe", "inkling_text"]


@pytest.fixture(scope="module")
def family(model_folder, tmp_path_factory):
    def folder(kind):
        if kind in (*OTHER_LAYOUTS, "dbrx"):
            tiny_families.save_model(kind, path := tmp_path_factory.mktemp(kind))
            tiny.tokenizer().save_pretrained(path)
            return str(path)
        if kind != "gemma4_experts":
            return model_folder(kind)
        return tiny.save_model(tmp_path_factory.mktemp(kind), "gemma4_text", **tiny.GEMMA4_EXPERTS)

    return folder


def stock(base, load_from=None):
    config = transformers.AutoConfig.from_pretrained(base)
    return model_class(config, False).from_pretrained(load_from or base, use_kernels=False)


def adapter_config(run="run"):
    return json.loads(Path(run, "model", "adapter_config.json").read_text())


def planned(recipe, *overrides):
    report = burnish.plan(recipe, overrides)
    return LoraConfig(**report.recipe["model"]["lora"]), "\n".join(report.warnings)


@pytest.mark.parametrize("kind", [*tiny.RECENT, "gemma4_experts", *OTHER_LAYOUTS[1:]])
def test_it_moves_every_projection_and_loads_in_peft_and_transformers(offline, family, kind):
    base, tokens = family(kind), torch.arange(4, 24)[None]
    burnish.train(offline(), [f"model.name={base}", LORA, "train.steps=2", "optimizer.lr=0.02"])
    source = open_trained("run")
    policy = load_frozen(source, "cpu")
    ours = policy(build_batch([reference.episode_of([4], range(5, 24))])).logprobs
    before, adapted = stock(base), peft.PeftModel.from_pretrained(stock(base), "run/model")
    stored = sum(weight.numel() for weight in weights("run/model").values())
    assert measure_shape(source).adapter == stored
    burnish.export("run", to="merged", merge=True)
    merged = stock(base, "merged")
    with torch.no_grad():
        for model in (adapted, stock(base, "run/model"), merged):
            logprobs = model(tokens).logits[0, :-1].log_softmax(-1).gather(1, tokens.T[1:])[:, 0]
            torch.testing.assert_close(ours, logprobs, atol=2e-4, rtol=0)
    frozen = {
        name.split(".", 3)[-1]
        for name, weight in before.named_parameters()
        if ".layers." in name
        and "vision" not in name
        and "rel_logits" not in name  # It is a table of positions.
        and weight.ndim > 1
        and not name.endswith((*ROUTERS, "conv1d.weight", "conv.conv.weight", "A_log"))
        and torch.equal(weight, merged.get_parameter(name))
    }
    assert frozen == ({"mixer.out_proj.weight"} if kind == "nemotron_h" else set())


@pytest.mark.parametrize("kind", [kind for kind in tiny.RECENT if kind != "qwen3_5"])
def test_it_has_pefts_gradients(model_folder, kind):
    policy, _ = tiny.load(model_folder(kind), lora={"rank": 4})
    expected = naive_gradients(reference.plain_model(model_folder(kind), policy))
    reference.assert_gradients_close(gradients(policy), expected, 5e-4)
    assert_samples_as_it_scores(policy)


@pytest.mark.parametrize("kind", ["llama4_text", "jetmoe", "inkling_text"])
def test_experts_in_other_layouts_have_pefts_gradients_and_stay_in_low_rank(
    family, monkeypatch, kind
):
    policy, _ = tiny.load(base := family(kind), lora={"rank": 4})
    expected = naive_gradients(reference.plain_model(base, policy))
    monkeypatch.setattr(peft.tuners.lora.ParamWrapper, "_activate_lora", pytest.fail)
    reference.assert_gradients_close(gradients(policy), expected, 5e-4)
    assert_samples_as_it_scores(policy)


def test_peft_runs_no_adapter_on_what_is_left_frozen(offline, family):
    def run(base, **targets):
        adapted = peft.get_peft_model(tiny.plain(base), peft.LoraConfig(**targets))
        adapted(torch.arange(4, 9)[None])

    for targets in ({"target_modules": ["out_proj"]}, {"target_parameters": ["out_proj.weight"]}):
        with pytest.raises(ValueError, match="incompatible with Mamba"):
            run(family("nemotron_h"), **{"target_modules": []} | targets)
    with pytest.raises(AttributeError, match="'ParamWrapper' object has no attribute"):
        run(base := family("dbrx"), target_modules=[], target_parameters=["mlp.w1"])
    _, warnings = planned(offline(), f"model.name={base}", LORA)
    assert "the experts stay frozen, since PEFT cannot run an adapter on them" in warnings


def test_a_router_in_fp32_is_not_rounded_when_its_bf16_adapter_is_loaded(offline, model_folder):
    burnish.train(offline("sft", "deepseek_v3"), [LORA, "train.steps=1", "precision=bf16"])
    stored = tiny.plain(model_folder("deepseek_v3")).model.layers[1].mlp.gate.weight
    assert torch.equal(load_frozen(open_trained("run"), "cpu").layers[1].mlp.gate.weight, stored)


def test_mambas_fused_kernel_does_not_pass_the_adapter_by(model_folder, monkeypatch):
    def kernel(projected, *_, outproj_weight, **options):
        return projected.new_zeros(*projected.shape[:2], len(outproj_weight))

    policy, _ = tiny.load(model_folder("granitemoehybrid"), lora={})
    expected = gradients(policy)
    monkeypatch.setattr(modeling_granitemoehybrid, "mamba2_split_conv1d_scan_combined", kernel)
    policy, _ = tiny.load(model_folder("granitemoehybrid"), lora={})
    reference.assert_gradients_close(gradients(policy), expected)
    assert all(gradient.any() for gradient in expected.values())


@pytest.mark.parametrize(
    ("lora", "targets", "rank", "warning"),
    [
        ("{rank: 8}", EXPERTS, 4, None),
        ("{rank: 1}", EXPERTS, 1, None),
        ("{expert_rank: 3}", EXPERTS, 3, None),
        ("{target_parameters: down_proj}", ["down_proj"], None, None),
        ("{target_parameters: []}", [], None, "set target_parameters"),
        ("{target_modules: o_proj}", [], None, "set target_parameters"),
        ("{dropout: 0.1}", [], None, "PEFT allows no dropout"),
        ("{dora: true}", [], None, "PEFT allows no dora"),
    ],
)
def test_experts_follow_all_linear_at_a_share_of_the_rank(offline, lora, targets, rank, warning):
    resolved, warnings = planned(offline("sft", "deepseek_v3"), f"model.lora={lora}")
    assert (resolved.target_parameters, resolved.expert_rank) == (targets, rank)
    assert warning in warnings if warning else "frozen" not in warnings


def test_the_experts_rank_reaches_no_linear_layer_of_the_same_name(model_folder):
    lora = {"rank": 4, "expert_rank": 1, "target_parameters": ["*.down_proj"]}
    block = tiny.load(model_folder("deepseek_v3"), lora=lora)[0].layers[1].mlp
    assert block.experts.r == {"default": 1}
    assert block.shared_experts.down_proj.r == {"default": 4}


@pytest.mark.parametrize(
    ("kind", "lora", "message"),
    [
        ("nemotron_h", "{target_modules: out_proj}", "PEFT loads no adapter on out_proj"),
        ("nemotron_h", "{target_modules: '0.mixer.*_proj'}", "PEFT loads no adapter on out_proj"),
        ("llama", "{expert_rank: 2}", "expert_rank: no experts are adapted"),
        ("mixtral", "{expert_rank: 2, dora: true}", "expert_rank: no experts are adapted"),
    ],
)
def test_plan_refuses_what_cannot_act(offline, kind, lora, message):
    with pytest.raises(burnish.InputError, match=message):
        burnish.plan(offline("sft", kind), [f"model.lora={lora}"])


def test_plan_says_what_peft_keeps_frozen(offline):
    assert "out_proj stays frozen" in planned(offline("sft", "nemotron_h"), LORA)[1]


@pytest.mark.parametrize(
    ("engine", "kind", "left_out"),
    [
        ("vllm", "deepseek_v3", "kv_b_proj"),
        ("sglang", "qwen3_next", "in_proj_ba, shared_expert_gate"),
    ],
)
def test_with_a_server_the_default_is_what_it_serves(recipe, model_folder, engine, kind, left_out):
    settings = f"model.name={model_folder(kind)}", f"engine.name={engine}"
    lora, warnings = planned(recipe, *settings, LORA)
    assert lora.target_parameters == []
    assert f"leaves out {left_out}, which" in warnings and "may refuse" not in warnings
    assert "the experts stay frozen, since a server" in warnings
    assert ("on a CPU, vLLM 0.30 computes experts wrongly" in warnings) == (engine == "vllm")
    _, warnings = planned(recipe, *settings, f"model.lora.target_modules=[{left_out}]")
    assert f"may refuse or ignore the adapter on {left_out}." in warnings
    with pytest.raises(burnish.InputError, match=r"target_parameters: .* Set it to \[\]"):
        planned(recipe, *settings, "model.lora.target_parameters=down_proj")


def test_a_server_that_adapts_no_layer_is_refused(recipe, model_folder):
    with pytest.raises(burnish.InputError, match="sglang adapts none of this model's layers"):
        planned(recipe, f"model.name={model_folder('gpt2')}", "engine.name=sglang", LORA)


def test_a_run_keeps_its_servers_targets_when_it_goes_on_locally(recipe, model_folder):

    base = model_folder("deepseek_v3")
    settings = f"model.name={base}", LORA, "method.kl={coef: 0.1}"
    with StandInEngine("vllm", base) as server:
        train_with(recipe, by_position, *settings, "train.steps=1", *on(server))
    names = weights("run/model").keys()
    assert not any("kv_b_proj" in name or ".experts." in name for name in names)
    assert len(train_with(recipe, by_position, *settings, "train.steps=2").metrics) == 2
    assert weights("run/model").keys() == names


@pytest.mark.parametrize("experts", ["auto", "[]"])
def test_a_run_resumes_with_the_targets_that_it_had(offline, experts):
    """With [], it is stored as it was when experts were frozen by default."""
    recipe, settings = offline("dpo", "qwen3_moe"), [LORA, "optimizer.schedule=constant"]
    first = [*settings, f"model.lora.target_parameters={experts}", "train.save_every=2"]
    burnish.train(recipe, [*first, "output=whole"])
    shutil.copytree("whole", "run")
    for folder in ("run/model", "run/checkpoints/step-4"):
        shutil.rmtree(folder)
    manifest = json.loads(Path("run/manifest.json").read_text()) | {"status": "interrupted"}
    manifest["recipe"]["output"] = "run"
    if experts == "[]":
        del manifest["recipe"]["model"]["lora"]["expert_rank"], manifest["unserved_layers"]
    Path("run/manifest.json").write_text(json.dumps(manifest))
    burnish.train(recipe, settings)
    assert same(weights("run/model"), weights("whole/model"))
    assert sorted(adapter_config()["target_parameters"] or []) == EXPERTS * (experts == "auto")


def test_an_adapter_is_continued_with_its_experts_rank(offline):
    recipe = offline("sft", "mixtral")
    burnish.train(recipe, [LORA, "train.steps=1"])
    lora, _ = planned(recipe, "model.name=run", "model.lora={}", "output=next")
    assert (lora.target_parameters, lora.expert_rank) == (EXPERTS, 2)
    with pytest.raises(burnish.InputError, match=r"expert_rank: .* continues has 2"):
        planned(recipe, "model.name=run", "model.lora.expert_rank=4", "output=next")


def test_experts_without_a_gate_are_grouped_and_packed_too(model_folder):
    folder, lora = model_folder("nemotron_h"), {"rank": 4}
    with torch.compiler.set_stance("force_eager"):
        policy, _ = tiny.load(folder, hardware=compiling_cpu(), lora=lora)
        assert isinstance(policy.layers[3].mixer.experts.forward.func.__self__, GroupedExperts)
        expected = naive_gradients(reference.plain_model(folder, policy))
        reference.assert_gradients_close(gradients(policy), expected, 5e-4)
    packed, _ = tiny.load(folder, lora=lora, quantization="nf4")
    assert not packed.layers[3].mixer.experts.get_base_layer().up_proj.numel()
    assert_samples_as_it_scores(packed)


@pytest.mark.parametrize("lora", [{"rank": 1}, {"rank": 4}, {"rank": 4, "expert_rank": 4}])
def test_a_trainer_loads_its_own_state_at_any_rank_of_the_experts(model_folder, tmp_path, lora):
    burnish.Trainer(model_folder("qwen3_moe"), lora=lora).save_state(tmp_path / "state")
    burnish.Trainer(model_folder("qwen3_moe"), lora=lora).load_state(tmp_path / "state")
    frozen = burnish.Trainer(
        model_folder("qwen3_moe"), lora={"rank": lora["rank"], "target_parameters": []}
    )
    with pytest.raises(burnish.InputError, match=r"expert_rank.*'target_parameters': "):
        frozen.load_state(tmp_path / "state")


def test_an_adapter_on_experts_that_a_server_cannot_continue_is_to_be_merged(recipe, model_folder):
    settings = "model.lora={}", "train.steps=1"
    train_with(recipe, by_position, f"model.name={model_folder('qwen3_moe')}", *settings)
    with pytest.raises(burnish.InputError, match="burnish export --merge"):
        burnish.plan(recipe, [*settings, "model.name=run", "output=next", "engine.name=vllm"])

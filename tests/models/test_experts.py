"""Mixtures of experts, against transformers' dequantized models with PEFT."""

import json
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

import burnish
from burnish import InputError
from burnish.batch import build_batch
from burnish.models import choose_hardware, load_frozen, open_trained
from burnish.models.matmul import Matmul
from burnish.models.moe.packed import Mxfp4Weights
from burnish.runs.export import shards
from tests.helpers import reference, texts, tiny
from tests.helpers.adapter_checks import (
    EPISODES,
    PAIRS,
    assert_samples_as_it_scores,
    gradients,
    naive_gradients,
)
from tests.helpers.expert_checks import (
    BOTH,
    KINDS,
    LORA,
    assert_same_logprobs,
    hf_model,
    with_adapter_of,
)
from tests.helpers.instruction_sets import TARGETS
from tests.helpers.real_templates import real
from tests.helpers.training import lines, outcome, write_rows
from tests.helpers.workers import backward, worker_for

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("target", [None, *TARGETS])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_code_decodes_at_every_scale(target, dtype):
    blocks = torch.arange(256, dtype=torch.uint8).repeat(250).view(1, 250, 16, 16)
    packed = Mxfp4Weights(
        blocks, torch.arange(2, 252, dtype=torch.uint8)[None, :, None].repeat(1, 1, 16)
    )
    packed.native = target
    values = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
    row = [values[code] for byte in range(256) for code in (byte % 16, byte // 16)]
    assert packed.matrix(0, dtype).tolist() == [
        [v * 2.0 ** (s - 127) for v in row] for s in range(2, 252)
    ]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("targets", [BOTH, ["1.mlp.experts.down_proj"]], ids=["all", "one"])
def test_logits_and_adapter_gradients_are_pefts(model_folder, kind, native, targets):
    hardware = choose_hardware("cpu", "fp32")
    hardware = hardware if native else replace(hardware, matmul=Matmul())
    policy, _ = tiny.load(
        model_folder(kind), hardware=hardware, lora={"rank": 4, "target_parameters": targets}
    )
    model = with_adapter_of(policy, model_folder(kind))
    assert policy.supports_packing
    tokens = torch.tensor(PAIRS[0][0])
    logits = policy.logits(
        policy.read(build_batch(reference.episodes_of([(PAIRS[0][0], [0])])).tree)
    )
    torch.testing.assert_close(logits, model(tokens[None]).logits[0], atol=1e-4, rtol=1e-4)
    reference.assert_gradients_close(gradients(policy), naive_gradients(model))
    assert_samples_as_it_scores(policy)


@pytest.mark.parametrize("native", [True, False])
def test_all_weights_of_a_dequantized_model_learn_with_its_sinks(model_folder, native):
    hardware = choose_hardware("cpu", "fp32")
    policy, _ = tiny.load(
        model_folder("mxfp4"),
        hardware=hardware if native else replace(hardware, matmul=Matmul()),
    )
    expected = naive_gradients(hf_model(model_folder("mxfp4")))
    ours, sinks = gradients(policy), "model.model.layers.1.self_attn.sinks"
    reference.assert_gradients_close(ours, expected)
    torch.testing.assert_close(ours[sinks], expected[sinks], atol=1e-7, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_every_expert_learns_and_keeps_its_adapter_through_saving_and_merging(
    offline, model_folder, kind, monkeypatch
):
    monkeypatch.setattr(shards, "_SHARD_BYTES", 10**5)
    folder = burnish.train(offline("sft", kind), [*LORA, "train.steps=1"]).model
    policy, base = load_frozen(open_trained("run"), "cpu"), hf_model(model_folder(kind))
    assert_same_logprobs(
        policy, peft.PeftModel.from_pretrained(hf_model(model_folder(kind)), folder)
    )
    assert burnish.export("run", "out", merge=True).logit_error < 1e-5
    assert_same_logprobs(policy, merged := hf_model("out"))
    adapter = load_file(folder / "adapter_model.safetensors")
    for name, nesting in (("gate_up_proj", "base_layer."), ("down_proj", "")):
        prefix = "model.layers.0.mlp.experts."
        down, up = (adapter[f"base_model.model.{prefix}{nesting}lora_{x}.weight"] for x in "AB")
        for expert, gain in enumerate(
            merged.get_parameter(prefix + name) - base.get_parameter(prefix + name)
        ):
            update = 4 * up[:, expert::3] @ down[4 * expert : 4 * expert + 4]
            assert update.abs().max() > 1e-3
            torch.testing.assert_close(
                gain.T if kind in ("mxfp4", "gpt_oss") else gain, update, atol=1e-6, rtol=0
            )


def test_a_packed_run_exports_as_an_adapter_or_in_half_precision(offline):
    burnish.train(offline("sft", "mxfp4"), [*LORA, "precision=bf16"])
    assert burnish.export("run", "adapter").logit_error == 0
    assert 0 < burnish.export("run", "out", merge=True, dtype="bf16").logit_error < 0.1


@pytest.mark.parametrize(
    ("kind", "setting", "message"),
    [
        (
            "mxfp4",
            "model.lora.target_parameters=7.mlp.experts.down_proj",
            "no experts' weight called '7.mlp",
        ),
        ("llama", "model.lora.target_parameters=down_proj", "It has no experts"),
        ("mixtral", "model.lora.target_modules=down_proj", "Experts go in target_parameters"),
        ("mixtral", "model.lora={target_parameters: down_proj, dropout: 0.1}", "no dropout"),
        ("gpt_oss", "model={name: NAME, lora: {}, quantization: mxfp4}", "not stored in MXFP4"),
        ("llama", "model.router_loss=0.01", "no router"),
    ],
)
def test_plan_refuses_what_would_not_act(offline, model_folder, kind, setting, message):
    with pytest.raises(InputError, match=message):
        burnish.plan(offline("sft", kind), [setting.replace("NAME", model_folder(kind))])


@pytest.mark.parametrize("kind", tiny.MIXTURES)
@pytest.mark.parametrize(("budget", "checkpointing"), [(1, False), (999, True)])
def test_the_router_loss_is_transformers_for_each_sequence_and_layer(
    model_folder, kind, budget, checkpointing
):
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    model = hf_model(model_folder(kind))
    layers = (
        model(torch.tensor([p + r[:-1]]), output_router_logits=True).router_logits for p, r in PAIRS
    )
    expected = torch.stack(
        [load_balancing_loss_func((one,), 3, 2) for row in layers for one in row]
    ).mean()
    (0.5 * expected).backward()
    worker = worker_for(tiny.load(model_folder(kind))[0], {}, budget, checkpointing=checkpointing)
    assert backward(worker, EPISODES, router_loss=0.5).router_loss == pytest.approx(expected.item())
    reference.assert_gradients_close(worker.gradients.by_name, naive_gradients(model))


@pytest.mark.parametrize(
    ("method", "precision"),
    [("sft", "bf16"), ("dpo", "fp32"), ("reward", "bf16"), ("grpo", "fp32"), ("grpo", "bf16")],
)
def test_every_method_runs_and_resumes_on_packed_experts(
    offline, recipe, model_folder, method, precision, caplog
):
    file = recipe if method == "grpo" else offline(method)
    settings = [
        *LORA,
        f"model.name={model_folder('mxfp4')}",
        f"precision={precision}",
        "model.router_loss=0.01",
    ]
    for output, steps in (("straight", 4), ("run", 2), ("run", 4)):
        metrics = burnish.train(
            file, [*settings, f"output={output}", f"train.steps={steps}"]
        ).metrics
    assert outcome("run") == outcome("straight") and "one sequence at a time" not in caplog.text
    assert any(line["grad_norm"] > 0 and line["router_loss"] > 1 for line in metrics)
    assert "quantization: mxfp4" in Path("run/recipe.yaml").read_text()


def test_the_bundled_recipe_trains_harmony_and_shows_each_language(tmp_path):
    tokenizer = real("gptoss").tokenizer
    tokenizer.eos_token = "<|return|>"
    shapes = {
        "num_hidden_layers": 24,
        "layer_types": None,
        "vocab_size": 320,
        "max_position_embeddings": 2048,
    }
    model = tiny.save_model(tmp_path / "model", "mxfp4", **shapes)
    tokenizer.save_pretrained(model)
    rows = [
        texts.chat(f"{n}?", ("Voyons", "Yes"), reasoning_language="French", final="Yes")
        for n in range(5)
    ]
    for row in rows:
        row["messages"][0]["thinking"] = None
        row["messages"].insert(
            0, {"role": "system", "content": "reasoning language: French", "thinking": None}
        )
    settings = [f"model.name={model}", f"data.train={write_rows(tmp_path / 'rows.jsonl', rows)}"]
    settings += [
        f"output={tmp_path / 'run'}",
        "train.steps=1",
        "train.batch_size=1",
        "sampling.max_new_tokens=2",
    ]
    report = burnish.plan("gpt-oss-20b-reasoning", [*settings, "method.train_on=assistant"])
    context, reply = (piece["text"] for piece in report.samples[0][0]["pieces"])
    assert "Current date: 2026-01-01" in context and "reasoning language: French" in context
    assert (
        reply == "<|channel|>analysis<|message|>Voyons<|end|>"
        "<|start|>assistant<|channel|>final<|message|>Yes<|return|>"
    )
    result = burnish.train("gpt-oss-20b-reasoning", settings)
    assert (
        len(json.loads((result.model / "adapter_config.json").read_text())["target_parameters"])
        == 6
    )
    shown = lines(result.output / "showcase.jsonl")
    assert len({line["system"] for line in shown}) == 10 and shown[2]["system"].endswith("French")


def test_all_linear_leaves_the_experts_alone_beside_a_dense_layer(offline, tmp_path):
    model = tiny.save_model(tmp_path / "mixed", "qwen3_moe", mlp_only_layers=[0])
    folder = burnish.train(offline(), [f"model.name={model}", "model.lora.dropout=0.1"]).model
    names = " ".join(load_file(folder / "adapter_model.safetensors"))
    assert "0.mlp.gate_proj" in names and "experts" not in names
    assert burnish.export("run", "out", merge=True).logit_error < 1e-5

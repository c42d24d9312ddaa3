"""Experts in NF4, against bitsandbytes' codes and a plain model with the decoded weights."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

import burnish
from burnish.batch import build_batch
from burnish.config.model import ModelConfig
from burnish.models import choose_hardware, load_frozen, nf4, open_model, open_trained
from burnish.models.memory import MemoryEstimate, Workload, peak_bytes
from burnish.models.moe.packed import Mxfp4Weights, Nf4Weights, PackedWeights
from burnish.models.shape import measure_shape
from burnish.runs.export import shards
from burnish.sampling import LocalEngine, Request, SamplingParams
from tests.helpers import reference, tiny, vision
from tests.helpers.adapter_checks import (
    assert_samples_as_it_scores,
    gradients,
    naive_gradients,
)
from tests.helpers.compiling import compiling_cpu
from tests.helpers.expert_checks import BOTH, LORA, assert_same_logprobs
from tests.helpers.instruction_sets import TARGETS
from tests.helpers.saved_models import weights
from tests.helpers.training import lines, outcome

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")


def through_bitsandbytes(weight):
    """Round rows with bitsandbytes. Ours keeps each block's scale in bf16."""
    nf4.import_bitsandbytes()
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    size = 64 if weight.shape[-1] % 64 == 0 else 32
    codes, state = quantize_4bit(weight.contiguous(), blocksize=size, quant_type="nf4")
    state.dtype = torch.float32
    return dequantize_4bit(codes, state)


def in_bf16(folder, kind):
    model = tiny.plain(tiny.save_model(folder, kind), dtype=torch.bfloat16)
    model.float().save_pretrained(folder)
    return str(folder)


def decoded_model(folder):
    options = nf4.loading_kwargs(torch.float32, "cpu", None)
    model = tiny.plain(
        folder, attn_implementation="eager", experts_implementation="eager", **options
    ).dequantize()
    for module in model.modules():
        for weight in module.parameters(False) if hasattr(module, "is_transposed") else ():
            if weight.ndim == 3:
                rows = weight.data.mT if module.is_transposed else weight.data
                rows.copy_(through_bitsandbytes(rows))
    return model


@pytest.mark.parametrize("target", [None, *TARGETS])
@pytest.mark.parametrize("inputs", [128, 96])
def test_the_values_are_bitsandbytes(target, inputs):
    weights = torch.randn(3, 20, inputs, generator=torch.Generator().manual_seed(0)).bfloat16()
    weights[1, 2] = 0
    packed, expected = Nf4Weights.of(weights, CPU), through_bitsandbytes(weights)
    packed.native = target
    for dtype in torch.float32, torch.bfloat16:
        ours = torch.stack([packed.matrix(expert, dtype) for expert in range(3)])
        assert torch.equal(ours, expected.to(dtype))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 7, 32])
def test_a_few_rows_are_multiplied_as_by_the_decoded_matrix(target, dtype, rows):
    generator = torch.Generator().manual_seed(0)
    in_nf4 = Nf4Weights.of(torch.randn(2, 20, 192, generator=generator), CPU)
    blocks = in_nf4.blocks.view(2, 20, 6, 16)
    x = torch.randn(rows, 192, generator=generator).to(dtype).float()
    for packed in in_nf4, Mxfp4Weights(blocks, blocks[..., 0] % 4 + 123):
        expected = x.double() @ packed.matrix(1, dtype).double().T
        packed.native = target
        torch.testing.assert_close(packed.product(1, x, dtype), expected.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [*tiny.MIXTURES, "deepseek_v3"])
@pytest.mark.parametrize("grouped", [False, True])
@torch.compiler.set_stance("force_eager")
def test_gradients_are_those_of_the_decoded_weights(tmp_path, kind, grouped):
    folder, lora = in_bf16(tmp_path, kind), {"rank": 4, "target_parameters": BOTH}
    hardware = compiling_cpu() if grouped else None
    policy, _ = tiny.load(folder, hardware=hardware, lora=lora, quantization="nf4")
    assert not any(p.numel() for p in policy.parameters() if p.ndim == 3)
    config = copy.deepcopy(policy.model.active_peft_config)
    model = peft.get_peft_model(decoded_model(folder), config)
    adapter = {name: w for name, w in policy.model.state_dict().items() if "lora_" in name}
    assert not model.load_state_dict(adapter, strict=False).unexpected_keys
    reference.assert_gradients_close(gradients(policy), naive_gradients(model))
    if not grouped:
        assert_samples_as_it_scores(policy)


@pytest.mark.skipif(not TARGETS, reason="it needs the CPU's kernels")
@pytest.mark.parametrize(("kind", "quantization"), [("qwen3_moe", "nf4"), ("mxfp4", "auto")])
def test_sampling_decodes_no_matrix_and_training_keeps_none(
    model_folder, monkeypatch, kind, quantization
):
    policy, _ = tiny.load(model_folder(kind), lora={}, quantization=quantization)
    decoded, decode = [], PackedWeights.matrix
    monkeypatch.setattr(PackedWeights, "matrix", lambda *a: decoded.append(a[1]) or decode(*a))
    with LocalEngine(policy, 8, 64).serving(0) as sample:
        sample([Request((1, 5, 14), tuple(range(8)))], SamplingParams(4))
    assert not decoded
    policy(build_batch(reference.episodes_of([([5], [6])]))).logprobs.sum().backward()
    assert len(decoded) == 2 * 2 * 2  # Layers, experts for the one token, and matrices.


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is built only for Linux")
@pytest.mark.parametrize(("action", "interprets"), [("interpret", "1"), ("compile", "0")])
def test_the_gpus_kernel_without_a_gpu(model_folder, action, interprets, tmp_path):
    variables = {"TRITON_INTERPRET": interprets, "TRITON_CACHE_DIR": str(tmp_path)}
    script = ["-m", "tests.helpers.expert_kernel_checks", action, model_folder("qwen3_moe")]
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, *script], cwd=root, env=os.environ | variables, check=True)


@pytest.mark.parametrize(
    ("method", "precision"), [("dpo", "fp32"), ("grpo", "bf16"), ("reward", "bf16")]
)
def test_a_run_resumes_and_exports(offline, recipe, model_folder, method, precision):
    settings = [*LORA, f"model.name={model_folder('qwen3_moe')}", "model.quantization=nf4"]
    for output, steps in (("straight", 2), ("run", 1), ("run", 2)):
        changes = f"precision={precision}", f"output={output}", f"train.steps={steps}"
        burnish.train(recipe if method == "grpo" else offline(method), [*settings, *changes])
    assert outcome("run") == outcome("straight")
    assert burnish.export("run", "adapter").logit_error == 0
    assert burnish.export("adapter", "out", merge=True).logit_error < 1e-4
    if precision == "fp32":
        assert_same_logprobs(load_frozen(open_trained("run"), "cpu"), tiny.plain("out"))


@pytest.mark.parametrize("kind", ["mixtral", "deepseek_v3", "gpt_oss", "qwen3_5_moe"])
def test_a_merge_expands_a_layer_at_a_time_and_keeps_the_stored_names(
    offline, model_folder, tmp_path_factory, monkeypatch, kind
):
    has_tower = kind in vision.RECENT
    base = vision.model_folder(kind, tmp_path_factory) if has_tower else model_folder(kind)
    burnish.train(offline(), [*LORA, f"model.name={base}", "model.quantization=nf4"])
    monkeypatch.setattr(shards, "_SHARD_BYTES", 10**5)
    monkeypatch.setattr("burnish.models.load.unpack_nf4_experts", pytest.fail)
    assert burnish.export("run", "out", merge=True).logit_error < 1e-4
    index = json.loads(Path("out/model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == weights(base).keys()
    assert_same_logprobs(load_frozen(open_trained("run"), "cpu"), tiny.plain("out"))


def test_a_run_that_began_with_unquantized_experts_keeps_them(offline, monkeypatch):
    recipe, settings = offline("sft", "mixtral"), ["model.lora={}", "model.quantization=nf4"]
    with monkeypatch.context() as patch:
        patch.setattr("burnish.models.load.expert_weights", lambda model: {})
        burnish.train(recipe, [*settings, "output=straight", "train.steps=2"])
        burnish.train(recipe, [*settings, "train.steps=1"])
    for path in (*Path("run").rglob("base_model.json"), Path("run/manifest.json")):
        stored = json.loads(path.read_text())
        del stored.get("choices", stored)["nf4_experts"]
        if "checkpoints" not in path.parts:  # Those have checksums.
            path.write_text(json.dumps(stored))
    assert not open_trained("run").nf4_experts
    burnish.train(recipe, [*settings, "train.steps=2"])
    assert [line["loss"] for line in lines("run/metrics.jsonl")] == [
        line["loss"] for line in lines("straight/metrics.jsonl")
    ]
    policy = load_frozen(open_trained("run"), "cpu")
    assert all(p.numel() for p in policy.parameters())


def test_a_30b_model_is_planned_to_fit_a_24_gb_card(tmp_path):
    shapes = {"num_hidden_layers": 48, "num_key_value_heads": 4, "head_dim": 128}
    transformers.Qwen3MoeConfig(**shapes, dtype="bfloat16").save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    shape = measure_shape(open_model(ModelConfig(name=str(tmp_path), lora={}, quantization="nf4")))
    assert shape.parameters == pytest.approx(30.5e9, rel=0.01)
    estimate = MemoryEstimate(shape, choose_hardware("cuda", "bf16", assume_gpu=True), "nf4")
    assert 16 * 2**30 < peak_bytes(estimate.parts(Workload(2048, 2048, True))) < 23 * 2**30

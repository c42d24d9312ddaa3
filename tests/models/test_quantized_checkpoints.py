"""Checkpoints that are stored quantized, against transformers' reading of them."""

import json
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import burnish
from burnish import InputError
from burnish.batch import build_batch
from burnish.models import load_frozen, nf4, open_trained
from burnish.models.load import frozen_estimate
from tests.helpers import reference, tiny
from tests.helpers.adapter_checks import PAIRS
from tests.helpers.training import outcome

pytestmark = pytest.mark.slow
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
BY_ROW = {"quant_method": "compressed-tensors", "format": "float-quantized"}
FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


def rewritten(origin, folder, settings, encode):
    """Copy a model with each projection as `encode(name, weight)` gives its tensors."""
    shutil.copytree(origin, folder)
    path, tensors = Path(folder, "model.safetensors"), {}
    for name, weight in load_file(path).items():
        is_matrix = weight.ndim == 2 and name.endswith(".weight")
        is_projection = is_matrix and ("proj" in name or ".experts." in name)
        tensors |= encode(name, weight) if is_projection else {name: weight}
    save_file(tensors, path, {"format": "pt"})
    config = json.loads((path := Path(folder, "config.json")).read_text())
    path.write_text(json.dumps(config | ({"quantization_config": settings} if settings else {})))
    return str(folder)


def to_fp8(weight, block):
    """Return the codes, the scales and the values, one block at a time."""
    counts = [math.ceil(size / side) for size, side in zip(weight.shape, block, strict=True)]
    codes, scales, values = weight.to(torch.float8_e4m3fn), torch.empty(counts), weight.clone()
    for i, j in torch.cartesian_prod(*map(torch.arange, counts)).tolist():
        part = slice(i * block[0], (i + 1) * block[0]), slice(j * block[1], (j + 1) * block[1])
        scales[i, j] = weight[part].abs().max() / 448
        codes[part] = (weight[part] / scales[i, j]).to(codes.dtype)
        values[part] = codes[part].float() * scales[i, j]
    return codes, scales, values


def in_fp8(origin, folder, settings=FP8, block=(32, 32), suffix="_scale_inv"):
    def encode(name, weight):
        codes, scales, _ = to_fp8(weight, block)
        return {name: codes, name + suffix: scales.squeeze() if scales.numel() == 1 else scales}

    return rewritten(origin, folder, settings, encode)


def in_bitsandbytes(origin, folder, **settings):
    nf4.import_bitsandbytes()
    config = transformers.BitsAndBytesConfig(**settings)
    tiny.plain(origin, quantization_config=config, device_map={"": "cpu"}).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def assert_scores_as(folder, model, tolerance=1e-4):
    policy = load_frozen(open_trained(str(folder)), "cpu")
    ours = policy(build_batch(reference.episodes_of(PAIRS[:1]), share=False)).logprobs
    expected = reference.logprobs(model, PAIRS[:1])[0]
    torch.testing.assert_close(ours, expected.float(), atol=tolerance, rtol=tolerance)
    return policy


def held_bytes(policy):
    states = [p.quant_state for p in policy.parameters() if nf4.is_packed(p)]
    tensors = [*policy.parameters(), *policy.buffers(), *(state.absmax for state in states)]
    return sum(tensor.nbytes for tensor in tensors)


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "mixtral"])
def test_fp8_is_read_as_transformers_reads_it(model_folder, tmp_path, kind):
    folder = in_fp8(model_folder(kind), tmp_path / "fp8")
    dequantizing = transformers.FineGrainedFP8Config(dequantize=True)
    assert_scores_as(folder, tiny.plain(folder, quantization_config=dequantizing))


@pytest.mark.parametrize(
    ("kind", "settings", "block", "suffix"),
    [
        ("deepseek_v3", FP8 | {"weight_block_size": [40, 48]}, (40, 48), "_scale_inv"),
        ("nemotron_h", FP8, (32, 32), "_scale_inv"),
        ("gemma4_text", BY_ROW, (1, 999), "_scale"),
        ("qwen3_5", {"quant_method": "modelopt", "quant_algo": "FP8"}, (999, 999), "_scale"),
    ],
    ids=["blocks that are cut short", "whole blocks", "rows", "whole matrices"],
)
def test_fp8_scales_may_serve(model_folder, tmp_path, kind, settings, block, suffix):
    folder = in_fp8(model_folder(kind), tmp_path / "fp8", settings, block, suffix)
    plain = rewritten(
        model_folder(kind), tmp_path / "plain", None, lambda k, w: {k: to_fp8(w, block)[2]}
    )
    assert_scores_as(folder, tiny.plain(plain))


@pytest.mark.parametrize(
    ("settings", "packed"),
    [
        (FOUR_BITS, 14),
        ({"load_in_4bit": True, "llm_int8_skip_modules": ["lm_head", "model.layers.0.mlp"]}, 11),
        (FOUR_BITS | {"bnb_4bit_quant_storage": "bfloat16"}, 14),
        ({"load_in_8bit": True}, 0),
    ],
    ids=["nf4", "fp4 in some layers", "nf4 stored as bf16", "int8"],
)
def test_bitsandbytes_is_read_as_transformers_reads_it(model_folder, tmp_path, settings, packed):
    folder = in_bitsandbytes(model_folder("qwen2"), tmp_path / "packed", **settings)
    policy = assert_scores_as(folder, tiny.plain(folder).dequantize())
    assert sum(map(nf4.is_packed, policy.parameters())) == packed
    estimate = frozen_estimate(open_trained(folder), policy.hardware)
    assert estimate.weights == pytest.approx(held_bytes(policy), rel=0.01)


def test_experts_that_bitsandbytes_stored_one_by_one_stay_packed(model_folder, tmp_path):
    nf4.import_bitsandbytes()
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    def quantized(weight):
        return quantize_4bit(weight.bfloat16(), quant_type="nf4")

    def encode(name, weight):
        codes, state = quantized(weight)
        return {name: codes} | {f"{name}.{k}": v for k, v in state.as_dict(packed=True).items()}

    def decode(name, weight):
        codes, state = quantized(weight)
        state.dtype = torch.float32
        return {name: dequantize_4bit(codes, state)}

    origin = model_folder("qwen3_moe")
    folder = rewritten(origin, tmp_path / "packed", FOUR_BITS, encode)
    policy = assert_scores_as(
        folder, tiny.plain(rewritten(origin, tmp_path / "plain", None, decode))
    )
    assert not any(p.numel() for p in policy.parameters() if p.ndim == 3)
    estimate = frozen_estimate(open_trained(folder), policy.hardware)
    assert estimate.weights == pytest.approx(held_bytes(policy), rel=0.01)


@pytest.mark.parametrize(
    ("kind", "bits"), [("llama", "int8"), ("qwen3_moe", "int4"), ("qwen3_5", "int8")]
)
def test_a_quantized_export_is_read_as_transformers_reads_it(model_folder, tmp_path, kind, bits):
    if bits == "int4":
        pytest.importorskip("compressed_tensors")
    burnish.export(model_folder(kind), tmp_path / "out", quantize=bits)
    auto = "AutoModelForImageTextToText" if kind == "qwen3_5" else "AutoModelForCausalLM"
    plain = getattr(transformers, auto).from_pretrained(tmp_path / "out", use_kernels=False)
    assert_scores_as(tmp_path / "out", plain)


@pytest.mark.parametrize("stored", ["fp8", "nf4", "int8 export"])
def test_an_adapter_trains_resumes_merges_and_loads_in_peft(offline, model_folder, stored):
    if stored == "int8 export":
        base = burnish.export(model_folder(), "base", quantize="int8").folder
    else:
        store = in_fp8 if stored == "fp8" else in_bitsandbytes
        base = store(model_folder(), "base", **FOUR_BITS if stored == "nf4" else {})
    settings = [f"model.name={base}", "model.lora={}", "optimizer.lr=1e-2"]
    for output, steps in (("straight", 2), ("run", 1), ("run", 2)):
        burnish.train(offline(), [*settings, f"output={output}", f"train.steps={steps}"])
    assert outcome("run") == outcome("straight")
    assert ("quantization: nf4" in Path("run/recipe.yaml").read_text()) == (stored == "nf4")
    plain = tiny.plain(base)
    plain = plain.dequantize() if stored == "nf4" else plain
    assert_scores_as("run", peft.PeftModel.from_pretrained(plain, "run/model"))
    burnish.export("run", "merged", merge=True)
    assert "quantization_config" not in Path("merged/config.json").read_text()
    assert_scores_as("run", tiny.plain("merged"))


def test_all_weights_train_from_fp8_and_nf4_may_pack_it(offline, model_folder):
    base = in_fp8(model_folder("qwen3_moe"), "base")
    full = burnish.train(offline(), [f"model.name={base}", "train.steps=1"])
    assert_scores_as("run", tiny.plain(full.model))
    settings = [f"model.name={base}", "model.lora={}", "model.quantization=nf4", "output=packed"]
    packed = burnish.train(offline(), [*settings, "train.steps=1"])
    assert 0 < abs(packed.metrics[0]["loss"] / full.metrics[0]["loss"] - 1) < 0.1


@pytest.mark.parametrize(
    ("settings", "suffix", "message"),
    [
        ({"quant_method": "awq"}, "_scale", "quantized with awq, which Burnish does not read"),
        (BY_ROW | {"format": "pack-quantized"}, "_scale", "compressed-tensors pack-quantized"),
        (FP8, "_factors", "float8_e4m3fn, without scales"),
        (FP8 | {"weight_block_size": [8, 8]}, "_scale_inv", "do not fit its blocks"),
    ],
)
def test_what_cannot_be_decoded_is_refused(model_folder, tmp_path, settings, suffix, message):
    folder = in_fp8(model_folder(), tmp_path / "fp8", settings, (24, 24), suffix)
    with pytest.raises(InputError, match=message):
        load_frozen(open_trained(folder), "cpu")

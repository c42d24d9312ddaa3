"""Recognize checkpoints that are stored quantized, and decode their weights."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.models.moe.packed import Mxfp4Weights
from burnish.models.nf4 import import_bitsandbytes
from burnish.utils.errors import InputError, require_extra

StoredFormat = Literal[
    "mxfp4", "bitsandbytes 4-bit", "bitsandbytes 8-bit", "fp8", "torchao", "int4"
]
TensorReader = Callable[[], Tensor]

QUANT_STATE = ".quant_state.bitsandbytes__"
"""Each 4-bit weight has a tensor whose name is the weight's, then this, then nf4 or fp4."""
_STATISTICS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_FP8_BLOCK = (128, 128)


def quantization_of(config: Any) -> Mapping[str, Any]:
    found = (getattr(c, "quantization_config", None) for c in (config, config.get_text_config()))
    return next(filter(None, found), {})


def pop_stored_format(config: Any, name: str) -> StoredFormat | None:
    """Hide the quantization from transformers, since Burnish reads it itself, and name it."""
    if not (settings := quantization_of(config)):
        return None
    if (found := _format(settings, config.model_type)) is None:
        kind = [settings.get(key) for key in ("quant_method", "format", "quant_algo")]
        raise InputError(
            f"model.name: {name} is quantized with {' '.join(map(str, filter(None, kind)))}, "
            "which Burnish does not read. It reads bitsandbytes, FP8, torchao, symmetric int4 of "
            "compressed-tensors and gpt-oss's MXFP4. Use one of those, or the unquantized weights."
        )
    if found == "torchao":
        require_extra("torchao", "quantize", "model.name")
    if found == "bitsandbytes 4-bit":
        require_extra("bitsandbytes", "qlora", "model.name")
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return found


def _format(settings: Mapping[str, Any], model_type: str) -> StoredFormat | None:
    match settings:
        case {"load_in_4bit": True}:
            return "bitsandbytes 4-bit"
        case {"load_in_8bit": True}:
            return "bitsandbytes 8-bit"
        case {"quant_method": "mxfp4"} if model_type == "gpt_oss":
            return "mxfp4"
        case {"quant_method": "torchao"}:
            return "torchao"
        case {"quant_method": "fp8" | "fbgemm_fp8"} | {"quant_algo": "FP8"}:
            return "fp8"
        case {"quant_method": "compressed-tensors", "format": "float-quantized"}:
            return None if settings.get("transform_config") else "fp8"  # It would rotate inputs.
        case {"quant_method": "compressed-tensors", "format": "pack-quantized"}:
            schemes = [*(settings.get("config_groups") or {}).values()]
            is_plain = schemes and all(map(_is_plain_int4, schemes))
            return "int4" if is_plain and not settings.get("transform_config") else None
    return None


def _is_plain_int4(scheme: Mapping[str, Any]) -> bool:
    weights = scheme.get("weights") or {}
    match weights:
        case {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}:
            return weights.get("actorder") in (None, "weight", "static")  # Groups are contiguous.
    return False


@dataclass(frozen=True)
class StoredMxfp4:
    blocks: TensorReader
    scales: TensorReader

    def packed(self) -> Mxfp4Weights:
        return Mxfp4Weights(self.blocks(), self.scales())

    def __call__(self) -> Tensor:
        """Return [experts, inputs, outputs], as gpt-oss has them, in bf16, which is exact."""
        packed = self.packed()
        count, outputs, blocks, _ = packed.blocks.shape
        weights = torch.empty(count, blocks * packed.block_size, outputs, dtype=torch.bfloat16)
        for expert, weight in enumerate(weights):
            weight.copy_(packed.matrix(expert, torch.bfloat16).T)
        return weights


@dataclass(frozen=True)
class Stored4bit:
    codes: TensorReader
    statistics: Mapping[str, TensorReader]

    def packed(self, dtype: torch.dtype, device: torch.device) -> Any:
        """Return bitsandbytes' parameter, which decodes to `dtype`."""
        import_bitsandbytes()
        from bitsandbytes.nn import Params4bit

        statistics = {name: read() for name, read in self.statistics.items()}
        codes = self.codes().view(torch.uint8)  # For FSDP, some store their bytes as bf16.
        weight = Params4bit.from_prequantized(codes, statistics, device=device)
        weight.quant_state.dtype = dtype
        return weight

    def __call__(self) -> Tensor:
        weight = self.packed(torch.float32, torch.device("cpu"))
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(weight.data, weight.quant_state)


def with_decoding(
    stored: Mapping[str, TensorReader],
    settings: Mapping[str, Any],
    metadata_of: Callable[[str], str | None],
) -> dict[str, TensorReader]:
    """Replace the tensors that make up each quantized weight by one reader of its values.

    `settings` are the config's `quantization_config`. `metadata_of` looks a weight up in the
    files' metadata, where torchao describes it.
    """
    readers = dict(stored)
    for key in stored if settings else ():
        if QUANT_STATE in key:
            name = key.partition(QUANT_STATE)[0]
            parts = [
                part for part in (key, *(f"{name}.{s}" for s in _STATISTICS)) if part in stored
            ]
            readers[name] = Stored4bit(stored[name], {part: readers.pop(part) for part in parts})
        elif key.endswith(".SCB"):
            name = key.removesuffix("SCB") + "weight"
            readers[name] = partial(_decode_int8, stored[name], readers.pop(key))
        elif (
            key.endswith("_blocks") and f"{(name := key.removesuffix('_blocks'))}_scales" in stored
        ):
            readers[name] = StoredMxfp4(readers.pop(key), readers.pop(f"{name}_scales"))
        elif key.endswith(".weight_packed"):
            name = key.removesuffix("_packed")
            readers[name] = partial(_decode_int4, readers.pop(key), readers.pop(f"{name}_scale"))
            readers.pop(f"{name}_shape", None)
        elif key.endswith("._weight_qdata"):
            prefix, name = key.removesuffix("qdata"), key.removesuffix("_weight_qdata") + "weight"
            if (description := metadata_of(name)) is None:
                raise ValueError(f"torchao's description of {name} is missing from its files")
            parts = json.loads(description)["_tensor_data_names"]
            tensors = {part: readers.pop(prefix + part) for part in parts}
            readers[name] = partial(_decode_torchao, description, tensors)
        elif (
            key.endswith(("_scale", "_scale_inv"))
            and (name := key.rpartition("_scale")[0]) in stored
        ):
            block = settings.get("weight_block_size") or _FP8_BLOCK
            readers[name] = partial(_decode_fp8, name, stored[name], readers.pop(key), block)
    return readers


def _decode_int8(codes: TensorReader, row_maxima: TensorReader) -> Tensor:
    return codes().float() * (row_maxima().float()[:, None] / 127)


def _decode_int4(codes: TensorReader, scales: TensorReader) -> Tensor:
    """A byte holds two values, the first in its low half, each offset by 8."""
    pairs, factors = codes().view(torch.uint8), scales().float()
    values = torch.stack([pairs & 15, pairs >> 4], -1).view(*factors.shape, -1).float()
    return values.sub_(8).mul_(factors[..., None]).flatten(1)


def _decode_fp8(
    name: str, codes: TensorReader, scales: TensorReader, block: tuple[int, int]
) -> Tensor:
    """One scale serves a matrix, a row or a block. The last blocks may be cut short."""
    weight, factors = codes(), scales()
    if weight.itemsize > 1 or not weight.is_floating_point():
        raise ValueError(f"{name} is stored as {weight.dtype}, which is not FP8")
    factors = (factors.float() - 127).exp2() if factors.dtype == torch.uint8 else factors.float()
    factors = factors.view(*factors.shape, *[1] * (weight.ndim - factors.ndim))
    for axis, usual in zip((-2, -1), block, strict=True):
        size, count = weight.shape[axis], factors.shape[axis]
        if (is_usual := math.ceil(size / usual) == count) or size % count == 0:
            indices = torch.arange(size) // (usual if is_usual else size // count)
            factors = factors.index_select(axis, indices)
        else:
            raise ValueError(f"the scales of {name} do not fit its blocks of {list(block)}")
    return factors.mul(weight.float())


def _decode_torchao(description: str, parts: Mapping[str, TensorReader]) -> Tensor:
    from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict

    def build(device: str) -> Any:
        tensors = {f"layer._weight_{name}": read().to(device) for name, read in parts.items()}
        metadata = {"tensor_names": '["layer.weight"]', "layer.weight": description}
        return unflatten_tensor_state_dict(tensors, metadata)[0]["layer.weight"]

    if "act_pre_scale" in parts:
        raise ValueError("its torchao layers scale their inputs, which Burnish does not do")
    if "scale_and_zero" not in parts:
        return build("cpu").dequantize()
    if not torch.cuda.is_available():
        raise ValueError("torchao packed its int4 weights for CUDA, and reads them only there")
    weight = build("cuda")  # This layout is known only to the kernel that multiplies by it.
    return F.linear(torch.eye(weight.shape[1], dtype=weight.dtype, device="cuda"), weight).T.cpu()

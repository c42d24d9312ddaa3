"""Load a model one weight at a time, so that converted weights are never all held at once."""

import math
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from burnish.models import nf4
from burnish.models.files.location import report_load_errors
from burnish.models.files.quantized import Stored4bit, StoredMxfp4, TensorReader
from burnish.models.files.readers import StoredTensor, stored_readers
from burnish.models.fp32_weights import stays_in_fp32
from burnish.models.lora.targets import expert_weights
from burnish.models.moe.expert_weights import STORAGE_SUFFIX, is_experts
from burnish.models.moe.packed import Nf4Weights
from burnish.models.nf4_targets import nf4_weights
from burnish.models.spec import ModelSpec, meta_model
from burnish.utils.errors import InputError

_READER = "read_values"


def load_lazily(
    source: ModelSpec, config: Any, dtype: torch.dtype, device: torch.device, defers: bool = False
) -> tuple[Any, set[str]]:
    """Return the model and the names of its missing weights. Only NF4 ones are on the device.

    With `defers`, the experts' weights stay in their files until `take_values` reads them.
    """
    with torch.device("meta"):
        model = source.model_class.from_config(
            config,
            dtype=dtype,
            attn_implementation=source.hf_attention,
            trust_remote_code=source.settings.trust_remote_code,
        )
    readers, _ = stored_readers(source.base, model)
    quantization, missing = source.settings.quantization, load_buffers(model, readers)
    in_nf4 = nf4_weights(model, source) if quantization == "nf4" else set()
    for name, shape in [(name, parameter.shape) for name, parameter in model.named_parameters()]:
        path, _, leaf = name.rpartition(".")
        module, read = model.get_submodule(path), readers.get(name)
        weight: Any
        if is_experts(module) and len(shape) == 3 and (name in in_nf4 or quantization == "mxfp4"):
            as_rows = (shape[0], shape[2], shape[1]) if module.is_transposed else shape
            if name in in_nf4:
                storage = _quantized(stored_values(name, read, shape), module.is_transposed, device)
            else:
                storage = _packed(read, as_rows) if isinstance(read, StoredMxfp4) else None
            setattr(module, leaf + STORAGE_SUFFIX, storage)
            # PEFT needs the shape, which this has without the memory.
            weight = storage and torch.zeros((), dtype=dtype).expand(shape)
        elif defers and read and is_experts(module) and len(shape) == 3:
            kind = torch.float32 if stays_in_fp32(model, name) else dtype
            # It takes no memory, and spoils any result that uses it unread.
            unread = nn.Parameter(torch.full((), math.nan, dtype=kind).expand(shape))
            setattr(unread, _READER, partial(_read_deferred, source, name, read, shape))
            setattr(module, leaf, unread)
            continue
        elif name in in_nf4 and isinstance(read, Stored4bit):
            weight = read.packed(dtype, device)
            weight = weight if weight.quant_state.shape == shape else None
        elif (weight := stored_values(name, read, shape)) is not None:
            weight = weight.to(torch.float32 if stays_in_fp32(model, name) else dtype)
        if weight is None:
            missing.add(name)
            setattr(module, leaf, nn.Parameter(torch.empty(shape, dtype=dtype)))
        elif name in in_nf4 and len(shape) == 2:
            nf4.replace_linear(model, path, weight, device)
        else:
            setattr(module, leaf, nn.Parameter(weight))
    model.tie_weights()
    with suppress(OSError):
        base = source.base
        model.generation_config = GenerationConfig.from_pretrained(base.name, **base.hub_kwargs)
    return model.eval(), missing


def converts_experts(source: ModelSpec) -> bool:
    """Say whether the experts' weights must be stacked or decoded, and so cannot be mapped."""
    if not (stacks := expert_weights(model := meta_model(source))):
        return False
    readers, _ = stored_readers(source.base, model)
    return not all(isinstance(readers.get(name), StoredTensor | None) for name in stacks)


def take_values(parameter: Tensor) -> Tensor:
    """Return a parameter's values. Deferred ones are read, only once, and it does not keep them."""
    read = vars(parameter).pop(_READER, None)
    return read().to(parameter.dtype) if read else parameter.data


def _read_deferred(source: ModelSpec, name: str, read: TensorReader, shape: torch.Size) -> Tensor:
    with report_load_errors(source.settings.name):
        if (weight := stored_values(name, read, shape)) is not None:
            return weight
    key = "model.config" if source.settings.config else "model.name"
    raise InputError(f"{key}: {name} has another shape in {source.base.name} than in the config.")


def load_buffers(model: Any, readers: dict[str, TensorReader]) -> set[str]:
    """Compute those that are not stored, such as RoPE's frequencies, and name any missing ones."""
    buffers, stored = dict(model.named_buffers(remove_duplicate=False)), model.state_dict()

    def assign(name: str, value: Tensor) -> None:
        path, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(path), leaf, value)

    for name, buffer in buffers.items():
        assign(name, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()  # The parameters have no memory yet, so this is quick.
    missing = set()
    for name in buffers.keys() & stored.keys():
        exact = stays_in_fp32(model, name)
        if name in readers and (value := readers[name]()).shape == buffers[name].shape:
            assign(name, value.to(torch.float32 if exact else buffers[name].dtype))
        else:
            missing.add(name)
    return missing


def stored_values(name: str, read: TensorReader | None, shape: torch.Size) -> Tensor | None:
    """Return a weight, or None if it is missing or has another shape."""
    if read is None:
        return None
    if (weight := read()).itemsize == 1:
        raise ValueError(f"{name} is stored as {weight.dtype}, without scales that Burnish knows")
    return weight if weight.shape == shape else None


def _quantized(weight: Tensor | None, transposed: bool, device: torch.device) -> nn.Module | None:
    return None if weight is None else Nf4Weights.of(weight.mT if transposed else weight, device)


def _packed(read: StoredMxfp4, shape: tuple[int, ...]) -> nn.Module | None:
    packed, sizes = read.packed(), (*shape[:2], shape[2] // 32)
    return packed if (packed.blocks.shape, packed.scales.shape) == ((*sizes, 16), sizes) else None

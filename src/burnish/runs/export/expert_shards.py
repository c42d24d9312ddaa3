"""Write a model with packed experts as ordinary weights, without ever holding them all expanded."""

import json
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from burnish.models.files.location import INDEX_SUFFIX, WEIGHTS_FILE
from burnish.models.lora.adapters import merge_adapter
from burnish.models.moe.dispatch import ExpertProjection, frozen_experts

_SHARD_BYTES = 2 * 10**9  # One shard is in memory at a time.


class _Entry(NamedTuple):
    nbytes: int
    read: Callable[[], Tensor]


def write_expanded(model: Any, dtype: torch.dtype, folder: Path) -> Any:
    """Merge any adapter and write the weights. Return the transformers model, now unusable."""
    hf_model = model.get_base_model() if hasattr(model, "get_base_model") else model
    stacks: dict[str, ExpertProjection] = {}
    for path, experts, projections in list(frozen_experts(hf_model)):
        hf_model.set_submodule(path, experts)  # PEFT's merge would need every stack at once.
        stacks |= {f"{path}.{name}": projection for name, projection in projections.items()}
    hf_model = hf_model if hf_model is model else merge_adapter(model)
    entries = _entries(hf_model, stacks, dtype)
    split = split_state_dict_into_shards_factory(
        entries,
        get_storage_size=lambda entry: entry.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=_SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        shard = {name: entries[name].read().contiguous() for name in names}
        save_file(shard, folder / file, {"format": "pt"})
        del shard
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / (WEIGHTS_FILE + INDEX_SUFFIX)).write_text(json.dumps(index, indent=2) + "\n")
    return hf_model


def _entries(
    hf_model: Any, stacks: dict[str, ExpertProjection], dtype: torch.dtype
) -> dict[str, _Entry]:
    """Return the tensors as transformers would store them, which may be each expert apart."""

    @lru_cache(maxsize=1)
    def stored_parts(name: str) -> dict[str, Tensor]:
        return revert_weight_conversion(hf_model, {name: _merged(stacks[name], dtype)})

    def read_part(name: str, key: str) -> Tensor:
        return stored_parts(name)[key]

    for parameter in hf_model.parameters():
        parameter.data = parameter.data.to(dtype)
    every_name = {name for name, _ in hf_model.named_parameters(remove_duplicate=False)}
    tied = every_name - {name for name, _ in hf_model.named_parameters()}
    state = hf_model.state_dict() | getattr(hf_model, "unloaded_weights", {})
    others = {name: t for name, t in state.items() if name not in tied and name not in stacks}
    entries = {
        key: _Entry(tensor.nbytes, tensor.detach)
        for key, tensor in revert_weight_conversion(hf_model, others).items()
    }
    for name, projection in stacks.items():
        parts = revert_weight_conversion(hf_model, {name: _empty(projection, dtype, "meta")})
        entries |= {
            key: _Entry(t.nbytes, partial(read_part, name, key)) for key, t in parts.items()
        }
    return entries


def _empty(projection: ExpertProjection, dtype: torch.dtype, device: str) -> Tensor:
    experts, matrix = projection.experts, projection.matrices.matrix(0, torch.float32)
    shape = (matrix.T if experts.is_transposed else matrix).shape
    return torch.empty(experts.num_experts, *shape, dtype=dtype, device=device)


def _merged(projection: ExpertProjection, dtype: torch.dtype) -> Tensor:
    """Return one projection of a layer's experts. Each sum is formed in fp32, and rounded once."""
    stack, factors = _empty(projection, dtype, "cpu"), projection.factors()
    for expert, merged in enumerate(stack.mT if projection.experts.is_transposed else stack):
        matrix = projection.matrices.matrix(expert, torch.float32)
        merged.copy_(matrix.addmm(factors[1][expert], factors[0][expert]) if factors else matrix)
    return stack

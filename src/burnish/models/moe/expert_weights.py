"""Recognize experts, and reach their frozen weights wherever those are held."""

from typing import Any

import torch
from torch import Tensor, nn

from burnish.models.moe.packed import PackedWeights
from burnish.models.moe.parallel import expert_group

STORAGE_SUFFIX = "_held"
"""An experts module has `gate_up_proj_held` and so on where its weights are not parameters."""


def projection_names(experts: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def is_experts(module: nn.Module) -> bool:
    weights = map(module._parameters.get, projection_names(module))
    return hasattr(module, "_apply_gate") and all(w is not None and w.ndim == 3 for w in weights)


def activate(experts: Any, up: Tensor) -> Tensor:
    """Return the input of the experts' second projection, given the output of their first."""
    return experts._apply_gate(up) if experts.has_gate else experts.act_fn(up)


def normalize(experts: Any, down: Tensor, ids: Tensor) -> Tensor:
    """Apply any norm that follows each expert. `ids` has each row's expert among those held."""
    if not experts.has_post_expert_norm:
        return down
    group = expert_group(experts)
    return experts._apply_post_expert_norm(down, ids + group.held.start if group else ids)


def held_part(experts: nn.Module, stack: Tensor) -> Tensor:
    """Given something for each of a layer's experts, return that of the ones this rank holds."""
    return stack[group.held] if (group := expert_group(experts)) else stack


class DenseWeights:
    """A parameter, looked up for each use, since sharding swaps a module's parameters."""

    def __init__(self, experts: nn.Module, name: str, is_transposed: bool) -> None:
        self._experts, self._name, self._is_transposed = experts, name, is_transposed

    @property
    def parameter(self) -> Tensor:
        return getattr(self._experts, self._name)

    def matrix(self, expert: int, dtype: torch.dtype) -> Tensor:
        return self.stack(dtype)[expert]

    def stack(self, dtype: torch.dtype) -> Tensor:
        parameter: Any = self.parameter
        held = parameter.to_local() if expert_group(self._experts) else parameter
        return held.mT if self._is_transposed else held


ExpertWeights = PackedWeights | DenseWeights
"""Each has `matrix`, which returns one expert's weight as [outputs, inputs], and `stack`."""

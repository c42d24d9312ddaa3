"""A parameter that stays on disk, and is read for each operation that uses it."""

from collections.abc import Mapping
from functools import lru_cache, partial
from operator import call
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from burnish.models.files.quantized import TensorReader

aten = torch.ops.aten


class LazyWeight(Tensor):
    """It acts as an fp32 tensor. Once it is written to, it keeps its values in memory.

    A view of it is a view of one reading, so writing to a view does not change it.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    read: TensorReader
    written: list[Tensor]  # It has at most one item, and aliases share it.

    def __new__(cls, read: TensorReader, shape: torch.Size, written: Any = None) -> Self:
        weight: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=torch.float32)
        weight.read, weight.written = read, [] if written is None else written
        return weight

    def value(self) -> Tensor:
        """Return the values, in fp32 or in a narrower dtype that holds them exactly."""
        return self.written[0] if self.written else self.read()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if getattr(values, "written", None) is not self.written:
            self.written[:] = [values_of(values).float()]

    def __deepcopy__(self, memo: Any) -> nn.Parameter:
        return nn.Parameter(self.value().to(torch.float32, copy=True), self.requires_grad)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if isinstance(first, cls):
            if op is aten.detach.default:
                return cls(first.read, first.shape, first.written)
            if op is aten.clone.default and not first.written:
                return cls(first.read, first.shape)
            if op is aten.embedding.default:  # Only the rows that are used need to be widened.
                return op(first.value(), *args[1:], **kwargs).float()
            if op.overloadpacket is aten.set_ and args[1] is first:  # A parametrization does this.
                return first
            if op._schema.is_mutable and not first.written:
                first.written.append(first.read().to(torch.float32, copy=True))
        args, kwargs = tree_map_only(cls, lambda weight: weight.value().float(), (args, kwargs))
        result = op(*args, **kwargs)
        return first if op._schema.is_mutable else result


def values_of(weight: Tensor) -> Tensor:
    return weight.value() if isinstance(weight, LazyWeight) else weight.detach()


def set_readers(model: nn.Module, readers: Mapping[str, TensorReader]) -> None:
    """Make these the sources of the weights of the same names, and of any that are tied to them.

    Vectors are small, so they are read at once.
    """
    read_stack = lru_cache(maxsize=2)(call)  # Each expert in turn needs its layer's two stacks.
    replaced = {}
    for name, read in readers.items():
        old = model.get_parameter(name)
        read = partial(read_stack, read) if old.ndim > 2 else read
        new = LazyWeight(read, old.shape) if old.ndim > 1 else read().to(torch.float32, copy=True)
        replaced[old] = nn.Parameter(new, requires_grad=False)
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, replaced.get(old, old))

"""Compute matrix products by the fastest route on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from burnish.models.compiler import passes_check

# oneDNN lays a packed weight out for about this many input rows.
_TYPICAL_ROWS = 32
# A gradient is added in blocks of this many elements, so that temporaries stay in cache.
_BLOCK_ELEMENTS = 2**20
_NARROW = 64  # No more columns than this make a product an adapter's.
WIDENED_ELEMENTS = 2**22  # At most this many elements of a weight are in fp32 at a time.


@dataclass(frozen=True)
class Matmul:
    """The choice of kernels for matrix products.

    `widen` multiplies half-precision operands as fp32 and rounds the result, as a native kernel
    does, which is several times faster than emulating one.
    """

    widen: bool = False
    onednn: bool = False  # Call oneDNN in place of the default BLAS.
    prepack: bool = False  # Reorder weights that are used many times into oneDNN's layout.
    native: str | None = None  # Burnish's kernels are in use, built for this instruction set.

    def __str__(self) -> str:
        names = [name if used is True else used for name, used in vars(self).items() if used]
        return "+".join(names).lower() or "default"

    def operand(self, x: Tensor) -> Tensor:
        return x.float() if self.widen else x

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `x @ weight.T + bias`."""
        if self.widen and weight.dtype != torch.float32 and weight.numel() > WIDENED_ELEMENTS:
            return self._linear_in_blocks(x.float(), weight, bias).to(x.dtype)
        multiply = _onednn_linear if self.onednn else F.linear
        bias = None if bias is None else self.operand(bias)
        return multiply(self.operand(x), self.operand(weight), bias).to(x.dtype)

    def _linear_in_blocks(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Widen a weight a block at a time.

        A whole head takes gigabytes in fp32, and glibc seldom reuses an aligned block for another
        of the very same size, so each product would add that much to the heap.
        """
        size = max(1, WIDENED_ELEMENTS // min(weight.shape))
        total = x.new_zeros(*x.shape[:-1], len(weight))
        if len(weight) >= weight.shape[1]:
            for part, block in zip(total.split(size, -1), weight.split(size), strict=True):
                part += self.linear(x, block.float())
        else:
            for part, block in zip(x.split(size, -1), weight.split(size, 1), strict=True):
                total += self.linear(part, block.float())
        return total if bias is None else total.add_(bias)

    def sum_of_linears(
        self, terms: Sequence[tuple[Tensor, Tensor]], bias: Tensor | None = None
    ) -> Tensor:
        """Return the bias plus each term's `x @ weight.T`. An adapter's term should be first.

        Its product is bound by memory, so it only writes. A wide one adds to that at no cost.
        """
        first, *others = terms
        total = self.linear(*first, bias)
        for x, weight in others:
            if self.widen or self.onednn:
                total += self.linear(x, weight)
            else:
                total.addmm_(x, weight.T)
        return total

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """Return `left.T @ right`, in at least fp32."""
        exact = torch.promote_types(left.dtype, torch.float32)
        total = left.new_zeros(left.shape[1], right.shape[1], dtype=exact)
        self.add_outer(total, left, right)
        return total

    def add_outer(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """Add `left.T @ right` to `total`."""
        left, right = self.operand(left), self.operand(right)
        if total.is_cpu and right.shape[1] <= _NARROW < left.shape[1]:
            # A CPU's libraries are up to seven times as fast with the narrow side first.
            total += self.linear(right.T, left.T).T
        elif left.dtype == total.dtype and not self.onednn:
            total.addmm_(left.T, right)
        elif total.is_cuda and accumulates_in_fp32(total.device, left.dtype):
            _add_outer_in_fp32(total, left, right)
        elif total.is_cpu:
            self._add_outer_in_blocks(total, left, right)
        else:
            total += left.T @ right

    def _add_outer_in_blocks(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        rows = max(1, _BLOCK_ELEMENTS // total.shape[1])
        for block, columns in zip(total.split(rows), left.split(rows, dim=1), strict=True):
            block += self.linear(columns.T, right.T)

    def prepared(self, weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
        """Return `linear` bound to a weight that will not change while the result is in use."""
        weight, bias = self.operand(weight), None if bias is None else self.operand(bias)
        if self.prepack:
            weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
        multiply = _onednn_linear if self.prepack else F.linear
        if self.widen:
            return lambda x: multiply(x.float(), weight, bias).to(x.dtype)
        return lambda x: multiply(x, weight, bias)


@cache
def accumulates_in_fp32(device: torch.device, dtype: torch.dtype) -> bool:
    """Say whether the device can add a half-precision product to an fp32 sum, in one kernel."""
    values = torch.randn(3, 64, 64, generator=torch.Generator().manual_seed(0)).to(device)
    total, (left, right) = 8 * values[0], values[1:].to(dtype)
    return passes_check(
        "products that are added in fp32",
        lambda: [_add_outer_in_fp32(total.clone(), left, right)],
        lambda: [total + left.float().T @ right.float()],
    )


def _add_outer_in_fp32(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return torch.addmm(total, left.T, right, out_dtype=torch.float32, out=total)


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def widened(x: Tensor) -> Tensor:
    """Return it in at least fp32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def is_linear(module: nn.Module) -> bool:
    """Say whether it has exactly one of these types, since a subclass may do something else."""
    return type(module) in (nn.Linear, Conv1D)


def weight_of(layer: nn.Module) -> Tensor:
    """Return the weight as [outputs, inputs]. GPT-2's Conv1D stores it transposed."""
    weight = layer.get_parameter("weight")
    return weight.T if isinstance(layer, Conv1D) else weight


def is_plain_lora(layer: Any, kind: str = "peft.tuners.lora.layer.Linear") -> bool:
    is_lora = f"{type(layer).__module__}.{type(layer).__name__}" == kind
    return is_lora and not layer.lora_variant and not any(layer.lora_bias.values())

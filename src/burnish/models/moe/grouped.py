"""Run all experts at once, as grouped matrix products.

No shape depends on the routing and no value is read on the host, so a CUDA graph can hold a step.
No sum is made with atomic adds, so results repeat.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.models.compiler import passes_check
from burnish.models.fused.fusion import Fusion
from burnish.models.fused.layers import Forward
from burnish.models.hardware import Hardware
from burnish.models.moe.dispatch import ExpertProjection, unwrap_experts
from burnish.models.moe.expert_weights import DenseWeights, activate, normalize
from burnish.models.moe.packed import Mxfp4Weights, Nf4Weights, PackedWeights
from burnish.models.moe.parallel import expert_group

_ALIGNMENT = 8  # The kernel needs rows of whole 16 bytes.
_STEP_TOKENS = 512  # A pass with no more tokens than this is bound by reading the weights.
_STEP_BLOCK = 32  # The kernel for such passes needs packed blocks of a multiple of this.


class GroupedExperts:
    """One model's kernels for experts, which all of its layers share."""

    def __init__(self, hardware: Hardware, trains: bool) -> None:
        self._hardware = hardware
        self._gate = Fusion("the experts' fused gate", _gate, trains)
        self._mix = Fusion("the fused sum of experts", _mix, trains)

    def forward_for(self, module: Any) -> Forward | None:
        experts, projections = unwrap_experts(module)
        if not projections:
            return None
        gate_up, down = projections.values()
        return partial(self._forward, experts, gate_up, down)

    @cached_property
    def _has_kernel(self) -> bool:
        device, dtype = self._hardware.device, self._hardware.dtype
        return _stays_on_device(device, dtype) and passes_check(
            "grouped products for experts",
            partial(_sample_results, device, dtype, True),
            partial(_sample_results, device, dtype, False),
        )

    @cached_property
    def _has_step_kernel(self) -> bool:
        device, dtype = self._hardware.device, self._hardware.dtype
        return device.type == "cuda" and passes_check(
            "the kernel for experts in decoding",
            partial(_sample_step, device, dtype, True),
            partial(_sample_step, device, dtype, False),
        )

    def _forward(
        self,
        experts: Any,
        gate_up: ExpertProjection,
        down: ExpertProjection,
        hidden: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
    ) -> Tensor:
        run = partial(self._run, experts, gate_up, down)
        if group := expert_group(experts):
            return group.forward(partial(run, group.count, False), hidden, topk_ids, topk_weights)
        ids, order = topk_ids.flatten().sort(stable=True)
        is_step = len(hidden) <= _STEP_TOKENS and self._has_step_kernel
        inverse = order.argsort()
        routed = _Reorder.apply(hidden, order // topk_ids.shape[1], inverse.view(topk_ids.shape))
        outputs = run(experts.num_experts, is_step, routed, ids)
        by_token = _Reorder.apply(outputs, inverse, order[:, None])
        return self._mix([by_token.unflatten(0, topk_ids.shape), topk_weights.contiguous()])[0]

    def _run(
        self,
        experts: Any,
        gate_up: ExpertProjection,
        down: ExpertProjection,
        count: int,
        is_step: bool,
        routed: Tensor,
        ids: Tensor,
    ) -> Tensor:
        groups = _Groups(ids, count, self._has_kernel, is_step)
        (gated,) = self._gate([_project(gate_up, groups, routed)], experts=experts)
        return normalize(experts, _project(down, groups, gated), ids)


def _stays_on_device(device: torch.device, dtype: torch.dtype) -> bool:
    """On other GPUs, or in other dtypes, torch's grouped product reads the sizes and loops."""
    if device.type != "cuda":
        return True
    has_kernel = not torch.version.hip and torch.cuda.get_device_capability(device)[0] in (9, 10)
    return has_kernel and dtype == torch.bfloat16


@dataclass
class _Groups:
    ids: Tensor  # Each row's expert, in ascending order.
    count: int
    has_kernel: bool
    is_step: bool = False  # The rows are few, and the kernel for those is there.

    @property
    def is_decoding(self) -> bool:
        return self.is_step and not torch.is_grad_enabled()

    @cached_property
    def _experts(self) -> Tensor:
        return torch.arange(self.count, device=self.ids.device)

    @cached_property
    def _ends(self) -> Tensor:
        return torch.searchsorted(self.ids, self._experts, right=True, out_int32=True)

    @cached_property
    def _sizes(self) -> list[int]:
        return self.ids.bincount(minlength=self.count).tolist()

    @cached_property
    def one_hot(self) -> Tensor:
        return self.ids[:, None] == self._experts

    def linear(self, x: Tensor, weights: Tensor) -> Tensor:
        """Multiply each row by its expert's matrix, of [experts, outputs, inputs]."""
        if self.has_kernel and not any(size % _ALIGNMENT for size in weights.shape[1:]):
            return F.grouped_mm(x.contiguous(), weights.mT, offs=self._ends)
        if self.is_decoding:
            return self.step_product(x, weights)
        return torch.cat([*map(F.linear, x.split(self._sizes), weights.unbind())])

    def frozen_linear(self, x: Tensor, matrices: DenseWeights | PackedWeights) -> Tensor:
        packed = matrices if isinstance(matrices, PackedWeights) else None
        if self.is_step and packed and not packed.block_size % _STEP_BLOCK:
            return self.step_product(x, packed)
        return self.linear(x, matrices.stack(x.dtype))

    def step_product(self, x: Tensor, weights: Tensor | PackedWeights) -> Tensor:
        """This takes weights of any size and strides, but has no backward pass."""
        from burnish.models.moe.triton_product import grouped_product

        return grouped_product(x, weights, self._ends)


def _project(projection: ExpertProjection, groups: _Groups, x: Tensor) -> Tensor:
    if (trained := projection.trained_stack) is not None:
        y = groups.linear(x, trained)
    else:
        y = _FrozenLinear.apply(x, projection.matrices, groups)
    if groups.is_decoding and (views := projection.factor_views()):
        down, up, scaling = views  # They are read in place, and not copied for each token.
        y.add_(groups.step_product(groups.step_product(x, down), up), alpha=scaling)
    elif factors := projection.factors():
        (down, up), padding = factors, -factors[0].shape[1] % _ALIGNMENT
        if padding:
            down, up = F.pad(down, (0, 0, 0, padding)), F.pad(up, (0, padding))
        y += groups.linear(groups.linear(x, down), up)
    if (bias := projection.bias) is not None:
        # Indexing would sum the bias's gradient with atomic adds, in half precision.
        y.addmm_(groups.one_hot.to(y.dtype), bias)
    return y


def _gate(gate_up: Tensor, experts: Any) -> tuple[Tensor]:
    return (activate(experts, gate_up),)


def _mix(outputs: Tensor, weights: Tensor) -> tuple[Tensor]:
    return ((outputs * weights[..., None]).sum(1).to(outputs.dtype),)


class _FrozenLinear(torch.autograd.Function):
    """Keeps no matrices for the backward pass, which fetches or decodes them again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, matrices: DenseWeights | PackedWeights, groups: _Groups
    ) -> Tensor:
        ctx.stack, ctx.groups = partial(matrices.stack, x.dtype), groups
        return groups.frozen_linear(x, matrices)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.groups.linear(d_output, ctx.stack().mT), None, None


class _Reorder(torch.autograd.Function):
    """Selects rows. `copies` says where each row went, so the backward pass selects too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, copies: Tensor) -> Tensor:
        ctx.save_for_backward(copies)
        return x.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        (copies,) = ctx.saved_tensors
        d_x = d_output.index_select(0, copies.flatten())
        return d_x.unflatten(0, copies.shape).sum(1) if len(d_x) > len(copies) else d_x, None, None


@torch.inference_mode(False)
@torch.enable_grad()
def _sample_results(device: torch.device, dtype: torch.dtype, has_kernel: bool) -> Sequence[Tensor]:
    """Run both layouts of weights through the smallest rank, on odd groups and an empty one."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.arange(4).repeat_interleave(torch.tensor([5, 0, 131, 1])).to(device)
    shapes = (len(ids), 64), (len(ids), 64), (4, _ALIGNMENT, 64), (4, _ALIGNMENT, 64)
    upstream, *inputs = (torch.randn(s, generator=generator).to(device, dtype) for s in shapes)
    x, down, up = (tensor.requires_grad_() for tensor in inputs)
    groups = _Groups(ids, 4, has_kernel)
    y = groups.linear(groups.linear(x, down), up.mT)
    return y, *torch.autograd.grad(y, inputs, upstream)


@torch.no_grad()
def _sample_step(device: torch.device, dtype: torch.dtype, is_step: bool) -> Sequence[Tensor]:
    """Run each format of weights on odd groups and an empty one."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.arange(4).repeat_interleave(torch.tensor([5, 0, 19, 1])).to(device)
    shapes = (len(ids), 128), (4, 72, 128)
    x, dense = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
    nf4, groups = Nf4Weights.of(dense, device), _Groups(ids, 4, False, is_step)
    blocks = nf4.blocks.view(4, 72, -1, 16)
    packed = nf4, Mxfp4Weights(blocks, blocks[..., 0] % 4 + 123)
    if is_step:
        products = [groups.frozen_linear(x, weights) for weights in packed]
    else:
        stacks = (torch.stack([weights.matrix(e, dtype) for e in range(4)]) for weights in packed)
        products = [groups.linear(x, stack) for stack in stacks]
    narrow = dense[:, :2].permute(2, 1, 0).contiguous().permute(2, 0, 1)  # As PEFT stores a B.
    return (
        *products,
        groups.linear(groups.linear(x, dense), dense.mT),
        groups.linear(groups.linear(x, dense[:, 2:4]), narrow),
    )

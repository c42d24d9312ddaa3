"""Run frozen or split experts one at a time, on their own tokens, with any adapter in low rank.

PEFT would add the adapter's full update to every expert's weight on every call.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from burnish.models.matmul import Matmul
from burnish.models.moe.expert_weights import (
    STORAGE_SUFFIX,
    DenseWeights,
    ExpertWeights,
    activate,
    held_part,
    is_experts,
    normalize,
    projection_names,
)
from burnish.models.moe.layouts import Layout, Project, layout_of
from burnish.models.moe.packed import Nf4Weights, PackedWeights
from burnish.models.moe.parallel import ExpertGroup, expert_group


@dataclass(frozen=True)
class ExpertProjection:
    matrices: ExpertWeights
    experts: Any
    name: str
    adapter: Any  # This is PEFT's wrapper for the parameter, or None.
    is_flipped: bool = False  # PEFT takes the inputs for the outputs, so its A is the B.

    @property
    def bias(self) -> Tensor | None:
        bias = getattr(self.experts, f"{self.name}_bias", None)
        return None if bias is None else held_part(self.experts, bias)

    @property
    def trained_stack(self) -> Tensor | None:
        """Return the matrices, as [experts, outputs, inputs], unless they are frozen."""
        matrices = self.matrices
        if isinstance(matrices, DenseWeights) and matrices.parameter.requires_grad:
            return matrices.stack(matrices.parameter.dtype)
        return None

    def factor_views(self) -> tuple[Tensor, Tensor, float] | None:
        """Return each expert's A, as [rank, inputs], its B, as [outputs, rank], and the scale."""
        if self.adapter is None or self.adapter.disable_adapters:
            return None
        (name,), count = self.adapter.active_adapters, self.adapter.num_experts
        down, up = self.adapter.lora_A[name].weight, self.adapter.lora_B[name].weight
        # PEFT orders A's rows by expert first, but B's columns by rank first.
        down, up = down.view(count, -1, down.shape[1]), up.view(len(up), -1, count).permute(2, 0, 1)
        down, up = (up.mT, down.mT) if self.is_flipped else (down, up)
        return (
            held_part(self.experts, down),
            held_part(self.experts, up),
            self.adapter.scaling[name],
        )

    def factors(self) -> tuple[Tensor, Tensor] | None:
        """Return each expert's A and its scaled B, both contiguous."""
        if (views := self.factor_views()) is None:
            return None
        down, up, scaling = views
        return down.contiguous(), up.contiguous() * scaling

    def bind(self, matmul: Matmul) -> Project:
        trained = () if (stack := self.trained_stack) is None else stack.unbind()
        factors = [stack.unbind() for stack in self.factors() or ()]
        biases = None if self.bias is None else self.bias.unbind()

        def project(expert: int, x: Tensor) -> Tensor:
            if trained:
                y = F.linear(x, trained[expert])
            else:
                y = _FrozenMatmul.apply(x, self.matrices, expert, matmul)
            if factors:
                y = torch.addmm(y, x @ factors[0][expert].T, factors[1][expert].T)
            return y if biases is None else y + biases[expert]

        return project


def unwrap_experts(module: Any) -> tuple[Any, dict[str, ExpertProjection]]:
    """Return the module inside PEFT's wrappers, and if it is the experts, their projections."""
    module, adapters = _unwrap(module)
    names = projection_names(module) if is_experts(module) else ()
    return module, {name: _projection(module, name, adapters) for name in names}


def frozen_experts(model: nn.Module) -> Iterator[tuple[str, Any, dict[str, ExpertProjection]]]:
    """Yield the path, module and projections of the experts that are packed or adapted."""
    for path, module in model.named_modules():
        experts, projections = unwrap_experts(module)
        is_frozen = experts is not module or hasattr(experts, "down_proj" + STORAGE_SUFFIX)
        if projections and is_frozen and not path.endswith(".base_layer"):
            yield path, experts, projections


def patch_experts(model: nn.Module, matmul: Matmul) -> None:
    """Patch in the forward below, after adapters are added and before parameters are converted."""
    for path, experts, projections in list(frozen_experts(model)):
        for name, projection in projections.items():
            if isinstance(projection.matrices, PackedWeights):
                projection.matrices.native = matmul.native
            if hasattr(experts, name + STORAGE_SUFFIX):
                getattr(experts, name).data = torch.empty(0, 0, 0)  # Only PEFT needed its shape.
        forward = partial(_forward, experts, [*projections.values()], matmul)
        model.get_submodule(path).forward = forward
    for module in model.modules():
        experts, adapters = _unwrap(module)
        if adapters and (layout := layout_of(experts)):
            module.forward = partial(_forward_in_layout, experts, layout, adapters, matmul)


def stacked_experts(model: nn.Module) -> Iterator[tuple[nn.Module, Any]]:
    """Yield each layer's experts, after the module that the layer calls, which may wrap them."""
    for path, module in model.named_modules():
        experts, _ = _unwrap(module)
        if is_experts(experts) and not path.endswith(".base_layer"):
            yield module, experts


def patch_split_experts(module: nn.Module, group: ExpertGroup, matmul: Matmul) -> None:
    """Make experts, whose weights are now only those that this rank holds, run over the group."""
    experts, projections = unwrap_experts(module)
    experts.expert_group = group
    module.forward = partial(_forward, experts, [*projections.values()], matmul)


def unpack_nf4_experts(model: nn.Module) -> None:
    """Make their weights parameters in fp32 again, which an adapter can be merged into."""
    for path, experts, projections in list(frozen_experts(model)):
        for name, projection in projections.items():
            if isinstance(packed := projection.matrices, Nf4Weights):
                weights = torch.stack(
                    [packed.matrix(expert, torch.float32) for expert in range(len(packed.blocks))]
                )
                weights = weights.mT.contiguous() if experts.is_transposed else weights
                getattr(experts, name).data = weights
                delattr(experts, name + STORAGE_SUFFIX)
                vars(model.get_submodule(path)).pop("forward", None)


def _unwrap(module: Any) -> tuple[Any, dict[str, Any]]:
    adapters = {}
    while hasattr(module, "parameter_name"):  # PEFT nests one wrapper for each parameter.
        adapters[module.parameter_name], module = module, module.base_layer
    return module, adapters


def _projection(experts: Any, name: str, adapters: dict[str, Any]) -> ExpertProjection:
    storage = getattr(experts, name + STORAGE_SUFFIX, None)
    matrices = DenseWeights(experts, name, experts.is_transposed) if storage is None else storage
    return ExpertProjection(matrices, experts, name, adapters.get(name))


def _forward(
    experts: Any,
    projections: list[ExpertProjection],
    matmul: Matmul,
    hidden: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
) -> Tensor:
    run = partial(_run, experts, projections, matmul)
    if group := expert_group(experts):
        return group.forward(run, hidden, topk_ids, topk_weights)
    ids, order = topk_ids.flatten().sort(stable=True)
    outputs = run(hidden.index_select(0, order // topk_ids.shape[1]), ids)
    by_token = outputs.index_select(0, order.argsort()).view(*topk_ids.shape, -1)
    return (by_token * topk_weights[..., None]).sum(1).to(hidden.dtype)


def _run(
    experts: Any, projections: list[ExpertProjection], matmul: Matmul, routed: Tensor, ids: Tensor
) -> Tensor:
    up, down = (projection.bind(matmul) for projection in projections)
    groups = enumerate(routed.split(ids.bincount().tolist()))
    outputs = [down(e, activate(experts, up(e, rows))) for e, rows in groups if len(rows)]
    return normalize(experts, torch.cat(outputs), ids)


def _forward_in_layout(
    experts: Any,
    layout: Layout,
    adapters: dict[str, Any],
    matmul: Matmul,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    def bind(name: str) -> Project:
        matrices = DenseWeights(experts, name, layout.is_transposed)
        is_flipped = layout.is_transposed != getattr(experts, "is_transposed", False)
        return ExpertProjection(matrices, experts, name, adapters.get(name), is_flipped).bind(
            matmul
        )

    return layout.forward(experts, [*map(bind, layout.weights)], *args, **kwargs)


class _FrozenMatmul(torch.autograd.Function):
    """Keeps nothing for the backward pass, which fetches or decodes the matrix again."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, matrices: ExpertWeights, expert: int, matmul: Matmul
    ) -> Tensor:
        dtype = matmul.operand(x[:0]).dtype
        ctx.matrix, ctx.matmul = partial(matrices.matrix, expert, dtype), matmul
        y = matrices.product(expert, x, dtype) if isinstance(matrices, PackedWeights) else None
        return matmul.linear(x, ctx.matrix()) if y is None else y

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.matmul.linear(d_output, ctx.matrix().T), None, None, None

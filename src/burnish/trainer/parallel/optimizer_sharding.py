"""The worker with whole weights and gradients, whose optimizer updates only some of their rows."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Partial, Shard

from burnish.models import ModelSpec
from burnish.trainer.gradients import Gradients
from burnish.trainer.offload import Offloadable
from burnish.trainer.parallel.fsdp import FsdpWorker
from burnish.trainer.parallel.fsdp_loading import reduced_dtype


class OptimizerShardedWorker(FsdpWorker):
    """Gradients are reduce-scattered and weights all-gathered once for each update.

    FSDP holds only the experts, and only if they are split.
    """

    def _shard(
        self, masters: Mapping[str, Tensor]
    ) -> tuple[Mapping[str, Tensor], Mapping[str, Tensor]]:
        self._whole: dict[str, nn.Parameter] = {
            name: p
            for name, p in self.policy.named_parameters()
            if p.requires_grad and p.ndim and not isinstance(p, DTensor)
        }
        self._whole_gradients = Gradients(self._whole)
        return masters, {name: self._dims.updated_part(p.data) for name, p in self._whole.items()}

    @cached_property
    def _shard_starts(self) -> Mapping[str, int]:
        return self._starts_in_fsdp() | {
            name: self._dims.first_row(len(p)) * math.prod(p.shape[1:])
            for name, p in self._whole.items()
        }

    def _with_gradients(self, update: Callable[[], float]) -> float:
        mesh, dtype = self._dims.mesh, reduced_dtype(self.config.parallel)
        for name, gradient in self._whole_gradients.by_name.items():
            terms = DTensor.from_local(gradient.to(dtype), mesh, [Partial()])
            rows = self.gradients.by_name[name] = self._dims.updated_part(gradient)
            rows.copy_(terms.redistribute(mesh, [Shard(0)]).to_local().view(rows.shape))
        norm = super()._with_gradients(update)
        self._gather_weights()
        return norm

    def _gather_weights(self) -> None:
        for name, parameter in self._whole.items():
            parameter.data.copy_(self._joined(name, self.optimizer.shard(name)))

    def _joined(self, name: str, rows: Tensor) -> Tensor:
        whole = self._whole[name]
        layout: dict[str, Any] = {"shape": whole.shape, "stride": whole.stride()}
        return DTensor.from_local(rows, self._dims.mesh, [Shard(0)], **layout).full_tensor()

    def _full_weight(self, name: str, master: bool) -> Tensor:
        if master and name in self._whole:
            return self._joined(name, self.optimizer.masters[name])
        return super()._full_weight(name, master)

    def _copy_weights(self, checkpoint: ModelSpec) -> None:
        super()._copy_weights(checkpoint)
        self._gather_weights()

    def _offloadable(self) -> Offloadable:
        held = super()._offloadable()
        return {**held, "optimizer": [*held["optimizer"], self._whole_gradients.flat]}

    @cached_property
    def _sharded_experts(self) -> list[Any]:
        """Where ranks shard one rank's experts, FSDP keeps those gathered for a whole call."""
        is_sharded = self._dims.experts is not None and self._dims.experts.shape[1] > 1
        units = (m for m in self.policy.text_model.modules() if isinstance(m, FSDPModule))
        return [*units] if is_sharded else []

    def _backward(self, loss: Tensor) -> None:
        for unit in self._sharded_experts:
            unit.set_requires_gradient_sync(self._passes_left == 1)
            unit.set_reshard_after_backward(self._passes_left == 1)
        super()._backward(loss)

    @torch.no_grad()
    def _clear_gradients(self) -> None:
        super()._clear_gradients()
        self._whole_gradients.zero()
        # FSDP has no public way to drop what a failed call had yet to reduce.
        for unit in self._sharded_experts:
            for weight in unit._get_fsdp_state()._fsdp_param_group.fsdp_params:
                weight.unsharded_accumulated_grad = weight.unsharded_param.grad = None

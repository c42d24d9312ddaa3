"""Serve several LoRA adapters on one base model, with each row of a batch using its own."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from burnish.models import Hardware, ModelSpec, Policy, nf4
from burnish.models.cpu_kernels.decode import SkinnyGemm, skinny_gemm_target
from burnish.models.files.location import report_load_errors
from burnish.models.fp32_weights import stays_in_fp32
from burnish.models.lora.adapters import silence_peft
from burnish.models.lora.files import read_adapter
from burnish.models.matmul import is_plain_lora
from burnish.models.spec import new_meta_model
from burnish.models.vision.tower import tower_modules
from burnish.sampling.local.fused_linear import patched_forwards

LowRank = tuple[Tensor, Tensor, Tensor | float]
"""This is an adapter's A and B, and what multiplies the [tokens, rank] between them."""


@dataclass(frozen=True, eq=False)
class Adapter:
    """Weights that never change, so that the adapter itself can key what is cached for it."""

    layers: Mapping[str, tuple[Tensor, Tensor]]
    """For each linear layer's path, A as [rank, inputs] and the scaled B as [outputs, rank].

    B must be finite.
    """

    @classmethod
    def of(cls, source: ModelSpec) -> Self | None:
        """Read a stored adapter. Return None if it does more than add to text layers' outputs."""
        if not source.adapter or source.expects_images or source.tokens.new:
            return None
        import peft

        nf4.import_bitsandbytes()
        model = new_meta_model(source)
        with report_load_errors(source.settings.name), silence_peft():
            config, weights = read_adapter(source.adapter, model)
            # Other ways to initialize an adapter also change its base.
            if (
                config.init_lora_weights not in (True, False, "gaussian")
                or config.layer_replication
            ):
                return None
            modules = dict(
                peft.get_peft_model(model, config, low_cpu_mem_usage=True).named_modules()
            )
        layers, tower = {}, tower_modules(model)
        for name, layer in modules.items():
            if is_plain_lora(layer) and "experts." not in name and layer not in tower:
                down, up = (weights.pop(f"{name}.lora_{side}.weight", None) for side in "AB")
                shapes = layer.lora_A.default.weight.shape, layer.lora_B.default.weight.shape
                if down is None or up is None or (down.shape, up.shape) != shapes:
                    return None
                if stays_in_fp32(model, path := name.removeprefix("base_model.model.")):
                    return None
                layers[path] = down, up.float() * layer.scaling["default"]
        # Zero times infinity would reach the other rows of a batch.
        is_finite = all(up.to(source.trained_dtype).isfinite().all() for _, up in layers.values())
        return cls(layers) if is_finite and not weights else None

    @classmethod
    @torch.no_grad()
    def of_policy(cls, policy: Policy) -> Self | None:
        """Copy a policy's adapter as it is now, to the host. Return None as `of` does."""
        layers, tower = {}, tower_modules(policy.hf_model)
        for path, layer in policy.hf_model.named_modules():
            if is_plain_lora(layer) and "experts." not in path and layer not in tower:
                down, up = layer.lora_A.default.weight, layer.lora_B.default.weight
                up = (up.float() * layer.scaling["default"]).to("cpu", up.dtype)
                layers[path] = down.to("cpu", copy=True), up
        names = (name for name, _ in policy.hf_model.named_parameters())
        is_whole = 2 * len(layers) == sum(".lora_" in n or "trainable_tokens" in n for n in names)
        is_finite = all(up.isfinite().all() for _, up in layers.values())
        return cls(layers) if is_whole and is_finite else None

    @property
    def size(self) -> int:
        return sum(tensor.numel() for pair in self.layers.values() for tensor in pair)


class AdapterStack:
    """The adapters side by side along the rank. A row's other ranks are zeroed in the middle.

    That is two products for a layer, however many adapters there are, and in fixed shapes.
    """

    def __init__(self, policy: Policy, adapters: Sequence[Adapter] = ()) -> None:
        self.adapters, self._policy, self._hardware = list(adapters), policy, policy.hardware
        by_layer: dict[nn.Module, list[tuple[int, Tensor, Tensor]]] = defaultdict(list)
        for index, adapter in enumerate(adapters):
            for path, (down, up) in adapter.layers.items():
                by_layer[policy.hf_model.get_submodule(path)].append((index, down, up))
        self._layers = {layer: _Factors(parts, self._hardware) for layer, parts in by_layer.items()}
        # Most layers have the same owners, and so can share their mask.
        distinct = {factors.owners for factors in self._layers.values()}
        self._owners = {each: torch.tensor(each, device=self._hardware.device) for each in distinct}

    def indices(self, adapters: Sequence[Adapter | None]) -> list[int]:
        return [self.adapters.index(adapter) if adapter else -1 for adapter in adapters]

    def applied(
        self, indices: Tensor, only: nn.Module | None = None
    ) -> AbstractContextManager[None]:
        """Apply each token's adapter for a block. `indices` is [tokens], or [1] for all."""
        masks = {each: indices[:, None] == owners for each, owners in self._owners.items()}
        forwards = {
            layer: partial(factors.add_to, layer.forward, masks[factors.owners])
            for layer, factors in self._layers.items()
            if only is None or layer is only
        }
        return patched_forwards(forwards)

    def low_rank(self, layer: nn.Module, indices: Tensor) -> Iterator[LowRank]:
        """Yield what `applied` would add to the layer, if anything."""
        if factors := self._layers.get(layer):
            yield factors.down, factors.up, indices[:, None] == self._owners[factors.owners]

    def logits(self, hidden: Tensor, indices: Tensor) -> Tensor:
        with self.applied(indices, only=self._policy.hf_model.get_output_embeddings()):
            return self._policy.logits(hidden)


class _Factors:
    """One layer's A and B of every adapter, and the adapter that owns each of their ranks."""

    def __init__(self, parts: Sequence[tuple[int, Tensor, Tensor]], hardware: Hardware) -> None:
        self.owners = tuple(index for index, down, _ in parts for _ in range(len(down)))
        self.down = torch.cat([down.to(hardware.device, hardware.dtype) for _, down, _ in parts])
        self.up = torch.cat([up.to(hardware.device, hardware.dtype) for _, _, up in parts], 1)
        target, pair = skinny_gemm_target(hardware.matmul, hardware.dtype), (self.down, self.up)
        self._kernels: list[SkinnyGemm] = []
        if target and SkinnyGemm.supports(pair):
            self._kernels = [SkinnyGemm([factor], [None], target) for factor in pair]

    def add_to(self, forward: Callable[[Tensor], Tensor], mask: Tensor, x: Tensor) -> Tensor:
        output, rows = forward(x), x.flatten(0, -2)
        if self._kernels and self._kernels[0].fits(rows):
            down, up = self._kernels
            return output + up(down(rows).where(mask, 0)).view(output.shape)
        low_rank = F.linear(rows, self.down).where(mask, 0)
        return output.flatten(0, -2).addmm(low_rank, self.up.T).view(output.shape)

"""Give each weight the name, order and offset that llama.cpp expects, and undo that again."""

from dataclasses import dataclass
from typing import Any

import gguf
import torch
from torch import Tensor

from burnish.runs.export.gguf import families

_ARCHES = {name: arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}
# The package's table knows these by other names.
_ALIASES = {
    "dt_bias": "dt_proj.bias",
    "layer_scalar": "layer_scalar.weight",
    "router.scale": "router.proj.scale",
    "router.per_expert_scale": "experts.down_proj.scale",
    "experts.gate_up_proj": "experts.gate_up_proj.weight",
    "experts.down_proj": "experts.down_proj.weight",
}


@dataclass(frozen=True)
class Layout:
    """How one weight is stored."""

    names: tuple[str, ...]  # With two, each holds half of every expert's rows.
    order: Tensor | None = None
    axis: int = 0  # `order` applies along this.
    offset: float = 0.0
    scale: float = 1.0
    is_decay: bool = False  # transformers holds the logarithm of its negative.

    def stored(self, weight: Tensor) -> dict[str, Tensor]:
        if self.order is not None:
            weight = weight.index_select(self.axis, self.order)
        if weight.ndim == 1:
            weight = weight.float()
            weight = -weight.exp() if self.is_decay else (weight + self.offset) * self.scale
        if "conv1d" in self.names[0]:
            weight = weight.squeeze(1)
        parts = weight.chunk(2, 1) if self.names[1:] else [weight]
        return dict(zip(self.names, parts, strict=True))

    def restored(self, parts: list[Tensor], shape: torch.Size) -> Tensor:
        weight = (torch.cat(parts, 1) if parts[1:] else parts[0]).reshape(shape)
        if weight.ndim == 1:
            weight = (-weight).log() if self.is_decay else weight / self.scale - self.offset
        if self.order is not None:
            weight = weight.index_select(self.axis, self.order.argsort())
        return weight


class Layouts:
    def __init__(self, config: Any) -> None:
        self._config, self._arch = config, families.architecture(config)
        self._names = gguf.TensorNameMap(_ARCHES[self._arch], config.num_hidden_layers)

    def of(self, name: str) -> Layout:
        """Take the name that a weight has in its family's text-only class."""
        config, arch = self._config, self._arch
        if arch.endswith("moe") and name.endswith("gate_up_proj"):
            halves = (name.replace("gate_up_proj", f"{h}_proj.weight") for h in ("gate", "up"))
            return Layout(tuple(map(self._name, halves)))
        names = (self._name(name),)
        if arch == "llama" and (".q_proj." in name or ".k_proj." in name):
            # llama.cpp rotates neighbors together, and transformers the two halves of a head.
            heads = config.num_attention_heads if ".q_proj." in name else config.num_key_value_heads
            rows = torch.arange(heads * families.head_dim(config))
            return Layout(names, rows.view(heads, 2, -1).mT.flatten())
        if ".linear_attn." in name:
            return self._recurrent(names, name.partition(".linear_attn.")[2].partition(".")[0])
        if arch in ("gemma3", "qwen35", "qwen35moe") and name.endswith("norm.weight"):
            is_query = arch == "gemma3" and ".q_norm." in name
            return Layout(names, offset=1.0, scale=families.query_scale(config) if is_query else 1)
        return Layout(names)

    def _name(self, name: str) -> str:
        old = next((ending for ending in _ALIASES if name.endswith(f".{ending}")), "")
        known_as = name.removesuffix(old) + _ALIASES.get(old, "")
        if found := self._names.get_name(known_as, (".weight", ".bias", ".scale")):
            return found
        raise families.unsupported(f"llama.cpp has no place for {name}")

    def _recurrent(self, names: tuple[str, ...], part: str) -> Layout:
        """llama.cpp pairs value head i with key head i % keys, and transformers with i // ratio."""
        keys, values = self._config.linear_num_key_heads, self._config.linear_num_value_heads
        if part == "norm":
            return Layout(names)
        is_per_head = part in ("in_proj_a", "in_proj_b", "A_log", "dt_bias")
        width = 1 if is_per_head else self._config.linear_value_head_dim
        order = torch.arange(values * width).view(keys, -1, width).transpose(0, 1).flatten()
        if part in ("in_proj_qkv", "conv1d"):
            before = 2 * keys * self._config.linear_key_head_dim
            order = torch.cat([torch.arange(before), before + order])
        return Layout(names, order, axis=int(part == "out_proj"), is_decay=part == "A_log")

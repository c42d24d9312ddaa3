"""The function that transformers calls in each attention layer.

No mask function is registered with it, so the model builds no mask. It delegates to the `attend`
argument of the model's forward.
"""

from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn
from transformers import AttentionInterface

T = TypeVar("T")

IMPLEMENTATION = "burnish"
_CHANGE_SCORES = ("position_bias", "sinks", "indices")


@dataclass(frozen=True)
class AttentionOptions:
    scale: float
    window: int | None = None  # A query sees this many positions, including its own.
    softcap: float | None = None
    dropout: float = 0.0
    sinks: Tensor | None = None  # Each head has one extra softmax logit, with no value.
    is_latent: bool = False  # The value is also the rest of the key. Only the sampler sets this.


class AttentionFn(Protocol):
    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        """Map [1, heads, tokens, dim] to [1, tokens, heads, dim]. Keys may have fewer heads."""


def passed_on(argument: T | None) -> T:
    """Return an argument of the model's forward, as it has reached a layer."""
    if argument is None:
        raise NotImplementedError("it does not pass arguments on to its layers")
    return argument


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: AttentionFn | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    attend = passed_on(attend)
    if attention_mask is not None:
        raise NotImplementedError("its attention has a mask of its own")
    if given := [name for name in _CHANGE_SCORES if kwargs.get(name) is not None]:
        raise NotImplementedError(f"its attention takes {given[0]}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    options = AttentionOptions(scale, sliding_window, softcap, dropout, sinks=s_aux)
    return attend(module, query, key, value, options), None


AttentionInterface.register(IMPLEMENTATION, _attention)

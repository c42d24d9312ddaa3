"""Record which experts a model's routers choose, and make them choose the same again.

Replaying changes only the result of a router's top-k. Its own code weighs the experts, so any kind
of score, bias and normalization holds, and the router still gets its gradient.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.modeling_layers import GradientCheckpointingLayer

from burnish.batch.episode import Routing
from burnish.models.hf_config import experts_per_token
from burnish.models.vision.tower import text_model

log = logging.getLogger(__name__)

TILE_START = ContextVar("tile_start", default=0)
"""Where a feed-forward block runs on tiles, this is the index of the tile's first token."""
_Call = Callable[[int, Callable[[], Any]], Any]
"""This runs a router, given its number and the call of its own forward pass."""


@dataclass(frozen=True)
class RoutingShape:
    layers: tuple[int, ...]  # These decoder layers have a router.
    all_layers: int
    experts: int
    top_k: int

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.min_scalar_type(self.experts - 1)

    @property
    def token_bytes(self) -> int:
        return len(self.layers) * self.top_k * self.dtype.itemsize

    def checked(self, routing: Routing | None, tokens: int) -> Routing | None:
        """Return a server's routing of these many tokens, unless it cannot be this model's.

        Some versions of vLLM report zeros for dense layers, and some of its kernels only zeros.
        """
        if routing is None or routing.dtype.kind not in "iu":
            return None
        if routing.shape == (tokens, self.all_layers, self.top_k):
            routing = routing[:, self.layers]
        if routing.shape != (tokens, len(self.layers), self.top_k) or not routing.any():
            return None
        is_known = routing.min() >= 0 and routing.max() < self.experts
        return routing.astype(self.dtype) if is_known and np.diff(np.sort(routing)).all() else None


def find_routers(hf_model: Any) -> tuple[list[nn.Module], RoutingShape] | None:
    """Return the routers, if each layer with experts has one, and they all choose alike."""
    layers = [
        m for m in text_model(hf_model).modules() if isinstance(m, GradientCheckpointingLayer)
    ]
    config, routers, sizes = hf_model.config.get_text_config(), {}, set[tuple[Any, Any]]()
    usual = experts_per_token(config)
    for index, layer in enumerate(layers):
        modules: dict[str, Any] = dict(layer.named_modules())
        if experts := next((m for m in modules.values() if hasattr(m, "_apply_gate")), None):
            found = [module for name, module in modules.items() if _is_router(name, module)]
            if len(found) != 1:
                return None
            routers[index] = found[0]
            sizes.add((getattr(experts, "num_experts", None), getattr(found[0], "top_k", usual)))
    if len(sizes) != 1 or not all(isinstance(n, int) for size in sizes for n in size):
        return None
    return [*routers.values()], RoutingShape(tuple(routers), len(layers), *sizes.pop())


def _is_router(name: str, module: nn.Module) -> bool:
    """A linear layer would leave the choice to its caller."""
    is_named = name.removesuffix(".base_layer").rpartition(".")[2] in ("gate", "router")
    is_kind = type(module).__name__.endswith(("Router", "Gate"))
    return is_named and is_kind and not isinstance(module, nn.Linear)


class Routers:
    """A model's routers, with a `forward` that can record or replay their choices."""

    def __init__(self, modules: list[nn.Module], shape: RoutingShape) -> None:
        self.shape, self._name = shape, type(modules[-1]).__name__
        self.usable = True  # It turns false when a router is seen to choose in another way.
        self._call: _Call | None = None
        for index, module in enumerate(modules):
            module.forward = partial(self._forward, index, module.forward)

    @classmethod
    def of(cls, hf_model: Any) -> Self | None:
        return cls(*found) if (found := find_routers(hf_model)) else None

    def recording(self, table: Tensor) -> AbstractContextManager[None]:
        """Write each pass's choices to the first rows of `table`, of [tokens, layers, top-k].

        That is a copy on the device, which a CUDA graph can hold.
        """
        return self._calling(partial(self._record, table))

    def replaying(self, table: Tensor | None) -> AbstractContextManager[None]:
        """Choose these experts where they are not negative."""
        return self._calling(None if table is None else partial(self._replay, table))

    def give_up(self, reason: str) -> None:
        if self.usable:
            log.warning("The sampler's routing is not replayed: %s.", reason)
        self.usable = False

    @contextmanager
    def _calling(self, call: _Call | None) -> Iterator[None]:
        """A loss function may sample or score in the middle of a pass, so these nest."""
        outer, self._call = self._call, call
        try:
            yield
        finally:
            self._call = outer

    def _forward(self, index: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        run = partial(forward, *args, **kwargs)
        return self._call(index, run) if self._call else run()

    def _record(self, table: Tensor, index: int, run: Callable[[], Any]) -> Any:
        outputs, top_k = run(), self.shape.top_k
        tensors = (output for output in outputs if isinstance(output, Tensor))
        ids = next((tensor for tensor in tensors if tensor.dtype == torch.int64), None)
        if ids is None or ids.shape[-1] != top_k:
            self.give_up(f"{self._name} does not return the {top_k} experts of each token")
        else:
            table[TILE_START.get() :, index][: ids.numel() // top_k] = ids.reshape(-1, top_k)
        return outputs

    def _replay(self, table: Tensor, index: int, run: Callable[[], Any]) -> Any:
        with _ForcedTopK(table[TILE_START.get() :, index], self.shape.experts) as mode:
            outputs = run()
        if not mode.has_acted:
            self.give_up(f"{self._name} does not choose experts by their top-k scores")
        return outputs


class _ForcedTopK(TorchFunctionMode):
    """Answers the top-k over all experts with given ones. Those within groups are left alone."""

    def __init__(self, ids: Tensor, experts: int) -> None:
        super().__init__()
        self._ids, self._experts, self.has_acted = ids, experts, False
        self._masked: tuple[Tensor, Tensor] | None = None

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function in (torch.masked_fill, Tensor.masked_fill):
            self._masked = result, args[0]
        if function not in (torch.topk, Tensor.topk):
            return result
        scores, own = args[0], result.indices
        if (
            scores.ndim != 2
            or scores.shape[1] < self._experts
            or own.shape[1] != self._ids.shape[1]
        ):
            return result
        if self._masked and scores is self._masked[0]:
            scores = self._masked[1]  # The sampler may have chosen from other groups.
        forced, self.has_acted = self._ids[: len(own)], True
        ids = own.where(forced < 0, forced)
        return type(result)((scores.gather(1, ids), ids))

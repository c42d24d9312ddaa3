"""Make a CPU's passes batch-invariant, so that a token's result has the same bits in any batch.

Burnish's own kernels take every sum in a fixed order. torch's matrix products choose theirs by
the number of rows, and its activations use another formula after the last whole vector.
"""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from burnish.models import Policy
from burnish.models.cpu_kernels.decode import SkinnyGemm, skinny_gemm_target
from burnish.models.moe.packed import PackedWeights
from burnish.utils.errors import first_line

log = logging.getLogger(__name__)

# torch's loops take at most a vector at a time, and never split a piece between threads.
_VECTOR, _PIECE = 128, 16384
ACTIVATIONS = {"gelu", "pow", "rsqrt", "sigmoid", "silu", "softplus", "square", "tanh"}
"""These are invariant on a piece of whole vectors."""
UNIFORM = {"cos", "exp", "sin"}
"""These use one formula for every element."""
ROWWISE = {"_log_softmax", "_softmax", "cumsum", "mean", "nansum", "sum"}
"""These are invariant along the last dimension, since one thread takes a whole row."""
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}
# These move or count values, or round as IEEE 754 prescribes.
_EXACT = {
    *("add", "clamp", "div", "histc", "mul", "neg", "relu", "sub", "topk", "where"),
    *("_to_copy", "_unsafe_view", "cat", "clone", "constant_pad_nd", "copy", "repeat", "stack"),
    *("embedding", "gather", "index", "index_copy", "index_put", "index_select", "scatter"),
    *("arange", "empty", "empty_like", "fill", "full", "masked_fill", "new_empty", "new_zeros"),
    *("ones", "scalar_tensor", "zero", "zeros", "zeros_like"),
}


class InvariantOps(TorchFunctionMode):
    """Replaces the calls of torch whose results would depend on the batch."""

    def __init__(self, target: str) -> None:
        super().__init__()
        self._target = target

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        match name, args:
            case _, (Tensor() as x, *rest) if name in ACTIVATIONS and not kwargs.get("inplace"):
                if not any(isinstance(arg, Tensor) for arg in rest):
                    return _in_whole_vectors(lambda piece: func(piece, *rest, **kwargs), x)
            case "sum" | "nansum" | "mean", (x, *rest) if x.is_floating_point():
                named = {_NUMPY_NAMES.get(key, key): value for key, value in kwargs.items()}
                return _along_rows(func, x, *rest, **named)
            case "linear" | "_linear_pointwise.default", (x, weight, *rest):
                return self._linear(x, weight, rest[0] if rest else kwargs.get("bias"))
            case "matmul", (x, weight) if weight.ndim == 2:
                return self._linear(x, weight.T)
            case "addmm", (total, x, weight) if not kwargs:
                return total + self._linear(x, weight.T)
            case "_grouped_mm", (x, weights) if kwargs.get("bias") is None:
                groups = zip(x.tensor_split(kwargs["offs"][:-1].tolist()), weights.mT, strict=True)
                return torch.cat([self._linear(*group) for group in groups if len(group[0])])
            case "addcmul", (total, x, y) if not kwargs:
                return total + x * y
        return func(*args, **kwargs)

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return SkinnyGemm.padded([weight], [bias], self._target)(x)


def _in_whole_vectors(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    padded = F.pad(x.reshape(-1), (0, -x.numel() % _VECTOR)).contiguous()
    return torch.cat([*map(function, padded.split(_PIECE))])[: x.numel()].view(x.shape)


def _along_rows(
    reduce: Callable[..., Tensor], x: Tensor, dim: Any = None, keepdim: bool = False, **kwargs: Any
) -> Tensor:
    if not isinstance(dim, int):
        return reduce(x, dim, keepdim, **kwargs)
    moved = x.movedim(dim, -1)
    rows = moved.reshape(-1, x.shape[dim]).contiguous()
    # Threads would share a row that is alone.
    totals = reduce(rows.expand(2, -1) if len(rows) == 1 else rows, -1, **kwargs)[: len(rows)]
    totals = totals.view(moved.shape[:-1])
    return totals.unsqueeze(dim) if keepdim else totals


@dataclass(frozen=True)
class Invariance:
    """The contexts that make the model's forward pass, and the drawing of tokens, invariant."""

    model: AbstractContextManager[object]
    drawing: AbstractContextManager[object]


def find_invariance(
    policy: Policy, agrees: Callable[[Invariance, AbstractContextManager[object]], bool]
) -> Invariance | None:
    """Return None unless every operator that the model runs is known to be invariant.

    `agrees` samples in the given context, and says whether a prefill gives decoding's bits.
    """
    target = skinny_gemm_target(policy.hardware.matmul, policy.hardware.dtype)
    # Packed experts choose their kernel by the number of rows.
    is_packed = any(isinstance(module, PackedWeights) for module in policy.modules())
    if not (target and policy.supports_packing) or is_packed:
        return None
    # Replacing costs time in every call, and many models run on Burnish's kernels alone.
    ops = InvariantOps(target)
    for invariance in (Invariance(nullcontext(), ops), Invariance(ops, ops)):
        try:
            if agrees(invariance, check := _Check()) and not check.others:
                return invariance
            reason = ", ".join(sorted(check.others)) or "decoding rounds otherwise than a prefill"
        except (IndexError, RuntimeError, TypeError, ValueError) as error:
            reason = first_line(error)
    log.info("This model has no batch-invariant kernels for its episodes (%s).", reason)
    return None


class _Check(TorchDispatchMode):
    """Collects the names of the operators that are not known to be invariant."""

    def __init__(self) -> None:
        super().__init__()
        self.others: set[str] = set()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with self:  # Inference mode leaves composite operators whole.
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result = operator(*args, **kwargs)
        rounds = any(isinstance(r, Tensor) and r.is_floating_point() for r in tree_leaves(result))
        name = operator.overloadpacket.__name__.rstrip("_")
        if rounds and not (operator.is_view or _is_invariant(name, args, kwargs)):
            self.others.add(name)
        return result


def _is_invariant(name: str, args: Any, kwargs: Any) -> bool:
    if name in _EXACT or name in UNIFORM or name == "native_layer_norm":
        return kwargs.get("alpha", 1) == 1
    match args:
        case (Tensor() as x, *_) if name in ACTIVATIONS:
            return x.stride() == (1,) and len(x) % _VECTOR == 0 and len(x) <= _PIECE
        case (Tensor(ndim=ndim) as x, dim, *_) if name in ROWWISE and ndim:
            is_shared = isinstance(dim, list) and x.numel() == x.shape[-1] > _PIECE
            return dim in (-1, ndim - 1, [-1], [ndim - 1]) and x.stride(-1) == 1 and not is_shared
        case (Tensor() as x, _) if name in ("mm", "bmm"):
            return x.shape[-1] == 1  # The angles of RoPE are products with nothing to sum.
    return False

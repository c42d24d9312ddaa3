"""The kernels of a decoding step, and of a prefill after cached tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from burnish.models.attention.interface import AttentionOptions
from burnish.models.cpu_kernels.library import ALIGNMENT, run_kernel
from burnish.models.matmul import Matmul

SKINNY_ROWS = 64  # For more rows than this, a BLAS is faster.


def _has_bf16_dot(target: str) -> bool:
    capabilities = torch.cpu.get_capabilities()
    # With AMX, oneDNN's prepacked product is the faster one.
    native = capabilities.get("avx512_bf16") and not capabilities.get("amx_bf16")
    return bool(native) and target == "AVX512"


def skinny_gemm_target(matmul: Matmul, dtype: torch.dtype) -> str | None:
    """Return the kernel's target, or None if it would use fp32 where the CPU has faster bf16."""
    target, in_fp32 = matmul.native, matmul.widen or dtype == torch.float32
    return target if target and (in_fp32 or _has_bf16_dot(target)) else None


class SkinnyGemm:
    """Computes several layers' concatenated outputs for a few rows, without copying weights."""

    @staticmethod
    def supports(weights: Sequence[Tensor]) -> bool:
        return all(
            weight.is_contiguous() and not any(size % ALIGNMENT for size in weight.shape)
            for weight in weights
        )

    @classmethod
    def padded(
        cls, weights: Sequence[Tensor], biases: Sequence[Tensor | None], target: str
    ) -> Callable[[Tensor], Tensor]:
        """Take weights of any size and layout, by copying them if need be."""
        if cls.supports(weights):
            return cls(weights, biases, target)
        weight = torch.cat([*weights])
        rows, columns = (-size % ALIGNMENT for size in weight.shape)
        given = [bias for bias in biases if bias is not None]  # All layers have one, or none.
        bias = F.pad(torch.cat(given), (0, rows)) if given else None
        multiply = cls([F.pad(weight, (0, columns, 0, rows)).contiguous()], [bias], target)
        outputs = len(weight)
        return lambda x: multiply(F.pad(x, (0, columns)))[..., :outputs].contiguous()

    def __init__(
        self, weights: Sequence[Tensor], biases: Sequence[Tensor | None], target: str
    ) -> None:
        # Detached, they keep the memory alive even if a parameter is given other data.
        self._keep_alive = [tensor.detach() for tensor in (*weights, *biases) if tensor is not None]
        self._table = torch.tensor(
            [
                [weight.data_ptr(), 0 if bias is None else bias.data_ptr(), len(weight)]
                for weight, bias in zip(weights, biases, strict=True)
            ]
        )
        self._in_features, self._out_features = weights[0].shape[1], sum(map(len, weights))
        self._dtype, self._target = weights[0].dtype, target
        can_pair = self._dtype == torch.bfloat16 and self._in_features % 32 == 0
        in_pairs = can_pair and _has_bf16_dot(target)
        self._kernel = "thin_product_in_pairs" if in_pairs else "thin_product"

    def fits(self, x: Tensor) -> bool:
        same = x.dtype == self._dtype and x.shape[-1] == self._in_features
        return same and x.numel() <= SKINNY_ROWS * self._in_features

    def __call__(self, x: Tensor) -> Tensor:
        if x.dtype != self._dtype or x.shape[-1] != self._in_features:
            raise RuntimeError(f"expected rows of {self._in_features} values in {self._dtype}")
        x, y = x.contiguous(), x.new_empty((*x.shape[:-1], self._out_features))
        sizes = x.numel() // self._in_features, self._in_features, self._out_features
        run_kernel(self._kernel, self._dtype, self._target, x, self._table, y, *sizes)
        return y


def supports_step_attention(query: Tensor, value: Tensor, options: AttentionOptions) -> bool:
    return (
        options.softcap is None
        and not options.is_latent
        and query.shape[3] == value.shape[3]
        and query.shape[3] % ALIGNMENT == 0
        and query.dtype == value.dtype
    )


def step_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    addresses: Tensor,
    tables: Tensor,
    page_tokens: int,
    positions: Tensor,
    options: AttentionOptions,
    target: str,
) -> Tensor:
    """Store the new keys and values, and attend. paged_attention.cpp describes the arguments."""
    states = [s if s.stride(3) == 1 else s.contiguous() for s in (query, key, value)]
    _, heads, count, dim = query.shape
    output = query.new_empty((1, count, heads, dim))
    sinks = 0 if options.sinks is None else options.sinks.float()
    args: tuple[Any, ...] = (
        *(arg for part in states for arg in (part, *part.stride()[1:3])),
        *(addresses, tables, tables.stride(0), page_tokens, positions, sinks, output),
        *(count, heads, key.shape[1], dim, options.window or 0),
    )
    run_kernel("step_attention", query.dtype, target, *args, scalar=options.scale)
    return output


def prefill_attention(
    query: Tensor,
    key_heads: int,
    addresses: Tensor,
    indices: tuple[Tensor, Tensor, Tensor, Tensor],
    page_tokens: int,
    options: AttentionOptions,
    target: str,
) -> Tensor:
    """Attend to stored keys. `indices` are the first fields of paged_attention.cpp's layout."""
    query, (tables, _, _, groups) = query if query.stride(3) == 1 else query.contiguous(), indices
    _, heads, count, dim = query.shape
    output = query.new_empty((1, count, heads, dim))
    layout = *indices, tables.stride(0), *groups.shape, page_tokens
    sinks = 0 if options.sinks is None else options.sinks.float()
    args: tuple[Any, ...] = (
        *(query, *query.stride()[1:3], addresses, layout, sinks, output),
        *(heads, key_heads, dim, options.window or 0),
    )
    run_kernel("prefill_attention", query.dtype, target, *args, scalar=options.scale)
    return output

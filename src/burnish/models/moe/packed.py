"""Hold experts' weights in four bits, as MXFP4 or NF4, and decode them only while in use."""

import math
from collections.abc import Callable
from functools import cache
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from burnish.models.compiler import compiled, passes_check
from burnish.models.cpu_kernels.library import DTYPES, run_kernel
from burnish.utils.errors import InputError

NF4_BLOCK = 64
_EXPONENT_BIAS = 127
_KERNEL_BLOCK, _KERNEL_OUTPUTS = 32, 4  # The CPU's kernels need multiples of these.
_MOST_ROWS = 32  # For more rows, decoding a matrix costs little beside the product.
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class PackedWeights(nn.Module):
    """Codes in blocks of [experts, outputs, blocks, bytes]. Each block has a scale."""

    VALUES: ClassVar[tuple[float, ...]]
    """What each code stands for, before its scale."""
    blocks: Tensor  # A byte's low half is the earlier of its two weights.
    scale_bytes: Tensor  # As bytes, they are offloaded with the codes and never cast.

    def __init__(self, blocks: Tensor, scales: Tensor) -> None:
        super().__init__()
        self.register_buffer("blocks", blocks, persistent=False)
        self.register_buffer("scale_bytes", scales.view(torch.uint8), persistent=False)
        self._scale_dtype = scales.dtype
        self.native: str | None = None

    @property
    def scales(self) -> Tensor:
        """Return factors in bf16, or biased exponents in uint8."""
        return self.scale_bytes.view(self._scale_dtype)

    @property
    def block_size(self) -> int:
        return 2 * self.blocks.shape[3]

    @property
    def values(self) -> Tensor:
        return _values(self.VALUES, self.blocks.device)

    def keep(self, experts: slice) -> None:
        """Drop all but these experts."""
        for buffer in self.buffers():
            buffer.data = buffer[experts].clone()

    def matrix(self, expert: int, dtype: torch.dtype) -> Tensor:
        if not self._has_kernel(dtype):
            return _decode(self.blocks[expert], self.scales[expert], self._pairs(dtype), dtype)
        _, outputs, count, _ = self.blocks.shape
        weights = torch.empty(outputs, count * self.block_size, dtype=dtype)
        self._run("decode_packed", dtype, expert, weights, outputs * count)
        return weights

    def stack(self, dtype: torch.dtype) -> Tensor:
        pairs = self._pairs(dtype)
        decode = _decoder(self.blocks.shape, self._scale_dtype, pairs, dtype)
        return decode(self.blocks, self.scales, pairs, dtype)

    def product(self, expert: int, x: Tensor, dtype: torch.dtype) -> Tensor | None:
        """Multiply a few rows by an expert's matrix, as decoded to `dtype`, without writing it.

        Return None if the CPU's kernel does not serve them.
        """
        outputs = self.blocks.shape[1]
        if len(x) > _MOST_ROWS or outputs % _KERNEL_OUTPUTS or not self._has_kernel(dtype):
            return None
        y = torch.empty(len(x), outputs, dtype=torch.float32)
        self._run("packed_product", dtype, expert, x.to(dtype).contiguous(), y, *x.shape, outputs)
        return y.to(x.dtype)

    def _has_kernel(self, dtype: torch.dtype) -> bool:
        return bool(self.native) and dtype in DTYPES and not self.block_size % _KERNEL_BLOCK

    def _run(self, kernel: str, dtype: torch.dtype, expert: int, *args: Tensor | int) -> None:
        assert self.native is not None
        stored = self.blocks[expert], self.scale_bytes[expert], self.values
        layout = self.block_size, int(self._scale_dtype == torch.uint8)
        run_kernel(kernel, dtype, self.native, *stored, *layout, *args)

    def _pairs(self, dtype: torch.dtype) -> Tensor:
        # An MXFP4 value times a power of two is exact in bf16, and fp16 lacks the range.
        in_half = dtype == torch.bfloat16 and self._scale_dtype == torch.uint8
        return _value_pairs(self.values, dtype if in_half else torch.float32)


class Mxfp4Weights(PackedWeights):
    """The blocks and scales of a gpt-oss checkpoint, as they are stored."""

    VALUES = (*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES))


class Nf4Weights(PackedWeights):
    """QLoRA's quantiles of a normal distribution, with each block's largest magnitude in bf16."""

    VALUES = (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    )

    @classmethod
    def of(cls, weights: Tensor, device: torch.device) -> Self:
        """Quantize weights of [experts, outputs, inputs], with one expert on the device at once."""
        count, outputs, inputs = weights.shape
        if inputs % 2:
            raise InputError(
                f"model.quantization: nf4 needs even widths, but experts have {inputs}."
            )
        size, values = math.gcd(inputs, NF4_BLOCK), _values(cls.VALUES, device)
        shape, midpoints = (count, outputs, inputs // size), (values[1:] + values[:-1]) / 2
        blocks = torch.empty(*shape, size // 2, dtype=torch.uint8, device=device)
        scales = torch.empty(shape, dtype=torch.bfloat16, device=device)
        for weight, packed, scale in zip(weights, blocks, scales, strict=True):
            exact = weight.to(device).float().contiguous().view(outputs, -1, size)
            divisor = scale.copy_(exact.abs().amax(-1)).float().clamp(min=torch.finfo().tiny)
            codes = torch.bucketize(exact / divisor[..., None], midpoints, out_int32=True)
            packed.copy_(codes[..., ::2] | codes[..., 1::2] << 4)
        return cls(blocks, scales)


def _decode(blocks: Tensor, scales: Tensor, pairs: Tensor, dtype: torch.dtype) -> Tensor:
    weights = pairs.index_select(0, blocks.flatten().int()).view(*scales.shape, -1)
    factors = scales if scales.is_floating_point() else (scales.float() - _EXPONENT_BIAS).exp2()
    return weights.mul_(factors[..., None]).flatten(-2).to(dtype)


@cache
def _decoder(
    shape: torch.Size, scale_dtype: torch.dtype, pairs: Tensor, dtype: torch.dtype
) -> Callable[..., Tensor]:
    """Return `_decode` compiled for blocks of this shape, if it decodes random ones correctly."""
    fast, generator = compiled(_decode, dynamic=False), torch.Generator(pairs.device).manual_seed(0)
    blocks = torch.empty(shape, dtype=torch.uint8, device=pairs.device).random_(generator=generator)
    scales = (blocks[..., 0] % 4 + _EXPONENT_BIAS).to(scale_dtype)
    passes = passes_check(
        "the compiled decoding of experts",
        lambda: [fast(blocks, scales, pairs, dtype)[-1]],
        lambda: [_decode(blocks[-1], scales[-1], pairs, dtype)],
    )
    return fast if passes else _decode


@cache
def _values(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=device)


@cache
def _value_pairs(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the two values that each byte stands for."""
    return torch.stack([values.repeat(16), values.repeat_interleave(16)], 1).to(dtype)

"""The dot product of NVIDIA's tensor cores, bit for bit.

Walk along K in blocks, carrying an fp32 accumulator. In each block:

1. Form the products exactly. A product's exponent is the sum of its operands' exponents, not
   normalised; a subnormal operand counts with its format's smallest normal exponent.
2. Take the largest exponent among the non-zero products and the accumulator, not below a floor.
3. Truncate every product and the accumulator toward zero to a fixed number of bits at that exponent.
4. Add them exactly, and truncate the sum toward zero to fp32.

An accumulator that reaches 2^128 becomes infinite and stays so. An infinite or NaN operand gives what
IEEE arithmetic gives.

The GPUs' parameters are those published with Microsoft's MMA-Sim, and with Khattak and Mikaitis's models of
tensor cores. Only the H100's have been checked against recordings.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache

import torch
from torch import Tensor

from precaudit.errors import UsageError
from precaudit.numerics.formats import FP32, TF32, Format
from precaudit.numerics.rounding import ulp


@dataclass(frozen=True, slots=True)
class TensorCore:
    name: str
    block_16bit: int
    """Products in a block of fp16 or bf16. A block of TF32 holds half as many."""
    fraction_bits: int
    floor: int
    checked: bool
    """Whether the model has been held against results from the hardware."""

    def block(self, fmt: Format) -> int:
        return self.block_16bit // 2 if fmt is TF32 else self.block_16bit

    def __str__(self) -> str:
        return f"{self.name} tensor cores" + ("" if self.checked else " (not checked on hardware)")


GPUS = {
    core.name: core
    for core in (
        TensorCore("a100", 8, 24, -132, checked=False),
        TensorCore("h100", 16, 25, -133, checked=True),
        TensorCore("b200", 16, 25, -133, checked=False),
    )
}

_TILE = 1 << 17
"""Products that the torch kernel holds at once, chosen to stay in the cache."""


def get_gpu(name: object) -> TensorCore | None:
    if name is None:
        return None
    if not isinstance(name, str) or name.lower() not in GPUS:
        raise UsageError(f"unknown gpu {name!r}; choose from {', '.join(GPUS)}")
    return GPUS[name.lower()]


def reference_dot(a: Sequence[float], b: Sequence[float], fmt: Format, core: TensorCore) -> float:
    """The model in rational arithmetic: the slow, obvious twin of `matmul`."""

    def exponent(x: float, of: Format) -> int:
        return max(math.frexp(x)[1] - 1, of.emin)

    def truncated(x: Fraction, last_bit: int) -> Fraction:
        return math.trunc(x / Fraction(2) ** last_bit) * Fraction(2) ** last_bit

    if not all(map(math.isfinite, (*a, *b))):
        return sum(x * y for x, y in zip(a, b, strict=True))
    total, length = 0.0, core.block(fmt)
    for start in range(0, len(a), length):
        pairs = zip(a[start : start + length], b[start : start + length], strict=True)
        terms = [(Fraction(x * y), exponent(x, fmt) + exponent(y, fmt)) for x, y in pairs]
        terms.append((Fraction(total), exponent(total, FP32)))
        top = max([core.floor, *(e for term, e in terms if term)])
        exact = sum((truncated(term, top - core.fraction_bits) for term, _ in terms), Fraction(0))
        total = float(truncated(exact, exponent(float(exact), FP32) + 1 - FP32.precision))
        if abs(total) > FP32.max:
            return math.copysign(math.inf, total)
    return total


Kernel = Callable[[Tensor, Tensor, Tensor, Tensor, int, TensorCore], Tensor]
"""(a, its powers, b, its powers, block length, core) -> accumulators. All are finite, fp64 and batched."""


def matmul(a: Tensor, b: Tensor, fmt: Format, core: TensorCore, kernel: Kernel | None = None) -> Tensor:
    """The fp32 accumulators of `a @ b`: two matrices, or two equal batches of them, with values of `fmt`."""
    if a.dim() == 2:
        return matmul(a[None], b[None], fmt, core, kernel)[0]
    a, b = a.double(), b.double()
    if not a.numel() or not b.numel():
        return (a @ b).float()
    if not (a.isfinite().all() and b.isfinite().all()):
        ieee = a @ b
        finite = matmul(a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0), fmt, core, kernel)
        return torch.where(ieee.isfinite(), finite, ieee.float())
    if a.shape[1] > b.shape[2]:  # the kernels vectorise along rows of the result
        return matmul(b.mT, a.mT, fmt, core, kernel).mT.contiguous()
    a, b = a.contiguous(), b.contiguous()
    run = kernel or compiled_kernel() or torch_kernel
    return run(a, _power(a, fmt), b, _power(b, fmt), core.block(fmt), core).float()


def _power(x: Tensor, fmt: Format) -> Tensor:
    """2^exponent of each element, and zero for a zero, which must not raise a block's exponent."""
    return ulp(x, fmt).div_(fmt.eps).mul_(x != 0)


def torch_kernel(a: Tensor, pa: Tensor, b: Tensor, pb: Tensor, length: int, core: TensorCore) -> Tensor:
    """The model in fp64 tensor ops, where every step is exact."""
    out = a.new_zeros(a.shape[0], a.shape[1], b.shape[2])
    rows = max(1, _TILE // (length * b.shape[0] * b.shape[2]))
    for first in range(0, a.shape[1], rows):
        tile = slice(first, first + rows)
        total, overflow = out[:, tile].clone(), out[:, tile]
        for start in range(0, a.shape[2], length):
            k = slice(start, start + length)
            top = (pa[:, tile, k, None] * pb[:, None, k]).amax(2).maximum(_power(total, FP32))
            unit = top.clamp_(min=2.0**core.floor).mul_(2.0**-core.fraction_bits)
            terms = (a[:, tile, k, None] * b[:, None, k]).div_(unit[:, :, None]).trunc_()
            total = terms.sum(2).add_(total.div_(unit).trunc_()).mul_(unit)
            step = ulp(total, FP32)
            total = total.div_(step).trunc_().mul_(step)
            overflow = torch.where((overflow == 0) & (total.abs() > FP32.max), total * math.inf, overflow)
        out[:, tile] = torch.where(overflow == 0, total, overflow)
    return out


@cache
def compiled_kernel() -> Kernel | None:
    """The numba kernel, or None without numba."""
    try:
        from precaudit.emulate.tensor_cores_numba import kernel
    except ImportError:
        return None
    return lambda a, pa, b, pb, length, core: kernel(a, pa, b, pb, length, core.fraction_bits, core.floor)

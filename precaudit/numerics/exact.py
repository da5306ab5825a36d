"""Exact sums, for references that fp64 cannot give."""

import mpmath
import torch
from torch import Tensor

from precaudit.numerics.bounds import probable
from precaudit.numerics.formats import FP32, FP64

_BITS = FP64.emax - FP64.emin + 2 * FP64.precision
"""Enough to add any fp64 numbers without rounding."""


def ill_conditioned(total: Tensor, magnitude: Tensor, terms: int) -> Tensor:
    """Where the probable error of an fp64 sum is more than an eighth of one fp32 rounding of it."""
    return probable(terms, FP64) * magnitude > FP32.unit_roundoff / 8 * total.abs()


def exact_sums(terms: Tensor) -> Tensor:
    """The correctly rounded sum of each row of finite fp64 terms.

    Pairwise addition that keeps every residual loses nothing, and leaves mpmath only those residuals
    that are not zero.
    """
    kept = []
    while (half := terms.shape[1] // 2) > 0:
        a, b = terms[:, :half], terms[:, half : 2 * half]
        total = a + b
        moved = total - a
        kept.append((a - (total - moved)) + (b - moved))
        terms = torch.cat([total, terms[:, 2 * half :]], 1)
    with mpmath.workprec(_BITS):
        sums = [float(mpmath.fsum(row[row != 0].tolist())) for row in torch.cat([terms, *kept], 1).numpy()]
    return torch.tensor(sums, dtype=torch.float64)


def exact_dots(a: Tensor, b: Tensor) -> Tensor:
    """The correctly rounded dot product of each row of `a` with the same row of `b`."""
    return exact_sums(torch.cat([x * y for x in _halves(a) for y in _halves(b)], 1))


def _halves(x: Tensor) -> list[Tensor]:
    """Parts of at most 26 bits that add up to `x` (Veltkamp), so that their products are exact."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return [high] if torch.equal(high, x) else [high, x - high]

"""The error of every element of a result, in two figures. It shows a fault that a sample misses."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from precaudit.capture.scan.twins import NumbaTwins
from precaudit.numerics.rounding import difference
from precaudit.numerics.stats import norms, ratio
from precaudit.rules.sampling import is_dense

JUMP = 4
"""An error this many times larger than its causes needs a closer look."""
_CHUNK = 1 << 17
"""Elements to work on at once on the CPU, so that the passes stay in the cache."""


class Whole(NamedTuple):
    rel: float
    """The L2 norm of the error over that of the result."""
    peak: float
    """The largest error over the largest element. In a 16-bit run, one wrong element shows only here."""
    largest: float
    finite: bool = False
    """The result is known to hold no NaN or infinity."""


def measure(real: Tensor, true: Tensor, twins: NumbaTwins | None = None) -> Whole:
    """It waits for a GPU, which a `Watch` does not."""
    real, true = flattened(real, true)
    if real.is_cpu and (quick := _if_finite(real, true, twins)):
        return quick
    error, size = difference(real.double(), true).abs_(), real.double().nan_to_num(0, 0, 0).abs_()
    largest = size.max()
    figures = ratio(norms(error[None]), norms(size[None]))[0], ratio(error.max(), largest), largest
    return Whole(*map(float, figures))  # type: ignore[arg-type]


def exceeds(whole: Whole, others: list[Whole], floor: float) -> bool:
    """Whether either figure is far beyond `floor`, and beyond the same figure of all the `others`."""
    rel, peak = whole.rel > JUMP * floor, whole.peak > JUMP * floor
    for other in others:
        rel, peak = rel & (whole.rel > JUMP * other.rel), peak & (whole.peak > JUMP * other.peak)
    return rel | peak


def flattened(real: Tensor, true: Tensor) -> tuple[Tensor, Tensor]:
    if real.is_complex():
        real, true = (torch.view_as_real(t.resolve_conj()) for t in (real, true))
    if real.element_size() == 1:  # fp8 has no arithmetic of its own
        real = real.float()
    if real.stride() == true.stride() and is_dense(real):
        return real.as_strided((real.numel(),), (1,)), true.as_strided((real.numel(),), (1,))
    return real.reshape(-1), true.reshape(-1)


def _if_finite(real: Tensor, true: Tensor, twins: NumbaTwins | None) -> Whole | None:
    """None unless every number is finite, and its square is in range."""
    twin = twins and twins.scans(real.numel())
    error, size, worst, largest = (twin and twin.whole_error(real, true)) or _in_chunks(real, true)
    if not (0 < size < math.inf and error < math.inf):
        return None
    return Whole(math.sqrt(error / size), worst / largest, largest, finite=True)


def _in_chunks(real: Tensor, true: Tensor) -> tuple[float, float, float, float]:
    """The sums of the squares of the errors and of the real values, and the largest size of each."""
    scratch = torch.empty(min(len(real), _CHUNK), dtype=torch.float64, device="cpu")
    size = error = largest = worst = 0.0
    for start in range(0, len(real), _CHUNK):
        part = real[start : start + _CHUNK]
        wide = scratch[: len(part)].copy_(part)
        size += float(wide.dot(wide))
        largest = max(largest, _peak(part))
        wide -= true[start : start + _CHUNK]
        error += float(wide.dot(wide))
        worst = max(worst, _peak(wide))
    return error, size, worst, largest


def _peak(values: Tensor) -> float:
    low, high = values.aminmax()
    return max(-float(low), float(high))

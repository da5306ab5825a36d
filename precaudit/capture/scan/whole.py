"""The error of every element of a result, in a few figures. It shows a fault that a sample misses."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, starmap

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from precaudit import _torch
from precaudit.capture.devices.staging import SENT_WHOLE, Staging, with_room
from precaudit.capture.scan.twins import Twins
from precaudit.numerics.stats import relative
from precaudit.rules.sampling import is_dense

JUMP = 4
"""An error this many times larger than its causes needs a closer look."""
_CPU_CHUNK = 1 << 17
"""Elements to work on at once, so that the passes stay in the cache."""
_GPU_CHUNK = 1 << 24
"""The same for a GPU without Triton, which bounds the scratch memory at 400 MB."""
_NOT_FINITE = {"nan": 1.1e308, "posinf": 1.7e308, "neginf": -1.7e308}
"""Numbers that stand in for the others in a subtraction, so that each agrees with itself alone."""
_APART = 1e307
"""Any two of those differ by more."""


@dataclass(slots=True)
class Whole:
    """What a scan found. From a GPU, it is known once the staging has waited."""

    rel: float = 0.0
    """The L2 norm of the error over that of the result."""
    peak: float = 0.0
    """The largest error over the largest element. In a 16-bit run, one wrong element shows only here."""
    largest: float = 0.0
    """The size of the largest finite element."""
    extremes: tuple[float, ...] = ()
    """Only if a real element is not finite: the least and greatest, and then the shadow's if it has one."""
    arrived: bool = True
    worst: float = 0.0
    """The largest error."""
    nbytes: int = 0
    """Of the real tensor."""


class Scanner:
    """Scans one trace's results. It never waits for a GPU."""

    def __init__(self, twins: Twins, staging: Staging) -> None:
        self._twins, self._staging = twins, staging

    def scan(self, real: Tensor, true: Tensor | None) -> Whole:
        """Without a `true` value, or if that is `real` itself, there are only extremes to find."""
        found = Whole(nbytes=real.nbytes)
        if true is None or true is real:
            self._find_extremes(found, flattened(real, real)[0], twice=true is real)
        elif real.is_cpu:
            self._on_the_host(found, real, true)
        else:
            with_room(partial(self._anywhere, found), real, true)
        return found

    def _anywhere(self, found: Whole, real: Tensor, true: Tensor) -> None:
        if real.is_cpu:
            return self._on_the_host(found, real, true)
        staging, (real, true) = self._staging, flattened(real, true)
        if triton := self._twins.on_a_gpu(real):
            staging.on_arrival(partial(_fold, found, [staging.take(triton.figures(real, true))]))
        elif real.shape[0] <= SENT_WHOLE:
            staging.on_arrival(partial(self._on_the_host, found, staging.take(real), staging.take(true)))
        else:
            chunks = _chunks(real, true, _GPU_CHUNK)
            staging.on_arrival(partial(_fold, found, [staging.take(figures(*chunk)) for chunk in chunks]))
        found.arrived = False

    def _on_the_host(self, found: Whole, real: Tensor, true: Tensor) -> None:
        """Nearly all results are finite, and on the host a look shows it. Those take fewer passes."""
        count = real.numel()
        numba = self._twins.on_the_host(count)
        if numba or count > _CPU_CHUNK or real.dtype.is_complex or real.shape != true.shape:
            real, true = flattened(real, true)
            parts = (numba and numba.whole_error(real, true)) or starmap(_of_finite, _chunks(real, true))
            errors, sizes, worsts, largests = zip(*parts, strict=True)
            error, size, worst, largest = math.hypot(*errors), math.hypot(*sizes), max(worsts), max(largests)
        else:
            error, size, worst, largest = _of_finite(real, true)
        if 0 < size < math.inf and error < math.inf:
            found.rel, found.peak = error / size, worst / largest
            found.worst, found.largest, found.arrived = worst, largest, True
        else:
            _fold(found, list(starmap(figures, _chunks(*flattened(real, true)))))

    def _find_extremes(self, found: Whole, flat: Tensor, *, twice: bool) -> None:
        def note(low: Tensor, high: Tensor) -> None:
            ends = float(low), float(high)
            if not all(map(math.isfinite, ends)):
                found.extremes = ends + ends if twice else ends
            found.arrived = True

        if not flat.is_cpu:
            self._staging.on_arrival(partial(note, *map(self._staging.take, flat.aminmax())))
            found.arrived = False
        elif not math.isfinite(flat.sum().item()):  # the quickest pass that shows it
            note(*flat.aminmax())


def measure(real: Tensor, true: Tensor) -> Whole:
    """A scan whose answer is needed now. It waits for a GPU."""
    staging = Staging()
    found = Scanner(Twins(), staging).scan(real, true)
    if not found.arrived:
        staging.wait()
    return found


def exceeds(whole: Whole, others: Iterable[Whole], floor: float) -> bool:
    """Whether either figure is far beyond `floor`, and beyond the same figure of all the `others`."""
    rel, peak = whole.rel > JUMP * floor, whole.peak > JUMP * floor
    for other in others:
        rel, peak = rel and whole.rel > JUMP * other.rel, peak and whole.peak > JUMP * other.peak
    return rel or peak


def excess(whole: Whole, others: Sequence[Whole], floor: float) -> float:
    """By what factor it `exceeds` them."""
    rel, peak = max([floor, *(each.rel for each in others)]), max([floor, *(each.peak for each in others)])
    return max(relative(whole.rel, rel), relative(whole.peak, peak))


def flattened(real: Tensor, true: Tensor) -> tuple[Tensor, Tensor]:
    """Two vectors whose elements correspond, without a copy if the layouts allow it."""
    if real.dtype.is_complex:
        real, true = (torch.view_as_real(t.resolve_conj()) for t in (real, true))
    if real.itemsize == 1:  # fp8 has no arithmetic of its own
        real = real.float()
    if real.stride() == true.stride() and is_dense(real):
        vector = (real.numel(),), (1,)
        return real.as_strided(*vector), true.as_strided(*vector)
    return real.reshape(-1), true.reshape(-1)


def figures(real: Tensor, true: Tensor) -> Tensor:
    """The scan of two vectors, as a row. This defines it, and a twin may give a row for each part.

    The row has the L2 norms of the finite real values and of the error, the largest size of each, the least
    real and true element, and the greatest. An extreme is NaN if any element is. Where only one of the two
    is finite, or they are not finite in different ways, the error is beyond `_APART`.
    """
    rows = torch.empty(3, real.shape[0], dtype=torch.float64, device=real.device)
    found = rows.new_empty(4, 2)
    rows[2].copy_(true)
    rows[1].copy_(real)
    torch.aminmax(rows[1:], dim=1, out=(found[2], found[3]))
    torch.nan_to_num(rows[1], 0, 0, 0, out=rows[0])
    rows[1:].nan_to_num_(**_NOT_FINITE)
    rows[1].sub_(rows[2])
    sizes_and_errors = rows[:2]
    vector_norm(sizes_and_errors, dim=1, out=found[0])
    vector_norm(sizes_and_errors, math.inf, dim=1, out=found[1])
    return found.view(1, -1)


def _fold(found: Whole, parts: list[Tensor]) -> None:
    """Fill in `found` from the rows of its parts."""
    table = np.concatenate([_torch.as_array(part) for part in parts])
    size, error = (math.hypot(*column) for column in table[:, :2].T.tolist())
    largest, worst, _, _, high, true_high = table.max(0).tolist()[2:]
    low, true_low = table[:, 4:6].min(0).tolist()
    if worst > _APART:
        error = worst = math.inf
    found.peak, found.worst, found.largest, found.arrived = relative(worst, largest), worst, largest, True
    # The squares of fp64 values may overflow or vanish, and then the peak has to serve for both.
    in_range = size < math.inf and (size > 0 or not largest)
    found.rel = relative(error, size) if in_range else found.peak
    if not (math.isfinite(low) and math.isfinite(high)):
        found.extremes = low, high, true_low, true_high


def _of_finite(real: Tensor, true: Tensor) -> tuple[float, float, float, float]:
    """The L2 norms of the error and of the real values, and the largest size of each."""
    wide = real.double()
    gap = wide - true
    error, size = map(float, map(vector_norm, (gap, wide)))
    below, above, low, high = map(float, chain(*map(Tensor.aminmax, (gap, wide))))
    return error, size, max(-below, above), max(-low, high)


def _chunks(real: Tensor, true: Tensor, length: int = _CPU_CHUNK) -> Iterable[tuple[Tensor, Tensor]]:
    if real.shape[0] <= length:
        return ((real, true),)
    return zip(real.split(length), true.split(length), strict=True)

"""The error of a whole tensor against a reference that is at hand."""

import math

import numpy as np
import torch
from torch import Tensor

from precaudit.capture.scan import whole
from precaudit.numerics.formats import Format
from precaudit.numerics.rounding import difference
from precaudit.numerics.stats import correct_bits, error_columns, norms
from precaudit.records.ops import ULP_BINS, ErrorStats


def norm(x: Tensor) -> float:
    """The L2 norm of an fp64 tensor; infinite if any element is not finite."""
    found = float(norms(x.reshape(1, -1))) if x.numel() else 0.0
    return math.inf if math.isnan(found) else found


def error_of(actual: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
    """The elementwise error, and the reference with zeros where it is not finite, such as in a mask."""
    wide = actual.detach().to(reference.device, torch.float64)
    return difference(wide, reference), reference.nan_to_num(0, 0, 0)


def relative_error(actual: Tensor, reference: Tensor) -> float:
    """The scan divides by the finite elements of its first tensor, so here that is the reference."""
    actual = actual.detach().to(reference.device, actual.dtype if actual.itemsize > 1 else torch.float32)
    return whole.measure(reference.detach(), actual).rel if actual.numel() else 0.0


def error_stats(actual: Tensor, reference: Tensor, fmt: Format) -> ErrorStats:
    """Over every element, with ULPs of `fmt`."""
    error, finite = error_of(actual, reference)
    columns = error_columns(error.reshape(1, -1), finite.reshape(1, -1), fmt, ULP_BINS)[0].tolist()
    rel, max_abs, median, p99, largest, position, *histogram = columns
    rel = math.inf if math.isnan(rel) else rel
    return ErrorStats(
        *(rel, max_abs, median, p99, largest, float(correct_bits(rel, fmt))),
        histogram=tuple(map(int, histogram)),
        measured=error.numel(),
        worst_index=index_of(int(position), error),
    )


def index_of(position: int, x: Tensor) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(position, x.shape)))

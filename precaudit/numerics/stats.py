"""Error statistics for many results at once. Each row of a matrix is one result."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from precaudit.numerics.formats import Format
from precaudit.numerics.rounding import ulp


def norms(rows: Tensor) -> Tensor:
    """The L2 norm of each row, also where the squares would overflow or vanish."""
    found = torch.linalg.vector_norm(rows, dim=-1)
    if rows.is_cpu and bool(((found > 1e-140) & (found < 1e140)).all()):
        return found
    peak = rows.abs().amax(-1, keepdim=True).clamp_(1e-300, 1e300)
    return torch.linalg.vector_norm(rows / peak, dim=-1) * peak[..., 0]


def ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """`top / bottom`, with 0 / 0 = 0."""
    return (top / bottom).masked_fill_(top == 0, 0)


def sorted_rows(rows: Tensor) -> Tensor:
    # NumPy's vectorised sort is several times faster than torch's, which also tracks indices.
    return torch.from_numpy(np.sort(rows.numpy())) if rows.is_cpu else rows.sort().values


def error_columns(error: Tensor, reference: Tensor, fmt: Format, bins: Sequence[float]) -> Tensor:
    """For each row: rel, max_abs, the ULP median, 99th percentile and maximum, its position, the histogram.

    `reference` must be finite. Percentiles are by nearest rank.
    """
    count, n = error.shape
    size = error.abs()
    ulps = size / ulp(reference, fmt)
    largest, position = ulps.max(1)
    ordered = sorted_rows(ulps.float())
    edges = ordered.new_tensor([*bins, math.inf]).expand(count, -1).contiguous()
    below = torch.searchsorted(ordered, edges, right=True)
    figures = (
        ratio(norms(size), norms(reference)),
        size.amax(1),
        ordered[:, math.ceil(0.5 * n) - 1],
        ordered[:, math.ceil(0.99 * n) - 1],
        largest,
        position,
    )
    return torch.cat([torch.stack(figures, 1), below[:, :1], below.diff()], 1)


def correct_bits(rel: float, fmt: Format) -> float:
    return float(fmt.precision) if rel == 0 else min(float(fmt.precision), max(0.0, -math.log2(rel)))

"""Error statistics for many results at once. Each row of a matrix is one result."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from precaudit import _torch
from precaudit.numerics.formats import Format
from precaudit.numerics.rounding import ulp


def norms(rows: Tensor) -> Tensor:
    """The L2 norm of each row, also where the squares would overflow or vanish."""
    found = torch.linalg.vector_norm(rows, dim=-1)
    if rows.is_cpu:
        doubtful = ~((found > 1e-140) & (found < 1e140))
        if not rows[doubtful].any():
            return found
    peak = rows.abs().amax(-1, keepdim=True).clamp_(1e-300, 1e300)
    return torch.linalg.vector_norm(rows / peak, dim=-1) * peak[..., 0]


def ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """`top / bottom`, with 0 / 0 = 0."""
    return (top / bottom).masked_fill_(top == 0, 0)


def relative(error: float, size: float) -> float:
    """`error / size`, with 0 / 0 = 0."""
    return error / size if size else math.inf if error else 0.0


def sorted_rows(rows: Tensor) -> Tensor:
    # NumPy's vectorised sort is several times faster than torch's, which also tracks indices.
    return torch.from_numpy(np.sort(_torch.as_array(rows))) if rows.is_cpu else rows.sort().values


def largest_of(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The largest element of each row, and its first position. NumPy finds it several times faster."""
    position = torch.from_numpy(_torch.as_array(rows).argmax(1)) if rows.is_cpu else rows.argmax(1)
    return rows.gather(1, position[:, None])[:, 0], position


def error_columns(
    error: Tensor, reference: Tensor, fmt: Format, bins: Sequence[float], lengths: Tensor | None = None
) -> Tensor:
    """For each row: rel, max_abs, the ULP median, 99th percentile and maximum, its position, the histogram.

    `reference` must be finite. Percentiles are by nearest rank. Beyond its entry in the column `lengths`,
    a row is padded with zeros.
    """
    count, n = error.shape
    if lengths is None:
        lengths = torch.full((count, 1), n, device=error.device)
    size = error.abs()
    ulps = size / ulp(reference, fmt)
    largest, position = largest_of(ulps)
    ranks, histogram = ulp_ranks(ulps.float(), bins, lengths)
    figures = ratio(norms(size), norms(reference)), size.amax(1), *ranks.T, largest, position
    return torch.cat([torch.stack(figures, 1), histogram], 1)


def ulp_ranks(ulps: Tensor, bins: Sequence[float], lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The median and the 99th percentile of each padded row, and its histogram."""
    ordered = sorted_rows(ulps)
    edges = ordered.new_tensor([*bins, math.inf]).expand(len(ulps), -1).contiguous()
    padding = ulps.shape[1] - lengths
    below = torch.searchsorted(ordered, edges, right=True) - padding
    ranks = torch.cat([(lengths + 1) // 2, (99 * lengths + 99) // 100], 1) + (padding - 1)
    return ordered.gather(1, ranks), torch.cat([below[:, :1], below.diff()], 1)


def correct_bits(rel: Any, fmt: Format) -> Any:
    """Of a relative error or an array of them. A NaN has none."""
    with np.errstate(divide="ignore"):
        return np.fmax(-np.log2(rel), 0.0).clip(max=fmt.precision) + 0.0  # and no negative zero

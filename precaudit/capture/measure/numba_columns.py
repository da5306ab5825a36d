"""What `columns.py` computes, with numba and for ordinary samples on the CPU. Importing it loads numba."""

import numpy as np
import torch
from torch import Tensor

from precaudit.capture.measure.columns import MARK, bound_factors
from precaudit.capture.measure.samples import Sample
from precaudit.numerics import stats_numba as kernels
from precaudit.numerics import weights
from precaudit.numerics.stats import ulp_ranks
from precaudit.records.ops import ULP_BINS


class _Unusual(Exception):
    """A number is not finite, or its square is out of range."""


def columns(samples: list[Sample], stacked: Tensor) -> dict[str, np.ndarray] | None:
    """None unless the samples are finite, and need no search for narrower operands or merged values."""
    first = samples[0]
    if "tf32" in first.layout or first.narrowing or any(s.extremes is not None for s in samples):
        return None
    try:
        with np.errstate(all="ignore"):
            return _Batch(samples, stacked).columns()
    except _Unusual:
        return None


class _Batch:
    def __init__(self, samples: list[Sample], stacked: Tensor) -> None:
        self.samples, self.format = samples, (fmt := samples[0].format)
        self.row = dict(zip(samples[0].layout, stacked.numpy(), strict=True))
        self.lengths = np.array([s.length for s in samples])
        self.grid = fmt.min_normal, 2.0**fmt.emax, fmt.eps, fmt.max

    def columns(self) -> dict[str, np.ndarray]:
        real, exact, shadow = self.row["real"], self.row["exact"], self.row.get("shadow")
        zero, bounds = np.zeros(len(real)), self._bounds()
        split = [zero, bounds[:, 0], bounds[:, 1]]
        own, norm = self._errors(exact)
        columns = {"own": own, "bound": bounds[:, 2:], "symptoms": self._symptoms()}
        if shadow is not None:
            columns["total"], norm = self._errors(shadow)
            split.append(_usual(kernels.distances(exact, shadow)))
        projection = weights.array(MARK, real.shape[1], 1).reshape(-1)
        marks = (kernels.dots(rows, projection) for rows in (real, exact if shadow is None else shadow))
        return columns | {"split": np.stack(split, 1), "other": np.stack([zero, norm, *marks], 1)}

    def _errors(self, true: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The error's columns, and the norms of `true`."""
        ulps = np.zeros(true.shape, np.float32)
        error, norm, max_abs, *worst = _usual(
            kernels.errors(self.row["real"], true, self.lengths, self.grid, ulps)
        ).T
        ranks, histogram = ulp_ranks(
            torch.from_numpy(ulps), ULP_BINS, torch.from_numpy(self.lengths)[:, None]
        )
        rel = np.where(error == 0, 0, error / norm)
        return np.column_stack([rel, max_abs, ranks.numpy(), *worst, histogram.numpy()]), norm

    def _bounds(self) -> np.ndarray:
        fmt, exact = self.format, self.row["exact"]
        counts = [(s.scale.terms, s.scale.staged) if s.scale else (1, 0) for s in self.samples]
        terms, staged = np.array(counts, np.float64).T
        factors = np.stack(bound_factors(terms, staged, fmt), 1)
        magnitude = self.row.get("magnitude", exact)
        return _usual(
            kernels.bounds(
                self.row["real"], exact, magnitude, self.lengths, self.grid, factors, fmt.unit_roundoff
            )
        )

    def _symptoms(self) -> np.ndarray:
        row, real = self.row, self.row["real"]
        zeros, found = np.zeros_like(real), np.zeros((len(real), 6))
        found[:, :2] = kernels.shares(row["exact"], zeros, real, zeros, self.lengths)[:, 1:]
        if "before" in row:
            change = (row["shadow"], row["was"]) if "was" in row else (row["exact"], row["before"])
            found[:, 2:5] = kernels.shares(*change, real, row["before"], self.lengths)
        return _usual(found)


def _usual(figures: np.ndarray) -> np.ndarray:
    if not np.isfinite(figures).all():
        raise _Unusual
    return figures

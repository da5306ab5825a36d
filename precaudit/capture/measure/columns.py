"""The statistics of a batch of samples, with a row for each. Nothing here waits for a GPU."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from precaudit.capture.measure.reference import READINGS, plausible_error
from precaudit.capture.measure.samples import READ_AS, Sample
from precaudit.numerics import weights
from precaudit.numerics.formats import FP16, Format, accumulator_for
from precaudit.numerics.rounding import difference, round_to
from precaudit.numerics.stats import error_columns, largest_of, norms, ratio, sorted_rows
from precaudit.records.ops import ULP_BINS

MARK = 6
"""The stream of the weights that marks are made with."""


def columns(samples: list[Sample], stacked: Tensor) -> dict[str, Tensor]:
    """`stacked` holds the samples' rows, padded."""
    return _Batch(samples, stacked).columns()


def bound_factors(terms: Any, staged: Any, fmt: Format) -> tuple[Any, Any, Any]:
    """What underflow can add, and the share of the magnitude `S` that is lost at worst and probably.

    At worst that is `n u S` in the accumulator and one rounding of each intermediate. A partial sum of terms
    of either sign is probably `sqrt(n)` times smaller than their scale. A term that underflows may be
    lost whole, since `set_flush_denormal` and a CPU's bf16 instructions flush subnormals to zero. So may
    one with a subnormal factor, as from a sharp softmax. Its other factor is taken to be in fp16's range.
    """
    wide = accumulator_for(fmt)
    floor = (staged + 1) * fmt.min_subnormal + terms * wide.min_normal * FP16.max
    staged = staged * (fmt.unit_roundoff if fmt is not wide else 0)
    return floor, terms * wide.unit_roundoff + staged, terms**0.5 * wide.unit_roundoff + staged * terms**-0.5


class _Batch:
    """Samples of one layout. Every tensor is [samples, elements], and padding has no error."""

    def __init__(self, samples: list[Sample], stacked: Tensor) -> None:
        self.samples, self.format = samples, samples[0].format
        self.row = dict(zip(samples[0].layout, stacked, strict=True))
        self.real, self.exact = self.row["real"], self.row["exact"]
        self.clean = stacked.is_cpu and math.isfinite(stacked.sum().item())
        self.minus: Callable[[Tensor, Tensor], Tensor] = torch.sub if self.clean else difference
        factors = [
            (s.scale.terms if s.scale else 1, s.scale.staged if s.scale else 0, s.rows.shape[1])
            for s in samples
        ]
        self.terms, self.staged, lengths = stacked.new_tensor(factors).T[:, :, None]
        self.lengths = lengths.long()

    def finite(self, rows: Tensor) -> Tensor:
        return rows if self.clean else rows.nan_to_num(0, 0, 0)

    def columns(self) -> dict[str, Tensor]:
        real, exact, shadow, minus = self.real, self.exact, self.row.get("shadow"), self.minus
        own, true = minus(real, exact), self.finite(exact)
        columns = {"own": error_columns(own, true, self.format, ULP_BINS, self.lengths)}
        seen, reading = self._as_read(own)
        rounded = round_to(seen, self.format)
        accumulation = minus(real, rounded)
        operands = torch.zeros_like(reading) if seen is exact else norms(minus(seen, exact))
        terms = [minus(rounded, seen), accumulation]
        if shadow is not None:
            true = self.finite(shadow)
            columns["total"] = error_columns(minus(real, shadow), true, self.format, ULP_BINS, self.lengths)
            terms.append(minus(exact, shadow))
        projection = weights.reals(MARK, real.shape[1], 1, real.device)[:, 0]
        marks = (self.finite(real) * projection).sum(1), true @ projection
        columns["split"] = torch.stack([operands, *map(norms, terms)], 1)
        columns["other"] = torch.stack([reading, norms(true), *marks], 1)
        columns["bound"] = self._bounds(seen, accumulation, reading)
        columns["symptoms"] = self._symptoms()
        if not self.clean:
            columns["range"] = self._range()
        return columns

    def _as_read(self, own: Tensor) -> tuple[Tensor, Tensor]:
        """The op in fp64 on the operands as the kernel read them, and which reading that is (0 for none)."""
        seen, reading = self.exact, own.new_zeros(len(own))
        if "tf32" not in self.row:
            return seen, reading
        error = norms(self.finite(own))
        # Few elements can fit a wrong reading by chance, so they have to fit it much better.
        n = self.lengths[:, 0]
        best = torch.where(n >= 64, error * 0.95, torch.where(n >= 8, error / 2, error / 16))
        if "magnitude" in self.row:
            best = best * (
                error > plausible_error(norms(self.finite(self.row["magnitude"])), self.terms[:, 0])
            )
        for i, name in enumerate(READINGS, 1):
            left = norms(self.finite(self.minus(self.real, self.row[name])))
            better = (left < best) & self.row[name].isfinite().eq(self.exact.isfinite()).all(1)
            seen = torch.where(better[:, None], self.row[name], seen)
            reading, best = reading.masked_fill(better, i), torch.where(better, left, best)
        return seen, reading

    def _bounds(self, seen: Tensor, accumulation: Tensor, reading: Tensor) -> Tensor:
        fmt = self.format
        floor, at_worst, spread = bound_factors(self.terms, self.staged, fmt)
        size = self.finite(seen).abs()
        magnitude = (
            torch.maximum(size, self.finite(self.row["magnitude"]).abs()) if "magnitude" in self.row else size
        )
        error = self.minus(self.real, seen).abs_().masked_fill_(accumulation == 0, 0)
        # Tensor cores truncate as they add. That is allowed one rounding in the operands' format.
        units = size.new_tensor([fmt.unit_roundoff, *(f.unit_roundoff for f in READ_AS)])
        final = torch.addcmul(floor, size, units[reading.long(), None])
        allowed = final.addcmul(magnitude, at_worst)
        worst, position = largest_of(error / allowed)
        probable = ratio(norms(error), norms(final.mul_(2).addcmul_(magnitude, spread)))
        return torch.stack([worst, probable, position, allowed.gather(1, position[:, None])[:, 0]], 1)

    def _symptoms(self) -> Tensor:
        exact = self.finite(self.exact)
        zero = exact.new_zeros(len(exact))
        columns = [*_shares(exact, self.real == 0), zero, zero, zero, zero]
        if "before" in self.row:
            before = self.row["before"]
            change = self.row["shadow"] - self.row["was"] if "was" in self.row else exact - before
            change = self.finite(change)
            columns[2:5] = norms(change), *_shares(change, self.real == before)
        if self.samples[0].narrowing:
            distinct = [(sorted_rows(rows).diff() != 0).sum(1) + 1 for rows in (self.real, self.exact)]
            columns[5] = (1 - distinct[0] / distinct[1]).clamp_min(0).double()
        return torch.stack(columns, 1)

    def _range(self) -> Tensor:
        own = torch.arange(self.real.shape[1], device=self.real.device) < self.lengths
        pair = (torch.where(own, x, x[:, :1]) for x in (self.real, self.row.get("shadow", self.exact)))
        return torch.stack([extreme for x in pair for extreme in x.aminmax(dim=1)], 1)


def _shares(values: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """The share of the non-zero values that is chosen, by count and by squared norm."""
    if values.is_cpu and not chosen.any():
        return (zero := values.new_zeros(len(values))), zero
    picked = values * chosen
    counts = picked.sign().abs_().sum(1), values.sign().abs_().sum(1)
    return ratio(*counts), ratio(norms(picked), norms(values)).square_()

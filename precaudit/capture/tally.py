"""Turning samples into records. Samples of one kind are stacked, so that a step costs few kernel launches."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from precaudit.numerics import weights
from precaudit.numerics.formats import FORMATS, Format, accumulator_for, dtype_name
from precaudit.numerics.rounding import difference, round_to
from precaudit.numerics.stats import correct_bits, error_columns, norms, ratio, sorted_rows
from precaudit.records.ops import ULP_BINS, Bound, ErrorStats, Mark, OpRecord, Range, Site, Split, Symptoms
from precaudit.rules.registry import Scale
from precaudit.rules.sampling import Selector

READINGS = {"tf32": ("tf32", False), "tf32_away": ("tf32", True), "bf16": ("bf16", False)}
"""Ways in which hardware reads fp32 operands: the format, and whether ties round away from zero."""

_READ_AS = [FORMATS[name] for name, _ in READINGS.values()]
_HEALTHY = Symptoms()
_BATCH = 1 << 17
"""Elements of one row kind to work on at once on the CPU, so that the passes stay in the cache."""
_WIDTHS = (64, 512, 1280, 2112, 4096)
"""Samples up to each of these lengths share a batch, since a pass costs more to start than to lengthen."""


@dataclass(slots=True)
class Sample:
    """The measured elements of one result, waiting on their device."""

    site: Site
    node: int
    output: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    format: Format
    operand_format: Format
    layout: tuple[str, ...]
    """What the rows hold: "real" and "exact" (fp64 on the same inputs); where known, "shadow", "magnitude",
    the `READINGS`, and for an in-place op the real value "before" and the shadow as it "was"."""
    rows: Tensor
    selector: Selector
    step: int
    scale: Scale | None
    extremes: Tensor | None
    verified: bool
    narrowing: bool

    def locate(self, position: float) -> tuple[int, ...]:
        element = int(position) // (2 if self.dtype.is_complex else 1)
        return self.selector.locate(element * self.step, self.shape)


def plausible_error(magnitude: Any, terms: Any) -> Any:
    """The least error that rounded operands could explain.

    TF32 moves a sum by about `2^-12 * sqrt(sum(terms^2))`, which is at least `2^-12 * magnitude / sqrt(n)`.
    """
    return 2.0**-15 * magnitude / terms**0.5


def tally(samples: list[Sample]) -> list[OpRecord]:
    groups = defaultdict(list)
    for s in samples:
        n = _length(s)
        # Padding would count as one more distinct value of a narrowing cast.
        width = n if s.narrowing or n > _WIDTHS[-1] else _WIDTHS[bisect_left(_WIDTHS, n)]
        groups[s.rows.device, width, s.layout, s.format.name, s.narrowing].append(s)
    batches = []
    for (device, n, *_), group in groups.items():
        size = max(1, _BATCH // n) if device.type == "cpu" else len(group)
        group.sort(key=_length)
        batches += [(part := group[i : i + size], _Batch(part).columns()) for i in range(0, len(group), size)]
    records = []
    for part, columns in batches:  # only now does the host wait for a GPU
        lists = {name: column.tolist() for name, column in columns.items()}
        records += [_record(s, {name: rows[i] for name, rows in lists.items()}) for i, s in enumerate(part)]
    return sorted(records, key=lambda record: record.node)


def _length(sample: Sample) -> int:
    return sample.rows.shape[1]


def _padded(samples: list[Sample]) -> Tensor:
    """[layout, samples, elements] for samples that are sorted by length. Short ones end in zeros."""
    longest = _length(samples[-1])
    stacked = samples[0].rows.new_empty(len(samples[0].layout), len(samples), longest)
    start = 0
    for n, alike in groupby(samples, _length):
        rows = [s.rows for s in alike]
        part = stacked[:, start : (start := start + len(rows))]
        torch.stack(rows, 1, out=part[:, :, :n])
        if n < longest:
            part[:, :, n:] = 0
    return stacked


class _Batch:
    """Samples of one layout. Every tensor is [samples, elements], and padding has no error."""

    def __init__(self, samples: list[Sample]) -> None:
        self.samples, self.format = samples, samples[0].format
        stacked = _padded(samples)
        self.row = dict(zip(samples[0].layout, stacked, strict=True))
        self.real, self.exact = self.row["real"], self.row["exact"]
        self.clean = stacked.is_cpu and math.isfinite(stacked.sum().item())
        self.minus: Callable[[Tensor, Tensor], Tensor] = torch.sub if self.clean else difference
        factors = [
            (s.scale.terms, s.scale.staged, _length(s)) if s.scale else (1, 0, _length(s)) for s in samples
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
        projection = weights.reals(6, real.shape[1], 1, real.device)[:, 0]
        marks = (self.finite(real) * projection).sum(1), true @ projection
        columns["split"] = torch.stack([operands, *map(norms, terms)], 1)
        columns["other"] = torch.stack([reading, norms(true), *marks], 1)
        columns["bound"] = self._bounds(seen, accumulation, reading)
        columns["symptoms"] = self._symptoms()
        if not self.clean or any(s.extremes is not None for s in self.samples):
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
        """Worst case: `n u S` in the accumulator, and one rounding of the result and of each intermediate."""
        fmt, wide = self.format, accumulator_for(self.format)
        size = self.finite(seen).abs()
        magnitude = (
            torch.maximum(size, self.finite(self.row["magnitude"]).abs()) if "magnitude" in self.row else size
        )
        error = self.minus(self.real, seen).abs_().masked_fill_(accumulation == 0, 0)
        # Tensor cores truncate as they add. That is allowed one rounding in the operands' format.
        units = size.new_tensor([fmt.unit_roundoff, *(f.unit_roundoff for f in _READ_AS)])
        floor = (self.staged + 1) * fmt.min_subnormal + self.terms * wide.min_subnormal
        final = torch.addcmul(floor, size, units[reading.long(), None])
        staged = self.staged * (fmt.unit_roundoff if fmt is not wide else 0)
        allowed = final.addcmul(magnitude, self.terms * wide.unit_roundoff + staged)
        worst, position = (error / allowed).max(1)
        # A partial sum of terms of either sign is probably sqrt(n) times smaller than their scale.
        spread = self.terms.sqrt() * wide.unit_roundoff + staged * self.terms.rsqrt()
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
        found = torch.stack([extreme for x in pair for extreme in x.aminmax(dim=1)], 1)
        rows = [
            row if s.extremes is None else torch.cat([s.extremes, row[len(s.extremes) :]])
            for s, row in zip(self.samples, found, strict=True)
        ]
        return torch.stack(rows)


def _shares(values: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """The share of the non-zero values that is chosen, by count and by squared norm."""
    if values.is_cpu and not chosen.any():
        return (zero := values.new_zeros(len(values))), zero
    picked = values * chosen
    counts = picked.sign().abs_().sum(1), values.sign().abs_().sum(1)
    return ratio(*counts), ratio(norms(picked), norms(values)).square_()


def _stats(s: Sample, row: list[float], measured: int, sampled: bool) -> ErrorStats:
    rel, max_abs, median, p99, largest, position = row[:6]
    histogram = tuple(map(int, row[6:])) if measured else (0,) * len(row[6:])
    bits = correct_bits(rel, s.format)
    return ErrorStats(
        rel, max_abs, median, p99, largest, bits, histogram, measured, sampled, s.locate(position)
    )


def _record(s: Sample, row: dict[str, list[float]]) -> OpRecord:
    measured = _length(s)
    numel = math.prod(s.shape) * (2 if s.dtype.is_complex else 1)
    sampled, whole = measured < numel, math.sqrt(numel / measured)
    operand, output, accumulation, *inherited = (term * whole for term in row["split"])
    reading, norm, real_mark, true_mark = row["other"]
    worst, probable, position, allowed = row["bound"]
    flushed, flushed_energy, update, *others = symptoms = row["symptoms"]
    extremes = row.get("range")
    return OpRecord(
        site=s.site,
        dtype=dtype_name(s.dtype),
        shape=s.shape,
        effective_format=(_READ_AS[int(reading) - 1] if reading else s.operand_format).name,
        own=_stats(s, row["own"], measured if s.verified else 0, sampled),
        total=_stats(s, row["total"], measured, sampled) if inherited else None,
        split=Split(inherited[0] if inherited else None, operand, output, accumulation),
        output=s.output,
        norm=norm * whole,
        bound=Bound(s.scale.terms, worst, probable, s.locate(position), allowed) if s.scale else None,
        nonfinite=Range(*extremes) if extremes and not all(map(math.isfinite, extremes[:2])) else None,
        symptoms=Symptoms(flushed, flushed_energy, update * whole, *others) if any(symptoms) else _HEALTHY,
        mark=Mark(hash((s.shape, s.selector.key(), s.step)), real_mark, true_mark if inherited else None),
        node=s.node,
    )

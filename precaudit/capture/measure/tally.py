"""Turning samples into records. Samples of one kind are stacked, so that a step costs few kernel launches."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import fields
from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np
from torch import Tensor

from precaudit import _torch
from precaudit.capture.measure.columns import columns
from precaudit.capture.measure.examine import examined
from precaudit.capture.measure.samples import READ_AS, Sample, padded
from precaudit.numerics.formats import FP32, Format
from precaudit.numerics.stats import correct_bits
from precaudit.records.ops import ULP_BINS, Bound, ErrorStats, Mark, OpRecord, Range, Split, Symptoms
from precaudit.records.soundness import attributed
from precaudit.rules.sampling import Locator

_HEALTHY = Symptoms()
_NONE = [0.0] * len(fields(Symptoms))
_NO_COUNTS = (0,) * (len(ULP_BINS) + 1)
_BATCH = 1 << 17
"""Elements of one row kind to work on at once on the CPU, so that the passes stay in the cache."""
_WIDTHS = (64, 512, 1280, 2112, 4096)
"""Samples up to each of these lengths share a batch, since a pass costs more to start than to lengthen."""

Index = tuple[int, ...]


def tally(samples: list[Sample]) -> list[OpRecord]:
    groups: dict[Any, list[Sample]] = defaultdict(list)
    for s in samples:
        n = s.rows.shape[1]
        # Padding would count as one more distinct value of a narrowing cast.
        groups[s.rows.device, n if s.narrowing else _width(n), s.layout, s.format.name, s.narrowing] += [s]
    batches = []
    for (device, n, *_), group in groups.items():
        size = max(1, _BATCH // n) if device.type == "cpu" else len(group)
        group.sort(key=attrgetter("rows.shape"))
        for start in range(0, len(group), size):
            batch = group[start : start + size]
            batches.append((batch, columns(batch, padded(batch))))
    # Only now does the host wait for a GPU.
    records = [record for batch, found in batches for record in _records(batch, found)]
    return sorted(records, key=attrgetter("node"))


@lru_cache(maxsize=1024)
def _width(length: int) -> int:
    return next((width for width in _WIDTHS if length <= width), length)


def _records(samples: list[Sample], found: dict[str, Tensor]) -> list[OpRecord]:
    """Each part of the records is made for all the samples at once, from its columns."""
    table = {name: _torch.as_array(column.cpu()) for name, column in found.items()}
    measured = [s.rows.shape[1] for s in samples]
    numel = np.array([s.numel for s in samples])
    sampled = (numel > measured).tolist()
    to_whole = np.sqrt(numel / measured)
    missing = [None] * len(samples)

    # The worst elements by the own error, the total one and the bound.
    positions = table["own"][:, 5], table.get("total", table["own"])[:, 5], table["bound"][:, 2]
    worst_own, worst_total, worst_bound = _indices(samples, np.stack(positions, 1).astype(np.int64))
    fmt, verified = samples[0].format, [n * s.verified for s, n in zip(samples, measured, strict=True)]
    own = _stats(table["own"], fmt, verified, sampled, worst_own)
    total = _stats(table["total"], fmt, measured, sampled, worst_total) if "total" in table else missing
    with np.errstate(over="ignore"):
        operands, outputs, sums, *inherited = (table["split"].T * to_whole).tolist()
        norms = (table["other"][:, 1] * to_whole).tolist()
        table["symptoms"][:, 2] *= to_whole
    splits = map(Split, inherited[0] if inherited else missing, operands, outputs, sums)
    readings, _, real_marks, true_marks = table["other"].T.tolist()
    marks = map(Mark, [s.mark for s in samples], real_marks, true_marks if inherited else missing)
    symptoms = [_HEALTHY if row == _NONE else Symptoms(*row) for row in table["symptoms"].tolist()]
    ranges = table["range"].tolist() if "range" in table else missing

    records = []
    bounds = zip(table["bound"].tolist(), worst_bound, strict=True)
    parts = own, total, splits, marks, symptoms, norms, readings, bounds, ranges
    for s, own_stats, total_stats, split, mark, symptom, norm, reading, bound, ends in zip(
        samples, *parts, strict=True
    ):
        (worst, probable, _, allowed), index = bound
        op = OpRecord(
            site=s.site,
            dtype=s.dtype,
            shape=s.shape,
            effective_format=(READ_AS[int(reading) - 1] if reading else s.operand_format).name,
            own=own_stats,
            total=total_stats,
            split=split,
            output=s.output,
            norm=norm,
            bound=Bound(s.scale.terms, worst, probable, index, allowed) if s.scale else None,
            nonfinite=_range(s, ends) if ends or (s.whole and s.whole.extremes) else None,
            symptoms=symptom,
            mark=mark,
            node=s.node,
            working_format=s.working_format.name,
            inside=s.inside,
            on_gpu=s.on_gpu,
            source_format=s.source_format.name if s.source_format else "",
            cancels=s.cancels,
        )
        if s.terms or "scalars" in s.layout or (s.scale and (worst > 1 or probable > 1)):
            op = examined(op, s)
        records += [attributed(op) if op.pattern or s.working_format.precision < FP32.precision else op]
    return records


def _indices(samples: list[Sample], positions: np.ndarray) -> list[list[Index]]:
    """For each column of positions in the samples, the indices in their results."""
    alike: dict[Locator, list[int]] = defaultdict(list)
    for row, sample in enumerate(samples):
        alike[sample.locate] += [row]
    indices: list[list[Index]] = [[()] * len(samples) for _ in positions.T]
    for locate, rows in alike.items():
        axes = np.array(locate(positions[rows].T)).tolist()
        for column, by_axis in zip(indices, zip(*axes, strict=True), strict=False):
            for row, index in zip(rows, zip(*by_axis, strict=True), strict=True):
                column[row] = index
    return indices


def _stats(
    rows: np.ndarray, fmt: Format, measured: list[int], sampled: list[bool], worst: list[Index]
) -> Iterator[ErrorStats]:
    """From the rows of `error_columns`."""
    bits = correct_bits(rows[:, 0], fmt).tolist()
    counts = rows[:, 6:].astype(np.int64).tolist()
    histograms = [tuple(row) if n else _NO_COUNTS for row, n in zip(counts, measured, strict=True)]
    return map(ErrorStats, *rows[:, :5].T.tolist(), bits, histograms, measured, sampled, worst)


def _range(sample: Sample, of_the_sample: list[float] | None) -> Range | None:
    """The scan's extremes come first. Without a shadow it has only two, and the sample gives the others."""
    scanned = sample.whole.extremes if sample.whole else ()
    if of_the_sample is None:
        exact = sample.rows[1]
        of_the_sample = [0.0, 0.0, exact.min().item(), exact.max().item()]
    ends = [*scanned, *of_the_sample[len(scanned) :]]
    return None if math.isfinite(ends[0]) and math.isfinite(ends[1]) else Range(*ends)

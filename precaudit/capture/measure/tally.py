"""Turning samples into records. Samples of one kind are stacked, so that a step costs few kernel launches."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import attrgetter
from types import ModuleType
from typing import Any

from precaudit.capture.measure import columns
from precaudit.capture.measure.examine import examined
from precaudit.capture.measure.samples import READ_AS, Sample, padded
from precaudit.capture.scan.twins import NumbaTwins
from precaudit.numerics.formats import dtype_name
from precaudit.numerics.stats import correct_bits
from precaudit.records.ops import Bound, ErrorStats, Mark, OpRecord, Range, Split, Symptoms
from precaudit.records.soundness import attributed

_HEALTHY = Symptoms()
_BATCH = 1 << 17
"""Elements of one row kind to work on at once on the CPU, so that the passes stay in the cache."""
_WIDTHS = (64, 512, 1280, 2112, 4096)
"""Samples up to each of these lengths share a batch, since a pass costs more to start than to lengthen."""


def tally(samples: list[Sample], twins: NumbaTwins | None = None) -> list[OpRecord]:
    groups, elements = defaultdict(list), 0
    for s in samples:
        n = s.length
        if s.extremes and math.isfinite(s.extremes[0]) and math.isfinite(s.extremes[1]):
            s.extremes = None  # a GPU's are taken without a look
        # Padding would count as one more distinct value of a narrowing cast.
        width = n if s.narrowing or n > _WIDTHS[-1] else _WIDTHS[bisect_left(_WIDTHS, n)]
        groups[s.rows.device, width, s.layout, s.format.name, s.narrowing].append(s)
        elements += n * len(s.layout) * s.rows.is_cpu
    twin = (twins or NumbaTwins()).columns(elements)
    batches = []
    for (device, n, *_), group in groups.items():
        size = max(1, _BATCH // n) if device.type == "cpu" else len(group)
        group.sort(key=attrgetter("length"))
        batches += [(part := group[i : i + size], _columns(part, twin)) for i in range(0, len(group), size)]
    records = []
    for part, found in batches:  # only now does the host wait for a GPU
        rows = (zip(*column.T.tolist(), strict=True) for column in found.values())
        records += [
            _record(s, dict(zip(found, row, strict=True))) for s, *row in zip(part, *rows, strict=True)
        ]
    return sorted(records, key=attrgetter("node"))


def _columns(samples: list[Sample], twin: ModuleType | None) -> Mapping[str, Any]:
    stacked = padded(samples)
    quick = twin.columns(samples, stacked) if twin and stacked.is_cpu else None
    return quick or columns.columns(samples, stacked)


def _stats(s: Sample, row: Sequence[float], measured: int, sampled: bool) -> ErrorStats:
    rel, max_abs, median, p99, largest, position = row[:6]
    histogram = tuple(map(int, row[6:])) if measured else (0,) * len(row[6:])
    bits = correct_bits(rel, s.format)
    return ErrorStats(
        rel, max_abs, median, p99, largest, bits, histogram, measured, sampled, s.locate(position)
    )


def _record(s: Sample, row: dict[str, Sequence[float]]) -> OpRecord:
    measured, shadowed = s.length, "total" in row
    numel = math.prod(s.shape) * (2 if s.dtype.is_complex else 1)
    sampled, whole = measured < numel, math.sqrt(numel / measured)
    split, extremes = row["split"], row.get("range")
    reading, norm, real_mark, true_mark = row["other"]
    worst, probable, position, allowed = row["bound"]
    op = OpRecord(
        site=s.site,
        dtype=dtype_name(s.dtype),
        shape=s.shape,
        effective_format=(READ_AS[int(reading) - 1] if reading else s.operand_format).name,
        own=_stats(s, row["own"], measured if s.verified else 0, sampled),
        total=_stats(s, row["total"], measured, sampled) if shadowed else None,
        split=Split(
            split[3] * whole if shadowed else None, split[0] * whole, split[1] * whole, split[2] * whole
        ),
        output=s.output,
        norm=norm * whole,
        bound=Bound(s.scale.terms, worst, probable, s.locate(position), allowed) if s.scale else None,
        nonfinite=Range(*extremes) if extremes and not all(map(math.isfinite, extremes[:2])) else None,
        symptoms=_symptoms(row["symptoms"], whole) if any(row["symptoms"]) else _HEALTHY,
        mark=Mark(hash((s.shape, s.selector.key(), s.step)), real_mark, true_mark if shadowed else None),
        node=s.node,
        working_format=s.working_format.name,
        inside=s.inside,
        on_gpu=s.on_gpu,
        source_format=s.source_format.name if s.source_format else "",
        cancels=s.cancels,
    )
    if s.terms or (op.bound and max(worst, probable) > 1):
        op = examined(op, s)
    return attributed(op)


def _symptoms(row: Sequence[float], whole: float) -> Symptoms:
    flushed, flushed_energy, update, *others = row
    return Symptoms(flushed, flushed_energy, update * whole, *others)

"""Finding the ops whose results, taken over all ranks and calls, turn up in the other run."""

import math
from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass

from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.records.graph import Role
from precaudit.records.ops import OpRecord, Phase

SAME_MARK = 1e-10
"""Norms of shadows that agree: far above fp64's noise, and far below a chance match."""


@dataclass(frozen=True)
class _Totals:
    """Of the distinct results at one place."""

    refs: list[Ref]
    backward: bool
    norm: float | None
    """The whole's, if they are its shards. None if they were only sampled."""
    mark: float | None
    """The whole's, if they are its terms or its copies. None if they are on ranks that never add them."""


def confirmed(run: Run, suspects: set[Ref], other: Run, others: set[Ref], scale: float) -> set[Ref]:
    """Those of one run's `suspects`. Its gradients are `scale` times the other's by design."""
    theirs = _totals(other, others)
    norms = sorted(totals.norm for totals in theirs if totals.norm)
    marks = sorted(totals.mark for totals in theirs if totals.mark)
    found = set()
    for totals in _totals(run, suspects):
        for factor in {1.0, scale} if totals.backward else (1.0,):
            if _among(norms, (totals.norm or 0) / abs(factor)) or _among(marks, (totals.mark or 0) / factor):
                found.update(totals.refs)
    return found


def _totals(run: Run, suspects: set[Ref]) -> list[_Totals]:
    places: dict[object, list[tuple[Ref, OpRecord]]] = defaultdict(list)
    for ref in sorted(suspects):
        op = run.ops.get(ref)
        # A copy has the right norm in whichever order it puts the elements.
        if op and op.mark.shadow is not None and run.node(ref).role is Role.COMPUTE:
            # Experts that have one name on their ranks are no shards of each other.
            places[op.site.place, run.names[ref[1]].module(op.site.module), op.output].append((ref, op))
    found = []
    for records in places.values():
        distinct = list({f"{op.mark.shadow:.10e}": op for _, op in records}.values())
        sampled = any(op.own.sampled for op in distinct)
        norm = None if sampled else math.hypot(*(op.norm for op in distinct))
        refs, mark = [ref for ref, _ in records], sum(op.mark.shadow or 0.0 for op in distinct)
        added = len({op.site.rank for op in distinct}) == 1 or run.goes_into_sum(refs)
        if math.isfinite(mark) and math.isfinite(norm or 0):
            backward = distinct[0].site.phase is not Phase.FORWARD
            found.append(_Totals(refs, backward, norm, mark if added else None))
    return found


def _among(ordered: list[float], value: float) -> bool:
    index = bisect_left(ordered, value - SAME_MARK * abs(value))
    return value != 0 and index < len(ordered) and ordered[index] <= value + SAME_MARK * abs(value)

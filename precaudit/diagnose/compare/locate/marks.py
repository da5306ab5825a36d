"""Finding the results of one run that have the same shadow as a result of another."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable

from precaudit.diagnose.compare.match import gaps
from precaudit.records.ops import OpRecord

_NEAR = 1e-4
"""Marks that are further apart than this, relative to their size, are not looked at. That only keeps the
search short: the tolerance of a result with no digit right is a hundredth of it."""


class MarkIndex:
    def __init__(self, ops: Iterable[OpRecord]) -> None:
        self._by_sample: dict[int, list[OpRecord]] = defaultdict(list)
        for op in sorted(filter(_is_marked, ops), key=_mark):
            self._by_sample[op.mark.sample].append(op)

    def twins(self, op: OpRecord, slack: float = 0.0) -> list[OpRecord]:
        """Shadows whose relative gap is within `slack` count as the same."""
        if not _is_marked(op):
            return []
        ops, mark, norm = self._by_sample.get(op.mark.sample, []), _mark(op), measured_norm(op)
        reach = _NEAR * abs(mark) + slack * norm
        near = ops[bisect_left(ops, mark - reach, key=_mark) : bisect_right(ops, mark + reach, key=_mark)]
        found = [
            other for other in near if abs(_mark(other) - mark) <= (self._tolerance(op, other) + slack) * norm
        ]
        return sorted(found, key=lambda other: (other.site.rank, other.node))

    def distance(self, op: OpRecord) -> float:
        """The relative gap between the op's shadow and the nearest one here."""
        if not _is_marked(op) or not (norm := measured_norm(op)):
            return math.inf
        ops, mark = self._by_sample.get(op.mark.sample, []), _mark(op)
        at = bisect_left(ops, mark, key=_mark)
        return (
            min((abs(_mark(other) - mark) for other in ops[max(0, at - 1) : at + 1]), default=math.inf) / norm
        )

    def _tolerance(self, x: OpRecord, y: OpRecord) -> float:
        amplified = sum(gaps.amplified_relative(op.total.rel) for op in (x, y) if op.total)
        return amplified + 10 * gaps.FLOOR  # one projection says less than a whole sketch


def is_conclusive(op: OpRecord) -> bool:
    """Whether a twin shows that the results are equal. A sample may miss a fault, and zeros are common."""
    return bool(op.norm) and op.total is not None and op.total.measured >= math.prod(op.shape)


def _is_marked(op: OpRecord) -> bool:
    return op.mark.shadow is not None and math.isfinite(op.mark.shadow)


def _mark(op: OpRecord) -> float:
    return op.mark.shadow or 0.0


def measured_norm(op: OpRecord) -> float:
    """The norm of the elements behind the op's mark."""
    measured = op.total.measured if op.total else op.own.measured
    return op.norm * math.sqrt(min(1, measured / max(1, math.prod(op.shape))))

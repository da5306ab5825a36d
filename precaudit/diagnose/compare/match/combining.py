"""The ways in which the values that a run returns or watches may make up one value of the other run.

Unlike a gradient, such a value has no starting value to show where its pieces lie, so each way is tried.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from precaudit.diagnose.compare.match import fits, gaps
from precaudit.diagnose.compare.match.alignment import Match
from precaudit.diagnose.compare.match.fits import Fit, Placed, Whole
from precaudit.diagnose.compare.match.gaps import Vector
from precaudit.diagnose.compare.match.pieces import Pieces, paired_ranks
from precaudit.diagnose.compare.match.results import Result, StepResults
from precaudit.diagnose.compare.match.runs import Run
from precaudit.records.graph import Role
from precaudit.records.values import Kind, Observation

Way = list[Result]
"""One result, or one for each time that both runs have the value."""


@dataclass
class Values:
    """What each run has under one name, in the order of its ranks and then of time."""

    kind: Kind
    name: str
    step: StepResults
    runs: tuple[Run, Run]
    ours: list[Observation]
    theirs: list[Observation]

    @cached_property
    def pieces(self) -> tuple[Pieces, Pieces]:
        return Pieces.of(self.runs[0], self.ours), Pieces.of(self.runs[1], self.theirs)

    def ways(self) -> Iterator[Way]:
        """Those that keep each element apart come before the sums."""
        if not self.step.alignment.by_piece:
            yield from self._by_rows(self.ours, self.theirs)
            ours, theirs = _one_copy(self.ours), _one_copy(self.theirs)
            if len(ours) + len(theirs) < len(self.ours) + len(self.theirs):
                yield from self._by_rows(ours, theirs)
        for fit in fits.fits(*self.pieces, fits.by_shape):
            if fit.summed:
                yield from self._sums(fit)
            elif found := fit.worst(fits.in_order):
                yield [self._placed(found, fit, "concatenation" if fit.sharded else None)]

    def in_row_order(self, match: Match) -> Result | None:
        pair = _stacked(self.ours, self.theirs, match.order_a, match.order_b)
        return pair and self.result(self.ours, self.theirs, pair, _joined(self.ours, self.theirs))

    def result(
        self, a: list[Observation], b: list[Observation], pair: tuple[Vector, Vector], how: str | None = None
    ) -> Result:
        return Result(self.kind, self.name, self.step.step, a, b, gaps.between(*pair), pair, how)

    def _placed(self, found: fits.Measured, fit: Fit, how: str | None) -> Result:
        return Result.of(self.kind, self.name, self.step.step, found, fit, how)

    def _by_rows(self, ours: list[Observation], theirs: list[Observation]) -> Iterator[Way]:
        """One by one, or with the rows in the order that the models' arguments have."""
        if ours[0].value.sharded or theirs[0].value.sharded:
            return
        one_by_one = _pair_off(ours, theirs)
        if one_by_one:
            pairs = zip(ours, theirs, strict=True)
            yield [self.result([x], [y], (Vector.of(x.value), Vector.of(y.value))) for x, y in pairs]
        matches = self.step.alignment.matches
        for match in matches:
            if match.by_rows and (pair := _stacked(ours, theirs, match.order_a, match.order_b)):
                yield [self.result(ours, theirs, pair, _joined(ours, theirs))]
        if _joined(ours, theirs) and (pair := _stacked(ours, theirs, None, None)):
            if not one_by_one:
                yield [self.result(ours, theirs, pair, "concatenation")]
            if not matches and _ranks(ours) != _ranks(theirs):
                pair = _sorted(pair[0]), _sorted(pair[1])
                yield [self.result(ours, theirs, pair, "concatenation in another order")]

    def _sums(self, fit: Fit) -> Iterator[Way]:
        """With their means: each part of a batch may have a mean loss of its own."""
        alignment = self.step.alignment
        # Runs that have the same parts must agree in each, and not only in their sum.
        if _pair_off(self.ours, self.theirs) and not (alignment.regrouped or alignment.by_piece):
            return
        if not (self._may_add(fit.a, 0) and self._may_add(fit.b, 1)):
            return
        for (how_a, x), (how_b, y) in product(self._weighted(fit.a, 0), self._weighted(fit.b, 1)):
            if found := fits.worst(paired_ranks(x, y), fits.in_order):
                yield [self._placed(found, fit, how_b if len(y[0].pieces) >= len(x[0].pieces) else how_a)]

    def _may_add(self, placed: Placed, index: int) -> bool:
        """Ranks with the same data must not return parts of a sum, unless they go on to add them up."""
        pieces = placed.pieces
        other_data = self.dividing[index] | {pieces.calls}
        statistic = self.kind is Kind.WATCHED and placed.placement.numel == 1
        for axis in placed.summed:
            if axis not in pieces.varying:
                # Parts of a batch may have equal counts. What ranks have added up already is no part.
                if axis not in other_data or (axis != pieces.calls and _is_all_reduced(pieces)):
                    return False
            elif not (axis in other_data or statistic or placed.awaits_sum):
                return False
        return True

    @cached_property
    def dividing(self) -> list[set[int]]:
        """The axes along which each run has other data. Without a model's arguments, that may be any."""
        found = []
        for run, axes in zip(self.runs, self.step.alignment.dividing, strict=True):
            found.append(set(range(len(run.mesh.axes))) if axes is None else axes)
        return found

    def _weighted(self, placed: Placed, index: int) -> Iterator[tuple[str, list[Whole]]]:
        first = placed.wholes[0]
        count, divisors = len(first.pieces), {1}
        for axis in placed.summed:
            divisors |= {divisor * placed.pieces.extent(axis) for divisor in divisors}
        names = {_ranks(first.seen): "sum, averaged over ranks", count: "mean", 1: "sum"}
        for divisor in sorted(divisors | {count} if not placed.placement.dims else divisors, reverse=True):
            wholes = [whole.weighted([1 / divisor] * len(whole.pieces)) for whole in placed.wholes]
            yield names.get(divisor, "sum, averaged over some of the parts"), wholes
        for match in self.step.alignment.matches:
            parts, seen = (match.a, match.b)[index], (self.ours, self.theirs)[index]
            total = sum(part.rows for part in parts)
            if total and len(parts) == len(seen) == count > 1:
                share = {each: part.rows / total for each, part in zip(seen, parts, strict=True)}
                yield "mean weighted by rows", [first.weighted([share[p.seen[0]] for p in first.pieces])]


def _pair_off(ours: list[Observation], theirs: list[Observation]) -> bool:
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(gaps.comparable(x.value, y.value) for x, y in pairs)


def _joined(ours: list[Observation], theirs: list[Observation]) -> str | None:
    return "concatenation" if len(ours) + len(theirs) > 2 else None


def _ranks(observations: list[Observation]) -> int:
    return len({seen.site.rank for seen in observations})


def _one_copy(observations: list[Observation]) -> list[Observation]:
    """The first rank's values, if every rank has the same bits."""
    digests = defaultdict(list)
    for seen in observations:
        digests[seen.site.rank].append(seen.value.digest)
    if len(set(map(tuple, digests.values()))) > 1:
        return observations
    return [seen for seen in observations if seen.site.rank == observations[0].site.rank]


def _is_all_reduced(pieces: Pieces) -> bool:
    """Whether the values are computed from all-reduced ones and constants, and nothing of their own rank."""
    run, todo = pieces.run, pieces.refs
    visited, reduced = set(todo), False
    while todo:
        node = run.node(ref := todo.pop())
        if node.site.op.startswith("c10d.allreduce"):
            reduced = True
        elif node.role in (Role.COMPUTE, Role.MOVE, Role.CAST, Role.CONSTANT):
            todo += set(run.inputs(ref)) - visited
            visited.update(run.inputs(ref))
        else:
            return False
    return reduced


def _stacked(
    ours: list[Observation], theirs: list[Observation], order_a: np.ndarray | None, order_b: np.ndarray | None
) -> tuple[Vector, Vector] | None:
    """Each run's rows one after the other, if they are as many and as long."""
    sides = [[seen.value for seen in side] for side in (ours, theirs)]
    shapes = [value.shape for side in sides for value in side]
    if not all(shapes) or len({shape[1:] for shape in shapes}) > 1:
        return None
    rows = {sum(value.shape[0] for value in side) for side in sides}
    if len(rows) > 1 or (order_a is not None and rows != {len(order_a)}):
        return None
    x, y = gaps.stacked(sides[0], order_a), gaps.stacked(sides[1], order_b)
    return (x, y) if x and y else None


def _sorted(rows: Vector) -> Vector:
    if rows.real is None or rows.shadow is None:
        return rows
    order = np.argsort(rows.shadow[:, 0], kind="stable")
    return replace(rows, real=rows.real[order], shadow=rows.shadow[order])

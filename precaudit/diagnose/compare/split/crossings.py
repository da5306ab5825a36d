"""Comparing what crossed each module's boundary, wherever its pieces lie. These locate, and never decide."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from precaudit.diagnose.compare.match.alignment import Match
from precaudit.diagnose.compare.match.boundaries import BoundaryDiff
from precaudit.diagnose.compare.split import fits
from precaudit.diagnose.compare.split.fits import Fit, Placed, Whole
from precaudit.diagnose.compare.split.layout import Calls, Key
from precaudit.diagnose.compare.split.pieces import Pieces
from precaudit.records.values import Array, Kind

_NO_MATCH = Match([], [])


class Standing(Enum):
    AGREES = auto()
    UNORDERED = auto()
    """The norms agree, and no placement does."""
    UNSUMMED = auto()
    """The pieces add up to the other run's value, and the ranks do not go on to add them."""
    APART = auto()


@dataclass(frozen=True)
class Crossing(BoundaryDiff):
    """`rows` are waves or norms. `a` and `b` hold every replica if all agree, or else the worst."""

    standing: Standing = Standing.APART
    key: Key = field(kw_only=True)
    options: list[Fit] = field(default_factory=list)
    """The placements that give both runs one shape, the one that was taken first."""

    @property
    def what(self) -> str:
        return f"the gradient at {self.name}" if self.backward else self.name


def crossings(a: Calls, b: Calls, kind: Kind, scale: float = 1.0) -> list[Crossing]:
    """`scale` is how much larger b's values are by design."""
    ours, theirs = a.pieces(kind), b.pieces(kind)
    found = (_Boundary(key, ours[key], theirs[key], (a, b)).crossing(scale) for key in theirs if key in ours)
    return [crossing for crossing in found if crossing]


def entry_scale(a: Calls, b: Calls) -> float | None:
    """The one factor between the first gradients that enter the two models, if there is one."""
    ours, theirs = a.pieces(Kind.BOUNDARY_GRADIENT), b.pieces(Kind.BOUNDARY_GRADIENT)
    shared = [key for key in ours if key in theirs and ours[key].refs]
    # Several boundaries get that gradient, and a stage's own is none of the whole model's.
    depths = {key: min(map(a.layout.run.order, ours[key].refs))[0] for key in shared}
    for key in (key for key in shared if depths[key] == min(depths.values())):
        boundary = _Boundary(key, ours[key], theirs[key], (a, b))
        for fit in fits.fits(ours[key], theirs[key], fits.by_size):
            x, y = fit.pairs[0]
            factor = y.length / x.length if x.length else math.nan
            found = boundary.crossing(factor) if fit.clean and 0 < factor < math.inf else None
            if found and found.standing is not Standing.APART:
                return factor
    return None


class _Boundary:
    def __init__(self, key: Key, ours: Pieces, theirs: Pieces, calls: tuple[Calls, Calls]) -> None:
        self.key, self.sides, self.dividing = key, (ours, theirs), [each.dividing for each in calls]
        self.error = max((side.run.error(ref) for side in self.sides for ref in side.refs), default=0.0)

    def crossing(self, scale: float) -> Crossing | None:
        options = [
            f for f in fits.fits(*self.sides, fits.by_shape) if not (f.a.adds_copies or f.b.adds_copies)
        ]
        for fit in options:
            if (found := self._agreeing(fit, self._waves(fit), scale)) is not None:
                summed_later = all(map(self._is_summed_later, fit, self.dividing))
                standing = Standing.AGREES if summed_later else Standing.UNSUMMED
                return replace(found, standing=standing, same_bits=not fit.summed, options=[fit, *options])
        by_size = [fit for fit in fits.fits(*self.sides, fits.by_size) if fit.clean]
        for fit in by_size:
            if (found := self._agreeing(fit, self._norms(fit), scale)) is not None:
                return replace(found, standing=Standing.UNORDERED, options=options)
        unsummed = [fit for fit in options if not fit.summed]
        measured = [(fit, list(self._waves(fit))) for fit in unsummed] or [
            (fit, list(self._norms(fit))) for fit in by_size
        ]
        worst = [(fit, max(found, key=lambda c: c.gap(scale))) for fit, found in measured if found]
        if not worst:
            return None
        fit, found = min(worst, key=lambda item: (not item[0].clean, item[1].gap(scale)))
        return replace(found, options=[fit, *options])

    def _is_summed_later(self, placed: Placed, dividing: set[int]) -> bool:
        """What ranks with other data have in common gets a part of its gradient on each."""
        backward = placed.pieces.seen[0].kind is Kind.BOUNDARY_GRADIENT
        return placed.awaits_sum or (backward and dividing.issuperset(placed.summed))

    def _agreeing(self, fit: Fit, copies: Iterator[Crossing], scale: float) -> Crossing | None:
        last = None
        for last in copies:
            if not last.agrees(scale):
                return None
        return last and replace(last, a=fit.a.pieces.seen, b=fit.b.pieces.seen)

    def _waves(self, fit: Fit) -> Iterator[Crossing]:
        for x, y in fit.pairs:
            if x.waves and y.waves:
                yield self._of(x, y, x.waves.true, y.waves.true)

    def _norms(self, fit: Fit) -> Iterator[Crossing]:
        for x, y in fit.pairs:
            if x.pieces[0].value.mass is not None and y.pieces[0].value.mass is not None:
                yield self._of(x, y, x.norms, y.norms)

    def _of(self, x: Whole, y: Whole, ours: Array, theirs: Array) -> Crossing:
        return Crossing(
            self.key.name, _NO_MATCH, x.seen, y.seen, (ours, theirs), self.error, True, key=self.key
        )

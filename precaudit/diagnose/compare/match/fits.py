"""Putting each run's pieces together in one way, and measuring the gap between the two wholes."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, count
from typing import NamedTuple

import numpy as np

from precaudit.diagnose.compare.match import gaps
from precaudit.diagnose.compare.match.gaps import Gap, Vector
from precaudit.diagnose.compare.match.pieces import Piece, Pieces, paired_ranks
from precaudit.diagnose.compare.match.placements import COPY, SUM, Member, Placement, copied
from precaudit.diagnose.compare.match.runs import Run
from precaudit.numerics import waves
from precaudit.records.values import Array, Observation

_SAME_WAVES = 1e-14
"""Turning waves rounds them a little. One ULP of fp32 in one element of 2^36 still moves them more."""


@dataclass(frozen=True, eq=False)
class Whole:
    """One replica of a tensor."""

    pieces: list[Piece]
    turns: np.ndarray | None = None
    """What moves each piece to its place. None if all are as large as the whole."""
    weights: tuple[float, ...] = ()
    """Of a weighted sum, one for each piece."""

    def weighted(self, weights: list[float]) -> "Whole":
        return replace(self, weights=tuple(weights))

    @property
    def numel(self) -> int:
        return sum(piece.value.numel for piece in self.pieces)

    @property
    def seen(self) -> list[Observation]:
        return [seen for piece in self.pieces for seen in piece.seen]

    @property
    def length(self) -> float:
        return max(self.weights, default=1) * math.hypot(
            *(piece.value.length or 0.0 for piece in self.pieces)
        )

    @property
    def norms(self) -> Array:
        """The L2 norm, and the L1 norm scaled to about the same size."""
        mass = sum(piece.value.mass or 0.0 for piece in self.pieces)
        return np.array([self.length, mass / math.sqrt(self.numel or 1)])

    @property
    def bag(self) -> int:
        return sum(piece.value.bag or 0 for piece in self.pieces) % 2**64

    @cached_property
    def sketch(self) -> Vector | None:
        """The long sketch, which cannot be moved."""
        values = [piece.value for piece in self.pieces]
        if self.turns is not None:
            return None
        return gaps.weighted(values, self.weights or [1] * len(values))

    @cached_property
    def waves(self) -> Vector | None:
        values = [piece.value for piece in self.pieces]
        shadow = self._moved([value.shadow_waves for value in values])
        real = self._moved([value.real_waves for value in values])
        if shadow is None:
            return None
        vector = Vector(real, shadow, values[0].dtype, None, self.nonfinite)
        return vector.sealed(gaps.Seal.WAVE if any(value.sealed for value in values) else None)

    def _moved(self, parts: list[Array | None]) -> Array | None:
        if any(part is None for part in parts):
            return None
        turned = waves.as_complex(np.array(parts)) * (1 if self.turns is None else self.turns)
        return waves.as_reals(np.array(self.weights) @ turned if self.weights else turned.sum(0))

    @property
    def nonfinite(self) -> tuple[int, int]:
        counts = [piece.value.nonfinite for piece in self.pieces]
        return sum(count[0] for count in counts), sum(count[1] for count in counts)


class Measured(NamedTuple):
    gap: Gap
    vectors: tuple[Vector, Vector]
    wholes: tuple[list[Whole], list[Whole]]
    """The replicas of each run that disagree, or all if they agree."""


Measure = Callable[[Whole, Whole], Measured | None]


@dataclass(frozen=True, eq=False)
class Placed:
    """One run's pieces, in one placement."""

    pieces: Pieces
    placement: Placement

    @cached_property
    def wholes(self) -> list[Whole]:
        found, moved = [], bool(self.placement.dims)
        for number, copy in enumerate(self.placement.copies):
            members = [self.pieces.all[member.piece] for member in copy]
            found.append(Whole(members, self.placement.turns[number] if moved else None))
        return found

    @property
    def summed(self) -> list[int]:
        return self.placement.axes(SUM)

    @property
    def adds_copies(self) -> bool:
        """Equal pieces that add up to the other run's value are too small, and no parts of it."""
        return not self.pieces.varying.issuperset(self.summed)

    @property
    def stray(self) -> list[int]:
        """The axes along which it takes pieces for copies that are none."""
        return [axis for axis in self.placement.axes(COPY) if axis in self.pieces.varying]

    @property
    def awaits_sum(self) -> bool:
        """Whether the ranks go on to take the sums that it takes. Calls add up without a collective."""
        run, refs = self.pieces.run, self.pieces.refs
        across = (axis for axis in self.summed if axis != self.pieces.calls)
        return all(run.awaiting_sum(axis).issuperset(refs) for axis in across)


class Fit(NamedTuple):
    a: Placed
    b: Placed

    @property
    def summed(self) -> bool:
        return bool(self.a.summed or self.b.summed)

    @property
    def clean(self) -> bool:
        """It adds nothing up, and its copies are equal."""
        return not (self.summed or self.a.stray or self.b.stray)

    @property
    def sharded(self) -> bool:
        return bool(self.a.placement.dims or self.b.placement.dims)

    @property
    def pairs(self) -> list[tuple[Whole, Whole]]:
        return paired_ranks(self.a.wholes, self.b.wholes)

    def worst(self, measure: Measure) -> Measured | None:
        return worst(self.pairs, measure)

    def agrees(self, measure: Measure) -> bool:
        return all((found := measure(x, y)) and found.gap.agrees for x, y in self.pairs)


def worst(pairs: list[tuple[Whole, Whole]], measure: Measure) -> Measured | None:
    """The replicas that agree least, or None if some cannot be measured."""
    found = [measured for x, y in pairs if (measured := measure(x, y))]
    if not found or len(found) < len(pairs):
        return None
    least = max(found, key=lambda m: (not m.gap.agrees, not m.gap.identical, m.gap.excess))
    apart = [pair for pair, measured in zip(pairs, found, strict=True) if not measured.gap.agrees]
    ours, theirs = (list(dict.fromkeys(side)) for side in zip(*(apart or pairs), strict=True))
    return least._replace(wholes=(ours, theirs))


def as_copies(ours: Pieces, theirs: Pieces) -> Fit:
    """Each piece is the whole tensor."""
    x, y = (
        Placed(pieces, copied([p.position for p in pieces.all], pieces.all[0].value.shape))
        for pieces in (ours, theirs)
    )
    return Fit(x, y)


def together(run: Run, copies: list[list[Piece]]) -> Placed:
    """Pieces of several tensors as one, in no order. Each list is one replica."""
    numbers = count()
    members = [[Member(next(numbers), ()) for _ in copy] for copy in copies]
    return Placed(Pieces(run, list(chain(*copies))), Placement({}, (Whole(copies[0]).numel,), members))


def fits(ours: Pieces, theirs: Pieces, key: Callable[[Placement], object]) -> Iterator[Fit]:
    """The pairs of placements that have the same `key`, those without sums first."""
    alike = defaultdict(list)
    for placement in theirs.placements:
        alike[key(placement)].append(Placed(theirs, placement))
    mine = (Placed(ours, placement) for placement in ours.placements)
    found = [Fit(x, y) for x in mine for y in alike.get(key(x.placement), ())]
    return iter(sorted(found, key=lambda fit: len(fit.a.summed) + len(fit.b.summed)))


def by_shape(placement: Placement) -> object:
    return placement.shape


def by_size(placement: Placement) -> object:
    return placement.numel


def in_order(x: Whole, y: Whole) -> Measured | None:
    """Element by element."""
    if x.sketch and y.sketch:
        gap = gaps.between(x.sketch, y.sketch)
        if not (x.seen and y.seen) and gap.real == 0:  # no gradient, and one of zeros
            gap = replace(gap, identical=True)
        return Measured(gap, (x.sketch, y.sketch), ([x], [y]))
    if not x.waves or not y.waves:
        return None
    gap, size = gaps.between(x.waves, y.waves), max(x.length, y.length)
    same_format = x.waves.dtype == y.waves.dtype
    identical = same_format and not gap.wide and gap.real is not None and gap.real <= _SAME_WAVES * size
    identical = identical or (same_format and x.bag == y.bag != 0 and (gap.real or 0) <= _SAME_WAVES * size)
    gap = replace(gap, size=size, identical=identical, real=0.0 if identical else gap.real)
    return Measured(gap, (x.waves, y.waves), ([x], [y]))


def in_any_order(x: Whole, y: Whole) -> Measured | None:
    """By the norm, the sum and the product with the weights, or else by two norms."""
    values = [piece.value for whole in (x, y) for piece in whole.pieces]
    if all(len(value.moments) == 4 for value in values):
        numel = max(x.numel, y.numel)
        totals = [np.sum([piece.value.moments for piece in whole.pieces], 0) for whole in (x, y)]
        typical = math.sqrt(max(total[3] for total in totals) / max(numel, 1)) or 1.0
        p, q = (np.array([math.sqrt(total[1]), total[0], total[2] / typical]) for total in totals)
    elif all(value.mass is not None for value in values):
        p, q = x.norms, y.norms
    else:
        return None
    if not np.isfinite(p + q).all():
        return None
    size = max(p[0], q[0])
    # A sum of terms of one sign exceeds their norm, and its noise would exceed the norm's tolerance.
    scale = np.minimum(1, size / np.maximum(np.maximum(abs(p), abs(q)), 1e-300))
    errors, dtypes = (_error(x), _error(y)), [whole.pieces[0].value.dtype for whole in (x, y)]
    wide = dtypes == ["float64"] * 2 and not any(errors)
    gap = Gap(None, float(abs((p - q) * scale).max()), errors, size, False, wide)
    if gap.agrees and dtypes[0] == dtypes[1] and x.bag == y.bag and values[0].bag is not None:
        gap = replace(gap, real=0.0, identical=True)
    vectors = (
        Vector(None, p * scale, dtypes[0], None, x.nonfinite),
        Vector(None, q * scale, dtypes[1], None, y.nonfinite),
    )
    return Measured(gap, vectors, ([x], [y]))


def _error(whole: Whole) -> float:
    vectors = (Vector.of(piece.value) for piece in whole.pieces)
    return math.hypot(*(gaps.between(vector, vector).errors[0] for vector in vectors))

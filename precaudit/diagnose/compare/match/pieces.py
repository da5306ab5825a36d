"""What the ranks and calls of one run hold of one tensor."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from precaudit.diagnose.compare.match import gaps
from precaudit.diagnose.compare.match.placements import Placement, Position, placements
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.records.values import Observation, Value

_ALIKE = 1e-9
"""Far above fp64's rounding, and far below the difference between two shards."""


@dataclass(frozen=True, eq=False)
class Piece:
    position: Position
    seen: list[Observation]
    """One, or one for each shard of a DTensor. None for a gradient that is missing, and so zero."""
    value: Value
    name: str = ""
    """Of the parameter or buffer that it belongs to."""


class Pieces:
    def __init__(self, run: Run, pieces: list[Piece]) -> None:
        self.run, self.all = run, pieces

    @classmethod
    def of(cls, run: Run, observations: Iterable[Observation], name: str = "") -> "Pieces":
        """Each rank's observations are numbered in their order. A DTensor's shards become one piece."""
        found = defaultdict(list)
        calls: Counter[int] = Counter()
        for seen in observations:
            rank = seen.value.mesh if seen.value.sharded else seen.site.rank
            found[(*run.mesh.coordinates(rank), calls[seen.site.rank])].append(seen)
            calls[seen.site.rank] += 1
        return cls(run, [Piece(at, found[at], _whole(found[at]), name) for at in sorted(found)])

    @property
    def seen(self) -> list[Observation]:
        return [seen for piece in self.all for seen in piece.seen]

    @property
    def refs(self) -> list[Ref]:
        return self.run.refs(self.seen)

    @property
    def calls(self) -> int:
        """The axis that counts calls."""
        return len(self.all[0].position) - 1

    @property
    def placements(self) -> list[Placement]:
        return placements(tuple((piece.position, piece.value.shape) for piece in self.all))

    @cached_property
    def varying(self) -> set[int]:
        """The axes along which the pieces are no copies of each other."""
        found = set()
        for axis in range(self.calls + 1):
            firsts: dict[Position, Value] = {}
            for piece in self.all:
                first = firsts.setdefault(piece.position[:axis] + piece.position[axis + 1 :], piece.value)
                if first is not piece.value and not _alike(first, piece.value):
                    found.add(axis)
                    break
        return found

    def extent(self, axis: int) -> int:
        return len({piece.position[axis] for piece in self.all})

    def one_copy(self) -> list[Piece]:
        """The pieces at the start of each axis along which they are equal."""
        copied = set(range(self.calls)) - self.varying
        if is_constant(self.all[0].value):
            copied = set()  # shards of a constant are equal too
        first = self.all[0].position
        return [piece for piece in self.all if all(piece.position[axis] == first[axis] for axis in copied)]

    def by_content(self) -> "Pieces":
        """Positions that put equal pieces on one axis, for copies that follow no axis of the mesh."""
        equal = defaultdict(list)
        for piece in self.all:
            equal[piece.value.digest].append(piece)
        positions = {
            piece: (number, copy, 0)
            for number, same in enumerate(equal.values())
            for copy, piece in enumerate(same)
        }
        return Pieces(self.run, [replace(piece, position=positions[piece]) for piece in self.all])


def paired_ranks(ours: list, theirs: list) -> list[tuple]:
    """Copy with copy if the runs have equally many; otherwise every copy with the other run's first."""
    if len(ours) == len(theirs):
        return list(zip(ours, theirs, strict=True))
    return [(x, theirs[0]) for x in ours] + [(ours[0], y) for y in theirs[1:]]


def zero_like(value: Value) -> Value:
    def zeros(array: Any) -> Any:
        return None if array is None else np.zeros_like(array)

    arrays = {name: zeros(getattr(value, name)) for name in _LINEAR}
    return Value(value.shape, value.dtype, 0, bag=0, length=0.0, mass=0.0, moments=(0.0,) * 4, **arrays)


def is_constant(value: Value) -> bool:
    """Whether all elements are equal, so that they say nothing of where they belong."""
    if value.total is None or value.length is None:
        return not value.bag
    return math.isclose(abs(value.total), value.length * math.sqrt(value.numel), rel_tol=_ALIKE)


_LINEAR = "real", "shadow", "real_waves", "shadow_waves"


def _whole(shards: list[Observation]) -> Value:
    values = [seen.value for seen in shards]
    if len(values) == 1:
        return values[0]

    def added(name: str) -> Any:
        parts = [getattr(value, name) for value in values]
        return None if any(part is None for part in parts) else sum(parts[1:], parts[0])

    moments = [value.moments for value in values]
    return replace(
        values[0],
        **{name: added(name) for name in (*_LINEAR, "total", "bag", "mass")},
        digest=hash(tuple(value.digest for value in values)),
        nonfinite=(sum(v.nonfinite[0] for v in values), sum(v.nonfinite[1] for v in values)),
        length=math.hypot(*(value.length or 0.0 for value in values)),
        moments=tuple(np.sum(moments, 0)) if all(moments) else (),
    )


def _alike(x: Value, y: Value) -> bool:
    if x.shape != y.shape:
        return False
    if x.sealed or y.sealed:
        return gaps.between(gaps.Vector.of(x), gaps.Vector.of(y)).agrees
    for ours, theirs in ((x.shadow_waves, y.shadow_waves), (x.shadow, y.shadow)):
        if ours is not None and theirs is not None:
            return gaps.norm(ours - theirs) <= _ALIKE * gaps.norm(ours)
    return x.digest == y.digest

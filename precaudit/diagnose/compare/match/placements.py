"""The ways in which pieces of given shapes can make up one tensor.

Along each axis of the mesh, and over the micro-batches, pieces are copies, terms of a sum, or slices along
one dimension. A parameter's placement is the one under which both runs start alike, and its gradient and
update must have that same one. For arguments, outputs and watched values it is the first that agrees. An
unplaced gradient or parameter makes the verdict `undetermined`, and so does an unplaced output, unless a
result that depends on it was compared.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from precaudit.numerics import waves

Shape = tuple[int, ...]
Position = tuple[int, ...]
"""A piece's coordinate on each axis of the mesh, and then the number of its call."""

COPY, SUM = -1, -2
"""What pieces can be to each other along an axis. Any other way is the dimension along which they join."""


class Member(NamedTuple):
    piece: int
    offset: Shape


class _Block(NamedTuple):
    shape: Shape
    copies: list[list[Member]]


@dataclass(frozen=True, eq=False)
class Placement:
    ways: dict[int, int]
    """For each axis along which the pieces' positions vary."""
    shape: Shape
    copies: list[list[Member]]
    """Each replica of the whole, as the pieces that add up to it."""

    def axes(self, way: int) -> list[int]:
        return [axis for axis, found in self.ways.items() if found == way]

    @property
    def dims(self) -> list[int]:
        return sorted({way for way in self.ways.values() if way >= 0})

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def turns(self) -> list[np.ndarray]:
        """For each copy, the factors that move its members' waves to their places."""
        return [waves.turns(np.array([m.offset for m in copy], dtype=np.int64)) for copy in self.copies]


@lru_cache(maxsize=256)
def placements(pieces: tuple[tuple[Position, Shape], ...]) -> list[Placement]:
    """Those with the fewest sums come first, and among them those with the most copies."""
    blocks = {
        position: _Block(shape, [[Member(index, (0,) * len(shape))]])
        for index, (position, shape) in enumerate(pieces)
    }
    calls = len(pieces[0][0]) - 1
    varying = [axis for axis in range(calls + 1) if len({position[axis] for position in blocks}) > 1]
    found = list(_joined(blocks, varying, {}))
    if calls in varying and len(varying) > 1:
        # A batch may be dealt to ranks and then cut into micro-batches, or the other way round.
        nested = _joined(blocks, [calls, *varying[:-1]], {})
        found += [p for p in nested if p.ways[calls] >= 0 and len(p.axes(p.ways[calls])) > 1]
    return sorted(found, key=lambda placement: (len(placement.axes(SUM)), -len(placement.copies)))


def copied(positions: list[Position], shape: Shape) -> Placement:
    ways = {axis: COPY for axis, along in enumerate(zip(*positions, strict=True)) if len(set(along)) > 1}
    return Placement(ways, shape, [[Member(index, (0,) * len(shape))] for index in range(len(positions))])


def _joined(blocks: dict[Position, _Block], axes: list[int], ways: dict[int, int]) -> Iterator[Placement]:
    """Joins along the first of the `axes` in each possible way, and goes on with the others."""
    if not axes:
        (block,) = blocks.values()
        yield Placement(ways, *block)
        return
    axis, lines = axes[0], defaultdict(list)
    for position in sorted(blocks):
        lines[(*position[:axis], 0, *position[axis + 1 :])].append(blocks[position])
    for way in (COPY, SUM, *range(len(next(iter(blocks.values())).shape))):
        if all(_fit(line, way) for line in lines.values()):
            merged = {position: _merge(line, way) for position, line in lines.items()}
            yield from _joined(merged, axes[1:], ways | {axis: way})


def _fit(line: list[_Block], way: int) -> bool:
    if len({len(block.shape) for block in line}) > 1 or way >= len(line[0].shape):
        return False
    return len({_with(block.shape, way, 0) for block in line}) == 1


def _merge(line: list[_Block], way: int) -> _Block:
    if way == COPY:
        return _Block(line[0].shape, [copy for block in line for copy in block.copies])
    starts = [0, *accumulate(0 if way == SUM else block.shape[way] for block in line)]
    copies = []
    for number in range(max(len(block.copies) for block in line)):
        members = []
        for block, start in zip(line, starts, strict=False):
            for piece, offset in block.copies[number % len(block.copies)]:
                members.append(Member(piece, _with(offset, way, offset[way] + start) if start else offset))
        copies.append(members)
    return _Block(_with(line[0].shape, way, starts[-1]), copies)


def _with(shape: Shape, dim: int, size: int) -> Shape:
    return shape if dim < 0 else (*shape[:dim], size, *shape[dim + 1 :])

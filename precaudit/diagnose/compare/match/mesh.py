"""The grid on which a run's ranks lie, as its collectives show it. One process is a mesh without axes."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple


class Mesh(NamedTuple):
    axes: list[tuple[int, int]]
    """The stride and the size of each, the innermost first."""

    @classmethod
    def shown_by(cls, world: int, groups: Iterable[Sequence[int]]) -> "Mesh":
        """`groups` holds the ranks of each collective."""
        cuts = {world}
        for ranks in set(map(tuple, groups)):
            strides = {later - earlier for earlier, later in pairwise(ranks)}
            if len(strides) == 1:
                stride = strides.pop()
                cuts |= {stride, stride * len(ranks)}
        kept = [1]
        for cut in sorted(cuts):
            if cut > kept[-1] and cut % kept[-1] == 0 and world % cut == 0:
                kept.append(cut)
        return cls([(stride, above // stride) for stride, above in pairwise(kept)])

    def coordinates(self, rank: int) -> tuple[int, ...]:
        return tuple(rank // stride % size for stride, size in self.axes)

    def spans(self, ranks: Iterable[int], axis: int) -> bool:
        return len({self.coordinates(rank)[axis] for rank in ranks}) > 1

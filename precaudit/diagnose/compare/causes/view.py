"""One run's side of a divergence, with its nodes in order across the ranks."""

from collections.abc import Iterable
from functools import cached_property

from precaudit.diagnose.compare.locate import programs
from precaudit.diagnose.compare.locate.divergence import Divergence, is_arithmetic
from precaudit.diagnose.compare.match.runs import Ref
from precaudit.diagnose.compare.outcome import Origin

REDUCTIONS = (
    "mean",
    "sum",
    "var",
    "std",
    "var_mean",
    "std_mean",
    "logsumexp",
    "amax",
    "linalg_vector_norm",
    "norm",
)


class View:
    def __init__(self, fork: Divergence, index: int) -> None:
        self.fork, self.index = fork, index
        side, self.parts = fork.sides[index], fork.alignment.parts[index]
        self.run, self.suspects, self.cone = side.run, side.suspects, side.cone

    @classmethod
    def both(cls, fork: Divergence) -> tuple["View", "View"]:
        """The run with more ranks comes first, or else b."""
        index = int(fork.b.ranks >= fork.a.ranks)
        return cls(fork, index), cls(fork, 1 - index)

    @property
    def other(self) -> "View":
        return View(self.fork, 1 - self.index)

    def ordered(self, refs: Iterable[Ref]) -> list[Ref]:
        return sorted(refs, key=self.run.order)

    def last(self, refs: Iterable[Ref]) -> Ref:
        """Of the ranks that have it, on the lowest."""
        return min(refs, key=lambda ref: (-self.run.order(ref)[0], ref[1]))

    def name(self, ref: Ref) -> str:
        return programs.op_name(self.run.node(ref))

    def origin(self, refs: Iterable[Ref]) -> Origin | None:
        """The first, if there is one."""
        return next((Origin.at(self.run, ref) for ref in refs), None)

    @cached_property
    def arithmetic(self) -> list[Ref]:
        return self.ordered(ref for ref in self.suspects if is_arithmetic(self.run, ref))

    @property
    def sums(self) -> list[Ref]:
        """The floating-point reductions over ranks among the suspects."""
        return [ref for ref in self.arithmetic if ref in self.run.joint_of]

    @property
    def unconfirmed(self) -> list[Ref]:
        return self.ordered(self.fork.unconfirmed[self.index])

    @property
    def group_sizes(self) -> set[int]:
        return {self.run.ranks, *(size for _, size in self.run.mesh.axes)} - {1}

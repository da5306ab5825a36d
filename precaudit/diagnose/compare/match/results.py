"""The results of one step that were paired in two runs, with their gaps."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from precaudit.diagnose.compare.match import gaps
from precaudit.diagnose.compare.match.alignment import Alignment, Match
from precaudit.diagnose.compare.match.fits import Fit, Measured
from precaudit.diagnose.compare.match.gaps import Gap, Vector
from precaudit.diagnose.compare.match.runs import Run
from precaudit.records.comparison import ValueGap
from precaudit.records.values import Kind, Observation

_ZERO_GRADIENT = 1e-15
"""A gradient that is truly zero is fp64 noise, at most this much of the step's largest. So is a parameter
that starts at zero and has only such gradients, as the bias of attention's keys does."""


@dataclass(frozen=True)
class Result:
    kind: Kind
    name: str
    step: int
    a: list[Observation]
    b: list[Observation]
    """Where some replicas disagree, only those."""
    gap: Gap
    vectors: tuple[Vector, Vector]
    combined: str | None = None
    guessed: bool = False
    """No way of combining the parts fits. They may differ, or combine in a way that was not tried."""
    match: Match | None = None
    """The calls that returned an output."""
    whole: "Result | None" = None
    """Of an output that disagrees only at padded positions, which the other fields leave out: all of it."""

    fit: Fit | None = None
    """How each run's pieces were put together. None if they were lined up by their rows or tokens."""

    @classmethod
    def of(
        cls, kind: Kind, name: str, step: int, found: Measured, fit: Fit | None, how: str | None
    ) -> "Result":
        a, b = ([seen for whole in side for seen in whole.seen] for side in found.wholes)
        return cls(kind, name, step, a, b, found.gap, found.vectors, how, fit=fit)

    @property
    def what(self) -> str:
        return f"the {self.kind} {self.name}"

    @property
    def padded(self) -> bool:
        return self.whole is not None

    @property
    def undefined(self) -> bool:
        """Whether no element is finite even in fp64."""
        sides = zip((self.a, self.b), self.vectors, strict=True)
        return any(seen and vector.nonfinite[1] >= seen[0].value.numel > 0 for seen, vector in sides)

    def error(self, index: int) -> float:
        """How far run a (0) or b (1) is from its own shadow."""
        broken, true = self.vectors[index].nonfinite
        return self.gap.errors[index] if broken == true else math.inf

    def moved(self, a: Run) -> float:
        """How far this step's update took a parameter in run a."""
        before = a.state(Kind.PARAMETER, self.name, self.step - 1)
        old, new = gaps.replicas(before)[0].shadow if before else None, self.vectors[0].shadow
        return gaps.norm(new - old) if old is not None and new is not None and old.shape == new.shape else 0.0

    def record(self) -> ValueGap:
        gap = self.gap
        shadowed = gap.shadow is not None
        shadow, tolerance = (
            gap.relative(f) if shadowed else None for f in (gap.shadow or 0.0, gap.tolerance)
        )
        sizes = (gaps.norm(vector.shadow) or gap.size or 1.0 for vector in self.vectors)
        error_a, error_b = (e / size if shadowed else None for e, size in zip(gap.errors, sizes, strict=True))
        real = None if gap.real is None else gap.relative(gap.real)
        return ValueGap(
            self.kind,
            self.name,
            self.step,
            real,
            shadow,
            tolerance,
            error_a,
            error_b,
            gap.size,
            gap.identical,
            gap.agrees,
            self.combined,
        )


@dataclass
class StepResults:
    step: int
    alignment: Alignment
    results: list[Result] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    uncompared: list[tuple[str, list[Observation], list[Observation]]] = field(default_factory=list)
    """What is skipped although both runs have it: in words, and in a and in b."""
    unplaced: tuple[Run, Observation] | None = None
    """A gradient or parameter that could not be compared, and that no other result stands for."""
    stale: tuple[Run, Observation] | None = None
    """A parameter that one run updates, while the other updates only its optimizer's copy."""

    @property
    def disagreeing(self) -> list[Result]:
        return [result for result in self.results if not result.gap.agrees]

    def of_kind(self, kind: Kind) -> list[Result]:
        return [result for result in self.results if result.kind is kind]


def pooled(results: Iterable[Result], figure: Callable[[Result], float]) -> float:
    """An absolute figure relative to all results of one kind and step, at its largest.

    One gradient that is truly zero would otherwise make every relative figure huge.
    """
    groups = defaultdict(list)
    for result in results:
        groups[result.step, result.kind, result.name if result.kind is Kind.WATCHED else ""].append(result)
    largest = 0.0
    for group in groups.values():
        total, size = math.hypot(*map(figure, group)), math.hypot(*(result.gap.size for result in group))
        largest = max(largest, total / size if size else float(total > 0))
    return largest


def with_floors(results: list[Result]) -> list[Result]:
    """In the order of their kinds, with tolerances that allow for values which are only fp64's noise."""
    largest = {kind: max((r.gap.size for r in results if r.kind is kind), default=0.0) for kind in Kind}
    found = []
    for result in sorted(results, key=lambda result: list(Kind).index(result.kind)):
        trained = result.kind in (Kind.GRADIENT, Kind.PARAMETER)
        share = gaps.FLOOR if result.gap.wide else _ZERO_GRADIENT if trained else 0
        found.append(replace(result, gap=replace(result.gap, floor=share * largest[result.kind])))
    return found

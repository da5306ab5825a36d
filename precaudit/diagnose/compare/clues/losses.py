"""Comparing the losses that `backward` was given, once every other result agrees.

A loss is scaled and divided among micro-batches in many ways, and may only stand in for another with the same
gradient. So it decides only where both runs compute it by the same ops, and is otherwise a warning.
"""

from collections.abc import Iterator

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.locate import programs
from precaudit.diagnose.compare.match import boundaries, combining, gaps
from precaudit.diagnose.compare.match.gaps import Vector
from precaudit.diagnose.compare.match.results import Result, StepResults
from precaudit.diagnose.compare.match.runs import Run
from precaudit.records.values import Kind, Observation

NAME = "loss given to backward"


class Losses:
    """Those of one step. A trace from an earlier release has none."""

    def __init__(self, a: Run, b: Run, step: StepResults) -> None:
        self.a, self.b, self.step = a, b, step
        self.ours, self.theirs = (run.seen(Kind.LOSS, step.step).get("", []) for run in (a, b))
        self.pairs: list[Result] = []
        """Each loss against its counterpart, if the runs divide the batch alike."""
        if len(self.ours) == len(self.theirs) and a.ranks == b.ranks and not step.alignment.regrouped:
            for x, y in zip(self.ours, self.theirs, strict=True):
                self.pairs.append(self._result([x], [y], Vector.of(x.value), Vector.of(y.value)))

    def rounded(self) -> list[Result]:
        """The losses that have other bits, and are the same mathematics."""
        return [pair for pair in self.pairs if pair.gap.agrees and not pair.gap.identical]

    def differ(self) -> bool:
        """Whether no way of adding them up, and no scale, makes them agree."""
        if not self.ours or not self.theirs:
            return False
        return all(any(map(_differs, results)) for results in self._ways())

    def decisive(self) -> list[Result]:
        """Of losses that `differ`: those that the same ops compute, on the same scale."""
        gradients = self._gradients()
        if not self.pairs or not gradients or not all(diff.agrees() for diff in gradients):
            return []
        ours, theirs = (programs.expressions(run, scalars=False) for run in (self.a, self.b))
        found = []
        for pair in filter(_differs, self.pairs):
            expressions = [ours[ref] for ref in self.a.refs(pair.a)]
            if expressions and expressions == [theirs[ref] for ref in self.b.refs(pair.b)]:
                found.append(pair)
        return found

    def warning(self) -> str:
        ours, theirs = (sum(map(_number, side)) for side in (self.ours, self.theirs))
        return messages.OTHER_LOSS(name=NAME, step=self.step.step, a=ours, b=theirs)

    def _ways(self) -> Iterator[list[Result]]:
        yield from combining.Values(
            Kind.WATCHED, NAME, self.step, (self.a, self.b), self.ours, self.theirs
        ).ways()
        # Whatever scales a loss, such as a `GradScaler`, scales the gradient that enters the model alike.
        top = boundaries.top_gradient(self._gradients())
        scales = [run.steps[self.step.step].loss_scale or 1.0 for run in (self.a, self.b)]
        scale = (top and boundaries.uniform_scale(top)) or scales[1] / scales[0]
        yield [self._result(self.ours, self.theirs, _total(self.ours, scale), _total(self.theirs, 1.0))]

    def _gradients(self) -> list[boundaries.BoundaryDiff]:
        return boundaries.diffs(self.a, self.b, self.step.alignment, (Kind.BOUNDARY_GRADIENT,))

    def _result(self, ours: list[Observation], theirs: list[Observation], x: Vector, y: Vector) -> Result:
        return Result(Kind.WATCHED, NAME, self.step.step, ours, theirs, gaps.between(x, y), (x, y))


def _differs(result: Result) -> bool:
    """A loss that cancels to exactly zero has no error to set a tolerance by, so its bits must differ too."""
    return result.gap.differs and bool(result.gap.real)


def _total(losses: list[Observation], scale: float) -> Vector:
    return gaps.weighted([seen.value for seen in losses], [scale] * len(losses))


def _number(loss: Observation) -> float:
    return 0.0 if loss.value.real is None else float(loss.value.real.sum())

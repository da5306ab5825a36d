"""Comparing the gradients, parameters and buffers of one step, in the places where they started."""

from dataclasses import dataclass, replace
from functools import cached_property

from precaudit.diagnose.compare.match.results import Result, StepResults
from precaudit.diagnose.compare.match.runs import Ref
from precaudit.diagnose.compare.match.start import paired_ranks
from precaudit.diagnose.compare.outcome import listed
from precaudit.diagnose.compare.split import fits
from precaudit.diagnose.compare.split.fits import Fit, Measured, Placed, Whole
from precaudit.diagnose.compare.split.layout import Layout
from precaudit.diagnose.compare.split.pieces import Piece, Pieces, zero_like
from precaudit.diagnose.compare.split.placements import COPY, SUM
from precaudit.diagnose.compare.split.tensors import Tensor, Tensors
from precaudit.records.values import Kind, Observation

POOLED = "all parameters together"


@dataclass(frozen=True)
class PlacedResult(Result):
    """`a` and `b` hold every replica if all agree, and otherwise the one that agrees least."""

    fit: Fit | None = None


@dataclass
class SplitStep(StepResults):
    unplaced: Observation | None = None
    """A gradient or parameter that could not be compared, and that no other result stands for."""
    stale: Observation | None = None
    """A parameter that one run updates, while the other updates only its optimizer's copy."""

    def add(self, kind: Kind, name: str, found: Measured, fit: Fit | None, how: str | None) -> None:
        a, b = ([seen for whole in side for seen in whole.seen] for side in found.wholes)
        self.results.append(PlacedResult(kind, name, self.step, a, b, found.gap, found.vectors, how, fit=fit))


class _Side:
    def __init__(self, layout: Layout, step: int, flat: bool) -> None:
        self.layout, self.step, self.flat = layout, step, flat

    def moved(self, start: Piece, kind: Kind, name: str) -> Piece:
        """What the ranks that hold a piece at the start hold in its place in this step."""
        layout = self.layout
        now = layout.state(kind, self.step).get(name, {})
        if kind is not Kind.GRADIENT:
            now = layout.latest(kind, name, self.step)
        seen = [now[each.site.rank] for each in start.seen if each.site.rank in now]
        if not seen:
            return Piece(start.position, [], zero_like(start.value))
        # A replicated parameter's gradient can be a DTensor that is still a sum of parts.
        if seen[0].value.sharded:
            seen = [s for s in now.values() if s.value.sharded and s.value.mesh == seen[0].value.mesh]
        return replace(Pieces.of(layout.run, ((0, each) for each in seen)).all[0], position=start.position)

    def placed(self, start: Placed, kind: Kind, name: str) -> Placed | None:
        pieces = Pieces(self.layout.run, [self.moved(piece, kind, name) for piece in start.pieces.all])
        if any(x.value.shape != y.value.shape for x, y in zip(pieces.all, start.pieces.all, strict=True)):
            return None
        if kind is not Kind.GRADIENT or not start.summed:
            return Placed(pieces, start.placement)
        # Each term of a sum has the whole's gradient.
        ways = {axis: COPY if way == SUM else way for axis, way in start.placement.ways.items()}
        return Placed(pieces, next(placement for placement in pieces.placements if placement.ways == ways))

    @cached_property
    def _updating(self) -> set[Ref]:
        """What this step's parameters were computed from on their own ranks."""
        run = self.layout.run
        written = (s for seen in run.seen(Kind.PARAMETER, self.step).values() for s in seen)
        return run.ancestors(
            run.refs(written),
            through=lambda ref: ref not in run.joint_of and run.site(ref).step == self.step,
        )

    def is_final(self, whole: Whole, start: Placed, name: str) -> bool:
        """Whether a gradient is the one that counts. With a sharded optimizer, `.grad` is only scratch."""
        if start.summed and not whole.seen:
            return False  # a bias that one rank holds for all may be frozen at zero on the others
        plain = [self.layout.run.refs(piece.seen) for piece in whole.pieces if not piece.value.sharded]
        if name in self.layout.state(Kind.PARAMETER, self.step):
            return not any(map(self._updating.isdisjoint, plain))
        return not any(self.flat or self.layout.run.goes_into_sum(refs) for refs in plain)


class State:
    def __init__(self, layouts: tuple[Layout, Layout], tensors: Tensors, found: SplitStep) -> None:
        self.tensors, self.found, self.step = tensors, found, found.step
        self._skipped: dict[str, list[str]] = {}
        self.runs = [layout.run for layout in layouts]
        self.sides = [_Side(x, found.step, bool(flat)) for x, flat in zip(layouts, tensors.flat, strict=True)]

    def compare(self, kind: Kind) -> None:
        observed = [side.layout.state(kind, self.step) for side in self.sides]
        if not any(observed) or not self._both_have(kind, observed):
            return
        pooled = kind is not Kind.BUFFER and self._pooled(kind)
        for name in {**observed[0], **observed[1]}:
            lacking = [side for side, named in zip(self.sides, observed, strict=True) if name not in named]
            example = next(iter((observed[1].get(name) or observed[0][name]).values()))
            if any(name == flat for side in self.tensors.flat for flat, _ in side):
                continue
            if lacking and any(run.summarised(self.step) for run in self.runs):
                self._skip(name, "only one run kept it", example, covered=True)
            elif kind is Kind.PARAMETER and any(side.flat for side in lacking):
                self._skip(name, "one run has updated only its optimizer's copy", example, covered=True)
                self.found.stale = self.found.stale or example
            elif name not in self.tensors.placed or not self._compared(kind, name, example, pooled):
                self._skip(name, "its place in the other run was not found", example, pooled)
        for why, names in self._skipped.items():
            self.found.skipped.append(f"the {kind} {listed(names, 3)}: {why}")
        self._skipped.clear()

    def _both_have(self, kind: Kind, observed: list[dict]) -> bool:
        backward = [run.steps[self.step].backward for run in self.runs]
        if kind is not Kind.BUFFER and backward[0] != backward[1]:
            self.found.skipped.append(f"{kind}s: only run {'ab'[backward[1]]} has a backward pass")
            return False
        updating = all(any(step.updated or step.skipped for step in run.steps) for run in self.runs)
        # If one run never updates, the verdict says so.
        return kind is not Kind.PARAMETER or not all(backward) or updating or all(observed)

    def _skip(self, name: str, why: str, example: Observation, covered: bool) -> None:
        self._skipped.setdefault(why, []).append(name)
        if not covered:
            self.found.unplaced = self.found.unplaced or example

    def _pooled(self, kind: Kind) -> bool:
        """Compares what the optimizers hold, however they have flattened and divided it."""
        if self.tensors.pooled is None:
            return False
        x, y = (
            Whole([side.moved(piece, kind, name) for name, piece in pieces])
            for side, pieces in zip(self.sides, self.tensors.pooled, strict=True)
        )
        found = fits.in_any_order(x, y) if x.seen and y.seen else None
        if found:
            self.found.add(kind, POOLED, found, None, "sums in any order")
        return found is not None

    def _compared(self, kind: Kind, name: str, example: Observation, pooled: bool) -> bool:
        tensor, options = self.tensors.placed[name], []
        for start in tensor.fits:
            x, y = (side.placed(placed, kind, name) for side, placed in zip(self.sides, start, strict=True))
            if x and y:
                options.append((Fit(x, y), start))
        if not options:
            return False
        if (best := _best(tensor, [(fit, self._pairs(kind, fit)) for fit, _ in options])) is None:
            return False
        if kind is Kind.GRADIENT and not best[0].gap.agrees:
            final = [(fit, self._final_pairs(fit, start, name)) for fit, start in options]
            if (best := _best(tensor, final)) is None:
                updated = all(name in side.layout.state(Kind.PARAMETER, self.step) for side in self.sides)
                why = "one run's .grad is not the gradient that it updates with"
                self._skip(name, why, example, pooled or updated)
                return True
        self.found.add(kind, name, *best)
        return True

    def _pairs(self, kind: Kind, fit: Fit) -> list[tuple[Whole, Whole]]:
        # DDP overwrites the other ranks' buffers with the first's.
        return (
            fit.pairs[:1] if kind is Kind.BUFFER and self.runs[0].ranks != self.runs[1].ranks else fit.pairs
        )

    def _final_pairs(self, fit: Fit, start: Fit, name: str) -> list[tuple[Whole, Whole]]:
        x, y = (
            [whole for whole in placed.wholes if side.is_final(whole, began, name)]
            for side, placed, began in zip(self.sides, fit, start, strict=True)
        )
        return paired_ranks(x, y) if x and y else []


def _best(
    tensor: Tensor, options: list[tuple[Fit, list[tuple[Whole, Whole]]]]
) -> tuple[Measured, Fit, str | None] | None:
    """The first placement under which the runs agree, or else the nearest."""
    found = []
    for fit, pairs in options if tensor.ordered else ():
        if measured := fits.worst(pairs, fits.in_order):
            found.append((measured, fit, "concatenation" if fit.sharded else "sum" if fit.summed else None))
    in_order = bool(found)
    for fit, pairs in () if any(measured.gap.agrees for measured, _, _ in found) else options:
        # The shards of a constant fit in any order, so its gradient's may lie otherwise.
        loose = not in_order or (fit.sharded and not tensor.telling)
        measured = fits.worst(pairs, fits.in_any_order) if loose and not fit.summed else None
        if measured and (measured.gap.agrees or not in_order):
            found.append((measured, fit, "sums in any order"))
    return min(found, key=lambda f: (not f[0].gap.agrees, not f[1].clean, f[0].gap.excess), default=None)

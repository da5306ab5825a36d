"""Comparing the gradients, parameters and buffers of one step, in the places where they started."""

from dataclasses import replace
from functools import cached_property

from precaudit.diagnose.compare.match import fits
from precaudit.diagnose.compare.match.fits import Fit, Measured, Placed, Whole
from precaudit.diagnose.compare.match.pieces import Piece, Pieces, paired_ranks, zero_like
from precaudit.diagnose.compare.match.placements import COPY, SUM
from precaudit.diagnose.compare.match.results import Result, StepResults
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.diagnose.compare.match.start import Start, Tensor
from precaudit.diagnose.compare.outcome import listed
from precaudit.records.ops import GRADIENTS_UNSEEN
from precaudit.records.values import Kind, Observation

_POOLED = "all parameters together"


class _Side:
    """What one run has of one kind in one step."""

    def __init__(self, run: Run, kind: Kind, step: int, flat: bool) -> None:
        self.run, self.kind, self.step, self.flat = run, kind, step, flat
        self.observed = run.seen(kind, step)

    def placed(self, start: Placed) -> Placed | None:
        """What the ranks hold in this step, in the placement that they started with."""
        pieces = Pieces(self.run, [self._moved(piece) for piece in start.pieces.all])
        resized = any(
            x.value.shape != y.value.shape for x, y in zip(pieces.all, start.pieces.all, strict=True)
        )
        if resized and (start.placement.dims or start.summed):
            return None
        if self.kind is not Kind.GRADIENT or not start.summed:
            return Placed(pieces, start.placement)
        # Each term of a sum has the whole's gradient.
        ways = {axis: COPY if way == SUM else way for axis, way in start.placement.ways.items()}
        return Placed(pieces, next(placement for placement in pieces.placements if placement.ways == ways))

    def _moved(self, start: Piece) -> Piece:
        now = self._by_rank(start.name)
        seen = [now[each.site.rank] for each in start.seen if each.site.rank in now]
        if not seen and not start.value.sharded:
            # DeepSpeed's ranks each hold the whole parameter, and only some of them a shard of its gradient.
            seen = [each for each in now.values() if each.value.sharded]
        if not seen:  # no gradient is a gradient of zero
            return replace(start, seen=[], value=zero_like(start.value))
        # A replicated parameter's gradient can be a DTensor that is still a sum of parts.
        if seen[0].value.sharded:
            seen = [s for s in now.values() if s.value.sharded and s.value.mesh == seen[0].value.mesh]
        return replace(Pieces.of(self.run, seen, start.name).all[0], position=start.position)

    def _by_rank(self, name: str) -> dict[int, Observation]:
        if name not in self._latest:
            is_gradient = self.kind is Kind.GRADIENT
            found = self.observed.get(name, []) if is_gradient else self.run.state(self.kind, name, self.step)
            self._latest[name] = {seen.site.rank: seen for seen in found}
        return self._latest[name]

    @cached_property
    def _latest(self) -> dict[str, dict[int, Observation]]:
        return {}

    @cached_property
    def updated(self) -> dict[str, list[Observation]]:
        return self.run.seen(Kind.PARAMETER, self.step)

    @cached_property
    def _updating(self) -> set[Ref]:
        """What this step's parameters were computed from on their own ranks."""
        run = self.run
        written = run.refs(seen for found in self.updated.values() for seen in found)
        return run.ancestors(
            written, through=lambda ref: ref not in run.joint_of and run.site(ref).step == self.step
        )

    def is_final(self, whole: Whole, start: Placed) -> bool:
        """Whether a gradient is the one that counts. With a sharded optimizer, `.grad` is only scratch."""
        if self.run.ranks == 1 or self.run.own_only or self.run.summarised(self.step):
            return True  # nothing is sharded, or no graph could show it
        if start.summed and not whole.seen:
            return False  # a bias that one rank holds for all may be frozen at zero on the others
        plain = [self.run.refs(piece.seen) for piece in whole.pieces if not piece.value.sharded]
        if whole.pieces[0].name in self.updated:
            return not any(map(self._updating.isdisjoint, plain))
        return not any(self.flat or self.run.goes_into_sum(refs) for refs in plain)


def compare_state(start: Start, found: StepResults) -> None:
    for kind in (Kind.GRADIENT, Kind.PARAMETER, Kind.BUFFER):
        _State(start, kind, found).compare()


class _State:
    def __init__(self, start: Start, kind: Kind, found: StepResults) -> None:
        self.runs, self.start, self.kind, self.found = start.runs, start, kind, found
        self.sides = [_Side(run, kind, found.step, bool(start.flat[i])) for i, run in enumerate(self.runs)]
        self.own_only = any(run.own_only for run in self.runs)
        self.pooled = False
        self._skipped: dict[str, list[str]] = {}

    def compare(self) -> None:
        ours, theirs = (side.observed for side in self.sides)
        if not (ours or theirs) or not self._both_have():
            return
        self.pooled = self.kind is not Kind.BUFFER and self._compare_pooled()
        tensors = self._without_a_start() if self.own_only else self.start.tensors
        owners = [{name: key for key, tensor in tensors.items() for name in tensor.names(i)} for i in (0, 1)]
        compared = set()
        for side, owner, flat in zip(self.sides, owners, self.start.flat, strict=True):
            for name, seen in side.observed.items():
                key, example = owner.get(name, name), (side.run, seen[0])
                if key not in compared and name not in flat:
                    compared.add(key)
                    self._compare_one(key, tensors[key] if name in owner else None, example)
        for why, names in self._skipped.items():
            self.found.skipped.append(f"the {self.kind} {listed(names, 3)}: {why}")

        lone = [
            [side.observed[name][0] for name in alone if name in side.observed]
            for side, alone in zip(self.sides, self.start.alone, strict=True)
        ]
        if all(lone):
            self.found.uncompared.append((f"the {self.kind} {lone[1][0].name}", lone[0], lone[1]))

    def _both_have(self) -> bool:
        kind, step = self.kind, self.found.step
        backward = [run.steps[step].backward for run in self.runs]
        if kind is not Kind.BUFFER and backward[0] != backward[1]:
            self.found.skipped.append(f"{kind}s: only run {'ab'[backward[1]]} has a backward pass")
            return False
        if kind is Kind.GRADIENT:
            for run in self.runs:
                if any(gap.reason == GRADIENTS_UNSEEN and gap.site.step <= step for gap in run.unaudited):
                    said = f"gradients: DeepSpeed keeps those of run {run.label} where they cannot be read"
                    self.found.skipped.append(said)
                    return False
        if kind is Kind.PARAMETER and all(backward) and not all(side.observed for side in self.sides):
            # If one run never updates, the verdict says so.
            return all(any(each.updated or each.skipped for each in run.steps) for run in self.runs)
        return True

    def _without_a_start(self) -> dict[str, Tensor]:
        """A trace without shadows has no starting values, so its results go by their names alone."""
        found = {}
        for name in self.sides[0].observed.keys() & self.sides[1].observed.keys():
            ours, theirs = (Pieces.of(side.run, side.observed[name], name) for side in self.sides)
            found[name] = Tensor([fits.as_copies(ours, theirs)])
        return found

    def _compare_pooled(self) -> bool:
        """What the optimizers hold, however they have flattened and divided it."""
        if self.start.pooled is None:
            return False
        for fit, _ in self._moved(self.start.pooled):
            if fit.a.pieces.seen and fit.b.pieces.seen and (found := fit.worst(fits.in_any_order)):
                self._add(_POOLED, found, None, "sums in any order")
                return True
        return False

    def _compare_one(self, name: str, tensor: Tensor | None, example: tuple[Run, Observation]) -> None:
        lacking = []
        for index, side in enumerate(self.sides):
            if not any(each in side.observed for each in (tensor.names(index) if tensor else [name])):
                lacking.append(side)
        if lacking and (self.own_only or any(run.summarised(self.found.step) for run in self.runs)):
            self._skip(name, "only one run kept it")
        elif self.kind is Kind.PARAMETER and any(side.flat for side in lacking):
            self._skip(name, "one run has updated only its optimizer's copy")
            self.found.stale = self.found.stale or example
        elif tensor is None:
            self._skip_unplaced(name, "the other run has no tensor with the same elements", example)
        elif self.kind is Kind.GRADIENT and lacking and _is_derived(tensor):
            self._skip(name, "one run holds that weight quantised or merged")
        else:
            self._measure(name, tensor, example)

    def _measure(self, name: str, tensor: Tensor, example: tuple[Run, Observation]) -> None:
        options = self._moved(tensor)
        best = _best(tensor, [(fit, self._pairs(fit)) for fit, _ in options])
        if best is None:
            self._skip_unplaced(name, "its elements are arranged otherwise in the other run", example)
            return
        if self.kind is Kind.GRADIENT and not best[0].gap.agrees:
            best = _best(tensor, [(fit, self._final_pairs(fit, start)) for fit, start in options])
        why = "one run's .grad is not the gradient that it updates with"
        if best is not None:
            self._add(name, *best)
            return
        self._skip(name, why)
        if not self.pooled and not all(name in side.updated for side in self.sides):
            self.found.unplaced = self.found.unplaced or example

    def _moved(self, tensor: Tensor) -> list[tuple[Fit, Fit]]:
        """Each of its placements with this step's values, and with the starting ones."""
        found = []
        for start in tensor.fits:
            x, y = (side.placed(placed) for side, placed in zip(self.sides, start, strict=True))
            if x and y and (start.sharded or x.wholes[0].numel == y.wholes[0].numel or start.summed):
                found.append((Fit(x, y), start))
        return found

    def _pairs(self, fit: Fit) -> list[tuple[Whole, Whole]]:
        if self.kind is Kind.BUFFER and self.runs[0].ranks != self.runs[1].ranks:
            return fit.pairs[:1]  # DDP overwrites the other ranks' buffers with the first's
        return fit.pairs

    def _final_pairs(self, fit: Fit, start: Fit) -> list[tuple[Whole, Whole]]:
        x, y = (
            [whole for whole in placed.wholes if side.is_final(whole, began)]
            for side, placed, began in zip(self.sides, fit, start, strict=True)
        )
        return paired_ranks(x, y) if x and y else []

    def _add(self, name: str, found: Measured, fit: Fit | None, how: str | None) -> None:
        self.found.results.append(Result.of(self.kind, name, self.found.step, found, fit, how))

    def _skip(self, name: str, why: str) -> None:
        self._skipped.setdefault(why, []).append(name)

    def _skip_unplaced(self, name: str, why: str, example: tuple[Run, Observation]) -> None:
        """In a divided model, what has no counterpart may only lie in a way that was not tried."""
        self._skip(name, why)
        if self.start.divided and not self.pooled:
            self.found.unplaced = self.found.unplaced or example


def _is_derived(tensor: Tensor) -> bool:
    return any(seen.derived for placed in tensor.fits[0] for seen in placed.pieces.seen)


def _best(
    tensor: Tensor, options: list[tuple[Fit, list[tuple[Whole, Whole]]]]
) -> tuple[Measured, Fit, str | None] | None:
    """The first placement under which the runs agree, or else the nearest."""
    found: list[tuple[Measured, Fit, str | None]] = []
    for fit, pairs in options:
        if tensor.ordered and (measured := fits.worst(pairs, fits.in_order)):
            found.append((measured, fit, "concatenation" if fit.sharded else "sum" if fit.summed else None))
    in_order = bool(found)
    if not any(measured.gap.agrees for measured, _, _ in found):
        for fit, pairs in options:
            # The shards of a constant fit in any order, so its gradient's may lie otherwise.
            loose = not in_order or (fit.sharded and not tensor.telling)
            measured = fits.worst(pairs, fits.in_any_order) if loose and not fit.summed else None
            if measured and (measured.gap.agrees or not in_order):
                found.append((measured, fit, "sums in any order"))
    return min(found, key=lambda f: (not f[0].gap.agrees, not f[1].clean, f[0].gap.excess), default=None)

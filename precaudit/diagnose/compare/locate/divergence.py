"""Narrowing a disagreement down to the ops between the last values that match and the first that do not."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from precaudit.diagnose.compare.locate import blame, programs
from precaudit.diagnose.compare.locate.marks import MarkIndex
from precaudit.diagnose.compare.locate.programs import Change
from precaudit.diagnose.compare.match import boundaries, gaps
from precaudit.diagnose.compare.match.alignment import Match
from precaudit.diagnose.compare.match.gaps import Relation
from precaudit.diagnose.compare.match.results import Result, StepResults
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.diagnose.compare.match.start import Start
from precaudit.numerics.formats import FP32
from precaudit.records.graph import Node, Role
from precaudit.records.ops import is_a_launch
from precaudit.records.values import Kind, Observation

_SMALLEST = 1e-6
"""A result counts as at least this much of the largest of its kind."""


@dataclass(frozen=True)
class Side:
    run: Run
    cone: set[Ref]
    """All that the disagreeing results were computed from, back to values that match."""
    suspects: set[Ref]
    """The same for the first value that does not match."""
    sliced: bool = False
    """That value is a slice, which Python may have chosen at any time until an op read it."""

    @property
    def steps(self) -> list[Ref]:
        """The suspects that are mathematics, in the order of execution."""
        return [ref for ref in sorted(self.suspects) if programs.is_step(self.run.node(ref))]

    def before(self, ref: Ref) -> bool:
        """Whether a node ran before the first value that does not match."""
        return ref[0] < self._horizons.get(ref[1], 0)

    @cached_property
    def _horizons(self) -> dict[int, float]:
        last = {rank: key for key, rank in sorted(self.suspects)}
        if not self.sliced:
            return dict(last)
        return {
            rank: min(
                (k for k, node in self.run.traces[rank].nodes.items() if key in node.inputs), default=math.inf
            )
            for rank, key in last.items()
        }

    def having(self, role: Role, refs: Iterable[Ref]) -> list[Ref]:
        return sorted(ref for ref in refs if self.run.node(ref).role is role)


class Divergence:
    """The first step in which the shadows disagree."""

    def __init__(
        self, a: Run, b: Run, start: Start, steps: list[StepResults], step: int, *, masked: bool = True
    ) -> None:
        self.a, self.b, self.start, self.all_steps = a, b, start, steps
        self.steps, self.now = steps[: step + 1], steps[step]
        self.only_parameters = all(result.kind is Kind.PARAMETER for result in self.now.disagreeing)
        self.step, self.alignment = self.now.step, self.now.alignment
        self.diffs = boundaries.diffs(a, b, self.alignment, masked=masked)
        self.first_call = self._first_call()
        """In decoding, the first calls whose outputs disagree. All that follows is a consequence."""
        if call := self.first_call:
            self.diffs = [diff for diff in self.diffs if not _is_later(diff.match, call)]
        self.top = boundaries.top_gradient(self.diffs)
        self.gradient_factor = self._gradient_factor()
        self.scale = self._scale()
        self.first_diff: boundaries.BoundaryDiff | None = None
        self.pooled = [
            *boundaries.unmatched_diffs(a, b, self.alignment),
            *boundaries.regrouped_diffs(a, b, self.alignment, start.modules),
        ]
        self.aside: blame.Aside | None = None
        """Earlier differences that are too small to account for the gap."""
        self.sides = self._narrow()
        if aside := blame.set_aside(a, b, list(self._disagreements()), self.largest_gap()):
            self.aside = aside
            self.sides = self._narrow()
            if any(blame.may_flip(side.run, side.suspects, aside.slack) for side in self.sides):
                self.aside = None
                self.sides = self._narrow()

    def _first_call(self) -> Match | None:
        if not self.alignment.by_token and not any(p.past for parts in self.alignment.parts for p in parts):
            return None
        matches = [result.match for result in self.now.disagreeing if result.match]
        return min(matches, key=lambda match: (match.b[0].call, match.a[0].call), default=None)

    @cached_property
    def _failing(self) -> list[Result]:
        return [r for r in self.now.disagreeing if self.first_call is None or r.match is self.first_call]

    @property
    def slack(self) -> float:
        return self.aside.slack if self.aside else 0.0

    def largest_gap(self) -> float:
        return max(self.pooled_gap(kind)[0] for kind in {result.kind for result in self.now.disagreeing})

    def _disagreements(self) -> Iterator[blame.Apart]:
        found = [(c.name, c.a, c.b, c.gap(self.scale), c.error) for c in self.crossed]
        for result in self._failing:
            found.append((result.name, result.a, result.b, *self._share(result)))
        for name, ours, theirs, gap, error in found:
            if (x := self.a.refs(ours)) and (y := self.b.refs(theirs)):
                yield blame.Apart(name, theirs[0].site, (min(x)[0], min(y)[0]), gap, error)

    def _share(self, result: Result) -> tuple[float, float]:
        """A result's gap and error. A gradient that is truly zero must not make them huge."""
        size = max(result.gap.size, _SMALLEST * self._sizes[result.kind]) or 1.0
        return (result.gap.shadow or 0.0) / size, max(result.gap.errors) / size

    @cached_property
    def _sizes(self) -> dict[Kind, float]:
        return {kind: max((r.gap.size for r in self.now.of_kind(kind)), default=0.0) for kind in Kind}

    def _close(self, diff: boundaries.BoundaryDiff) -> bool:
        """A gap just below the tolerance has not healed, and must not hide where it began."""
        return diff.gap(self.scale) <= max(diff.tolerance / gaps.UNCLEAR, self.slack)

    def pooled_gap(self, kind: Kind | None = None) -> tuple[float, float]:
        """The shadows' relative gap and the larger real error, by default in the first kind to disagree."""
        results = self.now.of_kind(kind or self.now.disagreeing[0].kind)
        size = math.hypot(*(result.gap.size for result in results)) or 1.0
        gap = math.hypot(*(result.gap.shadow or 0 for result in results))
        return gap / size, math.hypot(*(max(result.gap.errors) for result in results)) / size

    def nearest_gap(self) -> tuple[float, float]:
        """The same figures as near to the origin as they were measured."""
        diff = self.first_diff
        return (diff.gap(self.scale), diff.error) if diff else self.pooled_gap()

    def effect(self) -> float:
        """The shadows' relative gap. Where only parameters differ, it is relative to their update."""
        apart = self.now.disagreeing
        if not self.only_parameters:
            return self.nearest_gap()[0]
        moved = math.hypot(*(result.moved(self.a) for result in apart))
        return math.hypot(*(result.gap.shadow or 0 for result in apart)) / moved if moved else math.inf

    def _gradient_factor(self) -> float | None:
        """The one factor by which all of b's gradients exceed a's, if there is one."""
        gradients = self.now.of_kind(Kind.GRADIENT)
        if all(result.gap.agrees for result in gradients):
            return None
        x, y = max(gradients, key=lambda result: result.gap.size).vectors
        factor = gaps.factor(x.true, y.true)
        fits = (
            gaps.norm(factor * r.vectors[0].true - r.vectors[1].true)
            <= 4 * r.gap.tolerance * max(1, abs(factor))
            for r in gradients
        )
        return factor if math.isfinite(factor) and factor and all(fits) else None

    def _scale(self) -> float:
        """How much larger b's gradients are by design, until ranks average and scalers unscale them."""
        fitted = boundaries.uniform_scale(self.top) if self.top and self.gradient_factor is None else None
        scales = [(run.steps[self.step].loss_scale or 1) * run.ranks for run in (self.a, self.b)]
        return fitted or scales[1] / scales[0]

    def _agreeing(self) -> Iterator[tuple[list[Observation], list[Observation]]]:
        ours, theirs = self.a.seen(Kind.START), self.b.seen(Kind.START)
        yield from (
            (ours[n], theirs[n]) for n, relation in self.start.relations.items() if relation is Relation.SAME
        )
        for step in self.steps:
            yield from ((result.a, result.b) for result in step.results if result.gap.agrees)
        yield from (
            (r.a, r.b) for r in self.now.disagreeing if self.aside and self._share(r)[0] <= self.slack
        )
        yield from ((c.a, c.b) for c in self.diffs if self._close(c))

    def _matched_inputs(self) -> Iterator[tuple[list[Observation], list[Observation]]]:
        for step in self.steps:
            for match in step.alignment.matches:
                for _, ours, theirs in match.observations(Kind.INPUT):
                    by_rows = (
                        match.by_rows and ours[0].value.shadow_rows is not None and ours[0] in match.a[0].data
                    )
                    if by_rows or all(gaps.relation([x], [y]) is Relation.SAME for x in ours for y in theirs):
                        yield ours, theirs

    def _partly_agreeing(self, index: int) -> Iterator[Observation]:
        """A full pass may agree at the positions of one call, and not at others, or have further ones."""
        for diff in self.diffs:
            if diff.match.at and not self._close(diff):
                yield from (diff.a, diff.b)[index]
        for part in () if self.first_call else self.alignment.partly[index]:
            yield from chain(*part.seen[Kind.BOUNDARY].values(), *part.seen[Kind.OUTPUT].values())

    def _narrow(self) -> tuple[Side, Side]:
        runs = self.a, self.b
        agreeing, inputs = list(self._agreeing()), list(self._matched_inputs())
        results = [r for r in self._failing if not self.aside or self._share(r)[0] > self.slack]
        differing = [(r.a, r.b) for r in results]
        matched, cones = [], []
        for i, run in enumerate(runs):
            whole = (seen for pair in agreeing for seen in pair[i] if covers(run, seen))
            matched.append({*run.refs(whole), *run.refs(seen for pair in inputs for seen in pair[i])})
            matched[i].difference_update(run.refs(self._partly_agreeing(i)))
            cones.append(run.ancestors(run.refs(seen for pair in differing for seen in pair[i]), matched[i]))
        self.matched = matched
        # A boundary that differs but feeds no disagreeing result, or whose difference heals, is no origin.
        unlike = (c for c in (*self.diffs, *self.pooled) if not self._close(c))
        self.crossed = crossed = [c for c in unlike if self._feeds(c, cones)]
        if self.alignment.regrouped and crossed:
            # A buffer that counts calls differs for the division of the batch alone.
            differing = [(r.a, r.b) for r in results if r.kind is not Kind.BUFFER]
        candidates = [*((c.a, c.b) for c in crossed), *differing]
        first = min(
            candidates,
            key=lambda pair: (not pair[1], min(self.b.refs(pair[1]) or self.a.refs(pair[0]), default=(0, 0))),
        )
        self.first_diff = next((c for c in crossed if c.a is first[0]), None)
        sides = []
        for i, run in enumerate(runs):
            alike = (
                seen for c in self.pooled if self._close(c) for seen in (c.a, c.b)[i] if covers(run, seen)
            )
            stop = matched[i].union(run.refs(alike))
            sliced = not all(covers(run, seen) for seen in first[i])
            sides.append(Side(run, cones[i], run.ancestors(run.refs(first[i]), stop), sliced))
        return sides[0], sides[1]

    def _feeds(self, diff: boundaries.BoundaryDiff, cones: list[set[Ref]]) -> bool:
        runs, refs = (self.a, self.b), (self.a.refs(diff.a), self.b.refs(diff.b))
        inside = [not cone.isdisjoint(found) for cone, found in zip(cones, refs, strict=True)]
        if inside[0] == inside[1] or diff.match.at:
            return all(inside)
        # One module returns a value that matched earlier, and the other does more to it: an op is missing.
        index = inside.index(True)
        op = runs[index].ops.get(refs[index][0])
        used = any(not set(refs[1 - index]).isdisjoint(runs[1 - index].inputs(r)) for r in cones[1 - index])
        return used and op is not None and not self._marks[runs[1 - index]].twins(op, self.slack)

    @cached_property
    def _marks(self) -> dict[Run, MarkIndex]:
        return {
            run: MarkIndex(op for op in run.ops.values() if op.site.step == self.step)
            for run in (self.a, self.b)
        }

    def _elsewhere(self, change: Change) -> bool:
        """Whether the run without this op among its suspects computes the same, for another result."""
        run, other, ref = (self.a, self.b, change.a) if change.a else (self.b, self.a, change.b)
        op = run.ops.get(ref) if ref and not change.arguments else None
        twins = self._marks[other].twins(op, self.slack) if op else []
        suspects = self.sides[other is self.b].suspects
        return any(
            op and twin.site.op == op.site.op and (twin.node, twin.site.rank) not in suspects
            for twin in twins
        )

    @cached_property
    def unconfirmed(self) -> tuple[set[Ref], set[Ref]]:
        """The suspects without those whose shadow, or a later one's, turns up in the other run."""
        found = []
        for side, other in (self.sides, self.sides[::-1]):
            index = self._marks[other.run]
            ops = side.run.ops
            same = {
                ref
                for ref in side.suspects
                if ref in ops and ops[ref].norm and index.twins(ops[ref], self.slack)
            }
            last = {max(ref for ref in side.suspects if ref[1] == rank) for _, rank in side.suspects}
            found.append(side.run.ancestors(last - same, same | (side.run.ancestors(last) - side.suspects)))
        return found[0], found[1]

    @cached_property
    def changes(self) -> list[Change]:
        """How the suspects' programs differ, apart from what dividing the batch accounts for."""
        counted = self.alignment.counts[0] == self.alignment.counts[1] and self.a.ranks == self.b.ranks
        for ours, theirs in (self.unconfirmed, (side.suspects for side in self.sides)):
            if not counted:
                ours, theirs = programs.without_means(self.a, ours), programs.without_means(self.b, theirs)
            found = programs.changes(self.a, ours, self.b, theirs, counted=counted)
            found = [change for change in found if not (self.expected(change) or self._elsewhere(change))]
            if found:
                return self._launches_first([c for c in found if not self._too_small(c)] or found)
        return []

    def _launches_first(self, changes: list[Change]) -> list[Change]:
        """A Triton kernel stands for many ops. Beside one, two sums on other lines are paired by chance."""
        settings, launches, others = [], [], []
        for change in changes:
            sides = [(run, ref) for run, ref in ((self.a, change.a), (self.b, change.b)) if ref]
            run, ref = sides[0]
            if change.arguments and len({run.site(ref).place for run, ref in sides}) == 1:
                settings.append(change)
            elif is_a_launch(run.site(ref).op) and run.inputs(ref):
                launches.append((run.site(ref), change))
            else:
                others.append(change)
        if not launches:
            return changes
        # A forward kernel that also feeds a result on which the runs agree is less likely than its backward.
        apart = {id(result) for result in self.now.disagreeing}
        agreeing = [result for result in self.now.results if id(result) not in apart]
        cleared = set()  # by site, since one launch has several results
        for index, run in enumerate((self.a, self.b)):
            refs = run.refs(seen for result in agreeing for seen in (result.a, result.b)[index])
            cleared |= {run.site(ref) for ref in run.ancestors(refs)}
        launches.sort(key=lambda item: item[0] in cleared)
        return [*settings, *(change for _, change in launches), *others]

    def _too_small(self, change: Change) -> bool:
        """Whether its arguments differ only as rounding makes them, which is far less than the gap."""
        apart = programs.arguments_apart([change])
        if not change.arguments or apart > FP32.eps:
            return False
        gap, error = self.nearest_gap()
        return blame.exceeds(gap, apart, error / FP32.unit_roundoff)

    @cached_property
    def rewritten(self) -> bool:
        """Whether the suspects are written so differently that most of their changes must be harmless."""
        files = [{side.run.site(ref).file for ref in side.steps} for side in self.sides]
        ours, theirs = (sum(bool((change.a, change.b)[i]) for change in self.changes) for i in (0, 1))
        two_models = self.start.ported or (bool(self.start.relations) and files[0].isdisjoint(files[1]))
        return two_models and min(ours, theirs) > 0 and max(ours, theirs) > 1

    @property
    def changed(self) -> list[Node]:
        """The nodes of both runs that are part of a change."""
        return [run.node(ref) for c in self.changes for run, ref in ((self.a, c.a), (self.b, c.b)) if ref]

    @property
    def other_arguments(self) -> bool:
        return bool(self.changes and self.changes[0].arguments) and not self.rewritten

    def can_tie(self, run: Run, ref: Ref) -> bool:
        """Whether another choice among this op's ties would excuse a gap."""
        return True

    def expected(self, change: Change) -> bool:
        """Whether the change is the division by the number of parts, or the adding up of their gradients."""
        parts = {
            n
            for run, calls in zip((self.a, self.b), self.alignment.counts, strict=True)
            for n in (run.ranks, calls, calls / run.ranks)
            if n
        }
        if parts <= {1}:
            return False
        for run, ref in ((self.a, change.a), (self.b, change.b)):
            if ref is not None:
                node = run.node(ref)
                name, other = programs.op_name(node), dict(node.arguments).get("other")
                averaging = name in ("div", "mul") and any(other in (n, 1 / n) for n in parts)
                gathering = node.site.op.startswith("c10d.") or (
                    name == "add" and node.site.phase == "backward"
                )
                if not (averaging or gathering or node.role is Role.MOVE):
                    return False
        return True


def _is_later(match: Match, other: Match) -> bool:
    return match.a[0].call > other.a[0].call or match.b[0].call > other.b[0].call


def covers(run: Run, seen: Observation) -> bool:
    """Whether the observed tensor is all that its node wrote, and not a slice of it."""
    refs = run.refs([seen])
    whole = seen.kind not in (Kind.BOUNDARY, Kind.BOUNDARY_GRADIENT, Kind.WATCHED, Kind.OUTPUT)
    return bool(refs) and (whole or math.prod(run.node(refs[0]).shape) <= seen.value.numel)

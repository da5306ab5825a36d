"""Narrowing a disagreement down to the ops between the last values that match and the first that do not."""

import copy
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from precaudit.diagnose.compare.locate import blame, programs, twins
from precaudit.diagnose.compare.locate.marks import MarkIndex
from precaudit.diagnose.compare.locate.programs import Change
from precaudit.diagnose.compare.match import boundaries, gaps
from precaudit.diagnose.compare.match.alignment import Match
from precaudit.diagnose.compare.match.boundaries import BoundaryDiff
from precaudit.diagnose.compare.match.gaps import Relation
from precaudit.diagnose.compare.match.results import Result, StepResults
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.diagnose.compare.match.start import Start
from precaudit.numerics.formats import FP32
from precaudit.records.graph import Node, Role
from precaudit.records.ops import Phase, is_a_launch
from precaudit.records.values import Kind, Observation

_SMALLEST = 1e-6
"""A result counts as at least this much of the largest of its kind. Below that, fp32 sums that make the
largest cannot tell it from zero."""
SAME_FACTOR = 1e-9
"""Factors fitted to shadows are good to about 1e-13, and ratios of counts lie much further apart."""
_LARGEST_COUNT = 1e4
"""One over a larger number is more likely an epsilon than a mean's divisor."""

Pair = tuple[list[Observation], list[Observation]]


@dataclass(frozen=True)
class Side:
    run: Run
    cone: set[Ref]
    """All that the disagreeing results were computed from, back to values that match."""
    suspects: set[Ref]
    """The same for the first value that does not match."""
    ends: set[Ref]
    """The nodes that wrote that value."""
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

    def __init__(self, start: Start, steps: list[StepResults], step: int, *, masked: bool = True) -> None:
        self.a, self.b = a, b = start.runs
        self.start, self.all_steps = start, steps
        self.steps, self.now = steps[: step + 1], steps[step]
        self.only_parameters = all(result.kind is Kind.PARAMETER for result in self.now.disagreeing)
        self.step, self.alignment = self.now.step, self.now.alignment
        self.divided = start.divided
        self.gradient_factor = self._gradient_factor()
        self.scale = self._scale_by_design()
        """How much larger b's gradients are, until ranks average and scalers unscale them."""
        self.diffs = boundaries.searched(start, self.alignment, self.scale, masked=masked)
        self.first_call = self._first_call()
        """In decoding, the first calls whose outputs disagree. All that follows is a consequence."""
        if call := self.first_call:
            self.diffs = [diff for diff in self.diffs if not _is_later(diff.match, call)]
        self.top = None if self.divided else boundaries.top_gradient(self.diffs)
        if self.top and self.gradient_factor is None:
            self.scale = boundaries.uniform_scale(self.top) or self.scale
        self.first_diff: BoundaryDiff | None = None
        """The first boundary that differs on the way to a result."""
        self.aside: blame.Aside | None = None
        """Earlier differences that are too small to account for the gap."""
        self._healed_nodes: dict[tuple[int, bool], set[Ref]] = {}
        self.sides = self._narrow()
        if self.divided:
            # A stage's own <in> and <out> have the whole model's names, and others beside them that agree.
            self.diffs = [
                d for d in self.diffs if self._close(d) or not self.matched[1].issuperset(b.refs(d.b))
            ]
        elif aside := blame.set_aside(a, b, list(self._disagreements()), self.largest_gap()):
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

    def _close(self, diff: BoundaryDiff) -> bool:
        """A gap just below the tolerance has not healed, and must not hide where it began."""
        return not diff.misfit and diff.gap(self.scale) <= max(diff.tolerance / gaps.UNCLEAR, self.slack)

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
        return factor if all(gaps.is_scaled(*r.vectors, factor, r.gap) for r in gradients) else None

    def _scale_by_design(self) -> float:
        if not self.divided:
            scales = [(run.steps[self.step].loss_scale or 1) * run.ranks for run in (self.a, self.b)]
            return scales[1] / scales[0]
        # Which ranks and micro-batches are averaged is not known, so the gradients have to show it.
        entry = boundaries.entry_scale(self.alignment) or 1.0
        if self.gradient_factor is None or math.isclose(entry, 1, rel_tol=SAME_FACTOR):
            return entry
        return entry / self.gradient_factor

    def _agreeing(self) -> Iterator[Pair]:
        yield from self.start.same()
        for step in self.steps:
            yield from ((result.a, result.b) for result in step.results if result.gap.agrees)
        yield from (
            (r.a, r.b) for r in self.now.disagreeing if self.aside and self._share(r)[0] <= self.slack
        )
        yield from ((c.a, c.b) for c in self.diffs if c.ordered and self._close(c))

    def _matched_inputs(self) -> Iterator[Pair]:
        for step in self.steps:
            for argument in step.alignment.arguments:
                if argument.relation in (Relation.SAME, Relation.REARRANGED):
                    yield argument.pieces[0].seen, argument.pieces[1].seen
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
            # Equal norms narrow the suspects, but they must not hide an input that differs.
            alike = (diff for diff in self.diffs if not diff.ordered and self._close(diff))
            matched[i].update(run.refs(s for diff in alike for s in (diff.a, diff.b)[i] if covers(run, s)))
        self.matched = matched
        # A boundary that differs but feeds no disagreeing result, or whose difference heals, is no origin.
        self.crossed = [diff for diff in self.diffs if not self._close(diff) and self._feeds(diff, cones)]
        if self.alignment.regrouped and self.crossed:
            # A buffer that counts calls differs for the division of the batch alone.
            results = [result for result in results if result.kind is not Kind.BUFFER]
        candidates: list[BoundaryDiff | Result] = [*self.crossed, *results]
        self.first = first = min(candidates, key=self._when)
        self.first_diff = first if isinstance(first, BoundaryDiff) else None
        sides = []
        for i, run in enumerate(runs):
            seen = (first.a, first.b)[i]
            ends, sliced = set(run.refs(seen)), not all(covers(run, each) for each in seen)
            sides.append(Side(run, cones[i], run.ancestors(ends, matched[i]), ends, sliced))
        return sides[0], sides[1]

    def _when(self, value: BoundaryDiff | Result) -> tuple[object, ...]:
        """Sorts by when a value was computed. One that b lacks comes last."""
        run, seen = (self.b, value.b) if value.b else (self.a, value.a)
        if not self.divided:
            return not value.b, min(run.refs(seen), default=(0, 0))
        # Keys order the nodes of one rank only, and stages work on several micro-batches at once.
        if isinstance(value, BoundaryDiff):
            return 0, self.diffs.index(value)
        return 1, list(Kind).index(value.kind), not value.b, min(map(run.order, run.refs(seen)), default=())

    def _healed(self, index: int, *, backward: bool) -> set[Ref]:
        """All that placed boundaries which agree were computed from, in one direction of this step.

        Among those, one that seems to differ is only in a layout that was not tried.
        """
        run = (self.a, self.b)[index]

        def is_in_this_pass(ref: Ref) -> bool:
            site = run.site(ref)
            return site.step == self.step and (site.phase is Phase.BACKWARD) == backward

        if (index, backward) not in self._healed_nodes:
            placed = (diff for diff in self.diffs if diff.match.in_pieces and diff.backward == backward)
            seen = (
                s for diff in placed if self._close(diff) for s in (diff.a, diff.b)[index] if covers(run, s)
            )
            self._healed_nodes[index, backward] = run.ancestors(run.refs(seen), through=is_in_this_pass)
        return self._healed_nodes[index, backward]

    def _feeds(self, diff: BoundaryDiff, cones: list[set[Ref]]) -> bool:
        runs, refs = (self.a, self.b), (self.a.refs(diff.a), self.b.refs(diff.b))
        inside = [not cone.isdisjoint(found) for cone, found in zip(cones, refs, strict=True)]
        if diff.match.in_pieces:
            return inside[1] and not self._healed(1, backward=diff.backward).issuperset(refs[1])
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
        for index, side in enumerate(self.sides):
            same = self._confirmed(index)
            # The value that differs may have a twin's norm, in another order.
            open_ = (side.suspects - same) | (side.ends if self.divided and side.ends <= same else set())
            found.append(side.run.ancestors(side.ends, through=open_.__contains__) & open_)
        return found[0], found[1]

    def _confirmed(self, index: int) -> set[Ref]:
        side, other = self.sides[index], self.sides[1 - index]
        if self.divided:  # marks are taken of other pieces, so only their totals can be compared
            scale = self.scale ** (1 if index else -1)
            same = twins.confirmed(side.run, side.suspects, other.run, other.suspects, scale)
            return same | self._healed(index, backward=False) | self._healed(index, backward=True)
        marks, ops = self._marks[other.run], side.run.ops
        same = {
            ref for ref in side.suspects if ref in ops and ops[ref].norm and marks.twins(ops[ref], self.slack)
        }
        if self.first_diff and self.first_diff.match.at:
            # Calls that share only some tokens have no twins, but one value may cross two boundaries.
            close = (diff for diff in self.diffs if diff.match is self.first_diff.match and self._close(diff))
            same.update(
                side.run.refs(s for diff in close for s in (diff.a, diff.b)[index] if covers(side.run, s))
            )
        return same

    def widened(self) -> "Divergence":
        """The same, with everything behind the results as suspects, in case a boundary has misled."""
        wide = copy.copy(self)
        for name in ("unconfirmed", "changes"):
            vars(wide).pop(name, None)
        wide.first_diff = None
        sides = []
        for index, side in enumerate(self.sides):
            ends = side.run.refs(seen for result in self._failing for seen in (result.a, result.b)[index])
            sides.append(Side(side.run, side.cone, side.cone, set(ends)))
        wide.sides = sides[0], sides[1]
        return wide

    @cached_property
    def changes(self) -> list[Change]:
        """How the suspects' programs differ, apart from what dividing the batch or the model accounts for."""
        if self.divided:  # slices, copies and collectives are what dividing it is made of
            x, y = (
                _local_arithmetic(s.run, refs) for s, refs in zip(self.sides, self.unconfirmed, strict=True)
            )
            found = programs.changes(self.a, x, self.b, y, counted=False)
            return [change for change in found if not self._only_in_sizes(change)]
        found = self._changes_among(*self.unconfirmed) or self.changes_of_all_suspects
        return self._launches_first([change for change in found if not self._too_small(change)] or found)

    @cached_property
    def changes_of_all_suspects(self) -> list[Change]:
        return self._changes_among(self.sides[0].suspects, self.sides[1].suspects)

    def _changes_among(self, ours: set[Ref], theirs: set[Ref]) -> list[Change]:
        counted = self.alignment.counts[0] == self.alignment.counts[1] and self.a.ranks == self.b.ranks
        if not counted:
            ours, theirs = programs.without_means(self.a, ours), programs.without_means(self.b, theirs)
        found = programs.changes(self.a, ours, self.b, theirs, counted=counted)
        return [change for change in found if not (self.expected(change) or self._elsewhere(change))]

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
        if self.divided:
            return False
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
        # Sorting tokens by their expert's number ties them by design, and each rank sorts other tokens.
        return not self.divided or any("float" in run.node(earlier).dtype for earlier in run.inputs(ref))

    def _only_in_sizes(self, change: Change) -> bool:
        """Sizes, counts and axes change with the layout, and one op may serve two purposes."""
        if not change.arguments or not change.a or not change.b:
            return False
        if self.a.site(change.a).phase is not self.b.site(change.b).phase:
            return True
        return all(_may_be_sizes(x, y) for _, x, y in change.arguments)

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


def is_arithmetic(run: Run, ref: Ref) -> bool:
    node = run.node(ref)
    return node.role is Role.COMPUTE and "float" in node.dtype and bool(node.inputs)


def _local_arithmetic(run: Run, refs: set[Ref]) -> list[Ref]:
    return [ref for ref in refs if is_arithmetic(run, ref) and not run.site(ref).op.startswith("c10d.")]


def _may_be_sizes(x: object, y: object) -> bool:
    """Whether two arguments may be counts, one over counts, or axes."""
    if isinstance(x, bool) or isinstance(y, bool):
        return False
    if isinstance(x, str) and isinstance(y, str) and not x.startswith("["):
        return False
    if not isinstance(x, float) or not isinstance(y, float):
        return True
    return all(abs(n) > 1 / _LARGEST_COUNT and (n.is_integer() or (1 / n).is_integer()) for n in (x, y))


def _is_later(match: Match, other: Match) -> bool:
    return match.a[0].call > other.a[0].call or match.b[0].call > other.b[0].call


def covers(run: Run, seen: Observation) -> bool:
    """Whether the observed tensor is all that its node wrote, and not a slice of it."""
    refs = run.refs([seen])
    whole = seen.kind not in (Kind.BOUNDARY, Kind.BOUNDARY_GRADIENT, Kind.WATCHED, Kind.OUTPUT)
    return bool(refs) and (whole or math.prod(run.node(refs[0]).shape) <= seen.value.numel)

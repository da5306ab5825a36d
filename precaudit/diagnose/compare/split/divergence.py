"""Narrowing a disagreement between layouts down to a few ops, on whichever ranks they ran."""

import copy
import math
from collections.abc import Iterator
from functools import cached_property

from precaudit.diagnose.compare.locate import programs
from precaudit.diagnose.compare.locate.divergence import Divergence, Side, covers
from precaudit.diagnose.compare.locate.programs import Change
from precaudit.diagnose.compare.match.gaps import Relation
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.diagnose.compare.match.start import Start
from precaudit.diagnose.compare.split import twins
from precaudit.diagnose.compare.split.crossings import Crossing, Standing
from precaudit.diagnose.compare.split.steps import Step
from precaudit.diagnose.compare.split.tensors import Tensors
from precaudit.records.graph import Role
from precaudit.records.ops import Phase
from precaudit.records.values import Kind, Observation

Pair = tuple[list[Observation], list[Observation]]


class SplitDivergence(Divergence):
    first: Crossing | None
    """The first boundary that differs on the way to a result."""

    def __init__(self, tensors: Tensors, steps: list[Step], step: int) -> None:
        self.tensors, self.split_steps, self.here = tensors, steps[: step + 1], steps[step]
        self.runs = [calls.layout.run for calls in self.here.calls]
        self.a, self.b = self.runs
        self.start, self.all_steps = Start(), [each.found for each in steps]
        self.steps, self.now = self.all_steps[: step + 1], self.here.found
        self.only_parameters = all(result.kind is Kind.PARAMETER for result in self.now.disagreeing)
        self.step, self.alignment = step, self.now.alignment
        self.first_call = self.top = self.aside = None
        self.pooled = []
        self.gradient_factor = self._gradient_factor()
        self.scale = self._scale()
        self.crossings = self.here.in_order([*self.here.forward, *self.here.backward(self.scale)])
        self.sides = self._narrow()
        # A stage's own <in> and <out> have the whole model's names, and others beside them that agree.
        self.diffs = [c for c in self.crossings if self._agrees(c) or not self._is_known(c)]

    def _scale(self) -> float:
        """How much larger b's gradients are by design, until ranks and micro-batches are averaged."""
        entry = self.here.entry_scale or 1.0
        if self.gradient_factor is None or math.isclose(entry, 1, rel_tol=1e-9):
            return entry
        return entry / self.gradient_factor

    def _agrees(self, crossing: Crossing) -> bool:
        return crossing.standing is Standing.AGREES or (
            crossing.standing is Standing.UNORDERED and not self._reorders(crossing)
        )

    def _reorders(self, crossing: Crossing) -> bool:
        """Whether a module got its values in order and has its weights in order, but does not return so."""
        module, _, end = crossing.name.rpartition(".")
        given = "<out>" if crossing.backward else "<in>"
        key = crossing.key._replace(name=crossing.name.removesuffix(end) + given)
        inside = f"{module}." if module else ""
        fused = any(not t.ordered and name.startswith(inside) for name, t in self.tensors.placed.items())
        return bool(crossing.options) and not fused and (key, crossing.backward) in self._in_order

    @cached_property
    def _in_order(self) -> set[tuple[object, bool]]:
        return {(c.key, c.backward) for c in self.crossings if c.standing is Standing.AGREES}

    def _is_known(self, crossing: Crossing) -> bool:
        return self.matched[1].issuperset(self.b.refs(crossing.b))

    def _same(self) -> Iterator[Pair]:
        for tensor in self.tensors.placed.values():
            yield tensor.fits[0].a.pieces.seen, tensor.fits[0].b.pieces.seen
        if pooled := self.tensors.pooled:
            yield [s for _, p in pooled[0] for s in p.seen], [s for _, p in pooled[1] for s in p.seen]
        for step in self.split_steps:
            yield from ((result.a, result.b) for result in step.found.results if result.gap.agrees)
            for argument in step.arguments:
                if argument.relation in (Relation.SAME, Relation.REARRANGED):
                    yield argument.pieces[0].seen, argument.pieces[1].seen
        yield from ((c.a, c.b) for c in self.crossings if c.standing is Standing.AGREES)

    def _narrow(self) -> tuple[Side, Side]:
        same, failing = list(self._same()), self.now.disagreeing
        self.matched, cones = [], []
        for i, run in enumerate(self.runs):
            apart = set(run.refs(seen for result in failing for seen in (result.a, result.b)[i]))
            whole = (seen for pair in same for seen in pair[i] if covers(run, seen))
            stop = set(run.refs(whole)) - apart
            cones.append(run.ancestors(apart, stop))
            # Equal norms narrow the suspects, but they must not hide an input that differs.
            alike = (s for c in self.crossings if self._agrees(c) for s in (c.a, c.b)[i] if covers(run, s))
            self.matched.append(stop | set(run.refs(alike)) - apart)
        crossed = []
        for crossing in (c for c in self.crossings if not self._agrees(c)):
            refs = self.b.refs(crossing.b)
            if not cones[1].isdisjoint(refs) and not self.healed(1, crossing.backward).issuperset(refs):
                crossed.append(crossing)
        self.first = crossed[0] if crossed else None
        self.first_diff = self.first
        self.first_result = min(failing, key=lambda r: (list(Kind).index(r.kind), self._when(r.b)))
        first = self.first or self.first_result
        self._apart = first.a, first.b
        x, y = (
            Side(run, cones[i], run.ancestors(run.refs(self._apart[i]), self.matched[i]))
            for i, run in enumerate(self.runs)
        )
        return x, y

    def _when(self, seen: list[Observation]) -> tuple[float, ...]:
        return min(map(self.runs[1].order, self.b.refs(seen)), default=(math.inf,))

    @cached_property
    def _healed(self) -> dict[tuple[int, bool], set[Ref]]:
        return {}

    def healed(self, index: int, backward: bool) -> set[Ref]:
        """All that boundaries which agree were computed from, in one direction of this step."""
        if (index, backward) not in self._healed:
            run = self.runs[index]
            agreeing = (c for c in self.crossings if c.backward == backward and self._agrees(c))
            self._healed[index, backward] = run.ancestors(
                run.refs(seen for c in agreeing for seen in (c.a, c.b)[index] if covers(run, seen)),
                through=lambda ref: (
                    (site := run.site(ref)).step == self.step and (site.phase is Phase.BACKWARD) == backward
                ),
            )
        return self._healed[index, backward]

    def widened(self) -> "SplitDivergence":
        """The same, with everything behind the results as suspects, in case a boundary has misled."""
        wide = copy.copy(self)
        for name in ("unconfirmed", "changes"):
            vars(wide).pop(name, None)
        wide.first = wide.first_diff = None
        failing = self.now.disagreeing
        wide._apart = [s for r in failing for s in r.a], [s for r in failing for s in r.b]
        ours, theirs = (Side(side.run, side.cone, side.cone) for side in self.sides)
        wide.sides = ours, theirs
        return wide

    @cached_property
    def unconfirmed(self) -> tuple[set[Ref], set[Ref]]:
        """The suspects without those whose value, or a later one's, turns up in the other run."""
        return self._unconfirmed(0), self._unconfirmed(1)

    def _unconfirmed(self, index: int) -> set[Ref]:
        side, run = self.sides[index], self.runs[index]
        layouts = [calls.layout for calls in self.here.calls]
        same = twins.confirmed(self.sides, layouts, index, self.scale ** (1 if index else -1))
        same |= self.healed(index, False) | self.healed(index, True)
        last = set(side.run.refs(self._apart[index]))
        # The value that differs may have a twin's norm, in another order.
        open_ = (side.suspects - same) | (last if last <= same else set())
        return run.ancestors(last, through=open_.__contains__) & open_

    @cached_property
    def changes(self) -> list[Change]:
        """The floating-point arithmetic that only one run has, or that has other settings."""
        ours, theirs = (
            [ref for ref in refs if is_arithmetic(run, ref) and not run.site(ref).op.startswith("c10d.")]
            for run, refs in zip((self.a, self.b), self.unconfirmed, strict=True)
        )
        found = programs.changes(self.a, ours, self.b, theirs, counted=False)
        return [change for change in found if not self.expected(change)]

    def expected(self, change: Change) -> bool:
        """Sizes, counts and axes change with the layout, and one op may serve two purposes."""
        if not change.arguments or not change.a or not change.b:
            return False
        if self.a.site(change.a).phase is not self.b.site(change.b).phase:
            return True
        return all(_may_be_sizes(x, y) for _, x, y in change.arguments)

    @cached_property
    def rewritten(self) -> bool:
        return False

    def can_tie(self, run: Run, ref: Ref) -> bool:
        """Sorting tokens by their expert's number ties them by design, and each rank sorts other tokens."""
        return any("float" in run.node(earlier).dtype for earlier in run.inputs(ref))


def is_arithmetic(run: Run, ref: Ref) -> bool:
    node = run.node(ref)
    return node.role is Role.COMPUTE and "float" in node.dtype and bool(node.inputs)


def _may_be_sizes(x: object, y: object) -> bool:
    """Whether two arguments may be counts, one over counts, or axes. An epsilon is too small for that."""
    if isinstance(x, bool) or isinstance(y, bool):
        return False
    if isinstance(x, str) and isinstance(y, str) and not x.startswith("["):
        return False
    if not isinstance(x, float) or not isinstance(y, float):
        return True
    return all(
        value and (value.is_integer() or (1 / value).is_integer()) and abs(value) > 1e-4 for value in (x, y)
    )

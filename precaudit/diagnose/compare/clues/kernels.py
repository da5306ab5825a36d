"""The outer terms: whether each run computed its program, on the way to the results that differ."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.clues.clue import Clue
from precaudit.diagnose.compare.match.results import Result, pooled
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.diagnose.compare.outcome import Origin
from precaudit.diagnose.faults import Fault, faults
from precaudit.diagnose.findings import findings
from precaudit.diagnose.findings.kernels import describe
from precaudit.diagnose.jumps import CLEAR_JUMP
from precaudit.numerics.formats import FP64, find_format
from precaudit.records.graph import Node, Role, Taint
from precaudit.records.ops import (
    COMPILED_GRAPH,
    CUSTOMARY_MASK,
    DRAWN_FROM,
    KINKED,
    OTHER_PATH,
    RAN_EAGERLY,
    UNKNOWN_TORCH,
    Phase,
)
from precaudit.records.soundness import is_wrong_in_small_elements, working_format

_USUAL = 64
"""A healthy run's error is at most this many unit roundoffs of its narrowest format, or times the other's.
It takes 4,096 roundings of random sign to reach it."""
_ALIKE = 4
"""Errors of one origin are within this factor. Each is from a sample, which is good to a factor of 2."""
_SHOWN, _NEGLIGIBLE = 30, 1000
"""A fault's error shrinks as it is mixed with sound terms: by 30 in a sum of about 1,000. It is blamed if the
run's error is no smaller than that, and cleared below a thousandth. In between, the verdict is left open."""


@dataclass(frozen=True)
class Way:
    """All that one run computed on the way to the results that differ."""

    run: Run
    cone: set[Ref]
    error: float
    """The largest relative error among those results, against the run's own shadow."""
    roundoff: float
    faults: dict[Ref, Fault]
    ends: set[Ref]
    """The ops that wrote those results."""

    @classmethod
    def to(cls, run: Run, index: int, results: list[Result], cone: set[Ref]) -> "Way":
        # A summarised step has lost its graph, so any of its ops may lie on the way.
        cone = cone | {ref for ref, node in run.nodes() if run.summarised(node.site.step)}
        found = {(key, rank): f for rank, trace in run.traces.items() for key, f in faults(trace).items()}
        formats = {working_format(run.ops[ref]) for ref in cone if ref in run.ops}
        differing = (result for result in results if not result.gap.identical)
        return cls(
            run,
            cone,
            pooled(results, lambda result: result.error(index)),
            max((fmt.unit_roundoff for fmt in formats), default=FP64.unit_roundoff),
            {ref: found[ref] for ref in sorted(found.keys() & cone)},
            set(run.refs(seen for result in differing for seen in (result.a, result.b)[index])),
        )

    @property
    def unusual(self) -> bool:
        return self.error > _USUAL * self.roundoff

    def shows(self, ref: Ref) -> bool:
        """Whether this fault is much of the run's error, or of one result's, however small that result is."""
        fault = self.faults[ref]
        total = fault.op.total if fault.op else None
        if ref in self.ends and total is not None and total.rel <= _ALIKE * fault.error:
            return True
        return self.unusual or _SHOWN * self.error >= min(fault.error, 1)


class OuterTerms:
    def __init__(self, a: Run, b: Run, results: list[Result], cones: tuple[set[Ref], set[Ref]]) -> None:
        """`cones` hold the ancestors of those `results` that differ."""
        self.results, self.gap = results, pooled(results, lambda result: result.gap.real or 0.0)
        ours, theirs = Way.to(a, 0, results, cones[0]), Way.to(b, 1, results, cones[1])
        self.ways = (theirs, ours), (ours, theirs)

    def wrong_kernel(self) -> tuple[Run, Ref, Fault] | None:
        """The first fault that accounts for the gap."""
        found = [
            (way.run, ref, fault)
            for way, ref, fault in self._unshared()
            if fault.certain and way.shows(ref)
            if not self._may_cancel_in_both(way, fault)
        ]
        return min(found, key=lambda item: item[2].site.step, default=None)

    def _may_cancel_in_both(self, way: Way, fault: Fault) -> bool:
        """A twin holds a formula's cancellation against the kernel. Written as ops, each of them is sound."""
        other = next(other for ours, other in self.ways if ours is way)
        has_a_twin = fault.op is not None and bool(fault.op.source_format)
        return has_a_twin and other.unusual and way.error <= _ALIKE * other.error

    def unchecked(self) -> Clue | None:
        """Why the outer terms are not known to be rounding."""
        for way, _ in self.ways:
            if clue := self._unaudited(way):
                return clue
        for way, ref, fault in self._unshared():
            if _NEGLIGIBLE * way.error >= min(fault.error, 1):
                said = describe(fault, way.run.node(ref))
                return Clue(messages.SUSPECT_KERNEL, Origin.at(way.run, ref), run=way.run, seen=said)
        checks = _unchecked_jump, _jump_after_a_mask, _unexplained
        clues = (check(*pair) for check in checks for pair in self.ways)
        return next(filter(None, clues), None)

    def _unshared(self) -> Iterator[tuple[Way, Ref, Fault]]:
        """The faults that do not cancel against the same fault in the other run."""
        for way, other in self.ways:
            # Independent errors would leave a gap at least as large as either. Half allows for sampling.
            healthy = _USUAL * max(way.roundoff, other.roundoff)
            cancel = self.gap < min(way.error, other.error) / 2 or self.gap <= healthy
            for ref, fault in way.faults.items():
                alike = [twin for twin in other.faults.values() if twin.site.op == fault.site.op]
                if not any(_same_error(fault, twin) or (cancel and _similar(fault, twin)) for twin in alike):
                    yield way, ref, fault

    def _unaudited(self, way: Way) -> Clue | None:
        run = way.run
        if compiled := other_path(run, RAN_EAGERLY):
            return compiled
        if unseen := next((gap for gap in run.unaudited if gap.reason.startswith(UNKNOWN_TORCH)), None):
            return Clue(messages.UNKNOWN_TORCH, Origin(run.label, unseen.site), seen=unseen.reason)
        listed = {gap.site.place for gap in run.unaudited if not gap.reason.startswith(OTHER_PATH)}
        for ref in sorted(way.cone):
            node = run.node(ref)
            # An op whose reference worked has a record, though a call of it at the same place had none.
            if node.role is Role.ADOPTED or (node.site.place in listed and ref not in run.ops):
                return unaudited_at(run, ref)
        differing = (result for result in self.results if not result.gap.identical)
        seen = (seen for result in differing for seen in (result.a if run.label == "a" else result.b))
        if run.unaudited and any(observation.taint & Taint.UNAUDITED for observation in seen):
            return Clue(
                messages.UNAUDITED, Origin(run.label, run.unaudited[0].site), seen=run.unaudited[0].reason
            )
        return None


def _same_error(x: Fault, y: Fault) -> bool:
    """Equal bits give equal errors and marks, up to the order of the fp64 sums that measure them.

    The marks tell one result from another that has the same error, such as its rows in another order.
    """
    if x.op and y.op:
        if x.op.own.worst_index != y.op.own.worst_index:
            return False
        if x.op.mark and y.op.mark and not math.isclose(x.op.mark.real, y.op.mark.real, rel_tol=1e-9):
            return False
    return math.isclose(x.error, y.error, rel_tol=1e-9)


def _similar(x: Fault, y: Fault) -> bool:
    return x.site.module == y.site.module and max(x.error, y.error) <= _ALIKE * min(x.error, y.error)


def _unchecked_jump(way: Way, other: Way) -> Clue | None:
    """An error that jumped outside an op's sample, on a GPU, where that is seen too late to look closer."""
    if _ALIKE * way.error < other.error:  # then the gap is the other run's, whatever happened in this one
        return None
    # An adaptive optimizer divides by gradients near zero, so its error jumps in healthy runs too.
    usual: dict[str, float] = defaultdict(lambda: 1.0)
    for _, node in other.run.nodes():
        if node.jump and node.site.phase is Phase.OPTIMIZER:
            usual[_formula(node)] = max(usual[_formula(node)], node.jump)
    for ref in sorted(way.cone):
        node = way.run.node(ref)
        if not node.unexplained:
            continue
        allowed = CLEAR_JUMP * (usual[_formula(node)] if node.site.phase is Phase.OPTIMIZER else 1)
        # Moving data amplifies no error, so any jump there counts.
        if node.role is Role.MOVE:
            allowed = 0
        if node.jump > allowed and not _follows_a_flip(way.run, ref):
            return Clue(messages.UNCHECKED_JUMP, Origin.at(way.run, ref), run=way.run, times=node.jump)
    return None


def _jump_after_a_mask(way: Way, other: Way) -> Clue | None:
    """A scan shows no error below the rounding of its largest element. A fault there jumps one op later."""
    if _ALIKE * way.error < other.error:
        return None
    run = way.run
    for ref in sorted(way.cone):
        node = run.node(ref)
        if node.jump <= CLEAR_JUMP or node.largest is None:
            continue
        for given in run.inputs(ref):
            op, largest = run.ops.get(given), run.node(given).largest or 0.0
            if op and op.own.sampled and largest >= max(-CUSTOMARY_MASK / 2, node.largest * CLEAR_JUMP):
                return Clue(messages.HIDDEN_BY_A_MASK, Origin.at(run, given), run=run, times=node.jump)
    return None


def _formula(node: Node) -> str:
    """The other run's optimizer may have the same op for one tensor, or for a list of them."""
    return node.site.op.replace("_foreach_", "")


def _follows_a_flip(run: Run, ref: Ref) -> bool:
    """Whether the shadow chose otherwise in this op, or in the indices and masks that it was given."""
    todo, seen = [ref], {ref}
    while todo:
        if run.node(todo[-1]).flips:
            return True
        discrete = {given for given in run.inputs(todo.pop()) if find_format(run.node(given).dtype) is None}
        todo += discrete - seen
        seen |= discrete
    return False


def _unexplained(way: Way, other: Way) -> Clue | None:
    """The cross-check. It finds what looked negligible, or lay outside a sample on a GPU or in format 1."""
    run = way.run
    if not way.unusual or way.error / way.roundoff <= _USUAL * other.error / other.roundoff:
        return None
    facts: dict[str, Any] = {"run": run, "ours": way.error, "theirs": other.error}
    unfaulted = (run.ops[ref] for ref in sorted(way.cone - way.faults.keys()) if ref in run.ops)
    if op := next(filter(is_wrong_in_small_elements, unfaulted), None):
        return Clue(messages.SUSPECT_KERNEL, Origin(run.label, op.site), ulps=op.own.ulp_max, **facts)
    places = {finding.site.place for trace in run.traces.values() for finding in findings(trace)}
    nodes = {ref: run.node(ref) for ref in sorted(way.cone)}
    has_a_cause = any(node.site.place in places or node.remeasured for node in nodes.values())
    for ref, node in nodes.items():
        if node.site.op in KINKED:
            break  # from here on, one input on the other side of zero explains a large error
        # A finding elsewhere does not account for a jump. It may be what the next op made of that.
        if node.unexplained and node.site.place not in places and not _follows_a_flip(run, ref):
            return Clue(messages.UNEXPLAINED, Origin.at(run, ref), **facts)
        op = run.ops.get(ref)
        unwatched = op is not None and op.own.sampled and node.largest is None and node.role is Role.COMPUTE
        if unwatched and not has_a_cause:
            return Clue(messages.UNEXPLAINED, None, **facts)
    return None


def unaudited_at(run: Run, ref: Ref) -> Clue:
    reason = next((gap.reason for gap in run.unaudited if gap.site.place == run.site(ref).place), None)
    message = messages.UNAUDITED_GRAPH if run.site(ref).op == COMPILED_GRAPH else messages.UNAUDITED
    return Clue(messages.SAMPLED if reason == DRAWN_FROM else message, Origin.at(run, ref), seen=reason)


def other_path(run: Run, reason: str) -> Clue | None:
    """Where the traced run executed other code than it does without a trace, for that reason."""
    gap = next((gap for gap in run.unaudited if gap.reason.startswith(reason)), None)
    message = messages.RAN_EAGERLY if reason == RAN_EAGERLY else messages.OTHER_PATH
    return Clue(message, Origin(run.label, gap.site), run=run, seen=gap.reason) if gap else None

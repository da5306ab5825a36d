"""Finding the outputs and steps that both runs have, but that could not be compared."""

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.clues.clue import Clue
from precaudit.diagnose.compare.match.results import StepResults
from precaudit.diagnose.compare.match.runs import Run
from precaudit.diagnose.compare.outcome import Origin
from precaudit.records.ops import NOT_RECORDED
from precaudit.records.values import Kind, Observation


def uncompared(a: Run, b: Run, steps: list[StepResults], *, strictly: bool) -> Clue | None:
    """Unless `strictly`, an output counts as compared if a later floating-point result of it was."""
    for step in steps:
        for said, ours, theirs in step.uncompared:
            if strictly or not (_is_covered(a, 0, step, ours) and _is_covered(b, 1, step, theirs)):
                return Clue(messages.UNCOMPARED, Origin(b.label, theirs[0].site), what=said)
    return None


def not_recorded(run: Run) -> Clue | None:
    """A value that is missing from the trace would pass for one that the run never made, or never changed."""
    gap = next((gap for gap in run.unaudited if gap.reason.startswith(NOT_RECORDED)), None)
    return Clue(messages.NOT_RECORDED, Origin(run.label, gap.site), run=run, seen=gap.reason) if gap else None


def _is_covered(run: Run, index: int, step: StepResults, outputs: list[Observation]) -> bool:
    results = [seen for result in step.results for seen in (result.a, result.b)[index]]
    floats = run.refs(
        seen for seen in results if "float" in seen.value.dtype and seen.kind is not Kind.OUTPUT
    )
    behind = run.lineage(floats)
    # The gradients are read from what the model saved, and not always from its output.
    trained = {
        (part.rank, part.call)
        for part in step.alignment.parts[index]
        if part.seen[Kind.BOUNDARY_GRADIENT] and step.of_kind(Kind.GRADIENT)
    }
    calls = {(seen.site.rank, seen.call) for seen in outputs}
    return calls <= trained | {(s.site.rank, s.call) for s in outputs if behind & {*run.refs([s])}}


def extra_step(a: Run, b: Run, failing: int) -> Clue | None:
    """Any optimizer ends a step, also that of a probe or a critic which the other run does not have."""
    for run, other in ((b, a), (a, b)):
        shared = other.seen(Kind.START).keys()
        written = [run.seen(Kind.PARAMETER, step) for step in range(len(run.steps))]
        if not any(names.keys() & shared for names in written):
            continue  # it never trains what the other run has, as with an adapter
        for step, names in enumerate(written[: failing + 1]):
            theirs = other.seen(Kind.PARAMETER, step).keys() & run.seen(Kind.START).keys()
            if names and theirs and shared.isdisjoint(names):
                name, seen = next(iter(names.items()))
                origin = Origin(run.label, seen[0].site)
                return Clue(messages.EXTRA_STEP, origin, run=run, other=other, step=step, name=name)
    return None


def abandoned(a: Run, b: Run, step: StepResults) -> Clue | None:
    """All that differs is a model that nothing trains, and that one run has stopped using."""
    apart = step.disagreeing
    if {result.kind for result in apart} - {Kind.BUFFER} != {Kind.PARAMETER}:
        return None
    names = {result.name for result in apart}
    if any(names & run.seen(Kind.GRADIENT, i).keys() for run in (a, b) for i in range(len(run.steps))):
        return None
    for index, run in enumerate((a, b)):
        later = range(step.step, len(run.steps))
        if any(names & run.seen(kind, i).keys() for i in later for kind in (Kind.PARAMETER, Kind.BUFFER)):
            continue
        held = set(run.refs(seen for result in apart for seen in (result.a, result.b)[index]))
        if all(held.isdisjoint(run.inputs(ref)) for ref, node in run.nodes() if node.site.step > step.step):
            written = (apart[0].b, apart[0].a)[index][0]
            origin = Origin("ba"[index], written.site)
            return Clue(messages.ABANDONED, origin, run=run, name=apart[0].name, step=step.step)
    return None


def hidden_calls(a: Run, b: Run, steps: list[StepResults]) -> Clue | None:
    """A model that a compiled function calls has no observed outputs. Some result has to come from it."""
    for run, index in ((b, 1), (a, 0)):
        calls = {ref: node.fused.hidden_call for ref, node in run.nodes() if node.fused}
        hidden = {ref: first for ref, first in calls.items() if first is not None}
        results = (seen for step in steps for result in step.results for seen in (result.a, result.b)[index])
        behind = run.lineage(run.refs(results)) if hidden else set()
        last = {(first, rank): key for (key, rank), first in hidden.items()}
        for (first, rank), key in last.items():
            if not any((earlier, rank) in behind for earlier in range(first, key + 1)):
                return Clue(messages.HIDDEN_CALL, Origin.at(run, (key, rank)), run=run)
    return None

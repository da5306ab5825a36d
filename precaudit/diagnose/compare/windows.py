"""Comparing two long runs window by window."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.decide import Evidence, decide
from precaudit.diagnose.compare.match.gaps import Relation
from precaudit.diagnose.compare.match.runs import Run
from precaudit.diagnose.compare.match.start import match_start
from precaudit.diagnose.findings import findings
from precaudit.records.comparison import EQUIVALENT, ComparisonRecord, Verdict
from precaudit.records.findings import Severity
from precaudit.records.ops import Phase
from precaudit.records.trace import TraceRecord, Window
from precaudit.records.values import Kind
from precaudit.records.windows import alone

Traces = Sequence[TraceRecord]

DRIFTED = "drifted_before_window"


def is_windowed(trace: TraceRecord) -> bool:
    return bool(trace.windows) or not trace.steps[0].traced


def compare_windows(
    a: Traces, b: Traces, compare: Callable[[Traces, Traces], ComparisonRecord]
) -> ComparisonRecord:
    """A run that was resumed counts its steps from 0 again, and gets the numbers of the unbroken one."""
    for label, resumed, unbroken in (("b", b, a), ("a", a, b)):
        window = _resumed_from(resumed, unbroken)
        if window is None:
            continue
        start = window.start
        length = min(window.stop - start, _detailed(resumed[0])[0].stop)
        ours = [alone(trace, Window(start, start + length)) for trace in unbroken]
        theirs = [alone(trace, Window(0, length)) for trace in resumed]
        record = _renumbered(compare(ours, theirs) if label == "b" else compare(theirs, ours), start)
        paired = messages.RESUMED(run=label, start=start)
        if lost := _lost_scaler(label, ours[0], theirs[0], start):
            record = replace(record, warnings=(lost, *record.warnings))
        skipped = f"the steps outside the {_named([start])}"
        if _blames_what_agrees(record, start):
            summary = messages.BEGINS_EARLIER(run=label, start=start)
            record = _replaced(record, Evidence(compared=False), summary, messages.FROM_THE_CALL)
        elif record.verdict is Verdict.DIFFERENT_RANDOMNESS:
            record = replace(record, remedy=messages.RANDOM_STATE)
        elif record.verdict is Verdict.DIFFERENT_INPUTS and record.remedy == messages.SAME_DATA:
            record = replace(record, remedy=messages.PLACE_IN_THE_DATA)
        elif (
            record.cause == "different_arguments" and record.origin and record.origin.phase is Phase.OPTIMIZER
        ):
            record = replace(record, remedy=messages.SCHEDULER_STATE)
        return replace(record, evidence=(paired, *record.evidence), skipped=(*record.skipped, skipped))
    return _by_step(a, b, compare)


def _blames_what_agrees(record: ComparisonRecord, start: int) -> bool:
    """Whether the first step's data or draws are said to differ, although its gradients have the same bits.

    A later window opens at the model's call, so only the resumed run shows how its first batch was prepared.
    """
    origin = record.origin
    if record.verdict not in (Verdict.DIFFERENT_INPUTS, Verdict.DIFFERENT_RANDOMNESS) or origin is None:
        return False
    if (origin.step, origin.phase) != (start, Phase.FORWARD) or origin.op == "start":
        return False
    gradients = [value for value in record.values if (value.kind, value.step) == (Kind.GRADIENT, start)]
    return bool(gradients) and all(value.identical for value in gradients)


def _lost_scaler(label: str, unbroken: TraceRecord, resumed: TraceRecord, start: int) -> str | None:
    """A scale is a power of two, so the results may well agree until one run overflows."""
    for step, (ours, theirs) in enumerate(zip(resumed.steps, unbroken.steps, strict=False), start):
        if ours.loss_scale and theirs.loss_scale and ours.loss_scale != theirs.loss_scale:
            return messages.LOST_SCALER(run=label, step=step, ours=ours.loss_scale, theirs=theirs.loss_scale)
        if ours.skipped != theirs.skipped:
            break  # which parts the scales by itself
    return None


def _resumed_from(resumed: Traces, unbroken: Traces) -> Window | None:
    """The later window of the `unbroken` run whose weights the `resumed` one starts with."""
    first, windows = _detailed(resumed[0]).get(0), _detailed(unbroken[0])
    if first is None or windows.keys() <= {0}:
        return None
    beginning = [alone(trace, first) for trace in resumed]
    for start, window in sorted(windows.items()):
        if _same_weights([alone(trace, window) for trace in unbroken], beginning):
            return window if start else None
    return None


def _same_weights(a: Traces, b: Traces) -> bool:
    """A checkpoint may hold them rounded. Buffers are among what it may have failed to restore.

    A model that both first call in a later step, such as an average of the trained one, has moved on by then.
    """
    start = match_start(Run("a", a), Run("b", b))
    ours, theirs = (run.seen(Kind.START) for run in start.runs)
    late = {
        name
        for name in ours.keys() & theirs.keys()
        if ours[name][0].site.step == theirs[name][0].site.step > 0
    }
    weights = {
        relation
        for name, relation in start.relations.items()
        if not ours[name][0].buffer and name not in late
    }
    return (bool(weights) or start.pooled is not None) and weights <= {Relation.SAME, Relation.ROUNDED}


def _by_step(a: Traces, b: Traces, compare: Callable[[Traces, Traces], ComparisonRecord]) -> ComparisonRecord:
    """The first window with more than rounding decides, or else the first whose bits differ."""
    ours, theirs = _detailed(a[0]), _detailed(b[0])
    starts = sorted(ours.keys() & theirs.keys())
    if not starts:
        return _nothing_in_common(a[0], b[0])
    found: dict[int, ComparisonRecord] = {}
    for start in starts:
        sides = [alone(trace, ours[start]) for trace in a], [alone(trace, theirs[start]) for trace in b]
        record = found[start] = _renumbered(compare(*sides), start)
        if start and record.verdict not in EQUIVALENT and _start_apart(*sides):
            found[start] = _drifted(record, start)
        if record.verdict not in EQUIVALENT:
            break
    last = max(found)
    differing = [start for start, record in found.items() if record.verdict is not Verdict.IDENTICAL]
    # Rounding in an earlier window is the reason why the runs have drifted apart by a later one.
    explained = found[last].cause == DRIFTED and len(differing) > 1
    deciding = last if found[last].verdict not in EQUIVALENT and not explained else (differing or [last])[0]
    record = found[deciding]
    compared = [start for start in found if start != last or not explained]
    warnings = record.warnings
    if explained:
        warnings = (*warnings, messages.DRIFTED_LATER(start=last))
    skipped = f"the steps outside the {_named(compared)}"
    harmful = record.harmful
    for label, traces, own in (("a", a, ours), ("b", b, theirs)):
        if lone := sorted(own.keys() - set(starts)):
            warnings = (*warnings, messages.LONE_WINDOWS(run=label, windows=_named(lone)))
        errors = (f for trace in traces for f in findings(trace) if f.severity is Severity.ERROR)
        error = next((f for f in errors if f.site.step >= ours[deciding].stop), None)
        if error is not None and record.verdict in EQUIVALENT:
            said = messages.LATER_ERROR(run=label, error=error)
            record, harmful = replace(record, summary=f"{record.summary} {said}"), True
    return replace(record, warnings=warnings, harmful=harmful, skipped=(*record.skipped, skipped))


def _detailed(trace: TraceRecord) -> dict[int, Window]:
    if not is_windowed(trace):
        return {0: Window(0, len(trace.steps))}
    return {window.start: window for window in trace.windows if not trace.steps[window.start].summarised}


def _named(starts: Sequence[int]) -> str:
    listed = ", ".join(map(str, starts)) if len(starts) <= 4 else f"{starts[0]}, {starts[1]} to {starts[-1]}"
    return f"window at step {listed}" if len(starts) == 1 else f"windows at steps {listed}"


def _nothing_in_common(a: TraceRecord, b: TraceRecord) -> ComparisonRecord:
    said = []
    for label, trace in (("a", a), ("b", b)):
        starts = sorted(_detailed(trace))
        said.append(
            f"run {label} has " + (f"the {_named(starts)}" if starts else "no window, since none opened")
        )
    decision = decide(Evidence(compared=False))
    return ComparisonRecord(
        verdict=decision.verdict,
        basis=decision.basis,
        summary=messages.NO_COMMON_WINDOW(a=said[0], b=said[1]),
        remedy=messages.SAME_START,
    )


def _start_apart(a: Traces, b: Traces) -> bool:
    relations = match_start(Run("a", a), Run("b", b)).relations.values()
    return any(relation not in (Relation.SAME, Relation.REARRANGED) for relation in relations)


def _drifted(record: ComparisonRecord, start: int) -> ComparisonRecord:
    summary, remedy = messages.DRIFTED(start=start), messages.FROM_ONE_CHECKPOINT(start=start)
    return replace(_replaced(record, Evidence(drifted=True), summary, remedy), cause=DRIFTED)


def _replaced(record: ComparisonRecord, evidence: Evidence, summary: str, remedy: str) -> ComparisonRecord:
    """The record's figures under another verdict."""
    decision = decide(evidence)
    return replace(
        record,
        verdict=decision.verdict,
        basis=decision.basis,
        rerun=None,
        summary=summary,
        cause=None,
        origin=None,
        origin_run=None,
        suspects=(),
        difference=None,
        remedy=remedy,
    )


def _renumbered(record: ComparisonRecord, start: int) -> ComparisonRecord:
    """A window is compared as if it began at step 0. This gives its steps their real numbers."""

    def later(item: Any) -> Any:
        return item and replace(item, step=item.step + start)

    def reworded(text: Any) -> Any:
        return text and re.sub(r"(?<=\bstep )\d+\b", lambda number: str(int(number[0]) + start), text)

    changes: Any = {name: reworded(getattr(record, name)) for name in ("summary", "difference", "remedy")}
    changes |= {
        name: tuple(map(reworded, getattr(record, name))) for name in ("evidence", "warnings", "skipped")
    }
    return replace(
        record,
        origin=later(record.origin),
        suspects=tuple(map(later, record.suspects)),
        amplifier=later(record.amplifier),
        values=tuple(map(later, record.values)),
        findings=tuple(replace(f, site=later(f.site), problem=reworded(f.problem)) for f in record.findings),
        **changes,
    )

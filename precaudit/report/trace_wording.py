"""What a report says about one run, in plain sentences that every output format shares."""

import math

from precaudit.diagnose import accuracy
from precaudit.diagnose.accuracy import Accuracy, Cause
from precaudit.diagnose.findings import findings
from precaudit.diagnose.findings.wording import HARMS
from precaudit.diagnose.jumps import largest_jump
from precaudit.records.findings import Severity
from precaudit.records.ops import IN_A_GRAPH, NO_FP64
from precaudit.records.rounded import Rounded, Standing
from precaudit.records.trace import TraceRecord
from precaudit.report import text
from precaudit.report.findings import tally

LEGEND = (
    "Own error is what the op itself adds, relative to its result. ULPs (median) count steps between "
    "neighbouring numbers of the result's format: 0.5 or less is the best possible, and a few are normal "
    "for a long sum."
)

_LIMITS = {
    Cause.PRECISION: "rounding to {format} (reduced precision)",
    Cause.ORDER: "the order in which sums are taken (reduction order), in {format}",
    Cause.KERNEL: "rounding inside {format} kernels",
    Cause.STORAGE: "ordinary {format} rounding",
    Cause.BEYOND: "a kernel that is off by more than {format} rounding",
}
_WATCHED_SHOWN = 5
_COARSE = 1e-4
"""A result that has lost half of fp32's digits gets no all-clear, even without a finding."""


def _digits(found: Accuracy) -> str:
    if not found.rel:
        return "exact"
    digits = math.floor(found.digits)
    if digits:
        return f"accurate to {text.count(digits, 'digit')}"
    return f"off by {found.rel:.0%}" if found.rel < 2 else "off by more than their own size"


def _accuracy(trace: TraceRecord, results: list[Accuracy]) -> str:
    noise = [text.safe(found.label) for found in results if found.is_noise]
    measured = [found for found in results if not found.is_noise]
    said = []
    if measured:
        least = max(measured, key=lambda found: found.rel)
        which = f" at worst ({text.safe(least.label)})" if len(measured) > 1 and least.rel else ""
        checked = ", as far as they were checked," if trace.unaudited else ""
        said.append(f"The {'other ' if noise else ''}results{checked} are {_digits(least)}{which}")
    if noise:
        dwarfed = f"The error in {text.listed(noise)} dwarfs the true value"
        said.insert(0, f"{dwarfed}, which is normal only if that is zero")
    return ". ".join(said)


def verdict(trace: TraceRecord) -> str:
    """The answer: what went wrong, if anything, and how accurate the results are."""
    found = findings(trace)
    opening = "No errors or warnings. " if trace.ops else ""
    if trace.ops and (blind := _blind_spot(trace)):
        opening = f"{blind} was not checked. "
    if counted := tally(found):
        kinds = dict.fromkeys(finding.kind for finding in found if finding.severity is not Severity.NOTE)
        harms = text.listed([HARMS.get(kind, text.safe(kind)) for kind in kinds])
        opening = f"Found {counted}: {harms}. "
    return opening + headline(trace) + (" The run ended early." if trace.error else "")


def _blind_spot(trace: TraceRecord) -> str | None:
    """A run of which so much is unchecked gets no all-clear."""
    reasons = {gap.reason for gap in trace.unaudited}
    if NO_FP64 in reasons:
        return "What ran on a device without fp64"
    if IN_A_GRAPH in reasons:
        return "What ran in CUDA graphs"
    unchecked = sum(gap.count for gap in trace.unaudited)
    return (
        "Most of the run" if unchecked > max(len(trace.ops), sum(step.ops for step in trace.steps)) else None
    )


def headline(trace: TraceRecord) -> str:
    """How accurate the results are, and what limits them."""
    if not trace.ops:
        return "Nothing was checked: no floating-point op was audited inside the block."
    results, limit = accuracy.accuracies(trace), accuracy.limit(trace)
    if trace.own_only:
        worst = accuracy.worst_ops(trace)
        largest = (
            f"the least accurate op is off by {text.number(worst[0].own.rel)}" if worst else "no op rounded"
        )
        opening = f"The results' accuracy was not measured (own_only); {largest}"
    elif broken := [found.label for found in results if found.rel == math.inf and not found.is_noise]:
        return (
            "Some results are NaN or infinite where the true values are finite: "
            f"{text.safe(', '.join(broken))}."
        )
    elif undefined := _undefined(trace):
        return (
            f"Some results are NaN or infinite, and would be in fp64 too: {text.safe(', '.join(undefined))}."
        )
    elif all(op.dtype in ("float64", "complex128") for op in trace.ops):
        return "This run is in fp64, the format of the reference, so its rounding error cannot be measured."
    elif _blind_spot(trace):
        return "The results' accuracy is not known."
    elif not results:
        return "The results' accuracy could not be measured, since their shadows were out of date."
    else:
        opening = _accuracy(trace, results)
    lost = max(trace.rounded, key=_restored_error, default=None)
    if (
        lost
        and _restored_error(lost)
        and all(_restored_error(lost) > op.own.rel for op in accuracy.worst_ops(trace)[:1])
    ):
        return f"{opening}. The error comes mainly from tensors rounded to {text.safe(lost.format)}."
    if limit is None:
        return f"{opening}."
    return f"{opening}. The ops' error comes mainly from {_LIMITS[limit.cause].format(format=limit.format)}."


def _undefined(trace: TraceRecord) -> list[str]:
    """The results that no format would make finite. Without an error that leads there, those are masks."""
    errors = {finding.kind for finding in findings(trace) if finding.severity is Severity.ERROR}
    if errors.isdisjoint(("nan", "overflow")):
        return []
    return [found.label for found in accuracy.accuracies(trace) if found.partial and found.rel < math.inf]


def _restored_error(rounded: Rounded) -> float:
    """Any other rounding is in the shadow too, and so is no part of the error."""
    return (rounded.error or 0.0) if rounded.standing is Standing.RESTORED else 0.0


def results(trace: TraceRecord) -> str | None:
    if not trace.ops or _blind_spot(trace):
        return None  # a shadow that restarted from the real values shows no error
    undefined = _undefined(trace)
    found = [each for each in accuracy.accuracies(trace) if each.label not in undefined]
    shown = sorted(found, key=lambda a: -a.rel)[:_WATCHED_SHOWN] if len(found) > _WATCHED_SHOWN else found
    listed = ", ".join(f"{text.safe(a.label)} {text.number(a.rel)}" for a in shown)
    more = f", and {len(found) - len(shown)} smaller" if len(found) > len(shown) else ""
    return f"Relative error against the same run in fp64: {listed}{more}.{_jump(trace)}" if found else None


def _jump(trace: TraceRecord) -> str:
    jump = largest_jump(trace)
    if jump is None:
        return ""
    sizes = f"from {text.number(jump.before)} to {text.number(jump.after)}"
    why = (
        ": the gradient of a ReLU or a pooling changes outright where rounding tips its choice" * jump.kinked
    )
    return f" The error jumps most, {sizes}, at {text.place(jump.op.site)}{why}."


def coverage(trace: TraceRecord) -> list[str]:
    """What was measured how, and every limit on it other than the `unaudited` list."""
    total, sampled = sum(step.ops for step in trace.steps), sum(op.own.sampled for op in trace.ops)
    steps = sum(step.traced for step in trace.steps)
    said = [f"Audited {text.count(total, 'op result')} in {text.count(steps, 'step')}"]
    said[0] += (
        f"; {sampled:,} large ones from a sample (exhaustive=True measures every element)."
        if sampled
        else "."
    )
    if noise := sum(map(accuracy.is_noise, trace.ops)):
        said.append(
            f"Left out of the ranking: {text.count(noise, 'result')} whose true value is zero, or is lost in "
            "rounding noise."
        )
    summarised = [i for i, step in enumerate(trace.steps) if step.summarised]
    if summarised and len(trace.windows) > 1:
        said.append(
            f"Of the windows from step {summarised[0]:,} to {summarised[-1]:,}, most keep only their figures."
        )
    elif summarised:
        said.append(
            f"Steps {summarised[0]} to {summarised[-1]} are summarised: they were audited, but only the "
            "worst op at each place and the last results are kept."
        )
    if trace.own_only:
        said.append(
            "Not checked: cancellation, values that a cast merges, and choices that rounding flips. They "
            "show only against a whole run in fp64, which own_only leaves out."
        )
    if trace.steered:
        said.append(
            "The shadows steered this run, so its values are not those of the program without a trace, and "
            "what rounding does by way of Python or of a choice is not measured."
        )
    if trace.emulated:
        said.append(f"Emulated on the CPU, not run on a GPU: {', '.join(trace.emulated)}.")
    if trace.error:
        said.append(f"The block ended early with {text.safe(trace.error)}")
    return said


def next_step(trace: TraceRecord) -> str:
    if not trace.ops and trace.unaudited:
        return "Next: see below for why nothing was checked."
    if not trace.ops:
        return "Next: run the model inside the `with` block."
    first = next(iter(findings(trace)), None)
    if first and first.severity is not Severity.NOTE:
        return f"Next: apply the fix for the first {first.severity} below, and trace again."
    if trace.error:
        return "Next: fix what ended the run, and trace again. Only the ops before it were checked."
    if trace.own_only:
        return "Next: trace without own_only=True, on a smaller batch if need be, to measure the results."
    results, limit = accuracy.accuracies(trace), accuracy.limit(trace)
    if noise := [text.safe(found.label) for found in results if found.is_noise]:
        return f"Next: unless {noise[0]} should be zero, precaudit.budget shows where its error comes from."
    rel = max((found.rel for found in results), default=0)
    if rel == math.inf:
        return "Next: read the notes in run.findings, which say where values stop being finite."
    compare = "If another run differs, precaudit.compare(a, b) tells rounding from a bug."
    if limit and limit.cause is Cause.PRECISION and rel:
        return (
            "Next: if that is too coarse, precaudit.advise finds the modules to keep out of "
            f"{limit.format}. {compare}"
        )
    if rel > _COARSE:
        return f"Next: if that is too coarse, precaudit.budget shows which modules it comes from. {compare}"
    if trace.unaudited:
        return f"Next: see below for what was not checked. {compare}"
    if not rel:
        return f"Next: nothing to fix. {compare}"
    return (
        f"Next: nothing to fix. Rounding in these formats can put two runs about {text.number(rel)} apart. "
        f"{compare}"
    )

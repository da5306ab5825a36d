"""A few figures for each window of a long run, and the warning when one heads for a NaN."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from precaudit.diagnose import accuracy
from precaudit.diagnose.findings.wording import amount, percent
from precaudit.numerics.formats import FP32, get_format
from precaudit.records.findings import Finding, Severity
from precaudit.records.graph import Role
from precaudit.records.ops import Phase, Site
from precaudit.records.trace import Peak, TraceRecord, Window
from precaudit.records.values import Kind

_PEAKS = 16
"""Places that a window keeps. It bounds the file's size."""
_POINTS = 3
"""So many windows in a row make a trend."""
_RECENT = 6
"""Windows to look for a trend in. A run's early growth is no sign of what comes next."""
_LEAST_GROWTH = 1.0
"""In bits: a value has to have doubled."""
_HORIZON = 10
"""A trend is followed for at most this many times the stretch over which it was seen."""
_MANY_LOST = 0.1
"""Of the updates, by squared size. Less slows training down by too little to notice."""
_ERROR_GROWTH, _COARSE = 16, 0.01
"""An error has grown if it has lost four bits since the first window, and has two digits or fewer left."""


def window_of(trace: TraceRecord, start: int) -> Window:
    """The figures of a trace whose steps have their real numbers, from `start` on."""
    # Near a minimum the gradients are mostly rounding noise, and rightly so.
    results = [found for found in accuracy.accuracies(trace) if math.isfinite(found.rel)]
    errors = [found.rel for found in results if found.label == "outputs"] or [found.rel for found in results]
    parameters = _parameter_nodes(trace)
    updates = [op.symptoms for op in trace.ops if op.node in parameters and 0 < op.symptoms.update < math.inf]
    energy = math.fsum(each.update * each.update for each in updates)
    lost = math.fsum(each.update * each.update * each.lost_energy for each in updates)
    share = lost / energy if 0 < energy < math.inf else None
    narrow = any(
        op.node in parameters and get_format(op.dtype).precision < FP32.precision for op in trace.ops
    )
    return Window(start, len(trace.steps), max(errors, default=None), share, _peaks(trace), narrow)


def _parameter_nodes(trace: TraceRecord) -> set[int | None]:
    return {seen.node for seen in trace.observations if seen.kind is Kind.PARAMETER}


def _peaks(trace: TraceRecord) -> tuple[Peak, ...]:
    """The places whose values come nearest to the end of their format."""
    highest: dict[object, Peak] = {}
    masks: set[int] = set()
    for op in trace.ops:
        node = trace.nodes[op.node]
        # A GradScaler drives the gradients to the edge on purpose.
        scaled = op.site.phase is not Phase.FORWARD and trace.steps[op.site.step].loss_scale is not None
        peak = Peak(op.site, op.dtype, node.largest or 0.0)
        if peak.headroom < 0.01 or (
            op.node not in masks and masks.intersection(node.inputs) and peak.headroom < 2
        ):
            masks.add(op.node)  # the lowest number of a format stands for minus infinity
        elif peak.largest and node.role is not Role.MOVE and not scaled:
            known = highest.get(op.site.place)
            highest[op.site.place] = peak if known is None or peak.headroom < known.headroom else known
    return tuple(sorted(highest.values(), key=lambda peak: peak.headroom)[:_PEAKS])


def find(trace: TraceRecord) -> Iterator[Finding]:
    recent = trace.windows[-_RECENT:]
    if len(recent) >= _POINTS:
        yield from _towards_overflow(recent)
        yield from _towards_lost_updates(recent)
        yield from _towards_no_digits(recent)


def _towards_overflow(windows: list[Window]) -> Iterator[Finding]:
    """One finding, for the place that gets there first. The others mostly grow with it."""
    series: dict[object, list[Peak]] = defaultdict(list)
    for window in windows:
        for peak in window.peaks:
            series[peak.site.place].append(peak)
    due = []
    for peaks in series.values():
        if len(peaks) < _POINTS or peaks[-1].site.step < windows[-1].start:
            continue
        room, steps = [peak.headroom for peak in peaks], [peak.site.step for peak in peaks]
        if not _rises([-bits for bits in room]) or room[0] - room[-1] < _LEAST_GROWTH:
            continue
        slope = statistics.linear_regression(steps[-_POINTS:], room[-_POINTS:]).slope
        if (left := room[-1] / -slope) <= _HORIZON * (steps[-1] - steps[0]):
            due.append((left, peaks))
    if due:
        left, (first, *_, last) = min(due, key=lambda item: item[0])
        fmt, step = get_format(last.dtype), last.site.step + math.ceil(left)
        problem = (
            f"Its largest value has grown from {amount(first.largest)} in step {first.site.step:,} to "
            f"{amount(last.largest)} in step {last.site.step:,}, and {fmt.name} ends at {amount(fmt.max)}. "
            f"At this rate it overflows near step {step:,}."
        )
        remedy = "Find what drives it up: the learning rate, or a missing weight decay or normalisation."
        if fmt.emax < FP32.emax:
            remedy += " Or compute it in bf16 or fp32, which reach further."
        figures = {"headroom": last.headroom, "step": float(step)}
        yield Finding("overflow_ahead", Severity.WARNING, last.site, problem, remedy, figures=figures)


def _towards_lost_updates(windows: list[Window]) -> Iterator[Finding]:
    shares = [window.lost_updates or 0.0 for window in windows]
    # In fp32, updates that small mean that training has converged.
    if windows[-1].narrow_weights and _rises(shares) and shares[-1] >= max(_MANY_LOST, 2 * shares[0]):
        problem = (
            f"Rounding swallows more and more of the parameters' updates: {percent(shares[0])} in step "
            f"{windows[0].start:,}, and {percent(shares[-1])} in step {windows[-1].start:,}."
        )
        remedy = "Keep the weights in fp32, or use an optimizer with Kahan summation or stochastic rounding."
        yield _of_the_run("lost_update", windows[-1], Phase.OPTIMIZER, problem, remedy)


def _towards_no_digits(windows: list[Window]) -> Iterator[Finding]:
    errors = [window.error or 0.0 for window in windows]
    if _rises(errors) and errors[-1] >= max(_COARSE, _ERROR_GROWTH * errors[0]):
        problem = (
            f"The outputs' error against fp64 has grown from {errors[0]:.1e} in step {windows[0].start:,} to "
            f"{errors[-1]:.1e} in step {windows[-1].start:,}."
        )
        remedy = "Run precaudit.budget on the latest checkpoint, to see which modules it comes from."
        yield _of_the_run("error_growing", windows[-1], Phase.FORWARD, problem, remedy)


def _of_the_run(kind: str, window: Window, phase: Phase, problem: str, remedy: str) -> Finding:
    return Finding(kind, Severity.WARNING, Site("the run", "", "", 0, phase, window.start), problem, remedy)


def _rises(values: list[float]) -> bool:
    return all(earlier < later for earlier, later in pairwise(values[-_POINTS:]))

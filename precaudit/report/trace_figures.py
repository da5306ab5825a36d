"""The charts of one run, and its tables of every finding and op."""

import math
from collections import defaultdict
from collections.abc import Iterator

from precaudit.diagnose import accuracy
from precaudit.diagnose.accuracy import Cause
from precaudit.records.findings import Finding
from precaudit.records.ops import OpRecord, Phase
from precaudit.records.trace import TraceRecord
from precaudit.report import text
from precaudit.report.document import (
    Bar,
    Bars,
    Block,
    Cell,
    Chart,
    Grid,
    Heading,
    Histogram,
    LogPlot,
    Series,
    Table,
)
from precaudit.report.findings import by_line

_MARKS = 3
_MODULES_SHOWN = 15
_NO_MODULE = "(no submodule)"


def charts(trace: TraceRecord, serious: list[Finding]) -> Iterator[Chart]:
    ranked = [op for op in trace.ops if not accuracy.is_noise(op)]
    yield from _depth(trace, serious)
    yield from _steps(trace)
    yield from _histograms(ranked)
    yield from _causes(ranked)


def _depth(trace: TraceRecord, serious: list[Finding]) -> Iterator[LogPlot]:
    """The step of the first finding, or else the first step that trains."""
    training = (i for i, step in enumerate(trace.steps) if step.backward and not step.summarised)
    step = serious[0].site.step if serious else next(training, trace.ops[0].site.step if trace.ops else 0)
    marked = {finding.node: finding for finding, *_ in by_line(serious)[:_MARKS]}
    ops = [
        op for op in trace.ops if op.site.step == step and (op.node in marked or not accuracy.is_noise(op))
    ]
    if not any(finding.site.phase is Phase.OPTIMIZER for finding in marked.values()):
        ops = [op for op in ops if op.site.phase is not Phase.OPTIMIZER] or ops
    series = [
        Series(
            "total error, against the same run in fp64", [(op.total and op.total.rel) or None for op in ops]
        ),
        Series("own error, which the op itself adds", [op.own.rel or None for op in ops], dots=True),
    ]
    if series := [one for one in series if any(one.values)]:
        yield LogPlot(
            "Error along the model" + (f", in step {step}" if len(trace.steps) > 1 else ""),
            f"Relative errors of {text.count(len(ops), 'op result')} in the order of execution; where they "
            "crowd, the largest. Exact results are left out. Point at the plot for an op's module and line.",
            labels=[text.place(op.site) for op in ops],
            ticks=[op.site.module or text.op_name(op.site.op) for op in ops],
            series=series,
            bands=[op.site.phase.value for op in ops],
            marks=[
                (i, f"{marked[op.node].kind}: {text.brief_place(op.site)}")
                for i, op in enumerate(ops)
                if op.node in marked
            ],
        )


def _steps(trace: TraceRecord) -> Iterator[LogPlot]:
    numbers = [i for i, step in enumerate(trace.steps) if step.traced]
    steps = [trace.steps[i] for i in numbers]
    if len(steps) < 2 or not trace.ops or len(trace.windows) > 1:
        return
    own = Series("largest own error of an op", [step.own_rel if step.ops else None for step in steps])
    total = Series("median total error of the ops", [step.total_rel for step in steps])
    names = [f"step {i}" for i in numbers]
    yield LogPlot(
        "Error over steps",
        "The fp64 run trains on by itself, so the total error has what earlier steps left in the weights.",
        labels=[
            name + ", skipped by the GradScaler" * step.skipped
            for name, step in zip(names, steps, strict=True)
        ],
        ticks=names,
        series=[own] if trace.own_only else [total, own],
    )


def _histograms(ops: list[OpRecord]) -> Iterator[Histogram]:
    by_dtype = defaultdict(list)
    for op in ops:
        if op.own.measured:
            by_dtype[op.dtype].append(op)
    for dtype, group in sorted(by_dtype.items(), key=lambda item: -len(item[1])):
        bins = {
            "total error": [op.total.histogram for op in group if op.total],
            "own error": [op.own.histogram for op in group],
        }
        yield Histogram(
            f"Error in ULPs of {dtype}",
            f"The measured elements of {text.count(len(group), 'op result')}. A ULP is the step between "
            "neighbouring numbers of the format, so 0.5 or less is correctly rounded. A count explodes "
            "wherever the true value is near zero.",
            text.ULP_LABELS,
            {
                name: [sum(column) for column in zip(*rows, strict=True)]
                for name, rows in bins.items()
                if rows
            },
        )


def _causes(ops: list[OpRecord]) -> Iterator[Bars]:
    squares: dict[str, dict[Cause, float]] = defaultdict(lambda: dict.fromkeys(Cause, 0.0))
    steps = defaultdict(set)
    for op in ops:
        if 0 < op.own.rel < math.inf:
            parts = accuracy.shares(op)
            if 0 < (whole := sum(parts.values())) < math.inf:
                steps[op.site.module].add(op.site.step)
                for cause, part in parts.items():
                    squares[op.site.module][cause] += min(op.own.rel, 1) ** 2 * part / whole
    bars = []
    for module, by_cause in squares.items():
        if whole := sum(by_cause.values()):
            size = math.sqrt(whole / len(steps[module]))
            shares = [part / whole for part in by_cause.values()]
            bars.append(Bar(module or _NO_MODULE, size, text.number(size), shares))
    if bars:
        shown = sorted(bars, key=lambda bar: -bar.size)[:_MODULES_SHOWN]
        yield Bars(
            "Own error by module and cause",
            f"The largest {len(shown)} of {text.count(len(bars), 'module')}: the root sum of squares of "
            "its ops' own relative errors in a step, each counted as at most 1, and each cause's share of "
            "the square. This is the error that a module makes, not how much of it reaches the results.",
            [cause.value for cause in Cause],
            shown,
            alarming=Cause.BEYOND.value,
        )


def _op_row(index: int, op: OpRecord, noise: bool) -> tuple[Cell, ...]:
    site = op.site
    file = "notebook" if text.in_notebook(site) else site.file
    cause = (
        "not finite" if op.nonfinite else "noise" if noise else accuracy.cause(op) if op.own.rel else "exact"
    )
    return (
        index,
        site.step,
        text.op_name(site.op) + ("" if op.output == "out" else f" ({op.output})"),
        site.module,
        f"{file}:{site.line}" if file else "",
        site.phase,
        accuracy.narrowest(op).name,
        op.own.rel,
        op.total.rel if op.total else None,
        op.own.ulp_median,
        op.own.ulp_p99,
        cause,
    )


def tables(trace: TraceRecord, found: list[Finding]) -> Iterator[Block]:
    if found:
        yield Heading("Findings")
        rows = [(f.severity.value, f.kind, text.place(f.site), f"{f.count:,}", f.message) for f in found]
        yield Table(("severity", "kind", "where", "times", "what"), rows, (False, False, False, True, False))
    if trace.ops:
        listed = [(i, op, accuracy.is_noise(op)) for i, op in enumerate(trace.ops)]
        listed.sort(key=lambda item: (item[2], -item[1].own.rel))
        yield Heading("Ops")
        yield Grid(
            "op result",
            {
                "#": "integer",
                "step": "integer",
                "op": "text",
                "module": "text",
                "line": "path",
                "phase": "text",
                "format": "text",
                "own error": "error",
                "total error": "error",
                "ULP median": "ulps",
                "ULP p99": "ulps",
                "cause": "text",
            },
            [_op_row(*item) for item in listed],
            "the largest own error first, and noise around a true zero last",
        )

"""The charts of a sweep or an audit, and its table of every module."""

import math
from collections.abc import Iterator, Sequence

from precaudit.records.sweep import RowRecord
from precaudit.report import text
from precaudit.report.document import Bar, Bars, Block, Cell, Chart, Grid, Heading, Histogram, LogPlot, Series


def charts(rows: Sequence[RowRecord]) -> Iterator[Chart]:
    yield from _depth(
        rows, "output", "Error along the model", "what each module returned, inherited error included"
    )
    yield from _depth(rows, "gradient", "Error of the gradients", "each module's own parameters' gradients")
    if counts := {row.mode: row.error.histogram for row in rows if row.error}:
        caption = "The output's elements, in ULPs of its dtype. 0.5 or less is correctly rounded."
        yield Histogram("Error in ULPs", caption, text.ULP_LABELS, dict(counts))
    yield from _causes(rows)


def every_module(rows: Sequence[RowRecord]) -> Iterator[Block]:
    modules: list[tuple[Cell, ...]] = [
        (name or "(model)", row.mode, found.effective_format, found.output, found.own, found.gradient)
        for row in rows
        for name, found in row.modules.items()
    ]
    if not modules:
        return
    modules.sort(key=lambda line: -float(line[3] or 0))
    yield Heading("Modules")
    yield Grid(
        "row",
        {
            "module": "text",
            "mode": "text",
            "ran in": "text",
            "output error": "error",
            "largest own error": "error",
            "gradient error": "error",
        },
        modules,
        "the largest output error first",
    )


def _depth(rows: Sequence[RowRecord], kind: str, title: str, what: str) -> Iterator[LogPlot]:
    rows = [row for row in rows if row.modules]
    # A container comes before its children, and would show the error of their last.
    names = list(
        dict.fromkeys(
            name
            for row in rows
            for name, found in row.modules.items()
            if getattr(found, kind) is not None
            and not any(other.startswith(f"{name}.") for other in row.modules)
        )
    )
    names = [name for name in names if name]
    if len(names) > 1:
        series = [Series(row.mode, [getattr(row.modules.get(n), kind, None) for n in names]) for row in rows]
        caption = f"The relative error against fp64 of {what}, in the order in which the modules are defined."
        yield LogPlot(title, caption, names, names, series)


def _causes(rows: Sequence[RowRecord]) -> Iterator[Bars]:
    bars = []
    for row in rows:
        if row.split and row.norm:
            parts = row.split.reduction_order, row.split.reduced_precision
            if 0 < (whole := math.hypot(*parts)) < math.inf:
                bars.append(
                    Bar(row.mode, 1, text.number(whole / row.norm), [(x / whole) ** 2 for x in parts])
                )
    if bars:
        caption = "Shares of the squared error that the ops add, and that error's relative size."
        yield Bars("Error by cause", caption, ("reduction order", "reduced precision"), bars)

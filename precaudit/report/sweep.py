"""The report of a sweep or an audit."""

import math
from collections.abc import Iterable, Iterator, Sequence

from precaudit.records.sweep import OBSERVED, ModuleError, RowRecord, SweepRecord
from precaudit.report import sweep_figures
from precaudit.report.document import (
    Block,
    Break,
    Detail,
    Heading,
    Page,
    Paragraph,
    Part,
    Table,
    Tone,
    detail,
)
from precaudit.report.sweep_wording import headline, legend, next_step
from precaudit.report.text import count, number, ulps

_MODULES_SHOWN = 6
_RING = "ring from rank "


def sweep_page(sweep: SweepRecord) -> Page:
    rows = sweep.rows
    blocks: list[Part] = [Heading(f"{sweep.title}, against fp64")]
    if emulated := _emulation(sweep):
        blocks.append(detail(Paragraph(emulated, "muted")))  # the notes repeat it, but far below the plots
    for row in rows:
        if row.failure:
            blocks.append(Paragraph(f"{row.mode}: {row.failure}"))
        if row.mode == OBSERVED and row.effective_format:
            blocks.append(Paragraph(f"observed: {_explained(row)}"))
    blocks += [Break(), _errors(rows), Paragraph(legend(sweep), "muted")]
    blocks += [Detail(lambda: sweep_figures.charts(rows)), detail(Heading("Details"))]
    if with_orders := [row for row in rows if row.order_errors]:
        blocks += [Break(), _orders(with_orders)]
    if with_modules := [row for row in rows if row.modules]:
        blocks += _worst_modules(with_modules)
    blocks += [Break(), *map(Paragraph, _notes(sweep))]
    blocks.append(Detail(lambda: sweep_figures.every_module(rows)))

    tone: Tone = "bad" if any(row.failure for row in rows) else "neutral"
    return Page(f"precaudit: {sweep.title}", headline(sweep), tone, blocks, next_step(sweep))


def module_blocks(sweep: SweepRecord) -> Iterator[Block]:
    """Every module of a model."""
    rows = [row for row in sweep.rows if row.modules]
    if not rows:
        yield Paragraph("There are no modules in this sweep.")
        return
    names = list(dict.fromkeys(name for row in rows for name in row.modules))
    yield _module_table(rows, names, "output", "output error")
    yield Break()
    yield _module_table(rows, names, "own", "largest own error of an op")
    if any(row.gradient for row in rows):
        yield Break()
        yield _module_table(rows, names, "gradient", "gradient error")


def _emulation(sweep: SweepRecord) -> str:
    """Empty if every mode ran for real."""
    emulated = dict.fromkeys(row.emulated for row in sweep.rows if row.emulated)
    return f"Emulated on the CPU: {', '.join(emulated)}." if emulated else ""


def _explained(row: RowRecord) -> str:
    shown = ", ".join(row.matches[:4]) + (f" and {len(row.matches) - 4} more" if len(row.matches) > 4 else "")
    bits = f"its bits are reproduced by: {shown}" if row.matches else "no order tried reproduces its bits"
    return f"{row.effective_format} fits it best{'' if row.failure else ', within its bound'}; {bits}"


def _table(headers: Sequence[str], lines: Iterable[Sequence[str]], names: int = 1) -> Table:
    """The first `names` columns are text, and the rest are numbers."""
    return Table(headers, list(lines), [column >= names for column in range(len(headers))])


def _cells(row: RowRecord) -> dict[str, str]:
    cells = {"mode": row.mode, "ran in": row.effective_format or "?"}
    if row.error is None:
        return cells | {"ran in": "failed"}
    cells["rel error"] = number(row.error.rel)
    if row.worst_case_rel is not None:
        cells |= {
            "probable\nbound": number(row.probable_rel),
            "worst-case\nbound": number(row.worst_case_rel),
        }
    cells |= {
        "correct\nbits": f"{row.error.bits:.1f}",
        "ULP\nmedian": ulps(row.error.ulp_median),
        "ULP\np99": ulps(row.error.ulp_p99),
    }
    if row.loss is not None:
        cells["loss"] = number(row.loss)
    if row.gradient is not None:
        cells["gradients"] = number(row.gradient.rel)
    if row.split is not None and row.norm and math.isfinite(row.error.rel):
        whose = "ops' " if row.modules else ""
        cells[f"{whose}reduced\nprecision"] = number(row.split.reduced_precision / row.norm)
        cells[f"{whose}reduction\norder"] = number(row.split.reduction_order / row.norm)
    return cells


def _errors(rows: Sequence[RowRecord]) -> Table:
    cells = [_cells(row) for row in rows]
    headers = list(dict.fromkeys(header for line in sorted(cells, key=len, reverse=True) for header in line))
    return _table(headers, ([line.get(header, "-") for header in headers] for line in cells), names=2)


def _orders(rows: Sequence[RowRecord]) -> Table:
    columns = [dict(row.order_errors) for row in rows]
    for errors in columns:
        rings = [name for name in errors if name.startswith(_RING)]
        if len(rings) > 4:
            spread = sorted(errors.pop(name) for name in rings)
            errors |= {f"best of {len(rings)} rings": spread[0], f"worst of {len(rings)} rings": spread[-1]}
    first = rows[0]
    part = first.error is not None and first.order_elements < first.error.measured
    title = "rel error by order" + (f", on {first.order_elements:,} elements" if part else "")
    names = dict.fromkeys(name for errors in columns for name in errors)
    lines = ([name, *(number(errors.get(name)) for errors in columns)] for name in names)
    return _table([title, *(row.mode for row in rows)], lines)


def _figure(row: RowRecord, name: str, kind: str) -> float | None:
    return getattr(row.modules.get(name, ModuleError(None, None, None, None)), kind)


def _module_table(rows: Sequence[RowRecord], names: Iterable[str], kind: str, title: str) -> Table:
    figures = {name: [_figure(row, name, kind) for row in rows] for name in names}
    lines = (
        [name or "(model)", *map(number, line)]
        for name, line in figures.items()
        if any(figure is not None for figure in line)
    )
    return _table([title, *(row.mode for row in rows)], lines)


def _worst_modules(rows: Sequence[RowRecord]) -> Iterator[Block]:
    """Ranked by the least accurate mode that finished, since an overflow spoils every later module alike."""
    finished = [row for row in rows if not row.failure] or rows
    leader = max(finished, key=lambda row: row.error.rel if row.error else 0)
    for kind, title in (("output", "output error"), ("gradient", "gradient error")):
        # A container that ran no op of its own only repeats the figure of its last child.
        names = [
            name for name, module in leader.modules.items() if kind != "output" or module.own is not None
        ]
        figures = {name: x for name in names if (x := _figure(leader, name, kind)) is not None}
        if len(figures) > 1:
            worst = set(sorted(figures, key=figures.__getitem__, reverse=True)[:_MODULES_SHOWN])
            hidden = (
                f", the worst {len(worst)} of {len(figures)} modules" if len(worst) < len(figures) else ""
            )
            yield Break()
            yield _module_table(rows, (name for name in figures if name in worst), kind, title + hidden)


def _notes(sweep: SweepRecord) -> Iterator[str]:
    modes_by_note: dict[str, list[str]] = {}
    for row in sweep.rows:
        for note in row.notes:
            modes_by_note.setdefault(note, []).append(row.mode)
    for note, modes in modes_by_note.items():
        yield f"{', '.join(modes)}: {note}."
    if sweep.mpmath_elements:
        yield f"Summed with mpmath, since fp64 would cancel: {count(sweep.mpmath_elements, 'element')}."
    if emulated := _emulation(sweep):
        yield emulated
    if any(row.modules for row in sweep.rows):
        yield "print(sweep.by_module()) shows every module, and print(sweep[mode].trace) the ops of one mode."

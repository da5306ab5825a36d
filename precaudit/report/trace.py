"""One run in the terminal, on one screen."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from precaudit.diagnose import accuracy
from precaudit.records.ops import OpRecord
from precaudit.records.trace import TraceRecord
from precaudit.report import text, trace_wording

_OPS_SHOWN = 6
_UNAUDITED_SHOWN = 4


def render_trace(trace: TraceRecord) -> Iterator[RenderableType]:
    yield Text(trace_wording.headline(trace), style="bold")
    if results := trace_wording.results(trace):
        yield Text(results)
    if worst := accuracy.worst_ops(trace):
        yield Text(
            f"\nOps that add most error ({min(len(worst), _OPS_SHOWN)} of {len(worst):,} places)",
            style="bold",
        )
        yield _table(worst[:_OPS_SHOWN])
        yield Text(trace_wording.LEGEND, style="dim")
    yield Text()
    yield from _unchecked(trace)
    yield from map(Text, trace_wording.coverage(trace))
    if following := trace_wording.next_step(trace):
        yield Text(following)


def _table(ops: list[OpRecord]) -> Table:
    wrapping = [Column(name, overflow="fold") for name in ("op", "module", "line")]
    figures = [Column(name, justify="right", no_wrap=True) for name in ("own error", "ULPs")]
    table = Table(*wrapping, *figures, "cause", box=None, pad_edge=False, header_style="underline")
    for op in ops:
        name = op.site.op.removeprefix("aten.")
        phase = "" if op.site.phase == "forward" or op.site.phase in name else f" ({op.site.phase})"
        cause = accuracy.cause(op)
        narrow = f" ({accuracy.narrowest(op).name})" if cause is accuracy.Cause.PRECISION else ""
        cells = (
            text.safe(name + phase),
            text.safe(op.site.module) or "-",
            text.line(op.site),
            text.number(op.own.rel),
            f"{op.own.ulp_median:.2g}" if op.own.ulp_median < 10 else f"{op.own.ulp_median:,.0f}",
            f"{cause}{narrow}",
        )
        table.add_row(*map(Text, cells))
    return table


def _unchecked(trace: TraceRecord) -> Iterator[RenderableType]:
    gaps = trace.unaudited
    if not gaps:
        if trace.ops:
            yield Text("Not checked: nothing.")
        return
    yield Text(f"Not checked ({text.count(len(gaps), 'place')})", style="bold yellow")
    for gap in gaps[:_UNAUDITED_SHOWN]:
        times = f", {gap.count:,} times" if gap.count > 1 else ""
        yield Padding(
            Text(f"{text.place(gap.site)}{times}: {text.safe(gap.reason)}."), (0, 0, 0, 2), expand=False
        )
    if len(gaps) > _UNAUDITED_SHOWN:
        yield Text(f"  and {len(gaps) - _UNAUDITED_SHOWN:,} more in run.unaudited")

"""The report of one run. In a terminal, it fits one screen."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from precaudit.diagnose import accuracy
from precaudit.diagnose.findings import findings
from precaudit.records.collector import collector_paused
from precaudit.records.findings import Finding, Severity
from precaudit.records.ops import OpRecord
from precaudit.records.trace import TraceRecord
from precaudit.report import screen, text, trace_figures, trace_wording
from precaudit.report.document import (
    Block,
    Break,
    Callout,
    Detail,
    Facts,
    Heading,
    Line,
    Page,
    Paragraph,
    Part,
    Row,
    Table,
    Tone,
    detail,
)
from precaudit.report.findings import TONES, callouts, notes
from precaudit.report.rounded import rounded_blocks
from precaudit.report.windows import outside_windows, window_blocks

_OPS_SHOWN = 5
_UNAUDITED_SHOWN = 4


def render_trace(trace: TraceRecord) -> Iterator[RenderableType]:
    return screen.render(trace_page(trace))


def render_incident(trace: TraceRecord, saved: str) -> Iterator[RenderableType]:
    """What a guard prints in the middle of a run."""
    rank = f" on rank {trace.rank}" if trace.world_size > 1 else ""
    verdict = f"precaudit: in step {trace.windows[0].start:,}{rank}, {trace.incident} is not finite."
    errors = [finding for finding in findings(trace) if finding.severity is Severity.ERROR]
    blocks = [*callouts(errors[:1]), Break(), Paragraph(f"{saved} The run goes on.".lstrip())]
    return screen.render(Page("precaudit: incident", verdict, "bad", blocks))


@collector_paused()
def trace_page(trace: TraceRecord, ranks: Sequence[TraceRecord] = ()) -> Page:
    """`ranks` are all traces of its job, each of which gets a line."""
    found = findings(trace)
    serious = [finding for finding in found if finding.severity is not Severity.NOTE]
    blocks: list[Part] = [*callouts(serious), Detail(lambda: _cautions(trace, ranks))]
    if results := trace_wording.results(trace):
        blocks += [Break(), Paragraph(results)]
    blocks += window_blocks(trace)
    blocks.append(Detail(lambda: trace_figures.charts(trace, serious)))
    blocks += _worst_ops(trace)
    blocks += rounded_blocks(trace.rounded)
    blocks.append(Detail(lambda: trace_figures.tables(trace, found)))
    blocks += [Break(), detail(Heading("What was measured"))]
    if noted := notes(found):
        blocks.append(Paragraph(noted))
    blocks += _coverage(trace)

    rank = f", rank {trace.rank} of {trace.world_size}" if trace.world_size > 1 else ""
    verdict, next_step = trace_wording.verdict(trace), trace_wording.next_step(trace)
    return Page(f"precaudit: one run{rank}", verdict, _tone(trace, serious), blocks, next_step)


def _tone(trace: TraceRecord, serious: list[Finding]) -> Tone:
    if serious:
        return TONES[serious[0].severity]
    return "warning" if trace.unaudited or trace.error or not trace.ops else "good"


def _cautions(trace: TraceRecord, ranks: Sequence[TraceRecord]) -> Iterator[Block]:
    """Few read a long page to its end, so what limits the verdict stands at the top."""
    if trace.error:
        yield Callout("The run ended early", (trace.error,), "warning")
    if trace.unaudited:
        yield _unchecked(trace)
    if len(ranks) > 1:
        rows = [(str(other.rank), trace_wording.verdict(other)) for other in ranks]
        yield Table(("rank", "verdict"), rows, (True, False))


def _worst_ops(trace: TraceRecord) -> Iterator[Block]:
    # Repeated layers run the same line, and would otherwise fill the table.
    lines = defaultdict(list)
    for op in accuracy.worst_ops(trace):
        lines[op.site.op, op.site.file, op.site.line, op.site.phase].append(op)
    if not lines:
        return
    rows = [_line_row(ops) for ops in list(lines.values())[:_OPS_SHOWN]]
    yield Heading(f"Ops that add most error ({len(rows)} of {len(lines):,})")
    yield Table(("own error", "ULPs", "op and cause; line and module"), rows, (True, True, False))
    yield Paragraph(trace_wording.LEGEND, "muted")


def _line_row(ops: list[OpRecord]) -> Row:
    op, *others = ops
    site, median = op.site, op.own.ulp_median
    name = text.op_name(site.op)
    phase = "" if site.phase == "forward" or site.phase in name else f" ({site.phase})"
    cause = accuracy.cause(op)
    narrow = f" ({accuracy.narrowest(op).name})" if cause is accuracy.Cause.PRECISION else ""
    module = f" in {site.module}" if site.module else ""
    elsewhere = f", and {text.count(len(others), 'other module')}" if others else ""
    what = Paragraph(f"{name}{phase}: {cause}{narrow}", aside=f"{text.line(site)}{module}{elsewhere}")
    return text.number(op.own.rel), f"{median:.2g}" if median < 10 else f"{median:,.0f}", what


def _unchecked(trace: TraceRecord) -> Callout:
    gaps = trace.unaudited
    lines: list[Line | Detail[Line]] = []
    for gap in gaps[:_UNAUDITED_SHOWN]:
        times = f", {gap.count:,} times" if gap.count > 1 else ""
        lines.append(f"{text.place(gap.site)}{times}: {gap.reason}.")
    if hidden := len(gaps[_UNAUDITED_SHOWN:]):
        pointer = f"and {hidden:,} more in run.unaudited"
        lines.append(detail(f"{hidden:,} more are under What was measured.", instead=[pointer]))
    return Callout(f"Not checked ({text.count(len(gaps), 'place')})", lines, "warning")


def _coverage(trace: TraceRecord) -> Iterator[Part]:
    if trace.unaudited:
        rows = [(text.place(gap.site), f"{gap.count:,}", gap.reason) for gap in trace.unaudited]
        every_place = Table(("not checked", "times", "why"), rows, (False, True, False))
        yield detail(every_place, instead=[_unchecked(trace)])
    elif trace.ops and not trace.own_only:
        yield Paragraph(f"Not checked: {outside_windows(trace) or 'nothing'}.")
    yield from map(Paragraph, trace_wording.coverage(trace))
    yield detail(Facts(list(trace.environment.items())))

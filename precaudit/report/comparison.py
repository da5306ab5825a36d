"""A comparison in the terminal."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from precaudit.records.comparison import ComparisonRecord, Verdict
from precaudit.report import comparison_wording as wording
from precaudit.report import text
from precaudit.report.document import Fact
from precaudit.report.rounded import render_rounded
from precaudit.report.source import render_quote, source_facts

_ROWS_SHOWN = 10
_SKIPPED_SHOWN = 4
_FINDINGS_SHOWN = 3
_COLOURS = {"good": "green", "warning": "yellow", "bad": "red"}


def render_comparison(comparison: ComparisonRecord) -> Iterator[RenderableType]:
    """The answer and what to do come first, and then the evidence for it."""
    yield Text(wording.headline(comparison), style=headline_style(comparison))
    yield Text()
    yield _facts(comparison)
    if rows := wording.rows(comparison):
        yield Text()
        yield _gaps(rows)
        yield Text(wording.legend(comparison), style="dim")
    yield from render_rounded(comparison.rounded)
    yield Text()
    yield from map(Text, wording.evidence(comparison))
    yield Text(wording.label(comparison), style="dim")  # with nothing added, it fits a line of 80
    if comparison.rerun and comparison.verdict is Verdict.UNDETERMINED:
        yield Text("Next: precaudit.check_runs(a, b) or precaudit diff, which rerun to settle it.")


def headline_style(comparison: ComparisonRecord) -> str:
    return f"bold {_COLOURS[wording.tone(comparison)]}"


def _gaps(rows: list[wording.Row]) -> Table:
    steps = len({row.step for row in rows}) > 1 or rows[0].step > 0
    figures = [Column(name, justify="right", no_wrap=True) for name in ("real gap", "shadows' gap")]
    table = Table(
        Column("result", overflow="fold"),
        *figures,
        "shadows",
        box=None,
        pad_edge=False,
        header_style="underline",
    )
    shown = rows if len(rows) <= _ROWS_SHOWN else sorted(rows, key=lambda row: row.agrees)[:_ROWS_SHOWN]
    for row in shown:
        name = text.safe(row.label) + (f", step {row.step}" if steps else "")
        agreement = (
            Text("none")
            if row.shadow_gap is None
            else Text("agree")
            if row.agrees
            else Text("differ", style="red")
        )
        table.add_row(Text(name), text.number(row.real_gap), text.number(row.shadow_gap), agreement)
    if len(rows) > len(shown):
        table.add_row(f"and {len(rows) - len(shown)} more in .values")
    return table


def _facts(comparison: ComparisonRecord) -> Table:
    answer, found = [*wording.facts(comparison)], [*_findings(comparison)]
    ordered = found + answer if comparison.harmful else answer + found
    table = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for name, said in (*ordered, *_limits(comparison)):
        table.add_row(name, Text(said) if isinstance(said, str) else render_quote(said))
    return table


def _findings(comparison: ComparisonRecord) -> Iterator[Fact]:
    findings = wording.findings(comparison)
    for title, finding in findings[:_FINDINGS_SHOWN]:
        yield "Finding", title
        yield from source_facts(finding.site)
        yield "", text.safe(finding.problem)
    if len(findings) > _FINDINGS_SHOWN:
        yield "Finding", f"and {len(findings) - _FINDINGS_SHOWN} more in .findings"


def _limits(comparison: ComparisonRecord) -> Iterator[Fact]:
    for warning in comparison.warnings:
        yield "Warning", text.safe(warning)
    skipped = [*map(text.safe, comparison.skipped[:_SKIPPED_SHOWN])]
    if len(comparison.skipped) > _SKIPPED_SHOWN:
        skipped.append(f"and {len(comparison.skipped) - _SKIPPED_SHOWN} more in .skipped")
    yield "Not compared", "\n".join(skipped) or "nothing"

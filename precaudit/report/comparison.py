"""The report of a comparison: the answer and what to do come first, and then the evidence for it."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from precaudit.records.comparison import ComparisonRecord, Verdict
from precaudit.records.findings import Finding
from precaudit.report import comparison_figures, screen, text
from precaudit.report import comparison_wording as wording
from precaudit.report.document import (
    Break,
    Detail,
    Fact,
    Facts,
    Heading,
    Page,
    Paragraph,
    Part,
    Row,
    Table,
    abridged,
    detail,
)
from precaudit.report.findings import fix
from precaudit.report.rounded import rounded_blocks
from precaudit.report.source import source_facts

_ROWS_SHOWN = 10
_SKIPPED_SHOWN = 4
_FINDINGS_SHOWN = 3


def render_comparison(comparison: ComparisonRecord) -> Iterator[RenderableType]:
    return screen.render(comparison_page(comparison))


def comparison_page(comparison: ComparisonRecord, names: Sequence[str] = ()) -> Page:
    """`names` say what runs a and b are, such as their files."""
    blocks: list[Part] = [Break(), _facts(comparison)]
    if rows := wording.rows(comparison):
        # The legend stands beside the first use of its terms: the plots if there are any, or else the table.
        legend = Paragraph(wording.legend(comparison), "muted")
        blocks += [detail(legend), Detail(lambda: comparison_figures.charts(comparison))]
        blocks += [Break(), detail(Heading("Evidence")), _gaps(rows), detail(instead=[legend])]
    blocks += rounded_blocks(comparison.rounded)
    blocks += [Break(), *map(Paragraph, wording.evidence(comparison))]
    blocks.append(Paragraph(wording.label(comparison), "muted"))  # with nothing added, it fits a line of 80
    if comparison.rerun and comparison.verdict is Verdict.UNDETERMINED:
        blocks.append(
            Paragraph("Next: precaudit.check_runs(a, b) or precaudit diff, which rerun to settle it.")
        )
    blocks.append(Detail(lambda: comparison_figures.every_result(comparison)))

    runs = f"{names[0]} (a) against {names[1]} (b)" if names else "two runs"
    return Page(f"precaudit: {runs}", wording.headline(comparison), wording.tone(comparison), blocks)


def _facts(comparison: ComparisonRecord) -> Facts:
    answer, found = wording.facts(comparison), _findings(comparison)
    ordered = [*found, *answer] if comparison.harmful else [*answer, *found]
    return Facts([*ordered, *_limits(comparison)])


def _findings(comparison: ComparisonRecord) -> Iterator[Fact | Detail[Fact]]:
    def described(findings: list[tuple[str, Finding]]) -> Iterator[Fact | Detail[Fact]]:
        for title, finding in findings:
            yield "Finding", Paragraph(title, "warning")
            yield from source_facts(finding.site)
            yield "", finding.problem
            if finding.remedy != comparison.remedy:
                yield detail(("", fix(finding)))

    findings = wording.findings(comparison)
    yield from described(findings[:_FINDINGS_SHOWN])
    if rest := findings[_FINDINGS_SHOWN:]:
        yield Detail(lambda: described(rest), instead=[("Finding", f"and {len(rest)} more in .findings")])


def _limits(comparison: ComparisonRecord) -> Iterator[Fact | Detail[Fact]]:
    for warning in comparison.warnings:
        yield "Warning", Paragraph(warning, "warning")
    first, *others = comparison.skipped or ("nothing",)
    skipped: list[Fact] = [("Not compared", first), *(("", other) for other in others)]
    yield from abridged(skipped, _SKIPPED_SHOWN, lambda hidden: ("", f"and {hidden} more in .skipped"))


def _gaps(rows: list[wording.Row]) -> Table:
    with_steps = any(row.step for row in rows)
    if len(rows) > _ROWS_SHOWN:
        rows = sorted(rows, key=lambda row: row.agrees)  # so that a terminal hides those that agree
    lines: list[Row] = []
    for row in rows:
        name = f"{row.label}, step {row.step}" if with_steps else row.label
        agreement = comparison_figures.agreement(row)
        shadows = Paragraph(agreement, "bad" if agreement == "differ" else "neutral")
        if agreement == "differ" and row.differing[0] < row.differing[1]:
            shadows = Paragraph(f"differ in {row.differing[0]}", "bad")
        lines.append((name, text.number(row.real_gap), text.number(row.shadow_gap), shadows))
    shown = abridged(lines, _ROWS_SHOWN, lambda hidden: (f"and {hidden} more in .values",))
    return Table(("result", "real gap", "shadows' gap", "shadows"), shown, (False, True, True, False))

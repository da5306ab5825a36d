"""What a report says about findings."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from precaudit.records.findings import Finding, Severity
from precaudit.report import text
from precaudit.report.document import Block, Break, Callout, Paragraph, Part, Tone, detail
from precaudit.report.source import source_lines

_SHOWN = 4
TONES: dict[Severity, Tone] = {Severity.ERROR: "bad", Severity.WARNING: "warning", Severity.NOTE: "neutral"}


def tally(found: list[Finding]) -> str:
    """`1 error, 2 warnings`; empty if there are only notes."""
    counts = Counter(finding.severity for finding in found)
    serious = (Severity.ERROR, Severity.WARNING)
    return ", ".join(text.count(counts[severity], severity.value) for severity in serious if counts[severity])


def notes(found: list[Finding]) -> str | None:
    """The notes in one line, each kind with its first place."""
    kinds = defaultdict(list)
    for finding in found:
        if finding.severity is Severity.NOTE:
            kinds[finding.kind].append(finding)
    listed = [
        f"{kind} at {text.place(first.site)}" + (f" and {len(more):,} more" if more else "")
        for kind, (first, *more) in kinds.items()
    ]
    return f"Notes, in run.findings: {'; '.join(listed)}." if listed else None


def by_line(found: list[Finding]) -> list[list[Finding]]:
    """Repeated layers run the same line, and have the same finding."""
    lines = defaultdict(list)
    for finding in found:
        site = finding.site
        lines[finding.kind, finding.severity, site.op, site.file, site.line, site.phase].append(finding)
    return list(lines.values())


def fix(finding: Finding) -> str:
    if finding.has_reproducer:
        return f"Fix: {finding.remedy} {offer('finding')}"
    return f"Fix: {finding.remedy}"


def offer(owner: str) -> str:
    return f'For a script that repeats it: {owner}.write_reproducer("repro.py"), or --reproducer repro.py.'


def callouts(serious: list[Finding]) -> Iterator[Part]:
    """The first few lines that have errors or warnings, each with its source, its problem and its fix."""
    lines = by_line(serious)
    for finding, *others in lines[:_SHOWN]:
        times = f", {finding.count:,} times" if finding.count > 1 else ""
        elsewhere = f", and in {text.count(len(others), 'other module')}" if others else ""
        yield Break()
        yield Callout(
            f"{finding.severity}: {finding.kind}",
            [*source_lines(finding.site), finding.problem, fix(finding)],
            TONES[finding.severity],
            where=f" at {text.place(finding.site)}{times}{elsewhere}",
        )
    if hidden := sum(map(len, lines[_SHOWN:])):
        pointer: list[Block] = [Break(), Paragraph(f"and {hidden:,} more in run.findings")]
        yield detail(Paragraph(f"{hidden:,} more are under Findings."), instead=pointer)

"""What a report says about a comparison, in plain sentences that every output format shares."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from precaudit.diagnose.accuracy import TRUE_ZERO
from precaudit.records.comparison import EQUIVALENT, Basis, ComparisonRecord, ValueGap, Verdict
from precaudit.records.findings import Finding
from precaudit.records.ops import Site
from precaudit.records.values import Kind
from precaudit.report import text
from precaudit.report.document import Fact, Tone
from precaudit.report.findings import by_line, offer
from precaudit.report.source import source_facts

_GAP = "A gap is the relative difference between the two runs."
_SHADOW = "Each run was also repeated in fp64, where rounding all but vanishes; that copy is its shadow."
_NOT_OPS = {"source": "a tensor that no traced op made", "input": "the model's input"}
"""Sites that stand for something other than an op."""
_FAULTS = ("wrong_kernel", "miscompiled")
"""The causes for which the programs are the same, and one run did not compute its program."""
_FAR = 0.5
"""A relative error at which a result says nothing of its true value. One that is all NaN measures 1."""


@dataclass(frozen=True)
class Row:
    """The results of one kind in one step, or one watched value."""

    label: str
    step: int
    real_gap: float | None
    shadow_gap: float | None
    error_a: float | None
    error_b: float | None
    agrees: bool
    differing: tuple[int, int] = (0, 0)
    """In how many of its tensors the shadows differ, and how many it has."""


def tone(comparison: ComparisonRecord) -> Tone:
    if comparison.harmful or comparison.verdict is Verdict.UNDETERMINED:
        return "warning"
    return "good" if comparison.verdict in EQUIVALENT else "bad"


def headline(comparison: ComparisonRecord) -> str:
    """The summary of harmful rounding ends with its remedy, which a report gives a line of its own."""
    return comparison.summary.removesuffix(f" {comparison.remedy}")


def facts(comparison: ComparisonRecord) -> Iterator[Fact]:
    """Where the difference starts, what it is, and what to do."""
    if comparison.harmful:
        # Then the origin is only where rounding starts, which is not what needs mending.
        yield _next_step(comparison)
    if origin := comparison.origin:
        # "Origin" reads as blame, and under a rounding verdict nothing is wrong at that place.
        title = "Runs part at" if comparison.verdict in EQUIVALENT else "Origin"
        if origin.op == "start":  # its line is only where the trace began
            module = f" of {origin.module}" if origin.module else ""
            yield title, f"the starting values{module} (run {comparison.origin_run})"
        else:
            named = replace(origin, op=_NOT_OPS.get(origin.op, origin.op))
            if len(comparison.suspects) > 1:
                several = len({(site.file, site.line) for site in comparison.suspects}) > 1
                within = "somewhere in these lines:" if several else "one of the ops at"
                yield title, f"{within} {_lines(comparison.suspects)}"
                # Nothing inside another runtime is seen, so no suspect is likelier than the others.
                title = "First seen at" if comparison.basis is Basis.MAGNITUDE else "Look first at"
            yield title, f"{text.place(named)} (run {comparison.origin_run})"
            # If the rounding is harmful, the first finding stands above, with its own source.
            if not (comparison.harmful and origin in [found.site for _, found in findings(comparison)[:1]]):
                yield from source_facts(origin)
    if comparison.difference:
        undecided = comparison.verdict is Verdict.UNDETERMINED
        yield "What is seen" if undecided else "What differs", comparison.difference
    if comparison.amplifier:
        yield "Amplified by", text.place(comparison.amplifier)
        yield from source_facts(comparison.amplifier)
    if not comparison.harmful:
        yield _next_step(comparison)
    if comparison.has_reproducer:
        yield "Reproducer", offer("comparison")


def _lines(sites: tuple[Site, ...]) -> str:
    """`model.py:12, 14; loss.py:3`."""
    files: dict[str, set[int]] = defaultdict(set)
    for site in sites:
        files[site.file].add(site.line)
    said = []
    for file, lines in files.items():
        numbers = ", ".join(map(str, sorted(lines)))
        said.append(f"{os.path.basename(file)}:{numbers}" if file else "ops without a line")
    return "; ".join(said)


def _next_step(comparison: ComparisonRecord) -> Fact:
    remedy = comparison.remedy or ""
    if comparison.verdict is Verdict.UNDETERMINED:
        return "To decide it", remedy or "Trace both runs again, from the same start and on the same data."
    if comparison.verdict not in EQUIVALENT or comparison.harmful:
        start = "at the origin" if comparison.origin else "behind the first result that differs"
        return "Remedy", remedy or f"Make both runs do the same {start}, and compare again."
    if comparison.skipped or comparison.warnings:
        caveat = "the warnings" if comparison.warnings else "what was not compared"
        return "Next", f"Read {caveat}, below. {remedy}".strip()
    # Rounding that a narrow format or a flipped choice has enlarged may still be too much for the user.
    if comparison.verdict is Verdict.REDUCED_PRECISION or comparison.amplifier:
        return "Next", remedy or "If the gap matters, use a wider format."
    return "Next", f"Nothing to fix. {remedy}".strip()


def legend(comparison: ComparisonRecord) -> str:
    """What gaps and shadows are, and how to read them under this verdict."""
    if comparison.basis is Basis.MAGNITUDE:
        return f"{_GAP} Run a is PyTorch's, and b the other runtime's. Only a has a shadow, its copy in fp64."
    if all(value.shadow_gap is None for value in comparison.values):
        return f"{_GAP} A shadow is a run's copy in fp64, and here there are not two to compare."
    if comparison.cause in _FAULTS:
        reading = "A wrong kernel need not show in the shadows: it is found by checking each op by itself."
    elif comparison.verdict is Verdict.UNDETERMINED or comparison.basis is Basis.STRUCTURE:
        reading = "Here the shadows cannot settle whether the gap is rounding."
    elif comparison.verdict in EQUIVALENT:
        reading = "Where the shadows agree, the mathematics is the same."
    else:
        reading = "Where the shadows differ too, the runs' rounding is not the reason."
    return f"{_GAP} {_SHADOW} {reading}"


def label(comparison: ComparisonRecord) -> str:
    """The verdict, cause and basis as a program sees them."""
    cause = f", cause {comparison.cause}" if comparison.cause else ""
    basis = f", basis {comparison.basis}" if comparison.basis is not Basis.NONE else ""
    return f"verdict {comparison.verdict}{cause}{basis}"


def rows(comparison: ComparisonRecord) -> list[Row]:
    """For the step that decided the verdict, and for the last."""
    values = comparison.values
    if not values:
        return []
    deciding = next((v for v in values if not v.agrees), None) or next(
        (v for v in values if not v.identical), values[0]
    )
    groups = defaultdict(list)
    for value in values:
        if value.step in (deciding.step, values[-1].step):
            groups[value.step, value.kind, value.name if value.kind is Kind.WATCHED else ""].append(value)
    return [_pooled(name, group) for (_, _, name), group in groups.items()]


def _pooled(name: str, group: list[ValueGap]) -> Row:
    size = math.hypot(*(value.norm for value in group))

    def pool(field: str) -> float | None:
        figures = [(getattr(value, field), value.norm) for value in group]
        if any(figure is None for figure, _ in figures):
            return None
        return (
            math.hypot(*(figure * norm for figure, norm in figures if norm)) / size if size else figures[0][0]
        )

    first = group[0]
    names = {value.name for value in group}
    alone = first.name if first.kind is Kind.OUTPUT else f"{first.kind} {first.name}"
    title = name or (alone if len(names) == 1 else text.count(len(names), first.kind))
    figures = pool("real_gap"), pool("shadow_gap"), pool("error_a"), pool("error_b")
    differing = {value.name for value in group if not value.agrees}
    return Row(title, first.step, *figures, not differing, (len(differing), len(names)))


def closer(comparison: ComparisonRecord) -> str | None:
    """Which run is closer to fp64."""
    measured = [row for row in rows(comparison) if row.error_a or row.error_b]
    # A shadow that cannot decide the verdict is no yardstick either.
    if not measured or comparison.verdict in (Verdict.IDENTICAL, Verdict.UNDETERMINED):
        return None
    # An error counts only finite numbers, so a run that is NaN in fp64 too would seem exact.
    gaps = [gap for value in comparison.values for gap in (value.real_gap, value.shadow_gap) if gap]
    if not all(map(math.isfinite, gaps)):
        return None
    row = max(measured, key=lambda row: max(row.error_a or 0, row.error_b or 0))
    a, b = row.error_a or 0.0, row.error_b or 0.0
    figures = f"{row.label}: {text.number(a)} in a, {text.number(b)} in b"
    # Data is kept as digests, which give no distance. Its errors then cannot add up to the gap, as they must.
    if (row.real_gap or 0) > 2 * (a + b + (row.shadow_gap or 0)):
        return None
    # Two different programs have two different shadows, and the nearer run is not the right one for that.
    if comparison.verdict not in EQUIVALENT and row.shadow_gap is not None and not row.agrees:
        off = f"run a is off by {text.number(a)} and b by {text.number(b)}"
        return f"Against its own shadow, {off} ({row.label})."
    if min(a, b) > TRUE_ZERO:
        return f"Both runs' errors in {row.label} dwarf its true value, which is normal only if that is zero."
    if min(a, b) > _FAR:
        return f"Neither run is close to fp64 ({figures})."
    if max(a, b) < 1.5 * min(a, b):
        return f"Both runs are about equally close to fp64 ({figures})."
    return f"Run {'a' if a < b else 'b'} is closer to fp64 ({figures})."


def division(comparison: ComparisonRecord) -> str | None:
    """How the gap divides between reduction order and reduced precision."""
    share = comparison.precision_share
    if share is None:
        return None
    if comparison.verdict is Verdict.REDUCED_PRECISION and share < 0.5:
        if not share:
            return None
        part = f"{share:.0%}" if share >= 0.01 else "under 1%"
        return (
            f"The narrower format decides the verdict, but it makes only {part} of the rounding in the ops "
            "that differ. The rest is reduction order."
        )
    order, precision = f"{1 - share:.0%}", f"{share:.0%}"
    said = f"Of the rounding in the ops that differ, {order} is reduction order"
    if "0%" in (order, precision):
        kind = "reduction order" if precision == "0%" else "reduced precision"
        said = f"The rounding in the ops that differ is {kind}"
    else:
        said += f" and {precision} reduced precision"
    if comparison.verdict is Verdict.REDUCTION_ORDER and share > 0.5:
        return f"{said}: the order starts the gap, and the narrow format that both runs share sets its size."
    return f"{said}."


def resolution(comparison: ComparisonRecord) -> str | None:
    if not comparison.resolution or comparison.basis is Basis.BITS:
        return None
    if comparison.basis is Basis.STRUCTURE:
        return (
            f"A change of under {text.number(comparison.resolution)} that alters no op would not have shown."
        )
    return (
        f"A change of formula that moved a result by {text.number(comparison.resolution)} would have shown."
    )


def findings(comparison: ComparisonRecord) -> list[tuple[str, Finding]]:
    """One entry for each line and kind, with a title that says which runs have it."""
    entries = []
    for group in by_line(list(comparison.findings)):
        first, runs = group[0], {finding.run for finding in group}
        if first.site == comparison.origin and comparison.cause in _FAULTS:
            continue  # the verdict has said all of it
        who = "both runs" if len(runs) > 1 else f"run {first.run}"
        entries.append((f"{first.kind} in {who}, at {text.place(first.site)}", first))
    return entries


def environment(comparison: ComparisonRecord) -> str | None:
    differing = "; ".join(f"{name} {a} against {b}" for name, a, b in comparison.environment)
    return f"The environments differ: {differing}." if differing else None


def evidence(comparison: ComparisonRecord) -> list[str]:
    """Every sentence of evidence beside the table of gaps."""
    said = (
        closer(comparison),
        *comparison.evidence,
        division(comparison),
        resolution(comparison),
        environment(comparison),
    )
    return [sentence for sentence in said if sentence]

"""The charts of a comparison, and its table of every result."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from precaudit.records.comparison import EQUIVALENT, BoundaryGap, ComparisonRecord, ValueGap
from precaudit.records.ops import Phase, Site
from precaudit.records.values import RESULTS, Kind
from precaudit.report import comparison_wording as wording
from precaudit.report import text
from precaudit.report.document import Block, Grid, Heading, LogPlot, Series

_REAL, _SHADOWS = "real gap", "shadows' gap"


def charts(comparison: ComparisonRecord) -> Iterator[LogPlot]:
    along = _along(comparison)
    if len(along.labels) > 1:  # a single result has no course to draw
        yield along
    yield from _over_steps(comparison)


def agreement(gap: ValueGap | wording.Row) -> str:
    """Of the shadows."""
    if gap.shadow_gap is None:
        return "none"
    return "agree" if gap.agrees else "differ"


def _origin_mark(comparison: ComparisonRecord) -> str:
    return "runs part" if comparison.verdict in EQUIVALENT else "origin"


def _position(site: Site, boundaries: Sequence[BoundaryGap], values: Sequence[ValueGap]) -> int:
    """Where a site falls among the boundaries and the results that follow them."""
    if site.op in ("start", "input") or (site.op == "source" and site.module):
        return next(
            (i for i, b in enumerate(boundaries) if site.op == "source" and b.module == site.module), 0
        )
    if site.phase is not Phase.OPTIMIZER:
        # An op's effect shows at its module's exit: the output going forward, and the input going back.
        leaving = "<out>" if site.phase is Phase.FORWARD else "<in>"
        exits = [
            i
            for i, b in enumerate(boundaries)
            if b.phase is site.phase and b.module == site.module and b.name.endswith(leaving)
        ]
        parted = next((i for i, b in enumerate(boundaries) if not b.agrees), None)
        # An op with no module may come after the model, and then only the results show it.
        afterwards = not site.module and parted is None and not all(value.agrees for value in values)
        if exits and not afterwards and (parted is None or parted > exits[0]):
            return next((i for i in exits if not boundaries[i].agrees), exits[0])
        if parted is not None:
            return parted
    kinds = {Phase.FORWARD: RESULTS, Phase.BACKWARD: (Kind.GRADIENT,), Phase.OPTIMIZER: (Kind.PARAMETER,)}
    candidates = [i for i, value in enumerate(values) if value.kind in kinds[site.phase]] or [0]
    return len(boundaries) + min(
        candidates,
        key=lambda i: (
            values[i].agrees,
            values[i].identical,
            values[i].name.rpartition(".")[0] != site.module,
        ),
    )


def _along(comparison: ComparisonRecord) -> LogPlot:
    step, boundaries = wording.rows(comparison)[0].step, comparison.boundaries
    values = sorted((v for v in comparison.values if v.step == step), key=lambda v: RESULTS.index(v.kind))
    errors = [max(v.error_a or 0, v.error_b or 0) or None for v in values]
    sites = {}
    if comparison.origin:
        sites[_origin_mark(comparison)] = comparison.origin
    if comparison.amplifier and comparison.amplifier.step == step:
        sites["amplifier"] = comparison.amplifier
    marks = [
        (_position(site, boundaries, values), f"{name}: {text.brief_place(site)}")
        for name, site in sites.items()
    ]
    return LogPlot(
        "Where the runs part" + (f", in step {step}" if comparison.values[-1].step else ""),
        "From left to right, what crosses each module's boundary, and then the results. Only for those does "
        "a trace keep the real gap."
        if boundaries
        else "The results, in the order in which they are made.",
        labels=[f"{b.name} ({b.phase})" for b in boundaries] + [f"{v.kind} {v.name}" for v in values],
        ticks=[b.module or b.name for b in boundaries] + [v.name for v in values],
        series=[
            Series(_SHADOWS, [gap.shadow_gap for gap in (*boundaries, *values)]),  # type: ignore[attr-defined]
            Series(_REAL, [*(None for _ in boundaries), *(v.real_gap for v in values)], dots=True),
            Series(
                "the worse run's distance from its shadow", [*(b.error or None for b in boundaries), *errors]
            ),
        ],
        bands=[b.phase.value for b in boundaries]
        + [f"{v.kind}s".replace("watcheds", "watched") for v in values],
        marks=marks,
    )


def _over_steps(comparison: ComparisonRecord) -> Iterator[LogPlot]:
    by_step = defaultdict(list)
    for value in comparison.values:
        by_step[value.step].append(value)
    if len(by_step) < 2:
        return
    steps = sorted(by_step)
    pooled = (wording.rows(replace(comparison, values=tuple(by_step[step]))) for step in steps)
    worst = [max(rows, key=lambda row: row.real_gap or 0) for rows in pooled]
    origin = comparison.origin
    yield LogPlot(
        "Gaps over steps",
        "In each step, the kind of result with the largest real gap, taken as one vector.",
        labels=[f"step {row.step}: {row.label}" for row in worst],
        ticks=[f"step {step}" for step in steps],
        series=[
            Series(_SHADOWS, [row.shadow_gap for row in worst]),
            Series(_REAL, [row.real_gap for row in worst], dots=True),
        ],
        marks=[(steps.index(origin.step), _origin_mark(comparison))]
        if origin and origin.step in steps
        else [],
    )


def every_result(comparison: ComparisonRecord) -> Iterator[Block]:
    if not comparison.values:
        return
    ordered = sorted(comparison.values, key=lambda v: (v.agrees, v.step, -(v.shadow_gap or 0)))
    yield Heading("Every result")
    yield Grid(
        "result",
        {
            "step": "integer",
            "kind": "text",
            "name": "text",
            _REAL: "error",
            _SHADOWS: "error",
            "allowed": "error",
            "error of a": "error",
            "error of b": "error",
            "shadows": "text",
        },
        [
            (
                *(v.step, v.kind + (f" ({v.combined})" if v.combined else ""), v.name),
                *(v.real_gap, v.shadow_gap, v.tolerance, v.error_a, v.error_b, agreement(v)),
            )
            for v in ordered
        ],
        "those whose shadows differ first",
    )

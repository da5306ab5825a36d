"""What cast and quantised tensors mean for a verdict."""

import math
from collections import Counter
from dataclasses import replace

from precaudit.diagnose.compare.clues.clue import Clue, Doubt
from precaudit.diagnose.compare.clues.mismatch import Mismatch, touches
from precaudit.diagnose.compare.locate.divergence import Divergence, Side
from precaudit.diagnose.compare.match.gaps import Relation
from precaudit.diagnose.compare.match.runs import Run
from precaudit.diagnose.compare.outcome import Origin, Outcome, listed
from precaudit.records.ops import Phase
from precaudit.records.rounded import Rounded, Standing
from precaudit.records.values import Kind

_OUTLIERS = 0.02
"""Calibrating by the 1st and 99th percentile cuts off this share on purpose."""
_ALIKE = 0.01
"""Two runs of one quantiser lose the same, but for the few values that rounding tips over."""


def of_run(run: Run) -> list[Rounded]:
    return [replace(each, run=run.label) for trace in run.traces.values() for each in trace.rounded]


def _behind(side: Side, standing: Standing) -> list[Rounded]:
    """Those that the disagreeing results depend on."""
    found = (each for each in of_run(side.run) if each.standing is standing)
    return [each for each in found if (each.node, each.site.rank) in side.cone]


def misfit(fork: Divergence) -> Mismatch | None:
    for side in fork.sides:
        starts = side.run.seen(Kind.START)
        for each in _behind(side, Standing.MISFIT):
            if each.name in starts:
                remedy = "Check the scale, its axis and the zero point with which this layer was quantised."
                what, detail = "the quantised weights and their originals", f"{each.name}: {each.detail}"
                return Mismatch(Relation.DIFFERENT, side, starts[each.name][0], what, detail, remedy)
    return None


def unchecked(fork: Divergence) -> Clue | None:
    """A weight that may be the other run's, quantised in a way that was not seen."""
    for side, other in (fork.sides, fork.sides[::-1]):
        theirs = {(each.name, each.format) for each in of_run(other.run) if each.is_quantised}
        for each in _behind(side, Standing.UNCHECKED):
            if (each.name, each.format) not in theirs:
                subject = f"{each.name} of run {each.run}"
                return Clue(Doubt.UNCHECKED_WEIGHT, subject, Origin(side.run.label, each.site), each.detail)
    return None


def folded(fork: Divergence, mismatch: Mismatch) -> Clue | None:
    """Weights differ, but one run has more of them, which the other may hold folded in."""
    if mismatch.seen.kind is not Kind.START:
        return None
    used = [
        [name for name in names if touches(side.cone, side, side.run.seen(Kind.START)[name])]
        for side, names in zip(fork.sides, fork.start.alone, strict=True)
    ]
    # Fusing changes the number of tensors, but not that of their elements.
    sizes = [
        sum(side.run.seen(Kind.START)[name][0].value.numel for name in names)
        for side, names in zip(fork.sides, used, strict=True)
    ]
    if len(used[0]) == len(used[1]) or sizes[0] == sizes[1]:
        return None
    index = len(used[1]) > len(used[0])
    said = f"{mismatch.detail}, and only {'ab'[index]} has {listed(used[index], 3)}"
    return Clue(Doubt.FOLDED, "ab"[index], mismatch.origin, said)


def saturating(a: Run, b: Run) -> Rounded | None:
    """The quantiser that cuts off most, if that is more than a clipping of outliers."""
    found = (each for run in (a, b) for each in of_run(run) if each.saturated > _OUTLIERS)
    return max(found, key=lambda each: each.saturated, default=None)


def quantised_shadows(fork: Divergence) -> Clue | None:
    """A quantiser that the other run lacks, and that rounded the shadows or clipped their gradients."""
    repeated = [[e for e in of_run(side.run) if e.standing is Standing.REPEATED] for side in fork.sides]
    counts = [Counter(each.format for each in side) for side in repeated]
    # If both quantise as often, and one to no known format, their shadows compare as they are.
    alike = counts[0].total() == counts[1].total() and "int" in counts[0] + counts[1]
    for index, side in enumerate(() if alike else fork.sides):
        for each in repeated[index]:
            ref = each.node or 0, each.site.rank
            if counts[index][each.format] > counts[1 - index][each.format] and (
                ref in side.cone or side.before(ref)
            ):
                origin = Origin(side.run.label, each.site)
                return Clue(Doubt.QUANTISED, each.run, origin, _said(each), remedy=each.detail)
    backward_only = all(result.kind not in (Kind.OUTPUT, Kind.WATCHED) for result in fork.now.disagreeing)
    for side in fork.sides if backward_only else ():
        for each in of_run(side.run):
            clipping = (
                n
                for n in fork.changed
                if n.site.phase is Phase.BACKWARD and n.site.module == each.site.module
            )
            if each.saturated and not each.name and any(clipping):
                return Clue(Doubt.CLIPPED, each.run, Origin(side.run.label, each.site), _said(each))
    return None


def narrower(a: Run, b: Run) -> Outcome | None:
    """The tensor that lost most among those that one run keeps in fewer bits than the other."""
    found = [[each for each in of_run(run) if each.error and each.format != "fp32"] for run in (a, b)]
    counts = [Counter(each.format for each in side) for side in found]
    extra = [
        each
        for side, ours, theirs in zip(found, counts, counts[::-1], strict=True)
        for each in side
        if ours[each.format] > theirs[each.format] and (each.format != "int" or not theirs)
    ]
    extra = extra or _coarser(*found)
    if not extra:
        return None
    worst = max(extra, key=lambda each: each.error or 0.0)
    name = "integers" if worst.format == "int" else worst.format
    does = f"quantises to {name}" if worst.is_quantised else f"starts from values that were rounded to {name}"
    remedy = "If the gap matters, keep the layers that lose most in a wider format."
    return Outcome(
        f"the mathematics is the same, and run {worst.run} {does}",
        Origin(worst.run or "", worst.site),
        f"{_said(worst)}; no tensor loses more",
        remedy,
    )


def _coarser(ours: list[Rounded], theirs: list[Rounded]) -> list[Rounded]:
    """With the same formats, one run may still lose more, by coarser groups or a poorer scale."""
    lost = [math.hypot(*(each.error or 0.0 for each in side if each.is_quantised)) for side in (ours, theirs)]
    return (
        [] if math.isclose(*lost, rel_tol=_ALIKE) or not all(lost) else ours if lost[0] > lost[1] else theirs
    )


def _said(each: Rounded) -> str:
    lost = f" with an error of {each.error:.1e}" if each.error is not None else ""
    beyond = f", and {each.saturated:.1%} of it saturated" if each.saturated else ""
    name = "integers" if each.format == "int" else each.format
    return f"{each.name or 'a tensor'} is rounded to {name}{lost}{beyond}"

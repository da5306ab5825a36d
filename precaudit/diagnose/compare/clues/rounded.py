"""What cast and quantised tensors mean for a verdict."""

import math
from collections import Counter
from dataclasses import replace

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.clues.clue import Clue
from precaudit.diagnose.compare.clues.mismatch import Mismatch, touches
from precaudit.diagnose.compare.locate.divergence import Divergence, Side
from precaudit.diagnose.compare.match.gaps import Relation
from precaudit.diagnose.compare.match.runs import Run
from precaudit.diagnose.compare.outcome import Origin, Outcome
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
                return Mismatch.of(Relation.DIFFERENT, side, starts[each.name][0], messages.MISFIT, each=each)
    return None


def unchecked(fork: Divergence) -> Clue | None:
    """A weight that may be the other run's, quantised in a way that was not seen."""
    for side, other in (fork.sides, fork.sides[::-1]):
        theirs = {(each.name, each.format) for each in of_run(other.run) if each.is_quantised}
        for each in _behind(side, Standing.UNCHECKED):
            origin = Origin(side.run.label, each.site)
            if (each.name, each.format) not in theirs:
                return Clue(messages.UNCHECKED_WEIGHT, origin, each=each)
            if _has_other_levels(fork, side, each):
                return Clue(messages.QUANTISED_TWICE, origin, each=each)
    return None


def _has_other_levels(fork: Divergence, side: Side, each: Rounded) -> bool:
    """One original has other levels in the same format if groups, scales or a cast on the way differ."""
    starts, ref = side.run.seen(Kind.START), (each.node, each.site.rank)
    return any(
        relation not in (Relation.SAME, None) and ref in side.run.refs(starts.get(name, ()))
        for name, relation in fork.start.relations.items()
    )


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
    return Clue(messages.FOLDED, mismatch.origin, run="ab"[index], detail=mismatch.detail, names=used[index])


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
                return Clue(messages.QUANTISED, origin, run=each.run, seen=_said(each), remedy=each.detail)
    if any(result.kind in (Kind.OUTPUT, Kind.WATCHED) for result in fork.now.disagreeing):
        return None
    backward = {node.site.module for node in fork.changed if node.site.phase is Phase.BACKWARD}
    for each in (*of_run(fork.a), *of_run(fork.b)):
        if each.saturated and not each.name and each.site.module in backward:
            return Clue(messages.CLIPPED, Origin(each.run or "", each.site), run=each.run, seen=_said(each))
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
    message = messages.QUANTISES if worst.is_quantised else messages.STARTS_ROUNDED
    origin = Origin(worst.run or "", worst.site)
    return message.at(origin, run=worst.run, format=_format(worst), loss=_said(worst))


def _coarser(ours: list[Rounded], theirs: list[Rounded]) -> list[Rounded]:
    """With the same formats, one run may still lose more, by coarser groups or a poorer scale."""
    lost = [math.hypot(*(each.error or 0.0 for each in side if each.is_quantised)) for side in (ours, theirs)]
    if math.isclose(*lost, rel_tol=_ALIKE) or not all(lost):
        return []
    return ours if lost[0] > lost[1] else theirs


def _said(each: Rounded) -> str:
    return messages.LOSS_OF(name=each.name or "a tensor", format=_format(each), each=each)


def _format(each: Rounded) -> str:
    return "integers" if each.format == "int" else each.format

"""Explaining a rounding gap that starts in a compiled graph or a custom kernel."""

import math

from precaudit.diagnose import accuracy
from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.diagnose.compare.outcome import Origin, Outcome
from precaudit.numerics.formats import FP32
from precaudit.records.graph import Fused
from precaudit.records.soundness import working_format

_REORDERED = 64 * FP32.eps
"""What another order of fp32 sums may do. One rounding to 16 bits is at least 64 times as much."""


def parted(run: Run, cone: set[Ref]) -> dict[Ref, Fused]:
    """The kernels' results that have other bits than those of their references, in the order of execution."""
    return {ref: fused for ref in sorted(cone) if (fused := run.node(ref).fused) and fused.gap}


def said(fused: Fused) -> str:
    return (messages.GRAPH_GAP if fused.compiled else messages.KERNEL_GAP)(fused=fused)


def blind_spot(a: Run, b: Run, cones: tuple[set[Ref], set[Ref]]) -> tuple[str, ...]:
    """The shadows show a change of the mathematics. A kernel's fault has to stand out from its rounding."""
    allowed = []
    for run, cone in zip((a, b), cones, strict=True):
        for ref, fused in parted(run, cone).items():
            if ref in run.ops and not accuracy.is_noise(run.ops[ref]) and fused.allowed < math.inf:
                allowed.append(fused.allowed)
    return (messages.BLIND_SPOT(allowed=max(allowed)),) if allowed else ()


def skipped_roundings(a: Run, b: Run, cones: tuple[set[Ref], set[Ref]]) -> Outcome | None:
    """Eager 16-bit ops round every result. A compiled kernel rounds only what it stores."""
    for run, other, cone, theirs in ((b, a, cones[1], cones[0]), (a, b, *cones)):
        if parted(other, theirs):
            continue
        for ref, fused in parted(run, cone).items():
            fmt = working_format(run.ops[ref]) if ref in run.ops else FP32
            if fmt.precision >= FP32.precision or fused.gap <= _REORDERED:
                continue
            message = messages.FUSED_GRAPH if fused.compiled else messages.FUSED_KERNEL
            return message.at(Origin.at(run, ref), run=run, other=other, format=fmt, seen=said(fused))
    return None

"""Setting aside early differences that are too small to account for the gap."""

import math
from dataclasses import dataclass

from precaudit.diagnose.compare.locate import programs
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.records.graph import Role
from precaudit.records.ops import KINKED, Site
from precaudit.records.soundness import working_format

JUMP = 100
"""A gap that grows this many times more than the runs' own rounding errors do has a cause of its own. One
projection of a tensor understates its gap as much only once in a hundred times."""
SATURATED = 0.25
"""An error this large has stopped growing, and no longer shows how much a run amplifies."""
_SPREAD = 8
"""Values that the later cause does not reach may still lie this much further apart than any before it."""
_UNLIKELY = 1e-3
"""The expected number of flips below which none is assumed. This only chooses the origin."""
_STEPWISE = ("round", "floor", "ceil", "trunc", "sign", "sgn", "fmod", "remainder", "floor_divide")


@dataclass(frozen=True)
class Apart:
    """A value whose shadows disagree. The figures are relative."""

    name: str
    site: Site
    nodes: tuple[int, int]
    """When run a wrote it, and when run b did."""
    gap: float
    error: float


@dataclass(frozen=True)
class Aside:
    first: Apart
    """The earliest of the differences that were set aside."""
    slack: float
    """The gap up to which two values count as the same."""


def set_aside(a: Run, b: Run, apart: list[Apart], final: float) -> Aside | None:
    """Finds the last jump of the gap on the way to the results, whose gap is `final`."""
    formats = _roundoffs(a), _roundoffs(b)
    ordered = sorted(apart, key=lambda value: value.nodes[1])
    found, earlier = None, 0.0
    for value in ordered:
        roundoff = max(_roundoff_at(table, node) for table, node in zip(formats, value.nodes, strict=True))
        jumps = 0 < value.error < SATURATED and exceeds(value.gap, earlier, value.error / roundoff)
        if earlier and jumps and exceeds(final, earlier):
            found = Aside(ordered[0], _SPREAD * earlier)
        earlier = max(earlier, value.gap)
    return found


def exceeds(gap: float, cause: float, amplification: float = 1.0) -> bool:
    """Whatever magnifies a cause magnifies rounding errors too, so those measure the `amplification`."""
    return gap > JUMP * cause * max(1.0, amplification)


def may_flip(run: Run, refs: set[Ref], slack: float) -> bool:
    """Whether a gap of `slack` could change a decision among these nodes, which is a jump without a cause."""
    elements = 0
    for ref in refs & run.derived:
        node = run.node(ref)
        if node.role is Role.DECISION or node.site.op in KINKED or programs.op_name(node) in _STEPWISE:
            elements += max(math.prod(run.node(read).shape) for read in (ref, *run.inputs(ref)))
    # About one element in 1/slack lies near enough to an edge, and some distributions crowd there.
    return elements * slack > _UNLIKELY


def _roundoffs(run: Run) -> dict[float, int]:
    """For each format's unit roundoff, the first node that works in it."""
    found: dict[float, int] = {}
    for (key, _), op in sorted(run.ops.items()):
        found.setdefault(working_format(op).unit_roundoff, key)
    return found


def _roundoff_at(firsts: dict[float, int], node: int) -> float:
    return max((roundoff for roundoff, first in firsts.items() if first <= node), default=2.0**-53)

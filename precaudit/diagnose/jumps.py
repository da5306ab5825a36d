"""Where a run's error grows far beyond what its ops add."""

import math
from typing import NamedTuple

from precaudit.diagnose.accuracy import is_noise
from precaudit.diagnose.findings.flow import Flow
from precaudit.records.ops import KINKED, OpRecord
from precaudit.records.trace import TraceRecord

CLEAR_JUMP = 30
"""Sampled errors are good to a factor of about ten, so a smaller jump may be the samples' alone."""


class Jump(NamedTuple):
    op: OpRecord
    before: float
    after: float
    kinked: bool
    """At the gradient of a function with a corner, or just after it, since a sample can miss it."""


def largest_jump(trace: TraceRecord) -> Jump | None:
    """The op whose total error most exceeds both its own and that of its inputs, if a result feels that."""
    flow, jumps = Flow(trace), []
    for op in trace.ops:
        if op.total and CLEAR_JUMP * op.own.rel < op.total.rel < math.inf and not is_noise(op):
            before = max(op.own.rel, flow.arriving(op.node))
            if 0 < CLEAR_JUMP * before < op.total.rel:
                nearby = (flow.nodes[key].site.op for key in (op.node, *flow.ancestors(op.node, 2)))
                kinked = any(name in KINKED for name in nearby)
                # A kink changes a few elements, which the samples of the next ops may miss.
                if kinked or flow.effect_in_use(op.node).carried > 2 * before:
                    jumps.append(Jump(op, before, op.total.rel, kinked))
    return max(jumps, key=lambda jump: jump.after / jump.before, default=None)

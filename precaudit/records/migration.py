"""Bringing a trace of an older format up to date."""

import re
from dataclasses import replace

from precaudit.numerics.formats import find_format, get_format
from precaudit.records.graph import HostRead, Node, Role, Taint
from precaudit.records.ops import OpRecord
from precaudit.records.sealing import sealed
from precaudit.records.soundness import attributed
from precaudit.records.trace import TraceRecord
from precaudit.records.values import Kind, Observation

_QUOTED = re.compile(r"\b(\w*(?:Error|Exception|Interrupt|Exit|Iteration))(?:: |\().*", re.DOTALL)
"""An exception's type and text, which came last in a reason."""


def up_to_date(trace: TraceRecord, version: int) -> TraceRecord:
    for migrate in (_from_format_1, _from_format_2)[version - 1 :]:
        trace = migrate(trace)
    return trace


def _from_format_2(trace: TraceRecord) -> TraceRecord:
    """It holds the user's data and the texts of exceptions, which no report of it may repeat."""
    observations, nodes = sealed(trace.observations, trace.nodes, trace.steps)
    return replace(
        trace,
        observations=observations,
        nodes=nodes,
        models=_models(trace),
        error=trace.error and trace.error.partition(": ")[0],
        unaudited=[replace(gap, reason=_without_quote(gap.reason)) for gap in trace.unaudited],
        kept=[replace(kept, refusal=_without_quote(kept.refusal)) for kept in trace.kept],
    )


def _models(trace: TraceRecord) -> tuple[str, ...]:
    """A further model's prefix is the name of its class, and it is called outside any other module."""
    called = dict.fromkeys(seen.site.module for seen in trace.observations if seen.kind is Kind.INPUT)
    return ("", *(name for name in called if name[:1].isupper() and "." not in name))


def _without_quote(reason: str) -> str:
    cut = _QUOTED.sub(r"\1", reason)
    return cut + ")" * (cut.count("(") - cut.count(")"))


def _from_format_1(trace: TraceRecord) -> TraceRecord:
    """What it lacks is derived from its nodes and records."""
    ops = {op.node: op for op in trace.ops}
    nodes: dict[int, Node] = {}
    for key, node in trace.nodes.items():
        taint = Taint.UNAUDITED * (node.role is Role.ADOPTED) | Taint.FORCED * node.forced
        for earlier in node.inputs:
            taint |= nodes[earlier].taint if earlier in nodes else 0
        nodes[key] = replace(node, taint=taint, read=_read(node, ops) if node.role is Role.ESCAPE else None)

    def tainted(seen: Observation) -> Observation:
        return replace(seen, taint=nodes[seen.node].taint) if seen.node in nodes else seen

    return replace(
        trace,
        nodes=nodes,
        ops=[_attributed(op, nodes) for op in trace.ops],
        observations=[*map(tainted, trace.observations)],
    )


def _read(node: Node, ops: dict[int, OpRecord]) -> HostRead:
    """Format 1 does not say what Python did with a value, so it may have gone anywhere."""
    totals = [ops[key].total for key in node.inputs if key in ops]
    error = max((total.rel for total in totals if total), default=0.0)
    return HostRead(error, reaches=True)


def _attributed(op: OpRecord, nodes: dict[int, Node]) -> OpRecord:
    given = [find_format(nodes[key].dtype) for key in nodes[op.node].inputs if key in nodes]
    working = min((get_format(op.dtype), *filter(None, given)), key=lambda fmt: fmt.precision)
    return attributed(replace(op, working_format=working.name))

"""Recognising a rank whose graph tells nothing that another rank's does not, and keeping it without one."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from precaudit.diagnose import accuracy
from precaudit.diagnose.compare.rounding import adds_narrowly
from precaudit.diagnose.faults import faults
from precaudit.diagnose.findings import findings
from precaudit.records.file import ARRAY_FIELDS
from precaudit.records.findings import Severity
from precaudit.records.graph import Node
from precaudit.records.ops import OpRecord, Site
from precaudit.records.soundness import is_wrong_in_small_elements, working_format
from precaudit.records.trace import TraceRecord
from precaudit.records.values import Kind, Observation, Value

_WORSE = 64
"""A boundary's tolerance comes from its error, with a margin of 512. This leaves 8 of that."""
_BOUNDARIES = Kind.BOUNDARY, Kind.BOUNDARY_GRADIENT
_STATE = Kind.START, Kind.GRADIENT, Kind.PARAMETER, Kind.BUFFER, Kind.SOURCE


@dataclass(frozen=True)
class Likeness:
    program: bytes
    """Of all in a graph that bears on the verdict while the shadows agree."""
    details: bytes
    """Of what else does once they part."""
    errors: np.ndarray | None
    """The error at each boundary. None for a rank that has more to tell than its digests hold."""

    def is_covered_by(self, other: "Likeness") -> bool:
        if self.program != other.program or self.errors is None or other.errors is None:
            return False
        return bool((self.errors <= _WORSE * other.errors).all())


def likeness(trace: TraceRecord) -> Likeness:
    ops = {op.node: op for op in trace.ops}
    serious = [f for f in findings(trace) if f.severity is not Severity.NOTE]
    program = _digest(
        (_program(key, node, ops.get(key)) for key, node in trace.nodes.items()),
        map(_observed, trace.observations),
        sorted((f.kind, f.severity.level, f.site.place, f.site.step) for f in serious),
        ((gap.site.place, gap.reason) for gap in trace.unaudited),
        ((each.name, each.node, each.format, each.standing) for each in trace.rounded),
        (kept.nodes for kept in trace.kept),
        ((step.summarised, step.evaluating, step.switched, step.frozen) for step in trace.steps),
    )
    details = _digest(map(_details, trace.nodes.values()))
    if faults(trace) or any(map(is_wrong_in_small_elements, trace.ops)):
        return Likeness(program, details, None)
    crossing = (ops.get(seen.node or -1) for seen in trace.observations if seen.kind in _BOUNDARIES)
    return Likeness(program, details, np.array([_error(op) for op in crossing]))


def _program(key: int, node: Node, op: OpRecord | None) -> tuple[Any, ...]:
    place = key, node.site.place, node.site.step, node.site.replayed
    computed = node.role, node.inputs, node.arguments, node.output, node.dtype, node.returned, node.restored
    doubts = node.taint, node.forced, node.unexplained, node.largest is None, node.fused and node.fused.inside
    if op is None:
        return place, computed, doubts
    formats = accuracy.narrowest(op).name, working_format(op).name, adds_narrowly(op), op.own.sampled
    return place, computed, doubts, formats


def _observed(seen: Observation) -> tuple[Any, ...]:
    """Ranks that start from other parameters are no copies, unless those are shards of one."""
    start = seen.value.digest if seen.kind is Kind.START and not seen.value.sharded else None
    return seen.kind, seen.name, seen.node, seen.call, seen.taint, start


def _details(node: Node) -> tuple[Any, ...]:
    read = node.read and (bool(node.read.error), node.read.reaches)
    # A number that is only logged differs on every rank, and steers nothing.
    steers = node.read is not None and (node.read.reaches or node.flips)
    return node.shape, node.divisor, node.digest, bool(node.flips), node.ties, read, steers and node.escaped


def _error(op: OpRecord | None) -> float:
    """Held between one rounding, since less is luck, and 1, since more means a true value of zero."""
    if op is None or op.total is None:
        return 0.0
    return min(max(op.total.rel, working_format(op).eps), 1.0)


def _digest(*sections: Iterable[object]) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for section in sections:
        for item in section:
            digest.update(repr(item).encode(errors="replace"))
        digest.update(b"\n")
    return digest.digest()


def without_graph(trace: TraceRecord, model: TraceRecord) -> TraceRecord:
    """Its values and no more. It shares what it can with the `model`, which it looks like."""
    values: dict[int, Value] = {}
    sites: dict[Site, Site] = {}
    observations = []
    for seen, same in zip(trace.observations, model.observations, strict=True):
        if id(seen.value) not in values:
            equal = seen.kind in _STATE and _is_equal(seen.value, same.value)
            values[id(seen.value)] = same.value if equal else _detached(seen.value)
        if seen.site not in sites:
            here = replace(same.site, rank=trace.rank)  # with the model's strings
            sites[seen.site] = here if here == seen.site else seen.site
        observations.append(replace(same, site=sites[seen.site], value=values[id(seen.value)]))
    return replace(trace, ops=[], nodes={}, observations=observations, replicas_differ=[], kept=[])


def _is_equal(x: Value, y: Value) -> bool:
    if any(getattr(x, f.name) != getattr(y, f.name) for f in fields(Value) if f.name not in ARRAY_FIELDS):
        return False
    return all(np.array_equal(getattr(x, name), getattr(y, name)) for name in ARRAY_FIELDS)


def _detached(value: Value) -> Value:
    """A loaded value's arrays are views, and each would keep the numbers of its whole file alive."""
    arrays = {name: getattr(value, name) for name in ARRAY_FIELDS}
    return replace(value, **{name: array.copy() for name, array in arrays.items() if array is not None})

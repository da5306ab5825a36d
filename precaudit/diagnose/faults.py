"""The kernels of one run that did not compute their op, or may not have.

`records/soundness.py` judges one result by its own figures. Here the op's inputs are considered too, since
a kernel that leaves its format's range on the way is limited by the format, and not faulty.
"""

import math
from dataclasses import dataclass

import numpy as np

from precaudit.diagnose.remember import per_trace
from precaudit.diagnose.replays import unreal
from precaudit.numerics.formats import BF16, FP32, accumulator_for, get_format
from precaudit.records.graph import Fused
from precaudit.records.ops import Inside, OpRecord, Phase, Site
from precaudit.records.soundness import Soundness, soundness, soundness_of, working_format
from precaudit.records.trace import TraceRecord
from precaudit.records.values import Kind

_SQUARING = ("norm", "var", "std", "dist", "hypot", "_fused_ada")


@dataclass(frozen=True)
class Fault:
    node: int
    site: Site
    certain: bool
    """Otherwise hidden narrow arithmetic would explain it too."""
    error: float
    """Relative. For a decision, the root of the share of its choices that are wrong."""
    op: OpRecord | None
    """None for a decision, and for a result that is `fused`."""
    fused: Fused | None = None


class Inputs:
    """What a trace knows about the size of each node's values."""

    def __init__(self, trace: TraceRecord) -> None:
        self._nodes, self._ops = trace.nodes, {op.node: op for op in trace.ops}
        self._given = {s.node: s.value for s in trace.observations if s.kind in (Kind.START, Kind.SOURCE)}

    def largest(self, op: OpRecord) -> float:
        """At least the largest finite element that the op read."""
        return max(map(self._size, self._nodes[op.node].inputs), default=0.0)

    def _size(self, key: int) -> float:
        if key in self._given and self._given[key].sealed:
            return self._given[key].size or 0.0
        if key in self._given and (sketch := self._given[key].real) is not None:
            return math.hypot(*np.nan_to_num(sketch))
        largest = self._nodes[key].largest if key in self._nodes else None
        return largest or (self._ops[key].norm if key in self._ops else 0.0)

    def nonfinite(self, op: OpRecord) -> bool:
        """Whether the op read NaN or infinity, or may have."""
        for key in self._nodes[op.node].inputs:
            if key in self._given and self._given[key].nonfinite[0]:
                return True
            if key not in self._nodes or (key in self._ops and self._ops[key].nonfinite):
                return True
        return False

    def are_at_most_masked(self, op: OpRecord) -> bool:
        """Whether all that is extreme in what the op read is meant to be: -inf, or the lowest float."""
        return all(map(self._is_at_most_masked, self._nodes[op.node].inputs))

    def _is_at_most_masked(self, key: int) -> bool:
        if key not in self._nodes:
            return False
        if key in self._ops and (ends := self._ops[key].nonfinite):
            return ends.low == ends.true_low == -math.inf and ends.high < FP32.max**0.5
        size = self._size(key)
        return size < FP32.max**0.5 or size >= BF16.max


def saturates(op: OpRecord) -> bool:
    """A cast to a format without infinities may clamp what is too large for it."""
    fmt = get_format(op.dtype)
    casts = op.site.op in ("aten._to_copy", "aten.copy_")
    return casts and not fmt.has_inf and op.own.max_abs > fmt.eps * fmt.max


def squares_overflow(op: OpRecord, inputs: Inputs) -> bool:
    """Whether the op adds up squares, and its inputs are so large that the sum can overflow."""
    limit = accumulator_for(working_format(op)).max
    terms = op.bound.terms if op.bound else 1
    return _squares(op) and inputs.largest(op) > math.sqrt(limit / max(1, terms))


def _squares_underflow(op: OpRecord, inputs: Inputs) -> bool:
    least = math.sqrt(accumulator_for(working_format(op)).min_normal * (op.bound.terms if op.bound else 1))
    worst = op.bound.worst_case * op.bound.allowed if op.bound else op.own.max_abs
    return _squares(op) and min(inputs.largest(op), worst) < least


def _may_underflow_inside(op: OpRecord) -> bool:
    """Whether the error is so tiny that a product may have underflowed, before a division by an `eps`."""
    return op.inside is None and op.own.max_abs < math.sqrt(accumulator_for(working_format(op)).min_normal)


def _squares(op: OpRecord) -> bool:
    return op.inside is not Inside.DIFFERS and any(word in op.site.op for word in _SQUARING)


@per_trace
def faults(trace: TraceRecord) -> dict[int, Fault]:
    """By node, in the order of execution."""
    found, inputs = {}, Inputs(trace)
    for op in trace.ops:
        judged = soundness(op)
        if not judged.is_suspect or (op.node in trace.nodes and trace.nodes[op.node].fused):
            continue
        if saturates(op) or squares_overflow(op, inputs) or _squares_underflow(op, inputs):
            continue
        if op.own.max_abs == math.inf and op.inside is None:
            judged = _nonfinite(op, inputs)
        elif _may_underflow_inside(op):
            judged = Soundness.DOUBTFUL
        if judged.is_suspect:
            found[op.node] = Fault(op.node, op.site, judged is Soundness.FAULTY, op.own.rel, op)
    for key, node in trace.nodes.items():
        if node.wrong_choices:
            found[key] = Fault(
                key, node.site, True, math.sqrt(node.wrong_choices / math.prod(node.shape)), None
            )
        elif node.fused and soundness_of(node.fused.inside).is_suspect:
            certain = node.fused.inside is Inside.DIFFERS
            found[key] = Fault(key, node.site, certain, node.fused.gap, None, node.fused)
    return {key: found[key] for key in sorted(found.keys() - unreal(trace))}


def _nonfinite(op: OpRecord, inputs: Inputs) -> Soundness:
    """For a result that is not finite where fp64's is, or the reverse."""
    if op.nonfinite is None:  # it swallowed a NaN, or stopped just short of a pole
        return Soundness.FAULTY if inputs.nonfinite(op) or op.bound else Soundness.DOUBTFUL
    # Kernels differ in which of NaN and infinity they pass on, and fp16 overflows on ordinary numbers.
    near_the_limit = not FP32.max**-0.5 < inputs.largest(op) < FP32.max**0.5
    if inputs.nonfinite(op) or near_the_limit:
        # A mask is no reason for a NaN, though a kernel may give one for a row that is masked throughout.
        makes_a_nan = math.isnan(op.nonfinite.low) and not math.isnan(op.nonfinite.true_low)
        return Soundness.DOUBTFUL if makes_a_nan and inputs.are_at_most_masked(op) else Soundness.SOUND
    # A twin runs the kernel's own algorithm, so that has left a range in which its inputs and result lie.
    # Only scaled gradients are meant to do so now and then.
    largest, has_little_range = get_format(op.dtype).max, working_format(op).emax < FP32.emax
    fits = -largest <= op.nonfinite.true_low and op.nonfinite.true_high <= largest
    if op.source_format and fits and not (has_little_range and op.site.phase is Phase.BACKWARD):
        return Soundness.FAULTY
    if has_little_range:
        return Soundness.SOUND
    return Soundness.FAULTY if op.bound else Soundness.DOUBTFUL

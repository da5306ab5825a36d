"""`cancellation` and `precision_collapse`: an ordinary rounding that a later op turns into a large error."""

import math
from collections.abc import Iterator

from precaudit.diagnose.findings.flow import Flow, base
from precaudit.diagnose.findings.wording import (
    amount,
    at,
    consequence,
    format_name,
    keep_in_fp32,
    off_by,
    percent,
    where,
)
from precaudit.numerics.formats import get_format
from precaudit.records.findings import Finding, Severity
from precaudit.records.graph import Role
from precaudit.records.ops import OpRecord, Phase, rms

REARRANGE = (
    "Rearrange the formula so that it subtracts no nearly equal numbers (centre the data first; use var, "
    "expm1 or log1p), or compute both terms in a wider format."
)

_SUBTRACTIONS = ("sub", "rsub", "add", "addcmul")
_CENTRINGS = ("native_layer_norm", "native_batch_norm", "native_group_norm", "cudnn_batch_norm")
_LOGARITHMS = ("log", "log2", "log10")
"""Near 1, a logarithm is a subtraction of 1."""
_SUMS = ("sum", "mean", "dot", "mv", "mm", "addmm", "bmm", "cumsum")
_GAIN = 8
"""Three bits lost in one op. Ordinary sums of two terms lose one or two."""
_GAIN_OF_A_SUM = 1000
"""A sum of terms of either sign comes out near zero by chance, so it has to cancel much more to count."""
_VISIBLE = 3e-4
"""Half of fp32's digits."""
_ROUNDINGS_BEFORE = 16
"""How many unit roundoffs a tensor from before the trace may be off. Its shadow takes it as exact."""
_MERGED = 0.2
"""The share of distinct values that a cast has to merge, or of decisions to flip, to be more than a few."""
_MERGED_BEFORE_CANCELLING = 0.9
"""A cancellation magnifies any rounding and is a finding itself, so the cast must be worse than usual."""
_RUINED = 0.1
"""An error that leaves less than one digit."""
_FELT = 0.01
"""The error that has to reach a result, which then has two digits or fewer."""


def _inherited(op: OpRecord) -> float:
    return op.split.inherited / op.norm if op.split.inherited and op.norm else 0.0


def _operand_size(flow: Flow, op: OpRecord) -> float:
    return max((rms(flow.ops[key]) for key in flow.inputs(op.node) if key in flow.ops), default=0.0)


def cancels(flow: Flow, op: OpRecord) -> bool:
    """Whether the op subtracts, and so loses at least half of the correct digits that its inputs had."""
    name, forward = base(op), op.site.phase is Phase.FORWARD
    if name in _SUBTRACTIONS or (forward and name in (*_CENTRINGS, *_LOGARITHMS)):
        gain = _GAIN
    elif forward and name in _SUMS:
        gain = _GAIN_OF_A_SUM
    else:
        return False
    arriving, inherited = flow.arriving(op.node), _inherited(op)
    if op.nonfinite or not arriving or inherited < max(gain * arriving, math.sqrt(arriving), _VISIBLE):
        return False
    if name in _LOGARITHMS:
        return rms(op) < 1  # otherwise it only exposes the errors of small arguments
    # An input's error is that of its whole storage, of which the op may read a less accurate part.
    return name not in _SUBTRACTIONS or _operand_size(flow, op) > _GAIN / 2 * rms(op)


def cancellations(flow: Flow) -> Iterator[Finding]:
    for op in flow.trace.ops:
        if not cancels(flow, op) or op.node in flow.after_a_fault:
            continue
        arriving, error = flow.arriving(op.node), flow.error(op.node)
        # A result that is no worse than the inputs already were has not suffered from this op.
        felt = max(min(error, 1), _GAIN * arriving) / 4
        if flow.effect(op.node).carried < felt:
            continue
        if base(op) in _SUBTRACTIONS:
            what = f"Terms of about {amount(_operand_size(flow, op))} cancel to about {amount(rms(op))}"
        else:
            what = "Its arguments are close to 1" if base(op) in _LOGARITHMS else "Its terms nearly cancel"
        problem = f"{what}, so their error of {arriving:.1e} leaves the result {off_by(error)}."
        if flow.effect_in_use(op.node).carried < felt:
            severity = Severity.NOTE
            problem += " That reaches only a value which nothing reads; the program uses a later one."
        elif _may_be_zero(flow, op):
            severity = Severity.NOTE
            problem += (
                " But the true difference may be zero: it is within the rounding of an operand that was "
                "made before the trace."
            )
        else:
            severity = Severity.WARNING
            problem += consequence(flow, op.node, error)
        yield at(op, "cancellation", severity, problem, REARRANGE, arriving=arriving, error=error)


def _may_be_zero(flow: Flow, op: OpRecord) -> bool:
    """Whether the op takes a stored tensor from a computed one, and leaves only the former's rounding.

    So it is in `output - expected`. The shadow takes `expected` as exact, and so gives its rounding as the
    true difference. In `(a + b) - a`, whatever error `a` has cancels too, and the shadow is right.
    """
    operands = flow.inputs(op.node)
    if base(op) not in _SUBTRACTIONS or len(operands) != 2:
        return False
    for stored, computed in (operands, operands[::-1]):
        source = _source_of(flow, stored)
        if source is None or source in flow.ancestors(computed, len(flow.nodes)):
            continue
        rounding = get_format(flow.nodes[source].dtype).unit_roundoff
        if rms(op) <= _ROUNDINGS_BEFORE * rounding * _operand_size(flow, op):
            return True
    return False


def _source_of(flow: Flow, key: int) -> int | None:
    """The floats from before the trace that this node is, or is a copy or a cast of."""
    while (node := flow.nodes.get(key)) and "float" in node.dtype:
        if node.role is Role.SOURCE:
            return key
        if node.role not in (Role.MOVE, Role.CAST) or not node.inputs:
            break
        key = node.inputs[0]
    return None


def collapses(flow: Flow) -> Iterator[Finding]:
    """Every cast of a large tensor merges values, so the search starts from the ops where errors leap."""
    named = set()
    for op in flow.trace.ops:
        error = flow.error(op.node)
        if op.site.phase is not Phase.FORWARD or op.nonfinite or op.total is None or error < _RUINED:
            continue
        if (
            op.node in flow.after_a_fault
            or _inherited(op) < error / 2
            or flow.effect(op.node).carried < _FELT
        ):
            continue
        cast = _collapsed_input(flow, op)
        if cast is None or cast.node in named:
            continue
        named.add(cast.node)
        merged, name = cast.symptoms.merged, format_name(cast)
        kept = f"{amount(1 / (1 - merged))} into one on average" if merged >= 0.5 else "into their neighbours"
        problem = (
            f"Rounding to {name} merged {percent(merged)} of the distinct values, {kept}: they are about "
            f"{amount(rms(cast))} and move by up to {amount(cast.own.max_abs)}. That leaves {where(op.site)} "
            f"{off_by(error)}.{consequence(flow, op.node, error)}"
        )
        remedy = f"Keep these values out of {name}: {keep_in_fp32(cast.site)}."
        yield at(cast, "precision_collapse", Severity.WARNING, problem, remedy, merged=merged, error=error)


def _collapsed_input(flow: Flow, op: OpRecord) -> OpRecord | None:
    """The cast of accurate values, shortly before, whose rounding is much of what this op magnifies."""
    arriving, error = 0.0, flow.error(op.node)
    for key in flow.inputs(op.node):
        node = flow.nodes.get(key)
        if node and node.role is Role.DECISION and node.flips >= _MERGED * math.prod(node.shape):
            arriving = max(arriving, *map(flow.error, node.inputs))  # positions made into indices
        else:
            arriving = max(arriving, flow.error(key))
    if error < 2 * _GAIN * arriving:
        return None
    before = [flow.ops[key] for key in flow.ancestors(op.node, 6) if key in flow.ops]
    least = _MERGED_BEFORE_CANCELLING if cancels(flow, op) else _MERGED
    casts = [
        cast
        for cast in before
        if cast.symptoms.merged >= least
        and arriving / 4 <= cast.own.rel < math.inf
        and _inherited(cast) < cast.own.rel / 8
        and not _is_weight(flow, cast)
    ]
    return max(casts, key=lambda cast: cast.symptoms.merged, default=None)


def _is_weight(flow: Flow, cast: OpRecord) -> bool:
    """Weights need not stay distinct, and every large matrix of them has near neighbours."""
    sources = (flow.nodes[key] for key in flow.inputs(cast.node) if key in flow.nodes)
    return any(
        node.site.phase is Phase.OPTIMIZER or (node.role is Role.STATE and len(node.shape) > 1)
        for node in sources
    )

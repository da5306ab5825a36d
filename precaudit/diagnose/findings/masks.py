"""Telling the infinities that a program means from those that it does not."""

import math

from precaudit.diagnose.findings.flow import Flow, base
from precaudit.numerics.formats import get_format
from precaudit.records.graph import Node
from precaudit.records.ops import CUSTOMARY_MASK, OpRecord

_MASKING = frozenset(
    {
        "_to_copy",
        "copy",
        "add",
        "sub",
        "rsub",
        "mul",
        "div",
        "masked_fill",
        "where",
        "fill",
        "full",
        "full_like",
    }
    | {"new_full", "scalar_tensor", "baddbmm", "log", "_log_softmax"}
)
_VALUES = ("value", "fill_value", "s", "other", "self", "min", "max")
_BEYOND_DATA = -1e30


def _numbers(node: Node) -> list[float]:
    return [v for name, v in node.arguments if name in _VALUES and isinstance(v, (int, float))]


def is_deliberate(node: Node) -> bool:
    """Whether the program itself passed an infinity or a NaN."""
    return not all(map(math.isfinite, _numbers(node)))


def is_mask(flow: Flow, op: OpRecord) -> bool:
    """Whether the op's only non-finite values are a mask's, which have turned from very low to -inf."""
    found = op.nonfinite
    if found is None or not found.high < math.inf or base(op) not in _MASKING:
        return False
    if -math.inf < found.true_low < _BEYOND_DATA:
        return True
    nearby = (flow.nodes[key] for key in (op.node, *flow.ancestors(op.node, 4)) if key in flow.nodes)
    if any(number <= CUSTOMARY_MASK for node in nearby for number in _numbers(node)):
        return True
    return _feeds_softmax(flow, op.node) or _is_lowest_plus_a_score(op)


def _feeds_softmax(flow: Flow, key: int) -> bool:
    def still_masked(k: int) -> bool:
        found = flow.ops[k].nonfinite if k in flow.ops else None
        return found is not None and found.high < math.inf

    return any(
        word in flow.nodes[reader].site.op
        for masked in flow.descendants(key, still_masked)
        for reader in flow.readers.get(masked, ())
        for word in ("softmax", "attention", "logsumexp")
    )


def _is_lowest_plus_a_score(op: OpRecord) -> bool:
    """A mask that was made before the trace shows only in the sum, which lies just below the format's end."""
    assert op.nonfinite is not None
    return base(op) == "add" and -1.02 < op.nonfinite.true_low / get_format(op.dtype).max < -1

"""Checking a kernel whose results are integers or booleans, such as `argmax` or a quantiser."""

from torch import Tensor

from precaudit.capture.measure import reference, sensitivity
from precaudit.rules.call import Call
from precaudit.rules.decisions import is_ranking, picked
from precaudit.rules.registry import Results, Rule


def wrong_choices(call: Call, rule: Rule, results: Results, name: str) -> Tensor | int:
    """How many elements differ from fp64's on the same inputs, where neither a tie nor rounding says why."""
    # Torch's other integer results, such as pivots and pooling indices, come with values that are measured.
    if rule.written(call) or not (is_ranking(call.op) or rule.elementwise or call.op.namespace != "aten"):
        return 0
    real, wide = results[name], reference.cut(call, rule).call
    exact = reference.run_wide(wide, rule, results)
    if is_ranking(call.op):
        ours, theirs = picked(wide, real), picked(wide, exact[name])
        if call.get("sorted") is False:
            ours, theirs = (values.sort(call["dim"]).values for values in (ours, theirs))
        return ((ours != theirs) & ~(ours.isnan() & theirs.isnan())).sum()
    if real.is_cpu and real.equal(exact[name]):
        return 0
    fmt = reference.working_format(call, real)
    return far_from_an_edge(real, exact[name], sensitivity.movements(wide, rule, results, exact, fmt)[name])


def far_from_an_edge(real: Tensor, exact: Tensor, movement: Tensor) -> Tensor:
    """How many choices differ, although rounding the inputs causes no `movement` there."""
    near = movement > 0
    unexplained = ((real != exact) & ~near).sum()
    # A kernel may round several times before it decides, so a few of its choices are further from the edge.
    return unexplained * (unexplained > near.sum())

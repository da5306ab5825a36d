"""What the runs go on to compute after their last result, as the choice of the last token is."""

import math
from itertools import dropwhile

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.clues.clue import Clue
from precaudit.diagnose.compare.clues.mismatch import results_of
from precaudit.diagnose.compare.locate import programs
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.diagnose.compare.outcome import Origin
from precaudit.records.graph import Node, Role
from precaudit.records.ops import Phase
from precaudit.records.values import Kind


def afterwards(run: Run) -> list[Ref]:
    """The mathematics after the last result. In training, gradients stand for all that leads to a loss."""
    if any(step.backward or step.summarised for step in run.steps):
        return []
    last = max(run.refs(results_of(run)), default=None)
    if last is None:
        return []
    result = run.node(last)
    following = ((ref, node) for ref, node in run.nodes() if ref > last)
    later = dropwhile(lambda pair: _is_other_output(pair[1], result), following)
    return [
        ref
        for ref, node in later
        if node.role is Role.DECISION or (node.role is Role.COMPUTE and "float" in node.dtype)
    ]


def copies_of_weights(run: Run) -> list[Ref]:
    """What a script computes from each updated parameter, such as its average, and no result depends on."""
    observed = results_of(run)
    sizes = {ref: s.value.numel for s in observed if s.kind is Kind.PARAMETER for ref in run.refs([s])}
    found = [
        ref
        for ref, node in run.nodes()
        if node.role is Role.COMPUTE
        and not node.site.module
        and node.site.phase is not Phase.BACKWARD
        and any(sizes.get(earlier) == math.prod(node.shape) > 1 for earlier in run.inputs(ref))
    ]
    compared = run.ancestors(run.refs(observed)) if found else set()
    used = {run.site(ref).place for ref in found if ref in compared}
    return [ref for ref in found if run.site(ref).place not in used]


def _is_other_output(node: Node, of: Node) -> bool:
    """Whether the same call made both, as a fused attention makes its log-sum-exp beside its result."""
    return (node.site, node.inputs) == (of.site, of.inputs) and node.output != of.output


def other_endings(a: Run, b: Run) -> Clue | None:
    """Both runs work on their models' outputs, in different ways, and neither says which value matters."""
    ours, theirs = afterwards(a), afterwards(b)
    watching = any(run.seen(Kind.WATCHED, step) for run in (a, b) for step in range(len(run.steps)))
    if watching or not ours or not theirs:
        return None
    for change in programs.changes(a, ours, b, theirs, counted=False):
        origin = Origin.at(b, change.b) if change.b else Origin.at(a, change.a) if change.a else None
        return Clue(messages.OTHER_ENDINGS, origin)
    return None

"""Recognising a mean of means: parts of a batch that count equally although they hold unequal counts."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import product

import numpy as np

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.locate.divergence import Divergence, Side
from precaudit.diagnose.compare.match import gaps
from precaudit.diagnose.compare.match.runs import Ref
from precaudit.diagnose.compare.outcome import Origin, Outcome
from precaudit.records.ops import Phase

_CLOSE = 1e-8
"""Between the shadows' own noise and one rounding to fp32."""


def unequal_loss_weights(fork: Divergence) -> Outcome | None:
    if fork.first_diff and not fork.first_diff.backward:
        return None
    for refs in product(*(_divisions(side, fork.step) for side in fork.sides)):
        counts = [[side.run.node(ref).divisor or 0.0 for ref in refs[i]] for i, side in enumerate(fork.sides)]
        uneven = [len(set(side)) > 1 for side in counts]
        same_total = math.isclose(*map(sum, counts), rel_tol=1e-5)
        if not any(uneven) or sorted(counts[0]) == sorted(counts[1]) or not same_total:
            continue
        if _shown_by_gradients(fork, counts) if fork.top else _shown_by_values(fork, refs, counts):
            run = fork.sides[uneven[1]].run
            message = messages.UNEQUAL_RANKS if run.ranks > 1 else messages.UNEQUAL_PARTS
            a, b = ([f"{n:.10g}" for n in found] for found in counts)
            return message.at(Origin.at(run, refs[uneven[1]][0]), a=a, b=b)
    return None


def _divisions(side: Side, step: int) -> Iterator[list[Ref]]:
    """For each line that takes a mean, its nodes: one for each rank and micro-batch."""
    places = defaultdict(list)
    for ref, node in side.run.nodes():
        forward = node.site.step == step and node.site.phase is Phase.FORWARD
        measured = ref in side.run.ops  # a pipeline's look at its shapes is not
        is_a_mean = node.divisor is not None and node.output == "out" and math.prod(node.shape) == 1
        if forward and measured and is_a_mean:
            places[node.site.place].append(ref)
    return iter(places.values())


def _shown_by_gradients(fork: Divergence, counts: list[list[float]]) -> bool:
    """Each row's gradient, times the count of its part, is the same in both runs up to one factor."""
    top = fork.top
    assert top is not None
    match, weights = top.match, []
    for parts, order, side in zip((match.a, match.b), (match.order_a, match.order_b), counts, strict=True):
        if order is None or len(side) not in (1, len(parts)):
            return False
        rows = [part.rows for part in parts]
        weights.append(np.repeat(side * (len(parts) // len(side)), rows)[order, None])
    # A part without any label adds nothing, but still counts in the mean. That alone is one constant factor.
    filled = [np.count_nonzero(side) / len(side) or 1.0 for side in counts]
    emptied = math.isclose(fork.gradient_factor or 0, filled[1] / filled[0], rel_tol=1e-9)
    x, y = top.rows[0] * weights[0], top.rows[1] * weights[1]
    class_weights = any(n != round(n) for side in counts for n in side)  # whose sums are rounded
    tolerance = max(top.tolerance, 1e-6) if class_weights else top.tolerance
    explained = gaps.norm(gaps.factor(x, y) * x - y) <= tolerance * gaps.norm(y)
    return explained and (emptied or not top.agrees(gaps.factor(*top.rows)))


def _shown_by_values(fork: Divergence, refs: tuple[list[Ref], ...], counts: list[list[float]]) -> bool:
    """Without gradients by row: the means agree once weighted by their counts, which no op does."""
    totals, plain = [], []
    for side, found, sizes in zip(fork.sides, refs, counts, strict=True):
        run = side.run
        if not all(ref in run.ops for ref in found):
            return False
        means = [run.ops[ref].mark.shadow or 0.0 for ref in found]
        totals.append(float(np.dot(means, sizes)))
        plain.append(float(np.mean(means)))
        users = [run.node(user) for ref in found for user in run.users(ref)]
        forward = (node for node in users if node.site.phase is Phase.FORWARD)
        factors = {node.arguments for node in forward if node.site.op in ("aten.mul", "aten.div")}
        if len(factors) > 1 or any(node.site.op == "aten.mul" and len(node.inputs) > 1 for node in users):
            return False
    return math.isclose(*totals, rel_tol=_CLOSE) and not math.isclose(*plain, rel_tol=1e-12)

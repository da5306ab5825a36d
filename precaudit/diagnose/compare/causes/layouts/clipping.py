"""Recognising a norm of the gradients that does not count each of their elements once."""

import math
from collections import defaultdict

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.causes.gradients import factor_between, failing
from precaudit.diagnose.compare.causes.view import REDUCTIONS, View
from precaudit.diagnose.compare.locate.divergence import SAME_FACTOR, Divergence
from precaudit.diagnose.compare.match.runs import Ref
from precaudit.diagnose.compare.outcome import Outcome
from precaudit.records.ops import Phase


def clipped_by_parts(fork: Divergence) -> Outcome | None:
    """The gradients agree until they are scaled by a norm, and the runs' norms are not the same."""
    factor = fork.gradient_factor
    if not fork.divided or not failing(fork) or (fork.first_diff and factor is None):
        return None
    view, other = View.both(fork)
    norms = _norms(view)
    ours, theirs = _squares(view, norms), _squares(other, _norms(other))
    if not any(x and math.isclose(x, y, rel_tol=SAME_FACTOR) for x in ours for y in theirs):
        return None
    if factor is not None:
        shared = view.run.descendants(norms) & view.cone & view.run.joint_of.keys()
        origin = view.origin([*view.ordered(shared), view.last(norms)])
        return messages.CLIPPED_BY_ANOTHER_NORM.at(origin, run=view.run, factor=factor)
    if _one_factor_on_each_rank(view):
        return messages.CLIPPED_ON_EACH_RANK.at(view.origin([view.last(norms)]), run=view.run)
    return None


def _norms(view: View) -> list[Ref]:
    """The ops that reduce gradients to one number after the backward pass."""
    run = view.run
    backward = {ref for ref in view.cone if run.site(ref).phase is Phase.BACKWARD}
    after = (view.run.descendants(backward) & view.cone) - backward
    return [ref for ref in after if view.name(ref) in REDUCTIONS and math.prod(run.node(ref).shape) == 1]


def _squares(view: View, norms: list[Ref]) -> list[float]:
    """The squared norm of each distinct gradient before it is scaled, and their total."""
    run = view.run
    later = view.run.descendants(user for norm in norms for user in view.run.users(norm))
    found = {}
    for ref in (ref for ref in norms if ref in run.ops and ref not in later):
        square = run.ops[ref].norm ** (2 if "norm" in view.name(ref) else 1)
        found[f"{square:.10e}"] = square
    return [*found.values(), sum(found.values())]


def _one_factor_on_each_rank(view: View) -> bool:
    """Judged by the gradients that a rank holds whole. Shards with a factor each are no multiple of one."""
    factors = defaultdict(list)
    for result in failing(view.fork):
        noise = max(result.gap.errors) > result.gap.size
        for pair in result.fit.pairs if result.fit and not noise else ():
            if len(seen := pair[view.index].seen) == 1:
                factors[seen[0].site.rank].append(factor_between(*pair, result) or math.nan)
    # Looser than for one fitted factor, since the smallest gradients are mostly noise.
    return all(math.isclose(x, found[0], rel_tol=1e-6) for found in factors.values() for x in found)

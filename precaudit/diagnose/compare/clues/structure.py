"""Whether two runs execute the same program on the same data. With void shadows, nothing else can decide."""

import math
from collections import defaultdict

from precaudit.diagnose.compare.clues import draws
from precaudit.diagnose.compare.locate import programs
from precaudit.diagnose.compare.locate.divergence import Divergence
from precaudit.diagnose.compare.match.runs import Run
from precaudit.numerics.formats import FP64
from precaudit.records.graph import Role
from precaudit.records.soundness import working_format

PLAUSIBLE = 16
"""How many times a run's own error one more rounding of the same format may cost. A sum of 256 such
roundings, each of random sign, reaches it."""
_UNEVEN = 4
"""The elements that flips replace may be this many times the typical size: four standard deviations."""
_SIZED_BY_VALUES = ("nonzero", "index", "masked_select", "unique", "bincount", "repeat_interleave")


def same_program(fork: Divergence) -> bool:
    """Whether every result is the same expression of the starting values in both runs."""
    a, b, steps = fork.a, fork.b, fork.all_steps
    if summarised(fork) or any(a.steps[step.step].views != b.steps[step.step].views for step in steps):
        return False
    regrouped = any(step.alignment.regrouped for step in steps)
    sized = not (regrouped or _values_may_set_sizes(a) or _values_may_set_sizes(b))
    shapes = [programs.expressions(run, sized=sized) for run in (a, b)]
    return all(
        [shapes[0][ref] for ref in a.refs(result.a)] == [shapes[1][ref] for ref in b.refs(result.b)]
        for step in steps
        for result in step.results
    )


def summarised(fork: Divergence) -> bool:
    return any(run.summarised(step.step) for run in (fork.a, fork.b) for step in fork.all_steps)


def _values_may_set_sizes(run: Run) -> bool:
    """Whether an op or Python reads integers that depend on the weights, as routing to experts does."""
    for ref, node in run.nodes():
        sets_size = node.role is Role.ESCAPE or programs.op_name(node).lstrip("_").startswith(
            _SIZED_BY_VALUES
        )
        read = (ref, *run.inputs(ref)) if sets_size else ()
        if node.forced or any(r in run.derived and "float" not in run.node(r).dtype for r in read):
            return True
    return False


def is_within(fork: Divergence, rounding: float) -> bool:
    """Whether a relative change of this size, in something that the suspects use, explains their gap."""
    gap, error = fork.nearest_gap()
    coarsest = FP64.unit_roundoff
    for side in fork.sides:
        run = side.run
        for ref in run.ancestors(side.suspects):
            coarsest = max(coarsest, run.node(ref).brought)  # a quantiser rounds too
            if ref in run.ops:
                coarsest = max(coarsest, working_format(run.ops[ref]).unit_roundoff)
    # Whatever magnifies that change has magnified the run's own roundings too.
    amplification = max(1.0, error / coarsest)
    return gap <= PLAUSIBLE * rounding * amplification


def is_resized(fork: Divergence) -> bool:
    """Whether the runs compute tensors of other shapes."""
    ours, theirs = (
        sorted(s.run.node(ref).shape for ref in s.having(Role.COMPUTE, s.cone)) for s in fork.sides
    )
    return ours != theirs


def flips_explain(fork: Divergence) -> bool:
    """Whether the programs are the same, and the choices that rounding changed are enough for the gap.

    Replacing a share `s` of a tensor's elements by others of their size changes it by `sqrt(2 s)`.
    """
    if not same_program(fork) or not same_data(fork):
        return False
    share = 0.0
    for side in fork.sides:
        for ref, node in side.run.nodes():
            if node.flips and node.role is Role.DECISION and side.before(ref):
                share = max(share, node.flips / math.prod(node.shape))
    return fork.largest_gap() <= _UNEVEN * math.sqrt(2 * share)


def same_data(fork: Divergence) -> bool:
    """Whether the later steps feed both models the same rows and labels, and draw the same numbers."""
    ours, theirs = (_read_later(run, fork.step) for run in (fork.a, fork.b))
    if any(ours[kind] != theirs[kind] for kind in ours.keys() & theirs.keys()):
        return False
    unmatched = (part.data for step in fork.all_steps for parts in step.alignment.left for part in parts)
    return _drawn(fork.a, fork.b) == _drawn(fork.b, fork.a) and not any(unmatched)


def _drawn(run: Run, other: Run) -> set[int | None]:
    """The digests of a run's draws, but for those that the other has in another format."""
    twins = set(run.refs(seen for seen, _, _ in draws.in_other_formats(run, other)))
    return {node.digest for ref, node in run.nodes() if node.role is Role.DRAW and ref not in twins}


def _read_later(run: Run, step: int) -> dict[tuple, set[int | None]]:
    """The elements of the storages that are first read after a step, by shape and format."""
    found = defaultdict(set)
    for seen in run.sources:
        if seen.site.step > step:
            found[seen.value.shape, seen.value.fits or seen.value.dtype].add(seen.value.bag)
    return found

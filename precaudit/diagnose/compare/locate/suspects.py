"""Which ops between the last agreement and the first disagreement the traces cannot clear.

One op is named only where that is shown: nothing else lies in that stretch, or both runs execute the same
stretch, and this op alone makes different results of inputs that agree.
"""

from collections import Counter
from dataclasses import replace

from precaudit.diagnose.compare.locate import programs
from precaudit.diagnose.compare.locate.divergence import Divergence, Side
from precaudit.diagnose.compare.locate.marks import MarkIndex, is_conclusive
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.diagnose.compare.outcome import Origin
from precaudit.records.ops import Site


def with_suspects(fork: Divergence, origin: Origin) -> Origin:
    """`origin` is only the likeliest op. This adds every other that may hold the difference."""
    stretches = [_stretch(fork, 0), _stretch(fork, 1)]
    if not any(stretches):  # the value that differs is a slice or a view of one that does not
        stretches = [side.steps for side in fork.sides]
    # Marks of split runs are taken of other pieces, so they cannot show which op is the first to differ.
    if not fork.divided and _same_ops(fork, stretches):
        stretches = [_starting_a_difference(fork, index, stretches[index]) for index in (0, 1)]

    ours = _by_place(fork.a, stretches[0])
    theirs = _by_place(fork.b, stretches[1])
    sites = ours | theirs
    # One op in each run is one difference, even if the runs have it on different lines.
    if len(ours) <= 1 and len(theirs) <= 1 and origin.site.place in sites:
        return origin
    sites.pop(origin.site.place, None)
    return replace(origin, others=tuple(sites.values()))


def bystanders(fork: Divergence) -> tuple[set[Ref], set[Ref]]:
    """Suspects that the other run has too, where they are no suspects.

    DDP and FSDP reduce many gradients in one buffer, so each seems to be computed from all the others.
    """
    found: tuple[set[Ref], set[Ref]] = set(), set()
    if fork.first_diff or fork.a.ranks == fork.b.ranks:
        return found
    for refs, side, other in zip(found, fork.sides, fork.sides[::-1], strict=True):
        places = {ref: (node.site.place, node.site.step) for ref, node in other.run.nodes()}
        cleared = set(places.values()) - {places[ref] for ref in other.suspects}
        sites = ((ref, side.run.site(ref)) for ref in side.suspects)
        refs.update(ref for ref, site in sites if (site.place, site.step) in cleared)
    return found


def _by_place(run: Run, refs: list[Ref]) -> dict[tuple[object, ...], Site]:
    """A loop, the micro-batches and the ranks repeat an op. Its first execution stands for all."""
    sites: dict[tuple[object, ...], Site] = {}
    for ref in refs:
        sites.setdefault(run.site(ref).place, run.site(ref))
    return sites


def _stretch(fork: Divergence, index: int) -> list[Ref]:
    """One run's ops since the last values that are known to agree, in the order of execution."""
    uncleared = fork.unconfirmed[index] if fork.divided else _uncleared(fork, index)
    run = fork.sides[index].run
    return [ref for ref in sorted(uncleared - bystanders(fork)[index]) if programs.is_step(run.node(ref))]


def _uncleared(fork: Divergence, index: int) -> set[Ref]:
    """Stricter than `Divergence.unconfirmed`: a sample that agrees says nothing about the other elements."""
    side, other = fork.sides[index], fork.sides[1 - index].run
    run = side.run
    last = {rank: (key, rank) for key, rank in sorted(side.suspects)}
    reads = _reads_behind(fork, side)
    candidates = side.suspects | run.ancestors(reads, fork.matched[index])

    # An optimizer's state comes from earlier steps, so their results are looked up as well.
    steps = {run.site(ref).step for ref in candidates}
    marks = MarkIndex(op for op in other.ops.values() if op.site.step in steps)
    agreeing = set()
    for ref in candidates:
        op = run.ops.get(ref)
        if op is not None and is_conclusive(op) and marks.twins(op, fork.slack):
            agreeing.add(ref)

    ends = {*last.values(), *reads}
    outside = run.ancestors(ends) - candidates
    return run.ancestors(ends - agreeing, agreeing | outside)


def _reads_behind(fork: Divergence, side: Side) -> set[Ref]:
    """The reads by which Python may have carried an earlier difference into an argument or a branch."""
    if not fork.changes:
        return set()
    run = side.run
    returned = {(run.node(ref).returned, ref[1]) for ref in side.suspects}
    reads = set()
    for ref, read in run.reads.items():
        # Capture follows only a value that has an error, so an exact one may have gone anywhere.
        may_reach = (read.reaches or not read.error) and side.before(ref)
        # Only a result in floating point has a mark that could clear it again.
        measured = any(earlier in run.ops for earlier in run.inputs(ref))
        if measured and (may_reach or ref in returned):
            reads.add(ref)
    return reads


def _same_ops(fork: Divergence, stretches: list[list[Ref]]) -> bool:
    """Whether both runs execute the same ops in the same shapes, whatever their arguments."""
    executed = []
    for side, refs in zip(fork.sides, stretches, strict=True):
        nodes = map(side.run.node, refs)
        executed.append(Counter((programs.op_name(node), node.shape) for node in nodes))
    return executed[0] == executed[1]


def _starting_a_difference(fork: Divergence, index: int, stretch: list[Ref]) -> list[Ref]:
    """Of a stretch that both runs share: all but the ops that only pass a difference on."""
    run, other = fork.sides[index].run, fork.sides[1 - index].run
    marks = MarkIndex(op for op in other.ops.values() if op.site.step == fork.step)
    differing = set()
    for ref in stretch:
        op = run.ops.get(ref)
        if op is not None and op.norm and op.site.step == fork.step and not marks.twins(op, fork.slack):
            differing.add(ref)

    following: set[Ref] = set()
    for ref in sorted({*fork.sides[index].suspects, *stretch}):
        if any(earlier in differing or earlier in following for earlier in run.inputs(ref)):
            following.add(ref)
    first = differing - following
    changed = {(change.a, change.b)[index] for change in fork.changes}
    # Unless its arguments explain why an op differs, a mask or a sampled result before it may be the reason.
    unexplained = run.ancestors(first - changed)
    return [ref for ref in stretch if ref in first or ref in changed or ref in unexplained] or stretch

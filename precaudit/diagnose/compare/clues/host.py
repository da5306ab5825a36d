"""Host taint: a value that Python or NumPy read with its rounding, and that may have come back.

Nothing is inferred from what Python does with it. If it can reach an op or a branch before the shadows part,
their gap proves nothing, and a steered run has to decide. Only a value that is merely logged excuses nothing,
and one with the same bits in both runs.
"""

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.clues.clue import Clue
from precaudit.diagnose.compare.clues.mismatch import given, results_of
from precaudit.diagnose.compare.clues.structure import PLAUSIBLE, flips_explain, is_resized, is_within
from precaudit.diagnose.compare.locate.divergence import Divergence, Side
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.diagnose.compare.outcome import Origin
from precaudit.diagnose.compare.rounding import flip_sentence
from precaudit.numerics.formats import FP32
from precaudit.records.graph import Role
from precaudit.records.ops import Site
from precaudit.records.values import Kind


def rounded_read(fork: Divergence) -> Clue | None:
    """The read that may have parted the runs: the first changed choice, or else the latest rounded float."""
    found = []
    for side, other in (fork.sides[::-1], fork.sides):
        found += [(side.run, ref) for ref in _reads_that_count(fork, side, other)]
    for run, ref in found:
        if run.node(ref).flips:
            decision, said = flip_behind(run, ref)
            explains = is_resized(fork) and flips_explain(fork)  # it only divides rows in another way
            return Clue(
                messages.CHOICE, Origin.at(run, ref), amplifier=decision, explains=explains, seen=said
            )
    if not found:
        return None
    run = found[0][0]
    ref = max(ref for each, ref in found if each is run)
    message = messages.ARRAY if run.steered else messages.READ
    return Clue(message, Origin.at(run, ref), run=run, error=run.reads[ref].error)


def _reads_that_count(fork: Divergence, side: Side, other: Side) -> list[Ref]:
    run = side.run
    # An op names only the latest of the reads that reach it, so any earlier one may be behind it too.
    latest: dict[int, int] = {}
    for suspect in side.suspects:
        if (returned := run.node(suspect).returned) is not None:
            latest[suspect[1]] = max(returned, latest.get(suspect[1], 0))
    twins = {value: ref for ref, value in other.run.values_read.items() if value[-1] is not None}
    found = []
    for ref, read in run.reads.items():
        node, linked = run.node(ref), ref[0] <= latest.get(ref[1], -1)
        if not (read.error or node.flips) or not (read.reaches or linked):
            continue
        if not is_in_time(fork, side, ref):
            continue
        twin = twins.get(run.values_read[ref])
        if twin is not None and _used_alike(fork, (side, ref), (other, twin)):
            continue
        # A steered array is the shadow rounded once, which in fp32 is all but certain to tip no choice.
        rounded_once = run.steered and node.dtype == "float32" and not node.site.replayed
        if rounded_once and not is_within(fork, FP32.eps):
            continue
        found.append(ref)
    return found


def is_in_time(fork: Divergence, side: Side, ref: Ref) -> bool:
    """Whether Python, in acting on a node, can have caused the first value that does not match."""
    if side.before(ref):
        return True
    run = side.run
    if run.site(ref).step > fork.step:
        return False
    on_its_rank = [suspect for suspect in side.suspects if suspect[1] == ref[1]]
    if not on_its_rank or run.site(max(on_its_rank)).step < fork.step:
        return True  # the value comes from another rank, or this run has left it as it was
    seen = (fork.first_diff.a, fork.first_diff.b)[run is fork.b][0] if fork.first_diff else None
    leaves_a_module = seen and seen.kind is Kind.BOUNDARY and "<out>" in seen.name
    if seen and leaves_a_module and not _is_inside(run.site(ref), seen.site):
        return False  # the module had returned by then
    # A loop decides to stop only after computing its result. The other run then has that result too.
    pairs = zip(fork.sides, fork.unconfirmed, strict=True)
    return any(unconfirmed.isdisjoint(each.run.ops) for each, unconfirmed in pairs)


def _is_inside(site: Site, boundary: Site) -> bool:
    return not boundary.module or f"{site.module}.".startswith(f"{boundary.module}.")


def _used_alike(fork: Divergence, ours: tuple[Side, Ref], theirs: tuple[Side, Ref]) -> bool:
    """Equal bits taint both shadows alike, unless one of them has the unrounded value in their place."""
    if not _takes_the_shadow(*ours) and not _takes_the_shadow(*theirs):
        return True
    for change in fork.changes:
        if not change.a or not change.b or fork.a.site(change.a).place != fork.b.site(change.b).place:
            return False
    return bool(fork.changes)


def _takes_the_shadow(side: Side, read: Ref) -> bool:
    """Whether a suspect uses the value as a tensor, or gets a number back unchanged."""
    run, tensors = side.run, set(side.run.inputs(read))
    return any(run.node(ref).restored or not tensors.isdisjoint(run.inputs(ref)) for ref in side.suspects)


def flip_behind(run: Run, ref: Ref) -> tuple[Site, str]:
    """The decision on floating-point values that an integer result goes back to, and a sentence on it."""
    flipped = min((r for r in run.integer_ancestors(ref) if run.node(r).flips), default=None)
    if flipped is None:
        return run.site(ref), messages.RESIZED(op=run.site(ref).op)
    return run.site(flipped), flip_sentence(run, flipped)


def reloaded(fork: Divergence) -> Clue | None:
    """A run reads back bits that it has computed, as from a checkpoint, and so loses their shadow."""
    for side in fork.sides[::-1]:
        run = side.run
        own = {seen.value.digest for seen in results_of(run) if seen.site.step <= fork.step}
        copies = [seen for seen in given(run) if seen.value.digest in own and seen.value.bag]
        for ref in sorted(side.suspects.intersection(run.refs(copies))):
            node = run.node(ref)
            error = max(
                (run.error(r) for r, op in run.ops.items() if r < ref and op.shape == node.shape), default=0
            )
            if error and fork.pooled_gap()[0] <= PLAUSIBLE * error:
                return Clue(messages.RELOADED, Origin.at(run, ref), run=run, node=node)
    return None


def may_have_made(fork: Divergence, run: Run, behind: set[Ref]) -> bool:
    """Whether Python may have made one of these nodes from the run's own results."""
    if reloaded(fork):
        return True
    for ref in behind:
        node = run.node(ref)
        if node.role is Role.SOURCE and node.returned is not None and run.has((node.returned, ref[1])):
            read = run.node((node.returned, ref[1]))
            if read.escaped is None and "float" in read.dtype:
                return True  # it is first used where an array of results has come back
    first_read = min(run.reads, default=None)
    after_a_read = first_read is not None and any(first_read < ref for ref in behind)
    return after_a_read and rounded_read(fork) is not None

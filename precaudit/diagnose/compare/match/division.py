"""Whether a run divides more than the rows of its batch among its ranks."""

from precaudit.diagnose import stages
from precaudit.diagnose.compare.match import gaps
from precaudit.diagnose.compare.match.alignment import Part, bag_of, parts_of
from precaudit.diagnose.compare.match.runs import Run
from precaudit.records.graph import Role
from precaudit.records.ops import GRADIENTS_UNSEEN, Phase
from precaudit.records.values import Kind, Observation


def is_divided(a: Run, b: Run) -> bool:
    if a.own_only or b.own_only:
        return False
    signs = (
        _holds_parts,
        _runs_parts,
        _hands_on,
        _computes_on_shards,
        _updates_parts,
        _writes_parts,
        _cuts_the_rows,
    )
    return any(sign(run, other) for run, other in ((a, b), (b, a)) if run.ranks > 1 for sign in signs)


def _holds_parts(run: Run, other: Run) -> bool:
    """The ranks, or the groups of them that share a DTensor, have different parameters."""
    for seen in run.seen(Kind.START).values():
        if seen[0].value.sharded:
            if len(seen) < run.ranks or len({copy.digest for copy in gaps.replicas(seen)}) > 1:
                return True
        elif not seen[0].buffer and not _are_copies(run, seen):
            return True
    return False


def _are_copies(run: Run, observations: list[Observation]) -> bool:
    return len(observations) >= run.ranks and len({seen.value.digest for seen in observations}) == 1


def _runs_parts(run: Run, other: Run) -> bool:
    """Each rank has the whole model, but they pass messages and call different modules of it."""
    if not any(transfer.message for trace in run.traces.values() for transfer in trace.transfers):
        return False
    boundaries = run.seen(Kind.BOUNDARY).values()
    return any(len({each.site.rank for each in seen}) < run.ranks for seen in boundaries)


def _hands_on(run: Run, other: Run) -> bool:
    """What one rank's model returns is the argument of another's, even if the two look alike."""
    sending = [t for t in run.traces.values() if any(transfer.message for transfer in t.transfers)]
    sent = {key for trace in sending for key in stages.sent_outputs(trace)}
    return any(sent & stages.received_arguments(trace) for trace in sending)


def _computes_on_shards(run: Run, other: Run) -> bool:
    """FSDP gathers a DTensor before it computes with it, and tensor parallelism does not."""
    first = min(run.traces)
    start = (s for seen in run.seen(Kind.START).values() for s in seen if s.site.rank == first)
    shards = {seen.node for seen in start if seen.value.sharded}
    for key, node in run.traces[first].nodes.items() if shards else ():
        if node.site.phase is Phase.FORWARD and not shards.isdisjoint(node.inputs):
            if node.role is Role.COMPUTE and node.site.module:
                return True
            if node.role in (Role.MOVE, Role.CAST) and not node.site.op.startswith("c10d."):
                shards.add(key)
    return any(seen[0].value.sharded for seen in run.seen(Kind.BOUNDARY).values())


def _updates_parts(run: Run, other: Run) -> bool:
    """The ranks keep different gradients, and get updated parameters from each other."""
    gradients = run.seen(Kind.GRADIENT).values()
    if gradients and all(seen[0].value.sharded or _are_copies(run, seen) for seen in gradients):
        return False
    if _hides_gradients(run):
        return False
    updated = [s for seen in run.seen(Kind.PARAMETER).values() for s in seen if not s.value.sharded]
    moved = {
        (key, rank)
        for rank, trace in run.traces.items()
        for transfer in trace.transfers
        for key in transfer.writes
        if not transfer.reduces
    }
    backward = (
        {ref for ref, node in run.nodes() if node.site.phase is Phase.BACKWARD} if moved and updated else ()
    )
    return bool(backward) and not moved.isdisjoint(run.ancestors(run.refs(updated), backward))


def _writes_parts(run: Run, other: Run) -> bool:
    """Only some ranks write their copy of a parameter, so the others' must be taken from before that step."""
    if _hides_gradients(run):
        return False
    start = run.seen(Kind.START)
    for step in range(len(run.steps)):
        for name, seen in () if run.summarised(step) else run.seen(Kind.PARAMETER, step).items():
            copies = len(gaps.by_replica(start.get(name, seen))) if seen[0].value.sharded else run.ranks
            if len(gaps.by_replica(seen)) < copies:
                return True
    return False


def _hides_gradients(run: Run) -> bool:
    return any(gap.reason == GRADIENTS_UNSEEN for gap in run.unaudited)


def _cuts_the_rows(run: Run, other: Run) -> bool:
    """The ranks share each row: they get a part of it each, or all get it and divide it inside the model."""
    ours, theirs = ([part for part in parts_of(each, 0) if part.data] for each in (run, other))
    if not ours or not theirs:
        return not ours and not theirs and _watches_shards(run, other)
    distinct = _distinct(ours), _distinct(theirs)
    if bag_of(distinct[0]) != bag_of(distinct[1]):
        return False
    if ours[0].data[0].value.shape[1:] != theirs[0].data[0].value.shape[1:]:
        return True
    if len({part.rank for part in distinct[0]}) == run.ranks:
        return False
    trace, first = run.traces[ours[0].rank], ours[0]
    given = run.descendants(set(run.refs(first.data)))
    returned = max(run.refs(s for seen in first.seen[Kind.OUTPUT].values() for s in seen), default=(0, 0))
    reads = (key for transfer in trace.transfers for key in transfer.reads if key <= returned[0])
    return any((key, first.rank) in given for key in reads)


def _distinct(parts: list[Part]) -> list[Part]:
    return list({part.data[0].value.digest: part for part in reversed(parts)}.values())


def _watches_shards(run: Run, other: Run) -> bool:
    theirs = other.seen(Kind.WATCHED)
    return any(
        name in theirs and seen[0].value.shape[1:] != theirs[name][0].value.shape[1:]
        for name, seen in run.seen(Kind.WATCHED).items()
    )

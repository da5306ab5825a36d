"""Whether a run divides more than the rows of its batch among its ranks."""

from precaudit.diagnose import stages
from precaudit.diagnose.compare.match import gaps
from precaudit.diagnose.compare.match.alignment import Part, bag_of, parts_of
from precaudit.diagnose.compare.match.runs import Run
from precaudit.records.graph import Role
from precaudit.records.ops import Phase
from precaudit.records.values import Kind


def is_divided(a: Run, b: Run) -> bool:
    if a.own_only or b.own_only:
        return False
    for run, other in ((a, b), (b, a)):
        if run.ranks == 1:
            continue
        is_pipeline = _runs_parts(run) or _hands_on(run)
        if is_pipeline or _holds_parts(run) or _computes_on_shards(run) or _cuts_the_rows(run, other):
            return True
    return False


def _holds_parts(run: Run) -> bool:
    """The ranks, or the groups of them that share a DTensor, have different parameters."""
    for seen in run.seen(Kind.START).values():
        if seen[0].value.sharded:
            if len(seen) < run.ranks or len({copy.digest for copy in gaps.replicas(seen)}) > 1:
                return True
        elif not seen[0].buffer and (len(seen) < run.ranks or len({each.value.digest for each in seen}) > 1):
            return True
    return False


def _runs_parts(run: Run) -> bool:
    """Each rank has the whole model, but they pass messages and call different modules of it."""
    if not any(transfer.message for trace in run.traces.values() for transfer in trace.transfers):
        return False
    boundaries = run.seen(Kind.BOUNDARY).values()
    return any(len({each.site.rank for each in seen}) < run.ranks for seen in boundaries)


def _hands_on(run: Run) -> bool:
    """What one rank's model returns is the argument of another's, even if the two look alike."""
    sending = [t for t in run.traces.values() if any(transfer.message for transfer in t.transfers)]
    sent = {key for trace in sending for key in stages.sent_outputs(trace)}
    return any(sent & stages.received_arguments(trace) for trace in sending)


def _computes_on_shards(run: Run) -> bool:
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


def _cuts_the_rows(run: Run, other: Run) -> bool:
    """The ranks share each row: they get a part of it each, or all get it and divide it inside the model."""
    ours, theirs = ([part for part in parts_of(each, 0) if part.data] for each in (run, other))
    if not ours or not theirs:
        return False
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

"""One side of a comparison: the traces of all its ranks as one graph, joined by collectives and messages."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

from precaudit.diagnose.compare.match.aliases import Names
from precaudit.diagnose.compare.match.mesh import Mesh
from precaudit.errors import UsageError
from precaudit.records.graph import HostRead, Node, Role
from precaudit.records.ops import OpRecord, Site, Unaudited
from precaudit.records.trace import Step, TraceRecord
from precaudit.records.values import Kind, Observation

Ref = tuple[int, int]
"""A node's key and its rank. Sorting gives the order of execution."""

_LINEAR = ("add", "sub", "mul", "div", "neg")


@dataclass(eq=False)
class Joint:
    """One collective or message, with the nodes of all its ranks."""

    reduces: bool
    message: bool
    ranks: list[int] = field(default_factory=list)
    reads: list[Ref] = field(default_factory=list)
    writes: list[Ref] = field(default_factory=list)


class Run:
    def __init__(
        self, label: str, traces: Sequence[TraceRecord], stand_ins: dict[int, int] | None = None
    ) -> None:
        """`stand_ins` gives, for each rank that was read without its graph, one that has the same."""
        self.label, self.stand_ins = label, stand_ins or {}
        self.traces = by_rank(label, traces)
        self.first = self.traces[min(self.traces)]
        self.steps = [_of_all(each) for each in zip(*(t.steps for t in self.traces.values()), strict=True)]
        self.own_only = any(trace.own_only for trace in traces)
        self.steered = all(trace.steered for trace in traces)
        self._seen: dict[tuple[Kind, int], dict[str, list[Observation]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for trace in self.traces.values():
            for seen in trace.observations:
                step = 0 if seen.kind in (Kind.START, Kind.SOURCE, Kind.DRAW) else seen.site.step
                self._seen[seen.kind, step][seen.name].append(seen)
        self.joints = self._joints()
        self.joint_of = {ref: joint for joint in self.joints for ref in joint.writes}
        self.mesh = Mesh.shown_by(self.ranks, (joint.ranks for joint in self.joints if not joint.message))
        self.names = {rank: Names() for rank in self.traces}
        """What each rank's tensors and modules are called in the other run."""
        self._awaiting: dict[int, set[Ref]] = {}

    def _joints(self) -> list[Joint]:
        joints: dict[str, Joint] = {}
        for rank, trace in self.traces.items():
            for transfer in trace.transfers:
                joint = joints.setdefault(transfer.key, Joint(transfer.reduces, transfer.message))
                joint.ranks.append(rank)
                joint.reads += filter(self.has, ((key, rank) for key in transfer.reads))
                joint.writes += filter(self.has, ((key, rank) for key in transfer.writes))
        return list(joints.values())

    @property
    def ranks(self) -> int:
        return len(self.traces)

    @property
    def is_joined(self) -> bool:
        """An older trace has the results of collectives, but not which ranks' values they came from."""
        return bool(self.joints) or not any(node.site.op.startswith("c10d.") for _, node in self.nodes())

    def seen(self, kind: Kind, step: int = 0) -> dict[str, list[Observation]]:
        """By name, in the order of ranks and then of time. What a run is given counts as step 0."""
        return dict(self._seen.get((kind, step), {}))

    def state(self, kind: Kind, name: str, step: int) -> list[Observation]:
        """A parameter or buffer on each rank after a step. It is observed only when it has been written."""
        start = {seen.site.rank: seen for seen in self._seen.get((Kind.START, 0), {}).get(name, ())}
        latest: dict[int, Observation] = {}
        for earlier in range(step, -1, -1):
            latest = {
                seen.site.rank: seen for seen in self._seen.get((kind, earlier), {}).get(name, ())
            } | latest
            if latest and latest.keys() >= start.keys():
                break
        return list((start | latest).values())

    def rename(self, new_name: Callable[[str, int], str], kinds: Collection[Kind]) -> None:
        """Know observations by the other run's names, which may depend on the rank."""
        for (kind, step), named in self._seen.items():
            if kind in kinds:
                renamed = self._seen[kind, step] = defaultdict(list)
                for name, observations in named.items():
                    for seen in observations:
                        renamed[new_name(name, seen.site.rank)].append(seen)
                for observations in renamed.values():
                    observations.sort(key=lambda seen: seen.site.rank)

    def summarised(self, step: int) -> bool:
        return any(trace.steps[step].summarised for trace in self.traces.values())

    def counterpart(self, rank: int) -> TraceRecord:
        """The trace to hold against a rank of either run: that rank's, or the first if there is none."""
        return self.traces.get(self.stand_ins.get(rank, rank), self.first)

    def evaluates(self, site: Site) -> int:
        """In how many of its calls in that step a module is in eval mode: none (0), some (1) or all (2)."""
        steps = self.counterpart(site.rank).steps
        if site.step >= len(steps) or site.module not in steps[site.step].evaluating:
            return 0
        return 1 if site.module in steps[site.step].switched else 2

    def has(self, ref: Ref) -> bool:
        return ref[1] in self.traces and ref[0] in self.traces[ref[1]].nodes

    def node(self, ref: Ref) -> Node:
        return self.traces[ref[1]].nodes[ref[0]]

    def site(self, ref: Ref) -> Site:
        return self.node(ref).site

    def inputs(self, ref: Ref) -> list[Ref]:
        return [earlier for key in self.node(ref).inputs if self.has(earlier := (key, ref[1]))]

    def nodes(self) -> Iterator[tuple[Ref, Node]]:
        for rank, trace in self.traces.items():
            for key, node in trace.nodes.items():
                yield (key, rank), node

    def refs(self, observations: Iterable[Observation]) -> list[Ref]:
        ranks = ((seen.node, seen.site.rank) for seen in observations if seen.node is not None)
        found = ((key, self.stand_ins.get(rank, rank)) for key, rank in ranks)
        return [ref for ref in found if self.has(ref)]

    @property
    def sources(self) -> list[Observation]:
        return self.seen(Kind.SOURCE).get("", [])

    @property
    def unaudited(self) -> list[Unaudited]:
        return [gap for trace in self.traces.values() for gap in trace.unaudited]

    @cached_property
    def reads(self) -> dict[Ref, HostRead]:
        return {ref: node.read for ref, node in self.nodes() if node.read}

    @cached_property
    def values_read(self) -> dict[Ref, tuple[Site, int, float | None]]:
        """Each read's site, its turn there, and its real value or the digest of that."""
        turns: Counter[Site] = Counter()
        found = {}
        for ref in self.reads:
            node = self.node(ref)
            turns[node.site] += 1
            found[ref] = node.site, turns[node.site], node.escaped[0] if node.escaped else node.digest
        return found

    @cached_property
    def ops(self) -> dict[Ref, OpRecord]:
        return {(op.node, rank): op for rank, trace in self.traces.items() for op in trace.ops}

    def error(self, ref: Ref) -> float:
        """The relative error of a node's value against its shadow."""
        op = self.ops.get(ref)
        return op.total.rel if op and op.total else 0.0

    def ancestors(
        self,
        refs: Iterable[Ref],
        stop: Collection[Ref] = (),
        through: Callable[[Ref], bool] = lambda ref: True,
    ) -> set[Ref]:
        """`refs` and all that any rank computed them from, without `stop`. Only `through` some nodes."""
        found, crossed = set(refs), set()
        todo = list(found)
        while todo:
            if not through(ref := todo.pop()):
                continue
            earlier = self.inputs(ref)
            if (joint := self.joint_of.get(ref)) and joint not in crossed:
                crossed.add(joint)
                earlier += joint.reads
            fresh = [other for other in earlier if other not in found and other not in stop]
            found.update(fresh)
            todo += fresh
        return found

    def lineage(self, refs: Iterable[Ref]) -> set[Ref]:
        """The ancestors of `refs`, also by way of Python numbers and of other ranks."""
        found = fresh = self.ancestors(refs)
        # An older trace does not say what was sent, but a collective's result has it among its inputs.
        sent = [ref for joint in self.joints for ref in joint.reads]
        collectives = {ref: node.site for ref, node in self.nodes() if node.site.op.startswith("c10d.")}
        while fresh:
            nodes = [(self.node(ref), ref[1]) for ref in fresh]
            linked = {(node.returned, rank) for node, rank in nodes}
            lines = {self.site(ref) for ref in self.reads if ref in linked}
            last = {rank: key for key, rank in sorted(fresh)}
            steps = {collectives[ref].step for ref in fresh if ref in collectives}
            entrances = {ref for ref in sent or collectives if self.site(ref).step in steps}
            for ref, read in self.reads.items():
                # Untouched shadows that agree show that such a read did not matter. Steered ones do not.
                may_matter = self.steered and read.reaches and ref[0] < last.get(ref[1], 0)
                if may_matter or self.site(ref) in lines:
                    entrances.add(ref)
            fresh = self.ancestors(entrances - found, found)
            found = found | fresh
        return found

    def integer_ancestors(self, ref: Ref) -> set[Ref]:
        """`ref` and what it was computed from, back to but without floating-point results."""
        return self.ancestors([ref], self.ops)

    @cached_property
    def derived(self) -> set[Ref]:
        """The nodes that depend on a parameter or buffer."""
        return self.descendants({ref for ref, node in self.nodes() if node.role is Role.STATE})

    def awaiting_sum(self, axis: int) -> set[Ref]:
        """The values that go into a reduction along an axis, with at most copies and scalings on the way."""
        if axis not in self._awaiting:
            given = (r for j in self.joints if j.reduces and self.mesh.spans(j.ranks, axis) for r in j.reads)
            self._awaiting[axis] = self.ancestors(given, through=self._passes_on)
        return self._awaiting[axis]

    def goes_into_sum(self, refs: list[Ref]) -> bool:
        return any(not self.awaiting_sum(axis).isdisjoint(refs) for axis in range(len(self.mesh.axes)))

    def _passes_on(self, ref: Ref) -> bool:
        node = self.node(ref)
        if ref in self.joint_of:
            return self.joint_of[ref].reduces
        return node.role in (Role.MOVE, Role.CAST) or op_name(node) in _LINEAR

    @cached_property
    def _users(self) -> dict[Ref | Joint, list[Ref | Joint]]:
        """A joint stands between its reads and its writes, so that the edges grow linearly with the ranks."""
        users: dict[Ref | Joint, list[Ref | Joint]] = {ref: [] for ref, _ in self.nodes()}
        for ref, _ in self.nodes():
            for earlier in self.inputs(ref):
                users[earlier].append(ref)
        for joint in self.joints:
            users[joint] = [*joint.writes]
            for read in joint.reads:
                users[read].append(joint)
        return users

    @cached_property
    def _depths(self) -> dict[Ref | Joint, int]:
        missing = Counter(chain.from_iterable(self._users.values()))
        depths = dict.fromkeys(self._users, 0)
        ready = [item for item in self._users if not missing[item]]
        while ready:
            item = ready.pop()
            for user in self._users[item]:
                depths[user] = max(depths[user], depths[item] + 1)
                missing[user] -= 1
                if not missing[user]:
                    ready.append(user)
        return depths

    def order(self, ref: Ref) -> tuple[int, int, int]:
        """Sorts each node after all that it was computed from. Keys do that only within one rank."""
        return self._depths[ref], ref[1], ref[0]

    def descendants(self, refs: Iterable[Ref]) -> set[Ref]:
        todo: list[Ref | Joint] = [*refs]
        found = set(todo)
        while todo:
            fresh = [user for user in self._users[todo.pop()] if user not in found]
            found.update(fresh)
            todo += fresh
        return {ref for ref in found if not isinstance(ref, Joint)}

    def users(self, ref: Ref) -> list[Ref]:
        """The nodes of the same rank that read this one."""
        return [user for user in self._users[ref] if not isinstance(user, Joint)]

    def is_read(self, ref: Ref) -> bool:
        return bool(self._users.get(ref))


def op_name(node: Node) -> str:
    """The same for an op's in-place, out-of-place and foreach forms."""
    return node.site.op.rpartition(".")[2].removeprefix("_foreach_").removesuffix("_")


def _of_all(steps: Sequence[Step]) -> Step:
    """The first rank's, but a run has a backward pass or an update if any of its ranks has."""
    backward, updated = any(step.backward for step in steps), any(step.updated for step in steps)
    return replace(steps[0], backward=backward, updated=updated)


def by_rank(label: str, traces: Sequence[TraceRecord]) -> dict[int, TraceRecord]:
    if not traces:
        raise UsageError(f"run {label} has no traces")
    sizes = sorted({trace.world_size for trace in traces})
    if len(sizes) > 1:
        raise UsageError(f"the traces of run {label} come from different jobs: their world sizes are {sizes}")
    counts = Counter(trace.rank for trace in traces)
    if repeated := [rank for rank, count in counts.items() if count > 1]:
        raise UsageError(
            f"run {label} has several traces of rank {repeated[0]}; give one for each rank of one job"
        )
    missing = [rank for rank in range(sizes[0]) if rank not in counts]
    if missing and (len(traces) > 1 or _communicated(traces[0])):
        listed = ", ".join(map(str, missing[:8])) + (", ..." if len(missing) > 8 else "")
        raise UsageError(
            f"run {label} had {sizes[0]} ranks, but the trace of rank {listed} is missing; "
            "pass a list with one trace for each rank, or the folder that holds them"
        )
    return {trace.rank: trace for trace in sorted(_equally_long(label, traces), key=lambda trace: trace.rank)}


def _equally_long(label: str, traces: Sequence[TraceRecord]) -> Sequence[TraceRecord]:
    """An evaluation after the last update is a step, in which the ranks that leave it to others are idle."""
    least, most = min(len(trace.steps) for trace in traces), max(len(trace.steps) for trace in traces)
    if least == most:
        return traces
    trains_on = any(step.backward or step.updated for trace in traces for step in trace.steps[least:])
    if trains_on or any(trace.error for trace in traces):
        steps = ", ".join(f"rank {trace.rank}: {len(trace.steps)}" for trace in traces)
        raise UsageError(
            f"the ranks of run {label} traced different numbers of steps ({steps}); "
            "trace only the steps that all of them take"
        )
    idle = Step(0, 0.0, None)
    return [replace(trace, steps=[*trace.steps, *[idle] * (most - len(trace.steps))]) for trace in traces]


def _communicated(trace: TraceRecord) -> bool:
    """A rank that exchanged nothing with the others, such as a reference run on rank 0, can stand alone."""
    return bool(trace.transfers) or any(node.site.op.startswith("c10d.") for node in trace.nodes.values())

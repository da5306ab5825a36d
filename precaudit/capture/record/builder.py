"""The growing record of a trace: its steps, what waits on the device, and what is dropped when it is full."""

import math
import statistics
import threading
import zlib
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from operator import attrgetter
from typing import Any

from torch import Tensor

from precaudit.capture.devices.staging import Staging
from precaudit.capture.devices.subnormals import KeepingSubnormals
from precaudit.capture.intercept.sites import Place
from precaudit.capture.keep.keeper import Keeper
from precaudit.capture.measure.ledger import Ledger
from precaudit.capture.scan.twins import Twins
from precaudit.errors import describe
from precaudit.records.collector import collector_paused
from precaudit.records.graph import Node
from precaudit.records.ops import NOT_RECORDED, OpRecord, Site, Unaudited
from precaudit.records.rounded import Rounded
from precaudit.records.sealing import sealed
from precaudit.records.source import SourceLine
from precaudit.records.trace import Step
from precaudit.records.values import RESULTS, Kind, Observation, Value
from precaudit.rules.registry import Unsupported

MAX_NODES = 150_000
"""A trace that holds this many results is full, whatever its number of steps."""
_TROUBLED_BATCHES = 8
_WAITING_BYTES = 1 << 27
"""Of the staging's copies. A flush stalls a GPU, so these may be many."""
_MEASURED_BYTES = 1 << 25
"""Of the ledger's samples on the host."""
_WAITING_NODES = 20_000

Flushed = tuple[dict[int, Node], list[OpRecord], list[Observation]]
_Unresolved = tuple[Kind, str, Site, Callable[[], Value], dict[str, Any]]


@dataclass
class OpenStep:
    """What is known so far about the step that is running."""

    number: int = 0
    backward: bool = False
    updated: bool = False
    updaters: set[int] = field(default_factory=set)
    """The optimizers that have stepped. Once there is one, the next forward starts a new step."""
    loss_scale: Tensor | None = None
    found_inf: Tensor | None = None
    summarised: bool = False
    evaluating: set[str] = field(default_factory=set)
    training: set[str] = field(default_factory=set)
    frozen: set[str] = field(default_factory=set)
    views: dict[str, None] = field(default_factory=dict)
    gradients: set[str] = field(default_factory=set)
    """The parameters whose gradients have been observed."""
    calls: int = 0
    ops: int = 0
    own: float = 0.0
    totals: list[float] = field(default_factory=list)

    def close(self) -> Step:
        skipped = self.found_inf is not None and bool(self.found_inf)
        return Step(
            ops=self.ops,
            own_rel=self.own,
            total_rel=statistics.median(self.totals) if self.totals else None,
            backward=self.backward,
            updated=self.updated and not skipped,
            loss_scale=None if self.loss_scale is None else self.loss_scale.item(),
            skipped=skipped,
            summarised=self.summarised,
            evaluating=tuple(sorted(self.evaluating)),
            switched=tuple(sorted(self.evaluating & self.training)),
            frozen=tuple(sorted(self.frozen)),
            views=zlib.crc32("".join(self.views).encode()),
        )


class TraceBuilder:
    def __init__(
        self, detailed_steps: int, twins: Twins, heartbeat: Callable[[int], None] | None = None
    ) -> None:
        """After each flush, `heartbeat` is told the number of results so far."""
        self._heartbeat = heartbeat
        self.lock, self.twins = threading.RLock(), twins
        self.staging = Staging()
        self.ledger = Ledger(twins, self.staging, self.unaudited)
        self.keeper = Keeper()
        self.rank, self.detailed_steps = 0, detailed_steps
        self.find_rank: Callable[[], None] | None = None
        """For as long as there is no process group. Each hook and each collective calls it."""
        self.before_flush: Callable[[], None] = lambda: None
        self.review: Callable[[Flushed], Flushed] = lambda found: found
        """These two settle the checks whose answers were still on a GPU, and apply them."""
        self.step = OpenStep()
        self.steps: list[Step] = []
        self.nodes: dict[int, Node] = {}
        self.full = False
        self.rehearsing = False
        """A pipeline is learning its shapes on blank memory. Until its next real call, no op is measured."""
        self._rehearsed: set[int] = set()
        self.windowed = False
        """Every result's largest value is recorded, for the headroom to overflow."""
        self._ops: list[OpRecord] = []
        self._observations: list[Observation] = []
        self._unaudited: dict[Any, Unaudited] = {}
        self._rounded: dict[Any, Rounded] = {}
        self._next = self._results = 0
        self._new: dict[int, Node] = {}
        self._late: list[tuple[int, str, Callable[[Any], Any], Any]] = []
        self._unresolved: list[_Unresolved] = []
        self._worst: dict[Any, tuple[OpRecord, Node]] = {}
        self._latest: dict[tuple[Kind, str], Observation] = {}
        self._troubled: set[Any] = set()
        self._troubled_batches = 0

    def site(self, op: str, place: Place) -> Site:
        return _site(op, place, self.step.number, self.rank)

    def follow(self, nodes: int) -> None:
        """Be a window of a long run, whose earlier windows have used so many keys."""
        self._next, self.windowed = nodes, True

    def add_node(self, node: Node) -> int:
        key, self._next = self._next, self._next + 1
        self._new[key] = node
        if self.rehearsing:
            self._rehearsed.add(key)
        return key

    @property
    def next_node(self) -> int:
        return self._next

    def node(self, key: int | None) -> Node | None:
        return None if key is None else self._new.get(key) or self.nodes.get(key)

    def note(self, key: int, name: str, value: Any) -> None:
        """Set a field of a node that is not yet flushed. Until then no record holds it, and it may change."""
        object.__setattr__(self._new[key], name, value)

    def fill_later(self, key: int, name: str, convert: Callable[[Any], Any], value: Any) -> None:
        """`note` the field as `convert(value)` at the flush. A tensor is on the host by then."""
        if isinstance(value, Tensor):
            value = self.staging.fetch(value)
        self._late.append((key, name, convert, value))

    def add_observation(
        self, kind: Kind, name: str, site: Site, value: Callable[[], Value], **fields: Any
    ) -> None:
        """The `value` is asked for at the flush."""
        self._unresolved.append((kind, name, site, value, fields))

    def retract(self, names: set[tuple[Kind, str]], step: int) -> None:
        """Drop some observations of a step that has been closed."""
        if names:
            kept = (s for s in self._observations if s.site.step != step or (s.kind, s.name) not in names)
            self._observations = list(kept)

    def unaudited(self, site: Site, reason: str) -> None:
        known = self._unaudited.get(key := (site.place, reason))
        self._unaudited[key] = replace(known, count=known.count + 1) if known else Unaudited(site, reason)

    def add_rounded(self, rounded: Rounded) -> None:
        """Of the roundings at one place, the one that lost most is kept."""
        source = rounded.node if rounded.site.op == "source" else None
        key = rounded.name, rounded.site.place, rounded.format, rounded.standing, source
        known = self._rounded.get(key)
        if (known is None and not self.full) or (known and (rounded.error or 0) > (known.error or 0)):
            self._rounded[key] = rounded

    def is_flush_due(self) -> bool:
        """Mostly the flush is left to the end of the step."""
        has_many_bytes = self.ledger.nbytes > _MEASURED_BYTES or self.staging.nbytes > _WAITING_BYTES
        return has_many_bytes or len(self._new) > _WAITING_NODES

    def flush(self) -> None:
        """Compute the waiting statistics. This is where the host waits for a GPU."""
        # `set_flush_denormal` does not reach a GPU, so it must not change a GPU's values here either.
        with collector_paused(), KeepingSubnormals() if self.staging.used else nullcontext():
            self._flush()
        if self._heartbeat is not None:
            self._heartbeat(self._results)

    def _flush(self) -> None:
        with suppress(RuntimeError, Unsupported):  # copies that have failed fail again below, and are listed
            self.before_flush()
        late, unresolved, self._late, self._unresolved = self._late, self._unresolved, [], []
        try:
            self.staging.wait()
        except Exception as error:
            for node in self._new.values():
                self.unaudited(node.site, f"its values did not arrive from the GPU ({describe(error)})")
            late, unresolved = [], []
            self.ledger.clear()
        self.staging.nbytes = 0
        ops, notes = self.ledger.flush()
        notes += [(key, name, convert(value)) for key, name, convert, value in late]
        for key, name, value in notes:
            self.note(key, name, value)
        nodes, self._new = self._new, {}
        nodes, ops, observations = self.review((nodes, ops, self._resolved(unresolved)))
        ops = [op for op in ops if op.node not in self._rehearsed]
        self.keeper.flushed(ops)
        step = self.step
        step.ops += len(ops)
        self._results += len(ops)
        step.own = max([step.own, *[op.own.rel for op in ops if op.own.rel < math.inf]])
        step.totals += [op.total.rel for op in ops if op.total] if len(step.totals) < MAX_NODES else []
        troubled = {op.site.place for op in ops if op.nonfinite} - self._troubled
        self._troubled |= troubled
        if not self.full:
            self._ops += ops
            self.nodes |= nodes
            self._observations += observations
        elif nodes or observations:
            step.summarised = True
            self._summarise(ops, nodes, observations, bool(troubled))
        self.full = self.full or len(self.nodes) > MAX_NODES

    def _resolved(self, unresolved: list[_Unresolved]) -> list[Observation]:
        observations = []
        for kind, name, site, value, fields in unresolved:
            try:
                observations.append(Observation(kind, name, site, value(), **fields))
            except Exception as error:
                self.unaudited(site, f"{NOT_RECORDED}: {describe(error)}")
        return observations

    def _summarise(
        self, ops: list[OpRecord], nodes: dict[int, Node], observations: list[Observation], troubled: bool
    ) -> None:
        """Keep the worst op at each place, the latest results, and what surrounds a new NaN or infinity."""
        self._latest |= {(seen.kind, seen.name): seen for seen in observations if seen.kind in RESULTS}
        if troubled and self._troubled_batches < _TROUBLED_BATCHES:
            self._troubled_batches += 1
            self._ops += ops
            self.nodes |= nodes
            return
        for op in ops:
            known = self._worst.get(key := (op.site.place, op.output))
            kept = op.node in nodes  # a collective's result can be measured after its node has gone
            if kept and not op.nonfinite and (known is None or op.own.rel > known[0].own.rel):
                self._worst[key] = op, nodes[op.node]

    def close_step(self) -> None:
        self.flush()
        self.steps.append(self.step.close())
        self.step = OpenStep(len(self.steps))
        self.full = self.full or len(self.steps) >= self.detailed_steps

    @collector_paused()
    def contents(self) -> dict[str, Any]:
        """The fields of a `TraceRecord` that the builder holds."""
        self.flush()
        worst = self._worst.values()
        steps = [*self.steps, self.step.close()]
        nodes = dict(sorted((self.nodes | {op.node: node for op, node in worst}).items()))
        observations, nodes = sealed([*self._observations, *self._latest.values()], nodes, steps)
        return {
            "ops": sorted([*self._ops, *(op for op, _ in worst)], key=attrgetter("node")),
            "nodes": nodes,
            "observations": observations,
            "unaudited": list(self._unaudited.values()),
            "rounded": list(self._rounded.values()),
            "kept": list(self.keeper.kept),
            "steps": steps,
        }


@lru_cache(maxsize=1024)
def _site(op: str, place: Place, step: int, rank: int) -> Site:
    return Site(
        op,
        place.module,
        place.file,
        place.line,
        place.phase,
        step,
        rank,
        place.checksum,
        place.caller and SourceLine(*place.caller),
        place.replayed,
    )

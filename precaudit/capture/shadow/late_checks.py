"""Checks on a device's shadows. Their answers come with the next flush, so that no op makes the host wait.

One is whether memory was written behind the dispatcher: a few of a storage's bytes are copied after each op
that uses it. The other is whether a kernel had to be kept from a shadow that was out of its range.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precaudit.capture.record.builder import Flushed, TraceBuilder
from precaudit.capture.shadow import memory, probes
from precaudit.capture.shadow.memory import ShadowMemory
from precaudit.capture.shadow.storage import StorageState
from precaudit.records.graph import Node, Role, Taint
from precaudit.records.ops import OpRecord, Site
from precaudit.records.values import Kind, Observation

OVERWRITTEN = (
    "it reads memory that was written behind PyTorch's dispatcher (by NumPy, Triton, an extension or another "
    "thread), so the shadow restarts from the real values; name such a kernel's reference with register_rule"
)
OUT_OF_RANGE = "its shadow has indices, lengths or probabilities that the kernel could not safely be given"
_BOUNDARIES = (Kind.BOUNDARY, Kind.BOUNDARY_GRADIENT)
"""Their real rows are checksums, which cannot stand in for the shadow's sketches."""


@dataclass(slots=True)
class _Look:
    """A few bytes of a storage. If it was only read, they should equal those `before`."""

    readers: list[Site] = field(default_factory=list)
    writer: int | None = None
    first: int = 0
    """The first node that can have read them."""
    before: "_Look | None" = None
    found: Any = None
    """The host tensor into which they are copied."""

    def keep(self) -> None:
        """A storage can outlive many flushes, and must not hold the pinned buffer that they arrived in."""
        self.found = self.found.clone()


class _Flag(NamedTuple):
    raised: Tensor
    """On the host: whether the `node` came from a shadow that was out of range."""
    site: Site
    node: int


class LateChecks:
    def __init__(self, builder: TraceBuilder, shadows: ShadowMemory) -> None:
        self.builder, self.memory = builder, shadows
        builder.before_flush, builder.review = self.settle, self.review
        self._due: dict[StorageState, _Look] = {}
        self._looks: list[_Look] = []
        self._flags: list[_Flag] = []
        self._suspects: set[Any] = set()
        """Places that have read overwritten memory. From then on the host waits there for the answer."""
        self._adopted: set[int] = set()
        self._overwritten: set[int] = set()
        """The nodes whose values were replaced behind the dispatcher."""
        self._doubted: dict[int, bool] = {}
        """The nodes that depend on one that failed a check, and whether their shadows are meaningless."""

    def written(self, state: StorageState) -> None:
        self._due[state] = _Look()

    def was_overwritten(self, state: StorageState, site: Site) -> bool:
        """For a storage that is about to be read. Mostly the answer comes too late, and here it is no."""
        if state.look is not None and self._suspects and site.place in self._suspects:
            return not self.is_unchanged(state)
        if state not in self._due:
            self._due[state] = _Look([], state.node, self.builder.next_node)
        self._due[state].readers.append(site)  # hooks, and then the op after which the look is taken
        return False

    def is_unchanged(self, state: StorageState) -> bool:
        """Whether the storage is known to be as it was at the last look. The host waits for the answer."""
        before, state.look = state.look, None
        now = self._due[state] = _Look()
        self.settle()
        return before is not None and now.found is not None and now.found.equal(before.found)

    def flag(self, raised: Tensor, site: Site, node: int) -> None:
        self._flags.append(_Flag(self.builder.staging.take(raised), site, node))

    def look(self) -> None:
        """Copy some of each storage that was used since the last call. They go with the op's samples."""
        due, self._due = self._due, {}
        with self.builder.staging:
            for state, look in due.items():
                before, state.look = state.look, None
                if not state.pending and (words := probes.comb(state)) is not None:
                    look.found, state.look = self.builder.staging.take(words), look
                    self.builder.staging.on_arrival(look.keep)
                    if before is not None and look.writer is not None:
                        look.before = before
                        self._looks.append(look)

    def settle(self) -> None:
        """Wait for the answers, and act on them."""
        with suppress(torch.OutOfMemoryError):  # what a hook read last is looked at again on its next use
            self.look()
        looks, flags, self._looks, self._flags = self._looks, self._flags, [], []
        self.builder.staging.wait()
        overwritten = []
        for look in looks:
            before, look.before = look.before, None
            if before is not None and not look.found.equal(before.found):
                overwritten.append(look)
        flagged = [flag for flag in flags if flag.raised]
        if overwritten or flagged:
            self._spread(overwritten, flagged)

    def _spread(self, overwritten: list[_Look], flagged: list[_Flag]) -> None:
        """Find what was computed before a check was known to have failed, and mend the shadows in use."""
        builder, doubted = self.builder, self._doubted
        read_from: dict[int, int] = {}
        for look in overwritten:
            if look.writer is not None:
                builder.unaudited(look.readers[-1], OVERWRITTEN)
                self._suspects.update(site.place for site in look.readers)
                read_from.setdefault(look.writer, look.first)
        failed = [flag.node for flag in flagged]
        for flag in flagged:
            builder.unaudited(flag.site, OUT_OF_RANGE)
        self._adopted.update(failed)
        fresh = dict.fromkeys(failed, False)
        for key in range(min([*read_from.values(), *failed], default=builder.next_node), builder.next_node):
            node = builder.node(key)
            if node is None:
                continue
            if any(read_from.get(source, key + 1) <= key for source in node.inputs):
                fresh[key] = True
                self._adopted.add(key)
            elif inherited := [fresh[source] for source in node.inputs if source in fresh]:
                fresh[key] = any(inherited)
        for key, stale in fresh.items():
            doubted[key] = stale or doubted.get(key, False)
        self._overwritten.update(read_from)
        for state in self.memory.states():
            if state.node in read_from or state.node in fresh:
                state.taint |= Taint.UNAUDITED.value
                if state.node in read_from or fresh[state.node]:
                    memory.restart(state)
                    state.whole = state.levels = None

    def review(self, found: Flushed) -> Flushed:
        """What a flush has found, without what meaningless shadows put into it."""
        if self._doubted or self._overwritten:
            nodes, ops, observations = found
            nodes = {key: self._node(key, node) for key, node in nodes.items()}
            found = nodes, list(map(self._op, ops)), list(map(self._observation, observations))
            self._doubted, self._overwritten, self._adopted = {}, set(), set()
        return found

    def _node(self, key: int, node: Node) -> Node:
        if key not in self._doubted:
            return node
        role = Role.ADOPTED if key in self._adopted and node.role is not Role.ESCAPE else node.role
        node = replace(node, role=role, taint=node.taint | Taint.UNAUDITED.value)
        return replace(node, flips=0, unexplained=False) if self._doubted[key] else node

    def _op(self, op: OpRecord) -> OpRecord:
        """Its own error needs no shadow, and stands."""
        if not self._doubted.get(op.node):
            return op
        return replace(op, total=None, split=replace(op.split, inherited=None))

    def _observation(self, seen: Observation) -> Observation:
        if seen.node not in self._doubted and seen.node not in self._overwritten:
            return seen
        value = seen.value
        if seen.node in self._overwritten or self._doubted[seen.node]:
            value = replace(
                value,
                shadow=None if value.shadow is None else value.real,
                shadow_rows=value.shadow_rows if seen.kind in _BOUNDARIES else value.real_rows,
                shadow_positions=value.real_positions,
                nonfinite=(value.nonfinite[0],) * 2,
            )
        return replace(seen, value=value, taint=seen.taint | Taint.UNAUDITED.value)

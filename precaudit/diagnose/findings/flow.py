"""The dataflow graph with its measurements: where an error came from, and how far it gets."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from typing import NamedTuple

from precaudit.diagnose.accuracy import TRUE_ZERO
from precaudit.diagnose.faults import faults
from precaudit.numerics.formats import FP32
from precaudit.records.graph import Node, Role
from precaudit.records.ops import OpRecord
from precaudit.records.trace import TraceRecord
from precaudit.records.values import RESULTS, Kind, Observation


class Effect(NamedTuple):
    """The result that an error reaches with the least loss on the way."""

    carried: float
    """The smallest relative error along that way."""
    end: int


class Flow:
    def __init__(self, trace: TraceRecord) -> None:
        self.trace, self.nodes = trace, trace.nodes
        self.ops = {op.node: op for op in trace.ops}
        self.readers: dict[int, list[int]] = defaultdict(list)
        for key, node in self.nodes.items():
            for source in node.inputs:
                self.readers[source].append(key)
        self.results: dict[int, Observation] = {}
        self.given: dict[int, Observation] = {}
        """What the trace found in memory: the starting state, and tensors that were made before it."""
        for seen in trace.observations:
            if seen.node is not None and seen.kind in RESULTS:
                self.results.setdefault(seen.node, seen)
            elif seen.node is not None and seen.kind in (Kind.START, Kind.SOURCE):
                self.given[seen.node] = seen

    def inputs(self, key: int) -> tuple[int, ...]:
        return self.nodes[key].inputs if key in self.nodes else ()

    def ancestors(self, key: int, depth: int, through: Callable[[int], bool] | None = None) -> Iterator[int]:
        """The nodes up to `depth` ops before this one, the nearest first."""
        seen, level = {key}, [key]
        for _ in range(depth):
            level = [k for k in dict.fromkeys(i for k in level for i in self.inputs(k)) if k not in seen]
            seen.update(level)
            yield from (k for k in level if k in self.nodes)
            level = list(filter(through, level)) if through else level

    def descendants(self, key: int, through: Callable[[int], bool]) -> set[int]:
        """This node, and those that are reached from it over nodes that all pass `through`."""
        found, todo = {key}, [key]
        while todo:
            fresh = [k for k in self.readers.get(todo.pop(), ()) if k not in found and through(k)]
            found.update(fresh)
            todo += fresh
        return found

    @cached_property
    def after_a_fault(self) -> set[int]:
        """What a faulty kernel spoils. Samples see that in some ops only, which looks like a leap."""
        found = {key for key, fault in faults(self.trace).items() if fault.certain}
        for key, node in self.nodes.items() if found else ():
            if not found.isdisjoint(node.inputs):
                found.add(key)
        return found

    def is_end(self, key: int) -> bool:
        """Whether this is a result, or something that nothing read and so may be one."""
        return key in self.results or not self.readers.get(key)

    def error(self, key: int) -> float:
        """The relative error against the shadow; without a shadow, the op's own."""
        if op := self.ops.get(key):
            return (op.total or op.own).rel
        node = self.nodes.get(key)
        return max(node.brought, math.sqrt(node.flips / max(1, math.prod(node.shape)))) if node else 0.0

    def arriving(self, key: int) -> float:
        """The largest error among what the op reads, the rounding of quantised levels included."""
        brought = self.nodes[key].brought if key in self.nodes else 0.0
        return max([brought, *map(self.error, self.inputs(key))])

    def is_true_zero(self, key: int) -> bool:
        op = self.ops.get(key)
        if op is None or op.nonfinite:
            return False
        # Where the real noise happens to be nil, the result is zero, and all of its error is the shadow's.
        exactly_zero = self.error(key) == 1 and op.own.rel == 0
        if exactly_zero and 0 < self.arriving(key) < FP32.unit_roundoff / TRUE_ZERO:
            return True
        return self.error(key) > TRUE_ZERO

    @cached_property
    def superseded(self) -> set[int]:
        """Values that nothing read, from a place that ran again and whose later value led to a result.

        That place makes intermediates, of which the program uses only some. An ODE solver fits a polynomial
        to every step, and evaluates it only if a requested time lies in that step.
        """
        needed, places_used_later, found = set(self.results), set(), set()
        for key in sorted(self.nodes, reverse=True):
            node = self.nodes[key]
            if key in needed:
                needed.update(node.inputs)
                places_used_later.add(node.site.place)
            elif self.is_end(key) and node.role is not Role.ESCAPE and node.site.place in places_used_later:
                found.add(key)
        return found

    def effect(self, key: int) -> Effect:
        return self._effects.get(key) or Effect(self.error(key), key)

    def effect_in_use(self, key: int) -> Effect:
        """The same, if what is `superseded` counts as no result."""
        return self._effects_in_use.get(key) or self.effect(key)

    @cached_property
    def _effects(self) -> dict[int, Effect]:
        return self._effects_without(set())

    @cached_property
    def _effects_in_use(self) -> dict[int, Effect]:
        return self._effects_without(self.superseded) if self.superseded else self._effects

    def _effects_without(self, ends: set[int]) -> dict[int, Effect]:
        effects: dict[int, Effect] = {}
        for key in sorted(self.nodes, reverse=True):
            error = 0.0 if self.is_true_zero(key) else self.error(key)
            if self.nodes[key].role is Role.ESCAPE:
                error = self.error(self.nodes[key].inputs[0])
            onward = [Effect(math.inf, key)] if self.is_end(key) and key not in ends else []
            onward += [effects[k] for k in self.readers.get(key, ()) if k in effects]
            best = max(onward, key=lambda e: (min(e.carried, error), e.end in self.results), default=None)
            effects[key] = Effect(min(error, best.carried), best.end) if best else Effect(0.0, key)
        return effects

    def starts(self, suspects: list[OpRecord], floor: float) -> Iterator[tuple[OpRecord, int]]:
        """The suspects that no earlier one has spoiled by `floor`, each with the number that it spoils."""
        keys = {op.node for op in suspects}
        spoiled: set[int] = set()
        places = set()

        def newly_spoiled(key: int) -> bool:
            return key not in spoiled and self.error(key) >= floor

        for op in suspects:
            if op.node not in spoiled or op.site.place in places:
                reached = self.descendants(op.node, newly_spoiled)
                spoiled |= reached
                places.add(op.site.place)
                yield op, len({self.ops[k].site.place for k in reached & keys} - places)


def base(item: OpRecord | Node) -> str:
    """The op's name, alike for its in-place and foreach forms: `add` for `aten._foreach_add_`."""
    return _base(item.site.op)


@cache
def _base(op: str) -> str:
    return op.partition(".")[2].removeprefix("_foreach_").removesuffix("_")


def is_in_place(item: OpRecord | Node) -> bool:
    return item.site.op.endswith("_")

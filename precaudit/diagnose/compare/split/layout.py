"""One run's observations as pieces, under the names that both runs share."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import NamedTuple

from precaudit.diagnose.compare.match.alignment import Part, parts_of
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.diagnose.compare.split import naming
from precaudit.diagnose.compare.split.pieces import Pieces
from precaudit.records.graph import Role
from precaudit.records.ops import Site
from precaudit.records.values import Kind, Observation


class Key(NamedTuple):
    name: str
    turn: int = 0
    """A module may be called several times in one call of the model."""
    call: int | None = None
    """Set where the runs' calls pair off, and are no pieces of one batch."""


class Layout:
    def __init__(self, run: Run, names: dict[int, naming.Names]) -> None:
        self.run, self.names = run, names
        self._state: dict[tuple[Kind, int], dict[str, dict[int, Observation]]] = {}

    def name(self, seen: Observation) -> str:
        names = self.names.get(seen.site.rank)
        return seen.name if names is None or naming.is_loose(seen) else names.of(seen.name)

    def module(self, site: Site) -> str:
        names = self.names.get(site.rank)
        return names.of(f"{site.module}.<out>").rpartition(".")[0] if names and site.module else site.module

    def state(self, kind: Kind, step: int = 0) -> dict[str, dict[int, Observation]]:
        """By name and rank: the last that was observed in that step."""
        if (kind, step) not in self._state:
            found = self._state[kind, step] = {}
            for observations in self.run.seen(kind, step).values():
                for seen in observations:
                    found.setdefault(self.name(seen), {})[seen.site.rank] = seen
        return self._state[kind, step]

    def latest(self, kind: Kind, name: str, step: int) -> dict[int, Observation]:
        """A parameter or buffer on each rank after a step. It is observed only when it has been written."""
        found = dict(self.state(Kind.START)[name])
        for earlier in range(step + 1):
            found |= self.state(kind, earlier).get(name, {})
        return found

    def start(self, name: str) -> Pieces:
        """A rank that builds the whole model and runs a part of it holds only what it reads."""
        every = list(self.state(Kind.START)[name].values())
        read = [s for s in every if s.value.sharded or self.run.is_read((s.node or 0, s.site.rank))]
        return Pieces.of(self.run, ((0, seen) for seen in read or every))

    def watched(self, step: int) -> dict[str, Pieces]:
        found = self.run.seen(Kind.WATCHED, step)
        return {name: Pieces.of(self.run, _numbered(seen)) for name, seen in found.items()}


def layouts(a: Run, b: Run) -> tuple[Layout, Layout]:
    """The run with fewer ranks gives the names."""
    ours, theirs = a, b
    if a.ranks > b.ranks:
        return Layout(ours, naming.names(ours, theirs)), Layout(theirs, {})
    return Layout(ours, {}), Layout(theirs, naming.names(theirs, ours))


def _numbered(observations: list[Observation]) -> list[tuple[int, Observation]]:
    counts: Counter[int] = Counter()
    found = []
    for seen in observations:
        found.append((counts[seen.site.rank], seen))
        counts[seen.site.rank] += 1
    return found


@dataclass
class Calls:
    """Some calls of a run's models in one step."""

    layout: Layout
    parts: list[Part]
    paired: bool = False
    """Each call is compared with the other run's of the same number."""

    @classmethod
    def of(cls, layout: Layout, step: int) -> "Calls":
        return cls(layout, parts_of(layout.run, step))

    @property
    def count(self) -> int:
        """How often one rank calls one model."""
        return max(Counter((part.rank, part.module) for part in self.parts).values(), default=0)

    @cached_property
    def dividing(self) -> set[int]:
        """The axes along which the calls get different data."""
        return {axis for pieces in self.pieces(Kind.INPUT).values() for axis in pieces.varying}

    def training(self) -> list[Part]:
        """The calls that have a backward pass, and those of an earlier stage that never runs one."""
        trained = {part for part in self.parts if part.seen[Kind.BOUNDARY_GRADIENT]}
        ranks = {part.rank for part in trained}
        idle = [part for part in self.parts if ranks and part.rank not in ranks]
        inner = self._between_stages() if idle else set()
        for part in idle:
            if not inner.isdisjoint(self.layout.run.refs(chain(*part.seen[Kind.OUTPUT].values()))):
                trained.add(part)
        return [part for part in self.parts if part in trained]

    def pieces(self, kind: Kind) -> dict[Key, Pieces]:
        inner = self._between_stages() if kind is Kind.OUTPUT else set()
        found: dict[Key, list[Observation]] = defaultdict(list)
        for part in self.parts:
            for observations in part.seen[kind].values():
                for turn, seen in enumerate(observations):
                    ref = seen.node or 0, part.rank
                    if kind in (Kind.BOUNDARY, Kind.BOUNDARY_GRADIENT):
                        found[Key(self.layout.name(seen), turn)].append(seen)
                    elif ref not in (self.layout.run.derived if kind is Kind.INPUT else inner):
                        found[Key(self._short(seen, part), turn)].append(seen)
        numbered: dict[Key, list[tuple[int, Observation]]] = defaultdict(list)
        for key, observations in found.items():
            for call, seen in _numbered(observations):
                numbered[key._replace(call=call) if self.paired else key].append(
                    (0 if self.paired else call, seen)
                )
        return {key: Pieces.of(self.layout.run, seen) for key, seen in numbered.items()}

    def _short(self, seen: Observation, part: Part) -> str:
        """The stages on one rank are models of their own, whose names would hide that they are one."""
        staged = part.module and self.layout.names.get(part.rank, naming.Names()).tensors
        return seen.name.removeprefix(f"{part.module}.") if staged else seen.name

    def _between_stages(self) -> set[Ref]:
        """The outputs that another stage of a pipeline goes on with."""
        run, stages = self.layout.run, defaultdict(list)
        if run.ranks == 1:
            return set()
        for part in self.parts:
            names = (self.layout.name(seen[0]) for seen in part.seen[Kind.BOUNDARY].values() if seen)
            stages[frozenset(names)].append(part)
        outputs = {
            stage: set(
                run.refs(s for part in parts for seen in part.seen[Kind.OUTPUT].values() for s in seen)
            )
            for stage, parts in stages.items()
        }
        every, found = set().union(*outputs.values()), set()
        for stage, parts in stages.items() if len(stages) > 1 else ():
            given = run.refs(s for part in parts for s in part.arguments if "float" in s.value.dtype)
            step = parts[0].arguments[0].site.step if given else 0
            behind = self.layout.run.ancestors(given, through=partial(self._leads_in, step, every))
            found |= (behind & every) - outputs[stage]
        return found

    def _leads_in(self, step: int, outputs: set[Ref], ref: Ref) -> bool:
        """A stage receives its argument before its forward pass, and so at the end of the step before."""
        node = self.layout.run.node(ref)
        moves = ref in self.layout.run.joint_of or node.role in (Role.MOVE, Role.CAST)
        return ref not in outputs and (moves or node.site.step == step)

"""Giving each rank's tensors and modules the names that they have in the other run, by their content.

A port calls them otherwise. A stage of a pipeline, or a rank's list of experts, numbers them from zero again.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import combinations

from precaudit.diagnose import stages
from precaudit.diagnose.compare.match import gaps
from precaudit.diagnose.compare.match.aliases import path_of
from precaudit.diagnose.compare.match.leaves import is_recomputed
from precaudit.diagnose.compare.match.runs import Run
from precaudit.records.values import Kind, Observation

_STATE = Kind.START, Kind.GRADIENT, Kind.PARAMETER, Kind.BUFFER
BOUNDARIES = Kind.BOUNDARY, Kind.BOUNDARY_GRADIENT


def is_loose(seen: Observation) -> bool:
    """Whether an optimizer has this tensor and no model does. Its name is only a number."""
    return not seen.site.module and re.fullmatch(r"param\d+", seen.name) is not None


def rename(a: Run, b: Run, divided: bool) -> None:
    """Run a gives the names, unless it is the one that divides the model more."""
    run, reference = (a, b) if divided and a.ranks > b.ranks else (b, a)
    if not divided and a.seen(Kind.START).keys() == b.seen(Kind.START).keys():
        return  # one model, in which other values under a name are other weights
    naming = _Naming(run, reference, divided)
    for find in (naming.by_content, naming.by_gradients, naming.by_modules, naming.by_first_use):
        find()
        naming.pair_modules()
    tensors = {rank: naming.settled(rank) for rank in run.traces}
    run.rename(lambda name, rank: tensors[rank].get(name, name), _STATE)
    run.rename(lambda name, rank: run.names[rank].boundary(name, run.label), BOUNDARIES)


class _Naming:
    def __init__(self, run: Run, reference: Run, divided: bool) -> None:
        self.run, self.reference, self.divided = run, reference, divided
        self.theirs = {name: seen[0] for name, seen in reference.seen(Kind.START).items()}
        self.ours: dict[int, list[Observation]] = defaultdict(list)
        for observations in run.seen(Kind.START).values():
            for seen in observations:
                if not (divided and is_loose(seen)):  # a sharded optimizer's are found all together
                    self.ours[seen.site.rank].append(seen)

    def _take(self, seen: Observation, other: Observation) -> None:
        if not is_recomputed(seen.value, other.value):
            self.run.names[seen.site.rank].tensors.setdefault(seen.name, other.name)

    def by_content(self) -> None:
        """The tensors whose numbers only one tensor of each run has."""
        known = defaultdict(set)
        for name, _, key in _contents(self.reference, self.divided):
            known[key].add(name)
        contents = list(_contents(self.run, self.divided))
        holders = Counter((seen.site.rank, key) for _, group, key in contents for seen in group)
        for _, group, key in contents:
            # Zeros add nothing to a bag, so they must not be taken for a shard of what is whole elsewhere.
            taken = any(seen.name in self.run.names[seen.site.rank].tensors for seen in group)
            if len(known[key]) == 1 and holders[group[0].site.rank, key] == 1 and not taken:
                for seen in group:
                    self._take(seen, self.theirs[min(known[key])])

    def pair_modules(self) -> None:
        """Modules around the same weights, from the inside out. Where a buffer is kept says nothing."""
        matched = {name for names in self.run.names.values() for name in names.tensors.values()}
        weights = [(seen, name) for name, seen in self.theirs.items() if name in matched and not seen.buffer]
        theirs = _nests(weights, _called(self.reference)[None])
        called = _called(self.run)
        for rank, names in self.run.names.items():
            names.modules = {}
            held = [
                (s, names.tensors[s.name])
                for s in self.ours[rank]
                if s.name in names.tensors and not s.buffer
            ]
            for weights_of, nest in _nests(held, called[rank]).items():
                others = theirs.get(weights_of, [])
                # A wrapper, such as an adapter, takes the name of what it wraps. A number says nothing.
                named = [module for module in nest if module in others and not module[-1:].isdigit()]
                rest = [m for m in nest if m not in named], [m for m in others if m not in named]
                for old, new in (*zip(named, named, strict=True), *zip(*rest, strict=False)):
                    names.modules[path_of(old)] = path_of(new)

    def by_gradients(self) -> None:
        """Tensors that start alike, such as norms' weights, differ in their gradients."""
        alike = defaultdict(list)
        for name, gradient in self.reference.seen(Kind.GRADIENT).items():
            if name in self.theirs:
                alike[_content(self.theirs[name])].append((self.theirs[name], gaps.replicas(gradient)[0]))
        gradients = {
            (s.site.rank, name): s for name, seen in self.run.seen(Kind.GRADIENT).items() for s in seen
        }
        for rank, names in self.run.names.items():
            renumbered = names.renames or stages.received_arguments(self.run.traces[rank])
            for seen in self.ours[rank]:
                ours = gradients.get((rank, seen.name))
                doubtful = seen.name not in names.tensors and (renumbered or seen.name not in self.theirs)
                if ours is None or not doubtful or seen.value.sharded:
                    continue
                vector = gaps.Vector.of(ours.value)
                fitting = [
                    other for other, theirs in alike[_content(seen)] if gaps.between(vector, theirs).agrees
                ]
                if len(fitting) == 1:
                    self._take(seen, fitting[0])

    def by_modules(self) -> None:
        """A shard of a constant has other content than the whole. In a port, that shows a wrong guess."""
        for rank, names in self.run.names.items():
            taken = set(names.tensors.values())
            for seen in self.ours[rank]:
                other = self.theirs.get(names.by_module(seen.name))
                if other and other.name not in taken and (self.divided or _content(seen) == _content(other)):
                    self._take(seen, other)

    def by_first_use(self) -> None:
        """If both runs are left with equally many that start alike, both use them in one order."""
        unknown: list[Observation] = []
        held: set[str] = set()
        for rank, observations in self.ours.items():
            names = self.settled(rank)
            held.update(names.values())
            unknown += [seen for seen in observations if names[seen.name] not in self.theirs]
        start = self.reference.seen(Kind.START)
        known = self._in_order_of_use(self.reference, [s for n in start if n not in held for s in start[n]])
        for content, tensors in self._in_order_of_use(self.run, unknown).items():
            if len(tensors) == len(known[content]):
                for copies, (other, *_) in zip(tensors, known[content], strict=True):
                    for seen in copies:
                        self._take(seen, other)

    def _in_order_of_use(self, run: Run, given: list[Observation]) -> dict[tuple, list[list[Observation]]]:
        """For each content, the tensors that have it, each with its copies on other ranks."""
        copies = defaultdict(list)
        for seen in given:
            if users := [user for ref in run.refs([seen]) for user in run.users(ref)]:
                copies[(run.order(min(users)) if self.divided else min(users))[0], seen.name].append(seen)
        found = defaultdict(list)
        for when in sorted(copies):
            found[_content(copies[when][0])].append(copies[when])
        return found

    def settled(self, rank: int) -> dict[str, str]:
        """A name for each tensor of a rank. One that was not found keeps its own, if that is free."""
        names = self.run.names[rank]
        found, taken = dict(names.tensors), set(names.tensors.values())
        for name in (seen.name for seen in self.ours[rank] if seen.name not in names.tensors):
            # A stage's own numbering must not make it another stage's tensor.
            is_other = name in taken or (
                self.divided and name in self.theirs and names.by_module(name) != name
            )
            found[name] = f"{name} (of {self.run.label})" if is_other else name
        return found


def _content(seen: Observation) -> tuple[object, ...]:
    """A copy that was cast shares this."""
    value = seen.value
    return tuple(size for size in value.shape if size != 1), dict(value.rounded).get("bfloat16", value.digest)


def _contents(run: Run, divided: bool) -> Iterator[tuple[str, list[Observation], object]]:
    """What identifies each tensor on one rank, and on all ranks along some axes of the mesh."""
    axes = range(len(run.mesh.axes))
    start = {name: seen for name, seen in run.seen(Kind.START).items() if not (divided and is_loose(seen[0]))}
    for together in (chosen for count in range(len(axes) + 1) for chosen in combinations(axes, count)):
        for name, observations in start.items():
            groups = defaultdict(list)
            for seen in observations:
                at = run.mesh.coordinates(seen.site.rank)
                groups[tuple(at[axis] for axis in axes if axis not in together)].append(seen)
            for group in groups.values():
                first = group[0].value
                if not together and not first.sharded and not (divided and first.bag == 0):
                    yield name, group, _content(group[0])
                if bag := sum(seen.value.bag or 0 for seen in group) % 2**64:
                    yield name, group, bag


def _called(run: Run) -> dict[int | None, set[str]]:
    """The modules that each rank calls, and under None those that any does."""
    found: dict[int | None, set[str]] = defaultdict(set)
    for observations in run.seen(Kind.BOUNDARY).values():
        for seen in observations:
            found[seen.site.rank].add(seen.site.module)
            found[None].add(seen.site.module)
    return found


def _nests(weights: list[tuple[Observation, str]], called: set[str]) -> dict[frozenset[str], list[str]]:
    """For each set of weights, the called modules that hold just those, the innermost first."""
    holdings = defaultdict(set)
    for seen, name in weights:
        path = path_of(seen.site.module)
        for depth in range(len(path) + 1):
            holdings[".".join(path[:depth])].add(name)
    found = defaultdict(list)
    for module in sorted(holdings.keys() & called, key=len, reverse=True):
        found[frozenset(holdings[module])].append(module)
    return found

"""Giving each rank's tensors and modules the names that they have in the other run.

A stage of a pipeline, or a rank's list of experts, often numbers its layers from zero again.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations

from precaudit.diagnose import stages
from precaudit.diagnose.compare.match import gaps
from precaudit.diagnose.compare.match.aliases import Names, path_of
from precaudit.diagnose.compare.match.runs import Run
from precaudit.records.values import Kind, Observation

_NAMED = Kind.START, Kind.GRADIENT, Kind.PARAMETER, Kind.BUFFER, Kind.BOUNDARY, Kind.BOUNDARY_GRADIENT


def is_loose(seen: Observation) -> bool:
    """Whether an optimizer has this tensor and no model does. Its name is only a number."""
    return not seen.site.module and re.fullmatch(r"param\d+", seen.name) is not None


def rename(a: Run, b: Run) -> None:
    """The run with fewer ranks gives the names."""
    run, reference = (a, b) if a.ranks > b.ranks else (b, a)
    run.names = _names(run, reference)
    loose = {name for name, seen in run.seen(Kind.START).items() if is_loose(seen[0])}
    run.rename(lambda name, rank: name if name in loose else run.names[rank].of(name), _NAMED)


def _names(run: Run, reference: Run) -> dict[int, Names]:
    """For each rank of a run, how the `reference` calls what it has."""
    theirs = reference.seen(Kind.START)
    known: dict[object, set[str]] = defaultdict(set)
    for name, _, key in _contents(reference):
        known[key].add(name)
    called = {seen[0].site.module for seen in reference.seen(Kind.BOUNDARY).values()}
    owners = {seen[0].site.module for seen in theirs.values()}
    found = {rank: Names() for rank in run.traces}
    settled: set[tuple[int, str]] = set()
    for name, holders, key in _contents(run):
        candidates = known.get(key, set())
        # Zeros add nothing to a bag, so they must not be taken for a shard of what is whole elsewhere.
        if len(candidates) != 1 or any((seen.site.rank, name) in settled for seen in holders):
            continue
        other = theirs[min(candidates)][0]
        for seen in holders:
            settled.add((seen.site.rank, name))
            module = seen.site.module
            if other.name != name:
                found[seen.site.rank].tensors[name] = other.name
            # A module that is called in both runs and owns nothing in one has a tied weight.
            if module not in called or module in owners or module.isdigit():
                found[seen.site.rank].learn(module, other.site.module)
    _by_gradients(run, reference, found, settled)
    _by_first_use(run, reference, found)
    return found


def _contents(run: Run) -> Iterator[tuple[str, list[Observation], object]]:
    """What identifies each tensor on one rank, and on all ranks along some axes of the mesh."""
    axes = range(len(run.mesh.axes))
    start = {name: seen for name, seen in run.seen(Kind.START).items() if not is_loose(seen[0])}
    for together in (chosen for count in range(len(axes) + 1) for chosen in combinations(axes, count)):
        for name, observations in start.items():
            groups = defaultdict(list)
            for seen in observations:
                at = run.mesh.coordinates(seen.site.rank)
                groups[tuple(at[axis] for axis in axes if axis not in together)].append(seen)
            for group in groups.values():
                if bag := sum(seen.value.bag or 0 for seen in group) % 2**64:
                    yield name, group, bag
                if bag and not together and not group[0].value.sharded:  # a copy that was cast shares this
                    yield name, group, ("rounded", dict(group[0].value.rounded).get("bfloat16", bag))


def _by_gradients(run: Run, reference: Run, found: dict[int, Names], settled: set[tuple[int, str]]) -> None:
    """Tensors that start alike, such as norms' weights, differ in their gradients."""
    start, gradients = reference.seen(Kind.START), reference.seen(Kind.GRADIENT)
    alike = defaultdict(list)
    for name in gradients.keys() & start.keys():
        alike[start[name][0].value.digest, start[name][0].value.shape].append(name)
    later_stages = {rank for rank, trace in run.traces.items() if stages.received_arguments(trace)}
    ours = {(s.site.rank, name): s for name, seen in run.seen(Kind.GRADIENT).items() for s in seen}
    for name, observations in run.seen(Kind.START).items():
        for seen in observations:
            rank, gradient = found[seen.site.rank], ours.get((seen.site.rank, name))
            renumbered = rank.tensors or name not in start or seen.site.rank in later_stages
            doubtful = renumbered and (seen.site.rank, name) not in settled
            if not doubtful or gradient is None or seen.value.sharded or is_loose(seen):
                continue
            fitting = [
                other
                for other in alike.get((seen.value.digest, seen.value.shape), ())
                if gaps.between(gaps.Vector.of(gradient.value), gaps.replicas(gradients[other])[0]).agrees
            ]
            if len(fitting) == 1 and fitting[0] != rank.of(name):
                _rename(rank, seen, start[fitting[0]][0])


def _by_first_use(run: Run, reference: Run, found: dict[int, Names]) -> None:
    """If both runs are left with equally many that start alike, they are taken to be used in one order."""
    start = reference.seen(Kind.START)
    ours = [seen for observations in run.seen(Kind.START).values() for seen in observations]
    held = {found[seen.site.rank].of(seen.name) for seen in ours}
    known = _in_order_of_use(reference, [s for name in start if name not in held for s in start[name]])
    unknown = _in_order_of_use(run, [s for s in ours if found[s.site.rank].of(s.name) not in start])
    for content, tensors in unknown.items():
        if len(tensors) == len(known.get(content, ())):
            for copies, (other, *_) in zip(tensors, known[content], strict=True):
                for seen in copies:
                    _rename(found[seen.site.rank], seen, other)


def _in_order_of_use(run: Run, observations: list[Observation]) -> dict[object, list[list[Observation]]]:
    """For each content, the tensors that have it, each with its copies on other ranks."""
    copies: dict[tuple[int, str], list[Observation]] = defaultdict(list)
    for seen in observations:
        users = [user for ref in run.refs([seen]) for user in run.users(ref)]
        if users and not is_loose(seen):
            copies[run.order(min(users))[0], seen.name].append(seen)
    found: dict[object, list[list[Observation]]] = defaultdict(list)
    for _, same in sorted(copies.items(), key=lambda item: item[0]):
        found[same[0].value.digest, same[0].value.shape].append(same)
    return dict(found)


def _rename(names: Names, seen: Observation, other: Observation) -> None:
    names.tensors[seen.name] = other.name
    names.modules[path_of(seen.site.module)] = path_of(other.site.module)

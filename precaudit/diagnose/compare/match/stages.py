"""Lining up the calls of a divided model: all its ranks' and stages' calls are pieces of the other run's."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

from precaudit.diagnose.compare.match import arguments
from precaudit.diagnose.compare.match.alignment import Alignment, Match, Part, count_of
from precaudit.diagnose.compare.match.gaps import Relation
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.records.graph import Role
from precaudit.records.values import Kind


def line_up(a: Run, b: Run, alignment: Alignment) -> Iterator[str]:
    """Fills `alignment.by_piece`, and yields what is left out."""
    ours, theirs = alignment.parts
    trained = training(a, ours), training(b, theirs)
    others = len(ours) > len(trained[0]), len(theirs) > len(trained[1])
    if all(trained) and others[0] != others[1]:
        yield f"the calls of run {'ab'[others[1]]} that have no backward pass"
        ours, theirs = trained
    ours, theirs = _as_one_model(a, ours), _as_one_model(b, theirs)
    if count_of(ours) == count_of(theirs) > 1:
        # One by one, as in decoding, unless they are micro-batches that were cut in different ways.
        pairs = zip(_by_turn(ours), _by_turn(theirs), strict=True)
        alignment.by_piece = [Match(x, y, in_pieces=True) for x, y in pairs]
        alignment.arguments = [found for match in alignment.by_piece for found in arguments.compared(match)]
        if alignment.arguments and alignment.arguments[0].relation is Relation.SAME:
            return
    alignment.by_piece = [Match(ours, theirs, in_pieces=True)]
    alignment.arguments = arguments.compared(alignment.by_piece[0])


def training(run: Run, parts: list[Part]) -> list[Part]:
    """The calls that have a backward pass, and those of an earlier stage that never runs one."""
    trained = {part for part in parts if part.seen[Kind.BOUNDARY_GRADIENT]}
    ranks = {part.rank for part in trained}
    idle = [part for part in parts if ranks and part.rank not in ranks]
    inner = _between_stages(run, parts) if idle else set()
    trained.update(part for part in idle if not inner.isdisjoint(_outputs(run, [part])))
    return [part for part in parts if part in trained]


def _by_turn(parts: list[Part]) -> list[list[Part]]:
    counts: Counter[tuple[int, str]] = Counter()
    turns = defaultdict(list)
    for part in parts:
        turns[counts[part.rank, part.module]].append(part)
        counts[part.rank, part.module] += 1
    return list(turns.values())


def _as_one_model(run: Run, parts: list[Part]) -> list[Part]:
    """The calls without what the stages hand to each other."""
    inside = {Kind.INPUT: run.derived, Kind.OUTPUT: _between_stages(run, parts)}
    found = []
    for part in parts:
        seen = part.seen.copy()
        # The stages on one rank are models of their own, whose names would hide that they are one.
        prefix = f"{part.module}." if part.module and run.names[part.rank].renames else ""
        for kind, inner in inside.items():
            seen[kind] = {
                name.removeprefix(prefix): observations
                for name, observations in part.seen[kind].items()
                if inner.isdisjoint(run.refs(observations))
            }
        found.append(replace(part, seen=seen))
    return found


def _between_stages(run: Run, parts: list[Part]) -> set[Ref]:
    """The outputs that another stage of a pipeline goes on with."""
    stages = defaultdict(list)
    for part in parts:
        stages[frozenset(part.seen[Kind.BOUNDARY])].append(part)
    if run.ranks == 1 or len(stages) == 1:
        return set()
    every, found = _outputs(run, parts), set()
    for calls in stages.values():
        given = run.refs(seen for part in calls for seen in part.arguments if "float" in seen.value.dtype)
        step = calls[0].arguments[0].site.step if given else 0
        behind = run.ancestors(given, through=partial(_leads_in, run, step, every))
        found |= (behind & every) - _outputs(run, calls)
    return found


def _outputs(run: Run, parts: list[Part]) -> set[Ref]:
    return set(run.refs(seen for part in parts for seen in chain(*part.seen[Kind.OUTPUT].values())))


def _leads_in(run: Run, step: int, outputs: set[Ref], ref: Ref) -> bool:
    """A stage receives its argument before its forward pass, and so at the end of the step before."""
    node = run.node(ref)
    moves = ref in run.joint_of or node.role in (Role.MOVE, Role.CAST)
    return ref not in outputs and (moves or node.site.step == step)

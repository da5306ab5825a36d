"""Finding a cast that only one run makes, although both use its format elsewhere."""

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from precaudit.diagnose.compare.locate import programs
from precaudit.diagnose.compare.match.results import Result
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.numerics.formats import Format, find_format
from precaudit.records.graph import Role


class Passage(NamedTuple):
    """The way of a value from the op that made it to one that uses it."""

    format: Format
    """The narrowest that it was held in."""
    cast: Ref | None
    """The cast to that format, if there is one and it lost something."""


class ExtraCast(NamedTuple):
    run: Run
    ref: Ref
    format: Format
    other: Format
    """What the other run keeps the same value in."""


def extra_cast(a: Run, b: Run, cones: Sequence[set[Ref]], results: list[Result]) -> ExtraCast | None:
    """The first cast that rounds a value which reaches the same use in the other run with more bits."""
    runs = a, b
    if not any(_is_lossy_cast(run, ref) for run, cone in zip(runs, cones, strict=True) for ref in cone):
        return None
    narrowest: list[dict[Hashable, Passage]] = [{}, {}]
    for index, run in enumerate(runs):
        for use, ref in _uses(run, cones[index], results, index):
            passage, known = _passage(run, ref), narrowest[index].get(use)
            if passage and (known is None or passage.format.precision < known.format.precision):
                narrowest[index][use] = passage
    found = []
    for index, run in enumerate(runs):
        for use, ours in narrowest[index].items():
            theirs = narrowest[1 - index].get(use)
            if ours.cast and theirs and ours.format.precision < theirs.format.precision:
                found.append(ExtraCast(run, ours.cast, ours.format, theirs.format))
    return min(found, key=lambda cast: (cast.run.site(cast.ref).step, cast.ref), default=None)


def _uses(run: Run, cone: set[Ref], results: list[Result], index: int) -> Iterator[tuple[Hashable, Ref]]:
    """Each use of a value, under the keys by which the other run may know it.

    Every key holds the value's expression. A run that computes it otherwise, as by adding up the gradients
    of its ranks, may have rounded the terms instead.
    """
    expressions = programs.expressions(run)
    for ref in sorted(cone):
        node = run.node(ref)
        if programs.is_step(node):
            given = run.inputs(ref)
            for position, earlier in enumerate(given):
                # One key survives a move to another line, and the other a rewriting of further operands.
                yield (expressions[ref], position, len(given)), earlier
                yield (node.site.place, position, expressions[earlier]), earlier
    for result in results:
        for ref in run.refs((result.a, result.b)[index]):
            yield (result.kind, result.name, expressions[ref]), ref


def _passage(run: Run, ref: Ref) -> Passage | None:
    """Follows a value back through its copies. None for integers."""
    found = None
    while fmt := find_format(run.node(ref).dtype):
        # Of equally narrow copies, the earliest is where the bits were lost.
        if found is None or fmt.precision <= found.format.precision:
            found = Passage(fmt, ref if _is_lossy_cast(run, ref) else None)
        given = run.inputs(ref)
        if not programs.is_copy(run.node(ref)) or len(given) != 1:
            break
        ref = given[0]
    return found


def _is_lossy_cast(run: Run, ref: Ref) -> bool:
    return run.node(ref).role is Role.CAST and ref in run.ops and run.ops[ref].own.rel > 0

"""Whether a disagreement comes from tensors that are neither a model's state nor its arguments."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.clues.mismatch import Mismatch, gap_of, touches
from precaudit.diagnose.compare.locate import programs
from precaudit.diagnose.compare.locate.divergence import Divergence, Side
from precaudit.diagnose.compare.match import gaps, padding
from precaudit.diagnose.compare.match.gaps import Relation
from precaudit.records.ops import Phase
from precaudit.records.values import Kind, Observation


def differing_sources(fork: Divergence, unordered: bool) -> Iterator[Mismatch]:
    """Labels and the like, by whole storages. If the rows are `unordered`, they may have been shuffled."""
    sides, shuffled = fork.sides, any(m.shuffled for step in fork.steps for m in step.alignment.matches)
    everything = [side.run.sources for side in sides]
    known = [
        set().union(*map(_contents, (*found, *(s[0] for s in side.run.seen(Kind.START).values()))))
        for side, found in zip(sides, everything, strict=True)
    ]
    lone = [
        list({_content(s): s for s in everything[i] if not _contents(s) & known[1 - i]}.values())
        for i in (0, 1)
    ]
    relevant = [[seen for seen in lone[i] if touches(sides[i].cone, sides[i], [seen])] for i in (0, 1)]
    arguments = {
        seen.node for step in fork.steps for part in step.alignment.left[1] for seen in part.arguments
    }
    for seen in list(relevant[1]):
        for other in lone[0]:
            relation = gaps.relation([other], [seen]) if gaps.comparable(other.value, seen.value) else None
            if relation in (Relation.SAME, Relation.ROUNDED, Relation.NEAR):
                for found, gone in zip((*lone, *relevant), (other, seen) * 2, strict=True):
                    found[:] = [s for s in found if s is not gone]
                if relation is not Relation.SAME:
                    yield _mismatch(relation, sides[1], seen, rounded=True)
                break
    if shuffled or unordered or _shapes(lone[0]) != _shapes(lone[1]):
        for kind in _same_bags(lone) | _same_bags(relevant):
            relevant = [[seen for seen in found if _kind(seen) != kind] for found in relevant]
    # Calls that were lined up by their tokens have other ids, masks and positions by design.
    lined_up = [part for step in fork.steps for match in step.alignment.by_token for part in match.b]
    tokens = fork.b.refs(seen for part in lined_up for seen in part.data if seen.value.positions is not None)
    arguments |= {key for key, _ in fork.b.ancestors(tokens)}
    relevant[1] = [seen for seen in relevant[1] if seen.node not in arguments]
    # A packed row's labels leave out each document's first, so equivalent ones hold other numbers.
    packed = any(map(padding.is_packed, chain(*fork.alignment.parts))) and bool(lined_up)
    for kind in dict.fromkeys(map(_kind, relevant[1])):
        ours, theirs = ([seen for seen in found if _kind(seen) == kind] for found in relevant)
        if ours:
            same_size = len({sum(seen.value.numel for seen in found) for found in (ours, theirs)}) == 1
            if same_size or touches(sides[1].suspects, sides[1], theirs):
                mismatch = _mismatch(
                    Relation.DIFFERENT if same_size and not packed else None, sides[1], theirs[0]
                )
                yield replace(mismatch, gap=gap_of(ours[0], theirs[0]))
    yield from _left_in_place(fork, everything, known[0])


def left_over(fork: Divergence) -> Iterator[Mismatch]:
    """Gradients or optimizer state from before the trace, which only one run goes on adding to."""
    for phase, message in ((Phase.BACKWARD, messages.LEFT_GRADIENTS), (Phase.OPTIMIZER, messages.LEFT_STATE)):
        found = [_continued(side, phase) for side in fork.sides]
        if bool(found[0]) != bool(found[1]):
            side, seen = fork.sides[bool(found[1])], (found[0] or found[1])[0]
            yield Mismatch.of(Relation.DIFFERENT, side, seen, message, name=_label(side, seen))


def _continued(side: Side, phase: Phase) -> list[Observation]:
    """The sources that are first read in a phase, to be updated in place. Zeros are as good as none."""
    run = side.run
    targets = {
        earlier
        for ref in side.cone
        if run.site(ref).phase is phase
        and not programs.is_copy(run.node(ref))
        and run.site(ref).op.endswith("_" if phase is Phase.OPTIMIZER else "aten.add_")
        for earlier in run.inputs(ref)[: None if "_fused" in run.site(ref).op else 1]
    }
    filled = (seen for seen in run.sources if seen.value.bag and seen.value.numel > 1)
    return [seen for seen in filled if seen.site.phase is phase and touches(targets, side, [seen])]


def _left_in_place(fork: Divergence, everything: list[list[Observation]], known: set) -> Iterator[Mismatch]:
    """The rows were shuffled before the trace, but their labels were not."""
    side = fork.sides[1]
    for match in fork.alignment.matches:
        if match.shuffled and len(match.a) == len(match.b) == 1 and match.b[0].data:
            rows = [seen for seen in everything[1] if seen.node == match.b[0].data[0].node]
            if not rows or _content(rows[0]) in known:
                continue
            for seen in everything[1]:
                unshuffled = seen.value.shape[:1] == (match.b[0].rows,) and _content(seen) in known
                if unshuffled and touches(side.suspects, side, [seen]):
                    name = _described(seen)
                    yield Mismatch.of(Relation.DIFFERENT, side, seen, messages.LEFT_IN_PLACE, name=name)


def _content(seen: Observation) -> tuple[int | None, str]:
    return seen.value.digest, seen.value.dtype


def _contents(seen: Observation) -> set[tuple[int | None, str]]:
    """One run may first read a matrix as it is, and the other its transposed view."""
    value = seen.value
    return {_content(seen)} | (set() if value.stored is None else {(value.stored, value.dtype)})


def _kind(seen: Observation) -> bool:
    return "float" in seen.value.dtype or "complex" in seen.value.dtype


def _shapes(found: list[Observation]) -> list[tuple[int, ...]]:
    return sorted(seen.value.shape for seen in found)


def _same_bags(sides: list[list[Observation]]) -> set[bool]:
    """The kinds of storage, float or not, of which both runs hold the same elements in other pieces."""
    sums: list[dict[bool, int]] = [defaultdict(int), defaultdict(int)]
    for total, found in zip(sums, sides, strict=True):
        for seen in found:
            total[_kind(seen)] += seen.value.bag or 0
    return {kind for kind in sums[0].keys() & sums[1].keys() if (sums[0][kind] - sums[1][kind]) % 2**64 == 0}


def _mismatch(relation: Relation | None, side: Side, seen: Observation, *, rounded: bool = False) -> Mismatch:
    """What an optimizer is the first to read is its own."""
    message = messages.OTHER_STATE if seen.site.phase is Phase.OPTIMIZER else messages.OTHER_DATA
    message = message._replace(seen=messages.ROUNDED_SOURCE) if rounded else message
    return Mismatch.of(relation, side, seen, message, name=_label(side, seen) or _described(seen))


def _label(side: Side, seen: Observation) -> str | None:
    """The name of an optimizer's state. Other sources have none."""
    outputs = (side.run.node(ref).output for ref in side.run.refs([seen]))
    return next((output for output in outputs if output != "out"), None)


def _described(seen: Observation) -> str:
    return f"a {seen.value.dtype} tensor of shape {seen.value.shape}"

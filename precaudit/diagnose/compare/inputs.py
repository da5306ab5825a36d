"""Whether a disagreement comes from the starting weights or the data."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from itertools import chain

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.clues import draws, host
from precaudit.diagnose.compare.clues.mismatch import SAME_DATA, Mismatch, gap_of, touches
from precaudit.diagnose.compare.clues.sources import differing_sources, left_over
from precaudit.diagnose.compare.clues.structure import same_program
from precaudit.diagnose.compare.decide import Match
from precaudit.diagnose.compare.locate.divergence import Divergence, Side
from precaudit.diagnose.compare.match import alignment, contexts, gaps, padding
from precaudit.diagnose.compare.match.alignment import Part
from precaudit.diagnose.compare.match.gaps import Relation
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.records import scalars
from precaudit.records.graph import Role
from precaudit.records.values import Kind, Observation, Value


def mismatches(fork: Divergence) -> list[Mismatch]:
    found = [*_shared_memory(fork), *_state(fork), *draws.rounded(fork), *_arguments(fork)]
    unordered = fork.divided or any(mismatch.relation is None for mismatch in found)
    found += [*differing_sources(fork, unordered), *left_over(fork), *_through_python(fork, unordered)]
    return [mismatch for mismatch in found if not _made_inside(fork, mismatch)]


def _through_python(fork: Divergence, unordered: bool) -> Iterator[Mismatch]:
    """Data that reaches ops as Python numbers. No graph shows where those go, so they only raise a doubt."""
    read = [_read_by_python(side) for side in fork.sides]
    if all(read):
        widened = copy(fork)
        ours, theirs = (replace(s, cone=s.cone | refs) for s, refs in zip(fork.sides, read, strict=True))
        widened.sides = ours, theirs
        for mismatch in differing_sources(widened, unordered):
            if touches(read[1], theirs, [mismatch.seen]):
                detail = messages.READ_BY_PYTHON(detail=mismatch.detail)
                yield replace(mismatch, relation=None, detail=detail, remedy=SAME_DATA)
    yield from _other_numbers(fork)


def _read_by_python(side: Side) -> set[Ref]:
    run = side.run
    return {r for r in run.refs(run.sources) if scalars.READ in run.node(r).arguments and side.before(r)}


def _other_numbers(fork: Divergence) -> Iterator[Mismatch]:
    """The suspects' arguments that are data, where their digests do not show that both runs have the same."""
    hidden = [_hidden_numbers(side) for side in fork.sides]
    for side, ours, theirs in zip(fork.sides, hidden, hidden[::-1], strict=True):
        for (place, digest), ref in ours.items():
            counterparts = {other for at, other in theirs if at == place}
            # Indices that only one run has are a part of its program, such as a loop over positions.
            if digest in counterparts or (place is not None and not counterparts):
                continue
            node = side.run.node(ref)
            seen = Observation(Kind.SOURCE, "", node.site, Value(node.shape, node.dtype), ref[0])
            yield Mismatch.of(None, side, seen, messages.OTHER_NUMBERS, op=node.site.op)
            return


def _hidden_numbers(side: Side) -> dict[tuple[object, object], Ref]:
    """The first suspect with each digest. Indices have one for each place; other numbers share one."""
    found: dict[tuple[object, object], Ref] = {}
    for ref in sorted(side.suspects):
        node = side.run.node(ref)
        place = node.site.place if node.site.op == scalars.SELECT else None
        for _, value in node.arguments:
            if scalars.is_hidden(value):
                found.setdefault((place, value), ref)
    return found


def _made_inside(fork: Divergence, mismatch: Mismatch) -> bool:
    """Whether the run drew this input, or may have made it from its own results. Then it is no input."""
    run, seen = mismatch.side.run, mismatch.seen
    # A model that joins later may be an average of the trained one, or loaded from its checkpoint.
    if seen.kind is Kind.START and any(_is_trained(each, seen.name, fork.step) for each in (fork.a, fork.b)):
        return True
    if mismatch.relation not in (Relation.DIFFERENT, None):
        return False
    if seen.kind is Kind.START:
        return bool(host.reloaded(fork))
    behind = run.ancestors(run.refs([seen]))
    if drawn := [ref for ref in behind if run.node(ref).role is Role.DRAW]:
        if any(draws.rounded(fork)) or any(draws.from_other_weights(fork, run, ref) for ref in drawn):
            return True
        return draws.compare(fork)[0] is not Match.SAME
    if (shuffle := draws.shuffle(fork)) is not None:
        whole_dataset = seen.kind is Kind.SOURCE and seen.value.shape[:1] == shuffle[0].node(shuffle[1]).shape
        return not whole_dataset
    return host.may_have_made(fork, run, behind)


def _is_trained(run: Run, name: str, step: int) -> bool:
    """Whether a starting value was computed from the parameters or buffers that an earlier step left."""
    behind = run.ancestors(run.refs(run.seen(Kind.START).get(name, ())))
    left = (run.seen(kind, earlier) for earlier in range(step) for kind in (Kind.PARAMETER, Kind.BUFFER))
    return any(not behind.isdisjoint(run.refs(chain(*named.values()))) for named in left)


def _shared_memory(fork: Divergence) -> Iterator[Mismatch]:
    """A parameter or buffer that has changed because, in one run only, it lies in another's memory."""
    changed = [r.name for r in fork.now.disagreeing if r.kind in (Kind.PARAMETER, Kind.BUFFER)]
    starts = [side.run.seen(Kind.START) for side in fork.sides]
    places = [{name: seen[0].memory for name, seen in start.items()} for start in starts]
    # An older trace does not say where they lie.
    known = [name for name in places[0] if places[0][name] is not None and places[1].get(name) is not None]

    def on_one_rank(name: str, other: str) -> bool:
        """Each rank numbers its own storages."""
        return all(start[name][0].site.rank == start[other][0].site.rank for start in starts)

    for name in (name for name in changed if name in known):
        for index, side in enumerate(fork.sides):
            ours, theirs = places[index], places[1 - index]
            for other in known:
                if ours[other] == ours[name] and theirs[other] != theirs[name] and on_one_rank(name, other):
                    seen, message = starts[index][name][0], messages.SHARED_STORAGE
                    yield Mismatch.of(Relation.DIFFERENT, side, seen, message, name=name, other=other)
                    return


def _state(fork: Divergence) -> Iterator[Mismatch]:
    if fork.divided:
        yield from _not_placed(fork)
    else:
        yield from _other_values(fork)
        yield from _rearranged(fork)
        yield from _other_tensors(fork)


def _other_values(fork: Divergence) -> Iterator[Mismatch]:
    """Of the tensors that have one name in both runs."""
    (ours, theirs), relations = fork.sides, fork.start.relations
    x, y = fork.a.seen(Kind.START), fork.b.seen(Kind.START)
    differing = [name for name, relation in relations.items() if relation is Relation.DIFFERENT]
    for name, relation in relations.items():
        if relation is Relation.SAME or not (
            touches(ours.cone, ours, x[name]) or touches(theirs.cone, theirs, y[name])
        ):
            continue
        seen = y[name][0]
        if relation is Relation.DIFFERENT:
            yield Mismatch.of(
                relation, theirs, seen, messages.OTHER_WEIGHTS, names=differing, one=not differing[1:]
            )
        elif relation is Relation.REARRANGED:
            yield Mismatch.of(relation, theirs, seen, messages.REARRANGED_WEIGHT, name=name)
        else:
            yield Mismatch.of(
                relation, theirs, seen, messages.ROUNDED_WEIGHT, name=name, a=x[name][0].value, b=seen.value
            )


def _rearranged(fork: Divergence) -> Iterator[Mismatch]:
    """Code that is the same has no reason to keep a weight in another arrangement."""
    side, held = fork.sides[1], fork.b.seen(Kind.START)
    names = (group.b[0] for group in fork.start.groups if group.a == group.b)
    name = next((name for name in names if touches(side.cone, side, held[name])), None)
    if name and same_program(fork):
        yield Mismatch.of(Relation.DIFFERENT, side, held[name][0], messages.REARRANGED_WEIGHT, name=name)


def _other_tensors(fork: Divergence) -> Iterator[Mismatch]:
    """Each run reads some that the other lacks."""
    lone = []
    for side, unconfirmed, names in zip(fork.sides, fork.unconfirmed, fork.start.alone, strict=True):
        held = side.run.seen(Kind.START)
        # A table that both runs read in their own way is no suspect once a later value is found to agree.
        lone.append([held[name][0] for name in names if touches(unconfirmed, side, held[name])])
    if not all(lone):
        return
    ours, theirs = ([seen.value for seen in side] for side in lone)
    same_size = sum(value.numel for value in ours) == sum(value.numel for value in theirs)
    if not same_size and all(seen.buffer for seen in chain(*lone)):
        return  # tables of other kinds, such as frequencies and their cosines, are part of the programs
    alike = [(v.shape, v.fits) for v in ours] == [(v.shape, v.fits) for v in theirs]
    # Fused weights have other shapes, but as many numbers in the same formats.
    hashed = all(value.bag is not None for value in (*ours, *theirs))
    fused = hashed and same_size and {v.fits for v in ours} == {v.fits for v in theirs}
    in_a, in_b = ([seen.name for seen in side] for side in lone)
    relation = Relation.DIFFERENT if alike or fused else None
    yield Mismatch.of(relation, fork.sides[1], lone[1][0], messages.OTHER_TENSORS, a=in_a, b=in_b)


def _not_placed(fork: Divergence) -> Iterator[Mismatch]:
    """Of a divided model, a weight without a counterpart may only lie in a way that was not tried."""
    start = fork.start
    words = {Relation.DIFFERENT: messages.OTHER_SHARDS, Relation.NEAR: messages.ROUNDED_SHARDS}
    for side, alone, flat in zip(fork.sides, start.alone, start.flat, strict=True):
        held = side.run.seen(Kind.START)
        for name in (*(name for name in start.relations if name not in start.tensors), *alone):
            seen, relation = held[name][0], start.relations.get(name)
            # A table that only one run keeps is a part of its program.
            if not seen.buffer or (name not in alone and touches(side.cone, side, held[name])):
                message = words[relation] if relation else messages.LOST_SHARDS
                yield Mismatch.of(relation, side, seen, message, name=name)
        if flat and not start.pooled:
            yield Mismatch.of(None, side, held[next(iter(flat))][0], messages.LOST_FLAT_COPY)


def _arguments(fork: Divergence) -> Iterator[Mismatch]:
    for step in fork.steps:
        for match in step.alignment.matches:
            yield from _within_match(fork, match)
        for match in step.alignment.by_token:
            yield from _beside_equal_tokens(fork, match)
        for argument in step.alignment.arguments:
            yield from _in_pieces(fork, argument)
        left = [
            [p for p in parts if touches(side.cone, side, p.data)]
            for side, parts in zip(fork.sides, step.alignment.left, strict=True)
        ]
        # Where outputs part although their contexts are equal, other tokens come later and are no cause.
        for side, parts in zip(fork.sides, step.alignment.partly, strict=True):
            for part in () if fork.first_call else (p for p in parts if touches(side.cone, side, p.data)):
                if not _was_generated(part, fork.a if side.run is fork.b else fork.b):
                    yield Mismatch.of(None, side, part.data[0], messages.FURTHER_TOKENS, call=part.call)
        if any(left):
            matches = *step.alignment.matches, *step.alignment.by_token
            matched = [[p for m in matches for p in (m.a, m.b)[i]] for i in (0, 1)]
            everything = [[*done, *parts] for done, parts in zip(matched, step.alignment.left, strict=True)]
            yield from _unmatched(fork, left, everything)


def _in_pieces(fork: Divergence, argument: alignment.Argument) -> Iterator[Mismatch]:
    name, pieces, relation, _ = argument
    used = any(touches(side.cone, side, each.seen) for side, each in zip(fork.sides, pieces, strict=True))
    if used and relation not in (Relation.SAME, Relation.REARRANGED):
        message = messages.OTHER_PIECES if relation else messages.UNLIKE_PIECES
        yield Mismatch.of(relation, fork.sides[1], pieces[1].seen[0], message, name=name)


def _was_generated(part: Part, other: Run) -> bool:
    """Whether the other run put together the very tokens that this call reads, as a sampler does."""
    tokens = padding.tokens(part)
    return tokens is not None and bool(contexts.joined_as(other, tokens))


def _within_match(fork: Divergence, match: alignment.Match) -> Iterator[Mismatch]:
    side, paired = fork.sides[1], set()
    for name, ours, theirs in match.observations(Kind.INPUT):
        paired |= {*ours, *theirs}
        by_rows = match.by_rows and all(seen.value.shadow_rows is not None for seen in (*ours, *theirs))
        if not by_rows and ours[0] in match.a[0].data and touches(side.cone, side, theirs):
            relation = gaps.relation(ours[:1], theirs[:1])
            if relation is not Relation.SAME:
                known = relation if gaps.comparable(ours[0].value, theirs[0].value) else None
                rounded = relation in (Relation.ROUNDED, Relation.NEAR)
                message = messages.ROUNDED_ARGUMENT if rounded else messages.OTHER_ARGUMENT
                yield Mismatch.of(known, side, theirs[0], message, name=name)
    for side, parts in zip(fork.sides, (match.a, match.b), strict=True):
        for seen in parts[0].data:
            # The other run may read the same labels outside its model.
            other = fork.a if side.run is fork.b else fork.b
            elsewhere = [*other.sources, *(match.a if other is fork.a else match.b)[0].arguments]
            shared = any(seen.value.digest == found.value.digest for found in elsewhere if fork.start.ported)
            if seen not in paired and not shared and touches(side.suspects, side, [seen]):
                yield Mismatch.of(Relation.DIFFERENT, side, seen, messages.LONE_ARGUMENT, name=seen.name)


def _beside_equal_tokens(fork: Divergence, match: alignment.Match) -> Iterator[Mismatch]:
    """Two calls get the same batch of tokens, and yet another mask or other positions."""
    first, second, side = match.a[0], match.b[0], fork.sides[1]
    tokens = padding.tokens(first), padding.tokens(second)
    if first.past or second.past or tokens[0] is None or tokens[1] is None:
        return  # a decoding loop computes these arguments, so they are a part of its program
    if (tokens[0].value.shape, tokens[0].value.digest) != (tokens[1].value.shape, tokens[1].value.digest):
        return
    for name, ours, theirs in match.observations(Kind.INPUT):
        given = ours[0] in first.data and theirs[0] in second.data
        if given and ours[0].name == theirs[0].name and gaps.comparable(ours[0].value, theirs[0].value):
            is_other = gaps.relation(ours, theirs) in (Relation.DIFFERENT, Relation.REARRANGED)
            used = touches(side.cone, side, theirs) or touches(fork.sides[0].cone, fork.sides[0], ours)
            if is_other and used:
                yield Mismatch.of(Relation.DIFFERENT, side, theirs[0], messages.BESIDE_TOKENS, name=name)


def _unmatched(fork: Divergence, left: list[list[Part]], everything: list[list[Part]]) -> Iterator[Mismatch]:
    """Calls whose rows the other run lacks: other data, or the same data cut along another axis."""
    index = 1 if left[1] else 0
    side, first = fork.sides[index], left[index][0]
    groups = [[p for p in parts if p.module == first.module and p.data] for parts in everything]
    if not all(groups):
        return  # the other run computes without a model; the storages it reads are compared instead
    keys = alignment.row_keys(*groups)
    same_elements = alignment.bag_of(groups[0]) == alignment.bag_of(groups[1])
    if keys is None or (same_elements and alignment.shared_rows(*keys)[0] < len(keys[0])):
        yield from _cut_otherwise(fork, side, first.data[0], groups)
    else:
        mismatch = _other_rows(fork, side, first.data[0], groups, keys)
        yield replace(mismatch, gap=gap_of(groups[0][-1].data[0], groups[1][-1].data[0]))


def _cut_otherwise(
    fork: Divergence, side: Side, seen: Observation, groups: list[list[Part]]
) -> Iterator[Mismatch]:
    """The same elements in rows of another length are a choice of the program, and no other data."""
    ours, theirs = ([part.data[0].value for part in parts] for parts in groups)
    (size_a, bag_a), (size_b, bag_b) = map(alignment.bag_of, groups)
    same_cuts = sorted(value.shape for value in ours) == sorted(value.shape for value in theirs)
    if same_cuts or (size_a == size_b and bag_a != bag_b and ours[0].fits == theirs[0].fits):
        yield Mismatch.of(Relation.DIFFERENT, side, seen, messages.OTHER_ELEMENTS, name=seen.name)
    elif any(map(padding.is_packed, chain(*groups))):
        yield Mismatch.of(None, side, seen, messages.OTHER_DOCUMENTS)
    elif (size_a, bag_a) != (size_b, bag_b) and not _same_storages(fork, groups):
        in_a, in_b = (list(dict.fromkeys(value.shape for value in values)) for values in (ours, theirs))
        yield Mismatch.of(None, side, seen, messages.OTHER_SHAPES, name=seen.name, a=in_a, b=in_b)


def _other_rows(
    fork: Divergence, side: Side, seen: Observation, groups: list[list[Part]], keys: tuple
) -> Mismatch:
    (in_b, repeats_a), (in_a, repeats_b) = alignment.shared_rows(*keys), alignment.shared_rows(*keys[::-1])
    counts = {"a": len(keys[0]), "b": len(keys[1]), "in_a": in_a, "in_b": in_b}
    x, y = (parts[0].data[0].value for parts in groups)
    if repeats_a != repeats_b:
        repeats = {"label": "ab"[repeats_b > repeats_a], "repeats": abs(repeats_b - repeats_a)}
        return Mismatch.of(Relation.DIFFERENT, side, seen, messages.REPEATED_ROWS, **counts, **repeats)
    if counts["a"] == counts["b"] and not in_a and x.fits != y.fits:
        return Mismatch.of(None, side, seen, messages.ROUNDED_ROWS, a=x, b=y)
    if len(fork.a.steps) != len(fork.b.steps) and (in_a == counts["b"] or in_b == counts["a"]):
        return Mismatch.of(None, side, seen, messages.OTHER_STEPS, **counts)
    return Mismatch.of(Relation.DIFFERENT, side, seen, messages.OTHER_ROWS, **counts)


def _same_storages(fork: Divergence, groups: list[list[Part]]) -> bool:
    """Whether both runs cut their first argument from equal tensors."""
    found = []
    for side, parts in zip(fork.sides, groups, strict=True):
        behind = side.run.ancestors(side.run.refs(part.data[0] for part in parts))
        sources = side.run.sources
        found.append({seen.value.bag for seen in sources if touches(behind, side, [seen])})
    return bool(found[0]) and found[0] == found[1]

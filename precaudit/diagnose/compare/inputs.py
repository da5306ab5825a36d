"""Whether a disagreement comes from the starting weights or the data."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from itertools import chain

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
from precaudit.diagnose.compare.outcome import listed
from precaudit.records import scalars
from precaudit.records.graph import Role
from precaudit.records.values import Kind, Observation, Value

_WEIGHTS, _ARGUMENTS = "the starting weights", "the model's arguments"
_SAME_WEIGHTS = "Seed both runs alike before the model is built, or load one state dict into both."
_CUT_FROM_ONE = "Build the whole model from one seed or state dict, and cut each rank's shards from that."
_ONE_FORMAT = "Give both runs the same rounded values, or cast them inside the trace."


def mismatches(fork: Divergence) -> list[Mismatch]:
    found = [*_shared_memory(fork), *_state(fork), *draws.rounded(fork), *_arguments(fork)]
    unordered = fork.divided or any(mismatch.relation is None for mismatch in found)
    found += [*differing_sources(fork, unordered), *left_over(fork), *through_python(fork, unordered)]
    return [mismatch for mismatch in found if not made_inside(fork, mismatch)]


def through_python(fork: Divergence, unordered: bool) -> Iterator[Mismatch]:
    """Data that reaches ops as Python numbers. No graph shows where those go, so they only raise a doubt."""
    read = [_read_by_python(side) for side in fork.sides]
    if all(read):
        widened = copy(fork)
        ours, theirs = (replace(s, cone=s.cone | refs) for s, refs in zip(fork.sides, read, strict=True))
        widened.sides = ours, theirs
        for mismatch in differing_sources(widened, unordered):
            if touches(read[1], theirs, [mismatch.seen]):
                detail = f"{mismatch.detail}, and Python reads it"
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
            site = side.run.site(ref)
            detail = f"{site.op} takes numbers that may be data, and the other run does not take the same"
            node = side.run.node(ref)
            seen = Observation(Kind.SOURCE, "", site, Value(node.shape, node.dtype), ref[0])
            yield Mismatch(None, side, seen, "the data", detail, SAME_DATA)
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


def made_inside(fork: Divergence, mismatch: Mismatch) -> bool:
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
                    detail = f"{name} shares its storage with {other} only in run {side.run.label}"
                    remedy = (
                        "Copy with copy.deepcopy, or with load_state_dict without assign=True. An update of "
                        "one tensor changes all that share its storage."
                    )
                    what = "the storages that the starting weights share"
                    yield Mismatch(Relation.DIFFERENT, side, starts[index][name][0], what, detail, remedy)
                    return


def _state(fork: Divergence) -> Iterator[Mismatch]:
    start, (ours, theirs) = fork.start, fork.sides
    if start.divided:
        yield from _not_placed(fork)
        return
    seen = [side.run.seen(Kind.START) for side in fork.sides]
    differing = [name for name, relation in start.relations.items() if relation is Relation.DIFFERENT]
    for name, relation in start.relations.items():
        used = touches(ours.cone, ours, seen[0][name]) or touches(theirs.cone, theirs, seen[1][name])
        if relation not in (Relation.SAME, None) and used:
            detail = {
                Relation.DIFFERENT: (
                    f"{listed(differing, 3)} start{'s' * (len(differing) == 1)} from other values"
                ),
                Relation.REARRANGED: f"{name} holds the same numbers in another arrangement",
            }.get(
                relation,
                f"{name} is {seen[0][name][0].value.dtype} in a and {seen[1][name][0].value.dtype} in "
                "b, and one is rounded",
            )
            yield Mismatch(relation, theirs, seen[1][name][0], _WEIGHTS, detail, _SAME_WEIGHTS)
    yield from _rearranged(fork)
    # A table that both runs read in their own way is no suspect once a later value is found to agree.
    lone = [
        [name for name in names if touches(unconfirmed, side, found[name])]
        for side, unconfirmed, names, found in zip(
            fork.sides, fork.unconfirmed, start.alone, seen, strict=True
        )
    ]
    if all(lone):
        values = [[found[name][0].value for name in names] for found, names in zip(seen, lone, strict=True)]
        alike = [[(v.shape, v.fits) for v in side] for side in values]
        buffers = all(
            found[name][0].buffer for found, names in zip(seen, lone, strict=True) for name in names
        )
        if buffers and len({sum(value.numel for value in side) for side in values}) > 1:
            return  # tables of other kinds, such as frequencies and their cosines, are part of the programs
        detail = f"a has {listed(lone[0], 3)} where b has {listed(lone[1], 3)}, with other values"
        # Fused weights have other shapes, but as many numbers in the same formats.
        hashed = all(value.bag is not None for side in values for value in side)
        fused = [(sum(v.numel for v in side), {v.fits for v in side}) for side in values]
        relation_ = Relation.DIFFERENT if alike[0] == alike[1] or (hashed and fused[0] == fused[1]) else None
        yield Mismatch(relation_, theirs, seen[1][lone[1][0]][0], _WEIGHTS, detail, _SAME_WEIGHTS)


def _not_placed(fork: Divergence) -> Iterator[Mismatch]:
    """Of a divided model, a weight without a counterpart may only lie in a way that was not tried."""
    start = fork.start
    for side, alone, flat in zip(fork.sides, start.alone, start.flat, strict=True):
        held, label = side.run.seen(Kind.START), side.run.label
        for name in (*(name for name in start.relations if name not in start.tensors), *alone):
            seen, relation = held[name][0], start.relations.get(name)
            # A table that only one run keeps is a part of its program.
            if seen.buffer and (name in alone or not touches(side.cone, side, held[name])):
                continue
            detail, remedy = f"{name} of run {label} was not found in the other run", _CUT_FROM_ONE
            if relation is Relation.DIFFERENT:
                detail = f"the pieces of {name} do not hold the other run's values"
            elif relation is Relation.NEAR:
                detail, remedy = f"{name} may be rounded in one run", _ONE_FORMAT
            yield Mismatch(relation, side, seen, _WEIGHTS, detail, remedy)
        if flat and not start.pooled:
            detail = f"what the optimizers of run {label} hold was not found in the other run"
            yield Mismatch(None, side, held[next(iter(flat))][0], _WEIGHTS, detail, _CUT_FROM_ONE)


def _rearranged(fork: Divergence) -> Iterator[Mismatch]:
    """Code that is the same has no reason to keep a weight in another arrangement."""
    side, seen = fork.sides[1], fork.b.seen(Kind.START)
    for group in fork.start.groups:
        if group.a == group.b and touches(side.cone, side, seen[group.b[0]]):
            if same_program(fork):
                detail = f"{group.b[0]} holds the same numbers in another arrangement"
                yield Mismatch(
                    Relation.DIFFERENT,
                    side,
                    seen[group.b[0]][0],
                    _WEIGHTS,
                    detail,
                    _SAME_WEIGHTS,
                )
            return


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
                if _was_generated(part, fork.a if side.run is fork.b else fork.b):
                    continue
                detail = f"only run {side.run.label} reads some of the tokens of its call {part.call}"
                yield Mismatch(None, side, part.data[0], _ARGUMENTS, detail)
        if any(left):
            matches = *step.alignment.matches, *step.alignment.by_token
            matched = [[p for m in matches for p in (m.a, m.b)[i]] for i in (0, 1)]
            everything = [[*done, *parts] for done, parts in zip(matched, step.alignment.left, strict=True)]
            yield from _unmatched(fork, left, everything)


def _in_pieces(fork: Divergence, argument: alignment.Argument) -> Iterator[Mismatch]:
    name, pieces, relation, _ = argument
    used = any(touches(side.cone, side, each.seen) for side, each in zip(fork.sides, pieces, strict=True))
    if used and relation not in (Relation.SAME, Relation.REARRANGED):
        how = "do not make up" if relation else "cannot be put together like"
        detail = f"b's pieces of the argument {name} {how} a's"
        yield Mismatch(relation, fork.sides[1], pieces[1].seen[0], _ARGUMENTS, detail)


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
                how = "is rounded in one run" if relation in (Relation.ROUNDED, Relation.NEAR) else "differs"
                yield Mismatch(known, side, theirs[0], _ARGUMENTS, f"the argument {name} {how}")
    for side, parts in zip(fork.sides, (match.a, match.b), strict=True):
        for seen in parts[0].data:
            # The other run may read the same labels outside its model.
            other = fork.a if side.run is fork.b else fork.b
            elsewhere = [*other.sources, *(match.a if other is fork.a else match.b)[0].arguments]
            shared = any(seen.value.digest == found.value.digest for found in elsewhere if fork.start.ported)
            if seen not in paired and not shared and touches(side.suspects, side, [seen]):
                detail = f"only run {side.run.label} passes the argument {seen.name}"
                yield Mismatch(Relation.DIFFERENT, side, seen, _ARGUMENTS, detail)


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
                detail = f"the tokens are the same, but the argument {name} differs"
                yield Mismatch(Relation.DIFFERENT, side, theirs[0], _ARGUMENTS, detail)


def _unmatched(fork: Divergence, left: list[list[Part]], everything: list[list[Part]]) -> Iterator[Mismatch]:
    """Calls whose rows the other run lacks: other data, or the same data cut along another axis."""
    index = 1 if left[1] else 0
    side, first = fork.sides[index], left[index][0]
    groups = [[p for p in parts if p.module == first.module and p.data] for parts in everything]
    if not all(groups):
        return  # the other run computes without a model; the storages it reads are compared instead
    leading = [[part.data[0].value for part in parts] for parts in groups]
    keys = alignment.row_keys(*groups)
    (size_a, bag_a), (size_b, bag_b) = map(alignment.bag_of, groups)
    same_elements = (size_a, bag_a) == (size_b, bag_b)
    if keys is None or (same_elements and not _same_rows(keys)):
        same_cuts = sorted(v.shape for v in leading[0]) == sorted(v.shape for v in leading[1])
        if same_cuts or (size_a == size_b and bag_a != bag_b and leading[0][0].fits == leading[1][0].fits):
            detail = f"the argument {first.data[0].name} or one beside it holds other values"
            yield Mismatch(Relation.DIFFERENT, side, first.data[0], _ARGUMENTS, detail)
        elif any(map(padding.is_packed, chain(*groups))):
            detail = "the documents that the position ids mark are not those of the other run"
            yield Mismatch(None, side, first.data[0], _ARGUMENTS, detail)
        elif not same_elements and not _same_storages(fork, groups):
            shapes = [listed(list(dict.fromkeys(v.shape for v in values)), 2) for values in leading]
            detail = f"{first.data[0].name} has shape {shapes[0]} in a and {shapes[1]} in b"
            remedy = "Feed both runs rows of the same length, or slices of one tensor."
            yield Mismatch(None, side, first.data[0], _ARGUMENTS, detail, remedy)
        return
    counts = len(keys[0]), len(keys[1])
    (in_b, repeats_a), (in_a, repeats_b) = alignment.shared_rows(*keys), alignment.shared_rows(*keys[::-1])
    detail = (
        f"a reads {counts[0]:,} rows, of which b has {in_b:,}; b reads {counts[1]:,}, of which a has {in_a:,}"
    )
    relation: Relation | None = Relation.DIFFERENT
    remedy = SAME_DATA
    if repeats_a != repeats_b:
        label, extra = ("b", repeats_b - repeats_a) if repeats_b > repeats_a else ("a", repeats_a - repeats_b)
        detail += f"; {extra:,} of {label}'s rows are repeats"
        remedy = (
            "Give each rank its own rows (DistributedSampler; drop_last=True stops it from padding with "
            "repeats)."
        )
    elif counts[0] == counts[1] and not in_a and leading[0][0].fits != leading[1][0].fits:
        relation, detail = (
            None,
            f"the rows are {leading[0][0].dtype} in a and {leading[1][0].dtype} in b, and are grouped "
            "differently",
        )
    elif len(fork.a.steps) != len(fork.b.steps) and (in_a == counts[1] or in_b == counts[0]):
        relation = None
        remedy = (
            "The runs divide the same work into different steps; call optimizer.step() at the same points "
            "in both."
        )
    gap = gap_of(*(parts[-1].data[0] for parts in groups))
    yield Mismatch(relation, side, first.data[0], "the data", detail, remedy, gap)


def _same_rows(keys: tuple) -> bool:
    return alignment.shared_rows(*keys)[0] == len(keys[0])


def _same_storages(fork: Divergence, groups: list[list[Part]]) -> bool:
    """Whether both runs cut their first argument from equal tensors."""
    found = []
    for side, parts in zip(fork.sides, groups, strict=True):
        behind = side.run.ancestors(side.run.refs(part.data[0] for part in parts))
        sources = side.run.sources
        found.append({seen.value.bag for seen in sources if touches(behind, side, [seen])})
    return bool(found[0]) and found[0] == found[1]

"""Whether a disagreement comes from the random draws."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.clues.clue import Clue
from precaudit.diagnose.compare.clues.mismatch import Mismatch, touches
from precaudit.diagnose.compare.decide import Match
from precaudit.diagnose.compare.locate import programs
from precaudit.diagnose.compare.locate.divergence import Divergence, Side
from precaudit.diagnose.compare.locate.marks import MarkIndex
from precaudit.diagnose.compare.match import gaps
from precaudit.diagnose.compare.match.gaps import Relation
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.diagnose.compare.outcome import Origin
from precaudit.numerics.formats import get_format
from precaudit.records.graph import Node, Role
from precaudit.records.ops import COMPILED_GRAPH
from precaudit.records.values import Kind, Observation

_SAMPLING = "multinomial", "poisson", "binomial", "bernoulli", "gamma", "dirichlet"


def compare(fork: Divergence) -> tuple[Match, Clue | None]:
    for side, other in (fork.sides[::-1], fork.sides):
        for ref in _own_draws(side, other):
            if ref in side.cone and not from_other_weights(fork, side.run, ref):
                return _used(fork, side.run, ref, other.run)
    if found := shuffle(fork):
        run, ref = found
        return Match.DIFFERENT, Clue(messages.OTHER_SHUFFLE, Origin.at(run, ref), op=run.site(ref).op)
    for side, other in (fork.sides[::-1], fork.sides):
        # Such as the number by which a layer is dropped. An integer is a seed, whose draws are compared.
        for ref in _own_draws(side, other):
            node = side.run.node(ref)
            is_a_number = math.prod(node.shape) == 1 and node.site.op != "aten.random_"
            if is_a_number and side.run.is_read(ref) and side.before(ref):
                return Match.UNKNOWN, Clue(messages.HOST_DRAW, Origin.at(side.run, ref))
    return Match.SAME, None


def in_other_formats(run: Run, other: Run) -> Iterator[tuple[Observation, Observation, Relation]]:
    """The draws of a run that the other makes in another format, each with that one and their relation."""
    theirs: dict[object, deque[Observation]] = defaultdict(deque)
    for seen in other.seen(Kind.DRAW).get("", ()):
        theirs[seen.site.rank, seen.value.shape].append(seen)
    for seen in run.seen(Kind.DRAW).get("", ()):
        waiting = theirs[seen.site.rank, seen.value.shape]
        if waiting and (twin := waiting.popleft()).value.dtype != seen.value.dtype:
            relation = gaps.relation([seen], [twin])
            if relation in (Relation.SAME, Relation.ROUNDED, Relation.NEAR):
                yield seen, twin, relation
            elif {seen.value.dtype, twin.value.dtype} == {"float16", "bfloat16"}:
                # Both may be roundings of one draw, which no digest of either can show.
                yield seen, twin, Relation.NEAR


def rounded(fork: Divergence) -> Iterator[Mismatch]:
    """The draws whose rounding got into the shadows. Each is given as the narrower run has it."""
    for ours, theirs, relation in in_other_formats(fork.a, fork.b):
        index = int(get_format(theirs.value.dtype).precision < get_format(ours.value.dtype).precision)
        side, seen = fork.sides[index], (ours, theirs)[index]
        if relation is not Relation.SAME and (touches(side.cone, side, [seen]) or side.run.reads):
            facts = {"op": seen.site.op, "a": ours.value.dtype, "b": theirs.value.dtype}
            yield Mismatch.of(relation, side, seen, messages.ROUNDED_DRAWS, **facts)


def from_other_weights(fork: Divergence, run: Run, ref: Ref) -> bool:
    """Whether a steered draw differs because its weights do. Steered weights carry no rounding."""
    other, node = fork.a if run is fork.b else fork.b, run.node(ref)
    if not (run.steered and other.steered) or fork.alignment.regrouped or not _is_sampling(node.site.op):
        return False
    weights = [run.ops[earlier] for earlier in run.inputs(ref) if earlier in run.ops]
    alike = [r for r, twin in other.nodes() if (twin.site.op, twin.shape) == (node.site.op, node.shape)]
    theirs = MarkIndex(other.ops[e] for twin in alike for e in other.inputs(twin) if e in other.ops)
    return bool(alike) and any(not theirs.twins(op) for op in weights)


def shuffle(fork: Divergence) -> tuple[Run, Ref] | None:
    """Indices that both runs drew and Python read, and that differ, as do the rows of the two runs."""
    side, other = fork.sides[::-1]
    if not any(any(step.alignment.left) for step in fork.steps):
        return None
    read = {earlier for ref in side.run.reads for earlier in side.run.inputs(ref)}
    shapes = {(node.site.op, node.shape) for _, node in other.run.nodes() if node.role is Role.DRAW}
    for ref in _own_draws(side, other):
        node = side.run.node(ref)
        both_draw_indices = math.prod(node.shape) > 1 and (node.site.op, node.shape) in shapes
        if both_draw_indices and ref in read and side.before(ref):
            return side.run, ref
    return None


def _own_draws(side: Side, other: Side) -> list[Ref]:
    """The draws whose numbers the other run lacks. They compare as sets, since checkpointing repeats them."""
    ours = {ref: node for ref, node in side.run.nodes() if node.role is Role.DRAW}
    theirs = [node for _, node in other.run.nodes() if node.role is Role.DRAW]
    digests = {node.digest for node in ours.values()}, {node.digest for node in theirs}
    twins = set(side.run.refs(seen for seen, _, _ in in_other_formats(side.run, other.run)))
    # If the other run draws from another distribution, or not at all, that is mathematics.
    return [
        ref
        for ref in sorted(ours)
        if ours[ref].digest not in digests[1]
        and ref not in twins
        and _could_be_the_same(ours[ref], theirs, digests[0])
        and not _switched_off(side.run, ours[ref], other.run)
    ]


def _switched_off(run: Run, draw: Node, other: Run) -> bool:
    """Whether the other run has this module in eval mode more often in this step, and draws less in it."""
    if other.evaluates(draw.site) <= run.evaluates(draw.site):
        return False
    module, step = draw.site.module, draw.site.step
    ours, theirs = (
        sum(
            node.role is Role.DRAW and (node.site.module, node.site.step) == (module, step)
            for node in each.counterpart(draw.site.rank).nodes.values()
        )
        for each in (run, other)
    )
    return theirs < ours


def _used(fork: Divergence, run: Run, ref: Ref, other: Run) -> tuple[Match, Clue]:
    op, match, message = run.site(ref).op, Match.DIFFERENT, messages.OTHER_DRAWS
    if fork.alignment.regrouped:
        message = messages.REGROUPED_DRAWS
    elif _is_inductors(run) != _is_inductors(other):
        message = messages.COMPILED_DRAWS
    if _is_sampling(op):
        ours = _odds(run, ref)
        known = [_odds(other, theirs) for theirs, node in other.nodes() if node.site.op == op]
        if (ours or any(known)) and not any(_same_odds(ours, odds) for odds in known):
            match, message = Match.UNKNOWN, messages.SAMPLED
    return match, Clue(message, Origin.at(run, ref), op=op, divided=fork.alignment.split)


def _is_inductors(run: Run) -> bool:
    """Whether a run draws inside compiled code."""
    nodes = [node for _, node in run.nodes()]
    # A miscompiled result bears the name of the op to which it was narrowed.
    compiled = any(node.site.op == COMPILED_GRAPH or (node.fused and node.fused.compiled) for node in nodes)
    return compiled and any(node.role is Role.DRAW and node.site.replayed for node in nodes)


def _could_be_the_same(node: Node, others: list[Node], ours: set[int | None]) -> bool:
    """Whether the other run draws from this distribution, perhaps by another op, as dropout does on CUDA."""
    same_op = [other for other in others if programs.op_name(other) == programs.op_name(node)]
    if same_op:
        return programs.signature(node) in map(programs.signature, same_op)
    return any(other.digest not in ours for other in others)


def _odds(run: Run, ref: Ref) -> list[float]:
    """A mark of the real probabilities that a draw was made from."""
    return [run.ops[earlier].mark.real for earlier in run.inputs(ref) if earlier in run.ops]


def _same_odds(a: list[float], b: list[float]) -> bool:
    """Marks of equal tensors may be summed in different orders."""
    return 0 < len(a) == len(b) and all(math.isclose(x, y, rel_tol=1e-12) for x, y in zip(a, b, strict=True))


def _is_sampling(op: str) -> bool:
    return any(word in op for word in _SAMPLING)

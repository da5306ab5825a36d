"""Recognising mistakes of a training loop: a wrong mode, stale weights, gradients that are kept."""

import math
from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.locate import programs
from precaudit.diagnose.compare.locate.divergence import Divergence
from precaudit.diagnose.compare.match import gaps
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.diagnose.compare.outcome import Origin, Outcome
from precaudit.records.graph import Role
from precaudit.records.ops import Phase
from precaudit.records.values import Kind

_MODE_ARGUMENTS = "training", "train", "dropout_p", "use_input_stats"


def train_against_eval(fork: Divergence) -> Outcome | None:
    for run, ref in _mode_dependent(fork):
        site = replace(run.site(ref), step=fork.step)
        ours, theirs = (each.evaluates(site) for each in (fork.a, fork.b))
        if ours != theirs:
            evaluating, training = "ab" if ours > theirs else "ba"
            facts = {"module": site.module or "the model", "evaluating": evaluating, "training": training}
            return messages.TRAIN_AGAINST_EVAL.at(Origin.at(run, ref), **facts)
    return None


def _mode_dependent(fork: Divergence) -> Iterator[tuple[Run, Ref]]:
    """The suspects on which a module's mode has a bearing. Without one, the mode would not matter."""
    for change in fork.changes:
        run, ref = (fork.b, change.b) if change.b else (fork.a, change.a)
        assert ref is not None
        node = run.node(ref)
        flagged = any(name in _MODE_ARGUMENTS for name, *_ in change.arguments)
        if flagged or node.role is Role.DRAW or ("batch_norm" in node.site.op and not change.arguments):
            yield run, ref
    # A mask that only one run applies here is no change if the other draws the same one later.
    for side, other in (fork.sides[::-1], fork.sides):
        if not other.having(Role.DRAW, other.suspects):
            yield from ((side.run, ref) for ref in side.having(Role.DRAW, side.suspects))
    # The first thing to differ can be a batch norm's counter, which both runs have raised in earlier steps.
    for side in fork.sides[::-1] if not fork.changes else ():
        suspected = {side.run.site(ref).module for ref in side.suspects}
        for ref, node in side.run.nodes():
            if node.site.step == fork.step and node.site.module in suspected and "batch_norm" in node.site.op:
                yield side.run, ref


def stale_weights(fork: Divergence) -> Outcome | None:
    for side in fork.sides:
        run = side.run
        newer: dict[Ref, str] = {}
        for step in range(fork.step):
            for name in run.seen(Kind.PARAMETER, step):
                older = run.state(Kind.PARAMETER, name, step - 1)
                newer |= dict.fromkeys(run.refs(older), name)
        for ref in side.steps:
            for cast in run.inputs(ref):
                stale = [newer[source] for source in run.inputs(cast) if source in newer]
                if stale and run.node(cast).role is Role.CAST and run.site(cast).step < run.site(ref).step:
                    origin = Origin.at(run, ref)
                    return messages.STALE_WEIGHTS.at(origin, run=run, cast=run.node(cast), name=stale[0])
    return None


def not_zeroed(fork: Divergence) -> Outcome | None:
    """One run's gradients are the other's plus its own from the step before."""
    gradients = [result for result in fork.now.of_kind(Kind.GRADIENT) if not result.gap.agrees]
    earlier = {r.name: r for r in fork.steps[-2].of_kind(Kind.GRADIENT)} if len(fork.steps) > 1 else {}
    for index, run in enumerate((fork.a, fork.b)):
        left = (
            r.name in earlier
            and gaps.norm(
                r.vectors[index].true - r.vectors[1 - index].true - earlier[r.name].vectors[index].true
            )
            <= 4 * r.gap.tolerance
            for r in gradients
        )
        if gradients and all(left):
            refs = run.refs(seen for result in gradients for seen in (result.a, result.b)[index])
            origin = Origin.at(run, min(refs)) if refs else None
            return messages.NOT_ZEROED.at(origin, run=run, step=fork.step, before=fork.step - 1)
    return None


def watched_scale(fork: Divergence) -> Outcome | None:
    """Only a watched value differs, by the ratio of the world sizes."""
    if any(result.kind is not Kind.WATCHED for result in fork.now.disagreeing):
        return None
    result, index = fork.now.disagreeing[0], int(fork.b.ranks > fork.a.ranks)
    run, other = fork.sides[index].run, fork.sides[1 - index].run
    ours, theirs = result.vectors[index].true, result.vectors[1 - index].true
    refs, ratio = run.refs((result.a, result.b)[index]), run.ranks / other.ranks
    if ratio == 1 or result.guessed or not refs or ours.shape != theirs.shape:
        return None
    for message, factor in ((messages.DOUBLED_REDUCTION, ratio), (messages.AVERAGED_REDUCTION, 1 / ratio)):
        if gaps.norm(factor * theirs - ours) <= 4 * ratio * result.gap.tolerance:
            return message.at(Origin.at(run, refs[0]), run=run, name=result.name, factor=as_written(factor))
    return None


def as_written(factor: float) -> str:
    """As a fraction, if it is a simple one."""
    simple = Fraction(factor).limit_denominator(1 << 16)
    exact = math.isclose(simple, factor, rel_tol=1e-10) and simple.numerator * simple.denominator < 1e6
    return str(simple) if exact else f"{factor:.9g}"


def buffers_updated_twice(fork: Divergence) -> Outcome | None:
    for result in fork.now.disagreeing:
        calls = fork.alignment.counts
        alike = calls[0] * fork.b.ranks == calls[1] * fork.a.ranks or not fork.alignment.split
        if result.kind is Kind.BUFFER and alike and not fork.first_diff:
            writes = [
                list(_writes(run, run.refs(seen)[:1], fork.step))
                for run, seen in ((fork.a, result.a), (fork.b, result.b))
            ]
            if all(writes) and len(writes[0]) != len(writes[1]):
                index = len(writes[1]) > len(writes[0])
                run = fork.sides[index].run
                if len({run.site(ref).op for ref in writes[index]}) == 1:
                    recomputed = run.site(writes[index][0]).phase is Phase.BACKWARD
                    message = messages.RECOMPUTED if recomputed else messages.EXTRA_FORWARD
                    origin = Origin.at(run, writes[index][0])
                    return message.at(origin, run=run, name=result.name, a=len(writes[0]), b=len(writes[1]))
    return None


def _writes(run: Run, refs: list[Ref], step: int) -> Iterator[Ref]:
    """The chain of in-place updates in one step that ends in a node, the last first."""
    while refs and (node := run.node(refs[0])).site.step == step and programs.is_step(node):
        yield refs[0]
        same = (node.output, node.shape, node.site.module, node.site.op)
        refs = [
            r
            for r in run.inputs(refs[0])
            if (run.node(r).output, run.node(r).shape, run.site(r).module, run.site(r).op) == same
        ]

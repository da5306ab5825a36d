"""Recognising work that one run does on each part of a batch, and the other on the whole."""

import math

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.locate import programs
from precaudit.diagnose.compare.locate.divergence import Divergence, Side
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.diagnose.compare.outcome import Origin, Outcome
from precaudit.records.graph import Role
from precaudit.records.ops import Phase
from precaudit.records.values import Kind

_CLIPPING = ("linalg_vector_norm", "norm", "clamp", "clamp_min", "clamp_max")
_REDUCTIONS = ("mean", "sum", "var", "std", "var_mean", "std_mean", "amax", "amin", "max", "min")


def batch_statistics(fork: Divergence) -> Outcome | None:
    diff, alignment = fork.first_diff, fork.alignment
    if not alignment.matches or (diff and diff.backward) or any(c.arguments for c in fork.changes):
        return None
    match = diff.match if diff else alignment.matches[0]
    shared = [any(side.run.site(ref).op.startswith("c10d.") for ref in _forward(side)) for side in fork.sides]
    # The rows behind each statistic: ranks that exchange their sums count as one part.
    sizes = [
        [sum(part.rows for part in parts) * side.run.ranks // len(parts)]
        if together
        else [part.rows for part in parts]
        for side, parts, together in zip(fork.sides, (match.a, match.b), shared, strict=True)
    ]
    split = sorted(sizes[0]) != sorted(sizes[1])
    index = min(sizes[1]) <= min(sizes[0])
    if shared[index] or not (split or (diff and match.shuffled and len(match.a) > 1)):
        return None
    run = fork.sides[index].run
    for ref in _forward(fork.sides[index]):
        node = run.node(ref)
        norm = "batch_norm" in node.site.op and dict(node.arguments).get("training", True)
        if norm or (diff and not fork.changes and _reduces_rows(run, ref, set(sizes[index]))):
            running = [
                result.name
                for result in fork.now.of_kind(Kind.BUFFER)
                if not result.gap.agrees and result.name.startswith(node.site.module)
            ]
            message = messages.BATCH_NORM if norm else messages.BATCH_STATISTICS
            facts = {"split": split, "dealt": not split, "a": sizes[0], "b": sizes[1], "running": running}
            return message.at(Origin.at(run, ref), **facts)
    return None


def _forward(side: Side) -> list[Ref]:
    """The suspects of the forward pass, without what gathered the parameters that it reads."""
    run = side.run
    refs = [ref for ref in side.steps if run.site(ref).phase is Phase.FORWARD]
    computed = [ref for ref in refs if run.node(ref).role is Role.COMPUTE and "float" in run.node(ref).dtype]
    return [ref for ref in refs if computed and ref >= computed[0]]


def _reduces_rows(run: Run, ref: Ref, rows: set[int]) -> bool:
    node, inputs = run.node(ref), run.inputs(ref)
    reduces = programs.op_name(node) in (*_REDUCTIONS, "linalg_vector_norm")
    if not reduces or not inputs or not rows & set(run.node(inputs[0]).shape[:1]):
        return False
    dims = str(dict(node.arguments).get("dim")).strip("[]").split(", ")
    return "0" in dims or dims[0] in ("None", "")


def clipped_parts(fork: Divergence) -> Outcome | None:
    """Only one run clips gradients that it goes on to add to those of other parts."""
    if fork.first_diff or not fork.alignment.split or any(c.arguments for c in fork.changes):
        return None
    found = [(side.run, ref) for side in fork.sides if (ref := _clip_before_sum(side))]
    if len(found) != 1:
        return None
    run, ref = found[0]
    return messages.CLIPPED_PARTS.at(Origin.at(run, ref), run=run, op=run.site(ref).op)


def _clip_before_sum(side: Side) -> Ref | None:
    run = side.run
    sums = [
        ref
        for ref in side.steps
        if math.prod((node := run.node(ref)).shape) > 1
        and (
            node.site.op == "c10d.allreduce_"
            or (node.site.op, node.site.phase) == ("aten.add_", Phase.BACKWARD)
        )
    ]
    clips = (
        ref
        for ref in run.ancestors(sums) & side.suspects
        if programs.op_name(run.node(ref)) in _CLIPPING
        and run.site(ref).phase is not Phase.BACKWARD
        and any(run.site(earlier).phase is Phase.BACKWARD for earlier in run.inputs(ref))
    )
    return min(clips, default=None)


def clipped_shards(fork: Divergence) -> Outcome | None:
    """The gradients agree until each is scaled by a norm, which the runs take over different sets of them."""
    if fork.first_diff or fork.changes:
        return None
    joins = [
        [
            ref
            for ref in side.steps
            if (parts := side.run.inputs(ref))
            and side.run.node(ref).role is Role.MOVE
            and all("norm" in side.run.site(part).op for part in parts)
        ]
        for side in fork.sides
    ]
    counts = [len(side.run.inputs(refs[0])) for side, refs in zip(fork.sides, joins, strict=True) if refs]
    if len(set(counts)) != 2:
        return None
    index = counts[1] < counts[0]
    run = fork.sides[index].run
    return messages.CLIPPED_SHARDS.at(Origin.at(run, joins[index][0]), run=run, counts=counts)


def shifted_positions(fork: Divergence) -> Outcome | None:
    """The runs part at a table that is read by position, and one has more padding in front."""
    for side, parts in zip(fork.sides, fork.alignment.parts, strict=True):
        ops = {programs.op_name(side.run.node(ref)): ref for ref in side.steps}
        by_position = "arange" in ops and "embedding" in ops and not any(map(side.run.error, side.steps))
        ahead = max((int(part.kept.argmax(1).max()) for part in parts if part.kept is not None), default=0)
        if by_position and ahead:
            return messages.SHIFTED_POSITIONS.at(
                Origin.at(side.run, ops["embedding"]), run=side.run, pads=ahead
            )
    return None

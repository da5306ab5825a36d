"""`lost_update`: a value that should move, and stays where it is because each change rounds away."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from precaudit.diagnose.findings.flow import Flow, base, is_in_place
from precaudit.diagnose.findings.underflow import MASTER_WEIGHTS, flushes
from precaudit.diagnose.findings.wording import amount, at, format_name, percent
from precaudit.numerics.formats import FP32, get_format
from precaudit.records.findings import Finding, Severity
from precaudit.records.graph import Role
from precaudit.records.ops import OpRecord, Phase, rms
from precaudit.records.soundness import Soundness, soundness

_ONE_TENSOR = 0.2
"""In a narrow format, the share of one tensor's squared change that must be lost."""
_ALL_TENSORS = 0.5
"""In fp32 some tensor always has a negligible gradient, so this share of the whole update must be lost."""
_FP64_NOISE = 1e-13
_REPEATS = 3
"""So many updates at one place make a temporary an accumulator."""
_STEADY = 0.95
"""An iteration whose true steps shrink faster than this has converged, and is not stuck."""
_OLDER_THAN_THE_TRACE = (Role.STATE, Role.SOURCE)


@dataclass
class _Change:
    """All in-place updates of one tensor in one step."""

    root: int
    ops: list[OpRecord] = field(default_factory=list)

    @property
    def energy(self) -> float:
        return math.fsum(map(_energy, self.ops))

    @property
    def lost(self) -> float:
        return math.fsum(map(_lost_energy, self.ops))

    @property
    def worst(self) -> OpRecord:
        return max(self.ops, key=lambda op: (_lost_energy(op), _energy(op)))


def _energy(op: OpRecord) -> float:
    return op.symptoms.update * op.symptoms.update


def _lost_energy(op: OpRecord) -> float:
    return _energy(op) * op.symptoms.lost_energy


def find(flow: Flow) -> Iterator[Finding]:
    groups: dict[object, list[_Change]] = defaultdict(list)
    for change in _changes(flow):
        # An optimizer updates its parameters and its momenta on one line.
        op, root = change.worst, flow.nodes[change.root].role if change.root in flow.nodes else None
        groups[op.site.place, op.site.step, op.dtype, root is Role.STATE].append(change)
    for changes in groups.values():
        if get_format(changes[0].worst.dtype).precision < FP32.precision:
            stuck = [change for change in changes if change.lost >= _ONE_TENSOR * change.energy]
        elif sum(c.lost for c in changes) >= _ALL_TENSORS * sum(c.energy for c in changes):
            stuck = [change for change in changes if change.lost >= _ALL_TENSORS * change.energy]
        else:
            continue
        if stuck:
            yield _finding(flow, stuck)
    yield from _frozen_recurrences(flow)


def _changes(flow: Flow) -> Iterator[_Change]:
    """The updates of lasting values. Adding an epsilon to a temporary changes nothing either, by design."""
    roots: dict[int, int] = {}
    changes: dict[tuple[int, int], _Change] = {}
    repeats: Counter[tuple[int, object]] = Counter()
    for op in flow.trace.ops:
        if not is_in_place(op) or (previous := _previous(flow, op)) is None:
            continue
        root = roots[op.node] = roots.get(previous, previous)
        moves = op.symptoms.update > _FP64_NOISE * op.norm and not op.nonfinite
        underflows = flushes(op) and rms(op) < get_format(op.dtype).min_normal
        if (
            moves
            and not underflows
            and soundness(op) is not Soundness.FAULTY
            and not flow.is_true_zero(op.node)
            and not _is_compensated(flow, op, previous)
        ):
            changes.setdefault((root, op.site.step), _Change(root)).ops.append(op)
            repeats[root, op.site.place] += 1
    for change in changes.values():
        op = change.worst
        if change.energy and (repeats[change.root, op.site.place] >= _REPEATS or _lasts(flow, change)):
            yield change


def _lasts(flow: Flow, change: _Change) -> bool:
    root, op = flow.nodes.get(change.root), change.worst
    if root is None:  # a summarised step
        return False
    if root.role in _OLDER_THAN_THE_TRACE:
        return True
    adds_a_constant = base(op) == "add" and len(flow.inputs(op.node)) == 1 and root.inputs
    copied = root.role in (Role.MOVE, Role.CAST) or not root.inputs
    return copied and not adds_a_constant and not op.site.module and op.site.phase is not Phase.BACKWARD


def _previous(flow: Flow, op: OpRecord) -> int | None:
    """The node that held the value which this op changes."""
    inputs = flow.inputs(op.node)
    if not inputs:
        return None
    if base(op) != "copy":
        # A fused optimizer changes several tensors, and only the parameter is known to be the first input.
        return inputs[0] if op.output in ("out", "self") else None
    # `x.copy_(x + step)` is an update. A copy of master weights is not: they keep what the copy drops.
    for key in flow.ancestors(op.node, 4, lambda k: k in flow.nodes and not is_in_place(flow.nodes[k])):
        node = flow.nodes[key]
        same = (node.dtype, node.shape) == (op.dtype, op.shape)
        if (
            same
            and key != inputs[0]
            and (node.role in _OLDER_THAN_THE_TRACE or node.site.place == op.site.place)
        ):
            return key
    return None


def _is_compensated(flow: Flow, op: OpRecord, previous: int) -> bool:
    """Kahan summation subtracts the new value from a copy of the old one, and keeps what was lost."""
    if not op.symptoms.lost:
        return False
    copies = {k for k in flow.readers.get(previous, ()) if flow.nodes[k].role is Role.MOVE}
    return any(
        base(flow.nodes[k]) == "sub"
        and copies.intersection(flow.inputs(k))
        and any(is_in_place(flow.nodes[later]) for later in flow.readers.get(k, ()))
        for k in flow.readers.get(op.node, ())
    )


def _finding(flow: Flow, stuck: list[_Change]) -> Finding:
    change = max(stuck, key=lambda c: (round(c.lost / c.energy, 2), math.prod(c.worst.shape)))
    op, fmt, root = change.worst, get_format(change.worst.dtype), flow.nodes.get(change.root)
    repeats = [other for other in change.ops if other.site.place == op.site.place]
    share = sum(other.symptoms.lost for other in repeats) / len(repeats)
    name = root.output if root and root.role is Role.STATE else f"a tensor of shape {op.shape}"
    step = op.symptoms.update / math.sqrt(math.prod(op.shape))
    problem = (
        f"{percent(share)} of the updates to {name} were lost: they are about {amount(step)} on values of "
        f"about {amount(rms(op))}, and {fmt.name} cannot record a change below {fmt.eps / 4:.1e} to "
        f"{fmt.eps / 2:.1e} of a value."
    )
    if len(stuck) > 1:
        problem += f" Other tensors that lose updates here: {len(stuck) - 1:,}."
    figures = {"lost": share, "lost_energy": change.lost / change.energy, "update": step}
    # An fp32 average stands still only while it is very near its target.
    settled = base(op) == "lerp" and fmt.precision >= FP32.precision
    severity = Severity.NOTE if settled else Severity.WARNING
    return at(op, "lost_update", severity, problem, _remedy(op), **figures)


def _remedy(op: OpRecord) -> str:
    if get_format(op.dtype).precision >= FP32.precision:
        return "Take larger steps, or keep this value in fp64."
    if op.site.phase is Phase.OPTIMIZER and base(op) != "lerp":
        return MASTER_WEIGHTS
    return "Keep this value in fp32, and cast it where it is used."


def _frozen_recurrences(flow: Flow) -> Iterator[Finding]:
    """`x = 0.999 * x + 0.001 * y` is no in-place op, but its mark stands still while the shadow's moves."""
    moves: dict[int, float] = {}
    latest: dict[object, list[OpRecord]] = defaultdict(list)
    for op in flow.trace.ops:
        if op.mark.shadow is None or op.nonfinite or not op.mark.real or not _may_update(op):
            continue
        alike = latest[op.site.place, op.output, op.mark.sample, f"{op.mark.real:.12e}"]
        near = set(flow.ancestors(op.node, 3)) if alike else set()
        before = next((other for other in alike[-2:] if other.node in near), None)
        alike.append(op)
        if before is None or not _rounds_most(op, [flow.ops[key] for key in near if key in flow.ops]):
            continue
        move = moves[op.node] = abs(op.mark.shadow - (before.mark.shadow or 0.0))
        if move > _FP64_NOISE * op.norm and move >= _STEADY * moves.get(before.node, math.inf):
            problem = (
                f"100% of the updates to a tensor of shape {op.shape} were lost in {format_name(op)}: it is "
                "computed from its previous value and does not change, while the true value keeps moving."
            )
            yield at(op, "lost_update", Severity.WARNING, problem, _remedy(op), lost=1.0)


def _may_update(op: OpRecord) -> bool:
    """Every op of the loop stands still. The update is the one that rounds a sum."""
    sums = base(op) in ("add", "sub", "lerp", "addcmul", "_to_copy") or op.output.startswith("running_")
    return sums and op.own.rel > 0 and not op.symptoms.lost


def _rounds_most(op: OpRecord, loop: list[OpRecord]) -> bool:
    bits = get_format(op.dtype).precision
    return not any(other.symptoms.lost or get_format(other.dtype).precision < bits for other in loop)

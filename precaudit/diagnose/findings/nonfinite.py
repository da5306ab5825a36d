"""`overflow` and `nan`: the ops that turned finite inputs into something else."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from precaudit.diagnose.findings import amplified, masks, underflow
from precaudit.diagnose.findings.flow import Flow, base, is_in_place
from precaudit.diagnose.findings.wording import (
    amount,
    at,
    format_name,
    keep_in_fp32,
    percent,
    result_name,
    subject,
    where,
)
from precaudit.numerics.formats import FP32, get_format
from precaudit.records.findings import Finding, Severity
from precaudit.records.graph import Role
from precaudit.records.ops import OpRecord, Phase
from precaudit.records.values import Kind

_UNDEFINED = {
    "div": "a division by zero",
    "addcdiv": "a division by zero",
    "reciprocal": "a division by zero",
    "rsqrt": "the inverse root of zero or of a negative number",
    "sqrt": "the root of a negative number",
    "log": "the logarithm of zero or of a negative number",
    "pow": "a power outside its domain",
    "mean": "the mean of nothing",
    "nll_loss_forward": "the mean over no labels",
}
_SCALER_CHECK = "aten._amp_foreach_non_finite_check_and_unscale_"


class _Taint(NamedTuple):
    """Where the non-finite values in a storage come from."""

    origin: int
    meant: bool
    """They are a mask, or came from outside the trace."""
    sure: bool = True
    """False if they may have been overwritten, or may lie in another part of the storage."""


class _Account(NamedTuple):
    kind: str
    problem: str
    remedy: str
    inherent: bool = False
    """It would happen in any format, or is a mask's doing. Programs often discard such values."""


def find(flow: Flow) -> Iterator[Finding]:
    if not any(op.nonfinite for op in flow.trace.ops):
        return
    taints: dict[int, _Taint] = {}
    spread: dict[int, list[int]] = defaultdict(list)
    causes: dict[int, int | None] = {}
    for key in sorted({*flow.nodes, *flow.ops}):
        op, carried = flow.ops.get(key), [taints[i] for i in flow.inputs(key) if i in taints]
        if op is None or op.nonfinite is None:
            if hidden := _hidden_taint(flow, key, carried):
                taints[key] = hidden
            continue
        made_here = op.own.rel == math.inf
        faults = [t.origin for t in carried if not t.meant and (t.sure or not made_here)]
        if faults:
            taints[key] = _Taint(min(faults), False)
        elif (origin := _meant(flow, op, carried)) is not None:
            taints[key] = _Taint(origin, True)
            continue
        else:
            taints[key] = _Taint(key, False)
            causes[key] = None if made_here else next((t.origin for t in carried if t.meant), None)
        for start in set(faults) or (key,):
            spread[start].append(key)
    for key, cause in causes.items():
        yield _finding(flow, flow.ops[key], cause, spread[key])


def _hidden_taint(flow: Flow, key: int, carried: list[_Taint]) -> _Taint | None:
    """For a node that has no record of non-finite values, but whose storage may hold some."""
    node = flow.nodes.get(key)
    if node is None:
        return None
    if key in flow.given and flow.given[key].value.nonfinite[0]:
        return _Taint(key, True)
    if node.role is Role.CONSTANT and masks.is_deliberate(node):
        return _Taint(key, True)
    unmeasured = key not in flow.ops and ("float" in node.dtype or "complex" in node.dtype)
    recent = [t for t in carried if t.meant or flow.ops[t.origin].site.step == node.site.step]
    if recent and (unmeasured or is_in_place(node)):
        return min(recent, key=lambda t: t.meant)._replace(sure=False)
    return None


def _meant(flow: Flow, op: OpRecord, carried: list[_Taint]) -> int | None:
    """The origin of the op's non-finite values, if the program means them."""
    assert op.nonfinite is not None
    meant = [t.origin for t in carried if t.meant]
    if meant and op.nonfinite.high < math.inf:
        return meant[0]
    if masks.is_mask(flow, op) or (op.node in flow.nodes and masks.is_deliberate(flow.nodes[op.node])):
        return op.node
    only_passed_on = op.own.rel < math.inf and not math.isnan(op.nonfinite.high)
    return next((key for key in meant if key not in flow.given), None) if only_passed_on else None


def _finding(flow: Flow, op: OpRecord, cause: int | None, spread: list[int]) -> Finding:
    assert op.nonfinite is not None
    kind, problem, remedy, inherent = _account(flow, op, cause)
    ends = sorted(filter(flow.is_end, spread), key=lambda key: key not in flow.results)
    escaped = any(flow.nodes[k].role is Role.ESCAPE for key in spread for k in flow.readers.get(key, ()))
    severity = Severity.ERROR
    if _is_skipped(flow, op, spread):
        severity = Severity.NOTE
        problem += " The GradScaler skipped this step."
        remedy = "That is how it finds its scale; act only if it keeps skipping steps."
    elif inherent and not ends and not escaped:
        severity = Severity.NOTE
        problem += " Later ops discard these values."
        remedy = "No result holds them, so nothing needs to change."
    elif ends and (ends[0] != op.node or op.node in flow.results):
        problem += f" It reaches {result_name(flow, ends[0])}."
    found, limit = op.nonfinite, get_format(op.dtype).max
    return at(
        op, kind, severity, problem, remedy, true_low=found.true_low, true_high=found.true_high, limit=limit
    )


def _is_skipped(flow: Flow, op: OpRecord, spread: list[int]) -> bool:
    """Whether a GradScaler deals with it. No scale cures the forward pass, but it scales the loss there."""
    if op.site.phase is Phase.FORWARD and not (
        op.site.op.startswith("c10d.") or (base(op) == "mul" and math.prod(op.shape) == 1)
    ):
        return False
    steps = flow.trace.steps
    if op.site.step < len(steps) and steps[op.site.step].loss_scale is not None:
        return steps[op.site.step].skipped
    return any(flow.ops[key].site.op == _SCALER_CHECK for key in spread)


def _account(flow: Flow, op: OpRecord, cause: int | None) -> _Account:
    found, fmt = op.nonfinite, get_format(op.dtype)
    assert found is not None
    kind, what = ("nan", "NaN") if math.isnan(found.high) else ("overflow", "infinity")
    sides = ((found.low, found.true_low), (found.high, found.true_high))
    beyond = [true for real, true in sides if not math.isfinite(real) and fmt.max < abs(true) < math.inf]
    received = op.site.op.startswith("c10d.") and op.own.rel < math.inf and cause is None
    if received and not (beyond and op.own.sampled):
        problem = f"It gave {what}, which came from another rank: this rank's part was finite."
        return _Account(kind, problem, "Look at the other ranks' findings.")
    if beyond and (cause is None or kind == "overflow"):
        true = max(beyond, key=lambda value: (value > 0, abs(value)))
        problem = (
            f"The true value of {subject(op)} reaches {amount(true)}; {fmt.name} ends at {amount(fmt.max)}."
        )
        if received:  # the sample missed the element
            problem += " Another rank's part may have overflowed before the sum."
        return _Account("overflow", problem, _overflow_remedy(op))
    if cause is not None:
        return _from_meant_values(flow, cause, kind, what)
    if op.own.rel == math.inf:
        problem = (
            f"It gave {what}, where fp64 on the same inputs does not: a value inside the kernel passed "
            f"{fmt.name}'s limit of {amount(fmt.max)}."
        )
        return _Account(kind, problem, _overflow_remedy(op))
    operation = _UNDEFINED.get(base(op))
    gave = f"It gave {what} from finite inputs" + (f" ({operation})" if operation else "")
    true_is_finite = math.isfinite(found.true_low) and math.isfinite(found.true_high)
    if (true_is_finite or flow.trace.own_only) and (start := _spoiled_by(flow, op)):
        return _Account(kind, f"{gave}. {start[0]}", start[1])
    if true_is_finite and not flow.trace.own_only:
        problem = (
            f"{gave}, although the true result lies between {amount(found.true_low)} and "
            f"{amount(found.true_high)}: earlier rounding moved an input out of the op's domain."
        )
        return _Account(kind, problem, f"Clamp the input, or compute it in a wider format than {fmt.name}.")
    if unseen := _unseen_input(flow, op):
        return _Account(
            kind, f"It gave {what}. Its input may have held that already: {unseen}", "Check it.", True
        )
    remedy = "A wider format will not help: clamp the input, add an epsilon, or use a stable form."
    return _Account(kind, f"{gave}, and does so in fp64 too.", remedy, True)


def _from_meant_values(flow: Flow, cause: int, kind: str, what: str) -> _Account:
    if seen := flow.given.get(cause):
        name = seen.name or f"an input of shape {seen.value.shape}"
        problem = (
            f"It gave {what} from {name}, which was made before the trace and has non-finite or masked "
            f"elements: {seen.value.nonfinite[0]:,} of {seen.value.numel:,}."
        )
        remedy = "Clean that tensor, or trace the code that makes it."
        # A guard replays no update, so a weight that the optimizer broke shows only in the next step.
        if flow.trace.incident and seen.kind is Kind.START and (step := flow.trace.windows[0].start):
            remedy = (
                "The last update may have broken it. To see that step with its optimizer, trace with "
                f"start={step - 1} and steps=1, or --start {step - 1} --steps 1."
            )
        return _Account(kind, problem, remedy, True)
    problem = (
        f"It gave {what} from the infinities of {where(flow.nodes[cause].site)}, as happens when a whole "
        "row is masked or a masked value is multiplied by zero."
    )
    remedy = (
        "Leave one element of each row unmasked, or mask with a finite number such as finfo(dtype).min / 2."
    )
    return _Account(kind, problem, remedy, True)


def _unseen_input(flow: Flow, op: OpRecord) -> str | None:
    for key in flow.inputs(op.node):
        node = flow.nodes.get(key)
        if node is None:
            return "the op that made it is in a summarised step."
        if node.role is Role.ADOPTED:
            return f"it comes from {where(node.site)}, which was not checked."
        if node.role in (Role.SOURCE, Role.STATE) and key not in flow.given:
            return "it was made before the trace, and was not examined."
    return None


def _spoiled_by(flow: Flow, op: OpRecord) -> tuple[str, str] | None:
    """The earlier op that pushed an input out of this one's domain, and the remedy."""
    before = [flow.ops[key] for key in flow.ancestors(op.node, 6) if key in flow.ops]
    before = [earlier for earlier in before if earlier.site.phase is op.site.phase] or before
    if cancelled := next((earlier for earlier in before if amplified.cancels(flow, earlier)), None):
        return f"The fault starts with the cancellation in {where(cancelled.site)}.", amplified.REARRANGE
    flushed = [earlier for earlier in before if underflow.flushes(earlier)]
    if not flushed:
        return None
    most = max(earlier.symptoms.flushed for earlier in flushed)
    start = min((e for e in flushed if e.symptoms.flushed >= most / 2), key=lambda e: e.node)
    problem = (
        f"The fault starts with an underflow: {where(start.site)} flushed "
        f"{percent(start.symptoms.flushed)} of its values to zero in {format_name(start)}"
    )
    for earlier in flushed:
        added = dict(flow.nodes[earlier.node].arguments) if base(earlier) == "add" else {}
        if isinstance(eps := added.get("other", added.get("scalar")), float):
            problem += f", and the epsilon {eps:g} is zero in {format_name(earlier)} too"
            break
    return f"{problem}.", underflow.remedy(flow, start)


def _overflow_remedy(op: OpRecord) -> str:
    if op.site.op.startswith("c10d."):
        return "Divide by the world size before the sum, or reduce in fp32."
    if get_format(op.dtype).emax >= FP32.emax:
        return (
            "Rescale the values or work with their logarithms; if they grow step by step, training diverges."
        )
    if op.site.phase is Phase.BACKWARD:
        return "Lower the loss scale, or let torch.amp.GradScaler choose it; or use bf16."
    if op.site.phase is Phase.OPTIMIZER:
        return underflow.MASTER_WEIGHTS
    return f"Use bf16, which has fp32's range, or {keep_in_fp32(op.site)}."

"""`underflow`: values that matter were too small for their format."""

import math
from collections.abc import Iterator

from precaudit.diagnose.findings.flow import Flow
from precaudit.diagnose.findings.wording import amount, at, consequence, keep_in_fp32, percent, subject
from precaudit.numerics.formats import FP32, get_format
from precaudit.records.findings import Finding, Severity
from precaudit.records.ops import OpRecord, Phase

MASTER_WEIGHTS = "Keep the parameters, and so the optimizer's state, in fp32, and use autocast for the speed."

_MATERIAL = 0.03
"""The relative error that the zeros must cause, all the way to a result. It is 60 roundings to fp16."""
_MATERIAL_IN_STATE = 0.1
"""An optimizer scales each element by its own state, so there the count of zeros matters, not their norm."""


def flushes(op: OpRecord) -> bool:
    """Whether some results became zero for being too small, and not by cancelling."""
    lost = op.symptoms
    return lost.flushed > 0 and _typical_flushed(op) < get_format(op.dtype).min_normal


def _typical_flushed(op: OpRecord) -> float:
    lost, split = op.symptoms, op.split
    own = math.hypot(split.operand_rounding, split.output_rounding, split.accumulation)
    size = own / op.own.rel if 0 < op.own.rel < math.inf else op.norm
    return size * math.sqrt(lost.flushed_energy / (lost.flushed * max(1, math.prod(op.shape))))


def _is_material(flow: Flow, op: OpRecord) -> bool:
    if not flushes(op) or flow.is_true_zero(op.node):
        return False
    if op.site.phase is Phase.OPTIMIZER and get_format(op.dtype).emin > FP32.emin:
        return op.symptoms.flushed >= _MATERIAL_IN_STATE
    reaches = flow.trace.own_only or flow.effect(op.node).carried >= _MATERIAL
    return op.symptoms.flushed_energy >= _MATERIAL**2 and reaches


def find(flow: Flow) -> Iterator[Finding]:
    suspects = [op for op in flow.trace.ops if _is_material(flow, op)]
    for op, later in flow.starts(suspects, _MATERIAL):
        lost, fmt = op.symptoms, get_format(op.dtype)
        problem = (
            f"{percent(lost.flushed)} of the non-zero values of {subject(op)} became zero, with "
            f"{percent(lost.flushed_energy)} of its squared norm: they are about "
            f"{amount(_typical_flushed(op))}, and {fmt.name} starts at "
            f"{amount(fmt.min_subnormal)}.{consequence(flow, op.node, op.own.rel)}"
        )
        if later:
            problem += f" Places after it that underflow too: {later:,}."
        figures = {"flushed": lost.flushed, "flushed_energy": lost.flushed_energy, "limit": fmt.min_subnormal}
        yield at(op, "underflow", Severity.WARNING, problem, remedy(flow, op), **figures)


def remedy(flow: Flow, op: OpRecord) -> str:
    if get_format(op.dtype).emin <= FP32.emin:
        return "Rescale the values, or work with their logarithms (log_softmax, logsumexp)."
    if op.site.phase is Phase.OPTIMIZER:
        return MASTER_WEIGHTS
    if op.site.phase is Phase.FORWARD:
        return f"Use bf16, which has fp32's range, or {keep_in_fp32(op.site)}."
    if any(step.loss_scale for step in flow.trace.steps):
        return "Raise the GradScaler's scale (init_scale), or use bf16."
    return "Scale the loss with torch.amp.GradScaler, or use bf16."

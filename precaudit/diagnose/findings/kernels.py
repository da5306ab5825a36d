"""`inaccurate_op`, `miscompiled` and `hidden_precision`: what a kernel itself did to correct inputs."""

import math
from collections.abc import Iterator

from precaudit.diagnose.accuracy import narrowest
from precaudit.diagnose.faults import Fault, Inputs, faults, saturates, squares_overflow
from precaudit.diagnose.findings import fused
from precaudit.diagnose.findings.flow import Flow, base
from precaudit.diagnose.findings.wording import amount, at, consequence, format_name, off_by, subject
from precaudit.numerics.formats import FP32, Format, accumulator_for, find_format, get_format
from precaudit.records.findings import Finding, Severity
from precaudit.records.graph import Node
from precaudit.records.ops import Bound, Inside, OpRecord, Phase
from precaudit.records.soundness import (
    Soundness,
    format_of_noise,
    is_torchs_own,
    judge,
    misses_its_step,
    soundness,
    underflows,
    working_format,
    writes_nothing,
)
from precaudit.records.trace import TraceRecord

_NORMS = ("linalg_vector_norm", "norm")
_FELT_IN_A_STEP = 0.01
"""A clipping norm that is off by less only changes the step's size, and by less than a schedule does."""
_FEW_ULPS = 4
"""What math libraries promise for one elementary function."""
_LONG_SUM = 256
"""From so many terms of one size, the next is below the last digit of a running sum in bf16."""
_UNBOUNDED = 64
"""Without a derived bound, an op must lose half its digits, and be off by this many ULPs."""


def inaccurate(flow: Flow) -> Iterator[Finding]:
    faulty, inputs = faults(flow.trace), Inputs(flow.trace)
    yield from (_faulty(flow, fault) for fault in faulty.values() if fault.certain)
    # No bound and no later step speaks for a twin's doubt, and the kernel's author has to hear of it.
    twinned = {key: fault for key, fault in faulty.items() if fault.op and fault.op.source_format}
    yield from (_doubted(fault, flow.nodes[key]) for key, fault in twinned.items() if not fault.certain)
    for op in flow.trace.ops:
        if op.node in flow.nodes and flow.nodes[op.node].fused:
            if op.inside is Inside.NARROW:
                yield from _narrow_inside(flow, op)
            continue
        if op.nonfinite and not is_torchs_own(op.site.op) and soundness(op) is Soundness.NARROW:
            yield from _narrow_inside(flow, op)  # masked scores are not finite, and the others still count
        if op.nonfinite or not 0 < op.own.rel < math.inf or (op.node in faulty and faulty[op.node].certain):
            continue
        if op.node in twinned:
            continue
        if saturates(op):
            yield _saturated(flow, op)
        elif soundness(op).is_suspect and squares_overflow(op, inputs):
            yield _overflowed_inside(flow, op, inputs.largest(op))
        elif soundness(op) in (Soundness.ROUNDED, Soundness.NARROW) and not _is_a_narrow_sum(op):
            yield from _narrow_inside(flow, op)
        elif op.own.ulp_max <= 0.5 or underflows(op):
            continue  # if that matters, it is an `underflow`
        elif op.bound is None:
            fmt = working_format(op)
            if op.own.ulp_max > 1 and _loses(flow, op, max(math.sqrt(fmt.eps), _UNBOUNDED * fmt.eps)):
                yield _unbounded(flow, op, fmt)
        elif 1 < op.bound.probable < math.inf:
            yield _beyond_bound(flow, op, op.bound)
        elif base(op) == "_euclidean_dist" and _loses(flow, op, _UNBOUNDED * working_format(op).eps ** 0.5):
            yield _far_from_the_origin(flow, op)


def _faulty(flow: Flow, fault: Fault) -> Finding:
    problem = f"{describe(fault, flow.nodes[fault.node])}{consequence(flow, fault.node, fault.error)}"
    figures = {"error": fault.error}
    if fault.op and (bound := fault.op.bound or fault.op.estimate):
        figures |= {"probable": bound.probable, "worst_case": bound.worst_case}
    kind = "miscompiled" if fault.fused and fault.fused.compiled else "inaccurate_op"
    return Finding(kind, Severity.WARNING, fault.site, problem, mend(fault), figures=figures, node=fault.node)


def doubts(trace: TraceRecord) -> list[Finding]:
    """What a gate must not pass, though a report may leave it out: the first doubted kernel at each place."""
    found: dict[object, Finding] = {}
    for key, fault in faults(trace).items():
        if not fault.certain and key in trace.nodes and fault.site.place not in found:
            found[fault.site.place] = _doubted(fault, trace.nodes[key])
    return list(found.values())


def _doubted(fault: Fault, node: Node) -> Finding:
    """For a kernel that would make a comparison `undetermined`."""
    problem = describe(fault, node)
    if fault.fused is None:
        problem += " A fault would do that, and so would narrower arithmetic or an unstable formula inside."
    given = working_format(fault.op) if fault.op else find_format(node.dtype)
    if given and (fmt := format_of_noise(fault.error, given)):
        problem += f" The error has the size of rounding to {fmt.name}."
    kind = "miscompiled" if fault.fused and fault.fused.compiled else "inaccurate_op"
    remedy = "Run it on fp32 tensors, and on more elements, to tell which."
    figures = {"error": fault.error}
    return Finding(kind, Severity.WARNING, fault.site, problem, remedy, figures=figures, node=fault.node)


def describe(fault: Fault, node: Node) -> str:
    """What a kernel got wrong, with the measured and the allowed figure."""
    op = fault.op
    if fault.fused:
        return fused.describe(fault.fused)
    if op is None:
        return (
            f"Against fp64 on the same inputs, {node.wrong_choices:,} of its {math.prod(node.shape):,} "
            "discrete results are wrong, and neither a tie nor rounding explains them."
        )
    if op.own.max_abs == math.inf:
        ours, theirs = ("NaN or infinity", "a number") if op.nonfinite else ("a number", "NaN or infinity")
        return f"It returns {ours} where fp64 on the same inputs gives {theirs}."
    said, bound = f"{_opening(op)}.", op.bound or op.estimate
    if writes_nothing(op):
        return f"{said} It leaves {op.symptoms.lost:.0%} of the elements as they were, whatever their step."
    if misses_its_step(op):
        return (
            f"{said} Its step is {amount(op.symptoms.update / op.norm)} of the weights' size, and storing "
            f"them in {format_name(op)} explains an error of {amount(op.split.output_rounding / op.norm)}."
        )
    if bound and bound.worst_case > 1:
        said += (
            f" The element at {bound.index} is off by {amount(bound.worst_case * bound.allowed)}, where "
            f"{working_format(op).name} rounding explains {amount(bound.allowed)}."
        )
    elif bound and bound.probable > 1:
        said += f" That is {amount(bound.probable)} times what {working_format(op).name} rounding explains."
    elif op.inside is Inside.DIFFERS:
        said += " The ops inside it give another result than that even without their rounding."
    if op.source_format and get_format(op.source_format).precision < working_format(op).precision:
        said += f" Its source computes in {op.source_format}."
    return said


def mend(fault: Fault) -> str:
    if fault.fused:
        return fused.mend(fault.fused)
    if is_torchs_own(fault.site.op):
        return (
            "Suspect the kernel: try contiguous inputs, another dtype or another release of torch, and "
            "report it to its authors."
        )
    if fault.op and fault.op.source_format:
        return (
            "The same source gives another result in fp64. Look for a value that overflows or cancels in its "
            "format, a narrow accumulator, or a branch on the dtype."
        )
    return "Suspect the kernel: check its code for this dtype and shape, or use plain PyTorch in its place."


def _is_a_narrow_sum(op: OpRecord) -> bool:
    """Its accumulator has the format of one of its tensors, so nothing about it is hidden."""
    if op.inside is Inside.NARROW:
        return False
    return op.bound is not None and working_format(op) is get_format(op.working_format) is not FP32


def _narrow_inside(flow: Flow, op: OpRecord) -> Iterator[Finding]:
    judged, name = judge(op), working_format(op).name
    if op.effective_format == name != format_name(op):  # `hidden_precision` reports that
        return
    if judged.by_scalars:
        how, remedy = f"It rounds its scalar arguments to {name}", "If that matters, use the unfused ops."
    elif op.source_format and op.working_format == name and judged.soundness is Soundness.NARROW:
        how = f"Its error is noise of the size that a running sum in {name} makes"
        remedy = "If that matters, make the kernel accumulate in fp32."
    elif op.source_format == name and judged.soundness is Soundness.NARROW:
        how = f"Its source computes in {name}, which is narrower than any of its tensors"
        remedy = f"If that matters, make the kernel compute in {format_name(op)} throughout."
    else:
        how = f"Its error is noise of the size that arithmetic in {name} makes"
        remedy = f"If that matters, make the kernel compute in {format_name(op)} throughout."
    is_strange = judged.soundness is Soundness.NARROW and not is_torchs_own(op.site.op)
    problem = f"{how}: {subject(op)} is {off_by(op.own.rel)}.{consequence(flow, op.node, op.own.rel)}"
    severity = Severity.WARNING if is_strange else Severity.NOTE
    yield at(op, "hidden_precision", severity, problem, remedy, error=op.own.rel)


def _overflowed_inside(flow: Flow, op: OpRecord, largest: float) -> Finding:
    fmt = accumulator_for(working_format(op))
    problem = (
        f"It adds up squares of inputs as large as {amount(largest)}, and {fmt.name} ends at "
        f"{amount(fmt.max)}. The sum overflowed inside the kernel, so {subject(op)} is finite, but "
        f"{off_by(op.own.rel)}.{consequence(flow, op.node, op.own.rel)}"
    )
    remedy = "Scale its inputs down, and find out why they are so large."
    return at(op, "overflow", Severity.WARNING, problem, remedy, limit=fmt.max, error=op.own.rel)


def _saturated(flow: Flow, op: OpRecord) -> Finding:
    fmt = get_format(op.dtype)
    problem = (
        f"The true value of {subject(op)} reaches {amount(fmt.max + op.own.max_abs)}; {fmt.name} ends at "
        f"{amount(fmt.max)}, and the cast clamped it.{consequence(flow, op.node, op.own.rel)}"
    )
    remedy = "Scale the tensor into the format's range before the cast."
    return at(op, "overflow", Severity.WARNING, problem, remedy, limit=fmt.max, error=op.own.rel)


def _loses(flow: Flow, op: OpRecord, large: float) -> bool:
    # Only a shadow tells a wrong result from noise around a true zero.
    return op.total is not None and op.own.rel > large and flow.effect(op.node).carried > large / 4


def _opening(op: OpRecord) -> str:
    return f"Against fp64 on the same inputs, {subject(op)} is {off_by(op.own.rel)}"


def _beyond_bound(flow: Flow, op: OpRecord, bound: Bound) -> Finding:
    problem = (
        f"{_opening(op)}: {amount(bound.probable)} times the probable bound (n = {bound.terms:,}) in "
        f"{format_name(op)}."
    )
    severity, remedy, fmt = Severity.WARNING, _remedy(op), working_format(op)
    if judge(op).by_scalars:
        problem += f" It rounds its scalar arguments to {fmt.name}."
    elif fmt.precision < min(get_format(op.dtype).precision, get_format(op.effective_format).precision):
        # The bound is for the result's format. The CPU's LayerNorm, for one, sums gradients in its input's.
        problem += f" The kernel seems to work in {fmt.name}, the format of an input."
        remedy = f"If that matters, cast its inputs to {format_name(op)} first."
        if not _loses(flow, op, math.sqrt(fmt.eps)):
            severity = Severity.NOTE
    elif base(op) in _NORMS and op.site.phase is Phase.OPTIMIZER and op.own.rel < _FELT_IN_A_STEP:
        severity, remedy = (
            Severity.NOTE,
            "A norm for clipping only scales the step, and by no more than that.",
        )
    elif op.own.rel < _harmless(op, fmt) or flow.is_true_zero(op.node):
        severity = Severity.NOTE
    figures = {"error": op.own.rel, "probable": bound.probable, "worst_case": bound.worst_case}
    return at(
        op, "inaccurate_op", severity, problem + consequence(flow, op.node, op.own.rel), remedy, **figures
    )


def _harmless(op: OpRecord, fmt: Format) -> float:
    """The CPU's convolutions add up 16-bit gradients in 16 bits, in every healthy run that uses them."""
    narrow_gradient = op.site.phase is Phase.BACKWARD and fmt.precision < FP32.precision
    return math.sqrt(fmt.eps) if narrow_gradient else _FEW_ULPS * fmt.eps


def _unbounded(flow: Flow, op: OpRecord, fmt: Format) -> Finding:
    problem = (
        f"{_opening(op)}, so it lost more than half of {fmt.name}'s digits. No error bound is known for this "
        f"op.{consequence(flow, op.node, op.own.rel)}"
    )
    remedy = "Its inputs may be ill-conditioned, or its algorithm unstable: run it in a wider format."
    return at(op, "inaccurate_op", Severity.WARNING, problem, remedy, error=op.own.rel)


def _far_from_the_origin(flow: Flow, op: OpRecord) -> Finding:
    """Its bound grows with the points' norms, so it can be within that and still be useless."""
    problem = (
        f"{_opening(op)}: it subtracts squared norms that are far larger than the distances."
        f"{consequence(flow, op.node, op.own.rel)}"
    )
    remedy = 'Centre the points, or pass compute_mode="donot_use_mm_for_euclid_dist".'
    return at(op, "inaccurate_op", Severity.WARNING, problem, remedy, error=op.own.rel)


def _remedy(op: OpRecord) -> str:
    assert op.bound is not None
    wider = "fp32" if get_format(op.dtype).precision < FP32.precision else "fp64"
    if op.site.op.startswith("c10d."):
        return f"Reduce in {wider}."
    if base(op) in _NORMS:
        return (
            "Its running sum drifts. Use x.square().sum().sqrt(), which sums pairwise, or compute in "
            f"{wider}."
        )
    if op.bound.terms >= _LONG_SUM:
        return f"Its running sum drifts. Accumulate in {wider}, or add in chunks and then add the chunks."
    return f"Compute it in {wider}."


def hidden_precision(flow: Flow) -> Iterator[Finding]:
    for op in flow.trace.ops:
        if op.dtype == "float32" and op.effective_format in ("tf32", "bf16") and _reads_fp32(flow, op):
            problem = (
                f"Its tensors are fp32, but it read them as {op.effective_format}, with "
                f"{narrowest(op).precision} of their 24 bits; {subject(op)} is {off_by(op.own.rel)}."
            )
            remedy = (
                'For true fp32, call torch.set_float32_matmul_precision("highest") and set '
                "torch.backends.cudnn.allow_tf32 = False."
            )
            yield at(op, "hidden_precision", Severity.NOTE, problem, remedy, error=op.own.rel)


def _reads_fp32(flow: Flow, op: OpRecord) -> bool:
    return all(flow.nodes[key].dtype != "bfloat16" for key in flow.inputs(op.node) if key in flow.nodes)

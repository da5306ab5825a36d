"""Naming a kernel whose result is not what its inputs give."""

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.locate.divergence import Divergence
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.diagnose.compare.outcome import Origin, Outcome
from precaudit.diagnose.faults import Fault, faults
from precaudit.diagnose.findings.kernels import describe, mend
from precaudit.diagnose.findings.wording import where


def wrong_kernel(run: Run, ref: Ref, fault: Fault) -> Outcome:
    message = messages.MISCOMPILED if fault.fused and fault.fused.compiled else messages.WRONG_KERNEL
    seen = describe(fault, run.node(ref))
    return message.at(Origin.at(run, ref), run=run, place=where(fault.site), seen=seen, remedy=mend(fault))


def wrong_in_fp64_too(fork: Divergence) -> Outcome | None:
    """A fault that does not depend on the format, such as a misread stride, parts the shadows as well."""
    for side, other in () if fork.changes else (fork.sides[::-1], fork.sides):
        theirs = {fault.site.op for trace in other.run.traces.values() for fault in faults(trace).values()}
        for ref in side.steps:
            fault = faults(side.run.traces[ref[1]]).get(ref[0])
            if fault and fault.certain and fault.site.op not in theirs:
                return wrong_kernel(side.run, ref, fault)
    return None

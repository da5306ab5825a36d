"""What went wrong in one run. Each rule yields one finding for each occurrence, and they are merged here.

An error reaches a result if it stays large at every op on some way to it. A value that nothing reads may be a
result, and counts as one. Ops that only pass a fault on get no finding. These are no alarm:

- A mask that is or becomes `-inf`, noise around a true zero, a 16-bit copy of master weights that does not
  move, and Kahan summation give nothing.
- An overflow in backward after which a `GradScaler` skips the step is a note. In forward no scale cures it.
- So is a NaN that fp64 gives too and that the program discards, as in `where(x > 0, x.log(), 0)`.
- So is an op beyond its bound but within 4 ULPs, a 16-bit gradient that keeps half of its digits, and a drift
  of under 1% in the norm of `clip_grad_norm_`, which only scales the step.
"""

from collections.abc import Iterable
from dataclasses import replace

from precaudit.diagnose.findings import amplified, kernels, nonfinite, recorded, trends, underflow, updates
from precaudit.diagnose.findings.flow import Flow
from precaudit.diagnose.remember import per_trace
from precaudit.diagnose.replays import unreal
from precaudit.diagnose.reproducers import Reproducers
from precaudit.records.findings import Finding, Severity
from precaudit.records.trace import TraceRecord
from precaudit.records.windows import between

_RULES = (
    nonfinite.find,
    recorded.replicas_differ,
    underflow.find,
    updates.find,
    amplified.collapses,
    amplified.cancellations,
    kernels.inaccurate,
    kernels.hidden_precision,
    recorded.decision_flips,
)


def findings(trace: TraceRecord) -> list[Finding]:
    """One finding for each kind and place: the most severe first, and then in the order of execution."""
    return list(_findings(trace))


@per_trace
def _findings(trace: TraceRecord) -> list[Finding]:
    if len(trace.windows) > 1:  # each has a start and a dataflow of its own
        detailed = [window for window in trace.windows if not trace.steps[window.start].summarised]
        parts = (between(trace, window.start, window.stop) for window in detailed)
        return merge([*(finding for part in parts for finding in _findings(part)), *trends.find(trace)])
    flow, reproducers = Flow(trace), Reproducers(trace)
    found = (finding for rule in _RULES for finding in rule(flow))
    merged = merge(finding for finding in found if finding.node not in unreal(trace))
    merged = [replace(finding, reproducer=reproducers.of_finding(finding)) for finding in merged]
    if trace.incident and not any(finding.severity is Severity.ERROR for finding in merged):
        merged.insert(0, recorded.not_reproduced(trace))
    return merged


def merge(found: Iterable[Finding]) -> list[Finding]:
    """Join repeats at one place, over steps or over ranks."""
    merged: dict[object, Finding] = {}
    for finding in sorted(found, key=lambda f: (-f.severity.level, f.site.step, f.node or 0)):
        known = merged.get(key := (finding.kind, finding.site.place))
        merged[key] = replace(known, count=known.count + finding.count) if known else finding
    return list(merged.values())

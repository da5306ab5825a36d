"""Which kept inputs belong to a finding or to a comparison's origin, and otherwise how to get them."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property

from precaudit.diagnose.faults import faults
from precaudit.records.findings import Finding, Severity
from precaudit.records.graph import Role
from precaudit.records.ops import Site
from precaudit.records.reproducer import requests
from precaudit.records.reproducer.files import Reproducer
from precaudit.records.reproducer.kept import WITHHELD, Kept
from precaudit.records.trace import TraceRecord

_NO_OP = {
    Role.STATE: "the starting values",
    Role.SOURCE: "a tensor that was made outside the trace",
    Role.CONSTANT: "a number from Python",
    Role.ESCAPE: "a value that Python read",
    Role.DRAW: "a random draw",
    Role.ADOPTED: "something that has no fp64 reference",
}
_FUSED = (
    "it is the result of a compiled graph or of a kernel that is no op. A graph has a reproducer once its "
    "fault has been narrowed to a few ops; for a kernel, make it a torch.library.custom_op and trace again"
)


def of_comparison(
    runs: Mapping[str, Mapping[int, TraceRecord]],
    origin: tuple[str, Site] | None,
    findings: Sequence[Finding],
    equivalent: bool,
) -> Reproducer:
    """`runs` has each run's traces by rank, and `origin` names one of the runs."""
    if equivalent and findings:  # the origin is then only where rounding starts
        return next((finding for finding in findings if finding.has_reproducer), findings[0]).reproducer
    if origin is None:
        return Reproducer(missing="the comparison has no origin")
    run, site = origin
    trace = runs.get(run, {}).get(site.rank)
    if trace is None:
        return Reproducer(missing="the trace of the origin's rank is not among those compared")
    return Reproducers(trace).of_origin(site, run)


class Reproducers:
    def __init__(self, trace: TraceRecord) -> None:
        self.trace = trace
        self._by_node = {key: kept for kept in trace.kept for key in kept.nodes}
        self._not_finite = {op.node for op in trace.ops if op.nonfinite} if trace.kept else set()

    def of_finding(self, finding: Finding) -> Reproducer:
        if finding.kind == "replicas_differ":
            return Reproducer(missing="it takes several ranks to differ, and a reproducer runs one op")
        finite = finding.severity is Severity.ERROR and finding.node in self._not_finite
        return self._at(finding.site, finding.node, finite=finite)

    def of_origin(self, site: Site, run: str | None) -> Reproducer:
        """An origin is only a site. Of several calls there, a faulty one is meant, or else the first."""
        keys = [key for key, node in self.trace.nodes.items() if node.site == site]
        kept = [key for key in keys if key in self._by_node]
        telling = [key for key in kept if self._by_node[key].faulty]
        telling += [key for key in keys if key in faults(self.trace)]
        return self._at(site, next(iter([*telling, *kept, *keys]), None), run=run)

    def _at(self, site: Site, key: int | None, *, finite: bool = False, run: str | None = None) -> Reproducer:
        kept = None if key is None else self._by_node.get(key)
        if (kept is None or kept.program is None) and key in faults(self.trace):
            kept = self._same_fault(site) or kept
        if kept is not None and kept.program is not None:
            if key in faults(self.trace) and not kept.faulty:  # the script would call the kernel right
                return Reproducer(missing="its error is too near to rounding for a script to tell them apart")
            return Reproducer(kept, finite=finite and not kept.faulty)
        if kept is not None and kept.refusal == WITHHELD:
            return Reproducer(missing=WITHHELD + _tracing_again(run, None, requests.USUAL_MB))
        if kept is not None:
            return Reproducer(missing=kept.refusal + self._again(site, key, run, kept.ask, kept.needs_mb))
        node = None if key is None else self.trace.nodes.get(key)
        if node is not None and node.fused:
            return Reproducer(missing=_FUSED)
        if node is None or node.role in _NO_OP:
            what = _NO_OP[node.role] if node else f"{site.op!r}, where no op computed anything"
            return Reproducer(missing=f"it starts at {what}, and a reproducer checks one op against fp64")
        if site.op.startswith(("c10d.", "nccl")):
            return Reproducer(missing="a collective needs the other ranks, and a reproducer is one process")
        said = "A trace keeps inputs only where it sees at once that a CPU's kernel is beyond its bound"
        again = self._again(site, key, run)
        return Reproducer(missing=f"the trace does not hold the inputs of {site.op}. {said}{again}")

    def _same_fault(self, site: Site) -> Kept | None:
        """A kernel that is wrong in every call is kept in one of them."""
        return next((kept for kept in self.trace.kept if kept.faulty and kept.site.place == site.place), None)

    def _again(self, site: Site, key: int | None, run: str | None, ask: bool = True, budget: int = 0) -> str:
        """The sentence that says how to get the inputs, if there is a way."""
        wanted = str(requests.for_site(site, 0 if key is None else self._calls.get(key, 0))) if ask else None
        said = _tracing_again(run, wanted, budget)
        if ask and self.trace.steps[site.step].summarised:
            said += "; if the op runs there more than once, raise detailed_steps too"
        return said

    @cached_property
    def _calls(self) -> dict[int, int]:
        """For each node, how many calls came before its own at the same site."""
        seen: Counter[tuple[Site, str]] = Counter()
        calls = {}
        for key, node in self.trace.nodes.items():
            if node.role not in (Role.SOURCE, Role.STATE) and not node.fused:
                calls[key] = seen[node.site, node.output]
                seen[node.site, node.output] += 1
        return calls


def _tracing_again(run: str | None, wanted: str | None, budget: int = 0) -> str:
    arguments, options = [], []
    if wanted:
        arguments.append(f"keep_inputs={wanted!r}")
        options.append(f"--keep-inputs {shlex.quote(wanted)}")
    if budget:
        arguments.append(f"keep_mb={budget}")
        options.append(f"--keep-mb {budget}")
    if not arguments:
        return ""
    return (
        f". Trace {f'run {run}' if run else 'it'} again with {', '.join(arguments)} (in trace or "
        f"check_models), or with {' '.join(options)} (in precaudit run or diff)"
    )

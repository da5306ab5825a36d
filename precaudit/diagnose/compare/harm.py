"""Rounding is a cause and no all-clear: the findings that bear on a gap, and whether they make it harmful."""

from dataclasses import replace
from operator import methodcaller

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.case import Case
from precaudit.diagnose.compare.clues.rounded import saturating
from precaudit.diagnose.compare.match.results import pooled
from precaudit.diagnose.compare.outcome import Outcome
from precaudit.diagnose.findings import findings, merge
from precaudit.diagnose.findings.wording import HARMS, percent, where
from precaudit.records.findings import Finding, Severity
from precaudit.records.soundness import is_unique

_LARGE = 0.1
"""A gap at which not even the first digit of a result can be trusted."""


def bearing(case: Case) -> tuple[Finding, ...]:
    """The errors and warnings of either run at places that the compared results come from."""
    found = []
    for index, run in enumerate((case.a, case.b)):
        serious = [
            f for trace in run.traces.values() for f in findings(trace) if f.severity is not Severity.NOTE
        ]
        seen = (seen for result in case.results for seen in (result.a, result.b)[index])
        nodes = map(run.node, run.lineage(run.refs(seen))) if serious else ()
        places = {key for node in nodes for key in ((node.site.place, node.output), (node.site.place, None))}
        for finding in merge(serious):
            # Without its graph, nothing shows that a finding is beside the point.
            unplaced = finding.kind == "replicas_differ" or run.summarised(finding.site.step)
            # The singular values of an SVD are right, whichever sign its unused vectors have.
            node = run.traces[finding.site.rank].nodes.get(finding.node or -1)
            output = node.output if node and not is_unique(node.site.op) else None
            if unplaced or (finding.site.place, output) in places:
                found.append(replace(finding, run=run.label))
    return tuple(sorted(found, key=lambda finding: -finding.severity.level))


def harmful(case: Case, outcome: Outcome, found: tuple[Finding, ...]) -> Outcome | None:
    """For a verdict that is no more than rounding: the outcome with a first line that says why it matters."""
    identical = not case.rounding.differing
    if found:
        # What only one run suffers from says more about the gap than what both do.
        runs = {f: {g.run for g in found if (g.kind, g.site.place) == (f.kind, f.site.place)} for f in found}
        first = min(found, key=lambda finding: len(runs[finding]))
        message = messages.IDENTICAL_WITH_A_FINDING if identical else messages.HAS_A_FINDING
        who = "both runs" if len(runs[first]) > 1 else f"run {first.run}"
        facts = {
            "harm": HARMS.get(first.kind, first.kind),
            "place": where(first.site),
            "remedy": first.remedy,
        }
    elif not identical and (cut := saturating(case.a, case.b)):
        message, who = messages.SATURATES, f"run {cut.run}"
        facts = {"share": percent(cut.saturated), "place": cut.name or where(cut.site)}
    elif (gap := pooled(case.results, lambda result: result.gap.real or 0.0)) < _LARGE:
        return None
    else:
        ours, theirs = (pooled(case.results, methodcaller("error", index)) for index in (0, 1))
        who = "run a" if ours > 4 * theirs else "run b" if theirs > 4 * ours else "both runs"
        message = messages.LARGE_AFTER if outcome.amplifier else messages.LARGE
        size = f"up to {percent(gap)}" if gap < 100 else "more than their own size"
        facts = {"size": size, "place": where(outcome.amplifier) if outcome.amplifier else ""}
    opening = outcome.opening
    if opening != messages.BY_THE_OPS:
        opening = "Identical" if identical else "Rounding"
    words = message.at(None, who=who, opening=opening, **facts)
    evidence = (
        outcome.evidence if identical else (f"The gap is rounding: {outcome.reason}.", *outcome.evidence)
    )
    reason = f"{words.reason}. {words.remedy}".rstrip(".")
    return replace(outcome, opening=words.opening, reason=reason, remedy=words.remedy, evidence=evidence)

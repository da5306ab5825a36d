"""A comparison from start to end: gather the evidence, decide, explain, and join that with the figures."""

from precaudit.diagnose import reproducers
from precaudit.diagnose.compare import harm, remarks
from precaudit.diagnose.compare.case import Case
from precaudit.diagnose.compare.clues import rounded
from precaudit.diagnose.compare.clues.structure import PLAUSIBLE
from precaudit.diagnose.compare.decide import Decision, decide
from precaudit.diagnose.compare.explain import explain
from precaudit.diagnose.compare.match import boundaries
from precaudit.diagnose.compare.match.results import pooled
from precaudit.diagnose.compare.match.runs import Run
from precaudit.numerics.formats import find_format
from precaudit.records.collector import collector_paused
from precaudit.records.comparison import EQUIVALENT, Basis, ComparisonRecord


@collector_paused()
def compare_runs(a: Run, b: Run) -> ComparisonRecord:
    case = Case(a, b)
    return _record(case, decide(case.evidence()))


def _record(case: Case, decision: Decision) -> ComparisonRecord:
    a, b = case.a, case.b
    outcome, findings, equivalent = (
        explain(case, decision),
        harm.bearing(case),
        decision.verdict in EQUIVALENT,
    )
    harmful = harm.harmful(case, outcome, findings) if equivalent else None
    outcome = harmful or outcome

    fork, steps = case.fork, case.steps
    deciding = fork.now if fork else case.rounding.parted
    diffs = fork.diffs if fork else boundaries.diffs(a, b, deciding.alignment)
    top = boundaries.top_gradient(diffs)
    scale = fork.scale if fork else (top and boundaries.uniform_scale(top)) or 1.0
    untainted = not any(seen.taint for result in case.results for seen in (*result.a, *result.b))
    trusted = decision.basis is Basis.SHADOWS or (decision.basis is Basis.BITS and untainted)
    worth_a_look = equivalent and (trusted or decision.basis is Basis.BITS) and not outcome.warnings
    healed = remarks.healed(a, b, steps[0], trusted) if worth_a_look else ()
    unreduced = remarks.unreduced(steps) if equivalent else ()
    origin = (outcome.origin.run, outcome.origin.site) if outcome.origin else None
    return ComparisonRecord(
        verdict=decision.verdict,
        basis=decision.basis,
        summary=f"{outcome.opening}: {outcome.reason}.",
        cause=outcome.cause,
        origin=outcome.origin.site if outcome.origin else None,
        origin_run=outcome.origin.run if outcome.origin else None,
        suspects=outcome.origin.suspects if outcome.origin else (),
        amplifier=outcome.amplifier,
        difference=outcome.difference,
        evidence=(*outcome.evidence, *case.placements(), *remarks.across_parts(a, b, deciding)),
        remedy=outcome.remedy,
        rerun=case.rerun(decision),
        warnings=(*outcome.warnings, *case.warnings, *healed, *unreduced, *remarks.warnings(a, b, steps)),
        values=tuple(result.record() for result in case.results),
        boundaries=tuple(diff.record(scale) for diff in diffs),
        skipped=(*outcome.skipped, *remarks.skipped(a, b, steps)),
        environment=tuple(remarks.environment(a, b)),
        precision_share=case.rounding.precision_share() if equivalent else None,
        findings=findings,
        harmful=harmful is not None,
        rounded=(*rounded.of_run(a), *rounded.of_run(b)),
        resolution=_resolution(case, decision.basis) if equivalent else None,
        reproducer=reproducers.of_comparison({"a": a.traces, "b": b.traces}, origin, findings, equivalent),
    )


def _resolution(case: Case, basis: Basis) -> float:
    """The smallest relative change of a result that would have shown, in the kind where it is largest."""
    if basis is Basis.BITS:
        formats = filter(None, (find_format(result.vectors[0].dtype) for result in case.results))
        return max((fmt.eps for fmt in formats), default=0.0)
    if basis is Basis.STRUCTURE:
        return PLAUSIBLE * pooled(
            case.results, lambda result: max(*result.gap.errors, result.gap.shadow or 0)
        )
    return pooled(case.results, lambda result: result.gap.clearly * result.gap.tolerance)

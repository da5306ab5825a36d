"""The words for a decision: its reason, its origin, and a remedy that applies to the cause shown."""

from dataclasses import replace

from precaudit.diagnose.compare import taint
from precaudit.diagnose.compare.case import Case
from precaudit.diagnose.compare.causes import optimizer, table
from precaudit.diagnose.compare.causes.kernels import wrong_kernel
from precaudit.diagnose.compare.causes.layouts import naming
from precaudit.diagnose.compare.clues.clue import Clue, Doubt
from precaudit.diagnose.compare.clues.mismatch import Mismatch
from precaudit.diagnose.compare.decide import Decision, Ground
from precaudit.diagnose.compare.locate.divergence import Divergence
from precaudit.diagnose.compare.locate.origin import origin_of
from precaudit.diagnose.compare.match import boundaries
from precaudit.diagnose.compare.outcome import Origin, Outcome, listed
from precaudit.diagnose.compare.remarks import limits
from precaudit.diagnose.compare.split.divergence import SplitDivergence
from precaudit.numerics.formats import find_format
from precaudit.records.comparison import Basis, Rerun, Verdict
from precaudit.records.ops import Phase

_OPENINGS = {
    Verdict.IDENTICAL: "Identical",
    Verdict.REDUCTION_ORDER: "Rounding, not a bug",
    Verdict.REDUCED_PRECISION: "Rounding, not a bug",
    Verdict.DIFFERENT_INPUTS: "Not rounding",
    Verdict.DIFFERENT_RANDOMNESS: "Not rounding",
    Verdict.DIFFERENT_MATH: "Not rounding, but different mathematics",
    Verdict.UNDETERMINED: "Undetermined",
}
_BY_ITSELF = "precaudit diff does that by itself, and so does precaudit.check_runs(a, b)."
_RERUNS = {
    Rerun.STEERED: (
        "To let the shadows make every choice, trace both runs with precaudit.trace(model, steer=True) or "
        f"precaudit run --steer. {_BY_ITSELF}"
    ),
    Rerun.EXHAUSTIVE: (
        "Trace both runs with precaudit.trace(model, exhaustive=True) or precaudit run --exhaustive. "
        f"{_BY_ITSELF}"
    ),
    Rerun.REFERENCE: (
        "For a verdict from the shadows, trace the rounded model with precaudit.trace(model, "
        "reference=original). check_models and precaudit diff do that by themselves, and so does "
        "precaudit.check_runs(a, b)."
    ),
}


def explain(case: Case, decision: Decision) -> Outcome:
    outcome = _outcome(case, decision)
    return replace(outcome, opening=outcome.opening or _OPENINGS[decision.verdict])


def _outcome(case: Case, decision: Decision) -> Outcome:
    fork, clue = case.fork, case.clues.get(decision.ground)
    match decision.verdict:
        case Verdict.UNDETERMINED if clue:
            remedy = _remedy(clue, case.rerun(decision))
            seen = clue.detail
            if fork and clue.doubt is Doubt.ROUNDED_SETTING:
                seen = optimizer.other_settings(fork) or seen
            return Outcome(_reason(clue), clue.origin, seen, remedy, amplifier=clue.amplifier)
        case Verdict.IDENTICAL:
            return Outcome("every compared result has the same bits", warnings=_hidden(fork) if fork else ())
        case Verdict.DIFFERENT_INPUTS if case.mismatch:
            return _beside_a_fault(case, _other_inputs(case.mismatch))
        case Verdict.DIFFERENT_RANDOMNESS if clue:
            outcome = Outcome("the random draws differ", clue.origin, clue.detail, clue.remedy)
            return _beside_a_fault(case, outcome)
        case Verdict.DIFFERENT_MATH if decision.ground is Ground.KERNELS and (
            found := case.outer.wrong_kernel()
        ):
            return wrong_kernel(*found)
        case Verdict.DIFFERENT_MATH if fork:
            outcome = table.shown(fork)
            remarks = (
                naming.remarks(fork, outcome.origin) if isinstance(fork, SplitDivergence) else limits(fork)
            )
            return replace(outcome, evidence=(*outcome.evidence, *remarks))
    outcome = _with_padding(case, case.rounding.outcome())
    if decision.basis is Basis.STRUCTURE and clue:
        return _by_structure(outcome, clue, case.rerun(decision))
    return outcome


def _remedy(clue: Clue, rerun: Rerun | None) -> str:
    """It ends with the call that settles the doubt."""
    own = clue.remedy or clue.doubt.value[1]
    if rerun is None:
        return own
    if rerun is Rerun.STEERED and clue.doubt in (Doubt.READ, Doubt.CHOICE, Doubt.FORCED):
        return _RERUNS[rerun]  # the line may be deep in a library, where the user can change nothing
    return f"{own} {_RERUNS[rerun]}"


def _beside_a_fault(case: Case, outcome: Outcome) -> Outcome:
    """Other data or draws are harmless, and must not keep a faulty kernel out of the first line."""
    found = case.outer.wrong_kernel()
    if found is None:
        return outcome
    return replace(outcome, reason=f"{outcome.reason}. Besides, {wrong_kernel(*found).reason}")


def _with_padding(case: Case, outcome: Outcome) -> Outcome:
    step = next((step for step in case.steps if any(result.padded for result in step.results)), None)
    if step is None:
        return outcome
    first = next((diff for diff in boundaries.diffs(case.a, case.b, step.alignment) if diff.padded), None)
    origin = case.b.refs(first.b) if first else []
    return replace(
        outcome,
        reason="the runs differ only at padded positions, which reach no compared loss or kept output",
        origin=Origin.at(case.b, origin[0]) if origin else None,
        difference=f"the padded positions, from {first.b[0].name} on" if first else None,
        remedy="Keep padded positions out of every loss and result: kernels may put anything there.",
        evidence=(f"At the other positions, {outcome.reason}.", *outcome.evidence),
        skipped=(*outcome.skipped, "the padded positions of the model's outputs"),
    )


def _reason(clue: Clue) -> str:
    return str(clue.doubt.value[0]).format(clue.subject)


def _other_inputs(mismatch: Mismatch) -> Outcome:
    outcome = Outcome(f"{mismatch.what} differ", mismatch.origin, mismatch.detail, mismatch.remedy)
    fmt = find_format(mismatch.seen.value.dtype)
    if fmt and 0 < mismatch.gap <= 4 * fmt.eps:
        reason = f"{outcome.reason} by only {mismatch.gap:.1e}, as rounding in their preparation can cause"
        return replace(outcome, reason=reason, opening="Different inputs")
    return outcome


def _by_structure(outcome: Outcome, clue: Clue, rerun: Rerun | None) -> Outcome:
    why, remedy = clue.detail, _remedy(clue, rerun)
    if clue.doubt in (Doubt.ROUNDED_NUMBER, Doubt.ROUNDED_CONSTANT, Doubt.ROUNDED_TABLE) and clue.origin:
        said = (
            f"The shadows are {clue.subject:.1e} apart, which is less than one rounding to fp32. It starts "
            f"at a constant that one run has rounded, at {clue.origin.site}: {why}. A bug that changes the "
            "results by less than that would not show."
        )
        return replace(outcome, warnings=(said, *outcome.warnings))
    if clue.doubt is Doubt.ROUNDED_START:
        why = "They were rounded before the trace began."
        reason = f"the program is the same, and {clue.subject}"
        outcome = replace(outcome, reason=reason, origin=clue.origin, difference=clue.detail)
        if clue.origin and clue.origin.site.phase is Phase.OPTIMIZER:  # a model's reference cannot help
            remedy = "Save and load the optimizer's state in the format in which it is kept."
    said = (
        f"{why} That voids the shadows, so the verdict rests on both runs executing the same ops with the "
        "same arguments."
    )
    return replace(
        outcome,
        opening="Rounding, to judge by the ops",
        evidence=(said, *outcome.evidence),
        amplifier=clue.amplifier or outcome.amplifier,
        remedy=remedy,
    )


def _hidden(fork: Divergence) -> tuple[str, ...]:
    """The bits are equal, and yet the shadows are not."""
    apart = listed(list(dict.fromkeys(r.name for r in fork.now.results if r.gap.differs)), 3)
    if not apart:
        return ()
    if clue := taint.find(fork, None):
        return (f"The shadows of {apart} differ, which proves nothing: {_reason(clue)}.",)
    origin, difference = origin_of(fork)
    where = ""
    if origin:
        where = f" It {'may start' if origin.others else 'starts'} at {origin.site}: {difference}."
    return (
        f"The shadows of {apart} differ: the runs compute different things, and rounding hides it.{where}",
    )

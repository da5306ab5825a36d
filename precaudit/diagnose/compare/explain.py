"""The words for a decision: its reason, its origin, and a remedy that applies to the cause shown."""

from dataclasses import replace

from precaudit.diagnose.compare import messages, taint
from precaudit.diagnose.compare.case import Case
from precaudit.diagnose.compare.causes import table
from precaudit.diagnose.compare.causes.kernels import wrong_kernel
from precaudit.diagnose.compare.clues.clue import Clue
from precaudit.diagnose.compare.clues.mismatch import Mismatch
from precaudit.diagnose.compare.decide import Decision, Ground
from precaudit.diagnose.compare.doubts import Doubt
from precaudit.diagnose.compare.locate.divergence import Divergence
from precaudit.diagnose.compare.locate.origin import origin_of
from precaudit.diagnose.compare.match import boundaries
from precaudit.diagnose.compare.outcome import Origin, Outcome
from precaudit.diagnose.compare.remarks import across_ranks, limits
from precaudit.numerics.formats import find_format
from precaudit.records.comparison import Basis, Rerun, Verdict


def explain(case: Case, decision: Decision) -> Outcome:
    outcome = _outcome(case, decision)
    return replace(outcome, opening=outcome.opening or messages.OPENINGS[decision.verdict])


def _outcome(case: Case, decision: Decision) -> Outcome:
    fork, clue = case.fork, case.clues.get(decision.ground)
    match decision.verdict:
        case Verdict.UNDETERMINED if clue:
            return _doubted(clue, case.rerun(decision))
        case Verdict.IDENTICAL:
            return Outcome(messages.SAME_BITS, warnings=_hidden(fork) if fork else ())
        case Verdict.DIFFERENT_INPUTS if case.mismatch:
            return _beside_a_fault(case, _other_inputs(case.mismatch))
        case Verdict.DIFFERENT_RANDOMNESS if clue:
            return _beside_a_fault(case, clue.in_words())
        case Verdict.DIFFERENT_MATH if decision.ground is Ground.KERNELS and (
            found := case.outer.wrong_kernel()
        ):
            return wrong_kernel(*found)
        case Verdict.DIFFERENT_MATH if fork:
            outcome = table.shown(fork)
            remarks = across_ranks(fork, outcome.origin) if fork.divided else limits(fork)
            return replace(outcome, evidence=(*outcome.evidence, *remarks))
    outcome = _with_padding(case, case.rounding.outcome())
    if decision.basis is Basis.STRUCTURE and clue:
        return _by_structure(outcome, clue, case.rerun(decision))
    return outcome


def _doubted(clue: Clue, rerun: Rerun | None) -> Outcome:
    """The remedy ends with the call that settles the doubt."""
    outcome = clue.in_words()
    remedy = " ".join(filter(None, (outcome.remedy, rerun and messages.RERUNS[rerun])))
    return replace(outcome, remedy=remedy or messages.UNSTEERABLE, amplifier=clue.amplifier)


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
    refs = case.b.refs(first.b) if first else []
    padding = messages.PADDING.at(
        Origin.at(case.b, refs[0]) if refs else None, first=first and first.b[0].name
    )
    evidence = (f"At the other positions, {outcome.reason}.", *outcome.evidence)
    return replace(
        padding, amplifier=outcome.amplifier, evidence=evidence, skipped=(messages.PADDED_POSITIONS,)
    )


def _other_inputs(mismatch: Mismatch) -> Outcome:
    fmt = find_format(mismatch.seen.value.dtype)
    barely = fmt is not None and 0 < mismatch.gap <= 4 * fmt.eps
    message = messages.BARELY_DIFFERENT if barely else messages.OTHER_INPUTS
    facts = {"what": mismatch.what, "gap": mismatch.gap, "seen": mismatch.detail, "remedy": mismatch.remedy}
    return message.at(mismatch.origin, **facts)


def _by_structure(outcome: Outcome, clue: Clue, rerun: Rerun | None) -> Outcome:
    doubted = _doubted(clue, rerun)
    why = doubted.difference
    if "gap" in clue.facts and clue.origin:
        said = messages.BELOW_ONE_ROUNDING(gap=clue.facts["gap"], site=clue.origin.site, seen=why)
        return replace(outcome, warnings=(said, *outcome.warnings))
    if clue.doubt in (Doubt.ROUNDED_START, Doubt.ROUNDED_STATE):
        outcome = replace(
            outcome, reason=messages.SAME_PROGRAM(**clue.facts), origin=clue.origin, difference=why
        )
        why = messages.ROUNDED_BEFORE
    return replace(
        outcome,
        opening=messages.BY_THE_OPS,
        evidence=(messages.VOIDED(why=why), *outcome.evidence),
        amplifier=clue.amplifier or outcome.amplifier,
        remedy=doubted.remedy,
    )


def _hidden(fork: Divergence) -> tuple[str, ...]:
    """The bits are equal, and yet the shadows are not."""
    names = list(dict.fromkeys(r.name for r in fork.now.results if r.gap.differs))
    if not names:
        return ()
    if clue := taint.find(fork, None):
        return (messages.PROVES_NOTHING(names=names, reason=clue.in_words().reason),)
    origin, seen = origin_of(fork)
    starts = "may start" if origin and origin.others else "starts"
    return (messages.HIDDEN_BY_ROUNDING(names=names, site=origin and origin.site, starts=starts, seen=seen),)

"""Tracing two runs and comparing them, and tracing them again where that can settle the verdict."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from precaudit.api.compare import Comparison, Side, compare, compare_steered, sources_of
from precaudit.capture.reference.originals import Originals
from precaudit.capture.reference.restorer import could_restore
from precaudit.diagnose.compare.steered import other_start
from precaudit.records.comparison import EQUIVALENT, Basis, Rerun, Verdict
from precaudit.records.rounded import Standing
from precaudit.records.trace import TraceRecord


@dataclass(frozen=True)
class Plan:
    """How a run is traced, beyond a plain trace."""

    from_other: bool = False
    """Its shadows start from the other run's values, wherever this run's are a rounding of those."""
    unquantised: bool = False
    steer: bool = False
    exhaustive: bool = False

    @property
    def switches(self) -> dict[str, bool]:
        """As options of a `Session`."""
        return {"unquantised": self.unquantised, "steer": self.steer, "exhaustive": self.exhaustive}


@dataclass
class Traced:
    side: Side
    originals: Originals

    @cached_property
    def first(self) -> TraceRecord:
        """One rank stands for all."""
        return sources_of(self.side)[0]()


Attempt = Callable[[int, Plan], Traced]
"""Traces run 0 or run 1. A steered trace must not replace the file of an untouched one."""


class _NoRerun(Exception):
    """Why a rerun cannot be used."""


def settle(attempt: Attempt, announce: Callable[[str], None]) -> Comparison:
    """The second run starts from the first one's values, so the usual order needs no rerun for that."""
    plans = [Plan(), Plan(from_other=True)]
    runs = [attempt(index, plan) for index, plan in enumerate(plans)]
    untouched = list(runs)
    best = latest = plain = compare(runs[0].side, runs[1].side)
    notes, warnings = [], []
    # Each round switches on an option that was off, so there are few.
    while wanted := next_plans(latest, plans, runs):
        try:
            for index, (plan, reason) in wanted.items():
                announce(f"tracing {'ab'[index]} again: {reason}.")
                runs[index] = _again(attempt, index, plan, untouched[index])
                plans[index] = plan
                if not plan.steer:
                    untouched[index] = runs[index]
        except _NoRerun as error:
            warnings.append(str(error))
            announce(str(error))
            break
        notes += _notes(wanted)
        if plans[0].steer:
            latest = compare_steered([run.side for run in runs], [run.side for run in untouched], plain)
        else:
            latest = plain = compare(runs[0].side, runs[1].side)
        if latest.verdict is not Verdict.UNDETERMINED or best.basis is not Basis.STRUCTURE:
            best = latest
    return replace(best, evidence=(*best.evidence, *notes), warnings=(*best.warnings, *warnings))


def next_plans(
    result: Comparison, plans: Sequence[Plan], runs: Sequence[Traced]
) -> dict[int, tuple[Plan, str]]:
    """The runs to trace again, each with its new plan and the reason. Empty if no rerun can help."""
    if result.verdict in EQUIVALENT and result.basis is not Basis.STRUCTURE:
        return {}
    # The runs' own tensors show whether a reference helps, also where the verdict suspects no rounding.
    if wanted := _with_references(plans, runs):
        return wanted
    if result.rerun is Rerun.STEERED and not plans[0].steer:
        where = (
            f", as at {os.path.basename(result.origin.file)}:{result.origin.line}" if result.origin else ""
        )
        reason = f"rounding may have reached the shadows{where}, so they now steer the run"
        return {index: (replace(plan, steer=True), reason) for index, plan in enumerate(plans)}
    if result.rerun is Rerun.EXHAUSTIVE and not plans[0].exhaustive:
        reason = "samples do not explain the error, so every element is now measured"
        return {index: (replace(plan, exhaustive=True), reason) for index, plan in enumerate(plans)}
    return {}


def _with_references(plans: Sequence[Plan], runs: Sequence[Traced]) -> dict[int, tuple[Plan, str]]:
    wanted = {}
    for index, plan in enumerate(plans):
        reasons = []
        if not plan.from_other and _starts_rounded(runs[index], runs[1 - index]):
            plan = replace(plan, from_other=True)
            reasons.append("it starts from rounded values, so its shadows now start from the other run's")
        if not plan.unquantised and _quantisers(runs[index]) and _quantisers(runs[0]) != _quantisers(runs[1]):
            plan = replace(plan, unquantised=True)
            reasons.append("it quantises where the other run does not, so its shadows now skip that rounding")
        if reasons:
            wanted[index] = plan, "; and ".join(reasons)
    return wanted


def _again(attempt: Attempt, index: int, plan: Plan, before: Traced) -> Traced:
    label, first = "ab"[index], before.first  # before its file is replaced
    try:
        traced = attempt(index, plan)
    except Exception as error:
        if not plan.steer:
            raise
        # Only steering changes what the user's code sees, which an assertion on exact values may refuse.
        raise _NoRerun(f"Run {label} failed when it was steered: {type(error).__name__}: {error}") from error
    if plan.steer and not traced.first.steered:
        raise _NoRerun(
            f"Run {label} could not be steered: its trace was made earlier, without shadows, or by a process "
            "that was running already. Pass steer=True to its precaudit.trace."
        )
    if changed := other_start(first, traced.first):
        raise _NoRerun(
            f"Run {label} cannot be repeated: the second time, {changed} started from other values. Let each "
            "call build its own model, optimizer and data."
        )
    return traced


def _notes(wanted: dict[int, tuple[Plan, str]]) -> list[str]:
    reasons = {index: reason for index, (_, reason) in wanted.items()}
    if len(reasons) == 2 and reasons[0] == reasons[1]:
        return [f"Traced both runs again: {reasons[0]}."]
    return [f"Traced run {'ab'[index]} again: {reason}." for index, reason in reasons.items()]


def _starts_rounded(run: Traced, other: Traced) -> bool:
    unchecked = [
        {each.name for each in traced.first.rounded if each.standing is Standing.UNCHECKED}
        for traced in (run, other)
    ]
    at_hand = any(True for _ in other.originals.floats())
    return at_hand and (bool(unchecked[0] - unchecked[1]) or could_restore(run.originals, other.originals))


def _quantisers(run: Traced) -> Counter[str]:
    return Counter(each.format for each in run.first.rounded if each.standing is Standing.REPEATED)

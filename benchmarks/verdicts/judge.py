"""Running one pair, and scoring each method's answer."""

import time
import traceback
from dataclasses import dataclass

import torch

import precaudit
from benchmarks.verdicts.pairs import case_for, kind_of
from benchmarks.verdicts.ports import port_for

PORT = "port"
COMPARE, CHECK_RUNS = OURS = ("precaudit.compare", "precaudit.check_runs")
METHODS = (*OURS, "assert_close", "`.double()`, then assert_close")
WARNED = "too faint, with a warning"
"""The bug changed no bit of any result, or moved none by as much as `resolution`. So the gap is indeed
rounding, or there is none. `compare` says so, and warns that the shadows differ."""
OTHER = "other"
"""A verdict that is true of no pair, such as `different_inputs`, or a crash."""
_ANSWERS = {
    "identical": "rounding",
    "reduction_order": "rounding",
    "reduced_precision": "rounding",
    "different_math": "bug",
    "undetermined": "undetermined",
}


@dataclass(frozen=True)
class Answer:
    """What `compare` or `check_runs` made of one pair."""

    verdict: str
    answer: str
    score: str
    """One of "right", "misplaced", "undetermined", `WARNED` and "wrong"."""
    said: str
    certain: bool = False
    """The origin is the only suspect."""
    first: bool = False
    """The origin itself is in the bug's module, and not only another suspect."""


@dataclass(frozen=True)
class Outcome:
    kind: str
    truth: str
    """Either "rounding" or "bug"."""
    ours: dict[str, Answer]
    """For each of `OURS`."""
    answers: tuple[str, ...]
    """One for each of `METHODS`."""
    seconds: float
    name: str


def judge(seed):
    return _judged(seed, kind_of(seed), case_for)


def judge_port(seed):
    return _judged(seed, PORT, port_for)


def _judged(seed, kind, make):
    start = time.process_time()
    case = make(seed)
    truth = "rounding" if case.module is None else "bug"
    in_double = _close(case.program("a").in_double(), case.program("b").in_double())
    plain = _close(case.program("a").plain(), case.program("b").plain())

    def a():
        return case.program("a").traced()

    def b():
        return case.program("b").traced()

    ours = {
        COMPARE: _asked(lambda: precaudit.compare(a(), b()), truth, case),
        CHECK_RUNS: _asked(lambda: precaudit.check_runs(a, b, quiet=True), truth, case),
    }
    answers = (*(each.answer for each in ours.values()), plain, in_double)
    return Outcome(kind, truth, ours, answers, time.process_time() - start, f"pair {seed}: {case}")


def _asked(ask, truth, case):
    try:
        comparison = ask()
    except Exception:  # one crash must not cost the other pairs' results
        return Answer("crash", OTHER, "wrong", traceback.format_exc())
    answer = _answer(comparison, case)
    said = f"{comparison.summary} [{comparison.cause}] {comparison.origin} in {comparison.origin_run}"
    score = _score(answer, truth, comparison, case)
    first = score == "right" and truth == "bug" and comparison.origin.module == case.module
    return Answer(str(comparison.verdict), answer, score, said, len(comparison.suspects) == 1, first)


def _close(ours, theirs):
    try:
        torch.testing.assert_close(ours, theirs)
    except AssertionError:
        return "bug"
    return "rounding"


def _answer(comparison, case):
    # A faulty kernel always accounts for the gap, so only a planted bug can be too faint.
    planted = case.module is not None and case.faulty_run is None
    unseen = comparison.verdict == "identical" or (
        comparison.basis == "shadows" and case.effect < (comparison.resolution or 0)
    )
    if planted and unseen and any("shadows" in w for w in comparison.warnings):
        return WARNED
    return _ANSWERS.get(comparison.verdict, OTHER)


def _score(answer, truth, comparison, case):
    if answer in ("undetermined", WARNED):
        return answer
    if answer != truth:
        return "wrong"
    return "misplaced" if truth == "bug" and not _is_placed(comparison, case) else "right"


def _is_placed(comparison, case):
    if case.module not in [site.module for site in comparison.suspects]:
        return False
    if case.faulty_run is None:
        return True
    return comparison.cause == "wrong_kernel" and comparison.origin_run == case.faulty_run

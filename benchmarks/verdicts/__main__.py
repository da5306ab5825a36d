"""How often `compare` is right, beside `assert_close` and the `.double()` recipe.

Run `python -m benchmarks.verdicts`. It fails on any wrong verdict, on over 5% undetermined, or if under
90% of the bugs are placed in their module.
"""

import argparse
import sys
from collections import Counter

import torch

import precaudit
from benchmarks.verdicts.pairs import Pair

WARNED = "equal bits, with a warning"
"""The bug changed no bit of any result. `compare` says so, and warns that the shadows differ."""
ANSWERS = ("rounding", "bug", "undetermined", WARNED)
METHODS = ("precaudit.compare", "assert_close", "`.double()`, then assert_close")


def close(ours, theirs):
    try:
        torch.testing.assert_close(ours, theirs)
    except AssertionError:
        return "bug"
    return "rounding"


def judge(pair):
    """Each method's answer, the comparison, and the module that holds the bug."""
    a, b, module = pair.programs()
    (run_a, results_a), (run_b, results_b) = a.traced(), b.traced()
    comparison = precaudit.compare(run_a, run_b)
    rounding = dict.fromkeys(("identical", "reduction_order", "reduced_precision"), "rounding")
    answer = (rounding | {"different_math": "bug"}).get(comparison.verdict, str(comparison.verdict))
    if comparison.verdict == "identical" and any("shadows" in warning for warning in comparison.warnings):
        answer = WARNED
    in_double = close(*(program.in_double() for program in pair.programs()[:2]))
    return (answer, close(results_a, results_b), in_double), comparison, module


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=256)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first pair")
    options = parser.parse_args()
    counts, verdicts, placed, wrong = Counter(), Counter(), 0, 0
    for pair in map(Pair.numbered, range(options.first, options.first + options.pairs)):
        answers, comparison, module = judge(pair)
        truth = "bug" if pair.bug else "rounding"
        counts.update(zip(METHODS, [truth] * 3, answers, strict=True))
        verdicts[truth, comparison.verdict] += 1
        wrong += answers[0] not in (truth, "undetermined", WARNED if pair.bug else None)
        right = answers[0] == "bug" and comparison.origin is not None and comparison.origin.module == module
        placed += right
        if answers[0] != truth or (pair.bug and not right):
            print(f"{pair}, in {module!r}\n  {comparison.summary} {comparison.origin}", file=sys.stderr)

    columns = [
        (truth, answer)
        for truth in ANSWERS[:2]
        for answer in ANSWERS
        if (truth, answer) != ("rounding", WARNED)
    ]
    titles = [f"{'harmless' if truth == 'rounding' else 'bug'}: {answer}" for truth, answer in columns]
    print(f"| method | {' | '.join(titles)} |\n|{' --- |' * (len(columns) + 1)}")
    for method in METHODS:
        print(f"| {method} | {' | '.join(str(counts[method, *column]) for column in columns)} |")
    bugs = sum(n for (truth, _), n in verdicts.items() if truth == "bug")
    undetermined = sum(counts[METHODS[0], truth, "undetermined"] for truth in ANSWERS[:2])
    print(
        "\nVerdicts: "
        f"{', '.join(f'{truth} as {verdict} {n}' for (truth, verdict), n in sorted(verdicts.items()))}"
    )
    print(
        f"Wrong: {wrong}. Undetermined: {undetermined} of {options.pairs}. Right module: {placed} of {bugs}."
    )
    return wrong > 0 or undetermined > 0.05 * options.pairs or placed < 0.9 * bugs


if __name__ == "__main__":
    sys.exit(main())

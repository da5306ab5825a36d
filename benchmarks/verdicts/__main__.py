"""How often `compare` and `check_runs` are right, beside `assert_close` and the `.double()` recipe.

Run `python -m benchmarks.verdicts`. It fails on any wrong verdict of either, or if `check_runs` leaves over
0.5% undetermined, or places under 95% of the bugs in their module, or 90% of those in ports.
A bug is placed if a suspect is in its module; a faulty kernel only with its cause and its run. It also fails
if an origin that is stated as certain is in another module.

Each pair trains small models for one or two steps, in fp32 or in emulated TF32, bf16 or fp16. Its kind is a
rewrite, a custom kernel, logging, a number that Python feeds back, exact ties, or a tiny architecture of
`transformers`. The peers compare the last gradients and the parameters at their default tolerances.

A planted bug changes a module's output or gradient, a norm's epsilon, the label smoothing or the learning
rate. Its size is log-uniform from 1e-6 to 1, and it is drawn again if it moves no fp64 result by over 1e-13.
A kernel's fault is from 30 epsilons of the run's format up to 1, or turns NaN into zero, and is drawn again
unless it moves the results by over 4 times the pair's other rounding. A bug is too faint if it changed no
bit, or moved no result by the comparison's resolution, and a warning says so. That is neither placed nor
wrong.

A port is a rewrite of a two-layer `LlamaForCausalLM`, whose seed picks its weights' layout, its kernels and
its precision. Half of the ports have one of 19 bugs.
"""

import argparse
import multiprocessing
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.verdicts import tables
from benchmarks.verdicts.judge import COMPARE, OURS, PORT, judge, judge_port


def judged(judge, seeds, jobs):
    """The outcomes, in order. Every job has one thread, so that the bits do not depend on their number."""
    if jobs == 1:
        torch.set_num_threads(1)
        yield from map(judge, seeds)
        return
    context = multiprocessing.get_context("spawn")  # torch's threads do not survive a fork
    with ProcessPoolExecutor(jobs, context, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        yield from pool.map(judge, seeds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=280, help="a multiple of 40 gives each kind its share")
    parser.add_argument("--ports", type=int, default=76, help="further pairs: a Llama and a port of it")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first pair")
    parser.add_argument("--jobs", type=int, default=1, help="the number of worker processes")
    options = parser.parse_args()
    if min(options.pairs, options.ports) < 0 or options.pairs + options.ports < 1 or options.jobs < 1:
        parser.error("give at least one pair or port, and at least one job")

    outcomes = []
    for how, count in ((judge, options.pairs), (judge_port, options.ports)):
        for outcome in judged(how, range(options.first, options.first + count), options.jobs):
            outcomes.append(outcome)
            for method, found in outcome.ours.items():
                # That `compare` leaves a pair open is no fault.
                if found.score != "right" and (method, found.score) != (COMPARE, "undetermined"):
                    print(f"{outcome.name}\n  {method}, {found.score}: {found.said}", file=sys.stderr)

    print(tables.by_method(outcomes), end="\n\n")
    for method in OURS:
        print(tables.by_kind(outcomes, method), tables.verdicts(outcomes, method), sep="\n\n", end="\n\n")
    pairs = [outcome for outcome in outcomes if outcome.kind != PORT]
    ports = [outcome for outcome in outcomes if outcome.kind == PORT]
    groups = ("Pairs", pairs, 0.95), ("Ports", ports, 0.9)
    return any([_falls_short(*group, method) for method in OURS for group in groups])  # noqa: C419


def _falls_short(title, outcomes, to_place, method):
    if not outcomes:
        return False
    scores = Counter(outcome.ours[method].score for outcome in outcomes)
    bugs = [outcome for outcome in outcomes if outcome.truth == "bug"]
    placed = sum(outcome.ours[method].score == "right" for outcome in bugs)
    print(
        f"{title}, {method}. Wrong: {scores['wrong']}. Undetermined: {scores['undetermined']} of "
        f"{len(outcomes)}. Right module: {placed} of {len(bugs)}."
    )
    found = [outcome.ours[method] for outcome in bugs if outcome.ours[method].answer == "bug"]
    certain = [answer for answer in found if answer.certain]
    misled = sum(answer.score == "misplaced" for answer in certain)
    print(
        f"  Of {len(found)} bugs found, the origin is in the right module for "
        f"{sum(answer.first for answer in found)}. Certain: {len(certain)}. Certain and wrong: {misled}."
    )
    if scores["wrong"] or misled:
        return True
    if method == COMPARE:
        return False
    unsure = scores["undetermined"] > 0.005 * len(outcomes)
    return unsure or placed < to_place * len(bugs)


if __name__ == "__main__":
    sys.exit(main())

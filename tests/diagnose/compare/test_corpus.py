"""No verdict on the frozen corpus is wrong, and `check_runs` finds the true one."""

import pytest
from corpus import PAIRS

from benchmarks.verdicts.judge import CHECK_RUNS, COMPARE, judge, judge_port
from precaudit import check_runs, compare

SEEDS = (65, 139, 184, 225, 70584)
"""Pairs of the verdict benchmark that were once wrong or left open. Running the benchmark checks the rest."""
PORTS = (0, 12, 1240182)


@pytest.mark.parametrize("name", PAIRS)
def test_programs(name):
    a, b, truth, settled = PAIRS[name]
    diff = compare(a(), b())
    assert diff.verdict in (*truth, "undetermined"), diff
    if settled or diff.rerun:
        diff = check_runs(a, b, quiet=True)
        assert diff.verdict in (truth if settled else (*truth, "undetermined")), diff


@pytest.mark.parametrize(
    ("how", "seed"), [*((judge, seed) for seed in SEEDS), *((judge_port, seed) for seed in PORTS)]
)
def test_pairs_of_the_benchmark(how, seed):
    ours = how(seed).ours
    assert ours[COMPARE].score in ("right", "undetermined"), ours[COMPARE].said
    assert ours[CHECK_RUNS].score == "right", ours[CHECK_RUNS].said

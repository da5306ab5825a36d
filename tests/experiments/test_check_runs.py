"""`check_runs`, and the reruns that it shares with `check_models`, `check_parallel` and `diff`."""

import os
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import data, net, traced_call, traced_fit
from compare_kit import BF16, Apply
from corpus import NEAR_THREE, PAIRS, by_a_sum, spelled

import precaudit
from precaudit import UsageError, check_models, check_parallel, check_runs, compare
from precaudit.experiments.parallel import ranks

A, B = partial(spelled, by_a_sum, torch.float32), partial(spelled, by_a_sum, BF16)


def counting(function, calls):
    def counted():
        calls.append(function())
        return calls[-1]

    return counted


def test_an_undetermined_verdict_ends_with_what_settles_it():
    diff = compare(A(), B())
    assert (diff.verdict, diff.rerun) == ("undetermined", "steered")
    assert "steer=True" in diff.remedy and diff.remedy.endswith("precaudit.check_runs(a, b).")
    assert "check_runs" in str(diff).splitlines()[-1]


def test_a_plain_verdict_needs_no_rerun(capsys):
    calls = []
    a, b = (counting(lambda d=d: traced_fit(net(), data(), dtype=d), calls) for d in (None, BF16))
    assert check_runs(a, b).verdict == "reduced_precision"
    assert [run.record.steered for run in calls] == [False, False] and not capsys.readouterr().err


def test_it_says_why_it_reruns_and_reports_the_untouched_gap(capsys):
    calls = []
    diff = check_runs(counting(A, calls), counting(B, calls))
    assert (diff.verdict, diff.basis, diff.rerun) == ("reduced_precision", "shadows", None)
    assert [run.record.steered for run in calls] == [False, False, True, True]
    assert "tracing b again: rounding may have reached the shadows" in capsys.readouterr().err
    assert "Traced both runs again" in diff.evidence[-1]
    # Untouched, bf16 multiplies by zero.
    assert diff.values[0].real_gap == pytest.approx(1, rel=1e-3) and diff.harmful
    assert "PRECAUDIT_RERUN" not in os.environ and not A().record.steered


def test_runs_that_only_steering_makes_equal_are_not_identical():
    def run(dtype):
        return traced_call(lambda: NEAR_THREE[NEAR_THREE.to(dtype) > 3.01])

    assert check_runs(partial(run, torch.float32), partial(run, BF16)).verdict == "reduced_precision"


def test_rounded_weights_get_a_reference_in_either_order():
    pair = PAIRS["weights in bf16"]
    assert compare(pair.a(), pair.b()).basis == "structure"
    assert check_runs(pair.a, pair.b).basis == check_runs(pair.b, pair.a).basis == "shadows"


def test_a_run_that_cannot_be_repeated_stays_undetermined():
    models = [net(act=Apply(lambda h: h * (h.std().item() + 1))) for _ in "ab"]
    diff = check_runs(
        lambda: traced_fit(models[0], data()), lambda: traced_fit(models[1], data(), dtype=BF16)
    )
    assert diff.verdict == "undetermined" and "up.weight started from other values" in diff.warnings[-1]


def test_a_finished_trace_cannot_be_steered():
    a, b = A(), B()
    diff = check_runs(lambda: a, lambda: b)
    assert diff.verdict == "undetermined" and "could not be steered" in diff.warnings[-1]


def test_a_run_that_fails_only_when_steered_stays_undetermined():
    def checking(x):
        assert x.mean().item() == 3.0
        return by_a_sum(x)

    diff = check_runs(A, partial(spelled, checking, BF16))
    assert diff.verdict == "undetermined" and "failed when it was steered" in diff.warnings[-1]


def test_every_call_gets_the_same_random_numbers():
    def run():
        return traced_call(lambda: torch.randn(50) / 3)

    before = torch.get_rng_state()
    assert check_runs(run, run).verdict == "identical" and torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("a", "says"), [(lambda: None, "must return the Trace"), (precaudit.trace(), "compare takes finished")]
)
def test_bad_arguments_are_named(a, says):
    with pytest.raises(UsageError, match=says):
        check_runs(a, B)


@pytest.mark.parametrize(("gain", "verdict"), [(1.0, "reduced_precision"), (1.001, "different_math")])
def test_check_models_steers(gain, verdict):
    diff = check_models(by_a_sum, lambda x: by_a_sum(x.to(BF16)) * gain, NEAR_THREE)
    assert (diff.verdict, diff.basis) == (verdict, "shadows")


def labels_and_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def clipped_on_ranks(limit):
    """Each rank reads the norm of the summed gradients, and scales them by what Python makes of it."""
    world, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    model, batch = net(), [t.chunk(world)[rank].clone() for t in data()]
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if world > 1 else model
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with precaudit.trace(wrapped, quiet=True) as run:
        labels_and_loss(wrapped, batch).backward()
        norm = sum(p.grad.norm().item() ** 2 for p in model.parameters()) ** 0.5
        for parameter in model.parameters():
            parameter.grad *= limit / (norm + 1e-6)
        optimizer.step()
    return run


def test_check_parallel_steers_its_ranks():
    options = {"optimizer": torch.optim.Adafactor, "steps": 2, "mode": "bf16"}
    diff = check_parallel(net(), data(), labels_and_loss, **options)
    assert (diff.verdict, diff.basis) == ("reduction_order", "shadows")
    assert "steer" in diff.evidence[-1]


def test_ranks_that_the_function_starts_are_steered_too():
    def on_ranks():
        with ranks.started(2, "gloo", 120) as group:
            return group.run(partial(clipped_on_ranks, 0.1001))

    diff = check_runs(partial(clipped_on_ranks, 0.1), on_ranks)
    assert diff.verdict == "different_math" and "steer" in diff.evidence[-1]

"""A cancellation is an alarm only if the trace shows that it costs a result its digits."""

import pytest
import torch
from common import traced_call
from findings_kit import alarms, only

import precaudit


def said(report):
    return " ".join(str(report).split())


def curvature(y, step):
    """A second difference, as in the polynomial that an ODE solver fits to a step."""
    return (y + step).exp() + (y - step).exp() - 2 * y.exp()


def solved(used, weight, then=torch.clone):
    """Three steps each fit a curve, and those in `used` are evaluated."""
    y = torch.linspace(0, 1, 50)
    with precaudit.trace(quiet=True) as run:
        fits = [curvature(y + step, 1e-3) for step in range(3)]
        precaudit.watch("y", then(sum(weight * fits[step] for step in used) + y))
    return run


def test_fits_that_a_solver_never_evaluates_are_a_note():
    run = solved(used=[2], weight=1.0)
    assert [(finding.kind, finding.severity) for finding in run.findings] == [("cancellation", "note")]
    assert "nothing reads" in run.findings[0].problem
    assert said(run).startswith("No errors or warnings.")
    diff = precaudit.compare(run, solved(used=[2], weight=1.0, then=lambda x: x / 3 * 3))
    assert (diff.verdict, diff.harmful) == ("reduction_order", False)


@pytest.mark.parametrize("used", [[0], [2], [0, 1, 2]])
def test_a_fit_that_spoils_the_result_is_a_warning(used):
    assert "the watched value 'y' is off by" in only(solved(used, 1e7), "cancellation").problem


@pytest.mark.parametrize("used", [[], [0]])
def test_the_last_value_of_a_line_may_be_a_result_although_nothing_reads_it(used):
    assert only(solved(used, weight=1.0), "cancellation").site.op == "aten.sub"


def test_an_error_that_was_there_before_is_not_put_down_to_a_subtraction():
    start = torch.tensor([2.0**24])

    def stepped():
        time = (start + 1.4) - start  # 2, where the shadow has 1.4
        return torch.nextafter(time, time - 1.39)  # of which only the direction counts

    assert [finding.figures["arriving"] < 1e-6 for finding in alarms(traced_call(stepped))] == [True]


@pytest.mark.parametrize("then", [lambda total: total - 1, torch.log])
def test_an_exact_zero_is_not_wrong_for_the_noise_of_its_shadow(then):
    scores = torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
    run = traced_call(lambda: then(scores.softmax(1).sum(1).bfloat16()))
    assert run.ops[-1].total.rel == 1 and not run.findings


@pytest.mark.parametrize("small", [1e-9, 1e-12])
def test_a_zero_in_place_of_a_small_difference_is_a_warning(small):
    x = torch.full((8,), small)
    assert "off by 100%" in only(traced_call(lambda: (1 + x) - 1), "cancellation").problem


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("copied", [False, True])
def test_the_distance_from_an_earlier_result_may_be_zero(autocast, copied):
    x, weight = torch.randn(64, 32), torch.randn(32, 32)
    expected = x @ weight

    def distance():
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            return x @ weight - (expected.clone() if copied else expected)

    (finding,) = traced_call(distance).findings
    assert (finding.kind, finding.severity) == ("cancellation", "note") and "may be zero" in finding.problem


def test_a_stored_operand_excuses_nothing_that_its_rounding_cannot_explain():
    large, small = torch.randn(64) + 1e8, torch.randn(64)
    assert only(traced_call(lambda: (large + small) - large), "cancellation").site.op == "aten.sub"
    prediction, target = torch.randn(64) + 1000, torch.randn(64) + 1000
    kinds = [finding.kind for finding in alarms(traced_call(lambda: prediction.bfloat16() - target))]
    assert "cancellation" in kinds


def test_a_watched_true_zero_does_not_set_the_accuracy_of_the_run():
    x = torch.randn(64, 32)
    with precaudit.trace(quiet=True) as run:
        precaudit.watch("p", p := x.softmax(1))
        precaudit.watch("residual", p.sum(1) - 1)
    assert "The error in residual dwarfs the true value, which is normal only if that is zero" in said(run)
    assert "The other results are accurate to " in said(run) and "%" not in said(run)


@pytest.mark.parametrize(("weight", "mentioned"), [(1e-3, False), (1e7, True)])
def test_a_jump_of_the_error_is_mentioned_only_if_a_result_feels_it(weight, mentioned):
    assert ("The error jumps most" in said(solved([2], weight))) == mentioned


def test_a_comparison_says_that_a_result_may_be_truly_zero():
    x = torch.randn(64, 32)
    a, b = (
        traced_call(lambda: x.softmax(1).sum(1) - 1),
        traced_call(lambda: x.log_softmax(1).exp().sum(1) - 1),
    )
    assert "dwarf its true value, which is normal only if that is zero" in said(precaudit.compare(a, b))

"""One op is named only where that is shown, and a cause only on its evidence."""

import linecache

import pytest
import torch
import torch.nn.functional as F
from common import data, net, traced_call, traced_fit
from compare_kit import Apply
from torch import nn

from precaudit import compare

X = data()[0]


def between(first, second, x=X):
    return compare(traced_call(lambda: first(x)), traced_call(lambda: second(x)))


def lines(diff):
    return "".join(linecache.getline(site.file, site.line) for site in diff.suspects)


def test_an_op_with_nothing_else_between_agreement_and_disagreement_is_certain():
    diff = compare(*(traced_fit(net(act=act), data()) for act in (nn.Tanh(), Apply(lambda x: x.tanh() * 2))))
    assert diff.suspects == (diff.origin,) and (diff.origin.op, diff.origin.module) == ("aten.mul", "act")
    assert "somewhere" not in str(diff)


def test_an_op_that_both_runs_execute_on_agreeing_inputs_is_certain():
    def normalised(eps):
        return lambda x: (x / (x.square().mean(1, keepdim=True) + eps).sqrt()).tanh()

    diff = between(normalised(1e-5), normalised(1e-3))
    assert diff.suspects == (diff.origin,) and diff.origin.op == "aten.add"
    assert diff.cause == "different_arguments"


@pytest.mark.parametrize("swapped", [False, True])
def test_a_harmless_rewrite_does_not_take_the_blame_for_a_later_bug(swapped):
    def plain(x):
        weights = (x + 1).exp()
        return weights / weights.sum(1, keepdim=True)

    def shifted(x):
        weights = (x + 2).exp()  # a softmax ignores the shift
        total = weights.mean(1, keepdim=True)
        return weights / total

    diff = between(shifted, plain) if swapped else between(plain, shifted)
    assert (diff.verdict, diff.cause) == ("different_math", None)
    assert diff.suspects[0] == diff.origin and "total = " in lines(diff)
    assert "somewhere in these lines" in str(diff)


def test_what_lies_before_a_value_that_both_runs_have_is_cleared():
    def plain(x):
        return F.softplus(x).sin().cos()

    def written_out(x):
        harmless = x.exp().log1p()
        return harmless.tanh().sigmoid()

    diff = between(plain, written_out)
    assert {site.op for site in diff.suspects} == {"aten.sin", "aten.cos", "aten.tanh", "aten.sigmoid"}


def test_a_sample_that_agrees_clears_no_op():
    x = torch.rand(512, 512, generator=torch.Generator().manual_seed(0))

    x[100, 200] = 50.0  # the only element that the clamp changes
    diff = between(lambda x: (x * 2).sum(1), lambda x: (x * 2).clamp(max=10).sum(1), x)
    assert diff.verdict == "different_math" and "aten.clamp" in [site.op for site in diff.suspects]


def test_a_difference_that_python_carries_into_an_argument_is_followed_back():
    def scaled(statistic):
        return lambda x: x * (statistic(x.abs()).item() + 1)

    diff = between(scaled(torch.mean), scaled(torch.median), X.double())
    assert diff.verdict == "different_math"
    assert {"aten.mean", "aten.median"} <= {site.op for site in diff.suspects}


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.text, self.body = nn.Linear(8, 4), nn.Conv2d(4, 4, 1)

    def forward(self, latents, text):
        return self.body(latents + self.text(text).mean(1)[..., None, None]).tanh()


@pytest.mark.parametrize("update", [lambda x, out, size: x - size * out, lambda x, out, size: out * size])
def test_a_diffusion_loop_has_no_cache(update):
    model = Denoiser()
    start, text = torch.randn(2, 4, 3, 3), torch.randn(2, 5, 8)

    @torch.no_grad()
    def sample(size):
        latents = start
        for _ in range(3):
            latents = update(latents, model(latents, text), size)
        return latents

    diff = compare(traced_call(lambda: sample(0.1), model), traced_call(lambda: sample(0.2), model))
    assert (diff.verdict, diff.cause) == ("different_math", "different_arguments")
    assert diff.origin.op == "aten.mul"

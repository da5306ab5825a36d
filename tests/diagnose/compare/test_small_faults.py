"""Faults whose error is no larger than narrow arithmetic's. None may be called rounding."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from common import traced_call
from torch.utils._python_dispatch import TorchDispatchMode

import precaudit

aten = torch.ops.aten


class Replacing(TorchDispatchMode):
    """It lies beneath the trace, in the place of one op's kernel for elements of that size."""

    def __init__(self, op, kernel, itemsize=2):
        super().__init__()
        self.op, self.kernel, self.itemsize = op, kernel, itemsize

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_replaced = func is self.op and args[0].element_size() == self.itemsize
        return (self.kernel if is_replaced else func)(*args, **(kwargs or {}))


def against_the_sound_kernel(function, op, kernel, itemsize=2):
    sound = traced_call(function)
    with Replacing(op, kernel, itemsize):
        return precaudit.compare(sound, traced_call(function))


def test_a_product_that_drops_one_of_a_thousand_terms():
    a, b = torch.randn(32, 1024).bfloat16(), torch.randn(1024, 32).bfloat16()
    diff = against_the_sound_kernel(lambda: a @ b, aten.mm.default, lambda a, b: a[:, 1:] @ b[1:])
    assert diff.verdict in ("undetermined", "different_math")


def test_a_scan_that_is_exclusive():
    x = torch.rand(4, 512).bfloat16()
    diff = against_the_sound_kernel(
        lambda: x.cumsum(1), aten.cumsum.default, lambda x, dim: F.pad(x.cumsum(dim), (1, -1))
    )
    assert diff.verdict in ("undetermined", "different_math")


def test_an_update_that_writes_nothing():
    """So does the CPU's fused SGD in torch 2.13, for 16-bit weights."""
    weights, gradient = torch.randn(2, 256).bfloat16()
    diff = against_the_sound_kernel(
        lambda: weights.clone().add_(gradient, alpha=-0.005), aten.add_.Tensor, lambda x, *_, **__: x
    )
    assert diff.cause == "wrong_kernel"


LEAKS = {
    "one element": lambda x: x.clamp_min(0).index_put_((x == x.min(),), torch.tensor(0.2)),
    "all of them": lambda x: torch.where(x > 0, x, torch.randn_like(x) * 1e-3),
}


@pytest.mark.parametrize("leak", LEAKS)
def test_an_error_where_there_is_nothing_to_round(leak):
    x = torch.randn(64, 64)
    diff = against_the_sound_kernel(x.relu, aten.relu.default, LEAKS[leak], itemsize=4)
    assert (diff.cause, diff.origin.op) == ("wrong_kernel", "aten.relu")


def test_equal_faults_that_strike_other_rows_of_the_batch_do_not_cancel():
    torch.manual_seed(0)
    model, x, runs = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU()), torch.randn(64, 8), []
    torch.nn.init.constant_(model[0].bias[5], -100)  # so that the true value is zero in every row

    def off_in_one_element(hidden):
        out = hidden.clamp_min(0)
        out[3, 5] = 1
        return out

    for rows in (x, x.flip(0)):
        with Replacing(aten.relu.default, off_in_one_element, 4), precaudit.trace(model, quiet=True) as run:
            model.zero_grad()
            model(rows).square().sum().backward()
        runs.append(run)
    assert precaudit.compare(*runs).cause == "wrong_kernel"


@torch.library.custom_op("small_faults::short_norm", mutates_args=())
def short_norm(x: torch.Tensor) -> torch.Tensor:
    values = x.numpy()
    return torch.from_numpy(values / np.sqrt(np.square(values[:, :-1]).mean(1, keepdims=True)))


@precaudit.register_rule(short_norm)
def norm(x):
    return x / x.square().mean(1, keepdim=True).sqrt()


@pytest.mark.parametrize("shape", [(16, 256), (512, 1024)])
def test_a_norm_whose_mean_leaves_out_one_element(shape):
    x = torch.randn(shape)
    diff = precaudit.compare(traced_call(lambda: norm(x)), traced_call(lambda: short_norm(x)))
    assert diff.verdict in ("undetermined", "different_math")

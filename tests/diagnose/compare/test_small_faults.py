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
    """It lies beneath the trace, in the place of one op's 16-bit kernel."""

    def __init__(self, op, kernel):
        super().__init__()
        self.op, self.kernel = op, kernel

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_replaced = func is self.op and args[0].element_size() == 2
        return (self.kernel if is_replaced else func)(*args, **(kwargs or {}))


def against_the_sound_kernel(function, op, kernel):
    sound = traced_call(function)
    with Replacing(op, kernel):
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

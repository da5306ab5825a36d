"""Triton kernels in Triton's interpreter. `make test-kernels` runs this folder."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from common import data, net, traced_call, traced_fit
from compare_kit import ROUNDING, Apply
from triton.tools.tensor_descriptor import TensorDescriptor

import precaudit
from precaudit import compare

HEALTHY = ("identical", *ROUNDING)


def softmax_kernel():
    @triton.jit
    def row_softmax(x, out, columns, PADDING: tl.constexpr, BLOCK: tl.constexpr):
        offsets = tl.program_id(0) * columns + tl.arange(0, BLOCK)
        inside = tl.arange(0, BLOCK) < columns
        row = tl.load(x + offsets, mask=inside, other=PADDING)
        exponentials = tl.exp(row - tl.max(row, 0))
        tl.store(out + offsets, exponentials / tl.sum(exponentials, 0), mask=inside)

    return row_softmax


def launch(kernel, x, padding):
    out = torch.empty_like(x)
    kernel[(len(x),)](x, out, x.shape[1], PADDING=padding, BLOCK=64, num_warps=2)
    return out


@pytest.mark.parametrize(("padding", "right"), [(-1e30, True), (0.0, False)])
def test_a_launch(padding, right):
    kernel, x = softmax_kernel(), data(8)[0]
    precaudit.register_rule(kernel)(lambda x, out, columns, **_: out.copy_(x.softmax(1)))
    with precaudit.trace(quiet=True) as run:
        y = precaudit.watch("out", launch(kernel, x / 3, padding))
    diff = compare(traced_call(lambda: (x / 3).softmax(1)), run)
    assert torch.equal(y, launch(kernel, x / 3, padding)) and not run.unaudited
    if right:
        assert diff.verdict in HEALTHY and not run.findings
    else:
        assert (diff.cause, diff.origin.op) == ("wrong_kernel", "triton.row_softmax")
        assert diff.origin.line == launch.__code__.co_firstlineno + 2


@pytest.mark.parametrize("shift", [12, 14, 16])
def test_a_cancellation_that_both_runs_have_is_not_held_against_the_kernel(shift):
    @triton.jit
    def softplus(x, out, BLOCK: tl.constexpr):
        offsets = tl.arange(0, BLOCK)
        tl.store(out + offsets, tl.log(1 + tl.exp(tl.load(x + offsets))))

    def fused():
        softplus[(1,)](x, out := torch.empty_like(x), BLOCK=128)
        return out

    x = torch.randn(128, generator=torch.Generator().manual_seed(0)) - shift
    kernel = traced_call(fused)
    assert compare(traced_call(lambda: (1 + x.exp()).log()), kernel).verdict == "undetermined"
    assert [finding.kind for finding in kernel.findings] == ["inaccurate_op"]  # and no format is blamed


def test_a_launch_without_a_reference_is_held_against_its_twin():
    x = data(8)[0]
    run = traced_call(lambda: launch(softmax_kernel(), x / 3, 0.0))
    assert compare(traced_call(lambda: (x / 3).softmax(1)), run).verdict == "different_math"


@pytest.mark.parametrize(("padding", "verdicts"), [(-1e30, HEALTHY), (0.0, ("different_math",))])
def test_inside_an_autograd_function(padding, verdicts):
    kernel = softmax_kernel()

    class Softmax(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := launch(kernel, x, padding))
            return y

        @staticmethod
        def backward(ctx, grad):
            (y,) = ctx.saved_tensors
            return y * (grad - (grad * y).sum(1, keepdim=True))

    def plain(x):
        return F.softmax(x, 1)

    precaudit.register_rule(Softmax)(plain)
    run = traced_fit(net(act=Apply(Softmax.apply)), data(8), steps=2)
    assert compare(traced_fit(net(act=Apply(plain)), data(8), steps=2), run).verdict in verdicts
    assert not run.unaudited


@pytest.mark.parametrize("factor", [2.0, 3.0])
def test_a_launch_that_writes_through_a_descriptor(factor):
    @triton.jit
    def scale(source, target, FACTOR: tl.constexpr):
        target.store([0, 0], source.load([0, 0]) * FACTOR)

    precaudit.register_rule(scale)(lambda source, target, **_: target.base.copy_(source.base * 2))
    x = torch.linspace(1, 2, 256).view(16, 16)
    with precaudit.trace(quiet=True) as run:
        out = torch.empty_like(x)
        scale[(1,)](*(TensorDescriptor.from_tensor(t, [16, 16]) for t in (x / 3, out)), FACTOR=factor)
    assert torch.equal(out, x / 3 * factor) and not run.unaudited
    assert [finding.site.op for finding in run.findings] == ["triton.scale"] * (factor != 2)

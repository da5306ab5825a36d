"""Kernels that work out of sight, held against a reference that the user names."""

import pytest
import torch
import torch.nn.functional as F
from common import data, fit, net, traced_call, traced_fit
from compare_kit import BF16, ROUNDING, Apply
from torch.nn.attention.flex_attention import flex_attention

import precaudit
from precaudit import UsageError, _torch, compare


def silu_kernel(forward=lambda x, s: x * s, backward=lambda x, s: s * (1 + x * (1 - s))):
    """As a C++ extension does, it fills new tensors behind the dispatcher."""

    def filled(like, compute):
        out = torch.empty_like(like)
        with torch._C._DisableTorchDispatch():
            out.copy_(compute())
        return out

    class FastSilu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return filled(x, lambda: forward(x.double(), x.double().sigmoid()))

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return filled(x, lambda: grad * backward(x.double(), x.double().sigmoid()))

    return FastSilu


def applied(kernel):
    """Bound early, as libraries do, where torch lets a trace intercept that."""
    return (lambda *args: kernel.apply(*args)) if _torch.APPLY_IS_NATIVE else kernel.apply


def against_plain(kernel, device="cpu", named=True, **options):
    apply, batch = applied(kernel), [t.to(device) for t in data()]
    if named:
        precaudit.register_rule(kernel)(F.silu)
    run = traced_fit(net(act=Apply(apply)).to(device), batch, **options)
    return compare(traced_fit(net(act=Apply(F.silu)).to(device), batch, **options), run), run


@pytest.mark.parametrize("dtype", [None, BF16], ids=["fp32", "autocast"])
def test_a_right_kernel_is_rounding(dtype, device):
    diff, run = against_plain(silu_kernel(), device, dtype=dtype, steps=2)
    assert diff.verdict in ("identical", *ROUNDING) and not run.unaudited
    assert not [finding for finding in run.findings if finding.kind == "inaccurate_op"]


def test_an_apply_that_was_bound_before_the_trace_is_checked_or_listed():
    kernel = silu_kernel(forward=lambda x, s: x * s * 1.1)
    apply, before = kernel.apply, dict(vars(kernel))
    precaudit.register_rule(kernel)(F.silu)
    run = traced_call(lambda: apply(data()[0]))
    if _torch.APPLY_IS_NATIVE:
        assert "call FastSilu.apply(...) itself" in run.unaudited[0].reason
    else:
        assert [finding.kind for finding in run.findings] == ["inaccurate_op"]
    assert dict(vars(kernel)) == before


def test_without_a_reference_it_asks_for_one():
    diff, run = against_plain(silu_kernel(), named=False)
    assert diff.verdict == "undetermined" and "register_rule" in run.unaudited[0].reason


@pytest.mark.parametrize(
    ("fault", "phase", "dtype"),
    [
        ({"forward": lambda x, s: x * (1.001 * x).sigmoid()}, "forward", None),
        ({"backward": lambda x, s: s}, "backward", None),
        ({"backward": lambda x, s: s}, "backward", BF16),
        ({"forward": lambda x, s: (x * s).index_fill(1, torch.tensor([47]), 0)}, "forward", BF16),
    ],
    ids=["a constant", "a missing term", "the same in bf16", "a masked tail in bf16"],
)
def test_a_wrong_kernel_is_found(fault, phase, dtype):
    diff, run = against_plain(silu_kernel(**fault), dtype=dtype)
    assert (diff.verdict, diff.cause) == ("different_math", "wrong_kernel")
    assert (diff.origin.op, diff.origin.module, diff.origin.phase) == ("autograd.FastSilu", "act", phase)
    assert "inaccurate_op" in [finding.kind for finding in run.findings]


def test_narrow_arithmetic_inside_is_not_called_a_fault():
    diff, _ = against_plain(silu_kernel(forward=lambda x, s: x.half() * s.half()))
    assert diff.verdict == "reduced_precision" and "arithmetic in fp16" in diff.findings[0].message
    assert [(finding.kind, finding.severity) for finding in diff.findings] == [
        ("hidden_precision", "warning")
    ]


def test_the_reference_changes_no_bit():
    def greedy(x):
        torch.rand(3)
        return F.silu(x.mul_(1.0).clone())

    kernel = silu_kernel()
    precaudit.register_rule(kernel)(greedy)
    states = []
    for train in (fit, traced_fit):
        model = net(act=Apply(applied(kernel)), dropout=0.5)
        train(model, data(), steps=2)
        states.append(model.state_dict().values())
    assert all(map(torch.equal, *states))


@pytest.mark.parametrize(
    ("reference", "said"),
    [(lambda x: 1 / 0, "ZeroDivisionError"), (lambda x: x.t(), "shape"), (lambda x: (x, x), "2")],
)
def test_a_broken_reference_is_listed(reference, said):
    kernel = silu_kernel()
    precaudit.register_rule(kernel)(reference)
    diff, run = against_plain(kernel, named=False)
    assert diff.verdict == "undetermined" and said in run.unaudited[0].reason


def test_misuse():
    kernel = silu_kernel()
    with pytest.raises(UsageError, match="subclass of autograd"):
        precaudit.register_rule(kernel.apply)
    with pytest.raises(UsageError, match="takes no scale"):
        precaudit.register_rule(kernel, scale=abs)
    precaudit.register_rule(kernel)(F.silu)
    with pytest.raises(UsageError, match="already has a rule"):
        precaudit.register_rule(kernel)(F.silu)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("slope", "verdicts"), [(7, ("identical", *ROUNDING)), (8, ("different_math",))])
def test_flex_attention_needs_no_reference(slope, verdicts):
    q, k, v = torch.randn(3, 1, 2, 8, 16).unbind()
    positions = torch.arange(8)

    def flex():
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + (i - j) / slope)

    plain = traced_call(lambda: F.scaled_dot_product_attention(q, k, v, (positions[:, None] - positions) / 7))
    with precaudit.trace(quiet=True) as run:
        out = precaudit.watch("out", flex())
    assert torch.equal(out, flex()) and not run.unaudited and compare(plain, run).verdict in verdicts


def function(forward, backward, reference):
    kind = type(
        "Kernel",
        (torch.autograd.Function,),
        {"forward": staticmethod(forward), "backward": staticmethod(backward)},
    )
    precaudit.register_rule(kind)(reference)
    return kind


def kinds(run):
    return [(finding.kind, finding.site.op) for finding in run.findings]


@pytest.mark.parametrize("mask", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_a_mask_hides_no_fault(mask):
    def scores(x, scale=0.5):
        return (x * scale).masked_fill(x < 0, mask)

    kernel, x = function(lambda ctx, x: scores(x, 0.6), None, scores), data()[0]
    diff = compare(traced_call(lambda: scores(x).softmax(1)), traced_call(lambda: kernel.apply(x).softmax(1)))
    assert diff.cause == "wrong_kernel"


@pytest.mark.parametrize(
    ("backward", "found"),
    [
        (lambda g, x, w: (g * w, g * x), False),
        (lambda g, x, w: (g * w, 2 * g * x), True),
        (lambda g, x, w: (g * w, None), True),
    ],
    ids=["a surplus gradient", "that, and a wrong one", "a missing one"],
)
def test_gradients_that_no_input_needs_and_missing_ones(backward, found):
    x, w = data()[0], data(seed=4)[0].requires_grad_()
    kernel = function(lambda ctx, x, w: x * w, lambda ctx, g: backward(g, x, w), torch.mul)
    with precaudit.trace(quiet=True) as run:
        kernel.apply(x, w).square().sum().backward()
    assert not run.unaudited and kinds(run) == [("inaccurate_op", "autograd.Kernel")] * found


def test_a_kernel_may_work_in_place_where_its_reference_does_not():
    def forward(ctx, x):
        ctx.mark_dirty(x.relu_())
        ctx.save_for_backward(x)
        return x

    kernel = function(forward, lambda ctx, grad: grad * (ctx.saved_tensors[0] > 0), F.relu)
    run = traced_fit(net(act=Apply(applied(kernel))), data())
    assert not kinds(run) and compare(traced_fit(net(act=Apply(F.relu)), data()), run).verdict == "identical"


def test_the_kernel_runs_once_whatever_its_error():
    calls = []
    kernel = function(lambda ctx, x: calls.append(1) or x.bfloat16().sin().float(), None, torch.sin)
    run = traced_call(lambda: kernel.apply(data()[0]))
    assert calls == [1] and kinds(run) == [("hidden_precision", "autograd.Kernel")]
    assert "bf16" in run.findings[0].message


def test_another_formula_is_a_fault_though_it_is_close():
    kernel = function(lambda ctx, x: F.gelu(x, approximate="tanh"), None, F.gelu)
    assert kinds(traced_call(lambda: kernel.apply(data()[0]))) == [("inaccurate_op", "autograd.Kernel")]

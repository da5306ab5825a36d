"""Faults whose error is no larger than narrow arithmetic's. None may be called rounding."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from common import traced_call
from compare_kit import ROUNDING
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import precaudit
from precaudit.rules.call import tensors_in

aten = torch.ops.aten


class Replacing(TorchDispatchMode):
    """It lies beneath the trace, in the place of one op's kernel for elements of that size."""

    def __init__(self, op, kernel, itemsize=2):
        super().__init__()
        self.op, self.kernel, self.itemsize = op, kernel, itemsize

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_replaced = func is self.op and tensors_in(args[0])[0].element_size() == self.itemsize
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


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    ("dtype", "rate", "weight", "slope"),
    [(torch.bfloat16, 3e-4, 1, 1), (torch.half, 1e-6, 0, 1e3), (torch.half, 1e-8, 0, 1e3)],
    ids=["most steps are lost", "the rate is subnormal", "the rate underflows"],
)
def test_a_rounded_learning_rate_is_no_fault(dtype, rate, weight, slope, foreach):
    torch.manual_seed(0)
    start, gradient = (torch.randn(2, 1 << 20) * torch.tensor([[weight], [slope]])).to(dtype)

    def run(dtype):
        weights = nn.Parameter(start.to(dtype, copy=True))
        weights.grad = gradient.to(dtype)
        with precaudit.trace(nn.ParameterList([weights]), exhaustive=True, quiet=True) as traced:
            torch.optim.SGD([weights], rate, foreach=foreach).step()
        return traced

    narrow = run(dtype)
    assert precaudit.compare(run(torch.float32), narrow).verdict == "reduced_precision"
    said = [str(finding) for finding in narrow.findings if finding.kind == "inaccurate_op"]
    assert ["rounds its scalar" in text for text in said] == [True] * (dtype is torch.half)


def test_a_rounded_learning_rate_outside_the_sample(device):
    weights, gradient = torch.randn(2, 1000, 1000, device=device).half() / 100
    gradient[17, 5:40] = 1e4

    def run(dtype):
        x, y = weights.to(dtype), gradient.to(dtype)
        return traced_call(lambda: x.clone().add_(y, alpha=-1e-7))

    diff = precaudit.check_runs(lambda: run(torch.float32), lambda: run(torch.half))
    assert diff.verdict == "reduced_precision"


def stepped(rate, dtype=torch.float32, scale=1.0, optimizer=torch.optim.SGD, **options):
    torch.manual_seed(0)
    model = nn.Linear(64, 64).half().to(dtype)
    nn.init.zeros_(model.bias)
    x = torch.randn(8, 64).half().to(dtype)
    with precaudit.trace(model, quiet=True) as traced:
        (model(x).float().square().mean() * scale).backward()
        optimizer(model.parameters(), rate, **options).step()
    return traced


@pytest.mark.parametrize(
    ("dtype", "rate"), [(torch.float32, 1e-5), (torch.float32, 1e-11), (torch.half, 1e-7)], ids=str
)
def test_a_step_in_the_wrong_direction(dtype, rate):
    """At the first rate its error looks like bf16's noise, and at the others only the bias shows it."""
    with Replacing(aten.add_.Tensor, lambda x, y, alpha: x.sub_(y, alpha=alpha), dtype.itemsize):
        faulty = stepped(rate, dtype, scale=100)
    diff = precaudit.compare(stepped(rate, scale=100), faulty)
    assert (diff.cause, diff.origin.op) == ("wrong_kernel", "aten.add_")


def test_a_state_that_is_rounded_correctly_is_not_inaccurate():
    kinds = {
        found.kind for found in stepped(1e-3, torch.half, 1, torch.optim.Adam, eps=1e-4, fused=True).findings
    }
    assert "underflow" in kinds and "inaccurate_op" not in kinds


def skipping_every_second(weights, before):
    weights.view(-1)[1::2] = before.view(-1)[1::2]


def stepping_twice(weights, before):
    weights += weights - before


@pytest.mark.parametrize("spoil", [skipping_every_second, stepping_twice])
@pytest.mark.parametrize(("dtype", "rate"), [(torch.bfloat16, 1e-3), (torch.half, 1e-4)], ids=str)
def test_a_fused_step_of_a_few_ulps(dtype, rate, spoil, device):
    def kernel(weights, *args, **kwargs):
        before = weights[0].clone()
        aten._fused_adamw_.default(weights, *args, **kwargs)
        spoil(weights[0], before)

    def run():
        torch.manual_seed(0)
        weights = nn.Parameter(torch.randn(32, 64).div(16).to(device, dtype))
        weights.grad = torch.randn(32, 64).to(device, dtype)
        with precaudit.trace(nn.ParameterList([weights]), quiet=True) as traced:
            torch.optim.AdamW([weights], rate, fused=True).step()
        return traced

    sound = run()
    with Replacing(aten._fused_adamw_.default, kernel):
        faulty = run()
    assert precaudit.compare(sound, faulty).cause == "wrong_kernel"
    assert [found.kind for found in faulty.findings if found.site.op == "aten._fused_adamw_"] == [
        "inaccurate_op"
    ]
    assert "inaccurate_op" not in [found.kind for found in sound.findings]


def test_squares_that_overflow_inside_a_fused_step():
    def run(fused):
        torch.manual_seed(0)
        weights = nn.Parameter(torch.randn(100).div(50).bfloat16())
        weights.grad = torch.randn(100).mul(1e20).bfloat16()
        optimizer = torch.optim.Adagrad([weights], fused=fused)
        with precaudit.trace(nn.ParameterList([weights]), quiet=True) as traced:
            optimizer.step()
        return traced

    fused = run(True)
    assert precaudit.compare(run(False), fused).verdict != "different_math"
    assert "overflow" in [found.kind for found in fused.findings]


def with_and_without_subnormals(run):
    kept = run()
    torch.set_flush_denormal(True)
    try:
        return kept, run()
    finally:
        torch.set_flush_denormal(False)


def test_flushed_subnormals_are_no_fault():
    x = torch.randn(64, 64) * 1e-19
    diff = precaudit.compare(*with_and_without_subnormals(lambda: traced_call(lambda: x @ x.T)))
    assert diff.verdict in ROUNDING


def test_subnormal_weights_start_the_shadows_alike():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(16, 32, bias=False), nn.ReLU(), nn.Linear(32, 4)), torch.randn(8, 16)
    model[0].weight.data[3] *= 1e-39

    def run():
        model.zero_grad()
        with precaudit.trace(model, quiet=True) as traced:
            model(x).square().mean().backward()
        return traced

    assert precaudit.compare(*with_and_without_subnormals(run)).verdict in ROUNDING


@pytest.mark.parametrize("scale", [1e-16, 1e-32], ids=["the square", "the step"])
def test_what_underflows_inside_adam_is_no_fault(scale):
    runs = with_and_without_subnormals(lambda: stepped(1e-3, scale=scale, optimizer=torch.optim.Adam))
    diff = precaudit.compare(*runs)
    assert diff.verdict != "different_math"
    assert not any("Suspect the kernel" in str(finding) for finding in diff.findings)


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


def with_last_row_unwritten(op):
    def kernel(*args):
        out = op(*args)
        out[-1] = 0
        return out

    return kernel


ROWS = torch.arange(0, 256, 32)
MOVES = {
    "a large result": (aten.flip.default, lambda x: x.flip(1)),
    "a small result": (aten.index_select.default, lambda x: x.index_select(0, ROWS)),
    "a small input": (aten.repeat.default, lambda x: x[:4].tanh().repeat(64, 1)),
}


@pytest.mark.parametrize("move", MOVES)
def test_a_kernel_that_only_moves_data(move):
    (op, function), x = MOVES[move], torch.randn(256, 64)
    diff = against_the_sound_kernel(lambda: function(x / 3), op, with_last_row_unwritten(op), itemsize=4)
    assert (diff.cause, diff.origin.op) == ("wrong_kernel", str(op.overloadpacket))


@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo(torch.float32).min])
def test_a_mask_excuses_no_nan(fill):
    def with_a_nan(*args):
        return aten._softmax.default(*args).index_fill_(0, torch.tensor(3), torch.nan)

    x, hidden = torch.randn(16, 16), torch.ones(16, 16, dtype=torch.bool).triu(1)
    diff = against_the_sound_kernel(
        lambda: x.masked_fill(hidden, fill).softmax(1), aten._softmax.default, with_a_nan, itemsize=4
    )
    assert (diff.verdict, diff.origin.op) == ("undetermined", "aten._softmax")


@pytest.mark.parametrize("rows", [16, 4096], ids=["measured whole", "sampled"])
@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo(torch.bfloat16).min])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_finite_mask_hides_no_fault(dtype, fill, rows):
    def with_a_row_twice(*args):
        out = aten.masked_fill.Scalar(*args)
        out[-6] = out[-5]
        return out

    x, hidden = torch.randn(rows, 128).to(dtype), torch.arange(128) > 100

    def run(**options):
        return traced_call(lambda: (x / 3).masked_fill(hidden, fill).mul(1).softmax(1), **options)

    def compared(**options):
        sound = run(**options)
        with Replacing(aten.masked_fill.Scalar, with_a_row_twice, dtype.itemsize):
            return precaudit.compare(sound, run(**options))

    diff = compared()
    if diff.verdict == "undetermined":
        assert diff.rerun == "exhaustive" and rows > 16
        diff = compared(exhaustive=True)
    assert (diff.cause, diff.origin.op) == ("wrong_kernel", "aten.masked_fill")


ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
ITS_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default


@pytest.mark.parametrize("fill", [-1e4, -1e9])
def test_masked_queries_hide_no_fault_in_the_others(fill):
    def without_the_last_key(*args, attn_mask, **kwargs):
        mask = attn_mask.clone()
        mask[1, ..., -1] = fill
        return ATTENTION(*args, attn_mask=mask, **kwargs)

    torch.manual_seed(0)
    (q, k, v), mask = torch.randn(3, 2, 2, 32, 32), torch.zeros(2, 1, 32, 32)
    mask[0, :, 16:] = mask[0, ..., 16:] = fill
    diff = against_the_sound_kernel(
        lambda: F.scaled_dot_product_attention(q, k, v, mask)[1], ATTENTION, without_the_last_key, itemsize=4
    )
    assert diff.cause == "wrong_kernel"


@pytest.mark.parametrize("factor", [0, 0.8, 2])
def test_a_wrong_gradient_of_the_keys_in_bf16(factor):
    def kernel(*args, **kwargs):
        of_query, of_key, of_value = ITS_BACKWARD(*args, **kwargs)
        return of_query, of_key * factor, of_value

    q, k, v, seed = torch.randn(4, 1, 2, 256, 128).bfloat16()
    k.requires_grad_()
    diff = against_the_sound_kernel(
        lambda: torch.autograd.grad(F.scaled_dot_product_attention(q, k, v), k, seed)[0], ITS_BACKWARD, kernel
    )
    assert diff.cause == "wrong_kernel"


@pytest.mark.parametrize("kind", ["a sink", "subnormal gradients", "equal queries", "large scores"])
@pytest.mark.parametrize("dtype", [torch.half, torch.bfloat16], ids=str)
def test_sound_attention_is_within_its_bound(dtype, kind):
    torch.manual_seed(0)
    queries, keys, width = {"equal queries": (8192, 64, 32), "subnormal gradients": (2048, 2048, 16)}.get(
        kind, (200, 200, 64)
    )
    (q, seed), (k, v) = torch.randn(2, 1, 1, queries, width), torch.randn(2, 1, 1, keys, width)
    if kind == "a sink":  # which leaves the other keys with weights that are subnormal in fp16
        q, k[..., 0, :], v[..., 0, :] = q + 1, 2, 0.01
    elif kind == "subnormal gradients":
        seed = seed * 1e-5
    elif kind == "equal queries":
        q[:], seed[:] = q[..., :1, :].clone(), seed[..., :1, :].clone()
    else:
        q, k = q * 30, k * 10 + 100
    inputs = [tensor.to(dtype).requires_grad_() for tensor in (q, k, v)]
    with precaudit.trace(own_only=True, exhaustive=True, quiet=True) as run:
        F.scaled_dot_product_attention(*inputs).backward(seed.to(dtype))
    bounds = [op.bound for op in run.ops if "attention" in op.site.op]
    assert len(bounds) == 5 and max(bound.worst_case for bound in bounds) <= 1


def test_grouped_heads_add_up_in_16_bits_on_the_cpu():
    torch.manual_seed(0)
    q, (k, v) = torch.randn(1, 32, 190, 8).bfloat16() / 8, torch.randn(2, 1, 1, 190, 8).bfloat16()
    v.requires_grad_()
    with precaudit.trace(own_only=True, quiet=True) as run:
        F.scaled_dot_product_attention(q, k, v, enable_gqa=True).sum().backward()
    (bound,) = (op.bound for op in run.ops if op.output == "grad_value")
    assert bound.worst_case <= 1


def test_a_product_may_flush_a_subnormal_operand():
    weights, values = torch.tensor([[1.0, 0.0], [0.0, 1e-38]]), torch.full((2, 64), 300.0)
    values[0] = torch.randn(64)

    def flushing(a, b):
        return (a * (a > torch.finfo(a.dtype).tiny)) @ b

    with Replacing(aten.mm.default, flushing, itemsize=4):
        (product,) = traced_call(lambda: weights @ values).ops
    assert product.own.max_abs > 1e-36 and product.bound.worst_case <= 1


def test_a_sharp_softmax_in_the_fast_path_under_tf32():
    torch.manual_seed(0)
    x, layer = torch.randn(4, 50, 64) * 30, nn.MultiheadAttention(64, 4, batch_first=True).eval()

    def run(mode):
        with torch.no_grad(), precaudit.trace(layer, quiet=True) as traced, precaudit.precision(mode):
            layer(x, x, x, need_weights=False)
        return traced

    narrow = run("tf32")
    assert "aten._native_multi_head_attention" in [op.site.op for op in narrow.ops]
    assert precaudit.compare(run("fp32"), narrow).verdict != "different_math"


@pytest.mark.parametrize("weights", ["random", "equal"])
def test_equal_terms_that_drift_in_a_16_bit_sum_are_no_fault(weights):
    """Behind a mean, the CPU's LayerNorm adds one gradient to its bias's over and over."""
    torch.manual_seed(0)
    x, weight = torch.randn(197, 128).half(), torch.randn(128).half() if weights == "random" else 1

    def run(dtype):
        norm = nn.LayerNorm(128, dtype=dtype)
        with precaudit.trace(norm, quiet=True) as traced:
            (norm(x.to(dtype)).mean(0) * weight).sum().backward()
        return traced

    assert precaudit.compare(run(torch.float32), run(torch.half)).verdict != "different_math"


def test_a_pixel_whose_gradient_stops_growing_in_bf16():
    """Most of the grid lies outside, so hundreds of ones are added to each corner."""
    torch.manual_seed(0)
    volume, grid = torch.randn(2, 3, 12, 12, 12).bfloat16(), (torch.rand(2, 24, 24, 24, 3) * 8 - 4).bfloat16()

    def gradient(dtype):
        x = volume.to(dtype, copy=True).requires_grad_()
        sampled = F.grid_sample(x, grid.to(dtype), "nearest", "border", align_corners=False)
        return torch.autograd.grad(sampled.sum(), x)[0]

    wide, narrow = (traced_call(partial(gradient, dtype)) for dtype in (torch.float32, torch.bfloat16))
    assert precaudit.compare(wide, narrow).verdict in ("undetermined", "reduced_precision")


def test_unwritten_channels_are_no_drift_of_a_sum():
    def leaving_some_out(grad, *args):
        gradients = aten.convolution_backward.default(grad, *args)
        exact = grad.double().sum((0, 2, 3)).bfloat16()
        return *gradients[:2], F.pad(exact[:-4], (0, 4))

    torch.manual_seed(0)
    conv, x = torch.nn.Conv2d(4, 32, 3, padding=1).bfloat16(), torch.randn(8, 4, 32, 32).bfloat16()
    seed = torch.randn(8, 32, 32, 32).bfloat16()
    diff = against_the_sound_kernel(
        lambda: torch.autograd.grad(conv(x), conv.bias, seed)[0],
        aten.convolution_backward.default,
        leaving_some_out,
    )
    assert diff.verdict in ("undetermined", "different_math")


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

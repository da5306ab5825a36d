"""Where a shadow could go wrong: aliases, decisions, draws, escapes, foreign writes and odd tensors."""

import copy
import ctypes

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from kit import data, gap
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import precaudit
from precaudit.records.graph import Role


def shadowed(function, *inputs):
    with precaudit.trace(quiet=True) as run:
        real = function(*inputs)
        shadow = run.shadow(real)
    return run, real, shadow


def check(function, *inputs):
    """No bit changes, nothing is unaudited, and the shadow is the fp64 run."""
    run, real, shadow = shadowed(function, *(t.clone() for t in inputs))
    torch.testing.assert_close(real, function(*(t.clone() for t in inputs)), rtol=0, atol=0, equal_nan=True)
    wide = [t.double() if t.is_floating_point() else t.clone() for t in inputs]
    torch.testing.assert_close(shadow, function(*wide), rtol=1e-12, atol=1e-14, equal_nan=True)
    assert not run.unaudited
    return run


def reasons(run):
    return " ".join(gap.reason for gap in run.unaudited)


def overlapping(tensor):
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def fitted(b, a):
    """A copy of some of `b`, in the shape of `a`."""
    return b.flatten()[torch.arange(a.numel()) % b.numel()].view(a.shape)


VIEWS = {
    "transpose": lambda a, b: a.transpose(0, -1),
    "odd": lambda a, b: a[..., 1::2] if a.shape[-1] > 1 else a,
    "tail": lambda a, b: a[len(a) // 2 :],
    "row": lambda a, b: a[-1] if a.dim() > 1 else a,
    "flatten": lambda a, b: a.flatten(),
    "expand": lambda a, b: a.expand(2, *a.shape) if a.dim() < 3 else a,
    "diagonal": lambda a, b: a.diagonal() if a.dim() > 1 else a,
    "detach": lambda a, b: a.detach(),
}
COPIES = {
    "clone": lambda a, b: a.clone(),
    "contiguous": lambda a, b: a.contiguous(),
    "sin": lambda a, b: a.sin(),
    "add": lambda a, b: a + fitted(b, a),
    "cat": lambda a, b: torch.cat([a, fitted(b, a)])[: len(a) + 1],
    "where": lambda a, b: torch.where(a > 0.3, a, fitted(b, a)),
    "zeros": lambda a, b: torch.zeros_like(a),
    "empty_copy": lambda a, b: torch.empty_like(a).copy_(fitted(b, a)),
}
WRITES = {
    "mul_": lambda a, b: a.mul_(0.7),
    "add_": lambda a, b: a.add_(fitted(b, a), alpha=0.3),
    "twice_": lambda a, b: a.sub_(a, alpha=0.1),
    "copy_": lambda a, b: a.copy_(fitted(b, a)),
    "fill_": lambda a, b: a.fill_(0.1),
    "zero_": lambda a, b: a.zero_(),
    "out": lambda a, b: torch.mul(a, fitted(b, a).cos(), out=a),
    "out_other": lambda a, b: torch.add(fitted(b, a).to(a.dtype), 0.1, out=a),
    "masked_fill_": lambda a, b: a.masked_fill_(fitted(b, a) < 0.2, 0.3),
    "index_put_": lambda a, b: a.index_put_((torch.tensor([0]),), b.flatten()[-1:].clone().to(a.dtype)),
    "foreach_": lambda a, b: (torch._foreach_mul_([a], 0.9), a)[1],
    "t_": lambda a, b: a.detach().transpose_(0, -1),
}
CASTS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp64": torch.float64}
INSTRUCTIONS = st.tuples(st.sampled_from([*VIEWS, *COPIES, *WRITES, *CASTS]), *[st.integers(0, 5)] * 2)


def execute(program, start, wide):
    pool = [t.to(torch.float64 if wide else t.dtype, copy=True) for t in start]
    for name, i, j in program:
        a, b = pool[-1 - i % len(pool)], pool[-1 - j % len(pool)]
        if name in CASTS:
            pool.append(a.to(torch.float64 if wide else CASTS[name], copy=True))
        elif name not in WRITES or not overlapping(a):
            pool.append((VIEWS | COPIES | WRITES)[name](a, b))
    return pool


@settings(max_examples=150)
@given(st.lists(INSTRUCTIONS, min_size=4, max_size=14), st.sampled_from([(3, 4), (5, 5), (70, 66)]))
def test_random_programs_of_views_writes_and_casts(program, shape):
    rng = torch.Generator().manual_seed(0)
    start = torch.randn(shape, generator=rng), torch.randn(shape, generator=rng).bfloat16()
    with precaudit.trace(quiet=True) as run:
        pool = execute(program, start, False)
        shadows = [run.shadow(t) for t in pool]
    assert not run.unaudited and all(map(torch.equal, pool, execute(program, start, False)))
    torch.testing.assert_close(shadows, execute(program, start, True), rtol=1e-13, atol=1e-14)
    assert all(op.bound.worst_case <= 1 for op in run.ops if op.bound)


def grown(x):
    y = (x / 3).resize_(2 * len(x))
    y[len(x) :] = x / 7
    return y


def swapped(x):
    y = x / 3
    y.data = x / 7
    return y + torch.empty(0, dtype=x.dtype).set_(y.untyped_storage())


def patched_together(x):
    y, order = torch.empty_like(x), x.argsort()
    ctypes.memset(y.untyped_storage().data_ptr(), 255, y.nbytes)  # as recycled memory may be
    y[x > 0] = x[x > 0] / 3
    y[x <= 0] = x[x <= 0] / 7
    return torch.empty_like(y).index_copy_(0, order, torch.empty_like(y).scatter(0, order, y))


def counted(x):
    n = torch.arange(len(x))
    torch.add(n, n, out=n)
    n += x > 0
    return x / 3 * torch.mul(n, 3, out=n)


@pytest.mark.parametrize(
    "function",
    [
        grown,
        swapped,
        counted,
        patched_together,
        lambda x: torch.mul(x / 3, x, out=x.new_empty(0)),
        lambda x: torch.sort(x / 3, out=(x.new_empty(0), torch.empty(0, dtype=torch.long)))[0],
        lambda x: torch.view_as_real(torch.fft.rfft(x / 3).conj() * (1 + 0.1j)),
        lambda x: torch.view_as_complex((x / 3).view(-1, 2)).conj().imag.mul_(0.3),
        lambda x: copy.deepcopy(x / 3),
        lambda x: (x / 3).share_memory_() + 1,
        lambda x: torch.as_tensor(x / 3).pow(torch.arange(len(x)) % 3),
        lambda x: x * x.new_tensor(0.5) + (x / 3)[0],
        lambda x: torch.empty_like(x).fill_((x / 3).sum()),
    ],
)
def test_storage_tricks(function):
    assert not any(op.nonfinite for op in check(function, torch.randn(16)).ops)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.argmax(1),
        lambda x: x.gather(1, x.topk(3).indices),
        lambda x: F.max_pool1d(x[None], 4, return_indices=True)[1],
        lambda x: torch.where(x > 1.01, x, 0.0),
        lambda x: (x * 200).long(),
    ],
)
def test_the_shadow_takes_its_own_decisions(function, device):
    x = 1 + torch.rand(50, 16, device=device) / 50
    run, _, shadow = shadowed(lambda: function(x.bfloat16()))
    assert torch.equal(shadow, function(x.double())) and not run.unaudited
    assert any(node.flips and not node.forced for node in run.record.nodes.values())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 1.01],
        lambda x: x[(x > 1.01).nonzero()[:, 0]],
        lambda x: x.masked_select(x > 1.01),
        lambda x: x.unique(),
        lambda x: x.repeat_interleave((x > 1.01).long()),
        lambda x: x.clone().index_put_((x > 1.01,), x[x > 1.01] * 2),
    ],
)
def test_the_shadow_follows_a_decision_that_sets_a_shape(function, device):
    x = 1 + torch.rand(200, device=device) / 50
    run, real, shadow = shadowed(lambda: function(x.bfloat16()))
    assert shadow.shape == real.shape and gap(real, shadow) < 0.01 and not run.unaudited
    assert any(node.forced for node in run.record.nodes.values())
    assert not any(node.forced for node in check(function, x.round(decimals=1) + 0.002).record.nodes.values())


@pytest.mark.parametrize("leave", [lambda t: t.sum().item(), lambda t: t.tolist(), lambda t: t.numpy()])
def test_a_flip_that_reaches_python_is_recorded_and_voids_nothing(leave):
    x = 1 + torch.rand(200) / 50
    run, _, shadow = shadowed(lambda: (leave(x.bfloat16() > 1.01), x.bfloat16() / 3)[1])
    nodes = run.record.nodes.values()
    assert any(node.role is Role.ESCAPE and node.flips for node in nodes)
    assert (
        torch.equal(shadow, x.double() / 3) and not any(node.forced for node in nodes) and not run.unaudited
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.norm().item(),
        lambda x: x * float(x.sum()) + x.std().tolist(),
        lambda x: x.clamp(max=(x / 3).tolist()[1]),
        lambda x: x * torch.tensor(x.norm().item(), dtype=x.dtype),
        lambda x: torch._foreach_mul([x], [x.norm().item()])[0],
        lambda x: torch.full_like(x, x.norm().item()),
    ],
)
def test_a_number_that_returns_from_python_unchanged_gets_its_shadow_back(function):
    check(function, torch.randn(16))


def test_a_short_number_is_not_taken_for_one_that_escaped():
    x = torch.tensor([0.5004, 3.0])
    _, _, shadow = shadowed(lambda: (x[0].bfloat16().item(), x * 0.5)[1])
    assert torch.equal(shadow, x.double() * 0.5)


@pytest.mark.parametrize(
    "draw",
    [
        torch.rand_like,
        lambda x: torch.randn(x.shape, device=x.device),
        lambda x: torch.empty_like(x).uniform_(-2, 2),
        lambda x: (x / 3).normal_(),
        lambda x: torch.bernoulli(x.sigmoid()),
        lambda x: torch.randperm(len(x), device=x.device),
        lambda x: torch.multinomial(x.softmax(0), len(x)),
    ],
)
def test_a_draw_is_its_own_shadow(draw, device):
    x = torch.randn(64, device=device)
    torch.manual_seed(1)
    run, real, shadow = shadowed(draw, x)
    torch.manual_seed(1)
    assert torch.equal(real, draw(x)) and torch.equal(shadow, real.to(shadow.dtype)) and not run.unaudited
    assert any(node.role is Role.DRAW and node.digest for node in run.record.nodes.values())


@pytest.mark.parametrize("size", [50, 9000])
@pytest.mark.parametrize("dropout", [F.dropout, lambda x, p: torch.native_dropout(x, p, True)[0]])
def test_dropout_keeps_the_real_mask_and_an_exact_scale(dropout, size, device):
    x = torch.randn(size, device=device, requires_grad=True)
    with precaudit.trace(quiet=True) as run:
        y = dropout(x.bfloat16(), 0.3)
        y.sum().backward()
        shadows = run.shadow(y), run.shadow(x.grad)
    gain = (y != 0).double() / 0.7
    assert gap(shadows[0], x.double() * gain) < 1e-15 and gap(shadows[1], gain) < 1e-15 and not run.unaudited
    assert all(op.bound.worst_case <= 1 for op in run.ops if op.bound)


def test_a_draw_from_computed_parameters_is_listed():
    x = torch.randn(8)
    assert "draw depends" in reasons(shadowed(lambda: torch.normal(x / 3, 1.0))[0])


@pytest.mark.parametrize(
    ("function", "in_fp64"),
    [
        (lambda x: F.rms_norm(x * 1e-4, [4]), lambda x: F.rms_norm(x * 1e-4, [4], eps=2.0**-23)),
        (lambda x: (x / 0).nan_to_num(), lambda x: x.sign() * torch.finfo(torch.float32).max),
        (
            lambda x: torch.linalg.pinv(x[:, :1] * x[:1]),
            lambda x: torch.linalg.pinv(x[:, :1] * x[:1], rtol=1e-6),
        ),
    ],
)
def test_defaults_are_those_of_the_real_dtype(function, in_fp64, device):
    x = torch.randn(4, 4, device=device)
    run, _, shadow = shadowed(function, x)
    assert gap(shadow, in_fp64(x.double())) < 1e-13 and max(op.own.rel for op in run.ops) < 1e-5


def through_pointer(y):
    ctypes.c_float.from_address(y.data_ptr() + 4 * (len(y) // 3)).value = 7


def through_storage(y):
    ctypes.memset(y.untyped_storage().data_ptr(), 0, y.nbytes)


@pytest.mark.parametrize("size", [64, 100_000])
@pytest.mark.parametrize(
    "write",
    [
        lambda y: y.numpy().__setitem__(len(y) // 3, 7),
        lambda y: np.asarray(y[5:9]).fill(7),
        lambda y: np.from_dlpack(y).__setitem__(len(y) // 3, 7),
        through_pointer,
        through_storage,
    ],
)
def test_a_foreign_write_is_adopted_and_listed(write, size):
    x = torch.rand(size)
    with precaudit.trace(quiet=True) as run:
        y = x / 3
        write(y)
        shadow = run.shadow(y + 1)
    assert torch.equal(shadow, y.double() + 1) and "behind" in reasons(run)


def test_an_array_that_is_refilled_between_steps_is_read_again():
    array = np.ones(5000, np.float32)
    x = torch.from_numpy(array)
    with precaudit.trace(quiet=True) as run:
        x / 3
        array[1234] = 2
        assert torch.equal(run.shadow(x / 3), x.double() / 3)


def test_an_empty_tensor_that_a_foreign_kernel_filled_is_listed():
    with precaudit.trace(quiet=True) as run:
        y = torch.empty(9000)
        through_storage(y)
        assert not run.shadow(y * 2).any()
    assert "behind" in reasons(run)


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
def test_a_large_cast_that_changes_the_layout(layout, device):
    x = torch.randn(4, 20, 20, 8, device=device).transpose(1, 3)
    run, _, shadow = shadowed(lambda: x.to(torch.bfloat16, memory_format=layout))
    assert torch.equal(shadow, x.double()) and not run.unaudited
    assert run.ops[0].own.sampled and 0.4 < run.ops[0].own.ulp_max <= 0.5


def test_looking_at_an_array_costs_nothing():
    def look(x):
        y = x / 3
        assert y.numpy().sum() and y.data_ptr() and repr(y)
        return y.mul_(0.7) + 1

    check(look, torch.randn(5000))


def test_reading_bits_as_another_dtype_is_listed():
    x = torch.randn(8)
    run, real, shadow = shadowed(lambda: ((x / 3).view(torch.int32) & -8192).view(torch.float32))
    assert torch.equal(shadow, real.double()) and "another dtype" in reasons(run)


def quantized(x):
    return torch.quantize_per_tensor(x, 0.1, 0, torch.qint8).relu().dequantize()


def sparse_gradient(x):
    weight = x.detach().requires_grad_()
    F.embedding(torch.tensor([1, 1, 3]), weight, sparse=True).sum().backward()
    return x.clone().add_(weight.grad, alpha=0.1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.sparse.mm(x.relu().to_sparse(), x),
        lambda x: x.relu().to_sparse_csr() @ x,
        lambda x: torch.sparse_coo_tensor([[0, 1]], x[0, :2] * 3, (4,)).mul_(2).to_dense(),
        lambda x: torch.nested.nested_tensor([x, x[:2]]).relu().to_padded_tensor(0),
        lambda x: x.to_mkldnn().relu().to_dense(),
        quantized,
        sparse_gradient,
    ],
)
def test_tensors_without_a_shadow_pass_and_are_listed(function):
    x = torch.randn(4, 4)
    run, real, shadow = shadowed(lambda: function(x / 3) + 1)
    assert torch.equal(real, function(x / 3) + 1) and gap(real, shadow) < 1e-6 and "no shadow" in reasons(run)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: TwoTensor(x / 3, x / 7).sin().mm(x).b,
        lambda x: torch.nested.as_nested_tensor([x / 3, x[:2]], layout=torch.jagged).sin().values(),
        lambda x: x[:0].mm(x).sum(0) + x[:, :0].mm(x[:0]) + x[:0].softmax(1).sum() + x / 3,
        lambda x: x / 3 + len(x.to("meta").mm(x.to("meta")).sum(0)),
        lambda x: (x.as_subclass(type("Marked", (torch.Tensor,), {})) / 3).as_subclass(torch.Tensor),
        lambda x: (torch.complex(x, x / 3) @ torch.complex(x, x).mH).exp(),
    ],
    ids=["wrapper", "jagged", "empty", "meta", "subclass", "complex"],
)
def test_odd_tensors_are_audited(function):
    check(function, torch.randn(4, 4))


def test_fake_tensors_pass():
    from torch._subclasses import FakeTensorMode

    with precaudit.trace(quiet=True) as run, FakeTensorMode():
        assert nn.Linear(3, 5)(torch.randn(2, 3)).shape == (2, 5)
    assert not run.ops


def test_a_lazy_module_takes_shape_inside_a_trace():
    model, x = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()), data()[0]
    with precaudit.trace(model, quiet=True) as run:
        y = model(x)
        assert 0 < gap(y, run.shadow(y)) < 1e-6
    assert not run.unaudited


@pytest.mark.parametrize("size", [64, 9000])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_is_one_more_format(dtype, size):
    x = torch.randn(size)
    run, _, shadow = shadowed(lambda: x.to(dtype).clone().float())
    assert torch.equal(shadow, x.double()) and not run.unaudited
    assert run.ops[0].effective_format.startswith("fp8") and 0.4 < run.ops[0].own.ulp_max <= 0.5


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e8m0fnu])
def test_an_unknown_format_is_listed(dtype):
    x = torch.rand(8) + 1
    run, real, _ = shadowed(lambda: x.to(dtype).float())
    assert torch.equal(real, x.to(dtype).float()) and "formats" in reasons(run)


def test_a_scaled_fp8_product():
    a, b, scale = torch.randn(16, 32), torch.randn(16, 32).T, torch.tensor(0.5)
    narrow = torch.float8_e4m3fn
    run, _, shadow = shadowed(
        lambda: torch._scaled_mm(a.to(narrow), b.to(narrow), scale, scale, out_dtype=torch.float32)
    )
    assert gap(shadow, a.double() @ b.double() / 4) < 1e-15 and not run.unaudited
    assert run.ops[-1].effective_format == "fp8_e4m3" and run.ops[-1].own.rel < 1e-6


@pytest.mark.parametrize(
    ("function", "what"),
    [
        (lambda x: torch.autograd.grad(x.requires_grad_().prod(), x)[0], "prod"),
        (torch.linalg.svdvals, "svdvals"),
        (torch.linalg.eigvalsh, "eigvalsh"),
        (lambda x: torch.linalg.matrix_norm(x, 2), "matrix_norm"),
        (
            lambda x: F.cross_entropy(x, torch.tensor([0, -100, 1, 2]), x[0].abs(), label_smoothing=0.1),
            "smoothing",
        ),
    ],
)
def test_ops_that_torch_computes_another_way_are_listed(function, what):
    assert what in reasons(shadowed(function, torch.randn(4, 4))[0])


def test_the_gradient_of_max_keeps_the_sign_of_its_zeros():
    def gradient(x):
        return torch.autograd.grad(-x.requires_grad_().max() / 3, x)[0]

    x = torch.randn(8)
    check(gradient, x)
    assert shadowed(gradient, x)[1].signbit().sum() == 1

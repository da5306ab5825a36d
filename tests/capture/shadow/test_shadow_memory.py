"""Shadows follow storages through views, writes and casts, and notice writes that bypass torch."""

import copy
import ctypes
import threading

import numpy as np
import pytest
import torch
from common import gap
from hypothesis import given, settings
from hypothesis import strategies as st
from shadow_kit import check, reasons, shadowed

import precaudit
from precaudit.capture import session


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


@pytest.mark.parametrize(("size", "index"), [(5000, 1234), (300_000, 1234), (300_000, 290_000)])
def test_an_array_that_is_refilled_between_steps_is_read_again(size, index):
    array = np.ones(size, np.float32)
    x = torch.from_numpy(array)
    with precaudit.trace(quiet=True) as run:
        x / 3
        array[index] = 2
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


@pytest.mark.cuda
@pytest.mark.parametrize("non_blocking", [False, True])
def test_a_shadow_moves_between_devices(non_blocking):
    x = torch.randn(2048, 2048)
    run, _, shadow = shadowed(lambda: ((x / 3).cuda() / 7).to("cpu", non_blocking=non_blocking))
    assert gap(shadow, x.double() / 21) < 1e-15 and not run.unaudited


def test_lengths_that_torch_copies_by_hand_are_no_foreign_write():
    target = torch.tensor([[1, 2], [2, 0]])
    check(
        lambda x: torch.nn.functional.ctc_loss(x.log_softmax(2), target, (5, 4), (2, 1)), torch.randn(5, 2, 3)
    )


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


def test_a_weights_shadow_is_kept_only_once_a_second_step_reads_it():
    model, x, kept = torch.nn.Linear(1024, 512), torch.randn(3, 1024), []
    true = copy.deepcopy(model).double()(x.double())
    with torch.no_grad(), precaudit.trace(model, quiet=True) as run:
        for _ in range(3):
            assert gap(run.shadow(model(x)), true) < 1e-14
            kept.append(session.active().provenance.memory.state(model.weight).buffer is not None)
    assert kept == [False, False, True] and not run.unaudited


@pytest.mark.parametrize("computed", [False, True], ids=["exact", "computed"])
def test_a_write_that_the_probes_miss_shows_in_the_next_result(computed):
    x, weight = torch.randn(64, 128), torch.randn(128, 128)
    with precaudit.trace(quiet=True) as run:
        weight = weight / 3 if computed else weight
        x @ weight
        assert not run.unaudited
        writer = threading.Thread(target=lambda: weight[10:30].zero_())
        writer.start()
        writer.join()
        x @ weight
        assert run.shadow(x @ weight).equal(x.double() @ weight.double())
    assert "another thread" in reasons(run)


def test_large_shadows_are_the_fp64_run():
    def work(x, w):
        y = (x.T * 3 + 0.1).T.tanh() @ w
        y = torch.where(y > 0, y.log_softmax(1), (y / 7).exp()) * (x > 0) + torch.arange(512) / 4
        y[::2] *= 0.3
        return torch.autograd.grad(torch.nn.functional.nll_loss(y.softmax(0), torch.arange(1200) % 512), x)[0]

    x, w = torch.randn(1200, 512, requires_grad=True), torch.randn(512, 512) / 20
    with precaudit.trace(quiet=True) as run:
        shadow = run.shadow(work(x, w))
    true = work(x.detach().double().requires_grad_(), w.double())
    assert (shadow - true).norm() < 1e-13 * true.norm() and not run.unaudited

"""Triton kernels with no reference, which are held against their twins."""

import linecache
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
import twin_kernels as kernels
from common import data, net, traced_call, traced_fit
from compare_kit import ROUNDING, Apply
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import InterpretedFunction
from triton.tools.tensor_descriptor import TensorDescriptor
from twin_kernels import ROWS, WIDTH, RMSNorm, apply, load_row, store_row

import precaudit
from precaudit import compare
from precaudit.testing import assert_accurate

HEALTHY = ("identical", *ROUNDING)
X = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(0))


def rms(x):
    return F.rms_norm(x, x.shape[1:], eps=1e-6)


def check_shadow(fused, plain, *inputs):
    """The kernel's shadow is plain PyTorch in fp64, all of it is checked, and the trace changes no bit."""
    with precaudit.trace(quiet=True) as run:
        out = fused(*(x * 1.1 for x in inputs))
        shadow = run.shadow(out)
    assert not run.unaudited and not run.findings
    torch.testing.assert_close(shadow, plain(*(x.double() * 1.1 for x in inputs)), rtol=1e-12, atol=1e-13)
    assert torch.equal(out, fused(*(x * 1.1 for x in inputs)))
    return [op for op in run.ops if op.site.op.startswith("triton.")]


# ---- Every launch is an op


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_each_result_has_a_name_a_line_and_an_error(dtype):
    out, rstd = check_shadow(RMSNorm.apply, rms, X.to(dtype))
    assert (out.site.op, out.output, rstd.output) == ("triton.rms_forward", "out", "rstd")
    assert (out.site.file, out.shape) == (kernels.__file__, (ROWS, WIDTH))
    assert 0 < out.own.ulp_max < 4 and out.total.rel > out.own.rel


@pytest.mark.parametrize(
    ("function", "plain"),
    [
        (kernels.precise, lambda x: x.abs().sqrt() / 3),
        (kernels.ordered, lambda x: F.pad(x, (0, 256 - WIDTH)).flip(1).cumsum(1)[:, :WIDTH]),
    ],
)
def test_functions_that_know_only_fp32_or_work_on_bits(function, plain):
    check_shadow(lambda x: apply(function, x), plain, X)


def test_atomics():
    def fused(x):
        both = torch.zeros(2, WIDTH)
        kernels.column_sums[(ROWS,)](x, both[0], both[1], WIDTH)
        return both

    ops = check_shadow(fused, lambda x: torch.stack([x.sum(0), x.amax(0).relu()]), X)
    assert [op.output for op in ops] == ["sums", "peaks"]


def test_a_product():
    def fused(a, b):
        out = torch.empty_like(a)
        kernels.product[(1,)](a, b, out, 16)
        return out

    check_shadow(fused, torch.mm, *X.flatten()[:512].view(2, 16, 16).half())


def test_work_in_place_on_part_of_a_tensor():
    def fused(x):
        apply(kernels.third, x[1:3], x[1:3])
        return x

    (op,) = check_shadow(fused, lambda x: x / torch.tensor([[1], [3], [3], [1]]), X)
    assert op.shape == (2, WIDTH)


def test_writes_beyond_the_view_that_was_passed():
    def fused(x):
        out = torch.empty_like(x)
        kernels.mapped[(ROWS,)](x[0], out[0], WIDTH, kernels.third)
        return out

    check_shadow(fused, lambda x: x / 3, X)


def test_descriptors():
    def passed(x):
        out = torch.empty_like(x)
        kernels.through_descriptors[(1,)](*(TensorDescriptor.from_tensor(t, [16, 16]) for t in (x, out)))
        return out

    def made(x):
        out = torch.empty_like(x)
        kernels.with_own_descriptors[(1,)](x, out, len(x))
        return out

    for fused in passed, made:
        check_shadow(fused, lambda x: x / 3, X[:, :48].reshape(12, 16).half().float())


def test_tuples_of_arguments():
    @triton.jit
    def scale(tensors, numbers):
        store_row(tensors[1], numbers[0], load_row(tensors[0], numbers[0]) * numbers[1])

    def fused(x):
        out = torch.empty_like(x)
        scale[(ROWS,)]((x, out), (WIDTH, 0.1))
        return out

    check_shadow(fused, lambda x: x * 0.1, X)


def test_what_was_never_written_is_not_measured():
    with precaudit.trace(quiet=True) as run:
        out = torch.empty(2 * ROWS, WIDTH)
        out.numpy()[:] = float("nan")  # as if it had been in memory before
        apply(kernels.third, X, out)
        shadow = run.shadow(out[:ROWS])
    assert not run.findings and not run.unaudited and run.ops[-1].own.measured == X.numel()
    assert torch.equal(shadow, X.double() / 3)


@pytest.mark.parametrize("make", [torch.empty_like, torch.zeros_like, torch.clone])
def test_an_autotuner_runs_as_without_a_trace_and_only_its_choice_is_audited(make):
    launched = []

    def time(call, quantiles):
        call()
        return [-len(launched)] * 3

    def grid(meta):
        launched.append(meta["SIZE"])
        return (triton.cdiv(X.numel(), meta["SIZE"]),)

    def fused(x):
        @triton.autotune([triton.Config({"SIZE": n}) for n in (256, 512)], key=["n"], do_bench=time)
        @triton.heuristics({"DIVISOR": lambda args: 3})
        @triton.jit
        def divide(x, out, n, SIZE: tl.constexpr, DIVISOR: tl.constexpr):
            at = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
            tl.store(out + at, tl.load(x + at, at < n) / DIVISOR, at < n)

        out = make(x)
        divide[grid](x, out, x.numel())
        return out

    assert len(check_shadow(fused, lambda x: x / 3, X)) == 1
    assert launched == [256, 512, 512] * 2


def test_a_kernel_inside_a_custom_op():
    @torch.library.custom_op("twins::rms", mutates_args=())
    def normed(x: torch.Tensor, narrow: bool = False) -> torch.Tensor:
        return RMSNorm.apply(x, 1e-6, tl.float16 if narrow else tl.float32)

    @torch.library.custom_op("twins::third", mutates_args=())
    def third(x: torch.Tensor) -> torch.Tensor:
        return apply(kernels.third, x)

    check_shadow(normed, rms, X.half())
    check_shadow(third, lambda x: x / 3, X)
    with pytest.raises(AssertionError, match="fp16"):
        assert_accurate(traced_call(lambda: normed(X, True)))


def test_an_autotuned_copy_leaves_nothing_unchecked():
    @triton.autotune([triton.Config({}, n) for n in (1, 2)], [], do_bench=lambda call, **_: [call() or 0] * 3)
    @triton.jit
    def copy(x, out, unused):
        store_row(out, 200, load_row(x, 200))

    with precaudit.trace(quiet=True) as run:
        copy[(ROWS,)](X, torch.zeros_like(X), torch.empty(0))
    assert not run.unaudited and run.ops[-1].site.op == "triton.copy"


def test_a_trace_without_shadows():
    with precaudit.trace(quiet=True, own_only=True) as run:
        RMSNorm.apply(X, 1e-6, tl.float16)
    assert [(found.kind, found.site.op) for found in run.findings] == [
        ("hidden_precision", "triton.rms_forward")
    ]


def test_a_saved_trace_keeps_the_judgement(tmp_path):
    run = traced_call(lambda: RMSNorm.apply(X, 1e-6, tl.float16))
    run.save(tmp_path / "run.precaudit")
    assert precaudit.load(tmp_path / "run.precaudit").findings == run.findings != ()


# ---- Verdicts


@pytest.mark.parametrize(
    ("eps", "extra", "origin"), [(1e-6, 0, None), (1e-5, 0, "forward"), (1e-6, 1, "backward")]
)
def test_training_with_a_saved_buffer(eps, extra, origin):
    def fit(norm):
        return traced_fit(net(act=Apply(norm)), data(4), steps=2)

    run = fit(lambda x: RMSNorm.apply(x.half(), eps, tl.float32, extra).float())
    diff = compare(fit(rms), run)
    assert not run.unaudited
    if origin is None:
        assert (diff.verdict, diff.basis) == ("reduced_precision", "shadows")
    else:
        assert (diff.verdict, diff.origin.op) == ("different_math", f"triton.rms_{origin}")
        assert f"rms_{origin}[" in linecache.getline(diff.origin.file, diff.origin.line)


@triton.jit
def wrong_in_fp16(row):
    if row.dtype == tl.float16:
        row = row * 1.05
    return row * 3


@triton.jit
def squares_in_its_own_format(row):
    return row / tl.sqrt(tl.sum((row * row).to(tl.float32)) / 200 + 1e-6)


@triton.jit
def variance_in_one_pass(row):
    mean = tl.sum(row) / 200
    return (row - mean) / tl.sqrt(tl.sum(row * row) / 200 - mean * mean + 1e-5)


@triton.jit
def sigmoid_that_overflows(row):
    return tl.exp(row.to(tl.float32)) / (1 + tl.exp(row.to(tl.float32)))


@pytest.mark.parametrize(
    ("function", "plain", "x"),
    [
        (wrong_in_fp16, lambda x: x * 3, X.half()),
        (squares_in_its_own_format, rms, X.half() * 300),
        (variance_in_one_pass, lambda x: F.layer_norm(x, (WIDTH,)), X + 1000),
        (sigmoid_that_overflows, torch.sigmoid, X * 50),
        (sigmoid_that_overflows, torch.sigmoid, X.half() * 50),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_kernel_that_is_wrong_only_below_fp64(function, plain, x):
    run = traced_call(lambda: apply(function, x))
    diff = compare(traced_call(lambda: plain(x.float())), run)
    assert (diff.verdict, diff.cause, diff.origin.op) == ("different_math", "wrong_kernel", "triton.mapped")
    with pytest.raises(AssertionError, match=r"triton\.mapped"):
        assert_accurate(run)


def test_a_sum_that_is_spelled_otherwise_is_not_blamed():
    plain = traced_call(lambda: (X / 3.001).sum(0, keepdim=True).flatten())
    diff = compare(plain, traced_call(lambda: apply(kernels.third, X).sum(0)))
    assert (diff.verdict, diff.origin.op) == ("different_math", "triton.mapped")


def test_two_kernels_of_one_name():
    def scaled(factor):
        @triton.jit
        def scale(x, out):
            store_row(out, 200, load_row(x, 200) * 1.0001)

        first = scale

        @triton.jit
        def scale(x, out):
            store_row(out, 200, load_row(x, 200) * 1.0002)

        out = torch.empty_like(X, dtype=torch.float16)
        (first, scale)[factor][(ROWS,)](X, out)
        return out

    diff = compare(traced_call(lambda: scaled(0)), traced_call(lambda: scaled(1)))
    assert (diff.verdict, diff.origin.op) == ("different_math", "triton.scale")


def test_an_output_from_before_the_trace_is_no_input():
    def run(function, filling):
        out = torch.full_like(X, filling)
        return traced_call(lambda: apply(function, X, out))

    diff = compare(run(kernels.third, float("nan")), run(wrong_in_fp16, 7.0))
    assert (diff.verdict, diff.origin.op) == ("different_math", "triton.mapped")


@pytest.mark.parametrize("faulty", [False, True])
def test_integer_results(faulty):
    @triton.jit
    def best(x, out, width, FAULTY: tl.constexpr):
        row = load_row(x, width)
        if FAULTY and x.dtype.element_ty == tl.float32:
            row = -row
        tl.store(out + tl.program_id(0), tl.argmax(row, 0))

    def fused():
        out = torch.empty(ROWS, dtype=torch.int64)
        best[(ROWS,)](X * 1.1, out, WIDTH, faulty)
        return out

    diff = compare(traced_call(lambda: (X * 1.1).argmax(1)), traced_call(fused))
    assert diff.cause == "wrong_kernel" if faulty else diff.verdict == "identical"


def test_random_numbers():
    def run(seed, dtype=torch.float32):
        def fused():
            out = torch.empty_like(X, dtype=dtype)
            kernels.dropout[(ROWS,)](X, out, WIDTH, seed)
            return out

        return traced_call(fused)

    assert compare(run(1), run(1, torch.float16)).verdict == "reduced_precision"
    assert compare(run(1), run(2)).verdict == "different_randomness"
    plain = traced_call(lambda: F.dropout(X))
    assert compare(plain, run(1)).verdict in ("different_randomness", "undetermined")


def test_an_optimizer_step_that_rounds_its_scalars():
    @triton.jit
    def decay(state, grad, width, beta):
        beta = tl.full([1], beta, tl.float32)  # as on a GPU, where every float argument arrives in fp32
        store_row(state, width, load_row(state, width) * beta + load_row(grad, width) * (1 - beta))

    def fused():
        state = torch.zeros_like(X)
        decay[(ROWS,)](state, X, WIDTH, 0.9999)
        return state

    run = traced_call(fused)
    assert compare(traced_call(lambda: X * (1 - 0.9999)), run).verdict in HEALTHY
    assert_accurate(run)


@triton.jit
def exp_by_exp2(row):
    return tl.exp2(row * 1.44269504)


@triton.jit
def cut_off_third(row):
    return row * 0.33333333


def test_constants_with_only_the_digits_of_fp32_are_no_bug():
    diff = compare(traced_call(X.exp), traced_call(lambda: apply(exp_by_exp2, X)))
    assert diff.verdict in ROUNDING and diff.basis == "shadows"
    third = traced_call(lambda: apply(cut_off_third, X * 1.1))
    diff = compare(traced_call(lambda: X * 1.1 / 3), third)
    assert diff.verdict == "undetermined" and "only the digits that fp32 needs" in str(diff)
    assert compare(traced_call(lambda: X * 1.1 / 3.0001), third).verdict == "different_math"


@triton.jit
def times(x, out, width, factor):
    store_row(out, width, load_row(x, width) * factor)


@pytest.mark.parametrize("steer", [False, True])
def test_a_number_that_python_read_keeps_its_shadow(steer):
    with precaudit.trace(quiet=True, steer=steer) as run:
        out = torch.empty_like(X)
        times[(ROWS,)](X, out, WIDTH, (X * 1.1).norm().item())
        shadow = run.shadow(out)
    torch.testing.assert_close(shadow, X.double() * (X.double() * 1.1).norm(), rtol=1e-12, atol=0)


def test_a_number_from_the_data_is_not_saved():
    with precaudit.trace(quiet=True) as run:
        times[(ROWS,)](X, torch.empty_like(X), WIDTH, label := X[0, 0].item())
    assert run.ops and not any(label in dict(node.arguments).values() for node in run.record.nodes.values())


def test_an_update_by_a_kernel_ends_the_step():
    def train(update):
        model, x = torch.nn.Linear(WIDTH, ROWS, bias=False), X * 1.1
        model.weight.data.copy_(X)
        with precaudit.trace(model, quiet=True) as run:
            for _ in range(2):
                model(x).square().mean().backward()
                with torch.no_grad():
                    update(model.weight)
        return run

    plain = train(lambda weight: weight.mul_(0.9))
    fused, wrong = (train(lambda w, by=by: times[(ROWS,)](w, w, WIDTH, by)) for by in (0.9, 0.9001))
    assert len(fused.record.steps) == 2 and compare(plain, fused).verdict in HEALTHY
    assert compare(plain, wrong).verdict == "different_math"


# ---- Gates


@pytest.mark.parametrize(("through", "name"), [(tl.float16, "fp16"), (tl.bfloat16, "bf16")])
@pytest.mark.parametrize("width", [8, WIDTH])
def test_sixteen_bits_inside_fail_and_are_named(through, name, width):
    x = X[:, :width].contiguous()
    assert_accurate(traced_call(lambda: RMSNorm.apply(x)))
    run = traced_call(lambda: RMSNorm.apply(x, 1e-6, through))
    with pytest.raises(AssertionError, match=name):
        assert_accurate(run)
    diff = compare(traced_call(lambda: rms(x)), run)
    assert diff.verdict == "reduced_precision" and name in str(diff) and "order in which" not in str(diff)


@triton.jit
def narrow_after_relu(row):
    return tl.where(row > 0, (row + 1).to(tl.float16).to(tl.float32), 0.0)


@triton.jit
def narrow_beside_a_mask(row):
    return tl.where(row > 0, row.to(tl.float16).to(tl.float32), float("-inf"))


@triton.jit
def narrow_beside_a_tie(row):
    return tl.where(row == 0.5, 9.0, row.to(tl.float16).to(tl.float32))


@pytest.mark.parametrize("function", [narrow_after_relu, narrow_beside_a_mask, narrow_beside_a_tie])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_jump_in_some_elements_does_not_hide_sixteen_bits(function):
    x = X.relu()
    x[:, 0] = 0.5
    with pytest.raises(AssertionError, match="fp16"):
        assert_accurate(traced_call(lambda: apply(function, x).softmax(1)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_an_accumulator_in_fp16(dtype):
    @triton.jit
    def add_rows(x, out, COUNT: tl.constexpr):
        columns, total = tl.arange(0, 256), tl.zeros([256], tl.float16)
        for row in range(COUNT):
            total += tl.load(x + row * 256 + columns).to(tl.float16)
        tl.store(out + columns, total)

    x = (20 * torch.rand(600, 256, generator=torch.Generator().manual_seed(0))).to(dtype)
    with precaudit.trace(quiet=True) as run:
        add_rows[(1,)](x, torch.empty(256, dtype=dtype), len(x))
    with pytest.raises(AssertionError, match=r"(computes|running sum) in fp16"):
        assert_accurate(run)


def test_a_backward_kernel_is_blamed_if_the_output_agrees():
    def run(norm):
        x = X.clone().requires_grad_()
        with precaudit.trace(quiet=True) as run:
            out = precaudit.watch("out", norm(x))
            precaudit.watch("gradient", torch.autograd.grad(out, x, X.flip(1))[0])
        return run

    diff = compare(run(rms), run(lambda x: RMSNorm.apply(x, 1e-6, tl.float32, 1)))
    assert (diff.verdict, diff.origin.op) == ("different_math", "triton.rms_backward")


def test_one_wrong_element_of_many_is_found():
    @triton.jit
    def nearly(x, out, SIZE: tl.constexpr):
        at = tl.arange(0, SIZE)
        values = tl.load(x + at)
        if values.dtype == tl.float32:
            values = tl.where(at == 12345, 0.0, values)
        tl.store(out + at, values / 3)

    x = torch.linspace(1, 2, 1 << 15)
    with precaudit.trace(quiet=True) as run:
        nearly[(1,)](x, torch.empty_like(x), len(x))
    with pytest.raises(AssertionError, match="12345"):
        assert_accurate(run)


# ---- What has no twin


def refusal(fused):
    run = traced_call(fused)
    (gap,) = run.unaudited
    assert compare(traced_call(lambda: X * 2.1), run).verdict == "undetermined"
    with pytest.raises(AssertionError, match="not checked"):
        assert_accurate(run)
    return gap.reason


def test_bit_casts_are_refused_with_their_line_and_the_remedy():
    reason = refusal(lambda: apply(kernels.by_bits, X))
    line = kernels.by_bits.fn.__code__.co_firstlineno + 2
    assert f"bits of a float, which are others in fp64 (twin_kernels.py:{line})" in reason
    assert reason.endswith("precaudit.register_rule(mapped)(lambda x, out, width, FUNCTION, **_: ...)")


def test_a_pointer_from_an_integer_is_never_followed():
    def fused():
        out = torch.zeros_like(X)
        kernels.by_address[(ROWS,)](X, torch.tensor([out.data_ptr()]), WIDTH)
        assert torch.equal(out, X * 2)

    with precaudit.trace(quiet=True) as run:
        fused()
    assert "pointer from an integer" in run.unaudited[0].reason


@pytest.mark.parametrize("distance", [ROWS * WIDTH, 1 << 40, -(1 << 40)])
def test_a_twin_cannot_write_outside_its_memory(distance):
    @triton.jit
    def strays(x, out, width, distance):
        store_row(out, width, load_row(x, width) * 2)
        if x.dtype.element_ty == tl.float64:
            tl.store(out + distance, tl.load(x + distance) + 1)

    def fused():
        out = torch.empty_like(X)
        strays[(ROWS,)](X, out, WIDTH, distance)
        return out

    assert "writes outside" in refusal(fused)


def test_integer_tensors_are_written_once():
    @triton.jit
    def counting(x, out, counter, width):
        store_row(out, width, load_row(x, width) / 3)
        tl.atomic_add(counter, 1)

    counter = torch.zeros(1, dtype=torch.int32)
    with precaudit.trace(quiet=True) as run:
        counting[(ROWS,)](X * 1.1, torch.empty_like(X), counter, WIDTH)
    assert int(counter) == ROWS and not run.unaudited


def test_a_kernel_with_no_branch_for_fp64():
    @triton.jit
    def choosy(x, out, width):
        if x.dtype.element_ty == tl.float32:
            store_row(out, width, load_row(x, width) * 2)

    def fused():
        out = torch.zeros_like(X)
        choosy[(ROWS,)](X, out, WIDTH)
        return out

    assert "does not write out" in refusal(fused)


@pytest.mark.parametrize("in_place", [False, True])
def test_reading_what_no_op_wrote_is_no_fault_of_the_kernel(in_place):
    def fused():
        x = torch.empty_like(X)
        x.numpy()[:] = X.numpy()
        return apply(kernels.third, x, x if in_place else None)

    assert "torch.empty" in refusal(fused)


# ---- The process


def test_a_failing_launch_raises_as_without_a_trace():
    with precaudit.trace(quiet=True), pytest.raises(TypeError):
        kernels.mapped[(1,)](X)


def test_triton_is_left_as_it_was():
    def state():
        return InterpretedFunction.run, dict(vars(TritonSemantic)), list(sys.meta_path)

    before = state()
    traced_call(lambda: apply(kernels.by_bits, apply(kernels.precise, X)))
    assert state() == before


def test_twins_compile_for_a_gpu():
    cases = kernels.__file__.replace("twin_kernels", "compiled_cases")
    command = [sys.executable, "-m", "pytest", "-q", "--noconftest", cases]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, check=True)


def test_triton_may_be_imported_inside_the_trace():
    script = """
import sys, torch, precaudit
with precaudit.trace(quiet=True) as run:
    x = torch.ones(2, 8) / 3
    import twin_kernels
    twin_kernels.RMSNorm.apply(x)
assert not run.unaudited and run.ops[-1].site.op == "triton.rms_forward"
"""
    folder = kernels.__file__.removesuffix("twin_kernels.py")
    subprocess.run([sys.executable, "-c", script], cwd=folder, check=True)

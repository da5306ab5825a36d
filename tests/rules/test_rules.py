"""Every case of `op_cases.py` in every dtype: its shadow, its bound and its sample."""

from functools import lru_cache

import pytest
import torch
import torch.nn.functional as F
from op_cases import CASES, DTYPES, KEPT_IN_16_BITS
from recorded import measure_op
from standin import expect_on_a_gpu
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import precaudit
from precaudit.numerics.formats import dtype_name


class Broken(TorchDispatchMode):
    """Sits below the tracer, as a kernel does, and spoils what one family of ops returns."""

    def __init__(self, op, factor):
        super().__init__()
        self.op, self.factor = op, factor

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        returned = func(*args, **(kwargs or {}))
        if self.op in func.name():
            for tensor in tree_leaves(returned)[: None if "backward" in func.name() else 1]:
                if tensor is not None and tensor.is_floating_point():
                    tensor.mul_(self.factor)
        return returned


@lru_cache(maxsize=8)
def seeds_for(name, dtype, device):
    """Gradients to start backward with."""
    case, rng = CASES[name], torch.Generator().manual_seed(3)
    roots = [t for t in tree_leaves(case.function(*case.inputs(dtype, device))) if t.requires_grad]
    return [torch.randn(t.shape, generator=rng).to(t) for t in roots]


def results_of(name, inputs, seeds):
    outputs = tree_leaves(CASES[name].function(*inputs))
    grads = torch.autograd.grad([t for t in outputs if t.requires_grad], inputs, seeds, allow_unused=True)
    return [*outputs, *(grad for grad in grads if grad is not None)]


def traced(name, dtype, device, **options):
    inputs, seeds = CASES[name].inputs(dtype, device), seeds_for(name, dtype, device)
    with precaudit.trace(quiet=True, **options) as run:
        results = results_of(name, inputs, seeds)
        shadows = [run.shadow(t) for t in results]
    assert not run.unaudited
    return run, results, shadows


def family(run, name, device):
    found = [op for op in run.ops if CASES[name].op in op.site.op]
    if not found and device != "cpu":
        pytest.skip("this device uses other ops")
    assert found
    return found


def pair(name, dtype):
    """The stand-in device runs the CPU's kernels, and these keep sums in 16 bits where CUDA's do not."""
    narrow_sums = name.partition("-")[0] == "layer_norm" or name == "conv_depthwise"
    marks = [pytest.mark.real_gpu] if narrow_sums and dtype is not torch.float32 else []
    return pytest.param(name, dtype, marks=marks, id=f"{name}-{dtype_name(dtype)}")


@pytest.mark.parametrize(("name", "dtype"), [pair(name, dtype) for name in CASES for dtype in DTYPES])
def test_case(name, dtype, device, request):
    if name == "avg_pool-channels_last":
        expect_on_a_gpu(request, device, "avg_pool2d's backward with padding is wrong in channels-last")
    case, seeds = CASES[name], seeds_for(name, dtype, device)
    run, results, shadows = traced(name, dtype, device)
    whole = traced(name, dtype, device, exhaustive=True)[0]

    if device == "cpu":  # some CUDA kernels add in another order every time
        assert all(map(torch.equal, results, results_of(name, case.inputs(dtype, device), seeds)))

    true = results_of(name, case.inputs(dtype, device, wide=True), [seed.double() for seed in seeds])
    for shadow, want in zip(shadows, true, strict=True):
        assert (shadow - want).norm() <= 1e-13 * want.norm()

    assert all(op.bound for op in family(whole, name, device))
    excused = KEPT_IN_16_BITS if device == "cpu" and dtype is not torch.float32 else ()
    for op in (op for op in (*whole.ops, *run.ops) if op.bound and (op.site.op, op.output) not in excused):
        assert op.bound.worst_case <= 1 and op.bound.probable <= 1, (op.site.op, op.output, op.bound)

    assert not any(op.own.sampled for op in whole.ops) and any(op.own.sampled for op in run.ops)
    for part, op in zip(run.ops, whole.ops, strict=True):
        assert (part.site.op, part.output, part.effective_format) == (
            op.site.op,
            op.output,
            op.effective_format,
        )
        # CUDA adds an image's loss atomically, so that each run has an error of its own.
        repeats = device == "cpu" or "nll_loss2d_forward" not in op.site.op
        for field in ("own", "total") if case.even and repeats else ():
            estimate, truth = getattr(part, field).rel, getattr(op, field).rel
            assert truth / 2 <= estimate <= truth * 2, (op.site.op, op.output, field, part.own.measured)


@pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.float32, 1.02), (torch.bfloat16, 2)], ids=["fp32", "bf16"]
)
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.layout == "plain"])
def test_a_broken_kernel_is_beyond_its_bound(name, dtype, factor):
    seeds_for(name, dtype, "cpu")
    with Broken(CASES[name].op, factor):
        run = traced(name, dtype, "cpu")[0]
    spoiled = [op for op in family(run, name, "cpu") if op.own.rel > (factor - 1) / 2]
    assert spoiled
    for op in spoiled:
        assert op.bound.probable > 1, (op.site.op, op.output, op.bound)
        if dtype is torch.float32 and op.bound.terms < 10_000:  # beyond that, the worst case allows 2%
            assert op.bound.worst_case > 1, (op.site.op, op.output, op.bound)


def test_a_sum_that_is_kept_in_16_bits_is_beyond_the_bound():
    """The CPU's LayerNorm really does add up its bias gradient in the input's dtype."""
    x, bias = torch.randn(4096, 32).bfloat16(), torch.zeros(32).bfloat16().requires_grad_()
    with precaudit.trace(quiet=True) as run:
        F.layer_norm(x, [32], torch.ones_like(bias), bias).backward(torch.ones_like(x))
    (op,) = [op for op in run.ops if op.output == "grad_bias"]
    assert (op.bound.probable > 1) == (bias.grad[0].item() != 4096)


def test_the_bound_names_the_wrong_element():
    a, b = torch.randn(2, 90, 90)
    wrong = a @ b
    wrong[17, 63] += 0.01
    (op,) = measure_op(torch.ops.aten.mm.default, (a, b), None, wrong)
    assert op.bound.index == (17, 63) and op.bound.worst_case == pytest.approx(
        0.01 / op.bound.allowed, rel=0.01
    )


def test_the_split_is_its_definition():
    x, w = torch.randn(40, 60), torch.randn(60, 30)
    with precaudit.trace(quiet=True) as run:
        a, b = x.bfloat16(), w.bfloat16()
        out = (a @ b).double()
    (op,) = [op for op in run.ops if op.site.op == "aten.mm"]
    exact, true = a.double() @ b.double(), x.double() @ w.double()
    rounded = precaudit.round_to(exact, "bf16")
    terms = exact - true, 0 * exact, rounded - exact, out - rounded
    assert list(op.split.to_dict().values())[:4] == pytest.approx([t.norm().item() for t in terms], rel=1e-9)
    assert op.own.rel == pytest.approx(((out - exact).norm() / exact.norm()).item(), rel=1e-9)
    assert op.total.rel == pytest.approx(((out - true).norm() / true.norm()).item(), rel=1e-9)


def test_an_fp64_kernel_with_the_same_fault_does_not_hide_it():
    """The reference gets contiguous copies, so a fault with strided inputs shows even if fp64 has it too."""

    def careless(x):
        return torch.sin(x.as_strided(x.shape, x.contiguous().stride()))

    library = torch.library.Library("strides", "DEF")
    library.define("sin(Tensor x) -> Tensor")
    library.impl("sin", careless, "CPU")
    x = torch.randn(8, 8)
    with precaudit.trace(quiet=True) as run:
        torch.ops.strides.sin(x), torch.ops.strides.sin(x.T)
    assert run.ops[0].own.rel < 1e-6 < 0.1 < run.ops[1].own.rel


def test_a_non_finite_element_outside_the_sample_is_found(device):
    x = torch.rand(300, 301, device=device)
    x[123, 77] = 100
    with precaudit.trace(quiet=True) as run:
        x.exp()
    with precaudit.trace(quiet=True, own_only=True) as sampled:
        x.exp()
    (op,), (alone,) = run.ops, sampled.ops
    assert op.nonfinite.high == torch.inf and op.nonfinite.true_high < torch.inf
    assert alone.own.sampled and alone.own.rel < 1e-7 and alone.nonfinite.high == torch.inf


@pytest.mark.parametrize(("fill", "sound"), [(-torch.inf, True), (-1e4, True), (-3e38, False)])
def test_a_query_whose_keys_are_all_masked(fill, sound):
    """With the lowest float as the mask, the kernel's log-sum-exp loses `log n` and its gradient is wrong."""
    q, mask = torch.randn(1, 2, 40, 8, requires_grad=True), torch.zeros(40, 40)
    mask[:, 20:] = mask[3] = fill
    with precaudit.trace(quiet=True) as run:
        F.scaled_dot_product_attention(q, q, q, mask).square().sum().backward()
    forward, *backward = [op for op in run.ops if "attention" in op.site.op]
    assert forward.bound.worst_case <= 1 and all(op.bound.worst_case <= 1 for op in backward) == sound


@pytest.mark.parametrize(
    ("shape", "weight", "options"),
    [
        ((2, 30, 11, 18), (30, 30, 4, 2), ((2, 4), (2, 2), (2, 1), 1)),
        ((5, 2, 22, 21), (2, 1, 2, 5), ((4, 4), (1, 2), (2, 2), 2)),
    ],
)
def test_a_sample_does_not_fall_between_the_taps_of_a_strided_convolution(shape, weight, options):
    x, w, errors = torch.randn(shape).bfloat16().requires_grad_(), torch.randn(weight).bfloat16(), []
    for exhaustive in (False, True):
        with precaudit.trace(quiet=True, exhaustive=exhaustive) as run:
            F.conv2d(x, w, None, *options).sum().backward()
        errors += [op.own.rel for op in run.ops if op.output == "grad_input"]
    assert errors[1] / 2 < errors[0] < errors[1] * 2

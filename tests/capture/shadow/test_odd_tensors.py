"""Tensors and ops that are out of the ordinary pass safely, and are listed where they go unchecked."""

import pytest
import torch
import torch.nn.functional as F
from common import data, gap
from shadow_kit import check, reasons, shadowed
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import precaudit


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
        lambda x: torch.sparse_coo_tensor([[0, 1]], x[0, :2] * 3, (4,)).mul_(2).to_dense(),
        lambda x: torch.nested.nested_tensor([x, x[:2]]).relu().to_padded_tensor(0),
        lambda x: x.to_mkldnn().relu().to_dense(),
        quantized,
    ],
)
def test_tensors_without_a_shadow_pass_and_are_listed(function):
    x = torch.randn(4, 4)
    run, real, shadow = shadowed(lambda: function(x / 3) + 1)
    assert torch.equal(real, function(x / 3) + 1) and gap(real, shadow) < 1e-6 and "no shadow" in reasons(run)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.sparse.mm((x / 3).relu().to_sparse(), x),
        lambda x: (x / 3).relu().to_sparse_csr() @ x,
        sparse_gradient,
        lambda x: TwoTensor(x / 3, x / 7).sin().mm(x).b,
        lambda x: torch.nested.as_nested_tensor([x / 3, x[:2]], layout=torch.jagged).sin().values(),
        lambda x: x[:0].mm(x).sum(0) + x[:, :0].mm(x[:0]) + x[:0].softmax(1).sum() + x / 3,
        lambda x: x / 3 + len(x.to("meta").mm(x.to("meta")).sum(0)),
        lambda x: (x.as_subclass(type("Marked", (torch.Tensor,), {})) / 3).as_subclass(torch.Tensor),
        lambda x: (torch.complex(x, x / 3) @ torch.complex(x, x).mH).exp(),
    ],
    ids=["coo", "csr", "sparse gradient", "wrapper", "jagged", "empty", "meta", "subclass", "complex"],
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

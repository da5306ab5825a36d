"""Inductor's own kernels: healthy, with its random numbers, and with planted faults."""

import shutil
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from common import data, fit, net, traced_call, traced_fit
from compare_kit import BF16, ROUNDING, Apply
from reproducer_kit import status
from torch._inductor import config, lowering

import precaudit
from precaudit import compare

pytestmark = [
    pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:dynamo_pgo"),
]
X = data(8)[0]


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    with config.patch(compile_threads=1):
        yield


@contextmanager
def planted(op, factor):
    """A lowering that is off by a factor. Its graphs must not get into the caches, whose keys ignore it."""
    right = lowering.lowerings[op]
    with (
        mock.patch.dict(lowering.lowerings, {op: lambda *args: lowering.mul(right(*args), factor)}),
        config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


def activation(x):
    x = x * 0.5 + 1
    x = torch.sin(x)
    return x * x


SINE = activation.__code__.co_firstlineno + 2


@pytest.mark.parametrize(("dtype", "verdict"), [(None, "reduction_order"), (BF16, "reduced_precision")])
def test_a_healthy_model_is_rounding_also_from_a_warm_cache(dtype, verdict):
    def model():
        return net(norm=True, act=Apply(activation))

    plain, traced = model(), model()
    fit(torch.compile(plain), data(), dtype=dtype)
    torch.compiler.reset()
    run = traced_fit(torch.compile(traced), data(), dtype=dtype)
    assert all(map(torch.equal, plain.state_dict().values(), traced.state_dict().values()))
    diff = compare(traced_fit(model(), data(), dtype=dtype), run)
    assert (diff.verdict, diff.basis, diff.origin.op) == (verdict, "shadows", "compiled.graph")
    assert "close" in str(diff) and "fp64" in str(diff) and not run.unaudited


def test_its_random_numbers_are_audited_and_the_remedy_works():
    def noisy(x):
        return F.dropout(x, 0.25) + torch.randn_like(x) + torch.randint(5, x.shape)

    def seeded(function):
        torch.manual_seed(1)
        return traced_call(lambda: function(X))

    run = seeded(torch.compile(noisy))
    diff = compare(seeded(noisy), run)
    assert not run.unaudited and diff.verdict == "different_randomness" and "fallback_random" in diff.remedy
    torch.compiler.reset()
    with config.patch(fallback_random=True):
        assert compare(seeded(noisy), seeded(torch.compile(noisy))).verdict in ("identical", *ROUNDING)


@pytest.mark.parametrize(
    ("op", "phase"), [(torch.ops.aten.sin.default, "forward"), (torch.ops.aten.cos.default, "backward")]
)
def test_a_wrong_lowering_is_narrowed_to_its_line(op, phase, tmp_path):
    model = torch.compile(net(act=Apply(activation)))
    with planted(op, 1.001), precaudit.trace(model, quiet=True, keep_mb=64) as run:
        fit(model, data())
    run.save(tmp_path / "run")
    diff = compare(traced_fit(net(act=Apply(activation)), data()), tmp_path / "run")
    assert (diff.verdict, diff.cause, diff.origin_run) == ("different_math", "miscompiled", "b")
    origin = diff.origin
    assert (origin.op, origin.module, origin.line, origin.phase) == ("aten.sin", "act", SINE, phase)
    assert {(finding.kind, finding.site.line) for finding in run.findings} == {("miscompiled", SINE)}
    script = diff.write_reproducer(tmp_path / "repro.py")
    assert "torch.sin(" in script.read_text() and "linear" not in script.read_text()
    torch.compiler.reset()
    with planted(op, 1.001):
        assert status(script) == 1
    torch.compiler.reset()
    assert status(script) == 0


def test_other_draws_do_not_hide_a_miscompile():
    def seeded(function):
        torch.manual_seed(1)
        return traced_call(lambda: function(X))

    def noisy(x):
        return F.dropout(activation(x), 0.25)

    with planted(torch.ops.aten.sin.default, 1.05):
        diff = compare(seeded(noisy), seeded(torch.compile(noisy)))
    assert diff.verdict == "different_randomness" and "fallback_random" in diff.remedy
    assert "in run b, aten.sin" in diff.summary


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_an_aot_inductor_package_is_listed_as_unchecked(tmp_path):
    model = net(act=Apply(activation))
    exported = torch.export.export(model, (X,))
    path = torch._inductor.aoti_compile_and_package(exported, package_path=str(tmp_path / "model.pt2"))
    package = torch._inductor.aoti_load_package(path)
    with precaudit.trace(quiet=True) as run:
        y = precaudit.watch("y", package(X))
    assert torch.equal(y, package(X))
    assert [(gap.site.op, "AOTInductor" in gap.reason) for gap in run.unaudited] == [("compiled.graph", True)]
    with precaudit.trace(quiet=True) as other:
        precaudit.watch("y", model(X) * 1.001)
    diff = compare(other, run)
    assert diff.verdict == "undetermined" and "AOTInductor" in diff.difference and "eagerly" in diff.remedy


def test_an_overflow_that_the_kernel_never_meets_is_no_finding():
    def ratio(x):
        return (x * x) / x

    x = (X.abs() + 1).half() * 300
    assert [finding.kind for finding in traced_call(lambda: ratio(x)).findings] == ["overflow"]
    assert traced_call(lambda: torch.compile(ratio)(x)).findings == []


def test_an_overflow_that_it_does_meet_has_its_line():
    def square(x):
        y = x * x
        return y + 1

    with precaudit.trace(quiet=True) as run:
        precaudit.watch("out", torch.compile(square)((X.abs() + 1).half() * 300))
    assert [(f.kind, f.site.line) for f in run.findings] == [("overflow", square.__code__.co_firstlineno + 1)]

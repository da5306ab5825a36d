"""Kernels that only CUDA has."""

from contextlib import nullcontext

import pytest
import torch
from cuda_kit import (
    ROUNDING,
    both_devices,
    gap,
    lstm,
    lstm_loss,
    traced,
    train,
)
from standin import expect_on_a_gpu
from torch.utils._python_dispatch import TorchDispatchMode

import precaudit

pytestmark = pytest.mark.cuda


# ---- cuDNN's RNN


@both_devices
def test_an_lstm_keeps_its_weights_shadows(device):
    (model, x), (wide, wide_x) = lstm(device), lstm("cpu")
    train(wide.double(), wide_x.double(), lstm_loss)
    with precaudit.trace(model, quiet=True) as run:
        train(model, x, lstm_loss)
        worst = max(map(gap, map(run.shadow, model.parameters()), wide.parameters()))
    assert worst < 1e-12


@both_devices
def test_a_healthy_lstm_pair_is_rounding(device):
    runs = [traced(*lstm(device), lstm_loss, steps=3, parts=parts) for parts in (1, 2)]
    diff = precaudit.compare(*runs)
    assert diff.verdict in ROUNDING, diff.summary


# ---- Kernels that only CUDA has


@pytest.mark.parametrize(
    "name",
    ["torch_attn._varlen_attn", "aten._scaled_mm_v2", "aten._scaled_grouped_mm", "aten._cudnn_ctc_loss"],
)
def test_a_kernel_without_an_fp64_form_has_a_rule(name):
    import torch.nn.attention.varlen

    from precaudit.rules.call import signature
    from precaudit.rules.registry import registered

    namespace, op = name.split(".")
    assert registered(signature(getattr(getattr(torch.ops, namespace), op).default))


def test_an_fp8_product_follows_its_results_scale(request):
    expect_on_a_gpu(request, "cuda", "_scaled_mm ignores scale_result")
    torch.manual_seed(0)
    a, b = torch.randn(2, 16, 16, device="cuda").to(torch.float8_e4m3fn)
    one, four = torch.tensor([1.0, 4.0], device="cuda")
    with precaudit.trace(quiet=True) as run:
        torch._scaled_mm(a, b.T, one, one, scale_result=four, out_dtype=torch.float8_e4m3fn)
    assert max(op.own.rel for op in run.ops) < 0.1


class WrongInOneElement(TorchDispatchMode):
    """Beneath the tracer, it stands for a fault in one of torch's own kernels."""

    def __init__(self, op=torch.ops.aten.sin.default, by=2.0, at=777_777):
        super().__init__()
        self.op, self.by, self.at = op, by, at

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if func is self.op and out.dtype is torch.float32 and out.numel() > self.at:
            out.view(-1)[self.at] += self.by
        return out


def test_one_wrong_element_in_torchs_own_kernel_is_doubted_at_once_and_found_in_the_next_step():
    def run(mode, steps):
        torch.manual_seed(0)
        weight = torch.randn(1024, 1024).cuda().requires_grad_()
        optimizer = torch.optim.SGD([weight], 0.1)
        with mode, precaudit.trace(quiet=True) as traced:
            for _ in range(steps):
                weight.square().mean().backward()
                precaudit.watch("y", torch.sin(weight.detach() / 3))
                optimizer.step()
        return traced

    assert precaudit.compare(run(nullcontext(), 1), run(WrongInOneElement(), 1)).verdict == "undetermined"
    found = [(f.kind, f.site.op, f.site.step) for f in run(WrongInOneElement(), 2).findings]
    assert found == [("inaccurate_op", "aten.sin", 1)]
    settled = precaudit.check_runs(lambda: run(nullcontext(), 1), lambda: run(WrongInOneElement(), 1))
    assert settled.cause == "wrong_kernel"


def test_what_the_next_op_makes_of_a_wrong_element_does_not_excuse_it():
    """A product spreads it over a row, where a sample sees it and takes it for a cancellation."""
    torch.manual_seed(0)
    x, weight, runs = torch.randn(1024, 1024).cuda(), torch.randn(1024, 4).cuda(), []
    for mode in (nullcontext(), WrongInOneElement()):
        with mode, precaudit.trace(quiet=True) as run:
            precaudit.watch("y", (x / 3).sin() @ weight)
        runs.append(run)
    found = precaudit.compare(*runs)
    assert found.verdict == "undetermined" and found.origin.op == "aten.sin"


def relu_step(mode):
    torch.manual_seed(0)
    x, weight = torch.randn(2, 1024, 1024).cuda()
    weight.view(-1)[777_777] = x.view(-1)[777_777]  # so that the ReLU lets this element through
    weight = weight.clone().requires_grad_()
    with mode, precaudit.trace(quiet=True) as run:
        (x * weight).relu().mul(x.sin()).sum().backward()
        precaudit.watch("gradient", weight.grad.sum(0))
    return run


@pytest.mark.parametrize("op", ["sin", "threshold_backward"])
def test_a_wrong_element_that_hardly_moves_the_results_is_no_rounding(op):
    fault = WrongInOneElement(getattr(torch.ops.aten, op).default, 1e-3)
    found = precaudit.compare(relu_step(nullcontext()), relu_step(fault))
    assert (found.verdict, found.origin.op) == ("undetermined", f"aten.{op}")
    assert "jumps in a few elements" in found.summary and "exhaustive=True" in str(found)


def test_a_faulty_kernel_that_serves_both_runs_is_no_rounding():
    def run(at):
        torch.manual_seed(0)
        x = torch.randn(1024, 1024).cuda()
        with WrongInOneElement(at=at), precaudit.trace(quiet=True) as traced:
            precaudit.watch("y", (x / 3).sin())
        return traced

    found = precaudit.compare(run(777_777), run(555_555))
    assert (found.verdict, found.origin.op) == ("undetermined", "aten.sin")


KINKS = {
    "hardswish": torch.nn.functional.hardswish,
    "selu": torch.selu,
    "abs": torch.abs,
    "signed root": lambda x: x.sign() * (x.abs() + 1e-8).sqrt(),
    "clamp": lambda x: x.clamp(min=0),
    "max": lambda x: x.view(128, -1, 4).max(2, keepdim=True).values.expand(-1, -1, 4).flatten(1),
}


@pytest.mark.parametrize("kink", KINKS)
def test_choices_that_bf16_flips_are_no_fault(kink):
    def run(seed, narrow):
        torch.manual_seed(seed)
        layer, x, y = torch.nn.Linear(64, 256).cuda(), torch.randn(128, 64).cuda() * 3, torch.randn(128, 256)
        with precaudit.trace(layer, quiet=True) as traced:
            with torch.autocast("cuda", torch.bfloat16, enabled=narrow):
                hidden = KINKS[kink](layer(x))
            (hidden * y.cuda()).sum().backward()
        return traced

    assert {precaudit.compare(run(seed, False), run(seed, True)).verdict for seed in range(3)} <= {*ROUNDING}


def test_an_input_on_the_other_side_of_a_kink_is_no_fault():
    def step(rounded):
        """The shadow of one element is just above zero. Only one spelling rounds that to zero."""
        torch.manual_seed(0)
        x = torch.rand(1024, 1024).add(1).cuda()
        x[700, 701] = 1e-9
        x.requires_grad_()
        with precaudit.trace(quiet=True) as run:
            (x + 1 - 1 if rounded else x + (1 - 1)).relu().mul(3).sum().backward()
            precaudit.watch("gradient", x.grad)
        return run

    runs = step(False), step(True)
    jumped = [node for node in runs[1]._record.nodes.values() if node.jump]
    assert [(node.site.op, node.remeasured) for node in jumped] == [("aten.threshold_backward", True)]
    assert precaudit.compare(*runs).verdict in ROUNDING


def test_picking_the_worst_elements_is_no_fault():
    torch.manual_seed(0)
    x, rows = torch.randn(4096, 256).cuda(), torch.arange(64).cuda()
    x[:64] *= 1e-4
    offset = torch.zeros_like(x)
    offset[7, 7] = 1
    with precaudit.trace(quiet=True) as run:
        (x + offset - offset)[rows]
    assert [node.jump for node in run._record.nodes.values() if node.site.op == "aten.index"] == [0]


def test_a_wrong_element_in_a_move_is_doubted_and_then_found():
    def run(mode):
        torch.manual_seed(0)
        x = torch.randn(512, 1024).cuda()
        with mode, precaudit.trace(quiet=True) as traced:
            precaudit.watch("y", torch.cat([x / 3, x / 7]))
        return traced

    runs = lambda: run(nullcontext()), lambda: run(WrongInOneElement(torch.ops.aten.cat.default, 1e-5))
    found = precaudit.compare(*(make() for make in runs))
    assert (found.verdict, found.origin.op) == ("undetermined", "aten.cat")
    assert precaudit.check_runs(*runs).cause == "wrong_kernel"


def test_moving_what_was_computed_in_small_parts_is_no_fault():
    torch.manual_seed(0)
    x, joined = torch.randn(64, 64).cuda(), torch.zeros(128, 64).cuda()
    with precaudit.trace(quiet=True) as run:
        joined[:64] = x + 1e4 - 1e4
        joined[64:] = x / 3
        joined.flip(0), (x + 1e4 - 1e4).repeat(4, 1)
    assert not any(node.unexplained for node in run._record.nodes.values())

"""The outer terms: kernels that are right in fp64 and wrong below it, and ops that were not audited."""

import pytest
import torch
import torch.nn.functional as F
from common import autocast, data, net, traced_call, traced_fit
from compare_kit import BF16, Apply

import precaudit
from precaudit import compare

FAULTS = {
    "none": lambda out: out,
    "factor": lambda out: out.mul_(1.1),
    "row": lambda out: out[3].mul_(1.5),
    "element": lambda out: out.view(-1)[-1234].add_(8),
    "swallows NaN": lambda out: out.nan_to_num_(0),
    "rounds to bf16": lambda out: out.copy_(out.bfloat16()),
}


@torch.library.custom_op("kernels::silu", mutates_args=())
def silu(x: torch.Tensor, fault: str) -> torch.Tensor:
    out = x * torch.sigmoid(x)
    if x.dtype != torch.float64:
        FAULTS[fault](out)
    return out


@torch.library.custom_op("kernels::argmax", mutates_args=())
def argmax(x: torch.Tensor, faulty: bool) -> torch.Tensor:
    return (x[:, :-1] if faulty and x.dtype != torch.float64 else x).argmax(1)


@torch.library.custom_op("kernels::total", mutates_args=())
def total(x: torch.Tensor) -> torch.Tensor:
    """Right, but with an accumulator in the input's format."""
    out = torch.zeros_like(x[0])
    for row in x:
        out += row
    return out


@torch.library.custom_op("kernels::only_fp32", mutates_args=())
def only_fp32(x: torch.Tensor) -> torch.Tensor:
    if x.dtype != torch.float32:
        raise NotImplementedError("fp32 only")
    return x * 2


def through(fault, *, rows=2048, dtype=None, parts=1, nan=False, **options):
    model, x = net(act=Apply(lambda h: F.silu(h) if fault is None else silu(h, fault))), data(rows)[0]
    if nan:
        x[5, 0] = torch.nan
    with torch.no_grad(), autocast(dtype):
        return traced_call(lambda: torch.cat([model(part) for part in x.chunk(parts)]), model, **options)


@pytest.mark.parametrize("dtype", [None, BF16])
@pytest.mark.parametrize("fault", ["factor", "row", "element"])
def test_a_fault_is_found_in_the_run_that_has_it(fault, dtype):
    healthy, faulty = through(None), through(fault, dtype=dtype)
    for runs, label in (((healthy, faulty), "b"), ((faulty, healthy), "a")):
        diff = compare(*runs)
        assert (diff.verdict, diff.cause, diff.origin_run) == ("different_math", "wrong_kernel", label)
        assert (diff.origin.op, diff.origin.module) == ("kernels.silu", "act")
        assert [(f.kind, f.run) for f in diff.findings] == [("inaccurate_op", label)]
        assert diff.resolution is None and "wrong kernel" in diff.summary


def test_the_wrong_element_is_named():
    diff = compare(through(None), through("element"))
    shape = next(op.shape for op in through(None).ops if op.site.module == "act")
    assert f"element at {divmod(shape[0] * shape[1] - 1234, shape[1])} is off by 8" in diff.difference


def test_a_kernel_that_turns_nan_into_zero():
    diff = compare(through(None, nan=True), through("swallows NaN", nan=True))
    assert (diff.cause, diff.origin.op) == ("wrong_kernel", "kernels.silu")
    assert "gives NaN" in diff.difference


def test_a_right_kernel_is_rounding():
    diff = compare(through(None), through("none"))
    assert (diff.verdict, diff.findings, diff.harmful) == ("reduction_order", (), False)
    assert compare(through(None), through("none", dtype=BF16)).verdict == "reduced_precision"


def test_a_kernel_that_rounds_inside_is_reduced_precision():
    diff = compare(through(None), through("rounds to bf16"))
    assert (diff.verdict, diff.origin.op) == ("reduced_precision", "kernels.silu")
    assert "cudnn" not in diff.remedy


@pytest.mark.parametrize(("options", "verdict"), [({}, "identical"), ({"dtype": BF16}, "reduced_precision")])
def test_a_shared_fault_cancels_and_is_reported(options, verdict):
    diff = compare(through("factor"), through("factor", **options))
    assert diff.verdict == verdict and diff.harmful and "both runs" in diff.summary
    assert {(f.kind, f.run) for f in diff.findings} == {("inaccurate_op", "a"), ("inaccurate_op", "b")}


def test_a_shared_kernel_whose_fault_moves_with_the_batch_does_not_cancel():
    assert compare(through("row"), through("row", parts=2)).cause == "wrong_kernel"


def test_a_fault_beside_the_way_decides_nothing():
    x = data()[0]
    diff = compare(
        traced_call(lambda: x.sum(1)), traced_call(lambda: (silu(x, "factor"), x.flip(1).sum(1))[1])
    )
    assert (diff.verdict, diff.findings) == ("reduction_order", ())


def test_a_fault_that_comes_back_through_python():
    x = torch.rand(5000, generator=torch.Generator().manual_seed(0))
    runs = (traced_call(lambda fault=fault: x * silu(x, fault).sum().item()) for fault in ("none", "factor"))
    assert compare(*runs).cause == "wrong_kernel"


def test_a_kernel_that_chooses_wrongly():
    x, table = data()[0], torch.arange(1000.0)
    diff = compare(*(traced_call(lambda faulty=faulty: table[argmax(x, faulty)]) for faulty in (False, True)))
    assert (diff.cause, diff.origin.op) == ("wrong_kernel", "kernels.argmax")


def test_a_narrow_accumulator_is_reduced_precision():
    x = torch.rand(300, 64, generator=torch.Generator().manual_seed(0))
    diff = compare(traced_call(lambda: x.sum(0)), traced_call(lambda: total(x.bfloat16())))
    assert diff.verdict == "reduced_precision" and diff.precision_share > 0.99


def test_a_narrow_accumulator_beside_a_wide_one_in_the_same_format():
    x = torch.randn(300, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    diff = compare(traced_call(lambda: x.sum(0)), traced_call(lambda: total(x)))
    assert (diff.verdict, diff.origin.op) == ("reduced_precision", "kernels.total")


def test_layer_norm_s_bf16_sums_are_reduced_precision():
    runs = [
        traced_fit(net(act=torch.nn.LayerNorm(net().up.out_features)), data(4096), dtype=d)
        for d in (None, BF16)
    ]
    assert compare(*runs).precision_share > 0.9
    assert "mainly from rounding to bf16 (reduced precision)" in " ".join(str(runs[1]).split())


@pytest.mark.parametrize("scale", [1e-6, 1e-7])
def test_layer_norm_s_sums_of_fp16_subnormals_are_reduced_precision(scale):
    def run(dtype):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.LayerNorm(16), torch.nn.Linear(16, 16))
        x, weights = torch.randn(2, 64, 16)
        with precaudit.trace(model, quiet=True) as traced:
            with autocast(dtype):
                out = model(x)
            (out.float() * weights * scale).sum().backward()
        return traced

    assert compare(run(None), run(torch.float16)).verdict == "reduced_precision"


def test_a_kernel_that_is_unstable_in_one_layout_computes_the_same_mathematics():
    """GroupNorm on the CPU, in channels last, on images that are mostly background."""

    def run(layout):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.Conv2d(3, 8, 3, padding=1), torch.nn.GroupNorm(8, 8), torch.nn.SiLU()
        )
        x = torch.zeros(4, 3, 128, 128)
        x[:, :, 20:40, 20:30] = torch.rand(4, 3, 20, 10)
        x, target = x.to(memory_format=layout), torch.randn(4, 8, 128, 128)
        with precaudit.trace(model.to(memory_format=layout), quiet=True) as traced:
            (model(x) - target).square().mean().backward()
        return traced

    diff = compare(run(torch.contiguous_format), run(torch.channels_last))
    assert diff.verdict == "reduction_order" or diff.cause == "wrong_kernel"


def test_an_unaudited_op_on_the_way_allows_no_rounding_verdict():
    """It gets equal bits in both runs, so the shadows do agree."""
    x = data()[0]
    diff = compare(traced_call(lambda: only_fp32(x).sum(1)), traced_call(lambda: only_fp32(x).flip(1).sum(1)))
    assert all(value.agrees for value in diff.values)
    assert (diff.verdict, diff.origin.op) == ("undetermined", "kernels.only_fp32")
    beside = traced_call(lambda: (only_fp32(x), (x * 2).flip(1).sum(1))[1])
    assert compare(traced_call(lambda: (x * 2).sum(1)), beside).verdict == "reduction_order"


def test_other_arguments_before_an_unaudited_op_are_still_a_bug():
    x = data()[0]
    diff = compare(*(traced_call(lambda gain=gain: only_fp32(x * gain)) for gain in (2.0, 2.5)))
    assert (diff.cause, diff.origin.op) == ("different_arguments", "aten.mul")


def test_a_fault_survives_saving(tmp_path):
    through("element").save(tmp_path / "b.precaudit")
    assert compare(through(None), precaudit.load(tmp_path / "b.precaudit")).cause == "wrong_kernel"

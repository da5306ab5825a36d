"""The references of CUDA's fp8 products, its CTC loss and its attention over packed sequences."""

import pytest
import stand_ins
import torch
import torch.nn.functional as F
from common import gap
from recorded import measure_op
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import ScalingType
from torch.testing._internal.common_quantized import to_blocked

import precaudit

aten = torch.ops.aten
FP8 = torch.float8_e4m3fn


def fp8(*shape):
    return torch.randn(shape).to(FP8)


def scales(*shape):
    return 2.0 ** torch.randint(-3, 3, shape)


def own_error(op, args, true):
    (record,) = measure_op(op.default, args, None, true.bfloat16())
    return record.own.rel


@pytest.mark.parametrize("dtype", [FP8, torch.float32])
def test_only_an_fp8_result_is_scaled(dtype):
    a, b, one = fp8(16, 16), fp8(16, 16).T, torch.tensor(1.0)
    with precaudit.trace(quiet=True) as run:
        torch._scaled_mm(a, b, one, one, scale_result=one * 4, out_dtype=dtype)
    assert run.ops[-1].own.rel < 0.05 and not run.unaudited


@pytest.mark.parametrize(("factor", "right"), [(4, True), (1, False)])
def test_cublas_multiplies_by_the_results_scale(factor, right):
    a, b, one = fp8(16, 16), fp8(16, 16).T, torch.tensor(1.0)
    result = (a.float() @ b.float() * factor).to(FP8)
    (record,) = measure_op(aten._scaled_mm.default, (a, b, one, one, None, one * 4, FP8), None, result)
    assert (record.own.rel < 0.05) == right


@pytest.mark.skipif(
    not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_scaled_mm_v2", "CPU"),
    reason="this torch has the op only on CUDA",
)
def test_scales_for_rows_by_recipe():
    a, b, left, right = fp8(16, 32), fp8(48, 32).T, scales(16, 1), scales(1, 48)
    with precaudit.trace(quiet=True) as run:
        F.scaled_mm(a, b, left, ScalingType.RowWise, right, ScalingType.RowWise)
    assert 0 < run.ops[-1].own.rel < 2**-8 and not run.unaudited


@pytest.mark.parametrize("version", [1, 2])
def test_scales_for_blocks(version):
    a, b, left, right = fp8(16, 384), fp8(256, 384).T, scales(16, 3), scales(3, 2)
    true = (a.float() * left.repeat_interleave(128, 1)) @ (b.float() * right.kron(torch.ones(128, 128)))
    recipes = [ScalingType.BlockWise1x128.value], [ScalingType.BlockWise128x128.value]
    second = a, b, [left], recipes[0], [], [F.pad(right, (0, 0, 0, 1))], recipes[1], [], None, torch.bfloat16
    op, args = (aten._scaled_mm, (a, b, left, right)) if version == 1 else (aten._scaled_mm_v2, second)
    assert own_error(op, args, true) < 2**-8


@pytest.mark.parametrize("version", [1, 2])
def test_scales_in_tiles(version):
    a, b, sizes = fp8(160, 192), fp8(48, 192), (scales(160, 6), scales(48, 6))
    true = (a.float() * sizes[0].repeat_interleave(32, 1)) @ (b.float() * sizes[1].repeat_interleave(32, 1)).T
    left, right = (to_blocked(size).to(torch.float8_e8m0fnu) for size in sizes)
    recipe = [ScalingType.BlockWise1x32.value], [1]
    second = a, b.T, [left], *recipe, [right], *recipe, None, torch.bfloat16
    op, args = (aten._scaled_mm, (a, b.T, left, right)) if version == 1 else (aten._scaled_mm_v2, second)
    assert own_error(op, args, true) < 2**-8


@pytest.mark.parametrize("divided", ["rows", "terms"])
def test_scaled_groups(divided):
    ends, groups = torch.tensor([16, 48], dtype=torch.int32), (slice(0, 16), slice(16, 48))
    if divided == "rows":
        a, b, left, right = fp8(48, 32), fp8(2, 32, 64), scales(48), scales(2, 64)
        parts = [a[g].float() @ b[i].float() * left[g, None] * right[i] for i, g in enumerate(groups)]
        true = torch.cat(parts)
    else:
        a, b, left, right = fp8(32, 48), fp8(48, 64), scales(64), scales(128)
        outer = [x.outer(y) for x, y in zip(left.chunk(2), right.chunk(2), strict=True)]
        true = torch.stack([a[:, g].float() @ b[g].float() * outer[i] for i, g in enumerate(groups)])
    assert own_error(aten._scaled_grouped_mm, (a, b, left, right, ends), true) < 2**-8


def test_cudnns_ctc_loss():
    logits, targets = torch.randn(12, 3, 5, requires_grad=True), torch.randint(1, 5, (9,), dtype=torch.int32)
    scores, lengths = logits.log_softmax(-1), ([12] * 3, [4, 2, 3])
    loss = F.ctc_loss(scores, targets, *lengths, reduction="none")
    results = loss.detach(), *torch.autograd.grad(loss.sum(), logits)
    args = scores.detach(), targets, *lengths, 0, True, False
    records = measure_op(aten._cudnn_ctc_loss.default, args, None, results)
    assert [op.output for op in records] == ["out", "gradient"] and all(op.own.rel < 1e-5 for op in records)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (3, 0)])
def test_attention_over_packed_sequences(window):
    starts, inputs = torch.tensor([0, 9, 24], dtype=torch.int32), torch.randn(3, 24, 2, 16)
    wide, inputs = inputs.double().requires_grad_(), inputs.requires_grad_()
    options = {"lower_right": True, "causal": False, "left": window[0], "right": window[1]}
    mask = torch.block_diag(*(stand_ins.visible(n, n, **options) for n in (9, 15)))
    true = F.scaled_dot_product_attention(*wide.transpose(1, 2), mask).transpose(0, 1)
    true.square().sum().backward()
    with stand_ins.installed(), precaudit.trace(quiet=True) as run:
        out = varlen_attn(*inputs, starts, starts, 15, 15, window_size=window)
        out.square().sum().backward()
        assert gap(run.shadow(out), true) < 1e-13 and gap(run.shadow(inputs.grad), wide.grad) < 1e-13
    records = [op for op in run.ops if "varlen" in op.site.op]
    assert len(records) == 5 and all(op.bound.probable <= 1 for op in records) and not run.unaudited

"""Runs whose rounding reaches the shadows themselves."""

import pytest
import torch
from common import autocast, data, loss_of, net, traced_call, traced_fit
from compare_kit import BF16, Apply
from corpus import SortedExperts
from torch import nn

import precaudit
from precaudit import compare


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_weights_rounded_before_the_trace(dtype):
    x, y = data()
    full = traced_fit(net(norm=True), (x, y), steps=2)
    diff = compare(full, traced_fit(net(norm=True).to(dtype), (x.to(dtype), y), steps=2))
    assert (diff.verdict, diff.basis) == ("reduced_precision", "structure")
    assert (
        compare(full, traced_fit(net(norm=True).to(dtype).float(), (x, y), steps=2)).verdict
        == "reduced_precision"
    )
    other = traced_fit(net(norm=True, act=nn.Hardtanh()).to(dtype), (x.to(dtype), y), steps=2)
    assert compare(full, other).verdict == "undetermined"
    assert "reference=" in compare(full, other).remedy


def test_rounding_both_runs_weights_gives_a_verdict():
    x, y = data()
    wide = traced_fit(net().bfloat16().float(), (x.bfloat16().float(), y))
    assert compare(wide, traced_fit(net().bfloat16(), (x.bfloat16(), y))).basis == "shadows"
    assert (
        compare(wide, traced_fit(net(act=nn.Hardtanh()).bfloat16(), (x.bfloat16(), y))).verdict
        == "different_math"
    )


def test_two_different_roundings_are_not_other_inputs():
    x = data()[0]
    runs = [traced_call(lambda m=m, t=t: m(x.to(t)), m) for t in (BF16, torch.float16) for m in [net().to(t)]]
    assert compare(*runs).verdict == "undetermined"


def test_an_escape_does_not_excuse_a_typed_constant():
    x = torch.rand(1000)

    def run(gain):
        with autocast(BF16):
            return traced_call(lambda: ((x[None] @ x[:, None]).item(), x * gain)[1])

    assert compare(run(1.0), run(1.0001)).verdict == "different_math"


def test_a_flip_that_indexes_in_python_is_no_bug():
    scores, table = torch.tensor([[1.0, 1.001]]), torch.randn(2, 50)

    def run(dtype):
        return traced_call(lambda: table[scores.to(dtype).argmax().item()] * 2)

    diff = compare(run(torch.float32), run(BF16))
    assert diff.verdict == "undetermined" and "argmax" in diff.amplifier.op


def test_a_flip_that_sets_a_shape():
    x = torch.rand(5000)
    diff = compare(*(traced_call(lambda t=t: x[x.to(t) > 0.3].sum()) for t in (torch.float32, BF16)))
    assert (diff.verdict, diff.basis, diff.amplifier.op) == ("reduced_precision", "structure", "aten.gt")
    other = traced_call(lambda: x[x.bfloat16() > 0.4].sum())
    assert compare(traced_call(lambda: x[x > 0.3].sum()), other).verdict == "undetermined"


@pytest.mark.parametrize("fused", [False, True])
def test_loss_scaling_that_skips_no_step(fused):
    def run(enabled, lr=1e-3):
        model, scaler = net(), torch.amp.GradScaler("cpu", 256.0, enabled=enabled)
        optimizer = torch.optim.Adam(model.parameters(), lr, fused=fused)
        with precaudit.trace(model, quiet=True) as traced:
            for _ in range(3):
                optimizer.zero_grad()
                with autocast(torch.float16 if enabled else None):
                    loss = loss_of(model, data())
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
        return traced

    scaled = run(True)
    assert not scaled.steps[0].skipped
    assert compare(run(False), scaled).verdict == "reduced_precision"
    assert compare(run(False, lr=2e-3), scaled).verdict == "different_math"


def test_rounded_weights_do_not_excuse_another_slice():
    def run(column, dtype):
        x, y = data()
        return traced_fit(net(act=Apply(lambda h: h + 0.01 * h[:, column, None])).to(dtype), (x.to(dtype), y))

    assert compare(run(0, torch.float32), run(0, BF16)).verdict == "reduced_precision"
    assert compare(run(0, torch.float32), run(1, BF16)).verdict == "undetermined"


def test_a_flip_does_not_excuse_another_slice():
    x = torch.rand(5000)
    whole = traced_call(lambda: x[x > 0.3].sum())
    assert compare(whole, traced_call(lambda: x[1:][x[1:].bfloat16() > 0.3].sum())).verdict == "undetermined"


def test_flipped_counts_that_split_a_tensor():
    full, half, parts = (
        traced_fit(SortedExperts(), data(2048), dtype=dtype, parts=n)
        for dtype, n in ((None, 1), (BF16, 1), (BF16, 2))
    )
    diff = compare(full, half)
    assert (diff.verdict, diff.basis, diff.amplifier.op) == ("reduced_precision", "structure", "aten.argmax")
    assert compare(half, parts).verdict == "undetermined"


@pytest.mark.parametrize(
    "term",
    [
        lambda h, wrong: h.view(-1, 6 + 2 * wrong, 8 - 2 * wrong).softmax(2).flatten(1),
        lambda h, wrong: torch.layer_norm(h, h.shape[1 - wrong :]),
        lambda h, wrong: torch.arange(wrong, 48 + wrong) / 48,
    ],
    ids=["heads", "normalised dimensions", "positions"],
)
def test_rounded_weights_do_not_hide_another_size(term):
    def run(wrong, dtype):
        return traced_fit(net(act=Apply(lambda h: h + 0.01 * term(h, wrong))).to(dtype).float(), data())

    right = compare(run(0, torch.float32), run(0, BF16))
    assert right.verdict == "reduced_precision" and right.summary.startswith("Rounding, to judge by the ops")
    assert compare(run(0, torch.float32), run(1, BF16)).verdict == "undetermined"


def test_rounded_weights_may_route_other_rows():
    def routed(h):
        chosen = (h.flatten() > 0).nonzero()[:, 0]
        return h + 0.01 * h.flatten()[chosen].sum() / 6000

    a, b = (traced_fit(net(act=Apply(routed)).to(d).float(), data(256)) for d in (torch.float32, BF16))
    sizes = [{op.shape for op in run.ops if op.site.op == "aten.index"} for run in (a, b)]
    assert sizes[0] != sizes[1]
    assert compare(a, b).verdict == "reduced_precision"

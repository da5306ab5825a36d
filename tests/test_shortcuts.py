"""The fast ways to summarise and to tally give the answers of the plain ways."""

import math
from dataclasses import asdict

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import precaudit
from precaudit.capture import ledger, summaries, tally

LARGE = summaries.COMPILED_FROM


def every_rounding_case():
    """Each finite fp16 and bf16 number below 1e30, the tie above it, and the neighbours of both."""
    words = torch.arange(-(1 << 15), 1 << 15).short()
    found = []
    for dtype in (torch.float16, torch.bfloat16):
        x, above = (w.view(dtype).double() for w in (words, words + 1))
        found += [x.float(), ((x + above) / 2).float()]
    x = torch.cat([*found, torch.tensor([65520.0, -65520.0])])
    x = x[x.abs() < 1e30]
    return torch.cat([x, x.nextafter(x + math.inf), x.nextafter(x - math.inf), torch.zeros(1024)])


def with_one(value):
    return torch.randn(LARGE).index_fill(0, torch.tensor(5000), value)


def misaligned():
    return torch.frombuffer(bytearray(4 * LARGE + 5), dtype=torch.float32, offset=5).normal_()


CASES = {
    "roundings": (every_rounding_case, None, True),
    "a tail": (lambda: torch.randn(LARGE + 7), None, True),
    "a transpose": (lambda: torch.randn(1031, 517).T, None, True),
    "a shard": (lambda: torch.randn(512, 1024), ((1024, 1024), (512, 0)), True),
    "a shard that starts within a row": (lambda: torch.randn(LARGE), ((2 * LARGE,), (100,)), False),
    "an odd address": (misaligned, None, True),
    "NaN": (lambda: with_one(math.nan), None, False),
    "a mask": (lambda: with_one(torch.finfo().min), None, False),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("identity", [False, True])
def test_the_compiled_scan_equals_the_torch_one(case, identity, monkeypatch):
    pytest.importorskip("numba")
    make, shard, compiles = CASES[case]
    x, taken, scan = make(), [], summaries._scan_compiled
    monkeypatch.setattr(summaries, "_scan_compiled", lambda *args: taken.append(scan(*args)) or taken[-1])

    def summary():
        return asdict(summaries.summarise(x, None, identity=identity, bag=identity, shard=shard)())

    fast = summary()
    monkeypatch.setattr(summaries, "compiled_scan", lambda: None)
    plain = summary()
    assert [bool(count) for count in taken] == [compiles, False]
    size = np.abs(plain["real"]).max()
    np.testing.assert_allclose(fast.pop("real"), plain.pop("real"), rtol=0, atol=1e-13 * size)
    assert fast.pop("total") == pytest.approx(plain.pop("total"), abs=1e-13 * size)
    assert fast == plain


def test_a_scanned_weight_can_still_be_resized():
    model = torch.nn.Linear(1024, LARGE // 1024)
    with precaudit.trace(model, quiet=True):
        model(torch.randn(1, 1024)).sum().backward()
    assert model.weight.untyped_storage().resizable() and model.weight.grad.untyped_storage().resizable()


@pytest.mark.parametrize("mode", ["fp32", "tf32", "bf16"])
@pytest.mark.parametrize("own_only", [False, True])
def test_a_record_does_not_depend_on_its_batch(mode, own_only, monkeypatch):
    pairs = []

    def both_ways(samples):
        together = tally.tally(samples)
        alone = [tally.tally([sample])[0] for sample in sorted(samples, key=lambda sample: sample.node)]
        pairs.extend(zip(*(sorted(found, key=place) for found in (together, alone)), strict=True))
        return together

    def place(record):
        return record.node, record.output

    monkeypatch.setattr(ledger, "tally", both_ways)
    w = torch.randn(32, 1)
    with precaudit.trace(quiet=True, own_only=own_only), precaudit.precision(mode):
        for n in (1, 2, 7, 9, 63, 65, 300, 600, 1000):
            y = (torch.randn(n, 32) @ w).exp() + 1
            (-y).mul_(1.5).log()
            y.add_(1e-9).half().mul(1e-7)
    assert len(pairs) > 50
    for together, alone in pairs:
        assert tree_leaves(asdict(together)) == [
            pytest.approx(x, rel=1e-11, abs=0, nan_ok=True) if isinstance(x, float) else x
            for x in tree_leaves(asdict(alone))
        ]

"""Error statistics, sketches and hashes."""

import math

import numpy as np
import pytest
import torch

from precaudit import FORMATS, ulp_error
from precaudit.numerics import sketch, stats, weights
from precaudit.records.ops import ULP_BINS

CPU = torch.device("cpu")


def sketched(flat, offset=0):
    terms = sum(sketch.term(row, block) for row, block in sketch.blocks(flat, offset))
    return torch.from_numpy(sketch.folded(terms.cpu().numpy()))


@pytest.mark.parametrize("n", [1, 2, 7, 1000])
def test_error_columns_equal_the_obvious_formulas(n, device):
    true = torch.randn(3, n, dtype=torch.float64)
    got = true * (1 + 1e-6 * torch.randn(3, n, dtype=torch.float64) ** 3)
    found = stats.error_columns((got - true).to(device), true.to(device), FORMATS["fp32"], ULP_BINS)
    for row, a, b in zip(found.tolist(), got, true, strict=True):
        ulps = ulp_error(a, b, "fp32").numpy()
        ranks = np.quantile(ulps, [0.5, 0.99, 1], method="inverted_cdf")
        want = [((a - b).norm() / b.norm()).item(), (a - b).abs().max().item(), *ranks, ulps.argmax()]
        assert row[:6] == pytest.approx(want, rel=1e-6)
        assert row[6:] == np.bincount(np.searchsorted(ULP_BINS, ulps), minlength=len(ULP_BINS) + 1).tolist()


@pytest.mark.parametrize("size", [0, 1e-300, 1, 1e300, math.inf])
def test_norms_neither_overflow_nor_vanish(size):
    rows = torch.tensor([[3 * size, -4 * size]], dtype=torch.float64)
    assert stats.norms(rows).item() == pytest.approx(5 * size, abs=0)


@pytest.mark.parametrize(("rel", "bits"), [(0, 24), (1e-20, 24), (2.0**-10, 10), (3, 0), (math.inf, 0)])
def test_correct_bits(rel, bits):
    assert stats.correct_bits(rel, FORMATS["fp32"]) == bits


def test_a_sketch_is_linear_and_keeps_the_norm(device):
    a, b = torch.randn(2, 300_001, dtype=torch.float64, device=device)
    torch.testing.assert_close(sketched(a - 2 * b), sketched(a) - 2 * sketched(b), rtol=0, atol=1e-10)
    for x in (a, torch.ones_like(a), a**9):
        assert 0.7 < sketched(x).norm() / x.norm() < 1.4


@pytest.mark.parametrize("index", [0, 1023, 1024, 262_144, 300_000])
def test_sketches_and_digests_see_every_element(index):
    x = torch.randn(300_001)
    y = x.clone()
    y[index] = torch.nextafter(y[index], y[index] + 1)
    assert 0.25 < sketched((y - x).double()).norm() / (y - x).norm() < 2.5
    assert sketch.digest(x) != sketch.digest(y)


@pytest.mark.parametrize("cut", [1, 1024, 2500])
def test_the_sketches_of_shards_add_up(cut):
    x = torch.randn(5000, dtype=torch.float64)
    torch.testing.assert_close(sketched(x[:cut]) + sketched(x[cut:], cut), sketched(x), rtol=0, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool, torch.int64])
def test_a_digest_follows_indices_and_not_memory(dtype, device):
    x = (torch.randn(37, 101) * 3).round().to(dtype)
    shifted = torch.cat([x[0, :1], x.view(-1)])[1:]
    assert sketch.digest(x) == sketch.digest(x.T.contiguous().T.to(device)).cpu() == sketch.digest(shifted)
    assert sketch.digest(x) != sketch.digest(x.flip(0))


def test_a_bag_ignores_order_and_padding():
    x = torch.randn(999, dtype=torch.float64)
    assert (
        sketch.bag(x)
        == sketch.bag(x.flip(0))
        == sketch.bag(x[:5]) + sketch.bag(torch.cat([x[5:], 0 * x.abs()]))
    )
    assert sketch.bag(x) != sketch.bag(x[1:])


@pytest.mark.parametrize("length", [5, 8192, 4099])
def test_a_row_has_the_same_sketch_in_any_batch(length):
    rows = torch.randn(6, length, dtype=torch.float64)
    whole = sketch.row_sketches(rows, 4)
    torch.testing.assert_close(sketch.row_sketches(rows[2:4], 4), whole[2:4], rtol=0, atol=1e-11)
    assert torch.pdist(whole).min() > 0.1


def test_weights_depend_on_the_index_alone_and_leave_the_generator_alone():
    before = torch.get_rng_state()
    few, many = weights.reals(99, 10, 2, CPU).clone(), weights.reals(99, 50_000, 2, CPU)
    assert torch.equal(few, many[:10]) and torch.equal(before, torch.get_rng_state())
    assert many.abs().min() > 0.4 and many.square().mean() == pytest.approx(1, abs=0.01)

"""Waves against their definition, and the property that placing shards rests on."""

import numpy as np
import pytest
import torch

from precaudit.capture.devices.staging import Staging
from precaudit.capture.scan.elements import Elements
from precaudit.capture.scan.twins import Twins
from precaudit.numerics import waves


def products(x):
    found = Elements(x[None], Twins(), Staging()).wave_products()
    return found and [part[0] for part in found()]


def waves_of(x):
    return waves.as_complex(waves.from_products(products(x)[0]))


@pytest.mark.parametrize("shape", [(), (7,), (3, 5), (2, 3, 4, 5), (600, 300)])
def test_waves_are_the_fourier_sums_that_define_them(shape):
    x = torch.randn(shape, dtype=torch.float64)
    indices = np.array(list(np.ndindex(shape)), dtype=np.int64).reshape(x.numel(), len(shape))
    expected = x.numpy().reshape(-1) @ waves.turns(indices) / 2
    np.testing.assert_allclose(waves_of(x), expected, rtol=0, atol=1e-13 * x.norm())
    np.testing.assert_allclose(products(x)[-2:], [x.abs().sum(), x.square().sum()], rtol=1e-12)


@pytest.mark.parametrize("dim", range(3))
def test_turned_shards_add_up_to_the_whole_only_in_their_own_places(dim):
    x = torch.randn(6, 6, 40_000, dtype=torch.float64)
    shards = [waves_of(shard) for shard in x.chunk(2, dim)]
    offsets = np.zeros((2, 3), dtype=np.int64)
    offsets[1, dim] = x.shape[dim] // 2
    right, swapped = ((waves.turns(offsets) * order).sum(0) for order in (shards, shards[::-1]))
    assert np.linalg.norm(right - waves_of(x)) < 1e-14 * x.norm()
    assert np.linalg.norm(swapped - waves_of(x)) > 0.01 * x.norm()


def test_a_broadcast_vector_s_waves_follow_from_its_own():
    bias = torch.randn(9, dtype=torch.float64)
    expected = waves_of(bias.expand(4, 5, 9))
    np.testing.assert_allclose(waves_of(bias) * waves.spread((4, 5, 9), 1), expected, atol=1e-13)


def test_masked_elements_count_as_zero():
    x = torch.tensor([1.0, float("nan"), -float("inf"), 2.0])
    np.testing.assert_equal(products(x), products(torch.tensor([1.0, 0.0, 0.0, 2.0])))

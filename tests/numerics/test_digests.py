"""Digests match through fp64's noise, and through nothing larger."""

import numpy as np
import pytest

from precaudit.numerics import digests

RNG = np.random.default_rng(0)
ROWS = RNG.standard_normal((50_000, 4)) * 10.0 ** RNG.integers(-200, 200, (50_000, 1))


def test_noise_never_parts_two_rows():
    noisy = ROWS * (1 + RNG.uniform(-4e-12, 4e-12, ROWS.shape))
    x, y = digests.of_rows(ROWS), digests.of_rows(noisy)
    assert (x != y).any() and not digests.differing(x, y)
    labels = digests.classes(np.concatenate([x, y]))
    assert np.array_equal(*labels.reshape(2, -1)) and len(set(labels)) == len(ROWS)


@pytest.mark.parametrize("other", [ROWS * (1 + 1e-10), -ROWS, ROWS[:, ::-1], ROWS * 2, ROWS * 0])
def test_other_rows_share_no_digest(other):
    assert digests.differing(digests.of_rows(ROWS), digests.of_rows(other)) == len(ROWS)


def test_one_fp32_step_in_one_element_shows():
    x = RNG.standard_normal(256).astype(np.float32)
    for i in np.flatnonzero(abs(x) > 0.01):
        y = x.copy()
        y[i] = np.nextafter(y[i], np.inf)
        assert digests.differing(*(digests.of_whole(each.astype(np.float64)) for each in (x, y)))


def test_a_sequence_has_one_digest_under_any_padding():
    tokens = np.array([[7, 8, 9, 0, 0], [1, 1, 7, 8, 9], [8, 7, 9, 0, 0]], dtype=np.float64)
    padded = digests.of_sequences(tokens, tokens > 1)[tokens > 1].reshape(3, 3)
    alone = digests.of_sequences(tokens[:1, :3], np.ones((1, 3), dtype=bool))
    assert (padded[:2] == alone[0, 0]).all() and (padded[2] != alone[0, 0]).all()

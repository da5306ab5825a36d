"""Sketches that can be moved, so that a shard is sketched without knowing where in the whole it lies.

Wave `k` of a tensor is `sum(x[i] * exp(2 pi j (f_k . i)))` over its indices `i`, with one fixed frequency for
each axis. Moving the tensor by `o` turns that by `exp(2 pi j (f_k . o))`. So the waves of a whole are the sum
of its shards' waves, each turned by its offset, and `compare` can try one placement after another.

Axes are counted from the last, as in broadcasting. Nothing here needs torch.

Waves weigh a difference that is constant along an axis less than a random one, by up to the root of that
axis' length. For such a difference in a sharded result, a comparison's `resolution` is too small by that
factor.
"""

import hashlib
from functools import cache

import numpy as np

COUNT = 4
"""Waves of a tensor. Each is stored as two reals: first all real parts, then all imaginary ones."""
TURN = 1 << 31
"""Phases are whole numbers modulo this. In floating point, a large index would lose the phase's digits."""
_WAVES = np.arange(COUNT)


@cache
def frequencies(axis: int) -> tuple[int, ...]:
    """For the axis that has this many after it. They are odd, so that no two indices have one phase."""
    digests = (hashlib.sha256(f"wave {axis} {k}".encode()).digest() for k in range(COUNT))
    return tuple(int.from_bytes(digest[:4], "big") % TURN | 1 for digest in digests)


def turns(offsets: np.ndarray) -> np.ndarray:
    """For `[pieces, axes]` offsets, the `[pieces, COUNT]` factors that move each piece's waves there."""
    phases = np.zeros((len(offsets), COUNT), dtype=np.int64)
    for axis, along in enumerate(offsets.T[::-1]):
        phases += along[:, None] % TURN * np.array(frequencies(axis)) % TURN
    return np.exp(2j * np.pi * (phases % TURN / TURN))


def spread(shape: tuple[int, ...], axes: int) -> np.ndarray:
    """The factors by which the waves of a tensor with that many `axes` grow as it is broadcast to `shape`."""
    factors = np.ones(COUNT, dtype=complex)
    for axis, size in enumerate(shape[: len(shape) - axes]):
        offsets = np.zeros((size, len(shape)), dtype=np.int64)
        offsets[:, axis] = np.arange(size)
        factors *= turns(offsets).sum(0)
    return factors


def as_complex(stored: np.ndarray) -> np.ndarray:
    return stored[..., :COUNT] + 1j * stored[..., COUNT:]


def as_reals(waves: np.ndarray) -> np.ndarray:
    return np.concatenate([waves.real, waves.imag], -1)


def first_only(stored: np.ndarray) -> np.ndarray:
    """Stored waves of which the first stands for all. That still places a tensor, and tells less of it."""
    return np.where(np.arange(2 * COUNT) % COUNT == 0, stored, 0.0)


def from_products(products: np.ndarray) -> np.ndarray:
    """The stored waves, from `rows.T @ x @ columns` with tables that hold cosines and then sines.

    They are scaled so that their norm estimates the tensor's.
    """
    cosines, sines = _WAVES, _WAVES + COUNT
    real = products[..., cosines, cosines] - products[..., sines, sines]
    imaginary = products[..., cosines, sines] + products[..., sines, cosines]
    return np.concatenate([real, imaginary], -1) / COUNT**0.5

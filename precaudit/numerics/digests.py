"""Digests that tell whether two vectors are equal up to fp64's noise, and from which neither can be solved.

A vector gives three sizes, whose logarithms are a point in space. A digest is the hash of the cell of a grid
in which that point lies. Noise may carry a point over the edge of a cell, so there are four grids, each
shifted along the diagonal by a quarter of a cell. Each coordinate of two near points can straddle an edge of
only one grid, so at least one of their four digests is equal.

Nothing here needs torch. These definitions are part of the file format.
"""

import sys
from functools import lru_cache
from itertools import pairwise

import numpy as np

COUNT = 4
"""Digests of one vector. They are stored as whole fp64 numbers."""
ROW_CELLS, WHOLE_CELLS = 2.0**35, 2.0**40
"""Cells in each doubling of a size. Rows that are 5e-12 apart then share a digest, and so do whole values
that are 1.6e-13 apart. Rows get more room because their projections are long sums, in no fixed order."""
_TOKEN_BITS = 30
"""Token ids are exact in these, and the projection of an embedding loses fp64's noise."""


def scramble(z: np.ndarray) -> np.ndarray:
    """SplitMix64."""
    z = (z + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@lru_cache(maxsize=1024)
def _weights(stream: int, rows: int, columns: int) -> np.ndarray:
    """Between 1 and 2."""
    counters = np.arange(rows * columns, dtype=np.uint64) + np.uint64(stream << 48)
    return 1 + (scramble(counters) >> np.uint64(12)).reshape(rows, columns) * 2.0**-52


def _stored(bits: np.ndarray) -> np.ndarray:
    return (bits >> np.uint64(12)).astype(np.float64)


def points(vectors: np.ndarray) -> np.ndarray:
    """For `[n, length]`, the `[n, 3]` logarithms. No term is negative, so that no sum magnifies noise."""
    vectors = np.where(np.isfinite(vectors), vectors, 0) / 1024  # and none overflows
    length = vectors.shape[1]
    sizes = np.maximum(vectors, 0) @ _weights(1, length, COUNT - 1)
    sizes -= np.minimum(vectors, 0) @ _weights(2, length, COUNT - 1)
    return np.log2(np.maximum(sizes, sys.float_info.min))


def of_points(found: np.ndarray, cells: float) -> np.ndarray:
    """The `[n, COUNT]` digests."""
    shifted = found[:, :, None] * cells + np.arange(COUNT) / COUNT
    digests = np.zeros((len(found), COUNT), dtype=np.uint64)
    for coordinate in np.floor(shifted).astype(np.int64).swapaxes(0, 1):
        digests = scramble(digests + coordinate.view(np.uint64))
    return _stored(digests)


def of_rows(rows: np.ndarray) -> np.ndarray:
    return of_points(points(rows), ROW_CELLS)


def of_whole(elements: np.ndarray) -> np.ndarray:
    return of_points(points(elements[None]), WHOLE_CELLS)[0]


def folded(sketch: np.ndarray) -> np.ndarray:
    """`COUNT` linear combinations of a sketch, with about its norm: too few to solve for a tensor."""
    weights = _weights(3, len(sketch), COUNT) - 1.5
    return sketch @ (weights * (12 / COUNT) ** 0.5)


def of_tokens(tokens: np.ndarray) -> np.ndarray:
    """One digest for each element."""
    return _stored(_token_bits(tokens))


def of_sequences(tokens: np.ndarray, marked: np.ndarray) -> np.ndarray:
    """For each position, one digest of all its row's tokens that are `marked` as it is, in their order."""
    bits, found = _token_bits(tokens), np.zeros(tokens.shape, dtype=np.uint64)
    for chosen in (marked, ~marked):
        places = chosen.cumsum(1).astype(np.uint64)
        total = np.where(chosen, scramble(bits + scramble(places)), np.uint64(0)).sum(1, keepdims=True)
        found = np.where(chosen, scramble(total), found)
    return _stored(found)


def of_documents(tokens: np.ndarray, marked: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """`of_sequences` for rows that hold several documents. Each gets the digest that it would have alone."""
    found = np.zeros(tokens.shape)
    for row in range(len(tokens)):
        for start, stop in pairwise(sorted({0, *np.flatnonzero(starts[row]), tokens.shape[1]})):
            document = slice(row, row + 1), slice(start, stop)
            found[document] = of_sequences(tokens[document], marked[document])
    return found


def document_starts(position_digests: np.ndarray) -> np.ndarray:
    """Where a row's positions count 0, 1 again. A lone 0 may be padding."""
    zero, one = of_tokens(np.array([0.0, 1.0]))
    starts = np.zeros(position_digests.shape, dtype=bool)
    starts[:, 1:-1] = (position_digests[:, 1:-1] == zero) & (position_digests[:, 2:] == one)
    return starts


def _token_bits(tokens: np.ndarray) -> np.ndarray:
    fraction, exponent = np.frexp(np.nan_to_num(tokens))
    rounded = np.ldexp(np.round(fraction * 2**_TOKEN_BITS), exponent - _TOKEN_BITS) + 0.0  # no negative zero
    return scramble(scramble(np.ascontiguousarray(rounded).view(np.uint64)))


def differing(x: np.ndarray, y: np.ndarray) -> int:
    """How many pairs of vectors, given by their digests, are not equal."""
    return int((x.reshape(-1, COUNT) != y.reshape(-1, COUNT)).all(1).sum())


def classes(digests: np.ndarray) -> np.ndarray:
    """A number for each of `[n, COUNT]` vectors, which equal vectors share."""
    groups = [np.unique(column, return_inverse=True)[1] for column in digests.T]
    labels, before = np.arange(len(digests)), None
    while before is None or (labels != before).any():
        before = labels
        for group in groups:
            least = np.full(len(labels), len(labels))
            np.minimum.at(least, group, labels)
            labels = least[group]
    return labels

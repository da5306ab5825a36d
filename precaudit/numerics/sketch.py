"""Small summaries that see every element of a tensor: linear sketches and hashes.

All are keyed by an element's index in row-major order, never by its place in memory, and none
synchronises a GPU. The elements lie along the last axis. Any axes before it count tensors, which are
summarised each on its own.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from precaudit.numerics import weights

WIDTH = 1024
BAG_FACTORS = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D
BUCKETS = 128
BY_ROW, BY_COLUMN, OF_SUMS, INNER, OUTER = 1, 2, 3, 4, 5
"""The streams of weights."""
MASKS = 3.38e38, 3.41e38, 1.79e308
"""The sizes of the lowest floats: those of bf16 and fp32 lie between the first two, and fp64's beyond."""
SUSPECT = 1e37
"""A sketch this large, or NaN, may hold masked elements."""


def blocks(flat: Tensor, offset: int = 0) -> Iterator[tuple[int, Tensor]]:
    """`flat`, which starts `offset` elements into a whole, as (first row, `[rows, WIDTH]`), zero-padded."""
    rows_at_once = 256 if flat.is_cpu else 1 << 15  # on the CPU a block stays in the cache between passes
    row, before = divmod(offset, WIDTH)
    start, (*tensors, n) = 0, flat.shape
    while start < n:
        rows = min(rows_at_once, (n - start) // WIDTH)
        if before or not rows:
            part = flat[..., start : start + WIDTH - before]
            block = flat.new_zeros(*tensors, 1, WIDTH)
            block[..., 0, before : before + part.shape[-1]] = part
            start, before = start + part.shape[-1], 0
        else:
            block = flat[..., start : start + rows * WIDTH].view(*tensors, rows, WIDTH)
            start += rows * WIDTH
        yield row, block
        row += block.shape[-2]


def folded(terms: np.ndarray) -> np.ndarray:
    """A sketch of 256 numbers from the sum of its blocks' terms. Its norm is the tensor's, to about 10%."""
    signed, tensors = terms * weights.array(BY_COLUMN, WIDTH, 2).T, terms.shape[:-2]
    return signed.reshape(*tensors, 2, -1, BUCKETS).sum(-2).reshape(*tensors, -1) * 0.5**0.5


def digest_of(sums: Sequence[Sequence[Tensor]]) -> Tensor:
    """A 64-bit digest, from the `word_sums` of each block."""
    if not sums:
        return torch.zeros((), dtype=torch.int64, device="cpu")
    by_column, by_row = zip(*sums, strict=True)
    joined = torch.cat([sum(by_column[1:], by_column[0]), *by_row], -1)
    return (_mix(joined) * weights.integers(OF_SUMS, joined.shape[-1], joined.device)).sum(-1)


def word_sums(block: Tensor) -> tuple[Tensor, Tensor]:
    """The wrapping sums of a block's columns and of its rows, read as 64-bit words."""
    flat = block.reshape(-1)
    if flat.storage_offset() * flat.itemsize % 8:
        flat = flat.clone()
    words = flat.view(torch.int64).view(*block.shape[:-1], -1)
    return words.sum(-2), words.sum(-1)


def term(row: int, block: Tensor) -> Tensor:
    """What an fp64 block that starts at `row` contributes to a sketch."""
    return weights.reals(BY_ROW, row + block.shape[-2], 2, block.device)[row:].T @ block


def digest(tensor: Tensor) -> Tensor:
    """A hash of all the tensor's bits."""
    return digest_of([word_sums(block) for _, block in blocks(tensor.contiguous().view(-1))])


def bag(flat: Tensor) -> Tensor:
    """A hash of fp64 elements that ignores their order and zeros, and adds up over parts."""
    return _mix(_mix(flat.view(torch.int64)).mul_(BAG_FACTORS[0])).sum(-1) * BAG_FACTORS[1]


def row_sketches(rows: Tensor, columns: int) -> Tensor:
    """`columns` projections of each row of fp64 elements."""
    inner = inner_length(rows.shape[-1])
    if inner < rows.shape[-1]:
        parts = rows.reshape(-1, inner) @ weights.reals(INNER, inner, 1, rows.device)[:, 0]
        rows = parts.view(*rows.shape[:-1], -1)
    return rows @ weights.reals(OUTER, rows.shape[-1], columns, rows.device)


def unmasked(x: Tensor, *, narrow: bool = False) -> Tensor:
    """Where fp64 `x` is not NaN, infinite, or the lowest float, which fills masks and would swamp a norm.

    Values that came from a `narrow` format cannot lie beyond fp32's lowest.
    """
    size = x.abs()
    ordinary = size <= MASKS[0]
    return ordinary if narrow else ordinary | ((size >= MASKS[1]) & (size < MASKS[2]))


@lru_cache(maxsize=1024)
def inner_length(length: int) -> int:
    """Long rows are projected in two stages, so that their weights stay small."""
    if length <= 4096:
        return length
    return next((d for d in range(4096, 31, -1) if length % d == 0), length)


def _mix(words: Tensor) -> Tensor:
    return (words >> 31).bitwise_and_((1 << 33) - 1).bitwise_xor_(words)

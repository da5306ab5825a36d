"""Orders of summation. Each adds along the first axis and rounds every partial sum to the terms' dtype."""

from functools import reduce

import numpy as np
import torch
from torch import Tensor

_TERMS = 1 << 22
"""How many products a pairwise matmul holds at once."""


def sequential(terms: Tensor) -> Tensor:
    """((t0 + t1) + t2) + ..."""
    return reduce(torch.add, terms.unbind())


def pairwise(terms: Tensor) -> Tensor:
    """(t0 + t1) + (t2 + t3): neighbours meet, level by level, and an odd one out moves up as it is."""
    while (n := len(terms)) > 1:
        terms = torch.cat([terms[0 : n - 1 : 2] + terms[1:n:2], terms[n - n % 2 :]])
    return terms[0]


def ring(terms: Tensor, start: int) -> Tensor:
    """Sequential, from one term and around to the one before it."""
    return sequential(terms.roll(-start, 0))


def rings(terms: Tensor) -> Tensor:
    """`ring` from every start, stacked."""
    total, twice = terms.clone(), torch.cat([terms, terms])
    for step in range(1, len(terms)):
        total += twice[step : step + len(terms)]
    return total


def fused_multiply_add(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """`a * b + c` rounded once to fp32, for fp32 values that are held in fp64.

    The product is exact in fp64, but the sum is not. Rounding it to odd there, with the help of its
    exact residual, keeps the second rounding from seeing a false tie.
    """
    product = a * b
    total = product + c
    moved = total - product
    residual = (product - (total - moved)) + (c - moved)
    inexact_and_even = (np.abs(residual) > 0) & (total.view(np.int64) & 1 == 0)
    np.nextafter(total, np.copysign(np.inf, residual), out=total, where=inexact_and_even)
    return total.astype(np.float32).astype(np.float64)


def matmul_sequential(a: Tensor, b: Tensor, splits: int = 1, fused: bool = True) -> Tensor:
    """`a @ b` in fp32, walking along K. With `splits`, K is cut into runs whose sums are added in turn."""
    length = -(-a.shape[-1] // splits)

    def runs(x: Tensor) -> np.ndarray:
        """[..., K] as [length, splits, ...], padded with zeros."""
        padded = torch.nn.functional.pad(x.double(), (0, length * splits - x.shape[-1]))
        return padded.unflatten(-1, (splits, length)).movedim((-1, -2), (0, 1)).contiguous().numpy()

    total = np.zeros((splits, *a.shape[:-1], b.shape[-1]), np.float64 if fused else np.float32)
    with np.errstate(all="ignore"):
        for x, y in zip(runs(a)[..., None], runs(b.mT)[..., None, :], strict=True):
            total = fused_multiply_add(x, y, total) if fused else total + (x * y).astype(np.float32)
    return sequential(torch.from_numpy(total).float())


def matmul_pairwise(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in fp32, with the rounded products added pairwise."""
    right = b.float().movedim(-2, 0)[..., None, :]
    tiles = a.float().split(max(1, _TERMS // b.numel()), -2)
    return torch.cat([pairwise(rows.movedim(-1, 0)[..., None] * right) for rows in tiles], -2)

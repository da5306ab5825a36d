"""The tables of weights that give a tensor's waves, which `numerics/waves.py` defines."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from precaudit.numerics import waves

PRODUCTS = 2 * waves.COUNT, 2 * waves.COUNT
"""The shape of a matrix that has been multiplied by both tables."""
_LONGEST = 1 << 18
"""Rows of a table of weights. A longer axis, such as a flat buffer's, gets no waves."""


def tables(shape: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor] | None:
    """The weights of the rows and of the columns of the matrix that a tensor of this shape is read as."""
    leading = cut(shape)
    if leading is None:
        return None
    rows, columns = shape[:leading], shape[leading:]
    return table(rows, len(columns), device), table(columns, 0, device)


@lru_cache(maxsize=1024)
def cut(shape: tuple[int, ...]) -> int | None:
    """How many leading axes to take as rows, so that both tables are short."""

    def longest(leading: int) -> int:
        return max(math.prod(shape[:leading]), math.prod(shape[leading:]))

    best = min(range(len(shape), -1, -1), key=longest)
    return best if longest(best) <= _LONGEST else None


@lru_cache(maxsize=128)
def table(sizes: tuple[int, ...], later: int, device: torch.device) -> Tensor:
    """Cosines and sines for each index into some axes, which have `later` ones after them."""
    phases = torch.zeros(1, waves.COUNT, dtype=torch.int64, device="cpu")
    for axis, size in enumerate(reversed(sizes), later):
        frequencies = torch.tensor(waves.frequencies(axis), device="cpu")
        along = torch.arange(size, device="cpu")[:, None] * frequencies
        phases = ((along[:, None] + phases) % waves.TURN).flatten(0, 1)
    angles = phases.double() * (2 * math.pi / waves.TURN)
    return torch.cat([angles.cos(), angles.sin()], 1).to(device, non_blocking=True)

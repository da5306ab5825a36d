"""The pass over a tensor that gives its waves, which `numerics/waves.py` defines. It waits for no GPU."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from precaudit.capture.scan import scans
from precaudit.numerics import waves

_LONGEST = 1 << 18
"""Rows of a table of weights. A longer axis, such as a flat buffer's, gets no waves."""


def products(x: Tensor) -> Tensor | None:
    """What `waves.from_products` takes, flattened, and then the sums of all sizes and of all squares."""
    leading = cut(tuple(x.shape))
    if leading is None or x.is_complex():
        return None
    if not x.numel():
        return torch.zeros(4 * waves.COUNT**2 + 2, dtype=torch.float64, device="cpu")
    rows = table(tuple(x.shape[:leading]), x.dim() - leading, x.device)
    columns = table(tuple(x.shape[leading:]), 0, x.device)
    matrix = x.reshape(len(rows), len(columns))
    at_once = max(1, (1 << 17 if x.is_cpu else 1 << 25) // len(columns))  # on the CPU it stays in the cache
    if len(rows) <= at_once:
        return _of_block(matrix, rows, columns)
    blocks = zip(matrix.split(at_once), rows.split(at_once), strict=True)
    return torch.stack([_of_block(block, weights, columns) for block, weights in blocks]).sum(0)


def _of_block(block: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    product, block, _ = scans.clean(lambda x: rows.T @ x @ columns, block.double())
    flat = block.reshape(-1)
    return torch.cat([product.view(-1), flat.abs().sum()[None], flat.dot(flat)[None]])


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

"""Fixed pseudo-random weights keyed by index: the same on every device and in every release."""

import numpy as np
import torch
from torch import Tensor

from precaudit.numerics.digests import scramble

_cache: dict[tuple[int, int, bool, torch.device], Tensor] = {}
_arrays: dict[tuple[int, int, bool], np.ndarray] = {}


def integers(stream: int, n: int, device: torch.device) -> Tensor:
    """`n` odd 64-bit integers."""
    return _table(stream, n, 1, False, device)[:n, 0]


def reals(stream: int, n: int, columns: int, device: torch.device) -> Tensor:
    """`[n, columns]` weights of random sign and mean square 1, none near zero, so every element counts."""
    return _table(stream, n, columns, True, device)[:n]


def _table(stream: int, n: int, columns: int, real: bool, device: torch.device) -> Tensor:
    key = stream, columns, real, device
    table = _cache.get(key)
    if table is None or table.shape[0] < n:
        table = _cache[key] = torch.from_numpy(array(stream, _rounded_up(n), columns, real)).to(device)
    return table


def array(stream: int, n: int, columns: int, real: bool = True) -> np.ndarray:
    """The same `[n, columns]` weights for NumPy."""
    values = _arrays.get((stream, columns, real))
    if values is None or len(values) < n:
        counters = np.arange(_rounded_up(n), dtype=np.uint64)[:, None] * np.uint64(16)
        bits = scramble(counters + np.arange(columns, dtype=np.uint64) + np.uint64(stream << 56))
        if real:
            sign = 1.0 - 2.0 * (bits & np.uint64(1))
            values = sign * (0.5 + (bits >> np.uint64(11)) * 2.0**-53) * (12 / 13) ** 0.5
        else:
            values = (bits | np.uint64(1)).view(np.int64)
        _arrays[stream, columns, real] = values
    return values[:n]


def _rounded_up(n: int) -> int:
    return 1 << max(10, (n - 1).bit_length())

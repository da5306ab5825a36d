"""The tensor-core model compiled with numba. `tensor_cores.py` states the model."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from precaudit.numerics.compiling import compiled
from precaudit.numerics.formats import FP32

_COLUMNS = 128
_EXPONENT = 0x7FF << 52
_FP32_BITS = -1 << 29
"""Masks an fp64 number down to the significand bits of a normal fp32 one."""
_MAX, _MIN_NORMAL, _MIN_SUBNORMAL = FP32.max, FP32.min_normal, FP32.min_subnormal


def kernel(a: Tensor, pa: Tensor, b: Tensor, pb: Tensor, length: int, bits: int, floor: int) -> Tensor:
    out = np.zeros((a.shape[0], a.shape[1], b.shape[2]))
    _accumulate(*(x.detach().numpy() for x in (a, pa, b, pb)), out, length, 2.0**bits, 2.0**floor)
    return torch.from_numpy(out)


@compiled
def _accumulate(a: Any, pa: Any, b: Any, pb: Any, out: Any, length: int, units: float, floor: float) -> None:
    """Every inner loop runs along a strip of one output row, so that it vectorises."""
    batches, rows, depth = a.shape
    scale, total = np.empty(_COLUMNS), np.empty(_COLUMNS)
    for n in range(batches):
        for first in range(0, b.shape[2], _COLUMNS):
            width = min(_COLUMNS, b.shape[2] - first)
            strip = b[n, :, first : first + width].copy()
            powers = pb[n, :, first : first + width].copy()
            for i in range(rows):
                acc = np.zeros(width)
                for start in range(0, depth, length):
                    stop = min(start + length, depth)
                    for j in range(width):
                        power = np.int64(np.float64(acc[j]).view(np.int64) & _EXPONENT).view(np.float64)
                        scale[j] = max(power, _MIN_NORMAL) if power else floor
                    for k in range(start, stop):
                        x = pa[n, i, k]
                        for j in range(width):
                            scale[j] = max(scale[j], x * powers[k, j])
                    for j in range(width):
                        scale[j] = units / scale[j]
                        total[j] = np.trunc(acc[j] * scale[j])
                    for k in range(start, stop):
                        x = a[n, i, k]
                        for j in range(width):
                            total[j] += np.trunc(x * strip[k, j] * scale[j])
                    for j in range(width):
                        exact = np.float64(total[j] / scale[j])
                        value = np.int64(exact.view(np.int64) & _FP32_BITS).view(np.float64)
                        if abs(value) < _MIN_NORMAL:
                            value = np.trunc(value / _MIN_SUBNORMAL) * _MIN_SUBNORMAL
                        if abs(value) > _MAX:
                            value *= np.inf
                        acc[j] = acc[j] if abs(acc[j]) > _MAX else value
                out[n, i, first : first + width] = acc

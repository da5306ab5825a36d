"""One compiled pass over fp32 rows for all that `sketch.py` takes many passes for. That file defines it."""

from typing import Any

import numpy as np

from precaudit.numerics.compiling import compiled
from precaudit.numerics.sketch import BAG_FACTORS, WIDTH

_FIRST, _SECOND = BAG_FACTORS


@compiled
def scan(block: Any, weights: Any, narrow: bool, bagged: bool) -> tuple[Any, ...]:
    """The sketch's term, the total, the bag, and the sums of words by column and by row.

    The last two have an entry each for fp32, fp16 and bf16. Those two and the total need `narrow`.
    `block` holds bytes, since weights that are mapped from a file can start at any address.
    """
    term, totals, bag = np.zeros((2, WIDTH)), np.zeros(WIDTH), 0
    columns, rows = np.zeros((3, WIDTH // 2), np.int64), np.zeros((3, len(block)), np.int64)
    x, half, brain = np.empty(WIDTH, np.float32), np.empty(WIDTH, np.uint16), np.empty(WIDTH, np.uint16)
    words, half_words, brain_words = x.view(np.int64), half.view(np.int64), brain.view(np.int64)
    x_bytes = x.view(np.uint8)
    for i in range(len(block)):
        first, second = weights[i, 0], weights[i, 1]
        for j in range(4 * WIDTH):
            x_bytes[j] = block[i, j]
        for j in range(WIDTH):
            term[0, j] += first * x[j]
            term[1, j] += second * x[j]
        rows[0, i] = _add_words(words, columns[0])
        if narrow:
            for j in range(WIDTH):
                totals[j] += x[j]
            for j in range(WIDTH):
                half[j], brain[j] = _fp16_bits(x[j]), _bf16_bits(x[j])
            rows[1, i], rows[2, i] = _add_words(half_words, columns[1]), _add_words(brain_words, columns[2])
        if bagged:
            for j in range(WIDTH):
                bag += _mix(_mix(np.float64(x[j]).view(np.int64)) * _FIRST)
    return term, totals.sum(), bag * _SECOND, columns, rows


@compiled
def _add_words(words: Any, columns: Any) -> int:
    total = 0
    for j in range(len(words)):
        columns[j] += words[j]
        total += words[j]
    return total


@compiled
def _mix(word: int) -> int:
    return word ^ ((word >> 31) & ((1 << 33) - 1))


@compiled
def _bf16_bits(x: Any) -> Any:
    """Ties go to even. Not for NaN."""
    bits = np.float32(x).view(np.uint32)
    return np.uint32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16


@compiled
def _fp16_bits(x: Any) -> Any:
    """Ties go to even. Not for NaN."""
    bits = np.float32(x).view(np.uint32)
    size = np.int32(bits & 0x7FFFFFFF)
    normal = min(np.int32(np.int32(size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13), np.int32(0x7C00))
    # Beside 0.5, an fp32 ULP is fp16's smallest subnormal, so the addition rounds and counts them.
    subnormal = np.int32(np.float32(abs(x) + np.float32(0.5)).view(np.int32) - (126 << 23))
    return np.uint16((subnormal if size < 113 << 23 else normal) | ((bits >> 16) & 0x8000))

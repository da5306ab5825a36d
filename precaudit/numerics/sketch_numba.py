"""Single compiled passes for the scans, which take torch many.

`data` holds bytes, since weights that are mapped from a file can start at any address. A last row that
is short counts as padded with zeros.
"""

from typing import Any

import numpy as np

from precaudit.numerics.compiling import compiled, summing
from precaudit.numerics.sketch import BAG_FACTORS, WIDTH

_FIRST = BAG_FACTORS[0]
_TILE = 512
"""Columns to take of one row after another, so that their weights stay in the first cache."""


@compiled
def scan(data: Any, weights: Any, narrow: bool, bagged: bool) -> tuple[Any, ...]:
    """Of fp32 rows: the sums of words by row and by column, the sketch's term, the total and the bag.

    The sums of words have an entry each for fp32, fp16 and bf16. The last two and the total need `narrow`.
    The total and the bag are by column too, and the bag lacks its last factor.
    """
    term, totals, bag = np.zeros((2, WIDTH)), np.zeros(WIDTH), np.zeros(WIDTH, np.int64)
    columns, rows = np.zeros((3, WIDTH // 2), np.int64), np.zeros((3, len(weights)), np.int64)
    x, half, brain = np.empty(WIDTH, np.float32), np.empty(WIDTH, np.uint16), np.empty(WIDTH, np.uint16)
    words, half_words, brain_words = x.view(np.int64), half.view(np.int64), brain.view(np.int64)
    x_bytes = x.view(np.uint8)
    for i in range(len(weights)):
        _load(data, i, x_bytes)
        _add_row(x, weights[i, 0], weights[i, 1], term)
        rows[0, i] = _add_words(words, columns[0])
        if narrow:
            for j in range(WIDTH):
                totals[j] += x[j]
            for j in range(WIDTH):
                half[j], brain[j] = _fp16_bits(x[j]), _bf16_bits(x[j])
            rows[1, i], rows[2, i] = _add_words(half_words, columns[1]), _add_words(brain_words, columns[2])
        if bagged:
            for j in range(WIDTH):
                bag[j] += _mix(_mix(np.float64(x[j]).view(np.int64)) * _FIRST)
    return rows, columns, term, totals, bag


@compiled
def fits(values: Any) -> tuple[bool, bool]:
    """Whether fp16, and whether bf16, holds all of these finite fp32 numbers."""
    half = brain = True
    for x in values:
        bits, steps = np.float32(x).view(np.uint32), np.float64(x) * 2.0**24
        half = half and bits & 0x1FFF == 0 and abs(x) <= 65504 and steps == np.floor(steps)
        brain = brain and bits & 0xFFFF == 0
        if not half and not brain:
            break
    return half, brain


@compiled
def word_sums(data: Any, itemsize: int) -> tuple[Any, Any]:
    """The sums of words by row and by column, for elements of any size."""
    row = np.empty(WIDTH * itemsize, np.uint8)
    words = row.view(np.int64)
    rows, columns = np.empty(-(-len(data) // len(row)), np.int64), np.zeros(len(words), np.int64)
    for i in range(len(rows)):
        _load(data, i, row)
        rows[i] = _add_words(words, columns)
    return rows, columns


@compiled
def term(values: Any, weights: Any) -> Any:
    """What fp64 rows contribute to a sketch."""
    found = np.zeros((2, WIDTH))
    for i in range(len(weights)):
        _add_row(values[i * WIDTH : (i + 1) * WIDTH], weights[i, 0], weights[i, 1], found)
    return found


@compiled
def digest(rows: Any, columns: Any, factors: Any) -> int:
    """The digest, from the sums of words."""
    total = 0
    for j in range(len(columns)):
        total += _mix(columns[j]) * factors[j]
    for i in range(len(rows)):
        total += _mix(rows[i]) * factors[len(columns) + i]
    return total


@summing
def projections(matrix: Any, weights: Any) -> tuple[Any, float]:
    """`matrix @ weights` for a vector of weights, and the sum of the matrix's squares."""
    found, squares = np.empty(len(matrix)), 0.0
    for i in range(len(matrix)):
        row, dot, own = matrix[i], 0.0, 0.0
        for j in range(len(row)):
            x = np.float64(row[j])
            dot += x * weights[j]
            own += x * x
        found[i] = dot
        squares += own
    return found, squares


@summing
def wave_products(matrix: Any, rows: Any, columns: Any) -> Any:
    """`rows @ matrix @ columns.T` for eight weights each, flattened; then the sums of sizes and squares."""
    by_row, found = np.zeros((8, len(matrix))), np.zeros(8 * 8 + 2)
    for start in range(0, matrix.shape[1], _TILE):
        tile = slice(start, start + _TILE)
        w0, w1, w2, w3 = columns[0, tile], columns[1, tile], columns[2, tile], columns[3, tile]
        w4, w5, w6, w7 = columns[4, tile], columns[5, tile], columns[6, tile], columns[7, tile]
        for i in range(len(matrix)):
            row = matrix[i, tile]
            # Ten named sums stay in registers, as an array would not.
            s0 = s1 = s2 = s3 = s4 = s5 = s6 = s7 = sizes = squares = 0.0
            for j in range(len(row)):
                x = np.float64(row[j])
                s0, s1, s2, s3 = s0 + x * w0[j], s1 + x * w1[j], s2 + x * w2[j], s3 + x * w3[j]
                s4, s5, s6, s7 = s4 + x * w4[j], s5 + x * w5[j], s6 + x * w6[j], s7 + x * w7[j]
                sizes, squares = sizes + abs(x), squares + x * x
            for k, total in enumerate((s0, s1, s2, s3, s4, s5, s6, s7)):
                by_row[k, i] += total
            found[-2] += sizes
            found[-1] += squares
    for k in range(8):
        for m in range(8):
            total = 0.0
            for i in range(len(matrix)):
                total += rows[k, i] * by_row[m, i]
            found[8 * k + m] = total
    return found


@summing
def moments(values: Any, weights: Any) -> Any:
    """The sums of x, x*x, x*w and w*w."""
    total = squares = products = weight_squares = 0.0
    for j in range(len(values)):
        x, w = np.float64(values[j]), np.float64(weights[j])
        total, squares = total + x, squares + x * x
        products, weight_squares = products + x * w, weight_squares + w * w
    return np.array((total, squares, products, weight_squares))


@summing
def whole_error(real: Any, true: Any) -> tuple[float, float, float, float]:
    """The L2 norms of the error and of the real values, and the largest size of each."""
    error = size = 0.0
    worst = largest = np.int64(0)
    for j in range(len(real)):
        x = np.float64(real[j])
        gap = x - true[j]
        error, size = error + gap * gap, size + x * x
        # Sizes are ordered as their bits are, and only a maximum of integers gets vector instructions.
        worst = max(worst, np.float64(abs(gap)).view(np.int64))
        largest = max(largest, np.float64(abs(x)).view(np.int64))
    return np.sqrt(error), np.sqrt(size), np.int64(worst).view(np.float64), np.int64(largest).view(np.float64)


@compiled
def _load(data: Any, index: int, row: Any) -> None:
    part = data[index * len(row) : (index + 1) * len(row)]
    for j in range(len(part)):
        row[j] = part[j]
    for j in range(len(part), len(row)):
        row[j] = 0


@compiled
def _add_row(x: Any, first: float, second: float, sums: Any) -> None:
    top, bottom = sums[0], sums[1]
    for j in range(len(x)):
        top[j] += first * x[j]
        bottom[j] += second * x[j]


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

"""`whole.figures`, `elements.cleaned`, `elements.moments` and `sketch.bag` in one kernel each.

Importing it loads Triton. A function takes one tensor, and answers as for a stack of one.

Each program writes a row of figures for its share of the elements, and the host joins the rows. So there is
no atomic sum, and no figure depends on the order in which the programs ran.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from precaudit.numerics import sketch

_BLOCK = 1024
_PROGRAMS = 512
"""About four for each multiprocessor of an H100, to keep enough loads in flight for its memory bus."""
_LEAST_SHARE = 8 * _BLOCK
"""Elements that are worth a program, and its row."""


@triton.jit
def figures_kernel(real, true, table, count, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    zero = tl.zeros([BLOCK], tl.float64)
    infinity = zero + float("inf")
    squares, errors, largest, worst = zero, zero, zero, zero
    low, true_low, high, true_high = infinity, infinity, -infinity, -infinity
    nan, true_nan = zero, zero
    for block in range(tl.program_id(0), tl.cdiv(count, BLOCK), tl.num_programs(0)):
        at = tl.arange(0, BLOCK).to(tl.int64) + block * tl.full([], BLOCK, tl.int64)
        inside = at < count
        x = tl.load(real + at, inside, 0.0).to(tl.float64)
        y = tl.load(true + at, inside, 0.0).to(tl.float64)
        size = tl.where(tl.abs(x) < infinity, tl.abs(x), zero)
        gap = tl.abs(x - y)
        agree = (x == y) | ((x != x) & (y != y))
        gap = tl.where(agree, zero, tl.where(gap != gap, infinity, gap))
        squares, largest = squares + size * size, tl.maximum(largest, size)
        errors, worst = errors + gap * gap, tl.maximum(worst, gap)
        low, high = tl.where(inside & (x < low), x, low), tl.where(inside & (x > high), x, high)
        true_low = tl.where(inside & (y < true_low), y, true_low)
        true_high = tl.where(inside & (y > true_high), y, true_high)
        # A minimum skips NaN. These sums are zero, or else NaN, which they pass on to the extremes.
        nan, true_nan = tl.where(x != x, x, nan), tl.where(y != y, y, true_nan)
    row = table + 8 * tl.program_id(0)
    tl.store(row, tl.sqrt(tl.sum(squares)))
    tl.store(row + 1, tl.sqrt(tl.sum(errors)))
    tl.store(row + 2, tl.max(largest))
    tl.store(row + 3, tl.max(worst))
    tl.store(row + 4, tl.min(low) + tl.sum(nan))
    tl.store(row + 5, tl.min(true_low) + tl.sum(true_nan))
    tl.store(row + 6, tl.max(high) + tl.sum(nan))
    tl.store(row + 7, tl.max(true_high) + tl.sum(true_nan))


@triton.jit
def cleaned_kernel(  # type: ignore[no-untyped-def]
    values, wide, table, count, MASKS: tl.constexpr, BLOCK: tl.constexpr
):
    zero = tl.zeros([BLOCK], tl.float64)
    # A plain literal would be rounded to fp32.
    first, last = tl.full([BLOCK], MASKS[0], tl.float64), tl.full([BLOCK], MASKS[1], tl.float64)
    lowest = tl.full([BLOCK], MASKS[2], tl.float64)
    masked, total, mass, squares = zero, zero, zero, zero
    for block in range(tl.program_id(0), tl.cdiv(count, BLOCK), tl.num_programs(0)):
        at = tl.arange(0, BLOCK).to(tl.int64) + block * tl.full([], BLOCK, tl.int64)
        x = tl.load(values + at, at < count, 0.0).to(tl.float64)
        size = tl.abs(x)
        kept = (size <= first) | ((size >= last) & (size < lowest))
        x = tl.where(kept, x, zero)
        tl.store(wide + at, x, at < count)
        masked, total = tl.where(kept, masked, masked + 1), total + x
        mass, squares = mass + tl.abs(x), squares + x * x
    row = table + 4 * tl.program_id(0)
    tl.store(row, tl.sum(masked))
    tl.store(row + 1, tl.sum(total))
    tl.store(row + 2, tl.sum(mass))
    tl.store(row + 3, tl.sum(squares))


@triton.jit
def mixed(words):  # type: ignore[no-untyped-def]
    return words ^ (words.to(tl.uint64, bitcast=True) >> 31).to(tl.int64, bitcast=True)


@triton.jit
def bag_kernel(values, table, count, FACTORS: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    bag = tl.zeros([BLOCK], tl.int64)
    for block in range(tl.program_id(0), tl.cdiv(count, BLOCK), tl.num_programs(0)):
        at = tl.arange(0, BLOCK).to(tl.int64) + block * tl.full([], BLOCK, tl.int64)
        words = tl.load(values + at, at < count, 0.0).to(tl.float64).to(tl.int64, bitcast=True)
        bag += mixed(mixed(words) * tl.full([BLOCK], FACTORS[0], tl.int64))
    tl.store(table + tl.program_id(0), tl.sum(bag * tl.full([BLOCK], FACTORS[1], tl.int64)))


@triton.jit
def moments_kernel(values, weights, table, count, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    zero = tl.zeros([BLOCK], tl.float64)
    total, squares, products, weight_squares = zero, zero, zero, zero
    for block in range(tl.program_id(0), tl.cdiv(count, BLOCK), tl.num_programs(0)):
        at = tl.arange(0, BLOCK).to(tl.int64) + block * tl.full([], BLOCK, tl.int64)
        x = tl.load(values + at, at < count, 0.0).to(tl.float64)
        w = tl.load(weights + at, at < count, 0.0).to(tl.float64)
        total, squares = total + x, squares + x * x
        products, weight_squares = products + x * w, weight_squares + w * w
    row = table + 4 * tl.program_id(0)
    tl.store(row, tl.sum(total))
    tl.store(row + 1, tl.sum(squares))
    tl.store(row + 2, tl.sum(products))
    tl.store(row + 3, tl.sum(weight_squares))


def figures(real: Tensor, true: Tensor) -> Tensor:
    return _launch(figures_kernel, (real, true.resolve_neg().contiguous()), 8, torch.float64)


def cleaned(values: Tensor) -> tuple[Tensor, Tensor]:
    wide = torch.empty_like(values, dtype=torch.float64)
    return wide, _launch(cleaned_kernel, (values, wide), 4, torch.float64, MASKS=sketch.MASKS)[None]


def bag(values: Tensor) -> Tensor:
    return _launch(bag_kernel, (values,), 1, torch.int64, FACTORS=sketch.BAG_FACTORS).view(1, -1)


def moments(values: Tensor, weights: Tensor) -> Tensor:
    return _launch(moments_kernel, (values, weights), 4, torch.float64)[None]


def _launch(
    kernel: Any, vectors: tuple[Tensor, ...], columns: int, dtype: torch.dtype, **constants: Any
) -> Tensor:
    """Returns the table, with its row for each program."""
    count = vectors[0].numel()
    programs = min(max(1, count // _LEAST_SHARE), _PROGRAMS)
    table = torch.empty(programs, columns, dtype=dtype, device=vectors[0].device)
    with torch.cuda.device_of(table):
        kernel[(programs,)](*vectors, table, count, **constants, BLOCK=_BLOCK, num_warps=8)
    return table


def works(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernels give the known answers for a vector of this dtype. It waits for the device."""
    if not isinstance(figures_kernel, triton.runtime.JITFunction) and device.type != "cpu":
        return False  # the user has chosen Triton's interpreter, which is far slower than torch
    count = 2 * _LEAST_SHARE + 16
    true = torch.zeros(count, dtype=torch.float64, device="cpu")
    true[0], true[_BLOCK], true[-1] = 3, -math.inf, 4.5
    real = true.trunc().to(device, dtype)
    table, (wide, sums) = figures(real, true.to(device)).cpu(), cleaned(real)
    return bool(
        table[:, :2].norm(dim=0).tolist() == [5, 0.5]
        and table[:, [2, 3, 6, 7]].amax(0).tolist() == [4, 0.5, 4, 4.5]
        and table[:, 4:6].amin(0).tolist() == [-math.inf] * 2
        and sums[0].cpu().sum(0).tolist() == [1, 7, 7, 25]
        and moments(real[:_BLOCK], wide[:_BLOCK] + 1)[0].cpu().sum(0).tolist() == [3, 9, 12, _BLOCK + 15]
        and bag(real).cpu().sum() == sketch.bag(real.cpu().double())
        and wide.cpu().equal(true.trunc().nan_to_num(0, 0, 0))
    )

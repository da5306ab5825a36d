"""`whole.figures`, and `cleaned`, `hashes` and `moments` of `elements.py`, in one kernel each.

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

from precaudit.capture.scan import elements
from precaudit.capture.scan.elements import Hashes
from precaudit.numerics import sketch

_BLOCK = sketch.WIDTH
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
def add_row(bits, by_column, row_sum):  # type: ignore[no-untyped-def]
    """Add a row of 16 or 32 bits each to the sums of its 64-bit words. Each goes to its place in one."""
    places = tl.arange(0, bits.shape[0]) * bits.dtype.primitive_bitwidth % 64
    parts = (bits.to(tl.uint64) << places.to(tl.uint64)).to(tl.int64, bitcast=True)
    tl.store(row_sum, tl.sum(parts))
    return by_column + parts


@triton.jit
def store_words(at, by_column, PARTS: tl.constexpr):  # type: ignore[no-untyped-def]
    count: tl.constexpr = by_column.shape[0] // PARTS
    tl.store(at + tl.arange(0, count), tl.sum(tl.reshape(by_column, [count, PARTS]), 1))


@triton.jit
def hashes_kernel(  # type: ignore[no-untyped-def]
    values, by_row, table, count, NARROWER: tl.constexpr, FACTORS: tl.constexpr, BLOCK: tl.constexpr
):
    """A block is one row of `sketch.blocks`. With `NARROWER`, fp32 is hashed as fp16 and as bf16 too."""
    is_single: tl.constexpr = values.dtype.element_ty.primitive_bitwidth == 32
    zero, rows = tl.zeros([BLOCK], tl.int64), tl.cdiv(count, BLOCK)
    own, half, brain, bag = zero, zero, zero, zero
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        at = tl.arange(0, BLOCK).to(tl.int64) + row * tl.full([], BLOCK, tl.int64)
        x = tl.load(values + at, at < count, 0.0)
        bits = x.to(tl.uint32 if is_single else tl.uint16, bitcast=True)
        own = add_row(bits, own, by_row + row)
        if NARROWER:
            half = add_row(x.to(tl.float16).to(tl.uint16, bitcast=True), half, by_row + rows + row)
            rounded = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)  # ties go to even
            brain = add_row(rounded.to(tl.uint16), brain, by_row + 2 * rows + row)
        words = x.to(tl.float64).to(tl.int64, bitcast=True)
        bag += mixed(mixed(words) * tl.full([BLOCK], FACTORS[0], tl.int64))
    sums = table + (BLOCK + 1) * tl.program_id(0)
    store_words(sums, own, 2 if is_single else 4)
    store_words(sums + BLOCK // 2, half, 4)
    store_words(sums + 3 * BLOCK // 4, brain, 4)
    tl.store(sums + BLOCK, tl.sum(bag * tl.full([BLOCK], FACTORS[1], tl.int64)))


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


def hashes(values: Tensor, dtypes: tuple[torch.dtype, ...]) -> Hashes:
    """For fp32, fp16 and bf16. It always finds the bag."""
    by_row = values.new_empty(3, 1, triton.cdiv(values.numel(), _BLOCK), dtype=torch.int64)
    constants = {"NARROWER": len(dtypes) > 1, "FACTORS": sketch.BAG_FACTORS}
    sums = _launch(hashes_kernel, (values, by_row), _BLOCK + 1, torch.int64, **constants).sum(0, keepdim=True)
    *by_column, bag = sums.split([_BLOCK // 2, _BLOCK // 4, _BLOCK // 4, 1], 1)
    words = {
        dtype: [[columns[:, : _BLOCK * dtype.itemsize // 8], rows]]
        for dtype, columns, rows in zip(dtypes, by_column, by_row, strict=False)
    }
    return words, [bag]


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
        and (dtype is torch.float64 or _hashes_agree(device, dtype, count))
        and wide.cpu().equal(true.trunc().nan_to_num(0, 0, 0))
    )


def _hashes_agree(device: torch.device, dtype: torch.dtype, count: int) -> bool:
    """On values of either sign, from below fp16's range to beyond it."""
    values = torch.logspace(-9, 5, count, device="cpu").mul(torch.arange(count, device="cpu") % 3 - 1)
    values = values.to(dtype)[None]
    every = (dtype, torch.float16, torch.bfloat16) if dtype is torch.float32 else (dtype,)
    for dtypes in {every, (dtype,)}:
        found = hashes(values.to(device), dtypes), elements.hashes(values, dtypes, bag=True)
        ours, defined = ([*map(sketch.digest_of, words.values()), bags[0]] for words, bags in found)
        if list(map(int, ours)) != list(map(int, defined)):
            return False
    return True

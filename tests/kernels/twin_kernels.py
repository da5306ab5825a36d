"""Small Triton kernels, one for each thing that a twin has to cope with."""

import torch
import triton
import triton.language as tl

ROWS, WIDTH = 4, 200
BLOCK = tl.constexpr(256)


@triton.jit
def row_of(pointer, width):
    columns = tl.arange(0, BLOCK)
    return pointer + tl.program_id(0) * width + columns, columns < width


@triton.jit
def load_row(pointer, width):
    addresses, inside = row_of(pointer, width)
    return tl.load(addresses, inside, 0.0).to(tl.float32)


@triton.jit
def store_row(pointer, width, row):
    addresses, inside = row_of(pointer, width)
    tl.store(addresses, row, inside)


@triton.jit
def rms_forward(x, out, rstd, width, eps, THROUGH: tl.constexpr):
    row = load_row(x, width)
    factor = 1 / tl.sqrt(tl.sum(row * row) / width + eps)
    tl.store(rstd + tl.program_id(0), factor)
    store_row(out, width, (row * factor).to(THROUGH).to(tl.float32))


@triton.jit
def rms_backward(grad, x, rstd, width, divisor):
    """In place, as Liger's is."""
    given, row, factor = load_row(grad, width), load_row(x, width), tl.load(rstd + tl.program_id(0))
    store_row(grad, width, factor * (given - row * factor * factor * tl.sum(given * row) / divisor))


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, eps=1e-6, through=tl.float32, extra=0):
        out, rstd = torch.empty_like(x), x.new_empty(len(x), dtype=torch.float32)
        rms_forward[(len(x),)](x, out, rstd, x.shape[1], eps, through)
        ctx.save_for_backward(x, rstd)
        ctx.extra = extra
        return out

    @staticmethod
    def backward(ctx, grad):
        x, rstd = ctx.saved_tensors
        grad = grad.contiguous().clone()
        rms_backward[(len(x),)](grad, x, rstd, x.shape[1], x.shape[1] + ctx.extra)
        return grad, None, None, None


@triton.jit
def mapped(x, out, width, FUNCTION: tl.constexpr):
    addresses, inside = row_of(x, width)
    store_row(out, width, FUNCTION(tl.load(addresses, inside, 0.0)))


def apply(function, x, out=None):
    """`function` is Triton code that maps a row, in the dtype of `x`."""
    out = torch.empty_like(x) if out is None else out
    mapped[(len(x),)](x, out, x.shape[1], function)
    return out


@triton.jit
def third(row):
    return row.to(tl.float32) / 3


@triton.jit
def by_bits(row):
    return (row.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.float32, bitcast=True)


@triton.jit
def precise(row):
    return tl.div_rn(tl.sqrt_rn(tl.abs(row)), 3.0)


@triton.jit
def ordered(row):
    return tl.cumsum(tl.flip(row, 0), 0)


@triton.jit
def column_sums(x, sums, peaks, width):
    columns, row = tl.arange(0, BLOCK), load_row(x, width)
    tl.atomic_add(sums + columns, row, columns < width)
    tl.atomic_max(peaks + columns, row, columns < width)


@triton.jit
def product(a, b, out, SIZE: tl.constexpr):
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)
    total = tl.zeros([SIZE, SIZE], tl.float32)
    tl.store(out + at, tl.dot(tl.load(a + at), tl.load(b + at), total))


@triton.jit
def through_descriptors(source, target):
    target.store([0, 0], (source.load([0, 0]).to(tl.float32) / 3).to(target.dtype))


@triton.jit
def with_own_descriptors(x, out, rows):
    source = tl.make_tensor_descriptor(x, [rows, 16], [16, 1], [16, 16])
    target = tl.make_tensor_descriptor(out, [rows, 16], [16, 1], [16, 16])
    target.store([0, 0], source.load([0, 0]) / 3)


@triton.jit
def by_address(x, addresses, width):
    store_row(tl.load(addresses).to(tl.pointer_type(tl.float32)), width, load_row(x, width) * 2)


@triton.jit
def dropout(x, out, width, seed):
    kept = tl.rand(seed, tl.program_id(0) * width + tl.arange(0, BLOCK)) > 0.5
    store_row(out, width, tl.where(kept, load_row(x, width) * 2, 0.0))

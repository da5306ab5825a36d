"""What `elements.py` and `whole.py` compute, for tensors on the CPU. Importing it loads numba.

A function takes one tensor, and answers as for a stack of one. It gives None for a tensor that it cannot
take, such as one with masked elements.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.devices import host
from precaudit.capture.scan import waves
from precaudit.capture.scan.elements import HEAD, Scan
from precaudit.numerics import sketch, weights
from precaudit.numerics import sketch_numba as kernels
from precaudit.numerics.sketch import SUSPECT, WIDTH
from precaudit.records.values import WHOLE

_SMALLEST_CHUNK = 1 << 18
"""Elements. A thread needs the GIL to start on a chunk, and waiting for that outweighs a smaller one."""
_MOST_CHUNKS = 64
_AS_NUMPY: dict[torch.dtype, type[np.generic]] = {torch.float32: np.float32, torch.float64: np.float64}


@np.errstate(all="ignore")
def scan(flat: Tensor, offset: int, numel: int, hashed: tuple[torch.dtype, ...], bag: bool) -> Scan | None:
    total = len(hashed) > 1  # which, like the narrower formats, only identifies a tensor
    first, before = divmod(offset, WIDTH)
    wide = flat.dtype is torch.float64 and not hashed
    if before or not flat.shape[0] or not (wide or flat.dtype is torch.float32):
        return None
    data, count = host.view_of(flat, np.uint8), -(-flat.shape[0] // WIDTH)
    by_row, size = weights.array(sketch.BY_ROW, first + count, 2)[first:], WIDTH * flat.itemsize
    found = Scan(np.empty(0), {}, {}, [0], [0.0], None)
    if wide:
        values = data.view(np.float64)
        term = sum(
            _chunks(lambda i, j: kernels.term(_aligned(values[i * WIDTH : j * WIDTH]), by_row[i:j]), count)
        )
    else:
        parts = _chunks(lambda i, j: kernels.scan(data[i * size : j * size], by_row[i:j], total, bag), count)
        rows, columns, term, totals, bags = _joined(parts)
        for kind, by_column, sums in zip(hashed, columns, rows, strict=False):
            found.digests[kind] = [_digest(sums, by_column[: WIDTH * kind.itemsize // 8])]
        if total:
            head = data[: 4 * HEAD].copy().view(np.float32)
            found.totals = [float(totals.sum())]
            found.fits = {kind: [fits] for kind, fits in zip(hashed[1:], kernels.fits(head), strict=True)}
        if bag:
            found.bags = [int((bags * sketch.BAG_FACTORS[1]).sum())]
    if not np.abs(term).max() < SUSPECT:
        return None
    if numel <= WHOLE:
        found.sketches = data.view(_AS_NUMPY[flat.dtype]).astype(np.float64)[None]
    else:
        found.sketches = sketch.folded(np.asarray(term)[None])
    return found


def digest(flat: Tensor) -> int | None:
    if not flat.shape[0]:
        return None
    data, itemsize = host.view_of(flat, np.uint8), flat.itemsize
    size, count = WIDTH * itemsize, -(-flat.shape[0] // WIDTH)
    return _digest(
        *_joined(_chunks(lambda i, j: kernels.word_sums(data[i * size : j * size], itemsize), count))
    )


@np.errstate(all="ignore")
def project_rows(matrix: Tensor, columns: int) -> tuple[np.ndarray, np.ndarray] | None:
    count, length = matrix.shape
    inner = sketch.inner_length(length)
    if inner == length or (flat := _floats(matrix)) is None:
        return None
    values = flat.reshape(-1, inner)
    first = weights.array(sketch.INNER, inner, 1).reshape(-1)
    dots, squares = _joined(
        _chunks(lambda i, j: kernels.projections(_aligned(values[i:j]), first), len(values), inner)
    )
    second = weights.array(sketch.OUTER, length // inner, columns)
    # `@` could wake the threads of NumPy's BLAS, which then compete with torch's.
    found = np.einsum("ij,jk->ik", dots.reshape(count, -1), second)
    return (found[None], np.array([squares])) if np.abs(found).max() < SUSPECT else None


@np.errstate(all="ignore")
def wave_products(x: Tensor) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None:
    if not x.numel() or (flat := _floats(x)) is None or (cut := waves.cut(x.shape)) is None:
        return None
    rows, columns = _by_wave(x.shape[:cut], x.dim() - cut), _by_wave(x.shape[cut:], 0)
    matrix = flat.reshape(rows.shape[1], -1)
    parts = _chunks(
        lambda i, j: kernels.wave_products(_aligned(matrix[i:j]), rows[:, i:j].copy(), columns), *matrix.shape
    )
    found: np.ndarray = np.add.reduce(parts)
    products = found[:-2].reshape(1, *waves.PRODUCTS)
    return (products, found[-2:-1], found[-1:]) if np.abs(products).max() < SUSPECT else None


@np.errstate(all="ignore")
def moments(x: Tensor, w: Tensor) -> np.ndarray | None:
    if not x.numel() or (values := _floats(x)) is None or (weights := _floats(w)) is None:
        return None
    parts = _chunks(
        lambda i, j: kernels.moments(_aligned(values[i:j]), _aligned(weights[i:j])), len(values), 1
    )
    return np.add.reduce(parts)[:, None]


def whole_error(real: Tensor, true: Tensor) -> list[tuple[float, float, float, float]] | None:
    """What `_of_finite` gives, for each of some parts."""
    real, true = (tensor.float() if tensor.itemsize == 2 else tensor for tensor in (real, true))
    if not real.numel() or (x := _floats(real)) is None or (y := _floats(true)) is None:
        return None
    return _chunks(lambda i, j: kernels.whole_error(_aligned(x[i:j]), _aligned(y[i:j])), len(x), 1)


@lru_cache(maxsize=128)
def _by_wave(sizes: tuple[int, ...], later: int) -> np.ndarray:
    return waves.table(sizes, later, torch.device("cpu")).T.contiguous().numpy()


def _floats(tensor: Tensor) -> np.ndarray | None:
    """The elements as a vector in the same memory, if they are fp32 or fp64 and in order."""
    if tensor.dtype not in _AS_NUMPY or not tensor.is_contiguous() or tensor.is_neg():
        return None
    return host.view_of(tensor, _AS_NUMPY[tensor.dtype])


def _aligned(chunk: np.ndarray) -> np.ndarray:
    """Weights that are mapped from a file can start at any address, which the kernels do not expect."""
    return chunk if chunk.flags.aligned else chunk.copy()


def _digest(rows: np.ndarray, columns: np.ndarray) -> int:
    factors = weights.array(sketch.OF_SUMS, len(columns) + len(rows), 1, real=False)
    return kernels.digest(rows, columns, factors.reshape(-1))


def _chunks(work: Callable[[int, int], Any], rows: int, width: int = WIDTH) -> list[Any]:
    """`work(start, stop)` for each chunk of rows. No result depends on the number of threads."""
    count = min(_MOST_CHUNKS, rows * width // _SMALLEST_CHUNK)
    if count < 2:
        return [work(0, rows)]
    # A power of two divides evenly among the threads of most machines.
    step = math.ceil(rows / 2 ** int(math.log2(count)))
    return _torch.parallel_map(lambda start: work(start, start + step), range(0, rows, step))


def _joined(parts: list[tuple[Any, ...]]) -> tuple[Any, ...]:
    """The chunks' results as one. The first has an entry for each row, and the others add up."""
    if len(parts) == 1:
        return parts[0]
    by_row, *others = zip(*parts, strict=True)
    return np.concatenate(by_row, -1), *map(sum, others)

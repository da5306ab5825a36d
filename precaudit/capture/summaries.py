"""Small summaries of a tensor and its shadow. They stay on the device until asked for."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from precaudit.numerics import sketch
from precaudit.numerics.formats import dtype_name
from precaudit.records.values import WHOLE, Value
from precaudit.rules.sampling import share_out

Pending = Callable[[], Value]

MAX_ROWS = 1 << 16
COMPILED_FROM = 1 << 19
"""Elements from which a tensor is worth the half second that loading numba takes."""
_MAX_BOUNDARY_ROWS = 1 << 13
_NARROWER = {
    torch.float64: (torch.float32, torch.float16, torch.bfloat16),
    torch.float32: (torch.float16, torch.bfloat16),
}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SUSPECT = 1e37
"""A sketch this large, or NaN, may hold masked elements."""


def summarise(
    real: Tensor,
    shadow: Tensor | None,
    *,
    rows: int = 0,
    identity: bool = False,
    bag: bool = False,
    shard: tuple[tuple[int, ...], tuple[int, ...]] | None = None,
) -> Pending:
    """A `Value` that sees every element.

    `shadow` may be `real` itself. `rows` asks for a sketch of each of that many rows, `identity` for what
    recognises a rounded copy, and `bag` for the order-free hash. A `shard` gives the whole's shape and
    this part's index in it.
    """
    shape, dtype, exact = shard[0] if shard else tuple(real.shape), dtype_name(real.dtype), shadow is real
    numel = math.prod(shape) * (2 if real.is_complex() else 1)
    flat, offset = _flattened(real, shard, numel)
    roundings = _NARROWER.get(flat.dtype, ()) if identity else ()
    parts = _scan(flat, offset, numel, rows, (flat.dtype, *roundings), identity, bag)
    true = parts if exact else None
    if shadow is not None and not exact:
        true = _scan(_flattened(shadow, shard, numel)[0], offset, numel, rows, (), False, False)
    head = flat[:4096]
    fits = {narrow: (head.to(narrow) == head).all() for narrow in roundings}
    own = flat.dtype

    def resolve() -> Value:
        digests = {dtype_name(kind): int(parts[kind]) for kind in (own, *roundings)}
        return Value(
            shape=shape,
            dtype=dtype,
            digest=digests[dtype_name(own)],
            real=_array(parts["sketch"]),
            shadow=_array(true["sketch"]) if true else None,
            real_rows=_array(parts.get("rows")),
            shadow_rows=_array(true.get("rows")) if true else None,
            nonfinite=(int(parts["masked"]), int(true["masked"]) if true else 0),
            total=float(parts["total"]) if identity else None,
            bag=int(parts["bag"]) if bag else None,
            rounded=tuple(digests.items()) if identity else (),
            fits=(dtype_name(own), *(dtype_name(k) for k, fit in fits.items() if fit)) if identity else (),
            sharded=shard is not None,
        )

    return resolve


def fingerprint(real: Tensor) -> Pending:
    """A `Value` that can only tell whether the bits are the same."""
    shape, dtype, digest = tuple(real.shape), dtype_name(real.dtype), sketch.digest(_components(real))
    return lambda: Value(shape, dtype, int(digest))


def boundary(real: Tensor, shadow: Tensor, batch: int) -> Pending:
    """A `Value` that locates a difference: two projections of each row of the shadow."""
    shape, dtype = tuple(real.shape), dtype_name(real.dtype)
    rows = batch if shape and 0 < batch <= _MAX_BOUNDARY_ROWS and shape[0] % batch == 0 else 1
    matrix = _components(shadow).reshape(rows, -1).double()
    projections, matrix, _ = _clean(lambda x: sketch.row_sketches(x, 2), matrix)
    squares = torch.dot(flat := matrix.reshape(-1), flat)
    real = _components(real)
    if real.numel() > 256 * rows and real.dim() > 1:
        real = real[(slice(None), *share_out(real.shape[1:], 256))]
    bits = real.view(_BITS[real.element_size()]).reshape(rows, -1).sum(1, keepdim=True) % (1 << 53)
    return lambda: Value(
        shape, dtype, real_rows=_array(bits), shadow_rows=_array(projections), length=math.sqrt(squares)
    )


def _scan(
    flat: Tensor, offset: int, numel: int, rows: int, hashed: tuple[torch.dtype, ...], total: bool, bag: bool
) -> dict[Any, Any]:
    """One pass over the blocks of a flat tensor."""
    hashers = {kind: sketch.Hasher() for kind in hashed}
    sketcher = sketch.Sketcher(flat.device)
    kept = flat
    parts: dict[Any, Any] = {"masked": 0, "total": 0.0, "bag": 0}
    done = _scan_compiled(flat, offset, sketcher, hashers, parts, total, bag)
    for row, block in (
        sketch.blocks(flat[done:], offset + done)
        if hashed or numel > WHOLE or not numel
        else [(0, flat[None])]
    ):
        for kind, hasher in hashers.items():
            hasher.add(block.to(kind))
        wide = block.double()
        if bag:
            parts["bag"] = parts["bag"] + sketch.bag(wide)
        if numel <= WHOLE:
            kept, wide, masked = _clean(lambda x: x[0, :numel].clone(), wide)
        else:
            term, wide, masked = _clean(partial(sketcher.term, row), wide)
            sketcher.add(term)
        parts["masked"] = parts["masked"] + masked
        if total:
            parts["total"] = parts["total"] + wide.sum()
    parts |= {kind: hasher.result() for kind, hasher in hashers.items()}
    parts["sketch"] = kept if numel <= WHOLE else sketcher.result()
    if 0 < rows <= MAX_ROWS and numel:
        matrix = flat.view(rows, -1)
        chunks = matrix.split(max(1, (1 << 20) // matrix.shape[1])) if flat.is_cpu else [matrix]
        parts["rows"] = torch.cat(
            [_clean(lambda x: sketch.row_sketches(x, 4), c.double())[0] for c in chunks]
        )
    return parts


def _scan_compiled(
    flat: Tensor,
    offset: int,
    sketcher: sketch.Sketcher,
    hashers: dict[torch.dtype, sketch.Hasher],
    parts: dict[Any, Any],
    identity: bool,
    bag: bool,
) -> int:
    """Take the whole rows of a large fp32 tensor with numba, if possible. Returns the elements taken."""
    first, before = divmod(offset, sketch.WIDTH)
    if flat.shape[0] < COMPILED_FROM or flat.dtype is not torch.float32 or not flat.is_cpu or before:
        return 0
    if (scan := compiled_scan()) is None:
        return 0
    count = flat.shape[0] // sketch.WIDTH
    block = flat.detach()[: count * sketch.WIDTH].view(count, -1)
    # Torch would mark the storage as shared with NumPy if it handed the array out itself.
    array = np.from_dlpack(block.view(torch.uint8))
    term, total, bagged, columns, sums = scan(array, sketcher.weights(first, count).numpy(), identity, bag)
    if not np.abs(term).max() < _SUSPECT:
        return 0
    sketcher.add(torch.from_numpy(term))
    for (kind, hasher), by_column, by_row in zip(hashers.items(), columns, sums, strict=False):
        hasher.add_sums(
            torch.from_numpy(by_column[: sketch.WIDTH * kind.itemsize // 8]), torch.from_numpy(by_row)
        )
    parts |= {"total": total, "bag": torch.tensor(bagged, device="cpu")}
    return block.numel()


@cache
def compiled_scan() -> Callable[..., tuple[Any, ...]] | None:
    try:
        from precaudit.numerics.sketch_numba import scan
    except ImportError:
        return None
    return scan


def _clean(linear: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor, Tensor | int]:
    """`linear(x)` with masked elements as zeros, that `x`, and their count. The CPU first tries without."""
    if x.is_cpu:
        result = linear(x)
        if torch.linalg.vector_norm(result).item() < _SUSPECT:
            return result, x, 0
    masked = sketch.masked(x)
    x = x.masked_fill(masked, 0)
    return linear(x), x, masked.sum()


def _components(tensor: Tensor) -> Tensor:
    tensor = tensor.resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _flattened(
    part: Tensor, shard: tuple[tuple[int, ...], tuple[int, ...]] | None, numel: int
) -> tuple[Tensor, int]:
    """The elements in row-major order, and how far into the whole they start."""
    if shard is not None:
        shape, index = shard
        if numel > WHOLE and shape and part.shape[1:] == shape[1:]:
            return _components(part).contiguous().view(-1), index[0] * numel // shape[0]
        whole = part.new_zeros(shape)
        whole[tuple(slice(i, i + n) for i, n in zip(index, part.shape, strict=True))] = part
        part = whole
    return _components(part).contiguous().view(-1), 0


def _array(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.to("cpu", torch.float64).numpy().copy()

"""The passes over a tensor's elements that summaries are made of. None waits for a GPU."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from precaudit.numerics import sketch
from precaudit.records.values import WHOLE

HEAD = 4096
_CHUNK = 1 << 25
"""Elements to work on at once on a GPU, which bounds the scratch memory."""


@dataclass(slots=True)
class Scan:
    """What one pass found. The numbers may be tensors."""

    sketch: Any = None
    """The sketch, or the elements themselves if they are few."""
    digests: dict[torch.dtype, Any] = field(default_factory=dict)
    fits: dict[torch.dtype, Any] = field(default_factory=dict)
    """Whether each of the narrower dtypes holds the first `HEAD` elements exactly."""
    masked: Any = 0
    total: Any = 0.0
    bag: Any = 0


def scan(
    flat: Tensor, offset: int, numel: int, hashed: tuple[torch.dtype, ...], total: bool, bag: bool
) -> Scan:
    """One pass over a flat tensor that starts `offset` elements into a whole of `numel`.

    It is hashed after rounding to each dtype in `hashed`, of which the first is its own.
    """
    hashers = {kind: sketch.Hasher() for kind in hashed}
    sketcher, found = sketch.Sketcher(flat.device), Scan(flat)
    blocks = sketch.blocks(flat, offset) if hashed or numel > WHOLE or not numel else [(0, flat[None])]
    for row, block in blocks:
        for kind, hasher in hashers.items():
            hasher.add(block.to(kind))
        wide = block.double()
        if bag:
            found.bag = found.bag + sketch.bag(wide)
        if numel <= WHOLE:
            found.sketch, wide, masked = clean(lambda x: x[0, :numel].clone(), wide)
        else:
            term, wide, masked = clean(partial(sketch.term, row), wide)
            sketcher.add(term)
        found.masked = found.masked + masked
        if total:
            found.total = found.total + wide.sum()
    found.digests = {kind: hasher.result() for kind, hasher in hashers.items()}
    found.fits = _fits(flat[:HEAD], hashed[1:])
    if numel > WHOLE:
        found.sketch = sketcher.result()
    return found


def scan_later(
    take: Callable[[Tensor], Tensor],
    flat: Tensor,
    offset: int,
    hashed: tuple[torch.dtype, ...],
    total: bool,
    bag: bool,
) -> Callable[[], Scan]:
    """`scan` for a large tensor on a GPU. That reduces each block, and the host does the rest.

    The result can be called once what was given to `take` has arrived.
    """
    sums: list[tuple[torch.dtype, Tensor, Tensor]] = []
    terms, masks, totals, bags = [], [], [], []
    for row, block in sketch.blocks(flat, offset):
        for kind in hashed:
            columns, rows = sketch.word_sums(block.to(kind))
            sums.append((kind, take(columns), take(rows)))
        wide = block.double()
        if bag:
            bags.append(take(sketch.bag(wide)))
        unmasked = sketch.unmasked(wide, narrow=wide is not block)
        wide = torch.where(unmasked, wide, 0)
        terms.append(take(sketch.term(row, wide)))
        masks.append((block.numel(), take(unmasked.sum())))
        if total:
            totals.append(take(wide.sum()))
    head = take(flat[:HEAD]) if hashed[1:] else None

    def finish() -> Scan:
        hashers, sketcher = {kind: sketch.Hasher() for kind in hashed}, sketch.Sketcher(torch.device("cpu"))
        for kind, columns, rows in sums:
            hashers[kind].add_sums(columns, rows)
        for term in terms:
            sketcher.add(term)
        digests = {kind: hasher.result() for kind, hasher in hashers.items()}
        fits = {} if head is None else _fits(head, hashed[1:])
        masked = sum(count - int(unmasked) for count, unmasked in masks)
        return Scan(sketcher.result(), digests, fits, masked, sum(totals), sum(bags))

    return finish


def sketch_rows(matrix: Tensor, columns: int) -> Tensor:
    """That many projections of each row."""
    chunks = matrix.split(max(1, (1 << 20 if matrix.is_cpu else _CHUNK) // matrix.shape[1]))
    return torch.cat([clean(lambda x: sketch.row_sketches(x, columns), c.double())[0] for c in chunks])


def project_rows(matrix: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    """The same projections, and the sum of all squares."""
    if not matrix.is_cpu and len(matrix) > (rows := max(1, _CHUNK // max(1, matrix.shape[1]))):
        parts, squares = zip(*(project_rows(chunk, columns) for chunk in matrix.split(rows)), strict=True)
        return torch.cat(parts), torch.stack(squares).sum()
    projections, matrix, _ = clean(lambda x: sketch.row_sketches(x, columns), matrix.double())
    return projections, torch.dot(flat := matrix.reshape(-1), flat)


def moments(x: Tensor, w: Tensor) -> Tensor:
    """The sums of x, x*x, x*w and w*w over two flat tensors, in fp64."""
    step = 1 << 17 if x.is_cpu else _CHUNK  # on the CPU a part stays in the cache between passes
    sums = x.new_zeros(4, dtype=torch.float64)
    for part, weights in zip(x.split(step), w.split(step), strict=True):
        part, weights = part.double(), weights.double()
        sums += torch.stack([part.sum(), part.dot(part), part.dot(weights), weights.dot(weights)])
    return sums


def _fits(head: Tensor, kinds: tuple[torch.dtype, ...]) -> dict[torch.dtype, Any]:
    return {kind: (head.to(kind) == head).all() for kind in kinds}


def clean(linear: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor, int | None]:
    """`linear(x)` with masked elements as zeros, and that `x`. The CPU tries without, and counts them."""
    if x.is_cpu:
        result = linear(x)
        if torch.linalg.vector_norm(result).item() < sketch.SUSPECT:
            return result, x, 0
    unmasked = sketch.unmasked(x)
    x = torch.where(unmasked, x, 0)
    return linear(x), x, x.numel() - int(unmasked.sum()) if x.is_cpu else None

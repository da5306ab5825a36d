"""The passes over tensors' elements that summaries are made of. None waits for a GPU."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.devices.staging import Staging
from precaudit.capture.scan import waves
from precaudit.capture.scan.twins import Twins
from precaudit.numerics import sketch
from precaudit.records.values import WHOLE, Array

HEAD = 4096
CPU_CHUNK = 1 << 18
"""Elements to work on at once, so that the passes stay in the cache."""
_GPU_CHUNK = 1 << 25
"""The same for a GPU, which bounds the scratch memory."""

Blocks = Iterable[tuple[int, Tensor]]
"""Consecutive parts of each tensor's matrix, with the number of their first row."""
Hashes = tuple[dict[torch.dtype, list[list[Tensor]]], list[Tensor]]
"""For each dtype, the `word_sums` of each block; and the bag of each part, as a column."""


@dataclass(slots=True)
class Scan:
    """What the pass in the order of the elements found. Every list and array has an entry for each tensor."""

    sketches: Array
    """Or the elements themselves, if they are few."""
    digests: dict[torch.dtype, list[int]]
    fits: dict[torch.dtype, list[bool]]
    """Whether each of the narrower dtypes holds the first `HEAD` elements exactly."""
    masked: list[int]
    totals: list[float]
    bags: list[int] | None


class Elements:
    """The elements of tensors that are stacked along a first axis, each in row-major order.

    Each method launches a pass, and returns a function that gives its results on the host, one for each
    tensor. For a GPU's tensors that can be called once the staging has waited.
    """

    def __init__(self, stack: Tensor, twins: Twins, staging: Staging) -> None:
        self.count, self.shape, self.is_complex = stack.shape[0], stack.shape[1:], stack.dtype.is_complex
        self.flat = flat = components(stack).contiguous().view(self.count, -1)
        self.length = flat.shape[1]
        self._twins, self._fetch, self._take = twins, staging.fetch, staging.take
        self._numba = twins.on_the_host(self.length) if flat.is_cpu and self.count == 1 else None
        self._chunk = CPU_CHUNK if flat.is_cpu else _GPU_CHUNK
        self._wide: Tensor | None = None
        """All of them `cleaned`, if they make one chunk. The passes then share it."""
        self._sums: list[Tensor] = []

    def digests(self) -> Callable[[], list[int]]:
        if self._numba and (found := self._numba.digest(self.flat[0])):
            return [found].copy
        dtype = self.flat.dtype
        hashed = self._hashes((dtype,), 0, bag=False)
        return lambda: hashed()[0][dtype]

    def bags(self) -> Callable[[], list[int] | None]:
        hashed = self._hashes((), 0, bag=True)
        return lambda: hashed()[1]

    def scan(
        self, offset: int, numel: int, hashed: tuple[torch.dtype, ...] = (), bag: bool = False
    ) -> Callable[[], Scan]:
        """The elements start `offset` into a whole of `numel`.

        They are hashed after rounding to each dtype in `hashed`, of which the first is their own.
        """
        flat, count = self.flat, self.count
        if self._numba and (found := self._numba.scan(flat[0], offset, numel, hashed, bag)):
            return lambda: found
        found_hashes = self._hashes(hashed, offset, bag)
        if numel <= WHOLE:
            parts = [self._take(self._all_cleaned())]
        else:
            blocks = self._cleaned(partial(sketch.blocks, offset=offset))
            parts = [self._fetch(sketch.term(row, block)) for row, block in blocks]
        head = self._take(flat[:, :HEAD]) if hashed[1:] else None
        sums = self._sums

        def finish() -> Scan:
            arrays = list(map(_torch.as_array, parts))
            if numel <= WHOLE:
                sketches = arrays[0].copy()
            else:
                sketches = sketch.folded(sum(arrays, np.zeros((count, 2, 1))))
            (digests, bags), (masked, totals, _, _) = found_hashes(), _added(sums, count)
            return Scan(
                sketches,
                digests,
                {} if head is None else {kind: _fit(head, kind) for kind in hashed[1:]},
                masked.astype(np.int64).tolist(),
                totals.tolist(),
                bags,
            )

        return finish

    def projections(self, rows: int, columns: int) -> Callable[[], tuple[Array, Array]]:
        """That many projections of each of that many rows, and the sum of all squares."""
        if self._numba and (found := self._numba.project_rows(self.flat.view(rows, -1), columns)):
            return lambda: found
        blocks, count, sums = self._rows(self.length // rows), self.count, self._sums
        parts = [self._fetch(sketch.row_sketches(block, columns)) for _, block in blocks]
        return lambda: (np.concatenate(list(map(_torch.as_array, parts)), 1), _added(sums, count)[3])

    def wave_products(self) -> Callable[[], tuple[Array, Array, Array]] | None:
        """What `from_products` takes, and the sums of all sizes and of all squares. None for no waves."""
        tables = None if self.is_complex else waves.tables(self.shape, self.flat.device)
        if tables is None:
            return None
        if self._numba and (found := self._numba.wave_products(self.flat.view(self.shape))):
            return lambda: found
        by_row, by_column = tables
        parts, count, sums = [], self.count, self._sums
        for first, block in self._rows(by_column.shape[0]):
            parts.append(self._fetch(by_row[first : first + block.shape[1]].T @ block @ by_column))

        def finish() -> tuple[Array, Array, Array]:
            _, _, masses, squares = _added(sums, count)
            return sum(map(_torch.as_array, parts), np.zeros((count, *waves.PRODUCTS))), masses, squares

        return finish

    def moments(self, weights: "Elements") -> Callable[[], Array]:
        """The sums of x, x*x, x*w and w*w, as four rows. Here a NaN counts."""
        if self._numba and (found := self._numba.moments(self.flat[0], weights.flat[0])) is not None:
            return lambda: found
        triton = self._twins.on_a_gpu(self.flat) and self._twins.on_a_gpu(weights.flat)
        if triton:
            parts = [self._fetch(triton.moments(self.flat, weights.flat))]
        else:
            parts = list(map(self._fetch, map(moments, _parts(self.flat), _parts(weights.flat))))
        return partial(_added, parts, self.count)

    def _hashes(
        self, dtypes: tuple[torch.dtype, ...], offset: int, bag: bool
    ) -> Callable[[], tuple[dict[torch.dtype, list[int]], list[int] | None]]:
        """The digests in each of the dtypes, and the bags if they are wanted."""
        flat, fetch, count = self.flat, self._fetch, self.count
        suits_triton = dtypes and flat.itemsize < 8 and not offset % sketch.WIDTH
        if suits_triton and (triton := self._twins.on_a_gpu(flat)):
            words, bags = triton.hashes(flat, dtypes)
        else:
            words, bags = hashes(flat, dtypes, offset, bag=bag)
        words = {dtype: [list(map(fetch, sums)) for sums in blocks] for dtype, blocks in words.items()}
        bags = list(map(fetch, bags)) if bag else []

        def finish() -> tuple[dict[torch.dtype, list[int]], list[int] | None]:
            digests = {dtype: sketch.digest_of(blocks).expand(count) for dtype, blocks in words.items()}
            listed = {dtype: _torch.as_list(digest) for dtype, digest in digests.items()}
            return listed, _torch.as_list(torch.cat(bags, 1).sum(1)) if bags else None

        return finish

    def _rows(self, length: int) -> Blocks:
        """Each tensor's cleaned elements as a matrix with rows of this length."""
        if not self.length:
            return ()
        rows, at_once = self.length // length, self._chunk // length or 1

        def split(flat: Tensor) -> Blocks:
            matrices = flat.view(self.count, rows, length)
            if rows <= at_once:
                return ((0, matrices),)
            return zip(range(0, rows, at_once), matrices.split(at_once, 1), strict=True)

        return self._cleaned(split)

    def _cleaned(self, split: Callable[[Tensor], Blocks]) -> Blocks:
        if self.length > self._chunk:
            return self._chunk_by_chunk(split(self.flat))
        return split(self._all_cleaned())

    def _all_cleaned(self) -> Tensor:
        if self._wide is None:
            self._wide, sums = cleaned(self.flat, self._twins)
            self._sums.append(self._fetch(sums))
        return self._wide

    def _chunk_by_chunk(self, blocks: Blocks) -> Iterator[tuple[int, Tensor]]:
        is_first_pass = not self._sums
        for row, block in blocks:
            wide, sums = cleaned(block.view(self.count, -1), self._twins)
            if is_first_pass:
                self._sums.append(self._fetch(sums))
            yield row, wide.view(block.shape)


def cleaned(flat: Tensor, twins: Twins) -> tuple[Tensor, Tensor]:
    """Vectors in fp64 with zeros for their masked elements, and for each a table of one row of sums.

    The row has the number of masked elements, and the sums of the others, their sizes and their squares. A
    twin may give a row for each part.
    """
    if not flat.is_cpu and (triton := twins.on_a_gpu(flat)):
        return triton.cleaned(flat)
    wide = flat.double()
    squares = _dots(wide, wide) if flat.is_cpu else None
    if squares is not None and squares.sum() < sketch.SUSPECT**2:  # on the host, a look spares the search
        masked = torch.zeros_like(squares)
    else:
        kept = sketch.unmasked(wide, narrow=wide is not flat)
        wide = torch.where(kept, wide, 0)
        masked, squares = flat.shape[1] - kept.sum(1, dtype=torch.float64), _dots(wide, wide)
    return wide, torch.stack([masked, wide.sum(1), wide.abs().sum(1), squares], 1)[:, None]


def hashes(flat: Tensor, dtypes: tuple[torch.dtype, ...], offset: int = 0, *, bag: bool = True) -> Hashes:
    """What the digests and bags of vectors are made from. They start `offset` elements into a whole."""
    words: dict[torch.dtype, list[list[Tensor]]] = {dtype: [] for dtype in dtypes}
    for _, block in sketch.blocks(flat, offset) if dtypes else ():
        for dtype in dtypes:
            words[dtype].append(list(sketch.word_sums(block.to(dtype))))
    return words, [sketch.bag(part.double())[:, None] for part in _parts(flat)] if bag else []


def moments(values: Tensor, weights: Tensor) -> Tensor:
    """For each pair of vectors, a table of one row: the sums of x, x*x, x*w and w*w."""
    x, w = values.double(), weights.double()
    return torch.stack([x.sum(1), _dots(x, x), _dots(x, w), _dots(w, w)], 1)[:, None]


def components(tensor: Tensor) -> Tensor:
    """The tensor's real numbers. Those of a complex one have a last axis of two."""
    if tensor.dtype.is_complex:
        return torch.view_as_real(tensor.resolve_conj()).resolve_neg()
    return tensor.resolve_neg()


def _parts(flat: Tensor) -> Iterable[Tensor]:
    chunk = CPU_CHUNK if flat.is_cpu else _GPU_CHUNK
    return (flat,) if flat.shape[1] <= chunk else flat.split(chunk, 1)


def _dots(x: Tensor, y: Tensor) -> Tensor:
    """Row by row. A single row may be long, and `@` makes no copy of it."""
    return (x[0] @ y[0])[None] if x.shape[0] == 1 else (x * y).sum(1)


def _fit(vectors: Tensor, dtype: torch.dtype) -> list[bool]:
    return _torch.as_list((vectors.to(dtype).to(vectors.dtype) == vectors).all(1))


def _added(tables: list[Tensor], count: int) -> Any:
    """The sums of the rows of each tensor's tables, as an array with a row for each of their four columns."""
    return _torch.as_array(torch.cat(tables, 1).sum(1)).T if tables else np.zeros((4, count))

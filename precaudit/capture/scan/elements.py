"""The passes over a tensor's elements that summaries are made of. None waits for a GPU."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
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
_CPU_CHUNK = 1 << 18
"""Elements to work on at once, so that the passes stay in the cache."""
_GPU_CHUNK = 1 << 25
"""The same for a GPU, which bounds the scratch memory."""
_NONE = torch.zeros((), dtype=torch.float64, device="cpu")

Blocks = Iterable[tuple[int, Tensor]]
"""Consecutive parts of a matrix, each with the number of its first row."""


@dataclass(slots=True)
class Scan:
    """What the pass in the order of the elements found."""

    sketch: Any = None
    """The sketch, or the elements themselves if they are few."""
    digests: dict[torch.dtype, Any] = field(default_factory=dict)
    fits: dict[torch.dtype, Any] = field(default_factory=dict)
    """Whether each of the narrower dtypes holds the first `HEAD` elements exactly."""
    masked: int = 0
    total: float = 0.0
    bag: Any = 0


class Elements:
    """The elements of one tensor, in row-major order.

    Each method launches a pass, and returns a function that gives its result on the host. For a GPU's tensor
    that can be called once the staging has waited.
    """

    def __init__(self, tensor: Tensor, twins: Twins, staging: Staging) -> None:
        self.shape, self.is_complex = tensor.shape, tensor.dtype.is_complex
        self.flat = flat = components(tensor).contiguous().view(-1)
        self._twins, self._fetch, self._take = twins, staging.fetch, staging.take
        self._numba = twins.on_the_host(flat.shape[0]) if flat.is_cpu else None
        self._chunk = _CPU_CHUNK if flat.is_cpu else _GPU_CHUNK
        self._wide: Tensor | None = None
        """All of them `cleaned`, if they make one chunk. The passes then share it."""
        self._sums: list[Tensor] = []

    def digest(self) -> Callable[[], int]:
        found = (self._numba and self._numba.digest(self.flat)) or self._fetch(sketch.digest(self.flat))
        return partial(int, found)

    def bag(self) -> Callable[[], int]:
        if triton := self._twins.on_a_gpu(self.flat):
            parts = [self._fetch(triton.bag(self.flat))]
        else:
            parts = [self._fetch(sketch.bag(part.double()).view(1, 1)) for part in self._parts()]
        return lambda: int(torch.cat(parts).sum())

    def scan(
        self, offset: int, numel: int, hashed: tuple[torch.dtype, ...] = (), bag: bool = False
    ) -> Callable[[], Scan]:
        """The elements start `offset` into a whole of `numel`.

        They are hashed after rounding to each dtype in `hashed`, of which the first is their own.
        """
        flat, fetch = self.flat, self._fetch
        if self._numba and (found := self._numba.scan(flat, offset, numel, hashed, bag)):
            return lambda: found
        words: dict[torch.dtype, list[list[Tensor]]] = {kind: [] for kind in hashed}
        for _, block in sketch.blocks(flat, offset) if hashed else ():
            for kind in hashed:
                words[kind].append(list(map(fetch, sketch.word_sums(block.to(kind)))))
        if numel <= WHOLE:
            parts = [self._take(block) for _, block in self._rows(1)]
        else:
            blocks = self._cleaned(partial(sketch.blocks, offset=offset))
            parts = [fetch(sketch.term(row, block)) for row, block in blocks]
        head = self._take(flat[:HEAD]) if hashed[1:] else _NONE
        bagged, sums = self.bag() if bag else int, self._sums

        def finish() -> Scan:
            digests = {kind: sketch.digest_of(by_block) for kind, by_block in words.items()}
            arrays = list(map(_torch.as_array, parts))
            kept = np.append([], arrays) if numel <= WHOLE else sketch.folded(sum(arrays, np.zeros((2, 1))))
            fits = {kind: head.to(kind).to(head.dtype).equal(head) for kind in hashed[1:]}
            masked, total, _, _ = _added(sums)
            return Scan(kept, digests, fits, int(masked), total, bagged())

        return finish

    def projections(self, rows: int, columns: int) -> Callable[[], tuple[Array, float]]:
        """That many projections of each of that many rows, and the sum of all squares."""
        if self._numba and (found := self._numba.project_rows(self.flat.view(rows, -1), columns)):
            return lambda: found
        blocks = self._rows(self.flat.shape[0] // rows)
        parts, sums = [self._fetch(sketch.row_sketches(block, columns)) for _, block in blocks], self._sums
        return lambda: (np.concatenate(list(map(_torch.as_array, parts))), _added(sums)[3])

    def wave_products(self) -> Callable[[], tuple[Array, float, float]] | None:
        """What `from_products` takes, and the sums of all sizes and of all squares. None for no waves."""
        tables = None if self.is_complex else waves.tables(self.shape, self.flat.device)
        if tables is None:
            return None
        if self._numba and (found := self._numba.wave_products(self.flat.view(self.shape))):
            return lambda: found
        by_row, by_column = tables
        parts, sums = [], self._sums
        for first, block in self._rows(by_column.shape[0]):
            parts.append(self._fetch(by_row[first : first + block.shape[0]].T @ block @ by_column))

        def finish() -> tuple[Array, float, float]:
            _, _, mass, squares = _added(sums)
            return waves.NO_PRODUCTS + sum(map(_torch.as_array, parts)), mass, squares

        return finish

    def moments(self, weights: "Elements") -> Callable[[], tuple[float, ...]]:
        """The sums of x, x*x, x*w and w*w. Here a NaN counts."""
        if self._numba and (found := self._numba.moments(self.flat, weights.flat)):
            return lambda: found
        parts = []
        for part, other in zip(self._parts(), weights._parts(), strict=True):
            x, w = part.double(), other.double()
            parts.append(self._fetch(torch.stack([x.sum(), x @ x, x @ w, w @ w])[None]))
        return lambda: tuple(_added(parts))

    def _parts(self) -> Iterable[Tensor]:
        return (self.flat,) if self.flat.shape[0] <= self._chunk else self.flat.split(self._chunk)

    def _rows(self, length: int) -> Blocks:
        """The cleaned elements as a matrix with rows of this length."""
        if not self.flat.shape[0]:
            return ()
        at_once = self._chunk // length or 1

        def split(flat: Tensor) -> Blocks:
            matrix = flat.view(-1, length)
            if matrix.shape[0] <= at_once:
                return ((0, matrix),)
            return zip(range(0, matrix.shape[0], at_once), matrix.split(at_once), strict=True)

        return self._cleaned(split)

    def _cleaned(self, split: Callable[[Tensor], Blocks]) -> Blocks:
        if self.flat.shape[0] > self._chunk:
            return self._chunk_by_chunk(split(self.flat))
        if self._wide is None:
            self._wide, sums = cleaned(self.flat, self._twins)
            self._sums.append(self._fetch(sums))
        return split(self._wide)

    def _chunk_by_chunk(self, blocks: Blocks) -> Iterator[tuple[int, Tensor]]:
        is_first_pass = not self._sums
        for row, block in blocks:
            wide, sums = cleaned(block.view(-1), self._twins)
            if is_first_pass:
                self._sums.append(self._fetch(sums))
            yield row, wide.view(block.shape)


def cleaned(flat: Tensor, twins: Twins) -> tuple[Tensor, Tensor]:
    """A vector in fp64 with zeros for its masked elements, and a row of sums. A twin may give several rows.

    The row has the number of masked elements, and the sums of the others, their sizes and their squares.
    """
    if not flat.is_cpu and (triton := twins.on_a_gpu(flat)):
        return triton.cleaned(flat)
    wide = flat.double()
    squares = wide @ wide if flat.is_cpu else None
    if squares is not None and squares.item() < sketch.SUSPECT**2:  # on the host, a look spares the search
        masked = _NONE
    else:
        kept = sketch.unmasked(wide, narrow=wide is not flat)
        wide = torch.where(kept, wide, 0)
        masked, squares = flat.shape[0] - kept.sum(dtype=torch.float64), wide @ wide
    return wide, torch.stack([masked, wide.sum(), wide.abs().sum(), squares])[None]


def components(tensor: Tensor) -> Tensor:
    """The tensor's real numbers. Those of a complex one have a last axis of two."""
    if tensor.dtype.is_complex:
        return torch.view_as_real(tensor.resolve_conj()).resolve_neg()
    return tensor.resolve_neg()


def _added(tables: list[Tensor]) -> list[float]:
    """The sum of the rows of tables with four columns."""
    if not tables:
        return [0.0] * 4
    is_one_row = len(tables) == 1 and tables[0].shape[0] == 1
    return _torch.as_list(tables[0][0] if is_one_row else torch.cat(tables).sum(0))

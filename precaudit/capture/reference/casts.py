"""Finding the values of which a tensor is a cast, also where a port has fused, split or transposed them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

import torch
from torch import Tensor

from precaudit.numerics.formats import FP32

_NARROW = (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2)
_KEY = 16
"""Leading elements by which a row is looked up."""
_CANDIDATES = 64
"""Rows with one key that are tried. It bounds the time that a matrix of equal rows takes."""
_BEYOND_CHANCE = 8
"""Distinct values. A computed fp32 number fits 16 bits once in 8,192 times, but a few typed ones often do."""


def same(x: Tensor, y: Tensor) -> bool:
    """Whether two tensors hold the same numbers, whatever their formats."""
    wide = torch.float64 if torch.float64 in (x.dtype, y.dtype) else torch.float32
    x, y = x.to(wide), y.to(x.device, wide)
    return torch.equal(x, y) or bool(((x == y) | (x.isnan() & y.isnan())).all())


def formats_of(tensor: Tensor) -> list[torch.dtype]:
    """Its own dtype, and the narrower ones that hold all its values, as after `model.half().float()`.

    A few values, such as a typed 1.0 where the other run has 0.999, fit a narrow format by chance.
    """
    head = tensor.flatten()[:256]
    if len(head.float().unique()) < _BEYOND_CHANCE:
        return [tensor.dtype]
    narrower = (d for d in _NARROW if d is not tensor.dtype and d.itemsize <= tensor.dtype.itemsize)
    return [tensor.dtype, *(d for d in narrower if same(head, head.to(d)) and same(tensor, tensor.to(d)))]


def cast_to(original: Tensor, tensor: Tensor, likely: Iterable[torch.dtype] = ()) -> torch.dtype | None:
    """The dtype in which `original` gives the tensor's values. `likely` ones need no further evidence."""
    if original.shape != tensor.shape or not original.is_floating_point():
        return None
    return next((dtype for dtype in (*formats_of(tensor), *likely) if same(tensor, original.to(dtype))), None)


def nearly(original: Tensor, tensor: Tensor) -> bool:
    """Whether two fp32 tables differ only as two ways of computing them do."""
    if original.shape != tensor.shape or not original.dtype is tensor.dtype is torch.float32:
        return False
    return torch.allclose(original.to(tensor.device), tensor, rtol=4 * FP32.eps, atol=0)


class Casts:
    """Looks tensors up by their content. Where two originals round alike, it finds neither."""

    def __init__(self, originals: Iterable[Tensor]) -> None:
        self._originals = list(originals)
        self._indices: dict[torch.dtype, dict[bytes, list[tuple[Tensor, int]]]] = {}

    def find(self, tensor: Tensor) -> tuple[Tensor, torch.dtype] | None:
        """The unrounded values in the tensor's shape, and the dtype that they were cast to."""
        tensor = tensor.cpu()
        if any(same(tensor.flatten(), t.flatten()) for t in self._alike(tensor, tensor.dtype)):
            return tensor, tensor.dtype
        for dtype in formats_of(tensor):
            found = self._whole(tensor, dtype)
            if found is None and tensor.dim() > 1:
                found = self._by_rows(tensor, dtype)
            if found is None and tensor.dim() == 2:
                columns = self._by_rows(tensor.t(), dtype)
                found = None if columns is None else columns.t()
            if found is None and tensor.dim() == 1:
                found = self._joined(tensor, dtype)
            if found is not None:
                return found.reshape(tensor.shape), dtype
        return None

    def near(self, tensor: Tensor) -> Tensor | None:
        alike = (t for t in self._sizes[tensor.numel()] if nearly(t, tensor))
        return next(alike, None)

    @cached_property
    def _sizes(self) -> dict[int, list[Tensor]]:
        sizes = defaultdict(list)
        for original in self._originals:
            sizes[original.numel()].append(original)
        return sizes

    def _alike(self, tensor: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
        """The originals of its size whose first elements round to its own."""
        head = tensor.flatten()[:_KEY]
        return (t for t in self._sizes[tensor.numel()] if same(head, t.flatten()[:_KEY].to(dtype)))

    def _whole(self, tensor: Tensor, dtype: torch.dtype) -> Tensor | None:
        return _only((t.flatten() for t in self._alike(tensor, dtype)), tensor.flatten(), dtype)

    def _by_rows(self, tensor: Tensor, dtype: torch.dtype) -> Tensor | None:
        """Each row as a row or a column of some original, which covers heads that were reordered too."""
        rows, index, found = tensor.flatten(1), self._index(dtype), []
        for row, key in zip(rows, _keys(rows, dtype), strict=True):
            alike = (matrix[i] for matrix, i in index.get(key, ())[:_CANDIDATES])
            # A vocabulary may have been padded with rows of zeros.
            original = _only(alike, row, dtype) if key in index or row.float().any() else row
            if original is None:
                return None
            found.append(original.cpu().double())
        return torch.stack(found)

    def _index(self, dtype: torch.dtype) -> dict[bytes, list[tuple[Tensor, int]]]:
        if dtype not in self._indices:
            index = self._indices[dtype] = defaultdict(list)
            for original in self._originals:
                rows = [original.flatten(1)] if original.dim() > 1 else []
                for matrix in rows + [original.t() for _ in rows if original.dim() == 2]:
                    for i, key in enumerate(_keys(matrix, dtype)):
                        index[key].append((matrix, i))
        return self._indices[dtype]

    def _joined(self, vector: Tensor, dtype: torch.dtype) -> Tensor | None:
        """A vector, such as a fused bias, as originals end to end, or as one of the equal parts of one."""
        vectors, length = [t for t in self._originals if t.dim() == 1], len(vector)
        longer = (t for t in vectors if len(t) % length == 0 and len(t) <= 8 * length)
        parts = (part for t in longer for part in t.split(length))
        if (part := _only(parts, vector, dtype)) is not None:
            return part
        found, done = [], 0
        while done < length:
            fitting = [t for t in vectors if len(t) <= length - done]
            fitting = [t for t in fitting if same(vector[done : done + len(t)], t.to(dtype))]
            longest = max(map(len, fitting), default=0)
            if (piece := _only(fitting, vector[done : done + longest], dtype)) is None:
                return None
            found.append(piece.cpu().double())
            done += longest
        return torch.cat(found)


def _only(candidates: Iterable[Tensor], values: Tensor, dtype: torch.dtype) -> Tensor | None:
    fitting = [t for t in candidates if t.shape == values.shape and same(values, t.to(dtype))]
    return fitting[0] if fitting and all(same(fitting[0], other) for other in fitting[1:]) else None


def _keys(rows: Tensor, dtype: torch.dtype) -> list[bytes]:
    heads = (rows[:, :_KEY].to(dtype).float().cpu() + 0.0).numpy()  # the sum turns -0.0 into 0.0
    return [head.tobytes() for head in heads]

"""Fixed samples of large ops: a smaller call of the same op that computes part of its result."""

import math
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from operator import itemgetter, methodcaller
from typing import Any

import torch
from torch import Tensor

SAMPLE = 2048
"""Elements to aim for in a sample."""
SMALL = 4096
"""Results up to this size, from inputs up to this size, are always measured whole."""
WORK = 1 << 16
"""Input elements to aim for behind a sample, where each output reads many."""

ALL = slice(None)
Locator = Callable[[Any], tuple[Any, ...]]
"""Gives the index in the whole of the element at a position in the flattened sample. For an array of
positions it gives an array for each axis."""


@dataclass(frozen=True, slots=True)
class Grid:
    """A slice of each leading dimension."""

    slices: tuple[slice, ...] = ()

    def __call__(self, tensor: Tensor) -> Tensor:
        return tensor[self.slices] if self.slices else tensor

    def locator(self, shape: Sequence[int]) -> Locator:
        axes, inner = [], 1
        for dim in reversed(range(len(shape))):
            chosen = range(shape[dim])[self.slices[dim] if dim < len(self.slices) else ALL]
            axes.append((chosen.start, chosen.step, inner, len(chosen)))
            inner *= len(chosen)
        axes.reverse()
        return partial(_index, axes, 1)

    def key(self) -> tuple[Any, ...]:
        return tuple([(s.start or 0, s.stop or 0, s.step or 1) for s in self.slices])


@dataclass(frozen=True, slots=True)
class Comb:
    """Every `step`-th element, in the memory order of a tensor with these strides and no gaps."""

    step: int
    strides: tuple[int, ...]
    count: int

    def __call__(self, tensor: Tensor) -> Tensor:
        if tensor.stride() == self.strides:
            return tensor.as_strided((self.count,), (self.step,))
        return tensor[self.locator(tensor.shape)(torch.arange(self.count, device=tensor.device))]

    def locator(self, shape: Sequence[int]) -> Locator:
        axes = [(0, 1, stride or 1, size) for stride, size in zip(self.strides, shape, strict=True)]
        return partial(_index, axes, self.step)

    def key(self) -> tuple[Any, ...]:
        return self.step, self.strides


@dataclass(frozen=True, slots=True, eq=False)
class Picked:
    """Any elements, by their positions in the flattened tensor. These are on the host."""

    positions: Tensor

    def __call__(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(-1)[self.positions.to(tensor.device)]

    def locator(self, shape: Sequence[int]) -> Locator:
        index_of, positions = WHOLE.locator(shape), self.positions.numpy()
        return lambda position: index_of(positions[position])

    def key(self) -> tuple[Any, ...]:
        return (zlib.crc32(self.positions.contiguous().numpy().data),)


Selector = Grid | Comb | Picked
WHOLE = Grid()


def _index(axes: list[tuple[int, int, int, int]], spacing: int, position: Any) -> tuple[Any, ...]:
    """Each axis has its first index, the step to the next, the elements in between, and its length."""
    index: tuple[Any, ...] = ()
    for start, step, inner, count in axes:
        index += (start + step * (position * spacing // inner % count),)
    return index


def fitted(selector: Selector, tensors: Iterable[Tensor]) -> Callable[[Tensor], Tensor]:
    """The same in less time, and only for tensors that are laid out like these."""
    if isinstance(selector, Grid) and selector.slices:
        return itemgetter(selector.slices)
    if isinstance(selector, Comb) and all(tensor.stride() == selector.strides for tensor in tensors):
        return methodcaller("as_strided", (selector.count,), (selector.step,))
    return selector


@dataclass(frozen=True, slots=True)
class Piece:
    """A smaller call: `cuts` select from the tensor arguments and `changes` replace arguments."""

    cuts: Mapping[str, Selector] = field(default_factory=dict)
    outputs: Mapping[str, Selector] | None = None
    """The part of each named result that it computes. None for all of every result."""
    changes: Mapping[str, Any] = field(default_factory=dict)
    trim: Grid = WHOLE
    """The part of the smaller call's own result that is valid."""


@lru_cache(maxsize=4096)
def stride_for(size: int, count: int) -> int:
    """A step that picks about `count` of `size` elements and does not fall in with heads or columns."""
    step = max(1, round(size / max(count, 1)))
    while step > 2 and math.gcd(step, size) > 1:
        step += 1
    return step


def comb_step(size: int) -> int:
    """The step through a flat tensor. Never 2, which would see only one of two interleaved halves."""
    return stride_for(size, min(SAMPLE, size // 3))


def spread(size: int, count: float) -> slice:
    """About `count` evenly spaced indices."""
    step = stride_for(size, int(count))
    return ALL if step == 1 else slice((size - 1) % step // 2 if step < size else size // 2, None, step)


def length(size: int, chosen: slice) -> int:
    return len(range(size)[chosen])


def share_out(sizes: Sequence[int], count: float) -> list[slice]:
    """A slice of each dimension, which together pick about `count` elements."""
    slices = [ALL] * len(sizes)
    for done, dim in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        slices[dim] = spread(sizes[dim], round(max(count, 1) ** (1 / (len(sizes) - done))))
        count /= max(1, length(sizes[dim], slices[dim]))
    return slices


def along(slices: Mapping[int, slice]) -> Grid:
    """A grid that cuts the given non-negative dimensions."""
    return Grid(tuple(slices.get(dim, ALL) for dim in range(max(slices, default=-1) + 1)))


def lanes(shape: Sequence[int], reduced: Iterable[int], fewest: int, work: int = WORK) -> dict[int, slice]:
    """Slices of the dimensions that are not `reduced`: at least `fewest` lanes, more while they are cheap."""
    reduced = {dim % len(shape) for dim in reduced}
    kept = [dim for dim in range(len(shape)) if dim not in reduced]
    count = min(SAMPLE, max(fewest, work // max(1, math.prod(shape[dim] for dim in reduced))))
    return dict(zip(kept, share_out([shape[dim] for dim in kept], count), strict=True))


def broadcast_cut(tensor: Tensor, slices: Sequence[slice]) -> Grid:
    """The cut of an operand that is broadcast to a result which is cut by `slices`."""
    own = slices[len(slices) - tensor.dim() :]
    return Grid(tuple(ALL if size == 1 else s for size, s in zip(tensor.shape, own, strict=True)))


def is_dense(tensor: Tensor) -> bool:
    """Whether the tensor covers a stretch of memory without gaps or overlaps."""
    if tensor.is_contiguous():
        return True
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size != 1 and stride != expected:
            return False
        expected *= size
    return True


def comb_of(tensor: Tensor, step: int | None = None) -> Comb:
    """For a tensor without gaps."""
    step = step or comb_step(tensor.numel())
    return Comb(step, tensor.stride(), (tensor.numel() - 1) // step + 1)


def sample_of(tensor: Tensor) -> Selector:
    """A sample of one tensor."""
    if tensor.numel() <= SMALL:
        return WHOLE
    if is_dense(tensor):
        return comb_of(tensor)
    return Grid(tuple(share_out(tensor.shape, SAMPLE)))

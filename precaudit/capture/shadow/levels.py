"""Levels are the whole numbers, in any dtype, that a quantiser rounds to.

Beside their shadow, which is rounded like them, they carry the values that they would have without rounding.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from precaudit.capture.shadow import memory
from precaudit.capture.shadow.losses import integer_format
from precaudit.capture.shadow.storage import StorageState, whole_storage
from precaudit.numerics.formats import FP8_E4M3, FP8_E5M2
from precaudit.records.ops import Site


@dataclass
class Quantiser:
    """One rounding to levels inside the trace."""

    site: Site
    node: int | None = None
    format: str = ""
    saturated: float = 0.0
    flushed: float = 0.0
    recorded: bool = False
    obstacle: str = ""
    """Why its unrounded levels would not give back the tensor, however right it is."""


@dataclass(frozen=True)
class Levels:
    unrounded: Tensor
    """In fp64, laid out like the storage. Of a packed tensor, the matrix that it packs."""
    node: int | None = None
    """The write that they belong to. A later one voids them."""
    quantisers: tuple[Quantiser, ...] = ()
    of_weights: bool = False
    """They come from a reference, which the shadows are bound to follow."""
    rounded: bool = True
    """If not, they were only clamped to a format's range, and a rounding may come next."""
    packed: bool = False


def attach(tensor: Tensor, state: StorageState, levels: Levels, before: Levels | None = None) -> None:
    """Give the values that were just written their levels. `before` are those of the rest of the storage."""
    data = levels.unrounded
    if not levels.packed:
        whole = whole_storage(state, tensor.dtype)
        if memory.covers(tensor, state):
            data = torch.empty_like(whole, dtype=torch.float64)
        else:
            data = before.unrounded if before else memory.shadow(whole, state).to(torch.float64, copy=True)
        view(data, tensor).copy_(levels.unrounded)
    state.levels = replace(levels, unrounded=data, node=state.node)


def format_between(low: object, high: object) -> str | None:
    """The format whose range this is."""
    if not isinstance(low, (int, float)) or not isinstance(high, (int, float)) or not 1 <= high < 1 << 16:
        return None
    if fmt := next((fmt for fmt in (FP8_E4M3, FP8_E5M2) if high == fmt.max == -low), None):
        return fmt.name
    whole = math.log2(high + 1).is_integer() and low in (0, -high, -high - 1)
    return integer_format(low, high) if whole else None


def view(data: Tensor, tensor: Tensor) -> Tensor:
    return data.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

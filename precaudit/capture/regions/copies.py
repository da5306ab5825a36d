"""Copies of a region's inputs, on which its reference can run without touching the user's tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.regions.holding import Held
from precaudit.rules.registry import Unsupported

NOT_DENSE = "it works on a sparse, sharded, quantised or other tensor that is not dense"


@dataclass
class Stretch:
    """The part of one storage that some of the inputs are views of, as a flat tensor."""

    data: Held
    start: int
    positions: list[int]


class Copies:
    """They keep the strides of the inputs and the memory that these share: a fault may depend on either."""

    def __init__(self, inputs: Sequence[Any], copy: Callable[[Tensor], Held]) -> None:
        self.copy = copy
        self.others = [None if isinstance(value, Tensor) else value for value in inputs]
        self.layouts: dict[int, tuple[torch.Size, tuple[int, ...], int, bool]] = {}
        sharing: dict[tuple[int, torch.dtype], list[int]] = {}
        for i, value in enumerate(inputs):
            if isinstance(value, Tensor):
                if not _torch.has_memory(value) or value.is_conj() or value.is_neg():
                    raise Unsupported(NOT_DENSE)
                self.layouts[i] = (
                    value.shape,
                    value.stride(),
                    int(value.storage_offset()),
                    value.requires_grad,
                )
                sharing.setdefault((_torch.storage_id(value), value.dtype), []).append(i)
        self.stretches = []
        for positions in sharing.values():
            start = min(self.layouts[i][2] for i in positions)
            stop = max(_end(inputs[i]) for i in positions)
            data = copy(inputs[positions[0]].as_strided((stop - start,), (1,), start))
            self.stretches.append(Stretch(data, start, positions))

    def inputs(self, memories: Sequence[Tensor] | None = None) -> list[Any]:
        """The inputs as leaves on `memories`, one for each stretch. By default these are further copies."""
        if memories is None:
            memories = [stretch.data(fresh=True) for stretch in self.stretches]
        values = list(self.others)
        for stretch, memory in zip(self.stretches, memories, strict=True):
            for i in stretch.positions:
                shape, strides, offset, requires_grad = self.layouts[i]
                view = memory.as_strided(shape, strides, offset - stretch.start)
                values[i] = view.requires_grad_(requires_grad)
        return values


def _end(tensor: Tensor) -> int:
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + (reach + 1 if tensor.numel() else 0)

"""What packed 4-bit tensors were made from. They are known again by their values, once they are dequantised.

So it does not matter what views, copies or changes of layout their codes have gone through in between.
"""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

_HEAD = 64
"""Leading values that rule out the other tensors of the same shape."""
_ULPS = 2
"""Two ways to dequantise may each round the code, the scale and their product, or none of them."""


@dataclass(frozen=True, eq=False)
class Packed:
    values: Tensor
    """As its library dequantises it."""
    unrounded: Tensor
    """The shadow of those values."""
    inputs: tuple[int, ...]
    """The nodes that the shadow comes from."""
    taint: int = 0
    error: float = 0.0


class PackedTensors:
    def __init__(self) -> None:
        self._known: dict[int, Packed] = {}

    def __bool__(self) -> bool:
        return bool(self._known)

    def add(self, packed: Packed, codes: Tensor | None = None) -> None:
        """With `codes`, only for as long as their memory lives."""
        self._known[id(packed)] = packed
        if codes is not None:
            weakref.finalize(codes.untyped_storage(), self._known.pop, id(packed), None)

    def clear(self) -> None:
        self._known.clear()

    def find(self, values: Tensor) -> tuple[Packed, Tensor] | None:
        """The tensor that dequantises to `values`, and their shadow. None if two differing ones do."""
        found = []
        for packed in list(self._known.values()):
            if _agree(values, packed.values):
                found.append((packed, packed.unrounded))
            elif values.dim() > 1 and _agree(values.mT, packed.values):
                found.append((packed, packed.unrounded.mT))
        if found and all(torch.equal(unrounded, found[-1][1]) for _, unrounded in found[:-1]):
            return found[-1][0], found[-1][1].to(values.device, torch.float64).reshape(values.shape)
        return None


def _agree(values: Tensor, known: Tensor) -> bool:
    """Leading dimensions may have been folded into one, as they are for a product."""
    if values.numel() != known.numel() or values.shape[-1:] != known.shape[-1:]:
        return False
    formats = torch.finfo(values.dtype), torch.finfo(known.dtype)
    relative, absolute = _ULPS * max(fmt.eps for fmt in formats), max(fmt.tiny for fmt in formats)
    ours, theirs = (t.reshape(-1, t.shape[-1]) for t in (values, known))
    for part in ((0, slice(_HEAD)), ...):
        if not torch.allclose(ours[part].float(), theirs[part].to(ours.device).float(), relative, absolute):
            return False
    return True

"""Running a launch's twin, in memory that it cannot leave.

All of its tensors lie in one arena, with a gap of zeros around each. The twin checks every address against
the arena's ends, and sends one that lies outside to the first gap. So a stray read gives zero, and a stray
write shows in a gap.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from precaudit.capture.triton.constants import as_meant, is_cut_off
from precaudit.capture.triton.launch import Launch
from precaudit.errors import Unsupported, describe
from precaudit.numerics.formats import FP64, Format
from precaudit.rules.call import wide_dtype

_GAP = 1024
"""Bytes. It is also the alignment of each tensor, which is more than any instruction asks for."""
_STRAYS = "it writes outside the memory of its arguments, or makes a descriptor that reaches there"
_NO_FP64_FORM = "its source does not run with every float in fp64 ({})"

_turn = threading.RLock()
"""A device has one pair of ends, and Triton has one interpreter."""


@dataclass
class Facts:
    """What reading a kernel's source as fp64 has shown."""

    narrowest: Format = FP64
    """Of the formats that it names itself, as in `x.to(tl.float16)`."""
    tf32: bool = False
    """It has a product that a GPU may take in TF32."""
    draws: bool = False
    races: bool = False
    """It has atomics that can hand out tickets or locks, so that its result may depend on timing."""
    cut_off: bool = False
    """It has a constant with only the digits that fp32 needs."""
    refusal: str | None = None


@cache
def ends_on(device: torch.device) -> Tensor:
    """Holds the first and the last address of the arena in use. Twins have its own address built in."""
    with torch.inference_mode(False):
        return torch.zeros(2, dtype=torch.int64, device=device)


class Twin:
    def __init__(self, launch: Launch) -> None:
        launch.check()
        self.launch, self.facts = launch, Facts()
        self.meant = {name: as_meant(x) for name, x in launch.floats.items() if is_cut_off(x)}
        devices = [storage.flat.device for storage in launch.storages if not storage.flat.is_cpu]
        self.device = devices[0] if devices and not launch.is_interpreted else torch.device("cpu")

    def __call__(self, contents: Sequence[Tensor], scalars: dict[str, Any] | None = None) -> list[Tensor]:
        """What each storage holds afterwards, in fp64, if it held its item of `contents` before."""
        arena, memories, gaps = _laid_out(contents, self.device)
        arguments = self.launch.arguments_on(memories, self.meant | (scalars or {}))
        with _turn:
            ends = ends_on(self.device)
            ends.copy_(torch.tensor([arena.data_ptr(), gaps[-1].data_ptr()], device="cpu"))
            self._run(arguments, ends.data_ptr())
            if torch.cat(gaps).any():  # this waits for a GPU, after which `ends` is free again
                raise Unsupported(_STRAYS)
        return [memory.to(given.device) for memory, given in zip(memories, contents, strict=True)]

    def _run(self, arguments: dict[str, Any], ends: int) -> None:
        try:
            from precaudit.capture.triton import compiled, interpreted

            way = interpreted if self.launch.is_interpreted else compiled
            way.run(self.launch, arguments, ends, self.facts)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # Triton wraps a refusal in exceptions of its own
            raise Unsupported(self.facts.refusal or _NO_FP64_FORM.format(describe(error))) from error


def _laid_out(contents: Sequence[Tensor], device: torch.device) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """The arena, the wide copies of the `contents` in it, and the gaps around those."""
    sizes = [len(values) * wide_dtype(values.dtype).itemsize for values in contents]
    lengths = [_GAP]
    for size in sizes:
        lengths += [size, _GAP + -size % _GAP]
    arena = torch.zeros(sum(lengths), dtype=torch.uint8, device=device)
    parts = arena.split(lengths)
    memories = []
    for part, values in zip(parts[1::2], contents, strict=True):
        # A boolean is copied as its byte, since one that was never written need not be 0 or 1.
        source = values.view(torch.uint8) if values.dtype is torch.bool else values
        part.view(wide_dtype(source.dtype)).copy_(source)
        memories.append(part.view(wide_dtype(values.dtype)))
    return arena, memories, list(parts[::2])

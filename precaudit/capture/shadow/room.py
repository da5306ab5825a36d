"""Making room on a device. The user's step comes first, so the shadows wait on the host when memory is short.

Most of a step's shadows are those of saved activations, which are written once and read once. Each comes
back when an op reads it.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from precaudit.capture.shadow.memory import ShadowMemory
from precaudit.capture.shadow.stash import Stash
from precaudit.errors import Unsupported

NO_ROOM = (
    "the device and the host both ran out of memory, so the shadows were dropped and restart from the real "
    "values; trace with own_only=True, which keeps none"
)
_FULL, _MARGIN = 3 / 4, 1 / 8
"""When this share of a device is in use, shadows leave until it is below that by the margin. The rest is kept
free for what cannot be tried again: an op in place, and cuDNN's choice of an algorithm by workspace."""
_LOOKS = 32
"""The device's use is looked up whenever it may have grown by one of this many parts."""
_WIDENING = 4
"""A shadow is at most so many times as large as a tensor that is worth counting."""
_HOST_RESERVE = 1 / 8
"""Of the host's memory. Linux grants any allocation, and ends the process when it is used."""
_NOT_SUPPORTED = AttributeError, AssertionError, RuntimeError, ValueError
"""What `torch.cuda` raises for a device of another kind, or in a build without CUDA."""

Found = TypeVar("Found")


class Room:
    def __init__(self, shadows: ShadowMemory) -> None:
        self._shadows, self.stash = shadows, Stash(shadows)
        self._until_a_look = 0.0

    def fit(self, work: Callable[[bool], Found], nbytes: int) -> Found:
        """`work(on_host)` for tensors of this size: on their device if room can be made there."""
        try:
            return work(False)
        except torch.OutOfMemoryError:
            pass  # the error holds what was allocated, until this block ends
        if self.spill():
            with suppress(torch.OutOfMemoryError):
                return work(False)
        _require_of_the_host(_WIDENING * nbytes)
        return work(True)

    def keep_free(self, nbytes: int, ahead: int = 0) -> None:
        """Call it whenever an op has made shadows, with the size of its tensors.

        `ahead` is the most that a kernel is about to take, which cannot be tried again.
        """
        self._until_a_look -= (1 + _WIDENING) * nbytes + ahead
        if self._until_a_look >= 0:
            return
        self._until_a_look = math.inf
        for device in self._shadows.devices.used:
            if use := use_of(device):
                allocated, limit = use
                self._until_a_look = min(self._until_a_look, limit / _LOOKS)
                excess = allocated - min(_FULL * limit, limit - ahead)
                if excess > 0 and self.spill(device, excess + _MARGIN * limit):
                    # cuBLAS and NCCL cannot use what torch's allocator keeps for itself.
                    with suppress(*_NOT_SUPPORTED):
                        torch.cuda.empty_cache()

    def spill(self, device: torch.device | None = None, nbytes: float = math.inf) -> bool:
        """Free so much. False if there was nothing to move, and `Unsupported` if the host is full too."""
        freed, allowed = 0, _free_on_the_host()
        for data, leave, is_copied in self._movable():
            if freed >= nbytes:
                break
            if device not in (None, data.device):
                continue
            freed += data.nbytes
            if is_copied:
                allowed -= data.nbytes
            if allowed < 0:
                raise Unsupported(NO_ROOM)
            try:
                leave()
            except (MemoryError, RuntimeError) as error:
                raise Unsupported(NO_ROOM) from error
        return freed > 0

    def _movable(self) -> Iterator[tuple[torch.Tensor, Callable[[], None], bool]]:
        """Each piece of memory, how it leaves, and whether that makes a copy on the host.

        The shadows that were written first come first. The stash comes last, after its own shadows.
        """
        on_devices = [state for state in self._shadows.states() if not state.on_cpu]
        for state in sorted(on_devices, key=lambda state: state.node or 0):
            buffer = state.buffer
            if buffer is None or buffer.is_away:
                continue
            if state.exact and buffer.users == 1:  # it can be made again from the real values
                yield buffer.data, partial(state.hold, None), False
            else:
                yield buffer.data, partial(buffer.move, torch.device("cpu"), away=True), True
        for data in self.stash.on_devices():
            yield data, partial(self.stash.send_away, data), True


def use_of(device: torch.device) -> tuple[int, float] | None:
    """The bytes that tensors take on a device, and the most that they may. None if it does not say."""
    try:
        free, total = torch.cuda.mem_get_info(device)
        share = torch.cuda.get_per_process_memory_fraction(device)
        return torch.cuda.memory_allocated(device), min(
            free + torch.cuda.memory_reserved(device), share * total
        )
    except _NOT_SUPPORTED:
        return None


def _require_of_the_host(nbytes: int) -> None:
    if nbytes > _free_on_the_host():
        raise Unsupported(NO_ROOM)


def _free_on_the_host() -> float:
    host = psutil.virtual_memory()
    free = host.available - _HOST_RESERVE * host.total
    # A container's limit is not among psutil's figures. Without one, the file says "max".
    with suppress(OSError, ValueError):
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        free = min(free, (1 - _HOST_RESERVE) * limit - psutil.Process().memory_info().rss)
    return float(free)

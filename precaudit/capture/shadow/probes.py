"""Noticing that memory was written behind the dispatcher: by a few of its bytes, or by a checksum of all."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from precaudit.capture.devices.host import MEMORY
from precaudit.capture.shadow.storage import StorageState, whole_storage

_PROBED_WHOLE = 2048
"""Storages up to this many bytes are compared whole on each use; larger ones in three places."""
_SPOT = 64
_PROBED_WORDS = 32
"""On a device, so many words of a larger storage are compared."""
_WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)
_COLUMNS = 251
_BAND = 256
"""Rows that a checksum adds up at once, so that each thread reads one stretch of memory."""
_DATA_SET = 1 << 26
"""Bytes from which a storage that has no shadow is taken for a data set."""


def guard(state: StorageState) -> None:
    """Check every element on each use from now on."""
    if not state.guarded:
        state.guarded = True
        state.guard = checksum(state) if state.node is not None else None


def remember(state: StorageState) -> None:
    """Note the real bytes as they are now, to notice a later write that bypasses the dispatcher."""
    state.probe, state.look = _probe(state), None
    if state.guarded:
        state.guard = checksum(state)


def was_overwritten(state: StorageState) -> bool:
    if state.probe is not None and state.probe != _probe(state):
        return True
    now = checksum(state) if state.guard is not None else None
    return now is not None and state.guard is not None and not torch.equal(now, state.guard)


def comb(state: StorageState) -> Tensor | None:
    """A view of a small storage, or of evenly spaced words of a large one. None if it is gone or resized."""
    storage, n = state.ref(), state.nbytes
    if storage is None or not n or storage.nbytes() != n:
        return None
    word, count, step = _probed_words(n)
    return torch.empty(0, dtype=word, device=storage.device).set_(storage, 0, (count,), (step,))


@lru_cache(maxsize=4096)
def _probed_words(nbytes: int) -> tuple[torch.dtype, int, int]:
    """The dtype, the number and the distance of a comb's words."""
    if nbytes > _PROBED_WHOLE:
        return torch.int64, _PROBED_WORDS, (nbytes // 8 - 1) // (_PROBED_WORDS - 1)
    word = next(word for word in _WORDS if nbytes % word.itemsize == 0)
    return word, nbytes // word.itemsize, 1


def checksum(state: StorageState) -> Tensor | None:
    if state.exact and state.buffer is None and state.nbytes > _DATA_SET:
        return None  # a large data set that is read a slice at a time has no shadow to go stale
    if state.nbytes <= _PROBED_WHOLE and state.on_cpu:
        return None
    # Wrapping sums of a prime number of columns: one pass, which sees any one change and nearly any move.
    words = whole_storage(state, torch.int64)
    rows = words.shape[0] // _COLUMNS * _COLUMNS
    rest = whole_storage(state, torch.uint8)[rows * 8 :]
    bulk = rows - rows % (_BAND * _COLUMNS)
    sums = words[bulk:rows].view(-1, _COLUMNS).sum(0)
    if bulk:
        sums += words[:bulk].view(-1, _BAND, _COLUMNS).sum(1).sum(0)
    return torch.cat([sums.view(torch.uint8), rest])


def _probe(state: StorageState) -> bytes | None:
    storage: Any = state.ref()
    n = state.nbytes
    if not n or not state.on_cpu:
        return None
    start = storage.data_ptr()
    if n <= _PROBED_WHOLE:
        return MEMORY[start : start + n]
    middle, end = start + n // 2, start + n
    return MEMORY[start : start + _SPOT] + MEMORY[middle : middle + _SPOT] + MEMORY[end - _SPOT : end]

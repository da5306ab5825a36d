"""Shadow memory. A storage has one fp64 shadow, and a tensor's shadow is the same view of that."""

import ctypes
import weakref
from typing import Any

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.devices import allocation
from precaudit.capture.devices.streams import Devices
from precaudit.rules.call import is_inexact, wide_dtype
from precaudit.rules.sampling import is_dense

_PROBED_WHOLE = 2048
"""Storages up to this many bytes are compared whole on each use; larger ones in three places."""
_SPOT = ctypes.c_char * 64
_TEETH = 32
"""On a device, so many words of a larger storage are compared."""
_WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)
_LARGE = 1 << 20
_COLUMNS = 251
_BAND = 256
"""Rows that a checksum adds up at once, so that each thread reads one stretch of memory."""


class _Buffer:
    """A storage's shadow, dense and of any shape. A cast shares its input's until one is written."""

    __slots__ = ("data", "users")

    def __init__(self, data: Tensor) -> None:
        self.data = data
        self.users = 0

    @property
    def flat(self) -> Tensor:
        return self.data.as_strided((self.data.numel(),), (1,))


class StorageState:
    """What is known about one storage. It dies with the storage."""

    __slots__ = (
        "blank",
        "buffer",
        "dtype",
        "exact",
        "guard",
        "guarded",
        "levels",
        "look",
        "lost",
        "nbytes",
        "node",
        "on_cpu",
        "opaque",
        "parameter",
        "patchy",
        "pending",
        "probe",
        "ref",
        "taint",
        "whole",
        "widened",
    )

    def __init__(self, ref: "weakref.ref[Any]", dtype: torch.dtype, nbytes: int, on_cpu: bool) -> None:
        self.ref, self.dtype, self.nbytes, self.on_cpu = ref, dtype, nbytes, on_cpu
        self.buffer: _Buffer | None = None
        self.exact = True
        """The shadow equals the real values, so it need not exist."""
        self.node: int | None = None
        """The node that wrote it last."""
        self.taint = 0
        self.whole: Any = None
        """The error of all its elements, if it was large enough to be watched."""
        self.levels: Any = None
        """If it holds quantised values, what they would be without rounding."""
        self.blank = False
        """Allocated, and not yet written by any op."""
        self.patchy = False
        """Allocated, and since then written only in parts, so some elements may still have no values."""
        self.opaque = False
        """A kernel's private result, for which the rule computes no shadow."""
        self.parameter = False
        self.widened = False
        """Its values were once converted for an op, and not kept."""
        self.pending: list[Any] = []
        """Collectives that are still writing to it."""
        self.probe: bytes | None = None
        self.look: Any = None
        """On a device, what stands for the `probe`."""
        self.lost: Any = None
        """The site at which its shadow was given up, until the next op reads it."""
        self.guarded = False
        """Code outside torch can reach the memory, so every element is checked on each use."""
        self.guard: Tensor | None = None

    def hold(self, buffer: _Buffer | None) -> None:
        if self.buffer is not None:
            self.buffer.users -= 1
        if buffer is not None:
            buffer.users += 1
        self.buffer = buffer


class ShadowMemory:
    def __init__(self) -> None:
        self._states: dict[int, StorageState] = {}
        self.devices = Devices()

    def clear(self) -> None:
        self._states.clear()

    def states(self) -> list[StorageState]:
        return list(self._states.copy().values())  # a storage may die at any time

    def state(self, tensor: Tensor) -> StorageState:
        storage = tensor.untyped_storage()
        key = id(storage)
        state = self._states.get(key)
        if state is None:
            ref = weakref.ref(storage, lambda _: self._forget(key))
            state = self._states[key] = StorageState(ref, _element(tensor), storage.nbytes(), tensor.is_cpu)
            if not state.on_cpu:
                self.devices.meet(tensor.device)
        elif storage.nbytes() != state.nbytes:
            _refit(state, storage.nbytes())
        if not state.guarded and not storage.resizable():
            guard(state)  # NumPy or a mapped file shares it
        return state

    def _forget(self, key: int) -> None:
        state = self._states.pop(key, None)
        if state is not None:
            state.hold(None)


def is_reinterpreted(tensor: Tensor, state: StorageState) -> bool:
    """Whether the tensor reads a shadowed storage's bits as another dtype, which the shadow cannot follow."""
    if _element(tensor) is state.dtype:
        return False
    if state.exact:
        state.hold(None)
        state.dtype = _element(tensor)
    return not state.exact


def shadow(tensor: Tensor, state: StorageState) -> Tensor:
    """The tensor's shadow, to be read."""
    if state.buffer is not None and tensor.dtype is state.dtype:
        data = state.buffer.data
        # Most tensors are read as they were made. With the same layout, a view is the whole storage.
        same = data.shape == tensor.shape and data.stride() == tensor.stride() and not tensor.is_neg()
        return data if same else _view(data, tensor)
    if is_reinterpreted(tensor, state):
        return tensor.to(wide_dtype(tensor.dtype))
    if state.buffer is None:
        # A slice of a large data set is converted on its own, so that the whole is never shadowed.
        a_slice = state.nbytes > _LARGE and 8 * tensor.numel() * tensor.element_size() < state.nbytes
        if a_slice or not is_inexact(tensor):
            return tensor.to(wide_dtype(tensor.dtype))
        # Inference may never read a weight again, so it keeps the shadow only from the second time.
        if state.parameter and state.nbytes > _LARGE and not state.widened and not torch.is_grad_enabled():
            state.widened = True
            return _view(_widened(state), tensor)
    return _view(_data(tensor, state), tensor)


def peek(tensor: Tensor, state: StorageState) -> Tensor:
    """The tensor's shadow values, possibly in the real dtype; it never allocates a shadow."""
    return tensor if state.buffer is None else shadow(tensor, state)


def writable(tensor: Tensor, state: StorageState) -> Tensor:
    """The tensor's shadow, to be changed in place."""
    if is_reinterpreted(tensor, state):
        restart(state)
        state.dtype = _element(tensor)
    if state.buffer is not None and state.buffer.users > 1:
        state.hold(_Buffer(allocation.copy(state.buffer.flat, state.buffer.data.dtype)))
    data = _data(tensor, state)
    state.exact = False
    return _view(data, tensor)


def covers(tensor: Tensor, state: StorageState) -> bool:
    """Whether the tensor is all of its storage."""
    return tensor.numel() * tensor.element_size() == state.nbytes and is_dense(tensor)


def store(tensor: Tensor, state: StorageState, values: Tensor, *, owned: bool = False) -> None:
    """Make `values` the tensor's shadow. If nothing else refers to them they are `owned`, and may be kept."""
    if not covers(tensor, state) or tensor.is_complex() or tensor.is_neg():
        writable(tensor, state).copy_(values)
        return
    if (
        owned
        and values.stride() == tensor.stride()
        and values.device == tensor.device
        and not values.is_neg()
    ):
        data = values
    else:
        data = allocation.empty(tensor.numel(), wide_dtype(tensor.dtype), tensor.device)
        _view(data, tensor).copy_(values)
    state.hold(_Buffer(data))
    state.dtype, state.exact = tensor.dtype, False


def share(tensor: Tensor, state: StorageState, source: Tensor, source_state: StorageState) -> bool:
    """Give a copy or cast of `source` the same shadow without copying it, if their layouts allow."""
    if not (
        tensor.is_floating_point()
        and source.dtype is source_state.dtype
        and source.is_floating_point()
        and tensor.shape == source.shape
        and tensor.stride() == source.stride()
        and tensor.device == source.device
        and not source.is_neg()
        and covers(tensor, state)
        and covers(source, source_state)
    ):
        return False
    _data(source, source_state)
    state.hold(source_state.buffer)
    state.dtype, state.exact = tensor.dtype, False
    return True


def share_storage(state: StorageState, source: StorageState, device: torch.device) -> None:
    """Give a byte-for-byte copy of a whole storage the shadow of its source."""
    assert source.buffer is not None
    data = source.buffer.data
    state.hold(source.buffer if data.device == device else _Buffer(data.to(device)))
    state.dtype, state.exact = source.dtype, False


def mirror(copy: Tensor, state: StorageState, source: Tensor, source_state: StorageState) -> None:
    """Let a flat copy of a stretch of a storage stand for it: with the same shadow, writer and taint."""
    state.node, state.taint, state.parameter = source_state.node, source_state.taint, source_state.parameter
    state.blank, state.patchy, state.levels = source_state.blank, source_state.patchy, source_state.levels
    entire = covers(source, source_state) and source.dtype is source_state.dtype
    if entire and (source_state.buffer is not None or (source_state.parameter and torch.is_grad_enabled())):
        _data(source, source_state)  # a weight is widened once, and not at every call
        state.hold(source_state.buffer)
        state.exact, state.whole = source_state.exact, source_state.whole
    elif not source_state.exact:
        store(copy, state, shadow(source, source_state))
        state.whole = source_state.whole


def follow(tensor: Tensor, state: StorageState) -> None:
    """Make the tensor's shadow equal its real values."""
    if state.exact or covers(tensor, state):
        restart(state)
    else:
        writable(tensor, state).copy_(tensor)


def restart(state: StorageState) -> None:
    """Make the whole storage's shadow equal its real values."""
    state.hold(None)
    state.exact = True


def guard(state: StorageState) -> None:
    """Check every element on each use from now on."""
    if not state.guarded:
        state.guarded = True
        state.guard = _checksum(state) if state.node is not None else None


def remember(state: StorageState) -> None:
    """Note the real bytes as they are now, to notice a later write that bypasses the dispatcher."""
    state.probe, state.look = _probe(state), None
    if state.guarded:
        state.guard = _checksum(state)


def was_overwritten(state: StorageState) -> bool:
    if state.probe is not None and state.probe != _probe(state):
        return True
    now = _checksum(state) if state.guard is not None else None
    return now is not None and state.guard is not None and not torch.equal(now, state.guard)


def whole_storage(state: StorageState, dtype: torch.dtype) -> Tensor:
    storage: Any = state.ref()
    return torch.empty(0, dtype=dtype, device=storage.device).set_(
        storage, 0, (state.nbytes // dtype.itemsize,), (1,)
    )


def comb(state: StorageState) -> Tensor | None:
    """A view of a small storage, or of evenly spaced words of a large one. None if it is gone or resized."""
    storage, n = state.ref(), state.nbytes
    if storage is None or not n or storage.nbytes() != n:
        return None
    word = next(w for w in _WORDS if n > _PROBED_WHOLE or n % w.itemsize == 0)
    count, step = n // word.itemsize, 1
    if n > _PROBED_WHOLE:
        count, step = _TEETH, (count - 1) // (_TEETH - 1)
    return torch.empty(0, dtype=word, device=storage.device).set_(storage, 0, (count,), (step,))


def _checksum(state: StorageState) -> Tensor | None:
    if state.exact and state.buffer is None and state.nbytes > 64 * _LARGE:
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
        return (ctypes.c_char * n).from_address(start).raw
    at = _SPOT.from_address
    return at(start).raw + at(start + n // 2).raw + at(start + n - 64).raw


def _element(tensor: Tensor) -> torch.dtype:
    dtype = tensor.dtype
    return dtype.to_real() if dtype.is_complex else dtype


def _widened(state: StorageState) -> Tensor:
    return allocation.copy(whole_storage(state, state.dtype), wide_dtype(state.dtype))


def _data(tensor: Tensor, state: StorageState) -> Tensor:
    if state.buffer is None:
        state.hold(_Buffer(_widened(state)))
        if state.guarded and state.guard is None:
            state.guard = _checksum(state)
    assert state.buffer is not None
    return state.buffer.data


def _view(data: Tensor, tensor: Tensor) -> Tensor:
    if tensor.dtype.is_complex:
        data = torch.view_as_complex(data.as_strided((data.numel() // 2, 2), (2, 1)))
    view = data.as_strided(tensor.shape, tensor.stride(), data.storage_offset() + tensor.storage_offset())
    if tensor.is_conj():
        view = view.conj()
    return _torch.negated_view(view) if tensor.is_neg() else view


def _refit(state: StorageState, nbytes: int) -> None:
    """The storage was resized, by an op or, as FSDP does it, directly."""
    state.nbytes, state.probe, state.look, state.guard = nbytes, None, None, None
    if state.buffer is not None:
        old = state.buffer.flat
        try:
            data = old.new_zeros(nbytes // state.dtype.itemsize)
        except torch.OutOfMemoryError:
            state.blank = not state.exact  # so that a read of it is listed
            restart(state)
            return
        data[: len(old)] = old[: len(data)]
        state.hold(None if state.exact else _Buffer(data))

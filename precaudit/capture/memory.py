"""Shadow memory. A storage has one fp64 shadow, and a tensor's shadow is the same view of that."""

import ctypes
import weakref
from typing import Any

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture import allocation
from precaudit.rules.call import is_inexact, wide_dtype
from precaudit.rules.sampling import is_dense

_PROBED_WHOLE = 2048
"""Storages up to this many bytes are compared whole on each use; larger ones in three places."""
_SPOT = ctypes.c_char * 64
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


class Entry:
    """What is known about one storage. It dies with the storage."""

    __slots__ = (
        "blank",
        "buffer",
        "dtype",
        "exact",
        "guard",
        "guarded",
        "nbytes",
        "node",
        "on_cpu",
        "opaque",
        "parameter",
        "patchy",
        "pending",
        "probe",
        "ref",
        "widened",
    )

    def __init__(self, ref: "weakref.ref[Any]", dtype: torch.dtype, nbytes: int, on_cpu: bool) -> None:
        self.ref, self.dtype, self.nbytes, self.on_cpu = ref, dtype, nbytes, on_cpu
        self.buffer: _Buffer | None = None
        self.exact = True
        """The shadow equals the real values, so it need not exist."""
        self.node: int | None = None
        """The node that wrote it last."""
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
        self._entries: dict[int, Entry] = {}

    def clear(self) -> None:
        self._entries.clear()

    def entry(self, tensor: Tensor) -> Entry:
        storage = tensor.untyped_storage()
        key = id(storage)
        entry = self._entries.get(key)
        if entry is None:
            ref = weakref.ref(storage, lambda _: self._forget(key))
            entry = self._entries[key] = Entry(ref, _element(tensor), storage.nbytes(), tensor.is_cpu)
        elif storage.nbytes() != entry.nbytes:
            _refit(entry, storage.nbytes())
        if not entry.guarded and not storage.resizable():
            guard(entry)  # NumPy or a mapped file shares it
        return entry

    def _forget(self, key: int) -> None:
        entry = self._entries.pop(key, None)
        if entry is not None:
            entry.hold(None)


def is_reinterpreted(tensor: Tensor, entry: Entry) -> bool:
    """Whether the tensor reads a shadowed storage's bits as another dtype, which the shadow cannot follow."""
    if _element(tensor) is entry.dtype:
        return False
    if entry.exact:
        entry.hold(None)
        entry.dtype = _element(tensor)
    return not entry.exact


def shadow(tensor: Tensor, entry: Entry) -> Tensor:
    """The tensor's shadow, to be read."""
    if entry.buffer is not None and tensor.dtype is entry.dtype:
        data = entry.buffer.data
        # Most tensors are read as they were made. With the same layout, a view is the whole storage.
        same = data.shape == tensor.shape and data.stride() == tensor.stride() and not tensor.is_neg()
        return data if same else _view(data, tensor)
    if is_reinterpreted(tensor, entry):
        return tensor.to(wide_dtype(tensor.dtype))
    if entry.buffer is None:
        # A slice of a large data set is converted on its own, so that the whole is never shadowed.
        a_slice = entry.nbytes > _LARGE and 8 * tensor.numel() * tensor.element_size() < entry.nbytes
        if a_slice or not is_inexact(tensor):
            return tensor.to(wide_dtype(tensor.dtype))
        # Inference may never read a weight again, so it keeps the shadow only from the second time.
        if entry.parameter and entry.nbytes > _LARGE and not entry.widened and not torch.is_grad_enabled():
            entry.widened = True
            return _view(_widened(entry), tensor)
    return _view(_data(tensor, entry), tensor)


def peek(tensor: Tensor, entry: Entry) -> Tensor:
    """The tensor's shadow values, possibly in the real dtype; it never allocates a shadow."""
    return tensor if entry.buffer is None else shadow(tensor, entry)


def writable(tensor: Tensor, entry: Entry) -> Tensor:
    """The tensor's shadow, to be changed in place."""
    if is_reinterpreted(tensor, entry):
        restart(entry)
        entry.dtype = _element(tensor)
    if entry.buffer is not None and entry.buffer.users > 1:
        entry.hold(_Buffer(allocation.copy(entry.buffer.flat, entry.buffer.data.dtype)))
    data = _data(tensor, entry)
    entry.exact = False
    return _view(data, tensor)


def covers(tensor: Tensor, entry: Entry) -> bool:
    """Whether the tensor is all of its storage."""
    return tensor.numel() * tensor.element_size() == entry.nbytes and is_dense(tensor)


def store(tensor: Tensor, entry: Entry, values: Tensor, *, owned: bool = False) -> None:
    """Make `values` the tensor's shadow. If nothing else refers to them they are `owned`, and may be kept."""
    if not covers(tensor, entry) or tensor.is_complex() or tensor.is_neg():
        writable(tensor, entry).copy_(values)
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
    entry.hold(_Buffer(data))
    entry.dtype, entry.exact = tensor.dtype, False


def share(tensor: Tensor, entry: Entry, source: Tensor, source_entry: Entry) -> bool:
    """Give a copy or cast of `source` the same shadow without copying it, if their layouts allow."""
    if not (
        tensor.is_floating_point()
        and source.dtype is source_entry.dtype
        and source.is_floating_point()
        and tensor.shape == source.shape
        and tensor.stride() == source.stride()
        and tensor.device == source.device
        and not source.is_neg()
        and covers(tensor, entry)
        and covers(source, source_entry)
    ):
        return False
    _data(source, source_entry)
    entry.hold(source_entry.buffer)
    entry.dtype, entry.exact = tensor.dtype, False
    return True


def share_storage(entry: Entry, source: Entry, device: torch.device) -> None:
    """Give a byte-for-byte copy of a whole storage the shadow of its source."""
    assert source.buffer is not None
    data = source.buffer.data
    entry.hold(source.buffer if data.device == device else _Buffer(data.to(device)))
    entry.dtype, entry.exact = source.dtype, False


def follow(tensor: Tensor, entry: Entry) -> None:
    """Make the tensor's shadow equal its real values."""
    if entry.exact or covers(tensor, entry):
        restart(entry)
    else:
        writable(tensor, entry).copy_(tensor)


def restart(entry: Entry) -> None:
    """Make the whole storage's shadow equal its real values."""
    entry.hold(None)
    entry.exact = True


def guard(entry: Entry) -> None:
    """Check every element on each use from now on."""
    if not entry.guarded:
        entry.guarded = True
        entry.guard = _checksum(entry) if entry.node is not None else None


def remember(entry: Entry) -> None:
    """Note the real bytes as they are now, to notice a later write that bypasses the dispatcher."""
    entry.probe = _probe(entry)
    if entry.guarded:
        entry.guard = _checksum(entry)


def was_overwritten(entry: Entry) -> bool:
    if entry.probe is not None and entry.probe != _probe(entry):
        return True
    now = _checksum(entry) if entry.guard is not None else None
    return now is not None and entry.guard is not None and not torch.equal(now, entry.guard)


def whole_storage(entry: Entry, dtype: torch.dtype) -> Tensor:
    storage: Any = entry.ref()
    return torch.empty(0, dtype=dtype, device=storage.device).set_(
        storage, 0, (entry.nbytes // dtype.itemsize,), (1,)
    )


def _checksum(entry: Entry) -> Tensor | None:
    if entry.exact and entry.buffer is None and entry.nbytes > 64 * _LARGE:
        return None  # a large data set that is read a slice at a time has no shadow to go stale
    if entry.nbytes <= _PROBED_WHOLE and entry.on_cpu:
        return None
    # Wrapping sums of a prime number of columns: one pass, which sees any one change and nearly any move.
    words = whole_storage(entry, torch.int64)
    rows = words.shape[0] // _COLUMNS * _COLUMNS
    rest = whole_storage(entry, torch.uint8)[rows * 8 :]
    bulk = rows - rows % (_BAND * _COLUMNS)
    sums = words[bulk:rows].view(-1, _COLUMNS).sum(0)
    if bulk:
        sums += words[:bulk].view(-1, _BAND, _COLUMNS).sum(1).sum(0)
    return torch.cat([sums.view(torch.uint8), rest])


def _probe(entry: Entry) -> bytes | None:
    storage: Any = entry.ref()
    n = entry.nbytes
    if not n or not entry.on_cpu:
        return None
    start = storage.data_ptr()
    if n <= _PROBED_WHOLE:
        return (ctypes.c_char * n).from_address(start).raw
    at = _SPOT.from_address
    return at(start).raw + at(start + n // 2).raw + at(start + n - 64).raw


def _element(tensor: Tensor) -> torch.dtype:
    dtype = tensor.dtype
    return dtype.to_real() if dtype.is_complex else dtype


def _widened(entry: Entry) -> Tensor:
    return allocation.copy(whole_storage(entry, entry.dtype), wide_dtype(entry.dtype))


def _data(tensor: Tensor, entry: Entry) -> Tensor:
    if entry.buffer is None:
        entry.hold(_Buffer(_widened(entry)))
        if entry.guarded and entry.guard is None:
            entry.guard = _checksum(entry)
    assert entry.buffer is not None
    return entry.buffer.data


def _view(data: Tensor, tensor: Tensor) -> Tensor:
    if tensor.dtype.is_complex:
        data = torch.view_as_complex(data.as_strided((data.numel() // 2, 2), (2, 1)))
    view = data.as_strided(tensor.shape, tensor.stride(), data.storage_offset() + tensor.storage_offset())
    if tensor.is_conj():
        view = view.conj()
    return _torch.negated_view(view) if tensor.is_neg() else view


def _refit(entry: Entry, nbytes: int) -> None:
    """The storage was resized, by an op or, as FSDP does it, directly."""
    entry.nbytes, entry.probe, entry.guard = nbytes, None, None
    if entry.buffer is not None:
        old = entry.buffer.flat
        data = old.new_zeros(nbytes // entry.dtype.itemsize)
        data[: len(old)] = old[: len(data)]
        entry.hold(None if entry.exact else _Buffer(data))

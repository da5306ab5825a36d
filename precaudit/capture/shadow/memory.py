"""Shadow memory. A storage has one fp64 shadow, and a tensor's shadow is the same view of that."""

import math
import weakref
from functools import cache, partial

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.devices import allocation
from precaudit.capture.devices.streams import Devices
from precaudit.capture.devices.subnormals import KeepingSubnormals
from precaudit.capture.shadow import probes
from precaudit.capture.shadow.storage import Buffer, Layout, StorageState, layout_of, whole_storage
from precaudit.rules.call import is_inexact, wide_dtype
from precaudit.rules.sampling import is_dense

_HOST = torch.device("cpu")
_LARGE = 1 << 20


class ShadowMemory:
    def __init__(self) -> None:
        self._states: dict[int, StorageState] = {}
        self.devices = Devices()

    def clear(self) -> None:
        self._states.clear()

    def states(self) -> list[StorageState]:
        return list(self._states.copy().values())  # a storage may die at any time

    def state(self, tensor: Tensor) -> StorageState:
        key = _torch.storage_id(tensor)
        if key in self._states:
            state = self._states[key]
            storage = state.ref()
            assert storage is not None
            if storage.nbytes() != state.nbytes:
                _refit(state, storage.nbytes())
        else:
            storage = tensor.untyped_storage()
            ref = weakref.ref(storage, partial(self._forget, key))
            state = StorageState(ref, _element(tensor.dtype), storage.nbytes(), tensor.is_cpu)
            self._states[key] = state
            if not state.on_cpu:
                self.devices.meet(tensor.device)
        if not state.guarded and not storage.resizable():
            probes.guard(state)  # NumPy or a mapped file shares it
        return state

    def _forget(self, key: int, _: object) -> None:
        state = self._states.pop(key, None)
        if state is not None:
            state.hold(None)


def is_reinterpreted(tensor: Tensor, state: StorageState) -> bool:
    """Whether the tensor reads a shadowed storage's bits as another dtype, which the shadow cannot follow."""
    if _element(tensor.dtype) is state.dtype:
        return False
    if state.exact:
        state.hold(None)
        state.dtype = _element(tensor.dtype)
    return not state.exact


def shadow(
    tensor: Tensor, state: StorageState, on_host: bool = False, layout: Layout | None = None
) -> Tensor:
    """The tensor's shadow, to be read. It is brought to the tensor's device, or else `on_host`."""
    buffer, layout = state.buffer, layout or layout_of(tensor)
    if buffer is not None and tensor.dtype is state.dtype and buffer.is_away is on_host:
        return buffer.data if buffer.layout == layout else _view(buffer.data, tensor, layout)
    on_its_own = tensor.dtype is not state.dtype and is_reinterpreted(tensor, state)
    if state.buffer is None:
        # A slice of a large data set is converted on its own, so that the whole is never shadowed.
        a_slice = state.nbytes > _LARGE and 8 * tensor.nbytes < state.nbytes
        on_its_own = on_its_own or state.blank or a_slice or not is_inexact(tensor)
        if state.parameter and state.nbytes > _LARGE and not on_its_own and _may_be_last_read(state):
            state.widened += 1
            return _view(_widened(state, on_host), tensor, layout)
    if on_its_own:
        with KeepingSubnormals():
            return (tensor.cpu() if on_host else tensor).to(wide_dtype(tensor.dtype))
    return _view(_buffer(tensor, state, on_host, layout).data, tensor, layout)


def _may_be_last_read(weight: StorageState) -> bool:
    """Whether to convert a weight for one op only. Forward and backward each read it once.

    On the host, converting it twice is quicker than touching fresh memory. A GPU would pay with a launch.
    """
    if weight.on_cpu:
        return weight.widened < 2
    return not weight.widened and not torch.is_grad_enabled()


def peek(tensor: Tensor, state: StorageState) -> Tensor:
    """The tensor's shadow values, possibly in the real dtype; it never makes a shadow."""
    return tensor if state.buffer is None else shadow(tensor, state)


def resident(tensor: Tensor, state: StorageState, layout: Layout | None = None) -> Tensor:
    """The same values where they are, which may be on the host."""
    buffer = state.buffer
    if buffer is None:
        return tensor
    as_made = layout is not None and buffer.layout == layout and tensor.dtype is state.dtype
    return buffer.data if as_made else shadow(tensor, state, buffer.is_away, layout)


def writable(
    tensor: Tensor, state: StorageState, on_host: bool = False, layout: Layout | None = None
) -> Tensor:
    """The tensor's shadow, to be changed in place."""
    if tensor.dtype is not state.dtype and is_reinterpreted(tensor, state):
        restart(state)
        state.dtype = _element(tensor.dtype)
    layout = layout or layout_of(tensor)
    buffer = _buffer(tensor, state, on_host, layout)
    if buffer.users > 1:
        copy = allocation.copy(buffer.flat, buffer.data.dtype)
        buffer = _laid_out(copy, buffer.is_away, layout)
        state.hold(buffer)
    state.exact, state.whole = False, None
    return buffer.data if buffer.layout == layout else _view(buffer.data, tensor, layout)


def covers(tensor: Tensor, state: StorageState, layout: Layout | None = None) -> bool:
    """Whether the tensor is all of its storage."""
    return tensor.nbytes == state.nbytes and (layout.is_dense if layout else is_dense(tensor))


def store(
    tensor: Tensor,
    state: StorageState,
    values: Tensor,
    on_host: bool = False,
    *,
    owned: bool = False,
    layout: Layout | None = None,
) -> None:
    """Make `values` the tensor's shadow. If nothing else refers to them they are `owned`, and may be kept."""
    layout = layout or layout_of(tensor)
    if not (layout.is_plain and covers(tensor, state, layout)):
        writable(tensor, state, on_host, layout).copy_(values)
        return
    device = _HOST if on_host else tensor.device
    if not (owned and values.stride() == layout.strides and values.device == device and not values.is_neg()):
        flat = allocation.empty(tensor.numel(), wide_dtype(tensor.dtype), device)
        values = flat.as_strided(layout.shape, layout.strides).copy_(values)
    state.hold(Buffer(values, on_host and not state.on_cpu, layout))
    state.dtype, state.exact, state.whole = tensor.dtype, False, None


def share(
    tensor: Tensor, state: StorageState, source: Tensor, source_state: StorageState, on_host: bool = False
) -> bool:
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
    if source_state.buffer is None:
        _buffer(source, source_state, on_host, layout_of(source))
    state.hold(source_state.buffer)
    state.dtype, state.exact = tensor.dtype, False
    return True


def share_storage(state: StorageState, source: StorageState, device: torch.device) -> None:
    """Give a byte-for-byte copy of a whole storage the shadow of its source."""
    assert source.buffer is not None
    data = source.buffer.data
    if source.buffer.is_away:
        state.hold(Buffer(data.clone(), not state.on_cpu))
    else:
        state.hold(source.buffer if data.device == device else Buffer(data.to(device)))
    state.dtype, state.exact = source.dtype, False


def mirror(copy: Tensor, state: StorageState, source: Tensor, source_state: StorageState) -> None:
    """Let a flat copy of a stretch of a storage stand for it: with the same shadow, writer and taint."""
    _inherit(state, source_state)
    entire = covers(source, source_state) and source.dtype is source_state.dtype
    if entire and (source_state.buffer is not None or (source_state.parameter and torch.is_grad_enabled())):
        # A weight is widened once, and not at every call.
        if source_state.buffer is None:
            _buffer(source, source_state, False, layout_of(source))
        state.hold(source_state.buffer)
        state.exact, state.whole = source_state.exact, source_state.whole
    elif not source_state.exact:
        store(copy, state, shadow(source, source_state))
        state.whole = source_state.whole


def succeed(state: StorageState, source: StorageState) -> None:
    """Let the copy of a whole storage take its place. The shadow stays where it is."""
    _inherit(state, source)
    state.hold(source.buffer)
    state.dtype, state.exact, state.whole = source.dtype, source.exact, source.whole
    state.opaque, state.lost = source.opaque, source.lost


def _inherit(state: StorageState, source: StorageState) -> None:
    state.node, state.taint, state.parameter = source.node, source.taint, source.parameter
    state.blank, state.partly_written, state.levels = source.blank, source.partly_written, source.levels


def follow(tensor: Tensor, state: StorageState) -> None:
    """Make the tensor's shadow equal its real values."""
    if state.exact or covers(tensor, state):
        restart(state)
    else:
        writable(tensor, state, state.buffer is not None and state.buffer.is_away).copy_(tensor)


def restart(state: StorageState) -> None:
    """Make the whole storage's shadow equal its real values."""
    state.hold(None)
    state.exact = True


@cache
def _element(dtype: torch.dtype) -> torch.dtype:
    return dtype.to_real() if dtype.is_complex else dtype


def _widened(state: StorageState, on_host: bool) -> Tensor:
    real = whole_storage(state, state.dtype)
    with KeepingSubnormals():  # else runs with and without `set_flush_denormal` would start apart
        return allocation.copy(real.cpu() if on_host else real, wide_dtype(state.dtype))


def _buffer(tensor: Tensor, state: StorageState, on_host: bool, layout: Layout) -> Buffer:
    """The whole storage's shadow, on the tensor's device or else `on_host`."""
    buffer, away = state.buffer, on_host and not state.on_cpu
    if buffer is None:
        state.hold(buffer := _laid_out(_widened(state, away), away, layout))
        if state.guarded and state.guard is None:
            state.guard = probes.checksum(state)
    if buffer.is_away is not away:
        buffer.move(_HOST if away else tensor.device, away=away)
    return buffer


def _laid_out(flat: Tensor, is_away: bool, layout: Layout) -> Buffer:
    """A new shadow in the layout in which it is likely to be read again, which then needs no view."""
    if layout.is_plain and layout.is_dense and math.prod(layout.shape) == flat.shape[0]:
        return Buffer(flat.as_strided(layout.shape, layout.strides), is_away, layout)
    return Buffer(flat, is_away)


def _view(data: Tensor, tensor: Tensor, layout: Layout) -> Tensor:
    if tensor.dtype.is_complex:
        data = torch.view_as_complex(data.as_strided((data.numel() // 2, 2), (2, 1)))
    offset = tensor.storage_offset()
    view = data.as_strided(layout.shape, layout.strides, data.storage_offset() + offset if offset else None)
    if layout.is_plain:
        return view
    view = view.conj() if tensor.is_conj() else view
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
        state.hold(None if state.exact else Buffer(data, state.buffer.is_away))

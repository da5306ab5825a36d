"""Tensors of precaudit's own that wait for a later use. Like shadows, they can leave a full device.

They are what a region's reference keeps for its backward pass, which is as much as the user's step keeps.
"""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.shadow import memory
from precaudit.capture.shadow.memory import ShadowMemory
from precaudit.capture.shadow.storage import whole_storage


class Stored:
    """The bytes of one storage. They move as a copy, so that a tensor that is in use stays valid."""

    def __init__(self, data: Tensor) -> None:
        self.home = data.device
        self.data: Tensor | None = data
        """None once it has been given up."""


class Stashed(NamedTuple):
    stored: Stored
    dtype: torch.dtype
    layout: tuple[int, tuple[int, ...], tuple[int, ...]]
    """The offset, the shape and the strides."""


class Stash:
    def __init__(self, shadows: ShadowMemory) -> None:
        self._shadows = shadows
        self._at_home: weakref.WeakValueDictionary[int, Stored] = weakref.WeakValueDictionary()

    def put(self, tensor: Tensor) -> Stashed:
        """Views of one storage share it."""
        key = _torch.storage_id(tensor)
        stored = self._at_home.get(key)
        if stored is None:
            stored = self._at_home[key] = Stored(whole_storage(self._shadows.state(tensor), torch.uint8))
        return Stashed(stored, tensor.dtype, (int(tensor.storage_offset()), tensor.shape, tensor.stride()))

    def get(self, stashed: Stashed, *, fresh: bool) -> Tensor | None:
        """The tensor on its device, with the shadow and the writer that it had. A `fresh` one is a copy."""
        stored = stashed.stored
        if (data := stored.data) is None:
            return None
        if fresh:
            data = self._succeeding(data, data.to(stored.home, copy=True))
        elif data.device != stored.home:
            data = stored.data = self._succeeding(data, data.to(stored.home))
            self._at_home[_torch.storage_id(data)] = stored
        view = torch.empty(0, dtype=stashed.dtype, device=stored.home)
        return view.set_(data.untyped_storage(), *stashed.layout)

    def on_devices(self) -> list[Tensor]:
        """The bytes of each storage that is at home, the oldest first."""
        held = (stored.data for stored in list(self._at_home.values()))
        return [data for data in held if data is not None and not data.is_cpu]

    def send_away(self, data: Tensor) -> None:
        if (stored := self._at_home.get(key := _torch.storage_id(data))) is not None:
            stored.data = self._succeeding(data, data.cpu())
            del self._at_home[key]

    def give_up(self) -> None:
        for stored in list(self._at_home.values()):
            stored.data = None
        self._at_home.clear()

    def _succeeding(self, data: Tensor, copy: Tensor) -> Tensor:
        memory.succeed(self._shadows.state(copy), self._shadows.state(data))
        return copy

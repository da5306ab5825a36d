"""What a reference holds while the user's kernels run. On a device, none of it may stand in their way."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import call
from typing import Any

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.shadow.provenance import Provenance
from precaudit.capture.shadow.room import NO_ROOM
from precaudit.errors import Unsupported


class Held:
    """A dense tensor in the stash."""

    def __init__(self, provenance: Provenance, tensor: Tensor) -> None:
        self._lock, self._room = provenance.builder.lock, provenance.room
        with self._lock, _torch.unobserved():
            self._stashed = self._room.stash.put(tensor)

    def __call__(self, *, fresh: bool = False) -> Tensor:
        """It again, or a `fresh` copy that may be changed."""
        with self._lock, _torch.unobserved():
            tensor = self._room.fit(lambda _: self._room.stash.get(self._stashed, fresh=fresh), 0)
        if tensor is None:
            raise Unsupported(NO_ROOM)
        return tensor


def holding_saved_tensors(provenance: Provenance) -> AbstractContextManager[None]:
    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        return Held(provenance, tensor) if _torch.are_ordinary([tensor]) else tensor.detach().detach

    return torch.autograd.graph.saved_tensors_hooks(pack, call)


def without_values(tensor: Tensor) -> Tensor:
    """A tensor of this shape and dtype that takes no memory."""
    with _torch.unobserved():
        return torch.empty_strided(tensor.shape, [0] * tensor.ndim, dtype=tensor.dtype, device=tensor.device)


def grafted(values: Tensor, onto: Tensor) -> Tensor:
    """The values, with a gradient that goes to another tensor.

    A graph keeps its leaves alive, and whoever runs its backward pass keeps its ends. With this, both can be
    `without_values`.
    """
    with _torch.unobserved(), torch.enable_grad():
        return _Graft.apply(onto, values.detach)


class _Graft(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, onto: Tensor, values: Callable[[], Tensor]) -> Tensor:
        return values()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient, None

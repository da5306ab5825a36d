"""The state that a region runs in and may change. Its reference starts from the same, and leaves no mark."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from precaudit import _torch
from precaudit.rules.repeats.state import State


class Ambient:
    def __init__(self, devices: Iterable[torch.device], state: State) -> None:
        self.state = state
        self.kinds = ("cpu", "cuda") if any(device.type == "cuda" for device in devices) else ("cpu",)
        self.grad, self.autocast = torch.is_grad_enabled(), self._autocast()

    def _autocast(self) -> list[tuple[str, bool, torch.dtype]]:
        return [(k, torch.is_autocast_enabled(k), torch.get_autocast_dtype(k)) for k in self.kinds]

    @contextmanager
    def restored(self, *, caching: bool = False) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(self.state.revisited())
            stack.callback(_set_modes, torch.is_grad_enabled(), self._autocast())
            # The cache would keep the casts of the copies alive until the user's block ends.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(caching)
            stack.enter_context(_torch.saved_tensors_unhooked())
            _set_modes(self.grad, self.autocast)
            yield


def _set_modes(grad: bool, autocast: list[tuple[str, bool, torch.dtype]]) -> None:
    torch.set_grad_enabled(grad)
    for kind, enabled, dtype in autocast:
        torch.set_autocast_enabled(kind, enabled)
        torch.set_autocast_dtype(kind, dtype)

"""Temporary kernels for the choices that torch makes above autograd, out of a dispatch mode's reach.

Kernels are global, so each checks whether its own thread is emulating, and otherwise does what the
kernel that it covers would have done.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.library import Library, get_kernel

from precaudit import _torch
from precaudit._torch import OpOverload
from precaudit.emulate.policy import POLICIES, RECURRENT, Policy, lower, unknown
from precaudit.emulate.state import describe


class _Shared:
    """A global change that is made for its first user and undone after its last, in any thread."""

    def __init__(self, make: Callable[[ExitStack], None]) -> None:
        self._make, self._undo, self._users, self._lock = make, ExitStack(), 0, threading.Lock()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        try:
            with self._lock:
                self._users += 1
                if self._users == 1:
                    self._make(self._undo)
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()


def overload(name: str) -> OpOverload:
    packet, _, variant = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), variant or "default")


def _register(undo: ExitStack, key: str, kernels: dict[str, Callable[..., Any]]) -> None:
    library = Library("aten", "IMPL")
    undo.callback(_torch.destroy_library, library)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="(?s).*Overriding a previously registered kernel")
        for name, kernel in kernels.items():
            library.impl(name, kernel, key, with_keyset=True)


def _autocast_kernel(func: OpOverload, policy: Policy | None, covers_one: bool) -> Callable[..., Any]:
    original = get_kernel(func, "AutocastCPU") if covers_one else None

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        emulating = describe() is not None
        # Where both devices lower an op, torch's own kernel also brings its cache of cast weights.
        if original is not None and (policy is lower or not emulating):
            return original.call_boxed(keys, *args, **kwargs)
        if emulating and policy is not None:
            with _torch.cpu_autocast_excluded():
                return policy(func, args, kwargs)
        return func.redispatch(_torch.past_cpu_autocast(keys), *args, **kwargs)

    return kernel


def _use_cuda_autocast(undo: ExitStack) -> None:
    cpu, cuda = _torch.registered_ops("AutocastCPU"), _torch.registered_ops("AutocastCUDA") | RECURRENT
    policies = {name: POLICIES.get(name.partition(".")[0], unknown) for name in cuda}
    kernels = {name: _autocast_kernel(overload(name), policies.get(name), name in cpu) for name in cpu | cuda}
    _register(undo, "AutocastCPU", kernels)


def _unfused_lstm_kernel(func: OpOverload) -> Callable[..., Any]:
    original = get_kernel(func, "CPU")

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as undo:
            if describe() is not None:
                undo.callback(_torch.set_onednn_enabled, _torch.set_onednn_enabled(False))
            return original.call_boxed(keys, *args, **kwargs)

    return kernel


def _install(undo: ExitStack) -> None:
    _use_cuda_autocast(undo)
    # oneDNN's LSTM hides its matmuls from the emulator.
    lstm = {name: _unfused_lstm_kernel(overload(name)) for name in ("lstm.input", "lstm.data")}
    _register(undo, "CompositeImplicitAutograd", lstm)


def _leave_fast_path(undo: ExitStack) -> None:
    undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)


cuda_kernels = _Shared(_install)
"""Context: in a thread that is emulating, CPU autocast follows CUDA's policy."""

no_attention_fast_path = _Shared(_leave_fast_path)
"""Context: `nn.MultiheadAttention` and its users avoid their fused path, as under CUDA's autocast."""

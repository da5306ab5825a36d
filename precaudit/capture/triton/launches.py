"""Intercepting every launch of a Triton kernel, beneath any autotuner and heuristics."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

import torch

from precaudit import _torch
from precaudit.capture.devices.streams import capturing
from precaudit.capture.dispatch.mode import Tracer
from precaudit.capture.intercept import patches
from precaudit.capture.intercept.unseen import Unseen
from precaudit.capture.triton.audit import LaunchAudit
from precaudit.capture.triton.imports import Action, when_imported
from precaudit.capture.triton.launch import Launch
from precaudit.capture.triton.twin import Twin
from precaudit.records.ops import IN_A_GRAPH
from precaudit.rules import custom_kernels
from precaudit.rules.foreign import Casts

Run = Callable[..., Any]


class _Thread(threading.local):
    tuning = False
    """An autotuner is timing its configurations."""
    tuned = False
    """It has just done so, and its trials have written to the tensors of the next launch."""


class TritonLaunches:
    def __init__(self) -> None:
        self._thread = _Thread()

    def install(self, stack: ExitStack) -> None:
        Unseen(self._install_global).install(stack)

    def _install_global(self, stack: ExitStack) -> None:
        def wrapping(kind: str, method: str, wrap: Callable[[Run], Run]) -> Action:
            def patch(module: ModuleType) -> None:
                # In a release without it, what kernels write is listed like any write behind the dispatcher.
                if hasattr(owner := getattr(module, kind, None), method):
                    stack.enter_context(patches.Method(owner, method).wrapped(wrap))

            return patch

        actions = {
            "triton.runtime.jit": wrapping("JITFunction", "run", self._launching),
            "triton.runtime.interpreter": wrapping("InterpretedFunction", "run", self._launching),
            "triton.runtime.autotuner": wrapping("Autotuner", "_bench", self._trying),
        }
        when_imported(actions, stack)

    def _trying(self, bench: Run) -> Run:
        def trial(*args: Any, **kwargs: Any) -> Any:
            thread = self._thread
            before, thread.tuning = thread.tuning, True
            try:
                with _torch.with_modes(_users_modes()):
                    return bench(*args, **kwargs)
            finally:
                thread.tuning, thread.tuned = before, True

        return trial

    def _launching(self, run: Run) -> Run:
        def launch(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            thread = self._thread
            if thread.tuning or kwargs.get("warmup"):
                return run(kernel, *args, **kwargs)
            modes = [mode for mode in _torch.active_modes() if _torch.is_dispatching(mode)]
            if not modes:  # as for precaudit's own kernels, which may run between the tuning and its launch
                return run(kernel, *args, **kwargs)
            tuned, thread.tuned = thread.tuned, False
            if any(isinstance(mode, Casts) for mode in modes):
                return _in_place_of_the_kernel(Launch(kernel, args, kwargs))
            tracer = next((mode for mode in modes if isinstance(mode, Tracer) and mode.open), None)
            if tracer is None:
                return run(kernel, *args, **kwargs)
            return _audited(tracer, run, kernel, args, kwargs, tuned)

        return launch


def _audited(tracer: Tracer, run: Run, kernel: Any, args: Any, kwargs: dict[str, Any], tuned: bool) -> Any:
    name, audit = custom_kernels.name_of(kernel), None
    if capturing():
        tracer.builder.unaudited(tracer.builder.site(name, tracer.locator.place()), IN_A_GRAPH)
    else:
        with tracer.observer.observing(name):  # wrong arguments are for the real launch to report
            launch = Launch(kernel, args, kwargs)
            kwargs = {**kwargs, "grid": launch.grid}  # the user's function for it is called only once
            audit = LaunchAudit(tracer, launch, tracer.builder.site(name, tracer.locator.launching()))
            audit.prepare(tuned)
    with _torch.with_modes(_users_modes()), tracer.locator.thread.in_a_kernel():
        returned = run(kernel, *args, **kwargs)
    if audit is not None:
        with tracer.observer.observing(name):
            audit.finish()
    return returned


def _in_place_of_the_kernel(launch: Launch) -> None:
    """A custom op is being repeated in fp64, on copies. There, its kernels are their twins."""
    with _torch.unobserved(), torch.no_grad():
        memories = [storage.flat for storage in launch.storages]
        for memory, values in zip(memories, Twin(launch)(memories), strict=True):
            if not memory.equal(values.to(memory.dtype)):
                memory.copy_(values)


def _users_modes() -> list[_torch.TorchDispatchMode]:
    return [mode for mode in _torch.active_modes() if not isinstance(mode, (Tracer, Casts))]

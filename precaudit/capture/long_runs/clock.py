"""Counting a run's steps as a trace does, but without a dispatch mode.

A step ends with an optimizer's update, or with a `GradScaler` skipping it. The next one begins when a module
is called with gradients on.
"""

import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from precaudit import _torch
from precaudit.capture.intercept import patches
from precaudit.capture.intercept.unseen import Unseen

Around = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Makes the call of a module, given the module, torch's function for that, and the arguments."""


class Clock:
    def __init__(
        self,
        begun: Callable[[int], None],
        around: Around | None = None,
        compiling: Callable[[], None] = lambda: None,
        updating: Callable[[], None] = lambda: None,
    ) -> None:
        """`begun` gets the number of each step after the first.

        `compiling` precedes a compiled function, and `updating` an optimizer's step.
        """
        self.step, self.paused = 0, False
        self._begun, self._around, self._compiling, self._updating = begun, around, compiling, updating
        self._ended = self._called = False
        self._updates = 0
        """The version of a watched parameter when the step began."""
        self._watched: list[torch.Tensor] = []
        self._owner = os.getpid(), threading.get_ident()
        self._unseen = Unseen(self._install_global)

    def install(self, stack: ExitStack, model: nn.Module | None) -> None:
        if model is not None:
            self._watched += [p for p in model.parameters() if p.requires_grad][-1:]
        self._updates = self._version()
        stack.callback(setattr, self, "paused", True)  # `torch.compile(model)` may keep the wrapper
        self._unseen.install(stack)
        self._unseen.before_compiled(stack, self._entering_compiled)

    def _install_global(self, stack: ExitStack) -> None:
        stack.enter_context(patches.MODULE_CALL.wrapped(self._calling))
        stack.enter_context(patches.SCALER_UPDATE.wrapped_with_overrides(self._updating_scale))
        hooked: WeakSet[Any] = WeakSet()

        # A trace cannot start in a global hook: it would add to the table that torch is going through.
        def stepping(optimizer: Any, *_: Any) -> None:
            if optimizer not in hooked:
                hooked.add(optimizer)
                stack.enter_context(optimizer.register_step_pre_hook(self._stepping))
                stack.enter_context(optimizer.register_step_post_hook(self._stepped))

        stack.enter_context(register_optimizer_step_pre_hook(stepping))
        if (optimizer := _torch.stepping_optimizer()) is not None:
            stepping(optimizer)

    @property
    def is_ours(self) -> bool:
        """Whether this is the run's own thread, and not a loader's worker or a replay."""
        return not self.paused and (os.getpid(), threading.get_ident()) == self._owner

    def _calling(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def __call__(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or self.paused or self._unseen.calls:
                return call(module, *args, **kwargs)
            self._called = True
            if self._ended and next(module.parameters(), None) is not None:
                self._begin()
            if self._around is None:
                return call(module, *args, **kwargs)
            return self._around(module, call, args, kwargs)

        return __call__

    def _entering_compiled(self) -> None:
        if not self.is_ours:
            return
        self._compiling()
        self._called = True
        # No hook sees an optimizer that steps in compiled code, but its parameters show it.
        self._ended |= self._version() != self._updates
        if self._ended:
            self._begin()

    def _version(self) -> int:
        return sum(map(_torch.version_of, self._watched))

    def _begin(self) -> None:
        if torch.is_grad_enabled() and _torch.graph_task() == -1 and self.is_ours:
            self._next()

    def _next(self) -> None:
        self.step, self._ended, self._updates = self.step + 1, False, self._version()
        self._begun(self.step)

    def _stepping(self, *_: Any) -> None:
        if self.is_ours:
            self._updating()

    def _stepped(self, *_: Any) -> None:
        if self.is_ours:
            self._ended = True
            if not self._called:  # a run without modules has nothing else to begin its steps with
                self._next()

    def _updating_scale(self, update: Callable[..., Any]) -> Callable[..., Any]:
        def updating(scaler: Any, *args: Any, **kwargs: Any) -> Any:
            self._ended |= self.is_ours and self._called and scaler.is_enabled()
            return update(scaler, *args, **kwargs)

        return updating

"""Taking hooks and patches away while a compiled function runs.

Dynamo would trace through them and guard on them. It would so build other graphs than without a trace,
compile again for every trace, and after eight of those fall back to eager without a word.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from precaudit import _torch
from precaudit.capture.intercept import patches


class Unseen:
    def __init__(
        self, install: Callable[[ExitStack], object], entering: Callable[[], None] = lambda: None
    ) -> None:
        """`install` makes the changes. `entering` is called just before they are taken away."""
        self._install, self._entering = install, entering
        self._installed = ExitStack()
        self.calls: dict[int, FrameType] = {}
        """For each thread that is in a compiled function, the frame of the outermost."""
        self._lock = threading.Lock()

    @property
    def hidden(self) -> bool:
        return threading.get_ident() in self.calls

    def install(self, stack: ExitStack) -> None:
        stack.callback(self._installed.close)
        self._install(self._installed)
        stack.enter_context(patches.dynamo_switch().wrapped(self._switching))

    def before_compiled(self, stack: ExitStack, callback: Callable[[], None]) -> None:
        """Have `callback` called before each outermost compiled function. It may start or end a trace."""

        def wrap(original: Callable[[], Any]) -> Callable[[], Any]:
            def prologue() -> Any:
                if not self.hidden and _torch.compiled_function_frame() is not None:
                    callback()
                return original()

            return prologue

        stack.enter_context(patches.compiled_prologue().wrapped(wrap))

    def _switching(self, switch: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def switching(callback: Any) -> Any:
            frame, thread = _torch.compiled_function_frame(), threading.get_ident()
            if frame is not None and self.calls.get(thread) is frame:
                # Last off, first on again: two of these may replace the same method.
                prior = switch(callback)
                with self._lock:
                    del self.calls[thread]
                    if not self.calls:
                        self._install(self._installed)
                return prior
            if frame is not None and callback is not None and thread not in self.calls:
                self._entering()
                with self._lock:
                    self.calls[thread] = frame
                    self._installed.close()
            return switch(callback)

        return switching

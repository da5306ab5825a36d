"""Keeping the program's signal handlers out of precaudit's own work.

Under a trace, most signals arrive in the middle of an audit. What a handler raised there would pass for a
failure of that audit, and be swallowed, or leave the records half written. So the handler waits until the
program's own code runs again, which is at most one op later. The program sees only its own handlers.
"""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any

from precaudit.capture.intercept import patches

_HOME = os.path.dirname(__file__) + os.sep
_LONG_RUNS = os.path.join(_HOME, "long_runs")
_AROUND_THE_PROGRAM = frozenset(("__call__", "_around", "call", "unheard", "differentiating"))
"""These functions of a guard or a clock stay on the stack for a whole pass of the model."""

_installed = ExitStack()
_users = 0


@contextmanager
def deferred() -> Iterator[None]:
    """A guard and a window may both ask for it, and end in either order."""
    global _users
    if threading.current_thread() is not threading.main_thread():  # handlers run in no other
        yield
        return
    if not _users:
        _install()
    _users += 1
    try:
        yield
    finally:
        _users -= 1
        if not _users:
            _installed.close()


def _install() -> None:
    get_handler, set_handler = signal.getsignal, signal.signal

    def convert_all(convert: Callable[[Any], Any]) -> None:
        if threading.current_thread() is not threading.main_thread():  # the process is about to die
            return
        for number in signal.valid_signals():
            if callable(handler := get_handler(number)):
                set_handler(number, convert(handler))

    def getsignal(signalnum: int) -> Any:
        return _unwrapped(get_handler(signalnum))

    def set_signal(signalnum: int, handler: Any) -> Any:
        return _unwrapped(
            set_handler(signalnum, _Deferring(handler) if callable(handler) and _users else handler)
        )

    convert_all(_Deferring)
    _installed.callback(convert_all, _unwrapped)
    _installed.enter_context(patches.GET_SIGNAL.replaced(getsignal))
    _installed.enter_context(patches.SET_SIGNAL.replaced(set_signal))


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _Deferring) else handler


class _Deferring:
    def __init__(self, handler: Callable[[int, FrameType | None], Any]) -> None:
        self.handler = _unwrapped(handler)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        work = _outermost_own(frame)
        # The wait needs the profiling hook. If that is taken, perhaps by an earlier Ctrl-C, there is none.
        if work is None or sys.getprofile() is not None:
            self.handler(number, frame)
        else:
            sys.setprofile(partial(self._wait_for, work, number))

    def _wait_for(self, work: FrameType, number: int, frame: FrameType, event: str, _: object) -> None:
        if frame is work and event == "return":
            sys.setprofile(partial(self._deliver, number))

    def _deliver(self, number: int, frame: FrameType, event: str, _: object) -> None:
        """In the program's own code, or as its next op comes in."""
        is_next_op = event == "call" and frame.f_code.co_name == "__torch_dispatch__"
        if _outermost_own(frame.f_back if is_next_op else frame) is None:
            sys.setprofile(None)
            self.handler(number, frame)


def _outermost_own(frame: FrameType | None) -> FrameType | None:
    found = None
    while frame is not None:
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        if file.startswith(_HOME) and not (file.startswith(_LONG_RUNS) and function in _AROUND_THE_PROGRAM):
            found = frame
        frame = frame.f_back
    return found

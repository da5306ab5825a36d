"""Ending a script whose training runs in another thread than the main one.

Were only that thread ended, the main one would go on, and might save a half-trained model. So the main thread
is ended first, where it stands, and both unwind as a script without threads does.
"""

import os
import signal
import threading
from contextlib import ExitStack, suppress
from types import FrameType

from precaudit.capture.intercept.sites import user_frame
from precaudit.experiments.script.launch import Enough

_PATIENCE = 5.0
"""Seconds. A main thread that is in native code for longer may be waiting there for the training one."""


class MainThread:
    def __init__(self) -> None:
        self._request = threading.Lock()
        """Released to ask. Whoever acquires it decides: the handler, or the thread that gives up."""
        self._request.acquire()
        self._ended = threading.Event()
        self._before: object = None

    def install(self, stack: ExitStack) -> None:
        """Nothing uses SIGURG but the watchdog, and by default it does nothing."""
        if os.name == "posix" and threading.current_thread() is threading.main_thread():
            self._before = signal.signal(signal.SIGURG, self._handle)
            stack.callback(self._remove)

    def _remove(self) -> None:
        with suppress(ValueError):  # in another thread, as the process dies
            if self.can_be_ended:
                signal.signal(signal.SIGURG, self._before or signal.SIG_DFL)  # type: ignore[arg-type]

    @property
    def can_be_ended(self) -> bool:
        return os.name == "posix" and signal.getsignal(signal.SIGURG) == self._handle

    def end(self) -> bool:
        """From the training thread. False if the main thread did not answer, and will not."""
        if self._ended.is_set() or not self.can_be_ended:
            return self._ended.is_set()
        self._request.release()
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
        return self._ended.wait(_PATIENCE) or not self._request.acquire(blocking=False)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._request.acquire(blocking=False):
            self._ended.set()
            if user_frame(frame) is not None:  # or the script's own code has ended already
                raise Enough(0)
        elif callable(self._before):
            self._before(number, frame)

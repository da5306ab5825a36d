"""Saving the trace when a signal ends a script, without changing what the signal does.

Where Python's default would apply, a handler of precaudit's stands in for it, unseen by the script. A fatal
signal raises nothing: the script stands still while another thread saves, and the process then dies of it.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from types import FrameType
from typing import Any, NoReturn

from precaudit.experiments.processes import FATAL

_HANDLED = 128
"""Added to a signal's number in the pipe if our handler wrote it, and not the interpreter."""
_POLL = 0.02

# The functions beneath those of `signal`, so that it does not matter how a script has imported them.
_set_handler, _get_handler, _leave = _signal.signal, _signal.getsignal, os._exit
_script_may_run = threading.Event()
_installed: list["_StandIns"] = []


class Terminated(BaseException):
    """What a trace records of a fatal signal. It is never raised."""


@contextmanager
def taking(lock: "threading.RLock") -> Iterator[None]:
    """For the thread that saves. If the script was halted inside the lock, it may go on until it has left."""
    if not lock.acquire(blocking=False):
        _script_may_run.set()
        lock.acquire()
        _script_may_run.clear()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def saving_before_death(save: Callable[[Terminated], object], patience: float) -> Iterator[None]:
    """`save` is called in a thread of its own, and has `patience` seconds."""
    if os.name != "posix" or threading.current_thread() is not threading.main_thread():
        yield
        return
    _guard_forks()
    stand_ins = _StandIns(save, patience)
    try:
        stand_ins.install()
        yield
    finally:
        stand_ins.remove()


class _StandIns:
    def __init__(self, save: Callable[[Terminated], object], patience: float) -> None:
        self._save, self._patience = save, patience
        self._handler = self._halt
        self._scripts_own: set[int] = set()
        """The signals for which the script has had a handler, at any time."""
        self._reader, self._writer = os.pipe()
        self._undo = ExitStack()
        self._dying = threading.Event()

    def install(self) -> None:
        _installed.append(self)
        self._undo.callback(_installed.remove, self)
        self._undo.callback(os.close, self._writer)
        os.set_blocking(self._writer, False)
        threading.Thread(target=self._listen, name="precaudit signals", daemon=True).start()
        for number in FATAL:
            if _get_handler(number) == signal.SIG_DFL:
                _set_handler(number, self._handler)
            else:
                self._scripts_own.add(number)
        self._undo.callback(self._restore_defaults)
        for name, stand_in in (("signal", self._set), ("getsignal", self._get)):
            self._undo.callback(setattr, _signal, name, getattr(_signal, name))
            setattr(_signal, name, stand_in)
        # Python's handlers wait while the script is in native code, such as a collective. The pipe does not.
        self._replace_wakeup(-1, self._writer)
        self._undo.callback(self._replace_wakeup, self._writer, -1)

    def remove(self) -> None:
        if self._dying.is_set() and self in _installed:  # the script must not outrun its death
            _script_may_run.set()
            time.sleep(self._patience)
        self._undo.close()

    def forget(self) -> None:
        """In a forked child, which must not write to its parent's pipe."""
        self._dying.clear()
        self._undo.close()

    @staticmethod
    def _replace_wakeup(old: int, new: int) -> None:
        if (found := signal.set_wakeup_fd(new, warn_on_full_buffer=False)) != old:
            signal.set_wakeup_fd(found)  # an event loop's

    def _restore_defaults(self) -> None:
        for number in filter(self._is_fatal_now, FATAL):
            _set_handler(number, _signal.SIG_DFL)

    def _as_seen(self, handler: Any) -> Any:
        return _signal.SIG_DFL if handler is self._handler else handler

    def _get(self, number: int) -> Any:
        return self._as_seen(_get_handler(number))

    def _set(self, number: int, handler: Any) -> Any:
        if number in FATAL and handler == signal.SIG_DFL:
            handler = self._handler
        else:
            self._scripts_own.add(number)
        return self._as_seen(_set_handler(number, handler))

    def _is_fatal_now(self, number: int) -> bool:
        return number in FATAL and _get_handler(number) is self._handler

    def _halt(self, number: int, frame: FrameType | None) -> None:
        with suppress(BlockingIOError):
            os.write(self._writer, bytes([_HANDLED + number]))
        if not _script_may_run.is_set():
            # One wait is enough, however often the signal comes meanwhile.
            blocked = signal.pthread_sigmask(signal.SIG_BLOCK, FATAL)
            _script_may_run.wait()
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

    def _listen(self) -> None:
        with open(self._reader, "rb", buffering=0) as pipe:
            while byte := pipe.read(1):
                number, handled = byte[0] % _HANDLED, byte[0] >= _HANDLED
                # A script's handler may have put the default back since it took this very signal.
                if handled or (self._is_fatal_now(number) and number not in self._scripts_own):
                    self._die(signal.Signals(number))

    def _die(self, number: signal.Signals) -> NoReturn:
        self._dying.set()
        saving = threading.Thread(target=self._save, args=(Terminated(number.name),), daemon=True)
        deadline = time.monotonic() + self._patience
        try:
            saving.start()
            saving.join(_POLL)
            while saving.is_alive() and time.monotonic() < deadline:
                if self._is_fatal_now(number):  # halt the script again, if it was let out of a lock
                    signal.pthread_kill(threading.main_thread().ident or 0, number)
                saving.join(_POLL)
        finally:
            ctypes.pythonapi.PyOS_setsig(number, None)  # `signal.signal` is for the main thread only
            signal.raise_signal(number)
            _leave(128 + number)  # the first process of a container cannot die of a signal


@cache
def _guard_forks() -> None:
    """A child that is terminated at once must get that signal only when it has the defaults back."""
    forking = threading.local()

    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, FATAL if _installed else ())

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def start_afresh() -> None:
        for stand_ins in _installed[::-1]:
            stand_ins.forget()
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=start_afresh)

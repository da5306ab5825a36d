"""Ending the processes that precaudit has started, also when it is ended itself."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # it is imported only when a process has to end
    import psutil

FATAL = tuple(number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP"))
"""With these, schedulers, launchers and a closed terminal end a process. Python then runs no `finally`."""


def descendants(pid: int) -> "list[psutil.Process]":
    """Only these may be signalled. Any other pid may be another host's, or have been used again."""
    import psutil

    with suppress(psutil.NoSuchProcess):
        return list(psutil.Process(pid).children(recursive=True))
    return []


def family(pid: int) -> "list[psutil.Process]":
    """A child that has not been waited for, and its descendants."""
    import psutil

    return [psutil.Process(pid), *descendants(pid)]


def send(processes: "list[psutil.Process]", number: int) -> None:
    import psutil

    for process in processes:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            process.send_signal(number)


def end(processes: "list[psutil.Process]", grace: float) -> None:
    """They have `grace` seconds to end by themselves after SIGTERM."""
    import psutil

    send(processes, signal.SIGTERM)
    _, alive = psutil.wait_procs(processes, timeout=grace)
    for process in alive:
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
            process.kill()
    psutil.wait_procs(alive, timeout=1)


@contextmanager
def cleaning_up_before_death(clean_up: Callable[[], object]) -> Iterator[None]:
    """A fatal signal still ends this process, but after `clean_up`. A program's own handlers stay."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    owner = os.getpid()

    def handle(number: int, frame: FrameType | None) -> None:
        try:
            if os.getpid() == owner:  # and not a fork, such as a loader's worker
                clean_up()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    taken = [number for number in FATAL if signal.getsignal(number) is signal.SIG_DFL]
    for number in taken:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number in taken:
            if signal.getsignal(number) is handle:
                signal.signal(number, signal.SIG_DFL)

"""Signs of progress, which appear only when work turns out to be long."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from precaudit.report import terminal

_DELAY = 1.0
"""Seconds of work before the bar appears."""
_FIRST_BEAT = 10.0
"""Seconds of a trace before its first line."""

_showing = threading.Lock()
"""Held by the outermost work. What runs inside it shows no bar of its own."""


@contextmanager
def progress(
    title: str, total: int | None, console: Console | None = None
) -> Iterator[Callable[[str], None]]:
    """Yields `begin(label)`, to be called at the start of each of `total` steps.

    The bar goes to stderr, only in a terminal or a notebook, and is erased at the end.
    """
    console = console or Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn()
    counts = () if total is None else (MofNCompleteColumn(),)
    bar = Progress(
        *columns, *counts, TimeElapsedColumn(), console=console, transient=True, redirect_stdout=False
    )
    task, begun = bar.add_task(title, total=total), 0

    def begin(label: str) -> None:
        nonlocal begun
        bar.update(task, description=f"{title}: {label}", completed=begun)
        begun += 1

    if not ((console.is_terminal or console.is_jupyter) and _showing.acquire(blocking=False)):
        yield begin
        return
    timer = threading.Timer(_DELAY, bar.start)
    timer.start()
    try:
        yield begin
    finally:
        _showing.release()
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()


@contextmanager
def waiting(title: str) -> Iterator[None]:
    """For work that has no steps to count."""
    with progress(title, None):
        yield


class Heartbeat:
    """Says in a terminal that a long trace is alive. It takes whole lines, since the program prints too."""

    def __init__(self) -> None:
        self._start, self._next = time.monotonic(), _FIRST_BEAT

    def __call__(self, results: int) -> None:
        elapsed = time.monotonic() - self._start
        if elapsed >= self._next and Console(stderr=True).is_terminal:
            self._next = 2 * elapsed
            terminal.say(f"{results:,} results traced in {elapsed:.0f} s")

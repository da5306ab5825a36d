"""A progress bar that appears only when work turns out to be long."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

_DELAY = 1.0
"""Seconds of work before the bar appears."""


@contextmanager
def progress(
    title: str, total: int | None, console: Console | None = None
) -> Iterator[Callable[[str], None]]:
    """Yields `begin(label)`, to be called at the start of each of `total` steps.

    The bar goes to stderr, only in a terminal or a notebook, and is erased at the end.
    """
    console = console or Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
    bar = Progress(*columns, TimeElapsedColumn(), console=console, transient=True, redirect_stdout=False)
    task, begun = bar.add_task(title, total=total), 0

    def begin(label: str) -> None:
        nonlocal begun
        bar.update(task, description=f"{title}: {label}", completed=begun)
        begun += 1

    if not (console.is_terminal or console.is_jupyter):
        yield begin
        return
    timer = threading.Timer(_DELAY, bar.start)
    timer.start()
    try:
        yield begin
    finally:
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()

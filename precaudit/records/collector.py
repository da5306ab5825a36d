"""Python's garbage collector, while records are made by the hundred thousand."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_SLOWDOWN = 10


@contextmanager
def collector_paused() -> Iterator[None]:
    """Records hold no cycles, but making many would have the collector search them over and over."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def collector_slowed() -> Iterator[None]:
    """For a running trace, which holds about a hundred objects for each result until the next flush.

    At the usual threshold, those set off a search of all the program's objects in every step of a large
    model, and with `transformers` loaded that takes 0.3 s. The user's own cycles must still be collected.
    """
    young, *older = usual = gc.get_threshold()
    slowed = (_SLOWDOWN * young, *older)
    gc.set_threshold(*slowed)
    try:
        yield
    finally:
        if gc.get_threshold() == slowed:  # or the user has chosen another
            gc.set_threshold(*usual)

"""Printing. A full disk, a closed pipe or a narrow encoding never raises, nor changes the exit status."""

import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from rich.console import Console, Group, RenderableType

from precaudit.errors import PrecauditError
from precaudit.report.text import safe

_NOTEBOOK_WIDTH = 96
"""The characters that fit in JupyterLab on a laptop, beside its file browser."""
_PADDING = re.compile(r"(?<! ) +$", re.MULTILINE)
"""rich fills each row of a table with spaces, which wrap in a narrower window and clutter a log."""


def show(parts: Iterable[RenderableType], stream: TextIO | None = None) -> None:
    """Print to the terminal or the notebook; by default, to standard output."""
    stream = stream or sys.stdout
    parts = list(parts)  # a fault in making them is no fault of the stream's
    with _writing_to(stream):
        console = _Console(file=stream, markup=False, emoji=False, highlight=False)
        if console.is_jupyter:
            # rich's HTML has fixed dark colours and cuts long lines off. Plain output follows the theme.
            console = _Console(
                force_jupyter=False,
                force_terminal=True,
                color_system="standard",
                width=_NOTEBOOK_WIDTH,
                markup=False,
                emoji=False,
                highlight=False,
            )
        with console.capture() as captured:
            console.print(Group(*parts))
        _write(_PADDING.sub("", captured.get()), stream)


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would end the process."""


def say(message: str) -> None:
    """One line on standard error."""
    with _writing_to(sys.stderr):
        _write(f"precaudit: {safe(message)}\n", sys.stderr)


def warn(message: str) -> None:
    """A warning, which stays one although the program has turned warnings into errors."""
    with _writing_to(sys.stderr):
        try:
            warnings.warn(f"precaudit: {safe(message)}", stacklevel=2)
        except Warning:
            say(message)


@contextmanager
def contained(work: str) -> Iterator[None]:
    """Do some of precaudit's own work in the user's run. If it fails, that is said and the run goes on."""
    try:
        yield
    except PrecauditError as error:
        warn(str(error))
    except Exception as error:
        warn(f"could not {work}: {type(error).__name__}: {error}")


def _write(said: str, stream: TextIO) -> None:
    encoding = getattr(stream, "encoding", None) or "utf-8"
    stream.write(said.encode(encoding, "backslashreplace").decode(encoding))


@contextmanager
def _writing_to(stream: TextIO) -> Iterator[None]:
    """Python keeps what it could not write, and fails on it in the user's next `print`, or at exit."""
    theirs_waits = not _flushed(stream)
    with suppress(OSError, ValueError, AttributeError):  # it is full, closed, or None as under pythonw
        yield
    if not _flushed(stream) and not theirs_waits:
        with suppress(OSError, ValueError, AttributeError):
            _discard_buffer(stream)


def _flushed(stream: TextIO) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        stream.flush()
        return True
    return False


def _discard_buffer(stream: TextIO) -> None:
    descriptor = stream.fileno()
    original = os.dup(descriptor)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), descriptor)
        stream.flush()
    finally:
        os.dup2(original, descriptor)
        os.close(original)

"""What the command tells its caller: text, and an exit status."""

import os
import sys
from collections.abc import Iterable
from enum import IntEnum
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:
    from rich.console import RenderableType


class Status(IntEnum):
    CLEAN = 0
    FOUND = 1
    USAGE = 2
    UNDETERMINED = 3
    BUG = 70
    INTERRUPTED = 130


def say(message: str) -> None:
    """One line on standard error."""
    from precaudit.report.text import safe

    _write(f"precaudit: {safe(message)}\n", sys.stderr)


def show(parts: "Iterable[RenderableType]", stream: TextIO) -> None:
    from rich.console import Console

    console = Console(file=stream, markup=False, emoji=False, highlight=False)
    console.begin_capture()
    for part in parts:
        console.print(part)
    _write(console.end_capture(), stream)


def _write(said: str, stream: TextIO) -> None:
    """Neither a reader that has left, as `head` does, nor a narrow encoding may change the exit status."""
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(said.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())

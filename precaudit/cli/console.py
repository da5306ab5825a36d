"""What the command tells its caller: text, and an exit status."""

from enum import IntEnum


class Status(IntEnum):
    CLEAN = 0
    FOUND = 1
    USAGE = 2
    UNDETERMINED = 3
    BUG = 70
    INTERRUPTED = 130


def say(message: str) -> None:
    """One line on standard error. Importing what prints it would slow `--help` and a script's start."""
    from precaudit.report import terminal

    terminal.say(message)

"""Where a run saves its trace by itself, and what becomes of an earlier run's trace there.

The earlier trace stays if the run fails before it has traced anything, or inside the first of its repeating
windows; the new one then ends in `.unfinished`. It moves to the folder `earlier-traces` wherever replacing it
would lose windows or an incident, or keeping it would let an old result pass for a new one.
"""

import os
import shutil
import zipfile
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING

from precaudit.records import outputs

if TYPE_CHECKING:  # `precaudit run` imports this before the script has imported NumPy
    from precaudit.records.trace import TraceRecord

HEADER, RECORDS = "header.json", "records.json"
"""The members by which a trace differs from other zip archives, such as torch's checkpoints."""


def _is_trace(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return {HEADER, RECORDS} <= set(archive.namelist())
    except zipfile.BadZipFile:
        return False


TRACE = outputs.Kind("a trace", _is_trace)


class Progress(StrEnum):
    """How far a run got, which decides whether its trace may take the place of an earlier one."""

    FAILED_AT_ONCE = "failed at once"
    NOTHING = "traced nothing"
    UNFINISHED = "failed in its first window"
    WINDOWS = "finished some of its repeating windows"
    TRACED = "traced"

    @staticmethod
    def of(record: "TraceRecord", *, failed: bool, repeating: bool) -> "Progress":
        if not (record.ops or record.incident):
            return Progress.FAILED_AT_ONCE if failed else Progress.NOTHING
        if not repeating:
            return Progress.TRACED
        return Progress.UNFINISHED if record.error and len(record.windows) == 1 else Progress.WINDOWS


Identity = tuple[int, int]


def identity(path: Path) -> Identity | None:
    """It changes whenever the file is replaced. Unlike a time, it needs no clocks to agree."""
    if not os.path.isfile(path):
        return None
    found = path.stat()
    return found.st_ino, found.st_mtime_ns


class Destination:
    def __init__(self, path: Path, earlier: Identity | None) -> None:
        """`earlier` is the identity of what was at `path` when the run began."""
        self.path, self._earlier = path, earlier

    @property
    def holds_earlier(self) -> bool:
        return self._earlier is not None and identity(self.path) == self._earlier

    def place(self, progress: Progress) -> Path | None:
        """Where the trace goes. A restart that fails early leaves what is there."""
        if not os.path.isfile(self.path) or not self.path.stat().st_size:
            return self.path
        if progress is Progress.FAILED_AT_ONCE:
            return None
        if progress is Progress.UNFINISHED:
            return self.path.with_name(f"{self.path.name}.unfinished")
        return self.path

    def save(self, record: "TraceRecord", progress: Progress) -> Path | None:
        from precaudit.records import file

        if (place := self.place(progress)) is not None:
            file.save(record, place, keep_old=self._keeps_old(progress))
        return place

    def copy(self, saved: Path, progress: Progress) -> Path | None:
        """As `save`, for a trace that is in a file already."""
        if (place := self.place(progress)) is not None:
            keep_old = self._keeps_old(progress)
            with saved.open("rb") as source, outputs.replacing(place, TRACE, keep_old=keep_old) as target:
                shutil.copyfileobj(source, target)
        return place

    def _keeps_old(self, progress: Progress) -> bool:
        """An earlier run's windows may have taken days, and an empty trace is no substitute for any."""
        if progress not in (Progress.NOTHING, Progress.WINDOWS):
            return False
        return self.holds_earlier and self.path.stat().st_size > 0

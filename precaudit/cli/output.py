"""Where the traces of `precaudit run` go. It is checked before the script runs, which may take hours."""

import os
import re
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path

from precaudit.errors import TraceFileError, UsageError
from precaudit.experiments.script.jobs import Job
from precaudit.experiments.script.roster import Roster
from precaudit.records.destination import TRACE
from precaudit.records.outputs import replacing

_RANK_FILE = re.compile(r"rank(\d+)\.precaudit")
_RUN_FOLDER = re.compile(r"other-run\d+")
RUNS = "runs.txt"
"""For `diff`: a line for each run of one script, with its folder and what it ran on."""


def launched_as() -> tuple[int, int]:
    """The rank and world size that torchrun gave this process."""
    rank, size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else (0, 1)


def other_run(number: int) -> str:
    return f"other-run{number}"


class Output:
    def __init__(self, written: str, folder: bool) -> None:
        self.written, self.path = written, Path(written).absolute()  # the script may change directory
        self.rank, self.size = launched_as()
        self.folder = folder or self.size > 1 or os.path.isdir(self.path)
        try:
            self._check()
        except OSError as error:
            raise UsageError(f"cannot write to {written}: {error.strerror or error}") from error

    def _check(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            if self.folder:
                raise UsageError(f"cannot make the folder {self.written} for the ranks' traces: it is a file")
            if not self.path.is_file() or (self.path.stat().st_size and not _is_trace(self.path)):
                raise UsageError(
                    f"{self.written} exists and is not a trace, so it is left alone; choose another -o"
                )
        if self.path.suffix.lower() in (".html", ".md", ".json"):
            raise UsageError(
                "run writes a trace, such as run.precaudit; `precaudit report` makes a report of it"
            )
        home = self.path if self.folder else self.path.parent
        home.mkdir(parents=True, exist_ok=True)
        if not os.access(home, os.W_OK):
            raise UsageError(f"cannot write to {self.written}: permission denied")
        if self.size > 1:  # if this rank were killed, its old trace would mix with the others' new ones
            self.file(self.rank).unlink(missing_ok=True)

    def file(self, rank: int) -> Path:
        return self.path / f"rank{rank}.precaudit" if self.folder else self.path

    def place_of(self, number: int) -> str:
        """Where the script's nth run goes, from 1, unless it is the main one."""
        return os.path.join(self.written, other_run(number))

    def receive(self, roster: Roster, jobs: list[Job], main: Job) -> None:
        """Take in the runs' traces, and leave none of an earlier command that would pass for theirs."""
        try:
            self.prepare(main.size, several=len(jobs) > 1)
            for number, job in enumerate(jobs, 1):
                for entry in job.saved:
                    further = self.path / other_run(number) / f"rank{entry.rank}.precaudit"
                    _copy(roster.trace_of(entry), self.file(entry.rank) if job is main else further)
            lacking = [rank for rank, entry in main.ranks.items() if not entry.saved]
            if not main.is_ours_alone and main.problem():  # otherwise another machine writes those
                lacking += main.absent
            for rank in lacking:
                self.file(rank).unlink(missing_ok=True)
        except OSError as error:
            said = f"cannot save the trace to {self.written}: {error.strerror or error}"
            raise TraceFileError(said) from error

    def prepare(self, size: int, *, several: bool = False) -> None:
        if (size > 1 or several) and not self.folder:
            if self.path.is_file():
                self._check()  # the script may have written something there since
                self.path.unlink()
            self.folder = True
            self.path.mkdir(exist_ok=True)
        if self.folder:
            remove_traces(self.path, from_rank=max(size, self.size))


def remove_traces(folder: Path, from_rank: int = 0) -> None:
    """Remove what an earlier command wrote there, and nothing else."""
    for path in folder.iterdir() if folder.is_dir() else ():
        if (named := _RANK_FILE.fullmatch(path.name)) and int(named[1]) >= from_rank:
            path.unlink(missing_ok=True)
        elif _RUN_FOLDER.fullmatch(path.name) and any(path.glob("rank*.precaudit")):
            remove_traces(path)
            with suppress(OSError):  # it holds other files too
                path.rmdir()


def _copy(source: Path, target: Path) -> None:
    with source.open("rb") as reading, replacing(target, TRACE) as writing:
        shutil.copyfileobj(reading, writing)


def _is_trace(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "records.json" in archive.namelist()
    except zipfile.BadZipFile:
        return False

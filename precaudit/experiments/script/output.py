"""`OUT` of `precaudit run`: one trace, or a folder with one for each rank and the script's other runs.

`OUT` holds the run with the most ranks, and `OUT/other-runN` the script's Nth. The file of a rank that saved
nothing this time moves to `earlier-traces`, so that it cannot pass for a new one.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from precaudit.errors import UsageError
from precaudit.records import outputs
from precaudit.records.destination import TRACE, Destination, identity

_RANK_FILE = re.compile(r"rank(\d+)\.precaudit")
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)
RUNS = "runs.txt"
"""For `diff`: a line for each run of one script, with its folder and what it ran on."""


def launched_as() -> tuple[int, int]:
    """Which of how many tasks this process is, if torchrun, mpirun or srun has started it."""
    in_batch_script = "SLURM_JOB_ID" in os.environ and "SLURM_STEP_ID" not in os.environ
    for names in _LAUNCHERS:
        task, tasks = (os.environ.get(name, "") for name in names)
        # A batch script is told how many tasks it may start, and is not one of them.
        if task.isdecimal() and tasks.isdecimal() and not (in_batch_script and "SLURM_PROCID" in names):
            return int(task), int(tasks)
    return 0, 1


def other_run(number: int) -> str:
    return f"other-run{number}"


def rank_file(rank: int) -> str:
    return f"rank{rank}.precaudit"


class Output:
    def __init__(self, path: Path, folder: bool = False, task: int = 0, tasks: int = 1) -> None:
        """With `folder` it is one even for a single process. What it holds now is of an earlier command."""
        self.path, self.task, self.tasks = path, task, tasks
        self._folder = folder or tasks > 1
        self._earlier = {file: identity(file) for file in self._files()}

    @property
    def is_folder(self) -> bool:
        return self._folder or os.path.isdir(self.path)

    def check(self, written: str) -> None:
        """Before the script runs, which may take hours. `written` is the path as the user typed it."""
        if self.path.suffix.lower() in (".html", ".md", ".json"):
            raise UsageError(
                "run writes a trace, such as run.precaudit; `precaudit report` makes a report of it"
            )
        try:
            is_folder = self.path.is_dir()
            outputs.check(self.path / rank_file(self.task) if is_folder else self.path, TRACE)
            home = self.path if is_folder else self.path.parent
            home.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot write to {written}: {outputs.reason(error)}") from error
        if not os.access(home, os.W_OK):
            raise UsageError(f"cannot write to {written}: permission denied")

    def file(self, rank: int, size: int) -> Path:
        """A launcher's tasks that form no process group are each rank 0, and must not share a file."""
        if size > 1:
            return self.path / rank_file(rank)
        return self.path / rank_file(self.task) if self.is_folder else self.path

    def destination(self, file: Path) -> Destination:
        """If `file` is inside `OUT`, a single trace there makes way for a folder."""
        if file != self.path and not self.path.is_dir():
            with suppress(OSError):  # another rank has been quicker, or else the saving says what is wrong
                outputs.check(self.path, TRACE)
                outputs.set_aside(self.path)
        return Destination(file, self._earlier.get(file))

    def make_folder(self) -> None:
        self._folder = True

    def earlier(self) -> list[Path]:
        """The files of an earlier command that are still there."""
        return [file for file, found in self._earlier.items() if found and identity(file) == found]

    def fresh(self) -> list[Path]:
        return [file for file in self._files() if identity(file) != self._earlier.get(file)]

    def rank_of(self, file: Path) -> int | None:
        """None for a trace of one of the script's other runs."""
        if file == self.path:
            return 0
        named = _RANK_FILE.fullmatch(file.name)
        return int(named[1]) if named and file.parent == self.path else None

    def _files(self) -> list[Path]:
        if not os.path.isdir(self.path):
            return [self.path] if os.path.isfile(self.path) else []
        found = [*self.path.glob("rank*"), *self.path.glob("other-run*/rank*")]
        return [file for file in found if _RANK_FILE.fullmatch(file.name)]

    def retire(self, files: Iterable[Path], *, keep: bool) -> list[Path]:
        """Take earlier traces out of the way. With `keep` they are set aside, and their places returned."""
        places = []
        for file in files:
            with suppress(FileNotFoundError):  # another task has been quicker
                if TRACE.is_foreign(file):
                    continue
                if keep:
                    places.append(outputs.set_aside(file))
                    continue
                file.unlink()
            if self.rank_of(file) is None:
                with suppress(OSError):  # it holds other files too
                    file.parent.rmdir()
        return [place for place in places if place is not None]

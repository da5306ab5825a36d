"""How every process of one `precaudit run` traces."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from precaudit.experiments.script.output import Output
from precaudit.records.reproducer.requests import DEFAULT_MB
from precaudit.records.schedule import Schedule

TIMEOUT = 120


@dataclass(frozen=True)
class Plan:
    """It reaches the other processes as JSON."""

    steps: int | None = None
    ends_script: bool = True
    """After `steps` the script ends too, and not only its trace."""
    mode: str | None = None
    from_launch: bool = False
    timeout: float = TIMEOUT
    may_end_ranks: bool = False
    """The user has asked for a short run, or given a timeout. Otherwise no process is signalled."""
    session: dict[str, Any] = field(default_factory=dict)
    """Further options of a `Session`."""
    keep_inputs: list[str] = field(default_factory=list)
    keep_mb: float = DEFAULT_MB
    seeded: bool = False
    """The random generators start from seed 0, as `diff` promises."""
    keeps_start: bool = False
    originals: str | None = None
    """The folder with what the other run started from."""
    tables: bool = False
    start: int | None = None
    every: int | None = None
    guarded: bool = False
    path: str = ""
    """`OUT`. Windows and incidents go there at once, so that they outlive a run that is killed."""
    folder: bool = False
    task: int = 0
    tasks: int = 1
    """How many commands like this one a launcher has started."""

    def output(self) -> Output:
        return Output(Path(self.path), self.folder, self.task, self.tasks)

    @property
    def schedule(self) -> Schedule | None:
        """`steps` alone is an ordinary trace."""
        if self.start is None and self.every is None:
            return None
        return Schedule.of(self.start, self.steps, self.every)

"""The folder in which the processes of one `precaudit run` say who they are and leave their traces.

Each process writes only its own files, so none waits for another, and one that dies spoils nothing.
The folder may fill up or vanish. No process fails for that: it then saves its trace to `OUT` by itself.
"""

import json
import os
import shutil
import socket
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from precaudit.errors import UsageError
from precaudit.experiments.script.plan import Plan
from precaudit.records import outputs

FOLDER = "PRECAUDIT_ROSTER"
"""The environment variable that names it. Processes without it are not followed."""


@dataclass
class Entry:
    """What one process has said of itself."""

    pid: int = field(default_factory=os.getpid)
    host: str = field(default_factory=socket.gethostname)
    joined: int = field(default_factory=time.time_ns)
    group: str | None = None
    """The same in all ranks of one process group."""
    rank: int = 0
    size: int = 1
    traced: bool = False
    """Its trace has begun."""
    staged: bool = False
    """Its trace is in the roster's folder."""
    place: str = ""
    """Where in `OUT` its trace is, once it is there."""
    progress: str = ""
    enough: bool = False
    """It took the steps that were asked for."""
    runs_on: bool = False
    """It is not ended after those."""
    communicated: bool = False
    kept_inputs: bool = False
    ended: int | None = None
    error: str | None = None
    """What ended the script in this process."""
    fault: str | None = None
    """What it saw go wrong on another rank."""
    unsaved: str | None = None
    """Why its trace could not be written."""

    @property
    def name(self) -> str:
        return f"{self.joined}-{self.pid}"

    @property
    def saved(self) -> bool:
        return self.staged or bool(self.place)

    @property
    def is_on_this_host(self) -> bool:
        return self.host == socket.gethostname()

    @property
    def is_this_process(self) -> bool:
        return self.pid == os.getpid() and self.is_on_this_host


class Roster:
    def __init__(self, folder: Path, plan: Plan) -> None:
        self.folder, self.plan = folder, plan
        self._held: dict[str, int] = {}
        self._own: dict[str, Entry] = {}
        """This process's entries, which it knows whatever becomes of the folder."""
        self._stopped: set[str] = set()

    @classmethod
    def create(cls, plan: Plan, parent: str | None = None) -> "Roster":
        """Inside `parent` or the temporary folder; if that is full, beside `OUT`."""
        try:
            return cls._create_in(parent, plan)
        except OSError:
            try:
                return cls._create_in(os.path.dirname(plan.path), plan)
            except OSError as error:
                raise UsageError(f"cannot write to {plan.path}: {outputs.reason(error)}") from error

    @classmethod
    def _create_in(cls, parent: str | None, plan: Plan) -> "Roster":
        folder = Path(tempfile.mkdtemp(prefix="precaudit-", dir=parent)).absolute()
        try:
            (folder / "plan").write_text(json.dumps(asdict(plan)))
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        return cls(folder, plan)

    @classmethod
    def inherited(cls) -> "Roster | None":
        """That of the command above this process, unless it has ended."""
        with suppress(KeyError, OSError):
            folder = Path(os.environ[FOLDER])
            return cls(folder, Plan(**json.loads((folder / "plan").read_text())))
        return None

    @property
    def is_open(self) -> bool:
        """Whether the command will still collect a trace that is left here."""
        return os.path.exists(self.folder / "plan")

    def close(self) -> None:
        with suppress(OSError):
            (self.folder / "plan").unlink()

    def remove(self, *, keep_traces: bool) -> None:
        while self._held:
            os.close(self._held.popitem()[1])
        if not keep_traces:
            shutil.rmtree(self.folder, ignore_errors=True)

    def trace_of(self, entry: Entry) -> Path:
        return self.folder / f"{entry.name}.precaudit"

    def start_of(self, entry: Entry) -> Path:
        return self.folder / f"{entry.name}.pt"

    def write(self, entry: Entry) -> None:
        self._own[entry.name] = entry
        said = json.dumps(asdict(entry))
        partial, whole = (self.folder / f"{entry.name}.{suffix}" for suffix in ("partial", "json"))
        try:
            self._hold(entry)
            partial.write_text(said)
            partial.replace(whole)
        except OSError:  # on a full disk, the file's own block still has room
            with suppress(OSError), whole.open("r+") as file:
                file.write(said)
                file.truncate()

    def entries(self) -> list[Entry]:
        """In the order in which they joined."""
        found = {}
        for path in self.folder.glob("*.json"):
            with suppress(OSError, ValueError):  # it has vanished, or is being written in place
                found[path.stem] = Entry(**json.loads(path.read_text()))
        found |= {name: replace(entry) for name, entry in self._own.items() if entry.is_this_process}
        return sorted(found.values(), key=lambda entry: entry.joined)

    def _hold(self, entry: Entry) -> None:
        """The system drops this lock when its holder dies. A pid would outlast that, and may be reused."""
        if entry.name not in self._held and os.name == "posix":
            held = os.open(self.folder / f"{entry.name}.lock", os.O_CREAT | os.O_RDWR, 0o600)
            os.lockf(held, os.F_LOCK, 0)
            self._held[entry.name] = held

    def is_alive(self, entry: Entry) -> bool:
        if entry.is_this_process:  # closing its file would drop this process's own lock
            return True
        try:
            probe = os.open(self.folder / f"{entry.name}.lock", os.O_RDWR)
        except FileNotFoundError:
            return False
        try:
            os.lockf(probe, os.F_TEST, 0)
        except (BlockingIOError, PermissionError):
            return True
        finally:
            os.close(probe)
        return False

    def note_stopped(self, entry: Entry) -> None:
        """This command is about to end that process, which must not be blamed for dying."""
        self._stopped.add(entry.name)

    def was_stopped(self, entry: Entry) -> bool:
        return entry.name in self._stopped

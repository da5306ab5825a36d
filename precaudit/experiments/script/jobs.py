"""The runs that a script made, read from the roster, and what went wrong with their ranks."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from precaudit.experiments.script.roster import Entry, Roster


@dataclass(eq=False)
class Job:
    """The ranks of one process group, or one process that has none."""

    size: int
    ranks: dict[int, Entry] = field(default_factory=dict)
    dead: list[int] = field(default_factory=list)
    """The ranks that are gone without a word."""
    stopped: list[int] = field(default_factory=list)
    """Those that this command had to end."""
    running: list[Entry] = field(default_factory=list)
    """The other processes that are alive and have not ended their traces."""

    @property
    def saved(self) -> list[Entry]:
        return [entry for _, entry in sorted(self.ranks.items()) if entry.saved]

    @property
    def is_ours_alone(self) -> bool:
        """Nothing of it was started by the script: it is this process, perhaps as a rank of a launcher's."""
        return [entry.is_this_process for entry in self.ranks.values()] == [True]

    @property
    def had_enough(self) -> bool:
        return not self.running and all(entry.enough for entry in self.ranks.values())

    def failure(self) -> str | None:
        """The rank that failed first. The others then fail too, for having lost it."""
        # A rank that has no trace to save dies without a word when its launcher ends it.
        dead = [rank for rank in self.dead if self.ranks[rank].traced]
        failed = [entry for entry in self.ranks.values() if entry.error and entry.rank not in self.stopped]
        first = min(failed, key=lambda entry: entry.ended or 0, default=None)
        if dead or (self.dead and first is None):
            return f"{_named(dead or self.dead)} of {self.size} died without saving a trace"
        if first is None:
            return None
        return f"rank {first.rank} of {self.size} ended with {first.error}"

    def problem(self) -> str | None:
        """Why its traces are not the whole of it."""
        entries = [entry for _, entry in sorted(self.ranks.items())]
        faults = [entry.fault for entry in entries if entry.fault]
        if self.is_ours_alone:
            return faults[0] if faults else None
        idle = [entry.rank for entry in entries if not entry.saved and entry.rank not in self.stopped]
        if faults and idle and not self.dead and not any(self.ranks[rank].traced for rank in idle):
            return f"{_named(idle)} of {self.size} called no model, and so did not trace: {faults[0]}"
        if failure := self.failure():
            return failure
        if self.stopped:
            return f"{_named(self.stopped)} of {self.size} outlasted the script, and had to be ended"
        if idle:
            return f"{_named(idle)} of {self.size} called no model, and so did not trace"
        if faults:
            return faults[0]
        # A collective that met no fault shows that the absent ranks trace, on another machine.
        if self.absent and not any(entry.communicated for entry in entries):
            return f"{_named(self.absent)} of {self.size} was not followed, or ran on another machine"
        return None

    @property
    def absent(self) -> list[int]:
        return [rank for rank in range(self.size) if rank not in self.ranks]

    def __str__(self) -> str:
        if self.size > 1:
            return f"{self.size} ranks"
        return "the main process" if self.is_ours_alone else "one process"


def read(roster: Roster) -> list[Job]:
    """In the order in which they began."""
    # Asked first: a process that says goodbye and exits between the two questions has not died.
    gone = {entry.name for entry in roster.entries() if not roster.is_alive(entry)}
    jobs: list[Job] = []
    latest: dict[tuple[str, int], Job] = {}
    for entry in roster.entries():
        key = entry.group or entry.name, entry.size
        # A store that is used again, as after a restart, gives the new ranks the old group's name.
        if key not in latest or entry.rank in latest[key].ranks:
            latest[key] = Job(entry.size)
            jobs.append(latest[key])
        job = latest[key]
        job.ranks[entry.rank] = entry
        if roster.was_stopped(entry):
            job.stopped.append(entry.rank)
        elif entry.ended is None and entry.name in gone:
            job.dead.append(entry.rank)
        if entry.ended is None and entry.name not in gone and not entry.is_this_process:
            job.running.append(entry)
    return jobs


def main_one(jobs: list[Job]) -> Job | None:
    """The run that the script is about: the widest, and of those a whole one, its own, or the first."""
    return min(jobs, key=lambda job: (-job.size, bool(job.failure()), not job.is_ours_alone), default=None)


def _named(ranks: Iterable[int]) -> str:
    numbers = sorted(ranks)
    listed = ", ".join(map(str, numbers[:8])) + (", ..." if len(numbers) > 8 else "")
    return f"rank{'s' * (len(numbers) > 1)} {listed}"

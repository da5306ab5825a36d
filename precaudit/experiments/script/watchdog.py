"""Ending a script that waits for ranks which will never answer, if the user has asked for a short run.

A short run is one under `diff`, one that `--steps` ends, or one with `--timeout`. Only processes that descend
from the command, on its own host, are signalled. Ranks that deadlock with none dead wait for their process
group's timeout, as they would without precaudit.
"""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from precaudit.experiments import processes
from precaudit.experiments.script import jobs, launch
from precaudit.experiments.script.jobs import Job
from precaudit.experiments.script.roster import Roster

_POLL = 0.25
_GRACE = 5.0
"""Seconds in which a process may end by itself, before each stronger means is tried."""


class Watchdog:
    def __init__(
        self, roster: Roster, give_up: Callable[[], object], orphaned: Callable[[], object] | None
    ) -> None:
        """Its thread calls `give_up` if the script will not end, and `orphaned` if the parent dies."""
        self.roster, self.plan, self._give_up, self._orphaned = roster, roster.plan, give_up, orphaned
        self.interrupted = False
        """It has raised `SystemExit` in the script."""
        self.reason: str | None = None
        """The failure for which it did so. Without one, the ranks had taken their steps."""
        self._over, self._parent = threading.Event(), os.getppid()
        self._script_runs = True

    @contextmanager
    def watching(self) -> Iterator[None]:
        if os.name != "posix" or not self.plan.may_end_ranks:
            yield
            return
        # SIGTERM is the script's own. Nothing uses SIGURG, and by default it does nothing.
        before = signal.signal(signal.SIGURG, self._raise)
        threading.Thread(target=self._watch, name="precaudit watchdog", daemon=True).start()
        try:
            yield
        finally:
            self._over.set()
            signal.signal(signal.SIGURG, before)

    def script_ended(self) -> None:
        """Python may still wait for the script's children, so the watch goes on."""
        self._script_runs = False

    def _raise(self, number: int, frame: object) -> None:
        if self.interrupted and self._script_runs:
            raise launch.Enough(0)

    def _watch(self) -> None:
        since: float | None = None
        while not self._over.wait(_POLL):
            if self._orphaned is not None and os.getppid() != self._parent:
                self._orphaned()
            # Only the latest counts: a launcher may restart a job that has failed.
            latest = next(reversed(jobs.read(self.roster)), None)
            patience = self._patience(latest)
            if latest is None or patience is None:
                since = None
            elif since is None:
                since = time.monotonic()
            elif time.monotonic() - since > patience:
                self._interrupt(latest)
                return

    def _patience(self, job: Job | None) -> float | None:
        """For how many seconds the script may still run."""
        if job is None or job.is_ours_alone:
            return None
        if job.size > 1 and job.failure():
            return self.plan.timeout
        ours = any(entry.is_this_process for entry in job.ranks.values())
        if self.plan.ends_script and job.had_enough and not ours:
            exited = not any(map(self.roster.is_alive, job.ranks.values()))
            return _GRACE if exited else self.plan.timeout
        return None

    def _interrupt(self, job: Job) -> None:
        if failure := job.failure():
            self.reason = f"{failure}, and the script had not ended {self.plan.timeout:g} s later"
        self.interrupted = True
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
        stop_ranks(self.roster)
        if not self._over.wait(4 * _GRACE) and self.roster.is_open:
            self._give_up()


def wait_for_ranks(roster: Roster, seconds: float) -> bool:
    """Whether every other process has ended its trace in that time."""
    deadline = time.monotonic() + seconds
    while any(job.running for job in jobs.read(roster)):
        if time.monotonic() >= deadline:
            return False
        time.sleep(_POLL / 5)
    return True


def stop_ranks(roster: Roster) -> None:
    """SIGTERM lets a rank save its trace, unless the script handles that signal in its own way."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        ours = {process.pid: process for process in processes.descendants(os.getpid())}
        for job in jobs.read(roster):
            for entry in job.running:
                if entry.is_on_this_host and entry.pid in ours:
                    roster.note_stopped(entry)
                    processes.send([ours[entry.pid]], number)
        if wait_for_ranks(roster, _GRACE):
            return

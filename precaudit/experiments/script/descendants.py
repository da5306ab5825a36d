"""Following the Python processes that a script starts, and those that they start.

A new interpreter finds `startup/sitecustomize.py` on its path, and a forked one has the hooks of its parent.
Either traces only if it turns out to be a rank, so loader workers and pools run as they always do.

A process is traced if it joins a process group, if `torch.multiprocessing.spawn` started it, or if nothing
above it traced when it started. One with another Python environment, with `-I`, `-E` or `-S`, or with a
replaced `PYTHONPATH` is missed, and on Windows all are.
"""

import atexit
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, wraps
from pathlib import Path
from typing import Any, NoReturn

from precaudit.experiments.script import jobs, launch, member, signals
from precaudit.experiments.script.member import Member
from precaudit.experiments.script.roster import FOLDER, Roster

_PREFIX = "PRECAUDIT_PREFIX"
_STARTUP = str(Path(__file__).absolute().with_name("startup"))


@contextmanager
def followed(roster: Roster) -> Iterator[None]:
    """Follow the processes that are started inside the block."""
    if os.name != "posix":  # the roster needs its locks
        yield
        return
    names = FOLDER, _PREFIX, member.TRACING_ABOVE, "PYTHONPATH"
    before = {name: os.environ.pop(name, None) for name in names}
    path = os.pathsep.join(filter(None, (_STARTUP, before["PYTHONPATH"])))
    os.environ.update({FOLDER: str(roster.folder), _PREFIX: sys.prefix, "PYTHONPATH": path})
    _follow_forks()
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value


@contextmanager
def ending_with_the_ranks(roster: Roster) -> Iterator[None]:
    """Ranks that `--steps` has ended leave no results, so the process that joins them must not go on."""
    plan = roster.plan
    if not plan.steps or not plan.ends_script:
        yield
        return
    from multiprocessing.process import BaseProcess

    original = BaseProcess.join

    @wraps(original)
    def join(process: BaseProcess, timeout: float | None = None) -> None:
        original(process, timeout)
        for job in jobs.read(roster) if process.exitcode == 0 else ():
            if job.had_enough and any(
                entry.pid == process.pid and entry.is_on_this_host for entry in job.ranks.values()
            ):
                raise launch.Enough(0)

    BaseProcess.join = join  # type: ignore[assignment, method-assign]
    try:
        yield
    finally:
        BaseProcess.join = original  # type: ignore[method-assign]


def started() -> None:
    """Called as a new interpreter starts."""
    roster = Roster.inherited()
    if roster is None:
        return
    _follow_forks()
    stack = ExitStack()
    if roster.plan.seeded:
        member.seed_python()
        stack.enter_context(launch.once_torch_is_imported(member.seed_torch))
    # A child of multiprocessing first imports the script again. That is not yet its work as a rank.
    if any(word.startswith("from multiprocessing.") for word in sys.orig_argv[:12]):
        _follow_multiprocessing()
        atexit.register(stack.close)
        return
    process = _Descendant(roster, alone=member.TRACING_ABOVE not in os.environ)
    leave = sys.exit
    exits: list[SystemExit] = []

    def exit(status: Any = None) -> NoReturn:
        """Nothing else tells an exit handler the status. A rank that fails must not wait for the others."""
        if threading.current_thread() is threading.main_thread() and process.is_tracing:
            exits[:] = [SystemExit(status)]
        leave(status)

    def at_exit() -> None:
        uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        process.end(uncaught or next(iter(exits), None))
        stack.close()

    sys.exit = exit
    atexit.register(at_exit)


class _Descendant:
    def __init__(self, roster: Roster, *, alone: bool) -> None:
        self._roster, self._installed = roster, ExitStack()
        self._member = Member(roster, self._installed, alone=alone, when_tracing=self._guard)
        self._installed.enter_context(launch.once_torch_is_imported(self._watch))

    @property
    def is_tracing(self) -> bool:
        return self._member.entry.traced

    def _watch(self) -> None:
        if self._member.is_here:
            self._member.watch()
            self._installed.enter_context(ending_with_the_ranks(self._roster))

    def _guard(self) -> None:
        """Only now: a process that has no trace to save must die as promptly as it would have."""
        self._installed.enter_context(
            signals.saving_before_death(self._member.end, self._roster.plan.timeout)
        )
        self._installed.enter_context(launch.before_hard_exit(self._exiting))
        self._installed.enter_context(launch.before_exec(lambda: self._member.end(None)))

    def _exiting(self, status: int) -> int:
        self._member.end(SystemExit(status) if status else None)
        return status

    def end(self, error: BaseException | None) -> None:
        if not self._member.is_here:
            return
        if isinstance(error, SystemExit):
            # `torch.multiprocessing.spawn` turns a rank's exception into an exit status.
            error = (error.__context__ or error) if error.code else None
        with self._installed:
            self._member.end(error)


@cache
def _follow_forks() -> None:
    def forked() -> None:
        if FOLDER in os.environ and "multiprocessing.process" in sys.modules:
            _follow_multiprocessing()

    os.register_at_fork(after_in_child=forked)


@cache
def _follow_multiprocessing() -> None:
    """Whatever its start method and its class, a child does all of its work inside `_bootstrap`."""
    from multiprocessing.process import BaseProcess

    original = BaseProcess._bootstrap  # type: ignore[attr-defined]

    def bootstrap(process: Any, *args: Any, **kwargs: Any) -> Any:
        if roster := Roster.inherited():
            process.run = _following(process.run, roster, alone=_is_a_rank(process, roster))
        return original(process, *args, **kwargs)

    BaseProcess._bootstrap = bootstrap  # type: ignore[attr-defined]


def _is_a_rank(process: Any, roster: Roster) -> bool:
    """Whether it is one even without a process group. The workers of loaders and pools are daemons."""
    if getattr(getattr(process, "_target", None), "__module__", "") == "torch.multiprocessing.spawn":
        return True
    return roster.plan.from_launch and not process.daemon


def _following(run: Callable[[], None], roster: Roster, *, alone: bool) -> Callable[[], None]:
    def followed_run() -> None:
        process = _Descendant(roster, alone=alone)
        try:
            run()
        except BaseException as error:
            process.end(error)
            raise
        process.end(None)

    return followed_run

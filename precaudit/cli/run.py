"""`precaudit run`. Until the script has imported torch, nothing here imports torch or NumPy."""

import os
import shutil
import sys
import threading
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack, redirect_stderr
from functools import partial

from precaudit.cli.console import Status, say
from precaudit.errors import PrecauditError, UsageError
from precaudit.experiments import processes
from precaudit.experiments.script import commands, descendants, launch, member, signals, watchdog
from precaudit.experiments.script.output import launched_as
from precaudit.experiments.script.plan import TIMEOUT, Plan
from precaudit.experiments.script.roster import Roster
from precaudit.records import outputs
from precaudit.records.reproducer import requests
from precaudit.records.schedule import Schedule

_AFTER_A_FAILURE = 3
"""Seconds for ranks to end by themselves once the script has failed. Most are waiting for it."""


def _plan(options: Namespace) -> Plan:
    requests.options(options.keep_inputs, options.keep_mb)  # which raises for a bad one
    if options.guard and options.from_launch:
        raise UsageError("--guard watches a model's calls, so it cannot be used with --from-launch")
    if options.start is not None or options.every is not None:
        Schedule.of(options.start, options.steps, options.every)  # likewise
    is_cut_short = bool(options.steps) and not options.every
    task, tasks = launched_as()
    return Plan(
        steps=options.steps,
        ends_script=not options.every_run,
        mode=options.precision,
        from_launch=options.from_launch,
        timeout=options.timeout or TIMEOUT,
        may_end_ranks=is_cut_short or options.for_diff or options.timeout is not None,
        session={name: getattr(options, name) for name in ("exhaustive", "own_only", "steer", "unquantised")},
        keep_inputs=options.keep_inputs,
        keep_mb=options.keep_mb,
        seeded=options.for_diff,
        keeps_start=bool(options.save_start),
        originals=options.originals,
        tables=options.tables,
        start=options.start,
        every=options.every,
        guarded=options.guard,
        path=str(outputs.anchored(options.output)),  # the script may change directory
        folder=options.folder,
        task=task,
        tasks=tasks,
    )


def _script(options: Namespace) -> Callable[[], object]:
    """Check that there is something to run, and return what runs it."""
    target, arguments = options.target, options.arguments
    if program := None if options.module else commands.find(target):
        if options.ranks:
            raise UsageError(commands.own_ranks(target))
        return partial(commands.run, [program, *arguments])
    here = launch.launcher(target, arguments, module=options.module)
    if not options.ranks:
        return here
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise UsageError("torchrun has already started the ranks; leave out --ranks")
    return lambda: commands.run(commands.on_ranks(options.ranks, target, arguments, module=options.module))


class _Run:
    def __init__(self, options: Namespace, installed: ExitStack) -> None:
        self.options, self.installed = options, installed
        self.plan, self.script = _plan(options), _script(options)
        self.output = self.plan.output()
        self.output.check(options.output)
        self.roster = Roster.create(self.plan, options.scratch)
        self.member = member.Member(self.roster, installed, alone=True)
        self.watchdog = watchdog.Watchdog(
            self.roster, self._given_up, self._orphaned if options.scratch else None
        )
        self._errors, self._leave = sys.stderr, os._exit
        self._concluding = threading.RLock()
        self._status: Status | None = None

    def follow(self) -> None:
        if self.options.for_diff:
            member.seed_torch()
        if self.member.is_here:
            self.member.watch()
            self.installed.enter_context(descendants.ending_with_the_ranks(self.roster))

    def end(self, status: int, error: BaseException | None) -> int:
        """The script's own code has ended. One that failed keeps its own status."""
        self.watchdog.script_ended()
        if self.watchdog.interrupted:
            status, error = (Status.UNDETERMINED, error) if self.watchdog.reason else (0, None)
        error = (error or SystemExit(status)) if status else None
        self.member.end(error)
        try:
            if self.options.is_program and not self._has_every_trace():
                launch.wait_as_python_does()
            self._wait_for_ranks(_AFTER_A_FAILURE if status else self.plan.timeout)
        finally:
            ours = self._conclude(error)
        return status or ours

    def exit_at_once(self, status: int) -> int:
        """For `os._exit`, which waits for no thread and no child."""
        ours = self.end_abruptly(SystemExit(status) if status else None)
        return status or ours

    def end_before_exec(self) -> None:
        if self._status is None:  # `execvp` comes here for each folder that it tries
            say("the script replaces itself with another program, which is not traced.")
            self.end_abruptly(None)

    def end_abruptly(self, error: BaseException | None) -> Status:
        """From any thread, wherever the script stands. The process is about to die."""
        self.member.end(error)
        self._wait_for_ranks(_AFTER_A_FAILURE)
        return self._conclude(error)

    def _has_every_trace(self) -> bool:
        """Otherwise the script's threads and exit handlers may yet start ranks, or let them end."""
        return self.member.entry.saved and watchdog.wait_for_ranks(self.roster, 0)

    def _wait_for_ranks(self, seconds: float) -> None:
        if not watchdog.wait_for_ranks(self.roster, seconds) and self.plan.may_end_ranks:
            watchdog.stop_ranks(self.roster)

    def _given_up(self) -> None:
        """The script goes on although the watchdog has interrupted it."""
        error = SystemExit(Status.UNDETERMINED) if self.watchdog.reason else None
        self._leave(self.end_abruptly(error))

    def _orphaned(self) -> None:
        """`diff` was killed, so nobody wants these traces, and nobody else will remove its files."""
        processes.end(processes.descendants(os.getpid()), grace=_AFTER_A_FAILURE)
        shutil.rmtree(self.options.scratch, ignore_errors=True)
        self._leave(Status.UNDETERMINED)

    def _conclude(self, error: BaseException | None) -> Status:
        from precaudit.cli.delivery import Delivery

        with signals.taking(self._concluding), redirect_stderr(self._errors):
            if self._status is None:
                self._status = Status.USAGE
                self.roster.close()
                delivery = Delivery(self.options, self.output, self.member)
                try:
                    self._status = delivery.conclude(error, self.watchdog.reason)
                except PrecauditError as failure:
                    say(f"error: {failure}")
                finally:
                    self.roster.remove(keep_traces=delivery.holds_the_only_copy)
            return self._status


def main(options: Namespace) -> int:
    error: BaseException | None = None
    with ExitStack() as installed:
        run = _Run(options, installed)
        if options.for_diff:
            member.seed_python()
        installed.enter_context(descendants.followed(run.roster))
        installed.enter_context(signals.saving_before_death(run.end_abruptly, run.plan.timeout))
        installed.enter_context(launch.before_hard_exit(run.exit_at_once))
        installed.enter_context(launch.before_exec(run.end_before_exec))
        installed.enter_context(run.watchdog.watching())
        try:
            with launch.once_torch_is_imported(run.follow):
                run.script()
        except BaseException as raised:
            error = raised
        status = launch.exit_status(error)
        if run.member.is_here:
            status = run.end(status, error)
    if isinstance(error, KeyboardInterrupt):
        raise error
    return status

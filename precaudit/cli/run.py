"""`precaudit run`. Until the script has imported torch, nothing here imports torch or NumPy."""

import os
import shlex
import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from precaudit.cli.console import Status, say
from precaudit.cli.output import RUNS, Output, other_run
from precaudit.errors import PrecauditError, UsageError
from precaudit.experiments.script import commands, descendants, jobs, launch, member, watchdog
from precaudit.experiments.script.jobs import Job
from precaudit.experiments.script.plan import Plan
from precaudit.experiments.script.roster import Roster
from precaudit.records.reproducer import requests
from precaudit.records.schedule import Schedule

if TYPE_CHECKING:
    from precaudit.records.trace import TraceRecord

_AFTER_A_FAILURE = 3
"""Seconds for ranks to end by themselves once the script has failed. Most are waiting for it."""
_NOTHING = (
    "nothing was traced: neither the script nor a rank of it called a torch.nn.Module with parameters in its "
    "main thread. For a script without a model, add --from-launch. Ranks are followed if this same Python "
    "runs them, on this machine; start others as torchrun -m precaudit run ..."
)


def _plan(options: Namespace) -> Plan:
    requests.options(options.keep_inputs, options.keep_mb)  # which raises for a bad one
    if options.guard and options.from_launch:
        raise UsageError("--guard watches a model's calls, so it cannot be used with --from-launch")
    if options.start is not None or options.every is not None:
        Schedule.of(options.start, options.steps, options.every)  # likewise
    return Plan(
        steps=options.steps,
        ends_script=not options.every_run,
        mode=options.precision,
        from_launch=options.from_launch,
        timeout=options.timeout,
        session={name: getattr(options, name) for name in ("exhaustive", "own_only", "unquantised")},
        keep_inputs=options.keep_inputs,
        keep_mb=options.keep_mb,
        seeded=options.for_diff,
        keeps_start=bool(options.save_start),
        originals=options.originals,
        tables=options.tables,
        start=options.start,
        every=options.every,
        guarded=options.guard,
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
        plan, self.script = _plan(options), _script(options)
        self.output = Output(options.output, options.folder)
        self.roster = Roster(tempfile.mkdtemp(prefix="precaudit-"))
        self.roster.write_plan(replace(plan, output=str(self.output.path), folder=self.output.folder))
        self.member = member.Member(self.roster, installed, alone=True)
        leave = os._exit
        self.watchdog = watchdog.Watchdog(self.roster, lambda: leave(self._given_up()))
        self.streams = sys.stdout, sys.stderr

    def follow(self) -> None:
        if self.options.for_diff:
            member.seed_torch()
        if self.member.is_here:
            self.member.watch()
            self.installed.enter_context(descendants.ending_with_the_ranks(self.roster))

    def end(self, status: int, error: BaseException | None = None) -> int:
        """Save the traces and say so. A script that failed keeps its own status."""
        if self.watchdog.interrupted:
            status, error = (Status.UNDETERMINED, error) if self.watchdog.reason else (0, None)
        error = (error or SystemExit(status)) if status else None
        try:
            self.member.end(error)
            if not watchdog.wait_for_ranks(self.roster, _AFTER_A_FAILURE if status else self.options.timeout):
                watchdog.stop_ranks(self.roster)
            sys.stdout, sys.stderr = self.streams
            with launch.termination_ignored():
                ours = self._conclude(error)
        except PrecauditError as failure:
            say(f"error: {failure}")
            ours = Status.USAGE
        finally:
            self._clean_up()
        return status or ours

    def _given_up(self) -> int:
        """The script ignores SIGTERM. Its own trace belongs to its thread, but the ranks' can be kept."""
        try:
            return self._conclude(launch.Terminated() if self.watchdog.reason else None)
        finally:
            self._clean_up()

    def _clean_up(self) -> None:
        self.roster.close()
        shutil.rmtree(self.roster.folder, ignore_errors=True)

    def _conclude(self, error: BaseException | None) -> Status:
        every = jobs.read(self.roster)
        if unsaved := next((e.unsaved for job in every for e in job.ranks.values() if e.unsaved), None):
            raise UsageError(unsaved)
        # A job whose ranks all died has no trace, and must not be passed over for a lesser one that has.
        runs = [job for job in every if job.saved or (job.failure() and not job.is_ours_alone)]
        main = jobs.main_one(runs)
        if main is None and self.options.guard and any(e.traced for job in every for e in job.ranks.values()):
            return Status.CLEAN  # no incident, as the guard has said
        if main is None:
            return self._nothing_traced(error)
        self.output.receive(self.roster, runs, main)
        if self.options.save_start:
            self._hand_over_starts(main)
        record = self._first_record(main)
        if record is not None and not self.options.quiet:
            from precaudit.report.terminal import show
            from precaudit.report.trace import render_trace

            show(["", *render_trace(record), ""], sys.stderr)
        problem = self.watchdog.reason or main.problem()
        if problem:
            say(f"error: {problem}")
        for job in runs:
            if job is not main and job.problem():
                say(f"in another of the script's runs, {job.problem()}")
        if self.options.keep_inputs and 0 in main.ranks and not any(e.kept_inputs for e in main.saved):
            say("--keep-inputs matches no op that this run audited, so no inputs were kept.")
        if record is not None and not self.options.for_diff:
            self._say_what_was_saved(record, runs, main, whole=error is None and not problem)
        if self.options.for_diff and not self.options.every_run and len(runs) > 1:
            say(f"the script made {len(runs)} runs; the one on {main} is compared.")
        elif self.options.every_run:
            (self.output.path / RUNS).write_text("".join(self._listing(runs, main)))
            problem = problem or next(filter(None, (job.problem() for job in runs)), None)
        return Status.UNDETERMINED if problem or not main.saved else Status.CLEAN

    def _listing(self, runs: list[Job], main: Job) -> list[str]:
        return [f"{'.' if job is main else other_run(number)} {job}\n" for number, job in enumerate(runs, 1)]

    def _nothing_traced(self, error: BaseException | None) -> Status:
        from precaudit.records.file import save
        from precaudit.records.trace import Step, TraceRecord

        output = self.output
        if error is not None and output.path.is_file():
            say(f"nothing was traced before the script ended, so {output.written} is as it was.")
            return Status.UNDETERMINED
        ended = type(error).__name__ if error else None
        empty = TraceRecord(steps=[Step(0, 0.0, None)], rank=output.rank, world_size=output.size, error=ended)
        output.prepare(output.size)
        save(empty, output.file(output.rank))  # or else an older trace would pass for this run's
        say("nothing was traced before the script ended." if error or self.options.from_launch else _NOTHING)
        return Status.UNDETERMINED

    def _hand_over_starts(self, main: Job) -> None:
        folder = Path(self.options.save_start)
        folder.mkdir(exist_ok=True)
        for entry in main.saved:
            shutil.move(self.roster.start_of(entry), folder / f"{entry.rank:07}.pt")

    def _first_record(self, main: Job) -> "TraceRecord | None":
        """Rank 0's. Under a launcher of precaudit itself, only that rank's process speaks."""
        first = main.ranks.get(0)
        if first is None or not first.saved or self.options.for_diff:
            return None
        if first.pid == os.getpid():
            return self.member.record
        from precaudit.records.loading import load

        return load(self.roster.trace_of(first))

    def _say_what_was_saved(self, record: "TraceRecord", runs: list[Job], main: Job, *, whole: bool) -> None:
        from precaudit.report.text import count

        if record.windows or not record.steps[0].traced:
            if main.ranks[0].enough:
                say("ended the script, as --steps asks.")
        elif main.ranks[0].enough:
            say(f"ended the script after {count(self.options.steps, 'step')}, as --steps asks.")
        elif self.options.steps:
            updates = count(sum(step.updated or step.skipped for step in record.steps), "optimizer step")
            say(f"the script ended by itself after {updates}.")
        path = shlex.quote(self.output.written)
        what = (
            "the trace" if main.size == 1 or main.is_ours_alone else f"the traces of {len(main.saved)} ranks"
        )
        say(f"saved {what}{' so far' * (not whole)} to {path}. Next: precaudit report {path} -o report.html")
        for number, job in enumerate(runs, 1):
            if job is not main and job.saved:
                other = shlex.quote(self.output.place_of(number))
                say(f"the script also ran a model on {job}. Next: precaudit compare {other} {path}")


def main(options: Namespace) -> int:
    error: BaseException | None = None
    with ExitStack() as installed:
        run = _Run(options, installed)
        if options.for_diff:
            member.seed_python()
        try:
            with (
                descendants.followed(run.roster),
                launch.signals_raise(),
                launch.before_hard_exit(run.end),
                launch.once_torch_is_imported(run.follow),
                run.watchdog.watching(),
            ):
                run.script()
        except BaseException as raised:
            error = raised
        status = launch.exit_status(error)
        return run.end(status, error) if run.member.is_here else status

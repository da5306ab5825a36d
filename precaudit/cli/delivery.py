"""The end of `precaudit run`: its processes' traces go to `OUT`, and it says what became of them."""

import os
import shlex
import shutil
import sys
import time
from argparse import Namespace
from pathlib import Path

from precaudit.cli.console import Status, say
from precaudit.errors import TraceFileError
from precaudit.experiments.script import jobs
from precaudit.experiments.script.jobs import Job
from precaudit.experiments.script.member import Member
from precaudit.experiments.script.output import RUNS, Output, other_run, rank_file
from precaudit.experiments.script.roster import Entry
from precaudit.records import outputs
from precaudit.records.destination import Progress
from precaudit.records.trace import Step, TraceRecord
from precaudit.report.terminal import contained, show
from precaudit.report.text import count
from precaudit.report.trace import render_trace

_OTHER_TASKS = 3
"""Seconds in which a launcher's other tasks replace their earlier traces, if they have new ones."""
_NOTHING = (
    "nothing was traced: neither the script nor a rank of it called a torch.nn.Module with parameters in its "
    "main thread, or trained one in another. For a script without a model, add --from-launch. Ranks are "
    "followed if this same Python runs them, on this machine; start others as torchrun -m precaudit run ..."
)


class Delivery:
    def __init__(self, options: Namespace, output: Output, member: Member) -> None:
        self.options, self.output, self.member, self.roster = options, output, member, member.roster
        self.holds_the_only_copy = False
        """A trace could not be written to `OUT`, so the roster's folder must stay."""

    def conclude(self, error: BaseException | None, ended_because: str | None) -> Status:
        """`error` ended the script. `ended_because` is why the watchdog did that, if it did."""
        every = jobs.read(self.roster)
        # A job whose ranks all died has no trace, and must not be passed over for a lesser one that has.
        runs = [job for job in every if job.saved or (job.failure() and not job.is_ours_alone)]
        main = jobs.main_one(runs)
        if main is not None:
            self._deliver(runs, main)
        entries = [entry for job in every for entry in job.ranks.values()]
        if unsaved := next((entry.unsaved for entry in entries if entry.unsaved), None):
            raise TraceFileError(unsaved)
        if running := [entry for job in every for entry in job.running]:
            pids = ", ".join(str(entry.pid) for entry in running)
            say(f"the script left traced processes running ({pids}). Each saves its trace when it ends.")
            return Status.UNDETERMINED
        if main is not None:
            return self._report(runs, main, error, ended_because or main.problem())
        if self.options.guard and any(entry.traced for entry in entries):
            return Status.CLEAN  # no incident, as the guard has said
        return self._nothing_traced(error)

    def _deliver(self, runs: list[Job], main: Job) -> None:
        if len(runs) > 1:
            self.output.make_folder()
        failures: list[tuple[Entry, Path, OSError]] = []
        for number, job in enumerate(runs, 1):
            for entry in job.saved:
                file = self.output.file(entry.rank, entry.size)
                if job is not main:
                    file = self.output.path / other_run(number) / rank_file(entry.rank)
                try:
                    self._move_in(entry, file)
                except OSError as error:
                    failures.append((entry, file, error))
        if failures:
            raise TraceFileError(self._keep_copies(failures))
        try:
            self._retire_earlier(main)
        except OSError as error:
            said = f"cannot move an earlier trace out of {self.options.output}: {outputs.reason(error)}"
            raise TraceFileError(said) from error

    def _move_in(self, entry: Entry, file: Path) -> None:
        if not entry.staged:  # the process has written it to `OUT` itself
            return
        place = self.output.destination(file).copy(self.roster.trace_of(entry), Progress(entry.progress))
        entry.place = str(place)
        if place != file:
            say(f"no window was finished, so the earlier trace stays. This one is in {place}")

    def _keep_copies(self, failures: list[tuple[Entry, Path, OSError]]) -> str:
        said = f"cannot save the trace to {self.options.output}: {outputs.reason(failures[0][2])}"
        for entry, file, _ in failures:
            if (staged := self.roster.trace_of(entry)).is_file():
                self.holds_the_only_copy = True
                is_main = self.output.rank_of(file) is not None
                name = rank_file(entry.rank) if is_main else f"{file.parent.name}-rank{entry.rank}"
                staged.rename(self.roster.folder / name)
        return f"{said}. It is kept in {self.roster.folder}" if self.holds_the_only_copy else said

    def _retire_earlier(self, main: Job) -> None:
        """Once a new trace is in `OUT`, none of an earlier command may pass for a part of the same run."""
        output = self.output
        if not output.fresh():
            return
        if main.size > 1 and main.absent:
            deadline = time.monotonic() + _OTHER_TASKS
            while time.monotonic() < deadline and {*map(output.rank_of, output.earlier())} & {*main.absent}:
                time.sleep(0.05)
        is_whole = not main.problem() and all(
            entry.progress == Progress.TRACED and not entry.error for entry in main.ranks.values()
        )
        surplus, unreplaced = [], []
        for file in output.earlier():
            rank = output.rank_of(file)
            if rank is None or rank >= max(main.size, output.tasks):
                surplus.append(file)
            elif rank < main.size > 1:  # and not that of a task which has nothing to do with this one
                unreplaced.append(file)
        places = output.retire(surplus, keep=not is_whole) + output.retire(unreplaced, keep=True)
        if places:
            say(f"moved {count(len(places), 'trace')} of an earlier run to {places[0].parent}.")

    def _nothing_traced(self, error: BaseException | None) -> Status:
        output, written = self.output, self.options.output
        if output.fresh() and output.tasks == 1:  # its ranks had no temporary folder in which to say so
            say(f"the script's processes saved their traces to {written}; how they ended is not known.")
            return Status.CLEAN
        file = output.file(0, 1)
        if error is not None and (output.earlier() or output.fresh()):
            say(f"nothing was traced before the script ended, so {written} is as it was.")
            return Status.UNDETERMINED
        ended = type(error).__name__ if error else None
        empty = TraceRecord(
            steps=[Step(0, 0.0, None)], rank=output.task, world_size=output.tasks, error=ended
        )
        if output.tasks == 1:  # or else an earlier trace would pass for this run's
            output.retire([earlier for earlier in output.earlier() if earlier != file], keep=True)
        output.destination(file).save(empty, Progress.NOTHING)
        say("nothing was traced before the script ended." if error or self.options.from_launch else _NOTHING)
        return Status.UNDETERMINED

    def _report(self, runs: list[Job], main: Job, error: BaseException | None, problem: str | None) -> Status:
        options = self.options
        if options.save_start:
            self._hand_over_starts(main)
        record = self._first_record(main)
        if record is not None and not options.quiet:
            with contained("print the report"):
                show(["", *render_trace(record), ""], sys.stderr)
        if problem:
            say(f"error: {problem}")
        for job in runs:
            if job is not main and job.problem():
                say(f"in another of the script's runs, {job.problem()}")
        if options.keep_inputs and 0 in main.ranks and not any(entry.kept_inputs for entry in main.saved):
            say("--keep-inputs matches no op that this run audited, so no inputs were kept.")
        if record is not None:
            self._say_what_was_saved(record, runs, main, whole=error is None and not problem)
        if options.for_diff and not options.every_run and len(runs) > 1:
            say(f"the script made {len(runs)} runs; the one on {main} is compared.")
        elif options.every_run:
            lines = [f"{'.' if job is main else other_run(i)} {job}\n" for i, job in enumerate(runs, 1)]
            (self.output.path / RUNS).write_text("".join(lines))
            problem = problem or next(filter(None, (job.problem() for job in runs)), None)
        is_empty = all(entry.progress == Progress.NOTHING for entry in main.saved)
        return Status.UNDETERMINED if problem or is_empty else Status.CLEAN

    def _hand_over_starts(self, main: Job) -> None:
        folder = Path(self.options.save_start)
        folder.mkdir(exist_ok=True)
        for entry in main.saved:
            if entry.staged:
                shutil.move(self.roster.start_of(entry), folder / f"{entry.rank:07}.pt")

    def _first_record(self, main: Job) -> TraceRecord | None:
        """Rank 0's. Under a launcher of precaudit itself, only that rank's process speaks."""
        first = main.ranks.get(0)
        if first is None or not first.saved or self.options.for_diff:
            return None
        if first.is_this_process:
            return self.member.record
        from precaudit.records.loading import load

        return load(first.place)

    def _say_what_was_saved(self, record: TraceRecord, runs: list[Job], main: Job, *, whole: bool) -> None:
        options, first = self.options, main.ranks[0]
        ended = "the trace" if first.runs_on else "the script"
        if record.windows or not record.steps[0].traced:
            if first.enough:
                say(f"ended {ended}, as --steps asks.")
        elif first.enough:
            say(f"ended {ended} after {count(options.steps, 'step')}, as --steps asks.")
        elif options.steps:
            updates = count(sum(step.updated or step.skipped for step in record.steps), "optimizer step")
            say(f"the script ended by itself after {updates}.")
        if Path(first.place) != self.output.file(0, main.size):  # it is beside an earlier trace, as was said
            return
        path = shlex.quote(options.output)
        is_one = main.size == 1 or main.is_ours_alone
        what = "the trace" if is_one else f"the traces of {len(main.saved)} ranks"
        extent = "" if whole else " so far"
        say(f"saved {what}{extent} to {path}. Next: precaudit report {path} -o report.html")
        for number, job in enumerate(runs, 1):
            if job is not main and job.saved:
                other = shlex.quote(os.path.join(options.output, other_run(number)))
                say(f"the script also ran a model on {job}. Next: precaudit compare {other} {path}")

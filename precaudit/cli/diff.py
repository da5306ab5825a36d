"""`precaudit diff`: trace two scripts, each in a process of its own, or two runs of one, and compare them.

`random`, torch and NumPy's global generator start from seed 0, and `PYTHONHASHSEED` is 0 unless it is set.
The report names each side by its script and the names of its options, never by their values. For reruns, each
rank's starting weights and up to 256 MB of its data stay in a temporary folder until the command ends.

With one script, a run is its own process or the ranks of one process group, and the earlier one is a.
`--steps` then ends only the traces, and nothing is rerun.
"""

import os
import shlex
import subprocess
import tempfile
import time
from argparse import Namespace
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from precaudit.api.compare import load
from precaudit.capture.reference.originals import Originals
from precaudit.cli import arguments, reproducer, side
from precaudit.cli.compare import conclude
from precaudit.cli.console import Status, say
from precaudit.errors import UsageError
from precaudit.experiments import processes, reruns
from precaudit.experiments.script.member import SEEDED_BY_DIFF
from precaudit.experiments.script.output import RUNS, Output
from precaudit.records import outputs
from precaudit.records.destination import Progress
from precaudit.records.reproducer import requests
from precaudit.report import files

_GRACE = 10
"""Seconds in which a script may end by itself when `diff` is ended."""


def main(options: Namespace) -> Status:
    if options.output is not None:
        files.check(options.output)
    reproducer.check(options)
    if options.reproducer and not (options.keep_mb or options.keep_inputs):
        options.keep_mb = requests.USUAL_MB  # to ask for a reproducer is to ask for its inputs
    with ExitStack() as stack, processes.cleaning_up_before_death(stack.close):
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="precaudit-"))
        sides = _Sides(options, Path(scratch))
        stack.callback(sides.end_script)
        result = reruns.settle(sides.trace_of_one_script if options.b is None else sides.trace, sides.say)
        environment = result.environment
        if options.b is not None:
            listed = {name for name, _, _ in environment}
            environment += tuple(row for row in side.differing_packages(*sides.sides) if row[0] not in listed)
        result = replace(result, warnings=(*result.warnings, *sides.unseeded()), environment=environment)
    if options.keep:
        say(f"kept the traces. Next: precaudit report {shlex.quote(str(sides.traces[1]))}")
    return conclude(result, options, sides.titles)


class _Sides:
    def __init__(self, options: Namespace, scratch: Path) -> None:
        typed = [text for text in (options.a, options.b) if text is not None]
        self._running: subprocess.Popen[bytes] | None = None
        self.quiet, self.scratch = options.quiet, scratch
        self.traces = [Path(options.keep or scratch) / f"{label}.precaudit" for label in "ab"]
        self.starts = [scratch / f"start-of-{label}" for label in "ab"]
        self.shared = [
            "run",
            "--quiet",
            "--for-diff",
            f"--scratch={scratch}",
            *arguments.tracing_words(options),
        ]
        self.sides = [side.parse(label, text, self.shared) for label, text in zip("AB", typed, strict=False)]
        self.titles = [each.title for each in self.sides]

    def say(self, message: str) -> None:
        if not self.quiet:
            say(message)

    def trace(self, index: int, plan: reruns.Plan) -> reruns.Traced:
        label, start, path = "ab"[index], self.starts[index], self._path(index, plan)
        ours = [f"--output={path}", *_switches(plan)]
        if not start.exists():
            self.say(f"tracing {label} ({index + 1} of 2): {self.titles[index]}")
            ours.append(f"--save-start={start}")
        if plan.from_other:
            ours += [f"--originals={self.starts[1 - index]}", *["--tables"] * (index == 1)]
        self._run(index, label, ours)
        return reruns.Traced(path, Originals.of_ranks(start))

    def trace_of_one_script(self, index: int, plan: reruns.Plan) -> reruns.Traced:
        """The earlier of its two runs is a. One start of the script traces both."""
        output = Output(self._path(index, plan).absolute())
        output.check(str(output.path))
        found = self.scratch / "".join(["runs", *_switches(plan)])
        if not found.exists():
            first = len(self.titles) == 1
            if first:
                self.say(f"tracing the runs of {self.titles[0]}")
            self._run(0, "the script", [f"--output={found}{os.sep}", "--every-run", *_switches(plan)])
            if first:
                places = [where for _, where in _two_runs(found)]
                self.titles = [f"{self.titles[0]}, on {where}" for where in places]
                for label, where in zip("ab", places, strict=True):
                    self.say(f"{label} is the run on {where}.")
        _copy_run(Output(found / _two_runs(found)[index][0]), output)
        return reruns.Traced(output.path, Originals())

    def _path(self, index: int, plan: reruns.Plan) -> Path:
        path = self.traces[index]
        return path.with_stem(f"{path.stem}-steered") if plan.steer else path

    def _run(self, index: int, label: str, ours: list[str]) -> None:
        typed = self.sides[index]
        command = [*typed.python, "-m", "precaudit", *self.shared, *ours, *typed.words]
        began = time.monotonic()
        # The scripts print to standard error, so that standard output holds the report alone.
        printed = subprocess.DEVNULL if self.quiet else 2
        self._running = subprocess.Popen(command, stdout=printed, env=typed.environment)
        status = self._running.wait()
        if status:
            how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            raise UsageError(f"{label} ({self.titles[index]}) {how}, so there is nothing to compare")
        self.say(f"traced {label} in {time.monotonic() - began:.0f} s.")

    def end_script(self) -> None:
        if self._running is not None and self._running.poll() is None:
            processes.end(processes.family(self._running.pid), _GRACE)

    def unseeded(self) -> list[str]:
        """One seed for all ranks hides a bug that the script has when it runs by itself."""
        said = []
        for label, path in zip("ab", self.traces, strict=True):
            first = load(_first_rank(path)).record if path.is_dir() else None
            if first is not None and SEEDED_BY_DIFF in first.environment:
                said.append(
                    f"Run {label} sets no seed in its ranks, so diff gave each seed 0. Without diff they "
                    "draw other numbers each, and what that does was not checked."
                )
        return said


def _copy_run(source: Output, target: Output) -> None:
    ranks = {rank: file for file in source.earlier() if (rank := source.rank_of(file)) is not None}
    try:
        for rank, file in ranks.items():
            target.destination(target.file(rank, len(ranks))).copy(file, Progress.TRACED)
        target.retire(target.earlier(), keep=False)
    except OSError as error:
        raise UsageError(f"cannot write to {target.path}: {outputs.reason(error)}") from error


def _switches(plan: reruns.Plan) -> list[str]:
    return [f"--{name}" for name, on in plan.switches.items() if on]


def _two_runs(folder: Path) -> list[list[str]]:
    """For each run of a script, its folder and where it ran."""
    runs = [line.split(" ", 1) for line in (folder / RUNS).read_text().splitlines()]
    if len(runs) != 2:
        raise UsageError(_not_two([where for _, where in runs]))
    return runs


def _first_rank(path: Path) -> Path:
    return min(path.glob("rank*.precaudit")) if path.is_dir() else path


def _not_two(runs: list[str]) -> str:
    if len(runs) > 2:
        return (
            f"the script made {len(runs)} runs, on {'; '.join(runs)}. "
            "`precaudit run -o OUT` keeps them all, and `precaudit compare` takes any two"
        )
    return (
        f"the script made one run, on {runs[0]}, so there is nothing to compare it with; give a second "
        "script. Two models in one process are one run: precaudit.check_models compares those"
    )

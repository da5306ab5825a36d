"""Following a script with windows, a guard, or both, instead of one trace from its first step."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import nn

from precaudit.api.guard import Guard
from precaudit.api.windows import Windows
from precaudit.capture import ending
from precaudit.errors import TraceFileError
from precaudit.experiments.script import signals
from precaudit.experiments.script.follower import Follower
from precaudit.experiments.script.output import Output
from precaudit.records.destination import Progress
from precaudit.records.schedule import Schedule
from precaudit.records.trace import TraceRecord
from precaudit.report import terminal


class LongRunFollower(Follower):
    def __init__(
        self,
        *,
        schedule: Schedule | None,
        guarded: bool,
        output: Output,
        publish: Callable[[TraceRecord, Progress], object],
        **options: Any,
    ) -> None:
        """Each window goes to `publish` as soon as it ends, and each incident beside `output`."""
        super().__init__(**options)
        self._schedule, self._guarded, self._output, self._publish = schedule, guarded, output, publish
        self._windows: Windows | None = None
        self._guard: Guard | None = None
        self._entered = ExitStack()

    @property
    def _running(self) -> bool:
        return self._windows is not None or self._guard is not None

    def _start(self, model: nn.Module | None) -> None:
        if self._guarded and model is None:
            return
        if self._schedule is not None:
            self._windows = Windows(self._schedule, self.options, self._save_windows)
            self._windows.start(model)
        if self._guarded and model is not None:
            output = self._output
            home = (
                output.path / "incidents"
                if output.is_folder and not output.path.is_file()
                else output.path.parent
            )
            show = partial(terminal.show, stream=sys.__stderr__)  # standard output is the script's
            self._guard = self._entered.enter_context(Guard(model, home, show=show))
        self.began()
        if self._guarded and self._schedule is None:
            with terminal.contained("move an earlier incident out of the way"):
                self._retire_incidents()

    def _retire_incidents(self) -> None:
        """A run without an incident writes nothing, and an earlier one's must not pass for its result."""
        from precaudit.records.loading import load

        output = self._output
        in_group = dist.is_available() and dist.is_initialized()
        rank, size = (dist.get_rank(), dist.get_world_size()) if in_group else (output.task, output.tasks)
        for file in output.earlier():
            owner = output.rank_of(file) or 0
            if owner % size != rank:  # each file is one rank's business, even if there are fewer ranks now
                continue
            with suppress(TraceFileError):
                for place in output.retire([file] if load(file).incident else [], keep=True):
                    terminal.say(f"moved an earlier run's incident to {place}.")

    def _save_windows(self) -> None:
        if self._windows is not None and self._schedule is not None:
            with terminal.contained("save the windows"):
                record = self._windows.record()
                if record.ops:
                    self._publish(
                        record, Progress.of(record, failed=False, repeating=bool(self._schedule.every))
                    )

    def _stop_if_enough(self, at_model_call: bool) -> None:
        if at_model_call and self._is_done():
            self.enough = True
            self.finish(None)
        self._end_script_if_enough()

    def _is_done(self) -> bool:
        if self._windows is not None:  # with a guard, the rest of the run is wanted too
            return self._windows.is_over and not self._guarded
        return self._guard is not None and self.steps is not None and self._guard.step >= self.steps

    def _stop(self, error: BaseException | None) -> TraceRecord | None:
        windows, guard = self._windows, self._guard
        self._windows = self._guard = None
        if threading.get_ident() == self._thread:  # otherwise the process is about to die
            self._entered.close()
        if windows is None:
            return guard.incidents[0].record if guard and guard.incidents else None
        with ExitStack() as locks:
            locks.enter_context(signals.taking(windows.lock))
            if windows.session is not None and ending.is_abrupt(windows.session):
                locks.enter_context(signals.taking(windows.session.builder.lock))
            return windows.stop(error)

    def _forked(self) -> None:
        super()._forked()
        self._windows = self._guard = None

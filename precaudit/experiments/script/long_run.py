"""Following a script with windows, a guard, or both, instead of one trace from its first step."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rich.console import Console, Group
from torch import nn

from precaudit.api.guard import Guard
from precaudit.api.windows import Windows
from precaudit.errors import PrecauditError
from precaudit.experiments.script.follower import Enough, Follower
from precaudit.records.file import save as save_so_far
from precaudit.records.schedule import Schedule
from precaudit.records.trace import TraceRecord


class LongRunFollower(Follower):
    def __init__(
        self, *, schedule: Schedule | None, guarded: bool, output: Path, folder: bool, **options: Any
    ) -> None:
        """Each window goes to `output` as soon as it ends, and each incident beside it."""
        super().__init__(**options)
        self._schedule, self._guarded, self._output, self._folder = schedule, guarded, output, folder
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
            home = self._output / "incidents" if self._folder else self._output.parent
            self._guard = self._entered.enter_context(Guard(model, home, show=_show))
        self.began()

    def _save_windows(self) -> None:
        if self._windows is not None:
            record = self._windows.record()
            if self._folder or record.world_size > 1:
                if not self._output.is_file():
                    self._output.mkdir(exist_ok=True)
                    save_so_far(record, self._output / f"rank{record.rank}.precaudit")
            else:
                save_so_far(record, self._output)

    def _stop_if_enough(self, at_model_call: bool) -> None:
        if at_model_call and self._is_done():
            self.enough = True
            self.finish(None)
        if self.enough and self.ends_script:
            raise Enough(0)

    def _is_done(self) -> bool:
        if self._windows is not None:  # with a guard, the rest of the run is wanted too
            return self._windows.is_over and not self._guarded
        return self._guard is not None and self.steps is not None and self._guard.step >= self.steps

    def finish(self, error: BaseException | None) -> None:
        windows, guard, self._over = self._windows, self._guard, True
        self._windows = self._guard = None
        self._entered.close()
        record: TraceRecord | None = guard.incidents[0].record if guard and guard.incidents else None
        if windows is not None:
            try:
                record = windows.stop(error)
            except PrecauditError as fault:
                record, self.fault = windows.record(), fault
        if record is not None:
            self.keep(record)

    def _forked(self) -> None:
        super()._forked()
        self._windows = self._guard = None


def _show(parts: Any) -> None:
    """Standard output is the script's."""
    Console(file=sys.__stderr__, markup=False, emoji=False, highlight=False).print(Group(*parts))

"""Tracing a few stretches of a long run, with no dispatch mode in between.

Steps count from 0. One ends with an update by one of torch's optimizers, so a GAN's iteration counts twice,
and updates that are written by hand do not count. A window opens at the first call of a module in its first
step, and its shadows start from the weights of that moment. If ranks get out of step, as under DDP's
`join()`, they wait for the timeout, warn, and open no more windows.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from precaudit.diagnose.findings import findings
from precaudit.diagnose.findings.trends import window_of
from precaudit.errors import describe
from precaudit.records import windows
from precaudit.records.findings import Severity
from precaudit.records.ops import Phase, Site, Unaudited
from precaudit.records.schedule import Schedule
from precaudit.records.trace import Step, TraceRecord, Window
from precaudit.report import terminal

if TYPE_CHECKING:
    from torch import nn

    from precaudit.capture.session import Session

_TROUBLED = 4
"""Beyond the budget, so many windows with a new error keep their records."""


class Windows:
    """It keeps the figures of every window, and the records of the first ones and of the latest."""

    def __init__(self, schedule: Schedule, options: dict[str, Any], finished: Callable[[], None]) -> None:
        """`finished` is called after each window that ends before the run does."""
        from precaudit.capture.long_runs.clock import Clock

        self.schedule, self._options, self._finished = schedule, options, finished
        self.clock = Clock(self._begun)
        self.session: Session | None = None
        self.lock = threading.RLock()
        """Held while one window closes or the next opens."""
        self._model: nn.Module | None = None
        self._installed = ExitStack()
        self._start = self._nodes = self._troubled = 0
        self._given_up = False
        self._windows: list[Window] = []
        self._steps: list[Step] = []
        self._kept: list[TraceRecord] = []
        self._latest: TraceRecord | None = None
        """The last window, if only that keeps it."""
        self._errors: set[object] = set()
        self._unaudited: dict[object, Unaudited] = {}
        """Of the windows whose records have gone."""

    @property
    def is_over(self) -> bool:
        """Whether the only window has ended."""
        return self.schedule.every is None and bool(self._windows)

    def start(self, model: "nn.Module | None") -> None:
        self._model = model
        with ExitStack() as stack:
            self.clock.install(stack, model)
            self._advance(0)
            self._installed = stack.pop_all()

    def stop(self, error: BaseException | None) -> TraceRecord:
        with self._installed:
            self._close(error, self.clock.step + 1)
        self._model = None
        return self.record()

    def _begun(self, step: int) -> None:
        """This runs inside the user's call of the model, which no failure of a window may stop."""

        try:
            with self.lock:
                self._advance(step)
        except Exception as error:
            self._give_up(describe(error), step, 0)

    def _advance(self, step: int) -> None:
        from precaudit.capture.session import Session, beneath_users_modes

        length = self.schedule.steps
        if self.session is not None and length is not None and step >= self._start + length:
            self._close(None, step)
            self._finished()
        if self.schedule.opens(step) and not self._given_up:
            if step:  # both are about the weights before step 0
                self._options = self._options | {"originals": None, "kept": None}
            session = Session(**self._options)
            session.builder.follow(self._nodes)
            session.job.collectives.raising = False  # a window must not end a long run
            with beneath_users_modes(session.mode):
                session.start(self._model)
            self.session, self._start = session, step

    def _close(self, error: BaseException | None, stop: int) -> None:
        from precaudit.capture import ending

        session, self.session = self.session, None
        if session is None:
            return
        record = ending.end(session, error)
        self._nodes = session.builder.next_node
        # Without what the tracer has taken for the start of the next step, such as the drawing of its batch.
        record = replace(windows.between(record, 0, stop - self._start), error=record.error)
        self._add(windows.moved(record, self._start))
        if error is None and (fault := session.job.collectives.fault):
            # The ranks no longer count the same steps, so each further window would wait in vain.
            self._give_up(str(fault), stop, record.rank)

    def _give_up(self, fault: str, step: int, rank: int) -> None:
        self._given_up = True
        reason = f"no window is traced from step {step:,} on: {fault}"
        gap = Unaudited(Site("window", "", "", 0, Phase.FORWARD, step - 1, rank), reason)
        self._unaudited[gap.site.place, reason] = gap
        terminal.warn(reason)

    def _add(self, record: TraceRecord) -> None:
        from precaudit.capture.record.builder import MAX_NODES

        if (dropped := self._latest) is not None:
            count = self._windows[-1].stop - self._windows[-1].start
            self._steps[-count:] = [replace(step, summarised=True) for step in self._steps[-count:]]
            for gap in dropped.unaudited:
                self._unaudited.setdefault((gap.site.place, gap.reason), gap)
        errors = {(f.kind, f.site.place) for f in findings(record) if f.severity is Severity.ERROR}
        troubled = bool(errors - self._errors) and self._troubled < _TROUBLED
        self._errors |= errors
        room = len(self._steps) < self._options["detailed_steps"]
        room = room and sum(len(kept.nodes) for kept in self._kept) + len(record.nodes) <= MAX_NODES
        self._windows.append(window_of(record, self._start))
        self._steps += record.steps[self._start :]
        record = replace(record, steps=[])  # which would grow with the number of its first step
        self._latest = None if room or troubled else record
        if self._latest is None:
            self._kept.append(record)
            self._troubled += not room

    def record(self) -> TraceRecord:
        """The windows that have ended."""
        from precaudit.capture.record import environment

        parts = [*self._kept, *filter(None, [self._latest])]
        if not parts:
            reason = (
                f"no window has been traced: the first is at step {self.schedule.start:,}, and the run is "
                f"at step {self.clock.step:,}. Steps are counted by torch's optimizers"
            )
            gap = Unaudited(Site("window", "", "", 0, Phase.FORWARD, 0), reason)
            gaps = TraceRecord(unaudited=list(self._unaudited.values()) or [gap])
            return windows.joined(TraceRecord(environment=environment.describe()), [], [], [gaps])
        dropped = TraceRecord(unaudited=list(self._unaudited.values()))
        return windows.joined(parts[-1], self._windows, self._steps, [*parts, dropped])

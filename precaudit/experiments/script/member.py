"""One process's part in `precaudit run`. Until the script has imported torch, nothing here imports it."""

import os
import random
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from precaudit.errors import PrecauditError, describe
from precaudit.experiments.script import signals
from precaudit.experiments.script.roster import FOLDER, Entry, Roster
from precaudit.records.destination import Progress
from precaudit.records.reproducer import requests

if TYPE_CHECKING:
    from pathlib import Path

    from precaudit.capture.reference.originals import Originals
    from precaudit.emulate.sync_batch_norm import StandIn
    from precaudit.experiments.script.follower import Follower
    from precaudit.records.trace import TraceRecord

TRACING_ABOVE = "PRECAUDIT_TRACING"
"""Set for the children of a process that traces. They are its helpers, unless they form a process group."""
SEEDED_BY_DIFF = "the ranks' seed"
"""In the environment of a rank that drew random numbers from the seed that `diff` gave it."""
_DETAILED_STEPS = 100
_ZERO = 1 << 32
"""The CPU's generator reads 32 bits of a seed. So this draws as 0 does, and a script's own 0 differs."""
_seeded: set[int] = set()
"""The process that was seeded. Its forks would share their seed without `diff` too."""


def seed_torch() -> None:
    """Seed what the script cannot have seeded yet."""
    import numpy as np
    import torch

    torch.manual_seed(0)
    torch.default_generator.manual_seed(_ZERO)
    if "numpy.random" not in sys.modules:
        np.random.seed(0)
    _seeded.add(os.getpid())


def _drew_from_our_seed() -> bool:
    import torch

    if os.getpid() not in _seeded or torch.initial_seed() != _ZERO:
        return False
    untouched = torch.Generator().manual_seed(_ZERO).get_state()
    return torch.cuda.is_initialized() or not torch.equal(torch.get_rng_state(), untouched)


def seed_python() -> None:
    random.seed(0)


class Member:
    def __init__(
        self,
        roster: Roster,
        installed: ExitStack,
        *,
        alone: bool,
        when_tracing: Callable[[], object] | None = None,
    ) -> None:
        """With `alone` it traces in any case, and otherwise only once it is in a process group.

        `when_tracing` is for a process beneath the command's own, and is called as its trace begins.
        """
        self.roster, self.plan, self.entry = roster, roster.plan, Entry()
        self.follower: Follower | None = None
        self.record: TraceRecord | None = None
        self._when_tracing = when_tracing
        self._output = self.plan.output()
        self._lock = threading.RLock()
        """Held while the trace ends and is saved, which a fatal signal must neither cut short nor repeat."""
        self._installed, self._alone = installed, alone
        self._kept: Originals | None = None
        self._stand_in: StandIn | None = None
        self._listed = False

    @property
    def is_here(self) -> bool:
        """A forked child inherits its parent's hooks, and with them this object."""
        return os.getpid() == self.entry.pid

    def watch(self) -> None:
        """To be called once torch is imported."""
        if not self.is_here:
            return
        from precaudit.capture.intercept import patches

        for method in patches.DEFAULT_GROUP:
            self._installed.enter_context(method.wrapped(self._noting_groups))
        if self._alone:
            self._follow()

    def end(self, error: BaseException | None) -> None:
        """End the trace, and say so. A process that is about to die may call this from any thread."""
        when = time.time_ns()  # before the trace is saved: these times tell which rank failed first
        with signals.taking(self._lock):
            if self.follower is not None:
                self.follower.finish(error)
                if self.entry.enough and not (self.follower.ends_script or self.entry.runs_on):
                    self.entry.runs_on = True  # its main thread could not be ended after all
                    self._say()
            if self._listed and self.entry.ended is None:
                self.entry.ended, self.entry.error = when, None if error is None else _described(error)
                self._say()
            if self.entry.staged and not self.entry.place and not self.roster.is_open:
                self._publish_finally()

    def _say(self) -> None:
        self._listed = True
        self.roster.write(self.entry)

    def _noting_groups(self, set_default: Callable[[Any], None]) -> Callable[[Any], None]:
        def noting(group: Any) -> None:
            set_default(group)
            if not self.is_here:
                return
            if group is None:
                os.environ[FOLDER] = str(self.roster.folder)
                return
            # What a rank starts, such as loader workers or a writer of checkpoints, is no part of the run.
            os.environ.pop(FOLDER, None)
            self._join(group)
            self._follow()

        return noting

    def _join(self, group: Any) -> None:
        """A trace belongs to the first group that it meets."""
        entry = self.entry
        if entry.ended is not None or (entry.traced and entry.group is not None):
            return
        entry.rank, entry.size, entry.group = group.rank(), group.size(), "without a store"
        with suppress(RuntimeError):  # the first rank's name stands, and no rank waits
            entry.group = group.get_group_store().compare_set("precaudit/job", "", entry.name).decode()
        self._say()

    def _follow(self) -> None:
        from precaudit.experiments.script.follower import Follower
        from precaudit.experiments.script.long_run import LongRunFollower

        if self.follower is not None:
            return
        plan = self.plan
        detailed_steps = max(_DETAILED_STEPS, plan.steps or 0)
        options = plan.session | {"timeout": plan.timeout, "detailed_steps": detailed_steps}
        options |= requests.options(plan.keep_inputs, plan.keep_mb)
        follower: Callable[..., Follower] = Follower
        if plan.guarded or plan.schedule is not None:
            follower = partial(
                LongRunFollower,
                schedule=plan.schedule,
                guarded=plan.guarded,
                output=self._output,
                publish=self._publish,
            )
        self.follower = follower(
            steps=plan.steps,
            mode=plan.mode,
            from_launch=plan.from_launch,
            options=options | self._starting_values(),
            keep=self._keep,
            began=self._began,
            ends_script=plan.ends_script,
            lock=self._lock,
        )
        self._stand_in_for_sync_batch_norm()
        self.follower.install(self._installed)

    def _starting_values(self) -> dict[str, Any]:
        """Take over the other run's, and keep this one's."""
        from precaudit.capture.reference.originals import Originals

        plan = self.plan
        originals = Originals.of_ranks(plan.originals) if plan.originals else None
        if originals is not None:
            originals.tables = plan.tables
        self._kept = Originals() if plan.keeps_start else None
        return {"originals": originals, "kept": self._kept}

    def _stand_in_for_sync_batch_norm(self) -> None:
        from precaudit.capture.intercept import patches
        from precaudit.emulate.sync_batch_norm import StandIn

        self._stand_in = stand_in = StandIn()
        forward, check = patches.SYNC_BATCH_NORM
        self._installed.enter_context(forward.wrapped(stand_in.forward))
        self._installed.enter_context(check.wrapped(stand_in.check))

    def _began(self) -> None:
        import torch.distributed as dist

        entry = self.entry
        if not (dist.is_available() and dist.is_initialized()):  # it has left the group that it was in
            entry.rank, entry.size, entry.group = 0, 1, None
        entry.traced = True
        os.environ[TRACING_ABOVE] = "1"
        self._say()
        if self._when_tracing is not None:
            self._when_tracing()

    def _keep(self, record: "TraceRecord", failed: bool) -> None:
        assert self.follower is not None
        entry, self.record = self.entry, self._annotated(record)
        entry.communicated = any(node.site.op.startswith("c10d.") for node in record.nodes.values())
        entry.fault = str(self.follower.fault) if self.follower.fault else None
        entry.kept_inputs = bool(record.kept)
        entry.enough, entry.runs_on = self.follower.enough, not self.follower.ends_script
        entry.progress = progress = Progress.of(record, failed=failed, repeating=bool(self.plan.every))
        says_why_it_is_empty = progress is Progress.NOTHING and self.plan.schedule is not None
        if record.ops or record.incident or says_why_it_is_empty:
            entry.staged = self._stage(self.record)
            if not entry.staged:
                self._publish_finally()
        if entry.enough:
            entry.ended = time.time_ns()
            self._say()

    def _stage(self, record: "TraceRecord") -> bool:
        """Leave the trace for the command, which knows only at its end which run is the main one."""
        from precaudit.records.file import save

        if not self.roster.is_open:
            return False
        try:
            save(record, self.roster.trace_of(self.entry))
            if self._kept is not None:
                self._kept.save(self.roster.start_of(self.entry))
        except (PrecauditError, OSError, RuntimeError):  # the last is torch's word for a full disk
            return False
        return True

    def _publish(self, record: "TraceRecord", progress: Progress) -> "Path | None":
        """Write to `OUT` without waiting for the command."""
        file = self._output.file(self.entry.rank, self.entry.size)
        is_helper = self._when_tracing is not None and self.entry.size == 1
        if is_helper and not self.roster.is_open and file.exists():  # it must not replace the script's trace
            file = file.with_name(f"{file.name}.process{self.entry.pid}")
        return self._output.destination(file).save(self._annotated(record), progress)

    def _publish_finally(self) -> None:
        """The temporary folder is full or has gone, or the command has ended before this process."""
        assert self.record is not None
        try:
            self.entry.place = str(self._publish(self.record, Progress(self.entry.progress)))
        except (PrecauditError, OSError) as error:
            self.entry.unsaved = str(error)

    def _annotated(self, record: "TraceRecord") -> "TraceRecord":
        if self._stand_in is not None and self._stand_in.used and "SyncBatchNorm" not in record.emulated:
            record = replace(record, emulated=(*record.emulated, "SyncBatchNorm"))
        if record.world_size > 1 and _drew_from_our_seed():
            record = replace(record, environment=record.environment | {SEEDED_BY_DIFF: "0, from diff"})
        return record


def _described(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"exit status {error.code}"
    if isinstance(error, signals.Terminated):
        return str(error)
    return describe(error)

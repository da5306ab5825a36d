"""`trace`, `watch` and the `Trace` that they fill."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from precaudit.api import imposed
from precaudit.api.reportable import Reportable
from precaudit.api.windows import Windows
from precaudit.diagnose.findings import findings
from precaudit.errors import UsageError
from precaudit.records import file, outputs
from precaudit.records.collector import collector_paused
from precaudit.records.destination import TRACE, Destination, Progress, identity
from precaudit.records.findings import Finding
from precaudit.records.ops import OpRecord, Phase, Site, Unaudited
from precaudit.records.reproducer import requests
from precaudit.records.rounded import Rounded
from precaudit.records.schedule import Schedule
from precaudit.records.sealing import without_indices
from precaudit.records.trace import Step, TraceRecord, Window
from precaudit.report import terminal, text
from precaudit.report.document import Page
from precaudit.report.progress import Heartbeat, waiting
from precaudit.report.trace import render_trace, trace_page

if TYPE_CHECKING:  # a saved trace is read without torch
    from torch import Tensor, nn

    from precaudit.capture.session import Session

Watched = TypeVar("Watched")

_LOST = TraceRecord(
    steps=[Step(0, 0.0, None)],
    unaudited=[Unaudited(Site("trace", "", "", 0, Phase.FORWARD, 0), "precaudit failed to finish the trace")],
)


class Trace(Reportable):
    """The records of one traced block. Inside the block, those so far.

    `trace` and `load` give one. Print it for a report, or read its fields:

    >>> import torch, precaudit
    >>> with precaudit.trace(quiet=True) as run:
    ...     y = torch.tensor([12.0], dtype=torch.float16).exp()  # fp16 ends at 65504
    >>> [op.site.op for op in run.ops]
    ['aten.exp']
    >>> [finding.kind for finding in run.findings]
    ['overflow']
    >>> run.unaudited  # nothing was left unchecked
    []
    """

    def __init__(self, record: TraceRecord | None = None) -> None:
        self._record = record
        self._running: Session | Windows | None = None

    @property
    def record(self) -> TraceRecord:
        """The plain record behind this trace, from which every report is made."""
        if self._running is not None:
            return self._running.record()
        if self._record is None:
            raise UsageError("this trace has not run; use it as `with precaudit.trace(model) as run:`")
        return self._record

    @property
    def ops(self) -> list[OpRecord]:
        """One record for each floating-point result of each op, in the order of execution."""
        return self.record.ops

    @property
    def findings(self) -> list[Finding]:
        """What went wrong, each at the place where it starts, the most severe first."""
        return findings(self.record)

    @property
    def unaudited(self) -> list[Unaudited]:
        """Everything that could not be checked."""
        return self.record.unaudited

    @property
    def rounded(self) -> list[Rounded]:
        """What each quantised tensor, and each one that was cast from the `reference`, has lost."""
        return self.record.rounded

    @property
    def steps(self) -> list[Step]:
        return self.record.steps

    @property
    def windows(self) -> list[Window]:
        """For a trace with `start`, `steps` or `every`: each window's error, lost updates and peaks."""
        return self.record.windows

    @property
    def environment(self) -> dict[str, str]:
        return self.record.environment

    def shadow(self, tensor: "Tensor") -> "Tensor":
        """Inside the block: a copy of the tensor's shadow, which is what it would hold in an fp64 run.

        Use it to see what rounding has lost:

        >>> import torch, precaudit
        >>> with precaudit.trace(quiet=True) as run:
        ...     y = (torch.tensor(1e8) + 1) - 1e8
        ...     in_fp64 = run.shadow(y)
        >>> y.item(), in_fp64.item()
        (0.0, 1.0)
        """
        session = self._running.session if isinstance(self._running, Windows) else self._running
        if session is None:
            raise UsageError(
                "shadows are freed when the block or its window ends; call run.shadow(tensor) inside it"
            )
        return session.shadow(tensor)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trace to one file, for `precaudit.load` and `precaudit.compare`.

        >>> import tempfile, torch, precaudit
        >>> with precaudit.trace(quiet=True) as run:
        ...     y = precaudit.watch("y", torch.ones(4) / 3)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     run.save(f"{folder}/run.precaudit")
        ...     print(precaudit.compare(run, f"{folder}/run.precaudit").verdict)
        identical
        """
        if not isinstance(path, (str, os.PathLike)):
            raise UsageError(f"save takes a path, not {type(path).__name__}")
        with waiting("saving the trace"):
            file.save(self.record, path)

    @collector_paused()
    def to_dict(self) -> dict[str, Any]:
        """The records as plain data, without the sketches and the graph that only `compare` reads.

        >>> import torch, precaudit
        >>> with precaudit.trace(quiet=True) as run:
        ...     y = torch.tensor([12.0], dtype=torch.float16).exp()  # fp16 ends at 65504
        >>> data = run.to_dict()
        >>> data["findings"][0]["kind"], data["ops"][0]["dtype"]
        ('overflow', 'float16')
        """
        record = self.record
        shared = replace(record, ops=[without_indices(op) for op in record.ops])
        return {"findings": [finding.to_dict() for finding in findings(record)], **shared.summary()}

    def _page(self) -> Page:
        return trace_page(self.record)

    @property
    def _started(self) -> bool:
        return self._running is not None or self._record is not None

    def _repr_html_(self) -> str | None:
        return super()._repr_html_() if self._started else None

    def __repr__(self) -> str:
        return text.as_text(render_trace(self.record)) if self._started else "<Trace, not started>"


class Tracing(Trace):
    """A trace before and during its block. `options` are those of a `Session`."""

    def __init__(
        self,
        model: "nn.Module | None",
        quiet: bool,
        options: dict[str, Any],
        schedule: Schedule | None = None,
        save_to: Path | None = None,
    ) -> None:
        super().__init__()
        self._model, self._quiet, self._options = model, quiet, options
        self._schedule, self._save_to = schedule, save_to
        self._destination: Destination | None = None

    def __enter__(self) -> Trace:
        from precaudit.capture.session import Session, refuse_nesting

        if self._record is not None:
            raise UsageError("this trace has already run; call precaudit.trace() again for a new one")
        refuse_nesting(self._running is not None)
        options = imposed.applied(self._options, self)
        if not self._quiet and self._schedule is None:
            options = options | {"heartbeat": Heartbeat()}
        running = (
            Session(**options) if self._schedule is None else Windows(self._schedule, options, self._save)
        )
        running.start(self._model)
        self._running, self._model = running, None
        self._options["originals"] = None  # a finished trace keeps no tensor alive
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        running = self._running
        assert running is not None
        self._record = _LOST
        try:
            with terminal.contained("finish the trace"):
                self._record = running.stop(error)
        finally:
            self._running = None
        self._save(failed=error is not None)
        if not self._quiet:
            with terminal.contained("print the report"):
                terminal.show(render_trace(self._record))
        if error is None and not isinstance(running, Windows):
            running.job.collectives.raise_fault()

    def _save(self, failed: bool = False) -> None:
        if self._save_to is None:
            return
        with terminal.contained("save the trace"):
            record = self.record
            if self._destination is None:
                path = self._save_to
                if record.world_size > 1:
                    path = path.with_stem(f"{path.stem}-rank{record.rank}")
                self._destination = Destination(path, identity(path))
            destination = self._destination
            repeating = self._schedule is not None and self._schedule.every is not None
            place = destination.save(record, Progress.of(record, failed=failed, repeating=repeating))
            if place not in (None, destination.path):
                terminal.warn(f"no window was finished, so the earlier trace stays. This one is in {place}")


def _checked_save_to(save_to: str | os.PathLike[str]) -> Path:
    if not (isinstance(save_to, (str, os.PathLike)) and Path(save_to).parent.is_dir()):
        raise UsageError(f"save_to must be a path in a folder that exists, not {save_to!r}")
    with suppress(OSError):  # what cannot be read or written is reported when the trace is saved
        if TRACE.is_foreign(Path(save_to)):
            raise UsageError(f"save_to names {os.fspath(save_to)}, which is not a trace; choose another name")
    return outputs.anchored(save_to)


def trace(
    model: "nn.Module | None" = None,
    *,
    start: int | None = None,
    steps: int | None = None,
    every: int | None = None,
    save_to: str | os.PathLike[str] | None = None,
    quiet: bool = False,
    exhaustive: bool = False,
    own_only: bool = False,
    steer: bool = False,
    detailed_steps: int = 100,
    timeout: float = 30,
    reference: "nn.Module | Mapping[str, Any] | None" = None,
    keep_inputs: str | Site | Sequence[str | Site] | None = None,
    keep_mb: float = requests.DEFAULT_MB,
) -> Tracing:
    """Find out how accurate a block of PyTorch code is, and where an overflow or a NaN starts.

    Use it in a `with` statement, which gives a `Trace`. Every op in the block is repeated in fp64, on copies
    of the tensors called shadows, and its result is measured against that. The real run does not change.

    `model` names the modules and parameters; without it, models are found as they are called. A report is
    printed when the block ends, unless `quiet`. `exhaustive` measures every element of large ops instead of
    a sample. `own_only` keeps no shadow, for models too large for one. Steps after the first
    `detailed_steps` are audited too, but summarised, so that memory stays bounded. In a distributed job,
    a rank that is not tracing is reported with a `RankError` after `timeout` seconds.

    With `steer`, the shadow makes every choice: Python reads its numbers, and comparisons, rankings and draws
    are its own. That changes the run's bits, and keeps their rounding out of the shadow, so that `compare`
    can decide whatever Python does with a number.

    For a long run, trace only windows: `steps` optimizer steps from step `start` on, and again `every` so
    many steps. Outside a window the run is not slowed. The trace is saved to `save_to` after each window
    and at the end, so a run that is killed keeps what it had finished.

    `reference` is the unrounded model, or its state dict, for a `model` that was cast or quantised before
    the block. The shadows start from its values, and skip the rounding of whatever is quantised on the way.

    For `write_reproducer`, the trace keeps the real inputs of kernels that are beyond their error bounds.
    They are saved with it only if you give `keep_mb`, a budget in megabytes. `keep_inputs` names other ops
    to keep instead, by a `Site` or as "train.py:26".

    >>> import torch, precaudit
    >>> _ = torch.manual_seed(0)
    >>> model, x = torch.nn.Linear(16, 4), torch.randn(8, 16)
    >>> with precaudit.trace(model, quiet=True) as run:
    ...     model(x).square().mean().backward()
    >>> run.findings  # an overflow or a NaN would be listed here, with its line
    []
    >>> max(op.own.rel for op in run.ops) < 1e-5  # the largest relative error that any op adds
    True
    """
    from torch import nn

    if model is not None and not isinstance(model, nn.Module):
        raise UsageError(f"trace takes a torch.nn.Module or nothing, not {type(model).__name__}")
    if not isinstance(detailed_steps, int) or detailed_steps < 1:
        raise UsageError(f"detailed_steps must be a positive integer, not {detailed_steps!r}")
    if not isinstance(timeout, (int, float)) or not timeout > 0:
        raise UsageError(f"timeout must be a positive number of seconds, not {timeout!r}")
    schedule = Schedule.of(start, steps, every)
    if reference is not None and (start or every):
        raise UsageError(
            "a reference holds the weights before step 0, so its window must be the one at step 0"
        )
    path = None if save_to is None else _checked_save_to(save_to)
    options: dict[str, Any] = {
        "timeout": timeout,
        "exhaustive": exhaustive,
        "own_only": own_only,
        "steer": steer,
        "detailed_steps": detailed_steps,
        **requests.options(keep_inputs, keep_mb),
    }
    if reference is not None:
        from precaudit.capture.reference.originals import Originals

        if model is None:
            raise UsageError("a reference needs the model that was made from it: trace(model, reference=...)")
        if own_only:
            raise UsageError("a reference starts the shadows, and a trace with own_only=True keeps none")
        options |= {"originals": Originals.of_reference(reference), "unquantised": True}
    return Tracing(model, quiet, options, schedule, path)


def watch(name: str, value: Watched) -> Watched:
    """Make a tensor, or the tensors in a container, a result that reports and `compare` look at.

    It returns `value`, and does nothing else outside a trace, so it can stay in the code.

    A model's outputs and gradients are results already. Here there is no model, so `watch` names one:

    >>> import torch, precaudit
    >>> def traced(divisor):
    ...     with precaudit.trace(quiet=True) as run:
    ...         precaudit.watch("mean", torch.arange(10.0).sum() / divisor)
    ...     return run
    >>> diff = precaudit.compare(traced(10), traced(9))
    >>> print(diff.verdict, diff.origin.op)
    different_math aten.div
    """
    import torch

    from precaudit.capture import session
    from precaudit.capture.observe.models import leaves

    if not isinstance(name, str):
        raise UsageError(f"watch takes a name first, as in watch('loss', loss), not {type(name).__name__}")
    if next(leaves(value), None) is None:
        raise UsageError(
            f"watch({name!r}, ...) needs a tensor or a container of tensors, not {type(value).__name__}"
        )
    if torch.compiler.is_dynamo_compiling():  # the graph must be the same with and without a trace
        from precaudit.capture.watching import mark

        for path, tensor in leaves(value, name):
            mark(path, tensor)
    elif (running := session.active()) is not None:
        running.watch(name, value)
    return value

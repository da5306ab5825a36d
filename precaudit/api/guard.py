"""`guard`: leave it on, and get a trace of the step in which a run stops being finite."""

import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING

from rich.console import RenderableType
from rich.text import Text

from precaudit.api.trace import Trace
from precaudit.diagnose.findings.trends import window_of
from precaudit.errors import PrecauditError, UsageError, describe
from precaudit.records import outputs, windows
from precaudit.records.file import SUFFIX
from precaudit.records.trace import Step, TraceRecord
from precaudit.report import terminal, text
from precaudit.report.trace import render_incident

if TYPE_CHECKING:
    from torch import nn

    from precaudit.capture.long_runs.sentry import Failure, Sentry


_MOST = 5
Show = Callable[[Iterable[RenderableType]], None]


class Guard:
    """What `guard` has seen. `incidents` holds a `Trace` for each of the first steps that were not finite.

    >>> import torch, precaudit
    >>> model = torch.nn.Linear(4, 1)
    >>> with precaudit.guard(model, quiet=True) as guard:
    ...     model(torch.ones(4)).sum().backward()
    >>> guard.incidents, guard.checked
    ([], 1)
    """

    def __init__(
        self, model: "nn.Module", folder: Path | None, most: int = _MOST, show: Show | None = None
    ) -> None:
        self.incidents: list[Trace] = []
        self.files: list[Path] = []
        """Where the incidents were saved."""
        self.failed_steps = 0
        """All steps that were not finite, with those that were not replayed."""
        self.checked = 0
        """The number of backward passes that were checked, once the block has ended."""
        self._model: nn.Module | None = model
        self._folder, self._most, self._show = folder, most, show
        self._sentry: Sentry | None = None
        self._installed = ExitStack()

    def __enter__(self) -> "Guard":
        from precaudit.capture.long_runs.sentry import Sentry

        if self._model is None or self._sentry is not None:
            raise UsageError("this guard has already run; call precaudit.guard() again for a new one")
        self._sentry = Sentry(self._model, self._failed, partial(terminal.contained, "check a step"))
        with ExitStack() as stack:
            self._sentry.install(stack)
            self._installed = stack.pop_all()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        assert self._sentry is not None
        self._installed.close()
        self.checked, self._sentry, self._model = self._sentry.checked, None, None
        if self._show:
            self._show([Text(repr(self))])

    @property
    def step(self) -> int:
        """The number of the step that is running."""
        return self._sentry.clock.step if self._sentry else 0

    def __repr__(self) -> str:
        checked = self._sentry.checked if self._sentry else self.checked
        if self.failed_steps:
            said = (
                f"{text.count(self.failed_steps, 'step')} not finite, of which {len(self.incidents)} replayed"
            )
        elif checked:
            said = f"no incident in {checked:,} backward passes"
        else:
            said = "nothing was checked, since no backward pass was seen outside modules and compiled code"
        return f"precaudit's guard: {said}."

    def _failed(self, failure: "Failure") -> None:
        self.failed_steps += 1
        if len(self.incidents) >= self._most or (self.incidents and not self._has_finite_weights()):
            return  # once the weights are NaN, every step fails, and tells nothing new
        record = windows.moved(self._replayed(failure), failure.step)
        record = replace(record, incident=failure.what, windows=[window_of(record, failure.step)])
        self.incidents.append(Trace(record))
        try:
            saved = self._save(self.incidents[-1], failure.step)
        except (OSError, PrecauditError) as error:
            saved = f"It could not be saved: {error}"
        if self._show:
            self._show(render_incident(record, saved))

    def _has_finite_weights(self) -> bool:
        from precaudit.capture.long_runs.finite import are_finite

        assert self._model is not None
        return are_finite(list(self._model.parameters()))

    def _replayed(self, failure: "Failure") -> TraceRecord:
        from precaudit.capture.long_runs.replay import refusal, replay
        from precaudit.capture.session import active

        assert self._model is not None
        why = refusal(self._model) or (active() and "it is being traced already; see that trace")
        if not why:
            try:
                options = {"exhaustive": False, "own_only": False, "detailed_steps": 1}
                return replay(self._model, failure, options)
            except Exception as error:
                why = describe(error)
        return TraceRecord(steps=[Step(0, 0.0, None)], error=str(why))

    def _save(self, incident: Trace, step: int) -> str:
        if self._folder is None:
            return ""
        record = incident.record
        name = f"incident-step{step}" + (f"-rank{record.rank}" if record.world_size > 1 else "")
        self._folder.mkdir(parents=True, exist_ok=True)
        path = outputs.claim(self._folder / f"{name}{SUFFIX}")  # a restarted job keeps what it met before
        try:
            incident.save(path)
        except PrecauditError:
            path.unlink()
            raise
        self.files.append(path)
        return f"Its trace is in {path}."


def guard(
    model: "nn.Module",
    *,
    folder: str | os.PathLike[str] | None = ".",
    max_incidents: int = _MOST,
    quiet: bool = False,
) -> Guard:
    """Find the op and the line at which a long training run first gets a NaN or an infinity.

    Put the `with` statement around the training loop. A healthy step is not traced: the loss and the
    gradients are only checked after each backward pass. If they are not finite, that pass is replayed under
    a trace, which is printed unless `quiet`, and saved in `folder` unless that is None. The run then goes
    on with the bits that it would have had. The first `max_incidents` such steps are replayed.

    To replay, it notes the model's arguments, its small buffers, the random and autocast state, and the ops
    from the model's output to the loss. It keeps no activations. On a GPU, the host waits once for each
    backward pass.

    - Under gradient accumulation, the micro-batch that failed is replayed. If the loop sees a NaN loss and
      skips backward or raises, the forward pass is.
    - A step that a `GradScaler` skips is routine, unless the unscaled loss is not finite or the scale has
      fallen below 1.
    - Under DDP each rank replays by itself. FSDP, DTensor and `SyncBatchNorm` models need the other ranks,
      and cannot be replayed. That, or a replay that does not fail, is the finding `not_reproduced`.
    - A compiled model's kernels are replayed, but under `torch.compile(DDP(model))` the replay is eager.
    - The replay holds what followed a call of the model with gradients on, since the last backward pass. An
      earlier broken value is reported as an input. That includes a `no_grad` pass, the start of
      `model.forward(x)`, and a weight that the optimizer has made NaN.
    - A backward pass that runs inside a module or a compiled function is not seen. The guard says so at the
      end.

    >>> import torch, precaudit
    >>> _ = torch.manual_seed(0)
    >>> model = torch.nn.Linear(4, 1)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    >>> with precaudit.guard(model, folder=None, quiet=True) as guard:
    ...     for step in range(10):
    ...         optimizer.zero_grad()
    ...         x = torch.randn(8, 4) * (1000 if step == 7 else 1)
    ...         model(x).exp().mean().backward()
    ...         optimizer.step()
    >>> finding = guard.incidents[0].findings[0]
    >>> finding.kind, finding.site.op, finding.site.step
    ('overflow', 'aten.exp', 7)
    """
    from torch import nn

    if not isinstance(model, nn.Module):
        raise UsageError(f"guard takes a torch.nn.Module, not {type(model).__name__}")
    if type(max_incidents) is not int or max_incidents < 1:
        raise UsageError(f"max_incidents must be a positive integer, not {max_incidents!r}")
    if folder is not None and not isinstance(folder, (str, os.PathLike)):
        raise UsageError(f"folder must be a path or None, not {type(folder).__name__}")
    if folder is not None and os.path.exists(folder) and not os.path.isdir(folder):
        raise UsageError(f"cannot save incidents in {os.fspath(folder)}: it is no folder")
    return Guard(
        model,
        None if folder is None else outputs.anchored(folder),
        max_incidents,
        None if quiet else terminal.show,
    )

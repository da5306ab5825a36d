"""`check_runs`: two functions that each trace a run, and one verdict, with whatever reruns it takes."""

import os
from collections.abc import Callable
from dataclasses import replace

from torch import nn

from precaudit.api.compare import Comparison, Side, sources_of
from precaudit.api.imposed import Imposed, imposing
from precaudit.api.trace import Trace
from precaudit.capture.reference.originals import Originals
from precaudit.capture.session import refuse_nesting
from precaudit.errors import UsageError
from precaudit.experiments import reruns
from precaudit.experiments.running import left_alone
from precaudit.report import terminal


def check_runs(a: Callable[[], Side], b: Callable[[], Side], *, quiet: bool = False) -> Comparison:
    """Compare two runs, and settle by experiment what their traces leave open.

    `a` and `b` take no arguments and return a `Trace`; for several ranks, a list of traces or their folder.
    Each is called once, untouched. If that leaves a doubt which a rerun can settle, they are called again,
    with the `precaudit.trace` inside them steered, exhaustive or given a reference. So each call has to build
    its own model and data. Every call starts from the same random state. Unless `quiet`, a line on standard
    error says why a run is repeated.

    The real gaps, the errors and the findings in the report are those of the untouched runs. If a rerun
    starts from other values, or fails only when it is steered, the first verdict stands, with a warning.
    Ranks that a function starts are steered too, but get no reference.

    Here Python reads a mean, which bf16 rounds to 3. `compare` cannot know what comes of that:

    >>> import torch, precaudit
    >>> x = torch.linspace(2.9, 3.11, 64)
    >>> def traced(dtype):
    ...     with precaudit.trace(quiet=True) as run:
    ...         precaudit.watch("y", x * (x.to(dtype).mean().item() - 3))
    ...     return run
    >>> a, b = lambda: traced(torch.float32), lambda: traced(torch.bfloat16)
    >>> print(precaudit.compare(a(), b()).verdict)
    undetermined
    >>> print(precaudit.check_runs(a, b, quiet=True).verdict)
    reduced_precision
    """
    for label, function in (("a", a), ("b", b)):
        if not callable(function):
            hint = "; precaudit.compare takes finished traces" if isinstance(function, Trace) else ""
            raise UsageError(
                f"{label} must be a function that returns a Trace, not {type(function).__name__}{hint}"
            )
    refuse_nesting()
    kept: dict[int, Originals] = {}

    def attempt(index: int, plan: reruns.Plan) -> reruns.Traced:
        originals = replace(kept[1 - index], tables=index == 1) if plan.from_other else None
        imposed = Imposed(plan.switches, originals)
        with left_alone(nn.Module()), imposing(imposed):
            side = (a, b)[index]()
        own = imposed.kept.get(side) if isinstance(side, Trace) else None
        kept[index] = own or Originals()
        return reruns.Traced(_in_memory("ab"[index], side), kept[index])

    return reruns.settle(attempt, (lambda note: None) if quiet else terminal.say)


def _in_memory(label: str, side: object) -> list[Trace]:
    """The next call may write to the same files."""
    if not isinstance(side, (Trace, str, os.PathLike, list, tuple)):
        raise UsageError(
            f"{label} must return the Trace that precaudit.trace gave it, not {type(side).__name__}"
        )
    return [Trace(source()) for source in sources_of(side)]

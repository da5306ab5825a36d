"""`load`, `compare` and the `Comparison` that it returns. None of them needs torch."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path

from precaudit.api.reportable import Reportable
from precaudit.api.trace import Trace
from precaudit.diagnose.compare.many_ranks import Source, compare_jobs
from precaudit.diagnose.compare.steered import with_real_results
from precaudit.errors import TraceFileError, UsageError
from precaudit.records.comparison import EQUIVALENT, ComparisonRecord
from precaudit.records.file import SUFFIX
from precaudit.records.trace import TraceRecord
from precaudit.report import text
from precaudit.report.comparison import comparison_page, render_comparison
from precaudit.report.document import Page
from precaudit.report.progress import waiting

Saved = str | os.PathLike[str]
Side = Trace | Saved | Sequence[Trace | Saved]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Comparison(ComparisonRecord, Reportable):
    """Whether two runs differ by rounding or by something real, where, and why.

    Print it for a report, or read its fields. Here one run uses an approximate GELU:

    >>> import torch, precaudit
    >>> x = torch.linspace(-3, 3, 50)
    >>> def traced(approximate):
    ...     with precaudit.trace(quiet=True) as run:
    ...         precaudit.watch("y", torch.nn.functional.gelu(x, approximate=approximate))
    ...     return run
    >>> diff = precaudit.compare(traced("none"), traced("tanh"))
    >>> diff.verdict is precaudit.Verdict.DIFFERENT_MATH
    True
    >>> diff.cause, diff.origin.op
    ('different_arguments', 'aten.gelu')
    >>> diff.basis is precaudit.Basis.SHADOWS  # decided by repeating both runs in fp64
    True
    """

    def write_reproducer(self, path: str | os.PathLike[str]) -> Path:
        """Write a script that runs the origin's op on its real inputs, and a `.safetensors` file beside it.

        They need only torch. The script prints the op's error against fp64, and exits with 1 while the fault
        is there. A trace keeps the inputs of faulty kernels by itself. For another origin, the `UsageError`
        says what to pass as `keep_inputs`.

        >>> import tempfile, torch, precaudit
        >>> @torch.library.custom_op("example::double", mutates_args=())
        ... def double(x: torch.Tensor) -> torch.Tensor:
        ...     return x * (2 if x.dtype == torch.float64 else 2.1)  # a bug
        >>> diff = precaudit.check_models(lambda x: x * 2, double, torch.linspace(1, 2, 50))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     script = diff.write_reproducer(f"{folder}/repro.py")
        ...     print(diff.cause, "torch.ops.example.double" in script.read_text())
        wrong_kernel True
        """
        return self.reproducer.write(path)

    def _page(self) -> Page:
        return comparison_page(self)

    def __repr__(self) -> str:
        return text.as_text(render_comparison(self))


def load(path: Saved) -> Trace:
    """Open a file that `Trace.save` wrote. Loading never runs code.

    >>> import tempfile, torch, precaudit
    >>> with precaudit.trace(quiet=True) as run:
    ...     y = torch.tensor([12.0], dtype=torch.float16).exp()  # fp16 ends at 65504
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     run.save(f"{folder}/run.precaudit")
    ...     loaded = precaudit.load(f"{folder}/run.precaudit")
    >>> loaded.findings[0].kind
    'overflow'
    """
    from precaudit.records import loading  # pydantic is needed only here

    if not isinstance(path, (str, os.PathLike)):
        raise UsageError(f"load takes the path of a trace file, not {type(path).__name__}")
    with waiting("loading a trace"):
        return Trace(loading.load(path))


def records_of(side: Side) -> list[TraceRecord]:
    """The records of a trace, a file, a folder of files, or a list of those."""
    return [source() for source in sources_of(side)]


def sources_of(side: Side) -> list[Source]:
    """For each rank, a function that reads its record."""
    if isinstance(side, Trace):
        record = side.record
        return [lambda: record]
    if isinstance(side, (str, os.PathLike)):
        if not os.path.isdir(side):
            path = side
            return [lambda: load(path).record]
        if not (files := sorted(Path(side).glob(f"*{SUFFIX}"))):
            raise TraceFileError(f"cannot load {os.fspath(side)}: the folder has no *{SUFFIX} file")
        side = files
    if not isinstance(side, (list, tuple)):
        raise UsageError(
            f"a run is a Trace, a path, or a list with one for each rank, not {type(side).__name__}"
        )
    return [source for item in side for source in sources_of(item)]


def compare(a: Side, b: Side) -> Comparison:
    """Tell whether two runs differ by rounding or by a real difference, and at which line.

    Each run is a `Trace` or the path of a saved one; for several ranks, a list of them or their folder.

    The verdict rests on results, step by step: watched values, the models' outputs, the gradients as the
    optimizer receives them, and the parameters and buffers after each step. The runs need not execute the
    same ops. What only one run has is listed in `skipped`.

    - Weights are matched by name, and otherwise by their starting values, also if they are fused, split or
      transposed. Several models are paired by their values and their use, not by the order of their calls.
      Which tensors share memory is part of the starting state.
    - Rows are matched by the model's arguments, so a batch may be shuffled, or divided among micro-batches
      and ranks. If one run reads only some of the other's rows and a value is watched, the outputs are
      compared at the rows in common.
    - Other data, such as labels, is compared by whole storages. Reading another slice of the same tensor
      therefore counts as different mathematics, and not as different inputs.
    - A value that is watched once for each part of a batch is combined by concatenation, mean or sum,
      whichever fits. One that is computed from all-reduced values alone is compared as it is.
    - Once all else agrees, the loss given to `backward` is compared. If the runs compute it by different ops,
      a difference is only a warning, since one may stand in for the other. Watch it to have it decide.
    - Outputs that cannot be lined up rule out `identical`. They also rule out rounding, unless they lead to a
      result that was compared.
    - Weights that are swapped in for an evaluation count only through its outputs. An average of the weights
      is compared only if it is watched, or called as a model.
    - Of two long runs, the windows that start at the same step are compared, and the first with more than
      rounding decides.

    Running in bf16 changes the output, but only by rounding. Another activation is a real difference:

    >>> import torch, precaudit
    >>> _ = torch.manual_seed(0)
    >>> model, x = torch.nn.Linear(16, 4), torch.randn(8, 16)
    >>> def traced(mode, activation):
    ...     with precaudit.trace(model, quiet=True) as run, precaudit.precision(mode):
    ...         precaudit.watch("y", activation(model(x)))
    ...     return run
    >>> baseline = traced("fp32", torch.tanh)
    >>> print(precaudit.compare(baseline, traced("bf16", torch.tanh)).verdict)
    reduced_precision
    >>> print(precaudit.compare(baseline, traced("bf16", torch.sigmoid)).verdict)
    different_math
    """
    with waiting("comparing the runs"):
        return _public(compare_jobs(sources_of(a), sources_of(b)))


def compare_steered(steered: Sequence[Side], untouched: Sequence[Side], plain: Comparison) -> Comparison:
    """The shadows are those of the `steered` runs a and b, and the real values those of the `untouched` ones.

    So are the findings, which `plain`, the comparison of the untouched runs, has.
    """
    a, b = (
        [partial(_joined, *pair) for pair in zip(sources_of(ours), sources_of(theirs), strict=True)]
        for ours, theirs in zip(steered, untouched, strict=True)
    )
    record = compare_jobs(a, b)
    harmful = record.harmful or (record.verdict in EQUIVALENT and bool(plain.findings))
    # No choice flips in a steered run, so only the untouched ones show what that does.
    amplifier = record.amplifier or (plain.amplifier if record.verdict in EQUIVALENT else None)
    return _public(replace(record, findings=plain.findings, harmful=harmful, amplifier=amplifier))


def _joined(steered: Source, untouched: Source) -> TraceRecord:
    return with_real_results(steered(), untouched())


def _public(record: ComparisonRecord) -> Comparison:
    return Comparison(**{field.name: getattr(record, field.name) for field in fields(record)})

"""`advise`: the few modules to keep in fp32 so that a narrow mode is accurate enough."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from precaudit.api.advice import Advice
from precaudit.api.trace import trace
from precaudit.emulate.fp32_regions import in_fp32
from precaudit.emulate.modes import Mode, get_mode
from precaudit.emulate.precision import autocast, phrase_for, precision
from precaudit.emulate.tensor_cores import get_gpu
from precaudit.errors import UsageError, describe
from precaudit.experiments.draws import DrawsInFp32
from precaudit.experiments.results import Job, copied, distance, size
from precaudit.experiments.running import LossFn, check_model
from precaudit.experiments.search import minimal_subset
from precaudit.experiments.suspects import Boundaries, ranked
from precaudit.numerics.stats import relative
from precaudit.report.progress import progress

_THIN_MARGIN = 0.9
_NAMED_RESULTS = 3


def advise(
    model: nn.Module,
    batch: Any,
    loss_fn: LossFn | None = None,
    *,
    mode: str,
    max_rel: float,
    result: str | None = None,
    gpu: str | None = None,
) -> Advice:
    """Find a small set of modules to keep in fp32, so that in `mode` the error is at most `max_rel`.

    The error is the relative L2 error against fp64 of the least accurate output; with a `loss_fn`, of the
    loss or the gradients, whichever is worse. `result` chooses one, as in `budget`. `mode` and `gpu` are as
    in `precision`.

    The set has been run, and misses the target without any one of its members. If even fp32 misses it,
    `advice.met` is false. The model and the RNG are left as they were.

    The set is small, but not proven the smallest: it comes from a bisection over the modules, in about
    `log2(modules)` plain runs for each member. A kept module runs without autocast on inputs cast to fp32,
    and its output stays fp32. Only a call of a module counts, so code in the model's own `forward` can be
    kept only with the whole model, and code in `loss_fn` not at all. No loss scaling is applied.

    Which layers must stay out of bf16 for the output to keep four digits?

    >>> import torch, precaudit
    >>> _ = torch.manual_seed(0)
    >>> model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.LayerNorm(16))
    >>> x = torch.randn(32, 16)
    >>> advice = precaudit.advise(model, x, mode="bf16", max_rel=1e-4)
    >>> advice.keep_fp32, advice.met
    (['0'], True)
    """
    check_model(model, loss_fn)
    chosen, core = get_mode(mode), get_gpu(gpu)
    if isinstance(max_rel, bool) or not isinstance(max_rel, (int, float)) or not 0 < max_rel < math.inf:
        raise UsageError(f"max_rel must be a positive number, such as 1e-2, not {max_rel!r}")
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and parameter.dtype != torch.float32:
            raise UsageError(
                f"{name} is {parameter.dtype}, but every mode starts from fp32; pass model.float()"
            )

    with progress("advise", None) as begin:
        runs = _Runs(Job(model, batch, loss_fn, result), chosen, gpu, begin)
        keep: list[str] = []
        before, candidates = runs.error([]), ranked(runs.wide, runs.narrow)
        if before > max_rel >= runs.error(candidates):
            found = minimal_subset(candidates, lambda names: runs.error(names) <= max_rel)
            keep = [name for name in runs.modules if name in found]
        error_fp32 = runs.error(candidates)
        notes = tuple(_notes(runs, keep, candidates, max_rel))
    kept = {id(p): p.numel() for name in keep for p in runs.modules[name].parameters()}
    return Advice(
        mode=chosen.name,
        max_rel=max_rel,
        result=_described(list(runs.reference)),
        keep_fp32=keep,
        error_before=before,
        error_after=runs.error(keep),
        error_fp32=error_fp32,
        error_without={name: runs.error([other for other in keep if other != name]) for name in keep},
        kept_parameters=sum(kept.values()),
        parameters=sum(p.numel() for p in model.parameters()),
        runs=runs.count,
        emulated=phrase_for(chosen, core) if runs.on_cpu else None,
        notes=notes,
    )


class _Runs:
    """One traced run in fp32 gives the reference; the others are plain."""

    def __init__(self, job: Job, mode: Mode, gpu: str | None, begin: Callable[[str], None]) -> None:
        self._job, self.mode, self._gpu, self._begin = job, mode, gpu, begin
        self.modules = job.modules
        self.wide, self.narrow = Boundaries(self.modules), Boundaries(self.modules)
        self.count = 1
        self.failures: dict[frozenset[str], str] = {}
        self._errors: dict[frozenset[str], float] = {}
        begin("fp64")
        with (
            job.fresh() as batch,
            precision("fp32"),
            trace(job.model, quiet=True) as run,
            self.wide.watching(),
        ):
            self.reference = job.run(batch, run.shadow)
        self.unaudited = run.unaudited
        tensors = [tensor for part in self.reference.values() for tensor in part.values()]
        if any(tensor.isnan().any() for tensor in tensors):
            raise UsageError("the results hold NaN even in fp64; trace the run and read its findings")
        self.on_cpu = all(tensor.is_cpu for tensor in tensors)
        self._sizes = {name: size(part) for name, part in self.reference.items()}

    def error(self, keep: Sequence[str]) -> float:
        names = frozenset(keep)
        if names not in self._errors:
            with nullcontext() if names else self.narrow.watching():
                self._errors[names] = self.measure(names, precision(self.mode.name, self._gpu))
        return self._errors[names]

    def measure(self, names: frozenset[str], mode: AbstractContextManager[None]) -> float:
        self._begin(f"{len(names)} in fp32")
        self.count += 1
        regions = in_fp32([self.modules[name] for name in names], tf32=not self.mode.autocasts)
        try:
            with self._job.fresh() as batch, regions, mode, DrawsInFp32():
                found = self._job.run(batch, copied)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # the same code has run in fp32, so the mixture of formats is to blame
            self.failures[names] = describe(error)
            return math.inf
        return max(
            relative(distance(found.get(name, {}), true), self._sizes[name])
            for name, true in self.reference.items()
        )


def _described(names: list[str]) -> str:
    return " and ".join(names) if len(names) <= _NAMED_RESULTS else f"the worst of {len(names)} outputs"


def _notes(runs: _Runs, keep: list[str], candidates: list[str], max_rel: float) -> Iterator[str]:
    after = runs.error(keep)
    if failure := runs.failures.get(frozenset()):
        yield f"in {runs.mode.name} the model raised {failure}"
    if after > max_rel:
        if failure := runs.failures.get(frozenset(candidates)):
            yield f"with the whole model in fp32 the run raised {failure}"
        elif runs.measure(frozenset(), precision("fp32")) <= max_rel:
            yield (
                "the error is made outside any module's call, as in loss_fn; compute that part with "
                "autocast off"
            )
    elif runs.on_cpu and runs.mode.autocasts:
        native = runs.measure(frozenset(keep), autocast(runs.mode.dtype))
        if native > max_rel:
            yield f"this holds for CUDA's autocast; the CPU's own follows other rules, and gives {native:.1e}"
    if keep == [""] and (failure := runs.failures.get(frozenset(candidates) - {""})):
        yield f"with every submodule in fp32 the model's own code raised {failure}"
    if keep and after > _THIN_MARGIN * max_rel:
        yield "the target is only just met, so another batch or device may miss it"
    if runs.unaudited:
        yield f"the fp64 reference has gaps, so errors may be understated; the first is {runs.unaudited[0]}"

"""`budget`: what share of one result's error comes from each module, and from each cause.

The run is repeated with the own errors of some ops added to the fp64 shadow. How far the shadow's result
moves is what those ops do to it, through every later op, linear or not.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import nn

from precaudit.api.budget import Budget
from precaudit.api.trace import trace
from precaudit.capture import session
from precaudit.capture.shadow.injection import Injector, Key
from precaudit.diagnose import accuracy
from precaudit.diagnose.findings import findings
from precaudit.emulate.fp32_regions import in_fp32
from precaudit.emulate.modes import get_mode
from precaudit.emulate.precision import precision
from precaudit.emulate.tensor_cores import get_gpu
from precaudit.errors import UsageError
from precaudit.experiments.draws import DrawsInFp32
from precaudit.experiments.results import Job, Results, copied, distance, error, size, unzip
from precaudit.experiments.running import LossFn, check_model
from precaudit.numerics.stats import relative
from precaudit.records.budget import Share
from precaudit.records.ops import OpRecord
from precaudit.records.trace import TraceRecord
from precaudit.report.progress import progress

_FEW_ELEMENTS = 16
_ADDS_UP = 1.5
"""The parts' squared errors must add up to the whole's within this factor."""


def budget(
    model: nn.Module,
    batch: Any,
    loss_fn: LossFn | None = None,
    *,
    mode: str | None = None,
    result: str | None = None,
    resolution: float = 0.05,
    gpu: str | None = None,
) -> Budget:
    """Divide the error of one result among the model's modules, and among its causes.

    `mode` and `gpu` are as in `precision`; without a mode the model runs as it is. `result` names an output,
    a module (for its output), "loss", "gradients" or one such as "fc.weight.grad". By default it is the
    gradients with a `loss_fn`, and else the least accurate output.

    Each share costs one traced run, so a module is divided among its submodules only if it holds more than
    `resolution` of the squared error; 0 divides them all. The model and the RNG are left as they were.

    Shares are of the squared error, and add up if the errors are independent. Where they are not, as when
    ReLUs flip, `caveats` says so. A rounding belongs to the module that makes it, so really keeping a module
    in fp32 can gain less than its share, or more; `top_in_fp32` is that real run.

    Which layer is to blame for the error in bf16? Autocast keeps LayerNorm in fp32, so it is the Linear:

    >>> import torch, precaudit
    >>> _ = torch.manual_seed(0)
    >>> model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.LayerNorm(16))
    >>> x = torch.randn(32, 16)
    >>> budget = precaudit.budget(model, x, mode="bf16")
    >>> {name: round(share, 2) for name, share in budget.modules.items()}
    {'0': 1.0, '1': 0.0}
    """
    check_model(model, loss_fn)
    if get_gpu(gpu) and mode is None:
        raise UsageError("gpu chooses the tensor cores of a mode; pass mode as well")
    if not isinstance(resolution, (int, float)) or not 0 <= resolution <= 1:
        raise UsageError(f"resolution is a share between 0 and 1, not {resolution!r}")
    mode = None if mode is None else get_mode(mode).name
    with progress("budget", None) as begin:
        runs = _Runs(Job(model, batch, loss_fn, result), mode, gpu, begin)
        shares: tuple[Share, ...] = ()
        causes, without_top, top_in_fp32 = {}, None, None
        parts = _by_module(runs, resolution) if runs.rel else []
        if whole := sum(rel**2 for _, rel, _ in parts):
            shares = tuple(
                Share(name, rel**2 / whole, rel, len(names - {name})) for name, rel, names in parts
            )
            causes = _by_cause(runs)
            without_top = runs.effect("check", lambda op: op.site.module not in parts[0][2])
            top_in_fp32 = runs.kept_in_fp32(shares[0])
    return Budget(
        result=runs.name,
        mode=mode,
        rel=runs.rel,
        shares=shares,
        causes=causes,
        without_top=without_top,
        top_in_fp32=top_in_fp32,
        runs=runs.count,
        emulated=", ".join(runs.trace.emulated) or None,
        caveats=tuple(_caveats(runs, math.sqrt(whole))),
    )


class _Runs:
    """The plain traced run, and its repetitions."""

    def __init__(self, job: Job, mode: str | None, gpu: str | None, begin: Callable[[str], None]) -> None:
        self._job, self._mode, self._gpu, self._begin = job, mode, gpu, begin
        self.count, self.repeatable = 0, True
        real, shadow, self.trace, keys = self._run("fp64", {})
        errors = {name: error(real[name], shadow[name]) for name in real}
        self.name = "gradients" if "gradients" in errors else max(errors, key=errors.__getitem__)
        self.real, self.shadow, self.rel = real[self.name], shadow[self.name], errors[self.name]
        self._size = size(self.shadow)
        if self.rel == math.inf:
            first = next(iter(findings(self.trace)), None)
            reason = f"It starts with this {first}" if first else "Its true value may be zero."
            raise UsageError(f"the error of {self.name} is not finite, so it has no shares. {reason}")
        self.ops = {keys[op.node]: op for op in self.trace.ops if op.node in keys and _may_round(op)}

    def _run(self, label: str, weights: Mapping[Key, float]) -> tuple[Results, Results, TraceRecord, Any]:
        self._begin(label)
        self.count += 1
        job, narrow = self._job, precision(self._mode, self._gpu) if self._mode else nullcontext()
        with job.fresh() as batch, narrow, trace(job.model, quiet=True) as run:
            running = session.active()
            assert running is not None
            with (
                Injector(running.provenance, weights) as injector,
                DrawsInFp32() if self._mode else nullcontext(),
            ):
                pairs = job.run(batch, lambda tensor: (copied(tensor), run.shadow(tensor)))
        return *unzip(pairs), run.record, injector.keys

    def effect(self, label: str, weight: Callable[[OpRecord], float]) -> float:
        """The result's relative error if each op made `weight` times its own error."""
        weights = {key: float(w) for key, op in self.ops.items() if (w := weight(op))}
        if not weights:
            return 0.0
        real, shadow, *_ = self._run(label, weights)
        self.repeatable &= distance(real[self.name], self.real) <= 0.1 * self.rel * self._size
        moved = relative(distance(shadow[self.name], self.shadow), self._size)
        if moved == math.inf:
            raise UsageError(
                f"the errors of {label} alone make {self.name} NaN or infinite, so it has no shares; trace "
                "the run and read its findings"
            )
        return moved

    def kept_in_fp32(self, part: Share) -> float | None:
        """The error of a real run with the part in fp32. None where it is so already, or cannot be alone."""
        job, module = self._job, self._job.modules.get(part.module)
        inner = any(op.site.module.startswith(f"{part.module}.") for op in self.ops.values())
        if self._mode in (None, "fp32") or module in (None, job.model) or (inner and not part.inside):
            return None
        assert self._mode is not None and module is not None
        self.count += 1
        region = in_fp32([module], tf32=self._mode == "tf32")
        # The code around the module may refuse an fp32 output, and 16-bit parameters refuse an fp32 input.
        with (
            suppress(RuntimeError),
            job.fresh() as batch,
            region,
            precision(self._mode, self._gpu),
            DrawsInFp32(),
        ):
            return error(job.run(batch, copied)[self.name], self.shadow)
        return None


def _may_round(op: OpRecord) -> bool:
    return bool(op.own.rel or (op.own.sampled and op.own.measured))


def _by_module(runs: _Runs, resolution: float) -> list[tuple[str, float, set[str]]]:
    """Each part's name, its effect and its modules, the largest first. Large parts are opened, top down."""
    parts: list[tuple[str, float, set[str]]] = []
    todo = [("", {op.site.module for op in runs.ops.values()})]
    while todo:
        groups = _divide(*todo.pop())
        for name, names in groups.items():
            rel = runs.effect(name or "the model", lambda op, names=names: op.site.module in names)  # type: ignore[misc]
            if len(names) > 1 and rel**2 >= resolution * runs.rel**2:
                todo.append((name, names))
            else:
                parts.append((name, rel, names))
    return sorted(parts, key=lambda part: -part[1])


def _divide(parent: str, names: set[str]) -> dict[str, set[str]]:
    """Modules by the child of `parent` that holds them. A group is named for the innermost one that does."""
    depth, groups = len(parent.split(".")) if parent else 0, defaultdict(set)
    for name in sorted(names):
        groups[".".join(name.split(".")[: depth + 1])].add(name)
    if len(groups) == 1 and len(names) > 1:
        return _divide(next(iter(groups)), names)
    return {name if len(group) > 1 else min(group): group for name, group in groups.items()}


def _by_cause(runs: _Runs) -> dict[str, float]:
    def fraction(op: OpRecord, cause: accuracy.Cause) -> float:
        parts = accuracy.shares(op)
        whole = sum(parts.values())
        return parts.get(cause, 0.0) / whole if 0 < whole < math.inf else float(cause is next(iter(parts)))

    energy = {
        cause.value: runs.effect(cause, lambda op, cause=cause: math.sqrt(fraction(op, cause))) ** 2  # type: ignore[misc]
        for cause in accuracy.Cause
    }
    whole, always = sum(energy.values()) or 1.0, (accuracy.Cause.PRECISION, accuracy.Cause.ORDER)
    ranked = sorted(energy.items(), key=lambda item: -item[1])
    return {cause: part / whole for cause, part in ranked if part or cause in always}


def _caveats(runs: _Runs, together: float) -> Iterator[str]:
    if sum(tensor.numel() for tensor in runs.real.values()) < _FEW_ELEMENTS:
        yield (
            "the result has so few elements that errors cancel or add up by chance, and another batch may "
            "give other shares; ask about the outputs or the gradients"
        )
    if not runs.rel**2 / _ADDS_UP <= together**2 <= runs.rel**2 * _ADDS_UP:
        yield (
            f"independent errors of these sizes would add up to {together:.1e}, not {runs.rel:.1e}; they "
            "interact, as when decisions flip or an error saturates, so the shares are only a ranking"
        )
    if not runs.repeatable:
        yield "the real run did not repeat, so the shares mix rounding with whatever differed between runs"
    if runs.trace.unaudited:
        yield (
            "some ops could not be followed in fp64, and have no share; the first is "
            f"{runs.trace.unaudited[0]}"
        )
    if any(step.summarised for step in runs.trace.steps):
        yield "the run has more ops than a trace keeps, and the later ones have no share"
    if all(tensor.dtype is torch.float64 for tensor in runs.real.values()) and not runs.ops:
        yield "the run is in fp64, the format of the reference, so its error cannot be measured"

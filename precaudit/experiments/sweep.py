"""`sweep`: a whole model in each precision mode, against one fp64 reference."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from precaudit import _torch
from precaudit.api.sweep import Output, Row, Sweep
from precaudit.api.trace import Trace, trace
from precaudit.emulate.modes import MODES, Mode, get_modes
from precaudit.emulate.overrides import no_attention_fast_path
from precaudit.emulate.precision import autocast, precision
from precaudit.emulate.tensor_cores import get_gpu
from precaudit.errors import UsageError, describe
from precaudit.experiments.draws import DrawsInFp32
from precaudit.experiments.errors import error_stats, relative_error
from precaudit.experiments.module_errors import (
    OutputWatch,
    by_module,
    gradient_errors,
    named_floats,
    narrowest,
)
from precaudit.experiments.running import LossFn, check_model, fresh_copy, left_alone, run_model
from precaudit.numerics.formats import get_format
from precaudit.numerics.stats import relative
from precaudit.records.ops import ErrorStats, OpRecord, Phase, Split
from precaudit.report.progress import progress
from precaudit.report.text import place

Tensors = dict[str, Tensor]


def sweep(
    model: nn.Module,
    batch: Any,
    loss_fn: LossFn | None = None,
    *,
    modes: Iterable[str] = tuple(MODES),
    gpu: str | None = None,
) -> Sweep:
    """Run an fp32 model in each mode, and measure its outputs and modules against fp64.

    `loss_fn(model, batch)` returns a scalar; with it, gradients are measured too. Without it the batch
    goes to the model, a tuple as `*args` and a dict as `**kwargs`. `gpu` is as in `precision`.

    Every mode gets the same random draws. The model, its buffers, its gradients and the RNG are left as
    they were. A mode that overflows or raises becomes a row that says so.

    A 16-bit draw is made in fp32 and rounded. No mode takes the fused path of torch's transformer layers, and
    fp16 runs without loss scaling unless `loss_fn` scales the loss.

    What would TF32 or bf16 cost this model's gradients?

    >>> import torch, precaudit
    >>> _ = torch.manual_seed(0)
    >>> model, x = torch.nn.Linear(16, 4), torch.randn(8, 16)
    >>> result = precaudit.sweep(model, x, lambda model, x: model(x).square().mean())
    >>> list(result)
    ['fp32', 'tf32', 'fp16', 'bf16']
    >>> result["fp32"].gradient.rel < 1e-5 < result["tf32"].gradient.rel < result["bf16"].gradient.rel
    True
    """
    check_model(model, loss_fn)
    get_gpu(gpu)
    if not (chosen := get_modes(modes)):
        raise UsageError(f"modes is empty; choose from {', '.join(MODES)}")
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and parameter.dtype != torch.float32:
            raise UsageError(
                f"{name} is {parameter.dtype}, but every mode starts from fp32; pass model.float()"
            )

    fp32, rows = MODES["fp32"], {}
    others = [mode for mode in chosen if mode != fp32]
    # The fused attention path hides its modules and zeroes padding, and only some modes would take it.
    with progress("sweep", 1 + len(others)) as begin, no_attention_fast_path():
        begin("fp32 and fp64")
        run = _Run(fp32)
        run.execute(model, batch, loss_fn, gpu)
        reference = run.shadow
        if not reference.outputs:
            raise UsageError("the model returned no floating-point tensor; pass a loss_fn that computes one")
        rows[fp32] = run.row(model, reference)
        for mode in others:
            begin(mode.name)
            run = _Run(mode)
            try:
                run.execute(model, batch, loss_fn, gpu)
            except Exception as error:  # the same code has just run in fp32, so the mode is to blame
                rows[mode] = run.failed_row(error)
            else:
                rows[mode] = run.row(model, reference)
    title = f"{type(model).__name__}, {'forward and backward' if reference.gradients else 'forward'}"
    return Sweep(title=title, rows=tuple(rows[mode] for mode in chosen), reference=_single(reference.outputs))


@dataclass
class _Results:
    outputs: Tensors = field(default_factory=dict)
    loss: Tensor | None = None
    gradients: Tensors = field(default_factory=dict)


class _Run:
    """One traced run of the model in one mode."""

    def __init__(self, mode: Mode) -> None:
        self.mode, self.real, self.shadow = mode, _Results(), _Results()
        self.trace: Trace | None = None
        self.module_errors: dict[str, float] = {}
        self.sparse: list[str] = []
        self.relu_flipped = False

    def execute(self, model: nn.Module, batch: Any, loss_fn: LossFn | None, gpu: str | None) -> None:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(loss_fn is not None),
            left_alone(model, loss_fn),
        ):
            batch = fresh_copy(batch)
            with precision(self.mode.name, gpu), trace(model, quiet=True) as run, DrawsInFp32():
                self.trace, watch = run, OutputWatch(model, run.shadow)
                with watch.watching():
                    result = run_model(model, batch, loss_fn)
                if not watch.outputs:
                    watch.keep(named_floats(result))
                self.real.outputs, self.shadow.outputs = watch.outputs, watch.shadows
                self.module_errors, self.relu_flipped = watch.errors, watch.relu_flipped
                if loss_fn is not None:
                    self._backward(model, result, run)

    def _backward(self, model: nn.Module, loss: Tensor, run: Trace) -> None:
        self.real.loss, self.shadow.loss = loss.detach(), run.shadow(loss)
        if loss.requires_grad:
            with autocast(None):  # as in a training loop, where only the forward pass is under autocast
                loss.backward()
        for name, parameter in model.named_parameters():
            if parameter.grad is not None and parameter.grad.layout != torch.strided:
                self.sparse.append(name)
            self.real.gradients |= named_floats(parameter.grad, name)
        if self.mode.name == "fp32":  # its shadows are the reference of every mode
            self.shadow.gradients = {name: run.shadow(grad) for name, grad in self.real.gradients.items()}

    def failed_row(self, error: Exception) -> Row:
        failure = f"raised {describe(error)}{self._first_nonfinite()}"
        return Row(mode=self.mode.name, trace=self.trace, failure=failure)

    def row(self, model: nn.Module, reference: _Results) -> Row:
        assert self.trace is not None
        real, output = self.real, _single(self.real.outputs)
        shapes, expected = (
            {n: tuple(t.shape) for n, t in side.outputs.items()} for side in (real, reference)
        )
        if shapes != expected:
            failure = f"rounding changed a decision, and the output has shapes {shapes} instead of {expected}"
            return Row(mode=self.mode.name, output=output, trace=self.trace, failure=failure)
        with _torch.unobserved():
            errors = {name: relative_error(t, reference.outputs[name]) for name, t in real.outputs.items()}
            # A scalar beside real outputs is usually the loss, whose error is one lucky or unlucky draw.
            worst = max(errors, key=lambda name: (real.outputs[name].numel() > 1, errors[name]))
            error = error_stats(
                real.outputs[worst], reference.outputs[worst], get_format(real.outputs[worst].dtype)
            )
            gradient: ErrorStats | None = None
            of_modules: dict[str, float] = {}
            if reference.gradients:
                gradient, of_modules = gradient_errors(real.gradients, reference.gradients)
            loss = (
                None
                if real.loss is None or reference.loss is None
                else relative_error(real.loss, reference.loss)
            )
            notes = tuple(self._notes(reference, worst, error.rel, gradient))
        forward = [op for op in self.trace.ops if op.site.phase is Phase.FORWARD]
        return Row(
            mode=self.mode.name,
            output=output,
            trace=self.trace,
            error=error,
            loss=loss,
            gradient=gradient,
            effective_format=narrowest(forward),
            split=_split(forward),
            modules=by_module(model, forward, self.module_errors, of_modules),
            emulated=", ".join(self.trace.record.emulated) or None,
            failure=self._failure(
                {"the output": error.rel, "the loss": loss, "the gradients": gradient and gradient.rel}
            ),
            notes=notes,
        )

    def _failure(self, errors: dict[str, Any]) -> str | None:
        real = self.real
        tensors = {
            "the output": real.outputs.values(),
            "the loss": [real.loss],
            "the gradients": real.gradients.values(),
        }
        for what, rel in errors.items():
            if rel == math.inf and not all(t is None or t.isfinite().all() for t in tensors[what]):
                return f"NaN or infinity in {what}{self._first_nonfinite()}"
        return None

    def _first_nonfinite(self) -> str:
        """Where the run first left the finite numbers although fp64 did not."""
        found = [
            (op, op.nonfinite)
            for op in (self.trace.ops if self.trace is not None else ())
            if op.nonfinite and math.isfinite(op.nonfinite.true_low) and math.isfinite(op.nonfinite.true_high)
        ]
        # A mask's lowest fp32 number becomes -inf in 16 bits and does no harm, so it is the last suspect.
        for op, values in sorted(found, key=lambda pair: pair[1].true_low < -1e30):
            size, fmt = max(-values.true_low, values.true_high), get_format(op.dtype)
            if size <= fmt.max:
                return f", after a non-finite result of {place(op.site)}"
            limit = f"{fmt.name} ends at {fmt.max:.5g}"
            return f", after an overflow in {place(op.site)}: it reaches {size:.3g}, and {limit}"
        return ""

    def _notes(
        self, reference: _Results, worst: str, rel: float, gradient: ErrorStats | None
    ) -> Iterator[str]:
        assert self.trace is not None
        if len(self.real.outputs) > 1:
            yield f"of {len(self.real.outputs)} outputs, the figures are for {worst!r}"
        if any(t.isnan().any() for t in reference.outputs.values()):
            yield "the output holds NaN even in fp64; elements that are NaN in both count as correct"
        if self.sparse:
            yield f"sparse gradients were not measured: {', '.join(self.sparse)}"
        elif self.real.loss is not None and not reference.gradients:
            yield "no parameter got a gradient from the loss"
        if self.relu_flipped and gradient and 10 * rel < gradient.rel < math.inf:
            yield "rounding moved some inputs of a ReLU across zero, which changes their gradients outright"
        drift = relative_error(self.shadow.outputs[worst], reference.outputs[worst])
        if drift > rel / 2:
            yield (
                f"even in fp64 this run is {drift:.1e} from the reference, so its error is not only "
                "rounding; look for constants or branches that depend on the dtype, or for state or a "
                "random generator that the model keeps to itself"
            )
        if self.mode.name != "fp32" and narrowest(self.trace.ops) == "fp32":
            yield f"no op was seen to run in {self.mode.name}"
        if self.trace.unaudited:
            yield "some ops could not be followed in fp64, so errors may be understated: see .trace.unaudited"


def _single(tensors: Tensors) -> Output:
    return next(iter(tensors.values())) if len(tensors) == 1 else tensors


def _split(ops: list[OpRecord]) -> Split:
    terms = ("operand_rounding", "output_rounding", "accumulation", "narrow_accumulation")
    finite = [op for op in ops if op.norm and math.isfinite(op.own.rel)]
    return Split(
        0.0, *(math.hypot(*(relative(getattr(op.split, t), op.norm) for op in finite)) for t in terms)
    )

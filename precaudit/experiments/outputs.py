"""`check_outputs`: another runtime's arrays, held against the model's shadow and PyTorch's own error."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from precaudit.api.compare import Comparison
from precaudit.api.trace import Trace, trace
from precaudit.capture.observe.models import leaves
from precaudit.diagnose.compare import magnitude
from precaudit.diagnose.compare.magnitude import Measured
from precaudit.emulate.modes import get_mode
from precaudit.emulate.precision import precision
from precaudit.errors import UsageError
from precaudit.experiments.arrays import named_arrays, position
from precaudit.experiments.errors import error_of, index_of, norm
from precaudit.experiments.running import (
    called_modules_left_alone,
    check_model,
    device_of,
    fresh_copy,
    left_alone,
    run_model,
)
from precaudit.numerics.formats import Format, format_of
from precaudit.numerics.rounding import round_to
from precaudit.report.text import listed

_NARROWER = {"fp32": ("tf32", "bf16"), "tf32": ("bf16",), "fp16": ("bf16",), "bf16": ()}
"""The modes to try if `mode` does not explain a gap. fp16 errs about as much as TF32."""
_INDICES_SHOWN = 8
_LARGE, _APART = 100, 8
"""Elements stand out if they are this large, and this many times the next smaller one."""


def check_outputs(model: Callable[..., Any], batch: Any, outputs: Any, *, mode: str = "fp32") -> Comparison:
    """Tell whether another runtime, such as ONNX Runtime or a port, is further off than rounding explains.

    `model` is called on `batch`, as by `check_models`, and is run a. Run b is `outputs`: an array, a
    structure like the model's output, or the path of a `.npy`, `.npz` or `.safetensors` file. A key that
    names one of the model's modules gives that module's output, by which a difference is placed.

    The yardstick is the error that PyTorch itself makes in `mode`. Nothing inside the other runtime is seen,
    so a bug that is no larger than that passes; `resolution` says how large one could be.

    A bare array, or the key "output 0", stands for the model's first output. Integer arrays are not compared.
    An error of up to 4 times the yardstick is rounding. One of over 30 times is `different_math`, with more
    room for long sums and tiny arrays. The verdict is `undetermined` in between, and if the model draws
    random numbers, has an unchecked op, or is itself off by 10%.

    >>> import torch, precaudit
    >>> _ = torch.manual_seed(0)
    >>> model, x = torch.nn.Linear(16, 8), torch.randn(32, 16)
    >>> weight, bias = (parameter.detach().numpy() for parameter in model.parameters())
    >>> print(precaudit.check_outputs(model, x, (x.numpy()[:, None] * weight).sum(2) + bias).verdict)
    reduction_order
    >>> print(precaudit.check_outputs(model, x, x.numpy() @ weight.T).verdict)  # it forgets the bias
    different_math
    """
    if not callable(model) or isinstance(model, type):
        raise UsageError(f"model must be a torch.nn.Module or a function, not {type(model).__name__}")
    if isinstance(model, nn.Module):
        check_model(model)
    mode, theirs = get_mode(mode).name, named_arrays(outputs)
    run, results = _traced(model, batch, theirs, mode)
    skipped = [name for name, tensor in theirs.items() if not tensor.is_floating_point()]
    record = magnitude.compare(run.record, results, mode, _in_narrower(model, batch, theirs, mode), skipped)
    return Comparison(**vars(record))


def _in_narrower(
    model: Callable[..., Any], batch: Any, theirs: dict[str, Tensor], mode: str
) -> Iterator[tuple[str, list[Measured]]]:
    for other in _NARROWER[mode]:
        with suppress(RuntimeError):  # a model need not run in a mode that nobody asked for
            yield other, _traced(model, batch, theirs, other)[1]


@dataclass
class _Ours:
    real: Tensor
    shadow: Tensor
    module: str | None


def _traced(
    model: Callable[..., Any], batch: Any, theirs: dict[str, Tensor], mode: str
) -> tuple[Trace, list[Measured]]:
    """The arrays' errors beside PyTorch's, in the order in which the model makes them."""
    module = model if isinstance(model, nn.Module) else None
    ours: dict[str, _Ours] = {}
    tracing = trace(module, quiet=True)

    def keep(name: str, tensor: Tensor, owner: str | None) -> None:
        if name in theirs and tensor.is_floating_point():
            ours[name] = _Ours(tensor.detach().to("cpu", copy=True), tracing.shadow(tensor).cpu(), owner)

    def hook(name: str) -> Callable[..., None]:
        def leaving(part: nn.Module, args: Any, output: Any) -> None:
            if name in ours:
                raise UsageError(f"the module {name!r} is called more than once, so its output is ambiguous")
            floating = [tensor for _, tensor in leaves(output) if tensor.is_floating_point()]
            if floating:
                keep(name, floating[0], name)

        return leaving

    with ExitStack() as undo:
        undo.enter_context(left_alone(nn.Module() if module is None else module, model))
        undo.enter_context(called_modules_left_alone(module))
        for name, part in module.named_modules() if module is not None else ():
            if name and name in theirs:
                undo.enter_context(part.register_forward_hook(hook(name)))
        given = fresh_copy(batch, device_of(module))
        with torch.no_grad(), precision(mode), tracing:
            returned = dict(leaves(run_model(model, given)))
            for index, (name, tensor) in enumerate(returned.items()):
                keep(name, tensor, None)
                keep(position(index), tensor, None)
    floating = [name for name, tensor in theirs.items() if tensor.is_floating_point()]
    if not floating:
        raise UsageError("outputs holds only integers; give the logits from which they were chosen")
    if unknown := [name for name in floating if name not in ours]:
        known = listed([repr(name) for name in returned if name]) or f"a single tensor, {position(0)!r}"
        raise UsageError(
            f"{listed([repr(name) for name in unknown])} in outputs is no floating-point output, "
            f"and no module that it calls. The model returns {known}"
        )
    return tracing, [part for name, found in ours.items() for part in _parts(name, found, theirs[name])]


def _parts(name: str, ours: _Ours, theirs: Tensor) -> Iterator[Measured]:
    """The whole array, and the rest of one with a mask or outliers, whose rounding would hide all else."""
    if theirs.shape != ours.real.shape:
        raise UsageError(
            f"{name} has the shape {tuple(theirs.shape)}, and the model gives {tuple(ours.real.shape)}"
        )
    stored = format_of(theirs.dtype)
    if stored is None or not theirs.numel():
        raise UsageError(f"{name} is empty or of {theirs.dtype}, which cannot be checked")
    yield _measured(name, ours, theirs, stored, torch.ones_like(theirs, dtype=torch.bool))
    sizes = ours.shadow.abs().nan_to_num(0, 0)
    large = sizes[sizes >= _LARGE / _APART].unique()
    below = torch.cat([large.new_full((1,), _LARGE / _APART), large])[:-1]
    if len(apart := large[large >= _APART * below]) and (rest := sizes < apart[0]).any():
        yield _measured(f"{name} below {apart[0]:.0e}", ours, theirs, stored, rest)


def _measured(name: str, ours: _Ours, theirs: Tensor, stored: Format, counted: Tensor) -> Measured:
    real, shadow, theirs = (tensor.where(counted, 0) for tensor in (ours.real, ours.shadow, theirs))
    error, true = error_of(theirs, shadow)
    own = error_of(real, shadow)[0]
    # The other runtime has to store its result, in a dtype that may be narrower than PyTorch's.
    yardstick = torch.maximum(own.abs(), (round_to(true, stored) - true).abs())
    beyond = (error.abs() > magnitude.FEW * yardstick.max()).flatten().nonzero()[:, 0]
    return Measured(
        name=name,
        module=ours.module,
        elements=int(counted.sum()),
        size=norm(true),
        gap=norm(error_of(theirs, real.double())[0]),
        error=norm(error),
        own_error=norm(own),
        yardstick=norm(yardstick),
        peak=float(error.abs().max()),
        peak_yardstick=float(yardstick.max()),
        beyond=len(beyond),
        first_beyond=tuple(index_of(int(position), error) for position in beyond[:_INDICES_SHOWN]),
        is_narrow=min(theirs.element_size(), ours.real.element_size()) < 4,
    )

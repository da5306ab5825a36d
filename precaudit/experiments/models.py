"""`check_models`: two models or functions, one batch, one verdict."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from precaudit import _torch
from precaudit.api.compare import Comparison
from precaudit.api.trace import Trace, Tracing, watch
from precaudit.capture.observe.models import leaves
from precaudit.capture.reference.originals import Originals
from precaudit.errors import UsageError
from precaudit.experiments import reruns
from precaudit.experiments.running import (
    LossFn,
    MakeOptimizer,
    called_modules_left_alone,
    check_model,
    check_training,
    device_of,
    fresh_copy,
    left_alone,
    plain_sgd,
    run_model,
)
from precaudit.records.ops import Site
from precaudit.records.reproducer import requests
from precaudit.report import terminal
from precaudit.report.progress import progress

Model = Callable[..., Any]


def check_models(
    a: Model,
    b: Model,
    batch: Any,
    loss_fn: LossFn | None = None,
    *,
    optimizer: MakeOptimizer | None = None,
    steps: int = 1,
    keep_inputs: str | Site | Sequence[str | Site] | None = None,
    keep_mb: float = requests.DEFAULT_MB,
) -> Comparison:
    """Tell whether two models, or two functions, differ by rounding or by a real difference, and where.

    Each is called on `batch`: a tuple as `*args`, a mapping as `**kwargs`. With `loss_fn(model, batch)`, that
    is called instead, and the gradients are compared too. `optimizer` makes an optimizer from parameters, for
    `steps` updates; without one, several steps use SGD. Both runs get the same random numbers, and the models
    and the random state are left as they were. `keep_inputs` and `keep_mb` are those of `trace`.

    The batch is moved to each model's device, and cast to its dtype if the model refuses it otherwise. The
    models stay in their modes, so call `eval()` to leave dropout out. A copy of each model's weights is kept
    in host memory. Put the original first, which saves a rerun.

    One model may be the other cast, quantised, merged with its adapter, or ported. Here the bf16 model is
    the fp32 one up to rounding, until it gets another GELU, whose effect is far smaller than that rounding:

    >>> import copy, torch, precaudit
    >>> _ = torch.manual_seed(0)
    >>> model, x = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.GELU()), torch.randn(8, 16)
    >>> loaded = copy.deepcopy(model).bfloat16()
    >>> print(precaudit.check_models(model, loaded, x).verdict)
    reduced_precision
    >>> loaded[1].approximate = "tanh"
    >>> diff = precaudit.check_models(model, loaded, x)
    >>> print(diff.verdict, diff.origin.op)
    different_math aten.gelu
    """
    _check(a, b, loss_fn, optimizer, steps)
    as_functions = not all(
        isinstance(m, nn.Module) and not isinstance(m, torch.jit.ScriptModule) for m in (a, b)
    )
    keeping = requests.options(keep_inputs, keep_mb)
    job = _Job(batch, loss_fn, optimizer or (plain_sgd if steps > 1 else None), steps, as_functions, keeping)
    kept: dict[int, Originals] = {}
    with progress("check_models", None) as begin:

        def attempt(index: int, plan: reruns.Plan) -> reruns.Traced:
            begin(f"tracing {'ab'[index]}{' again' * (index in kept)}")
            originals = kept[1 - index] if plan.from_other else None
            if originals is not None:
                originals.tables = index == 1
            traced = job.run((a, b)[index], originals, plan)
            kept[index] = traced.originals
            return traced

        return reruns.settle(attempt, terminal.say)


def _check(a: object, b: object, loss_fn: object, optimizer: object, steps: object) -> None:
    check_training(optimizer, steps)
    if loss_fn is not None and not callable(loss_fn):
        raise UsageError(f"loss_fn must be a function of (model, batch), not {type(loss_fn).__name__}")
    training = optimizer is not None or steps != 1
    if training and loss_fn is None:
        raise UsageError(
            "an optimizer and steps need loss_fn(model, batch), which returns the loss to minimise"
        )
    for label, model in (("a", a), ("b", b)):
        if not callable(model) or isinstance(model, type):
            raise UsageError(f"{label} must be a torch.nn.Module or a function, not {type(model).__name__}")
        if isinstance(model, nn.Module):
            check_model(model)
        if training and not (
            isinstance(model, nn.Module) and any(p.requires_grad for p in model.parameters())
        ):
            raise UsageError(
                f"an optimizer and steps need a model with parameters to train, and {label} has none"
            )


@dataclass
class _Job:
    batch: Any
    loss_fn: LossFn | None
    optimizer: MakeOptimizer | None
    steps: int
    as_functions: bool
    """Nothing records what a function or a TorchScript module returns unless it is watched."""
    keeping: dict[str, object]
    _casting: set[int] = field(default_factory=set)
    """The `id` of the models that refuse the batch in its own dtype."""

    def run(self, model: Model, originals: Originals | None, plan: reruns.Plan) -> reruns.Traced:
        module = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
        module = module if isinstance(module, nn.Module) else None
        kept = Originals()
        options = {"own_only": False, "detailed_steps": self.steps, "kept": kept}
        options |= self.keeping | plan.switches
        tracing = Tracing(module, True, options | {"originals": originals})
        dtype = _dtype_of(module)
        try:
            self._trace(tracing, model, module, dtype if id(model) in self._casting else None)
        except (RuntimeError, ValueError):  # recurrent layers raise the latter
            given = {t.dtype for _, t in leaves(self.batch) if t.is_floating_point()}
            if id(model) in self._casting or dtype is None or given <= {dtype}:
                raise
            self._casting.add(id(model))
            return self.run(model, originals, plan)
        return reruns.Traced(tracing, kept)

    def _trace(
        self, tracing: Tracing, model: Model, module: nn.Module | None, dtype: torch.dtype | None
    ) -> Trace:
        with ExitStack() as undo:
            undo.enter_context(left_alone(nn.Module() if module is None else module, model, self.loss_fn))
            undo.enter_context(called_modules_left_alone(module))
            undo.enter_context(torch.enable_grad() if self.loss_fn else nullcontext())
            optimizer = self.optimizer(module.parameters()) if self.optimizer and module is not None else None
            batches = [fresh_copy(self.batch, device_of(module)) for _ in range(self.steps)]
            with tracing:
                for batch in batches:
                    if optimizer:
                        optimizer.zero_grad()
                    self._step(model, batch, dtype, undo)
                    if optimizer:
                        optimizer.step()
        return tracing

    def _step(self, model: Model, batch: Any, dtype: torch.dtype | None, undo: ExitStack) -> None:
        given = batch if dtype is None else _torch.tree_map(lambda leaf: _cast(leaf, dtype), batch)
        result = run_model(model, given, self.loss_fn)
        if self.loss_fn is None:
            if self.as_functions:
                if next(leaves(result), None) is None:
                    raise UsageError(f"a function must return tensors, not {type(result).__name__}")
                watch("result", result)
            return
        if watch("loss", result).requires_grad:
            for leaf in _leaves_behind(result):  # a function's own weights belong to no model
                undo.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None
            result.backward()
            for name, tensor in leaves(batch, "batch"):
                if tensor.grad is not None:
                    watch(f"gradient of {name}", tensor.grad)


def _leaves_behind(loss: Tensor) -> Iterator[Tensor]:
    todo, seen = [loss.grad_fn], set()
    while todo:
        if (node := todo.pop()) is not None and node not in seen:
            seen.add(node)
            todo += [following for following, _ in node.next_functions]
            if (leaf := getattr(node, "variable", None)) is not None:
                yield leaf


def _cast(leaf: Any, dtype: torch.dtype) -> Any:
    return leaf.to(dtype) if isinstance(leaf, Tensor) and leaf.is_floating_point() else leaf


def _dtype_of(module: nn.Module | None) -> torch.dtype | None:
    tensors = (*module.parameters(), *module.buffers()) if module is not None else ()
    return next((t.dtype for t in tensors if t.is_floating_point() and t.dtype.itemsize > 1), None)

"""The results of one run that `budget` and `advise` can be asked about, and their errors."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from precaudit import _torch
from precaudit.capture.observe.models import walk
from precaudit.emulate.precision import autocast
from precaudit.errors import UsageError
from precaudit.experiments.errors import error_of, norm
from precaudit.experiments.module_errors import named_floats
from precaudit.experiments.running import LossFn, fresh_copy, left_alone, run_model
from precaudit.numerics.stats import relative

Tensors = dict[str, Tensor]
Results = dict[str, Tensors]
"""By name. The tensors of one result count as one vector."""

_LISTED = 6


@dataclass
class Job:
    """A model, a batch, and the result that matters."""

    model: nn.Module
    batch: Any
    loss_fn: LossFn | None
    result: str | None
    modules: dict[str, nn.Module] = field(init=False)

    def __post_init__(self) -> None:
        if self.result is not None and not isinstance(self.result, str):
            raise UsageError(f"result must be a name, such as 'loss', not {type(self.result).__name__}")
        self.modules = dict(walk(self.model))

    @contextmanager
    def fresh(self) -> Iterator[Any]:
        """Context for one run from the same start. It yields the batch; enter it outside any trace."""
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(self.loss_fn is not None),
            left_alone(self.model, self.loss_fn),
        ):
            yield fresh_copy(self.batch)

    def run(self, batch: Any, keep: Callable[[Tensor], Any]) -> dict[str, dict[str, Any]]:
        """Run once, and give what `keep` takes from each tensor of the results."""
        result = self.result
        outputs: dict[str, Any] = {}
        inner: dict[str, Any] = {}

        def kept(value: Any, name: str = "") -> dict[str, Any]:
            return {path: keep(tensor) for path, tensor in named_floats(value, name).items()}

        def returned(module: nn.Module, args: Any, output: Any) -> None:
            # Kept at once, because later code may change them in place.
            if module is self.model and not outputs and (result or self.loss_fn is None):
                outputs.update(kept(output))
            elif result and module is self.modules.get(result) and not inner:
                inner.update(kept(output))

        with register_module_forward_hook(returned):
            value = run_model(self.model, batch, self.loss_fn)
        found = {name: {name: tensor} for name, tensor in outputs.items()}
        if self.loss_fn is not None:
            found["loss"] = kept(value, "loss")
            if result in (None, "gradients") or result.endswith(".grad"):
                gradients = {name: keep(grad) for name, grad in self._backward(value).items()}
                found |= {"gradients": gradients} if gradients else {}
                found |= {result: {result: gradients[result]}} if result in gradients else {}
        if result is None and not found:
            raise UsageError("the model returned no floating-point tensor; pass a loss_fn that computes one")
        if result is None:
            return found
        if result not in found and not inner:
            raise UsageError(self._no_such(result, list(found)))
        return {result: found.get(result) or inner}

    def _backward(self, loss: Tensor) -> Tensors:
        if loss.requires_grad:
            with autocast(None):  # as in a training loop, where only the forward pass is under autocast
                loss.backward()
        grads = {f"{name}.grad": p.grad for name, p in self.model.named_parameters() if p.grad is not None}
        sparse = [name for name, grad in grads.items() if grad.layout != torch.strided]
        if sparse and self.result in (None, "gradients", *sparse):
            raise UsageError(f"{sparse[0]} is sparse and has no fp64 shadow; pass another result=")
        return named_floats(grads)

    def _no_such(self, result: str, names: list[str]) -> str:
        listed = ", ".join(map(repr, names[:_LISTED]))
        gradients = (
            "'gradients', a parameter's name with '.grad'" if self.loss_fn else "with a loss_fn 'gradients'"
        )
        return (
            f"there is no result {result!r}; choose from {listed}, the name of a module that runs, or "
            f"{gradients}"
        )


def copied(tensor: Tensor) -> Tensor:
    with _torch.unobserved():
        return tensor.detach().clone()


def distance(actual: Tensors, reference: Tensors) -> float:
    """The L2 norm of the difference. A missing tensor counts as zero; another shape is infinitely far."""
    gaps = []
    for name, true in reference.items():
        found = actual[name] if name in actual else torch.zeros_like(true)
        if found.shape != true.shape:
            return math.inf
        masked = _masked(true) & _masked(found)
        gaps.append(norm(error_of(found, true)[0].masked_fill_(masked, 0)))
    return math.hypot(*gaps)


def size(reference: Tensors) -> float:
    return math.hypot(*(norm(t.masked_fill(_masked(t), 0).nan_to_num_(0, 0, 0)) for t in reference.values()))


def _masked(tensor: Tensor) -> Tensor:
    """A mask's lowest float would swamp a norm."""
    return tensor < -1e30 if tensor.dtype is not torch.float16 else tensor <= torch.finfo(torch.float16).min


def error(actual: Tensors, reference: Tensors) -> float:
    return relative(distance(actual, reference), size(reference))


def unzip(pairs: dict[str, dict[str, tuple[Tensor, Tensor]]]) -> tuple[Results, Results]:
    first, second = (
        {name: {n: p[i] for n, p in part.items()} for name, part in pairs.items()} for i in (0, 1)
    )
    return first, second

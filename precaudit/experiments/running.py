"""Running the user's model on a batch, again and again from the same start."""

import copy
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from precaudit import _torch
from precaudit.capture.intercept.unseen import Unseen
from precaudit.capture.regions import graphs
from precaudit.errors import UsageError
from precaudit.rules.repeats.state import State

LossFn = Callable[[Any, Any], Tensor]
MakeOptimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]


def check_model(model: object, loss_fn: object = None) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if loss_fn is not None and not callable(loss_fn):
        raise UsageError(f"loss_fn must be a function of (model, batch), not {type(loss_fn).__name__}")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise UsageError(f"{name} is not initialised yet; run the model once first")
        if tensor.is_meta:
            raise UsageError(f"{name} is on the meta device and has no values; load the weights first")


def check_training(optimizer: object, steps: object) -> None:
    if not isinstance(steps, int) or steps < 1:
        raise UsageError(f"steps must be a positive integer, not {steps!r}")
    if optimizer is not None and not callable(optimizer):
        raise UsageError(
            "optimizer must make an optimizer from parameters, as in lambda params: torch.optim.Adam(params)"
        )


def plain_sgd(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.01)


def run_model(model: Callable[..., Any], batch: Any, loss_fn: LossFn | None = None) -> Any:
    """The scalar `loss_fn(model, batch)`; without one, the model's output on the batch.

    A tuple goes to the model as `*args` and a mapping as `**kwargs`.
    """
    if loss_fn is None:
        if isinstance(batch, tuple):
            return model(*batch)
        return model(**batch) if isinstance(batch, Mapping) else model(batch)
    loss = loss_fn(model, batch)
    if not isinstance(loss, Tensor):
        raise UsageError(f"loss_fn must return a scalar tensor, not {type(loss).__name__}")
    if loss.numel() != 1 or not loss.is_floating_point():
        found = f"{loss.dtype} of shape {tuple(loss.shape)}"
        raise UsageError(f"loss_fn must return a floating-point scalar, not {found}")
    return loss


def device_of(module: nn.Module | None) -> torch.device | None:
    """None also for a model that is spread over several."""
    devices = {t.device for t in module.parameters()} if module is not None else set()
    return devices.pop() if len(devices) == 1 else None


def fresh_copy(batch: Any, device: torch.device | None = None) -> Any:
    """The batch with its own tensors, so that a run can neither change them nor give them gradients."""

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().to(device, copy=True).requires_grad_(leaf.requires_grad)
        if isinstance(leaf, MutableMapping):  # such as a tokenizer's output
            leaf = copy.copy(leaf)
            leaf.update(fresh_copy(dict(leaf), device))
        return leaf

    return _torch.tree_map(copied, batch)


@contextmanager
def left_alone(model: nn.Module, *code: Any) -> Iterator[None]:
    """Start with no gradients. On exit, put back the global generators and all that the model can change.

    `code` is what else the block calls, such as a loss. Enter it outside any trace. Two such blocks in a row
    start from the same state.
    """
    with ExitStack() as undo:
        _remember(model, [*code, *_torch.global_module_hooks()], undo)
        yield


@contextmanager
def called_modules_left_alone(known: nn.Module | None) -> Iterator[None]:
    """Beyond `left_alone`: the modules that a function or a loss turns out to call."""
    seen = set(known.modules()) if known is not None else set()
    with ExitStack() as undo:

        def calling(module: nn.Module, args: Any = ()) -> None:
            if module not in seen:
                seen.update(module.modules())
                with _torch.unobserved():
                    _remember(module, [], undo)

        hook = nn.modules.module.register_module_forward_pre_hook
        Unseen(lambda stack: stack.callback(hook(calling).remove)).install(undo)
        graphs.listeners.append(calling)
        undo.callback(graphs.listeners.remove, calling)
        yield


def _remember(model: nn.Module, code: list[Any], undo: ExitStack) -> None:
    tensors = [*model.parameters(), *model.buffers()]
    parts = [part for tensor in tensors for _, part in _torch.plain_parts(tensor)]
    grads = {id(parameter.grad) for parameter in model.parameters()}  # which are only set aside
    state = State([model, *tensors, *parts, *code], spared=grads)
    # The user has asked for these runs, so each of them may write to a log.
    if used_up := [value for value in state.one_way if not isinstance(value, io.IOBase)]:
        raise UsageError(
            f"the model or its loss uses a {type(used_up[0]).__name__}, whose state cannot be put back, so "
            "the runs would not start alike; keep that state in a list or a number"
        )
    undo.callback(state.restore)
    for parameter in model.parameters():
        undo.callback(setattr, parameter, "grad", parameter.grad)
        parameter.grad = None

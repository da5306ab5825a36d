"""Running the user's model on a batch, again and again from the same start."""

import copy
import random
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from precaudit._torch import tree_map
from precaudit.errors import UsageError

LossFn = Callable[[Any, Any], Tensor]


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


def run_model(model: nn.Module, batch: Any, loss_fn: LossFn | None = None) -> Any:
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


def fresh_copy(batch: Any) -> Any:
    """The batch with its own tensors, so that a run can neither change them nor give them gradients."""

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.detach().clone().requires_grad_(leaf.requires_grad)
        if isinstance(leaf, MutableMapping):  # such as a tokenizer's output
            leaf = copy.copy(leaf)
            leaf.update(fresh_copy(dict(leaf)))
        return leaf

    return tree_map(copied, batch)


@contextmanager
def left_alone(model: nn.Module) -> Iterator[None]:
    """Start with no gradients. On exit, put back parameters, buffers, gradients and the global RNGs.

    Enter it outside any trace. Two such blocks in a row start from the same state.
    """
    tensors = [*model.parameters(), *model.buffers()]
    gpus = sorted({t.device.index for t in tensors if t.is_cuda})
    if not gpus and torch.cuda.is_initialized():
        gpus = [torch.cuda.current_device()]
    with ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            # A forward pass may rebind a buffer, as caches and moving averages do.
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                undo.callback(setattr, module, name, buffer)
        for tensor in tensors:
            undo.callback(_put_back, tensor, tensor.detach().clone())
        for parameter in model.parameters():
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        yield


def _put_back(tensor: Tensor, saved: Tensor) -> None:
    # Through `.data`, so that a graph which the user built earlier can still run backward.
    if tensor.shape != saved.shape or tensor.layout != torch.strided:
        tensor.data = saved
    elif not torch.equal(tensor, saved):
        tensor.data.copy_(saved)

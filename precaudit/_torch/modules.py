"""Modules, their hooks, and what only their callers' frames tell."""

import sys
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def is_replica(module: torch.nn.Module) -> bool:
    """Whether `DataParallel` made this module."""
    return module.__dict__.get("_is_replica", False)


WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}
"""Torch's wrapper classes by name, and the child that each wraps."""


def hooked_keywords() -> dict[str, Any]:
    """The keyword arguments of the module call whose global pre-hook is running; torch does not pass them."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__") != "torch.nn.modules.module":
        frame = frame.f_back
    return frame.f_locals.get("kwargs") or {}


def _caller() -> tuple[str, str]:
    """The module and the function that called the running op."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("precaudit."):
        frame = frame.f_back
    return frame.f_globals.get("__name__", ""), frame.f_code.co_name


def calling_function() -> str:
    """The name of the function in `torch.nn.functional` that called the running op, or "" if none did."""
    module, function = _caller()
    return function if module == "torch.nn.functional" else ""


def is_seeding_backward() -> bool:
    """Whether `backward`, and not `autograd.grad`, is making the gradient of the loss that it was given."""
    frame = sys._getframe(1)
    while frame.f_back is not None:
        if frame.f_code.co_name == "_make_grads" and frame.f_globals.get("__name__") == "torch.autograd":
            return frame.f_back.f_code.co_name == "backward"
        frame = frame.f_back
    return False


def fills_by_hand(tensor: Tensor) -> bool:
    """Whether the caller copies a list of integers into a new tensor itself: CTC's lengths, DDP's buckets."""
    caller = _caller()
    if caller == ("torch.nn.functional", "ctc_loss"):  # the lengths take the loss's dtype
        return True
    return caller[0] == "torch.nn.parallel.distributed" and not tensor.is_floating_point()


BatchNormBase = torch.nn.modules.batchnorm._BatchNorm


def global_module_hooks() -> list[Any]:
    home = torch.nn.modules.module
    return [*home._global_forward_pre_hooks.values(), *home._global_forward_hooks.values()]


def global_optimizer_hooks() -> list[Any]:
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    return [*_global_optimizer_pre_hooks, *_global_optimizer_post_hooks]


MODULE_COMPILED = torch.nn.Module, "_compiled_call_impl"
"""The attribute in which `Module.compile()` leaves the function that replaces the module's call."""


GLOBAL_HOOK_WARNING = torch.nn.modules.module, "_has_any_global_hook"
"""The function by which a compiled module decides to warn that global hooks fire twice."""


def modules_being_called() -> Iterator[torch.nn.Module]:
    """Those whose calls led here, the innermost first."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        if frame.f_code is torch.nn.Module._call_impl.__code__:
            yield frame.f_locals["self"]
        frame = frame.f_back


def stepping_optimizer() -> torch.optim.Optimizer | None:
    """The optimizer inside whose `step` this runs, as a closure does. Its pre-hooks are past."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_qualname == "Optimizer.profile_hook_step.<locals>.wrapper":
            names = frame.f_locals
            return None if "out" in names else names["self"]  # with a result, it has updated already
    return None


def children_of(module: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    """`named_children()`, in no time for a module that has none. A trace asks several times a step."""
    return list(module.named_children()) if module._modules else []


def members_of(module: torch.nn.Module) -> tuple[Any, Any]:
    """The module's own parameters and buffers, each as pairs of a name and a tensor or None."""
    return module._parameters.items(), module._buffers.items()

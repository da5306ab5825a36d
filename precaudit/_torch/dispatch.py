"""The dispatcher, its modes and autograd."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from operator import methodcaller
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

no_dispatch = torch._C._DisableTorchDispatch
"""Context: ops bypass every dispatch mode."""

sequence_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
"""The number that this thread's next autograd node will get."""

current_node: Callable[[], Any] = torch._C._current_autograd_node
"""The autograd node that is running, or None."""

graph_task: Callable[[], int] = torch._C._current_graph_task_id
"""The id of the backward pass that is running, or -1."""


def _keys(*keys: DispatchKey) -> DispatchKeySet:
    found = DispatchKeySet(keys[0])
    for key in keys[1:]:
        found = found | DispatchKeySet(key)
    return found


def _key(name: str) -> Any:
    return torch._C._parse_dispatch_key(name)


_AUTOCAST = _keys(_key("AutocastCPU"), _key("AutocastCUDA"))

_AUTOGRAD = _keys(*map(_key, ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView")))

_PYTHON = _keys(DispatchKey.Python, _key("PythonTLSSnapshot"))

_LAZY_VIEWS = _keys(*map(_key, ("Conjugate", "Negative", "ZeroTensor")))


def _restoring(keys: DispatchKeySet) -> Any:
    included, excluded = (
        torch._C._dispatch_tls_local_include_set(),
        torch._C._dispatch_tls_local_exclude_set(),
    )
    return torch._C._ForceDispatchKeyGuard(included, excluded - keys)


_OBSERVERS = _AUTOCAST | _AUTOGRAD


@contextmanager
def _jit_tracer_paused() -> Iterator[None]:
    """`torch.jit.trace` records every op in the user's graph, and turns sizes into tensors."""
    native: Any = torch._C
    state = native._get_tracing_state()
    native._set_tracing_state(None)
    try:
        yield
    finally:
        native._set_tracing_state(state)


@contextmanager
def unobserved() -> Iterator[None]:
    """Run precaudit's own tensor work where no mode, autocast, autograd, transform or JIT tracer sees it."""
    with no_dispatch(), no_torch_function(), torch._C._ExcludeDispatchKeyGuard(_OBSERVERS):
        if not (torch._C._is_tracing() or is_transforming()):  # as for nearly every hook
            yield
            return
        with _jit_tracer_paused(), torch._C._DisableFuncTorch() if is_transforming() else nullcontext():
            yield


below_autograd = torch._C._AutoDispatchBelowAutograd
"""Context: as inside any kernel. The sparse ones assert that they are."""


@contextmanager
def autograd_restored() -> Iterator[None]:
    """Let autograd record inside a dispatch mode, where torch has switched it off."""
    with (
        torch.inference_mode(False),
        _restoring(_AUTOGRAD),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
    ):
        yield


def lazy_views_restored() -> Any:
    """Context: conjugate and negated views resolve inside a dispatch mode, as they do outside."""
    return _restoring(_LAZY_VIEWS)


def autocast_restored() -> Any:
    """Context: inside a dispatch mode, autocast is as the op's caller had it."""
    with torch.overrides.enable_reentrant_dispatch():
        excluded = torch._C._dispatch_tls_local_exclude_set()
    return _restoring(_AUTOCAST - excluded)


def schema(func: OpOverload) -> Any:
    return func._schema


def caller(func: OpOverload) -> Callable[..., Any]:
    """What calling the op calls. Only a subclass, as for script objects, has Python of its own to run."""
    return func._op if type(func) is OpOverload else func


def has_kernel(func: OpOverload, key: str) -> bool:
    name = func.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def call_kernel(func: OpOverload, key: str, args: Any, kwargs: Any) -> Any:
    """Call the kernel that is registered for one dispatch key."""
    return func._op_dk(_key(key), *args, **kwargs)


node_number: Callable[[Any], int] = methodcaller("_sequence_nr")


def push_mode(mode: TorchDispatchMode) -> None:
    torch._C._push_on_torch_dispatch_stack(mode)


def pop_mode() -> TorchDispatchMode:
    return torch._C._pop_torch_dispatch_stack(None)


mode_count: Callable[[], int] = torch._C._len_torch_dispatch_stack


def active_modes() -> list[TorchDispatchMode]:
    """This thread's dispatch modes, the one nearest the kernels first."""
    return list(map(torch._C._get_dispatch_stack_at, range(mode_count())))


@contextmanager
def only_mode(mode: TorchDispatchMode) -> Iterator[None]:
    """Let one mode see the ops of a block, and no other, even where `no_dispatch` has switched modes off."""
    others = [pop_mode() for _ in active_modes()]
    push_mode(mode)
    try:
        with _restoring(_PYTHON):
            yield
    finally:
        pop_mode()
        for other in reversed(others):
            push_mode(other)


def registered_ops(key: str) -> set[str]:
    """The aten overloads, such as "sum.dim_IntList", that have a kernel for a dispatch key."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def cpu_autocast_excluded() -> Any:
    """Context: ops skip the CPU's autocast kernels, as they do inside one of them."""
    return torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(_key("AutocastCPU")))


def past_cpu_autocast(keys: DispatchKeySet) -> DispatchKeySet:
    return keys.remove(_key("AutocastCPU"))


def destroy_library(library: torch.library.Library) -> None:
    """Remove a library's kernels, which uncovers the ones they replaced."""
    library._destroy()


def custom_op_overload(op: Any) -> Any:
    """The op behind a `torch.library.custom_op`; anything else as it is."""
    return getattr(op, "_opoverload", op)


no_torch_function = torch._C.DisableTorchFunction
"""Context: ops bypass `__torch_function__` of modes and subclasses."""


class QuickMode(TorchDispatchMode):
    """A mode under which `torch.compile` still compiles. Torch's own shield against Dynamo costs time on
    every op, so a subclass that can meet Dynamo passes its handler to `never_compile`.
    """

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def is_dispatching(mode: TorchDispatchMode) -> bool:
    """Whether an op called now would reach `mode`."""
    return not torch._C._dispatch_tls_is_dispatch_key_excluded(DispatchKey.Python) and mode in active_modes()


kernels_of: Callable[[str], str] = torch._C._dispatch_dump
"""A description of every kernel that is registered for an op."""


def set_modes(modes: list[TorchDispatchMode]) -> None:
    for _ in active_modes():
        pop_mode()
    for mode in modes:
        push_mode(mode)


@contextmanager
def with_modes(modes: list[TorchDispatchMode]) -> Iterator[None]:
    """Let these modes see the ops of a block, instead of the active ones."""
    before = active_modes()
    set_modes(modes)
    try:
        yield
    finally:
        set_modes(before)


def keeps_graph() -> bool:
    """Whether the running backward pass was given `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def saved_tensors_unhooked() -> Any:
    """Context: the user's hooks on saved tensors, such as checkpointing's, see nothing of a block."""
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is None:
        return nullcontext()  # `torch.func` refuses to run under any hooks
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


is_transforming: Callable[[], bool] = torch._C._are_functorch_transforms_active
"""Whether this is inside `vmap` or another of `torch.func`'s transforms."""


def refuses_number(func: OpOverload) -> bool:
    """Whether the first argument is a tensor for which no Python number may stand, as one may in `add`."""
    is_tensor = isinstance(func._schema.arguments[0].type, torch.TensorType)
    return is_tensor and not torch._C._should_allow_numbers_as_tensors(func._opname)


def numbers_as_tensors(func: OpOverload, args: tuple[Any, ...]) -> list[Any]:
    """The arguments, with a tensor in place of each Python number that stands for one."""
    found = list(args)
    for i, (value, argument) in enumerate(zip(args, func._schema.arguments, strict=False)):
        if isinstance(argument.type, torch.TensorType) and not isinstance(value, Tensor):
            found[i] = torch.from_numpy(np.array(value))  # in 64 bits, as torch had it
    return found


def in_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def dense_kernel(func: Any) -> Callable[..., Any] | None:
    """The Python function in which a higher-order op does its work, if that may run under a mode."""
    if func.name() not in ("flex_attention", "flex_attention_backward"):
        return None
    return func.py_kernels[DispatchKey.CompositeExplicitAutograd]


FUNCTION_APPLY = torch.autograd.function._SingleLevelFunction, "apply"
"""Every `autograd.Function` is applied through this class, which inherits the method."""
APPLY_IS_NATIVE = not isinstance(vars(torch.autograd.Function)["apply"], classmethod)
"""From torch 2.14 on, `Function.apply` is C++ and bypasses `FUNCTION_APPLY`."""


def node_constructor(function: Any) -> tuple[Any, str]:
    """The method that each application of an `autograd.Function` calls, by whatever name it was made."""
    return function._backward_cls, "__init__"


def apply_function(function: type, /, *args: Any, **kwargs: Any) -> Any:
    """What the inherited `FUNCTION_APPLY` does."""
    return super(FUNCTION_APPLY[0], function).apply(*args, **kwargs)  # type: ignore[misc]


def defining_module(op: Any) -> str | None:
    """The name of the module whose import defines another library's op, as far as that can be told."""
    from torch._library.custom_ops import OPDEFS

    name = getattr(op, "overloadpacket", op)._qualified_op_name
    namespace = name.partition("::")[0]
    if namespace in ("aten", "prims"):
        return None
    if name in OPDEFS:
        return OPDEFS[name]._init_fn.__module__
    # The dispatcher knows the line at which each library was made, though not its module.
    files = re.findall(r"registered at (.+?\.py):\d+", kernels_of(name))
    for module_name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if file in files and not module_name.startswith("torch."):
            return module_name
    return namespace if namespace in sys.modules else None


def add_function_mode(mode: torch.overrides.TorchFunctionMode) -> None:
    """Put it beneath the user's modes, each of which removes the topmost when its block ends."""
    _set_function_modes([mode, *(m for m in _function_modes() if m is not mode)])


def remove_function_mode(mode: torch.overrides.TorchFunctionMode) -> None:
    _set_function_modes([m for m in _function_modes() if m is not mode])


_function_modes = torch.overrides._get_current_function_mode_stack


def _set_function_modes(modes: list[Any]) -> None:
    for _ in _function_modes():
        torch._C._pop_torch_function_stack()
    # The mode of `torch.set_default_device` insists on being at the bottom.
    default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    for mode in sorted(modes, key=lambda mode: mode is not default):
        torch._C._push_on_torch_function_stack(mode)


def is_computation(function: Any) -> bool:
    """Whether a function that a function mode sees makes tensors from tensors, and does nothing else."""
    name = getattr(function, "__name__", "")
    if name == "__get__":  # a property
        return getattr(function.__self__, "__name__", "") in ("T", "mT", "H", "mH", "real", "imag", "data")
    return name not in ("backward", "register_hook", "__set__", "__repr__", "__format__", "__deepcopy__")

"""The Python code behind another library's ops."""

import gc
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType, FunctionType
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket

from precaudit._torch.dispatch import call_kernel, kernels_of, with_modes

OP_TYPES = OpOverload, OpOverloadPacket, CustomOpDef
OP_NAMESPACES = type(torch.ops), type(torch.ops.aten)

_PYTHON_KERNEL = re.compile(
    r"^(CPU|CUDA|Autograd\w*|Composite\w+)(?:\[alias\])?: "
    r"registered at (?!.*\.(?:cpp|cc|cu|h):\d).* :: \(none\)",
    re.MULTILINE,
)
_BLANKS: dict[str, Any] = {
    "ListType": [],
    "OptionalType": None,
    "StringType": "",
    "BoolType": False,
    "DeviceObjType": "cpu",
}
_found: dict[tuple[OpOverload, str], list[Any]] = {}


def python_behind(op: Any, is_users: Callable[[str], bool]) -> list[Any]:
    """The functions that run for an op, and the objects that they are bound to. `is_users` takes a module."""
    if isinstance(op, CustomOpDef):
        return [op._init_fn, op._backward_fn, op._setup_context_fn, *_wrapped(op._backend_fns.values())]
    name = getattr(op, "overloadpacket", op)._qualified_op_name
    if name.startswith(("aten::", "prims::")):
        return []
    if name in OPDEFS:
        return python_behind(OPDEFS[name], is_users)
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, overload) for overload in op.overloads()]
    kernels = kernels_of(op.name())
    if (op, kernels) not in _found:
        keys = _PYTHON_KERNEL.findall(kernels)
        _found[op, kernels] = [item for key in keys for item in _entered(op, key, is_users)]
    return _found[op, kernels]


def _wrapped(functions: Any) -> list[Any]:
    """`register_kernel` keeps only a closure around the function that it is given."""
    cells = [cell for function in functions for cell in getattr(function, "__closure__", None) or ()]
    return [*functions, *cells]


def has_hidden_state(value: Any) -> bool:
    """Whether it is an object of a C++ class, or a TorchScript module that assigns to its attributes."""
    if type(value) is torch._C.ScriptModule:
        return any("prim::SetAttr" in str(value._get_method(name).graph) for name in value._method_names())
    return type(value) is torch.ScriptObject


class _Entered(BaseException):
    pass


def _entered(op: OpOverload, key: str, is_users: Callable[[str], bool]) -> list[Any]:
    """The dispatcher hands out no Python kernel. So it is called, and stopped before its first line."""
    found: list[Any] = []

    def stop(frame: FrameType, event: str, argument: Any) -> None:
        if is_users(frame.f_globals.get("__name__", "")):
            code = frame.f_code
            found.extend(f for f in gc.get_referrers(code) if isinstance(f, FunctionType))
            found.extend(value for name, value in frame.f_locals.items() if name not in code.co_freevars)
            raise _Entered

    blanks = {argument.name: _blank(argument.type.kind()) for argument in op._schema.arguments}
    debugger = sys.gettrace()
    with suppress(_Entered, Exception), with_modes([]):
        sys.settrace(stop)
        try:
            call_kernel(op, key, (), blanks)
        finally:
            sys.settrace(debugger)
    return found


def _blank(kind: str) -> Any:
    return torch.empty(0, device="cpu") if kind == "TensorType" else _BLANKS.get(kind, 0)

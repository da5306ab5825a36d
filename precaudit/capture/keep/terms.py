"""Arguments, functions and FX graphs as the plain data of a kept program."""

import builtins
import keyword
import math
import operator
import re
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from precaudit import _torch
from precaudit.records.reproducer import source
from precaudit.records.reproducer.kept import Term
from precaudit.records.reproducer.source import Inexpressible

_ROOTS = {"torch": torch, "operator": operator, "math": math}


class Names:
    """Gives out variables' names that are distinct, and that a script may use."""

    def __init__(self) -> None:
        self._taken = set(source.RESERVED)

    def new(self, wanted: str) -> str:
        base = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_")
        base = base if base[:1].isalpha() else f"x{base}"
        name, count = base, 0
        while name in self._taken or keyword.iskeyword(name):
            count += 1
            name = f"{base}_{count}"
        self._taken.add(name)
        return name


def term(value: Any, name_of: Callable[[Any], Term | None] = lambda value: None) -> Term:
    """`name_of` gives the variable that holds a tensor or a graph's node, and None for anything else."""
    if (variable := name_of(value)) is not None:
        return variable
    if value is None or value is ... or isinstance(value, bool):
        return Term("literal", "..." if value is ... else str(value))
    if isinstance(value, int):
        return Term("int", str(int(value)))
    if isinstance(value, float):
        return Term("float", repr(float(value)))
    if isinstance(value, str):
        return Term("str", value)
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return Term("torch", str(value).removeprefix("torch."))
    if isinstance(value, torch.device):
        return Term("device", str(value))
    if isinstance(value, complex):
        kind, items = "complex", [value.real, value.imag]
    elif isinstance(value, slice):
        kind, items = "slice", [value.start, value.stop, value.step]
    elif isinstance(value, (list, tuple)):
        kind, items = "list" if isinstance(value, list) else "tuple", list(value)
    else:
        raise Inexpressible(f"it has an argument of type {type(value).__name__}, which a script cannot hold")
    return Term(kind, items=tuple(term(item, name_of) for item in items))


def target(function: Any) -> str:
    """The dotted name by which a script reaches this very function."""
    if isinstance(function, (_torch.OpOverload, _torch.OpOverloadPacket)):
        return f"torch.ops.{function}"
    if function in _torch.GRAPH_CONTEXTS:
        return _CONTEXTS[_torch.GRAPH_CONTEXTS[function]]
    name = getattr(function, "__name__", "")
    for namespace in source.NAMESPACES:
        root, *path = namespace.split(".")
        if getattr(reduce(getattr, path, _ROOTS[root]), name, None) is function:
            return f"{namespace}.{name}"
    if name in source.BUILTINS and getattr(builtins, name) is function:
        return name
    called = name or type(function).__name__  # its `repr` may show what it holds
    raise Inexpressible(f"it calls {called!r}, which is not one of torch's functions on tensors")


_CONTEXTS = {
    "enter_autocast": source.ENTER_AUTOCAST,
    "exit_autocast": source.EXIT_AUTOCAST,
    "grad_mode": "torch.set_grad_enabled",
}
"""Dynamo's own calls for these do not compile a second time, so a script uses the public ones."""

"""Finding the objects that some Python code can change: its closures, its globals, and what those hold.

An attribute or a global is followed only if code that was reached names it. Otherwise one reference to a
trainer would lead to the whole program. For the same reason, an installed library's code leads into no
other library's, and into none of its own constructors.
"""

import dis
import gc
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from precaudit import _torch

_FOUNDATIONS = sys.stdlib_module_names | {"torch", "numpy", "triton", "numba", "precaudit"}
"""What the code of these packages keeps for itself is caches, apart from the global generators."""
_CONSTANTS = frozenset((type(None), bool, int, str, bytes, torch.dtype, torch.device, torch.Size, CodeType))
_MACHINERY = (
    *("precaudit.", "triton.runtime.", "logging.", "threading.", "weakref.", "_weakrefset.", "contextlib."),
    *("torch._dynamo.", "torch._inductor.", "torch._functorch.", "torch._subclasses.", "torch.fx."),
)
"""The objects of these modules hold nothing that bears on results, and other threads may be using them."""
_CALLED_BY_TORCH = "forward", "backward", "setup_context"
_MAKERS = "__init__", "__new__", "__post_init__"
_CONTAINERS = (
    *(list, tuple, set, frozenset, deque, CellType),
    *(MethodType, BuiltinMethodType, MethodWrapperType, property, staticmethod, classmethod, partial),
)
"""They hold other objects, but not as attributes."""
_CACHE = type(lru_cache(print))


def is_users(module: object) -> bool:
    """Whether the module of that name may keep state that bears on results."""
    return str(module).partition(".")[0] not in _FOUNDATIONS


class Binding(NamedTuple):
    """A global, or an attribute of a Python module. It may not exist yet."""

    namespace: dict[str, Any]
    name: str


class Reach:
    """All that can be reached from some functions, modules, ops and arguments."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.objects: dict[int, Any] = {}
        self.bindings: dict[tuple[int, str], Binding] = {}
        self._names = set(_CALLED_BY_TORCH)
        self._unnamed: dict[str, list[Any]] = defaultdict(list)
        """The attributes that no code has named so far."""
        self._namespaces: dict[int, dict[str, Any]] = {}
        self._classes: set[type] = set()
        self._todo = list(roots)
        while self._todo:
            value = self._todo.pop()
            if type(value) not in _CONSTANTS and id(value) not in self.objects:
                self._visit(value)

    def _visit(self, value: Any) -> None:
        # Not `isinstance`, which asks a proxy for its `__class__` and so runs the user's code.
        kind: Any = type(value)
        if _is_machinery(kind) or value is sys.stdout or value is sys.stderr:
            return
        self.objects[id(value)] = value
        if kind is FunctionType:
            self._function(value)
        elif issubclass(kind, ModuleType):
            self._module(value)
        elif issubclass(kind, _torch.OP_TYPES):
            self._todo += _torch.python_behind(value, is_users)
        elif issubclass(kind, type):
            self._class(value)
            for base in value.__mro__:
                if is_users(base.__module__) and not _is_installed(base.__module__):
                    self._todo += [vars(base).get(name) for name in _MAKERS]
        else:
            self._class(kind)
            self._instance(value)

    def _function(self, function: FunctionType) -> None:
        home = str(function.__globals__.get("__name__"))
        if home.startswith("precaudit."):
            return
        # A decorator of torch's holds the user's function in its closure.
        self._todo += function.__closure__ or ()
        if not is_users(home):
            return
        self._todo += [function.__defaults__, function.__kwdefaults__]
        self._attributes(vars(function))
        names = _names_in(function.__code__)
        for name in names.globals:
            if _leads_to(home, function.__globals__.get(name)):
                self._bind(function.__globals__, name)
        self._todo += [module for module in map(sys.modules.get, names.imports) if _leads_to(home, module)]
        for name in names.attributes - self._names:
            self._names.add(name)
            self._todo += self._unnamed.pop(name, ())
            for namespace in self._namespaces.values():
                self._bind_attribute(namespace, name)

    def _module(self, module: ModuleType) -> None:
        if module is torch:
            self._attributes({"ops": torch.ops})
        elif type(module) in _torch.OP_NAMESPACES:
            self._attributes({} if module is torch.ops.aten else vars(module))
        elif is_users(vars(module).get("__name__")):
            self._namespaces[id(module)] = vars(module)
            for name in self._names:
                self._bind_attribute(vars(module), name)

    def _bind_attribute(self, namespace: dict[str, Any], name: str) -> None:
        if name in namespace and _leads_to(str(namespace.get("__name__")), namespace[name]):
            self._bind(namespace, name)

    def _bind(self, namespace: dict[str, Any], name: str) -> None:
        self.bindings[id(namespace), name] = Binding(namespace, name)
        self._todo.append(namespace.get(name))

    def _class(self, kind: type) -> None:
        if kind in self._classes:
            return
        self._classes.add(kind)
        for base in kind.__mro__:
            if is_users(base.__module__):
                self.objects.setdefault(id(base), base)
                self._attributes(vars(base))
                self._todo += [member for name, member in vars(base).items() if _is_operator(name, member)]

    def _instance(self, value: Any) -> None:
        kind, attributes = type(value), attributes_of(value)
        if issubclass(kind, nn.Module):
            # Only an optimizer changes a parameter that no code names, and copying them all costs much.
            self._attributes(attributes.pop("_parameters", {}))
            self._todo += [item for item in attributes.values() if _is_modules_own(item)]
            self._attributes(attributes)
        elif is_users(kind.__module__) or kind.__name__ == "SimpleNamespace":
            self._attributes(attributes)
        else:  # its methods, which are not read, may name any
            self._todo += attributes.values()
        if issubclass(kind, dict):
            self._todo += [*dict.keys(value), *dict.values(value)]
        elif issubclass(kind, Tensor):
            self._todo += [value.grad] if value.is_leaf and value.requires_grad else []
        elif issubclass(kind, _CONTAINERS):
            self._todo += [item for item in gc.get_referents(value) if item is not kind]
        elif kind is weakref.ref:
            self._todo.append(value())
        elif kind is _CACHE and is_users(attributes.get("__module__")):
            # What it has cached, without its own table, which must stay in step with a list in C.
            for item in gc.get_referents(value):
                self._todo += item.values() if type(item) is dict else [item]

    def _attributes(self, attributes: Any) -> None:
        for name, value in attributes.items():
            if name in self._names:
                self._todo.append(value)
            else:
                self._unnamed[name].append(value)


def attributes_of(value: Any) -> dict[str, Any]:
    """Those in an object's `__dict__` and in its slots."""
    found = dict(own_dict(value) or {})
    for name, slot in slots_of(value).items():
        try:
            found[name] = slot.__get__(value)
        except AttributeError:  # it is not set
            continue
    return found


def own_dict(value: Any) -> dict[str, Any] | None:
    if issubclass(type(value), threading.local):
        return threading.local.__getattribute__(value, "__dict__")
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else None


def slots_of(value: Any) -> dict[str, MemberDescriptorType]:
    kind: Any = type(value)
    return _slots(kind)


@lru_cache(maxsize=1024)
def _slots(kind: type) -> dict[str, MemberDescriptorType]:
    members = [item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items()]
    return {name: member for name, member in members if isinstance(member, MemberDescriptorType)}


def _leads_to(home: str, value: Any) -> bool:
    """Whether to follow a global of the module `home`."""
    kind = type(value)
    if not issubclass(kind, (FunctionType, MethodType, _CACHE, type, ModuleType)) or not _is_installed(home):
        return True
    theirs = str(vars(value).get("__name__") if issubclass(kind, ModuleType) else value.__module__)
    return theirs.partition(".")[0] in (home.partition(".")[0], "torch") or not _is_installed(theirs)


@lru_cache(maxsize=4096)
def _is_installed(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or ""
    return not {"site-packages", "dist-packages"}.isdisjoint(PurePath(file).parts)


def _is_operator(name: str, member: Any) -> bool:
    """A method that runs without being named, such as `__call__` or `__getitem__`."""
    return name.startswith("__") and name not in _MAKERS and isinstance(member, FunctionType)


def _is_modules_own(value: Any) -> bool:
    """Whether to follow an attribute that no code names, as one that `getattr` finds by a computed name."""
    kind = type(value)
    return issubclass(kind, (nn.Module, Tensor)) or not (
        is_users(kind.__module__) or issubclass(kind, Iterator)
    )


@lru_cache(maxsize=1024)
def _is_machinery(kind: type) -> bool:
    return f"{kind.__module__}.".startswith(_MACHINERY) and not issubclass(kind, nn.Module)


class _Names(NamedTuple):
    globals: set[str]
    attributes: set[str]
    imports: set[str]


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> _Names:
    found = _Names(set(), set(), set())
    for instruction in dis.get_instructions(code):
        argument = instruction.argval
        if isinstance(argument, CodeType):
            for ours, inner in zip(found, _names_in(argument), strict=True):
                ours.update(inner)
        elif instruction.opname.endswith(("_GLOBAL", "_NAME")):
            (found.imports if instruction.opname == "IMPORT_NAME" else found.globals).add(argument)
        elif instruction.opcode in dis.hasname or (
            instruction.opname == "LOAD_CONST" and type(argument) is str
        ):
            found.attributes.add(argument)  # a text may be given to `getattr`
    return found

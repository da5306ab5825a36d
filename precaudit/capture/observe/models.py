"""The models of a trace, and the names of their modules and tensors."""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import count
from typing import Any

from torch import Tensor, nn

from precaudit import _torch
from precaudit.capture.observe import frameworks
from precaudit.rules.call import is_list_type, is_tensor_type


@cache
def _wrapped_child(kind: type) -> str | None:
    for base in kind.__mro__:
        if child := frameworks.WRAPPERS.get((base.__module__.partition(".")[0], base.__name__)):
            return child
    ours = (base for base in kind.__mro__ if base.__module__.startswith("torch."))
    return next((_torch.WRAPPERS[base.__name__] for base in ours if base.__name__ in _torch.WRAPPERS), None)


def is_wrapper(module: nn.Module) -> bool:
    kind: type = type(module)
    return _wrapped_child(kind) is not None


def wrapped_by(module: nn.Module) -> nn.Module | None:
    kind: type = type(module)
    child = _wrapped_child(kind)
    return None if child is None else getattr(module, child)


def walk(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules()`, but a wrapper such as DDP has the name of what it wraps."""
    todo = [(name, module)]
    while todo:
        name, module = todo.pop()
        yield name, module
        kind: type = type(module)
        wrapped = _wrapped_child(kind)
        for child_name, child in reversed(_torch.children_of(module)):
            todo.append((name if child_name == wrapped else join(name, child_name), child))


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def leaves(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors in nested containers, by path."""
    if is_tensor_type(type(value)):
        yield name, value
        return
    items: Any = ()
    if is_list_type(type(value)):
        items = zip(getattr(value, "_fields", count()), value, strict=False)
    elif isinstance(value, Mapping):
        items = value.items()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))
    for key, item in items:
        yield from leaves(item, join(name, str(key)))


class Models:
    """The first model's names have no prefix; a further one's start with its class."""

    def __init__(self) -> None:
        self.roots: list[tuple[str, nn.Module]] = []
        self._names: dict[int, tuple[str, nn.Module]] = {}

    def name(self, module: nn.Module) -> str | None:
        known = self._names.get(id(module))
        return None if known is None else known[0]

    def add(self, model: nn.Module) -> str:
        inner = next(module for _, module in walk(model) if not is_wrapper(module))
        prefix = self.name(inner)
        if prefix is None:
            kind = type(inner).__name__
            taken = sum(name.partition("#")[0] == kind for name, _ in self.roots)
            prefix = "" if not self.roots else f"{kind}#{taken + 1}" if taken else kind
            self.roots.append((prefix, model))
        for name, module in walk(model, prefix):
            self._names.setdefault(id(module), (name, module))
        return prefix

    def attributes(self, name: str) -> list[Tensor]:
        """The plain float tensors on a module, on its parameters or in a dataclass of its own."""
        holders: list[object] = []
        for module in (module for known, module in self._names.values() if known == name):
            states = filter(dataclasses.is_dataclass, vars(module).values())
            holders += [module, *module.parameters(recurse=False), *states]
        values = (value for holder in holders for value in getattr(holder, "__dict__", {}).values())
        return [v for v in values if type(v) is Tensor and v.is_floating_point() and _torch.has_memory(v)]

    def state(self) -> Iterator[tuple[str, str, Tensor, bool]]:
        """Each parameter and buffer once: its name, its module's, the tensor, and whether it is trained."""
        seen = set()
        for prefix, root in self.roots:
            for owner, module in walk(root, prefix):
                if is_wrapper(module):
                    continue
                for members, trained in zip(_torch.members_of(module), (True, False), strict=True):
                    for name, tensor in members:
                        if tensor is not None and id(tensor) not in seen:
                            seen.add(id(tensor))
                            yield join(owner, name), owner, tensor, trained

"""The tensors inside a kernel's other arguments, such as a Triton `TensorDescriptor` or a dataclass."""

import copy
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import Tensor

from precaudit.rules.repeats.holders import write_attributes
from precaudit.rules.repeats.reach import attributes_of


@dataclass(frozen=True)
class _Slot:
    """Stands in a wrapper for the input at this position."""

    position: int


def unwrapped(arguments: Sequence[Any]) -> list[Any]:
    """The arguments, with wrappers that hold no tensors any more, and then the tensors that those held."""
    held: list[Tensor] = []

    def take(tensor: Tensor) -> _Slot:
        held.append(tensor)
        return _Slot(len(arguments) + len(held) - 1)

    emptied = [
        value if isinstance(value, Tensor) else _replaced(value, Tensor, take, {}) for value in arguments
    ]
    return [*emptied, *held]


def wrapped(inputs: Sequence[Any], count: int) -> list[Any]:
    """The `count` arguments again, from what `unwrapped` gave or from copies of that."""

    def put(slot: _Slot) -> Tensor:
        return inputs[slot.position]

    return [
        value if isinstance(value, Tensor) else _replaced(value, _Slot, put, {}) for value in inputs[:count]
    ]


def _replaced(value: Any, kind: type, convert: Callable[[Any], Any], done: dict[int, Any]) -> Any:
    """A copy in which everything of one `kind` is converted, or the value itself if it holds none."""
    if isinstance(value, kind):
        return convert(value)
    if id(value) in done:
        return done[id(value)]
    if callable(value) or isinstance(value, ModuleType):  # a module's weights keep their own shadows
        return value
    done[id(value)] = value  # in a cycle

    def changes(parts: dict[Any, Any]) -> dict[Any, Any]:
        found = {key: _replaced(part, kind, convert, done) for key, part in parts.items()}
        return {key: part for key, part in found.items() if part is not parts[key]}

    attributes = attributes_of(value)
    new_items, new_attributes = changes(_items(value)), changes(attributes)
    if not new_items and not new_attributes:
        return value
    if isinstance(value, tuple):
        copied: Any = tuple.__new__(type(value), (_items(value) | new_items).values())
    else:
        copied = copy.copy(value)
        for key, item in new_items.items():
            copied[key] = item
    write_attributes(copied, attributes | new_attributes)
    done[id(value)] = copied
    return copied


def _items(value: Any) -> dict[Any, Any]:
    if isinstance(value, (list, tuple, deque)):
        return dict(enumerate(value))
    return dict(value) if isinstance(value, dict) else {}

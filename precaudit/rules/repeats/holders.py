"""For each kind of object that holds state: how to read it, and how to put it back."""

import array
import ctypes
import io
import operator
import queue
import random
import socket
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from functools import lru_cache
from multiprocessing import connection, queues
from types import CellType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from precaudit import _torch
from precaudit.rules.repeats.reach import Binding, attributes_of, is_users, own_dict, slots_of

_MISSING = object()
_ONE_WAY = (
    *(Iterator, io.IOBase, socket.socket),
    *(queue.Queue, queue.SimpleQueue, queues.Queue, queues.SimpleQueue, connection.Connection),
)
_C_VALUES = ctypes.c_int.__base__, ctypes.Array, ctypes.Structure


class Holder(NamedTuple):
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], Any]
    same: Callable[[Any, Any], bool]
    """Of two readings."""


def _same_objects(x: Any, y: Any) -> bool:
    return len(x) == len(y) and all(map(operator.is_, x, y))


def _same_items(x: dict[Any, Any], y: dict[Any, Any]) -> bool:
    return _same_objects(x, y) and _same_objects(x.values(), y.values())


def _equal(x: Any, y: Any) -> bool:
    """Of generators' states."""
    if isinstance(x, dict):
        return x.keys() == y.keys() and all(_equal(x[key], y[key]) for key in x)
    if isinstance(x, Tensor):
        return torch.equal(x, y)
    return bool(x.tobytes() == y.tobytes() if isinstance(x, np.ndarray) else x == y)


def _refilled(base: Any, add: str) -> Callable[[Any, Any], None]:
    """By the methods of the built-in class, since a subclass may forbid or count its own."""

    def write(target: Any, items: Any) -> None:
        base.clear(target)
        getattr(base, add)(target, items)

    return write


def _write_ordered(target: OrderedDict[Any, Any], items: dict[Any, Any]) -> None:
    OrderedDict.clear(target)
    for key, item in items.items():
        OrderedDict.__setitem__(target, key, item)


def write_attributes(target: Any, attributes: dict[str, Any]) -> None:
    slots, own = slots_of(target), own_dict(target)
    for name in attributes_of(target).keys() - attributes.keys():
        if name in slots:
            slots[name].__delete__(target)
        elif own is not None:
            del own[name]
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(target, value)
        elif own is not None:
            own[name] = value


def _write_class(target: type, members: dict[str, Any]) -> None:
    # Python adds some by itself, such as `__annotations__` on its first use.
    for name in vars(target).keys() - members.keys():
        if not name.startswith("__"):
            type.__delattr__(target, name)
    for name, member in members.items():
        if vars(target).get(name, _MISSING) is not member:
            type.__setattr__(target, name, member)


def _read_cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is empty
        return _MISSING


def _write_cell(cell: CellType, value: Any) -> None:
    if value is _MISSING:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def _write_binding(binding: Binding, value: Any) -> None:
    if value is _MISSING:
        del binding.namespace[binding.name]
    else:
        binding.namespace[binding.name] = value


def _write_bytes(target: Any, content: bytes) -> None:
    memoryview(target).cast("B")[:] = content


def _write_array(target: np.ndarray, saved: np.ndarray) -> None:
    if target.shape != saved.shape:
        target.resize(saved.shape, refcheck=False)
    target[...] = saved


def _same_arrays(x: np.ndarray, y: np.ndarray) -> bool:
    return x.shape == y.shape and x.tobytes() == y.tobytes()


class _Values(NamedTuple):
    """A reading of a tensor."""

    memory: Tensor
    """It keeps the tensor's place and shape, which `resize_` or an assignment to `.data` changes."""
    copy: Tensor
    version: int | None
    grad: Tensor | None


def _read_tensor(tensor: Tensor) -> _Values:
    version = None if tensor.is_inference() else _torch.version_of(tensor)
    return _Values(tensor.data, tensor.data.clone(), version, tensor.grad if tensor.is_leaf else None)


def _write_tensor(tensor: Tensor, saved: _Values) -> None:
    # Through `.data`, and with the old version, so that a graph which holds it can still run backward.
    with torch.inference_mode(tensor.is_inference()), _torch.unobserved():
        if not _is_in_place(tensor, saved.memory):
            tensor.data = saved.memory
        if not _same_bits(saved.memory, saved.copy):
            saved.memory.copy_(saved.copy)
    if saved.version is not None:
        _torch.set_version(tensor, saved.version)
    if tensor.is_leaf and tensor.grad is not saved.grad:
        tensor.grad = saved.grad


def _same_tensors(x: _Values, y: _Values) -> bool:
    unmoved = x.version == y.version and x.grad is y.grad and _is_in_place(x.memory, y.memory)
    return unmoved and _same_bits(x.copy, y.copy)


def _is_in_place(x: Tensor, y: Tensor) -> bool:
    layouts = [(_torch.storage_id(t), t.storage_offset(), t.shape, t.stride(), t.dtype) for t in (x, y)]
    return layouts[0] == layouts[1]


def _same_bits(x: Tensor, y: Tensor) -> bool:
    x, y = (t.resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8) for t in (x, y))
    return torch.equal(x, y)


BINDING = Holder(lambda found: found.namespace.get(found.name, _MISSING), _write_binding, operator.is_)
TENSOR = Holder(_read_tensor, _write_tensor, _same_tensors)
ARRAY = Holder(np.ndarray.copy, _write_array, _same_arrays)
_SPARSE = Holder(
    lambda tensor: tensor.detach().coalesce().clone(),
    lambda tensor, saved: setattr(tensor, "data", saved.clone()),
    lambda x, y: torch.equal(x.indices(), y.indices()) and _same_bits(x.values(), y.values()),
)
_ATTRIBUTES = Holder(attributes_of, write_attributes, _same_items)
_CLASS = Holder(lambda kind: dict(vars(kind)), _write_class, _same_items)

GENERATORS: dict[type, Holder] = {
    random.Random: Holder(random.Random.getstate, random.Random.setstate, _equal),
    np.random.RandomState: Holder(lambda g: g.get_state(legacy=False), lambda g, s: g.set_state(s), _equal),
    np.random.BitGenerator: Holder(lambda g: g.state, lambda g, s: setattr(g, "state", s), _equal),
    np.random.Generator: Holder(
        lambda g: g.bit_generator.state, lambda g, s: setattr(g.bit_generator, "state", s), _equal
    ),
    torch.Generator: Holder(lambda g: g.get_state(), lambda g, s: g.set_state(s), _equal),
}
_CONTENTS: dict[Any, Holder] = {
    **GENERATORS,
    list: Holder(list.copy, _refilled(list, "extend"), _same_objects),
    deque: Holder(lambda items: list(deque.__iter__(items)), _refilled(deque, "extend"), _same_objects),
    set: Holder(set.copy, _refilled(set, "update"), operator.eq),
    OrderedDict: Holder(lambda items: dict(OrderedDict.items(items)), _write_ordered, _same_items),
    dict: Holder(lambda items: dict(dict.items(items)), _refilled(dict, "update"), _same_items),
    CellType: Holder(_read_cell, _write_cell, operator.is_),
    bytearray: Holder(bytes, _refilled(bytearray, "extend"), operator.eq),
    array.array: Holder(lambda items: items[:], lambda t, s: t.__setitem__(slice(None), s), operator.eq),
    **dict.fromkeys(_C_VALUES, Holder(bytes, _write_bytes, operator.eq)),
    np.ndarray: ARRAY,
    Tensor: TENSOR,
}


def holders(value: Any) -> tuple[Holder, ...]:
    """One for an object's contents, and one for its attributes, as far as it has those."""
    kind: Any = type(value)
    if issubclass(kind, Tensor) and not _torch.has_memory(value):
        # The plain tensors inside a subclass are among its attributes.
        return (_ATTRIBUTES, _SPARSE) if value.layout is torch.sparse_coo else (_ATTRIBUTES,)
    if issubclass(kind, np.ndarray) and not value.flags.writeable:
        return ()
    if issubclass(kind, type):
        return (_CLASS,) if is_users(value.__module__) else ()
    return _holders_of(kind)


@lru_cache(maxsize=1024)
def _holders_of(kind: type) -> tuple[Holder, ...]:
    if issubclass(kind, (type(torch), *_torch.OP_TYPES)):
        return ()  # of a Python module, the bindings are kept
    contents = [_CONTENTS[base] for base in kind.__mro__ if base in _CONTENTS][:1]
    has_attributes = kind.__dictoffset__ or hasattr(kind, "__slots__") or issubclass(kind, threading.local)
    return (*contents, _ATTRIBUTES) if has_attributes else tuple(contents)


def is_one_way(value: Any) -> bool:
    """Whether using such an object may change what cannot be put back: an iterator, a file, a C++ object."""
    kind: Any = type(value)
    return _is_one_way(kind) or _torch.has_hidden_state(value)


@lru_cache(maxsize=1024)
def _is_one_way(kind: type) -> bool:
    native = [base for base in kind.__mro__[:-1] if not _is_written_in_python(base)]
    if issubclass(kind, Iterator) and not native:
        return False  # its position is in its attributes
    if issubclass(kind, _ONE_WAY):
        return True
    # pybind11 makes each class of an extension that can hold state a subclass of this one.
    return is_users(kind.__module__) and any(base.__name__ == "pybind11_object" for base in native)


def _is_written_in_python(kind: type) -> bool:
    members = vars(kind).values()
    return not any(type(member).__name__ in ("wrapper_descriptor", "method_descriptor") for member in members)

"""One launch of a Triton kernel: its arguments by name, and the storages that they point into."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.errors import Unsupported
from precaudit.numerics.formats import format_of

_NOT_DENSE = "its argument {} is no plain dense tensor"
_TWO_DTYPES = "its argument {} shares memory with one of another dtype"
_UNKNOWN_FORMAT = "its argument {} is in a format that precaudit does not know"
_OVERHANGS = "its descriptor {} reaches beyond its tensor's memory"


@dataclass
class Storage:
    """All of it, since a kernel is given an address and may reach any element from there."""

    flat: Tensor
    arguments: dict[str, Tensor] = field(default_factory=dict)


class Launch:
    def __init__(self, kernel: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """`kernel` is a `JITFunction` or an `InterpretedFunction`, beneath any autotuner or heuristics."""
        self.kernel, self.grid = kernel, kwargs["grid"]
        signature = inspect.signature(kernel.fn)
        named = {name: value for name, value in kwargs.items() if name in signature.parameters}
        self.options = {name: value for name, value in kwargs.items() if name not in named}
        bound = signature.bind(*args, **named)
        bound.apply_defaults()
        self.arguments: dict[str, Any] = dict(bound.arguments)
        self.positional = list(signature.parameters)[: len(args)]
        self.leaves: dict[str, Any] = {}
        """The arguments, with each item of a tuple on its own."""
        self._mapped(self.leaves.setdefault)
        if callable(self.grid):
            self.grid = self.grid(dict(self.arguments))

    @property
    def is_interpreted(self) -> bool:
        return hasattr(self.kernel, "rewriter")

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The dense tensors, also from inside descriptors and other wrappers."""
        found = {}
        for name, value in self.leaves.items():
            tensor = value if isinstance(value, Tensor) else getattr(value, "base", None)
            if isinstance(tensor, Tensor) and _torch.has_memory(tensor):
                found[name] = tensor
        return found

    @cached_property
    def storages(self) -> list[Storage]:
        found: dict[int, Storage] = {}
        for name, tensor in self.tensors.items():
            memory = tensor.untyped_storage()
            if id(memory) not in found:
                length = memory.nbytes() // tensor.element_size()
                flat = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
                found[id(memory)] = Storage(flat.set_(memory, 0, (length,), (1,)))
            found[id(memory)].arguments[name] = tensor
        return list(found.values())

    @property
    def floats(self) -> dict[str, float]:
        return {name: float(x) for name, x in self.leaves.items() if isinstance(x, float)}

    def check(self) -> None:
        """Refuse any argument through which a twin could reach the real run's memory, or misread its own."""
        for name, value in self.leaves.items():
            is_plain = name in self.tensors and (isinstance(value, Tensor) or is_descriptor(value))
            if not is_plain and (hasattr(value, "data_ptr") or is_descriptor(value)):
                raise Unsupported(_NOT_DENSE.format(name))
        for storage in self.storages:
            for name, tensor in storage.arguments.items():
                if tensor.dtype is not storage.flat.dtype:
                    raise Unsupported(_TWO_DTYPES.format(name))
                if tensor.is_complex() or (tensor.is_floating_point() and format_of(tensor.dtype) is None):
                    raise Unsupported(_UNKNOWN_FORMAT.format(name))
                if is_descriptor(value := self.leaves[name]):
                    reach = sum((n - 1) * step for n, step in zip(value.shape, value.strides, strict=True))
                    if tensor.storage_offset() + reach >= len(storage.flat):
                        raise Unsupported(_OVERHANGS.format(name))

    def arguments_on(self, memories: Sequence[Tensor], scalars: dict[str, Any]) -> dict[str, Any]:
        """The arguments as views of other `memories`, one for each storage, and with some other `scalars`."""
        views = {}
        for storage, memory in zip(self.storages, memories, strict=True):
            for name, tensor in storage.arguments.items():
                views[name] = view_like(tensor, memory)

        def replace(name: str, value: Any) -> Any:
            if not is_descriptor(value):
                return views[name] if name in views else scalars.get(name, value)
            descriptor = copy.copy(value)
            descriptor.base, descriptor.round_f32_to_tf32 = views[name], False
            return descriptor

        return self._mapped(replace)

    def _mapped(self, convert: Callable[[str, Any], Any]) -> dict[str, Any]:
        def visit(name: str, value: Any) -> Any:
            if not isinstance(value, tuple):
                return convert(name, value)
            items = [visit(f"{name}[{i}]", item) for i, item in enumerate(value)]
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)

        return {name: visit(name, value) for name, value in self.arguments.items()}

    def line_to_write(self) -> str:
        names = [*self.positional, *(name for name in self.arguments if name in self.tensors)]
        parameters = ", ".join([*dict.fromkeys(names), "**_"])
        return f"precaudit.register_rule({self.kernel.fn.__name__})(lambda {parameters}: ...)"


def is_descriptor(value: Any) -> bool:
    return any(kind.__name__ == "TensorDescriptor" for kind in type(value).__mro__)


def view_like(tensor: Tensor, flat: Tensor) -> Tensor:
    """The elements of `flat` that `tensor` has of its own storage."""
    return flat.as_strided(tensor.shape, tensor.stride(), flat.storage_offset() + tensor.storage_offset())

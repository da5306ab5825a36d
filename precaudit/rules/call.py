"""One call of an op, with its arguments by name."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.rules.repeats.state import State

BEFORE = "<state of the kernel>"
"""An extra argument of another library's op: the `State` from before the real call."""

Places = list[tuple[str, Any]]
"""For each argument of a call that holds tensors, where they are among all of its tensors: a position, a
slice, or a list of positions and Nones."""


class Signature:
    """What an op's schema says."""

    def __init__(self, func: _torch.OpOverload) -> None:
        schema = _torch.schema(func)
        self.func, self.run = func, _torch.caller(func)
        self.namespace, self.base = schema.name.split("::")
        self.name = f"{self.namespace}.{self.base}"
        self.names = tuple(a.name for a in schema.arguments)
        self.positional = tuple(a.name for a in schema.arguments if not a.kwarg_only)
        self.defaults = {a.name: a.default_value for a in schema.arguments if a.has_default_value()}
        self.dtypes = tuple(a.name for a in schema.arguments if "ScalarType" in str(a.real_type))
        self.tensors = tuple(a.name for a in schema.arguments if "Tensor" in str(a.type))
        written = [a for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        self.written = tuple(a.name for a in written)
        self.outs = tuple(a.name for a in written if a.is_out)
        aliased = [r.alias_info for r in schema.returns if r.alias_info]
        returned = {name for alias in aliased for name in alias.before_set}
        self.unreturned = tuple(a.name for a in written if not returned & set(a.alias_info.before_set))
        self.is_view = any(not alias.is_write for alias in aliased) or torch.Tag.inplace_view in func.tags
        self.returns = tuple(r.name or ("out" if i == 0 else f"out{i}") for i, r in enumerate(schema.returns))
        self.is_pointwise = torch.Tag.pointwise in func.tags


signature: Callable[[_torch.OpOverload], Signature] = cache(Signature)


class Call:
    """An op and its arguments. `call["dim"]` is an argument, or its default."""

    __slots__ = ("_tensors", "args", "copied", "op", "read")

    def __init__(
        self,
        op: Signature,
        args: dict[str, Any],
        read: Callable[[Tensor], Tensor] | None = None,
        copied: bool = False,
    ):
        self.copied = copied
        """Its tensors are copies on the host, and the real op ran on a GPU."""
        self.op = op
        self.args = args
        self._tensors: list[Tensor] | None = None
        self.read = read
        """How a kernel that multiplies in a narrower format rounds its operands, when that is being tried."""

    @classmethod
    def bind(cls, func: _torch.OpOverload, args: Any, kwargs: dict[str, Any] | None = None) -> "Call":
        return cls.of(signature(func), args, kwargs or {})

    @classmethod
    def of(cls, op: Signature, args: Any, kwargs: dict[str, Any]) -> "Call":
        return cls(op, dict(zip(op.positional, args, strict=False)) | kwargs)

    def __getitem__(self, name: str) -> Any:
        return self.args[name] if name in self.args else self.op.defaults[name]

    def get(self, *names: str, default: Any = None) -> Any:
        """The first of `names` that this op has. Sibling kernels name the same argument differently."""
        for name in names:
            if name in self.op.names:
                return self[name]
        return default

    def replace(self, /, **changes: Any) -> "Call":
        return Call(self.op, {**self.args, **changes}, self.read, self.copied)

    def map(self, convert: Callable[[Tensor], Any]) -> "Call":
        """The same call with every tensor converted."""
        args = dict(self.args)
        for name in self.op.tensors:
            if name in args:
                args[name] = map_tensors(convert, args[name])
        return Call(self.op, args, self.read, self.copied)

    def on_the_host(self) -> "Call":
        """The same call for the CPU, with copies of the tensors that are elsewhere."""
        args = dict(self.args)
        for name, value in self.args.items():
            if is_tensor_type(type(value)) or (is_list_type(type(value)) and tensors_in(value)):
                args[name] = map_tensors(Tensor.cpu, value)
        if isinstance(args.get("device"), torch.device):
            args["device"] = torch.device("cpu")
        return Call(self.op, args, self.read, copied=True)

    def results(
        self, returned: Any, names: Sequence[str | None], changed: Sequence[str]
    ) -> dict[str, Tensor]:
        """By name, the tensors that this call returned, and those among its arguments that it `changed`."""
        pairs = []
        if returned is not None:
            values = returned if self.op.returns[1:] else (returned,)
            pairs = [
                (name or f"_{i}", value) for i, (name, value) in enumerate(zip(names, values, strict=False))
            ]
        found = {}
        for name, value in (*pairs, *zip(changed, map(self.args.get, changed), strict=True)):
            match _tensors_among((value,)):
                case [tensor]:
                    found[name] = tensor
                case items if items:
                    found |= {f"{name}[{i}]": item for i, item in enumerate(items)}
        return found

    def tensors(self) -> list[Tensor]:
        if self._tensors is None:
            self._tensors = _tensors_among(map(self.args.get, self.op.tensors))
        return self._tensors

    def names(self) -> list[str]:
        """For each of its `tensors()`, the argument."""
        return [name for name in self.op.tensors for _ in tensors_in(self.args.get(name))]

    def places(self) -> Places:
        places: Places = []
        start = 0
        for name in self.op.tensors:
            value: Any = self.args.get(name)
            if is_tensor_type(type(value)):
                places.append((name, start))
            elif is_list_type(type(value)) and type(None) not in map(type, value):
                places.append((name, slice(start, start + len(value))))
            elif is_list_type(type(value)):
                position = count(start)
                places.append((name, [None if item is None else next(position) for item in value]))
            start += len(tensors_in(value))
        return places

    def with_tensors(self, places: Places, tensors: list[Tensor]) -> "Call":
        """The same call with these in place of its `tensors()`."""
        args = dict(self.args)
        for name, at in places:
            args[name] = tensors[at] if type(at) in (int, slice) else _among_nones(at, tensors)
        call = Call(self.op, args, self.read, self.copied)
        call._tensors = tensors
        return call

    def with_state(self) -> "Call":
        """The call with the present state of its kernel, from which every later `run` starts."""
        return self.replace(**{BEFORE: State([self.op.func, *self.others()])})

    def others(self) -> list[Any]:
        """The arguments that are no tensors."""
        return [self.args.get(name) for name in self.op.names if name not in self.op.tensors]

    def run(self) -> Any:
        return self._run(self.op.func) if BEFORE in self.args else self.op.run(**self.args)

    def run_kernel(self) -> Any:
        """Call the op's kernel itself, so that a dispatch mode sees the ops inside it and not this one."""
        device = next((t.device.type.upper() for t in self.tensors() if not t.is_cpu), "CPU")
        for key in (device, "CompositeExplicitAutograd", "CompositeImplicitAutograd"):
            if _torch.has_kernel(self.op.func, key):
                return self._run(lambda **args: _torch.call_kernel(self.op.func, key, (), args))  # noqa: B023
        return self.run()

    def _run(self, function: Callable[..., Any]) -> Any:
        work = partial(function, **{name: self.args[name] for name in self.op.names if name in self.args})
        return self.args[BEFORE].repeat(work) if BEFORE in self.args else work()


def subclasses_of(*bases: type) -> Callable[[type], bool]:
    """A quick test. Every op asks about every argument, and `isinstance` is slow for `Tensor`'s metaclass."""
    return cache(lambda kind: issubclass(kind, bases))


is_tensor_type, is_list_type = subclasses_of(Tensor), subclasses_of(list, tuple)


def map_tensors(convert: Callable[[Tensor], Any], value: Any) -> Any:
    if is_tensor_type(type(value)):
        return convert(value)
    if is_list_type(type(value)):
        return [map_tensors(convert, item) for item in value]
    return value


def tensors_in(value: Any) -> list[Tensor]:
    return [value] if type(value) is Tensor else _tensors_among((value,))


def _tensors_among(values: Iterable[Any]) -> list[Tensor]:
    found: list[Tensor] = []
    for value in values:
        for item in value if is_list_type(type(value)) else (value,):
            if is_tensor_type(type(item)):
                found += (item,)
            elif is_list_type(type(item)):
                found += _tensors_among(item)
    return found


def _among_nones(positions: list[int | None], tensors: list[Tensor]) -> list[Tensor | None]:
    return [None if i is None else tensors[i] for i in positions]


def is_inexact(tensor: Tensor) -> bool:
    """Whether arithmetic on this tensor rounds."""
    dtype = tensor.dtype
    return dtype.is_floating_point or dtype.is_complex


@cache
def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of a shadow."""
    return torch.float64 if dtype.is_floating_point else torch.complex128 if dtype.is_complex else dtype

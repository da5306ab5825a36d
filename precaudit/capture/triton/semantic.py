"""Triton's language with every float type read as fp64, and every address checked.

Triton's compiler and its interpreter both give each operation of a kernel its meaning through one class,
`TritonSemantic`. So this one subclass defines the twin for both.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

import triton
import triton.language as tl
from triton.language.semantic import TritonSemantic

from precaudit.capture.triton.constants import as_meant, is_cut_off
from precaudit.capture.triton.twin import Facts
from precaudit.errors import Unsupported
from precaudit.numerics.formats import BF16, FP16, FP32, FP64, get_format

_FORMATS = {
    "fp64": FP64,
    "fp32": FP32,
    "fp16": FP16,
    "bf16": BF16,
    "fp8e4nv": get_format("fp8_e4m3"),
    "fp8e5": get_format("fp8_e5m2"),
}
_TRITON = os.path.dirname(triton.__file__) + os.sep
_STANDARD, _RANDOM = (os.path.join(_TRITON, "language", name) for name in ("standard.py", "random.py"))
_ESSENTIAL = ("load", "store", "atomic_add", "make_tensor_descriptor", "cast", "bitcast", "scalar_constant")
"""If one of these had another name, a twin would round, or would leave its arena."""
ASSEMBLY = "it holds inline assembly, which is written for one dtype"

FP32_ONLY = {"sqrt_rn": "sqrt", "div_rn": "fdiv"}
"""Functions of `triton.language.math` that refuse fp64, and those that compute the same there."""


class WideSemantic(TritonSemantic):
    __getattribute__ = object.__getattribute__  # while it interprets, that of its base leads here

    def __init__(self, builder: Any, ends: int, facts: Facts) -> None:
        """`ends` is the address at which the twin finds the ends of its arena."""
        if not all(hasattr(TritonSemantic, name) for name in _ESSENTIAL):
            raise Unsupported("precaudit does not know this release of Triton")
        super().__init__(builder)
        self._ends, self._facts, self._trusted = ends, facts, False

    def refuse(self, what: str) -> NoReturn:
        file, line = _source_line()
        self._facts.refusal = f"{what} ({os.path.basename(file)}:{line})"
        raise Unsupported(self._facts.refusal)

    @contextmanager
    def _trusting(self) -> Iterator[None]:
        """What happens to addresses and bits in this block is ours or Triton's, and right in fp64."""
        before, self._trusted = self._trusted, True
        try:
            yield
        finally:
            self._trusted = before

    # ---- Floats

    def _wide(self, dtype: Any) -> Any:
        if dtype is None or not dtype.scalar.is_floating():
            return dtype
        if (fmt := _FORMATS.get(dtype.scalar.name)) is None:
            self.refuse(f"it computes in {dtype.scalar.name}, which precaudit does not know")
        if fmt.precision < self._facts.narrowest.precision:
            self._facts.narrowest = fmt
        return tl.float64

    def scalar_constant(self, value: Any, dtype: Any) -> Any:
        if is_cut_off(value):
            value, self._facts.cut_off = as_meant(value), True
        return super().scalar_constant(value, self._wide(dtype))

    def cast(self, input: Any, dst_ty: Any, fp_downcast_rounding: str | None = None) -> Any:
        source, target = input.type.scalar, dst_ty.scalar
        if source.is_floating() and not source.is_fp64():
            self.refuse(f"it has a value that can only be computed in {source.name}")
        if target == tl.uint64 and _source_line()[0] == _RANDOM:  # the seed of every generator is cast so
            self._facts.draws = True
        if (source.is_ptr() or target.is_ptr()) and source != target and not self._trusted:
            self._check_pointer_cast(source, target)
            with self._trusting():
                return super().cast(input, dst_ty)
        return super().cast(input, self._wide(dst_ty))

    def _check_pointer_cast(self, source: Any, target: Any) -> None:
        if not source.is_ptr():
            self.refuse("it makes a pointer from an integer, which would lead a twin to the real tensors")
        if not target.is_ptr():
            if not target.is_bool():
                self.refuse("it computes with an address, which is another in a twin")
        elif source.element_ty != target.element_ty and (
            source.element_ty.is_floating() or target.element_ty.is_floating()
        ):
            self.refuse("it casts a pointer to or from a float type, whose width is another in a twin")

    def bitcast(self, input: Any, dst_ty: Any) -> Any:
        source, target = input.type.scalar, dst_ty.scalar
        has_float = source.is_floating() or target.is_floating()
        # `tl.sort` and `tl.flip` swap floats through their bits, in whatever width those have.
        if has_float and source != target and not self._trusted and _source_line()[0] != _STANDARD:
            self.refuse("it casts the bits of a float, which are others in fp64")
        return super().bitcast(input, dst_ty)

    def fdiv(self, input: Any, other: Any, *_: Any, **__: Any) -> Any:
        return super().fdiv(input, other, False)

    def dot(self, lhs: Any, rhs: Any, acc: Any, input_precision: Any, imprecise: Any, out_dtype: Any) -> Any:
        if lhs.dtype.is_floating():
            self._facts.tf32 |= input_precision in (None, "tf32")
            self._wide(out_dtype)
            input_precision, imprecise, out_dtype = "ieee", None, tl.float64
        return super().dot(lhs, rhs, acc, input_precision, imprecise, out_dtype)

    def dot_scaled(self, *args: Any, **kwargs: Any) -> Any:
        self.refuse("it calls tl.dot_scaled, which has no fp64 form")

    # ---- A twin is silent, and an assertion that failed on a GPU would end the user's process

    def device_print(self, *args: Any, **kwargs: Any) -> None:
        pass

    def device_assert(self, *args: Any, **kwargs: Any) -> None:
        pass

    def assume(self, *args: Any, **kwargs: Any) -> None:
        pass

    # ---- Addresses

    def _within(self, *addresses: Any) -> tuple[Any, Any]:
        """Whether the addresses are in the arena, and the address of its first gap."""
        first, last = (
            tl.load(self._pointer(self.scalar_constant(self._ends + offset, tl.int64)), _semantic=self)
            for offset in (0, 8)
        )
        inside = None
        for address in addresses:
            fits = self.and_(self.greater_equal(address, first), self.less_equal(address, last))
            inside = fits if inside is None else self.and_(inside, fits)
        return inside, first

    def _pointer(self, address: Any) -> Any:
        return self.cast(address, tl.pointer_type(tl.int64))

    def _fenced(self, pointer: Any) -> Any:
        kind = pointer.type.scalar
        if self._trusted or not kind.is_ptr() or kind.element_ty.is_block():  # a block pointer has no address
            return pointer
        with self._trusting():
            address = self.cast(pointer, tl.int64)
            inside, gap = self._within(address)
            return self.cast(self.where(inside, address, gap), kind)

    def make_tensor_descriptor(self, base: Any, shape: Any, strides: Any, *args: Any, **kwargs: Any) -> Any:
        """A descriptor keeps to its shape, so it is enough that this lies in the arena."""
        with self._trusting():
            last = base
            for size, stride in zip(shape, strides, strict=True):
                size, stride = (self.cast(self.to_tensor(x), tl.int64) for x in (size, stride))
                steps = self.sub(self.maximum(size, self.to_tensor(1), tl.PropagateNan.NONE), 1, False)
                last = self.add(last, self.mul(steps, stride, False), False)
            address = self.cast(base, tl.int64)
            inside, gap = self._within(address, self.cast(last, tl.int64))
            tl.store(self._pointer(gap), 1, mask=self.not_(inside), _semantic=self)
            base = self.cast(self.where(inside, address, gap), base.type)
            shape = [self.where(inside, self.to_tensor(size), self.to_tensor(1)) for size in shape]
        return super().make_tensor_descriptor(base, shape, strides, *args, **kwargs)


def _accessing(name: str) -> Callable[..., Any]:
    def access(self: WideSemantic, ptr: Any, *args: Any, **kwargs: Any) -> Any:
        counts = name == "atomic_add" and ptr.type.scalar.element_ty.is_int()
        self._facts.races |= counts or name in ("atomic_cas", "atomic_xchg")
        ptr = self._fenced(ptr)
        with self._trusting():  # an atomic maximum of floats compares their bits
            return getattr(TritonSemantic, name)(self, ptr, *args, **kwargs)

    return access


for _name in vars(TritonSemantic):
    if _name in ("load", "store") or _name.startswith("atomic_"):
        setattr(WideSemantic, _name, _accessing(_name))


def _source_line() -> tuple[str, int]:
    """The line of kernel code that is being compiled or interpreted."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        file = frame.f_code.co_filename
        if file.endswith("code_generator.py") and hasattr(
            generator := frame.f_locals.get("self"), "cur_node"
        ):
            return generator.file_name, generator.begin_line + generator.cur_node.lineno  # type: ignore[union-attr]
        if file in (_STANDARD, _RANDOM) or not (file == __file__ or file.startswith(_TRITON)):
            return file, frame.f_lineno
        frame = frame.f_back
    return "", 0

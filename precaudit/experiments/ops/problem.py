"""What an audit needs to know about one op on given inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precaudit.emulate.modes import Mode
from precaudit.errors import UsageError
from precaudit.numerics.formats import BF16, FP16, FP32, FP64, Format, accumulator_for
from precaudit.numerics.rounding import round_to

Orders = dict[str, Callable[[], Tensor]]


class Exact(NamedTuple):
    """The op in exact arithmetic, and the scale of what rounding can do to it."""

    value: Tensor
    magnitude: Tensor
    """`sum(|terms|)` of each element."""
    terms: int
    mpmath_elements: int = 0


class Problem(ABC):
    title: str
    formats: tuple[Format, ...] = (FP32, FP16, BF16)
    """The formats in which a kernel might read the operands."""
    unsound: tuple[str, ...] = ()
    """Orders that are shown for contrast and do not keep to the bound."""
    may_round_partial_sums = False
    """Whether a correct GPU kernel may round parts of a sum to a 16-bit result's format."""

    @abstractmethod
    def exact(self, operands: Format) -> Exact:
        """The op on operands that were rounded to a format. For fp64 this is the reference."""

    @abstractmethod
    def run(self, mode: Mode) -> Tensor:
        """The op as it runs in a mode."""

    @abstractmethod
    def orders(self, mode: Mode) -> Orders:
        """Other ways to compute it in a mode, on the CPU."""

    @abstractmethod
    def corner(self) -> tuple["Problem", Callable[[Tensor], Tensor]]:
        """A part that is cheap in every order, and how to cut that part from a whole result."""

    def reads_as(self, mode: Mode) -> Format:
        """The narrowest format in which a mode may read the operands."""
        return mode.operands if mode.operands in self.formats else FP32

    def roundoff(self, operands: Format, stored: Format) -> float:
        """The relative error of one step of the reduction."""
        return accumulator_for(stored).unit_roundoff

    def emulated(self, mode: Mode) -> str | None:
        return None

    def patchwork(self, observed: Tensor, mode: Mode) -> list[str]:
        """Names of mixtures of orders that reproduce a result which no single order does."""
        return []


def read_as(x: Tensor, fmt: Format) -> Tensor:
    """`x` in fp64 on the CPU, as a kernel reads it. Every mode starts from fp32."""
    return x.cpu().double() if fmt is FP64 else round_to(x.cpu().float(), fmt)


def checked(name: str, value: Any, finite: bool = True) -> Tensor:
    """A dense floating-point tensor, detached."""
    if not isinstance(value, Tensor):
        raise UsageError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        raise UsageError(f"{name} has dtype {value.dtype}; it must be float32, float16, bfloat16 or float64")
    if value.layout != torch.strided or value.is_meta or value.is_nested:
        raise UsageError(f"{name} must be a dense tensor that holds values")
    if finite and not value.isfinite().all():
        raise UsageError(f"{name} holds NaN or infinity, so there is no true result to measure against")
    return value.detach()


def checked_list(name: str, values: Any) -> list[Tensor]:
    if not isinstance(values, Sequence) or isinstance(values, str):
        raise UsageError(f"{name} must be a list with one tensor for each rank, not {type(values).__name__}")
    if not values:
        raise UsageError(f"{name} is empty; pass one tensor for each rank")
    tensors = [checked(f"{name}[{rank}]", value) for rank, value in enumerate(values)]
    for rank, tensor in enumerate(tensors):
        if tensor.dtype != tensors[0].dtype:
            raise UsageError(f"{name}[{rank}] has dtype {tensor.dtype} but {name}[0] has {tensors[0].dtype}")
    return tensors


def shape_of(x: Tensor) -> str:
    return "x".join(map(str, x.shape)) or "scalar"

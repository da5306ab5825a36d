"""Matmuls and convolutions with CUDA's arithmetic: narrow operands, fp32 accumulators."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from precaudit._torch import OpOverload, OpOverloadPacket
from precaudit.emulate import tensor_cores
from precaudit.emulate.tensor_cores import TensorCore
from precaudit.numerics.formats import FP32, TF32, Format, get_format

aten = torch.ops.aten

_DROPPED = FP32.precision - TF32.precision


def to_tf32(x: Tensor) -> Tensor:
    """fp32 `x` rounded to TF32, ties to even, as cuBLAS reads it. NaN stays NaN."""
    bits = x.resolve_neg().view(torch.int32)
    rounded = (bits >> _DROPPED).bitwise_and_(1).add_(bits).add_((1 << _DROPPED - 1) - 1)
    return torch.where(x.isnan(), x, rounded.bitwise_and_(-1 << _DROPPED).view(torch.float32))


@dataclass(frozen=True, slots=True)
class Hardware:
    tf32: bool
    core: TensorCore | None = None

    def reads_as(self, dtype: torch.dtype, tf32_kernel: bool) -> Format:
        """The format in which operands of `dtype` are read, given whether a TF32 kernel fits the shapes."""
        return TF32 if dtype == torch.float32 and self.tf32 and tf32_kernel else get_format(dtype)


def fits_tensor_cores(a: Tensor, b: Tensor) -> bool:
    """cuBLAS computes a product with a single row or column in true fp32, even when TF32 is allowed."""
    return a.dim() > 1 and b.dim() > 1 and a.shape[-2] > 1 and b.shape[-1] > 1


Handler = Callable[[Hardware, OpOverload, tuple[Any, ...], dict[str, Any]], Any]
"""Returns the op's result, or NotImplemented where the CPU's own kernel already does what CUDA's does."""

HANDLERS: dict[OpOverloadPacket, Handler] = {}


def _handles(*names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        for name in names:
            if HANDLERS.setdefault(getattr(aten, name), handler) is not handler:
                raise ValueError(f"aten.{name} already has a handler")
        return handler

    return register


def _read(x: Tensor, fmt: Format) -> Tensor:
    return to_tf32(x) if fmt is TF32 else x.float()


def _widened(values: tuple[Any, ...]) -> list[Any]:
    return [x.float() if isinstance(x, Tensor) and x.is_floating_point() else x for x in values]


@_handles("mm", "bmm", "mv", "dot", "vdot", "addmm", "addmm_", "baddbmm", "baddbmm_", "addmv", "addmv_")
@_handles("addbmm", "addbmm_", "_addmm_activation")
def _matmul(hardware: Hardware, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = func.overloadpacket.__name__
    tensors = [x for x in args if isinstance(x, Tensor)]
    *addend, a, b = tensors
    dtype = args[-1] if isinstance(args[-1], torch.dtype) else a.dtype  # CUDA's `out_dtype=`
    target = args[0] if name.endswith("_") else kwargs.get("out")
    mixed = a.dtype != b.dtype or any(x.dtype not in (a.dtype, dtype) for x in addend)
    if mixed or (target is not None and target.dtype != dtype):
        return NotImplemented
    fmt = hardware.reads_as(a.dtype, fits_tensor_cores(a, b))
    if fmt is FP32:
        return NotImplemented

    options = {key: value for key, value in kwargs.items() if key != "out"}
    c, a, b = [x.float() for x in addend], _read(a, fmt), _read(b, fmt)
    # Run even when tensor cores will replace its numbers: this is what rejects bad shapes in torch's words.
    result = getattr(aten, name.removesuffix("_")).default(*c, a, b, **options)
    if hardware.core and b.dim() > 1 and name not in ("addbmm", "addbmm_"):
        result = tensor_cores.matmul(a, b, fmt, hardware.core)
        result = _epilogue(result, *c, **options) if c else result
        if name == "_addmm_activation":
            result = aten.gelu(result) if options.get("use_gelu") else result.relu_()
    if target is None:
        return result.to(dtype)
    if target.shape != result.shape:
        if name.endswith("_"):
            return NotImplemented
        target.resize_(result.shape)
    return target.copy_(result)


def _epilogue(product: Tensor, addend: Tensor, beta: Any = 1, alpha: Any = 1, **_: Any) -> Tensor:
    """`alpha * product + beta * addend` in fp32. With beta zero, the addend is not read."""
    product = product.mul_(alpha)
    return product.add_(addend, alpha=beta) if beta else product


def _is_depthwise(x: Tensor, transposed: bool, groups: int) -> bool:
    """Torch runs these with a CUDA kernel of its own, which has no TF32 and adds the bias in fp32."""
    return not transposed and groups > 1 and x.dim() > 1 and x.shape[1] == groups


@_handles("convolution", "_convolution")
def _convolution(hardware: Hardware, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    x, weight, bias, *geometry = args
    depthwise = _is_depthwise(x, transposed=args[6], groups=args[8])
    fmt = hardware.reads_as(x.dtype, not depthwise)
    if fmt is FP32 or kwargs or any(t is not None and t.dtype != x.dtype for t in (weight, bias)):
        return NotImplemented
    fused = bias is None or depthwise or fmt is TF32
    result = func(_read(x, fmt), _read(weight, fmt), *_widened((bias if fused else None,)), *geometry)
    result = result.to(x.dtype)
    if fused:
        return result
    if bias.shape != result.shape[1:2]:
        return NotImplemented
    # cuDNN's result is rounded to 16 bits before torch adds the bias.
    return result.add_(bias.view(-1, *[1] * (result.dim() - 2)))


@_handles("convolution_backward")
def _convolution_backward(
    hardware: Hardware, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    grad, x, weight, *geometry, wanted = args
    fmt = hardware.reads_as(x.dtype, not _is_depthwise(x, transposed=args[7], groups=args[9]))
    if fmt is FP32 or kwargs or not grad.dtype == x.dtype == weight.dtype:
        return NotImplemented
    grads = func(*(_read(t, fmt) for t in (grad, x, weight)), *geometry, [*wanted[:2], False])[:2]
    # The bias's gradient is a plain sum, which never sees TF32.
    bias = grad.float().sum([0, *range(2, grad.dim())]) if wanted[2] else None
    return tuple(None if g is None else g.to(x.dtype) for g in (*grads, bias))


@_handles("avg_pool3d", "avg_pool3d_backward", "trace")
def _in_fp32(hardware: Hardware, func: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Ops with a 16-bit kernel on CUDA and none on the CPU."""
    if args[0].dtype == torch.float32 or kwargs:
        return NotImplemented
    return func(*_widened(args)).to(args[0].dtype)

"""Fake quantisation, and products with quantised weights. None of these kernels computes in fp64."""

import torch
from torch import Tensor

from precaudit.rules.call import Call, Signature
from precaudit.rules.registry import Results, Rule, Scale, absolute, register


def _fake_quantize(call: Call) -> tuple[Tensor, Tensor]:
    x, scale, zero = call["self"], call["scale"], call["zero_point"]
    if call.get("axis") is not None:
        shape = [-1 if dim == call["axis"] else 1 for dim in range(x.dim())]
        scale, zero = scale.view(shape), zero.view(shape)
    elif isinstance(scale, Tensor):
        scale, zero = scale.reshape(()), zero.reshape(())
    # A zero point that is a float may lie between two levels.
    between = isinstance(zero, Tensor) and zero.is_floating_point()
    level = torch.round(x / scale + zero) if between else torch.round(x / scale) + zero
    kept = level.clamp(call["quant_min"], call["quant_max"])
    if (enabled := call.get("fake_quant_enabled")) is not None:
        return torch.where(enabled.reshape(()) >= 1, (kept - zero) * scale, x), (kept == level) | (
            enabled.reshape(()) < 1
        )
    return (kept - zero) * scale, kept == level


register(
    """fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams""",
    Rule(_fake_quantize),
)


def unpacked_int4(packed: Tensor, columns: int) -> Tensor:
    """The levels, from -8 to 7, of a weight that was packed for the CPU.

    The layout depends on the processor's vector width, so the kernel itself is asked, with a scale of 1.
    """
    group = 32
    unscaled = torch.tensor([1.0, 0.0]).expand(columns // group, len(packed), 2).contiguous()
    identity = torch.eye(columns, dtype=torch.float32)
    return torch.ops.aten._weight_int4pack_mm_for_cpu(identity, packed, group, unscaled.float()).t().double()


def _int4_product(call: Call) -> Tensor:
    x, levels = call["self"], call["mat2"]
    if not levels.is_floating_point():
        levels = unpacked_int4(levels, x.shape[1])
    scale, zero = call["qScaleAndZeros"].permute(2, 1, 0).repeat_interleave(call["qGroupSize"], 2)
    return x @ (levels * scale + zero).t()


def _int8_product(call: Call) -> Tensor:
    return call["self"] @ call["mat2"].double().t() * call["scales"]


def _integer_product(call: Call) -> Tensor:
    """Exact on whole numbers. Its operands are floats where the shadow follows unrounded levels."""
    return call["self"] @ call["mat2"] if call["self"].is_floating_point() else call.run()


register("_weight_int4pack_mm_for_cpu", Rule(_int4_product, operands=("self",)))
register("_weight_int8pack_mm", Rule(_int8_product, operands=("self",)))
register("_int_mm", Rule(_integer_product))


DEQUANTISED = "<dequantised weight>"
"""An extra argument of bitsandbytes' 4-bit ops: the matrix that their codes and scales stand for."""
SCALE_GROUP = 256
"""Scales that bitsandbytes quantises together. Its products accept no other number."""


def _with_weight(call: Call) -> Call:
    call = call.map(Tensor.detach)  # the library's own parameters override `to`
    return call.replace(**{DEQUANTISED: call.run() if call.op.base == "dequantize_4bit" else _weight(call)})


def _weight(call: Call) -> Tensor:
    """The matrix that a product multiplies by, from the library's own ops."""
    ops, x, scales = torch.ops.bitsandbytes, call["A"], call["absmax"]
    if scales.dim() == 2:  # repacked for the CPU: only the product reads that layout, and always in bf16
        return call.replace(A=torch.eye(x.shape[-1], dtype=torch.bfloat16)).run().t()
    if (levels := call.get("absmax_8bit")) is not None:
        centred = ops.dequantize_blockwise(levels, scales, call["absmax_code"], SCALE_GROUP, torch.float32)
        scales = centred + call["absmax_offset"]
    kind = call.get("quant_type") or ("nf4" if call["code"][0] == -1 else "fp4")
    return ops.dequantize_4bit(call["B"], scales, call["blocksize"], kind, call["shapeB"], torch.float32)


def _four_bit(call: Call) -> Tensor:
    weight = call[DEQUANTISED].to(call["A"].device, torch.float64)
    if call.op.base == "dequantize_4bit":
        return weight
    return torch.nn.functional.linear(call["A"], weight, call.get("bias"))


def _four_bit_scale(call: Call, results: Results) -> dict[str, Scale]:
    """A kernel may round each weight and each of its products to the result's format."""
    magnitude = _four_bit(absolute(call).replace(**{DEQUANTISED: call[DEQUANTISED].abs()}))
    return {"out": Scale(call["A"].shape[-1] + 1, magnitude, staged=2)}


INT8_ROWS = "bitsandbytes.int8_vectorwise_quant"
INT8_TOP = 127
"""bitsandbytes stores a scale as the value of this level."""
_OUTLIERS, _COARSER = "<the real outliers>", "<fp16's roundoff over the result's>"


def _with_outliers(call: Call) -> Call:
    """LLM.int8 leaves their columns out of the levels, and multiplies those in floating point.

    Any choice of them gives the same product but for its rounding, so the shadow takes the real one.
    """
    return call.replace(**{_OUTLIERS: call["A"].abs() >= (call.get("threshold") or torch.inf)})


def unrounded_rows(call: Call) -> tuple[Tensor, Tensor]:
    """The levels before their rounding, and each row's scale."""
    x, outliers = call["A"], call[_OUTLIERS].to(call["A"].device)
    peaks = x.abs().masked_fill(outliers, 0).amax(-1, keepdim=True)
    levels = x * INT8_TOP / peaks.where(peaks > 0, 1)
    return levels.masked_fill(outliers.flatten(0, -2).any(0), 0), peaks.flatten()


def _int8_rows(call: Call) -> tuple[Tensor, Tensor]:
    levels, peaks = unrounded_rows(call)
    return levels.round().to(torch.int8), peaks


def _as_called(call: Call) -> Call:
    dtype = call["A"].dtype if "CA" in call.args else call.get("dtype") or torch.float16
    coarser = max(1.0, torch.finfo(torch.float16).eps / torch.finfo(dtype).eps)
    return call.replace(**{_COARSER: coarser})


def _int8_parts(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """The product of the levels, and the columns of both operands that are left out of it."""
    ours, theirs = call.get("CA", "A").double(), call.get("CB", "B").double()
    steps = call.get("SCB", "col_stats") / INT8_TOP
    product = ours @ theirs.t() * (call.get("SCA", "row_stats").view(*ours.shape[:-1], 1) / INT8_TOP) * steps
    if (columns := call.get("outlier_cols")) is None:
        return product, ours[..., :0], theirs[:, :0]
    columns = columns.long()  # with unrounded levels, every argument comes in fp64
    return product, call["A"][..., columns], theirs[:, columns] * steps[:, None]


def _int8_linear(call: Call) -> Tensor | tuple[Tensor, Tensor]:
    product, x, weight = _int8_parts(call)
    result = product + torch.nn.functional.linear(x, weight, call.get("bias"))
    return (result, x if x.numel() else x.flatten()) if "CA" in call.args else result


def _int8_scale(call: Call, results: Results) -> dict[str, Scale]:
    """The sum of the levels is exact. A GPU scales it back to fp16, whatever the result's dtype is."""
    product, x, weight = _int8_parts(call)
    bias = None if call.get("bias") is None else call["bias"].abs()
    magnitude = product.abs() + torch.nn.functional.linear(x.abs(), weight.abs(), bias)
    return {next(iter(results)): Scale(x.shape[-1] + 2, magnitude * call[_COARSER], staged=2)}


def rule(op: Signature) -> Rule | None:
    if op.namespace != "bitsandbytes" or op.written:
        return None
    if op.name == INT8_ROWS:
        return Rule(_int8_rows, outputs=("out", "row_stats", None), resolve=_with_outliers)
    if op.base in ("int8_scaled_mm", "int8_mixed_scaled_mm"):
        return Rule(_int8_linear, resolve=_as_called, scale=_int8_scale, operands=("A",))
    if op.base in ("gemm_4bit", "gemv_4bit"):
        return Rule(_four_bit, resolve=_with_weight, scale=_four_bit_scale, operands=("A",))
    return Rule(_four_bit, resolve=_with_weight) if op.base == "dequantize_4bit" else None

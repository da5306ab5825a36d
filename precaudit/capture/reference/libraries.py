"""The 4-bit formats of torchao and bitsandbytes, and how to ask each library for their values.

Neither library is imported: a tensor of theirs can exist only once the user has done that.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precaudit.capture.intercept.patches import Method
from precaudit.capture.reference.codebooks import Codebook
from precaudit.numerics.formats import FP8_E4M3
from precaudit.rules.quantization import SCALE_GROUP

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_LEAST_E8M0 = 2.0**-127
_TORCHAO = {
    "MXTensor": ("to_mx", "dequantize"),
    "NVFP4Tensor": ("to_nvfp4", "dequantize"),
    "NF4Tensor": ("from_tensor", "get_original_weight"),
}
"""Tensor subclasses, and the methods that quantise and dequantise."""


class Unpacked(NamedTuple):
    values: Tensor
    book: Codebook


def unpacked(tensor: Any) -> Unpacked | None:
    """None for any other tensor, and for one whose library has changed beyond recognition."""
    try:
        if _library(type(tensor)) == "bitsandbytes":
            return _of_bitsandbytes(tensor)
        if _library(type(tensor)) == "torchao" and (book := _torchao_codebook(tensor)):
            return Unpacked(getattr(tensor, _TORCHAO[type(tensor).__name__][1])(), book)
    except (AttributeError, TypeError, RuntimeError):
        pass
    return None


def methods() -> list[tuple[Method, Method]]:
    """Those that quantise and dequantise, for each of torchao's classes that has been imported."""
    if "torchao" not in sys.modules:
        return []
    found, kinds = [], Tensor.__subclasses__()
    for kind in kinds:
        if _library(kind) == "torchao":
            kinds += kind.__subclasses__()
            if names := _TORCHAO.get(kind.__name__):
                found.append((Method(kind, names[0]), Method(kind, names[1])))
    return found


def _library(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _torchao_codebook(tensor: Any) -> Codebook | None:
    kind = type(tensor).__name__
    if kind == "NF4Tensor":
        return Codebook("nf4", tensor.nf4, tensor.block_size, scale_group=tensor.scaler_block_size)
    fp4 = torch.tensor([*(-entry for entry in _E2M1[1:]), *_E2M1])
    if kind == "MXTensor" and tensor.elem_dtype is torch.float4_e2m1fn_x2:
        return Codebook("mxfp4", fp4, tensor.block_size, least_scale=_LEAST_E8M0)
    if kind == "NVFP4Tensor":
        overall = 1.0 if tensor.per_tensor_scale is None else tensor.per_tensor_scale.item()
        return Codebook("nvfp4", fp4, tensor.block_size, least_scale=FP8_E4M3.min_normal * overall)
    return None


def _of_bitsandbytes(weight: Any) -> Unpacked | None:
    state, library = getattr(weight, "quant_state", None), sys.modules["bitsandbytes"]
    if state is None or state.quant_type not in ("nf4", "fp4"):
        return None
    if getattr(state, "packing_format_for_cpu", False):  # only the product can read that layout
        identity = torch.eye(state.shape[1], dtype=state.dtype)
        values, nested = library.matmul_4bit(identity, weight.data, state).t(), state.original_nested
    else:
        values, nested = library.functional.dequantize_4bit(weight.data, state), state.nested
    group = SCALE_GROUP if nested else None
    return Unpacked(values, Codebook(state.quant_type, state.code, state.blocksize, scale_group=group))

"""Products of fp8 operands, each with scales for the whole, for rows or for blocks. No kernel takes fp64.

The layouts of block scales follow torch's source, and have never met a real kernel.
"""

from typing import Any

import torch
from torch import Tensor

from precaudit.rules.call import Call
from precaudit.rules.matmul import grouped
from precaudit.rules.registry import Rule, Unsupported, register

# The values of `torch.nn.functional.ScalingType`.
_TENSOR, _ROW, _1X16, _1X32, _1X128, _128X128 = range(6)
_BLOCK = {_1X16: 16, _1X32: 32, _1X128: 128, _128X128: 128}
_NOT_SWIZZLED, _CUBLAS_TILES = range(2)
"""Of `SwizzleType`. Its other layouts have as many scales, so nothing but their number tells them apart."""
_UNKNOWN = "its scales are laid out in a way for which there is no fp64 reference"


def _up(count: int, step: int) -> int:
    return -(-count // step)


def unswizzled(scale: Tensor, rows: int, blocks: int) -> Tensor:
    """cuBLAS keeps block scales in tiles of 128 rows by 4 blocks, each stored as [32, 4, 4]."""
    down, across = _up(rows, 128), _up(blocks, 4)
    if scale.numel() != down * across * 512:
        raise Unsupported(_UNKNOWN)
    tiles = scale.reshape(down, across, 32, 4, 4).permute(0, 3, 2, 1, 4)
    return tiles.reshape(down * 128, across * 4)[:rows, :blocks]


def _decoded(rows: Tensor, scale: Tensor, recipe: int, swizzled: bool) -> Tensor:
    """The values of an operand, given as [rows, terms]. Block scales are [rows, blocks], or its tiles."""
    if recipe in (_TENSOR, _ROW):
        return rows * scale.reshape(-1, 1)
    count, terms = rows.shape
    blocks = _up(terms, _BLOCK[recipe])
    if recipe == _128X128:  # [blocks, rows / 128], with the blocks padded to a multiple of four
        scale = scale.T[:, :blocks].repeat_interleave(128, 0)[:count]
    elif swizzled:
        scale = unswizzled(scale, count, blocks)
    if scale.shape != (count, blocks):
        raise Unsupported(_UNKNOWN)
    return rows * scale.repeat_interleave(_BLOCK[recipe], 1)[:, :terms]


def _biased(out: Tensor, call: Call) -> Tensor:
    return out if call["bias"] is None else out + call["bias"]


def _inferred(rows: Tensor, scale: Tensor, narrow: bool) -> Tensor:
    """The first version of the op tells the recipe from a scale's dtype and shape, here [rows, blocks]."""
    count, terms = rows.shape
    if narrow and torch.version.hip is not None:  # which of its layouts ROCm expects depends on the GPU
        raise Unsupported(_UNKNOWN)
    if narrow:
        return _decoded(rows, scale, _1X32, swizzled=True)
    if scale.numel() == 1 or scale.shape in ((count, 1), (count,)):
        return _decoded(rows, scale, _ROW, False)
    if scale.shape == (count, _up(terms, 128)):
        return _decoded(rows, scale, _1X128, False)
    if scale.shape == (_up(count, 128), _up(terms, 128)):
        return _decoded(rows, scale.T, _128X128, False)
    raise Unsupported(_UNKNOWN)


def _formats(call: Call) -> Call:
    """Note what the real dtypes say, which the fp64 call no longer shows."""
    if "float4" in str(call["self"].dtype):
        raise Unsupported("its operands are packed fp4, which has no shadow")
    if call.op.outs and call.get("scale_result") is not None and call["out"].element_size() == 1:
        raise Unsupported("an fp8 product that scales its result has no fp64 reference in its out= form")
    scale = call["scale_a"]
    return call.replace(narrow_scales=isinstance(scale, Tensor) and scale.element_size() == 1)


def _scaled(call: Call) -> Tensor:
    narrow, scale_b = call.args["narrow_scales"], call["scale_b"]
    a = _inferred(call["self"], call["scale_a"], narrow)
    b = _inferred(call["mat2"].T, scale_b.T if scale_b.dim() == 2 and not narrow else scale_b, narrow)
    out, factor, real = _biased(a @ b.T, call), call["scale_result"], call.args.get("fp8_result")
    if factor is None or real is None:
        return out
    # Only an fp8 result is scaled. cuBLAS multiplies it and oneDNN divides it, so the nearer one counts.
    times, over, real = out * factor.reshape(()), out / factor.reshape(()), real.double()
    misses = [(real - found).nan_to_num_(0, 0, 0).abs_().sum() for found in (times, over)]
    return torch.where(misses[0] <= misses[1], times, over)


def _fp8_result(call: Call, returned: Any) -> dict[str, Tensor]:
    return {"fp8_result": returned} if returned.element_size() == 1 else {}


def _by_recipes(call: Call, side: str, rows: Tensor) -> Tensor:
    swizzles = [*call[f"swizzle_{side}"], 0, 0]
    for scale, recipe, swizzle in zip(call[f"scale_{side}"], call[f"recipe_{side}"], swizzles, strict=False):
        if swizzle not in (_NOT_SWIZZLED, _CUBLAS_TILES) or recipe not in (_TENSOR, _ROW, *_BLOCK):
            raise Unsupported(_UNKNOWN)
        rows = _decoded(rows, scale, recipe, swizzle == _CUBLAS_TILES)
    return rows


def _scaled_by_recipes(call: Call) -> Tensor:
    if list(call["contraction_dim"]) not in ([], [1, 0]):
        raise Unsupported("a product over other dimensions than the inner ones has no fp64 reference")
    return _biased(_by_recipes(call, "a", call["self"]) @ _by_recipes(call, "b", call["mat2"].T).T, call)


def _scaled_groups(call: Call) -> Tensor:
    """Each row and column of each group has a scale."""
    a, b, scale_a, scale_b = (call[name] for name in ("self", "mat2", "scale_a", "scale_b"))
    recipes = {*call.get("recipe_a", default=[_ROW]), *call.get("recipe_b", default=[_ROW])}
    if call.args["narrow_scales"] or recipes != {_ROW} or call.get("scale_result") is not None:
        raise Unsupported(_UNKNOWN)
    if isinstance(scale_a, list):
        (scale_a,), (scale_b,) = scale_a, scale_b
    if a.dim() == b.dim() == 2:  # the groups divide the terms, and each has all the rows and columns
        out = grouped(a, b, call["offs"]) * scale_a.view(-1, len(a), 1) * scale_b.view(-1, 1, b.shape[1])
    else:
        out = grouped(a * scale_a.unsqueeze(-1), b * scale_b.unsqueeze(-2), call["offs"])
    return _biased(out, call)


_OPERANDS = ("self", "mat2")
register("_scaled_mm", Rule(_scaled, resolve=_formats, drawn=_fp8_result, operands=_OPERANDS))
register("_scaled_mm_v2", Rule(_scaled_by_recipes, resolve=_formats, operands=_OPERANDS))
register(
    "_scaled_grouped_mm _scaled_grouped_mm_v2", Rule(_scaled_groups, resolve=_formats, operands=_OPERANDS)
)

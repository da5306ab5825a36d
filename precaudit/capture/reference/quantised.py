"""Checking that quantised weights are a rounding of their originals, with the scales that lie beside them."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from precaudit.capture.shadow.losses import Losses, integer_format, losses_of
from precaudit.numerics.formats import format_of
from precaudit.rules.quantization import INT8_TOP, unpacked_int4
from precaudit.rules.registry import Unsupported
from precaudit.rules.scaled_matmul import unswizzled

_SAMPLE = 1 << 14
_MX_BLOCK = 32


class Fit(NamedTuple):
    levels: Tensor
    """What the stored tensor would hold without rounding."""
    dequantised: Tensor
    format: str
    losses: Losses
    used: tuple[Tensor, ...] = ()
    """The scales and zero points."""


def holds_levels(tensor: Tensor) -> bool:
    """Whether it looks like a quantised weight."""
    return tensor.dim() > 1 and tensor.dtype.itemsize == 1 and tensor.dtype is not torch.bool


def is_readable(stored: Tensor, original: Tensor, others: Sequence[Tensor]) -> bool:
    """Whether a failure to fit says something: one level for each weight, in order, and scales in sight."""
    if _int4_scales(stored, original, others) is not None:
        return True
    # Beside one-byte scales in a layout that is not known, no other tensor must pass for the scales.
    scales = [t for t in others if t.is_floating_point() and t.dtype.itemsize == 1]
    scales = scales or [t for t in others if t.is_floating_point()]
    scaled = any(next(_spread_scales(scale, original), None) is not None for scale in scales)
    return scaled and resembles(stored, original)


def maxima_in_fp16(original: Tensor, others: Sequence[Tensor]) -> list[Tensor]:
    """The rows' largest weights in fp16, if those are the scales: then it was cast to fp16 on its way."""
    rows = [t for t in others if t.is_floating_point() and t.shape == original.shape[:1]]
    if not rows:
        return []
    maxima = original.flatten(1).abs().amax(1).half()
    return [maxima for t in rows if torch.equal(t.double().cpu(), maxima.double().cpu())]


def resembles(stored: Tensor, original: Tensor) -> bool:
    """Whether neighbours rise and fall together, whatever the scales and zero points."""
    if stored.numel() != original.numel():
        return False
    theirs = original.flatten()[:_SAMPLE].double().cpu().diff().sign()
    for levels, _ in _layouts(stored, original):
        ours = levels.flatten()[:_SAMPLE].double().cpu().diff().sign()
        # Levels of the original score nearly 1, and those of another weight nearly 0.
        if torch.cosine_similarity(ours, theirs, dim=0) > 0.5:
            return True
    return False


def fit_stored(stored: Tensor, original: Tensor, others: Sequence[Tensor], unit: float) -> Fit | None:
    """Search `others` for the scale and zero point. `unit` is the roundoff of the model's own format."""
    weight = original.to(stored.device, torch.float64).flatten(1)
    if (both := _int4_scales(stored, original, others)) is not None:
        scale, shift = (next(_spread(part.t(), weight)) for part in both.double().unbind(2))
        unpacked = unpacked_int4(stored, weight.shape[1]).to(torch.int8)
        return _checked(unpacked, weight, scale, -shift / scale, unit, (both,))
    if stored.numel() != weight.numel():
        return None
    scales = [t for t in others if t.is_floating_point() and t.double().ne(0).all()]
    for (levels, back), scale in product(_layouts(stored, weight), scales):
        for spread in _spread_scales(scale, weight):
            for step in (spread, 1 / spread, spread / INT8_TOP):
                for zero, used in _zero_points(step, [t for t in others if t is not scale], weight):
                    if fit := _checked(levels, weight, step, zero, unit, (scale, *used)):
                        unrounded = fit.levels.t() if back else fit.levels
                        return fit._replace(levels=unrounded.reshape(stored.shape))
    return None


def _int4_scales(stored: Tensor, original: Tensor, others: Sequence[Tensor]) -> Tensor | None:
    """The scales and zeros of `_weight_int4pack_mm_for_cpu`, if these are its operands."""
    if not stored.is_cpu or stored.dtype is not torch.uint8 or original.dim() != 2:
        return None
    rows, columns = original.shape
    pairs = (t for t in others if t.is_floating_point() and t.shape[1:] == (rows, 2))
    fitting = (t for t in pairs if columns % len(t) == 0)
    return next(fitting, None) if stored.shape == (rows, columns // 2) else None


def _layouts(stored: Tensor, weight: Tensor) -> Iterator[tuple[Tensor, bool]]:
    """The levels in the weight's shape, and whether they are stored transposed."""
    yield stored.reshape(weight.shape), False
    if stored.shape == weight.shape[::-1] and stored.dim() == 2:
        yield stored.t(), True


def _spread_scales(scale: Tensor, weight: Tensor) -> Iterator[Tensor]:
    """The one-byte scales of MX formats are for blocks of 32, in rows or in cuBLAS's tiles."""
    if scale.dtype.itemsize > 1:
        yield from _spread(scale.double(), weight)
        return
    rows, columns = len(weight), weight[0].numel()
    blocks = math.ceil(columns / _MX_BLOCK)
    grids = [scale.double().reshape(rows, blocks)] if scale.numel() == rows * blocks else []
    with suppress(Unsupported):
        grids.append(unswizzled(scale.double(), rows, blocks))
    for grid in grids:
        yield grid.repeat_interleave(_MX_BLOCK, 1)[:, :columns]


def _spread(small: Tensor, weight: Tensor) -> Iterator[Tensor]:
    """Each way to lay scales over a weight: one for all, for each row, column or group, or for each block.

    An axis that the forward pass gets wrong is no matter here. The shadows part where it is used.
    """
    rows, columns, count = len(weight), weight[0].numel(), small.numel()
    if not 0 < count < weight.numel():
        return
    grids = [small.reshape(1, -1)] if count == columns else []
    if weight.numel() % count == 0:
        yield small.reshape(-1, 1).expand(count, weight.numel() // count).reshape(rows, columns)
    if (matrix := small.squeeze()).dim() == 2:
        grids += [matrix, matrix.t()]
    for grid in grids:
        down, across = math.ceil(rows / grid.shape[0]), math.ceil(columns / grid.shape[1])
        yield grid.repeat_interleave(down, 0).repeat_interleave(across, 1)[:rows, :columns]


def _zero_points(step: Tensor, others: Sequence[Tensor], weight: Tensor) -> Iterator[tuple[Tensor, tuple]]:
    """In levels. A stored zero point is a level, or the value that level 0 stands for."""
    yield torch.zeros_like(step), ()
    for tensor in others:
        for zero in _spread(tensor.double(), weight):
            yield zero, (tensor,)
            yield -zero, (tensor,)
            if tensor.is_floating_point():
                yield -zero / step, (tensor,)
    for middle in (8, 128):
        yield torch.full_like(step, middle), ()


def _checked(
    stored: Tensor, weight: Tensor, step: Tensor, zero: Tensor, unit: float, used: tuple[Tensor, ...]
) -> Fit | None:
    """The fit, if every level is the nearest one to its weight."""
    fmt = format_of(stored.dtype)
    for rows in (slice(2), slice(None)):  # two rows rule out most
        levels, scaled = stored[rows].double(), weight[rows] / step[rows]
        unrounded = scaled + zero[rows]
        half = 0.5 if fmt is None else (fmt.unit_roundoff * unrounded.abs()).clamp(min=fmt.min_subnormal / 2)
        # The weight, its quotient and the stored scale were each rounded on the way, and int4 is
        # counted from the group's minimum, 8 levels away.
        allowed = half + 4 * unit * (scaled.abs() + zero[rows].abs() + (0 if fmt else 8))
        low, high = (-fmt.max, fmt.max) if fmt else level_range(stored)
        saturated = ((levels >= high) & (unrounded > high)) | ((levels <= low) & (unrounded < low))
        if not (((levels - unrounded).abs() <= allowed) | saturated).all():
            return None
    beyond = saturated & ((levels - unrounded).abs() > allowed)
    if beyond.double().mean() > 0.5:  # a tiny scale would fit any weights that have the right signs
        return None
    dequantised = (levels - zero) * step
    name = fmt.name if fmt else integer_format(low, high)
    return Fit(unrounded, dequantised, name, losses_of(dequantised, weight, beyond), used)


def level_range(stored: Tensor) -> tuple[float, float]:
    wide = stored.float() if stored.is_floating_point() else stored
    return float(wide.min()), float(wide.max())

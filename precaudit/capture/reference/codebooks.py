"""Checking that 4-bit values, as their library dequantises them, are a rounding of their original.

Each block of consecutive values is one scale times entries of a code book. How the codes and the scales are
stored does not matter here: the values show both.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from precaudit.capture.shadow.losses import Losses, losses_of
from precaudit.numerics.formats import BF16, FP16, FP32

_ROUNDINGS = 4
"""Of the value, the scale, the quotient of the two, and the product that dequantises."""
_SCALE_STEP = 2.0**-6
"""Of a scale that is itself quantised to 8 bits, relative to the farthest of its group from the mean scale.

The widest step is 1/128 in torchao, and 0.9/64 in bitsandbytes. Rounding costs half a step, and a model that
was repacked for the CPU is rounded twice.
"""


@dataclass(frozen=True)
class Codebook:
    name: str
    entries: Tensor
    block: int
    """Values that share a scale."""
    least_scale: float | None = None
    """Of a format that leaves the scale to the quantiser. None if it is the block's largest magnitude."""
    scale_group: int | None = None
    """Scales that are quantised together, if they are."""


def fit(
    values: Tensor, original: Tensor, book: Codebook, unit: float, *, via_fp16: bool = False
) -> Losses | None:
    """None unless each value is the nearest to its original. `unit` is the roundoff of the arithmetic."""
    ours, theirs = _blocks(values, book.block), _blocks(original.to(values.device), book.block)
    entries = book.entries.to(values.device, torch.float64).sort().values
    slack = _ROUNDINGS * unit
    # Below the smallest normal number, rounding is no longer relative.
    via_fp16 = via_fp16 or torch.float16 in (values.dtype, original.dtype)
    floor = _ROUNDINGS * FP16.min_subnormal if via_fp16 else FP32.min_normal
    peaks = ours.abs().amax(1, keepdim=True)
    if book.least_scale is None:
        # The codes are chosen with the exact maximum, and the stored scale is rounded afterwards.
        scales = theirs.abs().amax(1, keepdim=True)
        allowed = _scale_error(scales, book.scale_group, slack) + floor
        if not ((peaks - scales).abs() <= allowed).all():
            return None
        # A scale below that error may have become zero or negative. Then the values no longer show the codes.
        fitting = (scales <= allowed)[:, 0]
        fitting |= _is_nearest(ours * (scales / peaks), theirs, scales, entries, slack, floor)
    else:
        scales = torch.full_like(peaks, book.least_scale)  # which alone can excuse a block of zeros
        fitting = _is_nearest(ours, theirs, scales, entries, slack, floor)
        for entry in entries[entries > 0].flip(0):  # a block's peak is some entry, most often the largest
            left = ~fitting & (peaks[:, 0] > 0)
            scales[left] = peaks[left] / entry
            fitting[left] = _is_nearest(ours[left], theirs[left], scales[left], entries, slack, floor)
    if not fitting.all():
        return None
    # The MX standard's own scale puts a block's peak up to one step beyond the largest entry.
    beyond = theirs.abs() > scales * (2 * entries[-1] - entries[-2])
    if beyond.double().mean() > 0.5:  # a tiny scale would fit any values that have the right signs
        return None
    return losses_of(values, original, beyond)


def could_fit(values: Tensor, original: Tensor, book: Codebook) -> bool:
    """Whether it would fit had it passed through 16 bits on its way, which its tensors need not show."""
    return fit(values, original, book, BF16.unit_roundoff, via_fp16=True) is not None


def _blocks(tensor: Tensor, size: int) -> Tensor:
    flat = tensor.detach().double().flatten()
    return F.pad(flat, (0, -len(flat) % size)).view(-1, size)


def _scale_error(exact: Tensor, group: int | None, slack: float) -> Tensor:
    """How far each stored scale may be from the exact one."""
    if group is None:
        return slack * exact
    reach = _blocks(exact - exact.mean(), group).abs().amax(1).repeat_interleave(group)
    return slack * (exact + exact.mean()) + (_SCALE_STEP + slack) * reach[: len(exact), None]


def _is_nearest(
    values: Tensor, original: Tensor, scales: Tensor, entries: Tensor, slack: float, floor: float
) -> Tensor:
    """For each block: whether its values are entries at this scale, and no other entry is nearer."""
    middles = (entries[1:] + entries[:-1]) / 2

    def distance(x: Tensor) -> Tensor:
        return (x - entries[torch.bucketize(x / scales, middles)] * scales).abs()

    on_the_grid = distance(values) <= slack * values.abs() + floor
    # Rounding may carry a value across the middle: nearer to one entry, and as much farther from the other.
    nearest = (values - original).abs() <= distance(original) + 2 * slack * original.abs() + floor
    return (on_the_grid & nearest).all(1)

"""Weights that were quantised and turned back into floats. They keep no scales, so usual ones are tried."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from precaudit.capture.shadow.losses import Losses, losses_of
from precaudit.numerics.formats import FP8_E4M3, FP8_E5M2

_GROUPS = (256, 128, 64, 32, 16)
_TIPPED = 0.02
"""The share of weights that may lie so near the middle that they went to the other level."""
_TIPPED_IN_A_CORNER = 0.2
"""The same among a few groups, where chance counts for more. It only chooses the recipes to try in full."""
_NEAR = 0.9
"""Relative distance. An unrelated weight of the same size is 1.4 away, and one that is all zeros 1."""
_SHARED = 0.005
"""Of 16 neighbours on 256 levels, about 3% repeat a value. Unquantised fp32 weights all but never do."""


class Simulated(NamedTuple):
    format: str
    losses: Losses


def is_near(weight: Tensor, original: Tensor) -> bool:
    if weight.dim() < 2 or weight.numel() < _GROUPS[-1] or weight.shape != original.shape:
        return False
    ours, theirs = (t.flatten()[:4096].double().cpu() for t in (weight, original))
    return original.is_floating_point() and bool((ours - theirs).norm() < _NEAR * theirs.norm())


def fit(weight: Tensor, original: Tensor) -> Simulated | None:
    """The usual recipe that, applied to the original, gives these very weights."""
    # It may have been applied in fp32 and then cast, or to a model that was already cast.
    for dtype in dict.fromkeys((torch.float32, weight.dtype)):
        for ours, theirs in zip(_cuts(weight), _cuts(original.to(weight.device, dtype)), strict=True):
            corner = enumerate(_recipes(theirs[:4]))  # a few groups rule out most recipes
            hopeful = {
                i for i, (_, made, step) in corner if _gives(made, ours[:4], step, _TIPPED_IN_A_CORNER)
            }
            for i, (name, made, step) in enumerate(_recipes(theirs) if hopeful else ()):
                if i in hopeful and _gives(made, ours, step, _TIPPED):
                    return Simulated(name, losses_of(weight, original, torch.zeros(1, dtype=torch.bool)))
    return None


def looks_quantised(weight: Tensor, original: Tensor) -> bool:
    """Whatever the scheme: neighbours share values, and each weight has the nearest of those."""
    unit, size = torch.finfo(weight.dtype).eps / 2, _GROUPS[-1]
    matrices = weight.flatten(1).double().cpu(), original.flatten(1).double().cpu()
    for ours, theirs in (matrices, [matrix.t() for matrix in matrices]):
        if ours.shape[1] % size == 0:
            levels, values = (t.reshape(-1, size)[: 1 << 14] for t in (ours, theirs))
            nearest = (values[:, :, None] - levels[:, None]).abs().amin(2)
            shared = (levels.sort().values.diff() == 0).double().mean() > _SHARED
            if shared and ((values - levels).abs() <= nearest + 4 * unit * values.abs()).all():
                return True
    return False


def _cuts(weight: Tensor) -> Iterator[Tensor]:
    """With one row for each scale: of the whole, of each row, of each column, and of groups in a row."""
    matrix = weight.flatten(1)
    yield from (matrix.reshape(1, -1), matrix, matrix.t())
    yield from (matrix.reshape(-1, size) for size in _GROUPS if matrix.shape[1] % size == 0)


def _recipes(groups: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each format with absmax and min-max scales: its name, what it makes of the groups, and its step."""
    low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
    peak = torch.maximum(-low, high)
    for bits in range(2, 9):
        half, name = 2 ** (bits - 1), f"int{bits}"
        for top in (half - 1, half - 0.5, half):
            step = _nonzero(peak / top)
            yield name, (groups / step).round().clamp(-half, half - 1) * step, step
        step = _nonzero((high - low) / (2 * half - 1))
        zero = (-low / step).round()
        yield name, (((groups / step).round() + zero).clamp(0, 2 * half - 1) - zero) * step, step
        yield name, ((groups - low) / step).round() * step + low, step
    for fmt in (FP8_E4M3, FP8_E5M2):
        scale = _nonzero(peak / fmt.max)
        levels = (groups / scale).clamp(-fmt.max, fmt.max).to(getattr(torch, str(fmt.dtype)))
        yield fmt.name, levels.to(groups.dtype) * scale, fmt.eps * groups.abs() + fmt.min_subnormal * scale


def _nonzero(step: Tensor) -> Tensor:
    return torch.where(step > 0, step, 1.0)


def _gives(made: Tensor, stored: Tensor, step: Tensor, tipped: float) -> bool:
    gap = (made.to(stored.dtype).double() - stored.double()).abs()
    # In 16 bits the levels are a few ULPs apart, so any slack would let other weights pass.
    slack = 8 * torch.finfo(torch.float32).eps * made.abs().amax(1, keepdim=True).double()
    ulp = torch.finfo(stored.dtype).eps * stored.abs().double()
    return bool((gap > slack).double().mean() <= tipped and (gap <= step + slack + ulp).all())

"""Rounding to a format, and distances in its units in the last place (ULPs)."""

from functools import cache
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from precaudit.errors import UsageError
from precaudit.numerics.formats import FP32, FP64, Format, find_format, get_format

Rounding = Literal["even", "away", "zero"]

_EXPONENT_BITS = 0x7FF << 52


class Shortening(NamedTuple):
    """Rounding to nearest with so many significant bits. Ties go to even, or else away from zero."""

    precision: int
    ties_away: bool = False


def ulp(x: Tensor, fmt: Format) -> Tensor:
    """The spacing of `fmt` at fp64 `x`: 2^(e + 1 - precision), e = floor(log2 |x|) held to [emin, emax].

    At a power of two this is the gap above; at zero, the smallest subnormal; at NaN and infinity, the
    gap of the top binade.
    """
    binade = (x.view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
    return binade.clamp_(fmt.min_normal, 2.0**fmt.emax).mul_(fmt.eps)


def round_to(x: Any, format: object, rounding: Rounding = "even") -> Tensor:
    """`x` rounded once to `format`, as fp64. (`tensor.to(torch.bfloat16)` rounds fp64 twice.)

    `rounding` is to nearest with ties to "even" or "away" from zero, or toward "zero". Zeros keep their
    sign and NaN stays NaN. A value that rounds past the largest number becomes infinite, or NaN in a
    format without infinities; rounding toward zero stops at the largest number instead.

    bf16 has no number between 256 and 258, and fp16 none beyond 65504:

    >>> import precaudit
    >>> precaudit.round_to(257.0, "bf16").item()
    256.0
    >>> precaudit.round_to(257.0, "bf16", rounding="away").item()
    258.0
    >>> precaudit.round_to(70000.0, "fp16").item()
    inf
    """
    fmt = get_format(format)
    wide = as_tensor(x, "x")[0].to(torch.float64)
    if rounding not in ("even", "away", "zero"):
        raise UsageError(f"unknown rounding {rounding!r}; choose from even, away, zero")
    if fmt is FP64:
        return wide.clone()
    if fmt is FP32 and rounding == "even":
        return wide.float().double()
    step = ulp(wide, fmt)
    steps = wide / step
    if rounding == "even":
        steps = steps.round_()
    elif rounding == "away":
        whole = steps.trunc()
        steps = torch.where((steps - whole).abs_() >= 0.5, whole + steps.sign(), whole)
    else:
        steps = steps.trunc_()
    rounded = steps.mul_(step)
    if rounding == "zero":
        rounded = torch.where(wide.isinf(), wide, rounded.clamp(-fmt.max, fmt.max))
    return torch.where(rounded.abs() > fmt.max, rounded * (torch.inf if fmt.has_inf else torch.nan), rounded)


def shorten(x: Tensor, *ways: Shortening) -> tuple[Tensor, ...]:
    """`round_to` in each of the ways, in four passes for all. `x` is fp64 with normal fp32 values."""
    nudges, shifts = _shortening_factors(ways, x.ndim, x.device)
    binade = (x.view(torch.int64) & _EXPONENT_BITS).view(torch.float64)
    # Adding 1.5 * 2^k leaves room for just `precision` bits of x, so the addition does the rounding.
    return (x * nudges).addcmul_(binade, shifts).addcmul_(binade, shifts, value=-1).unbind()


@cache
def _shortening_factors(ways: tuple[Shortening, ...], ndim: int, device: torch.device) -> tuple[Tensor, ...]:
    """For each way, what moves a tie just off the middle, and the 1.5 * 2^k of a value near 1."""
    nudges = [1 + 2.0**-40 if way.ties_away else 1.0 for way in ways]
    shifts = [1.5 * 2.0 ** (53 - way.precision) for way in ways]
    factors = torch.tensor([nudges, shifts], dtype=torch.float64, device="cpu")
    return factors.view(2, len(ways), *[1] * ndim).to(device, non_blocking=True).unbind()


def difference(actual: Tensor, reference: Tensor) -> Tensor:
    """`actual - reference`: zero where both hold the same infinity or NaN, infinite where only one does."""
    agree = (actual == reference) | (actual.isnan() & reference.isnan())
    return (actual - reference).nan_to_num_(torch.inf, torch.inf, -torch.inf).masked_fill_(agree, 0)


def ulp_error(actual: Any, reference: Any, format: object = None) -> Tensor:
    """`|actual - reference|` for each element, in ULPs of `format` at the reference, as fp64.

    `format` defaults to the dtype of `actual`. A correctly rounded result is at most 0.5 away. Zeros of
    either sign, equal infinities and two NaNs are 0 apart; any other non-finite pair is infinitely far.

    A ULP (unit in the last place) is the gap between neighbouring numbers. In bf16 it is 2 from 256 to 512:

    >>> import torch, precaudit
    >>> actual = torch.tensor([256.0, 258.0, 264.0], dtype=torch.bfloat16)
    >>> precaudit.ulp_error(actual, torch.tensor([256.0, 257.0, 260.0])).tolist()
    [0.0, 0.5, 2.0]
    """
    (got, dtype), (want, _) = as_tensor(actual, "actual"), as_tensor(reference, "reference")
    fmt = find_format(dtype) if format is None else get_format(format)
    if fmt is None:
        raise UsageError(
            f"actual has dtype {dtype}, which has no ULP; pass a floating-point value or format="
        )
    if want.dim() and got.shape != want.shape:
        raise UsageError(f"actual has shape {tuple(got.shape)} but reference has {tuple(want.shape)}")
    want = want.to(got.device, torch.float64)
    return difference(got.to(torch.float64), want).abs_() / ulp(want, fmt)


def as_tensor(value: Any, name: str) -> tuple[Tensor, object]:
    """A real tensor with the values of a tensor, array or Python number, and the dtype that it came in."""
    if isinstance(value, Tensor):
        if value.is_complex():
            raise UsageError(f"{name} is complex; pass torch.view_as_real({name})")
        if value.layout is not torch.strided or value.is_nested or value.is_quantized or value.is_meta:
            raise UsageError(f"{name} must be a dense tensor that holds its values")
        return value.detach(), value.dtype
    try:
        array = np.asarray(value)
        if array.dtype.kind in "cOSU":
            raise TypeError(array.dtype)
        return torch.from_numpy(array.astype(np.float64)), array.dtype
    except (TypeError, ValueError):
        raise UsageError(
            f"{name} must be a tensor, array or real number, not {type(value).__name__}"
        ) from None

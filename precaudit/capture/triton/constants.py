"""Constants that a kernel's author has cut off after the digits that fp32 needs, such as 1.44269504."""

import math

import numpy as np

_DIGITS = range(7, 15)
"""Fewer would not be enough for fp32, and more are enough for fp64."""
_KNOWN = (
    math.log(2),
    math.log2(math.e),
    math.log(10),
    math.log10(math.e),
    math.sqrt(2),
    math.pi,
    1 / math.pi,
    1 / math.sqrt(math.pi),
    math.sqrt(2 / math.pi),
)
_BY_SIGNIFICAND = {np.float32(math.frexp(known)[0]): math.frexp(known)[0] for known in _KNOWN}
"""A power of two changes no digit, so these also stand for 1 / sqrt(2), 2 pi and the like."""


def is_cut_off(value: object) -> bool:
    if not isinstance(value, float) or not math.isfinite(value):
        return False
    digits = np.format_float_scientific(abs(value), trim="-").partition("e")[0].replace(".", "")
    return len(digits) in _DIGITS


def as_meant(value: float) -> float:
    """The constant in full, if that is the same in fp32. The real kernel is then the same, bit for bit."""
    significand, exponent = math.frexp(abs(value))
    known = _BY_SIGNIFICAND.get(np.float32(significand))
    return value if known is None else math.copysign(math.ldexp(known, exponent), value)

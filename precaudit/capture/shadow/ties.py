"""Breaking exact ties in the shadow as exact arithmetic would.

`x / (m / 127)` and `x * (127 / m)` may both be 63.5 exactly, and yet differ in fp64's last bit. Rounding
would then part the shadows of one function. So a step function sees its inputs without their last bits.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from precaudit.numerics.formats import FP32
from precaudit.numerics.rounding import Shortening, shorten
from precaudit.rules.call import Call, Signature
from precaudit.rules.decisions import is_comparing, is_ranking, is_rounding

_BITS = 40
"""Well below fp64's noise, and 65,536 times finer than fp32."""
_WHOLE_NUMBERS = 2.0**32
"""Larger values are left alone, since shortening them would come near to changing their whole part."""


def may_be_stepwise(op: Signature) -> bool:
    return is_rounding(op) or is_comparing(op) or is_ranking(op) or op.base == "_to_copy"


def is_stepwise(call: Call, results: Mapping[str, Tensor]) -> bool:
    """Of an op that may be. A cast is, if it truncates to integers."""
    return call.op.base != "_to_copy" or not any(t.is_floating_point() for t in results.values())


def settled(call: Call) -> Call:
    """The fp64 call on inputs without their noise."""
    changes = {}
    for name, value in call.args.items():
        if isinstance(value, float):
            changes[name] = float(settle(torch.tensor(value, dtype=torch.float64, device="cpu")))
        elif isinstance(value, Tensor) and value.dtype is torch.float64 and name not in call.op.outs:
            changes[name] = value.copy_(settle(value)) if name in call.op.written else settle(value)  # type: ignore[assignment]
    return call.replace(**changes)


def settled_number(x: float) -> float:
    """For Python to read. It keeps all its bits, unless only noise parts it from a number such as 1."""
    if not 0 < abs(x) < _WHOLE_NUMBERS:
        return x
    fraction, exponent = math.frexp(x)
    short = round(fraction * 2**_BITS)
    fits_fp32 = short % 2 ** (_BITS - FP32.precision) == 0
    return math.ldexp(short, exponent - _BITS) if fits_fp32 else x


def settle(x: Tensor) -> Tensor:
    x = x.resolve_neg()
    size = x.abs()
    (short,) = shorten(x, Shortening(_BITS))
    return torch.where((size > 1e-290) & (size < _WHOLE_NUMBERS), short, x)

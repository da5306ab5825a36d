"""Ops in which each element of the result depends on one element of each operand."""

from collections.abc import Callable

import torch

from precaudit.rules.call import Call, Signature, is_inexact, tensors_in
from precaudit.rules.registry import Results, Rule, Scale
from precaudit.rules.sampling import (
    SAMPLE,
    SMALL,
    Grid,
    Piece,
    Selector,
    broadcast_cut,
    comb_of,
    is_dense,
    share_out,
)

# Math libraries promise at most 4 ULPs for one elementary function, and an ULP is two unit roundoffs.
# Sixteen leaves the same again for a rounded scalar argument. Activations chain up to four such functions.
_ELEMENTARY, _CHAINED = 16, 64

_RELATIVE = """abs acos acosh asin asinh atan atan2 atanh ceil clamp clamp_max clamp_min cos cosh div erf exp
    exp2 expm1 floor hardtanh hardtanh_backward hypot leaky_relu leaky_relu_backward log log10 log1p log2
    masked_fill maximum minimum mul nan_to_num native_dropout_backward neg reciprocal relu rsqrt sgn sigmoid
    sign sin sinh sqrt tan tanh threshold threshold_backward trunc where"""
_ADDITIVE = "add addcdiv addcmul rsub sub"
_ACTIVATIONS = "gelu hardswish mish silu"
_GRADIENTS = "gelu_backward mish_backward sigmoid_backward silu_backward tanh_backward"
_UNTAGGED = """elu elu_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward
    hardtanh_backward leaky_relu_backward masked_fill mish_backward softplus_backward gelu silu_backward"""


def sample(call: Call) -> list[Piece] | None:
    operands = {name: tensors_in(call.args.get(name)) for name in call.op.tensors if name not in call.op.outs}
    shaped = {name: found[0] for name, found in operands.items() if found and found[0].dim()}
    if not shaped:
        return None
    first = next(iter(shaped.values()))
    selector: Selector
    if all(t.shape == first.shape and t.stride() == first.stride() for t in shaped.values()) and is_dense(
        first
    ):
        if first.numel() <= SMALL:
            return None
        selector = comb_of(first)
        return [Piece(dict.fromkeys(shaped, selector), {"*": selector})]
    shape = torch.broadcast_tensors(*shaped.values())[0].shape
    if shape.numel() <= SMALL:
        return None
    slices = share_out(shape, SAMPLE)
    return [Piece({name: broadcast_cut(t, slices) for name, t in shaped.items()}, {"*": Grid(tuple(slices))})]


def _operand(call: Call, *names: str) -> torch.Tensor | None:
    found = tensors_in(call.get(*names))
    return found[0] if found else None


def _relative(call: Call, result: torch.Tensor) -> Scale | None:
    return None if call.get("rounding_mode") else Scale(_ELEMENTARY, staged=2)


def _additive(call: Call, result: torch.Tensor) -> Scale:
    # The other addend is at most |self| + |result|.
    first = _operand(call, "self")
    if first is not None and first.device != result.device:  # a number on the CPU, beside a GPU's tensor
        first = result.new_full((), first.item())
    return Scale(_ELEMENTARY, first, staged=4)


def _lerp(call: Call, result: torch.Tensor) -> Scale:
    start, end = tensors_in(call["self"])[0], tensors_in(call.get("end", "tensors1"))[0]
    return Scale(_ELEMENTARY, start.abs() + end.abs() + result.abs(), staged=4)


def _power(call: Call, result: torch.Tensor) -> Scale:
    # A rounded exponent moves the result by |log(result)| times as much.
    return Scale(_ELEMENTARY, result * (1 + result.abs().clamp_min(1e-300).log_().abs_()), staged=2)


def _activation(call: Call, result: torch.Tensor) -> Scale:
    return Scale(_CHAINED, call["self"], staged=2)


def _gradient(call: Call, result: torch.Tensor) -> Scale:
    return Scale(_CHAINED, call["grad_output"] * (1 + call.get("self", "output").abs()), staged=4)


_SCALES: dict[str, Callable[[Call, torch.Tensor], Scale | None]] = {
    **dict.fromkeys(_RELATIVE.split(), _relative),
    **dict.fromkeys(_ADDITIVE.split(), _additive),
    **dict.fromkeys(_ACTIVATIONS.split(), _activation),
    **dict.fromkeys(_GRADIENTS.split(), _gradient),
    "lerp": _lerp,
    "pow": _power,
}


def scale_of(base: str) -> Callable[[Call, Results], dict[str, Scale]] | None:
    """The error scale of the elementwise op with this name, if one has been derived."""
    one = _SCALES.get(base.removesuffix("_"))
    if one is None:
        return None
    return lambda call, results: {name: s for name, out in results.items() if (s := one(call, out))}


def _divisor(call: Call, returned: object) -> float | torch.Tensor | None:
    other = call["other"]
    if isinstance(other, torch.Tensor):
        return other if other.numel() == 1 and not other.is_complex() else None
    return None if isinstance(other, complex) else float(other)


def _largest_numbers(call: Call) -> Call:
    """`nan_to_num` replaces infinities by the largest numbers of the real dtype."""
    if not is_inexact(call["self"]):
        return call
    largest = torch.finfo(call["self"].dtype).max
    defaults = {"posinf": largest, "neginf": -largest}
    return call.replace(**{name: value for name, value in defaults.items() if call[name] is None})


def rule(op: Signature) -> Rule | None:
    base = op.base.removesuffix("_")
    if not op.is_pointwise and not (op.namespace == "aten" and base in _UNTAGGED.split()):
        return None
    divisor = _divisor if base == "div" else None
    resolve = _largest_numbers if base == "nan_to_num" else None
    return Rule(sample=sample, scale=scale_of(base), resolve=resolve, elementwise=True, divisor=divisor)

"""What rounding an op's inputs does to its results. It stands in for a bound where none is derived."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from precaudit.capture.measure import reference
from precaudit.numerics.bounds import gain_of_a_sum
from precaudit.numerics.formats import FP32, FP64, Format
from precaudit.numerics.rounding import difference, round_to
from precaudit.numerics.stats import norms
from precaudit.rules.call import Call, is_inexact
from precaudit.rules.registry import Results, Rule

_FIXED_TERMS = 256
"""Roundings allowed to any kernel, beyond those of its sums."""
_FINE = 2.0**-6
"""Of an fp32 ULP. The square of such a nudge is below the rounding of fp64."""
_GOLDEN = 0.6180339887498949


def movements(call: Call, rule: Rule, results: Results, exact: Results, fmt: Format) -> dict[str, Tensor]:
    """How far each element of `exact` moves when the inputs move by about an ULP of `fmt`, either way."""
    return movements_of(lambda nudge: reference.run_wide(call.map(nudge), rule, results), exact, fmt)


def movements_of(
    run: Callable[[Callable[[Tensor], Tensor]], Results], exact: Results, fmt: Format
) -> dict[str, Tensor]:
    """The same for any kernel. `run` evaluates it in fp64, with a nudge applied to each tensor."""
    moved: dict[str, Tensor] = {}
    for direction in (1, -1):
        for name, found in run(partial(_nudged, direction=direction, fmt=fmt)).items():
            if name in exact and found.shape == exact[name].shape:
                change = _distance(found, exact[name])
                moved[name] = torch.maximum(moved[name], change) if name in moved else change
    return moved


def noise(call: Call, rule: Rule, results: Results, exact: Results, name: str) -> float:
    """The relative error that the kernel's algorithm is likely to make in fp32, from its noise in fp64."""
    wide = reference.cut(call, rule).call
    return noise_of(lambda nudge: reference.run_wide(wide.map(nudge), rule, results), {name: exact[name]})[
        name
    ]


def noise_of(run: Callable[[Callable[[Tensor], Tensor]], Results], exact: Results) -> dict[str, float]:
    """The same for any kernel. Opposite nudges cancel in the true function, and leave its own rounding."""
    up, down = (run(partial(_nudged, direction=step, fmt=FP32)) for step in (_FINE, -_FINE))
    found = {}
    for name, true in exact.items():
        left = torch.linalg.vector_norm(up[name] + down[name] - 2 * true) / torch.linalg.vector_norm(true)
        found[name] = 2 * float(left) * FP32.eps / FP64.eps
    return found


def terms(arguments: list[Tensor], result: Tensor) -> int:
    """A guess at the length of the kernel's sums, from the dimensions that only the inputs have."""
    lengths = [1]
    for tensor in filter(is_inexact, arguments):
        lengths += [tensor.numel() // result.numel(), *(n for n in tensor.shape if n not in result.shape)]
    return max(lengths) + _FIXED_TERMS


def allowance(movement: Tensor, exact: Tensor, terms: int, fmt: Format) -> Tensor:
    """The error that rounding explains in each element.

    Many algorithms are accurate only relative to the whole result, so each element is also allowed what
    the typical one is. A sum of `n` terms rounds about `sqrt(n)` times as much as its inputs were rounded.
    """
    each = movement + exact.abs().nan_to_num(0, 0, 0) * fmt.unit_roundoff
    typical = norms(each.nan_to_num(0, 0, 0).reshape(1, -1))[0] / math.sqrt(each.numel())
    return (each + typical + fmt.min_subnormal) * gain_of_a_sum(terms, fmt)


def allowed(
    cut: reference.Cut, rule: Rule, results: Results, name: str, terms: int, fmt: Format
) -> dict[str, Tensor]:
    """Rows for the measured elements of one result: what is "allowed", and what rounded "scalars" add.

    There are none if the nudged inputs are refused, or give another shape.
    """
    piece, call = cut
    try:
        exact = reference.evaluate(call, rule, results)
        rows = {
            "allowed": allowance(movements(call, rule, results, exact, fmt)[name], exact[name], terms, fmt)
        }
        for change in rounded_scalars(call.args, fmt):
            rounded = call.replace(**change)
            moved = _distance(reference.evaluate(rounded, rule, results)[name], exact[name])
            rows["scalars"] = rows["scalars"] + moved if "scalars" in rows else moved
    except torch.OutOfMemoryError:
        raise  # the host may have room
    except (RuntimeError, KeyError):
        return {}
    is_complex = exact[name].is_complex()
    return {key: piece.trim(torch.complex(row, row) if is_complex else row) for key, row in rows.items()}


def rounded_alpha(
    call: Call, rule: Rule, results: Results, name: str, exact: Tensor, fmt: Format
) -> dict[str, Tensor]:
    """The row "scalars" of an op that has a bound: where rounding its `alpha` moves each element."""
    for change in rounded_scalars({"alpha": call["alpha"]}, fmt):
        moved = reference.evaluate(call.replace(**change), rule, results)[name]
        return {"scalars": moved - exact}
    return {}


def rounded_scalars(arguments: Mapping[str, Any], fmt: Format) -> Iterator[dict[str, float]]:
    """One at a time, since a kernel may round only some. `1 - beta2` loses 10 bits if `beta2` is in fp32."""
    fmt = fmt if fmt.precision < FP32.precision else FP32
    for name, value in arguments.items():
        if isinstance(value, float) and math.isfinite(value):
            rounded = float(round_to(torch.tensor(value, dtype=torch.float64, device="cpu"), fmt))
            if rounded != value:
                yield {name: rounded}


def _nudged(tensor: Tensor, direction: float, fmt: Format) -> Tensor:
    if not is_inexact(tensor):
        return tensor.clone()
    # A fixed sequence without a period, since a generator would have to be the user's or be seeded here.
    position = torch.arange(tensor.numel(), dtype=torch.float64, device=tensor.device)
    spread = (position.square_().remainder_(1 << 30) * _GOLDEN).frac_().view(tensor.shape) - 0.5
    step = (spread + spread.sign() / 2) * direction
    nudged = tensor * (1 + step * fmt.eps) + step * fmt.min_subnormal
    if tensor.is_complex():
        return nudged
    # A probability must stay one: on a GPU, a kernel's check of its domain would end the process.
    return torch.where((tensor >= 0) & (tensor <= 1), nudged.clamp(0, 1), nudged)


def _distance(x: Tensor, y: Tensor) -> Tensor:
    if x.is_complex():
        return (x - y).abs().nan_to_num_(0)
    return difference(x.double(), y.double()).abs_()

"""What a reproducer holds an op's results to: their values in fp64, and the error that rounding explains."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from precaudit.capture.keep import settings
from precaudit.capture.measure import reference, sensitivity
from precaudit.capture.measure.columns import bound_factors
from precaudit.capture.measure.reference import Cut, Found
from precaudit.numerics.formats import FP32, Format, format_of
from precaudit.numerics.stats import norms
from precaudit.records.reproducer.kept import Check
from precaudit.records.soundness import adds_in_its_own_format
from precaudit.rules.call import Call, is_inexact
from precaudit.rules.decisions import is_ranking, picked
from precaudit.rules.registry import Results, Rule

_TINIEST = 5e-324
"""A norm that is allowed must not be zero, since the script divides by it."""


class Expected(NamedTuple):
    check: Check
    true: Tensor
    allowed: Tensor


def expected(call: Call, rule: Rule, results: Results) -> Iterator[Expected]:
    """For each result that can be judged. `call` has the inputs as they were before the op."""
    whole = reference.cut(call, rule)
    for name, found in reference.references([whole], rule, results):
        real, true = results[name], found.rows["exact"]
        if found.scale is None:
            allowed, norm = _estimated(call, whole, rule, results, name, true)
        else:
            allowed, norm = _bounded(call, rule, name, real, found)
        # As in `soundness`, an error is negligible while it is a few roundings of a typical element.
        negligible = 2 * _format(real).eps * _norm(_size(true))
        allowed = allowed.clamp_min(negligible / math.sqrt(true.numel()))
        yield _judged(name, real, true, allowed, max(norm, negligible, _TINIEST))
    if is_ranking(call.op) or rule.elementwise or call.op.namespace != "aten":
        for name, real in results.items():
            chosen = (
                real.dtype is torch.int64 and name != "values"
                if is_ranking(call.op)
                else not is_inexact(real)
            )
            if chosen and real.numel() and name not in rule.follows:
                yield _choices(call, whole.call, rule, results, name)


def _bounded(call: Call, rule: Rule, name: str, real: Tensor, found: Found) -> tuple[Tensor, float]:
    """The worst-case bound of each element, and twice the probable bound of all, as `columns` has them."""
    assert found.scale is not None
    fmt, terms = _format(real), max(1, found.scale.terms)
    floor, at_worst, spread = bound_factors(terms, found.scale.staged, fmt)
    size = _size(found.rows["exact"])
    magnitude = torch.maximum(size, _size(found.rows["magnitude"])) if "magnitude" in found.rows else size
    hidden, working = 0.0, reference.working_format(call, real)
    if (
        rule.operands
        and working is FP32
        and (read := settings.operand_format(call.op.name, real.device.type))
    ):
        hidden = 2 * read.eps  # either operand may be truncated
    elif adds_in_its_own_format(call.op.name, name, real.is_cuda) and working.precision < FP32.precision:
        hidden = working.unit_roundoff * math.sqrt(terms)
    final = floor + size * fmt.unit_roundoff
    probable = 2 * final + magnitude * (spread + hidden / math.sqrt(terms))
    return final + magnitude * (at_worst + hidden), 2 * _norm(probable)


def _estimated(
    call: Call, whole: Cut, rule: Rule, results: Results, name: str, true: Tensor
) -> tuple[Tensor, float]:
    """Without a bound, the limits that `soundness` puts on an estimate."""
    real = results[name]
    terms, fmt = sensitivity.terms(call.tensors(), real), reference.working_format(call, real)
    if rule.operands and fmt is FP32:
        fmt = settings.operand_format(call.op.name, real.device.type) or fmt
    rows = sensitivity.allowed(whole, rule, results, name, terms, fmt)
    if rows:
        typical = torch.stack(list(rows.values())).abs().sum(0)
    else:
        typical = sensitivity.allowance(torch.zeros_like(_size(true)), true, terms, fmt)
    return 8 * typical.nan_to_num(math.inf, math.inf), 2 * _norm(_size(typical))


def _judged(name: str, real: Tensor, true: Tensor, allowed: Tensor, norm: float) -> Expected:
    """The same figures as the script's `is_wrong`."""
    found = real.to(true.dtype)
    agree = (found == true) | (found.isnan() & true.isnan())
    error = (found - true).abs().nan_to_num(math.inf, math.inf).masked_fill(agree, 0)
    total, size = _norm(error), _norm(_size(true))
    excess = max(float((error / allowed).nan_to_num(0, math.inf).max()), total / norm)
    relative = total / size if size else math.inf if total else 0.0
    return Expected(Check(name, tuple(real.shape), norm, relative, excess), true, allowed)


def _choices(call: Call, wide: Call, rule: Rule, results: Results, name: str) -> Expected:
    """An integer or boolean result, with the excuses that `wrong_choices` grants."""
    real, exact = results[name], reference.evaluate(wide, rule, results)
    if is_ranking(call.op):
        # Any kernel may break a tie either way, so only the choices that were wrong are held to fp64's.
        ours, theirs = picked(wide, real), picked(wide, exact[name])
        excused, spare = (ours == theirs) | (ours.isnan() & theirs.isnan()), 0
    else:
        fmt = reference.working_format(call, real)
        excused = sensitivity.movements(wide, rule, results, exact, fmt)[name] > 0
        spare = int(excused.sum())
    wrong = int(((real != exact[name]) & ~excused).sum())
    excess = wrong / spare if spare else math.inf if wrong else 0.0
    check = Check(name, tuple(real.shape), spare, wrong / real.numel(), excess, discrete=True)
    return Expected(check, exact[name].double(), excused.double().masked_fill(excused, math.inf))


def _format(real: Tensor) -> Format:
    return format_of(real.dtype) or FP32


def _size(values: Tensor) -> Tensor:
    return values.abs().nan_to_num(0, 0, 0)


def _norm(values: Tensor) -> float:
    return float(norms(values.reshape(1, -1))[0]) if values.isfinite().all() else math.inf

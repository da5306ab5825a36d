"""Holding one result of an op against its bounds, and reading from its numbers how it was computed."""

import math
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor

from precaudit.experiments.errors import error_stats, index_of, norm
from precaudit.experiments.ops.problem import Problem
from precaudit.numerics.formats import BF16, FP16, FP32, FP64, Format, accumulator_for, get_format
from precaudit.numerics.rounding import difference, round_to
from precaudit.numerics.stats import ratio, relative
from precaudit.records.ops import Bound, Split, most_by_order

_CLEARLY = 2
"""A format replaces the default explanation only if it leaves this many times less unexplained."""


class Judge:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.exact = problem, cache(problem.exact)
        self.reference = self.exact(FP64).value

    def explain(self, output: Tensor, operands: Format, staged: bool = False) -> "Explanation":
        return Explanation(self, output.cpu().double(), operands, get_format(output.dtype), staged)

    def best(self, output: Tensor, narrowest: Format | None = None) -> "Explanation":
        """The explanation that fits best. `narrowest` is given when the mode that ran is known."""
        stored, result = get_format(output.dtype), output.cpu().double()
        best = self.explain(output, stored)
        for fmt in self.problem.formats if narrowest is None else (narrowest,):
            other = self.explain(output, fmt)
            if other.unexplained * _CLEARLY < best.unexplained:
                best = other
        # A narrow result may have been widened since, as DDP does after a compressed all-reduce.
        for fmt in (BF16, FP16, FP32) if narrowest is None else ():
            if fmt.precision < best.stored.precision and not difference(round_to(result, fmt), result).any():
                other = Explanation(self, result, fmt, fmt)
                closer = other.unexplained * _CLEARLY < best.unexplained
                if other.holds and (closer or best.bound.probable > 1 or not best.holds):
                    best = other
        return best


class Explanation:
    """The claim that a result was computed from operands in one format and rounded to another.

    With `f` the exact op and `x~` the rounded operands, element by element,

        |result - f(x~)| <= g * sum(|terms|) + u_out * |f(x~)| + underflow

    where `g` is `n u` in the worst case and probably `sqrt(n) u`. What rounding the operands costs,
    `f(x~) - f(x)`, is computed rather than bounded.
    """

    def __init__(self, judge: Judge, result: Tensor, operands: Format, stored: Format, staged: bool = False):
        self.judge, self.result, self.operands, self.stored = judge, result, operands, stored
        self.staged = staged
        """Whether partial sums may have been rounded to the result's format once more."""
        self.exact = judge.exact(operands)
        self.rounded = round_to(self.exact.value, stored)

    @cached_property
    def unexplained(self) -> float:
        """The residual's norm, less any part along the result itself, which truncating adders leave."""
        residual, size = difference(self.result, self.rounded), norm(self.rounded)
        if residual.numel() >= 8 and 0 < size < math.inf:
            direction = self.rounded / size
            residual = residual - direction * (residual * direction).sum()
        return norm(residual)

    def _allowed(self, steps: float) -> Tensor:
        u, n = self.stored.unit_roundoff, self.exact.terms
        gain = steps * self.judge.problem.roundoff(self.operands, self.stored) * (1 + u) + self.staged * u
        if self.stored is FP64:  # the reference's own error is then of the same size
            gain *= 2
        underflow = self.stored.min_subnormal + n * accumulator_for(self.stored).min_subnormal
        return gain * self.exact.magnitude + u * self.exact.value.abs() + underflow

    @cached_property
    def worst_case(self) -> Tensor:
        return self._allowed(self.exact.terms)

    @cached_property
    def probable(self) -> Tensor:
        return self._allowed(math.sqrt(self.exact.terms))

    @cached_property
    def bound(self) -> Bound:
        error = difference(self.result, self.exact.value).abs_()
        excess = ratio(error, self.worst_case).nan_to_num_(math.inf, math.inf).flatten()
        worst = int(excess.argmax())
        probable = relative(norm(error), norm(self.probable)) if error.isfinite().all() else math.inf
        allowed = float(self.worst_case.flatten()[worst])
        return Bound(self.exact.terms, float(excess[worst]), probable, index_of(worst, error), allowed)

    @property
    def holds(self) -> bool:
        return self.bound.worst_case <= 1

    def figures(self) -> dict[str, Any]:
        """The fields of a row that follow from this explanation."""
        reference = self.judge.reference
        values = (reference, self.exact.value, self.rounded, self.result)
        split = Split(0.0, *(norm(difference(values[i + 1], values[i])) for i in range(3)))
        size = norm(reference)
        if self.stored.precision < FP32.precision:
            split = split.with_order_up_to(size * most_by_order(self.exact.terms))
        figures = {"error": error_stats(self.result, reference, self.stored), "split": split, "norm": size}
        if not torch.isfinite(self.result).all():  # the bounds assume that nothing overflows
            return figures
        return figures | {
            "bound": self.bound,
            "worst_case_rel": relative(split.operand_rounding + norm(self.worst_case), size),
            "probable_rel": relative(split.operand_rounding + norm(self.probable), size),
        }

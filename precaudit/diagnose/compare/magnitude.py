"""Comparing with a runtime that was not traced, by the size of its error alone."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from precaudit.diagnose.compare.decide import decide_by_magnitude
from precaudit.numerics.formats import FP32, get_format
from precaudit.records.comparison import EQUIVALENT, Basis, ComparisonRecord, ValueGap, Verdict
from precaudit.records.graph import Role
from precaudit.records.ops import Site
from precaudit.records.trace import TraceRecord
from precaudit.records.values import Kind

FEW = 4
"""Sound kernels differ by their order of sums and by which intermediates they round, within this factor."""
_FAR = 30
"""No sound kernel errs this many times as much as another, but for the reasons in `Measured.is_far`."""
_NO_DIGITS = 0.1
"""If PyTorch itself is off by this much, its error is no yardstick."""
_WEAKER = (
    "This rests on the size of the error alone, which is weaker evidence than a shadow's: nothing inside the "
    "other runtime was seen."
)


class _Blind(NamedTuple):
    reason: str
    remedy: str = "Put the model in eval mode, or give an array from before that point."


@dataclass(frozen=True, kw_only=True)
class Measured:
    """One array. Sizes are L2 norms, and errors are against the model's shadow."""

    name: str
    module: str | None
    elements: int
    size: float
    gap: float
    """Between the array and PyTorch's result."""
    error: float
    own_error: float
    """PyTorch's."""
    yardstick: float
    """The same, or what storing the array's dtype loses where that is more."""
    peak: float
    peak_yardstick: float
    """Of the largest element. One wrong token among thousands shows only here."""
    beyond: int
    first_beyond: tuple[tuple[int, ...], ...]
    is_narrow: bool

    @property
    def excess(self) -> float:
        """How many times the yardstick its error is. The largest element varies twice as much as the norm."""
        return max(_ratio(self.error, self.yardstick), _ratio(self.peak, 2 * self.peak_yardstick))

    def is_far(self, longest_sum: int) -> bool:
        """Whether no other way to compute the same in this format would err so much."""
        by_luck = FEW * 10 ** (4 / self.elements)  # a yardstick is `k` times too small once in `k^elements`
        by_order = math.sqrt(longest_sum)  # a running sum, as NumPy's along an axis, against a pairwise one
        by_way_of_one = self.peak <= FEW * FP32.eps  # as in `2 * sigmoid(2 * x) - 1` for a small `x`
        return self.excess > max(_FAR, by_luck, by_order) and not by_way_of_one


def compare(
    trace: TraceRecord,
    results: Sequence[Measured],
    mode: str,
    narrower: Iterable[tuple[str, Sequence[Measured]]],
    skipped: Sequence[str],
) -> ComparisonRecord:
    """`narrower` gives the same measurements in other modes, and is read only if it is needed."""
    beyond = [result for result in results if result.excess > FEW]
    blind = _why_blind(trace, results) or (_not_in_mode(trace, mode) if beyond else None)
    longest_sum = max((op.bound.terms for op in trace.ops if op.bound), default=1)
    far = [result for result in beyond if result.is_far(longest_sum)]
    verdict = decide_by_magnitude(
        same_bits=not any(result.gap for result in results),
        has_yardstick=blind is None,
        within=not beyond,
        far_beyond=bool(far),
        narrow=mode != "fp32" or any(result.is_narrow for result in results),
    )
    is_rounding = verdict in EQUIVALENT
    worst = next(iter(far or beyond), max(results, key=lambda result: result.excess))
    explaining = None if is_rounding or blind else _explaining(narrower)
    suspects = _suspects(trace, results, worst) if verdict is Verdict.DIFFERENT_MATH else ()
    origin = suspects[0] if suspects else None
    hidden = _ratio(FEW * results[-1].yardstick, results[-1].size)
    return ComparisonRecord(
        verdict=verdict,
        basis={Verdict.IDENTICAL: Basis.BITS, Verdict.UNDETERMINED: Basis.NONE}.get(verdict, Basis.MAGNITUDE),
        summary=_summary(verdict, worst, mode, blind, explaining),
        origin=origin,
        origin_run="a" if origin else None,
        suspects=suspects,
        difference=_leap(results, worst) if origin else None,
        evidence=() if verdict is Verdict.IDENTICAL else (*_where(worst), _WEAKER),
        remedy=None if is_rounding else _remedy(worst, blind, explaining),
        values=tuple(map(_value, results)),
        skipped=tuple(f"{name}, which holds integers" for name in skipped),
        resolution=hidden if is_rounding and verdict is not Verdict.IDENTICAL else None,
    )


def _why_blind(trace: TraceRecord, results: Sequence[Measured]) -> _Blind | None:
    """Why PyTorch's own error says nothing about another runtime's."""
    if draw := next((node for node in trace.nodes.values() if node.role is Role.DRAW), None):
        return _Blind(
            f"the model draws random numbers in {draw.site.op}, which another runtime draws otherwise"
        )
    if trace.unaudited:
        return _Blind(f"{trace.unaudited[0].site.op} has no shadow: {trace.unaudited[0].reason}")
    if lost := next((result for result in results if result.yardstick > _NO_DIGITS * result.size), None):
        return _Blind(f"PyTorch's own {lost.name} is off by {_ratio(lost.yardstick, lost.size):.0%}")
    return None


def _not_in_mode(trace: TraceRecord, mode: str) -> _Blind | None:
    """Autocast does nothing to a model that switches it off, is in fp64, or has no products."""
    wanted = get_format(mode).precision
    if mode not in ("fp16", "bf16") or any(get_format(op.dtype).precision <= wanted for op in trace.ops):
        return None
    return _Blind(
        f"no op of the model ran in {mode} under autocast, so PyTorch's own error in {mode} is not known",
        f"Take out any torch.autocast(enabled=False), or cast the model and its batch to {mode}.",
    )


def _explaining(narrower: Iterable[tuple[str, Sequence[Measured]]]) -> str | None:
    return next((mode for mode, results in narrower if all(result.excess <= FEW for result in results)), None)


def _suspects(trace: TraceRecord, results: Sequence[Measured], worst: Measured) -> tuple[Site, ...]:
    """The ops that lead to the first wrong array and to none that is right, the last one first."""
    behind = _behind(trace, worst.module)
    cleared = (
        _behind(trace, result.module) for result in results[: results.index(worst)] if result.excess <= FEW
    )
    keys = sorted(behind.difference(*cleared) or behind, reverse=True)
    return tuple(dict.fromkeys(trace.nodes[key].site for key in keys))


def _behind(trace: TraceRecord, module: str | None) -> set[int]:
    """The computing nodes from which a module's last result comes, itself among them."""
    if module is None:
        return set()
    computing = [key for key, node in trace.nodes.items() if node.role is Role.COMPUTE]
    found = set(
        [key for key in computing if f"{trace.nodes[key].site.module}.".startswith(f"{module}.")][-1:]
    )
    for key, node in reversed(trace.nodes.items()):
        if key in found:
            found.update(node.inputs)
    return found.intersection(computing)


def _summary(
    verdict: Verdict, worst: Measured, mode: str, blind: _Blind | None, explaining: str | None
) -> str:
    if verdict is Verdict.IDENTICAL:
        return "Identical: every array has the values that PyTorch gives."
    if blind:
        return f"Undetermined: {blind.reason}."
    times = f"{worst.excess:.1f}" if worst.excess < 10 else f"{worst.excess:,.0f}"
    size = f"the error of {worst.name} is {times} times PyTorch's own in {mode}"
    if math.isinf(worst.error):
        size = f"{worst.name} is finite in other places than PyTorch's"
    if verdict in EQUIVALENT:
        return f"No more than rounding, by its size: {size}."
    opening = "Undetermined" if verdict is Verdict.UNDETERMINED else f"Not {mode} rounding"
    return f"{opening}: {size}." + (f" Arithmetic in {explaining} would explain that." if explaining else "")


def _leap(results: Sequence[Measured], worst: Measured) -> str:
    earlier = results[: results.index(worst)]
    if not earlier:
        return f"{worst.name} is the first array given, so the difference lies in it or before it"
    return f"the error leaps after {earlier[-1].name}, in {worst.name} or between the two"


def _where(worst: Measured) -> Iterator[str]:
    if 0 < worst.beyond < worst.elements / 2:
        indices = ", ".join(str(list(index)) for index in worst.first_beyond)
        more = " and more" if worst.beyond > len(worst.first_beyond) else ""
        yield f"{worst.beyond:,} of its {worst.elements:,} elements are beyond rounding: at {indices}{more}."


def _remedy(worst: Measured, blind: _Blind | None, explaining: str | None) -> str:
    if blind:
        return blind.remedy
    steps = []
    if explaining:
        names = "TF32 or fp16" if explaining == "tf32" else explaining
        steps.append(f'If the other runtime computes in {names}, pass mode="{explaining}".')
    if worst.module is None:
        steps.append("To place the difference, add its intermediate results under their modules' names.")
    else:
        steps.append(f"Compare what the other runtime computes for {worst.module} with the model's code.")
    return " ".join(steps)


def _value(result: Measured) -> ValueGap:
    gap, own, theirs = (_ratio(x, result.size) for x in (result.gap, result.own_error, result.error))
    agrees = result.excess <= FEW
    return ValueGap(Kind.WATCHED, result.name, 0, gap, None, None, own, theirs, result.size, not gap, agrees)


def _ratio(top: float, bottom: float) -> float:
    if not top:
        return 0.0
    return top / bottom if 0 < bottom < math.inf else math.inf

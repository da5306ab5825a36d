"""Auditing one op: a row for each mode, and one for a result that was computed elsewhere."""

from typing import Any

import torch
from torch import Tensor

from precaudit.api.sweep import LazyOutputs, Row, Sweep
from precaudit.emulate.modes import Mode, get_modes
from precaudit.emulate.precision import precision
from precaudit.errors import UsageError
from precaudit.experiments.errors import relative_error
from precaudit.experiments.ops.judging import Explanation, Judge
from precaudit.experiments.ops.problem import Problem, checked
from precaudit.numerics.formats import BF16, FP16, FP64, TF32, get_format
from precaudit.numerics.stats import relative
from precaudit.records.sweep import OBSERVED
from precaudit.report.progress import progress

_UNUSUAL = 8
"""An observed error this many times that of the worst sound order gets a note, even within its bound."""


def audit(problem: Problem, modes: object, observed: Any) -> Sweep:
    chosen = get_modes(modes)
    if observed is not None:
        observed = checked("observed", observed, finite=False)
    elif not chosen:
        raise UsageError("modes is empty and nothing was observed, so there is nothing to audit")
    steps = 1 + len(chosen) + (observed is not None)
    with progress(problem.title, steps) as begin, precision("fp32"):
        begin("fp64")
        auditor, rows = _Auditor(problem), []
        reference = auditor.judge.reference
        if observed is not None and observed.shape != reference.shape:
            shapes = f"{tuple(observed.shape)} but the result has {tuple(reference.shape)}"
            raise UsageError(f"observed has shape {shapes}")
        for mode in chosen:
            begin(mode.name)
            rows.append(auditor.mode_row(mode))
        if observed is not None:
            begin(OBSERVED)
            rows.append(auditor.observed_row(observed))
    exact = auditor.judge.exact(FP64).mpmath_elements
    return Sweep(title=problem.title, rows=tuple(rows), mpmath_elements=exact, reference=reference)


class _Auditor:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.judge = problem, Judge(problem)
        self.corner, self.cut = problem.corner()
        self._tried: dict[Mode, dict[str, Tensor]] = {}

    def mode_row(self, mode: Mode) -> Row:
        output = self.problem.run(mode)
        if mode.autocasts:
            explanation = self.judge.explain(output, mode.operands)
        else:  # allowing TF32 does not mean that it ran
            explanation = self.judge.best(output, self.problem.reads_as(mode))
        ran, reference = Mode(explanation.operands, mode.dtype), self.cut(self.judge.reference)
        return Row(
            mode=mode.name,
            output=output,
            effective_format=ran.name,
            emulated=self.problem.emulated(mode),
            orders=LazyOutputs(self.problem.orders(ran)),
            order_errors={name: relative_error(out, reference) for name, out in self._on_corner(ran).items()},
            order_elements=reference.numel(),
            **self._verdict(explanation, output, from_gpu=not output.is_cpu),
        )

    def observed_row(self, observed: Tensor) -> Row:
        explanation = self.judge.best(observed)
        matches = self._matches(explanation)
        if explanation.operands is TF32 and not matches:  # in fp16's range, only the order tells them apart
            twin = Explanation(self.judge, explanation.result, FP16, explanation.stored)
            if matches := self._matches(twin):
                explanation = twin
        verdict = self._verdict(explanation, observed, from_gpu=True)
        if not matches and not verdict["failure"]:
            verdict["notes"] += self._unusual(explanation)
        mode = _mode_of(explanation)
        return Row(
            mode=OBSERVED,
            output=observed,
            effective_format=explanation.operands.name if matches or not verdict["failure"] else None,
            orders=LazyOutputs(self.problem.orders(mode) if mode else None),
            matches=tuple(matches),
            **verdict,
        )

    def _on_corner(self, mode: Mode) -> dict[str, Tensor]:
        if mode not in self._tried:
            self._tried[mode] = {name: run() for name, run in self.corner.orders(mode).items()}
        return self._tried[mode]

    def _matches(self, explanation: Explanation) -> list[str]:
        """The orders that give every bit. Only those that give the corner's are run in full."""
        if (mode := _mode_of(explanation)) is None or not explanation.result.isfinite().all():
            return []
        wanted, orders = explanation.result.to(_dtype_of(explanation)), self.problem.orders(mode)
        matches = [
            name
            for name, part in self._on_corner(mode).items()
            if torch.equal(part.to(wanted.dtype), self.cut(wanted))
            and (part.numel() == wanted.numel() or torch.equal(orders[name]().to(wanted.dtype), wanted))
        ]
        return matches or (self.problem.patchwork(wanted, mode) if wanted.dtype == mode.dtype else [])

    def _unusual(self, explanation: Explanation) -> tuple[str, ...]:
        """Bounds are generous, so a small bug can hide within them. Real orders are a sharper yardstick."""
        exact = self.cut(explanation.exact.value)
        if (mode := _mode_of(explanation)) is None or exact.numel() < 16:
            return ()
        sound = [out for name, out in self._on_corner(mode).items() if name not in self.problem.unsound]
        usual = max(relative_error(out.to(_dtype_of(explanation)), exact) for out in sound)
        times = relative(relative_error(self.cut(explanation.result), exact), usual)
        if times < _UNUSUAL:
            return ()
        return (
            f"within its bound, but {times:.0f} times further off than any sound order tried: look for a bug",
        )

    def _verdict(self, explanation: Explanation, output: Tensor, from_gpu: bool) -> dict[str, Any]:
        stored, notes, failure = explanation.stored, [], None
        if (
            not explanation.holds
            and from_gpu
            and self.problem.may_round_partial_sums
            and stored in (FP16, BF16)
        ):
            staged = Explanation(self.judge, explanation.result, explanation.operands, stored, staged=True)
            if staged.holds:
                explanation = staged
                notes.append(
                    f"within its bound only if partial sums were rounded to {stored.name}, as cuBLAS may do "
                    f"while allow_{stored.name}_reduced_precision_reduction is on"
                )
        if stored is not get_format(output.dtype):
            notes.append(f"every value fits {stored.name}, so it was probably widened from that format")
        elif stored.precision < explanation.operands.precision:
            notes.append(f"computed from {explanation.operands.name} operands, then rounded to {stored.name}")
        bound = explanation.bound
        if bad := int((~output.isfinite()).sum()):
            failure = f"{bad:,} of {output.numel():,} elements are not finite"
            if not (explanation.exact.magnitude <= stored.max).all():
                failure = f"overflow: {failure}; {stored.name} ends at {stored.max:.5g}"
        elif not explanation.holds:
            failure = (
                f"beyond what rounding explains: element {list(bound.index)} is off by "
                f"{bound.worst_case * bound.allowed:.2e}, and the {explanation.operands.name} bound "
                f"allows {bound.allowed:.2e}"
            )
        elif bound.probable > 1:
            notes.append(
                f"{bound.probable:.3g} times the probable bound: either its rounding errors share a sign, "
                "or more than rounding is at work"
            )
        return {**explanation.figures(), "failure": failure, "notes": tuple(notes)}


def _dtype_of(explanation: Explanation) -> torch.dtype:
    return getattr(torch, str(explanation.stored.dtype))


def _mode_of(explanation: Explanation) -> Mode | None:
    """The mode whose orders could have given a result. There are none for fp64."""
    operands, stored = explanation.operands, explanation.stored
    if FP64 in (operands, stored):
        return None
    return Mode(operands, _dtype_of(explanation) if operands is stored else torch.float32)

"""How accurate one run's results are, and which ops add most of its error."""

import math
from collections import defaultdict
from dataclasses import dataclass
from enum import StrEnum
from functools import cache

import numpy as np

from precaudit.diagnose.remember import per_trace
from precaudit.numerics.formats import FORMATS, FP32, Format, narrowest_of
from precaudit.records.ops import OpRecord
from precaudit.records.plain import Record
from precaudit.records.soundness import Soundness, soundness, working_format
from precaudit.records.trace import TraceRecord
from precaudit.records.values import RESULTS, Kind, Observation

TRUE_ZERO = 1e5
"""A result this many times further from its shadow than that is from zero is noise around a true zero.

The shadow is then fp64's own noise, 2^29 times smaller than fp32's.
"""


class Cause(StrEnum):
    ORDER = "reduction order"
    PRECISION = "reduced precision"
    KERNEL = "the kernel's own rounding"
    """An op that sums nothing, but is not correctly rounded."""
    STORAGE = "storing the result"
    """Rounding to fp32 or fp64, which no order of operations avoids."""
    BEYOND = "more than rounding"


@dataclass(frozen=True, slots=True)
class Accuracy(Record):
    """The relative error of all results of one kind, in the last step that has them."""

    label: str
    rel: float
    """Infinite if the real values are not finite where the true ones are."""
    is_noise: bool = False
    """The error dwarfs the true values, as it must where those are zero. Then `rel` says nothing."""
    partial: bool = False
    """Some elements are NaN, infinite or masked in the shadow too. `rel` is that of the others."""

    @property
    def digits(self) -> float:
        """Correct significant decimal digits."""
        return math.inf if self.rel == 0 else max(0.0, -math.log10(self.rel))


@dataclass(frozen=True, slots=True)
class Limit(Record):
    """The cause that holds the largest share of the ops' own squared relative errors."""

    cause: Cause
    format: str
    share: float


_LABELS = {
    Kind.OUTPUT: "outputs",
    Kind.GRADIENT: "gradients",
    Kind.PARAMETER: "updated parameters",
    Kind.BUFFER: "buffers",
}


def accuracies(trace: TraceRecord) -> list[Accuracy]:
    """One entry for each watched name and each other kind of result; without any, the last op's."""
    latest: dict[tuple[str, Kind], list[Observation]] = defaultdict(list)
    for seen in trace.observations:
        value = seen.value
        if seen.kind in RESULTS and value.shadow is not None and _is_float(value.dtype) and not value.sealed:
            group = latest[_LABELS.get(seen.kind, seen.name), seen.kind]
            if group and group[0].site.step != seen.site.step:
                group.clear()
            group.append(seen)
    found = []
    for (label, _), group in sorted(latest.items(), key=lambda item: RESULTS.index(item[0][1])):
        values = [seen.value for seen in group]
        error = math.hypot(*(_norm(v.real - v.shadow) for v in values))  # type: ignore[operator]
        size = math.hypot(*(_norm(v.shadow) for v in values))  # type: ignore[arg-type]
        broken = any(v.nonfinite[0] > v.nonfinite[1] for v in values)
        rel = math.inf if broken else error / size if size else float(error > 0)
        swamped = not broken and error > TRUE_ZERO * size
        found.append(Accuracy(label, rel, swamped, partial=any(v.nonfinite[1] for v in values)))
    if not found and trace.ops and (last := trace.ops[-1].total):
        swamped = last.rel > TRUE_ZERO and not trace.ops[-1].nonfinite
        found.append(Accuracy("the last op's result", last.rel, swamped))
    return found


def _norm(sketch: np.ndarray) -> float:
    """NumPy's own overflows, with a warning, on the values of a run that is blowing up."""
    return math.hypot(*sketch.ravel().tolist())


def _is_float(dtype: str) -> bool:
    return "float" in dtype or "complex" in dtype


def is_noise(op: OpRecord) -> bool:
    """Whether the true result is zero, as for a bias before BatchNorm, so relative error is void."""
    if op.nonfinite or (op.bound and op.bound.probable > 1):
        return False
    if op.total is not None:
        swamped = op.total.rel > 4
    else:
        eps = FORMATS[op.effective_format].eps
        swamped = op.bound is not None and op.own.rel > 64 * op.bound.terms**0.5 * eps
    return swamped and soundness(op) is not Soundness.FAULTY


def narrowest(op: OpRecord) -> Format:
    """The narrowest format in which the op is seen to have read, added or stored."""
    if op.split.narrow_accumulation or op.inside:
        return working_format(op)
    return narrowest_of(op.effective_format, op.dtype)


def shares(op: OpRecord) -> dict[Cause, float]:
    """The op's own squared error by cause."""
    narrow = narrowest(op).precision < FP32.precision
    rounding, adding = op.split.reduced_precision, op.split.reduction_order
    rounding, adding = rounding * rounding, adding * adding
    if soundness(op) is Soundness.FAULTY:
        return {Cause.BEYOND: rounding + adding}
    sums = op.bound is None or op.bound.terms > 64 or _reduces(op.site.op)
    return {
        Cause.PRECISION if narrow else Cause.STORAGE: rounding,
        Cause.ORDER if sums else Cause.KERNEL: adding,
    }


@cache
def _reduces(op: str) -> bool:
    return any(
        word in op for word in ("mm", "sum", "mean", "norm", "conv", "softmax", "loss", "dot", "reduce")
    )


def cause(op: OpRecord) -> Cause:
    found = shares(op)
    return max(found, key=found.__getitem__)


@per_trace
def _comparable(trace: TraceRecord) -> list[OpRecord]:
    return [op for op in trace.ops if 0 < op.own.rel < math.inf and not is_noise(op)]


@per_trace
def limit(trace: TraceRecord) -> Limit | None:
    totals: dict[tuple[Cause, str], float] = defaultdict(float)
    for op in _comparable(trace):
        parts = shares(op)
        whole, fmt = sum(parts.values()), narrowest(op).name
        for name, part in parts.items() if 0 < whole < math.inf else ():
            totals[name, fmt] += min(op.own.rel, 1) ** 2 * part / whole
    if not any(totals.values()):
        return None
    top = max(totals, key=totals.__getitem__)
    return Limit(*top, totals[top] / sum(totals.values()))


def worst_ops(trace: TraceRecord) -> list[OpRecord]:
    """The record with the largest own error at each place, the largest first."""
    worst: dict[object, OpRecord] = {}
    for op in sorted(_comparable(trace), key=lambda op: -op.own.rel):
        worst.setdefault(op.site.place, op)
    return list(worst.values())

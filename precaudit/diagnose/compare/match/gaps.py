"""The gap between two values, and whether fp64 rounding explains that between their shadows."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from precaudit.numerics import digests, waves
from precaudit.records.values import Array, Kind, Observation, Value

AMPLIFIED = 2.0**-20
"""A run's real error shows how much it amplifies rounding. Its shadow rounds 2^29 times finer or more, which
leaves a margin of 512 for the luck of the draw."""
FLOOR = 1e-13
"""For a value whose real error is zero by luck: 512 roundings of fp64, the same margin, rounded up."""
UNCLEAR = 8
"""A gap up to this many tolerances is too close to call. The error that sets the tolerance is one draw too,
and that of a single element falls this far below its usual size one time in ten."""
_FAINT = 1 / 128
"""Four times the gap that healthy shadows are expected to show, without the margin of 512."""
_UNCLEAR_IN_FP64 = 1e4
"""An fp64 run equals its shadow, so nothing shows how much it amplifies rounding. This times `FLOOR` is 1e-9,
which leaves seven digits to cancel and is still a hundredth of one rounding to fp32."""
_SKETCH_NOISE = 1e-12
"""Sketches of equal bits differ only by the order of their own fp64 sums: far less than this."""
_ROW_NOISE = 2e-15
"""The same for a row's short sums, about ten roundings. One ULP of any format but fp64 moves them more."""
_BLOWN_UP = 1e6
"""A larger relative error says nothing about fp64. Amplified, this one already grants the whole value."""
_SAME_SUM = 1e-10
"""fp64 sums of the same elements in another order, with room for six digits to cancel."""
_FITTED = 4
"""Tolerances for a gap that is left by a factor fitted to another pair of shadows: both pairs' noise, with as
much again to spare. This only names a cause."""


def amplified(error: float) -> float:
    """How far fp64's own rounding may have moved the shadow of a value that has this real error."""
    return AMPLIFIED * error


def amplified_relative(error: float) -> float:
    """The same for a relative error, which has no limit where the true value is zero."""
    return amplified(min(error, _BLOWN_UP))


class Seal(Enum):
    """What is left of the user's data in place of a sketch."""

    FOLDED = "a few linear combinations"
    DIGESTS = "digests of the whole"
    ROWS = "digests of each row"
    WAVE = "one wave"


_SEALING: dict[Seal, Callable[[Array], Array]] = {
    Seal.FOLDED: digests.folded,
    Seal.DIGESTS: digests.of_whole,
    Seal.ROWS: lambda rows: digests.of_rows(rows * math.sqrt(rows.shape[1])),  # as before `stacked`
    Seal.WAVE: waves.first_only,
}


@dataclass(frozen=True)
class Vector:
    """A value, or several combined, in one linear sketch of the real numbers and one of the shadow."""

    real: Array | None
    shadow: Array | None
    dtype: str
    digest: int | None = None
    nonfinite: tuple[int, int] = (0, 0)
    seal: Seal | None = None
    outline: tuple[float, ...] = ()

    @property
    def true(self) -> Array:
        """The shadow, of a value that is known to have one."""
        assert self.shadow is not None
        return self.shadow

    @classmethod
    def of(cls, value: Value) -> "Vector":
        sealing = _seal_of(value), value.outline
        return cls(value.real, value.shadow, value.dtype, value.digest, value.nonfinite, *sealing)

    def sealed(self, seal: Seal | None) -> "Vector":
        """One run may compute what the other is given. Both are then compared as data."""
        if seal is None or self.seal is not None:
            return self
        real, shadow = (
            None if array is None else _SEALING[seal](array) for array in (self.real, self.shadow)
        )
        return replace(self, real=real, shadow=shadow, seal=seal)


def _seal_of(value: Value) -> Seal | None:
    if not value.sealed:
        return None
    return Seal.DIGESTS if value.is_small else Seal.FOLDED


def weighted(values: Sequence[Value], weights: Sequence[float]) -> Vector:
    def total(parts: list[Array | None]) -> Array | None:
        present = [part for part in parts if part is not None]
        return np.tensordot(weights, present, 1) if len(present) == len(parts) else None

    if len(values) == 1 and weights[0] == 1:
        return Vector.of(values[0])
    nonfinite = max(v.nonfinite[0] for v in values), max(v.nonfinite[1] for v in values)
    digest = hash((tuple(v.digest or 0 for v in values), tuple(weights)))
    seal = next(filter(None, map(_seal_of, values)), None)
    vectors = [Vector.of(value).sealed(seal) for value in values]
    real, shadow = total([v.real for v in vectors]), total([v.shadow for v in vectors])
    return Vector(real, shadow, values[0].dtype, digest, nonfinite, seal)


def replicas(observations: Sequence[Observation]) -> list[Vector]:
    """Each copy of a parameter, buffer or gradient, with its shards as one."""
    latest = {seen.site.rank: seen.value for seen in observations}
    copies = defaultdict(list)
    for rank, value in latest.items():
        copies[value.mesh if value.sharded else rank, value.shape].append(value)
    return [
        replace(weighted(values, [1] * len(values)), nonfinite=_summed(values)) for values in copies.values()
    ]


def stacked(values: Sequence[Value], order: np.ndarray | None = None) -> Vector | None:
    """The rows of several values, one after the other, or None if some have no sketches by row."""

    seal = Seal.ROWS if any(value.sealed for value in values) else None

    def join(name: str) -> Array | None:
        if any(getattr(value, name) is None for value in values):
            return None
        if seal:
            rows = np.concatenate([row_digests(value, name) for value in values])
        else:
            rows = np.concatenate([getattr(value, name) for value in values])
            rows = rows / math.sqrt(rows.shape[1])
        return rows if order is None else rows[order]

    real, shadow = join("real_rows"), join("shadow_rows")
    return None if real is None else Vector(real, shadow, values[0].dtype, None, _summed(values), seal)


def row_digests(value: Value, name: str = "shadow_rows") -> Array:
    rows = getattr(value, name)
    return rows if value.sealed else digests.of_rows(rows)


def _summed(values: Sequence[Value]) -> tuple[int, int]:
    return sum(v.nonfinite[0] for v in values), sum(v.nonfinite[1] for v in values)


def norm(array: Array | None) -> float:
    if array is None or not array.size:
        return 0.0
    peak = float(np.abs(array).max())
    return peak * float(np.linalg.norm(array / peak)) if 0 < peak < math.inf else peak


@dataclass(frozen=True)
class Gap:
    """Absolute L2 norms."""

    real: float | None
    shadow: float | None
    errors: tuple[float, float]
    size: float
    identical: bool
    wide: bool
    floor: float = 0.0
    same_ops: bool = False
    """Both values are the same expression, so the more accurate run shows how much either amplifies."""

    margin: float = 1.0
    """The share of the margin for amplified rounding that is granted."""

    def tightened(self) -> "Gap":
        """With no more room than healthy shadows are expected to need."""
        return replace(self, margin=_FAINT)

    @property
    def tolerance(self) -> float:
        error = 2 * min(self.errors) if self.same_ops else sum(self.errors)
        return self.margin * amplified(error) + FLOOR * self.size + self.floor

    @property
    def excess(self) -> float:
        """The shadows' gap in tolerances."""
        if self.shadow is None:
            return 0.0 if self.identical else math.inf
        return self.shadow / self.tolerance if self.tolerance else math.inf if self.shadow else 0.0

    @property
    def agrees(self) -> bool:
        return self.excess <= 1

    @property
    def clearly(self) -> float:
        """The number of tolerances beyond which the shadows are known to differ."""
        return _UNCLEAR_IN_FP64 if self.wide else UNCLEAR

    @property
    def differs(self) -> bool:
        return self.excess > self.clearly

    @property
    def faint(self) -> bool:
        """Within the tolerance, but far above what healthy runs show."""
        return (self.shadow or 0) > self.tolerance - amplified(sum(self.errors)) * (1 - _FAINT)

    def relative(self, absolute: float) -> float:
        return absolute / self.size if self.size else math.inf if absolute else 0.0


def between(a: Vector, b: Vector) -> Gap:
    a, b = a.sealed(b.seal), b.sealed(a.seal)
    same_bits = a.digest == b.digest and a.dtype == b.dtype
    wide = a.dtype == b.dtype == "float64"
    if a.real is None or b.real is None:
        return Gap(0.0 if same_bits else None, None, (0, 0), 0.0, same_bits, wide)
    if a.real.shape != b.real.shape or a.seal is not b.seal:
        return Gap(math.inf, math.inf, (0, 0), max(norm(a.real), norm(b.real)), False, wide)
    if a.seal in (Seal.DIGESTS, Seal.ROWS):
        return _between_digests(a, b, same_bits)
    real, size = norm(a.real - b.real), max(norm(a.real), norm(b.real))
    if a.digest is None:  # rows have no digest
        noise = 0 if wide else _ROW_NOISE
        same_bits = a.dtype == b.dtype and a.nonfinite[0] == b.nonfinite[0] and real <= noise * size
    same_bits = same_bits and real <= _SKETCH_NOISE * size
    real = 0.0 if same_bits else real if a.nonfinite[0] == b.nonfinite[0] else math.inf
    if a.shadow is None or b.shadow is None:
        return Gap(real, None, (0, 0), size, same_bits, wide)
    shadow = norm(a.shadow - b.shadow) if a.nonfinite[1] == b.nonfinite[1] else math.inf
    errors = norm(a.real - a.shadow), norm(b.real - b.shadow)
    true_size = max(norm(a.shadow), norm(b.shadow))
    # Where the true value is zero, the real one is 2^29 or more times its shadow, which is fp64's noise. Far
    # beyond that it has blown up, which says nothing about fp64.
    errors = min(errors[0], 1e12 * true_size), min(errors[1], 1e12 * true_size)
    wide = wide and not any(errors)
    return Gap(real, shadow, errors, true_size, same_bits, wide)


def _between_digests(a: Vector, b: Vector, same_bits: bool) -> Gap:
    """Each row, or the whole, counts as having a size of 1. Without outlines, its gap is 0 or 1."""

    def apart(x: Array | None, y: Array | None) -> float:
        return 0.0 if x is None or y is None else math.sqrt(digests.differing(x, y))

    assert a.real is not None
    size = math.sqrt(a.real.size / digests.COUNT)
    real = apart(a.real, b.real) if a.nonfinite[0] == b.nonfinite[0] else math.inf
    identical = not real and (same_bits or (a.digest is None and a.dtype == b.dtype))
    if a.shadow is None or b.shadow is None:
        return Gap(real, None, (0, 0), size, identical, False)
    shadow = apart(a.shadow, b.shadow) if a.nonfinite[1] == b.nonfinite[1] else math.inf
    if shadow == 1 and (distance := _distance(a.outline, b.outline)):
        return Gap(real * distance, distance, (0, 0), size, False, False)
    return Gap(real, shadow, (apart(a.real, a.shadow), apart(b.real, b.shadow)), size, identical, False)


def _distance(x: tuple[float, ...], y: tuple[float, ...]) -> float:
    """Relative, between two outlines. 0 if either is missing."""
    common = min(len(x), len(y))
    ours, theirs = np.array(x[:common]), np.array(y[:common])
    return norm(ours - theirs) / (max(norm(ours), norm(theirs)) or 1)


class Relation(Enum):
    SAME = "same"
    ROUNDED = "rounded"
    """One is the other, rounded to a narrower format."""
    NEAR = "near"
    """Within the rounding of a narrower format, but not shown to be a rounded copy."""
    REARRANGED = "rearranged"
    DIFFERENT = "different"


_COARSENESS = {"float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}
"""Each format's epsilon: two roundings, one in each run."""


def relation(a: Sequence[Observation], b: Sequence[Observation]) -> Relation:
    """How two inputs or starting values relate. Each is one observation, or one for each shard."""
    x, y = a[0].value, b[0].value
    gap = between(replicas(a)[0], replicas(b)[0]) if _same_length(x, y) else None
    if gap is not None and gap.agrees:
        return Relation.SAME
    if gap is not None and gap.shadow is not None:
        theirs = dict(y.rounded)
        for name, digest in () if x.sharded or y.sharded else x.rounded:
            if theirs.get(name) == digest and (name in x.fits) != (name in y.fits):
                return Relation.ROUNDED
        narrow = set(x.fits) ^ set(y.fits) - {"float64"}
        distance = gap.relative(gap.shadow)
        if Seal.DIGESTS in (_seal_of(x), _seal_of(y)) and x.dtype != y.dtype and distance == 1:
            distance = 0.0  # it is not known, so it may be that of the formats
        if distance < max((_COARSENESS.get(name, 0) for name in narrow), default=0):
            return Relation.NEAR
    same_sum = x.total and y.total and math.isclose(x.total, y.total, rel_tol=_SAME_SUM)
    # The sum is of the real values, and a starting value's bag of its shadow.
    same_bag = (a[0].kind is Kind.START or x.sealed or y.sealed) and x.bag and x.bag == y.bag
    if x.numel == y.numel and (same_sum or same_bag):
        return Relation.REARRANGED
    return Relation.DIFFERENT


def _same_length(x: Value, y: Value) -> bool:
    return x.numel == y.numel and ("complex" in x.dtype) == ("complex" in y.dtype)


def comparable(x: Value, y: Value) -> bool:
    """Whether the elements of two values line up: the same shape, apart from dimensions of size 1."""
    return _same_length(x, y) and [n for n in x.shape if n != 1] == [n for n in y.shape if n != 1]


def factor(a: Array, b: Array) -> float:
    """The `c` for which `c * a` is nearest to `b`."""
    size = float(np.vdot(a, a))
    return float(np.vdot(a, b)) / size if size else math.nan


def is_scaled(a: Vector, b: Vector, by: float, gap: Gap) -> bool:
    """Whether b's shadow is a's times a fitted factor. The factor's own noise needs more room."""
    return (
        math.isfinite(by)
        and by != 0
        and norm(by * a.true - b.true) <= _FITTED * gap.tolerance * max(1, abs(by))
    )

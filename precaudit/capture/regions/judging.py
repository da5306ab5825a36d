"""Measuring how far a kernel's results are from its reference's, and how far rounding moves those."""

import math
import statistics
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from precaudit.capture.devices.staging import with_room
from precaudit.capture.measure import examine
from precaudit.capture.regions.noise import Noise
from precaudit.capture.regions.reference import Trial
from precaudit.capture.scan.whole import Whole, flattened
from precaudit.numerics.formats import BF16, FP32, FP64, Format, format_of
from precaudit.numerics.rounding import difference
from precaudit.numerics.stats import relative
from precaudit.records.ops import Inside, Pattern
from precaudit.records.soundness import as_inside, judge_region, soundness_of
from precaudit.rules.call import is_inexact

_ALIKE = 2.5
"""Two sound kernels' errors against the shadow are within this factor, unless a decision has flipped."""
_RUNS = 6
_EXPLAINED = 2
_ALONG = 0.1
_STRAY = 16 * BF16.unit_roundoff
"""More than many roundings to the narrowest format that a kernel may hide."""
_MASK = 2.0**13
"""Masks are -10,000 or lower. Beside one, no error of the other elements would show."""
_CHUNK = 1 << 17


class Distance(NamedTuple):
    norm: float
    peak: float
    """The largest element, in which one wrong element of many shows."""
    along: float
    """The part that is a multiple of the result: all of a wrong factor, and little of a flipped decision."""

    def over(self, allowed: "Distance") -> float:
        """How many times the allowed distance this is. One element varies more than the norm does."""
        norm, peak, along = map(_ratio, self, allowed)
        return max(norm, peak / 2, along)

    def plus(self, other: "Distance", times: float = 1) -> "Distance":
        return Distance(*(ours + times * theirs for ours, theirs in zip(self, other, strict=True)))


_NOTHING = Distance(0.0, 0.0, 0.0)


@dataclass
class Pair:
    """One result, as the kernel, its reference and the reference's shadow give it."""

    name: str
    real: Tensor
    twin: Tensor
    shadow: Tensor
    ignored: Tensor | None = None
    """The elements that are left out."""
    size: Distance = _NOTHING
    error: Distance = _NOTHING
    """Of the real result against the shadow."""
    twin_error: Distance = _NOTHING
    gap: Distance = _NOTHING
    """Between the real result and the reference's."""
    allowed: Distance = _NOTHING
    inside: Inside = Inside.ROUNDS
    narrow: Format | None = None
    """If it is `NARROW` inside: the format whose noise it has."""

    @property
    def off(self) -> Distance:
        """A kernel that is closer to the shadow than its reference is, is not wrong for that."""
        return min(self.gap, self.error)

    @property
    def floor(self) -> Distance:
        """One rounding of the result, and what a short sum in fp32 adds."""
        fmt = format_of(self.real.dtype)
        if fmt is None:
            return _NOTHING
        unit = fmt.unit_roundoff * (64 if fmt.precision >= FP32.precision else 1)
        everywhere = fmt.min_normal * math.sqrt(self.real.numel())
        smallest = Distance(everywhere, fmt.min_normal, everywhere)
        return _NOTHING.plus(smallest, fmt.eps).plus(self.size, unit)

    @property
    def whole_error(self) -> Whole:
        return Whole(self.relative(self.error), _ratio(self.error.peak, self.size.peak), self.size.peak)

    def allow(self, seen: Distance, times: float) -> None:
        """So many times an error that rounding was `seen` to make. Its part along the result is luck."""
        along = min(seen.norm, seen.along + seen.norm * max(_ALONG, 3 / math.sqrt(self.real.numel())))
        self.allowed = self.floor.plus(seen._replace(along=along), times)

    def relative(self, distance: Distance) -> float:
        return _ratio(distance.norm, self.size.norm or self.gap.norm)


def measure(pairs: list[Pair]) -> list[Pair]:
    """The pairs with their figures. One that may hold a mask is there again, without those elements."""
    _measure(pairs)
    masked = [pair for pair in pairs if pair.size.peak >= _MASK and pair.real.is_floating_point()]
    rests = [Pair(p.name, p.real, p.twin, p.shadow, p.twin.double().abs() >= _MASK) for p in masked]
    _measure(rests)
    return [*pairs, *rests]


def _measure(pairs: list[Pair]) -> None:
    figures = [with_room(_figures, pair.real, pair.twin, pair.shadow, pair.ignored) for pair in pairs]
    gpu = next((table.device for table in figures if not table.is_cpu), None)
    # On a GPU, this is where the host waits for a region.
    tables = torch.stack([table.to(gpu) for table in figures]).tolist() if pairs else []
    for pair, table in zip(pairs, tables, strict=True):
        pair.size, pair.error, pair.twin_error, pair.gap = (Distance(*row) for row in table)
        pair.allow(pair.twin_error, _ALIKE)


def most_telling(pairs: list[Pair]) -> list[Pair]:
    """One for each result: the whole, unless the part without its mask was judged worse."""
    found: dict[str, Pair] = {}
    for pair in pairs:
        if pair.name not in found or soundness_of(pair.inside) > soundness_of(found[pair.name].inside):
            found[pair.name] = pair
    return list(found.values())


def suspects(pairs: list[Pair], working: Format) -> list[Pair]:
    """The measured pairs that the reference's own error against the shadow does not clear."""
    errors = [pair.relative(pair.twin_error) for pair in pairs if is_inexact(pair.real)]
    # Late in a run the shadows have drifted, and their distance says little about this region's rounding.
    usual = max(1e-4, 16 * working.unit_roundoff)
    drifted = bool(errors) and statistics.median(errors) > usual
    return [
        pair
        for pair in pairs
        if pair.off.over(pair.allowed) > 1 or (drifted and pair.relative(pair.off) > usual)
    ]


def settle(
    pairs: list[Pair],
    trial: Trial,
    cotangents: dict[int, Tensor] | None,
    working: Format,
    *,
    is_custom: bool = False,
) -> bool:
    """Have suspects judged by what noise does to the reference. Returns whether the noise was `unsure`."""
    spreads, unsure = [_NOTHING] * len(pairs), False
    # Most gaps of gradients are flips in the forward pass, and noise there alone takes half the time.
    quick = [] if cotangents is None else [Noise(0, in_backward=False)]
    for noise in [*quick, *map(Noise, range(_RUNS))]:
        results = trial.results(noise, cotangents, in_backward=noise.in_backward)
        unsure |= noise.unsure
        for i, pair in enumerate(pairs):
            moved = Distance(*with_room(_distance, results[pair.name], pair.twin, pair.ignored).tolist())
            spreads[i] = Distance(*map(max, spreads[i], moved))
            pair.allow(spreads[i], _EXPLAINED)
        if all(pair.off.over(pair.allowed) <= 1 for pair in pairs):
            break
    for pair in pairs:
        pattern = _pattern(pair) if is_custom and pair.real.is_floating_point() else None
        excess, gap = pair.off.over(pair.allowed), pair.relative(pair.off)
        judged = judge_region(excess, gap, working, pattern, pair.real.is_cuda)
        pair.inside = as_inside(judged.soundness)
        pair.narrow = judged.format if pair.inside is Inside.NARROW else None
    return unsure


def _pattern(pair: Pair) -> Pattern:
    kept = pair.twin.isfinite() if pair.ignored is None else ~pair.ignored
    true = pair.twin.detach()[kept].double()
    error = (pair.real.detach()[kept].double() - true).nan_to_num(0, 0, 0)
    # Rounding hits a sum that cancels hardest, but never by much of the largest element.
    stray = pair.off.peak > _STRAY * pair.size.peak and examine.is_concentrated(error, true.abs())
    # Elements that are nearly equal are rounded alike, which would look like a fault.
    if len(true) < 2 or true.abs().std() <= _STRAY * true.abs().mean():
        return Pattern(1.0, False, stray)
    pattern = examine.pattern_of(error, true, stray)
    return replace(pattern, scaled=pattern.scaled or examine.follows_the_result(error, true))


def narrowest(dtypes: set[torch.dtype]) -> Format:
    return min(filter(None, map(format_of, dtypes)), key=lambda fmt: fmt.precision, default=FP64)


def _figures(real: Tensor, twin: Tensor, shadow: Tensor, ignored: Tensor | None) -> Tensor:
    gap = _distance(real, twin, ignored)
    if shadow is twin:
        errors = gap, torch.zeros_like(gap)
    else:
        errors = _distance(real, shadow, ignored), _distance(twin, shadow, ignored)
    twin = twin if ignored is None else twin.double().masked_fill(ignored, 0)
    return torch.stack([_norms(flattened(twin, twin)[0], None), *errors, gap])


def _distance(x: Tensor, y: Tensor, ignored: Tensor | None) -> Tensor:
    """The figures of a `Distance`. Integers such as indices are as far apart as they have other elements."""
    if not is_inexact(x):
        other = (x != y).sum().double()
        return torch.stack([other.sqrt(), other.clamp_max(1), torch.zeros_like(other)])
    if ignored is not None:
        x, y = x.double().masked_fill(ignored, 0), y.double().masked_fill(ignored, 0)
    return _norms(*flattened(x, y.float() if y.element_size() == 1 else y))


def _norms(x: Tensor, y: Tensor | None) -> Tensor:
    """Of `x - y`, or of the finite elements of `x`."""
    if x.is_cpu:  # in chunks that stay in the cache, and without a search for NaN
        total = peak = product = size = 0.0
        for start in range(0, len(x), _CHUNK):
            part = base = x[start : start + _CHUNK].double()
            if y is not None:
                base = y[start : start + _CHUNK].double()
                part = part - base
                product, size = product + float(part.dot(base)), size + float(base.dot(base))
            low, high = part.aminmax()
            total, peak = total + float(part.dot(part)), max(peak, -float(low), float(high))
        if math.isfinite(total + size):
            along = math.sqrt(total) if y is None else abs(product) / (math.sqrt(size) or 1)
            return torch.tensor([math.sqrt(total), peak, along], dtype=torch.float64, device="cpu")
    base = (x if y is None else y).double().nan_to_num(0, 0, 0)
    values = base if y is None else difference(x.double(), y)
    projection = (values.nan_to_num(0, 0, 0) @ (base / vector_norm(base))).abs().nan_to_num(0, 0, 0)
    return torch.stack([vector_norm(values), vector_norm(values, math.inf), projection])


def _ratio(top: float, bottom: float) -> float:
    return 0.0 if bottom == math.inf else relative(top, bottom)

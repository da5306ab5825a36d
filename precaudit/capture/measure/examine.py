"""More evidence on a sample whose error is unusual: an estimated bound, and the pattern of the error."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from precaudit.capture.measure.columns import bound_factors
from precaudit.capture.measure.samples import Sample
from precaudit.numerics.formats import Format
from precaudit.numerics.rounding import difference, round_to
from precaudit.numerics.stats import norms, ratio, relative
from precaudit.records.ops import CUSTOMARY_MASK, Bound, OpRecord, Pattern

_ONE_ELEMENT = 4
"""One element may be this many times beyond an allowance that is meant for the typical one."""
_FEWEST = 16
"""Fewer errors than this can line up with the result, or have one outlier, by chance."""
_GROUPS, _ENOUGH = 16, 128
"""With eight elements in each group, the groups' means explain an eighth of noise, on average."""
_MOST, _NEARLY_ALL = 0.5, 0.95
"""Of the squared error."""


def examined(op: OpRecord, sample: Sample) -> OpRecord:
    """The record, with an `estimate` if it has no bound, and a `pattern` if it is beyond either."""
    rows = dict(zip(sample.layout, sample.rows, strict=True))
    error = difference(rows["real"], rows["exact"])
    error.masked_fill_(difference(rows["real"], round_to(rows["exact"], sample.format)) == 0, 0)
    if "allowed" in rows:
        op = replace(op, estimate=_estimate(sample, error.abs(), rows["allowed"].abs()))
    if "scalars" in rows and op.bound:
        op = replace(op, with_rounded_scalars=_beyond_one_rounding(error, rows, sample.format))
    elif "scalars" in rows:
        wider = _estimate(sample, error.abs(), rows["allowed"].abs() + rows["scalars"].abs())
        op = replace(op, with_rounded_scalars=max(wider.worst_case, wider.probable))
    bound = op.bound or op.estimate
    if bound is None or max(bound.worst_case, bound.probable) <= 1:
        return op
    exact = rows["exact"].nan_to_num(0, 0, 0)
    scale = rows.get("magnitude", rows.get("allowed", exact)).nan_to_num(0, 0, 0).abs()
    if op.bound:
        scale = torch.maximum(scale, exact.abs())
    cancellation = float(ratio(_norm(scale), _norm(exact))) if op.bound else 1.0
    concentrated = is_concentrated(error, scale) or (op.bound is not None and _is_a_leak(error, scale))
    pattern = pattern_of(error, exact, concentrated, cancellation)
    # A thinned sample has no neighbours, by which to tell noise from a wrong statistic of each row.
    is_noise = pattern.is_noise and sample.step == 1
    roundoff = _roundoff_needed(sample, error, exact, scale)
    pattern = replace(pattern, is_noise=is_noise, beside_masks=_beside_masks(error, exact), roundoff=roundoff)
    return replace(op, pattern=pattern)


def pattern_of(error: Tensor, true: Tensor, concentrated: bool, cancellation: float = 1.0) -> Pattern:
    along = _cosine(error, true)
    scaled = along * along > _MOST
    has_a_shape = scaled or concentrated or follows_the_result(error, true) or _comes_in_runs(error, true)
    is_noise = len(error) >= _ENOUGH and not has_a_shape
    return Pattern(cancellation, scaled, concentrated, scaled and along < 0, is_noise)


def _estimate(sample: Sample, error: Tensor, allowed: Tensor) -> Bound:
    # Where a nudge leaves the op's domain, any error is allowed.
    error, allowed = error.masked_fill(~allowed.isfinite(), 0), allowed.nan_to_num(0, 0, 0)
    worst, position = ratio(error, _ONE_ELEMENT * allowed).max(0)
    probable = ratio(_norm(error), _norm(allowed)).nan_to_num(math.inf, math.inf)
    limit = _ONE_ELEMENT * float(allowed[position])
    index = tuple(map(int, sample.locate(int(position))))
    return Bound(sample.terms, float(worst), float(probable), index, limit)


def _beyond_one_rounding(error: Tensor, rows: dict[str, Tensor], fmt: Format) -> float:
    """Of an elementwise op. Its bound is wider than this, so wide as to pass an update that does nothing."""
    size = rows["exact"].abs() + rows.get("magnitude", rows["exact"]).abs()
    left = torch.minimum(error.abs(), (error - rows["scalars"]).abs())
    return float((left / (size * fmt.unit_roundoff + fmt.min_subnormal / 2)).nan_to_num(0).max())


def _beside_masks(error: Tensor, exact: Tensor) -> float:
    """A mask makes up a result's norm, so that any error would look small beside it."""
    others = exact > CUSTOMARY_MASK / 2  # a masked element has a score added to it
    if others.all() or not others.any():
        return 0.0
    return relative(float(error[others].abs().max()), _rms(exact[others]))


def _roundoff_needed(sample: Sample, error: Tensor, exact: Tensor, magnitude: Tensor) -> float:
    """Only elements beyond their bounds count. A row under a finite mask has terms that would excuse all."""
    if sample.scale is None:
        return 0.0
    terms = max(1, sample.scale.terms)
    floor, _, spread = bound_factors(terms, sample.scale.staged, sample.format)
    beyond = error.abs() > floor + magnitude * (spread + sample.format.unit_roundoff)
    if not beyond.any():
        return 0.0
    # Winograd's convolution errs everywhere in proportion to the typical element.
    size = max(_rms(exact[beyond]), _rms(exact))
    return relative(_rms(error[beyond]), 2 * (size + _rms(magnitude[beyond]) / math.sqrt(terms)))


def _cosine(error: Tensor, exact: Tensor) -> float:
    """Its square is the share of the error that one factor on the result accounts for."""
    error = error.nan_to_num(0, 0, 0)
    if int(error.count_nonzero()) < _FEWEST:
        return 0.0
    return float((error / _norm(error)) @ (exact / _norm(exact)))


def _comes_in_runs(error: Tensor, true: Tensor) -> bool:
    """Whether neighbours are off alike, by one offset or factor for each row.

    A statistic of the row is then off, and that a term is missing from it is as likely as that it is rounded.
    """
    signs = error.sign(), error.sign() * true.sign()
    return any(float((sign[1:] * sign[:-1]).mean()) > _MOST for sign in signs)


def follows_the_result(error: Tensor, true: Tensor) -> bool:
    """Whether results of about one size are off in one direction, as by another formula."""
    length = len(true) // _GROUPS
    if len(true) < _ENOUGH or len(true.unique()) < _ENOUGH:
        return False
    groups = error[torch.argsort(true)][: _GROUPS * length].view(_GROUPS, length)
    return bool(groups.mean(1).square().mean() > _MOST * groups.square().mean())


def is_concentrated(error: Tensor, scale: Tensor) -> bool:
    """Whether a tenth of the elements hold nearly all of the error, each relative to its own scale."""
    relative = (
        (error.abs() / (scale + scale.mean()))[scale > 0].nan_to_num(0, 1e100).clamp_max(1e100).square()
    )
    if len(relative) < 4 * _FEWEST:
        return False
    return bool(relative.topk(len(relative) // 10).values.sum() > _NEARLY_ALL * relative.sum())


def _is_a_leak(error: Tensor, scale: Tensor) -> bool:
    """Whether nearly all of the error is in elements whose terms are all zero, as those under a mask.

    No format has anything to round there. Winograd's convolution errs there too, but no more than elsewhere.
    """
    return bool((_norm(error * (scale == 0)) / _norm(error)).square() > _NEARLY_ALL)


def _rms(values: Tensor) -> float:
    return float(_norm(values)) / math.sqrt(len(values))


def _norm(values: Tensor) -> Tensor:
    return norms(values[None])[0]

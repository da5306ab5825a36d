"""The one judge of kernels: a result's own error, against what a sound kernel could make of its arguments.

Capture measures, and `judge` alone decides. It tries the steps of `Soundness` in order.

What fits no step is doubtful, and makes a comparison `undetermined`: noise as large as a 16-bit accumulator's
in a kernel that is not known to have one, or a small factor for each row, which a missing term would also
give. Decompositions with several right answers, such as `svd`, are at most doubtful. In 16-bit formats the
worst-case bound is wide, and catches only gross faults.

Two of torch's CPU kernels are rightly beyond their bounds: LayerNorm adds up its parameters' gradients in the
dtype of a 16-bit input, and fused attention's gradient is wrong for a query whose keys are all masked with
the lowest float instead of `-inf`.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

from precaudit.numerics.bounds import gain_of_a_sum
from precaudit.numerics.formats import BF16, FP16, FP32, Format, accumulator_for, get_format, narrowest_of
from precaudit.records.ops import (
    ULP_BINS,
    WHOLE_LAYERS,
    Bound,
    Inside,
    OpRecord,
    Pattern,
    is_a_launch,
    most_by_order,
    rms,
)


class Soundness(IntEnum):
    SOUND = 0
    """Within its bound."""
    ROUNDED = 1
    """Within what rounding its arguments to the narrowest format in sight does to the result."""
    NARROW = 2
    """Noise of the size that a narrower format or accumulator makes, although none is in sight."""
    DOUBTFUL = 3
    """Beyond all that, in a way that either a fault or unknown arithmetic would cause."""
    FAULTY = 4

    @property
    def is_suspect(self) -> bool:
        return self >= Soundness.DOUBTFUL


class Judgement(NamedTuple):
    soundness: Soundness
    format: Format
    """The narrowest format in which the kernel is known, or seen, to have worked."""
    by_scalars: bool = False
    """What it rounded to that format are its scalar arguments."""


_TF32 = get_format("tf32")
_PRODUCTS = re.compile(r"mm|mv$|dot$|conv|rnn|linear|attention|transformer|euclidean_dist|matrix_exp")
"""Torch's ops that multiply on tensor cores, which may read fp32 as TF32."""
_FUSED_STEPS = ("aten._fused_sgd_", "aten._fused_adam_", "aten._fused_adamw_", "aten._fused_adagrad_")
_ARITHMETIC = re.compile(r"aten\.(_foreach_)?(add|sub|rsub|mul|div|addcmul|addcdiv|lerp)_?$")
"""Torch's ops that call no library, and so hide no 16-bit arithmetic. A wrong step looks just like that."""
_NARROW_GRADIENTS = ("aten.native_layer_norm_backward", "aten.convolution_backward")
_GRID_GRADIENTS = ("aten.grid_sampler_2d_backward", "aten.grid_sampler_3d_backward")
"""In 16 bits a rounded coordinate can land in the next cell, and a pixel's running sum can stop growing."""
_SCANS = ("aten.cumsum", "aten.cumsum_", "aten.cumprod", "aten.cumprod_", "aten._logcumsumexp")
_NOT_UNIQUE = ("svd", "eig", "_qr", "geqrf", "_lu", "ldl", "lstsq", "topk")
"""These have several right answers, such as a singular vector and its negative."""
_ONE_SIGN = 8
"""A sum whose terms are at most this many times its result can drift, up to its worst-case bound."""
_ROUGH = 16
"""How far a sound kernel may exceed an estimate, which knows nothing of the kernel's algorithm."""
_MANY_ULPS = 64
"""More than any library function or short sum loses."""
_OVER_ONE_ULP = ULP_BINS.index(1.0) + 1
_NO_ACCIDENT = 8
"""One element may cancel in an intermediate. So many do not."""
_FAR_BELOW = 64
"""An error this many times below a format's rounding is not that format's."""
_FEW_ROUNDINGS = 4
"""Of a few operands, an intermediate and the result."""
_HIDDEN = FP32, FP16, BF16
"""What a kernel may compute in unseen, the widest first. TF32 has the precision of fp16."""
_CLEAR, _CLEAR_IN_16_BITS = 8, 2
"""A region's excess beyond which it is a fault. A wide kernel's few ULPs depend more on its algorithm."""


def judge(op: OpRecord) -> Judgement:
    given = _given_format(op)
    if op.inside is not None and op.inside is not Inside.UNSTABLE:  # its ops were traced, which settles it
        return Judgement(soundness_of(op.inside), given)
    if underflows(op):
        return Judgement(Soundness.SOUND, given)
    if writes_nothing(op) or misses_its_step(op):
        return Judgement(Soundness.FAULTY, given)
    bound, pattern = op.bound or op.estimate, op.pattern
    if is_negligible(op) or _is_within(op, bound, given):
        return Judgement(Soundness.SOUND, given)
    if bound is None or pattern is None:  # in format 1, or an op that refused its nudged inputs
        return Judgement(_without_a_pattern(op, given), given)
    if rounded := _by_rounded_arguments(op, bound, pattern, given):
        return rounded
    if narrow := _by_narrow_arithmetic(op, bound, pattern, given):
        # Where the formula cancels, an error of a narrower format's size is no sign of that format.
        if op.cancels and narrow.precision < get_format(op.source_format).precision:
            return Judgement(Soundness.DOUBTFUL, given)
        return Judgement(Soundness.NARROW, narrow)
    return Judgement(Soundness.FAULTY if _is_clear(op, bound, pattern, given) else Soundness.DOUBTFUL, given)


def judge_region(
    excess: float, gap: float, given: Format, pattern: Pattern | None, on_gpu: bool
) -> Judgement:
    """The same steps for a compiled graph or a custom kernel, whose bound is measured on its reference.

    It is `gap` away from that, which is `excess` times what redrawing the reference's roundings does. Only a
    custom kernel has a `pattern`, since all of a graph's formats are in sight.
    """
    if excess <= 1:
        return Judgement(Soundness.SOUND, given)
    if pattern is not None:
        if pattern.is_noise and (fmt := format_of_noise(gap, given)):
            return Judgement(Soundness.NARROW, fmt)
        may_be_cut_off = on_gpu and gap <= 2 * _TF32.eps  # both operands, by a whole ULP
        may_be_a_sum = gap <= _ROUGH * BF16.unit_roundoff and not (pattern.scaled or pattern.concentrated)
        if may_be_cut_off or may_be_a_sum:
            return Judgement(Soundness.DOUBTFUL, given)
    clear = _CLEAR_IN_16_BITS if given.precision < FP32.precision else _CLEAR
    return Judgement(Soundness.FAULTY if excess > clear else Soundness.DOUBTFUL, given)


def format_of_noise(error: float, given: Format) -> Format | None:
    """The format, narrower than the `given` one, in which a few roundings make an error of this size."""
    for fmt in _likeliest_first(error):
        fits = fmt.unit_roundoff / _FAR_BELOW <= error <= _FEW_ROUNDINGS * fmt.unit_roundoff
        if fits and fmt.precision < given.precision:
            return fmt
    return None


def seen_inside(inside: Inside, seen: Format, given: Format) -> Inside:
    """An op's own ops only round, but to the format `seen`, where its tensors have the `given` one."""
    is_hidden = seen.precision < given.precision and seen is not _TF32  # which is a setting of the user's
    return Inside.NARROW if inside is Inside.ROUNDS and is_hidden else inside


_INSIDES = {
    Soundness.SOUND: Inside.ROUNDS,
    Soundness.NARROW: Inside.NARROW,
    Soundness.DOUBTFUL: Inside.UNSTABLE,
    Soundness.FAULTY: Inside.DIFFERS,
}


def as_inside(judged: Soundness) -> Inside:
    """How a trace stores the judgement of a kernel that was held against other ops."""
    return _INSIDES[judged]


def soundness_of(inside: Inside) -> Soundness:
    return next(judged for judged, stored in _INSIDES.items() if stored is inside)


def soundness(op: OpRecord) -> Soundness:
    bound = op.bound
    if bound and bound.worst_case <= 1 and bound.probable <= 1 and op.inside is None and not op.symptoms.lost:
        return Soundness.SOUND  # as nearly all are, and a report asks for each several times
    return judge(op).soundness


def working_format(op: OpRecord) -> Format:
    """The narrowest format that the kernel is known to have read, written or computed in."""
    return _given_format(op) if op.pattern is None else judge(op).format


def attributed(op: OpRecord) -> OpRecord:
    """The record, with its `accumulation` divided between the order of a sum and narrow arithmetic."""
    split = op.split
    judged = judge(op) if op.pattern is not None else None
    # Scalars in the result's own format make a kernel no narrower than any other.
    if judged and judged.soundness in (Soundness.ROUNDED, Soundness.NARROW) and not judged.by_scalars:
        return replace(op, split=replace(split, narrow_accumulation=split.accumulation))
    if get_format(op.working_format).precision >= FP32.precision:
        return op
    if get_format(op.dtype).precision >= FP32.precision and op.bound and op.bound.probable <= 1:
        return op
    bound = op.bound or op.estimate
    divided = split.with_order_up_to(op.norm * most_by_order(bound.terms if bound else 256))
    return op if divided is split else replace(op, split=divided)


def is_torchs_own(op: str) -> bool:
    return op.startswith(("aten.", "c10d."))


def is_unique(op: str) -> bool:
    if is_a_launch(op):  # a twin runs the same algorithm, and so gives the same one of the answers
        return True
    return not any(word in op for word in _NOT_UNIQUE)


def is_on_tensor_cores(op: str, on_gpu: bool) -> bool:
    return on_gpu and (is_a_launch(op) or (is_torchs_own(op) and bool(_PRODUCTS.search(op))))


def adds_in_its_own_format(op: str, output: str, on_gpu: bool) -> bool:
    """The kernels that are known to keep the running sum of 16-bit tensors in 16 bits."""
    return (op in _NARROW_GRADIENTS and output != "grad_input") or (op in _SCANS and on_gpu)


def is_negligible(op: OpRecord) -> bool:
    """No element is off by more than a few roundings of a typical one, as where tiny ones were flushed."""
    if op.site.op in _SCANS and op.bound is not None:  # its first elements count as much as its last
        return False
    few = 2 * get_format(op.dtype).eps
    return op.own.max_abs <= few * rms(op) and (op.pattern is None or op.pattern.beside_masks <= few)


def underflows(op: OpRecord) -> bool:
    """Whether every error is among the subnormals of the kernel's arithmetic, which it may flush to zero."""
    return op.own.max_abs <= accumulator_for(_given_format(op)).min_normal


def writes_nothing(op: OpRecord) -> bool:
    """Whether an update leaves nearly all elements as they were, though some should move by ULPs.

    Small steps make too small an error for any bound to show it. Rounding loses none of over half a ULP.
    """
    if op.symptoms.lost <= 0.9 or (op.bound and _rounds_its_scalars(op)):
        return False
    return sum(op.own.histogram[_OVER_ONE_ULP:]) >= _NO_ACCIDENT


def misses_its_step(op: OpRecord) -> bool:
    """Whether a fused optimizer puts 16-bit weights further from their targets than storing them does.

    A whole step may be a ULP or two, which any estimate allows. But these kernels compute in fp32 and round
    once. An error before that rounding adds at most twice itself to the least error that is possible.
    """
    fmt = get_format(op.dtype)
    if op.site.op not in _FUSED_STEPS or fmt.precision >= FP32.precision or not op.symptoms.update:
        return False
    before_rounding = _FEW_ROUNDINGS * (fmt.unit_roundoff * op.symptoms.update + FP32.unit_roundoff * op.norm)
    # The norm is the shadow's, which is as far from the reference's as the error that was inherited.
    error = op.own.rel * (op.norm - (op.split.inherited or 0.0))
    return op.split.output_rounding + 2 * before_rounding < error < math.inf


def is_wrong_in_small_elements(op: OpRecord) -> bool:
    """Whether a result is right as a whole, and yet not element by element. Later ops may magnify that."""
    if op.inside in (Inside.ROUNDS, Inside.NARROW) or op.own.ulp_max <= _MANY_ULPS:
        return False
    if op.bound is None and judge(op).soundness in (Soundness.ROUNDED, Soundness.NARROW):
        return False  # a format accounts for them
    if op.bound is None:
        return not op.site.op.startswith("aten.")
    if _rounds_its_scalars(op):
        return False
    is_flushed = op.bound.worst_case * op.bound.allowed <= _given_format(op).min_normal  # as hardware may
    return op.bound.worst_case > 1 and is_negligible(op) and not is_flushed


def _given_format(op: OpRecord) -> Format:
    return narrowest_of(op.dtype, op.effective_format, op.working_format or op.dtype)


# ---- Step 1: the bound


def _is_within(op: OpRecord, bound: Bound | None, given: Format) -> bool:
    if bound is None:  # capture makes an estimate wherever an error is unusual, but format 1 has none
        return op.own.rel <= _MANY_ULPS * given.eps
    if op.bound is None:
        return max(bound.worst_case, bound.probable) <= 2
    if bound.worst_case > 1:
        return False
    return bound.probable <= 2 or op.pattern is None or op.pattern.cancellation <= _ONE_SIGN


# ---- Step 2: the formats in sight


def _by_rounded_arguments(op: OpRecord, bound: Bound, pattern: Pattern, given: Format) -> Judgement | None:
    if _rounds_its_scalars(op):
        return Judgement(Soundness.ROUNDED, min(given, FP32, key=_precision), by_scalars=True)
    in_sight = given
    if given is FP32 and is_on_tensor_cores(op.site.op, op.on_gpu):
        in_sight = _TF32
    # Rounding moves a result neither in a few places nor by a factor, but tensor cores may cut operands off.
    is_cut_off = in_sight is _TF32 and pattern.shrunk
    if pattern.concentrated or (pattern.scaled and not is_cut_off):
        return None
    return (
        Judgement(Soundness.ROUNDED, in_sight) if _rounding_explains(op, bound, pattern, in_sight) else None
    )


def _rounds_its_scalars(op: OpRecord) -> bool:
    return op.with_rounded_scalars is not None and op.with_rounded_scalars <= 2


def _rounding_explains(op: OpRecord, bound: Bound, pattern: Pattern, fmt: Format) -> bool:
    """Whether rounding the tensor arguments to `fmt` moves the result this far."""
    assumed = get_format(op.dtype if op.bound else op.working_format or op.dtype)
    if fmt.precision >= assumed.precision:  # the bound has allowed for that already
        return False
    if op.bound is not None:
        if pattern.roundoff > fmt.unit_roundoff:
            return False
        # Both factors of each term move by `u`: alike, by `2 u` of the result, and at random, by `2 u` of the
        # terms' norm, which is about their absolute sum over the root of their number.
        return op.own.rel <= 2 * fmt.unit_roundoff * (
            1 + pattern.cancellation / math.sqrt(max(1, bound.terms))
        )
    return max(bound.worst_case, bound.probable) <= _multiple_of_an_estimate(op, bound, fmt)


def _multiple_of_an_estimate(op: OpRecord, estimate: Bound, fmt: Format) -> float:
    """What rounding the arguments to `fmt` does. The nudge was a whole ULP, and rounding is half."""
    assumed = get_format(op.working_format or op.dtype)
    return fmt.unit_roundoff / 2 / (assumed.unit_roundoff * gain_of_a_sum(estimate.terms, assumed))


# ---- Step 3: narrow arithmetic out of sight


def _by_narrow_arithmetic(op: OpRecord, bound: Bound, pattern: Pattern, given: Format) -> Format | None:
    is_16_bit = given.precision < FP32.precision
    if is_16_bit and adds_in_its_own_format(op.site.op, op.output, op.on_gpu):
        fits = _may_be_a_narrow_sum(op, bound, pattern, given) and not _spares_most_elements(op, given)
        return given if fits else None
    if op.source_format and _is_cast_inside(op, bound, pattern, named := get_format(op.source_format), given):
        return named
    if not pattern.is_noise or op.inside is Inside.UNSTABLE or not is_unique(op.site.op):
        return None
    if op.source_format and is_16_bit:  # its twin has every term, so noise of this size is a sum's
        return given if _may_be_a_narrow_sum(op, bound, pattern, given) else None
    for fmt in _may_be_hidden(op):
        # A twin misses only the casts in a branch for one dtype. More than their noise is not theirs.
        if op.source_format and op.own.rel > _FEW_ROUNDINGS * fmt.unit_roundoff:
            continue
        if op.own.rel * _FAR_BELOW >= fmt.unit_roundoff and _rounding_explains(op, bound, pattern, fmt):
            return fmt
    # Each of `n` partial sums is off by 0.4 u of itself, on average, which makes 0.3 u sqrt(n) of the result.
    # A term that is left out looks the same, so this is only for what `allow_fp16_accumulation` permits.
    if given is FP16 and op.bound is not None and is_on_tensor_cores(op.site.op, op.on_gpu):
        return given if op.own.rel <= given.unit_roundoff * math.sqrt(bound.terms) / 2 else None
    return None


def _may_be_hidden(op: OpRecord) -> Sequence[Format]:
    if op.site.op in _FUSED_STEPS or _ARITHMETIC.match(op.site.op):
        return [FP32]
    return _HIDDEN if is_torchs_own(op.site.op) else _likeliest_first(op.own.rel)


def _likeliest_first(error: float) -> list[Format]:
    """One rounding to bf16 is within a few to fp16. On average, each is off by about half its most."""
    if not 0 < error < math.inf:
        return list(_HIDDEN)
    narrow = sorted((FP16, BF16), key=lambda fmt: abs(math.log(2 * error / fmt.unit_roundoff)))
    return [FP32, *narrow]


def _is_cast_inside(op: OpRecord, bound: Bound, pattern: Pattern, named: Format, given: Format) -> bool:
    """Whether a format that the kernel's source names explains the error, which then need not be noise.

    A rounded factor scales the whole result, and so does a cast that cuts digits off.
    """
    if named.precision >= given.precision:
        return False
    is_a_sum = pattern.is_noise and _may_be_a_narrow_sum(op, bound, pattern, named)
    return is_a_sum or _rounding_explains(op, bound, pattern, named)


def _may_be_a_narrow_sum(op: OpRecord, bound: Bound, pattern: Pattern, fmt: Format) -> bool:
    """Whether rounding each partial sum to `fmt` can cause an error of this size."""
    likely = fmt.unit_roundoff * (math.sqrt(bound.terms) + pattern.cancellation)
    # Among the subnormals a rounding has one size, however small the sum is.
    is_subnormal = op.own.rel * rms(op) <= math.sqrt(bound.terms) * fmt.min_subnormal
    return op.own.rel <= likely or is_subnormal or _stagnates(op, bound, pattern, fmt)


def _spares_most_elements(op: OpRecord, fmt: Format) -> bool:
    """Whether a large error leaves most elements rounded just once, which no running sum in `fmt` does."""
    return op.own.rel > _FEW_ROUNDINGS * fmt.eps and 0 < op.own.ulp_median <= 1


def _stagnates(op: OpRecord, bound: Bound, pattern: Pattern, fmt: Format) -> bool:
    """A long sum of terms of one sign stops growing once each is below its last digit."""
    lost = bound.terms * fmt.unit_roundoff
    return op.bound is not None and pattern.cancellation <= _ONE_SIGN and lost > 0.25 and op.own.rel <= lost


# ---- Step 4: a fault


def _is_clear(op: OpRecord, bound: Bound, pattern: Pattern, given: Format) -> bool:
    """Whether an error that nothing above explains can only be a fault."""
    is_16_bit, is_own = given.precision < FP32.precision, is_torchs_own(op.site.op)
    has_a_shape = pattern.concentrated or pattern.scaled
    if is_16_bit and adds_in_its_own_format(op.site.op, op.output, op.on_gpu):
        return not _may_have_drifted(op, bound, pattern, given)
    if op.inside is Inside.UNSTABLE or not is_unique(op.site.op):
        return False
    if is_16_bit and op.site.op in _GRID_GRADIENTS:
        return False
    if op.bound is None and is_own and max(bound.worst_case, bound.probable) <= _ROUGH and not pattern.scaled:
        return False  # `grid_sample`, for one, computes its coordinates in 16 bits
    if op.site.op in WHOLE_LAYERS and not pattern.scaled and _may_be_several_products(op, bound):
        return False
    if has_a_shape and not (is_16_bit and _stagnates(op, bound, pattern, given)):
        return True
    if op.source_format and not is_16_bit:  # its formats are known, and only its algorithm is not
        return max(bound.worst_case, bound.probable) > _ROUGH
    if is_16_bit or not is_own:  # another library's kernel may add in any format
        return not _may_be_a_narrow_sum(op, bound, pattern, given if is_16_bit else BF16)
    return op.bound is None or bound.worst_case > 1


def _may_be_several_products(op: OpRecord, bound: Bound) -> bool:
    """Whether a layer may have read each product's operands as TF32. A sharp softmax makes that no noise."""
    return max(bound.worst_case, bound.probable) <= _FEW_ROUNDINGS * _multiple_of_an_estimate(
        op, bound, _TF32
    )


def _may_have_drifted(op: OpRecord, bound: Bound, pattern: Pattern, fmt: Format) -> bool:
    """Whether the terms may have come in the worst order for a running sum in `fmt`.

    With runs of one sign, a partial sum reaches half of their absolute sum. Equal terms, as behind a mean,
    also round the same way each time. That spares no element, and scales them if all terms are equal.
    """
    has_one_sign = math.isclose(pattern.cancellation, 1)
    if pattern.concentrated or (pattern.scaled and not has_one_sign):
        return False
    roundings = math.sqrt(bound.terms) if _spares_most_elements(op, fmt) else bound.terms
    return op.own.rel <= fmt.unit_roundoff * roundings * pattern.cancellation / 2


def _without_a_pattern(op: OpRecord, given: Format) -> Soundness:
    if given.precision >= FP32.precision:
        return Soundness.FAULTY if op.bound and op.bound.worst_case > 1 else Soundness.DOUBTFUL
    is_known = adds_in_its_own_format(op.site.op, op.output, op.on_gpu)
    return Soundness.NARROW if is_known else Soundness.DOUBTFUL


def _precision(fmt: Format) -> int:
    return fmt.precision

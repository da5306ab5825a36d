"""Formats, rounding and ULPs, against ml-dtypes for 8 and 16 bits and against mpmath for the rest."""

import math

import ml_dtypes
import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from precaudit import FORMATS, UsageError, round_to, ulp_error
from precaudit.numerics import bounds
from precaudit.numerics.formats import find_format
from precaudit.numerics.rounding import Shortening, shorten, ulp

ORACLES = {
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
    "bf16": ml_dtypes.bfloat16,
    "fp16": np.float16,
}
NARROW = [name for name in FORMATS if name != "fp64"]
INF, NAN = math.inf, math.nan

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def wide(*values):
    return torch.tensor(values, dtype=torch.float64)


def every_value(name):
    size = np.dtype(ORACLES[name]).itemsize
    return np.arange(256**size).astype(f"u{size}").view(ORACLES[name]).astype(np.float64)


def ladder(name):
    """The non-negative finite values in order."""
    values = every_value(name)
    return np.unique(np.abs(values[np.isfinite(values)]))


def assert_same(got, want):
    got, want = np.asarray(got), np.asarray(want)
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got)[got == 0], np.signbit(want)[want == 0])


@pytest.mark.parametrize("name", [*ORACLES, "fp32", "fp64"])
def test_derived_numbers(name):
    fmt, info = FORMATS[name], ml_dtypes.finfo({"fp32": np.float32, "fp64": np.float64, **ORACLES}[name])
    assert (fmt.eps, fmt.max, fmt.min_normal, fmt.min_subnormal) == tuple(
        map(float, (info.eps, info.max, info.smallest_normal, info.smallest_subnormal))
    )
    assert find_format(getattr(torch, fmt.dtype)) is fmt


@pytest.mark.parametrize("name", ORACLES)
def test_every_value_is_left_alone(name):
    assert_same(round_to(every_value(name), name), every_value(name))


@pytest.mark.parametrize("name", ORACLES)
def test_every_tie_and_its_neighbours_round_like_ml_dtypes(name):
    steps = ladder(name)
    steps = np.append(steps, 2 * steps[-1] - steps[-2])
    ties = ((steps[1:] + steps[:-1]) / 2).astype(np.float32)
    x = np.concatenate([ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32(INF)), [INF]])
    x = np.concatenate([x, -x]).astype(np.float32)
    assert_same(round_to(x, name), x.astype(ORACLES[name]).astype(np.float64))


@pytest.mark.parametrize("name", ORACLES)
def test_fp64_is_rounded_once(name):
    """One fp64 step from a tie is the tie itself in fp32, so rounding through fp32 goes wrong."""
    steps = ladder(name)
    ties = (steps[1:] + steps[:-1]) / 2
    assert_same(round_to(np.nextafter(ties, INF), name), steps[1:])
    assert_same(round_to(np.nextafter(ties, 0), name), steps[:-1])
    assert_same(round_to(ties, name, "away"), steps[1:])
    assert_same(round_to(-np.nextafter(steps[1:], 0), name, "zero"), -steps[:-1])


@pytest.mark.parametrize("name", ORACLES)
def test_every_value_is_one_ulp_below_the_next(name):
    steps = ladder(name)
    assert (ulp_error(steps[1:], steps[:-1], name) == 1).all()
    assert (ulp_error(-steps[1:], -steps[:-1], name) == 1).all()


def rounded_by_mpmath(x, fmt, rounding):
    with mpmath.workprec(200):
        size = abs(mpmath.mpf(x))
        step = mpmath.ldexp(1, max(mpmath.frexp(size)[1] - 1, fmt.emin) + 1 - fmt.precision)
        whole = {"even": mpmath.nint, "away": lambda q: mpmath.floor(q + 0.5), "zero": mpmath.floor}[rounding]
        size = whole(size / step) * step
        if size > fmt.max:
            size = fmt.max if rounding == "zero" else INF if fmt.has_inf else NAN
        return math.copysign(float(size), x)


@st.composite
def awkward(draw, fmt):
    """Any float, or one on or beside a tie, from below the subnormals to beyond the largest binade."""
    exponent = draw(st.integers(fmt.emin - fmt.precision - 2, fmt.emax + 1))
    top = 2 ** (fmt.precision + 1)
    halves = draw(st.integers(top // 2, top) | st.sampled_from([top // 2, top - 1, top - 3]))
    x = math.ldexp(halves, exponent - fmt.precision) * draw(st.sampled_from([1, -1]))
    near = st.sampled_from([x, math.nextafter(x, 0), math.nextafter(x, 2 * x)])
    return draw(near | st.floats(allow_nan=False, allow_infinity=False))


@pytest.mark.parametrize("name", NARROW)
@given(data=st.data())
def test_rounding_and_ulps_agree_with_mpmath(name, data):
    fmt = FORMATS[name]
    x = data.draw(awkward(fmt))
    for rounding in ("even", "away", "zero"):
        assert_same(round_to(wide(x), fmt, rounding), [rounded_by_mpmath(x, fmt, rounding)])
    if abs(x) <= fmt.max:
        nearest = round_to(wide(x), fmt)
        binade = max(mpmath.frexp(x)[1] - 1 if x else fmt.emin, fmt.emin)
        want = abs(mpmath.mpf(nearest.item()) - x) / mpmath.ldexp(1, binade + 1 - fmt.precision)
        assert ulp_error(nearest, wide(x), fmt).item() == pytest.approx(float(want), rel=1e-15, abs=1e-300)
        assert want <= 0.5


def test_the_quick_rounding_equals_the_careful_one():
    x = torch.randn(20_000) * 10.0 ** torch.randint(-20, 20, (20_000,))
    ties = (
        (x.view(torch.int32) & ~0xFFF).view(torch.float32),
        (x.view(torch.int32) & ~0x7FFF).view(torch.float32),
    )
    x = torch.cat([x, *ties, torch.zeros(1)]).double()
    ways = [(name, away) for name in ("tf32", "bf16") for away in (False, True)]
    found = shorten(x, *(Shortening(FORMATS[name].precision, away) for name, away in ways))
    for (name, away), short in zip(ways, found, strict=True):
        assert torch.equal(short, round_to(x, name, "away" if away else "even"))


@pytest.mark.parametrize(
    ("actual", "reference", "ulps"),
    [
        (-0.0, 0.0, 0),
        (INF, INF, 0),
        (NAN, NAN, 0),
        (INF, -INF, INF),
        (INF, 1.0, INF),
        (1.0, INF, INF),
        (NAN, 1.0, INF),
        (1.0, NAN, INF),
        (2.0**-149, 0.0, 1),
        (2.0**-149, -(2.0**-149), 2),
        (1 - 2.0**-24, 1.0, 0.5),
        (1.0, 1 - 2.0**-24, 1),
    ],
)
def test_ulp_error_at_the_edges(actual, reference, ulps):
    assert ulp_error(torch.tensor([actual]), wide(reference)).item() == ulps


def test_the_spacing_of_fp64_itself():
    values = [0.0, 5e-324, 2.3e-308, 1.0, 1.9, 1.7e308]
    assert ulp(wide(*values), FORMATS["fp64"]).tolist() == [math.ulp(v) for v in values]


def test_arrays_and_numbers_bring_their_own_format():
    assert ulp_error(np.float16(1 + 2.0**-10), 1).item() == 1
    assert ulp_error(np.array([1 + 2.0**-7], ml_dtypes.bfloat16), [1.0]).item() == 1
    assert ulp_error(np.float32([1 + 2.0**-10]), 1.0, format=np.float16).item() == 1
    assert ulp_error(torch.ones(2, requires_grad=True), 1.0).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ulp_error(torch.ones(2), torch.ones(3)), "shape"),
        (lambda: ulp_error(torch.ones(2, dtype=torch.int64), torch.ones(2)), "no ULP"),
        (lambda: ulp_error(torch.ones(2) * 1j, torch.ones(2)), "complex"),
        (lambda: ulp_error("1", 1.0), "must be a tensor"),
        (lambda: ulp_error(1.0, 1.0, format="fp17"), "choose from"),
        (lambda: ulp_error(1.0, 1.0, format=["fp16"]), "choose from"),
        (lambda: ulp_error(torch.eye(2).to_sparse(), torch.eye(2)), "dense"),
        (lambda: round_to(1.0, "fp16", "up"), "unknown rounding"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises(UsageError, match=message):
        call()


def drift(terms):
    """The error of a sum from left to right in fp32, over `sum(|terms|)`."""
    exact = math.fsum(terms.tolist())
    return abs(float(np.cumsum(terms, dtype=np.float32)[-1]) - exact) / math.fsum(np.abs(terms).tolist())


@given(st.lists(st.floats(2.0**-20, 2.0**20, width=32), min_size=1, max_size=200))
def test_no_sum_is_beyond_the_worst_case(terms):
    assert drift(np.float32(terms)) <= bounds.worst_case(len(terms), FORMATS["fp32"])


def test_only_a_sum_whose_errors_share_a_sign_is_beyond_the_probable_bound():
    n, fp32 = 1_000_000, FORMATS["fp32"]
    assert drift(np.random.default_rng(0).random(n, np.float32)) < bounds.probable(n, fp32)
    assert bounds.probable(n, fp32) < drift(np.full(n, 0.1, np.float32)) < bounds.worst_case(n, fp32)

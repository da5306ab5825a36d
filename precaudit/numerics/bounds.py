"""How far rounding can move a sum of `n` terms, as a multiple of `sum(|terms|)`."""

import math

from precaudit.numerics.formats import Format, accumulator_for


def worst_case(n: float, fmt: Format) -> float:
    """`n u`: holds for any order of summation when every operation rounds to nearest."""
    return n * fmt.unit_roundoff


def probable(n: float, fmt: Format) -> float:
    """`sqrt(n) u`: holds with high probability while the rounding errors have no common sign."""
    return math.sqrt(n) * fmt.unit_roundoff


def gain_of_a_sum(n: float, fmt: Format) -> float:
    """How many times the rounding of its inputs to `fmt` a sum's whole error probably is."""
    return 1 + probable(n, accumulator_for(fmt)) / fmt.unit_roundoff

"""From the evidence to the verdict. Locating, naming a cause and wording come later, and cannot change it.

With `a*` the shadow of `a`, the gap between two runs is `(a - a*) + (a* - b*) + (b* - b)`. The middle term
says whether the programs are the same mathematics, and the outer ones whether each run computed its program.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from precaudit.records.comparison import Basis, Verdict


class Shadows(Enum):
    """The middle term."""

    MISSING = auto()
    AGREE = auto()
    CLOSE = auto()
    """They part, but by too little to rule out fp64's own rounding."""
    PART = auto()


class Kernels(Enum):
    """The outer terms: the ops on the way to the results that differ."""

    SOUND = auto()
    UNCHECKED = auto()
    FAULTY = auto()


class Match(Enum):
    SAME = auto()
    UNKNOWN = auto()
    DIFFERENT = auto()


class Tainted(Enum):
    """Whether real rounding got into the shadows before they parted."""

    NO = auto()
    MAYBE = auto()
    EXPLAINS = auto()
    """They part by no more than that explains, and the programs are the same."""


@dataclass(frozen=True)
class Evidence:
    """The defaults describe two healthy runs that add in different orders."""

    compared: bool = True
    """The runs have a result in common."""
    finished: bool = True
    """Neither stopped short of the other."""
    equal_bits: bool = False
    as_untraced: bool = True
    """What ran is what runs without a trace."""
    shadows: Shadows = Shadows.AGREE
    kernels: Kernels = Kernels.SOUND
    inputs: Match = Match.SAME
    draws: Match = Match.SAME
    tainted: Tainted = Tainted.NO
    other_arguments: bool = False
    """The shadows part at an op with other arguments."""
    narrower: bool = False
    """One run uses a narrower format than the other."""
    drifted: bool = False
    """It is a later window of two long runs, which reach it with other weights."""


class Ground(Enum):
    """The part of the evidence that decided."""

    RESULTS = auto()
    ENDING = auto()
    PATH = auto()
    SHADOWS = auto()
    KERNELS = auto()
    INPUTS = auto()
    DRAWS = auto()
    TAINT = auto()
    WINDOW = auto()


class Decision(NamedTuple):
    verdict: Verdict
    basis: Basis
    ground: Ground


def decide(e: Evidence) -> Decision:
    """The first row that fits wins."""
    agree, untainted = e.shadows is Shadows.AGREE, e.tainted is Tainted.NO
    part = e.shadows is Shadows.PART or (e.shadows is Shadows.CLOSE and e.other_arguments)
    rounding = Verdict.REDUCED_PRECISION if e.narrower else Verdict.REDUCTION_ORDER
    rows = (
        (not e.compared, _undetermined(Ground.RESULTS)),
        (e.equal_bits and not e.as_untraced, _undetermined(Ground.PATH)),
        (e.equal_bits and not e.finished, _undetermined(Ground.ENDING)),
        (e.equal_bits, Decision(Verdict.IDENTICAL, Basis.BITS, Ground.RESULTS)),
        (e.drifted, Decision(Verdict.DIFFERENT_INPUTS, Basis.SHADOWS, Ground.WINDOW)),
        (e.shadows is Shadows.MISSING, _undetermined(Ground.SHADOWS)),
        (e.inputs is Match.DIFFERENT, Decision(Verdict.DIFFERENT_INPUTS, Basis.SHADOWS, Ground.INPUTS)),
        (e.draws is Match.DIFFERENT, Decision(Verdict.DIFFERENT_RANDOMNESS, Basis.SHADOWS, Ground.DRAWS)),
        (e.draws is Match.UNKNOWN, _undetermined(Ground.DRAWS)),
        (e.inputs is Match.UNKNOWN, _undetermined(Ground.INPUTS)),
        (part and untainted, Decision(Verdict.DIFFERENT_MATH, Basis.SHADOWS, Ground.SHADOWS)),
        (e.kernels is Kernels.FAULTY, Decision(Verdict.DIFFERENT_MATH, Basis.SHADOWS, Ground.KERNELS)),
        (e.tainted is Tainted.MAYBE, _undetermined(Ground.TAINT)),
        (not agree and untainted, _undetermined(Ground.SHADOWS)),
        (e.kernels is Kernels.UNCHECKED, _undetermined(Ground.KERNELS)),
        (not e.finished, _undetermined(Ground.ENDING)),
        (agree, Decision(rounding, Basis.SHADOWS, Ground.SHADOWS)),
        (e.tainted is Tainted.EXPLAINS, Decision(rounding, Basis.STRUCTURE, Ground.TAINT)),
    )
    return next(decision for fits, decision in rows if fits)


def decide_by_magnitude(
    *, same_bits: bool, has_yardstick: bool, within: bool, far_beyond: bool, narrow: bool
) -> Verdict:
    """For another runtime's arrays, whose error is held against PyTorch's own."""
    if same_bits and not narrow:
        return Verdict.IDENTICAL
    if has_yardstick and within:
        return Verdict.REDUCED_PRECISION if narrow else Verdict.REDUCTION_ORDER
    return Verdict.DIFFERENT_MATH if has_yardstick and far_beyond else Verdict.UNDETERMINED


def _undetermined(ground: Ground) -> Decision:
    return Decision(Verdict.UNDETERMINED, Basis.NONE, ground)

"""Recognising a sum over ranks that is missing, repeated, or takes in what every rank has in full."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.causes.view import View
from precaudit.diagnose.compare.locate import programs
from precaudit.diagnose.compare.locate.divergence import Divergence
from precaudit.diagnose.compare.locate.twins import SAME_MARK
from precaudit.diagnose.compare.match import gaps
from precaudit.diagnose.compare.match.boundaries import BoundaryDiff
from precaudit.diagnose.compare.match.fits import Placed
from precaudit.diagnose.compare.match.runs import Ref
from precaudit.diagnose.compare.outcome import Origin, Outcome
from precaudit.numerics import waves
from precaudit.records.values import Array, Kind


@dataclass(frozen=True)
class _Bias:
    name: str
    waves: Array
    """As it is broadcast over the boundary's value."""
    refs: set[Ref]


@dataclass(frozen=True)
class _Formula:
    """One run's value at the first boundary is `factor * (y - bias) + times * bias`, with y the other's."""

    crossing: BoundaryDiff
    placed: Placed
    terms: int
    bias: _Bias
    factor: float
    times: float


_NO_BIAS = _Bias("", np.zeros(2 * waves.COUNT), set())


def wrong_reduction(fork: Divergence) -> Outcome | None:
    if not fork.divided:
        return None
    views = View.both(fork)
    for view in views:
        for formula in _formulas(view, fork.first_diff) if fork.first_diff else ():
            for cause in (_missing, _bias, _scaled):
                if outcome := cause(view, formula):
                    return outcome
    return _copies_summed(views[0]) or _copies_summed(views[1])


def _formulas(view: View, crossing: BoundaryDiff) -> Iterator[_Formula]:
    """Those that fit, for each number of ranks that a sum here has or should have."""
    scale = view.fork.scale ** (1 if view.index else -1) if crossing.backward else 1.0
    sizes = {len(view.run.joint_of[ref].ranks) for ref in view.sums}
    for fit in crossing.options:
        placed, other = fit[view.index], fit[1 - view.index]
        ours, theirs = placed.wholes[0].waves, other.wholes[0].waves
        if not ours or not theirs or placed.stray or other.stray or not other.awaits_sum:
            continue
        biases = [_NO_BIAS] if crossing.backward else [_NO_BIAS, *_biases(view, placed.placement.shape)]
        for n in sorted({*sizes, math.prod(map(placed.pieces.extent, placed.summed))} - {1}):
            for bias in biases:
                for factor, times in ((1, 1), (1, n), (n, 1), (n, n), (1 / n, 1), (1 / n, 1 / n)):
                    expected = factor * (scale * theirs.true - bias.waves) + times * bias.waves
                    if gaps.norm(ours.true - expected) <= crossing.tolerance * gaps.norm(expected):
                        yield _Formula(crossing, placed, n, bias, factor, times)


def _biases(view: View, shape: tuple[int, ...]) -> Iterator[_Bias]:
    """The vectors that the suspects read, and that can be added to a value of this shape."""
    run = view.run
    read = {earlier for ref in view.suspects for earlier in run.inputs(ref)}
    for name in run.seen(Kind.START):
        copies = run.state(Kind.PARAMETER, name, view.fork.step - 1)
        value, refs = copies[0].value, set(run.refs(copies))
        if shape and value.shape == shape[-1:] and value.shadow_waves is not None and refs & read:
            spread = waves.as_complex(value.shadow_waves) * waves.spread(shape, 1)
            yield _Bias(name, waves.as_reals(spread), refs)


def _missing(view: View, formula: _Formula) -> Outcome | None:
    if formula.placed.awaits_sum or formula.factor != 1 or not view.arithmetic:
        return None
    products = [ref for ref in view.arithmetic if view.name(ref).endswith("mm")]
    ranks = sorted({seen.site.rank for seen in formula.placed.wholes[0].seen})
    origin, crossing = view.origin([view.last(products or view.arithmetic)]), formula.crossing
    message = messages.MISSING_SUM_BACKWARD if crossing.backward else messages.MISSING_SUM
    bias = formula.times != 1 and formula.bias.name
    return message.at(origin, run=view.run, what=crossing.what, ranks=ranks, bias=bias)


def _bias(view: View, formula: _Formula) -> Outcome | None:
    if not formula.bias.name or formula.factor != 1 or formula.times == 1:
        return None
    run, holders = view.run, set(formula.bias.refs)
    for ref in view.ordered(view.suspects):
        if programs.is_copy(run.node(ref)) and not holders.isdisjoint(run.inputs(ref)):
            holders.add(ref)
    origin = view.origin(ref for ref in view.arithmetic if not holders.isdisjoint(run.inputs(ref)))
    return messages.BIAS_ON_EVERY_RANK.at(origin, run=run, formula=formula)


def _scaled(view: View, formula: _Formula) -> Outcome | None:
    if formula.factor == 1 or not view.sums:
        return None
    origin, bias = Origin.at(view.run, view.last(view.sums)), formula.times == 1 and formula.bias.name
    message = messages.SUMMED_TWICE if formula.factor > 1 else messages.AVERAGED_SUM
    return message.at(origin, run=view.run, formula=formula, bias=bias)


def _copies_summed(view: View) -> Outcome | None:
    """A sum whose terms are all one value. The other run lacks its result, and no division undoes it."""
    run, other = view.run, view.other
    for ref in [ref for ref in view.sums if ref in view.fork.unconfirmed[view.index]][:1]:
        total, terms = _mark(view, ref), [_mark(view, read) for read in view.run.joint_of[ref].reads]
        n = len(terms)
        if n < 2 or not total or not all(math.isclose(term * n, total, rel_tol=SAME_MARK) for term in terms):
            continue
        later = view.run.descendants([ref]) & view.suspects
        undone = any(dict(run.node(each).arguments).get("other") in (n, 1 / n) for each in later)
        twins = (math.isclose(_mark(other, each), total, rel_tol=SAME_MARK) for each in other.suspects)
        if not undone and not any(twins):
            return messages.COPIES_SUMMED.at(Origin.at(run, ref), run=run, ranks=n)
    return None


def _mark(view: View, ref: Ref) -> float:
    op = view.run.ops.get(ref)
    return (op.mark.shadow if op else None) or 0.0

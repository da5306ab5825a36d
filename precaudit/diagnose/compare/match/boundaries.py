"""Comparing what crossed each module's boundary, forward and backward, to see where two runs part.

A boundary is lined up as its call was: by rows, by tokens, or by placing its pieces. It locates a difference,
and never decides the verdict.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from precaudit.diagnose.compare.match import fits, gaps, padding, positions
from precaudit.diagnose.compare.match.alignment import Alignment, Match, Part, Places, bag_of
from precaudit.diagnose.compare.match.fits import Fit, Placed, Whole
from precaudit.diagnose.compare.match.pieces import Pieces
from precaudit.diagnose.compare.match.runs import Run
from precaudit.diagnose.compare.match.start import Start
from precaudit.records.comparison import BoundaryGap
from precaudit.records.ops import Phase
from precaudit.records.values import Array, Kind, Observation

_KINDS = Kind.BOUNDARY, Kind.BOUNDARY_GRADIENT
_FLOOR = 1e-12
"""Wider than a result's: two projections of a row say less about its norm than a whole sketch does."""


@dataclass(frozen=True, eq=False)
class BoundaryDiff:
    name: str
    match: Match
    a: list[Observation]
    b: list[Observation]
    rows: tuple[Array, Array]
    """The shadows' rows, lined up. Of pieces, their waves or norms."""
    error: float
    same_bits: bool
    """As far as was seen. Single positions keep nothing of the real values."""
    padded: bool = False
    """The shadows disagree, and `rows` leaves out the padded positions."""
    ordered: bool = True
    """Otherwise `rows` are norms, which say nothing of where each element lies."""
    misfit: bool = False
    """It agrees only in another order, or as a sum that the ranks do not go on to take."""
    turn: int = 0
    """A module may be called several times in one call of the model."""
    options: tuple[Fit, ...] = ()
    """The placements that give both runs' pieces one shape, the one that was taken first."""

    @property
    def what(self) -> str:
        return f"the gradient at {self.name}" if self.backward else self.name

    @property
    def backward(self) -> bool:
        return self.a[0].kind is Kind.BOUNDARY_GRADIENT

    @property
    def tolerance(self) -> float:
        return 2 * gaps.amplified_relative(self.error) + _FLOOR  # `error` is the larger of two

    def gap(self, scale: float = 1.0) -> float:
        """Between the shadows, when b's gradients are `scale` times a's by design."""
        x, y = self.rows[0] * (scale if self.backward else 1), self.rows[1]
        size = max(gaps.norm(x), gaps.norm(y))
        return gaps.norm(x - y) / size if size else 0.0

    def agrees(self, scale: float = 1.0) -> bool:
        return self.gap(scale) <= self.tolerance

    def record(self, scale: float) -> BoundaryGap:
        phase = Phase.BACKWARD if self.backward else Phase.FORWARD
        return BoundaryGap(
            self.name, self.b[0].site.module, phase, self.gap(scale), self.error, self.agrees(scale)
        )


def diffs(
    a: Run, b: Run, alignment: Alignment, kinds: tuple[Kind, ...] = _KINDS, *, masked: bool = True
) -> list[BoundaryDiff]:
    """In b's order of execution. If `masked`, what differs only at padded positions agrees."""
    if alignment.by_piece:
        # Where the results agree, a boundary that does not is most likely in a layout that was not tried.
        scale = entry_scale(alignment) or 1.0
        return [diff for diff in _by_piece(alignment, kinds, scale) if diff.agrees(scale)]
    found = []
    for match in alignment.matches:
        whole = [diff for kind in kinds for diff in _whole(a, b, match, kind)]
        at = padding.unpadded(match) if masked else None
        found += [_unpadded(diff, at) for diff in whole] if at else whole
    for match in alignment.by_token if Kind.BOUNDARY in kinds else ():
        found += _by_token(a, b, match)
    return sorted(found, key=lambda diff: (diff.backward, diff.b[0].node or 0))


def searched(start: Start, alignment: Alignment, scale: float, *, masked: bool) -> list[BoundaryDiff]:
    """For runs that differ: also the boundaries that can only locate a difference, and never rule one out.

    `scale` is how much larger b's gradients are by design, which placing their pieces needs.
    """
    if alignment.by_piece:
        return _with_misplaced(_by_piece(alignment, _KINDS, scale), start, scale)
    found = diffs(*start.runs, alignment, masked=masked)
    return [*found, *unmatched_diffs(alignment), *_regrouped(alignment, start)]


def _whole(a: Run, b: Run, match: Match, kind: Kind) -> Iterator[BoundaryDiff]:
    for name, ours, theirs in match.observations(kind):
        if _line_up(match, ours, theirs):
            real, shadow = zip(_rows(ours, match.order_a), _rows(theirs, match.order_b), strict=True)
            same = ours[0].value.dtype == theirs[0].value.dtype and np.array_equal(*real)
            yield BoundaryDiff(name, match, ours, theirs, shadow, _error(a, ours, b, theirs), same)


def _unpadded(diff: BoundaryDiff, at: tuple[Places, Places]) -> BoundaryDiff:
    by_token = not diff.backward and not diff.agrees() and diff.a[0].value.shape[1:2] == (at[0].length,)
    rows = positions.of_boundaries((diff.a, diff.b), at) if by_token else None
    return replace(diff, rows=rows, padded=True) if rows else diff


def _by_token(a: Run, b: Run, match: Match) -> list[BoundaryDiff]:
    assert match.at is not None
    found = []
    for name, ours, theirs in match.observations(Kind.BOUNDARY):
        if rows := positions.of_boundaries((ours, theirs), match.at):
            found.append(BoundaryDiff(name, match, ours, theirs, rows, _error(a, ours, b, theirs), True))
    if np.array_equal(match.a[0].past + match.at[0].columns, match.b[0].past + match.at[1].columns):
        return found
    # Rotary embeddings differ under other padding, and attention heals that.
    last = max((diff.b[0].node or 0 for diff in found if diff.agrees()), default=0)
    return [diff for diff in found if diff.agrees() or (diff.b[0].node or 0) > last]


def first_apart(a: Run, b: Run, alignment: Alignment) -> BoundaryDiff | None:
    """The first value of the forward pass whose shadows clearly differ."""
    forward = diffs(a, b, alignment, (Kind.BOUNDARY,))
    apart = (diff for diff in forward if diff.gap() > gaps.UNCLEAR * diff.tolerance)
    return next((diff for diff in apart if not _are_unlike_outputs(diff)), None)


def _are_unlike_outputs(diff: BoundaryDiff) -> bool:
    """A model's own boundary is the first tensor that it returns, which a port need not have put first."""
    ours, theirs = (list(parts[0].seen[Kind.OUTPUT]) for parts in (diff.match.a, diff.match.b))
    return diff.name == "<out>" and ours != theirs


def unmatched_diffs(alignment: Alignment) -> list[BoundaryDiff]:
    """For calls that cut the same elements in a way that their rows do not show."""
    ours, theirs = alignment.left
    if not ours or not theirs or bag_of(ours) != bag_of(theirs):
        return []
    return _crossings(Match(ours, theirs, in_pieces=True), alignment, Kind.BOUNDARY, 1.0)


def _regrouped(alignment: Alignment, start: Start) -> Iterator[BoundaryDiff]:
    """The outputs of modules whose weights are fused or permuted, by their norms."""
    for match in alignment.matches:
        a, b, outputs = match.a[0].run, match.b[0].run, (_outputs(match.a), _outputs(match.b))
        for owners in start.regrouped:
            x, y = (
                [seen for module in side for seen in by[module]]
                for side, by in zip(owners, outputs, strict=True)
            )
            if x and sum(seen.value.numel for seen in x) == sum(seen.value.numel for seen in y):
                p, q = (np.array([math.hypot(*(s.value.length or 0 for s in side))]) for side in (x, y))
                yield BoundaryDiff(y[0].name, match, x, y, (p, q), _error(a, x, b, y), False, ordered=False)


def _outputs(parts: list[Part]) -> dict[str, list[Observation]]:
    found = defaultdict(list)
    for part in parts:
        for seen in chain(*part.seen[Kind.BOUNDARY].values()):
            if seen.name.endswith("<out>"):
                found[seen.site.module].append(seen)
    return found


def _error(a: Run, ours: list[Observation], b: Run, theirs: list[Observation]) -> float:
    return max([*map(a.error, a.refs(ours)), *map(b.error, b.refs(theirs))], default=0.0)


def _line_up(match: Match, ours: list[Observation], theirs: list[Observation]) -> bool:
    values = [seen.value for seen in (*ours, *theirs)]
    if any(value.sharded for value in values):
        return False
    rows = [len(value.shadow_rows) for value in values if value.shadow_rows is not None]
    if not match.by_rows:
        return gaps.comparable(*values) and rows[0] == rows[1]
    parts = [part.rows for part in (*match.a, *match.b)]
    return (
        rows == parts and len({(v.shape[1:], v.numel // n) for v, n in zip(values, rows, strict=True)}) == 1
    )


def _rows(side: list[Observation], order: np.ndarray | None) -> tuple[Array, Array]:
    real = np.concatenate([seen.value.real_rows for seen in side])
    shadow = np.concatenate([seen.value.shadow_rows for seen in side])
    return (real, shadow) if order is None else (real[order], shadow[order])


def top_gradient(found: list[BoundaryDiff]) -> BoundaryDiff | None:
    """The first gradient that enters the model: it shows how the loss weighs the rows."""
    return next((diff for diff in found if diff.backward), None)


def uniform_scale(diff: BoundaryDiff) -> float | None:
    """The one factor between the two runs' gradients here, if there is one."""
    scale = gaps.factor(*diff.rows)
    return scale if math.isfinite(scale) and scale and diff.agrees(scale) else None


def entry_scale(alignment: Alignment) -> float | None:
    """The same for a divided model, whose gradients cannot be placed until that factor is known."""
    shared = []
    for match in alignment.by_piece:
        for name, ours, theirs in match.pieces(Kind.BOUNDARY_GRADIENT):
            if ours.refs:
                depth = min(map(ours.run.order, ours.refs))[0]
                shared.append((depth, _Boundary(name, match, alignment, ours, theirs)))
    # Several boundaries get that gradient, and a stage's own is none of the whole model's.
    first = min((depth for depth, _ in shared), default=0)
    for boundary in (boundary for depth, boundary in shared if depth == first):
        for fit in fits.fits(*boundary.sides, fits.by_size):
            x, y = fit.pairs[0]
            factor = y.length / x.length if x.length else math.nan
            found = boundary.diff(factor) if fit.clean and 0 < factor < math.inf else None
            if found and found.agrees(factor):
                return factor
    return None


def _by_piece(alignment: Alignment, kinds: tuple[Kind, ...], scale: float) -> list[BoundaryDiff]:
    """Forward before backward, and each after all that it was computed from."""
    found = []
    for kind in kinds:
        key = kind, scale if kind is Kind.BOUNDARY_GRADIENT else 1.0
        if key not in alignment.crossings:
            alignment.crossings[key] = []
            for match in alignment.by_piece:
                alignment.crossings[key] += _crossings(match, alignment, *key)
        found += alignment.crossings[key]
    return found


def _crossings(match: Match, alignment: Alignment, kind: Kind, scale: float) -> list[BoundaryDiff]:
    found, turns = [], Counter[str]()
    for name, ours, theirs in match.pieces(kind):
        if diff := _Boundary(name, match, alignment, ours, theirs).diff(scale):
            found.append(
                (min(map(theirs.run.order, theirs.refs), default=()), replace(diff, turn=turns[name]))
            )
        turns[name] += 1
    return [diff for _, diff in sorted(found, key=lambda item: item[0])]


def _with_misplaced(found: list[BoundaryDiff], start: Start, scale: float) -> list[BoundaryDiff]:
    """A module that gets its values in order, and has its weights in order, should return them so."""
    in_order = {
        (diff.name, diff.match, diff.turn, diff.backward)
        for diff in found
        if diff.ordered and not diff.misfit and diff.agrees(scale)
    }
    shuffled = [name for name, tensor in start.tensors.items() if not tensor.ordered]
    marked = []
    for diff in found:
        if not diff.ordered and diff.options and diff.agrees(scale):
            inside = diff.name.removesuffix(diff.name.rpartition(".")[2])
            given = inside + ("<out>" if diff.backward else "<in>"), diff.match, diff.turn, diff.backward
            if given in in_order and not any(name.startswith(inside) for name in shuffled):
                diff = replace(diff, misfit=True)
        marked.append(diff)
    return marked


class _Boundary:
    """The pieces that the ranks and calls of both runs have of one value."""

    def __init__(self, name: str, match: Match, alignment: Alignment, ours: Pieces, theirs: Pieces) -> None:
        self.name, self.match, self.alignment, self.sides = name, match, alignment, (ours, theirs)
        self.error = _error(ours.run, ours.seen, theirs.run, theirs.seen)

    def diff(self, scale: float) -> BoundaryDiff | None:
        """Under the first placement that agrees, or by norms that do, or else under the nearest."""
        by_shape = fits.fits(*self.sides, fits.by_shape)
        options = tuple(fit for fit in by_shape if not (fit.a.adds_copies or fit.b.adds_copies))
        for fit in options:
            if found := _agreeing(fit, self._by_waves(fit), scale):
                unsummed = not (self._is_summed_later(fit.a, 0) and self._is_summed_later(fit.b, 1))
                return replace(found, misfit=unsummed, same_bits=not fit.summed, options=(fit, *options))
        by_size = [fit for fit in fits.fits(*self.sides, fits.by_size) if fit.clean]
        for fit in by_size:
            if found := _agreeing(fit, self._by_norms(fit), scale):
                return replace(found, options=options)
        measured = [(fit, list(self._by_waves(fit))) for fit in options if not fit.summed]
        measured = measured or [(fit, list(self._by_norms(fit))) for fit in by_size]
        worst = [(fit, max(copies, key=lambda diff: diff.gap(scale))) for fit, copies in measured if copies]
        if not worst:
            return None
        fit, found = min(worst, key=lambda item: (not item[0].clean, item[1].gap(scale)))
        return replace(found, options=(fit, *options))

    def _is_summed_later(self, placed: Placed, index: int) -> bool:
        """What ranks with other data have in common gets a part of its gradient on each."""
        if placed.awaits_sum:
            return True
        backward = placed.pieces.seen[0].kind is Kind.BOUNDARY_GRADIENT
        return backward and (self.alignment.dividing[index] or set()).issuperset(placed.summed)

    def _by_waves(self, fit: Fit) -> Iterator[BoundaryDiff]:
        for x, y in fit.pairs:
            if x.waves and y.waves:
                yield self._between(x, y, (x.waves.true, y.waves.true), ordered=True)

    def _by_norms(self, fit: Fit) -> Iterator[BoundaryDiff]:
        for x, y in fit.pairs:
            if x.pieces[0].value.mass is not None and y.pieces[0].value.mass is not None:
                yield self._between(x, y, (x.norms, y.norms), ordered=False)

    def _between(self, x: Whole, y: Whole, rows: tuple[Array, Array], *, ordered: bool) -> BoundaryDiff:
        return BoundaryDiff(self.name, self.match, x.seen, y.seen, rows, self.error, True, ordered=ordered)


def _agreeing(fit: Fit, copies: Iterator[BoundaryDiff], scale: float) -> BoundaryDiff | None:
    """One that stands for every replica, if all agree."""
    last = None
    for last in copies:
        if not last.agrees(scale):
            return None
    return last and replace(last, a=fit.a.pieces.seen, b=fit.b.pieces.seen)

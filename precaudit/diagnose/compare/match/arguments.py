"""Whether the models of two layouts were given the same data."""

from collections.abc import Iterator

import numpy as np

from precaudit.diagnose.compare.match import fits
from precaudit.diagnose.compare.match.alignment import Argument, Match, row_classes, shared_rows
from precaudit.diagnose.compare.match.fits import Whole
from precaudit.diagnose.compare.match.gaps import Relation
from precaudit.diagnose.compare.match.pieces import Pieces
from precaudit.diagnose.compare.outcome import listed
from precaudit.records.values import Kind


def compared(match: Match) -> list[Argument]:
    return [_argument(*found) for found in match.pieces(Kind.INPUT)]


def described(arguments: list[Argument]) -> Iterator[str]:
    """How the runs cut the first one, in words."""
    if not arguments or arguments[0].fit is None:
        return
    name, _, relation, fit = arguments[0]
    for label, placed in zip("ab", fit or (), strict=True):
        dims = placed.placement.dims
        if dims and relation is Relation.SAME:
            yield f"Run {label} reads {name} in pieces along dim {listed(dims)}."
        elif dims:
            yield f"Run {label} reads the elements of {name} in an order that is not known."


def _argument(name: str, ours: Pieces, theirs: Pieces) -> Argument:
    options = [fit for fit in fits.fits(ours, theirs, fits.by_shape) if not fit.summed]
    for fit in options:
        if fit.agrees(fits.in_order) or all(_have_the_same_rows(x, y) for x, y in fit.pairs):
            return Argument(name, (ours, theirs), Relation.SAME, fit)
    same_elements = False
    for fit in fits.fits(ours, theirs, fits.by_size):
        if not fit.summed and all(x.bag == y.bag for x, y in fit.pairs):
            same_elements = True
            if all(_may_be_dealt_otherwise(x, y) for x, y in fit.pairs):
                return Argument(name, (ours, theirs), Relation.REARRANGED, fit)
    x, y = ours.all[0].value, theirs.all[0].value
    relation = Relation.NEAR if x.fits != y.fits and "float" in x.dtype else Relation.DIFFERENT
    return Argument(name, (ours, theirs), relation if options and not same_elements else None)


def _have_the_same_rows(x: Whole, y: Whole) -> bool:
    """Of labels and of very small pieces, only the digests of the rows are left."""
    rows = _rows(x, y)
    return rows is not None and np.array_equal(*rows)


def _may_be_dealt_otherwise(x: Whole, y: Whole) -> bool:
    """Rows that are whole in both runs must be the same rows. Of cut ones only the elements are known."""
    rows = _rows(x, y)
    return rows is None or shared_rows(*rows)[0] == len(rows[0])


def _rows(x: Whole, y: Whole) -> tuple[np.ndarray, np.ndarray] | None:
    """A number for each row, which equal rows share. None unless the rows are whole in both runs."""
    values = [piece.value for piece in (*x.pieces, *y.pieces)]
    if len({value.shape[1:] for value in values}) > 1 or any(value.shadow_rows is None for value in values):
        return None
    classes, ours = row_classes(values), sum(piece.value.shape[0] for piece in x.pieces)
    return classes[:ours], classes[ours:]

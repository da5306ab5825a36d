"""Finding the parameters and buffers that one run keeps fused, split or transposed, by their content."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np

from precaudit.diagnose.compare.match import gaps
from precaudit.diagnose.compare.match.pieces import Pieces
from precaudit.numerics.formats import FP32
from precaudit.records.values import WHOLE, Observation, Value

Named = dict[str, list[Observation]]
Content = tuple[int, int]
"""A number of elements, and their hash in any order."""

_NEIGHBOURS, _MOST_PIECES = 8, 4
"""Tensors that get fused belong to one layer, so they are registered near each other: q, k and v
with their biases lie within six places. A wider search only costs time, since a hash confirms each find."""


class Group(NamedTuple):
    """Tensors of a and of b that hold the same numbers, but fused, split, transposed or permuted."""

    a: tuple[str, ...]
    b: tuple[str, ...]


def is_recomputed(x: Value, y: Value) -> bool:
    """Whether two small fp32 tensors differ, but only in their last bits, as two formulas' results do."""
    if x.shadow is None or y.shadow is None or not gaps.comparable(x, y) or x.numel > WHOLE:
        return False
    # A power and a division in each formula make up to four roundings between them.
    close = np.allclose(x.shadow, y.shadow, rtol=4 * FP32.eps, atol=0)
    return close and not np.array_equal(x.shadow, y.shadow) and "float32" in set(x.fits) & set(y.fits)


def has_copy(tensor: list[Observation], others: Named) -> bool:
    """One model may keep a buffer once, and another in each layer."""
    value = tensor[0].value
    for other in others.values():
        if gaps.comparable(value, other[0].value):
            same_bag = value.bag == other[0].value.bag is not None and not value.sharded
            if same_bag or value.digest == other[0].value.digest or is_recomputed(value, other[0].value):
                return True
    return False


def _content(pieces: Pieces) -> Content | None:
    """None for a file that is too old to have the hash, and for ranks whose copies differ."""
    bags = {piece.value.bag for piece in pieces.all}
    bag = bags.pop()
    return None if bag is None or bags else (pieces.all[0].value.numel, bag % 2**64)


def groups(ours: dict[str, Pieces], theirs: dict[str, Pieces]) -> list[Group]:
    """Among tensors without a match."""
    left = [_contents(ours), _contents(theirs)]
    found = [Group(pieces, (whole,)) for pieces, whole in _fused(left[0], left[1])]
    found += [Group((whole,), pieces) for pieces, whole in _fused(left[1], left[0])]
    # What remains can only be matched all at once, such as biases that are all zero.
    x, y = (
        tuple(name for name in side if not named[name].seen[0].buffer)
        for side, named in zip(left, (ours, theirs), strict=True)
    )
    if x and y and _joined(left[0], x) == _joined(left[1], y):
        found.append(Group(x, y))
    return found


def _contents(named: dict[str, Pieces]) -> dict[str, Content]:
    return {name: found for name, pieces in named.items() if (found := _content(pieces))}


def _fused(pieces: dict[str, Content], wholes: dict[str, Content]) -> list[tuple[tuple[str, ...], str]]:
    """The wholes that some of the pieces add up to. Both are taken out of their dicts."""
    repeats = Counter(pieces.values())
    names = [name for name, held in pieces.items() if repeats[held] == 1 and held[1]]
    wanted = {held: name for name, held in wholes.items()}
    found = []
    for chosen in _candidates(names) if wanted else ():
        if all(name in pieces for name in chosen) and (whole := wanted.pop(_joined(pieces, chosen), None)):
            found.append((chosen, whole))
            del wholes[whole]
            for name in chosen:
                del pieces[name]
    return found


def _candidates(names: list[str]) -> Iterator[tuple[str, ...]]:
    """A few neighbours, or a few whole families whose names differ in a number, as those of experts do."""
    families = defaultdict(list)
    for name in names:
        families[re.sub(r"\d+(?=\D*$)", "", name)].append(name)
    for units in ([[name] for name in names], list(families.values())):
        for index, first in enumerate(units):
            for count in range(_MOST_PIECES):
                for others in combinations(units[index + 1 : index + _NEIGHBOURS], count):
                    yield tuple(name for unit in (first, *others) for name in unit)


def _joined(contents: dict[str, Content], names: tuple[str, ...]) -> Content:
    return sum(contents[name][0] for name in names), sum(contents[name][1] for name in names) % 2**64

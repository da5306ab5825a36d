"""Finding one run's parameters and buffers among the other's by their content, whatever they are called."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np

from precaudit.diagnose.compare.match import gaps
from precaudit.diagnose.compare.match.pieces import Pieces
from precaudit.diagnose.compare.match.runs import Run
from precaudit.numerics.formats import FP32
from precaudit.records.values import WHOLE, Kind, Observation, Value

Named = dict[str, list[Observation]]
Content = tuple[int, int]
"""A number of elements, and their hash in any order."""

_NEIGHBOURS, _MOST_PIECES = 8, 4
"""Tensors that get fused belong to one layer, so they are registered near each other."""


class Group(NamedTuple):
    """Tensors of a and of b that hold the same numbers, but fused, split, transposed or permuted."""

    a: tuple[str, ...]
    b: tuple[str, ...]


def new_names(a: Run, b: Run) -> dict[str, str]:
    """For each tensor of b that a has under another name, that name."""
    ours, theirs = a.seen(Kind.START), b.seen(Kind.START)
    known, unknown = _unsettled(ours, theirs), _unsettled(theirs, ours)
    names: dict[str, str] = {}
    for key, olds in unknown.items():
        for old, new in _paired(b, olds, a, known.get(key, [])):
            if not _is_recomputed(ours[new][0].value, theirs[old][0].value):
                names[old] = new
    taken = set(names.values())
    return names | {name: f"{name} (of b)" for name in theirs if name in taken and name not in names}


def _unsettled(named: Named, other: Named) -> dict[object, list[str]]:
    """The tensors that their name does not match, by a key that a rounded copy shares."""
    found: dict[object, list[str]] = defaultdict(list)
    same_names = named.keys() == other.keys()
    for name, observations in named.items():
        value = observations[0].value
        namesake = other[name][0].value if name in other else None
        if namesake and gaps.comparable(value, namesake) and (same_names or value.digest == namesake.digest):
            continue
        shape = tuple(size for size in value.shape if size != 1)
        found[shape, dict(value.rounded).get("bfloat16", value.digest)].append(name)
    return found


def _paired(b: Run, olds: list[str], a: Run, news: list[str]) -> Iterator[tuple[str, str]]:
    """Tensors that start alike, such as norm weights, differ in their gradients and in when they are read."""
    if len(olds) != len(news):
        olds, news = _read(b, olds), _read(a, news)
    if len(olds) != len(news):
        return
    if len(olds) > 1:
        olds, news = _by_first_read(b, olds), _by_first_read(a, news)
        ours, theirs = a.seen(Kind.GRADIENT), b.seen(Kind.GRADIENT)
        for old in [name for name in olds if name in theirs]:
            for new in (name for name in news if name in ours):
                if gaps.between(gaps.replicas(ours[new])[0], gaps.replicas(theirs[old])[0]).agrees:
                    yield old, new
                    olds.remove(old)
                    news.remove(new)
                    break
    yield from zip(olds, news, strict=True)


def _read(run: Run, names: list[str]) -> list[str]:
    return [name for name in names if _first_read(run, name) < math.inf]


def _by_first_read(run: Run, names: list[str]) -> list[str]:
    return sorted(names, key=lambda name: _first_read(run, name))


def _first_read(run: Run, name: str) -> float:
    refs = run.refs(run.state(Kind.START, name, 0))
    return min((run.first_readers.get(ref, math.inf) for ref in refs), default=math.inf)


def _is_recomputed(x: Value, y: Value) -> bool:
    """Whether two small fp32 tensors differ, but only in their last bits, as two formulas' results do."""
    if x.shadow is None or y.shadow is None or not gaps.comparable(x, y) or x.numel > WHOLE:
        return False
    close = np.allclose(x.shadow, y.shadow, rtol=4 * FP32.eps, atol=0)
    return close and not np.array_equal(x.shadow, y.shadow) and "float32" in set(x.fits) & set(y.fits)


def has_copy(tensor: list[Observation], others: Named) -> bool:
    """One model may keep a buffer once, and another in each layer."""
    value = tensor[0].value
    for other in others.values():
        if gaps.comparable(value, other[0].value):
            same_bag = value.bag == other[0].value.bag is not None and not value.sharded
            if same_bag or value.digest == other[0].value.digest or _is_recomputed(value, other[0].value):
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

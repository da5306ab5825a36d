"""Matching the model calls of one step in two runs, however the batch was split, shuffled or repeated."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from precaudit.diagnose.compare.match import gaps, names
from precaudit.diagnose.compare.match.fits import Fit
from precaudit.diagnose.compare.match.gaps import Relation
from precaudit.diagnose.compare.match.pieces import Pieces, paired_ranks
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.numerics import digests
from precaudit.records.values import Kind, Observation, Value

_MATCHING = (Relation.SAME, Relation.ROUNDED, Relation.NEAR)


@dataclass(eq=False)
class Part:
    """One call of a model on one rank: a whole batch, or a micro-batch."""

    run: Run
    rank: int
    call: int
    module: str = ""
    seen: dict[Kind, dict[str, list[Observation]]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(list))
    )
    data: list[Observation] = field(default_factory=list)
    """The arguments that do not depend on the model's own state."""
    past: int = 0
    """In cached decoding, the number of positions that earlier calls have read."""
    cache_readers: list[Ref] = field(default_factory=list)
    kept: np.ndarray | None = None
    """If it was lined up by its tokens: which positions are no padding."""
    sampled: np.ndarray | None = None
    """If it trains on what the other run has sampled: that run's digest of each token."""

    @property
    def arguments(self) -> list[Observation]:
        return [seen for found in self.seen[Kind.INPUT].values() for seen in found]

    @property
    def rows(self) -> int:
        return next((seen.value.shape[0] for seen in self.arguments if seen.value.shape), 0)


@dataclass(frozen=True)
class Places:
    """Some positions of a call whose rows have this `length`."""

    rows: np.ndarray
    columns: np.ndarray
    length: int
    last: np.ndarray | None = None
    """Which of them are the last token of their row."""
    packed: np.ndarray | None = None
    """Which of them come after another document in their row."""

    def among(self, chosen: np.ndarray) -> "Places":
        return Places(self.rows[chosen], self.columns[chosen], self.length)


@dataclass(frozen=True, eq=False)
class Match:
    """Calls that saw the same rows. With an order, a's row `order_a[i]` is b's row `order_b[i]`."""

    a: list[Part]
    b: list[Part]
    order_a: np.ndarray | None = None
    order_b: np.ndarray | None = None
    at: tuple[Places, Places] | None = None
    """For calls that share only some tokens: where those are in a, and in b."""
    in_pieces: bool = False
    """The calls of a divided model. Each may have any piece of a value, or none."""

    @property
    def by_rows(self) -> bool:
        return self.order_a is not None

    @property
    def shuffled(self) -> bool:
        return self.by_rows and not np.array_equal(self.order_a, self.order_b)  # type: ignore[arg-type]

    def first(self, kind: Kind, index: int) -> dict[str, list[Observation]]:
        """By name, what the first call of run a (0) or b (1) has. Of pieces, the first call that has it."""
        parts = (self.a, self.b)[index]
        found: dict[str, list[Observation]] = {}
        for part in parts if self.in_pieces else parts[:1]:
            found |= {name: seen for name, seen in part.seen[kind].items() if name not in found}
        return found

    def names(self, kind: Kind) -> list[tuple[str, str]]:
        ours, theirs = self.first(kind, 0), self.first(kind, 1)
        if kind in (Kind.INPUT, Kind.OUTPUT):
            return names.paired(ours, theirs)
        return [(name, name) for name in ours if name in theirs]

    def observations(self, kind: Kind) -> Iterator[tuple[str, list[Observation], list[Observation]]]:
        """The values that both runs have under one name, with one entry for each call."""
        for name_a, name_b in self.names(kind):
            ours = [part.seen[kind].get(name_a, []) for part in self.a]
            theirs = [part.seen[kind].get(name_b, []) for part in self.b]
            if not self.in_pieces and len({len(found) for found in (*ours, *theirs)}) > 1:
                continue
            # A module may be called several times in one call of the model.
            for turn in range(min(max(map(len, ours)), max(map(len, theirs)))):
                x, y = ([found[turn] for found in side if turn < len(found)] for side in (ours, theirs))
                yield name_a, x, y

    def pieces(self, kind: Kind) -> Iterator[tuple[str, Pieces, Pieces]]:
        for name, ours, theirs in self.observations(kind):
            yield name, Pieces.of(self.a[0].run, ours), Pieces.of(self.b[0].run, theirs)


class Argument(NamedTuple):
    """Of calls that were lined up by their pieces."""

    name: str
    pieces: tuple[Pieces, Pieces]
    relation: Relation | None
    """None if the runs' pieces cannot be put together to the same shape."""
    fit: Fit | None = None


@dataclass
class Alignment:
    matches: list[Match] = field(default_factory=list)
    left: tuple[list[Part], list[Part]] = field(default_factory=lambda: ([], []))
    """The calls of a and of b that have no counterpart."""
    parts: tuple[list[Part], list[Part]] = field(default_factory=lambda: ([], []))
    by_token: list[Match] = field(default_factory=list)
    """Calls that share only some tokens, as a cached one does with a full pass."""
    partly: tuple[list[Part], list[Part]] = field(default_factory=lambda: ([], []))
    """Those of them that also read tokens in a context that the other run lacks."""
    by_piece: list[Match] = field(default_factory=list)
    """Where a run divides the model, these take the place of the other matches."""
    arguments: list[Argument] = field(default_factory=list)
    crossings: dict[tuple[Kind, float], list] = field(default_factory=dict)
    """The boundaries of `by_piece` by their kind and scale, which are slow to place."""

    @cached_property
    def dividing(self) -> tuple[set[int] | None, set[int] | None]:
        """For each run, the axes along which its calls get different data. None if they get none."""
        return _dividing(self.parts[0], bool(self.by_piece)), _dividing(self.parts[1], bool(self.by_piece))

    @property
    def counts(self) -> tuple[int, int]:
        return len(self.parts[0]), len(self.parts[1])

    @property
    def split(self) -> bool:
        """Whether the runs divided the batch differently."""
        return any(sorted(p.rows for p in m.a) != sorted(p.rows for p in m.b) for m in self.matches)

    @property
    def regrouped(self) -> bool:
        return any(match.by_rows for match in self.matches)


def _dividing(parts: list[Part], staged: bool) -> set[int] | None:
    named = defaultdict(list)
    for part in parts:
        for seen in part.data if staged else part.arguments:  # stages hand other values to each other
            named[seen.name].append(seen)
    if not named:
        return None
    return {axis for seen in named.values() for axis in Pieces.of(parts[0].run, seen).varying}


def count_of(parts: list[Part]) -> int:
    """How often one rank calls one model."""
    return max(Counter((part.rank, part.module) for part in parts).values(), default=0)


def align(found: Alignment) -> None:
    """Matches the calls of whole models by their rows."""
    ours, theirs = found.parts
    for module in dict.fromkeys(part.module for part in (*ours, *theirs)):
        found.matches += _match_calls(
            *([part for part in parts if part.module == module] for parts in (ours, theirs))
        )
    used = _used(found.matches)
    found.left = [part for part in ours if part not in used], [part for part in theirs if part not in used]


def parts_of(run: Run, step: int) -> list[Part]:
    parts: dict[tuple[int, int], Part] = {}
    for kind in (Kind.INPUT, Kind.OUTPUT, Kind.BOUNDARY, Kind.BOUNDARY_GRADIENT):
        for name, observations in run.seen(kind, step).items():
            for seen in observations:
                key = seen.site.rank, seen.call
                if key not in parts:
                    if kind not in (Kind.INPUT, Kind.OUTPUT):
                        continue
                    parts[key] = Part(run, *key, seen.site.module)
                parts[key].seen[kind][name].append(seen)
                if kind is Kind.INPUT and run.derived.isdisjoint(run.refs([seen])):
                    parts[key].data.append(seen)
    return [parts[key] for key in sorted(parts)]


def _match_calls(a: list[Part], b: list[Part]) -> list[Match]:
    """All calls together, or else those that train and then those that evaluate, or else what matches."""
    if every := _match_all(a, b):
        return every
    if training := _match_all(_trained(a), _trained(b)):
        used = _used(training)
        ours, theirs = ([part for part in parts if part not in used] for parts in (a, b))
        return training + (_match_all(ours, theirs) or _match(ours, theirs))
    return _match(a, b)


def _match_all(a: list[Part], b: list[Part]) -> list[Match]:
    """Matches that leave no call over. The ranks of a run may share the rows out, or each read them all."""
    ours, theirs = _by_rank(a), _by_rank(b)
    groupings = [[(a, b)]]
    if a and b and len(ours) + len(theirs) > 2:
        groupings += [[(a, y) for y in theirs], [(x, b) for x in ours], paired_ranks(ours, theirs)]
    for grouping in groupings:
        found = []
        for x, y in grouping:
            matches = _match(x, y)
            if _used(matches) != {*x, *y}:
                break
            found += matches
        else:
            return found
    return []


def _by_rank(parts: list[Part]) -> list[list[Part]]:
    return [list(calls) for _, calls in groupby(parts, key=lambda part: part.rank)]


def _match(a: list[Part], b: list[Part]) -> list[Match]:
    if not a or not b:
        return []
    pairs = [Match([x], [y]) for x, y in zip(a, b, strict=False)]
    agreeing = [pair for pair in pairs if _same_call(pair)]
    if len(a) == len(b) == len(agreeing):
        return pairs
    # A validation pass or a repeated forward in one run must not hide that the training rows match.
    choices: tuple[Callable[[list[Part]], list[Part]], ...] = (list, _trained, _distinct)
    for choose in choices:
        ours, theirs = choose(a), choose(b)
        if len(ours) == len(theirs) == 1 and _same_call(pair := Match(ours, theirs)):
            return [pair]
        if ours and theirs and (match := _by_rows(ours, theirs)):
            return [match]
    return agreeing


def _used(matches: list[Match]) -> set[Part]:
    return {part for match in matches for part in (*match.a, *match.b)}


def _trained(parts: list[Part]) -> list[Part]:
    return [part for part in parts if part.seen[Kind.BOUNDARY_GRADIENT]]


def _distinct(parts: list[Part]) -> list[Part]:
    return list(
        {(p.rank, tuple(seen.value.digest for seen in p.arguments)): p for p in reversed(parts)}.values()
    )[::-1]


def _same_call(pair: Match) -> bool:
    arguments = list(pair.observations(Kind.INPUT))
    if not arguments:
        return not pair.a[0].arguments and not pair.b[0].arguments
    return all(
        gaps.comparable(x.value, y.value)
        and (x not in pair.a[0].data or gaps.relation([x], [y]) in _MATCHING)
        for _, (x,), (y,) in arguments
    )


def bag_of(parts: Sequence[Part]) -> tuple[int, int]:
    """The number of elements in the calls' first arguments, and their hash in any order."""
    leading = [part.data[0].value for part in parts if part.data]
    return sum(value.numel for value in leading), sum(value.bag or 0 for value in leading) % 2**64


def row_keys(a: Sequence[Part], b: Sequence[Part]) -> tuple[np.ndarray, np.ndarray] | None:
    """A number for each row, equal for rows that are so in all arguments. None if the rows' shapes differ."""
    arguments = [(x, y) for _, x, y in Match(list(a), list(b)).observations(Kind.INPUT)]
    data = [(x, y) for x, y in arguments if x[0] in a[0].data] or arguments
    keys, rows = [], 0
    for ours, theirs in data:
        values = [seen.value for seen in (*ours, *theirs)]
        if all(value.shadow_rows is not None for value in values):
            if len({value.shape[1:] for value in values}) > 1:
                return None
            keys.append(row_classes(values))
            rows = sum(seen.value.shape[0] for seen in ours)
    if not keys:
        return None
    joint = np.unique(np.stack(keys, 1), axis=0, return_inverse=True)[1].ravel()
    return joint[:rows], joint[rows:]


def row_classes(values: Sequence[Value]) -> np.ndarray:
    """A number for each row of the values, one after the other, which equal rows share."""
    return digests.classes(np.concatenate([gaps.row_digests(value) for value in values]))


def _by_rows(a: list[Part], b: list[Part]) -> Match | None:
    keys = row_keys(a, b)
    if keys is None or len(keys[0]) != len(keys[1]):
        return None
    in_order = np.arange(len(keys[0]))
    for order_a, order_b in ((in_order, in_order), (np.argsort(key, kind="stable") for key in keys)):
        if np.array_equal(keys[0][order_a], keys[1][order_b]):
            return Match(a, b, order_a, order_b)
    return None


def shared_rows(ours: np.ndarray, theirs: np.ndarray) -> tuple[int, int]:
    """How many of `ours` occur among `theirs`, and how many of `ours` repeat another of them."""
    return int(np.isin(ours, theirs).sum()), len(ours) - len(np.unique(ours))

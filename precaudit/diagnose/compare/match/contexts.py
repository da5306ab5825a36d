"""Lining up calls of a language model by each token's context: the tokens of its row up to it.

A full pass, a pass with other padding and a step of cached decoding must agree wherever contexts are equal.

Each position is compared where a run first computes it. Calls are lined up until the first optimizer step,
and later if they take a mask, for up to 65,536 tokens in a call. A step with a backward pass keeps only a
digest of each row, so it is lined up with other such steps, and not with decoding. Without a cache in either
run the model may look ahead, so only rows with all the same tokens are lined up. Beam search reorders its
cache, which is not followed.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from precaudit.diagnose.compare.locate import programs
from precaudit.diagnose.compare.match import padding
from precaudit.diagnose.compare.match.alignment import Alignment, Match, Part, Places
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.records.values import Kind

_GATHERS = ("index_select", "index", "gather", "take_along_dim")


class Token(NamedTuple):
    part: Part
    row: int
    column: int
    last: bool
    """No token follows it in this row of the call."""


def line_up(a: Run, b: Run, alignment: Alignment) -> None:
    """Moves the calls that share contexts with the other run out of `alignment.left`."""
    for module in dict.fromkeys(part.module for parts in alignment.parts for part in parts):
        ours, theirs = (
            [part for part in parts if part.module == module and padding.tokens(part)]
            for parts in alignment.parts
        )
        if not ours or not theirs:
            continue
        ours, theirs = (
            [part for rank in run.traces for part in _followed(run, [p for p in parts if p.rank == rank])]
            for run, parts in ((a, ours), (b, theirs))
        )
        left = {*alignment.left[0], *alignment.left[1]}
        if left.intersection(ours) and left.intersection(theirs):
            _match(alignment, ours, theirs, left)


def _match(alignment: Alignment, ours: list[Part], theirs: list[Part], left: set[Part]) -> None:
    # Only a model that is run with a cache is known not to look ahead.
    causal = any(part.past for part in (*ours, *theirs))
    attempts = []
    for masks in (padding.by_masks([*ours, *theirs]), padding.by_value(ours, theirs), {}):
        x, y = dict(_contexts(ours, masks, causal)), dict(_contexts(theirs, masks, causal))
        attempts.append((masks, x, y))
    masks, x, y = max(attempts, key=lambda found: _share(found[1], found[2]))
    pairs = defaultdict(list)
    for key, token in y.items():
        if key in x and (token.part in left or x[key].part in left):
            pairs[x[key].part, token.part].append((x[key], token))
    lined_up = {part for pair in pairs for part in pair}
    partly = [
        dict.fromkeys(t.part for key, t in found.items() if key not in other and t.part in lined_up)
        for found, other in ((x, y), (y, x))
    ]
    if any(partly) and not causal:
        return  # batches that share some rows are other data
    for (p, q), shared in sorted(pairs.items(), key=lambda item: (item[0][1].call, item[0][0].call)):
        at = _places([pair[0] for pair in shared]), _places([pair[1] for pair in shared])
        alignment.by_token.append(Match([p], [q], at=at))
        p.kept, q.kept = masks.get(p), masks.get(q)
    for index in (0, 1):
        alignment.left[index][:] = [part for part in alignment.left[index] if part not in lined_up]
        alignment.partly[index].extend(partly[index])


def _share(x: dict[Hashable, Token], y: dict[Hashable, Token]) -> float:
    return len(x.keys() & y.keys()) / max(1, len(x.keys() | y.keys()))


def _places(tokens: list[Token]) -> Places:
    rows, columns, last = np.array([token[1:] for token in tokens]).T
    return Places(rows, columns, padding.ids_of(tokens[0].part).shape[1], last == 1)


def _contexts(parts: list[Part], masks: padding.Masks, causal: bool) -> Iterator[tuple[Hashable, Token]]:
    """Each token that a sequence gains. Decoding without a cache repeats the earlier ones in every call."""
    turns: Counter[Hashable] = Counter()
    hashes: list[int] = []
    earlier = np.zeros((0, 0))
    for part in parts:
        ids = padding.ids_of(part)
        known = earlier.shape[1]
        extends = (
            len(ids) == len(earlier) and known < ids.shape[1] and np.array_equal(ids[:, :known], earlier)
        )
        first = known if extends and not part.past else 0
        if not (extends or part.past):
            hashes = [0] * len(ids)
        earlier = np.hstack([earlier, ids]) if part.past else ids
        for row in range(len(ids)):
            found = []
            for column in range(first, ids.shape[1]):
                if part not in masks or masks[part][row, column]:
                    hashes[row] = hash((hashes[row], ids[row, column]))
                    found.append((hashes[row], column))
            for context, column in found:
                key = context, None if causal else hashes[row]
                turns[key] += 1  # a prompt may be given twice
                yield (key, turns[key]), Token(part, row, column, column == found[-1][1])


def _followed(run: Run, parts: list[Part]) -> list[Part]:
    """Sets each call's `past`. The calls end where that can no longer be told, as in beam search."""
    given = set(run.refs(seen for part in parts if (seen := padding.tokens(part))))
    activations = run.descendants(given) - given if len(parts) > 1 else set()
    for index, (before, part) in enumerate(pairwise(parts), 1):
        readers = list(_cache_readers(run, before, part, activations))
        rows, length = padding.ids_of(before).shape
        same_rows = len(padding.ids_of(part)) == rows
        if readers and (not same_rows or any(_reorders(run, ref, activations) for ref in readers)):
            return parts[:index]
        # A lone token after a prompt is meant to continue it, even if the cache has kept nothing.
        if readers or (same_rows and padding.ids_of(part).shape[1] == 1 < before.past + length):
            part.past, part.cache_readers = before.past + length, sorted(readers)
    return parts


def _cache_readers(run: Run, before: Part, part: Part, activations: set[Ref]) -> Iterator[Ref]:
    """The nodes on the way to a call's outputs that read what earlier calls computed from their tokens."""
    end = max(_outputs(run, before), default=None)
    token = padding.tokens(part)
    visited = set(run.refs([token] if token else []))
    todo = _outputs(run, part) if end else []
    while todo:
        ref = todo.pop()
        floats = [read for read in run.inputs(ref) if "float" in run.node(read).dtype and read in activations]
        if any(end and read <= end and read not in visited for read in floats):
            yield ref
        fresh = [read for read in floats if end and read > end and read not in visited]
        visited.update(fresh)
        todo += fresh


def _outputs(run: Run, part: Part) -> list[Ref]:
    return run.refs(seen for found in part.seen[Kind.OUTPUT].values() for seen in found)


def _reorders(run: Run, ref: Ref, activations: set[Ref]) -> bool:
    """Whether the node picks entries of the cache by indices that the model's results chose."""
    chosen = (read for read in run.inputs(ref) if "int" in run.node(read).dtype and read in activations)
    return programs.op_name(run.node(ref)) in _GATHERS and any(read in run.derived for read in chosen)

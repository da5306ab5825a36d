"""Lining up calls of a language model by each token's context: the tokens of its document up to it.

A full pass, a pass with other padding or packing, and a step of cached decoding must agree wherever contexts
are equal.

Each position is compared where a run first computes it. Calls are lined up until the first optimizer step,
and later if they take a mask or position ids, for up to 65,536 tokens in a call. A step with a backward pass
keeps only a digest of each document, so it is lined up with other such steps, and with the decoding that drew
its very tokens. Without a cache in either run the model may look ahead, so only documents with all the same
tokens are lined up. Beam search reorders its cache, which is not followed.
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
from precaudit.records.graph import Role
from precaudit.records.values import Kind, Observation

_GATHERS = ("index_select", "index", "gather", "take_along_dim")


class Token(NamedTuple):
    part: Part
    row: int
    column: int
    last: bool
    """It ends a document that has its row to itself."""
    packed: bool
    """Another document comes before it in its row."""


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
        _recognise_samples(ours, theirs)
        _recognise_samples(theirs, ours)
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
    rows, columns, last, packed = np.array([token[1:] for token in tokens]).T
    return Places(rows, columns, padding.ids_of(tokens[0].part).shape[1], last == 1, packed == 1)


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
        starts, kept = padding.document_starts(part), masks.get(part, np.ones(ids.shape, dtype=bool))
        for row in range(len(ids)):
            columns = first + np.flatnonzero(kept[row, first:])
            documents = [
                found for found in np.split(columns, np.flatnonzero(starts[row, columns])) if len(found)
            ]
            for number, document in enumerate(documents):
                if number:
                    hashes[row] = 0
                contexts = []
                for column in document:
                    hashes[row] = hash((hashes[row], ids[row, column]))
                    contexts.append(hashes[row])
                for context, column in zip(contexts, document, strict=True):
                    key = context, None if causal else hashes[row]
                    turns[key] += 1  # a prompt may be given twice
                    last = len(documents) == 1 and column == document[-1]
                    yield (key, turns[key]), Token(part, row, column, last, number > 0)


def _recognise_samples(trained: list[Part], sampling: list[Part]) -> None:
    """Gives a call the other run's digest of each token, if it trains on sequences which that run has drawn.

    A training step keeps no digest of a single token. But the sampler has put together a tensor with the very
    bits of that call's tokens, and its graph shows that its own calls read that tensor as it grew.
    """
    generations: list[list[Part]] = []
    for part in sampling:
        if part.past and generations:
            generations[-1].append(part)
        else:
            generations.append([part])
    generations = [calls for calls in generations if len(calls) > 1]
    for part in trained:
        tokens = padding.tokens(part)
        if not generations or tokens is None or not part.run.steps[tokens.site.step].backward:
            continue
        sampler = sampling[0].run
        for sequences in joined_as(sampler, tokens):
            pieces = _appended(sampler, sequences)
            for calls in generations:
                read = np.hstack([padding.ids_of(call) for call in calls])
                # The sampler never reads the last token that it draws.
                unread = tokens.value.shape[1] - read.shape[1]
                fits = len(read) == tokens.value.shape[0] and unread in (0, 1)
                if fits and all(_reads_one_of(call, pieces) for call in calls):
                    part.sampled = np.pad(read, ((0, 0), (0, unread)))


def joined_as(run: Run, tokens: Observation) -> list[Ref]:
    """The nodes in which a run has put together exactly these tokens."""
    wanted = Role.MOVE, tokens.value.shape, tokens.value.digest
    return [ref for ref, node in run.nodes() if (node.role, node.shape, node.digest) == wanted]


def _appended(run: Run, ref: Ref) -> set[Ref]:
    """A sequence at each length that it had, and all that was appended to it."""
    found = {_original(run, ref)}
    while programs.op_name(run.node(ref := _original(run, ref))) == "cat" and run.inputs(ref):
        found.update(_original(run, piece) for piece in run.inputs(ref))
        ref = run.inputs(ref)[0]
    return found


def _reads_one_of(part: Part, pieces: set[Ref]) -> bool:
    tokens = padding.tokens(part)
    return any(_original(part.run, ref) in pieces for ref in part.run.refs([tokens] if tokens else []))


def _original(run: Run, ref: Ref) -> Ref:
    while programs.is_copy(run.node(ref)) and len(run.inputs(ref)) == 1:
        (ref,) = run.inputs(ref)
    return ref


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

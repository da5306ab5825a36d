"""Taking the user's data out of a trace, and leaving digests by which two runs still line up.

Data is what a model is given, what the run reads from before the trace, and every integer result, such as a
generated token. A buffer is data too if it holds several integers, or if data is copied into it.

What is left:

- Of a tensor of up to 256 elements, digests. Of floats also one linear combination for every 8 distinct
  elements, and at most four. Of a larger tensor, digests and four combinations.
- Of an argument of over 16 elements, also its norm and two more combinations, by which a shard is placed.
- Of each row, digests. That of a label depends on its row of features too.
- Of the tokens of a training step, one digest for each row or packed document, and where its padding is.
  In a step without a backward pass, one for each token and each `torch.cat` of them, which line up decoding.
- Of a guard's incident, which is never lined up, nothing by row or by token.

The index of an op's worst element is often a token or a label, so a file has it only for a suspect kernel.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache

import numpy as np

from precaudit.numerics import digests, waves
from precaudit.records import scalars
from precaudit.records.graph import Argument, Node, Role
from precaudit.records.ops import Bound, ErrorStats, OpRecord
from precaudit.records.plain import altered
from precaudit.records.soundness import soundness
from precaudit.records.trace import Step
from precaudit.records.values import POSITION_IDS, WHOLE, Array, Kind, Observation, Value

FEW = 16
"""A row has two projections at each boundary, and a wave two parts. Each has 53 bits, which together could
hold this many small integers."""
_FILLS = "value", "fill_value", "s"
"""The arguments by which a Python number becomes the elements of a tensor."""

Nodes = dict[int, Node]


def sealed(
    observations: Sequence[Observation], nodes: Nodes, steps: Sequence[Step]
) -> tuple[list[Observation], Nodes]:
    """What is sealed already stays as it is."""
    derived, holding = _derived(nodes), _holding(nodes)
    stores = _stores(observations, holding)
    copies = _copies(nodes, {seen.node for seen in stores})
    calls = defaultdict(list)
    for seen in observations:
        if seen.kind is Kind.INPUT:
            calls[seen.site.step, seen.call].append(seen)
    found = []
    for seen in observations:
        value = seen.value
        if seen.kind is Kind.BOUNDARY and seen.node not in derived:
            if _width(value) > FEW:
                found.append(altered(seen, value=altered(value, positions=None)))
        elif value.sealed or value.real is None or not (seen in stores or _is_data(seen, derived, copies)):
            found.append(seen)
        elif seen.kind is Kind.INPUT:
            call, training = calls[seen.site.step, seen.call], steps[seen.site.step].backward
            value = _sealed(value, _widest(seen, call, derived))
            found.append(altered(seen, value=altered(value, positions=_positions(seen, call, training))))
        else:
            found.append(altered(seen, value=_sealed(value, None)))
    # A tensor that is one float is how a setting is kept.
    data = {key for key in holding - derived if nodes[key].shape or _is_discrete(nodes[key].dtype)}
    nodes = _without_tokens(nodes, (seen.node for call in calls.values() for seen in call), data)
    for key, node in nodes.items():
        # Digests of a sequence as it grows would give away a training step's tokens one by one.
        if node.role is Role.MOVE and node.digest is not None and steps[node.site.step].backward:
            nodes[key] = altered(node, digest=None)
    summarised = {index for index, step in enumerate(steps) if step.summarised}
    return found, scalars.without_data(nodes, data, summarised)


def without_indices(op: OpRecord) -> OpRecord:
    """The record as it may be shared: only a kernel that is suspect keeps the place of its worst element.

    Many results are zero, or largest, at the place that a token or a label names, and so is much of what is
    computed from them. No graph shows all of those, since a one-hot row may come from before the trace.
    """
    if soundness(op).is_suspect:
        return op

    def stats(found: ErrorStats) -> ErrorStats:
        return altered(found, worst_index=())

    def bound(found: Bound | None) -> Bound | None:
        return found and altered(found, index=())

    total = op.total and stats(op.total)
    return altered(op, own=stats(op.own), total=total, bound=bound(op.bound), estimate=bound(op.estimate))


def _is_data(seen: Observation, derived: set[int], copies: set[int]) -> bool:
    discrete = _is_discrete(seen.value.dtype)
    if seen.kind is Kind.INPUT:  # what an earlier module has computed is a result
        return discrete or seen.node not in derived
    if seen.kind in (Kind.OUTPUT, Kind.WATCHED):  # a single count is a metric, which may be a sum of parts
        return (discrete and seen.value.shape != ()) or seen.node in copies
    return seen.kind in (Kind.SOURCE, Kind.DRAW)  # known noise could be taken off a noisy input


@cache
def _is_discrete(dtype: str) -> bool:
    return "float" not in dtype and "complex" not in dtype


def _derived(nodes: Nodes) -> set[int]:
    """The nodes that depend on a parameter or a buffer, or on another rank."""
    found: set[int] = set()
    for key, node in nodes.items():
        if node.role is Role.STATE or not found.isdisjoint(node.inputs) or node.site.op.startswith("c10d."):
            found.add(key)
    return found


def _copies(nodes: Nodes, stores: Collection[int | None] = ()) -> set[int]:
    """The nodes that hold elements of sources or of `stores`, with no arithmetic or rounding."""
    found = set()
    for key, node in nodes.items():
        if node.role is Role.SOURCE or key in stores:
            found.add(key)
        if node.role not in (Role.MOVE, Role.CAST):
            continue
        given = [nodes[earlier] for earlier in node.inputs if earlier in found]
        widened = node.role is Role.CAST and all(
            _is_discrete(n.dtype) or node.dtype == "float64" for n in given
        )
        moved = (node.role is Role.MOVE or widened) and bool(given) and len(given) == len(node.inputs)
        if moved:
            found.add(key)
    return found


def _holding(nodes: Nodes) -> set[int]:
    """The copies, and the nodes that hold elements of one rounded, or beside other things."""
    holding = _copies(nodes)
    for key, node in nodes.items():
        if node.role not in (Role.MOVE, Role.CAST):
            continue
        given = [nodes[earlier] for earlier in node.inputs if earlier in holding]
        if node.role is Role.MOVE:  # an index is not among what is moved
            given = [each for each in given if _is_discrete(each.dtype) == _is_discrete(node.dtype)]
        if given:
            holding.add(key)
    return holding


def _stores(observations: Sequence[Observation], holding: set[int]) -> set[Observation]:
    """The values of the buffers that keep data, as a queue or a memory bank does.

    Such a buffer also starts with data, that of the steps before the trace. One of integers counts even if
    the trace does not write to it, unless it is a single count.
    """
    buffers = [seen for seen in observations if seen.kind is Kind.BUFFER or seen.buffer]
    written = {seen.name for seen in buffers if seen.node in holding}
    found = set()
    for seen in buffers:
        has_integers = _is_discrete(seen.value.dtype) and seen.value.shape != ()
        if has_integers or seen.node in holding or (seen.kind is Kind.START and seen.name in written):
            found.add(seen)
    return found


def _width(value: Value) -> int:
    """The elements behind each row's sketch."""
    return value.numel // (1 if value.shadow_rows is None else max(1, len(value.shadow_rows)))


def _widest(seen: Observation, call: list[Observation], derived: set[int]) -> Value | None:
    """For an argument with one label in each row: the argument with the rows that those belong to."""
    if _width(seen.value) > 1 or seen.value.shadow_rows is None:
        return None
    others = [s for s in call if s.value.shadow_rows is not None and s.node not in derived]
    wide = [s for s in others if _width(s.value) > 1 and not _is_mask(s) and not s.value.sealed]
    return max(wide, key=lambda s: (_width(s.value), s.name)).value if wide else None


def _sealed(value: Value, key: Value | None) -> Value:
    """A label's digest could be looked up. With a `key`, it depends on that argument's row too."""

    def whole(array: Array | None) -> Array | None:
        if array is None or (value.sharded and is_small):  # the digests of parts would not add up
            return None
        return digests.of_whole(array) if is_small else digests.folded(array)

    def rows(array: Array | None) -> Array | None:
        if array is None:
            return None
        offset = 0 if key is None or key.shadow_rows is None else digests.points(key.shadow_rows)
        return digests.of_points(digests.points(array) + offset, digests.ROW_CELLS)

    def wave(array: Array | None) -> Array | None:
        return waves.first_only(array) if array is not None and placed else None

    numel, is_small = value.numel, value.is_small
    placed = numel > FEW and (numel > WHOLE or _width(value) > 1)
    return altered(
        value,
        sealed=True,
        real=(real := whole(value.real)),
        shadow=real if value.shadow is value.real else whole(value.shadow),
        real_rows=rows(value.real_rows),
        shadow_rows=rows(value.shadow_rows),
        real_waves=wave(value.real_waves),
        shadow_waves=wave(value.shadow_waves),
        length=value.length if placed else None,
        size=None if _is_discrete(value.dtype) else _rounded_up(value),
        outline=_outline(value),
        total=None,
        mass=None,
        positions=None,
        real_positions=None,
        shadow_positions=None,
    )


def _rounded_up(value: Value) -> float:
    """Its norm, to three bits."""
    assert value.real is not None
    fraction, exponent = math.frexp(min(math.hypot(*value.real[~np.isnan(value.real)].tolist()), 1e308))
    return math.ldexp(math.ceil(fraction * 8) / 8, exponent)


def _outline(value: Value) -> tuple[float, ...]:
    """One number for every `FEW` / 2 distinct elements, so none for labels that are stored as floats."""
    if _is_discrete(value.dtype) or value.shadow is None or value.sharded:
        return ()
    if len(value.shadow) < FEW // 2 or not value.is_small:
        return ()
    count = len(np.unique(value.shadow)) // (FEW // 2)
    return tuple(digests.folded(value.shadow)[:count].tolist())


def _is_mask(seen: Observation) -> bool:
    marks = seen.value.positions
    return "mask" in seen.name.rpartition(".")[2] and marks is not None and bool(np.isin(marks, (0, 1)).all())


def _positions(seen: Observation, call: list[Observation], training: bool) -> Array | None:
    """What lines up calls with other padding, and a step of decoding with a full pass.

    Only decoding needs a digest for each token, which a guess can confirm. Others get one for the whole row,
    or for each document that is packed into it.
    """
    tokens = seen.value.positions
    if tokens is None or _is_mask(seen):
        return tokens
    if not training and not seen.name.rpartition(".")[2].startswith(("label", "target")):
        return digests.of_tokens(tokens)
    starts = _document_starts(call, tokens.shape)
    if starts.any() and seen.name.rpartition(".")[2] in POSITION_IDS:
        return digests.of_tokens(np.clip(tokens, 0, 2))  # this tells no more than the starts do
    masks = (other.value.positions for other in call if _is_mask(other))
    mask = next((mask for mask in masks if mask is not None and mask.shape == tokens.shape), None)
    if mask is not None:
        return digests.of_documents(tokens, mask == 1, starts)
    padded = _repeated_at_an_end(tokens)
    return np.where(padded, digests.of_tokens(tokens), digests.of_documents(tokens, padded, starts))


def _document_starts(call: list[Observation], shape: tuple[int, ...]) -> np.ndarray:
    for seen in call:
        ids = seen.value.positions
        if seen.name.rpartition(".")[2] in POSITION_IDS and ids is not None and seen.value.shape == shape:
            return digests.document_starts(digests.of_tokens(ids))
    return np.zeros(shape, dtype=bool)


def _repeated_at_an_end(tokens: Array) -> np.ndarray:
    """Without a mask, padding shows as one token that fills the end, or else the start, of some rows."""
    for order in (slice(None, None, -1), slice(None)):
        from_the_end = tokens[:, order]
        doubled = from_the_end[from_the_end[:, 0] == from_the_end[:, min(1, tokens.shape[1] - 1)], 0]
        if len(doubled) and tokens.shape[1] > 1:
            candidates, counts = np.unique(doubled, return_counts=True)
            return np.logical_and.accumulate(from_the_end == candidates[counts.argmax()], 1)[:, order]
    return np.zeros(tokens.shape, dtype=bool)


def _without_tokens(nodes: Nodes, arguments: Iterable[int | None], data: set[int]) -> Nodes:
    """A chosen token may be read by Python, and may come back as a number that is made into a tensor."""
    given, found = _integer_ancestors(nodes, arguments), dict(nodes)
    chosen: set[int] = set()
    for key, node in nodes.items():
        if node.escaped is not None and node.dtype != "bool" and data.issuperset(node.inputs):
            found[key] = _without_value(node)
        if "int" not in node.dtype or node.output == scalars.GIVEN:
            continue
        if node.role in (Role.DECISION, Role.DRAW) or not chosen.isdisjoint(node.inputs):
            chosen.add(key)
        if key in given or (node.role is Role.CONSTANT and node.shape):
            hidden = tuple((name, _hidden(x) if name in _FILLS else x) for name, x in node.arguments)
            found[key] = altered(node, arguments=hidden)
        elif node.escaped is not None and key in chosen:
            found[key] = _without_value(node)
    return found


def _without_value(read: Node) -> Node:
    assert read.escaped is not None
    return altered(read, escaped=None, digest=_digest(read.escaped[0]))


def _integer_ancestors(nodes: Nodes, keys: Iterable[int | None]) -> set[int]:
    found, todo = set(), list(keys)
    while todo:
        key = todo.pop()
        if key is not None and key in nodes and key not in found and "int" in nodes[key].dtype:
            found.add(key)
            todo += nodes[key].inputs
    return found


def _digest(number: float) -> int:
    return int(digests.of_tokens(np.array([number], dtype=np.float64))[0])


def _hidden(argument: Argument) -> Argument:
    """Zeros and ones make masks and offsets."""
    return f"digest {_digest(argument):x}" if type(argument) is int and argument not in (0, 1) else argument

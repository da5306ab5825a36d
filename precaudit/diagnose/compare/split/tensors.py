"""Placing the parameters and buffers that two runs start from. Their gradients lie in the same places."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from precaudit.diagnose.compare.match.gaps import Relation
from precaudit.diagnose.compare.outcome import listed
from precaudit.diagnose.compare.split import fits, naming
from precaudit.diagnose.compare.split.fits import Fit, Placed, Whole
from precaudit.diagnose.compare.split.layout import Layout
from precaudit.diagnose.compare.split.pieces import Piece, Pieces, is_constant
from precaudit.diagnose.compare.split.placements import Placement
from precaudit.records.values import Kind, Observation


@dataclass(frozen=True)
class Tensor:
    fits: list[Fit]
    """The placements under which the runs start from the same values. Zeros fit in several."""
    ordered: bool = True
    """Otherwise the runs hold the same numbers, in an order that is not known."""

    @property
    def telling(self) -> bool:
        """Whether its starting values show where each of its elements lies."""
        return self.ordered and not is_constant(self.fits[0].a.pieces.all[0].value)


@dataclass
class Tensors:
    placed: dict[str, Tensor] = field(default_factory=dict)
    left: tuple[dict[str, Pieces], dict[str, Pieces]] = field(default_factory=lambda: ({}, {}))
    """What a's models have and b's lack, or have with other values; and the same for b."""
    flat: tuple[list[tuple[str, Piece]], list[tuple[str, Piece]]] = field(default_factory=lambda: ([], []))
    """Of each run, the tensors that only its optimizers have, such as a shard of all parameters."""
    pooled: tuple[list[tuple[str, Piece]], list[tuple[str, Piece]]] | None = None
    """Those, and what the other run updates, if both hold the same numbers."""

    def relation(self, name: str) -> Relation | None:
        """How a tensor relates that both runs have, but that was not placed. None if that is not known."""
        ours, theirs = self.left[0][name], self.left[1][name]
        if ours.all[0].value.fits != theirs.all[0].value.fits and not is_constant(ours.all[0].value):
            return Relation.NEAR
        elsewhere = _distinct_bag(self.left[0]) == _distinct_bag(self.left[1])
        lined_up = any(not fit.summed for fit in fits.fits(ours, theirs, fits.by_shape))
        return Relation.DIFFERENT if lined_up and not elsewhere else None


def place(a: Layout, b: Layout) -> Tensors:
    found = Tensors()
    starts = [{name: layout.start(name) for name in layout.state(Kind.START)} for layout in (a, b)]
    for name in starts[0]:
        if name in starts[1] and (tensor := _place(starts[0][name], starts[1][name])):
            found.placed[name] = tensor
    for start, left, flat in zip(starts, found.left, found.flat, strict=True):
        for name, pieces in start.items():
            if name not in found.placed and naming.is_loose(pieces.seen[0]):
                flat += [(name, piece) for piece in _one_copy(pieces)]
            elif name not in found.placed:
                left[name] = pieces
    if any(found.flat):
        ours, theirs = (_updated(found, index, layout) for index, layout in enumerate((a, b)))
        same = ((x, y) for x in ours for y in theirs if _bag(x) == _bag(y) != 0)
        found.pooled = next(same, None)
    return found


def _place(ours: Pieces, theirs: Pieces) -> Tensor | None:
    for x, y in ((ours, theirs), (ours.by_content(), theirs.by_content())):
        exact = [fit for fit in fits.fits(x, y, fits.by_shape) if fit.agrees(fits.in_order)]
        if exact:
            return Tensor([fit for fit in exact if fit.summed == exact[0].summed])
        if same := [fit for fit in fits.fits(x, y, fits.by_size) if _same_numbers(fit)]:
            return Tensor(same, ordered=False)
    # Zeros that pad a vocabulary to a multiple of the ranks change neither the waves nor the bag.
    padded = (fit for fit in fits.fits(ours, theirs, _but_the_first) if fit.sharded and _same_numbers(fit))
    found = [fit for fit in padded if fit.a.wholes[0].bag and fit.agrees(fits.in_order)]
    return Tensor(found) if found else None


def _but_the_first(placement: Placement) -> object:
    return placement.shape[1:]


def _same_numbers(fit: Fit) -> bool:
    hashed = all(piece.value.bag is not None for placed in fit for piece in placed.pieces.all)
    return hashed and not fit.summed and all(x.bag == y.bag for x, y in fit.pairs)


def _one_copy(pieces: Pieces) -> list[Piece]:
    """The pieces at the start of each axis along which they are equal."""
    copied = set(range(pieces.calls)) - pieces.varying
    if is_constant(pieces.all[0].value):
        copied = set()  # shards of a constant are equal too
    first = pieces.all[0].position
    return [piece for piece in pieces.all if all(piece.position[axis] == first[axis] for axis in copied)]


def _updated(found: Tensors, index: int, layout: Layout) -> list[list[tuple[str, Piece]]]:
    """What a run's optimizers may hold: its flat tensors, or else its parameters, all or the trained ones."""
    if found.flat[index]:
        return [found.flat[index]]
    every = [(name, p) for name, t in found.placed.items() for p in t.fits[0][index].wholes[0].pieces]
    every += [(name, piece) for name, pieces in found.left[index].items() for piece in _one_copy(pieces)]
    every = [(name, piece) for name, piece in every if not piece.seen[0].buffer]
    return [every, [(name, piece) for name, piece in every if name in layout.state(Kind.GRADIENT)]]


def _bag(pieces: list[tuple[str, Piece]]) -> int:
    return Whole([piece for _, piece in pieces]).bag


def _distinct_bag(named: dict[str, Pieces]) -> int:
    values = (piece.value for pieces in named.values() for piece in pieces.all)
    return sum({value.digest: value.bag or 0 for value in values}.values()) % 2**64


def described(tensors: Tensors, labels: tuple[str, str] = ("a", "b")) -> Iterator[str]:
    """The placements that were found, in words."""
    for index, label in enumerate(labels):
        cut: dict[str, list[str]] = {}
        for name, tensor in tensors.placed.items():
            if how := _how(tensor.fits[0][index], tensor):
                cut.setdefault(how, []).append(name)
        if cut:
            said = "; ".join(f"{listed(names, 2)} {how}" for how, names in cut.items())
            yield f"Run {label} holds {said}."
        if tensors.pooled and tensors.flat[index]:
            yield f"The optimizers of run {label} hold the parameters in tensors of their own."


def _how(placed: Placed, tensor: Tensor) -> str:
    seen: list[Observation] = placed.pieces.seen
    if placed.placement.dims and not tensor.ordered:
        return "in shards whose order is not known"
    if placed.placement.dims:
        return f"in shards along dim {listed(placed.placement.dims)}"
    if placed.summed:
        return "as a sum over ranks"
    if seen[0].value.sharded:
        return "as DTensors"
    ranks = sorted({each.site.rank for each in seen})
    return f"on rank {listed(ranks)}" if len(ranks) < placed.pieces.run.ranks else ""

"""Finding where each parameter and buffer of one run lies in the other. Its gradient lies there too."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from precaudit.diagnose.compare.match import fits, gaps, leaves, models, naming
from precaudit.diagnose.compare.match.division import is_divided
from precaudit.diagnose.compare.match.fits import Fit, Placed
from precaudit.diagnose.compare.match.gaps import Relation
from precaudit.diagnose.compare.match.leaves import Group
from precaudit.diagnose.compare.match.pieces import Piece, Pieces, is_constant, paired_ranks
from precaudit.diagnose.compare.match.placements import Placement
from precaudit.diagnose.compare.match.runs import Run
from precaudit.diagnose.compare.outcome import listed
from precaudit.records.values import Kind, Observation

Held = dict[str, Pieces]
"""One run's parameters and buffers, by name."""


@dataclass(frozen=True)
class Tensor:
    """Numbers that both runs hold, in one tensor each or in several."""

    fits: list[Fit]
    """The placements under which they line up. Zeros fit in several."""
    ordered: bool = True
    """Otherwise the order of the elements is not known, and only sums over them can be compared."""

    @property
    def telling(self) -> bool:
        """Whether its starting values show where each of its elements lies."""
        return self.ordered and not is_constant(self.fits[0].a.pieces.all[0].value)

    def names(self, index: int) -> list[str]:
        return list(dict.fromkeys(piece.name for piece in self.fits[0][index].pieces.all))


@dataclass
class Start:
    runs: tuple[Run, Run]
    """With their models, tensors and modules under the same names."""
    divided: bool
    """The ranks of a run divide the model, and not only the rows of the batch."""
    renamed: models.Names
    """Those of b's models that have another name in a."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    relations: dict[str, Relation | None] = field(default_factory=dict)
    """Of those that have one name in both runs. None if their pieces could not be put together."""
    groups: list[Group] = field(default_factory=list)
    alone: tuple[list[str], list[str]] = field(default_factory=lambda: ([], []))
    """The tensors whose content only a has, and those of b."""
    flat: tuple[Held, Held] = field(default_factory=lambda: ({}, {}))
    """Of each run, what only its sharded optimizers have, such as a slice of all parameters."""
    pooled: Tensor | None = None
    """Those, and what the other run updates, if both hold the same numbers."""
    regrouped: list[tuple[list[str], list[str]]] = field(default_factory=list)
    """Modules of a and of b whose outputs may hold the same numbers in other pieces or in another order."""

    @property
    def ported(self) -> bool:
        """Whether the two models are written differently."""
        renamed = self.runs[1].names[min(self.runs[1].traces)].modules.items()
        return bool(self.groups) or any(old != new for old, new in renamed)

    def same(self) -> Iterator[tuple[list[Observation], list[Observation]]]:
        """What the runs are known to start with alike."""
        tensors = [self.tensors[name] for name, found in self.relations.items() if found is Relation.SAME]
        for tensor in filter(None, (*tensors, self.pooled)):
            yield tensor.fits[0].a.pieces.seen, tensor.fits[0].b.pieces.seen


def match_start(a: Run, b: Run) -> Start:
    """Match by name, and where the names differ, by content. One run gets the other's names."""
    divided, renamed = is_divided(a, b), models.Names()
    if not divided:  # the stages of a pipeline are models only in name
        b, renamed = models.in_names_of(a, b)
    start = Start((a, b), divided, renamed)
    if a.own_only or b.own_only:
        return start
    naming.rename(a, b, divided)
    left = _held(a), _held(b)
    for name in [name for name in left[0] if name in left[1]]:
        if found := _place(left[0][name], left[1][name], divided):
            start.tensors[name], start.relations[name] = found
            del left[0][name], left[1][name]
    if divided:
        _pool(start, left)
    _group(start, left)
    _note_the_rest(start, left)
    _pair_fused_modules(start)
    return start


def _held(run: Run) -> Held:
    """A rank that builds the whole model and runs a part of it holds only what it reads."""
    found = {}
    for name in run.seen(Kind.START):
        every = run.state(Kind.START, name, 0)
        read = [seen for seen in every if seen.value.sharded or any(map(run.is_read, run.refs([seen])))]
        found[name] = Pieces.of(run, read or every, name)
    return found


def _place(ours: Pieces, theirs: Pieces, divided: bool) -> tuple[Tensor, Relation] | None:
    if divided and (tensor := _in_pieces(ours, theirs)):
        return tensor, Relation.SAME
    if divided or ours.all[0].value.numel != theirs.all[0].value.numel:
        return None
    relation = _relation_of_copies(ours, theirs)
    return None if relation is Relation.REARRANGED else (Tensor([fits.as_copies(ours, theirs)]), relation)


def _relation_of_copies(ours: Pieces, theirs: Pieces) -> Relation:
    """Every rank's copy counts: the first that is not the same decides."""
    found = (gaps.relation(x.seen, y.seen) for x, y in paired_ranks(ours.all, theirs.all))
    return next((relation for relation in found if relation is not Relation.SAME), Relation.SAME)


def _in_pieces(ours: Pieces, theirs: Pieces) -> Tensor | None:
    """The placements under which both runs start from the very same values."""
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


def _pool(start: Start, left: tuple[Held, Held]) -> None:
    """Takes what only optimizers hold out of `left`, and looks for its numbers in the other run."""
    for held, flat in zip(left, start.flat, strict=True):
        for name in [name for name, pieces in held.items() if naming.is_loose(pieces.seen[0])]:
            flat[name] = held.pop(name)
    if not any(start.flat):
        return
    ours, theirs = (_updated(start, index, left[index]) for index in (0, 1))
    for fit in (Fit(x, y) for x in ours for y in theirs):
        if _same_numbers(fit) and fit.a.wholes[0].bag:
            start.pooled = Tensor([fit], ordered=False)
            return


def _updated(start: Start, index: int, left: Held) -> list[Placed]:
    """What a run's optimizers may hold: its flat tensors, or else its parameters, all or the trained ones."""
    run = start.runs[index]
    if flat := start.flat[index]:
        return [fits.together(run, [[piece for pieces in flat.values() for piece in pieces.one_copy()]])]
    every = [piece for tensor in start.tensors.values() for piece in tensor.fits[0][index].wholes[0].pieces]
    every += [piece for pieces in left.values() for piece in pieces.one_copy()]
    parameters = [piece for piece in every if not piece.seen[0].buffer]
    gradients = run.seen(Kind.GRADIENT)
    trained = [piece for piece in parameters if piece.name in gradients]
    return [fits.together(run, [pieces]) for pieces in (parameters, trained)]


def _group(start: Start, left: tuple[Held, Held]) -> None:
    """Takes the tensors out of `left` that are fused, split or transposed in the other run."""
    start.groups = leaves.groups(*left)
    for group in start.groups:
        x, y = (_fused([held.pop(name) for name in names]) for held, names in zip(left, group, strict=True))
        start.tensors[" + ".join(group.a)] = Tensor([Fit(x, y)], ordered=False)


def _fused(tensors: list[Pieces]) -> Placed:
    copies: list[list[Piece]] = []
    for number in range(max(len(pieces.all) for pieces in tensors)):
        copies.append([pieces.all[number % len(pieces.all)] for pieces in tensors])
    return fits.together(tensors[0].run, copies)


def _note_the_rest(start: Start, left: tuple[Held, Held]) -> None:
    for index, held in enumerate(left):
        others = start.runs[1 - index].seen(Kind.START)
        for name, pieces in held.items():
            if start.pooled and not pieces.seen[0].buffer:
                continue  # the optimizers' copies stand for it
            if name in left[1 - index]:
                start.relations[name] = _unplaced_relation(name, left, start.divided)
            elif not leaves.has_copy(pieces.seen, others) or (start.divided and not pieces.seen[0].buffer):
                start.alone[index].append(name)


def _unplaced_relation(name: str, left: tuple[Held, Held], divided: bool) -> Relation | None:
    ours, theirs = left[0][name], left[1][name]
    if not divided:
        relation = _relation_of_copies(ours, theirs)
        return Relation.DIFFERENT if relation is Relation.SAME else relation  # but for zeros at its end
    if ours.all[0].value.fits != theirs.all[0].value.fits and not is_constant(ours.all[0].value):
        return Relation.NEAR
    under_other_names = _distinct_bag(left[0]) == _distinct_bag(left[1])
    lined_up = any(not fit.summed for fit in fits.fits(ours, theirs, fits.by_shape))
    return Relation.DIFFERENT if lined_up and not under_other_names else None


def _distinct_bag(held: Held) -> int:
    values = (piece.value for pieces in held.values() for piece in pieces.all)
    return sum({value.digest: value.bag or 0 for value in values}.values()) % 2**64


def _pair_fused_modules(start: Start) -> None:
    """The outputs of modules that hold nothing but a group may not line up, so b's get names that a lacks."""
    names = {}
    for group in start.groups:
        ours, theirs = (_owners(run, held) for run, held in zip(start.runs, group, strict=True))
        if (ours, theirs) not in start.regrouped and ours and theirs:
            start.regrouped.append((ours, theirs))
    for name, seen in start.runs[1].seen(Kind.BOUNDARY).items():
        for ours, theirs in start.regrouped:
            if seen[0].site.module in theirs and name.endswith("<out>"):
                names[name] = f"{name} (of b)"
            elif [seen[0].site.module] == theirs:
                names[name] = f"{ours[0]}.<in>"  # they all read the same input
    start.runs[1].rename(lambda name, rank: names.get(name, name), naming.BOUNDARIES)


def _owners(run: Run, names: tuple[str, ...]) -> list[str]:
    """The modules that hold these tensors, unless one has further layers below it."""
    held = {name: seen[0] for name, seen in run.seen(Kind.START).items()}
    owners = list(dict.fromkeys(held[name].site.module for name in names))
    prefixes = tuple(f"{owner}." if owner else "" for owner in owners)
    others = (
        seen.site.module for seen in held.values() if not seen.buffer and seen.site.module not in owners
    )
    return [] if any(module.startswith(prefixes) for module in others) else owners


def described(start: Start) -> Iterator[str]:
    """How the runs divide the model, and which model of one is which of the other, in words."""
    yield from models.described(start.renamed)
    if not start.divided:
        return
    for index, label in enumerate("ab"):
        cut: dict[str, list[str]] = {}
        for name, tensor in start.tensors.items():
            if how := _how(tensor.fits[0][index], tensor):
                cut.setdefault(how, []).append(name)
        if cut:
            said = "; ".join(f"{listed(names, 2)} {how}" for how, names in cut.items())
            yield f"Run {label} holds {said}."
        if start.pooled and start.flat[index]:
            yield f"The optimizers of run {label} hold the parameters in tensors of their own."


def _how(placed: Placed, tensor: Tensor) -> str:
    seen = placed.pieces.seen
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

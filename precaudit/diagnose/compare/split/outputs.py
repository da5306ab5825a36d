"""Comparing what the models returned, and what was watched. Nothing says where their pieces lie."""

from dataclasses import dataclass, replace
from itertools import product

from precaudit.diagnose.compare.match.start import paired_ranks
from precaudit.diagnose.compare.split import fits
from precaudit.diagnose.compare.split.fits import Fit, Measured, Placed
from precaudit.diagnose.compare.split.layout import Calls, Key
from precaudit.diagnose.compare.split.pieces import Pieces
from precaudit.diagnose.compare.split.state import SplitStep
from precaudit.records.values import Kind

Named = dict[Key, Pieces]


def paired(ours: Named, theirs: Named) -> tuple[list[tuple[str, Pieces, Pieces]], tuple[Named, Named]]:
    """By name, and then by content: a stage returns `output` where the whole model returns `logits`."""
    pairs = [(key.name, ours[key], theirs[key]) for key in ours if key in theirs]
    x = {key: pieces for key, pieces in ours.items() if key not in theirs}
    y = {key: pieces for key, pieces in theirs.items() if key not in ours}
    for key, other in product(list(x), list(y)):
        free = key in x and other in y and key.call == other.call
        if free and any(fit.agrees(fits.in_order) for fit in fits.fits(x[key], y[other], fits.by_shape)):
            pairs.append((key.name, x.pop(key), y.pop(other)))
    return pairs, (x, y)


@dataclass
class Outputs:
    kind: Kind
    calls: tuple[Calls, Calls]
    found: SplitStep
    shuffled: bool
    """The models got the same data in an order that is not known."""

    def compare(self, ours: Named, theirs: Named) -> None:
        pairs, (ours, theirs) = paired(ours, theirs)
        if self.kind is Kind.OUTPUT and not pairs and len(ours) == len(theirs) == 1:
            key, only = ours.popitem()
            pairs = [(key.name, only, theirs.popitem()[1])]
        owner = "the model's" if self.kind is Kind.OUTPUT else "the watched"
        for name, x, y in pairs:
            if why := self._compare(name, x, y):
                self.found.skipped.append(f"{owner} {name}: {why}")
                if not self._is_logged_loss(x):
                    self.found.uncompared.append((f"{owner} {name}, as {why}", x.seen, y.seen))
        self.found.skipped += [f"{owner} {key.name}: only one run has it" for key in (*ours, *theirs)]
        if ours and theirs:
            a, b = (next(iter(side.values())).seen for side in (ours, theirs))
            self.found.uncompared.append((f"{owner} {a[0].name} and {b[0].name}", a, b))

    def _is_logged_loss(self, pieces: Pieces) -> bool:
        """Its parts may be weighted in any way, and the gradients stand for it."""
        trained = all(calls.layout.state(Kind.GRADIENT, self.found.step) for calls in self.calls)
        return trained and pieces.all[0].value.numel == 1

    def _compare(self, name: str, ours: Pieces, theirs: Pieces) -> str | None:
        """Adds the result, or says why there is none."""
        options = list(fits.fits(ours, theirs, fits.by_shape))
        for fit in options:
            for found, how in self._agreeing(fit):
                self.found.add(self.kind, name, found, fit, how)
                return None
        for fit in fits.fits(ours, theirs, fits.by_size):
            if fit.clean and (fit.sharded or self.shuffled) and fit.agrees(fits.in_any_order):
                return "its pieces have the right norms, in an order that was not found"
        measured = []
        for fit in filter(self._must_agree, options):
            if worst := fit.worst(fits.in_order):
                measured.append((worst, fit))
        if not measured:
            return "its pieces fit together in none of the ways that were tried"
        found, fit = min(measured, key=lambda item: (not item[1].clean, item[0].gap.excess))
        self.found.add(self.kind, name, found, fit, "concatenation" if fit.sharded else None)
        return None

    def _agreeing(self, fit: Fit) -> list[tuple[Measured, str | None]]:
        """With sums, also their means: each part of a batch may have a mean loss of its own."""
        if not all(map(self._may_add, fit, self.calls)):
            return []
        ways = [(fit.pairs, "sum" if fit.summed else "concatenation" if fit.sharded else None)]
        for x, y in product(_weights(fit.a), _weights(fit.b)) if fit.summed else ():
            ours = [replace(whole, weight=x) for whole in fit.a.wholes]
            theirs = [replace(whole, weight=y) for whole in fit.b.wholes]
            ways.append((paired_ranks(ours, theirs), "mean"))
        measured = ((fits.worst(pairs, fits.in_order), how) for pairs, how in ways)
        return [(found, how) for found, how in measured if found and found.gap.agrees]

    def _may_add(self, placed: Placed, calls: Calls) -> bool:
        """Ranks with the same data must not return parts of a sum, unless they go on to add them up."""
        statistic = self.kind is Kind.WATCHED and placed.placement.numel == 1
        return not placed.adds_copies and (
            statistic or placed.awaits_sum or calls.dividing >= {*placed.summed}
        )

    def _must_agree(self, fit: Fit) -> bool:
        """Whether a gap under this placement is a difference, and not a placement that was not tried."""
        if fit.clean or fit.summed or self.kind is Kind.WATCHED:
            return fit.clean
        for placed, calls in zip(fit, self.calls, strict=True):
            pieces = placed.pieces
            statistic = not calls.dividing.union([pieces.calls]).isdisjoint(placed.stray)
            if statistic or (placed.stray and pieces.run.goes_into_sum(pieces.refs)):
                return False
        # A result may be meant for one rank alone.
        measured = (fits.in_order(x, y) for x, y in fit.pairs)
        return not any(found and found.gap.agrees for found in measured)


def _weights(placed: Placed) -> set[float]:
    """One over the number of terms along any of the summed axes, or all."""
    found = {1.0}
    for axis in placed.summed:
        found |= {weight / placed.pieces.extent(axis) for weight in found}
    return found

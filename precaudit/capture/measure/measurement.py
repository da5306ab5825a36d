"""What one call's own error is computed from: samples of its operands, results and shadows.

Every op has one `Measurement`. Only the moment at which its reference runs differs, and `Setup` chooses it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from precaudit.capture.devices.staging import Staging
from precaudit.capture.measure import reference, samples, sensitivity
from precaudit.capture.measure.jumps import Growth
from precaudit.capture.measure.reference import Cut, Found, Take
from precaudit.capture.measure.samples import MOST_KEPT, Sample
from precaudit.capture.measure.setups import Setup, Targets
from precaudit.capture.scan import whole
from precaudit.capture.scan.whole import Whole
from precaudit.records.ops import Site
from precaudit.rules.call import Call
from precaudit.rules.registry import Scale, Unsupported
from precaudit.rules.sampling import WHOLE, Piece


@dataclass(slots=True)
class Entry:
    """One result of a measurement, once it has a node. Of its shadow this keeps the sample."""

    site: Site
    node: int
    shadow: Tensor | None
    whole: Whole | None
    growth: Growth | None = None


class Measurement:
    """It takes the operands when it is made, which for an op in place has to be before that runs.

    A measurement that waits for the flush has copies, and keeps none of the run's tensors alive.
    """

    __slots__ = (
        "cuts",
        "entries",
        "found",
        "is_away",
        "reals",
        "setup",
        "take",
        "targets",
        "updates",
        "was",
    )

    targets: Targets
    updates: bool
    """The op changes values that were there, and the samples will say by how much."""

    def __init__(self, setup: Setup, call: Call, staging: Staging) -> None:
        self.setup = setup
        self.take: Take = Tensor.detach
        """What it keeps of a sample: a copy, or a view if it does not wait."""
        if setup.waits:
            self.take = setup.widen if setup.on_cpu else staging.take
        # Any operand may share memory with what is written.
        take = self._copy if setup.written and not setup.waits else self.take
        self.is_away = False
        """The device had no room for a copy of an operand, so the reference will run on the host."""
        self.cuts: list[Call] = []
        for piece, cuts in zip(setup.pieces, setup.cuts, strict=True):
            changed = call.replace(**piece.changes) if piece.changes else call
            self.cuts += [reference.cut_out(changed, cuts, take)]
        self.reals: dict[str, Tensor] = {}
        self.was: Tensor | None = None
        self.entries: dict[str, Entry] = {}
        self.found: dict[str, Found] | None = None

    def _copy(self, part: Tensor) -> Tensor:
        with suppress(torch.OutOfMemoryError):
            return part.clone()
        self.is_away = True
        return part.cpu()

    def keep_shadow(self, target: Tensor) -> None:
        """Copy the sample of the shadow that an op in place is about to change."""
        cuts = self.setup.cuts[0]
        part = cuts["self"](target) if "self" in cuts else target
        self.was = self.take(part) if self.setup.waits else self._copy(part)

    def evaluate(self) -> None:
        """Run the reference now: where the operands are or, if that device is full, on the host."""
        try:
            self.found = _references([self])
            return
        except torch.OutOfMemoryError:
            pass  # the error holds what was allocated, until this block ends
        self.evaluate_on_the_host()

    def evaluate_on_the_host(self) -> None:
        """The operands follow the results there."""
        self.found, self.reals = None, {name: real.cpu() for name, real in self.reals.items()}
        self.found = _references([self])


def with_equal_numbers(measurements: list[Measurement]) -> Iterable[list[Measurement]]:
    """Divide measurements that are otherwise alike into those that join. Their copies must have arrived."""
    names = measurements[0].setup.numbers
    if not names:
        return [measurements]
    groups = defaultdict(list)
    for measurement in measurements:
        numbers = [measurement.cuts[0].args[name].item() for name in names]
        groups[repr(numbers)].append(measurement)  # as text, 0.0 differs from -0.0, and NaN equals itself
    return groups.values()


def samples_of(measurements: Sequence[Measurement]) -> list[Sample]:
    """Of one measurement, or of several that join. Those have the same setup, and the same kinds of rows."""
    first = measurements[0]
    found, made = first.found or _references(measurements), []
    for name, entry in first.entries.items():
        if name not in found:
            if first.setup.is_optional:
                continue
            raise Unsupported(f"its reference gives no result for {name}")
        target, rows, more = first.targets.by_name[name], dict(found[name].rows), {}
        thin = first.setup.thin
        if found[name].scale is None or first.setup.is_foreign:
            more = _estimate(first, name, found[name], rows)
            # Another library's kernel may be wrong anywhere, so all that was computed is then judged.
            if first.setup.is_foreign and "terms" in more and rows["real"].numel() <= MOST_KEPT:
                thin = False
        elif first.setup.rounds_alpha:
            call, fmt = _operands(measurements, target.piece), target.description.working_format
            rows |= sensitivity.rounded_alpha(
                call, first.setup.rule, first.targets.blanks, name, rows["exact"], fmt
            )
        entries = [each.entries[name] for each in measurements]
        if entry.shadow is not None:
            rows["shadow"] = _stacked([each.shadow for each in entries], first.setup)
        matrices, step = samples.matrices(rows, len(measurements), thin)
        shared = target.description.fields(step) | more
        shared |= {"layout": tuple(rows), "scale": found[name].scale, "verified": not first.setup.exact}
        pairs = zip(entries, matrices, strict=True)
        made += [Sample(e.site, e.node, matrix, e.whole, e.growth, **shared) for e, matrix in pairs]
    return made


def _references(measurements: Sequence[Measurement]) -> dict[str, Found]:
    """For each result, its sample beside the same elements in fp64."""
    first = measurements[0]
    setup = first.setup
    found: dict[str, Found] = {}
    reals = first.reals
    if setup.joins:
        reals = {name: torch.stack([each.reals[name] for each in measurements]) for name in reals}
    if setup.exact:
        return {name: Found(WHOLE, {"real": real, "exact": real}, Scale(1)) for name, real in reals.items()}
    for i, piece in enumerate(setup.pieces):
        own = {name: real for name, real in reals.items() if first.targets.by_name[name].piece == i}
        if own:
            # The results are cut already, so the piece now stands for all of them.
            cut = Cut(Piece(trim=piece.trim), _operands(measurements, i))
            found.update(reference.references([cut], setup.rule, first.targets.blanks | own))
            if first.updates and i == 0:
                was = None if first.was is None else _stacked([each.was for each in measurements], setup)
                reference.add_earlier(found, cut, was)
    return found


def _operands(measurements: Sequence[Measurement], piece: int) -> Call:
    """The call of a piece, on the operands of all the measurements in fp64, where their results are."""
    setup, call = measurements[0].setup, measurements[0].cuts[piece]
    if setup.joins:
        rank = next(iter(measurements[0].reals.values())).ndim
        stacks: list[Tensor] = []
        for name, at in setup.places:
            given = [each.cuts[piece].args[name] for each in measurements]
            if name in setup.numbers:
                stacks.append(given[0])
            else:
                by_position = [given] if type(at) is int else zip(*given, strict=True)
                stacks += [_broadcasting(operands, rank) for operands in by_position]
        call = call.with_tensors(setup.places, stacks)
        if "memory_format" in call.args:  # which would mean other axes now
            call = call.replace(memory_format=None)
    if not setup.on_cpu and all(real.is_cpu for real in measurements[0].reals.values()):
        call = call.on_the_host()
    return reference.widened(call)


def _broadcasting(operands: Any, rank: int) -> Tensor:
    """Operands of one shape, stacked so that they broadcast against stacked results of that rank."""
    shape = operands[0].shape
    return torch.stack(operands).view(len(operands), *(1,) * (rank - len(shape)), *shape)


def _stacked(parts: list[Any], setup: Setup) -> Tensor:
    return torch.stack(parts) if setup.joins else parts[0]


def _estimate(measurement: Measurement, name: str, found: Found, rows: dict[str, Tensor]) -> dict[str, Any]:
    """Add to `rows` what it takes to judge an unusual error without a bound. Returns fields of the sample."""
    setup, target = measurement.setup, measurement.targets.by_name[name]
    fmt = target.description.working_format
    # A GPU is not waited for to learn whether one of torch's own ops needs it.
    if rows["real"].is_cpu or setup.is_foreign:
        error = whole.measure(rows["real"], rows["exact"])
        if setup.joins or not reference.is_unusual(error, fmt):
            # A long sum may make such an error, or another formula. The ops inside the kernel tell which.
            return {"is_unusual": setup.is_foreign and reference.exceeds_an_approximation(error, fmt)}
    if found.scale is not None:
        return {"is_unusual": True}
    cut = Cut(Piece(trim=setup.pieces[target.piece].trim), _operands([measurement], target.piece))
    allowed = sensitivity.allowed(cut, setup.rule, measurement.targets.blanks, name, target.terms, fmt)
    rows |= allowed
    return {"is_unusual": True, "terms": target.terms} if allowed else {"is_unusual": True}

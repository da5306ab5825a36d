"""What one call's own error is computed from: samples of its operands, results and shadows.

Every op has one `Measurement`. Only the moment at which its reference runs differs, and `Setup` chooses it.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from precaudit.capture.devices.staging import Staging
from precaudit.capture.measure import reference, samples, sensitivity
from precaudit.capture.measure.reference import Cut, Found
from precaudit.capture.measure.samples import MOST_KEPT, Sample
from precaudit.capture.scan import whole
from precaudit.capture.scan.whole import Whole
from precaudit.records.ops import Site
from precaudit.rules.call import Call, tensors_in, wide_dtype
from precaudit.rules.registry import Results, Rule, Scale, Unsupported
from precaudit.rules.sampling import SMALL, WHOLE, Piece, Selector, sample_of

MOST_SENT = 1 << 17
"""Elements of one call to send to the host. It would take longer over more than the GPU's launches do."""
_WIDEST = (torch.float64, torch.complex128)
_JOINED = (torch.float32, torch.float16, torch.bfloat16)
"""Not fp64: a vectorised loop and its tail can differ in the last bit, which would look like an error."""
_CPU = torch.device("cpu")
_SHAPE = attrgetter("shape")


class Target:
    """Where the measured elements of one result are, and what its sample says about it."""

    def __init__(self, name: str, real: Tensor, call: Call, piece: int, selector: Selector) -> None:
        self.piece, self.selector = piece, selector
        self.is_sampled = real.numel() > SMALL or selector != WHOLE
        self.description = samples.Description(name, real, call, selector)
        self.terms = sensitivity.terms(call.tensors(), real)


class Setup:
    """How to measure the calls that have one op, and the same layouts and other arguments."""

    def __init__(self, call: Call, rule: Rule, exhaustive: bool, results: Results, *, exact: bool) -> None:
        """An op that is `exact` by definition needs no operands. One in place has no `results` yet."""
        self.rule, self.exact, self.thin = rule, exact, not (exhaustive or rule.sparse)
        self.is_foreign = call.op.namespace != "aten"
        self.written = rule.written(call)
        self.pieces = () if exact else reference.pieces(call, rule, exhaustive)
        self.on_cpu = all(tensor.is_cpu for tensor in results.values() or call.tensors())
        self.joins = exact or (not exhaustive and _can_be_joined(call, rule, results))
        """One reference serves all of them, at the flush. An optimizer runs the same ops on many tensors."""
        self.waits = self.joins or (not self.on_cpu and self._is_worth_sending(call, results))
        """The reference runs at the flush, on the host. On a GPU it would take dozens of small kernels."""
        self.is_copied_whole = self.joins and self.on_cpu and not exact and not self.pieces[0].cuts
        changes = (value for piece in self.pieces for value in piece.changes.values())
        self.is_reusable = not any(isinstance(value, Tensor) for value in changes)
        """A piece may hold values that it has picked from this call."""
        self._shapes: tuple[torch.Size, ...] | None = None
        self._targets: dict[str, Target] = {}
        self.blanks: dict[str, Tensor] = {}
        """An empty tensor for each result, in order. The first one's dtype tells what the op returns."""

    def _is_worth_sending(self, call: Call, results: Results) -> bool:
        if not _is_portable(call, self.rule, results):
            return False
        count = 0
        for piece in self.pieces:
            count += sum(map(Tensor.numel, reference.cut_out(call, piece).tensors()))
            for name, real in results.items():
                selector = reference.selector_of(piece, name)
                if selector is not None and reference.is_recorded(name, real, self.rule):
                    count += selector(real).numel()
        return count <= MOST_SENT

    def targets(self, call: Call, results: Results, recorded: Sequence[str]) -> dict[str, Target]:
        """Of the `recorded` results, those that a piece computes. Only few ops' shapes depend on values."""
        shapes = tuple(map(_SHAPE, results.values()))
        if shapes != self._shapes:
            targets = {}
            for name in recorded:
                if self.exact:
                    targets[name] = Target(name, results[name], call, 0, sample_of(results[name]))
                for i, piece in enumerate(self.pieces):
                    if (selector := reference.selector_of(piece, name)) is not None:
                        targets[name] = Target(name, results[name], call, i, selector)
            self.blanks = {name: torch.empty(0, dtype=t.dtype, device=_CPU) for name, t in results.items()}
            self._shapes, self._targets = shapes, targets
        return self._targets


def _is_portable(call: Call, rule: Rule, results: Results) -> bool:
    """Whether the op's reference exists on the CPU, and means the same there."""
    if call.op.namespace != "aten" or call.op.outs or not (rule.scale or rule.elementwise):
        return False
    if rule.patches and rule.patches(call):  # of two writes to one place, each device may keep another
        return False
    # Two devices differ in fp64's last bits, which would look like the error of an op that runs in fp64.
    return not any(t.dtype in _WIDEST for t in (*results.values(), *call.tensors()) if not t.is_cpu)


def _can_be_joined(call: Call, rule: Rule, results: Results) -> bool:
    """Whether the op gives the same on operands that are stacked along a new first axis."""
    operands = call.tensors()
    if not (rule.elementwise and rule.scale and operands and _is_portable(call, rule, results)):
        return False
    if call.get("rounding_mode"):  # it has no bound then, and so may need an estimate of its own
        return False
    result = next(iter(results.values()), operands[0])
    if result.dtype not in _JOINED or not result.numel() or len(results) > 1:
        return False
    if "value" in call.op.tensors or (rule.split and any(isinstance(x, Tensor) for x in call.args.values())):
        return False  # as a fill or beside lists, a tensor stands for one number
    for operand in operands:
        is_a_number = operand.ndim == 0 < result.ndim  # which some ops take in no other shape
        if is_a_number or operand.ndim > result.ndim or operand.device != result.device:
            return False
        if operand.dtype in _WIDEST or operand.is_complex():
            return False
    return True


@dataclass(slots=True)
class Entry:
    """One result of a measurement, once it has a node and a shadow."""

    site: Site
    node: int
    shadow: Tensor | None
    whole: Whole | None
    given: Sequence[Whole] | None


class Measurement:
    """It takes the operands when it is made, which for an op in place has to be before that runs.

    A measurement that waits for the flush has copies, and keeps none of the run's tensors alive.
    """

    __slots__ = (
        "_is_away",
        "_take",
        "cuts",
        "entries",
        "found",
        "optional",
        "reals",
        "setup",
        "targets",
        "updates",
        "was",
    )

    def __init__(self, setup: Setup, call: Call, staging: Staging) -> None:
        self.setup = setup
        self._take: Callable[[Tensor], Tensor] = _view
        if setup.waits:
            self._take = _widened if setup.on_cpu else staging.take
        # Any operand may share memory with what is written.
        take = self._copy if setup.written and not setup.waits else self._take
        self._is_away = False
        """The device had no room for a copy of an operand, so the reference will run on the host."""
        self.cuts = [reference.cut_out(call, piece, take) for piece in setup.pieces]
        self.reals: dict[str, Tensor] = {}
        self.was: Tensor | None = None
        self.entries: dict[str, Entry] = {}
        self.found: dict[str, Found] | None = None

    def _copy(self, part: Tensor) -> Tensor:
        with suppress(torch.OutOfMemoryError):
            return part.clone()
        self._is_away = True
        return part.cpu()

    def keep_shadow(self, target: Tensor) -> None:
        """Copy the sample of the shadow that an op in place is about to change."""
        part = self.setup.pieces[0].cuts.get("self", WHOLE)(target)
        self.was = self._take(part) if self.setup.waits else self._copy(part)

    def take_results(self, call: Call, results: Results, recorded: Sequence[str], updates: bool) -> None:
        """If the op `updates` values that were there, the samples will say what it changed."""
        self.targets, self.updates = self.setup.targets(call, results, recorded), updates
        self.optional = "output_mask" in call.op.names or bool(self.setup.rule.outputs)
        for name, target in self.targets.items():
            self.reals[name] = self._take(target.selector(results[name]))
        if self._is_away:
            self.reals = {name: real.cpu() for name, real in self.reals.items()}

    def add(self, name: str, entry: Entry) -> None:
        """The entry comes with the whole shadow, and keeps its sample."""
        if entry.shadow is not None:
            entry.shadow = self._take(self.targets[name].selector(entry.shadow))
        self.entries[name] = entry

    def evaluate(self) -> None:
        """Run the reference now: where the operands are or, if that device is full, on the host."""
        with suppress(torch.OutOfMemoryError):
            self.found = _references([self])
        if self.found is None:
            self.evaluate_on_the_host()

    def evaluate_on_the_host(self) -> None:
        """The operands follow the results there."""
        self.found, self.reals = None, {name: real.cpu() for name, real in self.reals.items()}
        self.found = _references([self])


def samples_of(measurements: Sequence[Measurement]) -> list[Sample]:
    """Of one measurement, or of several that join. Those have the same setup, and the same kinds of rows."""
    first = measurements[0]
    found, made = first.found or _references(measurements), []
    for name, entry in first.entries.items():
        if name not in found:
            if first.optional:
                continue
            raise Unsupported(f"its reference gives no result for {name}")
        target, rows, more = first.targets[name], dict(found[name].rows), {}
        thin = first.setup.thin
        if found[name].scale is None or first.setup.is_foreign:
            more = _estimate(first, name, found[name], rows)
            # Another library's kernel may be wrong anywhere, so all that was computed is then judged.
            if first.setup.is_foreign and "terms" in more and rows["real"].numel() <= MOST_KEPT:
                thin = False
        entries = [each.entries[name] for each in measurements]
        if entry.shadow is not None:
            rows["shadow"] = _stacked([each.shadow for each in entries], first.setup)
        matrices, step = samples.matrices(rows, len(measurements), thin)
        shared = target.description.fields(step) | more
        shared |= {"layout": tuple(rows), "scale": found[name].scale, "verified": not first.setup.exact}
        for each, matrix in zip(entries, matrices, strict=True):
            made.append(Sample(each.site, each.node, matrix, each.whole, each.given, **shared))
    return made


def _references(measurements: Sequence[Measurement]) -> dict[str, Found]:
    """For each result, its sample beside the same elements in fp64."""
    first = measurements[0]
    setup = first.setup
    found: dict[str, Found] = {}
    reals = {name: _stacked([each.reals[name] for each in measurements], setup) for name in first.reals}
    if setup.exact:
        return {name: Found(WHOLE, {"real": real, "exact": real}, Scale(1)) for name, real in reals.items()}
    for i, piece in enumerate(setup.pieces):
        own = {name: real for name, real in reals.items() if first.targets[name].piece == i}
        if own:
            # The results are cut already, so the piece now stands for all of them.
            cut = Cut(Piece(trim=piece.trim), _operands(measurements, i))
            found.update(reference.references([cut], setup.rule, setup.blanks | own))
            if first.updates and i == 0:
                was = None if first.was is None else _stacked([each.was for each in measurements], setup)
                reference.add_earlier(found, cut, was)
    return found


def _operands(measurements: Sequence[Measurement], piece: int) -> Call:
    """The call of a piece, on the operands of all the measurements in fp64, where their results are."""
    setup, call = measurements[0].setup, measurements[0].cuts[piece]
    if setup.joins:
        rank = next(iter(measurements[0].reals.values())).ndim
        args = dict(call.args)
        for name in call.op.tensors:
            given: list[Any] = [each.cuts[piece].args.get(name) for each in measurements]
            if isinstance(given[0], Tensor):
                args[name] = _broadcasting(given, rank)
            elif tensors_in(given[0]):
                args[name] = [_broadcasting([items[0] for items in given], rank)]
        if "memory_format" in args:  # which would mean other axes now
            args["memory_format"] = None
        call = Call(call.op, args)
    if not setup.on_cpu and all(real.is_cpu for real in measurements[0].reals.values()):
        call = call.on_the_host()
    return reference.widened(call)


def _broadcasting(operands: list[Any], rank: int) -> Tensor:
    """Operands of one shape, stacked so that they broadcast against stacked results of that rank."""
    shape = operands[0].shape
    return torch.stack(operands).view(len(operands), *(1,) * (rank - len(shape)), *shape)


def _stacked(parts: list[Any], setup: Setup) -> Tensor:
    return torch.stack(parts) if setup.joins else parts[0]


def _estimate(measurement: Measurement, name: str, found: Found, rows: dict[str, Tensor]) -> dict[str, Any]:
    """Add to `rows` what it takes to judge an unusual error without a bound. Returns fields of the sample."""
    setup, target = measurement.setup, measurement.targets[name]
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
    allowed = sensitivity.allowed(cut, setup.rule, setup.blanks, name, target.terms, fmt)
    rows |= allowed
    return {"is_unusual": True, "terms": target.terms} if allowed else {"is_unusual": True}


def _view(part: Tensor) -> Tensor:
    return part


def _widened(part: Tensor) -> Tensor:
    """A later cast could meet another `set_flush_denormal`."""
    return part.to(wide_dtype(part.dtype), copy=True)

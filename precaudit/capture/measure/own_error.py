"""Measuring one call's own error: a sample, a scan of all elements, and a closer look if they differ."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from operator import attrgetter

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.devices import allocation
from precaudit.capture.measure import reference, samples, sensitivity
from precaudit.capture.measure.jumps import Growth
from precaudit.capture.measure.ledger import Ledger
from precaudit.capture.measure.measurement import Entry, Measurement, samples_of
from precaudit.capture.measure.reference import Cut, Found
from precaudit.capture.measure.samples import MOST_KEPT, Sample
from precaudit.capture.measure.setups import Setup, Targets
from precaudit.capture.scan import whole
from precaudit.capture.scan.whole import Whole
from precaudit.numerics.formats import Format
from precaudit.records.ops import Inside, Site
from precaudit.records.soundness import seen_inside
from precaudit.rules.call import Call
from precaudit.rules.registry import Results, Rule
from precaudit.rules.sampling import Grid, along

LookInside = Callable[[Call, Rule, Results, Results], dict[str, tuple[Inside, Format]]]
"""Takes a call, its real results and their fp64 values, and says what the kernel does for each."""

_ARRIVED = attrgetter("arrived")


class OwnError:
    """Made before an op that writes in place, and after any other. Its methods are called in their order."""

    def __init__(
        self, setup: Setup, call: Call, site: Site, ledger: Ledger, look_inside: LookInside | None
    ) -> None:
        """Without `look_inside` there is no shadow."""
        self.setup, self.call, self.ledger, self.look_inside = setup, call, ledger, look_inside
        self.site, self.measurement = site, Measurement(setup, call, ledger.staging)
        is_doubted = bool(ledger.unexplained) and not setup.written and site.place in ledger.unexplained
        self.looks = setup.on_cpu or setup.is_foreign or is_doubted
        """It sees each scan while the inputs are there. On a GPU that takes a wait, which torch's own ops get
        only where a flush has shown a jump, and if they leave their inputs as they were."""
        self.original = _kept(call, setup) if setup.overwritten and look_inside and self.looks else call
        self.samples: list[Sample] = []
        """Those that did not wait for the flush."""
        self.has_grown = False
        """A result is seen to be far less accurate than the inputs were."""
        self._shadows: dict[str, Tensor] = {}

    def evaluate(self, results: Results, targets: Targets, updates: bool) -> None:
        """Sample the results, and run the reference unless that waits for the flush."""
        self.results, measurement = results, self.measurement
        measurement.targets, measurement.updates = targets, updates
        take = Tensor.cpu if measurement.is_away else measurement.take
        for name in targets.by_name:
            select = targets.by_name[name].select
            measurement.reals[name] = take(select(results[name]) if select else results[name])
        if not self.setup.waits:
            measurement.evaluate()
        self.covered = targets.by_name if measurement.found is None else measurement.found
        """The names of the results that it measures."""

    def add(self, key: int, name: str, shadow: Tensor | None, given: Sequence[Whole]) -> Whole | None:
        """Give a result its node and its shadow. `given` are the errors of the op's inputs.

        If it was only sampled and differs from its shadow, this returns the error of all its elements.
        """
        measurement = self.measurement
        real, target = self.results[name], measurement.targets.by_name[name]
        scanned = self.ledger.scanner.scan(real, shadow) if target.is_sampled or self.setup.exact else None
        part = (
            None if shadow is None else measurement.take(target.select(shadow) if target.select else shadow)
        )
        entry = measurement.entries[name] = Entry(self.site, key, part, scanned)
        if scanned is None or shadow is None or shadow is real:
            return None
        growth = entry.growth = Growth(scanned, given, target.description.floor, self.setup.exact)
        if self.looks:
            self._shadows[name] = shadow
            if self.ledger.staging.used and not (self.setup.on_cpu and all(map(_ARRIVED, given))):
                self.ledger.staging.wait()
            growth.cleared = not growth.is_large()
            self.has_grown = self.has_grown or not growth.cleared
        elif self.setup.may_jump:
            with suppress(torch.OutOfMemoryError):
                growth.own = self.ledger.scanner.scan(real, self._exact[name])
        return scanned

    def finish(self) -> None:
        """Hand the measurement or its samples to the ledger, and look closer where an error has jumped."""
        if self.setup.waits and not self.has_grown:
            self.ledger.add_measurement(self.measurement)
            return
        self.samples = samples_of([self.measurement]) if self.setup.on_cpu else self._samples_with_room()
        for i, sample in enumerate(self.samples[:]):
            if sample.is_unusual:
                self.samples[i] = sample = self._with_inside(sample)
            if self.has_grown and sample.growth and sample.jump():
                # Without room, torch's own op stays unexplained, and another library's is unchecked.
                with nullcontext() if self.setup.is_foreign else suppress(torch.OutOfMemoryError):
                    self._look_closer(sample)
                    sample.growth.remeasured = True
            self.ledger.add_sample(sample)

    def _samples_with_room(self) -> list[Sample]:
        with suppress(torch.OutOfMemoryError):
            return samples_of([self.measurement])
        self.measurement.evaluate_on_the_host()
        return samples_of([self.measurement])

    def _look_closer(self, sampled: Sample) -> None:
        """Measure every element. Mostly the op has only amplified the error that it was given."""
        name, fmt = sampled.output, sampled.working_format
        real, rule = self.results[name], self.setup.rule
        if not whole.exceeds(self._error_in_full(name), [], 0 if self.setup.exact else fmt.unit_roundoff):
            return
        found = _around_worst(dict(reference.references([self._everything], rule, self.results))[name])
        terms = 0
        if found.scale is None and (self.setup.is_foreign or _is_unusual(found, fmt)):
            guessed = sensitivity.terms(self.call.tensors(), real)
            allowed = sensitivity.allowed(self._everything, rule, self.results, name, guessed, fmt)
            found.rows.update({key: found.selector(row) for key, row in allowed.items()})
            terms = guessed if allowed else 0
        elif found.scale is not None and self.setup.rounds_alpha:
            moved = sensitivity.rounded_alpha(
                self._everything.call, rule, self.results, name, self._exact[name], fmt
            )
            found.rows.update({key: found.selector(row) for key, row in moved.items()})
        closer = samples.sample(sampled.site, sampled.node, name, found, real, self._shadows[name], self.call)
        closer.whole, closer.terms = sampled.whole, terms
        self.samples.append(self._with_inside(closer))
        self.ledger.add_closer_look(self.samples[-1])

    def _error_in_full(self, name: str) -> Whole:
        error = self.ledger.scanner.scan(self.results[name], self._exact[name])
        if not error.arrived:
            self.ledger.staging.wait()
        return error

    def _with_inside(self, sample: Sample) -> Sample:
        """The sample, with what the ops inside another library's kernel show about it."""
        inside = self._inside.get(sample.output) if self.setup.is_foreign and self.look_inside else None
        if inside is None:
            return sample
        seen, fmt = inside
        narrowest = fmt if fmt.precision < sample.working_format.precision else sample.working_format
        if sample.growth:
            sample.growth.floor = narrowest.unit_roundoff
        return replace(sample, inside=seen_inside(seen, fmt, sample.working_format), working_format=narrowest)

    @cached_property
    def _everything(self) -> Cut:
        return reference.cut(self.original, self.setup.rule)

    @cached_property
    def _exact(self) -> dict[str, Tensor]:
        return reference.evaluate(self._everything.call, self.setup.rule, self.results)

    @cached_property
    def _inside(self) -> dict[str, tuple[Inside, Format]]:
        assert self.look_inside is not None
        return self.look_inside(self.original, self.setup.rule, self.results, self._exact)


def _is_unusual(found: Found, fmt: Format) -> bool:
    return reference.is_unusual(whole.measure(found.rows["real"], found.rows["exact"]), fmt)


def _kept(call: Call, setup: Setup) -> Call:
    """The call with copies of what it is about to overwrite, for the few ops that get a closer look."""
    tensors = call.tensors()[:]
    storages = list(map(_torch.storage_id, tensors))
    written = {storages[i] for i, is_written, _ in setup.overwritten if is_written}
    for i, _, is_read in setup.overwritten:
        if is_read and storages[i] in written:
            tensors[i] = allocation.clone(tensors[i])
    return call.with_tensors(setup.places, tensors)


def _around_worst(found: Found) -> Found:
    real = found.rows["real"]
    if real.numel() <= MOST_KEPT:
        return found
    dim = max(range(real.dim()), key=real.size)
    errors = (real - found.rows["exact"]).abs().nan_to_num_(torch.inf)
    worst = int(torch.unravel_index(errors.argmax(), real.shape)[dim])
    length = max(1, real.shape[dim] * MOST_KEPT // real.numel())
    start = worst - worst % length
    slab: Grid = along({dim: slice(start, start + length)})
    return Found(slab, {name: slab(row) for name, row in found.rows.items()}, found.scale)

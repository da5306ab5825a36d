"""Gathering what one call's own error is computed from, and looking closer where a sample is not enough."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.devices import allocation
from precaudit.capture.measure import batched, deferred, reference, sensitivity
from precaudit.capture.measure.deferred import Deferred
from precaudit.capture.measure.reference import Cut, Found
from precaudit.capture.measure.samples import Extremes, Sample
from precaudit.capture.measure.watching import Watch, arrived
from precaudit.capture.record.builder import TraceBuilder
from precaudit.capture.scan import whole
from precaudit.capture.scan.whole import Whole
from precaudit.numerics.formats import Format
from precaudit.records.ops import Inside, Site
from precaudit.records.soundness import seen_inside
from precaudit.rules.call import Call, map_tensors, tensors_in
from precaudit.rules.registry import Results, Rule
from precaudit.rules.sampling import SMALL, WHOLE, Grid, along

LookInside = Callable[[Call, Rule, Results, Results], dict[str, tuple[Inside, Format]]]
"""Takes a call, its real results and their fp64 values, and says what the kernel does for each."""
Seen = Callable[[], tuple[Tensor, Tensor] | None]
"""Gives a result's measured elements and their shadows, once they have arrived."""

MOST_KEPT = 1 << 23
"""Elements of one result to keep for its statistics. Of a larger one, those around the worst are kept."""


class OwnError:
    """Copies the inputs when it is made, which for an in-place op has to be before that runs."""

    def __init__(
        self,
        call: Call,
        rule: Rule,
        exhaustive: bool,
        look_inside: LookInside | None,
        builder: TraceBuilder,
        results: Results,
        *,
        exact: bool = False,
    ) -> None:
        """An op that is `exact` by definition needs no inputs. Without `look_inside` there is no shadow.

        There are no `results` yet if the op writes in place.
        """
        self.call, self.rule, self.thin = call, rule, not (exhaustive or rule.sparse)
        self.look_inside, self.exact = look_inside, exact
        self.builder, self.staging = builder, builder.staging
        self.operands = None if exact or exhaustive else batched.take(call, rule, self.staging)
        self.cuts: list[Cut] | None = None
        self.deferred: Deferred | None = None
        if not (exact or self.operands):
            self._cut(exhaustive, results)
        self.original = _kept(call, rule) if look_inside and rule.written(call) else call
        self.results: dict[str, Tensor] = {}
        self.found: dict[str, Found] = {}
        self.was: Tensor | None = None
        self.samples: list[Sample] = []
        self.real_row: Tensor | None = None
        """What was handed to the builder, as samples or to a batch. It shows whether to keep the inputs."""

    def _cut(self, exhaustive: bool, results: Results) -> None:
        """Copy the inputs of the pieces: to the host if they are a GPU's and small, or else to fp64."""
        call, rule = self.call, self.rule
        if _on_cpu(results.values() or call.tensors()) or not deferred.is_portable(call, rule, results):
            self.cuts = reference.cut(call, rule, exhaustive)
            return
        parts = reference.parts(call, rule, exhaustive)
        if deferred.is_small(parts, rule, results):
            self.deferred = Deferred(parts, rule, self.thin, self.staging)
        else:
            copy = bool(rule.written(call))
            self.cuts = [Cut(piece, reference.widened(part, copy=copy)) for piece, part in parts]

    def keep_shadow(self, target: Tensor) -> None:
        """Copy the sample of the shadow that an in-place op is about to change."""
        if self.operands:
            self.was = batched.copy(target, self.operands.selector, self.staging)
        elif self.deferred:
            self.deferred.was = self.staging.take(
                self.deferred.parts[0].piece.cuts.get("self", WHOLE)(target)
            )
        elif self.cuts:
            self.was = self.cuts[0].piece.cuts.get("self", WHOLE)(target).clone()

    def evaluate(self, results: dict[str, Tensor], recorded: list[str], updates: bool) -> None:
        """Run the reference, unless that waits for a flush. If the op `updates`, keep what it changed."""
        self.results = results
        if self.cuts:
            self.found = dict(reference.references(self.cuts, self.rule, results))
            if updates:
                reference.add_earlier(self.found, self.cuts[0], self.was)
        elif self.deferred:
            self.deferred.expect(self.call, results, recorded, updates)
        elif not self.operands:
            self.found = {name: reference.moved(results[name]) for name in recorded}

    def covers(self, name: str) -> bool:
        return self.operands is not None or name in (self.deferred.places if self.deferred else self.found)

    def record(
        self, site: Site, key: int, name: str, shadow: Tensor | None, given: list[Whole | Watch]
    ) -> Whole | Watch | None:
        """Hand one result's measured elements to the builder. `given` are the errors of the op's inputs.

        For a result that was only sampled, it returns the error of all its elements.
        """
        real = self.results[name]
        watched: Whole | Watch | None = None
        if shadow is not None and shadow is not real and self._is_sampled(name):
            # For another library's op the host waits, so that it can look closer while the inputs are there.
            if real.is_cpu or self.call.op.namespace != "aten":
                watched = whole.measure(real, shadow, self.builder.twins)
            else:
                watched = Watch(real, shadow, self.staging)
        seen = self._hand_over(site, key, name, shadow, watched)
        if watched is None:
            if self.builder.windowed and real.is_floating_point() and real.element_size() > 1:
                self.builder.fill_later(key, "largest", float, real.nan_to_num(0, 0, 0).abs().max())
            return None
        builder, floor = self.builder, reference.working_format(self.call, real).unit_roundoff
        if isinstance(watched, Watch):  # by the time that a jump shows, the inputs for a closer look are gone
            builder.fill_later(key, "largest", lambda watch: watch.result().largest, watched)
            builder.fill_later(key, "unexplained", partial(_jumped, given, seen, floor), watched)
            return watched
        builder.fill_later(key, "largest", float, watched.largest)
        if _jumped(given, seen, floor, watched):
            builder.fill_later(key, "remeasured", bool, True)
            self._measure_in_full(site, key, name, shadow, floor)
        return watched

    def _is_sampled(self, name: str) -> bool:
        if self.results[name].numel() > SMALL:
            return True
        if self.deferred:
            return self.deferred.places[name][1] != WHOLE
        return self.operands is None and self.found[name].selector != WHOLE

    def _hand_over(
        self, site: Site, key: int, name: str, shadow: Tensor | None, watched: Whole | Watch | None
    ) -> Seen:
        real, builder = self.results[name], self.builder
        # A watch has the extremes already, and a result that is known to be finite needs none.
        extremes: Extremes | None = list(watched.extremes) if isinstance(watched, Watch) else None
        searched = extremes is not None or (isinstance(watched, Whole) and watched.finite)
        if self.operands is None and self.deferred is None:
            found = self.found[name]
            sample = reference.sample(site, key, name, found, real, shadow, self.call, self.thin, searched)
            sample = self._supported(sample, found, shadow, self.cuts or [])
            sample.extremes = extremes or sample.extremes
            builder.add_sample(sample)
            self.samples += [sample] * real.is_cpu
            return sample.real_and_shadow
        if not searched and self._is_sampled(name):
            extremes = builder.staged(reference.extremes(real, shadow))
        if self.operands is not None:
            return self._add_to_batch(site, key, name, shadow, extremes)
        assert self.deferred is not None
        if not self.deferred.results:
            builder.add_deferred(self.deferred)
        self.deferred.add(site, key, name, self.call, real, shadow, extremes)
        return partial(self.deferred.real_and_shadow, name)

    def _add_to_batch(
        self, site: Site, key: int, name: str, shadow: Tensor | None, extremes: Extremes | None
    ) -> Seen:
        assert self.operands is not None
        real, selector = self.results[name], self.operands.selector
        rows = {"real": batched.copy(real, selector, self.staging)}
        self.real_row = rows["real"]
        if shadow is not None:
            rows["shadow"] = batched.copy(shadow, selector, self.staging)
        if self.was is not None:
            rows["was"] = self.was
        result = batched.Result(site, key, tuple(real.shape), selector, extremes)
        self.builder.add_to_batch(result, name, self.operands, rows, real.is_cpu)
        return lambda: (rows["real"], rows["shadow"])

    @cached_property
    def _everything(self) -> Cut:
        return reference.cut(self.original, self.rule, exhaustive=True)[0]

    @cached_property
    def _exact(self) -> dict[str, Tensor]:
        return reference.evaluate(self._everything.call, self.rule, self.results)

    def _measure_in_full(self, site: Site, key: int, name: str, shadow: Tensor | None, floor: float) -> None:
        """The error against the shadow jumped. Mostly the op only amplified what it was given."""
        real = self.results[name]
        if not whole.exceeds(whole.measure(real, self._exact[name], self.builder.twins), [], floor):
            return
        found = dict(reference.references([self._everything], self.rule, self.results))[name]
        sample = reference.sample(site, key, name, _around_worst(found), real, shadow, self.call, False)
        cuts = [self._everything]
        self.samples.append(self._supported(sample, _around_worst(found), shadow, cuts, jumped=True))
        self.builder.add_closer_look(self.samples[-1])

    def _supported(
        self, sample: Sample, found: Found, shadow: Tensor | None, cuts: list[Cut], *, jumped: bool = False
    ) -> Sample:
        """The sample, with what it takes to judge an unusual error where no bound settles it."""
        foreign = self.call.op.namespace != "aten"
        if found.scale is not None and not foreign:
            return sample
        name, fmt = sample.output, sample.working_format
        real = self.results[name]
        if real.is_cpu and not (foreign and jumped):
            error = whole.measure(found.rows["real"], found.rows["exact"])
            if not reference.is_unusual(error, fmt):
                return sample
        inside = self._inside.get(name) if foreign and real.is_cpu and self.look_inside else None
        if inside:
            narrowest = min(fmt, inside[1], key=_precision)
            sample = replace(sample, inside=seen_inside(*inside, fmt), working_format=narrowest)
        if found.scale is not None:
            return sample
        terms = sensitivity.terms(self.call.tensors(), real)
        allowed = sensitivity.allowed(cuts, self.rule, self.results, name, terms, fmt)
        if not allowed:
            return sample
        if allowed["allowed"].shape != found.rows["exact"].shape:
            allowed = {key: found.selector(row) for key, row in allowed.items()}
        rows = found._replace(rows=found.rows | allowed)
        thin = sample.step > 1 and not (foreign and found.rows["exact"].numel() <= MOST_KEPT)
        again = reference.sample(sample.site, sample.node, name, rows, real, shadow, self.call, thin)
        return replace(again, terms=terms, inside=sample.inside, working_format=sample.working_format)

    @cached_property
    def _inside(self) -> dict[str, tuple[Inside, Format]]:
        assert self.look_inside is not None
        return self.look_inside(self.original, self.rule, self.results, self._exact)


def _precision(fmt: Format) -> int:
    return fmt.precision


def _on_cpu(tensors: Iterable[Tensor]) -> bool:
    for tensor in tensors:  # noqa: SIM110  (twice as quick, and most ops come here)
        if not tensor.is_cpu:
            return False
    return True


def _jumped(given: list[Whole | Watch], seen: Seen, floor: float, watched: Whole | Watch) -> bool:
    """Whether the error of all elements is far beyond that of the inputs, and the sample does not show it."""
    error, *causes = arrived([watched, *given])
    if not whole.exceeds(error, causes, floor):
        return False
    rows = seen()
    return rows is None or whole.exceeds(error, [*causes, whole.measure(*rows)], floor)


def _kept(call: Call, rule: Rule) -> Call:
    """The call with copies of what it is about to overwrite, for the few ops that get a closer look."""
    if call.op.namespace == "aten" and not any(t.is_cpu and t.numel() > SMALL for t in call.tensors()):
        return call
    written = [t for name in rule.written(call) for t in tensors_in(call.args.get(name))]
    memories, unread = set(map(_torch.storage_id, written)), (*rule.overwrites, *call.op.outs)

    def copy(tensor: Tensor) -> Tensor:
        return allocation.clone(tensor) if _torch.storage_id(tensor) in memories else tensor

    read = [name for name in call.op.tensors if name in call.args and name not in unread]
    return call.replace(**{name: map_tensors(copy, call.args[name]) for name in read})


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

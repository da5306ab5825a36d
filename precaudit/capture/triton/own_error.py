"""A launch's own errors: its results against its twin's on the same inputs, in every written element."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from precaudit.capture.measure import choices, reference, samples, sensitivity
from precaudit.capture.measure.samples import MOST_KEPT, Sample
from precaudit.capture.scan import whole
from precaudit.capture.scan.whole import Whole
from precaudit.capture.triton.launch import view_like
from precaudit.capture.triton.twin import Twin
from precaudit.errors import Unsupported
from precaudit.numerics.formats import FP32, FP64, format_of
from precaudit.numerics.rounding import difference
from precaudit.records.ops import Inside, Site
from precaudit.rules.sampling import SMALL, WHOLE, Picked, Selector, comb_step, sample_of

_RACES = "its integer results depend on the order in which its atomics ran"


@dataclass
class Result:
    """One argument that a launch wrote to."""

    name: str
    storage: int
    real: Tensor
    exact: Tensor
    written: Tensor
    """Which of its elements."""
    has_gaps: bool
    """The others may hold no values."""
    rows: dict[str, Tensor] = field(default_factory=dict)
    """If its error is unusual, what rounding explains in each written element."""
    cancels: bool = False

    def error(self, true: Tensor) -> Whole:
        return whole.measure(self.real[self.written], true[self.written])

    def is_moved_by(self, other: Tensor) -> bool:
        """Whether another run of the twin gave other values, beyond what the order of atomics does."""
        ours, theirs = self.exact[self.written], other[self.written]
        if not ours.is_floating_point():
            return not ours.equal(theirs)
        return whole.measure(ours, theirs).rel > math.sqrt(FP64.eps)


class OwnErrors:
    def __init__(self, twin: Twin, given: list[Tensor], results: list[Result], exhaustive: bool) -> None:
        self.twin, self.given, self.exhaustive = twin, given, exhaustive
        self.tensors = list(twin.launch.tensors.values())
        formats = filter(None, (format_of(tensor.dtype) for tensor in self.tensors))
        self.format = min(formats, key=lambda fmt: fmt.precision, default=FP32)
        """The narrowest of its tensors'. A kernel that is given one may compute in it."""
        self.unusual = {result.name: result for result in results if self._is_unusual(result)}
        self.movements: dict[str, Tensor] = {}

    def _is_unusual(self, result: Result) -> bool:
        if result.real.is_floating_point():
            return reference.is_unusual(result.error(result.exact), self.format)
        return not result.real[result.written].equal(result.exact[result.written])

    @property
    def _may_race(self) -> bool:
        return self.twin.facts.races and not self.twin.launch.is_interpreted

    def estimate(self) -> None:
        """Find what rounding the arguments does to the unusual results. It stands in for a bound."""
        if not self.unusual:
            return
        if self._may_race and not all(result.real.is_floating_point() for result in self.unusual.values()):
            raise Unsupported(_RACES)
        exact = {name: result.exact[result.written] for name, result in self.unusual.items()}
        self.movements = sensitivity.movements_of(self._on_nudged, exact, self.format)
        rounded = [
            self._unusual_of(self.twin(self.given, change))
            for change in sensitivity.rounded_scalars(self.twin.launch.floats, self.format)
        ]
        noise = sensitivity.noise_of(
            self._on_nudged, {n: x for n, x in exact.items() if x.is_floating_point()}
        )
        for name, result in self.unusual.items():
            if result.real.is_floating_point():
                result.cancels = result.error(result.exact).rel <= noise[name]
                terms = sensitivity.terms(self.tensors, result.real)
                result.rows["allowed"] = self._allowance(self.movements[name], exact[name], terms)
                if rounded:
                    moves = [difference(found[name], exact[name]).abs() for found in rounded]
                    result.rows["scalars"] = torch.stack(moves).sum(0)

    def _allowance(self, movement: Tensor, exact: Tensor, terms: int) -> Tensor:
        """A few elements may jump, as when a nudge breaks `x == largest`. That excuses none of the others."""
        jumps = movement > math.sqrt(self.format.eps) * exact.nan_to_num(0, 0, 0).abs().max()
        if 2 * int(jumps.sum()) > len(jumps):  # the kernel is ill-conditioned throughout
            return sensitivity.allowance(movement, exact, terms, self.format)
        allowed = sensitivity.allowance(movement.masked_fill(jumps, 0), exact, terms, self.format)
        return torch.where(jumps, allowed + movement, allowed)

    def _on_nudged(self, nudge: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        contents = []
        for values in self.given:
            if values.is_floating_point():
                # Zeros and ones are exact, and kernels test for them in masks and after a ReLU.
                values = values.double()
                values = torch.where((values == 0) | (values == 1), values, nudge(values))
            contents.append(values)
        return self._unusual_of(self.twin(contents))

    def _unusual_of(self, memories: list[Tensor]) -> dict[str, Tensor]:
        found = {}
        for name, result in self.unusual.items():
            found[name] = view_like(result.real, memories[result.storage])[result.written]
        return found

    def wrong_choices(self, result: Result) -> Tensor | int:
        if result.name not in self.unusual:
            return 0
        real, exact = result.real[result.written], result.exact[result.written]
        return choices.far_from_an_edge(real, exact, self.movements[result.name])

    def total(self, result: Result, shadow: Tensor | None) -> Whole | None:
        """The error that the next op inherits, where that op cannot see it in a sample."""
        return None if shadow is None or result.real.numel() <= SMALL else result.error(shadow)

    def sample(
        self, result: Result, site: Site, key: int, output: str, shadow: Tensor | None, scanner: whole.Scanner
    ) -> Sample:
        selector, rows = self._selection(result)
        rows = {"real": selector(result.real), "exact": selector(result.exact), **rows}
        found, facts = reference.Found(selector, rows, None), self.twin.facts
        # What was in memory before is not to be searched for NaN.
        sample = samples.sample(
            site, key, output, found, result.real, shadow, None, None if result.has_gaps else scanner
        )
        return replace(
            sample,
            working_format=self.format,
            source_format=facts.narrowest,
            cancels=result.cancels,
            terms=sensitivity.terms(self.tensors, result.real) if result.rows else 0,
            inside=Inside.UNSTABLE if result.rows and self._may_race else None,
            on_gpu=facts.tf32 and not self.twin.launch.is_interpreted,
        )

    def _selection(self, result: Result) -> tuple[Selector, dict[str, Tensor]]:
        """The elements to keep for the statistics, and their part of the result's `rows`."""
        count, in_full = int(result.written.sum()), self.exhaustive or bool(result.rows)
        if in_full and count == result.real.numel() <= MOST_KEPT:
            return WHOLE, {name: row.view(result.real.shape) for name, row in result.rows.items()}
        # The usual sample finds the same result in another run. A write in place leaves a few elements equal.
        if not in_full and not result.has_gaps and 2 * count > result.real.numel():
            return sample_of(result.real), {}
        if in_full:
            errors = difference(result.real[result.written].double(), result.exact[result.written])
            start = int(errors.abs().argmax()) // MOST_KEPT * MOST_KEPT
            kept = slice(start, start + MOST_KEPT)
        else:
            kept = slice(0, None, comb_step(count) if count > SMALL else 1)
        positions = result.written.flatten().nonzero().flatten()[kept]
        return Picked(positions.cpu()), {name: row[kept] for name, row in result.rows.items()}

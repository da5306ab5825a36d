"""One step of two runs with different layouts: its calls, its results and its boundaries."""

from dataclasses import replace
from functools import cached_property

from precaudit.diagnose.compare.match.alignment import Alignment
from precaudit.diagnose.compare.match.gaps import Relation
from precaudit.diagnose.compare.match.results import with_floors
from precaudit.diagnose.compare.split import crossings, outputs
from precaudit.diagnose.compare.split.arguments import arguments
from precaudit.diagnose.compare.split.crossings import Crossing, Standing
from precaudit.diagnose.compare.split.layout import Calls, Key, Layout
from precaudit.diagnose.compare.split.state import SplitStep, State
from precaudit.diagnose.compare.split.tensors import Tensors
from precaudit.records.values import Kind


class Step:
    def __init__(self, layouts: tuple[Layout, Layout], tensors: Tensors, number: int) -> None:
        summarised = any(layout.run.summarised(number) for layout in layouts)
        a, b = (Calls(layout, []) if summarised else Calls.of(layout, number) for layout in layouts)
        self.found = SplitStep(number, Alignment(parts=(a.parts, b.parts), placed=self._shown))
        self.calls = self._lined_up(a, b)
        self.arguments = arguments(*self.calls)
        shuffled = any(argument.relation is Relation.REARRANGED for argument in self.arguments)
        returned = [calls.pieces(Kind.OUTPUT) for calls in self.calls]
        outputs.Outputs(Kind.OUTPUT, self.calls, self.found, shuffled).compare(*returned)
        watched = [{Key(name): pieces for name, pieces in x.watched(number).items()} for x in layouts]
        if summarised:
            self.found.skipped += [f"the watched {key.name}: its step is summarised" for key in watched[0]]
        else:
            outputs.Outputs(Kind.WATCHED, self.calls, self.found, shuffled).compare(*watched)
        state = State(layouts, tensors, self.found)
        for kind in (Kind.GRADIENT, Kind.PARAMETER, Kind.BUFFER):
            state.compare(kind)
        self.found.results = with_floors(self.found.results)

    def _lined_up(self, a: Calls, b: Calls) -> tuple[Calls, Calls]:
        """The calls to compare, and whether one by one, as in decoding, or all together."""
        trained = [a.training(), b.training()]
        others = [len(calls.parts) > len(parts) for calls, parts in zip((a, b), trained, strict=True)]
        if all(trained) and others[0] != others[1]:
            self.found.skipped.append(f"the calls of run {'ab'[others[1]]} that have no backward pass")
            a, b = replace(a, parts=trained[0]), replace(b, parts=trained[1])
        if a.count == b.count > 1:
            paired = replace(a, paired=True), replace(b, paired=True)
            one_by_one = arguments(*paired)
            if one_by_one and one_by_one[0].relation is Relation.SAME:
                return paired
        return a, b

    @cached_property
    def forward(self) -> list[Crossing]:
        return crossings.crossings(*self.calls, Kind.BOUNDARY)

    @cached_property
    def entry_scale(self) -> float | None:
        return crossings.entry_scale(*self.calls)

    def backward(self, scale: float) -> list[Crossing]:
        return crossings.crossings(*self.calls, Kind.BOUNDARY_GRADIENT, scale)

    def in_order(self, found: list[Crossing]) -> list[Crossing]:
        """Forward before backward, and each after all that it was computed from."""
        run = self.calls[1].layout.run

        def when(crossing: Crossing) -> tuple[bool, int, tuple[int, ...]]:
            first = min(map(run.order, run.refs(crossing.b)), default=())
            return crossing.backward, crossing.key.call or 0, first

        return sorted(found, key=when)

    @cached_property
    def _agreeing(self) -> list[Crossing]:
        found = [*self.forward, *self.backward(self.entry_scale or 1.0)]
        return self.in_order([crossing for crossing in found if crossing.standing is not Standing.APART])

    def _shown(self) -> list[Crossing]:
        """Where the results agree, a boundary that does not is most likely in a layout that was not tried."""
        return self._agreeing

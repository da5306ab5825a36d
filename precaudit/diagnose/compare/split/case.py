"""The evidence on two runs with different layouts. The same table decides on it."""

from collections.abc import Iterator

from precaudit.diagnose.compare import inputs, messages, taint
from precaudit.diagnose.compare.case import Case
from precaudit.diagnose.compare.clues import draws
from precaudit.diagnose.compare.clues.clue import Clue
from precaudit.diagnose.compare.clues.mismatch import Mismatch, touches
from precaudit.diagnose.compare.clues.sources import differing_sources, left_over
from precaudit.diagnose.compare.decide import Ground
from precaudit.diagnose.compare.locate.divergence import Divergence
from precaudit.diagnose.compare.match.gaps import Relation
from precaudit.diagnose.compare.match.runs import Run
from precaudit.diagnose.compare.outcome import Origin, listed
from precaudit.diagnose.compare.split import tensors
from precaudit.diagnose.compare.split.divergence import SplitDivergence
from precaudit.diagnose.compare.split.layout import layouts
from precaudit.diagnose.compare.split.steps import Step

_WEIGHTS = "the starting weights"
_CUT_FROM_ONE = "Build the whole model from one seed or state dict, and cut each rank's shards from that."
_ONE_FORMAT = "Give both runs the same rounded values, or cast them inside the trace."


class SplitCase(Case):
    def __init__(self, a: Run, b: Run) -> None:
        self.a, self.b = a, b
        both = layouts(a, b)
        self.tensors = tensors.place(*both)
        self._steps = [Step(both, self.tensors, step) for step in range(min(len(a.steps), len(b.steps)))]
        self.steps = [step.found for step in self._steps]
        self.results = [result for step in self.steps for result in step.results]
        self.clues, self.fork, self.mismatch = {}, None, None
        failing = next((step.step for step in self.steps if step.disagreeing), None)
        if failing is not None and (a.summarised(failing) or b.summarised(failing)):
            self.clues[Ground.SHADOWS] = Clue(messages.SUMMARISED, step=failing)
        elif failing is not None and not (_has_edges(a) and _has_edges(b)):
            self.clues[Ground.SHADOWS] = Clue(messages.NO_TRANSFERS)
        elif failing is not None:
            self.fork = SplitDivergence(self.tensors, self._steps, failing)

    def placements(self) -> Iterator[str]:
        yield from tensors.described(self.tensors)
        for argument in self._steps[0].arguments[:1]:
            for label, placed in zip("ab", argument.fit or (), strict=False):
                dims = placed.placement.dims
                if dims and argument.relation is Relation.SAME:
                    yield f"Run {label} reads {argument.name} in pieces along dim {listed(dims)}."
                elif dims:
                    yield f"Run {label} reads the elements of {argument.name} in an order that is not known."

    def _unfinished(self) -> Clue | None:
        for step in self._steps:
            if seen := step.found.unplaced:
                run = (
                    self.b if seen in self.b.traces.get(seen.site.rank, self.a.first).observations else self.a
                )
                return Clue(messages.UNPLACED, Origin(run.label, seen.site), result=seen)
            if seen := step.found.stale:
                index = int(seen in self.b.seen(seen.kind, seen.site.step).get(seen.name, ()))
                origin = Origin("ab"[index], seen.site)
                return Clue(messages.NOT_COPIED_BACK, origin, run="ba"[index], name=seen.name)
        return super()._unfinished()

    def _taint(self, fork: Divergence, rounded: Mismatch | None) -> Clue | None:
        assert isinstance(fork, SplitDivergence)
        return taint.find(fork, rounded) or taint.find(fork.widened(), rounded)

    def _mismatches(self, fork: Divergence) -> list[Mismatch]:
        assert isinstance(fork, SplitDivergence)
        found = [*self._weights(fork), *_arguments(fork), *differing_sources(fork, True), *left_over(fork)]
        found += [*draws.rounded(fork), *inputs.through_python(fork, True)]
        return [mismatch for mismatch in found if not inputs.made_inside(fork, mismatch)]

    def _weights(self, fork: SplitDivergence) -> Iterator[Mismatch]:
        found = self.tensors
        for index, side in enumerate(fork.sides):
            for name, pieces in found.left[index].items():
                seen, shared = pieces.seen[0], name in found.left[1 - index]
                # A table that only one run keeps is a part of its program.
                if seen.buffer and not (shared and touches(side.cone, side, pieces.seen)):
                    continue
                if not seen.buffer and found.pooled:
                    continue
                relation = found.relation(name) if shared else None
                if relation is Relation.DIFFERENT:
                    detail = f"the pieces of {name} do not hold the other run's values"
                    yield Mismatch(relation, side, seen, _WEIGHTS, detail, _CUT_FROM_ONE)
                elif relation is Relation.NEAR:
                    yield Mismatch(
                        relation, side, seen, _WEIGHTS, f"{name} may be rounded in one run", _ONE_FORMAT
                    )
                else:
                    detail = f"{name} of run {side.run.label} was not found in the other run"
                    yield Mismatch(None, side, seen, _WEIGHTS, detail, _CUT_FROM_ONE)
            for _, piece in () if found.pooled else found.flat[index][:1]:
                detail = f"what the optimizers of run {side.run.label} hold was not found in the other run"
                yield Mismatch(None, side, piece.seen[0], _WEIGHTS, detail, _CUT_FROM_ONE)


def _arguments(fork: SplitDivergence) -> Iterator[Mismatch]:
    side = fork.sides[1]
    for step in fork.split_steps:
        for argument in step.arguments:
            same = argument.relation in (Relation.SAME, Relation.REARRANGED)
            used = (
                touches(s.cone, s, pieces.seen) for s, pieces in zip(fork.sides, argument.pieces, strict=True)
            )
            if not same and any(used):
                how = "do not make up" if argument.relation else "cannot be put together like"
                detail = f"b's pieces of the argument {argument.name} {how} a's"
                yield Mismatch(
                    argument.relation, side, argument.pieces[1].seen[0], "the model's arguments", detail
                )


def _has_edges(run: Run) -> bool:
    """An older trace has the results of collectives, but not which ranks' values they came from."""
    recorded = any(trace.transfers for trace in run.traces.values())
    return recorded or not any(node.site.op.startswith("c10d.") for _, node in run.nodes())

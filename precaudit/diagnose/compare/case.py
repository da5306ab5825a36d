"""Gathering the evidence on two runs. Each piece keeps the clue behind it, for the explanation."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property

from precaudit.diagnose.compare import inputs, messages, taint
from precaudit.diagnose.compare.clues import constants, coverage, draws, unmatched
from precaudit.diagnose.compare.clues.clue import Clue
from precaudit.diagnose.compare.clues.endings import other_endings
from precaudit.diagnose.compare.clues.hidden import starts_in_attention
from precaudit.diagnose.compare.clues.kernels import OuterTerms, other_path
from precaudit.diagnose.compare.clues.losses import Losses
from precaudit.diagnose.compare.clues.mismatch import Mismatch
from precaudit.diagnose.compare.clues.rounded import folded, misfit, unchecked
from precaudit.diagnose.compare.decide import Decision, Evidence, Ground, Kernels, Match, Shadows, Tainted
from precaudit.diagnose.compare.doubts import Doubt, rerun_for
from precaudit.diagnose.compare.locate import programs
from precaudit.diagnose.compare.locate.divergence import Divergence
from precaudit.diagnose.compare.locate.origin import origin_of
from precaudit.diagnose.compare.match import arguments, boundaries
from precaudit.diagnose.compare.match.gaps import Relation
from precaudit.diagnose.compare.match.results import StepResults
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.diagnose.compare.match.start import described, match_start
from precaudit.diagnose.compare.match.steps import compare_step
from precaudit.diagnose.compare.outcome import Origin
from precaudit.diagnose.compare.rounding import Rounding
from precaudit.numerics.formats import FP32
from precaudit.records.comparison import Basis, Rerun
from precaudit.records.graph import Taint
from precaudit.records.ops import OTHER_PATH, RAN_EAGERLY
from precaudit.records.soundness import working_format
from precaudit.records.values import Kind

_ROUNDED_BEFOREHAND = Doubt.ROUNDED_START, Doubt.ROUNDED_STATE


class Case:
    warnings: tuple[str, ...] = ()
    """What differs although the results agree."""

    def __init__(self, a: Run, b: Run) -> None:
        self.start = start = match_start(a, b)
        self.a, self.b = a, b = start.runs
        self.steps = [compare_step(start, step) for step in range(min(len(a.steps), len(b.steps)))]
        unmasked = set()
        for step in self.steps:
            if any(result.padded for result in step.results) and not starts_in_attention(a, b, step):
                step.results = [result.whole or result for result in step.results]
                unmasked.add(step.step)
        _note_same_ops(a, b, self.steps)
        if not any(step.disagreeing for step in self.steps):
            self._add_shared_rows()
            self._add_losses()
        self.results = [result for step in self.steps for result in step.results]
        self.clues: dict[Ground, Clue] = {}
        self.fork: Divergence | None = None
        """Where the shadows part, if they do."""
        self.mismatch: Mismatch | None = None
        """The input that is not the same."""
        failing = next((step.step for step in self.steps if step.disagreeing), None)
        if a.own_only or b.own_only:
            self.clues[Ground.SHADOWS] = Clue(messages.OWN_ONLY)
        elif failing is not None and (a.summarised(failing) or b.summarised(failing)):
            self.clues[Ground.SHADOWS] = Clue(messages.SUMMARISED, step=failing)
        elif failing is not None and start.divided and not (a.is_joined and b.is_joined):
            self.clues[Ground.SHADOWS] = Clue(messages.NO_TRANSFERS)
        elif failing is not None and (
            clue := coverage.extra_step(a, b, failing) or coverage.abandoned(a, b, self.steps[failing])
        ):
            self.clues[Ground.SHADOWS] = clue
        elif failing is not None:
            self.fork = fork = Divergence(start, self.steps, failing, masked=failing not in unmasked)
            forward = fork.first_diff and not fork.first_diff.backward
            if not forward and _alike_after_padding(fork):
                # Nothing but the padded positions differs, so they do reach a result.
                self.fork = Divergence(start, self.steps, failing, masked=False)
        else:
            self._part_at_other_inputs()

    def _add_shared_rows(self) -> None:
        """A row alone against its batch. Only a watched value says that the further rows do not matter."""
        for step in self.steps:
            if step.of_kind(Kind.WATCHED) and (outputs := unmatched.at_shared_rows(step)):
                compared = {seen for result in outputs for seen in result.a}
                step.results = [*outputs, *step.results]
                step.uncompared = [entry for entry in step.uncompared if compared.isdisjoint(entry[1])]

    def _add_losses(self) -> None:
        """A loss that agrees says nothing new, so it is listed only if nothing else shows a difference."""
        results = [result for step in self.steps for result in step.results]
        equal_bits = all(result.gap.identical for result in results)
        for step in self.steps:
            losses = Losses(self.a, self.b, step)
            if not losses.differ():
                if equal_bits and results:
                    step.results += losses.rounded()
            elif decisive := losses.decisive():
                step.results += decisive
                return
            else:
                self.warnings = self.warnings or (losses.warning(),)

    def _part_at_other_inputs(self) -> None:
        """Outputs that could not be compared become results, if other inputs or draws are the reason."""
        a, b = self.a, self.b
        step = next((step for step in self.steps if coverage.uncompared(a, b, [step], strictly=False)), None)
        if step is None or not (outputs := unmatched.differing_outputs(step)):
            return
        steps = list(self.steps)
        steps[step.step] = replace(step, results=[*outputs, *step.results])
        fork = Divergence(self.start, steps, step.step)
        other_inputs = any(mismatch.relation is Relation.DIFFERENT for mismatch in inputs.mismatches(fork))
        if other_inputs or draws.compare(fork)[0] is Match.DIFFERENT:
            self.steps, self.fork = steps, fork
            self.results = [result for step in steps for result in step.results]

    @cached_property
    def rounding(self) -> Rounding:
        return Rounding(self.a, self.b, self.steps)

    @cached_property
    def outer(self) -> OuterTerms:
        return OuterTerms(self.a, self.b, self.results, self.rounding.cones)

    def evidence(self) -> Evidence:
        if self._note(Ground.RESULTS, None if self.results else Clue(messages.NOTHING_IN_COMMON)):
            return Evidence(compared=False)
        if self._note(Ground.RESULTS, coverage.not_recorded(self.a) or coverage.not_recorded(self.b)):
            return Evidence(compared=False)
        equal_bits = all(result.gap.identical for result in self.results) and not self.rounding.differing
        missing = self._unfinished() or coverage.uncompared(self.a, self.b, self.steps, strictly=equal_bits)
        ending = missing or other_endings(self.a, self.b) or coverage.hidden_calls(self.a, self.b, self.steps)
        finished = not self._note(Ground.ENDING, ending)
        if equal_bits:
            as_untraced = not self._note(Ground.PATH, self._other_path())
            return Evidence(finished=finished, equal_bits=True, as_untraced=as_untraced)
        if Ground.SHADOWS in self.clues:
            return Evidence(shadows=Shadows.MISSING)
        fork, kernels, narrower = self.fork, self._kernels(), self.rounding.narrower is not None
        if fork is None:
            return Evidence(finished=finished, kernels=kernels, narrower=narrower)
        given, rounded = self._inputs(fork)
        drawn, clue = draws.compare(fork)
        self._note(Ground.DRAWS, clue)
        found = None if given is Match.DIFFERENT else self._taint(fork, rounded)
        self._note(Ground.TAINT, found)
        return Evidence(
            finished=finished,
            shadows=Shadows.CLOSE if self._note(Ground.SHADOWS, _too_close(fork)) else Shadows.PART,
            kernels=kernels,
            inputs=given,
            draws=drawn,
            tainted=Tainted.NO if found is None else Tainted.EXPLAINS if found.explains else Tainted.MAYBE,
            other_arguments=fork.other_arguments,
            narrower=narrower or (found is not None and found.doubt in _ROUNDED_BEFOREHAND),
        )

    def placements(self) -> Iterator[str]:
        """In words, how the runs divide the model, and which model of one is which of the other."""
        yield from described(self.start)
        for step in self.steps[:1]:
            yield from arguments.described(step.alignment.arguments)

    def _taint(self, fork: Divergence, rounded: Mismatch | None) -> Clue | None:
        found = taint.find(fork, rounded)
        # A boundary in a layout that was not tried may seem to differ, and hide the taint that follows it.
        return taint.find(fork.widened(), rounded) if found is None and fork.divided else found

    def _note(self, ground: Ground, clue: Clue | None) -> Clue | None:
        if clue is not None:
            self.clues[ground] = clue
        return clue

    def rerun(self, decision: Decision) -> Rerun | None:
        clue = self.clues.get(decision.ground)
        if clue is None or decision.basis not in (Basis.NONE, Basis.STRUCTURE):
            return None
        runs = self.a, self.b
        found = rerun_for(clue.doubt, rounding_chose=any(map(_rounding_chose, runs)))
        if found is Rerun.STEERED and all(run.steered for run in runs):
            return None
        return found

    def _inputs(self, fork: Divergence) -> tuple[Match, Mismatch | None]:
        """Whether the inputs are the same, and the first that is only rounded."""
        first = {mismatch.relation: mismatch for mismatch in reversed(inputs.mismatches(fork))}
        rounded = first.get(Relation.ROUNDED)
        if not rounded and self._note(Ground.INPUTS, unchecked(fork)):
            return Match.UNKNOWN, None
        wrong, different = misfit(fork), first.get(Relation.DIFFERENT)
        if not wrong and different and self._note(Ground.INPUTS, folded(fork, different)):
            return Match.UNKNOWN, rounded
        if different := wrong or different:
            self.mismatch = different
            return Match.DIFFERENT, rounded
        # Rounded rows cannot be lined up either, which the taint then reports.
        unclear = (
            first.get(Relation.NEAR) or first.get(Relation.REARRANGED) or (not rounded and first.get(None))
        )
        if not unclear:
            return Match.SAME, rounded
        clue = Clue(
            messages.INPUTS, unclear.origin, what=unclear.what, seen=unclear.detail, remedy=unclear.remedy
        )
        self._note(Ground.INPUTS, clue)
        return Match.UNKNOWN, rounded

    def _kernels(self) -> Kernels:
        if self.outer.wrong_kernel():
            return Kernels.FAULTY
        doubt = self._note(Ground.KERNELS, self.outer.unchecked() or self._unconvincing())
        return Kernels.UNCHECKED if doubt else Kernels.SOUND

    def _unconvincing(self) -> Clue | None:
        """Why shadows that agree may still not show that the gap is rounding."""
        if self.fork is not None:
            return None
        for result in self.results:
            if result.undefined and not result.gap.identical:
                return Clue(messages.UNDEFINED, name=result.name)
        for step in self.steps:
            faint = next((result for result in step.results if result.gap.faint), None)
            if faint is None:
                continue
            for diff in boundaries.diffs(self.a, self.b, step.alignment, (Kind.BOUNDARY,)):
                if not diff.agrees():
                    origin = Origin(self.b.label, diff.b[0].site)
                    clue = Clue(messages.FAINT, origin, name=faint.name, inside=diff.name, gap=diff.gap())
                    return None if self._starts_at_a_rounded_constant(step) else clue
        return None

    def _starts_at_a_rounded_constant(self, step: StepResults) -> bool:
        """Follows a faint gap to its origin, as the tighter tolerance of an fp32 run would."""
        steps = list(self.steps)
        steps[step.step] = replace(step, results=[replace(r, gap=r.gap.tightened()) for r in step.results])
        if not steps[step.step].disagreeing:
            return False
        fork = Divergence(self.start, steps, step.step)
        clue = None if inputs.mismatches(fork) else constants.rounded_constant(fork)
        if clue is None or not clue.explains or clue.origin is None:
            return False
        self.warnings += (messages.FAINT_FROM_A_CONSTANT(gap=clue.facts["gap"], site=clue.origin.site),)
        return True

    def _other_path(self) -> Clue | None:
        """Torch's own detours under a trace do not matter if both runs take them."""
        compiled = other_path(self.b, RAN_EAGERLY) or other_path(self.a, RAN_EAGERLY)
        ours, theirs = other_path(self.a, OTHER_PATH), other_path(self.b, OTHER_PATH)
        return compiled or (None if ours and theirs else ours or theirs)

    def _unfinished(self) -> Clue | None:
        """Agreement so far is no verdict on runs of which one goes on training."""
        a, b = self.a, self.b
        for step in self.steps:
            if step.unplaced:
                run, seen = step.unplaced
                return Clue(messages.UNPLACED, Origin(run.label, seen.site), result=seen)
            if step.stale:
                run, seen = step.stale
                other = a if run is b else b
                return Clue(
                    messages.NOT_COPIED_BACK, Origin(run.label, seen.site), run=other.label, name=seen.name
                )
        for run in (a, b):
            error = next((trace.error for trace in run.traces.values() if trace.error), None)
            if error and (len(a.steps) != len(b.steps) or a.steps[-1].backward != b.steps[-1].backward):
                return Clue(messages.ENDED_EARLY, run=run, seen=error)
        ours, theirs = (sum(step.updated or step.skipped for step in run.steps) for run in (a, b))
        if ours != theirs and all(any(step.backward for step in run.steps) for run in (a, b)):
            return Clue(messages.FEWER_UPDATES, a=ours, b=theirs)
        return None


def _note_same_ops(a: Run, b: Run, steps: list[StepResults]) -> None:
    """Most of a 16-bit run's error is no amplification, and would hide a small bug in the tolerance."""
    expressions: list[dict[Ref, int]] = []
    is_coarse = cache(lambda index: _rounds_coarsely((a, b)[index]))  # it reads every op of the run
    for step in steps:
        for index, result in enumerate(step.results):
            gap = replace(result.gap, same_ops=True)
            # An exact run, as one in fp64, shows nothing. The expressions are slow to find.
            if not min(gap.errors) or not result.gap.agrees or not gap.differs:
                continue
            # In fp32, the larger error is that of a less stable kernel, whose shadow may be unstable too.
            if not is_coarse(0 if gap.errors[0] > gap.errors[1] else 1):
                continue
            expressions = expressions or [programs.expressions(run, scalars=False) for run in (a, b)]
            ours = {expressions[0][ref] for ref in a.refs(result.a)}
            if ours and ours == {expressions[1][ref] for ref in b.refs(result.b)}:
                step.results[index] = replace(result, gap=gap)


def _rounds_coarsely(run: Run) -> bool:
    if any(trace.rounded for trace in run.traces.values()):
        return True
    return any(working_format(op).precision < FP32.precision for op in run.ops.values())


def _rounding_chose(run: Run) -> bool:
    for _, node in run.nodes():
        if node.flips or node.forced or (node.read is not None and node.read.error and node.read.reaches):
            return True
        if node.taint & Taint.HOST:
            return True
    return any(step.skipped for step in run.steps)


def _alike_after_padding(fork: Divergence) -> bool:
    """Whether some boundary differs at padded positions, and the same ops follow the last one that does."""
    padded = [diff for diff in fork.diffs if diff.padded]
    if not padded:
        return False
    ours, theirs = max(fork.a.refs(padded[-1].a)), max(fork.b.refs(padded[-1].b))
    return not any((c.a and c.a > ours) or (c.b and c.b > theirs) for c in fork.changes)


def _too_close(fork: Divergence) -> Clue | None:
    disagreeing = fork.now.disagreeing
    if not any(result.gap.differs for result in disagreeing):
        worst = max(disagreeing, key=lambda result: result.gap.excess)
        return Clue(messages.TOO_CLOSE, origin_of(fork)[0], name=worst.name, excess=worst.gap.excess)
    # One part may equal the whole, as a maximum does, so the ops that have twins count here too.
    guessed = all(result.guessed for result in disagreeing)
    if guessed and not fork.first_diff and not fork.changes_of_all_suspects:
        return Clue(messages.PARTS, name=disagreeing[0].name)
    return None

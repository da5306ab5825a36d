"""Recognising parameters that get a gradient in one run only."""

from dataclasses import replace

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.locate.divergence import Divergence
from precaudit.diagnose.compare.outcome import Origin, Outcome
from precaudit.records.ops import Phase, Site
from precaudit.records.values import Kind


def missing_gradients(fork: Divergence) -> Outcome | None:
    if fork.first_diff and not fork.first_diff.backward:
        return None
    gradients = [result for result in fork.now.disagreeing if result.kind is Kind.GRADIENT]
    for index, run in enumerate((fork.a, fork.b)):
        lacking = [result for result in gradients if not (result.a, result.b)[index]]
        frozen = [result for result in lacking if result.name in run.steps[fork.step].frozen]
        if frozen:
            origin = Origin(run.label, (frozen[0].a or frozen[0].b)[0].site)
            return messages.FROZEN.at(origin, run=run, names=[result.name for result in frozen])
        if lacking and (cut := _cut(fork, index)):
            return messages.DETACHED.at(Origin(run.label, cut), run=run, names=[r.name for r in lacking])
    return None


def _cut(fork: Divergence, index: int) -> Site | None:
    """Where the value was made that is the first, going backward, to get a gradient only in the other run."""
    run = fork.sides[index].run
    for match in fork.alignment.matches:
        ours, theirs = (match.a[0], match.b[0])[:: -1 if index else 1]
        for name in theirs.seen[Kind.BOUNDARY_GRADIENT]:
            forward = ours.seen[Kind.BOUNDARY].get(name)
            if forward and not ours.seen[Kind.BOUNDARY_GRADIENT].get(name):
                made = next(map(run.site, run.refs(forward)), forward[0].site)
                return replace(made, phase=Phase.BACKWARD)
    return None

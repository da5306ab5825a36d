"""Whether the positions at which outputs differ are really padding. A mask's name is no proof of that."""

from precaudit.diagnose.compare.locate import programs
from precaudit.diagnose.compare.match import boundaries
from precaudit.diagnose.compare.match.results import StepResults
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.records.values import Kind, Observation


def starts_in_attention(a: Run, b: Run, step: StepResults) -> bool:
    """The tokens agree everywhere, and the padding first differs after an attention that reads the mask."""
    diffs = boundaries.diffs(a, b, step.alignment, (Kind.BOUNDARY,))
    if not all(diff.agrees() for diff in diffs):
        return False
    outputs = [result for result in step.results if result.padded]
    first = next((diff for diff in diffs if diff.padded), outputs[0])
    equal = [diff for diff in diffs if not diff.padded]
    return _attends(a, first.a, [seen for diff in equal for seen in diff.a], step.step) and _attends(
        b, first.b, [seen for diff in equal for seen in diff.b], step.step
    )


def _attends(run: Run, differing: list[Observation], equal: list[Observation], step: int) -> bool:
    given = run.seen(Kind.INPUT, step)
    masks = set(run.refs(seen for name in given if "mask" in name for seen in given[name]))
    stretch = run.ancestors(run.refs(differing), stop=set(run.refs(equal)) - set(run.refs(differing)))
    return any(is_attention(run, ref) and not masks.isdisjoint(run.ancestors([ref])) for ref in stretch)


def is_attention(run: Run, ref: Ref) -> bool:
    name = programs.op_name(run.node(ref))
    return "softmax" in name or "attention" in name or name == "exp"

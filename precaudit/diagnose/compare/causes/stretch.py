"""What the ops between the last agreement and the first disagreement show, if no known mistake fits."""

from dataclasses import replace

from precaudit.diagnose.compare.causes import optimizer
from precaudit.diagnose.compare.causes.layouts import naming
from precaudit.diagnose.compare.locate.divergence import Divergence
from precaudit.diagnose.compare.locate.origin import origin_of, own_changes
from precaudit.diagnose.compare.outcome import Outcome, listed, other_math
from precaudit.diagnose.compare.split.divergence import SplitDivergence
from precaudit.records.ops import Phase
from precaudit.records.values import Kind


def other_arguments(fork: Divergence) -> Outcome | None:
    """Among ops that only one run executes, one with other arguments may be part of a harmless rewrite."""
    if not fork.other_arguments or not all(change.arguments for change in own_changes(fork)):
        return None
    remedy = "Pass the same arguments in both runs."
    outcome = other_math("different_arguments", "an op has other arguments", *origin_of(fork), remedy)
    return _in_the_update(fork, outcome)


def non_additive_backward(fork: Divergence) -> Outcome | None:
    if not fork.alignment.split or fork.changes or fork.first_diff in (None, fork.top):
        return None
    origin, difference = origin_of(fork)
    if origin is None or origin.site.phase is not Phase.BACKWARD:
        return None
    return other_math(
        "non_additive_backward",
        "a backward pass is not additive, so the parts' gradients do not add up to the whole batch's",
        origin,
        difference,
        "Make that backward linear in its incoming gradient and local to each row, or apply it after the "
        "gradients are summed.",
    )


def without_a_cause(fork: Divergence) -> Outcome:
    origin, difference = naming.unmatched(fork) if isinstance(fork, SplitDivergence) else origin_of(fork)
    remedy = "Compare what the two runs compute at that line; everything it reads from other modules agrees."
    if origin is not None and origin.others:
        remedy = (
            "Compare the two versions of that stretch. To narrow it, watch a value inside it in both runs."
        )
    outcome = Outcome("the gap would remain in exact arithmetic", origin, difference, remedy)
    return _in_the_update(fork, outcome)


def _in_the_update(fork: Divergence, outcome: Outcome) -> Outcome:
    """The line of an optimizer's op is `optimizer.step()`, which locates nothing. Its parameters do."""
    if not fork.only_parameters or outcome.origin is None or outcome.origin.site.phase is not Phase.OPTIMIZER:
        return outcome
    reason = "the updates of the parameters differ"
    if fork.now.of_kind(Kind.GRADIENT):
        reason = "the gradients agree, but the optimizers make other updates of them"
    if settings := optimizer.other_settings(fork):
        remedy = "Give those parameters the same settings in both runs: compare param_groups and schedules."
        return replace(outcome, reason=reason, difference=settings, remedy=remedy)
    names = listed([result.name for result in fork.now.disagreeing], 3)
    return replace(outcome, reason=reason, difference=f"in the update of {names}, {outcome.difference}")

"""What the ops between the last agreement and the first disagreement show, if no known mistake fits."""

from dataclasses import replace

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.causes import optimizer
from precaudit.diagnose.compare.clues.clue import at_origin
from precaudit.diagnose.compare.locate.divergence import Divergence
from precaudit.diagnose.compare.locate.origin import first_without_a_twin, origin_of, own_changes
from precaudit.diagnose.compare.outcome import Outcome, listed
from precaudit.records.ops import Phase
from precaudit.records.values import Kind


def other_arguments(fork: Divergence) -> Outcome | None:
    """Among ops that only one run executes, one with other arguments may be part of a harmless rewrite."""
    if not fork.other_arguments or not all(change.arguments for change in own_changes(fork)):
        return None
    return _in_the_update(fork, at_origin(messages.OTHER_ARGUMENTS, fork).in_words())


def non_additive_backward(fork: Divergence) -> Outcome | None:
    if not fork.alignment.split or fork.changes or fork.first_diff in (None, fork.top):
        return None
    origin, difference = origin_of(fork)
    if origin is None or origin.site.phase is not Phase.BACKWARD:
        return None
    return messages.NON_ADDITIVE.at(origin, seen=difference)


def without_a_cause(fork: Divergence) -> Outcome:
    origin, difference = first_without_a_twin(fork) if fork.divided else origin_of(fork)
    message = messages.SOMEWHERE if origin and origin.others else messages.NO_CAUSE
    return _in_the_update(fork, message.at(origin, seen=difference))


def _in_the_update(fork: Divergence, outcome: Outcome) -> Outcome:
    """The line of an optimizer's op is `optimizer.step()`, which locates nothing. Its parameters do."""
    if not fork.only_parameters or outcome.origin is None or outcome.origin.site.phase is not Phase.OPTIMIZER:
        return outcome
    reason = messages.ONLY_THE_UPDATES if fork.now.of_kind(Kind.GRADIENT) else messages.OTHER_UPDATES
    if settings := optimizer.other_settings(fork):
        return replace(outcome, reason=reason, difference=settings, remedy=messages.SAME_SETTINGS)
    names = listed([result.name for result in fork.now.disagreeing], 3)
    return replace(outcome, reason=reason, difference=f"in the update of {names}, {outcome.difference}")

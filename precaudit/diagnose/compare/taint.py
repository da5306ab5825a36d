"""Whether real rounding got into the shadows before they parted, so that their gap proves nothing."""

from typing import Any

from precaudit.diagnose import accuracy
from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.clues import conditioning, constants, host
from precaudit.diagnose.compare.clues.clue import Clue
from precaudit.diagnose.compare.clues.kernels import unaudited_at
from precaudit.diagnose.compare.clues.mismatch import Mismatch
from precaudit.diagnose.compare.clues.rounded import quantised_shadows
from precaudit.diagnose.compare.clues.structure import (
    PLAUSIBLE,
    flips_explain,
    is_resized,
    same_data,
    same_program,
)
from precaudit.diagnose.compare.locate.divergence import Divergence
from precaudit.diagnose.compare.outcome import Origin
from precaudit.numerics.formats import BF16, FP32, find_format
from precaudit.records.graph import Role, Taint
from precaudit.records.ops import Phase
from precaudit.records.values import Kind


def find(fork: Divergence, rounded: Mismatch | None) -> Clue | None:
    """The first taint that may have parted the shadows. `rounded` is a starting value that is rounded."""
    if rounded:
        return host.reloaded(fork) or _rounded_start(fork, rounded)
    searches = (
        host.reloaded,
        _skipped_update,
        _unaudited,
        quantised_shadows,
        _forced,
        host.rounded_read,
        constants.rounded_constant,
        _tie,
        conditioning.magnified,
    )
    return next(filter(None, (search(fork) for search in searches)), None)


def _skipped_update(fork: Divergence) -> Clue | None:
    """A `GradScaler` skipped a step in one run only, and the shadow had to skip it too."""
    skipped = [run.steps[fork.step].skipped for run in (fork.a, fork.b)]
    if skipped[0] == skipped[1] or not fork.only_parameters:
        return None
    return Clue(messages.SKIPPED, run="a" if skipped[0] else "b", step=fork.step)


def _unaudited(fork: Divergence) -> Clue | None:
    tainted = any(node.taint & Taint.UNAUDITED for node in fork.changed)
    if len(fork.changes) == 1 and fork.other_arguments and not tainted:
        return None  # they part before the unaudited op
    for side in fork.sides[::-1]:
        for ref in side.having(Role.ADOPTED, side.suspects):
            return unaudited_at(side.run, ref)
    return None


def _forced(fork: Divergence) -> Clue | None:
    """Python reads sizes unseen, so a shape that rounding changed counts even if it feeds no suspect."""
    for side in fork.sides[::-1]:
        forced = [ref for ref, node in side.run.nodes() if node.forced]
        forced.sort(key=lambda ref: ref not in side.suspects)
        for ref in forced:
            if ref in side.suspects or host.is_in_time(fork, side, ref):
                decision, said = host.flip_behind(side.run, ref)
                # Counts that Python reads leave no edge to the tensors that it then cuts by them.
                explains = (ref in side.suspects or is_resized(fork)) and flips_explain(fork)
                origin = Origin.at(side.run, ref)
                return Clue(messages.FORCED, origin, amplifier=decision, explains=explains, seen=said)
    return None


def _tie(fork: Divergence) -> Clue | None:
    if fork.other_arguments:
        return None
    for side, other in (fork.sides[::-1], fork.sides):
        theirs = {node.digest for _, node in other.run.nodes() if node.ties}
        for ref, node in side.run.nodes() if theirs else ():
            # An index that Python reads leaves no edge, and changes no op.
            on_the_way = node.ties and (ref in side.suspects or (side.before(ref) and not fork.changes))
            if on_the_way and node.digest not in theirs and fork.can_tie(side.run, ref):
                return Clue(messages.TIE, Origin.at(side.run, ref), node=node)
    return None


def _rounded_start(fork: Divergence, mismatch: Mismatch) -> Clue:
    values = [seen[0].value for run in (fork.a, fork.b) for seen in run.seen(Kind.START).values()]
    fitting = (name for value in (mismatch.seen.value, *values[:1], *values[-1:]) for name in value.fits)
    narrow = min(filter(None, map(find_format, fitting)), key=lambda fmt: fmt.precision, default=BF16)
    ran = (accuracy.narrowest(op).precision for run in (fork.a, fork.b) for op in run.ops.values())
    coarser = 2.0 ** max(0, min(ran, default=FP32.precision) - narrow.precision)
    pooled = map(fork.pooled_gap, {result.kind for result in fork.now.disagreeing})
    obstacle = None
    if not same_data(fork):
        obstacle = messages.UNLIKE_DATA
    elif not same_program(fork):
        obstacle = messages.UNLIKE_OPS
    elif any(gap > PLAUSIBLE * max(narrow.eps, error * coarser) for gap, error in pooled):
        obstacle = messages.TOO_FAR
    message = (
        messages.ROUNDED_STATE if mismatch.seen.site.phase is Phase.OPTIMIZER else messages.ROUNDED_START
    )
    facts: dict[str, Any] = {"what": mismatch.what, "seen": mismatch.detail, "format": narrow}
    return Clue(message, mismatch.origin, explains=obstacle is None, obstacle=obstacle, **facts)

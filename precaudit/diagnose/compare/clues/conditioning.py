"""Computations that magnify fp64's own rounding beyond the tolerance, so that a gap is no proof of a bug.

Nothing here makes a gap rounding. It only leaves the verdict undetermined.
"""

import math
from collections import defaultdict

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.clues.clue import Clue, at_origin
from precaudit.diagnose.compare.clues.structure import PLAUSIBLE, is_within
from precaudit.diagnose.compare.locate import programs
from precaudit.diagnose.compare.locate.blame import JUMP, SATURATED
from precaudit.diagnose.compare.locate.divergence import Divergence, Side
from precaudit.diagnose.compare.locate.marks import MarkIndex
from precaudit.diagnose.compare.locate.origin import origin_of
from precaudit.diagnose.compare.match import gaps
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.diagnose.compare.outcome import Origin
from precaudit.diagnose.compare.rounding import update_op
from precaudit.numerics.formats import FP32, FP64

_ROOTS = ("sqrt", "acos", "asin", "acosh", "_euclidean_dist", "_cdist_forward")
"""These have an infinite slope at zero or one."""
_ROOTED = PLAUSIBLE * math.sqrt(FP64.eps / FP32.eps)
"""After a root of noise, the shadow's error is this share of the real one's."""
_COIN_TOSS = 4
"""Where noise picks a sign, each run differs from its shadow as often as the shadows do from each other. So
the gap is about half the sum of the errors; this leaves a factor of 8 for the luck of a few elements."""


def magnified(fork: Divergence) -> Clue | None:
    searches = _swallowed, _chaotic, _noise_moved, _magnified_in_python, _saturated, _ill_conditioned
    return next(filter(None, (search(fork) for search in searches)), None)


def _swallowed(fork: Divergence) -> Clue | None:
    """A mask adds one number to a whole row, which in exact arithmetic leaves its softmax as it is.

    fp32's lowest float makes the row uniform even in the shadow, and fp16's does not.
    """
    if fork.other_arguments:
        return None
    for side, other in (fork.sides, fork.sides[::-1]):
        swallowing = [ref for ref in side.suspects if side.run.node(ref).swallowed]
        theirs = list(map(other.run.node, other.suspects))
        is_in_fp16 = any(node.dtype == "float16" for node in theirs)
        if swallowing and is_in_fp16 and not any(node.swallowed for node in theirs):
            return Clue(messages.SWALLOWED, Origin.at(side.run, min(swallowing)), run=side.run)
    return None


def _chaotic(fork: Divergence) -> Clue | None:
    """A bug is a jump. Chaos grows from fp64's noise, with no op at which the gap leaps."""
    gap = fork.nearest_gap()[0]
    grown = max(_grown_smoothly(fork.sides[0], fork.b), _grown_smoothly(fork.sides[1], fork.a))
    # Up to one jump above what healthy shadows show, a small bug would look the same.
    if grown <= JUMP * gaps.FLOOR or gap > JUMP * grown:
        return None
    return Clue(messages.CHAOTIC, origin_of(fork)[0], gap=gap)


def _grown_smoothly(side: Side, other: Run) -> float:
    """The largest gap behind the suspects to which a chain of ops leads that has no jump in it."""
    run = side.run
    by_step = defaultdict(list)
    for op in other.ops.values():
        by_step[op.site.step].append(op)
    marks = {step: MarkIndex(ops) for step, ops in by_step.items()}
    reached: dict[Ref, float] = {}
    for ref in sorted(run.lineage(side.suspects)):
        node, inputs = run.node(ref), run.inputs(ref)
        if node.returned is not None:
            inputs.append((node.returned, ref[1]))
        level = max([FP64.eps, *(reached.get(earlier, 0.0) for earlier in inputs)])
        if ref in run.ops and node.site.step in marks:
            # An op that the other run writes differently has no twin, and is far from every result there.
            gap = marks[node.site.step].distance(run.ops[ref])
            if level < gap <= JUMP * level:
                level = gap
        reached[ref] = level
    return max((reached[ref] for ref in side.suspects), default=0.0)


def _noise_moved(fork: Divergence) -> Clue | None:
    """The gradients agree, and an update that divides by their size turns true zeros into full steps."""
    if not fork.only_parameters or fork.other_arguments:
        return None
    found = None
    for result in fork.now.disagreeing:
        found = update_op(fork.b, fork.b.refs(result.b))
        if found is None or fork.b.error(found) < SATURATED / _COIN_TOSS:
            return None
        if (result.gap.shadow or 0.0) > _COIN_TOSS * sum(result.gap.errors):
            return None
    if found is None:
        return None
    return Clue(messages.NOISY_UPDATE, Origin.at(fork.b, found), amplifier=fork.b.site(found))


def _magnified_in_python(fork: Divergence) -> Clue | None:
    """No real error shows what Python does to the last bits of a shadow, or of two equal reads."""
    if not fork.changes or not all(change.arguments for change in fork.changes):
        return None
    apart = programs.arguments_apart(fork.changes)
    # That is the tolerance of a value whose real error is as large as itself.
    if apart > gaps.AMPLIFIED or any(node.returned is None for node in fork.changed):
        return None
    return at_origin(messages.ILL_CONDITIONED, fork) if is_within(fork, apart) else None


def _saturated(fork: Divergence) -> Clue | None:
    """The tolerance is measured by the real error, and one this large no longer shows what is magnified."""
    if any(result.gap.real == math.inf for result in fork.now.disagreeing):
        return None
    # Python may magnify what it reads in the same way, and then hand back quite another number.
    if fork.other_arguments and all(node.returned is None for node in fork.changed):
        return None
    errors = [_error(fork, index) for index in (0, 1)]
    if max(errors) <= SATURATED:
        return None
    if min(errors) <= SATURATED:
        # The other run still shows it, for all the ops that both have. A product magnifies nothing.
        index = errors.index(max(errors))
        side = fork.sides[index]
        own = [
            ref for change in fork.changes if not change.arguments and (ref := (change.a, change.b)[index])
        ]
        own = [ref for ref in own if programs.op_name(side.run.node(ref)) not in ("mul", "div")]
        if not own or max(map(side.run.error, side.suspects)) <= SATURATED:
            return None
    return Clue(messages.ILL_CONDITIONED, origin_of(fork)[0], error=max(errors))


def _error(fork: Divergence, index: int) -> float:
    """Of run a (0) or b (1), where the shadows first part."""
    run = fork.sides[index].run
    if diff := fork.first_diff:
        return max(map(run.error, run.refs((diff.a, diff.b)[index])), default=0.0)
    results = fork.now.of_kind(fork.now.disagreeing[0].kind)
    size = math.hypot(*(result.gap.size for result in results)) or 1.0
    return math.hypot(*(result.gap.errors[index] for result in results)) / size


def _ill_conditioned(fork: Divergence) -> Clue | None:
    if fork.other_arguments:
        return None
    gap, error = fork.nearest_gap()
    if gap <= _ROOTED * error and any(map(_root_of_noise, fork.sides)):
        return Clue(messages.ROOT_OF_NOISE, origin_of(fork)[0])
    largest = _cancelled_in_fp64(fork)
    return Clue(messages.CANCELLED, origin_of(fork)[0], largest=largest) if largest else None


def _cancelled_in_fp64(fork: Divergence) -> float | None:
    """An fp64 run has no error to measure by. Gives the largest suspect, if its rounding covers the gap."""
    largest = 0.0
    for side in fork.sides:
        norms = (side.run.ops[ref].norm for ref in side.suspects & side.run.ops.keys())
        largest = max([largest, *filter(math.isfinite, norms)])
    # Two runs, each with a sum of two such terms.
    noise = 4 * PLAUSIBLE * FP64.eps * largest
    covered = all(r.gap.wide and (r.gap.shadow or 0.0) <= noise for r in fork.now.disagreeing)
    return largest if covered else None


def _root_of_noise(side: Side) -> bool:
    """Whether a suspect has an infinite slope, and the error leaps there."""
    run = side.run
    for ref in side.suspects:
        node = run.node(ref)
        if programs.op_name(node) in _ROOTS or dict(node.arguments).get("exponent") == 0.5:
            arriving = max([FP32.eps, *map(run.error, run.inputs(ref))])
            if node.remeasured or run.error(ref) > PLAUSIBLE * arriving:
                return True
    return False

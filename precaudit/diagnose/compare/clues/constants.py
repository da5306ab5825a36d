"""A constant that one run holds rounded, from before any shadow could see it.

Its format is known, so the gap that it can cause is bounded. A larger gap is not excused.
"""

import math
from collections.abc import Iterator
from itertools import product

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.causes import optimizer
from precaudit.diagnose.compare.clues.clue import Clue, at_origin
from precaudit.diagnose.compare.clues.mismatch import given
from precaudit.diagnose.compare.clues.structure import is_within
from precaudit.diagnose.compare.locate import programs
from precaudit.diagnose.compare.locate.divergence import Divergence, Side
from precaudit.diagnose.compare.locate.origin import origin_of
from precaudit.diagnose.compare.match import gaps
from precaudit.diagnose.compare.match.results import pooled
from precaudit.diagnose.compare.match.runs import Run
from precaudit.diagnose.compare.outcome import Origin
from precaudit.numerics.formats import FP16, FP32, FP64, Format, find_format
from precaudit.records.graph import CUT_OFF, Node, Role
from precaudit.records.values import Kind, Observation, Value

_FEW_ROUNDINGS = 4 * FP32.eps
"""A setting that is kept in fp32 is rounded once, and a few more times as others are derived from it."""


def rounded_constant(fork: Divergence) -> Clue | None:
    clue = _in_a_tensor(fork) or _as_a_number(fork) or _in_a_kernel(fork)
    if clue is None:
        return _in_an_optimizer(fork)
    if (gap := _below_one_rounding(fork)) is not None:
        clue.explains, clue.facts["gap"] = True, gap
    return clue


def _below_one_rounding(fork: Divergence) -> float | None:
    """The shadows' gap, if it starts in a model's forward pass and stays below one rounding to fp32.

    This is the one case in which programs that are written differently may part and still be rounding. A
    port brings its rotary table in fp32, which no rerun can undo, and fp32 could not show a smaller change.
    """
    if not fork.first_diff or fork.first_diff.backward:
        return None
    results = [result for step in fork.all_steps for result in step.results]
    gap = pooled(results, lambda result: result.gap.shadow or 0.0)
    error = pooled(results, lambda result: max(result.gap.errors))
    return gap if gap <= min(FP32.eps, error) else None


def _in_a_tensor(fork: Divergence) -> Clue | None:
    """A table or a `torch.tensor(number)` that the other run computes, or has as a Python number."""
    for side, other in (fork.sides, fork.sides[::-1]):
        run = side.run
        theirs = {other.run.node(ref).arguments for ref in other.having(Role.CONSTANT, other.suspects)}
        constants = [
            ref
            for ref in side.having(Role.CONSTANT, side.suspects)
            if run.node(ref).arguments not in theirs and not run.node(ref).restored
        ]
        for ref in (*constants, *run.refs(_own_tables(fork, side, other.run))):
            node = run.node(ref)
            fmt = find_format(node.dtype)
            if fmt and fmt is not FP64 and is_within(fork, fmt.eps):
                message = messages.ROUNDED_SCALAR if ref in constants else messages.ROUNDED_TABLE
                return Clue(message, Origin.at(run, ref), run=run, format=fmt, shape=node.shape)
    return None


def _own_tables(fork: Divergence, side: Side, other: Run) -> Iterator[Observation]:
    """The suspects from before the trace, or from outside torch, whose shadows the other run lacks."""
    run, state = side.run, side.run.seen(Kind.START)
    fused = {seen for group in fork.start.groups for name in group[run is fork.b] for seen in state[name]}
    theirs = given(other)
    for seen in given(run):
        if seen in fused or side.suspects.isdisjoint(run.refs([seen])):
            continue
        if not any(_is_twin(seen.value, each.value) for each in theirs):
            yield seen


def _is_twin(x: Value, y: Value) -> bool:
    """By their shadows, since a reference or steering can give equal bits other shadows, and the reverse."""
    if x.numel != y.numel:
        return False
    if x.stored != y.stored and (x.stored or x.digest) == (y.stored or y.digest):
        return True  # one run first read it transposed
    return gaps.between(gaps.Vector.of(x), gaps.Vector.of(y)).agrees


def _as_a_number(fork: Divergence) -> Clue | None:
    """An op that only one run has takes the rounding of a number that the other run uses."""
    in_a = [fork.a.node(change.a) for change in fork.changes if change.a]
    in_b = [fork.b.node(change.b) for change in fork.changes if change.b]
    for run, ours, theirs in ((fork.b, in_b, in_a), (fork.a, in_a, in_b)):
        for node, other in product(_with_numbers(ours), _with_numbers(theirs)):
            for x, y in product(programs.floats(node), programs.floats(other)):
                apart = _rounded_from(run, x, y)
                if apart and is_within(fork, apart):
                    return at_origin(messages.ROUNDED_NUMBER, fork)
    return None


def _in_a_kernel(fork: Divergence) -> Clue | None:
    """A Triton kernel has a constant such as 0.1070322243, which the other run may have in full."""
    for side in fork.sides[::-1]:
        for ref in side.steps:
            if CUT_OFF in side.run.node(ref).arguments and is_within(fork, FP32.unit_roundoff):
                return Clue(messages.ROUNDED_LITERAL, Origin.at(side.run, ref))
    return None


def _with_numbers(nodes: list[Node]) -> list[Node]:
    """One for each distinct set of numbers, since a loop repeats its ops."""
    return list({tuple(programs.floats(node)): node for node in nodes if programs.floats(node)}.values())


def _rounded_from(run: Run, number: float, exact: float) -> float | None:
    """How far apart two numbers are, if rounding can be the reason. One may be the other's inverse."""
    if not number or not exact or not math.isfinite(number + exact):
        return None
    apart = min(abs(number / exact - 1), abs(number * exact - 1))
    # NumPy and torch's own composite ops round scalars to fp32. One such as 1 needs no rounding to fit it.
    if _fits(number, FP32) and not _fits(number, FP16) and apart <= _FEW_ROUNDINGS:
        return apart
    for seen in run.sources:  # a setting that Python read from a tensor of its own
        fmt = find_format(seen.value.dtype)
        only_read = seen.value.numel == 1 and not any(map(run.is_read, run.refs([seen])))
        if fmt and only_read and _fits(number, fmt) and apart <= fmt.eps:
            return apart
    return None


def _fits(number: float, fmt: Format) -> bool:
    return math.ldexp(math.frexp(number)[0], fmt.precision).is_integer()


def _in_an_optimizer(fork: Divergence) -> Clue | None:
    """Torch's kernels for one optimizer keep different settings in fp32 tensors."""
    rewritten = not all(change.arguments for change in fork.changes)
    if fork.only_parameters and rewritten and fork.effect() <= _FEW_ROUNDINGS:
        origin, seen = origin_of(fork)
        return Clue(messages.ROUNDED_SETTING, origin, seen=optimizer.other_settings(fork) or seen)
    return None

"""Where rounding left for Python and came back, out of the shadow's sight."""

import math
from collections.abc import Iterator
from dataclasses import replace

from precaudit.diagnose.compare import programs, rounding
from precaudit.diagnose.compare.locate import Scene, Side
from precaudit.diagnose.compare.outcome import Origin, Outcome, undetermined
from precaudit.diagnose.compare.programs import Change
from precaudit.diagnose.compare.results import StepResults
from precaudit.diagnose.compare.runs import Ref
from precaudit.diagnose.compare.voids import PLAUSIBLE, by_structure, first_flip, is_computed
from precaudit.records.graph import Role

Escape = tuple[Ref, tuple[float, float]]
"""A node, and the real and shadow value that left there."""

_COUNTS = ("sum", "count_nonzero")
_POWERS = (0.5, 1, 2)


def _escapes(side: Side) -> list[Ref]:
    return [ref for ref, node in side.run.nodes() if node.role is Role.ESCAPE and side.before(ref)]


def flipped_escape(scene: Scene) -> Outcome | None:
    """A choice that rounding changed reached Python, which may have branched or indexed on it."""
    escapes = [[(ref, side.run.node(ref)) for ref in _escapes(side)] for side in scene.sides]
    reals = [
        [node.escaped and node.escaped[0] for _, node in found if "float" not in node.dtype]
        for found in escapes
    ]
    if reals[0] == reals[1] and None not in reals[0]:
        return None
    scalars = [
        x
        for change in scene.changes
        for _, *pair in change.arguments
        for x in pair
        if isinstance(x, (int, float)) and x
    ]
    for side, found in zip(scene.sides, escapes, strict=True):
        for ref, node in found:
            if not node.flips:
                continue
            counted = any(programs.op_name(side.run.node(r)) in _COUNTS for r in side.run.inputs(ref))
            if (
                counted
                and node.escaped
                and not any(math.isclose(node.escaped[0], y) for x in scalars for y in (x, 1 / x))
            ):
                continue  # a logged accuracy
            decision = first_flip(side.run, ref)
            outcome = undetermined(
                "rounding changed a choice that then reached Python, and the runs part after it",
                "Keep the choice in tensors (torch.where, indexing by a tensor), or compare the two "
                "programs in fp32.",
                Origin.at(side.run, ref),
                rounding.flip_sentence(side.run, decision),
            )
            return replace(outcome, amplifier=side.run.site(decision))
    return None


def escaped_scalar(scene: Scene, steps: list[StepResults]) -> Outcome | None:
    """A number left for Python with its rounding error, and came back changed."""
    escapes = [
        [
            (ref, pair)
            for ref in _escapes(side)
            if (pair := side.run.node(ref).escaped) and pair[0] != pair[1] and pair[1]
        ]
        for side in scene.sides
    ]
    for change in scene.changes:
        pairs = [
            (x, y)
            for _, x, y in change.arguments
            if isinstance(x, float) and isinstance(y, float) and x and y
        ]
        if not pairs or len(pairs) < len(change.arguments):
            break
        if not all(any(_follows(x / y, p / q) for p, q in _same_escapes(escapes)) for x, y in pairs):
            break
    else:
        if scene.changes:
            first = scene.changes[0]
            assert first.b is not None
            gap, _ = scene.pooled_gap()
            moved = max(abs(x / y - 1) for change in scene.changes for _, x, y in change.arguments)  # type: ignore[operator]
            if gap <= PLAUSIBLE * moved and len(steps) == len(scene.steps) and _only_scalars_differ(scene):
                why = (
                    f"A number left for Python and came back to {scene.b.site(first.b).op} with its "
                    "rounding error."
                )
                return by_structure(scene, steps, why)
    return _maybe_escaped(scene, escapes)


def _same_escapes(escapes: list[list[Escape]]) -> Iterator[tuple[float, float]]:
    """The real values, in a and b, of numbers whose shadows agree. Without an escape, it was exact."""
    for index in (0, 1):
        for _, (real, true) in escapes[index]:
            twins = [
                other for _, (other, shadow) in escapes[1 - index] if math.isclose(shadow, true, rel_tol=1e-9)
            ]
            for other in twins or [true]:
                if real and other:
                    yield (other, real) if index else (real, other)


def _follows(scalars: float, escaped: float) -> bool:
    """Whether the ratio of two scalars is that of two escaped numbers to the power ±1/2, ±1 or ±2."""
    if scalars <= 0 or escaped <= 0 or escaped == 1:
        return False
    power = abs(math.log(scalars) / math.log(escaped))
    return any(math.isclose(power, p, rel_tol=0.02) for p in _POWERS)


def _only_scalars_differ(scene: Scene) -> bool:
    """Whether the ops after the first difference match too."""
    later = [side.cone - side.suspects for side in scene.sides]
    found = programs.changes(scene.a, later[0], scene.b, later[1], counted=False)
    known = {change.arguments for change in scene.changes}
    return all(change.arguments in known for change in found)


def _maybe_escaped(scene: Scene, escapes: list[list[Escape]]) -> Outcome | None:
    """A scalar that only one run has may have been computed in Python from an escaped number."""
    gap, _ = scene.nearest_gap()
    for change in scene.changes:
        for index, ref in enumerate((change.a, change.b)):
            run, other = scene.sides[index].run, scene.sides[1 - index]
            for at, (real, true) in escapes[index]:
                error = abs(real / true - 1)
                if ref is None or at > ref or gap > PLAUSIBLE * error:
                    continue
                scalars = [x for _, x in run.node(ref).arguments if isinstance(x, float) and x]
                if any(_comes_from(x, real) or _has_near_twin(x, error, change, other) for x in scalars):
                    return undetermined(
                        "the runs part at a Python number that may carry the rounding of an earlier .item()",
                        "Keep that number in a tensor: drop the .item() or float() before it.",
                        Origin.at(run, ref),
                        f"{real!r} left for Python at {run.site(at)}, with an error of {error:.1e}",
                    )
    return None


def _comes_from(scalar: float, escaped: float) -> bool:
    """Whether the scalar is the escaped number, or a round multiple of a simple power of it."""
    if scalar == escaped or not is_computed(scalar) or not 1e-100 < abs(escaped) < 1e100:
        return scalar == escaped
    multiples = (scalar / abs(escaped) ** (sign * power) for power in _POWERS for sign in (1, -1))
    return any(math.isclose(x, float(f"{x:.2g}"), rel_tol=1e-5) for x in multiples)


def _has_near_twin(scalar: float, error: float, change: Change, other: Side) -> bool:
    """Whether the other run has nearly this number, or its inverse, as a computed scalar or in a tensor."""
    theirs = [x for _, *pair in change.arguments for x in pair if isinstance(x, float) and is_computed(x)]
    if not change.arguments:
        ops = (other.run.ops.get(ref) for ref in other.suspects)
        theirs = [op.norm for op in ops if op and op.norm and math.prod(op.shape) == 1]
        theirs += [1 / x for x in theirs]
    return is_computed(scalar) and any(0 < abs(abs(x / scalar) - 1) <= 4 * error for x in theirs)

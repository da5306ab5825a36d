"""Where rounding reached the shadows themselves, so that their gap proves nothing.

A rounding verdict then needs the same program in both runs. Without it the verdict is `undetermined`.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from precaudit.diagnose import accuracy
from precaudit.diagnose.compare import programs, rounding
from precaudit.diagnose.compare.inputs import Mismatch
from precaudit.diagnose.compare.locate import Scene, Side
from precaudit.diagnose.compare.outcome import Origin, Outcome, undetermined
from precaudit.diagnose.compare.results import StepResults
from precaudit.diagnose.compare.runs import Ref, Run
from precaudit.numerics.formats import BF16, FP32, find_format
from precaudit.records.comparison import Basis, Verdict
from precaudit.records.graph import Role
from precaudit.records.ops import Phase
from precaudit.records.values import Kind

_PLAUSIBLE = 16
"""How many times a run's own error one more rounding of the same format may cost."""
_COUNTS = ("sum", "count_nonzero")


def by_structure(scene: Scene, steps: list[StepResults], why: str, **changes: object) -> Outcome:
    """The rounding verdict for runs that execute the same program."""
    outcome = rounding.Rounding(scene.a, scene.b, steps).outcome()
    said = f"{why} That voids the shadows, so the verdict rests on both runs executing the same ops with the same arguments."
    return replace(outcome, basis=Basis.STRUCTURE, evidence=(said, *outcome.evidence), **changes)  # type: ignore[arg-type]


def same_program(scene: Scene, steps: list[StepResults]) -> bool:
    """Whether every result is the same expression of the starting values in both runs."""
    shapes = []
    for run in (scene.a, scene.b):
        names = {ref: name for name, seen in run.seen(Kind.START).items() for ref in run.refs(seen)}
        shapes.append(programs.shapes_of(run, names))
    if any(run.summarised(step.step) for run in (scene.a, scene.b) for step in steps):
        return False
    return all(
        [shapes[0][ref] for ref in scene.a.refs(result.a)]
        == [shapes[1][ref] for ref in scene.b.refs(result.b)]
        for step in steps
        for result in step.results
    )


def _same_data(scene: Scene, steps: list[StepResults]) -> bool:
    """Whether the later steps feed both models the same rows, and draw the same numbers."""
    draws = [{node.digest for _, node in run.nodes() if node.role is Role.DRAW} for run in (scene.a, scene.b)]
    return draws[0] == draws[1] and not any(
        part.data for step in steps for parts in step.alignment.left for part in parts
    )


def _gap_and_error(scene: Scene) -> tuple[float, float]:
    """Relative figures over the first kind of result that disagrees."""
    results = scene.now.of_kind(scene.now.disagreeing[0].kind)
    size = math.hypot(*(result.gap.size for result in results)) or 1.0
    gap = math.hypot(*(result.gap.shadow or 0 for result in results))
    return gap / size, math.hypot(*(max(result.gap.errors) for result in results)) / size


def rounded_inputs(scene: Scene, steps: list[StepResults], mismatch: Mismatch) -> Outcome:
    values = [seen[0].value for run in (scene.a, scene.b) for seen in run.seen(Kind.START).values()]
    formats = [
        find_format(name) for value in (mismatch.seen.value, *values[:1], *values[-1:]) for name in value.fits
    ]
    narrow = min(filter(None, formats), key=lambda fmt: fmt.precision, default=BF16)
    remedy = f"For a verdict from the shadows, round the wider run's values first, as in model.to(torch.{narrow.dtype}).float()."
    gap, error = _gap_and_error(scene)
    ran = min(
        (accuracy.narrowest(op).precision for run in (scene.a, scene.b) for op in run.ops.values()),
        default=24,
    )
    expected = max(narrow.eps, error * 2.0 ** max(0, ran - narrow.precision))
    if not same_program(scene, steps) or not _same_data(scene, steps):
        reason = f"{mismatch.what} are rounded in one run, which voids the shadows, and the runs execute different ops"
    elif gap > _PLAUSIBLE * expected:
        reason = (
            f"{mismatch.what} are rounded in one run, but the results differ by more than that usually causes"
        )
    else:
        return by_structure(
            scene,
            steps,
            f"In one run, {mismatch.what} were rounded before the trace began.",
            verdict=Verdict.REDUCED_PRECISION,
            reason=f"the program is the same, and {mismatch.what} of one run are the other's rounded to {narrow.name}",
            origin=mismatch.origin,
            difference=mismatch.detail,
            remedy=remedy,
        )
    return undetermined(reason, remedy, mismatch.origin, mismatch.detail)


def forced_flip(scene: Scene, steps: list[StepResults]) -> Outcome | None:
    for side in scene.sides[::-1]:
        run = side.run
        for ref in sorted(side.suspects):
            if run.node(ref).forced:
                decision = _first_flip(run, ref)
                said = (
                    rounding.flip_sentence(run, decision)
                    if run.node(decision).flips
                    else f"Rounding changed the size of {run.site(ref).op}'s result."
                )
                if same_program(scene, steps) and _same_data(scene, steps):
                    return by_structure(
                        scene, steps, f"{said} They set a shape.", amplifier=run.site(decision)
                    )
                reason = "rounding changed a choice that sets a shape, which voids the shadows, and the runs execute different ops"
                remedy = "Make that choice in fp32 in both runs, or compare the two programs in fp32."
                return replace(
                    undetermined(reason, remedy, Origin.at(run, ref), said), amplifier=run.site(decision)
                )
    return None


def _first_flip(run: Run, ref: Ref) -> Ref:
    """The decision on floating-point values that an integer result goes back to."""
    floats = {earlier for earlier in run.ancestors([ref]) if earlier in run.ops}
    return min((r for r in run.ancestors([ref], floats) if run.node(r).flips), default=ref)


def unaudited(scene: Scene) -> Outcome | None:
    for side in scene.sides[::-1]:
        for ref in side.having(Role.ADOPTED, side.suspects):
            site = side.run.site(ref)
            reasons = (
                gap.reason for gap in side.run.traces[ref[1]].unaudited if gap.site.place == site.place
            )
            return undetermined(
                "the runs part at an op that could not be audited, where the shadow took over its rounding",
                "Give the op an fp64 reference with precaudit.register_rule, or replace it with plain PyTorch in both runs.",
                Origin.at(side.run, ref),
                next(reasons, None),
            )
    return None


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
            decision = _first_flip(side.run, ref)
            outcome = undetermined(
                "rounding changed a choice that then reached Python, and the runs part after it",
                "Keep the choice in tensors (torch.where, indexing by a tensor), or compare the two programs in fp32.",
                Origin.at(side.run, ref),
                rounding.flip_sentence(side.run, decision),
            )
            return replace(outcome, amplifier=side.run.site(decision))
    return None


def _is_computed(x: object) -> bool:
    """Whether a float has too many digits to have been typed."""
    return isinstance(x, float) and math.isfinite(x) and float(f"{x:.6g}") != x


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
            gap, _ = _gap_and_error(scene)
            moved = max(abs(x / y - 1) for change in scene.changes for _, x, y in change.arguments)  # type: ignore[operator]
            if gap <= _PLAUSIBLE * moved and len(steps) == len(scene.steps) and _only_scalars_differ(scene):
                why = f"A number left for Python and came back to {scene.b.site(first.b).op} with its rounding error."
                return by_structure(scene, steps, why)
    return _maybe_escaped(scene, escapes)


def _same_escapes(escapes: list[list[tuple[Ref, tuple[float, float]]]]) -> Iterator[tuple[float, float]]:
    """The real values, in a and b, of numbers whose shadows agree. A run that has no such escape had it exactly."""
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
    return any(math.isclose(power, p, rel_tol=0.02) for p in (0.5, 1, 2))


def _only_scalars_differ(scene: Scene) -> bool:
    """Whether the ops after the first difference match too. Those before it were confirmed by their shadows."""
    later = [{ref for ref in side.cone - side.suspects} for side in scene.sides]
    found = programs.changes(scene.a, later[0], scene.b, later[1], counted=False)
    known = {change.arguments for change in scene.changes}
    return all(change.arguments in known for change in found)


def _maybe_escaped(scene: Scene, escapes: list[list[tuple[Ref, tuple[float, float]]]]) -> Outcome | None:
    """A scalar that only one run has may have been computed in Python from an escaped number."""
    gap, _ = _gap_and_error(scene)
    if scene.first_crossing:
        gap = scene.first_crossing.gap(scene.scale)
    for change in scene.changes:
        for index, ref in enumerate((change.a, change.b)):
            run = scene.sides[index].run
            for at, (real, true) in escapes[index] if ref else ():
                assert ref is not None
                error = abs(real / true - 1)
                pairs = [
                    (x, y)
                    for _, x, y in change.arguments
                    if isinstance(x, float) and isinstance(y, float) and y
                ]
                scalars = [value for _, value in run.node(ref).arguments]
                near = all(
                    abs(x / y - 1) <= 4 * error and (real in (x, y) or _is_computed(x) and _is_computed(y))
                    for x, y in pairs
                )
                if (
                    at < ref
                    and near
                    and gap <= _PLAUSIBLE * error
                    and (real in scalars or any(map(_is_computed, scalars)))
                ):
                    return undetermined(
                        "the runs part at a Python number that may carry the rounding error of an earlier .item()",
                        "Keep that number in a tensor: drop the .item() or float() before it.",
                        Origin.at(run, ref),
                        f"{real!r} left for Python at {run.site(at)}, with an error of {error:.1e}",
                    )
    return None


def rounded_constant(scene: Scene) -> Outcome | None:
    """A table or constant that one run computes inside the trace, and the other brings along in fp32."""
    gap, error = _gap_and_error(scene)
    if scene.first_crossing:
        gap, error = scene.first_crossing.gap(scene.scale), scene.first_crossing.error
    for index, side in enumerate(scene.sides):
        run, other = side.run, scene.sides[1 - index]
        theirs = {
            programs.signature(other.run.node(ref)) for ref in other.having(Role.CONSTANT, other.suspects)
        }
        known = {
            seen.value.digest
            for kind in (Kind.SOURCE, Kind.START)
            for found in other.run.seen(kind).values()
            for seen in found
        }
        lone = [
            seen
            for kind in (Kind.SOURCE, Kind.START)
            for found in run.seen(kind).values()
            for seen in found
            if seen.value.digest not in known and "bfloat16" not in seen.value.fits[1:]
        ]
        constants = [
            ref
            for ref in side.having(Role.CONSTANT, side.suspects)
            if programs.signature(run.node(ref)) not in theirs
            and _is_computed(dict(run.node(ref).arguments).get("value"))
        ]
        for ref in (*constants, *side.suspects.intersection(run.refs(lone))):
            fmt = find_format(run.node(ref).dtype)
            if fmt and gap <= _PLAUSIBLE * max(fmt.eps, error if fmt is not FP32 else min(error, 1e-5)):
                return undetermined(
                    f"run {run.label} uses a {fmt.name} tensor that was rounded where the shadow could not see, "
                    "and the gap is small enough to come from that",
                    "Create that tensor in the same way in both runs, or from a Python number or fp64 values.",
                    Origin.at(run, ref),
                    f"a {fmt.name} tensor of shape {run.node(ref).shape} that the other run does not have",
                )
    return None


def skipped_update(scene: Scene, steps: list[StepResults]) -> Outcome | None:
    """A `GradScaler` skipped a step in one run only. Up to that update, the shadows agree."""
    skipped = [run.steps[scene.step].skipped for run in (scene.a, scene.b)]
    if skipped[0] == skipped[1] or any(result.kind is not Kind.PARAMETER for result in scene.now.disagreeing):
        return None
    label = "a" if skipped[0] else "b"
    said = f"Run {label}'s GradScaler skipped step {scene.step}, because its scaled gradients overflowed."
    remedy = "Nothing is wrong with a skipped step. To compare beyond it, start the GradScaler at a lower init_scale."
    updates = [_updates(run) for run in (scene.a, scene.b)]
    if (
        not all(updates)
        or any(x != y for x, y in zip(*updates, strict=False))
        or _new_changes(scene, steps, with_updates=False)
    ):
        return undetermined(
            f"run {label} skipped an update, and from there on the runs cannot be compared",
            remedy,
            None,
            said,
        )
    outcome = rounding.Rounding(scene.a, scene.b, scene.steps).outcome()
    return replace(
        outcome,
        verdict=Verdict.REDUCED_PRECISION,
        basis=Basis.STRUCTURE,
        remedy=remedy,
        evidence=(said,),
        skipped=(_beyond(scene),),
    )


def _updates(run: Run) -> list[set[programs.Signature]]:
    """What the optimizer executed in each step that was not skipped."""
    found: dict[int, set[programs.Signature]] = {i: set() for i, step in enumerate(run.steps) if step.updated}
    for _, node in run.nodes():
        if (
            node.site.phase is Phase.OPTIMIZER
            and node.site.step in found
            and math.prod(node.shape) > 1
            and "_amp_" not in node.site.op
            and programs.is_step(node)
        ):
            found[node.site.step].add(programs.signature(node))
    return list(found.values())


def drifted(scene: Scene, steps: list[StepResults]) -> Outcome | None:
    """Training has amplified fp64's own rounding: through one update, or chaotically over many steps."""
    disagreeing = scene.now.disagreeing
    gradients = scene.now.of_kind(Kind.GRADIENT)
    by_update = bool(gradients) and all(result.kind is Kind.PARAMETER for result in disagreeing)
    if by_update:
        shapes = [
            programs.shapes_of(side.run, dict.fromkeys(matched, ""))
            for side, matched in zip(scene.sides, scene.matched, strict=True)
        ]
        by_update = all(
            {shapes[0][ref] for ref in scene.a.refs(result.a)}
            == {shapes[1][ref] for ref in scene.b.refs(result.b)}
            and rounding.update_op(scene.b, scene.b.refs(result.b)) is not None
            for result in disagreeing
        )
    before = scene.steps[-2].results if len(scene.steps) > 1 else []
    chaotic = (
        any(r.gap.excess > 0.02 and r.gap.relative(max(r.gap.errors)) > 1e-2 for r in before)
        and _gap_and_error(scene)[0] < 1e-3
    )
    if not by_update and not chaotic:
        return None
    why = (
        f"In step {scene.step} the gradients agree, and the optimizer makes a visible step of their fp64 noise."
        if by_update
        else f"The shadows agree up to step {scene.step - 1}, while training amplifies their own rounding until they part."
    )
    if _new_changes(scene, steps, with_updates=True) or not _same_data(scene, steps):
        return undetermined(
            f"the shadows drift apart in step {scene.step}, and later the runs execute different ops",
            "Compare fewer steps, or restart both runs from one checkpoint.",
            None,
            why,
        )
    outcome = rounding.Rounding(scene.a, scene.b, scene.steps).outcome()
    later = len(steps) > len(scene.steps) or chaotic
    basis = Basis.STRUCTURE if later else Basis.SHADOWS
    return replace(
        outcome, basis=basis, evidence=(why, *outcome.evidence), skipped=(_beyond(scene),) if later else ()
    )


def _beyond(scene: Scene) -> str:
    return f"the values from step {scene.step} on, where only the ops and their arguments were compared"


def _new_changes(scene: Scene, steps: list[StepResults], *, with_updates: bool) -> bool:
    """Whether the later steps' programs differ in a way that the steps with agreeing shadows did not."""
    tables: list[dict[int, set[programs.Signature]]] = [{}, {}]
    for table, run in zip(tables, (scene.a, scene.b), strict=True):
        for _, node in run.nodes():
            if programs.is_step(node) and (with_updates or node.site.phase is not Phase.OPTIMIZER):
                table.setdefault(node.site.step, set()).add(programs.signature(node))
    differences = [
        tables[0].get(s.step, set()) ^ tables[1].get(s.step, set())
        for s in steps
        if not (scene.a.summarised(s.step) or scene.b.summarised(s.step))
    ]
    only_parameters = all(result.kind is Kind.PARAMETER for result in scene.now.disagreeing)
    confirmed = set().union(*differences[: scene.step + only_parameters])
    return any(found - confirmed for found in differences[scene.step :])

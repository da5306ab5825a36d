"""Choosing among the suspects the one op to point at."""

from collections import defaultdict
from collections.abc import Callable

from precaudit.diagnose.compare import programs
from precaudit.diagnose.compare.locate import Scene
from precaudit.diagnose.compare.outcome import Origin, listed


def origin_of(scene: Scene, prefer: Callable[[str], bool] = lambda op: False) -> tuple[Origin | None, str]:
    """The op that the suspects point to, and what can be said about it."""
    if scene.changes:
        change = scene.changes[0]
        run, ref = (scene.b, change.b) if change.b else (scene.a, change.a)
        assert ref is not None
        if change.arguments:
            written = (
                f"{name}={programs.show(x, y)} in a against {programs.show(y, x)} in b"
                for name, x, y in change.arguments
            )
            return Origin.at(run, ref), "; ".join(written)
        only: dict[str, list[str]] = defaultdict(list)
        for other in scene.changes:
            for label, its, found in (("a", scene.a, other.a), ("b", scene.b, other.b)):
                only[label] += [programs.op_name(its.node(found))] if found else []
        said = (
            f"only {label} runs {listed(list(dict.fromkeys(names)))}"
            for label, names in only.items()
            if names
        )
        return Origin.at(run, ref), "; ".join(said)
    for index in (1, 0):
        side = scene.sides[index]
        steps = [ref for ref in side.steps if side.run.site(ref).step == scene.step]
        steps = [ref for ref in steps if ref in scene.unconfirmed[index]] or steps
        steps = (
            [ref for ref in steps if prefer(side.run.site(ref).op)]
            or [ref for ref in steps if side.run.inputs(ref)]
            or steps
        )
        if steps:
            return Origin.at(side.run, steps[0]), _same_program(scene)
    return None, _same_program(scene)


def _same_program(scene: Scene) -> str:
    if scene.alignment.split:
        return (
            "both runs execute the same ops here, but on parts of the batch they do not add up to the whole"
        )
    return "both runs execute the same ops here, but on other operands, slices or layouts"

"""Choosing among the suspects the one op to point at."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable

from precaudit.diagnose.compare import programs
from precaudit.diagnose.compare.locate import Scene
from precaudit.diagnose.compare.outcome import Origin, listed
from precaudit.diagnose.compare.runs import Ref
from precaudit.records.ops import Phase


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
            or _across_rows(scene, index, steps)
            or [ref for ref in steps if side.run.inputs(ref)]
            or steps
        )
        if steps:
            return Origin.at(side.run, steps[0]), _same_program(scene)
    return None, _same_program(scene)


def _across_rows(scene: Scene, index: int, steps: list[Ref]) -> list[Ref]:
    """The ops of the loss whose results for the parts do not add up to the size of that for the whole."""
    if not scene.alignment.split or not scene.top or scene.first_crossing is not scene.top:
        return []
    sizes: list[Counter[Hashable]] = [Counter(), Counter()]
    for found, side in zip(sizes, scene.sides, strict=True):
        for _, node in side.run.nodes():
            found[node.site.place, node.site.step] += math.prod(node.shape)
    sites = {ref: scene.sides[index].run.site(ref) for ref in steps}
    return [
        ref
        for ref, site in sites.items()
        if site.phase is Phase.FORWARD
        and 0 < sizes[1 - index][site.place, site.step] != sizes[index][site.place, site.step]
    ]


def _same_program(scene: Scene) -> str:
    if scene.alignment.split:
        return (
            "both runs execute the same ops here, but on parts of the batch they do not add up to the whole"
        )
    return "both runs execute the same ops here, but on other operands, slices or layouts"

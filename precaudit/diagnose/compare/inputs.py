"""Whether a disagreement comes from the starting weights or the data."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from precaudit.diagnose.compare import alignment, gaps
from precaudit.diagnose.compare.alignment import Part
from precaudit.diagnose.compare.gaps import Relation
from precaudit.diagnose.compare.locate import Scene, Side
from precaudit.diagnose.compare.outcome import Origin, Outcome, listed, undetermined
from precaudit.records.comparison import Verdict
from precaudit.records.values import Kind, Observation

_SAME_DATA = "Give both runs the same data, then compare again."
_SAME_WEIGHTS = "Seed both runs alike before the model is built, or load one state dict into both."


@dataclass(frozen=True)
class Mismatch:
    """An input that the disagreeing results depend on, and that is not the same in both runs."""

    relation: Relation | None
    """None if the two runs' inputs cannot be lined up."""
    side: Side
    seen: Observation
    what: str
    detail: str
    remedy: str = _SAME_DATA
    gap: float = math.inf
    """Relative, where the two inputs line up."""

    @property
    def origin(self) -> Origin:
        return Origin(self.side.run.label, self.seen.site)

    def different(self) -> Outcome:
        return Outcome(Verdict.DIFFERENT_INPUTS, f"{self.what} differ", self.origin, self.detail, self.remedy)

    def unclear(self) -> Outcome:
        reason = f"the results differ, and {self.what} cannot be shown to be the same"
        return undetermined(reason, self.remedy, self.origin, self.detail)


def mismatches(scene: Scene) -> list[Mismatch]:
    found = [*_state(scene), *_arguments(scene)]
    return found + list(_sources(scene))


def _touches(refs: set, side: Side, observations: list[Observation]) -> bool:
    return not refs.isdisjoint(side.run.refs(observations))


def _state(scene: Scene) -> Iterator[Mismatch]:
    start, (ours, theirs) = scene.start, scene.sides
    seen = [side.run.seen(Kind.START) for side in scene.sides]
    differing = [name for name, relation in start.relations.items() if relation is Relation.DIFFERENT]
    for name, relation in start.relations.items():
        used = _touches(ours.cone, ours, seen[0][name]) or _touches(theirs.cone, theirs, seen[1][name])
        if relation is not Relation.SAME and used:
            detail = {
                Relation.DIFFERENT: (
                    f"{listed(differing, 3)} start{'s' * (len(differing) == 1)} from other values"
                ),
                Relation.REARRANGED: f"{name} holds the same numbers in another arrangement",
            }.get(
                relation,
                f"{name} is {seen[0][name][0].value.dtype} in a and {seen[1][name][0].value.dtype} in "
                "b, and one is rounded",
            )
            yield Mismatch(relation, theirs, seen[1][name][0], "the starting weights", detail, _SAME_WEIGHTS)
    lone = [
        [n for n in names if _touches(side.suspects, side, found[n])]
        for side, names, found in zip(scene.sides, start.alone, seen, strict=True)
    ]
    if all(lone) and not start.regrouped:
        values = [[found[name][0].value for name in names] for found, names in zip(seen, lone, strict=True)]
        alike = [[(v.shape, v.fits) for v in side] for side in values]
        detail = f"a has {listed(lone[0], 3)} where b has {listed(lone[1], 3)}, with other values"
        relation_ = Relation.DIFFERENT if alike[0] == alike[1] else None
        yield Mismatch(
            relation_, theirs, seen[1][lone[1][0]][0], "the starting weights", detail, _SAME_WEIGHTS
        )


def _arguments(scene: Scene) -> Iterator[Mismatch]:
    for step in scene.steps:
        for match in step.alignment.matches:
            yield from _within_match(scene, match)
        left = [
            [p for p in parts if _touches(side.cone, side, p.data)]
            for side, parts in zip(scene.sides, step.alignment.left, strict=True)
        ]
        if any(left):
            matched = [[p for m in step.alignment.matches for p in (m.a, m.b)[i]] for i in (0, 1)]
            everything = [[*done, *parts] for done, parts in zip(matched, step.alignment.left, strict=True)]
            yield from _unmatched(scene, left, everything)


def _within_match(scene: Scene, match: alignment.Match) -> Iterator[Mismatch]:
    side, paired = scene.sides[1], set()
    for name, ours, theirs in match.observations(Kind.INPUT):
        paired |= {*ours, *theirs}
        by_rows = match.by_rows and all(seen.value.shadow_rows is not None for seen in (*ours, *theirs))
        if not by_rows and ours[0] in match.a[0].data and _touches(side.cone, side, theirs):
            relation = gaps.relation(ours[:1], theirs[:1])
            if relation is not Relation.SAME:
                known = relation if gaps.comparable(ours[0].value, theirs[0].value) else None
                how = "is rounded in one run" if relation in (Relation.ROUNDED, Relation.NEAR) else "differs"
                yield Mismatch(known, side, theirs[0], "the model's arguments", f"the argument {name} {how}")
    for side, parts in zip(scene.sides, (match.a, match.b), strict=True):
        for seen in parts[0].data:
            if seen not in paired and _touches(side.suspects, side, [seen]):
                detail = f"only run {side.run.label} passes the argument {seen.name}"
                yield Mismatch(Relation.DIFFERENT, side, seen, "the model's arguments", detail)


def _unmatched(scene: Scene, left: list[list[Part]], everything: list[list[Part]]) -> Iterator[Mismatch]:
    """Calls whose rows the other run lacks: other data, or the same data cut along another axis."""
    index = 1 if left[1] else 0
    side, first = scene.sides[index], left[index][0]
    groups = [[p for p in parts if p.module == first.module and p.data] for parts in everything]
    if not all(groups):
        return  # the other run computes without a model; the storages it reads are compared instead
    leading = [[part.data[0].value for part in parts] for parts in groups]
    keys = alignment.row_keys(*groups)
    same_elements = len({sum(v.bag or 0 for v in values) % 2**64 for values in leading}) == 1
    if keys is None or (same_elements and not _same_rows(keys)):
        if {v.shape for v in leading[0]} == {v.shape for v in leading[1]} and len(leading[0]) == len(
            leading[1]
        ):
            detail = f"the argument {first.data[0].name} or one beside it holds other values"
            yield Mismatch(Relation.DIFFERENT, side, first.data[0], "the model's arguments", detail)
        elif not same_elements and not _same_storages(scene, groups):
            shapes = [listed(list(dict.fromkeys(v.shape for v in values)), 2) for values in leading]
            detail = f"{first.data[0].name} has shape {shapes[0]} in a and {shapes[1]} in b"
            remedy = "Feed both runs rows of the same length, or slices of one tensor."
            yield Mismatch(None, side, first.data[0], "the model's arguments", detail, remedy)
        return
    counts = len(keys[0]), len(keys[1])
    (in_b, repeats_a), (in_a, repeats_b) = alignment.shared_rows(*keys), alignment.shared_rows(*keys[::-1])
    detail = (
        f"a reads {counts[0]:,} rows, of which b has {in_b:,}; b reads {counts[1]:,}, of which a has {in_a:,}"
    )
    relation: Relation | None = Relation.DIFFERENT
    remedy = _SAME_DATA
    if repeats_a != repeats_b:
        label, extra = ("b", repeats_b - repeats_a) if repeats_b > repeats_a else ("a", repeats_a - repeats_b)
        detail += f"; {extra:,} of {label}'s rows are repeats"
        remedy = (
            "Give each rank its own rows (DistributedSampler; drop_last=True stops it from padding with "
            "repeats)."
        )
    elif counts[0] == counts[1] and not in_a and leading[0][0].fits != leading[1][0].fits:
        relation, detail = (
            None,
            f"the rows are {leading[0][0].dtype} in a and {leading[1][0].dtype} in b, and are grouped "
            "differently",
        )
    elif len(scene.a.steps) != len(scene.b.steps) and (in_a == counts[1] or in_b == counts[0]):
        relation = None
        remedy = (
            "The runs divide the same work into different steps; call optimizer.step() at the same points "
            "in both."
        )
    gap = _gap(*(parts[-1].data[0] for parts in groups))
    yield Mismatch(relation, side, first.data[0], "the data", detail, remedy, gap)


def _gap(x: Observation, y: Observation) -> float:
    if not gaps.comparable(x.value, y.value):
        return math.inf
    gap = gaps.between(gaps.Vector.of(x.value), gaps.Vector.of(y.value))
    return gap.relative(gap.shadow or 0.0)


def _same_rows(keys: tuple) -> bool:
    return alignment.shared_rows(*keys)[0] == len(keys[0])


def _same_storages(scene: Scene, groups: list[list[Part]]) -> bool:
    """Whether both runs cut their first argument from equal tensors."""
    found = []
    for side, parts in zip(scene.sides, groups, strict=True):
        behind = side.run.ancestors(side.run.refs(part.data[0] for part in parts))
        sources = side.run.seen(Kind.SOURCE).get("", [])
        found.append({seen.value.bag for seen in sources if _touches(behind, side, [seen])})
    return bool(found[0]) and found[0] == found[1]


def _sources(scene: Scene) -> Iterator[Mismatch]:
    """Everything else that the ops read, such as labels, by whole storages."""
    sides, shuffled = scene.sides, any(m.shuffled for step in scene.steps for m in step.alignment.matches)
    everything = [side.run.seen(Kind.SOURCE).get("", []) for side in sides]
    known = [
        {_content(seen) for seen in (*found, *(s[0] for s in side.run.seen(Kind.START).values()))}
        for side, found in zip(sides, everything, strict=True)
    ]
    lone = [
        list({_content(s): s for s in everything[i] if _content(s) not in known[1 - i]}.values())
        for i in (0, 1)
    ]
    relevant = [[seen for seen in lone[i] if _touches(sides[i].cone, sides[i], [seen])] for i in (0, 1)]
    arguments = {
        seen.node for step in scene.steps for part in step.alignment.left[1] for seen in part.arguments
    }
    for seen in list(relevant[1]):
        for other in lone[0]:
            relation = gaps.relation([other], [seen]) if gaps.comparable(other.value, seen.value) else None
            if relation in (Relation.SAME, Relation.ROUNDED, Relation.NEAR):
                for found, gone in zip((*lone, *relevant), (other, seen) * 2, strict=True):
                    found[:] = [s for s in found if s is not gone]
                if relation is not Relation.SAME:
                    yield Mismatch(
                        relation, sides[1], seen, "the data", f"{_described(seen)} is rounded in one run"
                    )
                break
    if shuffled or _shapes(lone[0]) != _shapes(lone[1]):
        for kind in _same_bags(lone) | _same_bags(relevant):
            relevant = [[seen for seen in found if _kind(seen) != kind] for found in relevant]
    relevant[1] = [seen for seen in relevant[1] if seen.node not in arguments]
    for kind in dict.fromkeys(map(_kind, relevant[1])):
        ours, theirs = ([seen for seen in found if _kind(seen) == kind] for found in relevant)
        if ours:
            same_size = len({sum(seen.value.numel for seen in found) for found in (ours, theirs)}) == 1
            if same_size or _touches(sides[1].suspects, sides[1], theirs):
                detail = f"{_described(theirs[0])}, first read here, holds other values than the one in a"
                relation = Relation.DIFFERENT if same_size else None
                yield Mismatch(
                    relation, sides[1], theirs[0], "the data", detail, gap=_gap(ours[0], theirs[0])
                )
    yield from _left_in_place(scene, everything, known[0])


def _left_in_place(scene: Scene, everything: list[list[Observation]], known: set) -> Iterator[Mismatch]:
    """The rows were shuffled before the trace, but their labels were not."""
    side = scene.sides[1]
    for match in scene.alignment.matches:
        if match.shuffled and len(match.a) == len(match.b) == 1 and match.b[0].data:
            rows = [seen for seen in everything[1] if seen.node == match.b[0].data[0].node]
            for seen in everything[1] if rows and _content(rows[0]) not in known else ():
                if (
                    seen.value.shape[:1] == (match.b[0].rows,)
                    and _content(seen) in known
                    and _touches(side.suspects, side, [seen])
                ):
                    detail = f"the model's rows are in another order, but {_described(seen)} is not"
                    yield Mismatch(Relation.DIFFERENT, side, seen, "the data", detail)


def _content(seen: Observation) -> tuple[int | None, str]:
    return seen.value.digest, seen.value.dtype


def _kind(seen: Observation) -> bool:
    return "float" in seen.value.dtype or "complex" in seen.value.dtype


def _shapes(found: list[Observation]) -> list[tuple[int, ...]]:
    return sorted(seen.value.shape for seen in found)


def _same_bags(sides: list[list[Observation]]) -> set[bool]:
    """The kinds of storage, float or not, of which both runs hold the same elements in other pieces."""
    sums: list[dict[bool, int]] = [defaultdict(int), defaultdict(int)]
    for total, found in zip(sums, sides, strict=True):
        for seen in found:
            total[_kind(seen)] += seen.value.bag or 0
    return {kind for kind in sums[0].keys() & sums[1].keys() if (sums[0][kind] - sums[1][kind]) % 2**64 == 0}


def _described(seen: Observation) -> str:
    return f"a {seen.value.dtype} tensor of shape {seen.value.shape}"

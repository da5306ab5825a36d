"""Choosing among the suspects the op to look at first, and saying how the runs differ there."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from dataclasses import replace

from precaudit.diagnose.compare.locate import programs
from precaudit.diagnose.compare.locate.divergence import Divergence, is_arithmetic
from precaudit.diagnose.compare.locate.programs import Change
from precaudit.diagnose.compare.locate.suspects import bystanders, with_suspects
from precaudit.diagnose.compare.match.aliases import path_of
from precaudit.diagnose.compare.match.runs import Ref
from precaudit.diagnose.compare.outcome import Origin, listed
from precaudit.records.ops import Phase

_NORM_SETTINGS = "eps", "momentum"


def origin_of(
    fork: Divergence, prefer: Callable[[str], bool] = lambda op: False
) -> tuple[Origin | None, str]:
    """The likeliest op with the other suspects, and what can be said about it."""
    origin, said = _likeliest(fork, prefer)
    return origin and with_suspects(fork, origin), said


def _likeliest(fork: Divergence, prefer: Callable[[str], bool]) -> tuple[Origin | None, str]:
    if fork.rewritten:
        return _first_unmatched(fork), _candidates(fork)
    innocent = bystanders(fork)
    if changes := own_changes(fork):
        change = changes[0]
        run, ref = (fork.b, change.b) if change.b else (fork.a, change.a)
        assert ref is not None
        said = _arguments(change) if change.arguments else _settings(fork, changes) + _only(fork, changes)
        if change.arguments and (lone := [each for each in changes if not each.arguments]):
            said = f"{programs.op_name(run.node(ref))} has {said}; {_only(fork, lone)}"
        module, names = path_of(run.site(ref).module), fork.b.names[fork.b.first.rank]
        twins = [".".join(old) for old, new in names.modules.items() if old != new == module]
        if run is fork.a and twins and not fork.divided:
            said += f"; b's module for this is {twins[0]}"
        return Origin.at(run, ref), said
    for index in (1, 0):
        side = fork.sides[index]
        steps = [ref for ref in side.steps if side.run.site(ref).step == fork.step]
        steps = [ref for ref in steps if ref not in innocent[index]] or steps
        steps = [ref for ref in steps if ref in fork.unconfirmed[index]] or steps
        steps = (
            [ref for ref in steps if prefer(side.run.site(ref).op)]
            or _across_rows(fork, index, steps)
            or _near_boundary(fork, index, steps)
            or [ref for ref in steps if side.run.inputs(ref)]
            or steps
        )
        if steps:
            return Origin.at(side.run, steps[0]), _same_program(fork)
    return None, _same_program(fork)


def first_without_a_twin(fork: Divergence) -> tuple[Origin | None, str]:
    """Of a divided model, whose ops differ by design: the first whose result the other run does not have."""
    index = int(fork.b.ranks >= fork.a.ranks)
    said = f"from here to {fork.first.what}, no result was found in the other run"
    if fork.changes:
        said += f"; {_likeliest(fork, lambda op: False)[1]}"
    for side in (index, 1 - index):
        if steps := _without_twins(fork, side):
            return with_suspects(fork, Origin.at(fork.sides[side].run, steps[0])), said
    return None, said


def _without_twins(fork: Divergence, index: int) -> list[Ref]:
    run, other = fork.sides[index].run, fork.sides[1 - index]
    steps = [ref for ref in fork.sides[index].steps if ref in fork.unconfirmed[index]]
    steps = sorted((ref for ref in steps if run.site(ref).step == fork.step), key=run.order)
    steps = [ref for ref in steps if is_arithmetic(run, ref)] or steps
    steps = [ref for ref in steps if not programs.is_accumulation(run.site(ref))] or steps
    first = run.ops.get(steps[0]) if steps else None
    # A result that either run has only sampled cannot be confirmed, and may be the other run's all the same.
    theirs = (other.run.ops[ref] for ref in other.suspects if ref in other.run.ops)
    sampled = {(op.site.op, op.site.phase) for op in theirs if op.own.sampled}
    if first and (first.own.sampled or (first.site.op, first.site.phase) in sampled):
        changed = {(change.a, change.b)[index] for change in fork.changes}
        return [ref for ref in steps if ref in changed] or steps
    return steps


def own_changes(fork: Divergence) -> list[Change]:
    """Without those of bystanders, and the repeats on other ranks or parts of an op with other arguments."""
    ours, theirs = bystanders(fork)
    repeated = set().union(*(_places(fork, change) for change in fork.changes if change.arguments))
    found = []
    for change in fork.changes:
        stands_by = change.a in ours or change.b in theirs
        if change.arguments or not (stands_by or _places(fork, change) & repeated):
            found.append(change)
    return found


def _places(fork: Divergence, change: Change) -> set[Hashable]:
    return {(run.label, run.site(ref).place) for run, ref in ((fork.a, change.a), (fork.b, change.b)) if ref}


def _settings(fork: Divergence, changes: list[Change]) -> str:
    """Another kernel for a norm, such as SyncBatchNorm's, takes the same settings under the same names."""
    said = ""
    for name in _NORM_SETTINGS:
        ours, theirs = (
            {value for ref in refs if ref for key, value in run.node(ref).arguments if key == name}
            for run, refs in ((fork.a, (c.a for c in changes)), (fork.b, (c.b for c in changes)))
        )
        if len(ours) == len(theirs) == 1 and ours != theirs:
            said += _arguments(Change(None, None, ((name, ours.pop(), theirs.pop()),))) + "; "
    return said


def _arguments(change: Change) -> str:
    return "; ".join(
        f"{name}={programs.show(x, y)} in a against {programs.show(y, x)} in b"
        for name, x, y in change.arguments
    )


def _only(fork: Divergence, changes: list[Change]) -> str:
    only: dict[str, list[str]] = defaultdict(list)
    for change in changes:
        if change.arguments:  # both runs have that op
            continue
        for run, ref in ((fork.a, change.a), (fork.b, change.b)):
            only[run.label] += [programs.op_name(run.node(ref))] if ref else []
    said = (
        f"only {label} runs {listed(list(dict.fromkeys(names)))}" for label, names in only.items() if names
    )
    return "; ".join(said)


def _first_unmatched(fork: Divergence) -> Origin:
    """The first result of b that a lacks although it has one of that shape, so that it could have matched."""
    ours, theirs = (
        [ref for ref in side.steps if ref in unconfirmed and ref in side.run.ops] or side.steps
        for side, unconfirmed in zip(fork.sides, fork.unconfirmed, strict=True)
    )
    shapes = {fork.a.node(ref).shape for ref in ours}
    return Origin.at(fork.b, next((ref for ref in theirs if fork.b.node(ref).shape in shapes), theirs[-1]))


def _candidates(fork: Divergence) -> str:
    said = []
    for change in fork.changes:
        # A number in one run and a tensor in the other are two unrelated uses of one op.
        given = tuple(argument for argument in change.arguments if None not in argument)
        if given and change.b:
            name = programs.op_name(fork.b.node(change.b))
            said.append(f"{name} has {_arguments(replace(change, arguments=given))}")
    said.append(_only(fork, [change for change in fork.changes if not change.arguments]))
    until = fork.first_diff.b[0].name if fork.first_diff else fork.now.disagreeing[0].name
    found = "; ".join(dict.fromkeys(filter(None, said)))
    return f"the models are written differently from here to {until}, where they disagree" + (
        f". Some of these differences may be harmless: {found}" if found else ""
    )


def _near_boundary(fork: Divergence, index: int, steps: list[Ref]) -> list[Ref]:
    """Where the calls do not line up, marks confirm no op. Take those of the innermost module around."""
    if not fork.first_diff or fork.first_diff.match in fork.alignment.matches:
        return []
    run, boundary = fork.sides[index].run, fork.first_diff.b[0].site.module
    around = {module for ref in steps if boundary.startswith(module := run.site(ref).module)}
    return [ref for ref in steps if around and run.site(ref).module == max(around, key=len)]


def _across_rows(fork: Divergence, index: int, steps: list[Ref]) -> list[Ref]:
    """The ops of the loss whose results for the parts do not add up to the size of that for the whole."""
    if not fork.alignment.split or not fork.top or fork.first_diff is not fork.top:
        return []
    sizes: list[Counter[Hashable]] = [Counter(), Counter()]
    for found, side in zip(sizes, fork.sides, strict=True):
        for _, node in side.run.nodes():
            found[node.site.place, node.site.step] += math.prod(node.shape)
    sites = {ref: fork.sides[index].run.site(ref) for ref in steps}
    return [
        ref
        for ref, site in sites.items()
        if site.phase is Phase.FORWARD
        and 0 < sizes[1 - index][site.place, site.step] != sizes[index][site.place, site.step]
    ]


def _same_program(fork: Divergence) -> str:
    if fork.alignment.split:
        return (
            "both runs execute the same ops here, but on parts of the batch they do not add up to the whole"
        )
    return "both runs execute the same ops here, but on other operands, slices or layouts"

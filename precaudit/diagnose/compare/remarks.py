"""What a comparison says beside its verdict: how parts combined, what was left out, what else differs."""

import os
from collections.abc import Callable, Iterator

from precaudit.diagnose.compare.clues.endings import afterwards, copies_of_weights
from precaudit.diagnose.compare.clues.mismatch import touches
from precaudit.diagnose.compare.locate import programs
from precaudit.diagnose.compare.locate.divergence import Divergence
from precaudit.diagnose.compare.match import boundaries, gaps
from precaudit.diagnose.compare.match.results import Result, StepResults
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.diagnose.compare.outcome import listed
from precaudit.records.values import Kind


def across_parts(a: Run, b: Run, step: StepResults) -> Iterator[str]:
    for match in step.alignment.matches[:1]:
        if match.by_rows:
            sizes = [listed([part.rows for part in parts]) for parts in (match.a, match.b)]
            order = ", in another order" if match.shuffled else ""
            yield f"Both runs read the same rows{order}: {sizes[0]} at a time in a, {sizes[1]} in b."
    if step.alignment.by_token:
        counts = step.alignment.counts
        yield (
            f"The model's calls ({counts[0]} in a, {counts[1]} in b) were lined up by their tokens. Each "
            "position was compared where a run first computes it."
        )
    for result in step.of_kind(Kind.WATCHED):
        if result.combined and result.gap.agrees:
            run, parts = max((a, result.a), (b, result.b), key=lambda side: len(side[1]))
            numbers = [
                seen.value.real[0] for seen in parts if seen.value.numel == 1 and seen.value.real is not None
            ]
            shown = f" ({listed([f'{x:.7g}' for x in numbers])})" if numbers else ""
            yield (
                f"Run {run.label} has {len(parts)} values of {result.name}{shown}, one for each part of "
                "the batch; "
                f"their {result.combined} agrees with the other run."
            )
    for run in (a, b):
        copies = [gaps.replicas(seen) for seen in run.seen(Kind.GRADIENT, step.step).values()]
        if copies and all(len(c) == run.ranks > 1 and len({v.digest for v in c}) == 1 for c in copies):
            yield f"The gradients have the same bits on all {run.ranks} ranks of run {run.label}."


def limits(fork: Divergence) -> Iterator[str]:
    """What a verdict of different mathematics does not say."""
    now, a, b = fork.now, fork.a, fork.b
    if fork.aside:
        first = fork.aside.first
        yield (
            f"The shadows of {first.name} are {first.gap:.1e} apart already, which is too little to account "
            f"for the gap of {fork.largest_gap():.1e} and was set aside."
        )
    yield from _unlike_tensors(fork)
    apart = {result.kind for result in now.disagreeing}
    if any(result.padded for result in now.results):
        yield "The model's outputs themselves differ only at padded positions."
    elif apart == {Kind.OUTPUT} and (now.of_kind(Kind.WATCHED) or now.of_kind(Kind.GRADIENT)):
        yield (
            "Only the model's outputs differ, and every other result of that step agrees: the difference may "
            "lie in elements that nothing uses, or be too small to change a token."
        )
    if apart == {Kind.GRADIENT} and now.of_kind(Kind.PARAMETER):
        yield "The parameters agree after that step's update, although the gradients do not."
    alignment = fork.alignment
    lined_up = alignment.matches or alignment.by_token
    if all(alignment.left) and not lined_up and not boundaries.unmatched_diffs(a, b, alignment):
        yield (
            "The two runs' model calls could not be lined up, so the origin is only the first op in which "
            "their programs differ, which may be a harmless one."
        )


def _unlike_tensors(fork: Divergence) -> Iterator[str]:
    """The suspects read tensors that could not be compared element by element."""
    start, side = fork.start, fork.sides[1]
    seen = [run.seen(Kind.START) for run in (fork.a, fork.b)]
    # The output of a fused projection agrees by its norm, in whichever order it has its parts.
    near = side.suspects | {earlier for ref in side.suspects for earlier in side.run.inputs(ref)}
    near |= {earlier for ref in near for earlier in side.run.inputs(ref)}
    near |= {
        earlier for ref in near if programs.is_copy(side.run.node(ref)) for earlier in side.run.inputs(ref)
    }
    if groups := [g for g in start.groups if any(touches(near, side, seen[1][name]) for name in g.b)]:
        ours, theirs = (listed([name for group in groups for name in group[i]]) for i in (0, 1))
        yield (
            f"Run b keeps the numbers of a's {ours} in {theirs}, arranged otherwise. Their order cannot be "
            "checked: a weight that is fused, permuted or transposed wrongly would show here too."
        )
    for side, unconfirmed, names, found in zip(fork.sides, fork.unconfirmed, start.alone, seen, strict=True):
        if read := [name for name in names if touches(unconfirmed, side, found[name])]:
            yield f"Run {side.run.label} reads {listed(read, 3)} here, which the other run lacks."


def healed(a: Run, b: Run, step: StepResults, trusted: bool) -> Iterator[str]:
    """For runs whose results agree: where they compute different things all the same."""
    diff = boundaries.first_apart(a, b, step.alignment)
    if diff and not trusted:
        yield (
            f"Inside the model, the shadows of {diff.name} are {diff.gap():.1e} apart. The runs may compute "
            "different things there, or real rounding may have reached the shadows."
        )
    elif diff:
        yield (
            f"Inside the model the runs compute different things: the shadows of {diff.name} are "
            f"{diff.gap():.1e} apart. That fades before it reaches a result, as a factor does before a norm."
        )


def unreduced(steps: list[StepResults]) -> Iterator[str]:
    """For runs whose results agree: tensors that do so only once the comparison has added up the ranks'.

    A loss is commonly logged that way. A model's results would show whether a reduction is missing.
    """
    results = [result for step in steps for result in step.results]
    if any(result.kind is not Kind.WATCHED for result in results):
        return
    if names := list(dict.fromkeys(result.name for result in results if _needs_all_ranks(result))):
        yield (
            f"One rank's {listed(names, 3)} does not agree with the other run, only the sum or mean over the "
            "ranks. If each rank should hold the whole value, an all-reduce is missing or wrong."
        )


def _needs_all_ranks(result: Result) -> bool:
    added = (result.combined or "").startswith(("sum", "mean"))
    over_ranks = any(len({seen.site.rank for seen in side}) > 1 for side in (result.a, result.b))
    ours, theirs = result.a[0].value, result.b[0].value
    if not (added and over_ranks and ours.numel > 1 and gaps.comparable(ours, theirs)):
        return False
    # The mean of copies is each copy.
    return not gaps.between(gaps.Vector.of(ours), gaps.Vector.of(theirs)).agrees


def warnings(a: Run, b: Run, steps: list[StepResults]) -> Iterator[str]:
    results = [result for step in steps for result in step.results]
    for index, run in enumerate((a, b)):
        broken = [r.name for r in results if r.vectors[index].nonfinite[0] > r.vectors[index].nonfinite[1]]
        if broken and not any(step.skipped for step in run.steps):
            names = listed(list(dict.fromkeys(broken)), 3)
            yield f"In run {run.label}, {names} overflowed or became NaN; its findings say where."
        if emulated := sorted({mode for trace in run.traces.values() for mode in trace.emulated}):
            yield f"Run {run.label} emulated {listed(emulated)} on the CPU."
        if run.first.error:
            yield f"Run {run.label} ended early with {run.first.error}"
        if run.first.world_size > run.ranks:
            yield f"Run {run.label} is rank {run.first.rank} alone, of {run.first.world_size}."
    if undefined := list(dict.fromkeys(result.name for result in results if result.undefined)):
        yield f"Not finite even in fp64: {listed(undefined, 3)}."


def skipped(a: Run, b: Run, steps: list[StepResults]) -> Iterator[str]:
    yield from dict.fromkeys(reason for step in steps for reason in step.skipped)
    for run in (a, b):
        if len(run.steps) > len(steps):
            yield f"the steps of run {run.label} from {len(steps)} on, which the other run does not have"
        if summarised := [i for i in range(len(steps)) if run.summarised(i)]:
            yield (
                f"steps {summarised[0]} to {summarised[-1]} of run {run.label}, which are summarised, apart "
                "from their last results"
            )
        # The ranks may not have compared their replicas, but a comparison does.
        if unaudited := list(
            dict.fromkeys(gap.site.op for gap in run.unaudited if gap.site.op != "replicas")
        ):
            yield f"the inside of {listed(unaudited, 3)} in run {run.label}, which is unaudited"
    if place := _first_place(a, b, afterwards):
        yield f"what follows the last result, from {place} on, unless you watch it"
    if place := _first_place(a, b, copies_of_weights):
        yield f"what {place} makes of the updated parameters, such as their average, unless you watch it"


def _first_place(a: Run, b: Run, find: Callable[[Run], list[Ref]]) -> str | None:
    site = next((run.site(ref) for run in (b, a) for ref in find(run)), None)
    return f"{site.op} at {os.path.basename(site.file)}:{site.line}" if site else None


def environment(a: Run, b: Run) -> Iterator[tuple[str, str, str]]:
    ours, theirs = ({**run.first.environment, "world size": str(run.first.world_size)} for run in (a, b))
    for name in {**ours, **theirs}:
        if ours.get(name) != theirs.get(name) and name not in ("precaudit", "python"):
            yield name, ours.get(name, "-"), theirs.get(name, "-")

"""What a comparison says beside its verdict: how parts combined, what was left out, what else differs."""

import os
from collections.abc import Iterator

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.clues.endings import afterwards, copies_of_weights
from precaudit.diagnose.compare.clues.mismatch import touches
from precaudit.diagnose.compare.locate import programs
from precaudit.diagnose.compare.locate.divergence import Divergence
from precaudit.diagnose.compare.match import boundaries, gaps
from precaudit.diagnose.compare.match.results import Result, StepResults
from precaudit.diagnose.compare.match.runs import Run
from precaudit.diagnose.compare.outcome import Origin
from precaudit.records.values import Kind


def across_parts(a: Run, b: Run, step: StepResults) -> Iterator[str]:
    for match in step.alignment.matches[:1]:
        if match.by_rows:
            ours, theirs = ([part.rows for part in parts] for parts in (match.a, match.b))
            yield messages.SAME_ROWS(shuffled=match.shuffled, a=ours, b=theirs)
    if step.alignment.by_token:
        yield messages.BY_TOKENS(counts=step.alignment.counts)
    for result in step.of_kind(Kind.WATCHED):
        if result.combined and result.gap.agrees:
            run, parts = max((a, result.a), (b, result.b), key=lambda side: len(side[1]))
            values = [seen.value for seen in parts]
            numbers = [f"{v.real[0]:.7g}" for v in values if v.numel == 1 and v.real is not None]
            yield messages.COMBINED(run=run, count=len(parts), result=result, numbers=numbers)
    for run in (a, b):
        copies = [gaps.replicas(seen) for seen in run.seen(Kind.GRADIENT, step.step).values()]
        if copies and all(len(c) == run.ranks > 1 and len({v.digest for v in c}) == 1 for c in copies):
            yield messages.EQUAL_REPLICAS(run=run)


def limits(fork: Divergence) -> Iterator[str]:
    """What a verdict of different mathematics does not say."""
    now = fork.now
    if fork.aside:
        yield messages.SET_ASIDE(first=fork.aside.first, gap=fork.largest_gap())
    yield from _unlike_tensors(fork)
    apart = {result.kind for result in now.disagreeing}
    if any(result.padded for result in now.results):
        yield messages.ONLY_PADDING
    elif apart == {Kind.OUTPUT} and (now.of_kind(Kind.WATCHED) or now.of_kind(Kind.GRADIENT)):
        yield messages.ONLY_OUTPUTS
    if apart == {Kind.GRADIENT} and now.of_kind(Kind.PARAMETER):
        yield messages.ONLY_GRADIENTS
    alignment = fork.alignment
    lined_up = alignment.matches or alignment.by_token
    if all(alignment.left) and not lined_up and not boundaries.unmatched_diffs(alignment):
        yield messages.NOT_LINED_UP


def across_ranks(fork: Divergence, origin: Origin | None) -> Iterator[str]:
    """The same for a divided model."""
    run = fork.b if origin and origin.run == "b" else fork.a
    if origin and run.ranks > 1:
        ranks = {rank for (_, rank), node in run.nodes() if node.site.place == origin.site.place}
        others = sorted(ranks - {origin.site.rank})
        yield messages.ORIGINS_RANK(
            rank=origin.site.rank, others=others, several=others[1:], alone=not others
        )
    if shuffled := [name for name, tensor in fork.start.tensors.items() if not tensor.ordered]:
        yield messages.ORDER_UNCHECKED(names=shuffled)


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
        ours, theirs = ([seen[i][name][0].name for group in groups for name in group[i]] for i in (0, 1))
        yield messages.REARRANGED(a=ours, b=theirs)
    for side, unconfirmed, names, found in zip(fork.sides, fork.unconfirmed, start.alone, seen, strict=True):
        if read := [name for name in names if touches(unconfirmed, side, found[name])]:
            yield messages.LONE_TENSORS(run=side.run, names=read)


def healed(a: Run, b: Run, step: StepResults, trusted: bool) -> Iterator[str]:
    """For runs whose results agree: where they compute different things all the same."""
    if diff := boundaries.first_apart(a, b, step.alignment):
        yield (messages.FADES if trusted else messages.MAY_FADE)(name=diff.name, gap=diff.gap())


def unreduced(steps: list[StepResults]) -> Iterator[str]:
    """For runs whose results agree: tensors that do so only once the comparison has added up the ranks'.

    A loss is commonly logged that way. A model's results would show whether a reduction is missing.
    """
    results = [result for step in steps for result in step.results]
    if any(result.kind is not Kind.WATCHED for result in results):
        return
    if names := list(dict.fromkeys(result.name for result in results if _needs_all_ranks(result))):
        yield messages.UNREDUCED(names=names)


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
            yield messages.OVERFLOWED(run=run, names=list(dict.fromkeys(broken)))
        if emulated := sorted({mode for trace in run.traces.values() for mode in trace.emulated}):
            yield messages.EMULATED(run=run, modes=emulated)
        if run.first.error:
            yield messages.ENDED_WITH(run=run)
        if run.first.world_size > run.ranks:
            yield messages.ONE_RANK(run=run)
    if undefined := list(dict.fromkeys(result.name for result in results if result.undefined)):
        yield messages.NOT_FINITE(names=undefined)


def skipped(a: Run, b: Run, steps: list[StepResults]) -> Iterator[str]:
    yield from dict.fromkeys(reason for step in steps for reason in step.skipped)
    for run in (a, b):
        if len(run.steps) > len(steps):
            yield messages.LATER_STEPS(run=run, step=len(steps))
        if summarised := [i for i in range(len(steps)) if run.summarised(i)]:
            yield messages.SUMMARISED_STEPS(run=run, first=summarised[0], last=summarised[-1])
        # The ranks may not have compared their replicas, but a comparison does.
        if ops := list(dict.fromkeys(gap.site.op for gap in run.unaudited if gap.site.op != "replicas")):
            yield messages.UNAUDITED_OPS(run=run, ops=ops)
    for find, text in ((afterwards, messages.AFTERWARDS), (copies_of_weights, messages.COPIES)):
        if site := next((run.site(ref) for run in (b, a) for ref in find(run)), None):
            yield text(place=f"{site.op} at {os.path.basename(site.file)}:{site.line}")


def environment(a: Run, b: Run) -> Iterator[tuple[str, str, str]]:
    ours, theirs = ({**run.first.environment, "world size": str(run.first.world_size)} for run in (a, b))
    for name in {**ours, **theirs}:
        if ours.get(name) != theirs.get(name) and name not in ("precaudit", "python"):
            yield name, ours.get(name, "-"), theirs.get(name, "-")

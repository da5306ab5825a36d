"""Recognising gradients that are not summed, scaled wrongly or thrown away after a sound backward pass."""

import math
from collections import Counter
from itertools import chain

from precaudit.diagnose.compare.causes.layouts.view import View
from precaudit.diagnose.compare.causes.training import as_written
from precaudit.diagnose.compare.locate.divergence import Divergence, is_arithmetic
from precaudit.diagnose.compare.locate.suspects import with_suspects
from precaudit.diagnose.compare.match import fits, gaps, stages
from precaudit.diagnose.compare.match.alignment import count_of
from precaudit.diagnose.compare.match.fits import Fit, Whole
from precaudit.diagnose.compare.match.results import Result
from precaudit.diagnose.compare.match.runs import Ref
from precaudit.diagnose.compare.outcome import Origin, Outcome, listed, other_math
from precaudit.records.ops import Phase
from precaudit.records.values import Kind

_PARTS = (
    "Divide a mean loss by the number of micro-batches once: in the loss or in the schedule (scale_grads), "
    "not in both or neither."
)
_RANKS = "Average over the ranks that read other rows, and sum over those that hold other parts of the model."


def failing(fork: Divergence, kind: Kind = Kind.GRADIENT) -> list[Result]:
    return [r for r in fork.now.disagreeing if r.kind is kind]


def factor_between(x: Whole, y: Whole, result: Result) -> float | None:
    """The one factor that turns a's replica into b's, if there is one."""
    found = (fits.in_any_order if result.vectors[0].real is None else fits.in_order)(x, y)
    if found is None:
        return None
    ours, theirs = found.vectors[0].true, found.vectors[1].true
    factor = gaps.factor(ours, theirs)
    fitting = gaps.norm(factor * ours - theirs) <= 4 * found.gap.tolerance * max(1, abs(factor))
    return factor if math.isfinite(factor) and factor and fitting else None


def _maker(view: View, result: Result) -> Origin | None:
    """The op of a gradient's own module that computed it, or else the one that wrote it last."""
    run, seen = view.run, (result.a, result.b)[view.index]

    def is_own(ref: Ref) -> bool:
        site = run.site(ref)
        there = (site.phase, site.module) == (Phase.BACKWARD, seen[0].site.module)
        return there and is_arithmetic(run, ref) and not view.is_accumulation(ref)

    behind = view.run.ancestors(run.refs(seen), view.fork.matched[view.index], lambda ref: not is_own(ref))
    own = [ref for ref in behind if is_own(ref) and ref[1] == seen[0].site.rank]
    return view.origin([*sorted(own, reverse=True), *run.refs(seen)])


def replicas_differ(fork: Divergence) -> Outcome | None:
    """The copies of a replicated parameter have different gradients, or end up different."""
    for result in () if fork.first_diff else failing(fork) or failing(fork, Kind.PARAMETER):
        for view in View.both(fork):
            if result.fit and result.fit[view.index].stray and not result.fit[1 - view.index].stray:
                return _apart(view, result, result.fit)
    return None


def _apart(view: View, result: Result, fit: Fit) -> Outcome:
    pieces = fit[view.index].pieces
    ranks = {seen.site.rank for seen in pieces.seen}
    said = f"ranks {listed(sorted(ranks))} hold copies of {result.name}, with different {result.kind}s"
    if result.kind is Kind.GRADIENT:
        origin = _maker(view, result)
        remedy = "All-reduce this gradient over those ranks before the update, or the copies drift apart."
        sums = (f for f in fits.fits(fit.a.pieces, fit.b.pieces, fits.by_shape) if f[view.index].summed)
        if any(each.agrees(fits.in_order) for each in sums):
            said += ", which add up to the other run's"
    else:
        written = [seen for seen in pieces.seen if seen.kind is Kind.PARAMETER]
        origin = view.origin(view.run.refs(written))
        remedy = "Give every rank the updated parameter, or the same update."
        if stale := ranks - {seen.site.rank for seen in written}:
            said += f"; rank {listed(sorted(stale))} never writes it"
    reason = f"the ranks of run {view.run.label} do not hold the same {result.kind}s"
    return other_math("replicas_differ", reason, origin, said, remedy)


def cut_off(fork: Divergence) -> Outcome | None:
    """A stage hands its output on and never runs backward, so its parameters have no gradients."""
    results = [] if fork.first_diff and not fork.first_diff.backward else failing(fork)
    for view in View.both(fork) if results else ():
        run = view.run
        lacking = [result.name for result in results if not (result.a, result.b)[view.index]]
        idle = [
            part
            for part in stages.training(run, view.parts)
            if not run.traces[part.rank].steps[fork.step].backward
        ]
        outputs = run.refs(seen for part in idle for seen in chain(*part.seen[Kind.OUTPUT].values()))
        if lacking and outputs:
            last = view.last(outputs)
            return other_math(
                "detached_graph",
                f"the backward pass of run {run.label} stops early",
                view.origin([last]),
                f"rank {last[1]} runs no backward pass, so no gradient reaches {listed(lacking, 3)}",
                "Unless that stage is frozen, send it the gradient of its output, and run backward there.",
            )
    return None


def discarded(fork: Divergence) -> Outcome | None:
    """Some of a rank's micro-batches ran backward, but no gradient was computed from them."""
    results = [] if fork.first_diff else failing(fork)
    for view in View.both(fork) if results else ():
        run, index = view.run, view.index
        held = (r.fit[index].pieces.seen if r.fit else (r.a, r.b)[index] for r in results)
        used = view.run.ancestors(run.refs(chain.from_iterable(held)))
        lost, kept = [], Counter[int]()
        for part in view.parts:
            refs = run.refs(chain(*part.seen[Kind.BOUNDARY_GRADIENT].values()))
            if refs and used.isdisjoint(refs):
                lost.append(refs)
            elif refs:
                kept[part.rank] += 1
        if lost := [refs for refs in lost if kept[refs[0][1]]]:
            # They get as far as the buffer that is overwritten, if they leave the backward pass at all.
            ends = view.run.descendants(chain(*lost)) - used
            outside = [ref for ref in ends if run.site(ref).phase is not Phase.BACKWARD]
            return other_math(
                "discarded_gradients",
                f"run {run.label} throws away the gradients of some parts of the batch",
                view.origin([view.last(outside)] if outside else view.ordered(chain(*lost))),
                f"{len(lost)} of {len(lost) + kept.total()} backward passes do not reach the final gradients",
                "Clear the gradients once for each step, and add each micro-batch's to those before it.",
            )
    return None


def scaled(fork: Divergence) -> Outcome | None:
    """All gradients, or those of some parameters alone, are off by one factor."""
    results, view, factor = failing(fork), View.both(fork)[0], fork.gradient_factor
    if not results or (fork.first_diff and (not fork.first_diff.backward or factor is None)):
        return None
    if factor is not None:
        which, origin = "every gradient", _scaling(view) or _maker(view, results[0])
    else:
        factors = [factor_between(x, y, r) or 0.0 for r in results if r.fit for x, y in r.fit.pairs]
        if not factors or not all(f and math.isclose(f, factors[0], rel_tol=1e-6) for f in factors):
            return None
        which = f"the gradient of {listed([result.name for result in results], 3)}"
        factor, origin = factors[0], _maker(view, results[0])
    # The factor is shown, but not the op that brings it in.
    origin = origin and with_suspects(fork, origin)
    written, remedy = _counted(view, factor)
    reason = "the gradients differ by one constant factor"
    return other_math("gradient_scale", reason, origin, f"{which} of b is that of a times {written}", remedy)


def _scaling(view: View) -> Origin | None:
    """The suspect outside the model that multiplies or divides by a number, or else the loss or a sum."""
    run, steps = view.run, view.arithmetic
    if view.fork.first_diff:
        steps = [ref for ref in steps if run.site(ref).phase is Phase.BACKWARD] or steps
    scalings = [ref for ref in steps if view.name(ref) in ("mul", "div") and not run.site(ref).module]
    by_number = [ref for ref in scalings if "other" in dict(run.node(ref).arguments)]
    losses = [ref for ref in steps if "loss" in view.name(ref)]
    return view.origin([*by_number, *losses, *(ref for ref in steps if ref in view.sums), *steps])


def _counted(view: View, factor: float) -> tuple[str, str]:
    """The factor with the counts that it equals, and the remedy for those."""

    def fits_one(ratios: set[float]) -> bool:
        return any(math.isclose(max(factor, 1 / factor), max(r, 1 / r), rel_tol=1e-9) for r in ratios - {1})

    found = {}
    if fits_one({max(1, count_of(view.parts)) / max(1, count_of(view.other.parts))}):
        found["the ratio of the numbers of micro-batches"] = _PARTS
    if fits_one({*view.group_sizes, *view.other.group_sizes}):
        found["the size of a group of ranks"] = _RANKS
    if not found:
        return as_written(factor), "Look for a loss or a gradient that only one run multiplies or divides."
    return f"{as_written(factor)} ({', and '.join(found)})", " ".join(found.values())

"""Recognising gradients that are missing, not synchronised, thrown away or scaled wrongly."""

import math
from collections import Counter
from dataclasses import replace
from itertools import chain

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.causes.training import as_written
from precaudit.diagnose.compare.causes.view import View
from precaudit.diagnose.compare.locate.divergence import SAME_FACTOR, Divergence, is_arithmetic
from precaudit.diagnose.compare.locate.origin import origin_of, own_changes
from precaudit.diagnose.compare.locate.programs import is_accumulation
from precaudit.diagnose.compare.locate.suspects import with_suspects
from precaudit.diagnose.compare.match import fits, gaps
from precaudit.diagnose.compare.match.alignment import count_of
from precaudit.diagnose.compare.match.fits import Fit, Whole
from precaudit.diagnose.compare.match.results import Result
from precaudit.diagnose.compare.match.runs import Ref
from precaudit.diagnose.compare.outcome import Message, Origin, Outcome
from precaudit.records.ops import Phase, Site
from precaudit.records.values import Kind


def failing(fork: Divergence, kind: Kind = Kind.GRADIENT) -> list[Result]:
    """None of them says anything if the forward pass differs already."""
    if fork.first_diff and not fork.first_diff.backward:
        return []
    return [result for result in fork.now.disagreeing if result.kind is kind]


def missing(fork: Divergence) -> Outcome | None:
    """Some parameters get a gradient in one run only."""
    for index, run in enumerate((fork.a, fork.b)):
        lacking = [result for result in failing(fork) if not (result.a, result.b)[index]]
        untrained = set(run.steps[fork.step].frozen)
        # A result for a fused weight stands for several tensors.
        frozen = [r for r in lacking if r.fit and any(p.name in untrained for p in r.fit[index].pieces.all)]
        if frozen:
            origin = Origin(run.label, (frozen[0].a or frozen[0].b)[0].site)
            return messages.FROZEN.at(origin, run=run, names=[result.name for result in frozen])
        if lacking and (cut := _cut(fork, index)):
            idle = not run.traces[cut.rank].steps[fork.step].backward
            message = messages.IDLE_STAGE if idle else messages.DETACHED
            return message.at(Origin(run.label, cut), run=run, rank=cut.rank, names=[r.name for r in lacking])
    return None


def _cut(fork: Divergence, index: int) -> Site | None:
    """Where the value was made that is the first, going backward, to get a gradient only in the other run."""
    run = fork.sides[index].run
    for match in (*fork.alignment.matches, *fork.alignment.by_piece):
        forward, backward = match.first(Kind.BOUNDARY, index), match.first(Kind.BOUNDARY_GRADIENT, index)
        for name in match.first(Kind.BOUNDARY_GRADIENT, 1 - index):
            if name in forward and name not in backward:
                refs = run.refs(forward[name])
                # What a stage receives was made by the stage before it.
                while refs and (joint := run.joint_of.get(refs[0])) and joint.message:
                    refs = joint.reads
                made = run.site(refs[0]) if refs else forward[name][0].site
                return replace(made, phase=Phase.BACKWARD)
    return None


def replicas_differ(fork: Divergence) -> Outcome | None:
    """The copies of a replicated parameter have different gradients, or end up different."""
    for result in failing(fork) or failing(fork, Kind.PARAMETER):
        if result.fit is None:
            continue
        odd = [_odd_copies(placed.wholes, result) for placed in result.fit]
        if bool(odd[0]) != bool(odd[1]):
            return _apart(View(fork, int(bool(odd[1]))), result, result.fit, odd[0] or odd[1])
    return None


def _odd_copies(copies: list[Whole], result: Result) -> list[Whole]:
    """A collective without a shadow makes the bits equal, and leaves each rank's shadow as it was."""
    measured = ((copy, _measure(result)(copies[0], copy)) for copy in copies[1:])
    return [copy for copy, found in measured if found and not (found.gap.agrees or found.gap.identical)]


def _measure(result: Result) -> fits.Measure:
    return fits.in_any_order if result.vectors[0].real is None else fits.in_order


def _apart(view: View, result: Result, fit: Fit, odd: list[Whole]) -> Outcome:
    run, copies = view.run, fit[view.index]
    ranks = sorted({seen.site.rank for copy in odd for seen in copy.seen[:1]})
    first = min((seen.site.rank for seen in copies.pieces.seen), default=0)
    facts = {"run": run, "result": result, "ranks": ranks, "first": first}
    if result.kind is Kind.PARAMETER:
        written = [s for copy in (*odd, *copies.wholes) for s in copy.seen if s.kind is Kind.PARAMETER]
        stale = sorted({seen.site.rank for seen in copies.pieces.seen} - {s.site.rank for s in written})
        return messages.UNEQUAL_UPDATES.at(view.origin(run.refs(written)), stale=stale, **facts)
    if not view.fork.divided:
        return messages.UNSYNCHRONISED.at(view.origin(run.refs(odd[0].seen)), **facts)
    sums = (each for each in fits.fits(fit.a.pieces, fit.b.pieces, fits.by_shape) if each[view.index].summed)
    adds_up = any(each.agrees(fits.in_order) for each in sums)
    return messages.UNSUMMED.at(_maker(view, result), adds_up=adds_up, **facts)


def _maker(view: View, result: Result) -> Origin | None:
    """The op of a gradient's own module that computed it, or else the one that wrote it last."""
    run, seen = view.run, (result.a, result.b)[view.index]

    def is_own(ref: Ref) -> bool:
        site = run.site(ref)
        there = (site.phase, site.module) == (Phase.BACKWARD, seen[0].site.module)
        return there and is_arithmetic(run, ref) and not is_accumulation(site)

    behind = run.ancestors(run.refs(seen), view.fork.matched[view.index], lambda ref: not is_own(ref))
    own = [ref for ref in behind if is_own(ref) and ref[1] == seen[0].site.rank]
    return view.origin([*sorted(own, reverse=True), *run.refs(seen)])


def discarded(fork: Divergence) -> Outcome | None:
    """Some of a rank's micro-batches ran backward, but no gradient was computed from them."""
    if fork.first_diff or not failing(fork):
        return None
    for view in View.both(fork):
        run = view.run
        used = run.ancestors(run.refs(chain(*run.seen(Kind.GRADIENT, fork.step).values())))
        lost, kept = [], Counter[tuple[int, str]]()
        for part in view.parts:
            refs = run.refs(chain(*part.seen[Kind.BOUNDARY_GRADIENT].values()))
            if refs and used.isdisjoint(refs):
                lost.append((part, refs))
            elif refs:
                kept[part.rank, part.module] += 1
        passes = [refs for part, refs in lost if kept[part.rank, part.module]]
        if passes and count_of(view.parts) != count_of(view.other.parts):
            # They get as far as the buffer that is overwritten, if they leave the backward pass at all.
            ends = run.descendants(chain(*passes)) - used
            outside = [ref for ref in ends if run.site(ref).phase is not Phase.BACKWARD]
            origin = view.origin([view.last(outside)] if outside else view.ordered(chain(*passes)))
            total = len(passes) + kept.total()
            return messages.DISCARDED_PARTS.at(origin, run=run, lost=len(passes), passes=total)
    return None


def scaled(fork: Divergence) -> Outcome | None:
    """All gradients, or those of some parameters alone, are off by one factor."""
    results, view, factor = failing(fork), View.both(fork)[0], fork.gradient_factor
    if factor is None and results and fork.divided and not fork.first_diff:
        factors = [factor_between(x, y, r) or 0.0 for r in results if r.fit for x, y in r.fit.pairs]
        if not factors or not all(f and math.isclose(f, factors[0], rel_tol=SAME_FACTOR) for f in factors):
            return None
        origin, names = _maker(view, results[0]), [result.name for result in results]
        facts = {"names": names, "every": False, "factor": as_written(factors[0]), "detail": ""}
        return _by_a_count(view, factors[0]).at(origin and with_suspects(fork, origin), **facts)
    if factor is None or (fork.divided and not results):
        return None
    if fork.divided:  # the factor is shown, but not the op that brings it in
        origin, detail = _scaling(view) or _maker(view, results[0]), ""
        origin = origin and with_suspects(fork, origin)
    else:
        origin, detail = origin_of(fork, prefer=_may_scale)
    facts = {"names": [], "every": True, "factor": as_written(factor), "detail": own_changes(fork) and detail}
    return _by_a_count(view, factor).at(origin, **facts)


def factor_between(x: Whole, y: Whole, result: Result) -> float | None:
    """The one factor that turns a's replica into b's, if there is one."""
    found = _measure(result)(x, y)
    if found is None:
        return None
    factor = gaps.factor(found.vectors[0].true, found.vectors[1].true)
    return factor if gaps.is_scaled(*found.vectors, factor, found.gap) else None


def _may_scale(op: str) -> bool:
    return "loss" in op or op in ("aten.sum", "aten.mean") or op.startswith("c10d.")


def _scaling(view: View) -> Origin | None:
    """The suspect outside the model that multiplies or divides by a number, or else the loss or a sum."""
    run, steps = view.run, view.arithmetic
    if view.fork.first_diff:
        steps = [ref for ref in steps if run.site(ref).phase is Phase.BACKWARD] or steps
    scalings = [ref for ref in steps if view.name(ref) in ("mul", "div") and not run.site(ref).module]
    by_number = [ref for ref in scalings if "other" in dict(run.node(ref).arguments)]
    losses = [ref for ref in steps if "loss" in view.name(ref)]
    return view.origin([*by_number, *losses, *(ref for ref in steps if ref in view.sums), *steps])


def _by_a_count(view: View, factor: float) -> Message:
    """The words for the first count that the factor equals, or one over which it does."""
    fork, other = view.fork, view.other
    scales = [run.steps[fork.step].loss_scale or 1 for run in (fork.a, fork.b)]
    micro_batches = max(1, count_of(view.parts)) / max(1, count_of(other.parts))
    if fork.divided:
        groups = [(size, messages.SCALED_BY_A_GROUP) for size in {*view.group_sizes, *other.group_sizes}]
        counts = [(micro_batches, messages.SCALED_BY_PARTS), *groups]
    else:
        ranks = view.run.ranks / other.run.ranks
        counts = [(ranks, messages.SCALED_BY_RANKS), (micro_batches, messages.SCALED_BY_PARTS)]
        counts.append((ranks * micro_batches, messages.SCALED_BY_PARTS))
    for ratio, message in (*counts, (scales[1] / scales[0], messages.SCALED_BY_SCALER)):
        if ratio != 1 and any(math.isclose(factor, r, rel_tol=SAME_FACTOR) for r in (ratio, 1 / ratio)):
            return message
    return messages.GRADIENT_SCALE

"""Recognising runs that agree until one of them decodes from its cache."""

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.locate.divergence import Divergence, Side
from precaudit.diagnose.compare.locate.origin import origin_of
from precaudit.diagnose.compare.locate.suspects import with_suspects
from precaudit.diagnose.compare.match.alignment import Part
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.diagnose.compare.outcome import Origin, Outcome
from precaudit.records.values import Kind


def faulty_cache(fork: Divergence) -> Outcome | None:
    match = fork.first_diff.match if fork.first_diff else fork.first_call
    if fork.first_call is None or match is None or not (match.a[0].past or match.b[0].past):
        return None
    index = int(match.b[0].past > 0)
    side, part = fork.sides[index], (match.a, match.b)[index][0]
    # A lone token that reads nothing of the prompt before it has lost its cache.
    if part.cache_readers and not _reads_a_cache(side.run, part, fork.alignment.parts[index]):
        return None
    position = part.past + (int(match.at[index].columns.min()) if match.at else 0)
    boundary = fork.first_diff and (fork.first_diff.a, fork.first_diff.b)[index][0].name
    origin, detail = origin_of(fork)
    # A cached call and a full pass differ in many ops by design.
    if not fork.changes or match.at:
        detail = ""
        if ref := _suspect(fork, side, part, index):
            origin = with_suspects(fork, Origin.at(side.run, ref))
    facts = {"call": part.call, "boundary": boundary, "lost": not part.cache_readers, "detail": detail}
    return messages.FAULTY_CACHE.at(origin, run=side.run, position=position, **facts)


def _reads_a_cache(run: Run, part: Part, calls: list[Part]) -> bool:
    """Whether the call reads what an earlier one computed on the way to its outputs.

    A diffusion loop also goes on from earlier calls, but only from their finished outputs.
    """
    read = {earlier for reader in part.cache_readers for earlier in run.inputs(reader)}
    for call in calls:
        if call.rank != part.rank or call.call >= part.call:
            continue
        outputs = run.refs(seen for found in call.seen[Kind.OUTPUT].values() for seen in found)
        if not outputs:
            continue
        # A cache may be returned too, but then later ops of the call have read it.
        used = {earlier for ref in run.ancestors(outputs) for earlier in run.inputs(ref)}
        for ref in read:
            during = _began(call) < ref[0] <= max(outputs)[0]
            if during and (ref in used or ref not in outputs):
                return True
    return False


def _began(part: Part) -> int:
    """The last node that wrote one of the call's arguments."""
    return max((seen.node or 0 for seen in part.arguments), default=0)


def _suspect(fork: Divergence, side: Side, part: Part, index: int) -> Ref | None:
    """In the innermost module around the first difference: the op that reads the cache, or else its first."""
    if fork.first_diff is None:
        return None
    boundary = (fork.first_diff.a, fork.first_diff.b)[index][0].site.module
    began = _began(part)
    steps = [ref for ref in side.steps if ref[0] > began and boundary.startswith(side.run.site(ref).module)]
    innermost = max((side.run.site(ref).module for ref in steps), key=len, default="")
    inside = [ref for ref in steps if side.run.site(ref).module == innermost]
    return next((ref for ref in inside if ref in part.cache_readers), inside[0] if inside else None)

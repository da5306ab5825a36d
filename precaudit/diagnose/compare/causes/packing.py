"""Recognising attention that reaches from one document of a packed row into another."""

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.clues.hidden import is_attention
from precaudit.diagnose.compare.locate.divergence import Divergence
from precaudit.diagnose.compare.locate.suspects import with_suspects
from precaudit.diagnose.compare.match import gaps, positions
from precaudit.diagnose.compare.outcome import Origin, Outcome
from precaudit.records.ops import Phase
from precaudit.records.values import Kind


def not_separated(fork: Divergence) -> Outcome | None:
    """The runs part at an attention, and only in documents that follow another in their row."""
    packing, leading = set(), 0
    for result in fork.now.of_kind(Kind.OUTPUT):
        at = result.match and result.match.at
        if not at or at[0].packed is None or at[1].packed is None:
            continue
        first = ~(at[0].packed | at[1].packed)
        if pair := positions.of_outputs((result.a, result.b), (at[0].among(first), at[1].among(first))):
            if not gaps.between(*pair).agrees:
                return None
            leading += 1
        if not result.gap.agrees:
            packing |= {
                index for index, places in enumerate(at) if places.packed is not None and places.packed.any()
            }
    if not leading or len(packing) != 1:
        return None
    side = fork.sides[packing.pop()]
    for ref in side.steps:
        if is_attention(side.run, ref) and side.run.site(ref).phase is Phase.FORWARD:
            return messages.NOT_SEPARATED.at(with_suspects(fork, Origin.at(side.run, ref)), run=side.run)
    return None

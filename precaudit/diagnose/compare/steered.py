"""Joining a steered trace with the untouched one of the same run.

In `a - b = (a - a*) + (a* - b*) + (b* - b)`, the steered trace has the true `a*`, and the untouched one the
`a` that the user gets. Their difference is the run's whole error, with all that Python has magnified, so it
also sets the right tolerance for the shadows.
"""

import os
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

from precaudit.records.graph import Role
from precaudit.records.trace import TraceRecord
from precaudit.records.values import RESULTS, Kind, Observation

_REAL = ("real", "real_rows", "real_positions", "real_waves")


def with_real_results(steered: TraceRecord, untouched: TraceRecord) -> TraceRecord:
    """A result that the untouched run lacks, or has in another shape, keeps its steered value."""
    theirs = dict(zip(_keys(untouched), untouched.observations, strict=True))
    observations = []
    for key, seen in zip(_keys(steered), steered.observations, strict=True):
        if seen.kind in (*RESULTS, Kind.LOSS) and key in theirs:
            seen = _with_real(seen, theirs[key])
        observations.append(seen)
    return replace(steered, observations=observations)


def _keys(trace: TraceRecord) -> list[Hashable]:
    turns: Counter[Hashable] = Counter()
    keys: list[Hashable] = []
    for seen in trace.observations:
        place = seen.kind, seen.name, seen.site.step, seen.call
        turns[place] += 1
        keys.append((*place, turns[place]))
    return keys


def _with_real(seen: Observation, untouched: Observation) -> Observation:
    ours, theirs = seen.value, untouched.value
    if (ours.shape, ours.dtype, ours.sealed) != (theirs.shape, theirs.dtype, theirs.sealed):
        return seen
    both = [name for name in _REAL if getattr(ours, name) is not None and getattr(theirs, name) is not None]
    nonfinite = theirs.nonfinite[0], ours.nonfinite[1]
    sketches = {name: getattr(theirs, name) for name in both}
    return replace(seen, value=replace(ours, nonfinite=nonfinite, **sketches))


def other_start(first: TraceRecord, again: TraceRecord) -> str | None:
    """What a repetition of a run starts from that the run itself did not, if anything.

    Only what precedes the first read counts, since steering changes whatever Python makes after that.
    """
    first_read = min((key for key, node in first.nodes.items() if node.role is Role.ESCAPE), default=None)
    starts = {s.name: s.value.digest for s in again.observations if s.kind is Kind.START and not s.derived}
    sources = {seen.value.digest for seen in again.observations if seen.kind is Kind.SOURCE}
    for seen in first.observations:
        if seen.node is None or seen.derived or (first_read is not None and seen.node > first_read):
            continue
        digest = seen.value.digest
        # A reference may stand in for a weight, which then has no starting value of its own.
        if seen.kind is Kind.START and starts.get(seen.name, digest) != digest:
            return seen.name
        if seen.kind is Kind.SOURCE and digest not in sources:
            return f"the data read at {os.path.basename(seen.site.file)}:{seen.site.line}"
    return None

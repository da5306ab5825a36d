"""A trace of a long run holds a few stretches of its steps. Each was traced afresh, from the real weights."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from precaudit.records.graph import Transfer
from precaudit.records.ops import Site
from precaudit.records.trace import UNTRACED, WITH_SITES, Step, TraceRecord, Window


def moved(trace: TraceRecord, by: int) -> TraceRecord:
    """The same trace, with `by` added to the number of every step."""
    if not by:
        return trace

    @cache
    def later(site: Site, replayed: bool) -> Site:  # sites that differ in `replayed` are equal
        return replace(site, step=site.step + by)

    steps = [UNTRACED] * by + trace.steps if by > 0 else trace.steps[-by:]
    return replace(trace.with_sites(lambda site: later(site, site.replayed)), steps=steps)


def between(trace: TraceRecord, start: int, stop: int) -> TraceRecord:
    """Only the records of these steps, which keep their numbers."""
    lists: Any = {
        name: [item for item in getattr(trace, name) if start <= item.site.step < stop] for name in WITH_SITES
    }
    nodes = {key: node for key, node in trace.nodes.items() if start <= node.site.step < stop}
    lists["transfers"] = [t for t in trace.transfers if any(key in nodes for key in (*t.reads, *t.writes))]
    error = trace.error if stop >= len(trace.steps) else None
    return replace(trace, nodes=nodes, steps=trace.steps[:stop], windows=[], error=error, **lists)


def alone(trace: TraceRecord, window: Window) -> TraceRecord:
    """One window as a trace of its own, which counts from step 0."""
    return moved(between(trace, window.start, window.stop), -window.start)


def joined(
    last: TraceRecord, windows: list[Window], steps: Iterable[Step], parts: Sequence[TraceRecord]
) -> TraceRecord:
    """`steps` are those of all `windows`, and `parts` the records that are kept, with their real numbers."""
    lists: Any = {name: [item for part in parts for item in getattr(part, name)] for name in WITH_SITES}
    nodes = {key: node for part in parts for key, node in part.nodes.items()}
    lists["transfers"] = [transfer for part in parts for transfer in _transfers(part)]
    return replace(last, nodes=nodes, steps=padded(windows, steps), windows=list(windows), **lists)


def _transfers(part: TraceRecord) -> list[Transfer]:
    """Each window counts its collectives from one again, so their keys get its first step."""
    first = min((node.site.step for node in part.nodes.values()), default=0)
    return [replace(transfer, key=f"{transfer.key} from {first}") for transfer in part.transfers]


def padded(windows: list[Window], traced: Iterable[Step]) -> list[Step]:
    """The windows' steps at their real numbers, with `UNTRACED` in between."""
    steps: list[Step] = []
    remaining = iter(traced)
    for window in windows:
        steps += [UNTRACED] * (window.start - len(steps))
        steps += [step for _, step in zip(range(window.start, window.stop), remaining, strict=False)]
    return steps or [UNTRACED]


def traced_steps(trace: TraceRecord) -> list[Step]:
    if not trace.windows:
        return trace.steps
    return [step for window in trace.windows for step in trace.steps[window.start : window.stop]]

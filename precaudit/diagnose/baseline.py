"""The errors of a run as a few named figures, to hold a later run against."""

import math
from dataclasses import dataclass

from precaudit.diagnose import accuracy
from precaudit.records.ops import OpRecord
from precaudit.records.trace import TraceRecord


@dataclass(frozen=True, slots=True)
class Figure:
    error: float
    floor: float
    """One rounding in the format that it was computed in. An error below it is luck, and may not repeat."""
    op: OpRecord | None = None


@dataclass(frozen=True, slots=True)
class Growth:
    name: str
    before: float
    allowed: float
    now: Figure


def figures(trace: TraceRecord) -> dict[str, Figure]:
    """The worst own error of each op in each module, and then each result's error. No name holds a line
    number, so that editing a file does not void its baseline."""
    found: dict[str, Figure] = {}
    for op in trace.ops:
        if math.isfinite(op.own.rel) and not accuracy.is_noise(op):
            site = op.site
            name = f"{site.op}{f' in {site.module}' if site.module else ''} ({site.phase})"
            known = found.get(name, Figure(-1, 0))
            floor = max(known.floor, accuracy.narrowest(op).unit_roundoff)
            found[name] = (
                Figure(op.own.rel, floor, op)
                if op.own.rel > known.error
                else Figure(known.error, floor, known.op)
            )
    floor = max((figure.floor for figure in found.values()), default=0.0)
    return found | {f"result: {one.label}": Figure(one.rel, floor) for one in accuracy.accuracies(trace)}


def grown(before: dict[str, Figure], now: dict[str, Figure], factor: float) -> list[Growth]:
    """The figures of both that are more than `factor` times what they were, in the order of execution."""
    limits = {name: factor * max(figure.error, figure.floor) for name, figure in before.items()}
    return [
        Growth(name, before[name].error, limits[name], figure)
        for name, figure in now.items()
        if name in limits and not figure.error <= limits[name]
    ]

"""Keeping what was worked out from a trace for as long as the trace lives."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

from precaudit.records.trace import TraceRecord

Result = TypeVar("Result")


def per_trace(work: Callable[[TraceRecord], Result]) -> Callable[[TraceRecord], Result]:
    """Decorator. The result must not refer to the trace, which it would keep alive."""
    known: WeakKeyDictionary[TraceRecord, Result] = WeakKeyDictionary()

    @wraps(work)
    def remembered(trace: TraceRecord) -> Result:
        if trace not in known:
            known[trace] = work(trace)
        return known[trace]

    return remembered

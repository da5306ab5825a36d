"""A trace's kept programs, and the budget that they share."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol

from precaudit.capture.keep.ops import OpProgram, Overwritten
from precaudit.capture.keep.storages import Stored
from precaudit.errors import describe
from precaudit.records.ops import Inside, OpRecord, Site
from precaudit.records.reproducer import script
from precaudit.records.reproducer.kept import Kept, Program
from precaudit.records.reproducer.requests import USUAL_MB, Request
from precaudit.records.reproducer.source import Inexpressible
from precaudit.records.soundness import Soundness, soundness

_MB = 1 << 20
MOST_UNASKED = 16
"""Ops to keep without being asked. A kernel that is wrong in every layer needs no more to be reproduced."""


class Draft(Protocol):
    """A program whose size is known, and of which nothing has been copied yet."""

    @property
    def nbytes(self) -> int: ...

    def build(self) -> tuple[Program, list[Stored]]: ...


class Keeper:
    def __init__(self, requests: Sequence[Request] = (), megabytes: float | None = None) -> None:
        """Without `megabytes` it looks for no faults. With 0 it does, though the user has not asked."""
        self.requests, self.megabytes = requests, megabytes or USUAL_MB
        self._faults_asked = bool(megabytes)
        self.watching = megabytes is not None and not requests
        """It looks for faults by itself. With requests it does not, so that those have the whole budget."""
        self.kept: list[Kept] = []
        self.waiting: dict[int, Callable[[], Draft]] = {}
        """By node, how to keep each op whose error is known only at the flush."""
        self._used = self._unasked = 0
        self._calls: Counter[Site] = Counter()
        self._served: set[tuple[Request, Any]] = set()
        self._worst: dict[Any, Soundness] = {}

    def is_asked_for(self, site: Site) -> bool:
        """Call it once for each call of an op."""
        matching = [request for request in self.requests if request.matches(site)]
        if not matching:
            return False
        call = self._calls[site]
        self._calls[site] += 1
        unserved = {(request, site.place) for request in matching if request.call == call} - self._served
        self._served |= unserved
        return bool(unserved)

    def has_fault_at(self, site: Site) -> bool:
        return self._worst.get(site.place) is Soundness.FAULTY

    def keep_fault(
        self, site: Site, nodes: tuple[int, ...], judged: Soundness, draft: Callable[[], Draft]
    ) -> None:
        """Keep the first call at each place that is doubtful, and the first that is faulty."""
        if judged <= self._worst.get(site.place, Soundness.NARROW):
            return
        self._worst[site.place] = judged
        # Healthy runs have doubtful kernels too, and those must leave room for a fault that comes later.
        share = 1 if judged is Soundness.FAULTY else 0.5
        if self._unasked < MOST_UNASKED * share:
            self._unasked += self.keep(site, nodes, draft, share, asked=self._faults_asked)

    def keep(
        self,
        site: Site,
        nodes: tuple[int, ...],
        draft: Callable[[], Draft],
        share: float = 1,
        *,
        asked: bool = True,
    ) -> bool:
        """Keep a program if it fits that share of the budget, and otherwise the reason why not."""
        try:
            kept = self._built(site, nodes, draft(), share)
        except Inexpressible as error:
            kept = Kept(site, nodes, None, str(error), ask=isinstance(error, Overwritten))
        except Exception as error:  # nothing here may stop the user's run, or its audit
            kept = Kept(site, nodes, None, f"its inputs could not be kept ({describe(error)})")
        self.kept.append(replace(kept, asked=asked))
        self._used += len(kept.data)
        return kept.program is not None

    def _built(self, site: Site, nodes: tuple[int, ...], draft: Draft, share: float) -> Kept:
        needed = (self._used + draft.nbytes) / _MB
        if needed > self.megabytes * share:
            said = f"its {draft.nbytes / _MB:.3g} MB found no room in the budget of {self.megabytes:g} MB"
            # An op that is asked for by itself has the whole budget.
            alone = isinstance(draft, OpProgram)
            return Kept(site, nodes, None, said, alone, math.ceil(draft.nbytes / _MB if alone else needed))
        program, blocks = draft.build()
        script.render(site, program)  # so that no report offers what cannot be written
        return Kept(site, nodes, program, data=b"".join(data for _, data in blocks))

    def flushed(self, ops: Iterable[OpRecord]) -> None:
        """The records of the ops since the last flush are known."""
        waiting, self.waiting = self.waiting, {}
        positions = {key: i for i, kept in enumerate(self.kept) for key in kept.nodes}
        for op in ops if waiting or positions else ():
            if op.node in waiting and (judged := soundness(op)).is_suspect:
                self.keep_fault(op.site, (op.node,), judged, waiting[op.node])
            elif op.node in positions and op.inside is Inside.ROUNDS:
                self.kept[positions[op.node]] = _excused(self.kept[positions[op.node]], op.output)


def _excused(kept: Kept, output: str) -> Kept:
    """The ops inside the kernel showed this result's error to be rounding, however large it is."""
    if kept.program is None:
        return kept
    checks = list(kept.program.checks)
    for i, check in enumerate(checks):
        if check.output == output and 1 < 2 * check.excess < math.inf:
            checks[i] = replace(check, slack=2 * check.excess)
    return replace(kept, program=replace(kept.program, checks=tuple(checks)))

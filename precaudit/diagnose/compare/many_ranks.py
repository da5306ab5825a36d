"""Comparing jobs of many ranks in the memory of a few.

Every rank is read, and all of its results are compared. But data-parallel ranks run one program, so only one
of each kind keeps its graph, and the others' results point into that. Where this might change the answer,
more graphs are read again, and if need be all.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from precaudit.diagnose.compare.case import Case
from precaudit.diagnose.compare.locate.divergence import Divergence
from precaudit.diagnose.compare.match.division import is_divided
from precaudit.diagnose.compare.match.lookalikes import Likeness, likeness, without_graph
from precaudit.diagnose.compare.match.runs import Run, by_rank
from precaudit.diagnose.compare.outcome import listed
from precaudit.diagnose.compare.verdict import compare_runs
from precaudit.diagnose.compare.windows import compare_windows, is_windowed
from precaudit.records.comparison import EQUIVALENT, Basis, ComparisonRecord, Verdict
from precaudit.records.trace import TraceRecord

Source = Callable[[], TraceRecord]
"""Reads one rank's trace, as often as it is called."""

FEW = 8
"""So many ranks are simply held in memory."""


class Ranks:
    def __init__(self, label: str, sources: Sequence[Source]) -> None:
        self.label = label
        self.kinds: dict[int, int] = {}
        """For each rank, the first that looks like it."""
        self.details: dict[int, bytes] = {}
        self._sources: dict[int, Source] = {}
        self._models: list[tuple[Likeness, TraceRecord]] = []
        self._bare: set[int] = set()
        read = [self._read(source, thinning=len(sources) > FEW) for source in sources]
        self.traces = by_rank(label, read)

    def _read(self, source: Source, *, thinning: bool) -> TraceRecord:
        trace = source()
        rank = trace.rank
        self._sources[rank], self.kinds[rank] = source, rank
        if not thinning or is_windowed(trace):
            return trace
        found = likeness(trace)
        self.details[rank] = found.details
        for other, model in self._models:
            if found.is_covered_by(other):
                self.kinds[rank] = model.rank
                self._bare.add(rank)
                return without_graph(trace, model)
        self._models.append((found, trace))
        return trace

    def run(self, kinds: dict[int, Hashable]) -> Run:
        """The run in which the first rank of each kind has its graph."""
        first: dict[Hashable, int] = {}
        for rank in self.traces:
            if first.setdefault(kinds[rank], rank) == rank and rank in self._bare:
                self.traces[rank] = self._sources[rank]()
                self._bare.remove(rank)
        return Run(self.label, list(self.traces.values()), {rank: first[kinds[rank]] for rank in self._bare})

    def whole(self) -> Run:
        return self.run({rank: rank for rank in self.traces})


def compare_jobs(a: Sequence[Source], b: Sequence[Source]) -> ComparisonRecord:
    sides = Ranks("a", a), Ranks("b", b)
    if any(is_windowed(trace) for side in sides for trace in side.traces.values()):
        ours, theirs = (list(side.whole().traces.values()) for side in sides)
        return compare_windows(ours, theirs, lambda a, b: compare_runs(Run("a", a), Run("b", b)))
    if all(len(set(side.kinds.values())) == len(side.traces) for side in sides):
        return compare_runs(sides[0].whole(), sides[1].whole())
    kinds: list[dict[int, Hashable]] = [dict(side.kinds) for side in sides]
    if is_divided(*_runs(sides, kinds)):  # a walk back from one rank's result crosses the others' graphs
        return compare_runs(sides[0].whole(), sides[1].whole())
    fork = Case(*_runs(sides, kinds)).fork
    if fork is not None:
        kinds = [_finer(side, _disagreements(fork, index)) for index, side in enumerate(sides)]
        del fork
    runs = _runs(sides, kinds)
    record = compare_runs(*runs)
    # A doubt may rest on, or be settled by, the figures of any one rank's ops.
    if record.verdict is Verdict.UNDETERMINED or not _is_plain(record):
        return compare_runs(sides[0].whole(), sides[1].whole())
    return replace(record, evidence=(*record.evidence, *filter(None, map(_described, runs))))


def _is_plain(record: ComparisonRecord) -> bool:
    if record.verdict in EQUIVALENT:
        return record.basis is not Basis.STRUCTURE and all(value.agrees for value in record.values)
    return True


def _runs(sides: tuple[Ranks, Ranks], kinds: list[dict[int, Hashable]]) -> tuple[Run, Run]:
    """Jobs of one size are compared rank with rank, so the same ranks must have graphs in both."""
    if kinds[0].keys() == kinds[1].keys():
        both: dict[int, Hashable] = {rank: (kinds[0][rank], kinds[1][rank]) for rank in kinds[0]}
        kinds = [both, both]
    return sides[0].run(kinds[0]), sides[1].run(kinds[1])


def _finer(side: Ranks, disagreements: dict[int, set[Hashable]]) -> dict[int, Hashable]:
    """A node cannot stand for a value that agrees on one rank, and for one that does not on another."""
    return {
        rank: (kind, side.details.get(rank), frozenset(disagreements[rank]))
        for rank, kind in side.kinds.items()
    }


def _disagreements(fork: Divergence, index: int) -> dict[int, set[Hashable]]:
    """For each rank of run a (0) or b (1), what of it does not match in the step where the runs part."""
    apart = [(diff.a, diff.b) for diff in fork.diffs if not diff.agrees(fork.scale)]
    apart += [(result.a, result.b) for result in fork.now.disagreeing]
    found: dict[int, set[Hashable]] = defaultdict(set)
    for pair in apart:
        for seen in pair[index]:
            found[seen.site.rank].add((seen.kind, seen.name, seen.node))
    for step in fork.steps:
        for part in step.alignment.left[index]:
            found[part.rank].add((step.step, part.call))
    return found


def _described(run: Run) -> str | None:
    if not run.stand_ins:
        return None
    kept = [rank for rank in run.traces if rank not in run.stand_ins]
    return (
        f"All {run.ranks} ranks of run {run.label} were compared, and their kernels checked. Figures and "
        f"counts of single ops are from rank{'s' * (len(kept) > 1)} {listed(kept)}; the others run the "
        "same ops."
    )

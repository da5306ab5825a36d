"""An input that is not the same in both runs."""

import math
from dataclasses import dataclass
from itertools import chain

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.locate.divergence import Side
from precaudit.diagnose.compare.match import gaps
from precaudit.diagnose.compare.match.gaps import Relation
from precaudit.diagnose.compare.match.runs import Run
from precaudit.diagnose.compare.outcome import Message, Origin
from precaudit.records.values import RESULTS, Kind, Observation

SAME_DATA = messages.SAME_DATA


@dataclass(frozen=True)
class Mismatch:
    """An input that the disagreeing results depend on, and that is not the same in both runs."""

    relation: Relation | None
    """None if the two runs' inputs cannot be lined up."""
    side: Side
    seen: Observation
    what: str
    detail: str
    remedy: str = SAME_DATA
    gap: float = math.inf
    """Relative, where the two inputs line up."""

    @classmethod
    def of(
        cls, relation: Relation | None, side: Side, seen: Observation, message: Message, **facts: object
    ) -> "Mismatch":
        words = message.at(None, run=side.run, **facts)
        return cls(relation, side, seen, words.reason, words.difference or "", words.remedy or SAME_DATA)

    @property
    def origin(self) -> Origin:
        return Origin(self.side.run.label, self.seen.site)


def given(run: Run) -> list[Observation]:
    """All that a run starts from. A model that is first met in the middle of a run has no sources."""
    return [*run.sources, *chain(*run.seen(Kind.START).values())]


def results_of(run: Run) -> list[Observation]:
    return [seen for trace in run.traces.values() for seen in trace.observations if seen.kind in RESULTS]


def touches(refs: set, side: Side, observations: list[Observation]) -> bool:
    return not refs.isdisjoint(side.run.refs(observations))


def gap_of(x: Observation, y: Observation) -> float:
    if not gaps.comparable(x.value, y.value):
        return math.inf
    gap = gaps.between(gaps.Vector.of(x.value), gaps.Vector.of(y.value))
    return gap.relative(gap.shadow or 0.0)

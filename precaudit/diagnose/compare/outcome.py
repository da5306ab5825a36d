"""The explanation of a verdict, before it is joined with the measurements."""

from collections.abc import Sequence
from dataclasses import dataclass

from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.records.ops import Site


@dataclass(frozen=True)
class Origin:
    run: str
    site: Site
    others: tuple[Site, ...] = ()
    """Sites of either run that the traces cannot clear. Without any, the origin is certain."""

    @property
    def suspects(self) -> tuple[Site, ...]:
        return self.site, *self.others

    @classmethod
    def at(cls, run: Run, ref: Ref) -> "Origin":
        return cls(run.label, run.site(ref))


@dataclass(frozen=True)
class Outcome:
    reason: str
    """Ends the sentence that states the verdict."""
    origin: Origin | None = None
    difference: str | None = None
    remedy: str | None = None
    cause: str | None = None
    amplifier: Site | None = None
    evidence: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    opening: str | None = None
    """Starts that sentence, where the verdict's usual words would claim too much."""


def other_math(cause: str, reason: str, origin: Origin | None, difference: str, remedy: str) -> Outcome:
    return Outcome(reason, origin, difference, remedy, cause)


def listed(items: Sequence[object], most: int = 4) -> str:
    """`1, 2 and 3`."""
    words = [f"{item:g}" if isinstance(item, float) else str(item) for item in items[:most]]
    if len(items) > most:
        words.append(f"{len(items) - most} more")
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))

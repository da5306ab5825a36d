"""The explanation of a verdict, and how a row of the table of messages becomes one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import Formatter
from typing import Any, NamedTuple

from precaudit.diagnose.compare.doubts import Doubt
from precaudit.diagnose.compare.match.runs import Ref, Run
from precaudit.numerics.formats import Format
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
    opening: str = ""
    """Starts that sentence, where the verdict's usual words would claim too much."""


class Text(str):
    """A template as for `str.format`, which is called with its facts.

    A run is written as its label, and a format as its name. Of a list, three items are named, or as many as
    in `{names:4}`. `{fact:?words}` has the words only if the fact is true.
    """

    def __call__(self, **facts: object) -> str:
        return _filled(self, facts)


class Message(NamedTuple):
    kind: Doubt | str | None
    """The doubt that it raises, or the name of the cause that it shows."""
    reason: str
    seen: str = ""
    remedy: str = ""
    opening: str = ""

    def at(self, origin: Origin | None, **facts: Any) -> Outcome:
        """A fact named `seen` or `remedy` stands for that part, as where a trace has recorded the words."""
        seen = facts["seen"] if "seen" in facts else _filled(self.seen, facts)
        remedy = facts.get("remedy") or _filled(self.remedy, facts)
        cause, opening = self.kind if isinstance(self.kind, str) else None, _filled(self.opening, facts)
        return Outcome(
            _filled(self.reason, facts), origin, seen or None, remedy or None, cause, opening=opening
        )


def _filled(template: str, facts: Mapping[str, object]) -> str:
    words, formatter = "", Formatter()
    for literal, field, spec, _ in formatter.parse(template):
        words += literal
        if field is None or spec is None:
            continue
        value = formatter.get_field(field, (), facts)[0]
        if spec.startswith("?"):
            words += _filled(spec[1:], facts) if value else ""
        elif isinstance(value, Run):
            words += value.label
        elif isinstance(value, list):
            words += listed(value, int(spec or 3))
        else:
            words += format(value.name if isinstance(value, Format) else value, spec)
    return words


def listed(items: Sequence[object], most: int = 4) -> str:
    """`1, 2 and 3`."""
    words = [f"{item:g}" if isinstance(item, float) else str(item) for item in items[:most]]
    if len(items) > most:
        words.append(f"{len(items) - most} more")
    return " and ".join(filter(None, (", ".join(words[:-1]), *words[-1:])))

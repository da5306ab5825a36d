"""A report before it has a format. Each result builds one `Page`, which `screen`, `markdown` and `html` draw.

Every string in it is plain text, which each format must escape.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

Tone = Literal["good", "warning", "bad", "neutral", "muted"]
Cell = str | float | None
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Detail(Generic[T_co]):
    """What a terminal leaves out. It can stand among a page's blocks, or among a block's rows or lines."""

    make: "Callable[[], Iterable[T_co | Detail[T_co]]]"
    """A function, so that printing a trace does not pay for its plots and its table of every op."""
    instead: Sequence[T_co] = ()
    """What a terminal shows in its place, such as a count of what is hidden."""


def detail(*parts: T, instead: Sequence[T] = ()) -> Detail[T]:
    """Detail that is cheap to make."""
    return Detail(lambda: parts, instead)


def abridged(parts: Sequence[T], shown: int, counted: Callable[[int], T]) -> list[T | Detail[T]]:
    """A terminal shows the first few parts, and then what `counted` makes of the number of the others."""
    rest = parts[shown:]
    if not rest:
        return list(parts)
    return [*parts[:shown], detail(*rest, instead=[counted(len(rest))])]


def in_brief(parts: Iterable[T | Detail[T]]) -> Iterator[T]:
    for part in parts:
        if isinstance(part, Detail):
            yield from part.instead
        else:
            yield part


def in_full(parts: Iterable[T | Detail[T]]) -> Iterator[T]:
    for part in parts:
        if isinstance(part, Detail):
            inner: Iterable[T | Detail[T]] = part.make()
            yield from in_full(inner)
        else:
            yield part


@dataclass(frozen=True)
class Break:
    """A blank line in a terminal. The other formats set every block apart anyway."""


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Paragraph:
    """A block, or a cell or line that is more than a plain string."""

    text: str
    tone: Tone = "neutral"
    aside: str = ""
    """A muted second line."""


@dataclass(frozen=True)
class Code:
    text: str


@dataclass(frozen=True)
class Quote:
    """Lines of a source file."""

    lines: Sequence[str]
    first: int
    """The number of the first line."""
    marked: int
    """The number of the line that matters."""


Line = str | Paragraph | Quote
Row = Sequence[str | Paragraph]
Fact = tuple[str, Line]
"""A name, and what is said about it. Without a name, it continues the fact before it."""


@dataclass(frozen=True)
class Callout:
    title: str
    lines: Sequence[Line | Detail[Line]]
    tone: Tone
    where: str = ""
    """It continues the title, with less emphasis."""


@dataclass(frozen=True)
class Facts:
    rows: Sequence[Fact | Detail[Fact]]


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    """A terminal breaks a header at a newline."""
    rows: Sequence[Row | Detail[Row]]
    numeric: Sequence[bool]


@dataclass(frozen=True)
class Grid:
    """A table of any length. HTML sorts and filters it; Markdown shows its first rows."""

    noun: str
    columns: dict[str, Literal["text", "path", "integer", "error", "ulps"]]
    rows: Sequence[Sequence[Cell]]
    """Those that matter most come first."""
    order: str
    """How the rows are ordered, as in "the largest own error first"."""


@dataclass(frozen=True)
class Series:
    name: str
    values: Sequence[float | None]
    dots: bool = False


@dataclass(frozen=True)
class LogPlot:
    """Errors or gaps along a sequence of positions."""

    title: str
    caption: str
    labels: Sequence[str]
    """What each position is, in full."""
    ticks: Sequence[str]
    """The same in a word, for the axis."""
    series: Sequence[Series]
    bands: Sequence[str] = ()
    """The stretch that each position belongs to, such as its phase."""
    marks: Sequence[tuple[int, str]] = ()


@dataclass(frozen=True)
class Histogram:
    title: str
    caption: str
    bins: Sequence[str]
    counts: dict[str, Sequence[int]]


@dataclass(frozen=True)
class Bar:
    label: str
    size: float
    figure: str
    shares: Sequence[float]


@dataclass(frozen=True)
class Bars:
    """Quantities, each divided among the same parts."""

    title: str
    caption: str
    parts: Sequence[str]
    bars: Sequence[Bar]
    alarming: str = ""
    """The part that stands for a fault, and has the colour of one."""


Chart = LogPlot | Histogram | Bars
Block = Break | Heading | Paragraph | Code | Callout | Facts | Table | Grid | Chart
"""A grid or a chart must be inside a `Detail`, since a terminal draws neither."""
Part = Block | Detail[Block]


@dataclass(frozen=True)
class Page:
    title: str
    verdict: str
    tone: Tone
    blocks: Sequence[Part]
    next_step: str = ""
    """What to do about the verdict, unless the first block says so."""

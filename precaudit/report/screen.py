"""A page as rich's renderables, for a terminal. Detail is left out, and users' text is never markup."""

import re
import textwrap
from collections.abc import Iterable, Iterator

from rich import table as rich_table
from rich.console import RenderableType
from rich.padding import Padding
from rich.text import Text

from precaudit.report.document import (
    Break,
    Callout,
    Code,
    Facts,
    Heading,
    Line,
    Page,
    Paragraph,
    Part,
    Quote,
    Table,
    Tone,
    in_brief,
)
from precaudit.report.text import safe

_STYLES: dict[Tone, str] = {"good": "green", "warning": "yellow", "bad": "red", "neutral": "", "muted": "dim"}
_STRING_OR_COMMENT = re.compile(r""" "(\\.|[^"\\])*" | '(\\.|[^'\\])*' | \#.* """, re.VERBOSE)


def render(page: Page) -> Iterator[RenderableType]:
    yield Text(safe(page.verdict), style=bold(page.tone))
    if page.next_step:
        yield Text(safe(page.next_step))
    yield from render_blocks(page.blocks)


def render_blocks(blocks: Iterable[Part]) -> Iterator[RenderableType]:
    for block in in_brief(blocks):
        match block:
            case Break():
                yield Text()
            case Heading():
                yield Text(f"\n{safe(block.text)}", style="bold")
            case Paragraph():
                yield _line(block)
            case Code():
                code = "\n".join(map(safe, block.text.split("\n")))
                yield Text(f"\n{textwrap.indent(code, '    ')}\n")
            case Callout():
                yield Text.assemble((safe(block.title), bold(block.tone)), safe(block.where))
                lines: Iterator[Line] = in_brief(block.lines)
                for line in lines:
                    yield Padding(_line(line), (0, 0, 0, 2), expand=False)
            case Facts():
                yield _facts(block)
            case Table():
                yield _table(block)
            case _:
                raise TypeError(f"a terminal cannot draw a {type(block).__name__}; mark it as Detail")


def bold(tone: Tone) -> str:
    """The style of a verdict or a title."""
    return f"bold {_STYLES[tone]}"


def _line(line: Line) -> RenderableType:
    if isinstance(line, str):
        return Text(safe(line))
    if isinstance(line, Quote):
        return _quote(line)
    said = Text(safe(line.text), style=_STYLES[line.tone])
    if line.aside:
        said.append(f"\n{safe(line.aside)}", _STYLES["muted"])
    return said


def _facts(facts: Facts) -> rich_table.Table:
    table = rich_table.Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for name, said in in_brief(facts.rows):
        table.add_row(_line(name), _line(said))
    return table


def _table(block: Table) -> rich_table.Table:
    table = rich_table.Table(box=None, pad_edge=False, header_style="underline")
    for header, numeric in zip(block.headers, block.numeric, strict=True):
        name = Text("\n".join(map(safe, header.split("\n"))))
        # By default rich cuts off what does not fit, and a figure without its exponent is another figure.
        table.add_column(name, justify="right" if numeric else "left", overflow="fold")
    for row in in_brief(block.rows):
        table.add_row(*map(_line, row))
    return table


def _quote(quoted: Quote) -> rich_table.Table:
    """A terminal has room only for the line itself, and for those that continue a call which it opens."""
    lines, unclosed = [], 0
    for line in quoted.lines[quoted.marked - quoted.first :]:
        lines.append(safe(line))
        code = _STRING_OR_COMMENT.sub("", line)
        unclosed += sum(map(code.count, "([{")) - sum(map(code.count, ")]}"))
        if unclosed <= 0:
            break
    # In a column of its own, a line that wraps stays clear of the numbers.
    table = rich_table.Table.grid(padding=(0, 1))
    table.add_column(justify="right", no_wrap=True, style="dim")
    table.add_column(overflow="fold")
    for number, line in enumerate(textwrap.dedent("\n".join(lines)).split("\n"), quoted.marked):
        table.add_row(f"{number} |", Text(line))
    return table

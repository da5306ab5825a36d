"""A page as Markdown, for an issue or a pull request. Plots are left out, and long tables are cut short."""

import re
import textwrap
from collections.abc import Iterable, Sequence

from precaudit.report import text
from precaudit.report.document import (
    Bars,
    Block,
    Break,
    Callout,
    Cell,
    Code,
    Facts,
    Grid,
    Heading,
    Histogram,
    Line,
    LogPlot,
    Page,
    Paragraph,
    Row,
    Table,
    in_full,
)

_ROWS_SHOWN = 20
_MARKUP = re.compile(
    r"""[\\`*\[\]<>|~&$\#@]
    | (?<![^\W_])_ | _(?![^\W_])    # an underscore inside a word is plain
    | ^[-+=](?=.) | :(?=//) | (?<=www)\.""",
    re.VERBOSE,
)
_NUMBERED = re.compile(r"^(\d+)([.)])(?= )")


def as_markdown(page: Page) -> str:
    opening = [f"# {_plain(page.title)}", f"**{_plain(page.verdict)}**", _plain(page.next_step)]
    blocks: Iterable[Block] = in_full(page.blocks)
    return "\n\n".join(filter(None, (*opening, *map(_block, blocks)))) + "\n"


def _plain(said: str) -> str:
    return _NUMBERED.sub(r"\1\\\2", _MARKUP.sub(r"\\\g<0>", text.safe(said).strip()))


def _block(block: Block) -> str:
    match block:
        case Heading():
            return f"## {_plain(block.text)}"
        case Paragraph():
            return _said(block)
        case Code():
            return _fenced(block.text.split("\n"), "python")
        case Callout():
            lines: Iterable[Line] = in_full(block.lines)
            inside = "\n\n".join((f"**{_plain(block.title + block.where)}**", *map(_said, lines)))
            return "\n".join(f"> {line}".rstrip() for line in inside.split("\n"))
        case Facts():
            return "\n".join(_fact(name, said) for name, said in in_full(block.rows))
        case Table():
            headers = [header.replace("\n", " ") for header in block.headers]
            return _table(headers, in_full(block.rows), block.numeric)
        case Grid():
            return _grid(block)
        case Histogram():
            rows = ([name, *(f"{n:,}" for n in counts)] for name, counts in block.counts.items())
            return _figure(block, ["elements", *block.bins], rows)
        case Bars():
            rows = ([bar.label, bar.figure, *(f"{x:.0%}" for x in bar.shares)] for bar in block.bars)
            return _figure(block, ["", "size", *block.parts], rows)
        case Break() | LogPlot():
            return ""


def _fenced(lines: Sequence[str], language: str) -> str:
    """The fence is longer than any run of backticks inside, so nothing there can close it."""
    longest = max(map(len, re.findall("`*", "\n".join(lines))))
    fence = "`" * max(3, longest + 1)
    return "\n".join((fence + language, *map(text.safe, lines), fence))


def _said(said: Line) -> str:
    if isinstance(said, str):
        return _plain(said)
    if isinstance(said, Paragraph):
        return _plain(f"{said.text}; {said.aside}" if said.aside else said.text)
    width = len(str(said.first + len(said.lines) - 1))
    numbered = []
    for number, line in enumerate(said.lines, said.first):
        mark = ">" if number == said.marked else " "
        numbered.append(f"{mark} {number:>{width}} | {line}".rstrip())
    return _fenced(numbered, "text")


def _fact(name: str, said: Line) -> str:
    if name:
        return f"- **{_plain(name)}:** {_said(said)}"
    # Without a blank line, Markdown would run it into the sentence before.
    return textwrap.indent(f"\n{_said(said)}", "  ")


def _figure(chart: Histogram | Bars, headers: list[str], rows: Iterable[Row]) -> str:
    table = _table(headers, rows, [i > 0 for i in range(len(headers))])
    return f"## {_plain(chart.title)}\n\n{table}\n\n{_plain(chart.caption)}".strip()


def _table(headers: Sequence[str], rows: Iterable[Row], numeric: Sequence[bool]) -> str:
    rule = ["---:" if right else "---" for right in numeric]
    lines = [map(_plain, headers), rule, *(map(_said, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: Cell, kind: str) -> str:
    if isinstance(value, str):
        return value.replace("\\", "/").rpartition("/")[2] if kind == "path" else value
    if value is None or kind == "error":
        return text.number(value)
    return text.ulps(value) if kind == "ulps" else f"{value:,}"


def _grid(grid: Grid) -> str:
    kinds, shown = list(grid.columns.values()), grid.rows[:_ROWS_SHOWN]
    rows = ([_cell(value, kind) for value, kind in zip(row, kinds, strict=True)] for row in shown)
    table = _table(list(grid.columns), rows, [kind not in ("text", "path") for kind in kinds])
    return f"{table}\n\n{len(shown):,} of {text.count(len(grid.rows), grid.noun)}, {grid.order}."

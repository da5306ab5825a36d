"""A page as Markdown, for an issue or a pull request. Plots are left out, and long tables are cut short."""

import re
from collections.abc import Iterable, Sequence

from precaudit.report import text
from precaudit.report.document import (
    Bars,
    Block,
    Callout,
    Cell,
    Code,
    Facts,
    Grid,
    Heading,
    Histogram,
    LogPlot,
    Page,
    Paragraph,
    Table,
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
    opening = [f"# {_plain(page.title)}", f"**{_plain(page.verdict)}**", _plain(page.label)]
    return "\n\n".join(filter(None, (*opening, *map(_block, page.blocks)))) + "\n"


def _plain(said: str) -> str:
    return _NUMBERED.sub(r"\1\\\2", _MARKUP.sub(r"\\\g<0>", text.safe(said).strip()))


def _block(block: Block) -> str:
    match block:
        case Heading():
            return f"## {_plain(block.text)}"
        case Paragraph():
            return _plain(block.text)
        case Code():
            fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", block.text)))
            return "\n".join((f"{fence}python", *map(text.safe, block.text.split("\n")), fence))
        case Callout():
            return "\n>\n".join((f"> **{_plain(block.title)}**", *(f"> {_plain(x)}" for x in block.lines)))
        case Facts():
            return "\n".join(f"- **{_plain(name)}:** {_plain(said)}" for name, said in block.rows)
        case Table():
            return _table(block.headers, block.rows, block.numeric)
        case Grid():
            return _grid(block)
        case Histogram():
            rows = ([name, *(f"{n:,}" for n in counts)] for name, counts in block.counts.items())
            return _figure(block, ["elements", *block.bins], rows)
        case Bars():
            rows = ([bar.label, bar.figure, *(f"{x:.0%}" for x in bar.shares)] for bar in block.bars)
            return _figure(block, ["", "size", *block.parts], rows)
        case LogPlot():
            return ""


def _figure(chart: Histogram | Bars, headers: list[str], rows: Iterable[Sequence[str]]) -> str:
    table = _table(headers, rows, [i > 0 for i in range(len(headers))])
    return f"## {_plain(chart.title)}\n\n{table}\n\n{_plain(chart.caption)}".strip()


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[bool]) -> str:
    rule = ["---:" if right else "---" for right in numeric]
    lines = [map(_plain, headers), rule, *(map(_plain, row) for row in rows)]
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

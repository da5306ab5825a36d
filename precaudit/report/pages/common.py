"""Parts that several pages share."""

import textwrap
from collections.abc import Iterable, Iterator

from rich import table as rich_table
from rich.console import RenderableType
from rich.padding import Padding

from precaudit.records.ops import ULP_BINS, Site
from precaudit.report import text
from precaudit.report.document import Block, Code, Paragraph, Table

ULP_LABELS = (*(f"≤ {edge:g}" for edge in ULP_BINS), f"> {ULP_BINS[-1]:g}")


def brief_place(site: Site) -> str:
    """For a mark in a plot."""
    return text.op_name(site.op) + (f" in {site.module}" if site.module else "")


def from_terminal(parts: Iterable[RenderableType]) -> Iterator[Block]:
    """A terminal report's own sentences and tables, so that no format has a second copy of the wording."""
    for part in parts:
        if isinstance(part, Padding):
            yield from from_terminal([part.renderable])
        elif isinstance(part, rich_table.Table):
            columns = part.columns
            rows = [list(map(str, row)) for row in zip(*(column.cells for column in columns), strict=True)]
            headers = [str(column.header).replace("\n", " ") for column in columns]
            yield Table(headers, rows, [column.justify == "right" for column in columns])
        elif (said := str(part)).startswith("    "):
            yield Code(textwrap.dedent(said).strip())
        else:
            muted = getattr(part, "style", "") == "dim"
            yield from (Paragraph(line, muted) for line in said.split("\n") if line)

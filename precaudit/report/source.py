"""Quoting the source at a site, if its file is at hand and still reads as it did in the run.

A trace holds only the CRC-32 of the site's line and of two lines on either side. The report reads them from
the path that the run used. If the file is missing, too large or edited, it gives the file and the line alone.
"""

import os
import textwrap
from collections.abc import Iterator

from precaudit.records import source
from precaudit.records.ops import Site
from precaudit.records.source import SourceLine
from precaudit.report import text
from precaudit.report.document import Fact, Line, Quote

_LONGEST = 200
"""Characters of one line. Generated code can have thousands."""


def quote(where: Site | SourceLine) -> Quote | str | None:
    """The lines around a place; a sentence if they have changed; None if there is nothing to say."""
    if where.checksum is None:
        return None
    lines = source.lines_of(where.file)
    if not lines:
        return None
    if source.checksum(lines, where.line) != where.checksum:
        return text.safe(f"({os.path.basename(where.file)} has changed since the run, and is not quoted)")
    found = source.around(lines, where.line)
    # Blank lines at either end only take room.
    filled = [where.line, *(number for number, line in found.items() if line)]
    numbers = range(min(filled), max(filled) + 1)
    return Quote(_tidy([found[number] for number in numbers]), numbers[0], where.line)


def _tidy(lines: list[str]) -> list[str]:
    visible = "\n".join(text.safe(line.expandtabs(4)) for line in lines)
    flush = textwrap.dedent(visible).split("\n")
    return [line if len(line) <= _LONGEST else f"{line[:_LONGEST]}..." for line in flush]


def source_facts(site: Site) -> Iterator[Fact]:
    """What follows a site's name: its source, and for a site inside a package the user's own line."""
    if quoted := quote(site):
        yield "", quoted
    if site.caller:
        yield "Called from", text.line(site.caller)
        if quoted := quote(site.caller):
            yield "", quoted


def source_lines(site: Site) -> Iterator[Line]:
    """The same, for where there is no column of names."""
    for name, said in source_facts(site):
        yield f"{name} {said}" if name else said

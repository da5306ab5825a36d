"""Wording that the reports share. Users' text is never read as markup."""

import io
import math
import os
import re
from collections.abc import Iterable, Sequence

from rich.console import Console, RenderableType

from precaudit.records.ops import ULP_BINS, Site
from precaudit.records.source import SourceLine

ULP_LABELS = (*(f"≤ {edge:g}" for edge in ULP_BINS), f"> {ULP_BINS[-1]:g}")
"""The bins of a histogram of ULPs."""
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_NOTEBOOK_CELL = re.compile(r"ipykernel_\d+[\\/]\d+\.py$")
"""Jupyter names each cell by a hash of its text, which tells a reader nothing."""


def safe(text: str) -> str:
    """The text with control characters spelled out, so that it cannot steer a terminal."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def number(value: float | None) -> str:
    """A relative error or a gap."""
    if value is None:
        return "-"
    return f"{value:.1e}" if value and math.isfinite(value) else f"{value:g}"


def ulps(value: float) -> str:
    return f"{value:.2g}" if value < 10 else f"{value:.0f}" if value < 1e5 else number(value)


def count(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'' if n == 1 else 's'}"


def listed(items: Sequence[str]) -> str:
    """`a, b and c`."""
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else "".join(items)


def emulated(what: str | None) -> str:
    """A sentence to append, if anything was emulated."""
    return f" Emulated on the CPU, not run on a GPU: {what}." if what else ""


def op_name(op: str) -> str:
    """Shorter, for a narrow column."""
    return safe(op.removeprefix("aten.").removeprefix("_scaled_dot_product_").replace("_for_cpu", ""))


def in_notebook(site: Site | SourceLine) -> bool:
    return bool(_NOTEBOOK_CELL.search(site.file))


def line(site: Site | SourceLine) -> str:
    """`model.py:12`."""
    if in_notebook(site):
        return f"line {site.line} of a notebook cell"
    return safe(f"{os.path.basename(site.file)}:{site.line}") if site.file else "-"


def place(site: Site) -> str:
    """`aten.addmm in fc1 (backward), model.py:12`."""
    module = f" in {site.module}" if site.module else ""
    when = f"{site.phase}, step {site.step}" if site.step else site.phase
    return safe(f"{site.op}{module} ({when})") + (f", {line(site)}" if site.file else "")


def tail(name: str, length: int) -> str:
    """The end of a long dotted name, from the start of one of its parts if there is any."""
    if len(name) <= length:
        return name
    end = name[-length:]
    return f"…{end.partition('.')[2] or end[1:]}"


def brief_place(site: Site) -> str:
    """`addmm in fc1`, for a mark in a plot."""
    return op_name(site.op) + (f" in {tail(site.module, 32)}" if site.module else "")


def as_text(parts: Iterable[RenderableType], width: int = 110) -> str:
    buffer = io.StringIO()
    console = Console(
        file=buffer,
        width=width,
        color_system=None,
        force_jupyter=False,
        markup=False,
        emoji=False,
        highlight=False,
    )
    for part in parts:
        console.print(part)
    return "\n".join(row.rstrip() for row in buffer.getvalue().splitlines()).rstrip()

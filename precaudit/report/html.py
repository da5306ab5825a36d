"""A page as one HTML file that needs no network, and as a frame for a notebook."""

import base64
import hashlib
import json
import math
from functools import cache
from importlib import resources
from typing import Any

from jinja2 import Environment, StrictUndefined, Template
from markupsafe import Markup, escape

from precaudit.report import charts, text
from precaudit.report.document import Grid, Page, in_full

_NOTEBOOK_ROWS = 2000
"""A notebook stores every output in its own file, so its tables are cut short."""


def _asset(name: str) -> str:
    return (resources.files("precaudit.report") / "templates" / name).read_text(encoding="utf-8")


def _visible(value: Any) -> Any:
    return text.safe(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@cache
def _template() -> Template:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, finalize=_visible, trim_blocks=True, lstrip_blocks=True
    )
    script = _asset("report.js")
    shared = {
        "style": Markup(_asset("report.css")),
        "script": Markup(script),
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        "kind": lambda block: type(block).__name__,
        "in_full": in_full,
        "svg": lambda chart: Markup(charts.svg(chart)),
        "legend": charts.legend,
        "packed": _packed,
    }
    return environment.from_string(_asset("page.html"), shared)


def _packed(grid: Grid, limit: int | None) -> Markup:
    """The table by columns, for the script to draw. A text column lists each of its strings once."""
    rows, columns = grid.rows[:limit], []
    for i, (name, kind) in enumerate(grid.columns.items()):
        column: dict[str, Any] = {"name": name, "kind": kind}
        if kind in ("text", "path"):
            known: dict[Any, int] = {}
            column["cells"] = [known.setdefault(row[i], len(known)) for row in rows]
            column["strings"] = [text.safe(string or "") for string in known]
        else:
            column["cells"] = [_short(row[i]) for row in rows]
        columns.append(column)
    written = json.dumps({"noun": grid.noun, "columns": columns}, separators=(",", ":"), allow_nan=False)
    return Markup(written.replace("<", "\\u003c"))  # nothing in it may end the script element


def _short(value: Any) -> float | str | None:
    if value is None or isinstance(value, int):
        return value
    return float(f"{value:.4g}") if math.isfinite(value) and value < 1e308 else "Infinity"


def as_html(page: Page) -> str:
    return _template().render(page=page, limit=None)


def as_frame(page: Page, plain: str = "") -> str:
    """The page in a document of its own, so that neither it nor the notebook styles the other.

    A notebook that is not trusted loses its frames, though JupyterLab keeps its styles. So only the frame
    before it hides the `plain` report.
    """
    inner = _template().render(page=page, limit=_NOTEBOOK_ROWS).encode(errors="replace").decode()
    return (
        f'<iframe title="{escape(page.title)}" style="width:100%;height:720px;border:0" '
        f'srcdoc="{escape(inner)}"></iframe>'
        f'<pre class="precaudit-plain">{escape(plain.encode(errors="replace").decode())}</pre>'
        "<style>iframe + pre.precaudit-plain { display: none !important }</style>"
    )

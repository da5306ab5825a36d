"""Writing a report to a file, in the format that its extension names."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from precaudit.errors import UsageError
from precaudit.records.atomic import replacing
from precaudit.report.document import Page
from precaudit.report.markdown import as_markdown

_FORMATS = {".html": "html", ".htm": "html", ".md": "markdown", ".markdown": "markdown", ".json": "json"}


def format_of(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, (str, os.PathLike)):
        raise UsageError(f"a report is written to a path, not to {type(path).__name__}")
    if (found := _FORMATS.get(Path(path).suffix.lower())) is None:
        raise UsageError(f"cannot tell the format of {os.fspath(path)}: end its name in .html, .md or .json")
    return found


def write_report(path: str | os.PathLike[str], page: Callable[[], Page], data: Callable[[], Any]) -> None:
    chosen = format_of(path)
    if chosen == "json":
        content = json.dumps(data(), allow_nan=False) + "\n"
    elif chosen == "markdown":
        content = as_markdown(page())
    else:
        from precaudit.report.html import as_html  # jinja2 is needed only here

        content = as_html(page())
    write_text(path, content)


def write_text(path: str | os.PathLike[str], content: str) -> None:
    try:
        with replacing(path) as file:
            file.write(content.encode(errors="replace"))
    except OSError as error:
        raise UsageError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from error

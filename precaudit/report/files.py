"""Writing a report to a file, in the format that its extension names."""

import json
import os
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from precaudit.errors import UsageError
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
    """Write beside the target and then rename, so that a failure leaves any old file whole."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise UsageError(f"cannot write {os.fspath(path)}: it is a folder or a device, not a file")
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content.encode(errors="replace"))
            os.replace(partial, target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from error

"""Writing a report to a file, in the format that its extension names."""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from precaudit.errors import UsageError
from precaudit.records import outputs
from precaudit.report.document import Page
from precaudit.report.markdown import as_markdown

_FORMATS = {".html": "html", ".htm": "html", ".md": "markdown", ".markdown": "markdown", ".json": "json"}
_OPENING = re.compile(rb"\s*(<!doctype html>.*?<title>precaudit: |# precaudit: [^\n]*\s+\*\*)", re.DOTALL)
_JSON_KEYS = (
    {"findings", "ops", "unaudited"},  # a trace
    {"verdict", "basis", "summary"},  # a comparison
    {"title", "rows", "mpmath_elements"},  # a sweep
    {"keep_fp32", "error_before", "error_after"},  # advice
    {"shares", "causes", "without_top"},  # a budget
)


def _is_report(path: Path) -> bool:
    """A JSON report is exactly what `to_dict` gives, so only its keys tell it from other JSON."""
    content = path.read_bytes()
    if _OPENING.match(content[:1024]):
        return True
    try:
        data = json.loads(content)
        first = data["ranks"][0] if data.keys() == {"ranks"} else data
        return any(keys <= first.keys() for keys in _JSON_KEYS)
    except (ValueError, LookupError, AttributeError, TypeError, RecursionError):
        return False


_REPORT = outputs.Kind("a report of precaudit's", _is_report)


def check(path: str | os.PathLike[str]) -> None:
    """Raise now what `write_report` would raise after the work, which may take hours."""
    _format_of(path)
    with _refusing(path):
        outputs.check(path, _REPORT)


def _format_of(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, (str, os.PathLike)):
        raise UsageError(f"a report is written to a path, not to {type(path).__name__}")
    if (found := _FORMATS.get(Path(path).suffix.lower())) is None:
        raise UsageError(f"cannot tell the format of {os.fspath(path)}: end its name in .html, .md or .json")
    return found


def write_report(path: str | os.PathLike[str], page: Callable[[], Page], data: Callable[[], Any]) -> None:
    chosen = _format_of(path)
    if chosen == "json":
        content = json.dumps(data(), allow_nan=False) + "\n"
    elif chosen == "markdown":
        content = as_markdown(page())
    else:
        from precaudit.report.html import as_html  # jinja2 is needed only here

        content = as_html(page())
    write_text(path, content, _REPORT)


def write_text(path: str | os.PathLike[str], content: str, kind: outputs.Kind) -> None:
    with _refusing(path), outputs.replacing(path, kind) as file:
        file.write(content.encode(errors="replace"))


@contextmanager
def _refusing(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {os.fspath(path)}: {outputs.reason(error)}") from error

"""The checksum of the source text that a frame is running."""

import os
import warnings
from functools import lru_cache
from types import CodeType, FrameType

from precaudit.records import source


def running_line(frame: FrameType, *, editable: bool) -> source.SourceLine:
    """A frame's line. It gets no checksum if the file is `editable`, and was edited after Python read it."""
    code, line = frame.f_code, frame.f_lineno or 0
    lines = source.lines_of(code.co_filename)
    # A notebook's cell is no file: it is compiled in pieces, and gets another name when it is edited.
    if editable and os.path.isfile(code.co_filename) and not _compiles_to("".join(lines), code):
        return source.SourceLine(code.co_filename, line)
    return source.SourceLine(code.co_filename, line, source.checksum(lines, line))


def recorded_line(file: str, line: int) -> source.SourceLine:
    """A line that Dynamo noted when it captured a graph."""
    return source.SourceLine(file, line, source.checksum(source.lines_of(file), line))


def _compiles_to(text: str, code: CodeType) -> bool:
    if "@pytest_ar" in code.co_names:
        return True  # pytest has rewritten its asserts, so no text gives this code
    return code in _functions(text)


@lru_cache(maxsize=32)
def _functions(text: str) -> frozenset[CodeType]:
    """Code objects are equal if their instructions, names, constants and lines are, whatever their file."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python gave them when it first read the file
            found = [compile(text, "<precaudit>", "exec", dont_inherit=True)]
    except (SyntaxError, ValueError, RecursionError):
        return frozenset()
    for code in found:
        found += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return frozenset(found)

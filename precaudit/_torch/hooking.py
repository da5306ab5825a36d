"""Finding the private functions that precaudit wraps, in a release that may have moved or dropped them."""

import pkgutil
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType
from typing import Any


def located(owner: str, name: str) -> tuple[Any, str]:
    """The module or class with that dotted name, or None, and the name of its function."""
    try:
        return pkgutil.resolve_name(owner), name
    except (ImportError, AttributeError):
        return None, name


@cache
def is_called_by(module: Any, name: str, caller: str) -> bool:
    """Whether a function named `caller`, anywhere in the module, uses the global `name`."""
    members = list(vars(module).values())
    classes = [kind for kind in members if isinstance(kind, type) and kind.__module__ == module.__name__]
    members += [member for kind in classes for member in vars(kind).values()]
    functions = [member for member in members if isinstance(member, FunctionType)]
    codes = (code for function in functions for code in _nested(function.__code__))
    return any(code.co_name == caller and name in code.co_names for code in codes)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)

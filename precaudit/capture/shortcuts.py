"""Loading the compiled twins of the passes over large data. They need numba, which is optional."""

import importlib
from functools import cache
from types import ModuleType

COMPILED_FROM = 1 << 19
"""Elements from which the work is worth the half second that loading numba takes."""


@cache
def load(name: str) -> ModuleType | None:
    """That module of this package, or None without numba."""
    try:
        return importlib.import_module(f"{__package__}.{name}")
    except ImportError:
        return None

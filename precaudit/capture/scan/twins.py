"""When a trace takes the compiled twins of the passes over large data. They need numba, which is optional."""

import importlib
from functools import cache
from types import ModuleType

WORTHWHILE_FROM = 1 << 19
"""Elements from which the work is worth the half second that loading numba takes."""
AFFORDABLE_FROM = 1 << 25
"""Elements of one tensor that show a run to be large beside the 100 MB that loading numba takes."""


class NumbaTwins:
    """One trace's choice, so that no figure's last bits depend on what the process did before."""

    def __init__(self, *, saving_memory: bool = False) -> None:
        self._allowed, self._scanning = not saving_memory, False

    def scans(self, elements: int) -> ModuleType | None:
        """For a tensor of this size. From the first large one on, numba takes the small ones too."""
        self._allowed = self._allowed or elements >= AFFORDABLE_FROM
        self._scanning = self._scanning or (self._allowed and elements >= WORTHWHILE_FROM)
        return load("scan.numba_twin") if self._scanning else None

    def columns(self, elements: int) -> ModuleType | None:
        """For samples of this size in all."""
        return load("measure.numba_columns") if self._allowed and elements >= WORTHWHILE_FROM else None


@cache
def load(name: str) -> ModuleType | None:
    """That module of this package, or None without numba."""
    try:
        return importlib.import_module(f"precaudit.capture.{name}")
    except ImportError:
        return None

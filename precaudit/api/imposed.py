"""Options that `check_runs` imposes on the traces which the user's own functions make."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from precaudit.capture.reference.originals import Originals

_VARIABLE = "PRECAUDIT_RERUN"
"""Names the options that are switched on. Ranks that the function starts inherit it."""
_SWITCHES = ("steer", "exhaustive", "unquantised")


@dataclass
class Imposed:
    switches: dict[str, bool]
    originals: "Originals | None"
    kept: dict[object, "Originals"] = field(default_factory=dict)
    """What each trace of this process started from."""


_current: Imposed | None = None


@contextmanager
def imposing(imposed: Imposed) -> Iterator[None]:
    global _current
    outer, inherited = _current, os.environ.get(_VARIABLE)
    _current = imposed
    os.environ[_VARIABLE] = ",".join(name for name in _SWITCHES if imposed.switches[name])
    try:
        yield
    finally:
        _current = outer
        if inherited is None:
            os.environ.pop(_VARIABLE, None)
        else:
            os.environ[_VARIABLE] = inherited


def applied(options: dict[str, Any], trace: object) -> dict[str, Any]:
    """The options of a `Session` for `trace`, with those that are imposed on it."""
    from precaudit.capture.reference.originals import Originals

    options = dict(options)
    if options.get("own_only"):  # the user has no memory for shadows
        return options
    for name in os.environ.get(_VARIABLE, "").split(","):
        if name in _SWITCHES:
            options[name] = True
    if _current is not None and options.get("kept") is None:
        options["kept"] = _current.kept[trace] = Originals()
        options["originals"] = options.get("originals") or _current.originals
    return options

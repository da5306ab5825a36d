"""How a user names the ops whose inputs a trace should keep.

`train.py:26` keeps the first call of each op at that line, in each module, forward and backward. Any of
`op=aten.exp step=3 call=2 module=blocks.2` may follow, in that order, to narrow it. An op takes its inputs'
size from the budget, and 16 bytes for each element of its results. Unasked, a trace on the CPU keeps one call
at each place where a kernel is plainly faulty, and at most 16 in all.
"""

import re
from dataclasses import dataclass
from pathlib import PurePath

from precaudit.errors import UsageError
from precaudit.records.ops import Site

DEFAULT_MB = 0
"""No budget is given. The inputs of faulty kernels then stay in memory, and are not saved with the trace."""
USUAL_MB = 64
"""The budget if none is given. Enough for an elementwise op on four million fp32 numbers, with its checks."""

_FORM = re.compile(
    r"(?P<file>.*?):(?P<line>\d{1,9})"
    r"(?: op=(?P<op>\S+))?(?: step=(?P<step>\d{1,9}))?(?: call=(?P<call>\d{1,9}))?(?: module=(?P<module>.*))?"
)


@dataclass(frozen=True, slots=True)
class Request:
    file: str
    """The path, or its last parts."""
    line: int
    op: str | None = None
    step: int | None = None
    """None for the first step in which the op runs."""
    call: int = 0
    """Which of the calls at one site, from 0."""
    module: str | None = None

    def matches(self, site: Site) -> bool:
        if site.line != self.line or self.step not in (None, site.step):
            return False
        if self.op not in (None, site.op) or self.module not in (None, site.module):
            return False
        wanted = PurePath(self.file).parts
        return not wanted or PurePath(site.file).parts[-len(wanted) :] == wanted

    def __str__(self) -> str:
        optional = {"op": self.op, "step": self.step, "call": self.call or None, "module": self.module}
        words = [f"{name}={value}" for name, value in optional.items() if value is not None]
        return " ".join([f"{self.file}:{self.line}", *words])


def for_site(site: Site, call: int = 0) -> Request:
    return Request(PurePath(site.file).name, site.line, site.op, site.step, call, site.module or None)


def parse(wanted: object) -> tuple[Request, ...]:
    """The requests in a `keep_inputs` argument: None, a text, a `Site`, or a list of those."""
    if wanted is None:
        return ()
    if isinstance(wanted, (list, tuple)):
        return tuple(request for item in wanted for request in parse(item))
    if isinstance(wanted, Site):
        return (for_site(wanted),)
    found = _FORM.fullmatch(wanted) if isinstance(wanted, str) else None
    if found is None:
        raise UsageError(
            f"cannot keep the inputs of {wanted!r}; name a line as 'train.py:26', which may be followed by "
            "op=aten.exp step=0 call=0 module=blocks.2, in that order"
        )
    step = None if found["step"] is None else int(found["step"])
    call = int(found["call"] or 0)
    return (Request(found["file"], int(found["line"]), found["op"], step, call, found["module"]),)


def options(keep_inputs: object, keep_mb: object) -> dict[str, object]:
    """A session's options, from the two arguments that users give."""
    if isinstance(keep_mb, bool) or not isinstance(keep_mb, (int, float)) or not 0 <= keep_mb < float("inf"):
        raise UsageError(f"keep_mb must be a number of megabytes, not {keep_mb!r}")
    return {"requests": parse(keep_inputs), "keep_mb": keep_mb}

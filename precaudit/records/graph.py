"""The dataflow graph of a trace: which results each result was computed from."""

from dataclasses import dataclass
from enum import StrEnum

from precaudit.records.ops import Site
from precaudit.records.plain import Record

Argument = bool | int | float | str | None


class Role(StrEnum):
    STATE = "state"
    """A parameter or buffer as the trace found it."""
    SOURCE = "source"
    """Any other storage that no traced op wrote."""
    CONSTANT = "constant"
    """A Python number made into a tensor, and rounded on the way."""
    COMPUTE = "compute"
    MOVE = "move"
    """Data copied, gathered or joined without arithmetic."""
    CAST = "cast"
    DRAW = "draw"
    DECISION = "decision"
    """An integer or boolean result."""
    ESCAPE = "escape"
    """A value that left for Python or NumPy."""
    ADOPTED = "adopted"
    """A result whose shadow had to restart from the real values."""


@dataclass(frozen=True, slots=True)
class Node(Record):
    """One result of one op, of any dtype. Views have no node."""

    site: Site
    role: Role
    inputs: tuple[int, ...]
    """Keys of the nodes that last wrote the storages that the op read."""
    arguments: tuple[tuple[str, Argument], ...]
    """The op's scalar arguments, defaults included; sizes, dtypes and devices left out.

    An escaped float has `("compared", True)` if the calling code tests it against a threshold.
    """
    output: str
    dtype: str
    shape: tuple[int, ...]
    flips: int = 0
    """Elements of a decision in which the shadow chose otherwise."""
    forced: bool = False
    """The shadow had to follow the real decision here, because it sets a shape."""
    divisor: float | None = None
    """What a mean or a division by one number divided by."""
    digest: int | None = None
    """Of a random draw, whatever its dtype."""
    escaped: tuple[float, float] | None = None
    """The real and the shadow value of a number that left for Python."""

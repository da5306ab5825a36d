"""One computation in several precision modes, each held against the same fp64 reference."""

from dataclasses import dataclass, field

from precaudit.records.ops import Bound, ErrorStats, Split
from precaudit.records.plain import Record

OBSERVED = "observed"
"""The name of the row for a result that was computed elsewhere."""


@dataclass(frozen=True, slots=True)
class ModuleError(Record):
    """Relative L2 errors of one module in one mode. The model itself has the empty name."""

    output: float | None
    """Of what it returned, inherited error included; the worst over its calls."""
    gradient: float | None
    """Of its own parameters' gradients, taken together."""
    own: float | None
    """The largest own error of a forward op that it ran itself."""
    effective_format: str | None
    """The narrowest format among those ops."""


@dataclass(frozen=True, eq=False, kw_only=True)
class RowRecord(Record):
    """One mode. Its figures are None if it raised an exception."""

    mode: str
    error: ErrorStats | None = None
    """Of the output. ULPs are those of the output's format."""
    effective_format: str | None = None
    """The operand format that explains the output best; None if none does. A model's narrowest."""
    split: Split | None = None
    """For a model, each term is the root sum of squares of that term over the forward ops, each relative
    to its op's result. That says what kind of error is made, not how much of it reaches the output."""
    norm: float = 1.0
    """Dividing `split` by this makes it relative."""
    emulated: str | None = None
    """What the CPU stood in for, if anything."""
    failure: str | None = None
    """An overflow, a NaN or an exception, and where."""
    notes: tuple[str, ...] = ()

    bound: Bound | None = None
    """One op only: the error after the operands were rounded, as a multiple of its bounds."""
    worst_case_rel: float | None = None
    """One op only: the largest `error.rel` that the worst-case bound allows, operand rounding included."""
    probable_rel: float | None = None
    order_errors: dict[str, float] = field(default_factory=dict)
    """One op only: the relative error under each order, on `order_elements` leading elements."""
    order_elements: int = 0
    matches: tuple[str, ...] = ()
    """For the observed row, the orders that reproduce every bit of it."""

    loss: float | None = None
    """A model with a loss only: its relative error."""
    gradient: ErrorStats | None = None
    """A model with a loss only: all parameter gradients as one vector."""
    modules: dict[str, ModuleError] = field(default_factory=dict)
    """A model only, in the order of `named_modules()`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class SweepRecord(Record):
    title: str
    rows: tuple[RowRecord, ...]
    mpmath_elements: int = 0
    """Elements of the reference that were too ill-conditioned for fp64 and were summed exactly."""

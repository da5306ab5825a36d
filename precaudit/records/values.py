"""The values that a trace keeps so that runs can be compared."""

import math
from dataclasses import dataclass, field
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from precaudit.records.ops import Site
from precaudit.records.plain import Record

Array = NDArray[np.float64]

WHOLE = 256
"""Values with at most this many elements are kept whole, unless sealed. A sketch is as long."""
POSITION_IDS = ("position_ids", "positions", "pos_ids", "pos")
"""The names of the argument whose restarts divide a row into documents."""


class Kind(StrEnum):
    START = "start"
    """A parameter or buffer before the first op."""
    SOURCE = "source"
    DRAW = "draw"
    """Random floats that depend on no tensor."""
    INPUT = "input"
    OUTPUT = "output"
    WATCHED = "watched"
    LOSS = "loss"
    """A single number that `backward` was given."""
    GRADIENT = "gradient"
    PARAMETER = "parameter"
    BUFFER = "buffer"
    BOUNDARY = "boundary"
    """What entered or left a module. Only locates an origin."""
    BOUNDARY_GRADIENT = "boundary_gradient"


RESULTS = (Kind.OUTPUT, Kind.WATCHED, Kind.GRADIENT, Kind.PARAMETER, Kind.BUFFER)


@dataclass(frozen=True, slots=True, eq=False)
class Value(Record):
    """A tensor and its shadow, whole or as linear sketches in which non-finite elements count as zero."""

    shape: tuple[int, ...]
    dtype: str
    digest: int | None = None
    """Of the real bits."""
    real: Array | None = None
    shadow: Array | None = None
    real_rows: Array | None = None
    """A short sketch of each row. At a boundary, a checksum of some of the row's bits."""
    shadow_rows: Array | None = None
    nonfinite: tuple[int, int] = (0, 0)
    """How many real and how many shadow elements are NaN, infinite or a mask's lowest float."""
    total: float | None = None
    """The sum of the real elements."""
    bag: int | None = None
    """A hash of the elements in any order. Bags of parts add up, modulo 2^64, to the bag of the whole.
    A starting value's is that of its shadow."""
    rounded: tuple[tuple[str, int], ...] = ()
    """Digests of the value rounded to narrower formats, and in its own."""
    fits: tuple[str, ...] = ()
    """The formats among those that hold its leading elements exactly."""
    sharded: bool = False
    """This rank holds a part; the sketches of all parts add up to the whole's."""
    stored: int | None = field(default=None, kw_only=True)
    """Of a source that was first read transposed: its digest in the order of its memory."""
    length: float | None = None
    """The shadow's L2 norm, at a boundary or beside waves. Its squares add up however a tensor is cut."""
    positions: Array | None = None
    """By row and position: a mask, digests of tokens, or at a boundary a projection of the shadow. A
    boundary may have only its last position."""
    real_positions: Array | None = None
    """Of a model's output: a short sketch of each position, row after row."""
    shadow_positions: Array | None = None
    moments: tuple[float, ...] = ()
    """Of the shadows g of a gradient and w of its parameter: the sums of g, g*g, g*w and w*w. They add up
    however a weight is fused or transposed. A parameter has them with g = w."""
    real_waves: Array | None = None
    """A short sketch that can be moved to any place in a larger tensor; see `numerics/waves.py`."""
    shadow_waves: Array | None = None
    mass: float | None = None
    """Beside waves, the shadow's L1 norm. It tells apart what a normalisation has given one `length`."""
    mesh: int = 0
    """Of a sharded value: the lowest rank among those whose parts add up to one whole."""
    sealed: bool = False
    """It is the user's data. Its rows are then digests, and so are `real` and `shadow` if it `is_small`.
    Otherwise those are four linear combinations. See `sealing.py`."""
    size: float | None = None
    """Of sealed floats: a rough upper bound of the real L2 norm."""
    outline: tuple[float, ...] = ()
    """Of small sealed floats: a few combinations of the shadow, which say how far apart two are."""

    @property
    def is_small(self) -> bool:
        """Whether all its elements fit where a larger value has its sketch."""
        return self.numel * (2 if "complex" in self.dtype else 1) <= WHOLE

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, slots=True, eq=False)
class Observation(Record):
    kind: Kind
    name: str
    site: Site
    value: Value
    node: int | None = None
    """The node that wrote the value."""
    call: int = 0
    """Which call of a model in this step it belongs to, from 0."""
    taint: int = 0
    """The bits of `Taint`. A summarised trace has them although it lacks the node."""
    buffer: bool = False
    """Of a starting value: it is no parameter."""
    derived: bool = False
    """Of a starting value: the run holds it only quantised, or merged into another, so it has no gradient."""
    memory: int | None = None
    """Of a starting value: a number that is the same for those which lie in the same memory."""

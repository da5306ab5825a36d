"""The dataflow graph of a trace: which results each result was computed from."""

from dataclasses import dataclass
from enum import IntFlag, StrEnum

from precaudit.records.ops import Inside, Site
from precaudit.records.plain import Record

Argument = bool | int | float | str | None
CUT_OFF = ("constants", "cut off")
"""Among the arguments of a Triton kernel: it has a constant with only the digits that fp32 needs."""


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


class Taint(IntFlag):
    """The ways in which real rounding can get into a shadow. A result has those of all its inputs."""

    UNAUDITED = 1
    """A shadow restarted from the real values."""
    FORCED = 2
    """The shadow had to follow a real decision that it would have taken differently."""
    HOST = 4
    """A rounded value that Python or NumPy read may have come back."""


@dataclass(frozen=True, slots=True)
class HostRead(Record):
    """What Python may do with a value that it has read, to judge by the source code."""

    error: float
    """Of floating-point values: the relative error, against the shadow, of what Python was given."""
    reaches: bool = True
    """It may decide a branch, or reach an op unseen. One that it is seen to reach has it as `returned`."""
    branches: bool = False
    cancels: bool = False
    stored: bool = False
    """Earlier releases saved these three in its place. They are kept so that such files open whole."""


@dataclass(frozen=True, slots=True)
class Fused(Record):
    """A result of a compiled graph or a custom kernel, held against that of its reference."""

    compiled: bool
    result: str
    """Which one it is, in words: "output 0", "the gradient of fc.weight"."""
    inside: Inside
    gap: float
    """Its relative distance from the reference's result."""
    allowed: float
    """The gap that rounding explains."""
    closer: bool = False
    """It is far closer to the shadow, so whatever went wrong in the reference did not in the kernel."""
    narrowed: tuple[Site, ...] = ()
    """The shortest run of ops that was found to be wrong when it is compiled alone."""
    hidden_call: int | None = None
    """If the graph calls a model, whose outputs are then not observed: the key of the graph's first node."""


@dataclass(frozen=True, slots=True)
class Node(Record):
    """One result of one op, of any dtype. Views have no node."""

    site: Site
    role: Role
    inputs: tuple[int, ...]
    """Keys of the nodes that last wrote the storages that the op read."""
    arguments: tuple[tuple[str, Argument], ...]
    """The op's scalar arguments, defaults included; sizes, dtypes and devices left out."""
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
    """Of a random draw in any dtype, an array that Python read, joined rows of tokens, or the shadow's
    choice among ties."""
    escaped: tuple[float, float] | None = None
    """The real and the shadow value of a number that left for Python."""
    taint: int = 0
    """The bits of `Taint`."""
    read: HostRead | None = None
    """For a value that left."""
    returned: int | None = None
    """The key of a read that may have set this op's scalars, indices or new inputs."""
    restored: bool = False
    """That number came back unchanged, so the shadow took its unrounded value."""
    ties: int = 0
    """Elements that a ranking op chose and that equal the next in rank, so that either was right."""
    wrong_choices: int = 0
    """Elements of a decision that fp64 takes otherwise on the same inputs, though they are near no edge."""
    swallowed: bool = False
    """Of a softmax: a row is masked throughout, by a number so low that even fp64 loses the scores in it."""
    largest: float | None = None
    """Of a sampled result: the size of its largest finite element."""
    remeasured: bool = False
    """Its error jumped beyond what its inputs and its sample show, and every element was checked."""
    unexplained: bool = False
    """The same jump on a GPU, where measuring it would have stalled the run."""
    jump: float = 0.0
    """With either of those: how many times larger the error is than its inputs' and its sample's."""
    brought: float = 0.0
    """The relative error that a cast before the trace, or a quantisation, brings in here."""
    fused: Fused | None = None
    """A kernel made this result in one piece. Its input is the same result of the kernel's reference."""


@dataclass(frozen=True, slots=True)
class Transfer(Record):
    """One rank's part in a collective or a message. These are the edges between the ranks' graphs."""

    key: str
    """The same on every rank that takes part."""
    reads: tuple[int, ...]
    """Keys of the nodes whose values this rank gave."""
    writes: tuple[int, ...]
    reduces: bool = False
    """It combines the ranks' values, as a sum or a maximum does, and does not only move them."""
    message: bool = False
    """A send or a receive."""

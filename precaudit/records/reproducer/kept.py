"""One op or compiled graph with its real inputs. It is all data, so that a trace file holds no code."""

from dataclasses import dataclass, field

from precaudit.records.ops import Site
from precaudit.records.plain import OMITTED, Record

WITHHELD = "a saved trace holds a kernel's inputs only if they were asked for"


@dataclass(frozen=True, slots=True)
class Term(Record):
    """An argument: a constant, a variable's name, or a container of terms. `source.py` lists the kinds."""

    kind: str
    text: str = ""
    items: tuple["Term", ...] = ()


@dataclass(frozen=True, slots=True)
class Statement(Record):
    """`name = target(*args, **kwargs)`."""

    name: str
    target: str
    """A dotted name such as "torch.tanh". One such as ".tanh" is a method of the first argument."""
    args: tuple[Term, ...]
    kwargs: tuple[tuple[str, Term], ...] = ()


@dataclass(frozen=True, slots=True)
class Block(Record):
    """The part of a storage that the inputs use, or a tensor that results are compared with."""

    name: str
    dtype: str
    length: int
    """In elements, like the next two. The blocks lie end to end in `Kept.data`."""
    before: int = 0
    after: int = 0
    """How much of the storage was left out on either side."""


@dataclass(frozen=True, slots=True)
class Input(Record):
    """A tensor, as a view of a block's storage."""

    name: str
    block: str
    device: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    conjugated: bool = False
    negated: bool = False
    requires_grad: bool = False


@dataclass(frozen=True, slots=True)
class Check(Record):
    """What one result of an op is held to.

    The blocks `<output>.fp64` and `<output>.allowed` hold each element's true value and its largest error.
    """

    output: str
    shape: tuple[int, ...]
    allowed_norm: float
    """Of all errors together. For a discrete result, how many of them may be wrong."""
    error: float
    """Relative, in the traced run. For a discrete result, the share that was wrong."""
    excess: float
    """That run's error as a multiple of what is allowed."""
    discrete: bool = False
    slack: float = 1.0
    """The excess that is still sound, for a kernel that was seen to round more than the bound assumes."""

    @property
    def failed(self) -> bool:
        return self.excess > self.slack


@dataclass(frozen=True, slots=True)
class Compiled(Record):
    """How a graph was compiled and called."""

    backend: str
    options: tuple[tuple[str, Term], ...]
    dynamic: bool
    grad_enabled: bool
    mutates: bool
    cotangents: tuple[Term, ...] | None
    """For each output, None or the name of its gradient among the inputs. None if only forward is checked."""


@dataclass(frozen=True, slots=True)
class Program(Record):
    blocks: tuple[Block, ...]
    inputs: tuple[Input, ...]
    parameters: tuple[tuple[str, Term], ...]
    """The function's parameters, each with the input's name or the number that it is given."""
    statements: tuple[Statement, ...]
    returned: tuple[Term, ...]
    """For an op, one for each check."""
    settings: tuple[tuple[str, Term], ...]
    """Backend flags, by the names in `source.SETTINGS`."""
    autocast: tuple[tuple[str, str], ...]
    """Each device type for which it was on, with its dtype."""
    modules: tuple[str, ...]
    """Those that define its custom ops, where known."""
    torch_version: str
    checks: tuple[Check, ...] = ()
    compiled: Compiled | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Kept(Record):
    site: Site
    nodes: tuple[int, ...]
    """The keys of its results."""
    program: Program | None
    refusal: str = ""
    """Without a program: why it could not be kept."""
    ask: bool = False
    """Asking for it with `keep_inputs` would help."""
    needs_mb: int = 0
    """If the budget was too small: one that is not."""
    asked: bool = False
    """The user asked for its inputs, so they may be saved with the trace."""
    data: bytes = field(default=b"", repr=False, metadata=OMITTED)

    def to_save(self) -> "Kept":
        return self if self.asked or self.program is None else Kept(self.site, self.nodes, None, WITHHELD)

    @property
    def faulty(self) -> bool:
        """Whether its results were wrong in the traced run. A graph is kept only if they were."""
        program = self.program
        return program is not None and (bool(program.compiled) or any(c.failed for c in program.checks))

"""The outcome of comparing two runs."""

from dataclasses import dataclass, field
from enum import StrEnum

from precaudit.records.findings import Finding
from precaudit.records.ops import Phase, Site
from precaudit.records.plain import OMITTED, Record
from precaudit.records.reproducer.files import Reproducer
from precaudit.records.rounded import Rounded
from precaudit.records.values import Kind


class Verdict(StrEnum):
    """Why two runs differ. Each member equals its name in lower case.

    >>> import torch, precaudit
    >>> def run(dtype):
    ...     with precaudit.trace(quiet=True) as traced:
    ...         precaudit.watch("third", torch.ones(4, dtype=dtype) / 3)
    ...     return traced
    >>> precaudit.compare(run(torch.float32), run(torch.bfloat16)).verdict == "reduced_precision"
    True
    """

    IDENTICAL = "identical"
    REDUCTION_ORDER = "reduction_order"
    REDUCED_PRECISION = "reduced_precision"
    DIFFERENT_INPUTS = "different_inputs"
    DIFFERENT_RANDOMNESS = "different_randomness"
    DIFFERENT_MATH = "different_math"
    UNDETERMINED = "undetermined"


EQUIVALENT = frozenset({Verdict.IDENTICAL, Verdict.REDUCTION_ORDER, Verdict.REDUCED_PRECISION})
"""The verdicts that mean no more than rounding."""


class Basis(StrEnum):
    """The kind of evidence that a verdict rests on.

    >>> import torch, precaudit
    >>> with precaudit.trace(quiet=True) as run:
    ...     third = precaudit.watch("third", torch.ones(4) / 3)
    >>> precaudit.compare(run, run).basis == "bits"
    True
    """

    BITS = "bits"
    SHADOWS = "shadows"
    STRUCTURE = "structure"
    """The shadows could not decide, but both runs executed the same program."""
    MAGNITUDE = "magnitude"
    """Of `check_outputs`: only the size of another runtime's error is known."""
    NONE = "none"


class Rerun(StrEnum):
    """A way of tracing again that can settle what two traces leave open."""

    STEERED = "steered"
    EXHAUSTIVE = "exhaustive"
    REFERENCE = "reference"


@dataclass(frozen=True, slots=True)
class ValueGap(Record):
    """One result in both runs. Figures are relative L2 norms; those that need shadows may be None."""

    kind: Kind
    name: str
    step: int
    real_gap: float | None
    """None if only the bits could be compared, and they differ."""
    shadow_gap: float | None
    tolerance: float | None
    """The largest gap between the shadows that fp64 rounding explains."""
    error_a: float | None
    """How far run a's real value is from its own shadow."""
    error_b: float | None
    norm: float
    identical: bool
    agrees: bool
    combined: str | None = None
    """How the values of several ranks or micro-batches were made into one: "concatenation", "mean", "sum"."""


@dataclass(frozen=True, slots=True)
class BoundaryGap(Record):
    """What crossed one module's boundary in both runs, in the step that decided the verdict."""

    name: str
    """The module's name, then `<in>` or `<out>`. In the backward phase, that tensor's gradient."""
    module: str
    phase: Phase
    shadow_gap: float
    error: float
    """The larger of the two runs' errors against their own shadows."""
    agrees: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class ComparisonRecord(Record):
    verdict: Verdict
    basis: Basis
    summary: str
    """The verdict in one plain sentence."""
    cause: str | None = None
    origin: Site | None = None
    """Where the deciding difference starts. Among several `suspects`, it is only the one to look at first."""
    origin_run: str | None = None
    """The run that `origin` is in: "a" or "b"."""
    suspects: tuple[Site, ...] = ()
    """The sites of either run that may hold the difference, `origin` first. Only that, if it is certain."""
    amplifier: Site | None = None
    """Where a small difference turns large."""
    difference: str | None = None
    """What differs at the origin."""
    evidence: tuple[str, ...] = ()
    remedy: str | None = None
    rerun: Rerun | None = None
    """For an undetermined verdict, or one on the basis `structure`: how to trace again for a better one."""
    warnings: tuple[str, ...] = ()
    values: tuple[ValueGap, ...] = ()
    boundaries: tuple[BoundaryGap, ...] = ()
    skipped: tuple[str, ...] = ()
    """What was not compared, and why."""
    environment: tuple[tuple[str, str, str], ...] = ()
    """Each setting that differs: its name, and its value in a and in b."""
    precision_share: float | None = None
    """For a rounding verdict: of the squared error that the ops which differ add, the share that is reduced
    precision. The rest is reduction order."""
    findings: tuple[Finding, ...] = ()
    """The errors and warnings of either run, at places that the compared results come from."""
    harmful: bool = False
    """The verdict is no more than rounding, but there are findings, or the gap is 10% or more."""
    resolution: float | None = None
    """For a rounding verdict: the smallest relative change of a result that would have shown."""
    rounded: tuple[Rounded, ...] = ()
    """What each quantised tensor of either run, and each one that was cast from an original, has lost."""
    reproducer: Reproducer = field(default=Reproducer(), repr=False, metadata=OMITTED)

    @property
    def has_reproducer(self) -> bool:
        """Whether the traces hold the inputs that `write_reproducer` needs."""
        return self.reproducer.kept is not None

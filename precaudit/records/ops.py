"""What a trace keeps about each op."""

import math
from dataclasses import dataclass, field, replace
from enum import StrEnum

from precaudit.numerics.formats import FP32
from precaudit.records.plain import Record
from precaudit.records.source import SourceLine

ULP_BINS = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 64.0, 256.0, 1024.0)
"""Upper edges of the histogram's bins. A last bin holds everything beyond."""

RAN_EAGERLY = "torch.compile is switched off"
WHILE_EMULATING = f"{RAN_EAGERLY} in a precision mode: these ops ran eagerly, and no compiled kernel ran"
COMPILED_GRAPH = "compiled.graph"
"""The op of a compiled graph's results."""
OTHER_PATH = "under any dispatch mode torch computes"
"""With `RAN_EAGERLY`, how the reasons of `Unaudited` begin that say: without a trace, other code runs."""
UNKNOWN_TORCH = "precaudit does not know this release of torch"
"""How the reasons of `Unaudited` begin that say: code may have run which the trace did not see at all."""
NOT_RECORDED = "it could not be recorded"
"""How the reasons of `Unaudited` begin that say: the trace may lack a value that the run had."""
DRAWN_FROM = "its draw depends on computed values, so the shadow restarts from the real draw"
NO_FP64 = "its device has no fp64, so nothing on that device is checked; trace the same code on the CPU"
GRADIENTS_UNSEEN = "DeepSpeed kept the gradients where they could not be read, so they cannot be compared"
IN_A_GRAPH = "the kernels of a CUDA graph run out of sight, so nothing in it is checked; trace without graphs"
CUSTOMARY_MASK = -1e4
"""The mildest number that programs use for minus infinity."""
_WITH_A_CORNER = """threshold hardtanh leaky_relu elu hardswish hardsigmoid hardshrink softshrink
    _prelu_kernel rrelu_with_noise max_pool2d_with_indices"""
KINKED = frozenset(("aten.sgn", *(f"aten.{name}_backward" for name in _WITH_A_CORNER.split())))
"""The gradients of functions with a corner. `sgn` is that of `abs`."""
WHOLE_LAYERS = ("aten._native_multi_head_attention", "aten._transformer_encoder_layer_fwd")
"""The fast paths of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`, which are one op each."""


def is_a_launch(op: str) -> bool:
    """Whether the op of this name is a Triton kernel."""
    return op.startswith("triton.")


class Phase(StrEnum):
    """The part of a training step in which an op ran. Each member equals its string.

    >>> import torch, precaudit
    >>> _ = torch.manual_seed(0)
    >>> model, x = torch.nn.Linear(16, 4), torch.randn(8, 16)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> with precaudit.trace(model, quiet=True) as run:
    ...     model(x).sum().backward()
    ...     optimizer.step()
    >>> print(run.ops[0].site.phase, run.ops[-1].site.phase)
    forward optimizer
    >>> any(op.site.phase == "backward" for op in run.ops)
    True
    """

    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"


@dataclass(frozen=True, slots=True)
class Site(Record):
    """Where an op ran. `module` is empty in the model's own `forward` and outside any module.

    >>> import torch, precaudit
    >>> _ = torch.manual_seed(0)
    >>> model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
    >>> with precaudit.trace(model, quiet=True) as run:
    ...     y = model(torch.ones(2, 4))
    >>> site = run.ops[-1].site
    >>> site.op, site.module, site.step
    ('aten.tanh', '1', 0)
    """

    op: str
    module: str
    file: str
    line: int
    phase: Phase
    step: int
    rank: int = 0
    # Sites that differ in nothing but the following are the same site.
    checksum: int | None = field(default=None, compare=False, repr=False)
    """Of the text around the line when it ran, so that a report never quotes an edited file."""
    caller: SourceLine | None = field(default=None, compare=False, repr=False)
    """If `file` belongs to an installed package: the innermost line of the user's own code that led there."""
    replayed: bool = field(default=False, compare=False, repr=False)
    """The op ran only in the reference of a compiled graph or a custom kernel, on copies of its inputs."""

    @property
    def place(self) -> tuple[str, str, str, int, Phase]:
        """What stays the same from step to step and from rank to rank."""
        return self.op, self.module, self.file, self.line, self.phase

    def __str__(self) -> str:
        module = f" in {self.module}" if self.module else ""
        line = f" at {self.file}:{self.line}" if self.file else ""
        return f"{self.op}{module} ({self.phase}, step {self.step}){line}"


@dataclass(frozen=True, slots=True)
class ErrorStats(Record):
    """How far a result is from a reference. Infinite if only one of them is finite somewhere.

    A ULP is the gap between neighbouring numbers. In bf16 it is 2 at 257, which is stored as 256:

    >>> import torch, precaudit
    >>> with precaudit.trace(quiet=True) as run:
    ...     y = torch.tensor([3.0, 257.0]).bfloat16()
    >>> error = run.ops[-1].own
    >>> error.max_abs, error.ulp_max, error.worst_index
    (1.0, 0.5, (1,))
    """

    rel: float
    """L2 norm of the error over that of the reference."""
    max_abs: float
    ulp_median: float
    ulp_p99: float
    ulp_max: float
    """Explodes wherever the reference is near zero, so no judgement should rest on it."""
    bits: float
    """Correct significand bits: `-log2(rel)`, held between 0 and the format's precision."""
    histogram: tuple[int, ...]
    """Counts of elements by `ULP_BINS`."""
    measured: int
    """Elements behind these figures. 0 for a large op that only moves data and so is exact by definition."""
    sampled: bool = False
    worst_index: tuple[int, ...] = ()
    """Where `ulp_max` was found."""


@dataclass(frozen=True, slots=True)
class Split(Record):
    """L2 norms of four terms that add up to `result - shadow`; from a sample, scaled to the whole tensor.

    The shadow is the same result in an fp64 run. Use the terms to see whether an op made an error or only
    received it. Here the cast rounds 257 to 256, and the product doubles that error but adds none:

    >>> import torch, precaudit
    >>> with precaudit.trace(quiet=True) as run:
    ...     y = torch.tensor([257.0]).bfloat16() * 2
    >>> cast, product = (op.split for op in run.ops)
    >>> cast.inherited, cast.reduced_precision
    (0.0, 1.0)
    >>> product.inherited, product.reduced_precision
    (2.0, 0.0)
    """

    inherited: float | None
    """Error brought in by the inputs. None without a shadow."""
    operand_rounding: float
    output_rounding: float
    accumulation: float
    narrow_accumulation: float = 0.0
    """The part of `accumulation` that no order of fp32 additions explains: a narrow accumulator made it."""

    @property
    def reduced_precision(self) -> float:
        return math.hypot(self.operand_rounding, self.output_rounding, self.narrow_accumulation)

    @property
    def reduction_order(self) -> float:
        narrow = self.narrow_accumulation
        if narrow >= self.accumulation:
            return 0.0
        return self.accumulation * math.sqrt(1 - (narrow / self.accumulation) ** 2)

    def with_order_up_to(self, limit: float) -> "Split":
        """The split in which whatever `accumulation` has beyond `limit` is narrow."""
        if self.accumulation <= limit:
            return self
        narrow = self.accumulation * math.sqrt(1 - (limit / self.accumulation) ** 2)
        return replace(self, narrow_accumulation=narrow)

    def __getitem__(self, term: str) -> float | None:
        return getattr(self, term)


@dataclass(frozen=True, slots=True)
class Bound(Record):
    """An op's own error as a multiple of what rounding explains. Above 1 is beyond the bound."""

    terms: int
    """Roundings behind one element: the `n` of `n u` and `sqrt(n) u`."""
    worst_case: float
    """The largest ratio of one element's error to its worst-case bound."""
    probable: float
    """The ratio of the error's norm to the probable bound's."""
    index: tuple[int, ...]
    """The element that gave `worst_case`."""
    allowed: float
    """The worst-case bound of that element."""


@dataclass(frozen=True, slots=True)
class Pattern(Record):
    """The shape of an error that is beyond its bound. Rounding leaves noise; most faults do not."""

    cancellation: float
    """How many times larger the terms are than their sums, as norms. 1 where the terms are not known."""
    scaled: bool
    """One factor on the whole result accounts for most of it."""
    concentrated: bool
    """A few elements hold nearly all of it."""
    shrunk: bool = False
    """It is `scaled`, by a factor below 1."""
    is_noise: bool = False
    """There are enough elements to tell, and it has neither shape, nor does it follow the result's size."""
    beside_masks: float = 0.0
    """If the result holds a finite mask: the largest error of the other elements, over their typical size."""
    roundoff: float = 0.0
    """How coarse a rounding of the operands it takes to explain the elements that are beyond their bounds."""


class Inside(StrEnum):
    """What the ops inside another library's kernel show about its error."""

    ROUNDS = "rounds"
    NARROW = "narrow"
    """It differs from its reference by the noise of a format narrower than any of its tensors'."""
    DIFFERS = "differs"
    """Even without its rounding, the kernel does not give what its fp64 reference does."""
    UNSTABLE = "unstable"
    """Its ops are out of sight, but in fp64 it is as noisy, for that format, as its real result is wrong."""


@dataclass(frozen=True, slots=True)
class Range(Record):
    """The extremes of a result that is not finite, over every element. NaN if any element is."""

    low: float
    high: float
    true_low: float
    """The same from the shadow, or from the fp64 reference's sample if there is no shadow."""
    true_high: float


@dataclass(frozen=True, slots=True)
class Symptoms(Record):
    """Signs of trouble among the measured elements. Shares run from 0 to 1."""

    flushed: float = 0.0
    """Share of the non-zero true results that came out as zero."""
    flushed_energy: float = 0.0
    """Their share of the true result's squared norm."""
    update: float = 0.0
    """For an in-place elementwise op, the norm of the true change."""
    lost: float = 0.0
    """Share of the elements that should have changed and did not."""
    lost_energy: float = 0.0
    """Their share of the true change's squared norm."""
    merged: float = 0.0
    """For a narrowing cast, the share of distinct inputs that it merged with another."""


@dataclass(frozen=True, slots=True)
class Mark(Record):
    """One fixed projection of the measured elements, to find the same result in another run."""

    sample: int
    """Identifies which elements were measured. Marks with different ids say nothing about each other."""
    real: float
    shadow: float | None


@dataclass(frozen=True, slots=True)
class OpRecord(Record):
    """One floating-point result of one op.

    `own` is the error that the op adds, and `total` includes what its inputs brought. This subtraction is
    exact, but the addition before it has lost the 1:

    >>> import torch, precaudit
    >>> with precaudit.trace(quiet=True) as run:
    ...     y = (torch.tensor(1e8) + 1) - 1e8
    >>> op = run.ops[-1]
    >>> op.site.op, op.dtype, op.own.rel, op.total.rel
    ('aten.sub', 'float32', 0.0, 1.0)
    """

    site: Site
    dtype: str
    shape: tuple[int, ...]
    effective_format: str
    """The operand format that explains the result best, read from the numbers."""
    own: ErrorStats
    """Against fp64 on the same inputs."""
    total: ErrorStats | None
    """Against the shadow. None with `own_only`, and where the shadow was found to be out of date."""
    split: Split
    output: str
    """Which of the op's results this is: "out", "grad_weight", "running_var"."""
    norm: float
    """L2 norm of the true result."""
    bound: Bound | None
    """None if the op has no derived bound."""
    nonfinite: Range | None
    symptoms: Symptoms
    mark: Mark
    node: int
    """This result's key in the trace's dataflow graph."""
    working_format: str = ""
    """The narrowest format that the kernel was given or seen to use. Its sums may be in that format."""
    estimate: Bound | None = None
    """For an unusual error without a `bound`: the same figures, from what rounding the inputs does."""
    pattern: Pattern | None = None
    inside: Inside | None = None
    with_rounded_scalars: float | None = None
    """The larger figure of the `estimate`, if what rounding the scalar arguments does is allowed too.
    With a `bound`, the worst error that this leaves, in roundings of the element's terms."""
    on_gpu: bool = False
    """A GPU's products and scans may compute more narrowly than a CPU's. Not noted for elementwise ops,
    nor for a Triton kernel without a product in TF32."""
    source_format: str = ""
    """Only for a Triton kernel that was held against its twin: the narrowest format that its source names."""
    cancels: bool = False
    """Its twin loses as many digits of fp64 as the kernel does of fp32. So its formula is the cause."""


def rms(op: OpRecord) -> float:
    """The typical size of an element of the true result."""
    return op.norm / math.sqrt(max(1, math.prod(op.shape)))


def most_by_order(terms: int) -> float:
    """The largest relative error that the order of so many fp32 additions is likely to cause."""
    return min(terms, 16 * math.sqrt(terms)) * FP32.unit_roundoff


@dataclass(frozen=True, slots=True)
class Unaudited(Record):
    """Something that could not be checked, at the first place where it happened.

    An op that changes a sparse tensor in place, for example, still runs but is not measured:

    >>> import torch, precaudit
    >>> sparse = torch.eye(3).to_sparse()
    >>> with precaudit.trace(quiet=True) as run:
    ...     sparse *= 2
    >>> [(gap.site.op, "sparse" in gap.reason) for gap in run.unaudited]
    [('aten.mul_', True)]
    """

    site: Site
    reason: str
    count: int = 1

    def __str__(self) -> str:
        return f"{self.site}: {self.reason}"

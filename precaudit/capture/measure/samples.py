"""The measured elements of a result, as they wait for their statistics."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from precaudit.capture.measure.jumps import Growth
from precaudit.capture.measure.reference import READINGS, Found, working_format
from precaudit.capture.scan import whole
from precaudit.capture.scan.whole import Whole
from precaudit.errors import Unsupported
from precaudit.numerics.formats import FORMATS, FP32, Format, dtype_name, format_of
from precaudit.records.ops import Inside, Site
from precaudit.rules import rule_for
from precaudit.rules.call import Call, wide_dtype
from precaudit.rules.registry import Scale
from precaudit.rules.sampling import SMALL, Locator, Selector, comb_step

READ_AS = [FORMATS[name] for name, _ in READINGS.values()]
MOST_KEPT = 1 << 23
"""Elements of one result to keep for its statistics. Of a larger one, those around the worst are kept."""
_CASTS = frozenset(("_to_copy", "copy_", "arange", "linspace"))


@dataclass(slots=True)
class Sample:
    """The measured elements of one result, waiting for their statistics."""

    site: Site
    node: int
    rows: Tensor
    whole: Whole | None
    """The scan of all its elements, if these are only some."""
    growth: Growth | None
    """If that scan was against a shadow."""
    layout: tuple[str, ...]
    """What the rows hold: "real" and "exact" (fp64 on the same inputs); where known, "shadow", "magnitude",
    the `READINGS`, and for an in-place op the real value "before" and the shadow as it "was"."""
    scale: Scale | None
    output: str
    dtype: str
    shape: tuple[int, ...]
    numel: int
    """The whole result's real numbers, of which a complex element has two."""
    format: Format
    operand_format: Format
    working_format: Format
    narrowing: bool
    on_gpu: bool
    step: int
    """Of the selected elements, the rows hold every so many."""
    mark: int
    """Identifies which elements those are."""
    locate: Locator
    """The index in the result of the element at a position in the rows."""
    verified: bool = True
    is_unusual: bool = False
    terms: int = 0
    """With a row of what is "allowed": the guessed length of the op's sums."""
    inside: Inside | None = None
    source_format: Format | None = None
    cancels: bool = False

    @property
    def length(self) -> int:
        """Elements in each row."""
        return self.rows.shape[1]

    def jump(self) -> float:
        """By what factor the error of all elements is beyond the inputs' and that of these, or else zero."""
        if self.growth is None or self.growth.cleared:
            return 0.0
        return self.growth.jump(self.rows[0], self.rows[self.layout.index("shadow")])


class Description:
    """What the samples of a result say about it, apart from any values. That of a region has no `call`."""

    def __init__(self, name: str, real: Tensor, call: Call | None, selector: Selector) -> None:
        fmt = format_of(real.dtype)
        if fmt is None:
            raise Unsupported(f"{real.dtype} is not one of the formats that precaudit knows")
        rule = rule_for(call.op) if call else None
        operand = call.get(rule.operands[0]) if call and rule and rule.operands else None
        self.working_format = working_format(call, real) if call else fmt
        self.floor = self.working_format.unit_roundoff
        self._selector, self._shape, self._parts = selector, tuple(real.shape), 2 if real.is_complex() else 1
        self._fields = {
            "output": name,
            "dtype": dtype_name(real.dtype),
            "shape": self._shape,
            "numel": math.prod(self._shape) * self._parts,
            "format": fmt,
            "operand_format": (format_of(operand.dtype) if isinstance(operand, Tensor) else None) or fmt,
            "working_format": self.working_format,
            "narrowing": call is not None and call.op.base in _CASTS and fmt.precision < FP32.precision,
            "on_gpu": not real.is_cpu and rule is not None and not rule.elementwise,
        }
        self._by_step: dict[int, dict[str, Any]] = {}

    def fields(self, step: int) -> dict[str, Any]:
        """Those of a `Sample` that has every so many of the selected elements."""
        if step not in self._by_step:
            index_of, parts = self._selector.locator(self._shape), self._parts
            self._by_step[step] = self._fields | {
                "step": step,
                "mark": hash((self._shape, self._selector.key(), step)),
                "locate": index_of if step == parts == 1 else lambda at: index_of(at // parts * step),
            }
        return self._by_step[step]


def sample(
    site: Site,
    node: int,
    name: str,
    found: Found,
    real: Tensor,
    shadow: Tensor | None,
    call: Call | None,
    scanner: whole.Scanner | None = None,
) -> Sample:
    """For a reference that no measurement ran. With a `scanner`, the other elements are searched for NaN."""
    rows = found.rows if shadow is None else found.rows | {"shadow": found.selector(shadow)}
    (matrix,), step = matrices(rows, 1, thin=False)
    scanned = scanner.scan(real, shadow) if scanner and rows["real"].numel() < real.numel() else None
    fields = Description(name, real, call, found.selector).fields(step)
    verified = rows["real"] is not rows["exact"]
    return Sample(site, node, matrix, scanned, None, tuple(rows), found.scale, **fields, verified=verified)


def matrices(rows: Mapping[str, Tensor], count: int, thin: bool) -> tuple[Sequence[Tensor], int]:
    """Copies of the rows of `count` stacked results, as a matrix for each, and the step that thinned them."""
    kept, step = list(rows.values()), 1
    length = kept[0].numel() // count
    if thin and length > SMALL:
        step = comb_step(length)
        kept = [row.reshape(count, -1)[:, ::step] for row in kept]
    # `torch.stack` alone takes a slow path for mixed dtypes. A shadow may be on the host for want of room.
    wide, device = wide_dtype(kept[0].dtype), kept[0].device
    stacked = torch.stack([r if r.dtype is wide and r.device == device else r.to(device, wide) for r in kept])
    if wide.is_complex:
        stacked = torch.view_as_real(stacked)
    return stacked.reshape(len(kept), count, -1).unbind(1), step


def padded(samples: list[Sample]) -> Tensor:
    """[layout, samples, elements] for samples that are sorted by length. Short ones end in zeros."""
    matrices = [sample.rows for sample in samples]
    count, longest = matrices[-1].shape
    if matrices[0].shape[1] == longest:
        return torch.stack(matrices, 1)
    stacked, start = matrices[0].new_zeros(count, len(samples), longest), 0
    for (_, length), alike in groupby(matrices, attrgetter("shape")):
        rows = list(alike)
        torch.stack(rows, 1, out=stacked[:, start : (start := start + len(rows)), :length])
    return stacked

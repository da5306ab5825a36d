"""The measured elements of a result, as they wait for their statistics."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from precaudit.numerics.formats import FORMATS, FP64, Format
from precaudit.records.ops import Inside, Site
from precaudit.rules.registry import Scale
from precaudit.rules.sampling import Selector

READINGS = {"tf32": ("tf32", False), "tf32_away": ("tf32", True), "bf16": ("bf16", False)}
"""Ways in which hardware reads fp32 operands: the format, and whether ties round away from zero."""
READ_AS = [FORMATS[name] for name, _ in READINGS.values()]
Extremes = Sequence[Tensor]
"""The least and greatest of all real elements, and of the shadow's if there is one, as 0-d tensors."""


@dataclass(slots=True)
class Sample:
    """The measured elements of one result, waiting for their statistics."""

    site: Site
    node: int
    output: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    format: Format
    operand_format: Format
    layout: tuple[str, ...]
    """What the rows hold: "real" and "exact" (fp64 on the same inputs); where known, "shadow", "magnitude",
    the `READINGS`, and for an in-place op the real value "before" and the shadow as it "was"."""
    rows: Tensor
    selector: Selector
    scale: Scale | None
    extremes: Extremes | None
    step: int = 1
    verified: bool = True
    narrowing: bool = False
    working_format: Format = FP64
    terms: int = 0
    """With a row of what is "allowed": the guessed length of the op's sums."""
    inside: Inside | None = None
    on_gpu: bool = False
    source_format: Format | None = None
    cancels: bool = False
    length: int = field(init=False)
    """Elements in each row."""

    def __post_init__(self) -> None:
        self.length = self.rows.shape[1]

    def real_and_shadow(self) -> tuple[Tensor, Tensor]:
        return self.rows[0], self.rows[self.layout.index("shadow")]

    def locate(self, position: float) -> tuple[int, ...]:
        element = int(position) // (2 if self.dtype.is_complex else 1)
        return self.selector.locate(element * self.step, self.shape)


def plausible_error(magnitude: Any, terms: Any) -> Any:
    """The least error that rounded operands could explain.

    TF32 moves a sum by about `2^-12 * sqrt(sum(terms^2))`, which is at least `2^-12 * magnitude / sqrt(n)`.
    """
    return 2.0**-15 * magnitude / terms**0.5


def padded(samples: list[Sample]) -> Tensor:
    """[layout, samples, elements] for samples that are sorted by length. Short ones end in zeros."""
    longest = samples[-1].length
    stacked = samples[0].rows.new_empty(len(samples[0].layout), len(samples), longest)
    start = 0
    for n, alike in groupby(samples, attrgetter("length")):
        rows = [s.rows for s in alike]
        part = stacked[:, start : (start := start + len(rows))]
        torch.stack(rows, 1, out=part[:, :, :n])
        if n < longest:
            part[:, :, n:] = 0
    return stacked

"""The precision modes, as data."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from precaudit.errors import UsageError
from precaudit.numerics.formats import BF16, FP16, FP32, TF32, Format, find_format


@dataclass(frozen=True, slots=True)
class Mode:
    operands: Format
    """The format in which matmuls and convolutions read their operands."""
    dtype: torch.dtype
    """The dtype of their results."""

    @property
    def name(self) -> str:
        return self.operands.name

    @property
    def autocasts(self) -> bool:
        return self.dtype != torch.float32


MODES = {
    mode.name: mode
    for mode in (
        Mode(FP32, torch.float32),
        Mode(TF32, torch.float32),
        Mode(FP16, torch.float16),
        Mode(BF16, torch.bfloat16),
    )
}


def get_mode(spec: object) -> Mode:
    """The mode meant by its name or by a dtype."""
    fmt = find_format(spec)
    if fmt is None or fmt.name not in MODES or "complex" in str(spec):
        raise UsageError(f"unknown precision mode {spec!r}; choose from {', '.join(MODES)}")
    return MODES[fmt.name]


def get_modes(specs: object) -> list[Mode]:
    """The modes meant by a `modes=` argument: one or several, each once, in the order given."""
    several = specs if isinstance(specs, Iterable) and not isinstance(specs, str) else [specs]
    return list(dict.fromkeys(map(get_mode, several)))

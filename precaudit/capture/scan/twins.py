"""When a trace takes an optional twin of the scans: numba's on the host, or Triton's on a GPU."""

import importlib
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

WORTHWHILE_FROM = 1 << 19
"""Elements from which the work is worth the half second that loading numba takes."""
AFFORDABLE_FROM = 1 << 25
"""Elements of one tensor that show a run to be large beside the 100 MB that loading numba takes."""
_FOR_TRITON = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class Twins:
    """One trace's choice, so that no figure's last bits depend on what the process did before."""

    def __init__(self, *, saving_memory: bool = False) -> None:
        self._from = AFFORDABLE_FROM if saving_memory else WORTHWHILE_FROM

    def on_the_host(self, elements: int) -> ModuleType | None:
        """For a tensor of this size. From the first large one on, numba takes the small ones too."""
        if elements < self._from:
            return None
        self._from = 0
        return load("numba_twin")

    def on_a_gpu(self, flat: Tensor) -> ModuleType | None:
        plain = flat.is_cuda and flat.dtype in _FOR_TRITON and flat.is_contiguous() and not flat.is_neg()
        return _proven(flat.device, flat.dtype) if plain else None


@cache
def load(name: str) -> ModuleType | None:
    """That module of this package, or None without its compiler."""
    try:
        return importlib.import_module(f"{__package__}.{name}")
    except ImportError:
        return None


@cache
def _proven(device: torch.device, dtype: torch.dtype) -> ModuleType | None:
    """Triton's twin, if it builds for this device and gives the right answers there."""
    try:
        twin = load("triton_twin")
        return twin if twin is not None and twin.works(device, dtype) else None
    except torch.OutOfMemoryError:
        raise  # which says nothing about the twin, and so must not be cached
    except Exception:  # as without a C compiler, or on a GPU that is too old
        return None

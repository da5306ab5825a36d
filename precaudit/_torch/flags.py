"""The backends' precision flags."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

get_fp32_precision: Callable[[str, str], str] = torch._C._get_fp32_precision_getter
"""A backend's fp32 flag for one op, or for "all". An unset flag reads as its parent's."""

set_fp32_precision: Callable[[str, str, str], Any] = torch._C._set_fp32_precision_setter

set_cudnn_tf32: Callable[[bool], None] = torch._C._set_cudnn_allow_tf32
"""`cudnn.allow_tf32 = ...`, but also after `torch.backends.disable_global_flags()`."""

read_cudnn_tf32: Callable[[], bool] = torch._C._get_cudnn_allow_tf32
"""`cudnn.allow_tf32`. It raises where the newer flags say otherwise."""


def set_cudnn_tf32_alone(allowed: bool) -> None:
    """Set only the older flag, and leave the newer ones in their first state. Before 2.16, nothing can.

    There it needs no setting either: whatever changes it takes the newer ones out of that state for good.
    """
    backends: Any = torch.backends
    if hasattr(backends, "_get_fp32_precision_state"):
        newer = backends._get_fp32_precision_state("cuda.conv", "cuda.rnn")
        set_cudnn_tf32(allowed)
        backends._set_fp32_precision_state(newer)


def cudnn_tf32_getter() -> Any:
    return torch._C._get_cudnn_allow_tf32


@contextmanager
def cudnn_tf32_readable() -> Iterator[None]:
    """Let `cudnn.allow_tf32`, which `cudnn.flags()` reads too, answer from the newer flag."""

    def read() -> bool:
        return get_fp32_precision("cuda", "conv") == "tf32"

    attribute, before = vars(type(torch.backends.cudnn))["allow_tf32"], cudnn_tf32_getter()
    attribute.getter = torch._C._get_cudnn_allow_tf32 = read
    try:
        yield
    finally:
        attribute.getter = torch._C._get_cudnn_allow_tf32 = before


def set_onednn_enabled(enabled: bool) -> bool:
    """Switch the CPU's vendor kernels on or off, and return whether they were on."""
    before = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(enabled)
    return before


flags_unfrozen = torch.backends.__allow_nonbracketed_mutation
"""Context: flags can be set although `torch.backends.disable_global_flags()` was called."""

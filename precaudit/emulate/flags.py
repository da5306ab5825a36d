"""Torch's fp32 flags: set through both of its APIs, and put back as they were.

The older API (`allow_tf32`, `set_float32_matmul_precision`) and the newer one (`fp32_precision`) keep
separate state, and reading the older raises once they disagree. The newer is a tree in which an unset
flag reads as its parent's.

cuDNN's two flags start in a state of their own: TF32, unless a parent says otherwise. No setter can bring
that state back, so while they are in it they are left alone, and switched through their parent.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from precaudit._torch import (
    cudnn_tf32_readable,
    get_fp32_precision,
    read_cudnn_tf32,
    set_cudnn_tf32,
    set_cudnn_tf32_alone,
    set_fp32_precision,
)

_PARENTS = (("generic", "all"), ("cuda", "all"), ("mkldnn", "all"))
_CUDA = tuple(("cuda", op) for op in ("matmul", "conv", "rnn"))
_CPU = tuple(("mkldnn", op) for op in ("matmul", "conv", "rnn"))
_CUDNN = _CUDA[1:]
_UNTOUCHED = "untouched"


@dataclass(frozen=True)
class Flags:
    matmul: str
    cudnn_tf32: bool
    tree: dict[tuple[str, str], str]

    def apply(self) -> None:
        # Where cuDNN's flags were set in the meantime, TF32 is the nearest to their first state.
        untouched = [flag for flag in _untouched() if self.tree[flag] == _UNTOUCHED]
        # The older setters also write to the tree, so they go first.
        torch.set_float32_matmul_precision(self.matmul)
        if untouched:
            set_cudnn_tf32_alone(self.cudnn_tf32)
        else:
            set_cudnn_tf32(self.cudnn_tf32)
        for flag, value in self.tree.items():
            if flag not in untouched:
                set_fp32_precision(*flag, "tf32" if value == _UNTOUCHED else value)


def _untouched() -> list[tuple[str, str]]:
    """Those of cuDNN's flags that nobody has set. Finding out overwrites their parents."""
    set_fp32_precision("generic", "all", "none")
    readings = []
    for parent in ("ieee", "none"):
        set_fp32_precision("cuda", "all", parent)
        readings.append([get_fp32_precision(*flag) for flag in _CUDNN])
    return [flag for flag, *read in zip(_CUDNN, *readings, strict=True) if read == ["ieee", "tf32"]]


def _take() -> Flags:
    """The current flags. Reading them overwrites them, so the caller must apply some afterwards."""
    tree = {}
    for flag in _PARENTS:
        tree[flag] = get_fp32_precision(*flag)
        set_fp32_precision(*flag, "none")
    untouched = _untouched()
    for flag in (*_CUDA, *_CPU):
        tree[flag] = _UNTOUCHED if flag in untouched else get_fp32_precision(*flag)
        if flag not in untouched:
            set_fp32_precision(*flag, "ieee")
    # The older setter writes both of cuDNN's flags, so if one is untouched it has never been called.
    return Flags(torch.get_float32_matmul_precision(), bool(untouched) or _older_cudnn_flag(), tree)


def _older_cudnn_flag() -> bool:
    try:
        return read_cudnn_tf32()
    except RuntimeError:  # it disagrees with the "ieee" just written
        return True


def in_effect() -> Flags:
    """What each flag now reads as. Applied in any process, they make it compute as this one does."""
    tree = {flag: get_fp32_precision(*flag) for flag in (*_PARENTS, *_CUDA, *_CPU)}
    before = _take()
    before.apply()
    return Flags(before.matmul, tree["cuda", "conv"] == "tf32", tree)


@contextmanager
def tf32_allowed(allowed: bool) -> Iterator[None]:
    """Allow or forbid TF32 on CUDA. The CPU's own shortcuts, such as bf16 for fp32 matmuls, are off."""
    before, choice = _take(), "tf32" if allowed else "ieee"
    try:
        tree = dict.fromkeys(_CUDA, choice) | dict.fromkeys(_CPU, "ieee")
        if untouched := [flag for flag in _CUDNN if before.tree[flag] == _UNTOUCHED]:
            tree |= dict.fromkeys(untouched, _UNTOUCHED) | {("cuda", "all"): choice}
        Flags("high" if allowed else "highest", allowed, tree).apply()
        with cudnn_tf32_readable():
            yield
    finally:
        before.apply()

"""Bugs that are planted in a kernel's source, in memory, for the length of a block."""

import inspect
import re
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import triton.language as tl


class Bug(NamedTuple):
    pattern: str
    replacement: str
    kind: str
    """ "formula" is wrong in any format, "narrow" only below fp64, and "fp16" only rounds more."""


_STORE = r"tl\.store\("
BUGS = {
    "every result 0.01% too large": Bug(_STORE, "planted.store(planted.scaled, ", "formula"),
    "ten times the epsilon": Bug(r"\+ eps\b", "+ 10 * eps", "formula"),
    "a divisor off by one": Bug(r"/ (n_cols|N|D|hidden_size)\b", r"/ (\1 + 1)", "formula"),
    "5% too large, except in fp64": Bug(_STORE, "planted.store(planted.narrowly_wrong, ", "narrow"),
    "results pass through fp16": Bug(_STORE, "planted.store(planted.through_fp16, ", "fp16"),
}


class Planted:
    @staticmethod
    def store(change, pointer, value, *args, **kwargs):
        is_float = isinstance(value, tl.tensor) and value.dtype.is_floating()
        tl.store(pointer, change(value) if is_float else value, *args, **kwargs)

    @staticmethod
    def scaled(value):
        return value.to(tl.float32) * 1.0001

    @staticmethod
    def narrowly_wrong(value):
        return value if value.dtype == tl.float64 else value * 1.05

    @staticmethod
    def through_fp16(value):
        return value.to(tl.float16).to(value.dtype)


def applies(bug, kernel):
    return re.search(bug.pattern, inspect.getsource(kernel.fn)) is not None


@contextmanager
def planted(bug, kernel):
    """`kernel` is an `InterpretedFunction`."""
    rewriter = kernel.rewriter
    read = rewriter._prepare_source
    with (
        mock.patch.object(rewriter, "_prepare_source", lambda lines: re.sub(*bug[:2], read(lines))),
        mock.patch.dict(kernel.rewritten_fn),
    ):
        kernel.fn.__globals__["planted"] = Planted
        kernel.rewritten_fn.pop(kernel.fn, None)
        yield

"""Torch's own pool of threads. They spin for a while after each op, so any others would compete with them."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

import torch

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_Item = TypeVar("_Item")
_Found = TypeVar("_Found")


def parallel_map(work: Callable[[_Item], _Found], items: Sequence[_Item]) -> list[_Found]:
    """`work` gains from the threads only if it releases the GIL. It must run no op of torch's."""
    found: dict[int, _Found] = {}
    errors: list[BaseException] = []

    def run(start: int, stop: int, _: object) -> None:
        try:
            for i in range(start, stop):
                found[i] = work(items[i])
        except BaseException as error:  # ctypes would only print it
            errors.append(error)

    _parallel_for()(0, len(items), 1, _Callback(run), None)
    if errors:
        raise errors[0]
    # A signal's handler can raise before `run` has begun, and then its items are left over.
    return [found[i] if i in found else work(item) for i, item in enumerate(items)]


@cache
def _parallel_for() -> Any:
    """A part of torch's stable C interface. Except on Windows, the extension module leads to it."""
    function = ctypes.CDLL(
        "torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__
    ).torch_parallel_for
    function.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, _Callback, ctypes.c_void_p]
    return function

"""The same random numbers in every precision mode.

From one seed, a 16-bit tensor gets other numbers than an fp32 one, not the same ones rounded.
"""

from typing import Any

import torch
from torch import Tensor

from precaudit import _torch

_NARROW = (torch.float16, torch.bfloat16)
_DRAWS = """bernoulli bernoulli_ cauchy_ exponential_ geometric_ log_normal_ multinomial native_dropout normal
    normal_ poisson rand rand_like randn randn_like uniform_"""
_PACKETS = {getattr(torch.ops.aten, name) for name in _DRAWS.split()}


class DrawsInFp32(_torch.QuickMode):
    """Makes each 16-bit draw in fp32 and rounds it. Entered inside a trace, the shadow gets the fp32 draw."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with _torch.lazy_views_restored():
            if getattr(func, "overloadpacket", None) in _PACKETS and "out" not in kwargs:
                dtype = kwargs.get("dtype") or next((x.dtype for x in args if isinstance(x, Tensor)), None)
                if dtype in _NARROW:
                    return _draw(func, args, kwargs, dtype)
            return func(*args, **kwargs)


def _draw(func: Any, args: Any, kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
    name = func.overloadpacket.__name__
    wide = list(args)
    if name.endswith("_"):  # the old values are not read, and are often those of `empty`
        wide[0] = torch.empty_like(args[0], dtype=torch.float32)
    if name.endswith("_like") or "dtype" in kwargs:
        kwargs = kwargs | {"dtype": torch.float32}
    else:
        wide = [x.float() if isinstance(x, Tensor) and x.dtype in _NARROW else x for x in wide]
    drawn = func(*wide, **kwargs)
    if name in ("rand", "rand_like") or (name == "uniform_" and tuple(args[1:]) in ((), (0,), (0, 1))):
        drawn = drawn.clamp(max=1 - torch.finfo(dtype).eps / 2)  # rounding must not carry it up to 1
    if name.endswith("_"):
        return args[0].copy_(drawn)
    return _torch.tree_map(lambda x: x.to(dtype) if x.is_floating_point() else x, drawn)

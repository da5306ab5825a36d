"""What rounding can do to a reference's results: it runs again, with each op's rounding error redrawn.

The noise follows each element's real error. So it is large after a cancellation, flips the decisions that
are near an edge, and leaves exact results alone.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.intercept import op_info
from precaudit.capture.intercept.op_info import Way
from precaudit.capture.measure import reference
from precaudit.numerics.formats import FP32
from precaudit.rules import decisions
from precaudit.rules.call import Call, is_inexact

_WIDE, _NARROW = 16, 2
"""The noise as a multiple of the real error. Kernels in fp32 differ in their algorithms. Those for 16-bit
tensors compute in fp32, so that any two of them err alike."""


class Noise(_torch.QuickMode):
    def __init__(self, number: int, *, in_backward: bool = True) -> None:
        """Runs 0 and 1 get opposite noise, and so on: one of each pair crosses an edge that is in reach."""
        super().__init__()
        self.generator = torch.Generator().manual_seed(number // 2)
        self.sign = -1 if number % 2 else 1
        self.in_backward = in_backward
        self.unsure = False
        """A ranking op chose among equal elements, or an op got no noise. Any gap may then be harmless."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, _torch.OpOverload):
            kernel = _torch.dense_kernel(func)
            self.unsure |= kernel is None
            with _torch.with_modes([*_torch.active_modes(), self] if kernel else _torch.active_modes()):
                return (kernel or func)(*args, **kwargs)
        info = op_info.info_for(func)
        if info.way is Way.OPEN and info.kernel:
            with _torch.with_modes([*_torch.active_modes(), self]):
                return _torch.call_kernel(func, info.kernel, args, kwargs)
        if info.way is not Way.AUDIT:
            return func(*args, **kwargs)
        call, rule, parts = Call.bind(func, args, kwargs), info.rule, []
        with self._attempt():
            self.unsure |= decisions.is_ranking(call.op) and bool(decisions.ties(call))
            for part in rule.split(call) if rule.split else (call,):
                resolved = rule.resolve(part) if rule.resolve else part
                parts.append((part, reference.cut(resolved, rule).call))
        returned = func(*args, **kwargs)
        with self._attempt():
            for i, (part, wide) in enumerate(parts):
                results = rule.results(part, returned[i : i + 1] if rule.split and returned else returned)
                if rule.drawn:
                    wide = wide.replace(**rule.drawn(wide, returned))
                for name, exact in reference.evaluate(wide, rule, results).items() if results else ():
                    if name in results and is_inexact(results[name]):
                        self._shake(results[name], exact, part)
        return returned

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        try:
            with _torch.no_dispatch(), _torch.lazy_views_restored():
                yield
        except torch.OutOfMemoryError:
            raise  # the region is then listed as unchecked, where doubt alone would leave no word
        except Exception:
            self.unsure = True

    def _shake(self, real: Tensor, exact: Tensor, call: Call) -> None:
        if real.is_complex():
            real, exact = torch.view_as_real(real), torch.view_as_real(exact.resolve_conj())
        before = real.double()
        error = (before - exact).nan_to_num_(0, 0, 0).abs_()
        if not error.numel() or not error.max():
            return
        wide = real.element_size() >= 4
        # Eager code adds pairwise. Another kernel may add one term after the other.
        terms = max((t.numel() for t in call.tensors()), default=1) / real.numel()
        if wide and terms > _WIDE:
            unit = FP32.unit_roundoff if real.dtype is torch.float32 else 2.0**-53
            error += exact.nan_to_num(0, 0, 0).abs_() * (unit * math.sqrt(terms) / _WIDE)
        noise = torch.randn(real.shape, generator=self.generator, device="cpu").to(real.device)
        real.copy_(error.mul_(noise.mul_(self.sign * (_WIDE if wide else _NARROW))).add_(before))

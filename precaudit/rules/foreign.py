"""The reference of another library's op that has no rule: its own kernel, on fp64 arguments."""

from typing import Any

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.rules import domains
from precaudit.rules.call import BEFORE, Call, is_inexact, tensors_in, wide_dtype
from precaudit.rules.random import DRAWS_INSIDE
from precaudit.rules.registry import Rule, Unsupported, protected

aten = torch.ops.aten

_ROUNDS = "it rounds to {} even on fp64 arguments; give it a rule with register_rule"
_IGNORES_DIGITS = "its result ignores the last digits of fp64 arguments; give it a rule with register_rule"
_KEEPS_NUMBERS = (
    "it keeps numbers from one call to the next, which have no shadow, so it was not repeated; "
    "pass them as tensors"
)
_FILLED_ELSEWHERE = (aten.lift_fresh, aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided)
_NUDGE = 2.0**-44
"""Shows in an fp64 result, and changes the fp32 value of one input in a million."""


class Casts(_torch.QuickMode):
    """Sees the narrow formats that a kernel asks for, as in `x.float()`, and can give it fp64 instead.

    A Triton kernel that is launched under this mode runs as its twin.
    """

    def __init__(self, *, widen: bool) -> None:
        super().__init__()
        self.widen = widen
        self.asked: set[torch.dtype] = set()
        self.opaque = False
        """A tensor came from NumPy, or was allocated for compiled code to fill."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.opaque |= func.overloadpacket in _FILLED_ELSEWHERE
        kwargs = {name: self._seen(value) for name, value in (kwargs or {}).items()}
        if func.overloadpacket is not aten.view:  # which reads bits, and rounds nothing
            args = [*map(self._seen, args)]
        return domains.run(func, args, kwargs)

    def _seen(self, value: Any) -> Any:
        if not isinstance(value, torch.dtype) or wide_dtype(value) is value:
            return value
        self.asked.add(value)
        return wide_dtype(value) if self.widen else value


def _reference(call: Call) -> Any:
    """Many kernels cast to fp32 whatever they are given. As anywhere in a shadow, the cast is skipped."""
    if call[BEFORE].has_drawn():
        raise Unsupported(DRAWS_INSIDE)
    if call[BEFORE].has_lost_numbers():
        raise Unsupported(_KEEPS_NUMBERS)
    trial = call.map(Tensor.clone)
    with _torch.only_mode(casts := Casts(widen=False)):
        plain = trial.run_kernel()
    narrow_result = any(wide_dtype(t.dtype) is not t.dtype for t in tensors_in(plain))
    if casts.opaque and not (narrow_result or casts.asked) and _ignores_digits(call, _results(trial, plain)):
        raise Unsupported(_IGNORES_DIGITS)
    if narrow_result or not (casts.asked or call.op.written):
        return plain
    final = protected(call)
    with _torch.only_mode(Casts(widen=True)):
        widened = final.run_kernel()
    if casts.asked:
        coarsest = max(casts.asked, key=lambda dtype: torch.finfo(dtype).eps)
        pairs = zip(_results(trial, plain), _results(final, widened), strict=True)
        # Compiled code may read the widened memory as fp32 all the same, and return nonsense.
        if not all(_is_near(x, y) for x, y in pairs if is_inexact(x)):
            raise Unsupported(_ROUNDS.format(coarsest))
    return widened


def _ignores_digits(call: Call, results: list[Tensor]) -> bool:
    """Whether the kernel rounds out of sight, as by NumPy's `astype`. Its shadow would be rounded too."""
    if not any(is_inexact(t) and t.count_nonzero() for t in call.tensors()):
        return False
    nudged = call.map(_nudged)
    changed = total = 0
    with _torch.only_mode(Casts(widen=False)):
        returned = nudged.run_kernel()
    for x, y in zip(results, _results(nudged, returned), strict=True):
        if is_inexact(x) and x.shape == y.shape:
            changed, total = changed + int((x != y).sum()), total + int(x.count_nonzero())
    return changed < total / 20


def _nudged(tensor: Tensor) -> Tensor:
    """Not by one factor, which a normalisation would take out again."""
    if not is_inexact(tensor):
        return tensor.clone()
    steps = torch.arange(tensor.numel(), dtype=torch.float64, device=tensor.device).view(tensor.shape) % 7 + 1
    return tensor.clone().mul_(1 + steps * _NUDGE)


def _results(call: Call, returned: Any) -> list[Tensor]:
    return tensors_in([returned, *(call.args.get(name) for name in call.op.written)])


def _is_near(x: Tensor, y: Tensor) -> bool:
    x, y = x.nan_to_num(0, 0, 0), y.nan_to_num(0, 0, 0)
    return x.shape == y.shape and bool((x - y).norm() <= x.norm() / 2)


REPLAY_FOREIGN = Rule(_reference, resolve=Call.with_state)

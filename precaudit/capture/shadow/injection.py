"""Adding the own errors of chosen ops to the shadow, which then shows what they alone do to every result."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from precaudit import _torch
from precaudit.capture.intercept import op_info
from precaudit.capture.measure import reference
from precaudit.capture.shadow import memory
from precaudit.capture.shadow.provenance import Provenance
from precaudit.rules.call import Call
from precaudit.rules.registry import Rule

Key = tuple[int, int, str]
"""One result in a run that repeats: the call's number, the position in its lists, and its name."""


class Injector(_torch.QuickMode):
    """Entered inside a trace. The real run is untouched, so every repetition of it makes the same errors."""

    def __init__(self, provenance: Provenance, weights: Mapping[Key, float]) -> None:
        super().__init__()
        self._provenance, self._weights = provenance, weights
        self._chosen = {call for call, _, _ in weights}
        self._calls = 0
        self.keys: dict[int, Key] = {}
        """The key of each of the trace's nodes."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(_torch.has_own_dispatch, types)):
            return NotImplemented
        if not isinstance(func, _torch.OpOverload) or op_info.info_for(func).way is not op_info.Way.AUDIT:
            return func(*args, **kwargs)
        rule, call = op_info.info_for(func).rule, Call.bind(func, args, kwargs)
        if not all(map(_torch.has_memory, call.tensors())):
            return func(*args, **kwargs)
        number = self._calls = self._calls + 1
        chosen = number in self._chosen
        with _torch.unobserved():
            parts = rule.split(call) if rule.split else [call]
            parts = [rule.resolve(part) if rule.resolve else part for part in parts]
            early = [reference.cut(part, rule) if chosen and rule.written(part) else None for part in parts]
        returned = func(*args, **kwargs)
        with _torch.unobserved(), _torch.lazy_views_restored():
            for i, (part, cut) in enumerate(zip(parts, early, strict=True)):
                own = returned[i : i + 1] if rule.split and returned is not None else returned
                results = {n: t for n, t in rule.results(part, own).items() if _torch.has_memory(t)}
                for name, real in results.items():
                    if (node := self._provenance.memory.state(real).node) is not None:
                        self.keys[node] = number, i, name
                weights = {n: w for n in results if (w := self._weights.get((number, i, n)))}
                if weights:
                    drawn = part.replace(**rule.drawn(part, own)) if rule.drawn else part
                    self._inject(cut or reference.cut(drawn, rule), rule, results, weights)
        return returned

    def _inject(
        self, cut: reference.Cut, rule: Rule, results: dict[str, Tensor], weights: dict[str, float]
    ) -> None:
        exact = reference.run_wide(cut.call, rule, results)
        for name, weight in weights.items():
            real = results[name]
            error = (real - exact[name]).nan_to_num_(0, 0, 0)  # a mask that became -inf is no error
            memory.writable(real, self._provenance.memory.state(real)).add_(error, alpha=weight)

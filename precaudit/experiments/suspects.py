"""A cheap guess at which modules add most error. It only orders the search of `advise`."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from precaudit import _torch
from precaudit.experiments.module_errors import named_floats
from precaudit.experiments.results import error

_SAMPLE = 2048
_CALLS = 8


class Boundaries:
    """Samples of what enters and leaves each module that one run calls."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self._names = {id(module): name for name, module in reversed(modules.items())}
        self.inputs: dict[str, list[Tensor | None]] = defaultdict(list)
        self.outputs: dict[str, list[Tensor | None]] = defaultdict(list)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(lambda module, args: self._keep(self.inputs, module, args)),
            register_module_forward_hook(
                lambda module, args, output: self._keep(self.outputs, module, output)
            ),
        ):
            yield

    def _keep(self, side: dict[str, list[Tensor | None]], module: nn.Module, value: Any) -> None:
        if (name := self._names.get(id(module))) is None or len(side[name]) >= _CALLS:
            return
        tensor = next(iter(named_floats(value).values()), None)
        with _torch.unobserved():
            if tensor is not None:
                tensor = tensor.reshape(-1)[:: tensor.numel() // _SAMPLE | 1].double().clone()
            side[name].append(tensor)


def ranked(wide: Boundaries, narrow: Boundaries) -> list[str]:
    """The modules that ran: leaves by how much error they add, then containers, the smallest first."""
    names = list(dict.fromkeys([*wide.inputs, *narrow.inputs]))
    inside: dict[str, int] = defaultdict(int)
    for name in filter(None, names):
        path = name.split(".")
        for depth in range(len(path)):
            inside[".".join(path[:depth])] += 1

    def added(name: str) -> float:
        before, after = (
            _error(narrow.inputs[name], wide.inputs[name]),
            _error(narrow.outputs[name], wide.outputs[name]),
        )
        return 0.0 if before == math.inf else after * after - before * before

    return sorted(names, key=lambda name: (name == "", inside[name], -added(name)))


def _error(actual: list[Tensor | None], reference: list[Tensor | None]) -> float:
    pairs = zip(actual, reference, strict=False)
    return max((error({"": a}, {"": b}) for a, b in pairs if a is not None and b is not None), default=0.0)

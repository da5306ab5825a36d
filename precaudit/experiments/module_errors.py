"""Errors by module: of outputs, of gradients, and of each module's own ops."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook

from precaudit import _torch
from precaudit.experiments.errors import error_of, error_stats, norm, relative_error
from precaudit.numerics.formats import FP32, get_format
from precaudit.numerics.stats import correct_bits, relative
from precaudit.records.ops import ErrorStats, OpRecord
from precaudit.records.sweep import ModuleError

_SAMPLE = 1 << 18
"""About how many gradient elements the ULP figures come from."""


def named_floats(value: Any, path: str = "") -> dict[str, Tensor]:
    """The floating-point tensors in a nest of tuples, lists, mappings and dataclasses, by path."""
    if isinstance(value, Tensor):
        if value.is_complex():
            with _torch.unobserved():
                value = torch.view_as_real(value.resolve_conj())
        dense = value.layout == torch.strided and not value.is_nested
        return {path or "output": value} if value.is_floating_point() and dense and value.numel() else {}
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, Mapping):
        items = value.items()
    elif is_dataclass(value):
        items = ((field.name, getattr(value, field.name)) for field in fields(value))
    elif isinstance(value, list | tuple):
        items = zip(getattr(value, "_fields", range(len(value))), value, strict=True)
    found: dict[str, Tensor] = {}
    for key, item in items:
        found |= named_floats(item, f"{path}.{key}" if path else str(key))
    return found


class OutputWatch:
    """Measures what each module returns against its shadow, and keeps the model's first output."""

    def __init__(self, model: nn.Module, shadow: Callable[[Tensor], Tensor]) -> None:
        self._model, self._shadow = model, shadow
        self._names = {id(module): name for name, module in model.named_modules()}
        self.errors: dict[str, float] = {}
        self.outputs: dict[str, Tensor] = {}
        self.shadows: dict[str, Tensor] = {}
        self.relu_flipped = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        # A hook on the module itself would switch off the fast path of torch's transformer layers.
        with register_module_forward_hook(self._returned):
            yield

    def keep(self, tensors: dict[str, Tensor]) -> None:
        """Copied at once, because later code may change them in place."""
        shadows = {name: self._shadow(tensor) for name, tensor in tensors.items()}
        with _torch.unobserved():
            self.outputs = {name: tensor.detach().clone() for name, tensor in tensors.items()}
            self.shadows = {name: shadow.clone() for name, shadow in shadows.items()}

    def _returned(self, module: nn.Module, args: Any, output: Any) -> None:
        if (name := self._names.get(id(module))) is None:
            return
        tensors = named_floats(output)
        if module is self._model and not self.outputs:
            self.keep(tensors)
        for tensor in tensors.values():
            shadow = self._shadow(tensor)
            with _torch.unobserved():
                self.errors[name] = max(self.errors.get(name, 0.0), relative_error(tensor, shadow))
                if isinstance(module, nn.ReLU) and not self.relu_flipped:
                    self.relu_flipped = not torch.equal(tensor > 0, shadow > 0)


def gradient_errors(
    gradients: dict[str, Tensor], references: dict[str, Tensor]
) -> tuple[ErrorStats, dict[str, float]]:
    """The error of all gradients as one vector, and of each module's. A missing gradient counts as zero."""
    total = sum(reference.numel() for reference in references.values())
    stride = total // _SAMPLE | 1
    norms: dict[str, list[tuple[float, float]]] = {}
    actuals, truths, largest = [], [], 0.0
    for name, reference in references.items():
        actual = gradients[name] if name in gradients else torch.zeros_like(reference)
        error, finite = error_of(actual, reference)
        norms.setdefault(name.rpartition(".")[0], []).append((norm(error), norm(finite)))
        largest = max(largest, float(error.abs_().max()))
        actuals.append(actual.flatten()[::stride].cpu().double())
        truths.append(reference.flatten()[::stride].cpu())

    def together(pairs: Iterable[tuple[float, float]]) -> float:
        return relative(*(math.hypot(*column) for column in zip(*pairs, strict=True)))

    rel = together(pair for pairs in norms.values() for pair in pairs)
    stats = error_stats(torch.cat(actuals), torch.cat(truths), FP32)
    stats = replace(
        stats,
        rel=rel,
        max_abs=largest,
        bits=float(correct_bits(rel, FP32)),
        sampled=stride > 1,
        worst_index=(),
    )
    return stats, {module: together(pairs) for module, pairs in norms.items()}


def narrowest(ops: Iterable[OpRecord]) -> str | None:
    formats = {get_format(op.effective_format) for op in ops}
    return min(formats, key=lambda fmt: (fmt.precision, fmt.emax)).name if formats else None


def by_module(
    model: nn.Module, forward: list[OpRecord], outputs: dict[str, float], gradients: dict[str, float]
) -> dict[str, ModuleError]:
    """Every module that ran or has gradients."""
    ran: dict[str, list[OpRecord]] = {}
    for op in forward:
        ran.setdefault(op.site.module, []).append(op)
    return {
        name: ModuleError(
            output=outputs.get(name),
            gradient=gradients.get(name),
            own=max((op.own.rel for op in ran.get(name, ())), default=None),
            effective_format=narrowest(ran.get(name, ())),
        )
        for name, _ in model.named_modules()
        if name in outputs or name in gradients or name in ran
    }

"""Measuring elementwise ops together. An optimizer runs the same few on every parameter.

Each call only copies its sample. Later the samples of like calls are joined end to end, and one fp64
reference serves them all. The records are those that `measure` would give one by one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from precaudit.capture import measure
from precaudit.capture.samples import Sample
from precaudit.numerics.formats import BF16, FP16, FP32
from precaudit.records.ops import Site
from precaudit.rules import rule_for
from precaudit.rules.call import Call
from precaudit.rules.registry import Rule
from precaudit.rules.sampling import SMALL, WHOLE, Piece, Selector, sample_of

# Not fp64: a vectorised loop and its tail can differ in the last bit, which would look like an op's error.
_FORMATS = {torch.float32: FP32, torch.float16: FP16, torch.bfloat16: BF16}


@dataclass(slots=True)
class Operands:
    """Copies of the sampled elements of a call's tensors. It keeps none of the run's own alive."""

    call: Call
    selector: Selector
    scalars: str
    """The other arguments as text, which tells 0.0 from -0.0 and 1 from 1.0."""


@dataclass(slots=True)
class Deferred:
    """One call that waits for its reference."""

    site: Site
    node: int
    output: str
    shape: tuple[int, ...]
    operands: Operands
    rows: dict[str, Tensor]
    """What needs no reference: "real" and, where known, "shadow" and "was"."""
    extremes: Tensor | None

    def kind(self) -> tuple[Any, ...]:
        """Calls of one kind can be joined."""
        real, operands = self.rows["real"], self.operands
        return operands.call.op, operands.scalars, real.dtype, real.device, *self.rows


def take(call: Call, rule: Rule) -> Operands | None:
    """Sample a call's operands, if it is arithmetic on tensors that are all alike."""
    if not rule.elementwise or rule.moves or rule.scale is None or call.op.outs:
        return None
    first, *others = call.tensors()
    dtype, shape, count = first.dtype, first.shape, first.numel()
    if dtype not in _FORMATS or not count:
        return None
    for other in others:
        if other.dtype is not dtype or other.shape != shape or other.device != first.device:
            return None
        if count > SMALL and other.stride() != first.stride():
            return None
    selector, args, scalars = sample_of(first), dict(call.args), {}
    for name, value in args.items():
        if isinstance(value, complex):
            return None
        if isinstance(value, Tensor):
            args[name] = copy(value, selector)
        elif isinstance(value, (list, tuple)) and name in call.op.tensors:
            args[name] = [copy(value[0], selector)]
        else:
            scalars[name] = value
    return Operands(Call(call.op, args), selector, repr(scalars))


def defer(
    site: Site,
    node: int,
    name: str,
    operands: Operands,
    real: Tensor,
    shadow: Tensor | None,
    was: Tensor | None,
) -> Deferred:
    """Sample a call's result. `was` is the sample of the shadow that an in-place op replaced."""
    selector = operands.selector
    rows = {"real": copy(real, selector)}
    if shadow is not None:
        rows["shadow"] = copy(shadow, selector)
    if was is not None:
        rows["was"] = was
    extremes = None if selector is WHOLE else measure.extremes(real, shadow)
    return Deferred(site, node, name, tuple(real.shape), operands, rows, extremes)


def copy(tensor: Tensor, selector: Selector) -> Tensor:
    """The sampled elements as a vector of their own."""
    if selector is WHOLE and tensor.is_contiguous():
        return torch.as_strided_copy(tensor, (tensor.numel(),), (1,))
    return selector(tensor).flatten().clone()


def samples(calls: list[Deferred]) -> Iterator[Sample]:
    """Evaluate calls of one kind."""
    first = calls[0]
    known = {name: torch.cat([call.rows[name] for call in calls]) for name in first.rows}
    dtype, wide = known["real"].dtype, _joined([call.operands.call for call in calls])
    cuts, results = [measure.Cut(Piece(), wide)], {first.output: known["real"]}
    found = dict(measure.references(cuts, rule_for(wide.op), results))[first.output]
    rows = found.rows | known
    if wide.op.written:
        rows["before"] = wide.tensors()[0]
    layout, fmt = tuple(rows), _FORMATS[dtype]
    parts = measure.stack(list(rows.values())).split([call.rows["real"].numel() for call in calls], 1)
    for call, part in zip(calls, parts, strict=True):
        yield Sample(
            site=call.site,
            node=call.node,
            output=call.output,
            dtype=dtype,
            shape=call.shape,
            format=fmt,
            operand_format=fmt,
            layout=layout,
            rows=part,
            selector=call.operands.selector,
            scale=found.scale,
            extremes=call.extremes,
        )


def _joined(calls: list[Call]) -> Call:
    """One fp64 call on the operands of all."""
    args = dict(calls[0].args)
    for name, value in args.items():
        if isinstance(value, Tensor):
            args[name] = torch.cat([call.args[name] for call in calls]).double()
        elif isinstance(value, list) and name in calls[0].op.tensors:
            args[name] = [torch.cat([call.args[name][0] for call in calls]).double()]
    return Call(calls[0].op, args)

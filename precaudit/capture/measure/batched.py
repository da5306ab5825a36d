"""Measuring elementwise ops together. An optimizer runs the same few on every parameter.

Each call only copies its sample. Later the samples of like calls are joined end to end, and one fp64
reference serves them all. The records are those that `measure` would give one by one.
"""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.devices.staging import Staging
from precaudit.capture.measure import reference
from precaudit.capture.measure.samples import Extremes, Sample
from precaudit.numerics.formats import BF16, FP16, FP32
from precaudit.records.ops import Site
from precaudit.rules import rule_for
from precaudit.rules.call import Call, tensors_in
from precaudit.rules.registry import Rule
from precaudit.rules.sampling import SMALL, WHOLE, Piece, Selector, sample_of

# Not fp64: a vectorised loop and its tail can differ in the last bit, which would look like an op's error.
_FORMATS = {torch.float32: FP32, torch.float16: FP16, torch.bfloat16: BF16}


class Operands(NamedTuple):
    """A call with copies of its tensors' sampled elements. It keeps none of the run's own alive."""

    call: Call
    dtype: torch.dtype
    selector: Selector
    scalars: str
    """The other arguments as text, which tells 0.0 from -0.0 and 1 from 1.0."""


class Result(NamedTuple):
    site: Site
    node: int
    shape: tuple[int, ...]
    selector: Selector
    extremes: Extremes | None


def take(call: Call, rule: Rule, staging: Staging) -> Operands | None:
    """Sample a call's operands, if it is arithmetic on tensors that are all alike."""
    if not rule.elementwise or rule.moves or rule.scale is None or call.op.outs or not call.tensors():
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
        if isinstance(value, Tensor):
            if rule.split:  # beside lists, a tensor stands for one number
                return None
            args[name] = copy(value, selector, staging)
        elif isinstance(value, (list, tuple)) and name in call.op.tensors:
            args[name] = [copy(value[0], selector, staging)]
        elif isinstance(value, complex):
            return None
        else:
            scalars[name] = value
    return Operands(Call(call.op, args), dtype, selector, repr(scalars))


def copy(tensor: Tensor, selector: Selector, staging: Staging) -> Tensor:
    """The sampled elements on the host, in any shape. A GPU's keep their dtype until they have arrived."""
    part = tensor if selector is WHOLE else selector(tensor)
    if not part.is_cpu:
        return staging.take(part.flatten())
    # A later cast could meet another `set_flush_denormal`.
    return part.clone() if part.dtype is torch.float64 else part.double()


class Batch:
    """Calls of one op with the same scalars and dtype, which wait for their reference."""

    def __init__(self, call: Call, dtype: torch.dtype, output: str) -> None:
        self.call, self.dtype, self.output = call, dtype, output
        self.results: list[Result] = []
        self._operands: dict[str, list[Tensor]] = {
            n: [] for n in call.op.tensors if tensors_in(call.args.get(n))
        }
        self._rows: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, result: Result, call: Call, rows: dict[str, Tensor]) -> None:
        """`rows` are those that need no reference: "real" and, where known, "shadow" and "was"."""
        self.results.append(result)
        for parts, tensor in zip(self._operands.values(), call.tensors(), strict=True):
            parts.append(tensor)
        for name, row in rows.items():
            self._rows[name].append(row)

    def samples(self) -> list[Sample]:
        known = {name: _torch.end_to_end(parts).double() for name, parts in self._rows.items()}
        dtype, wide = self.dtype, self._joined()
        cuts, results = [reference.Cut(Piece(), wide)], {self.output: known["real"]}
        found = dict(reference.references(cuts, rule_for(wide.op), results))[self.output]
        rows = found.rows | known
        if wide.op.written:
            rows["before"] = wide.tensors()[0]
        layout, fmt = tuple(rows), _FORMATS[dtype]
        parts = torch.stack(list(rows.values())).split(list(map(Tensor.numel, self._rows["real"])), 1)
        kind = {"output": self.output, "dtype": dtype, "layout": layout, "scale": found.scale}
        kind |= dict.fromkeys(("format", "operand_format", "working_format"), fmt)
        return [
            Sample(**result._asdict(), **kind, rows=part)  # type: ignore[arg-type]
            for result, part in zip(self.results, parts, strict=True)
        ]

    def _joined(self) -> Call:
        """One fp64 call on the operands of all."""
        args = dict(self.call.args)
        for name, parts in self._operands.items():
            joined = _torch.end_to_end(parts).double()
            args[name] = joined if isinstance(args[name], Tensor) else [joined]
        return Call(self.call.op, args)

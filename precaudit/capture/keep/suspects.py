"""Deciding, while an op's inputs are still there, whether to keep them.

An op's record is made only at the flush. So each result on the CPU gets one quick look, and the few that
look unusual get their record early. A GPU's values are not on the host yet, and it is not waited for.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.keep import storages
from precaudit.capture.keep.ops import OpProgram, Subject, has_one_answer
from precaudit.capture.measure import batched, reference
from precaudit.capture.measure.own_error import OwnError
from precaudit.capture.measure.samples import Sample
from precaudit.capture.measure.tally import tally
from precaudit.capture.measure.watching import Watch
from precaudit.capture.record.builder import TraceBuilder
from precaudit.capture.scan import whole
from precaudit.capture.scan.whole import Whole
from precaudit.records.ops import Site
from precaudit.records.soundness import Soundness, soundness
from precaudit.rules.call import Call
from precaudit.rules.registry import Results, Rule
from precaudit.rules.sampling import WHOLE

Watched = Whole | Watch


class Suspect:
    """One call of an op, while it is being audited."""

    __slots__ = ("asked", "builder", "call", "chose_wrongly", "nodes", "resolved", "rule", "site")

    def __init__(self, builder: TraceBuilder, call: Call, rule: Rule, site: Site) -> None:
        self.builder, self.call, self.resolved, self.rule, self.site = builder, call, call, rule, site
        self.nodes: list[int] = []
        self.chose_wrongly = False
        self.asked: Call | None = None
        """If the user asked for this call: with copies of its inputs, should it change any."""

    def prepare(self, resolved: Call) -> None:
        keeper, self.resolved = self.builder.keeper, resolved
        if keeper.requests and keeper.is_asked_for(self.site):
            self.asked = resolved.map(Tensor.clone) if self.rule.written(resolved) else resolved

    def finish(
        self,
        own: OwnError | None,
        returned: Any,
        results: Results,
        given: list[Watched],
        error: Watched | None,
    ) -> None:
        """`given` and `error` are the errors of its inputs and its result, where they were watched."""
        keeper = self.builder.keeper
        if self.asked is not None:
            subject = Subject(self.call, self.asked, self.rule, returned, results)
            keeper.keep(self.site, tuple(self.nodes), partial(OpProgram, subject))
        elif keeper.watching:
            try:
                samples = self._samples(own, results, given, error) if own else []
                unusual = [sample for sample in samples if _looks_unusual(sample)]
                if unusual or self.chose_wrongly:
                    self._judge(unusual, Subject(self.call, self._before(own), self.rule, returned, results))
            except Exception:  # the flush meets the same failure, and lists it
                return

    def _samples(
        self, own: OwnError, results: Results, given: list[Watched], error: Watched | None
    ) -> list[Sample]:
        """The measured elements with their fp64 values. An elementwise op has none before the flush."""
        operands = own.operands
        if operands is None or own.real_row is None or own.samples:
            return own.samples
        ((name, real),) = results.items()
        if not real.is_cpu:
            return []
        if operands.selector is WHOLE:
            layouts = [(_torch.storage_id(t), t.stride(), t.storage_offset()) for t in self.call.tensors()]
            small = _Small(self.rule, operands, layouts, name, real.shape, own.real_row)
            self.builder.keeper.waiting[self.nodes[0]] = small.program
            return []
        if not _has_grown(error, given, reference.working_format(self.call, real).unit_roundoff):
            return []
        batch = batched.Batch(operands.call, operands.dtype, name)
        result = batched.Result(self.site, self.nodes[0], tuple(real.shape), operands.selector, None)
        batch.add(result, operands.call, {"real": own.real_row})
        return batch.samples()

    def _judge(self, unusual: list[Sample], subject: Subject) -> None:
        keeper = self.builder.keeper
        if keeper.has_fault_at(self.site) or not has_one_answer(self.call):
            return
        judged = Soundness.FAULTY
        if not self.chose_wrongly:
            judged = max(map(soundness, tally(unusual, self.builder.twins)))
        keeper.keep_fault(self.site, tuple(self.nodes), judged, partial(OpProgram, subject))

    def _before(self, own: OwnError | None) -> Call | None:
        """The call with the values that its inputs had, if the measurement has them."""
        call, written = self.resolved, self.rule.written(self.resolved)
        if not written:
            return call
        if own is not None and own.original is not own.call:
            return own.original
        if own is None or not own.cuts or own.cuts[0].piece.cuts or own.cuts[0].piece.changes:
            return None
        widened, changes = own.cuts[0].call, dict(call.args)
        for name in call.op.tensors:  # any input may share memory with what was written
            now = call.args.get(name)
            if isinstance(now, Tensor) and name not in call.op.outs:
                changes[name] = widened[name].to(now.dtype)
            elif isinstance(now, (list, tuple)) and name in written:
                changes[name] = [then.to(t.dtype) for t, then in zip(now, widened[name], strict=True)]
        return call.replace(**changes)


def _has_grown(error: Watched | None, given: list[Watched], floor: float) -> bool:
    causes = [cause for cause in given if isinstance(cause, Whole)]
    return isinstance(error, Whole) and whole.exceeds(error, causes, floor)


def _looks_unusual(sample: Sample) -> bool:
    """Whether the largest error is more than a few roundings of the largest element."""
    if not sample.verified:
        return False
    real, exact = _torch.as_array(sample.rows)[:2]  # at this size NumPy is several times quicker
    size = abs(real).max()
    if not size < 1e300:  # NumPy would warn of the infinities
        return True
    return not abs(real - exact).max() <= size * reference.usual_error(sample.format)


class _Small(NamedTuple):
    """A small elementwise op. Its batch has copies of all its operands, so it can be kept at the flush."""

    rule: Rule
    operands: batched.Operands
    layouts: list[tuple[int, tuple[int, ...], Any]]
    """Each operand's storage, strides and offset."""
    output: str
    shape: torch.Size
    real: Tensor

    def program(self) -> OpProgram:
        dtype, shape = self.operands.dtype, self.shape
        lengths: dict[int, int] = {}
        for storage, strides, offset in self.layouts:
            end = offset + 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
            lengths[storage] = max(end, lengths.get(storage, 0))
        memory = {storage: torch.zeros(n, dtype=dtype, device="cpu") for storage, n in lengths.items()}
        layouts = iter(self.layouts)

        def placed(values: Tensor) -> Tensor:
            storage, strides, offset = next(layouts)
            view = memory[storage].as_strided(shape, strides, offset)
            storages.fill(view, values)
            return view

        call, real = self.operands.call.map(placed), self.real.to(dtype).view(shape)
        return OpProgram(Subject(call, call, self.rule, real, {self.output: real}))

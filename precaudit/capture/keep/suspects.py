"""Deciding, while an op's inputs are still there, whether to keep them.

An op's record is made only at the flush. So each result on the CPU gets one quick look, and the few that
look unusual get their record early. A GPU's values are not on the host yet, and it is not waited for.
"""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.keep import storages
from precaudit.capture.keep.keeper import Keeper
from precaudit.capture.keep.ops import OpProgram, has_one_answer
from precaudit.capture.keep.ops import Subject as Subject
from precaudit.capture.measure import reference
from precaudit.capture.measure.columns import bound_factors
from precaudit.capture.measure.measurement import Measurement
from precaudit.capture.measure.own_error import OwnError
from precaudit.capture.measure.samples import Sample
from precaudit.capture.measure.tally import tally
from precaudit.records.ops import Site
from precaudit.records.soundness import Soundness, soundness
from precaudit.rules.call import Call

_largest = np.maximum.reduce
_DTYPE = attrgetter("dtype")


def consider(
    keeper: Keeper,
    site: Site,
    nodes: tuple[int, ...],
    subject: Subject,
    own: OwnError | None,
    asked: bool,
    chose_wrongly: bool,
) -> None:
    """Keep a call that has just run, if it was asked for or if its kernel is suspect."""
    if asked:
        keeper.keep(site, nodes, partial(OpProgram, subject))
    elif own is not None and own.setup.is_copied_whole:
        tensors = subject.call.tensors()
        getters: Any = _torch.storage_id, Tensor.stride, Tensor.storage_offset, _DTYPE
        layouts = list(zip(*map(map, getters, (tensors,) * 4), strict=True))
        keeper.waiting[nodes[0]] = partial(_from_copies, own.measurement, layouts)
    elif chose_wrongly or (own is not None and own.setup.on_cpu and own.samples):
        with suppress(Exception):  # the flush meets the same failure, and lists it
            _judge(keeper, site, nodes, subject, own, chose_wrongly)


def _judge(
    keeper: Keeper,
    site: Site,
    nodes: tuple[int, ...],
    subject: Subject,
    own: OwnError | None,
    chose_wrongly: bool,
) -> None:
    unusual = list(filter(_looks_unusual, own.samples)) if own and not chose_wrongly else []
    if not (unusual or chose_wrongly) or keeper.has_fault_at(site) or not has_one_answer(subject.call):
        return
    judged = Soundness.FAULTY if chose_wrongly else max(map(soundness, tally(unusual)))
    keeper.keep_fault(site, nodes, judged, partial(OpProgram, replace(subject, before=_before(subject, own))))


def _before(subject: Subject, own: OwnError | None) -> Call | None:
    """The call with the values that its inputs had, if the measurement has them."""
    call = subject.before
    if call is None or not subject.rule.written(call):
        return call
    if own is None:
        return None
    if own.original is not own.call:
        return own.original
    pieces = own.setup.pieces
    return own.measurement.cuts[0] if pieces and not (pieces[0].cuts or pieces[0].changes) else None


def _looks_unusual(sample: Sample) -> bool:
    """Whether the error is more than a few roundings of the largest element, and may be beyond its bound."""
    if not sample.verified:
        return False
    rows = _torch.as_array(sample.rows)  # at this size NumPy is several times quicker
    real, exact = rows[:2]
    size = _largest(np.abs(real))
    if not size < 1e300:  # NumPy would warn of the infinities
        return not np.array_equal(real, exact)
    error = np.abs(real - exact)
    if _largest(error) <= size * reference.usual_error(sample.format):
        return False
    if sample.scale is None or "magnitude" not in sample.layout or "before" in sample.layout:
        return True
    _, _, probable = bound_factors(sample.scale.terms, sample.scale.staged, sample.format)
    return not (error <= probable * rows[sample.layout.index("magnitude")]).all()


def _from_copies(measurement: Measurement, layouts: list[tuple[Any, ...]]) -> OpProgram:
    """The program of a small elementwise op, at the flush. Its measurement has all the operands, in fp64."""
    (call,), ((name, real),) = measurement.cuts, measurement.reals.items()
    lengths: dict[tuple[int, torch.dtype], int] = {}
    for values, (storage, strides, offset, dtype) in zip(call.tensors(), layouts, strict=True):
        end = offset + 1 + sum((n - 1) * stride for n, stride in zip(values.shape, strides, strict=True))
        lengths[storage, dtype] = max(end, lengths.get((storage, dtype), 0))
    memory = {key: torch.zeros(n, dtype=key[1], device="cpu") for key, n in lengths.items()}
    operands = []
    for values, (storage, strides, offset, dtype) in zip(call.tensors(), layouts, strict=True):
        operands.append(memory[storage, dtype].as_strided(values.shape, strides, offset))
        storages.fill(operands[-1], values)
    call, real = call.with_tensors(call.places(), operands), real.to(measurement.targets.blanks[name].dtype)
    return OpProgram(Subject(call, call, measurement.setup.rule, real, {name: real}))

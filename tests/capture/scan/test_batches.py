"""Small tensors that are summarised together get the values that they would alone."""

import math
from dataclasses import asdict

import numpy as np
import pytest
import torch

import precaudit
from precaudit.capture.devices.staging import Staging
from precaudit.capture.scan import batches, elements
from precaudit.capture.scan.summaries import Positions, Summaries
from precaudit.capture.scan.twins import Twins

KINDS = {
    "a fingerprint": lambda s, x, true: s.fingerprint(x),
    "a start": lambda s, x, true: s.summarise(x, x, identity=True, bag=True, waves=True),
    "a gradient": lambda s, x, true: s.summarise(x, true, weights=true.clone(), bag=True, waves=True),
    "a parameter": lambda s, x, true: s.summarise(x, true, weights=true, bag_of_shadow=True),
    "an input": lambda s, x, true: s.summarise(x, true, rows=len(x), positions=Positions.TOKENS),
    "an output": lambda s, x, true: s.summarise(x, true, rows=len(x), positions=Positions.SKETCHES),
    "a boundary": lambda s, x, true: s.boundary(x, true, len(x), positions=Positions.EVERY),
    "a shard": lambda s, x, true: s.summarise(
        x, true, waves=True, shard=((*x.shape[:-1], 2 * x.shape[-1]), (0,) * (x.dim() - 1) + (1,))
    ),
}


def tensors(shape, dtype):
    """An ordinary one, one that bf16 holds, one with a NaN, and one with a mask."""
    stack = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0)) * 9
    stack[1] = stack[1].bfloat16()
    stack[2].view(-1)[-1], stack[3].view(-1)[0] = math.nan, torch.finfo().min
    for x in stack.to(dtype):
        yield x, x.to(torch.complex128 if dtype.is_complex else torch.float64) * (1 + 1e-7)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.complex64], ids=str)
@pytest.mark.parametrize("shape", [(1,), (7, 33), (3, 5, 343), (2, 4200)], ids=str)
def test_a_value_does_not_depend_on_its_batch(kind, dtype, shape):
    together = Summaries(Twins(), Staging())
    pending = [KINDS[kind](together, *pair) for pair in tensors(shape, dtype)]
    assert len({id(value._batch) for value in pending}) == 1
    for value, pair in zip(pending, tensors(shape, dtype), strict=True):
        alone = asdict(KINDS[kind](Summaries(Twins(), Staging()), *pair)())
        for name, found in asdict(value()).items():
            if isinstance(found, (np.ndarray, float)) or (name == "moments" and found):
                size = np.abs(np.nan_to_num(alone[name])).max()
                np.testing.assert_allclose(found, alone[name], rtol=0, atol=1e-13 * size, err_msg=name)
            else:
                assert found == alone[name], name


def test_a_waiting_summary_has_the_values_of_its_time():
    summaries, x = Summaries(Twins(), Staging()), torch.zeros(3)
    values = [summaries.summarise(x.add_(1), x) for _ in range(3)]
    assert [value().real[0] for value in values] == [1, 2, 3]


def test_a_full_batch_keeps_no_copies():
    summaries, x = Summaries(Twins(), Staging()), torch.zeros(batches.SENT_WHOLE)
    values = [summaries.fingerprint(x) for _ in range(elements.CPU_CHUNK // len(x) + 1)]
    assert [len(value._batch.members) for value in (values[0], values[-1])] == [0, 1]


def test_a_batch_that_fails_is_listed(monkeypatch):
    monkeypatch.setattr(elements.Elements, "scan", lambda *_: 1 / 0)
    with precaudit.trace(quiet=True) as run:
        for name in "ab":
            precaudit.watch(name, torch.ones(3))
    assert [(gap.site.op, gap.count, "ZeroDivisionError" in gap.reason) for gap in run.unaudited] == [
        ("watch", 2, True)
    ]

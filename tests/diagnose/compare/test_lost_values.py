"""A value that capture failed to record is no evidence about the run."""

import itertools

import pytest
import torch

import precaudit
from precaudit.capture.scan.summaries import Summaries

SUMMARIES = 9
"""Two parameters at the start, as gradients and at the end, and an input, an output and a loss."""


def one_step():
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with precaudit.trace(model, quiet=True) as run:
        model(torch.ones(2, 4)).sum().backward()
        optimizer.step()
    return run


@pytest.mark.parametrize("lost", range(SUMMARIES))
def test_whichever_is_lost_there_is_no_verdict(lost, monkeypatch):
    whole, summarise, calls = one_step(), Summaries.summarise, itertools.count()

    def failing(*args, **kwargs):
        if next(calls) == lost:
            raise MemoryError
        return summarise(*args, **kwargs)

    monkeypatch.setattr(Summaries, "summarise", failing)
    found = precaudit.compare(whole, one_step())
    assert found.verdict == "undetermined" and "could not be recorded" in " ".join(str(found).split())

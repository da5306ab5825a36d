"""What a signal handler raises reaches the program, wherever the signal finds the trace."""

import signal

import pytest
import torch
from common import data, fit, net

import precaudit
from precaudit.capture.long_runs import finite
from precaudit.capture.measure import ledger
from precaudit.capture.scan import summaries
from precaudit.capture.shadow import memory
from precaudit.capture.shadow.storage import StorageState


class Preempted(Exception):
    pass


def preempt(number, frame):
    raise Preempted


@pytest.fixture
def handler():
    before = signal.signal(signal.SIGUSR1, preempt)
    yield
    signal.signal(signal.SIGUSR1, before)


def signal_once_in(monkeypatch, owner, name):
    original = getattr(owner, name)

    def signalling(*args, **kwargs):
        monkeypatch.setattr(owner, name, original)
        signal.raise_signal(signal.SIGUSR1)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, signalling)


@pytest.mark.usefixtures("handler")
@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (memory, "store"),
        (ledger, "tally"),
        (summaries.Summaries, "summarise"),
    ],
    ids=["an op", "a flush", "a hook"],
)
def test_in_a_trace(owner, name, monkeypatch):
    model = net()
    with precaudit.trace(model, quiet=True) as run:
        signal_once_in(monkeypatch, owner, name)
        with pytest.raises(Preempted):
            fit(model, data(), steps=3)
    assert not run.unaudited and torch.is_grad_enabled()


@pytest.mark.usefixtures("handler")
def test_in_a_finaliser(monkeypatch):
    with precaudit.trace(quiet=True) as run:
        x = torch.ones(3) / 3
        signal_once_in(monkeypatch, StorageState, "hold")
        with pytest.raises(Preempted):
            del x
            torch.ones(3)
    assert not run.unaudited


@pytest.mark.usefixtures("handler")
def test_in_the_guards_check(monkeypatch):
    model = net()
    with precaudit.guard(model, quiet=True), pytest.raises(Preempted):
        signal_once_in(monkeypatch, finite._torch, "are_ordinary")
        fit(model, data(), steps=3)


@pytest.mark.usefixtures("handler")
def test_the_program_sees_only_its_own_handlers():
    with precaudit.trace(quiet=True):
        assert signal.getsignal(signal.SIGUSR1) is preempt
        assert signal.signal(signal.SIGUSR1, print) is preempt
    assert signal.getsignal(signal.SIGUSR1) is print


@pytest.mark.usefixtures("handler")
def test_a_guard_does_not_keep_it_waiting_for_the_end_of_a_pass():
    reached = []
    model = net()
    model.up.register_forward_hook(lambda *_: signal.raise_signal(signal.SIGUSR1))
    model.down.register_forward_hook(lambda *_: reached.append(True))
    with precaudit.guard(model, quiet=True), pytest.raises(Preempted):
        fit(model, data())
    assert not reached

"""How a trace starts and ends: exceptions, misuse, what it leaves behind, and memory over long runs."""

import gc
import inspect
import weakref

import pytest
import torch
from common import data, fit, net
from torch import nn
from trace_models import Lambda

import precaudit
from precaudit import UsageError, _torch
from precaudit.capture import session


def installed():
    module, optimizer = torch.nn.modules.module, inspect.getmodule(torch.optim.Optimizer)
    hooks = [
        {
            name: dict(table)
            for name, table in vars(home).items()
            if name.startswith("_global") and isinstance(table, dict)
        }
        for home in (module, optimizer)
    ]
    return hooks, dict(vars(torch.Tensor)), _torch.active_modes(), session.active()


@pytest.mark.parametrize("error", [KeyError("mine"), KeyboardInterrupt()], ids=repr)
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_an_exception_passes_through_and_leaves_the_records(phase, error):
    def fail(*_):
        raise error

    def act(_, x):
        return fail() if phase == "forward" else (x.register_hook(fail), x.tanh())[1]

    model, before = net(act=Lambda(act)), installed()
    with pytest.raises(type(error)) as caught, precaudit.trace(model) as run:
        fit(model, data())
    assert caught.value is error and installed() == before
    assert "up" in {op.site.module for op in run.ops} and type(error).__name__ in run.record.error


def test_an_ops_own_error_is_unchanged_and_the_trace_goes_on():
    def attempt():
        with pytest.raises(RuntimeError) as caught:
            y.add_(torch.ones(5))
        return str(caught.value)

    x = torch.rand(3)
    with precaudit.trace(quiet=True) as run:
        y = x / 3
        message = attempt()
        assert torch.equal(run.shadow(y), x.double() / 3)
    assert message == attempt() and not run.unaudited


def test_nothing_is_left_behind():
    model, before = net(), installed()
    with precaudit.trace(model, quiet=True) as run:
        out = model(data()[0])
    count = len(run.ops)
    assert installed() == before and not out._backward_hooks
    out.sum().backward()
    assert len(run.ops) == count
    alive = weakref.ref(model)
    del model, out
    gc.collect()
    assert alive() is None


def test_misuse():
    with pytest.raises(UsageError, match="Module or nothing, not function"):
        precaudit.trace(net)
    with pytest.raises(UsageError, match="has not run"):
        _ = precaudit.trace().ops
    with precaudit.trace(quiet=True) as run:
        with pytest.raises(UsageError, match="nested"), precaudit.trace():
            pass
        with pytest.raises(UsageError, match="nested"), run:
            pass
        with pytest.raises(UsageError, match="takes a tensor"):
            run.shadow(1.0)
        with pytest.raises(UsageError, match="needs a tensor"):
            precaudit.watch("loss", 1.0)
        x = torch.ones(2) / 3
    assert run.ops[-1].site.op == "aten.div"
    with pytest.raises(UsageError, match="inside it"):
        run.shadow(x)
    with pytest.raises(UsageError, match="already run"), run:
        pass


def shadow_bytes():
    entries = session.active().provenance.memory._states.values()
    return len(entries), sum(entry.buffer.data.nbytes for entry in entries if entry.buffer)


def test_shadow_memory_is_flat_over_200_steps():
    model, batch, held = net(), data(8), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    with precaudit.trace(model, quiet=True):
        for _ in range(200):
            fit(model, batch, optimizer=optimizer)
            held.append(shadow_bytes())
    assert max(held[2:]) == held[2] and held[2][1] > 0


def test_a_trace_of_1000_steps_stays_small_and_says_so():
    model, x, objects = nn.Linear(3, 1, bias=False), torch.randn(2, 3), {}
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with precaudit.trace(model, quiet=True, detailed_steps=20) as run:
        for step in range(1000):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
            if step in (199, 999):
                gc.collect()
                objects[step] = len(gc.get_objects())
    assert objects[999] - objects[199] < 800 * 6  # a `Step`, and the places of its autograd nodes
    assert [step.summarised for step in run.steps] == [False] * 20 + [True] * 980
    assert len(run.ops) <= 22 * run.steps[0].ops and "summar" in repr(run)


def test_the_collector_runs_seldom_and_still_frees_the_users_cycles():
    class Holder:
        pass

    def collections():
        return sum(generation["collections"] for generation in gc.get_stats())

    x, usual = torch.randn(4), gc.get_threshold()
    with precaudit.trace(quiet=True):
        holder, before = Holder(), collections()
        holder.cycle, alive = holder, weakref.ref(holder)
        del holder
        for _ in range(4000):
            x = x.tanh()
        assert alive() is None and collections() - before < 20
    assert gc.get_threshold() == usual


def test_a_threshold_that_the_user_sets_inside_a_trace_stays():
    usual = gc.get_threshold()
    try:
        with precaudit.trace(quiet=True):
            gc.set_threshold(123)
        assert gc.get_threshold()[0] == 123
    finally:
        gc.set_threshold(*usual)

"""Whatever runs the user's code once more leaves its state as it was, or does not run it."""

import array
import collections
import dataclasses
import functools
import importlib
import itertools
import random
import threading
import types
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn

import precaudit
from precaudit import UsageError, register_rule
from precaudit.rules.repeats.state import State

_numbers = itertools.count()
X = torch.linspace(-1, 2, 24).view(4, 6)
CALLS = 0


class Counter:
    def __init__(self):
        self.count = 0

    def step(self):
        self.count += 1
        return self.count


class Slotted:
    __slots__ = ("count",)


def in_a_global():
    global CALLS
    CALLS = 0

    def step():
        global CALLS
        CALLS += 1
        return CALLS

    return step


def in_a_closure():
    count = 0

    def step():
        nonlocal count
        count += 1
        return count

    return step


def in_a_class():
    class Shared:
        count = 0

    def step():
        Shared.count += 1
        return Shared.count

    return step


def counting_in(make):
    def build():
        holder = make()
        holder.count = 0

        def step():
            holder.count += 1
            return holder.count

        return step

    return build


def using(make, use):
    return lambda: functools.partial(use, make())


def cached_generator():
    generator = functools.lru_cache(maxsize=2)(lambda: np.random.default_rng(0))
    generator()
    return lambda: generator().random()


def bump(numbers):
    numbers[0] += 1
    return float(numbers[0])


STATES = {
    "random": lambda: random.random,
    "numpy": lambda: lambda: np.random.randn(),
    "torch": lambda: lambda: torch.rand(()).item(),
    "Random": using(lambda: random.Random(0), lambda own: own.gauss(0, 1)),
    "np Generator": using(lambda: np.random.default_rng(0), lambda own: own.random()),
    "RandomState": using(lambda: np.random.RandomState(0), lambda own: own.randn()),
    "torch Generator": using(torch.Generator, lambda own: torch.rand((), generator=own).item()),
    "cached generator": cached_generator,
    "global": in_a_global,
    "closure": in_a_closure,
    "class": in_a_class,
    "nested": using(lambda: {"a": [types.SimpleNamespace(b=Counter())]}, lambda own: own["a"][0].b.step()),
    "slots": counting_in(Slotted),
    "thread's own": counting_in(threading.local),
    "python module": counting_in(lambda: types.ModuleType("settings")),
    "deque": using(collections.deque, lambda own: own.append(1) or len(own)),
    "set": using(set, lambda own: own.add(len(own)) or len(own)),
    "Counter": using(collections.Counter, bump),
    "np array": using(lambda: np.zeros(2), bump),
    "array": using(lambda: array.array("d", [0]), bump),
    "tensor": using(lambda: torch.zeros(2), bump),
    "iterator": using(itertools.count, next),
    "generator": using(lambda: (i for i in range(1000)), next),
}
ONE_WAY = "iterator", "generator"


def custom(function):
    name = f"repeats::op{next(_numbers)}"
    return torch.library.custom_op(name, function, mutates_args=(), schema="(Tensor x) -> Tensor")


def as_custom_op(step):
    return custom(lambda x: x.float().sin().to(x.dtype) + step())


def as_library_op(step):
    library, name = torch.library.Library("repeats", "FRAGMENT"), f"op{next(_numbers)}"
    library.define(f"{name}(Tensor x, int n, float? p=None) -> Tensor")
    library.impl(name, lambda x, n, p=None: x.sin() + step(), "CPU")
    return lambda x, library=library: getattr(torch.ops.repeats, name)(x, 1)


def inside_another_op(step):
    inner = as_library_op(step)
    name = inner.__closure__[0].cell_contents
    outer = eval(f"lambda x, alive=inner: torch.ops.repeats.{name}(x, 1)", {"torch": torch, "inner": inner})
    return custom(outer)


def as_rule(step):
    op = custom(lambda x: x.sin() + step())
    register_rule(op, scale=lambda x: (8, x.abs() + abs(step()) + 1))(lambda x: x.sin() + step())
    return op


def as_function(step, factor=1.0):
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sin() * factor + step()

    register_rule(Kernel)(lambda x: x.sin() + step())
    return lambda x: Kernel.apply(x)


def in_a_graph(step):
    op = custom(lambda x: x.sin() + step())
    op.register_fake(torch.empty_like)
    torch.compiler.reset()
    return torch.compile(lambda x: op(x * 2) / 2, backend="aot_eager")


WAYS = {
    "custom op": as_custom_op,
    "library op": as_library_op,
    "nested op": inside_another_op,
    "rule": as_rule,
    "function": as_function,
    "noise trials": functools.partial(as_function, factor=1.5),
    "graph": in_a_graph,
}


def seeded(state):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    return STATES[state]()


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("way", WAYS)
def test_a_kernel_with_state_gives_its_own_results(way, state, device):
    if device != "cpu" and way in ("library op", "nested op"):
        pytest.skip("these have a kernel only for the CPU")

    def results(around):
        step = seeded(state)
        kernel = WAYS[way](step)
        with around as run:
            found = [kernel(X.to(device) / 3).tolist() for _ in range(3)]
        return run, [*found, step()]

    run, traced = results(precaudit.trace(quiet=True))
    assert traced == results(nullcontext())[1]
    if way != "noise trials":  # the repeat starts where the kernel did, so it finds no fault
        assert not [finding for finding in run.findings if finding.severity != "note"]
    if state in ONE_WAY:
        assert any("could not be put back" in gap.reason for gap in run.unaudited)


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ("closure", None),
        ("deque", None),
        ("numpy", "random"),
        ("Random", "random"),
        ("tensor", "keeps numbers"),
    ],
)
def test_which_ops_with_state_are_still_checked(state, reason):
    step = seeded(state)
    op = custom(lambda x: x * step())
    with precaudit.trace(quiet=True) as run:
        op(X / 3)
    if reason:
        assert reason in run.unaudited[0].reason
    else:
        assert not run.unaudited and run.ops[-1].site.op.startswith("repeats.") and run.ops[-1].own.rel < 1e-7


def test_an_op_that_returns_a_truth_value():
    step = in_a_closure()
    op = torch.library.custom_op(
        "repeats::truth", lambda x: step() > 0, mutates_args=(), schema="(Tensor x) -> bool"
    )
    with precaudit.trace(quiet=True):
        op(X / 3)
    assert step() == 2


def test_a_references_backward_pass():
    step = in_a_closure()

    def double():
        class Double(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(lambda ctx, grad: grad * (2 + 0 * step()))

        return Double

    kernel, plain = double(), double()
    register_rule(kernel)(lambda x: plain.apply(x))
    with precaudit.trace(quiet=True) as run:
        kernel.apply(X.clone().requires_grad_()).sum().backward()
    assert step() == 2 and not run.unaudited


def test_a_graph_that_holds_a_workspace_can_still_run_backward():
    table, weight = torch.ones(6), torch.ones(6, requires_grad=True)
    op = custom(lambda x: x.sin())
    register_rule(op)(lambda x: x.sin() + 0 * table.add_(1))
    with precaudit.trace(quiet=True):
        loss = (weight * table).sum()
        op(X / 3)
        loss.backward()
    assert weight.grad.tolist() == table.tolist() == [1] * 6


def test_only_what_the_code_names_is_saved():
    trainer = types.SimpleNamespace(eps=0.1, batches=iter([1]), dataset=torch.ones(9))
    state = State([lambda: trainer.eps])
    assert not state.one_way and not state.storages


@dataclasses.dataclass(frozen=True, slots=True)
class Descriptor:
    base: torch.Tensor


class Plain:
    def __init__(self, tensor):
        self.inner, self.itself = {"parts": (collections.deque([tensor]),)}, self

    @property
    def base(self):
        return self.inner["parts"][0][0]


WRAPPERS = [
    Descriptor,
    Plain,
    collections.namedtuple("Named", "base"),
    lambda t: types.SimpleNamespace(base=t),
]


@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("factor", [2, 3])
def test_a_reference_gets_copies_inside_any_wrapper(wrap, factor):
    class Into(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, out):
            out.base.copy_(x * factor)
            return x + 1

    register_rule(Into)(lambda x, out: (out.base.copy_(x * 2), x + 1)[1])
    with precaudit.trace(quiet=True) as run:
        Into.apply(X / 3, wrap(out := torch.zeros_like(X)))
    assert torch.equal(out, X / 3 * factor) and not run.unaudited
    assert [finding.site.op for finding in run.findings] == ["autograd.Into"] * (factor != 2)


def test_a_reference_is_stopped_before_it_writes_to_a_real_tensor():
    out = torch.zeros_like(X)

    class Into(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: out.copy_(x * 3) + 0)

    register_rule(Into)(lambda x: out.copy_(x * 2) + 0)
    with precaudit.trace(quiet=True) as run:
        Into.apply(X / 3)
    assert torch.equal(out, X / 3 * 3) and out._version == 1
    assert "not among its arguments" in run.unaudited[0].reason


class Stepping(nn.Linear):
    def __init__(self, step, hooked=False):
        super().__init__(6, 1)
        self.step = (lambda: 0) if hooked else step
        if hooked:
            self.register_forward_hook(lambda module, args, output: output + step())

    def forward(self, x):
        return super().forward(x) + self.step()


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("hooked", [False, True])
def test_the_guards_replay(state, hooked):
    def results(guarded):
        model = Stepping(seeded(state), hooked)
        with precaudit.guard(model, folder=None, quiet=True) if guarded else nullcontext() as guard:
            (model(X) * 0 + 1000).exp().sum().backward()
            return guard, model(X).tolist()

    guard, found = results(True)
    assert found == results(False)[1]
    (finding, *_) = guard.incidents[0].findings
    assert "could not be put back" in finding.message if state in ONE_WAY else finding.kind == "overflow"


def test_the_replay_gives_no_gradient_to_weights_outside_the_model():
    scripted = getattr(torch.jit, "script", lambda module: module)  # torch 2.16 has no TorchScript

    def gradients(guarded):
        torch.manual_seed(0)
        helper, scale = nn.Linear(6, 6), torch.ones(6, requires_grad=True)
        model = nn.Sequential(Stepping(lambda: (helper(X) * scale).sum()), scripted(nn.Linear(1, 1)))
        with precaudit.guard(model, folder=None, quiet=True) if guarded else nullcontext() as guard:
            (model(X).sum() + float("inf")).backward()
        assert not guarded or not guard.incidents[0].record.error
        return [tensor.grad.tolist() for tensor in (*helper.parameters(), *model.parameters(), scale)]

    assert gradients(True) == gradients(False)


@pytest.mark.parametrize("state", STATES)
def test_experiments_start_every_run_alike(state):
    step = seeded(state)
    model = Stepping(step)
    if state in ONE_WAY:
        with pytest.raises(UsageError, match="cannot be put back"):
            precaudit.check_models(model, model, X)
    else:
        assert precaudit.check_models(model, model, X).verdict == "identical"
    found = step()
    fresh = seeded(state)
    Stepping(fresh)
    assert found == fresh()


def test_a_sweep_leaves_the_state_of_its_loss():
    step = in_a_closure()
    precaudit.sweep(nn.Linear(6, 1), X, lambda model, x: model(x).sum() * step(), modes=["bf16"])
    assert step() == 1


def test_a_library_does_not_lead_into_another_through_a_bound_method(tmp_path, monkeypatch):
    """As PEFT imports the Hub's functions, which are methods of a client with an open connection."""
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "a_hub.py").write_text(
        "class Client:\n    def fetch(self):\n        return next(self.stream)\n"
        "client = Client()\nclient.stream, fetch = iter(range(3)), client.fetch\n"
    )
    (folder / "an_adapter.py").write_text("from a_hub import fetch\ndef load():\n    return fetch()\n")
    monkeypatch.syspath_prepend(folder)
    assert not State([importlib.import_module("an_adapter").load]).one_way
    assert State([importlib.import_module("a_hub").fetch]).one_way

"""Code that precaudit has no rule for: users' own ops, compiled functions and higher-order ops."""

import itertools

import pytest
import torch
from common import data, fit, gap, net
from compare_kit import Apply
from torch.autograd import forward_ad

import precaudit
from precaudit import UsageError, register_rule

_numbers = itertools.count()
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)


def custom(function, mutates=()):
    schema = "(Tensor(a!) x) -> ()" if mutates else "(Tensor x) -> Tensor"
    return torch.library.custom_op(
        f"tests::op{next(_numbers)}", function, mutates_args=mutates, schema=schema
    )


def traced(op, x):
    with precaudit.trace(quiet=True) as run:
        y = op(x / 3)
        shadow = run.shadow(y)
    return run, y, shadow, " ".join(gap.reason for gap in run.unaudited)


def only_fp32(x):
    if x.dtype is not torch.float32:
        raise TypeError("fp32 only")
    return x.sum(0)


X = torch.linspace(-1, 2, 60).view(10, 6)


def test_an_op_without_a_rule_is_replayed():
    run, _, shadow, _ = traced(custom(lambda x: x.sin()), X)
    assert torch.equal(shadow, (X.double() / 3).sin()) and not run.unaudited
    assert run.ops[-1].site.op.startswith("tests.op") and 0 < run.ops[-1].own.rel < 1e-7


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (only_fp32, "(TypeError)"),
        (lambda x: x.float().sin(), "register_rule"),
        (lambda x: x + torch.rand_like(x), "random numbers"),
    ],
)
def test_an_op_that_cannot_be_replayed_is_listed(function, reason):
    _, y, shadow, reasons = traced(custom(function), X)
    after = torch.get_rng_state()
    torch.manual_seed(0)
    assert torch.equal(y, function(X / 3)) and torch.equal(after, torch.get_rng_state())
    assert reason in reasons and torch.equal(shadow, y.double())


@pytest.mark.parametrize(("fault", "beyond"), [(1, False), (1.001, True)])
def test_a_registered_rule_gives_a_shadow_and_a_bound(fault, beyond):
    op = custom(lambda x: only_fp32(x) * fault)
    assert traced(op, X)[3]
    register_rule(op, scale=lambda x: (len(x), x.abs().sum(0)))(lambda x: x.sum(0))
    run, _, shadow, _ = traced(op, X)
    assert torch.equal(shadow, (X.double() / 3).sum(0)) and not run.unaudited
    assert (run.ops[-1].bound.worst_case > 1) == beyond


def test_a_rule_for_an_op_that_writes():
    def halve(x):
        x.copy_(x.float() * 0.7)

    op = custom(halve, ["x"])
    register_rule(op)(lambda x: x.mul_(0.7))
    run, _, shadow, _ = traced(lambda y: (op(y), y)[1], X)
    assert torch.equal(shadow, X.double() / 3 * 0.7) and not run.unaudited and run.ops[-1].own.rel < 1e-7


@pytest.mark.parametrize(
    ("reference", "reason"),
    [
        (lambda x: 1 / 0, "ZeroDivisionError"),
        (lambda x: x.sum(), "another shape"),
        (lambda x: None, "no result"),
        (lambda x: x.float().sin(), "float32"),
        (lambda x: torch.empty(1 << 50), "own_only=True"),
    ],
)
def test_a_failing_rule_never_stops_the_run(reference, reason):
    op = custom(lambda x: x.sin())
    register_rule(op)(reference)
    _, y, shadow, reasons = traced(op, X)
    assert torch.equal(y, (X / 3).sin()) and torch.equal(shadow, y.double()) and reason in reasons


def test_a_careless_rule_cannot_touch_the_run():
    op, x, before = custom(lambda x: x.sin()), X.double(), torch.get_rng_state()
    register_rule(op)(lambda x: x.sin_() + 0 * torch.rand(1))
    with precaudit.trace(quiet=True) as run:
        y = x / 3
        op(y), op(x)
        assert torch.equal(run.shadow(y), X.double() / 3)
    assert torch.equal(x, X.double()) and torch.equal(y, x / 3) and torch.equal(before, torch.get_rng_state())


def test_an_op_that_writes_without_saying_so_writes_once():
    library = torch.library.Library("undeclared", "DEF")
    library.define("count(Tensor x, Tensor calls) -> Tensor")
    library.impl("count", lambda x, calls: (calls.add_(1), x.sin())[1], "CPU")
    calls = torch.zeros(1, dtype=torch.int64)
    traced(lambda x: torch.ops.undeclared.count(x, calls), X)
    assert calls.item() == 1


def test_misuse_of_register_rule():
    op = custom(lambda x: x.sin())
    with pytest.raises(UsageError, match="needs an op"):
        register_rule(torch.sin)
    with pytest.raises(UsageError, match="function"):
        register_rule(op)(3)
    register_rule(op)(torch.sin)
    with pytest.raises(UsageError, match="already has a rule"):
        register_rule(op)(torch.sin)


def test_a_custom_op_sees_its_callers_autocast():
    op = custom(lambda x: x @ x.T)
    with torch.autocast("cpu", torch.bfloat16):
        plain = op(X / 3)
        _, y, shadow, _ = traced(op, X)
    assert y.dtype == plain.dtype and torch.equal(y, plain)
    assert gap(shadow, X.double() @ X.double().T / 9) < 1e-15


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_backend_that_runs_the_graphs_ops_is_audited_op_by_op(fullgraph, warm):
    runs, model, x = [], net(), data()[0]

    def backend(graph, inputs):
        return lambda *args: (runs.append(1), graph(*args))[1]

    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=fullgraph)
    if warm:
        compiled(x)
        runs.clear()
    with precaudit.trace(compiled, quiet=True) as run:
        compiled(x).sum().backward()
    assert runs == [1] and not run.unaudited
    assert {"aten.addmm", "aten.tanh", "aten.tanh_backward"} <= {op.site.op for op in run.ops}


@pytest.mark.filterwarnings("ignore")
def test_a_trace_inside_a_compiled_function_is_refused():
    def step(x):
        with precaudit.trace(quiet=True):
            return x.sin()

    with pytest.raises(UsageError, match=r"inside torch\.compile"):
        torch.compile(step, backend="eager")(X)
    assert step(X).shape == X.shape


@pytest.mark.filterwarnings("ignore")
def test_a_higher_order_op_is_unchanged_and_never_looks_clean():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,))

    x = torch.randn(1, 2, 8, 16)
    plain = function(x / 3)
    _, y, shadow, reasons = traced(function, x)
    assert torch.equal(y, plain) and torch.equal(function(x / 3), plain)
    assert "higher-order" in reasons and torch.equal(shadow, y.double())


@pytest.mark.filterwarnings("ignore")
def test_a_module_in_a_branch_of_cond_gets_its_gradient():
    def gradient():
        layer.zero_grad()
        torch.cond(X.sum() > 0, lambda x: layer(x), lambda x: x.cos(), (X / 3,)).square().sum().backward()
        return layer.weight.grad

    layer = torch.nn.Linear(6, 6)
    with precaudit.trace(layer, quiet=True) as run:
        found = gradient()
    assert torch.equal(found, gradient())
    listed = {(gap.site.op, gap.site.phase) for gap in run.unaudited}
    assert listed == {("higher_order.cond", "forward"), ("higher_order.cond", "backward")}


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_torchscript():
    def function(x):
        return (x * 0.3 + 1).sin() * x

    with torch.no_grad():
        scripted = torch.jit.trace(function, X)
        plain = [scripted(X / 3) for _ in range(3)][-1]
    _, y, shadow, reasons = traced(scripted, X)
    assert torch.equal(y, plain) and (reasons or gap(shadow, function(X.double() / 3)) < 1e-15)


@pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "error::torch.jit.TracerWarning"
)
@pytest.mark.parametrize("block", [lambda model: precaudit.trace(model, quiet=True), precaudit.guard])
@needs_torchscript
def test_torchscript_records_only_the_users_ops(block):
    def ops(model):
        return [node.kind() for node in torch.jit.trace(model, x).inlined_graph.nodes()]

    model, x = net(act=Apply(lambda h: (h / 3 + 0.1).view(h.size(0) * 1, -1))), data()[0]
    with block(model):
        first = ops(model)
        loss = model(x).sum()
        before_backward = ops(model)
        loss.backward()
    assert first == before_backward == ops(model)


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_torchscript_with_constants_runs_for_the_first_time_inside_a_trace():
    def function(x):
        return x / 3 + 0.1

    scripted = torch.jit.trace(function, X, check_trace=False)
    _, y, _, _ = traced(scripted, X)
    assert torch.equal(y, function(X / 3))


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
@pytest.mark.parametrize(
    "convert", [lambda m: torch.jit.script(m), lambda m: torch.jit.freeze(torch.jit.script(m))]
)
def test_check_models_compares_what_a_torchscript_module_returns(convert):
    model, x = net().eval(), data()[0]
    assert precaudit.check_models(model, convert(model), x).verdict == "identical"
    other = convert(net(act=torch.nn.GELU()).eval())
    assert precaudit.check_models(model, other, x).verdict == "different_math"


@pytest.mark.parametrize("window", [{}, {"start": 1, "steps": 1}])
def test_steps_that_begin_inside_a_transform(window):
    model, batch = net(dropout=0.2), data(8)

    def loss(weights, row):
        return torch.func.functional_call(model, weights, row).sum()

    with precaudit.trace(model, quiet=True, **window) as run:
        for _ in range(3):
            weights = {name: p.detach() for name, p in model.named_parameters()}
            torch.func.vmap(torch.func.grad(loss), (None, 0), randomness="different")(weights, batch[0])
            fit(model, batch)
    updated = {(seen.name, seen.site.step) for seen in run.record.observations if seen.kind == "parameter"}
    assert not run.unaudited and len(updated) == len(weights) * window.get("steps", 3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forward_mode_through_a_norm_is_listed_as_taking_another_path():
    with precaudit.trace(quiet=True) as run, forward_ad.dual_level():
        torch.nn.functional.layer_norm(forward_ad.make_dual(X, X.sin()), X.shape[-1:])
    assert [(gap.site.op, "forward-mode" in gap.reason) for gap in run.unaudited] == [
        ("aten.native_layer_norm", True)
    ]


@pytest.mark.filterwarnings("error")
def test_an_output_can_be_saved_without_a_warning(tmp_path):
    model = net()
    with precaudit.trace(model, quiet=True):
        y = model(data()[0])
        torch.save(y, tmp_path / "y.pt")
    assert torch.equal(torch.load(tmp_path / "y.pt"), y)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "error:Using `torch.compile")
def test_only_the_users_own_global_hooks_make_a_compiled_module_warn():
    model, x = net(), data()[0]
    compiled = torch.compile(model, backend="aot_eager")
    assert precaudit.check_models(model, compiled, x).verdict == "identical"
    users_hook = torch.nn.modules.module.register_module_forward_pre_hook(lambda module, args: None)
    with users_hook, precaudit.trace(model, quiet=True), pytest.warns(UserWarning, match="global hooks"):
        compiled(x)


@pytest.mark.filterwarnings("ignore")
@needs_torchscript
def test_a_module_can_be_scripted_inside_a_trace():
    model, x = net(), data()[0]
    with precaudit.trace(model, quiet=True):
        scripted = torch.jit.script(model)
    assert torch.equal(scripted(x), model(x))

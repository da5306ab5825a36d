"""A trace of ordinary training code: the shadow is the fp64 run, no bit changes, and records say where."""

import copy
import gc
import inspect
import threading
import weakref
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from kit import autocast, data, fit, gap, loss_of, net, traced_fit
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import precaudit
from precaudit import UsageError, _torch
from precaudit.capture import session


def here():
    return inspect.currentframe().f_back.f_lineno


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x * x

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0].square()


class Lambda(nn.Module):
    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.function(self, x)


def tied():
    model = nn.Sequential(nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 24))
    model[2].weight = model[0].weight
    return model


def checkpointed(reentrant, dropout=0.0):
    def forward(self, x):
        return checkpoint(self.inner, self.first(x), use_reentrant=reentrant)

    return Lambda(forward, first=nn.Linear(24, 24), inner=net(dropout=dropout))


def convolutional():
    layers = nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    body = nn.Sequential(*layers).to(memory_format=torch.channels_last)
    return Lambda(lambda self, x: self.body(x.view(-1, 2, 3, 4)).flatten(1), body=body)


def recurrent(kind, **options):
    return Lambda(
        lambda self, x: self.rnn(x.view(-1, 4, 6))[0][:, -1], rnn=kind(6, 8, 2, batch_first=True, **options)
    )


def in_place(self, x):
    y = self.up(x).clone()
    y[:, ::2].mul_(0.3).add_(1)
    y.T[3] = y[:, 5] * 2
    return y.sigmoid_()


def penalised(self, x):
    x = x.detach().requires_grad_()
    y = self.inner(x)
    return y + torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().mean()


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    return Lambda(lambda self, x: self.layer(x.view(-1, 3, 8)).flatten(1), layer=layer)


MODELS = {
    "batch_norm": lambda: net(norm=True),
    "custom_function": lambda: net(act=Lambda(lambda _, x: Cube.apply(x))),
    "tied": tied,
    "checkpoint": lambda: checkpointed(False),
    "reentrant_checkpoint": lambda: checkpointed(True),
    "channels_last": convolutional,
    "lstm": lambda: recurrent(nn.LSTM, bidirectional=True),
    "lstm_without_bias": lambda: recurrent(nn.LSTM, bias=False),
    "gru": lambda: recurrent(nn.GRU),
    "in_place": lambda: Lambda(in_place, up=nn.Linear(24, 8)),
    "double_backward": lambda: Lambda(penalised, inner=net(norm=True)),
    "encoder": encoder,
    "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(24, 7)),
    "spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(24, 7)),
}


def wide_loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def state(model):
    return [*model.parameters(), *(p.grad for p in model.parameters()), *model.buffers()]


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("name", MODELS)
def test_the_shadow_is_the_fp64_run_and_no_bit_changes(name, dtype, device):
    model, batch = MODELS[name]().to(device), [t.to(device) for t in data()]
    plain, twin = copy.deepcopy(model), copy.deepcopy(model).double()
    fit(plain, batch, steps=2, dtype=dtype)
    fit(twin, (batch[0].double(), batch[1]), steps=2, loss_fn=wide_loss)
    with precaudit.trace(model, quiet=True) as run:
        fit(model, batch, steps=2, dtype=dtype)
        shadows = [run.shadow(t) for t in state(model)]
    assert not run.unaudited and len(run.steps) == 2
    assert device != "cpu" or all(map(torch.equal, state(model), state(plain)))
    torch.testing.assert_close(shadows, state(twin), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("options", [{}, {"exhaustive": True}, {"own_only": True}], ids=str)
@pytest.mark.parametrize("reentrant", [False, True])
def test_randomness_is_untouched(reentrant, options, device):
    def run(context):
        torch.manual_seed(0)
        model = checkpointed(reentrant, dropout=0.3).to(device)
        with context:
            fit(model, [t.to(device) for t in data()], steps=2)
        return [*state(model), torch.get_rng_state(), torch.rand(4, device=device)]

    plain = run(nullcontext())
    assert all(map(torch.equal, plain, run(precaudit.trace(quiet=True, **options))))


def test_own_only_measures_the_same_own_errors_without_a_shadow():
    full, model = traced_fit(net(norm=True), data()), net(norm=True)
    batch = data()
    with precaudit.trace(model, quiet=True, own_only=True) as run:
        fit(model, batch)
        assert not any(entry.buffer for entry in session.active().provenance.memory._entries.values())
        with pytest.raises(UsageError, match="own_only"):
            run.shadow(batch[0])
    assert [op.own for op in run.ops] == [op.own for op in full.ops] and not run.unaudited
    assert all(op.total is None and op.split.inherited is None for op in run.ops)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_inference_mode_gives_the_records_of_no_grad(dtype):
    layers = (
        nn.Linear(24, 24),
        nn.RMSNorm(24),
        nn.LayerNorm(24),
        nn.Unflatten(1, (2, 3, 4)),
        nn.BatchNorm2d(2),
    )
    model = nn.Sequential(*layers, nn.Upsample(scale_factor=1.7, mode="bilinear"), nn.Softmax(1)).eval()
    x, found = data()[0], []
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), autocast(dtype):
            plain = model(x)
            with precaudit.trace(model, quiet=True) as run:
                assert torch.equal(model(x), plain)
        assert not run.unaudited
        found.append([(op.site.op, op.site.module, op.own, op.total) for op in run.ops])
    assert found[0] == found[1] and found[0]


def test_a_trace_under_inference_mode_leaves_nothing_that_training_cannot_use():
    model = net(norm=True)
    with precaudit.trace(model, quiet=True) as run:
        with torch.inference_mode():
            model.eval()(data()[0])
        fit(model.train(), data(), steps=2)
    assert not run.unaudited


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_the_fused_encoder_layer_stays_fused(dtype):
    model, x = encoder().eval(), data()[0]
    with torch.no_grad():
        true = copy.deepcopy(model).double()(x.double())
        with autocast(dtype):
            plain = model(x)
            with precaudit.trace(model, quiet=True) as run:
                traced = model(x)
                shadow = run.shadow(traced)
    assert traced.dtype == plain.dtype and torch.equal(traced, plain) and gap(shadow, true) < 1e-13
    assert "aten._transformer_encoder_layer_fwd" in {op.site.op for op in run.ops} and not run.unaudited


def test_weights_that_autocast_cached_earlier_are_cast_again():
    model, x = net(), data()[0]
    with autocast(torch.bfloat16):
        model(x)
        with precaudit.trace(model, quiet=True) as run:
            shadow = run.shadow(model(x))
    assert gap(shadow, net().double()(x.double())) < 1e-14


def test_a_backward_op_has_its_forward_ops_module_and_line(device):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([nn.Linear(24, 24), Lambda(lambda _, x: Cube.apply(x))])

        def forward(self, x):
            x, lines["linear"] = self.blocks[0](x), here()
            x, lines["sin"] = x.sin(), here()
            return self.blocks[1](x)

    lines, model, x = {}, Model().to(device), data()[0].to(device)
    with precaudit.trace(model, quiet=True) as run:
        model(x).sum().backward()
    places = {(op.site.op, op.site.phase): (op.site.module, op.site.line) for op in run.ops}
    assert places["aten.addmm", "forward"] == places["aten.mm", "backward"] == ("blocks.0", lines["linear"])
    assert places["aten.sin", "forward"] == places["aten.cos", "backward"] == ("", lines["sin"])
    assert places["aten.pow", "backward"][0] == "blocks.1"
    assert {op.site.file for op in run.ops} == {__file__}


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputed_ops_belong_to_backward_and_to_their_module(reentrant):
    run = traced_fit(checkpointed(reentrant), data())
    places = [(op.site.op, op.site.module, op.site.phase) for op in run.ops]
    assert ("aten.tanh", "inner.act", "backward") in places
    assert ("aten.tanh_backward", "inner.act", "backward") in places
    assert {module for op, module, _ in places if op == "aten.mm"} == {"first", "inner.up", "inner.down"}


def test_steps_and_phases_with_accumulation():
    run = traced_fit(net(), data(), steps=3, parts=2)
    phases = ("forward", "backward", "optimizer")
    assert {(op.site.step, op.site.phase) for op in run.ops} == {(s, p) for s in range(3) for p in phases}
    assert [sum(op.site.op == "aten.tanh" and op.site.step == s for op in run.ops) for s in range(3)] == [
        2
    ] * 3


def test_an_update_by_hand_ends_a_step():
    model, batch = net(), data()
    with precaudit.trace(model, quiet=True) as run:
        for _ in range(2):
            loss_of(model, batch).backward()
            with torch.no_grad():
                for p in model.parameters():
                    p -= 0.1 * p.grad
    assert {(op.site.step, op.site.phase) for op in run.ops if op.site.op == "aten.sub_"} == {
        (0, "optimizer"),
        (1, "optimizer"),
    }


def test_a_model_called_in_another_thread_is_traced():
    model, x, outputs = net(), data()[0], []
    with precaudit.trace(model, quiet=True) as run:
        thread = threading.Thread(target=lambda: outputs.append(model(x)))
        thread.start()
        thread.join()
        outputs[0].sum().backward()
        shadow = run.shadow(outputs[0])
    assert gap(shadow, net().double()(x.double())) < 1e-14
    assert {op.site.module for op in run.ops if op.site.op == "aten.mm"} == {"up", "down"}


@pytest.mark.parametrize("transform", ["grad", "vmap_grad", "jvp", "jacrev", "hessian"])
def test_function_transforms(transform):
    def function(x):
        return (x.sin() @ x.exp()).tanh()

    apply = {
        "grad": lambda x: torch.func.grad(function)(x[0]),
        "vmap_grad": lambda x: torch.func.vmap(torch.func.grad(function))(x),
        "jvp": lambda x: torch.func.jvp(function, (x[0],), (x[1],))[1],
        "jacrev": lambda x: torch.func.jacrev(torch.func.vmap(function))(x),
        "hessian": lambda x: torch.func.hessian(function)(x[0]),
    }[transform]
    x = torch.randn(3, 5) / 3
    with precaudit.trace(quiet=True) as run:
        traced = apply(x)
        shadow = run.shadow(traced)
    assert torch.equal(traced, apply(x)) and gap(shadow, apply(x.double())) < 1e-14 and not run.unaudited


def test_per_sample_gradients_of_a_module():
    model, (x, y) = net(), data(4)

    def per_sample(model, x):
        def loss(weights, x, y):
            return F.cross_entropy(torch.func.functional_call(model, weights, x), y)

        return torch.func.vmap(torch.func.grad(loss), (None, 0, 0))(dict(model.named_parameters()), x, y)[
            "up.weight"
        ]

    with precaudit.trace(model, quiet=True) as run:
        shadow = run.shadow(per_sample(model, x))
    assert gap(shadow, per_sample(net().double(), x.double())) < 1e-14 and not run.unaudited


def test_an_fp64_model_is_its_own_shadow():
    model, (x, y) = net(norm=True).double(), data()
    with precaudit.trace(model, quiet=True) as run:
        fit(model, (x.double(), y), steps=2, loss_fn=wide_loss)
        torch.testing.assert_close(
            [run.shadow(t) for t in state(model)], state(model), rtol=1e-12, atol=1e-14
        )
    assert not run.unaudited and all(op.bound.worst_case <= 1 for op in run.ops if op.bound)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("workers", [0, 1])
def test_a_loop_that_loads_data_averages_weights_and_saves_them(workers, tmp_path):
    def loop(model, x):
        loader = DataLoader(TensorDataset(x, data()[1]), 32, shuffle=True, num_workers=workers)
        for batch in loader:
            fit(model, batch, loss_fn=wide_loss)
        average = torch.optim.swa_utils.AveragedModel(model)
        torch.save(model.state_dict(), tmp_path / "model.pt")
        return average.module.up.weight

    true, model, x = loop(net().double(), data()[0].double()), net(), data()[0]
    with precaudit.trace(model, quiet=True) as run:
        shadow = run.shadow(loop(model, x))
    assert gap(shadow, true) < 1e-14 and not run.unaudited
    assert torch.equal(torch.load(tmp_path / "model.pt")["up.weight"], model.up.weight)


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
    entries = session.active().provenance.memory._entries.values()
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

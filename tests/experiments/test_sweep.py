"""`sweep`, and the helpers that run a user's model without leaving a mark on it."""

import copy
import io
import json
import random
import time
from collections import OrderedDict, UserDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from rich.console import Console
from torch import nn

import precaudit
from precaudit import UsageError, sweep
from precaudit.experiments.running import fresh_copy, left_alone
from precaudit.report import progress as progress_module


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def mlp(middle=None):
    layers = {"fc1": nn.Linear(16, 32), "middle": middle or nn.Tanh(), "fc2": nn.Linear(32, 4)}
    return nn.Sequential(OrderedDict(layers))


def loss_of(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


@pytest.fixture(autouse=True)
def batch():
    torch.manual_seed(0)
    return torch.randn(24, 16), torch.randint(4, (24,))


def gap(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def test_figures_match_an_independent_fp64_run(batch):
    model = mlp()
    result = sweep(model, batch, loss_of)
    twin, wide = copy.deepcopy(model).double(), (batch[0].double(), batch[1])
    true_loss = loss_of(twin, wide)
    true_grads = torch.autograd.grad(true_loss, list(twin.parameters()))
    torch.testing.assert_close(result.reference, twin(wide[0]), rtol=1e-12, atol=1e-14)
    for mode, row in result.items():
        with precaudit.precision(mode):
            output, hidden, loss = model(batch[0]), model.fc1(batch[0]), loss_of(model, batch)
            with torch.autocast("cpu", enabled=False):
                grads = torch.autograd.grad(loss, list(model.parameters()))
        flat, true = (torch.cat([g.flatten() for g in gs]) for gs in (grads, true_grads))
        assert torch.equal(row.output, output) and row.effective_format == mode
        assert row.error.rel == pytest.approx(gap(output, result.reference))
        assert row.loss == pytest.approx(gap(loss, true_loss), rel=1e-4)
        assert row.gradient.rel == pytest.approx(gap(flat, true))
        assert row.modules["fc1"].output == pytest.approx(gap(hidden, twin.fc1(wide[0])))
        assert row.modules["fc2"].gradient == pytest.approx(gap(flat[-132:], true[-132:]))
        assert row.emulated == (None if mode == "fp32" else mode) and not row.notes and not row.failure
        assert row.trace.ops and not row.trace.unaudited
    assert result["fp32"].error.rel < 1e-6 < result["tf32"].error.rel < result["bf16"].error.rel
    assert result["tf32"].modules["middle"].effective_format == "fp32"
    assert result["tf32"].split.reduced_precision > 100 * result["tf32"].split.reduction_order


def test_everything_is_left_as_it_was(batch):
    model = mlp(
        nn.Sequential(
            nn.BatchNorm1d(32), nn.Dropout(), Apply(lambda x: x * random.random() * np.random.rand())
        )
    )
    loss_of(model, batch).backward()
    model.fc2.bias.grad = None
    pending = loss_of(model, batch)

    def state():
        grads = [p.grad if p.grad is None else (id(p.grad), p.grad.tolist()) for p in model.parameters()]
        values = [t.tolist() for t in (*model.state_dict().values(), *batch, torch.get_rng_state())]
        return grads, values, random.getstate(), np.random.get_state()[2], model.training

    before = state()
    result = sweep(model, batch, lambda model, batch: loss_of(model, (batch[0].relu_(), batch[1])))
    assert state() == before and not any(row.notes for row in result.values())
    pending.backward()


def test_rebound_buffers_and_changed_parameters_come_back():
    model = nn.Embedding(4, 3, max_norm=0.1)
    model.register_buffer("count", count := torch.zeros(()))
    weight = model.weight.detach().clone()
    with pytest.raises(KeyError), left_alone(model):
        model(torch.arange(4))
        model.count = model.count + 1
        raise KeyError
    assert model.count is count and torch.equal(model.weight, weight)


def test_a_tokenizers_mapping_is_copied():
    batch = UserDict(x=torch.zeros(2))
    fresh_copy(batch)["x"].add_(1)
    assert not batch["x"].any()


@pytest.mark.parametrize(
    "noise",
    [
        lambda x: F.dropout(x, 0.5),
        lambda x: x + torch.randn_like(x),
        lambda x: x * torch.rand(x.shape, dtype=x.dtype),
        lambda x: x * torch.empty_like(x).uniform_(-1, 1),
        lambda x: x + x.new_empty(x.shape).normal_(),
    ],
)
def test_every_mode_gets_the_same_draws(batch, noise):
    result = sweep(mlp(Apply(noise)), batch, loss_of, modes=["fp16", "bf16"])
    assert result["fp16"].error.rel < 2e-3 and result["bf16"].gradient.rel < 2e-2
    assert not result["fp16"].notes and not result["bf16"].notes


def test_mathematics_that_depends_on_the_dtype_is_pointed_out(batch):
    result = sweep(mlp(Apply(lambda x: x + 100 * torch.finfo(x.dtype).eps)), batch[0], modes=["tf32", "bf16"])
    assert not result["tf32"].notes and "not only rounding" in result["bf16"].notes[0]


def test_an_overflow_is_a_row_that_says_where(batch):
    result = sweep(mlp(Apply(lambda x: (x * 1e5).tanh() + x * 1e5)), batch, loss_of, modes=["fp16", "bf16"])
    failure = result["fp16"].failure
    assert "NaN or infinity in the output" in failure and "overflow in aten.mul in middle" in failure
    assert "fp16 ends at 65504" in failure and "test_sweep.py" in failure
    assert result["bf16"].failure is None and "fp16: NaN or infinity" in repr(result)
    assert json.loads(json.dumps(result.to_dict(), allow_nan=False))["rows"][0]["error"]["rel"] == "Infinity"


def test_an_overflow_in_the_backward_pass(batch):
    row = sweep(mlp(), batch, lambda model, batch: 1e8 * loss_of(model, batch), modes=["fp16"])["fp16"]
    assert row.error.rel < 1e-2 and "in the gradients" in row.failure and "backward" in row.failure


def test_a_mode_that_raises_is_a_row_but_fp32_raises(batch):
    def bce(model, x):
        return F.binary_cross_entropy(model(x).sigmoid(), torch.ones(24, 4))

    result = sweep(mlp(), batch[0], bce, modes=["bf16", "tf32"])
    assert result["bf16"].error is None and "raised RuntimeError" in repr(result)
    assert result["tf32"].error.rel < 1e-2
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        sweep(mlp(), batch[0].T)


def test_a_decision_that_changes_the_shape():
    model = nn.Sequential(nn.Linear(1, 2, bias=False), Apply(lambda x: x[x > 1]))
    nn.init.ones_(model[0].weight)
    result = sweep(model, torch.tensor([[1.001], [2.0]]), modes=["bf16"])
    assert "rounding changed a decision" in result["bf16"].failure and "bf16" in repr(result)


def test_batches_and_outputs_of_any_structure(batch):
    class Model(nn.Linear):
        def forward(self, x, scale):
            return {"scaled": x * scale, "rest": (super().forward(x), x.argmax())}

    for given in (batch[0], 3), {"x": batch[0], "scale": 3}:
        result = sweep(Model(16, 4), given, modes="bf16")
        assert list(result.reference) == list(result["bf16"].output) == ["scaled", "rest.0"]
        assert result["bf16"].notes == ("of 2 outputs, the figures are for 'rest.0'",)


def test_a_relu_that_switches_sides_explains_a_gradients_error():
    model = nn.Sequential(nn.Linear(2, 1, bias=False), nn.ReLU())
    nn.init.ones_(model[0].weight)
    x = torch.tensor([[1.001, -1.0], [1.0, 1.0]])
    result = sweep(model, x, lambda model, x: model(x).sum(), modes=["fp32", "bf16"])
    assert (
        result["bf16"].gradient.rel > 0.5 and "ReLU" in result["bf16"].notes[0] and not result["fp32"].notes
    )


def test_every_mode_takes_the_same_path_through_a_transformer():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
    padding = torch.arange(6) >= torch.tensor([[6], [3]])
    result = sweep(model, {"src": torch.randn(2, 6, 16), "src_key_padding_mask": padding})
    for mode, row in result.items():
        assert row.modules["layers.0.linear1"].effective_format == mode
        assert row.error.rel < 1e-2 and not row.notes


def test_a_mode_that_changed_nothing_says_so(batch):
    row = sweep(mlp(), batch[0][:1], modes=["tf32"])["tf32"]
    assert row.effective_format == "fp32" and row.notes == ("no op was seen to run in tf32",)


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: precaudit.precision("bf16")]
)
def test_the_callers_context_does_not_leak_in(batch, context):
    model = mlp()
    with context():
        inside = sweep(model, batch, loss_of, modes=["fp32"])
    assert inside.to_dict() == sweep(model, batch, loss_of, modes=["fp32"]).to_dict()


def test_the_report_names_modules_verbatim(batch):
    model = nn.Sequential(OrderedDict({"[bold]x[/]": nn.Linear(16, 4), "\x1b[2J": nn.Tanh()}))
    result = sweep(model, batch, loss_of, modes=["tf32"], gpu="a100")
    for text in repr(result), result.by_module():
        assert "[bold]x[/]" in text and "\x1b" not in text
    assert "Emulated on the CPU: tf32 on a100 tensor cores (not checked on hardware)" in repr(result)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sweep(torch.relu, x), "model must be a torch.nn.Module"),
        (lambda x: sweep(mlp(), x, "mse"), "loss_fn must be a function"),
        (lambda x: sweep(mlp(), x, lambda model, x: model(x)), r"not torch.float32 of shape \(24, 4\)"),
        (lambda x: sweep(mlp(), x, lambda model, x: 1.0), "must return a scalar tensor, not float"),
        (lambda x: sweep(mlp(), x, modes=[]), "modes is empty"),
        (lambda x: sweep(mlp(), x, modes=["int8"]), "choose from fp32, tf32, fp16, bf16"),
        (lambda x: sweep(mlp().bfloat16(), x), r"fc1.weight is torch.bfloat16.*model.float\(\)"),
        (lambda x: sweep(nn.LazyLinear(2), x), "not initialised"),
        (lambda x: sweep(Apply(torch.argmax), x), "no floating-point tensor"),
    ],
)
def test_bad_input_names_its_cause(batch, call, message):
    with pytest.raises(UsageError, match=message):
        call(batch[0])


@pytest.mark.parametrize(
    ("terminal", "delay", "shown"), [(True, 0, True), (True, 600, False), (False, 0, False)]
)
def test_progress_shows_only_for_long_work_in_a_terminal(monkeypatch, terminal, delay, shown):
    monkeypatch.setattr(progress_module, "_DELAY", delay)
    monkeypatch.setenv("TERM", "xterm")
    screen = io.StringIO()
    with progress_module.progress("[red]work", 2, Console(file=screen, force_terminal=terminal)) as begin:
        begin("first")
        while shown and not screen.getvalue():
            time.sleep(0.01)
    assert ("[red]work: first" in screen.getvalue()) if shown else not screen.getvalue()


@pytest.mark.cuda
def test_a_sweep_on_cuda_is_not_emulated(batch):
    model, batch = mlp(nn.Dropout()).cuda(), tuple(t.cuda() for t in batch)
    before = torch.cuda.get_rng_state()
    result = sweep(model, batch, loss_of, modes=["fp32", "fp16"])
    assert result["fp32"].error.rel < 1e-6 < result["fp16"].error.rel < 5e-3 and not result["fp16"].emulated
    assert torch.equal(before, torch.cuda.get_rng_state())

"""Every implementation of an optimizer is the same mathematics, so all have one shadow."""

import inspect
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from common import autocast, data, gap
from torch import nn, optim

import precaudit

OPTIMIZERS = {
    "sgd": (optim.SGD, {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}),
    "plain_sgd": (optim.SGD, {"lr": 0.1}),
    "adam": (optim.Adam, {"weight_decay": 0.01, "amsgrad": True}),
    "adamw": (optim.AdamW, {"maximize": True}),
    "adagrad": (optim.Adagrad, {"lr_decay": 0.1}),
    "rmsprop": (optim.RMSprop, {"centered": True, "momentum": 0.5}),
    "adadelta": (optim.Adadelta, {}),
    "adamax": (optim.Adamax, {}),
    "radam": (optim.RAdam, {}),
    "rprop": (optim.Rprop, {}),
    "nadam": (optim.NAdam, {}),
    "asgd": (optim.ASGD, {}),
}
FUSED = [name for name, (kind, _) in OPTIMIZERS.items() if "fused" in inspect.signature(kind).parameters]
ROUNDS_CONSTANTS = ("rprop", "asgd")
"""They turn Python numbers into fp32 tensors, which arrive already rounded."""
WAYS = {"loop": {"foreach": False}, "foreach": {"foreach": True}, "fused": {"fused": True}}


def train(name, way, device, *, wide=False, traced=True, scaler=None, closure=False, clip=False, dtype=None):
    torch.manual_seed(0)
    layers = nn.Unflatten(1, (2, 3, 4)), nn.Conv2d(2, 60, 2), nn.Tanh(), nn.Flatten(), nn.Linear(360, 16)
    model = nn.Sequential(*layers).to(device, memory_format=torch.channels_last)
    x, y = (t.to(device) for t in data(16))
    model, x = (model.double(), x.double()) if wide else (model, x)
    kind, options = OPTIMIZERS[name]
    optimizer = kind(model.parameters(), **options, **WAYS[way])
    scaler = torch.amp.GradScaler(device, scaler or 1, growth_interval=2, enabled=scaler is not None)

    def backward():
        optimizer.zero_grad()
        with autocast(dtype, device):
            loss = F.cross_entropy(model(x), y)
        scaler.scale(loss).backward()

    with precaudit.trace(model, quiet=True) if traced else nullcontext() as run:
        for _ in range(3):
            if closure:
                optimizer.step(backward)
                continue
            backward()
            if clip:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=way != "loop")
            scaler.step(optimizer)
            scaler.update()
        shadows = traced and [run.shadow(p) for p in model.parameters()]
    assert not (traced and run.unaudited)
    return run, flat(model.parameters()), traced and flat(shadows)


def flat(tensors):
    return torch.cat([t.detach().flatten() for t in tensors])


def check(name, way, device, **options):
    if (name, way) == ("adagrad", "fused") and device == "cuda" and torch.__version__ < "2.12":
        pytest.skip("this torch has no fused Adagrad for CUDA")
    run, real, shadow = train(name, way, device, **options)
    assert device != "cpu" or torch.equal(real, train(name, way, device, traced=False, **options)[1])
    true = train(name, "loop", device, wide=True, traced=False, clip=options.get("clip", False))[1]
    assert gap(shadow, true) < (2.0**-24 if name in ROUNDS_CONSTANTS else 1e-13)
    return run


@pytest.mark.parametrize(
    ("name", "way"), [(name, way) for name in OPTIMIZERS for way in WAYS if way != "fused" or name in FUSED]
)
def test_the_shadow_is_the_fp64_run(name, way, device):
    run = check(name, way, device)
    updates = [op for op in run.ops if op.site.phase == "optimizer"]
    assert {op.site.step for op in updates} == {0, 1, 2}
    assert all(op.bound.worst_case <= 1 if op.bound else op.own.rel < 1e-6 for op in updates)
    assert way == "loop" or any(f"_{way}_" in op.site.op for op in updates)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["sgd", "adam"])
@pytest.mark.parametrize(
    "options",
    [{"closure": True}, {"scaler": 1024.0, "dtype": torch.float16}, {"scaler": 1024.0, "clip": True}],
    ids=["closure", "scaler", "scaler_and_clipping"],
)
def test_closures_and_loss_scaling(options, name, way, device):
    run = check(name, way, device, **options)
    assert [step.updated for step in run.steps] == [True] * 3
    assert {op.site.phase for op in run.ops if op.site.op == "aten.tanh"} == {"forward"}
    assert {op.site.phase for op in run.ops if op.site.op == "aten.nll_loss_forward"} == {"forward"}
    if "scaler" in options:
        assert [step.loss_scale for step in run.steps] == [1024, 1024, 2048]


@pytest.mark.parametrize("way", WAYS)
def test_the_shadow_skips_the_steps_that_the_scaler_skips(way, device):
    run, real, shadow = train("plain_sgd", way, device, scaler=2.0**19, dtype=torch.float16)
    assert run.steps[0].skipped and not run.steps[0].updated and not run.steps[-1].skipped
    assert 0 < gap(real, shadow) < 1e-3


def test_lbfgs_evaluates_its_closure_many_times_in_one_step():
    def minimise(x, context):
        w = torch.zeros_like(x[0], requires_grad=True)
        optimizer = optim.LBFGS([w], max_iter=3)

        def closure():
            optimizer.zero_grad()
            loss = (x @ w - 1).square().mean()
            loss.backward()
            return loss

        with context as run:
            optimizer.step(closure)
        return w, run

    x = data()[0]
    w, run = minimise(x, precaudit.trace(quiet=True))
    assert torch.equal(w, minimise(x, nullcontext())[0]) and not run.unaudited and len(run.steps) == 1

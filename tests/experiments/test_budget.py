"""The budget is held against interventions on the real model."""

import copy
import json
import random
from collections import OrderedDict

import pytest
import torch
from common import data, gap, loss_of, net
from torch import nn

import precaudit


class Exact(nn.Module):
    """Computes in fp64, and returns fp32."""

    def __init__(self, module):
        super().__init__()
        self.module = copy.deepcopy(module).double()

    def forward(self, x):
        return self.module(x.double()).float()


class Head(nn.Linear):
    """It widens its own output, so that every 16-bit rounding of a branch is made inside the branch."""

    def forward(self, x):
        return super().forward(x).to(self.weight.dtype)


class Branches(nn.Module):
    """The branch with the worst op hardly reaches the output."""

    def __init__(self):
        super().__init__()
        self.faint, self.middle, self.loud = (Head(24, 256) for _ in range(3))
        self.faint.weight.data[:, 1::2] = -self.faint.weight.data[:, ::2]

    def forward(self, x):
        nearly_pairs = x[:, ::2].repeat_interleave(2, 1) + 0.01 * x
        return 1e-2 * self.faint(nearly_pairs) + self.middle(x) + 2 * self.loud(x)


def measured(model, batch, loss_fn, mode):
    model = copy.deepcopy(model)
    with precaudit.precision(mode):
        if loss_fn is None:
            return model(batch)
        loss = loss_fn(model, batch)
        with torch.autocast("cpu", enabled=False):
            return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(model.parameters()))])


def removed_by_making_exact(name, model, batch, loss_fn, mode):
    true, changed = measured(Exact(model), batch, loss_fn, "fp32"), copy.deepcopy(model)
    setattr(changed, name, Exact(getattr(model, name)))
    before, after = (gap(measured(m, batch, loss_fn, mode), true) for m in (model, changed))
    return before, 1 - (after / before) ** 2


@pytest.mark.parametrize("mode", ["bf16", "fp16", "tf32"])
def test_making_the_top_module_exact_removes_its_share(mode):
    model, (x, _) = Branches(), data()
    budget = precaudit.budget(model, x, mode=mode)
    rel, removed = removed_by_making_exact("loud", model, x, None, mode)
    assert list(budget.modules)[:2] == ["loud", "middle"] and budget.modules["faint"] < 0.01
    assert budget.rel == pytest.approx(rel, rel=0.01) and sum(budget.modules.values()) == pytest.approx(1)
    assert budget.modules["loud"] == pytest.approx(removed, abs=0.03) and not budget.caveats
    assert (budget.without_top / rel) ** 2 == pytest.approx(1 - removed, abs=0.01)


@pytest.mark.parametrize("mode", ["bf16", "tf32"])
def test_the_same_for_gradients(mode):
    model, batch = Branches(), data(256)
    budget = precaudit.budget(model, batch, loss_of, mode=mode)
    top = budget.shares[0]
    rel, removed = removed_by_making_exact(top.module, model, batch, loss_of, mode)
    assert budget.result == "gradients" and budget.rel == pytest.approx(rel, rel=0.01)
    assert top.share == pytest.approx(removed, abs=0.1)


def test_the_real_intervention_is_reported_too():
    """The next module rounds an fp32 output again, so it gains less than the share promises."""
    model, batch = nn.Sequential(OrderedDict(up=nn.Linear(24, 96), down=nn.Linear(96, 7))), data(256)
    budget = precaudit.budget(model, batch, loss_of, mode="bf16")
    _, removed = removed_by_making_exact(budget.shares[0].module, model, batch, loss_of, "bf16")
    assert 1 - (budget.top_in_fp32 / budget.rel) ** 2 == pytest.approx(removed, abs=0.02)
    assert budget.without_top < budget.top_in_fp32 < budget.rel and "A real run" in repr(budget)


def test_reduction_order_against_reduced_precision():
    model, x = nn.Sequential(nn.Linear(4096, 64)), torch.randn(32, 4096)
    assert precaudit.budget(model, x).causes["reduction order"] > 0.9
    assert precaudit.budget(model, x, mode="tf32").causes["reduced precision"] > 0.99
    assert precaudit.budget(model.bfloat16(), x.bfloat16()).causes["reduced precision"] > 0.9


def test_in_place_ops_and_dropout_are_accounted_for():
    model = net(act=nn.SiLU(inplace=True), norm=True, dropout=0.3)
    budget = precaudit.budget(model, data(512)[0], mode="bf16")
    assert set(budget.modules) == {"up", "norm", "act", "drop", "down"} and not budget.caveats
    assert sum(part.rel**2 for part in budget.shares) == pytest.approx(budget.rel**2, rel=0.25)


def test_a_chosen_result_has_no_share_from_later_modules():
    model, batch = net(), data()
    assert precaudit.budget(model, batch[0], mode="bf16", result="act").modules["down"] == 0
    assert precaudit.budget(model, batch, loss_of, result="up.bias.grad").result == "up.bias.grad"
    assert "few elements" in precaudit.budget(model, batch, loss_of, mode="bf16", result="loss").caveats[0]


def test_only_large_parts_are_opened():
    model, x = nn.Sequential(nn.Sequential(nn.Linear(24, 24), nn.Tanh()), Branches()), data()[0]
    coarse, fine = (precaudit.budget(model, x, mode="bf16", resolution=r) for r in (1, 0))
    assert {part.module: part.inside for part in coarse.shares} == {"0": 2, "1": 3}
    assert set(fine.modules) == {"0.0", "0.1", "1", "1.faint", "1.middle", "1.loud"}
    assert fine.modules["0.0"] + fine.modules["0.1"] == pytest.approx(coarse.modules["0"], abs=0.05)
    assert "(with 3 submodules)" in repr(coarse) and "Checked: making" in repr(coarse)
    assert (
        json.loads(json.dumps(fine.to_dict(), allow_nan=False))["shares"][0]["module"]
        == fine.shares[0].module
    )


def test_a_run_that_does_not_repeat_is_said_to():
    model = net()
    model.act.register_forward_hook(lambda m, a, out: out + random.SystemRandom().random())
    assert any("did not repeat" in caveat for caveat in precaudit.budget(model, data()[0]).caveats)


def test_an_exact_result_and_a_broken_one():
    assert repr(precaudit.budget(nn.ReLU(), data()[0])).startswith("No op adds error")
    with pytest.raises(precaudit.UsageError, match=r"not finite.*overflow"):
        precaudit.budget(net(act=nn.ReLU()), 1e5 * data()[0], mode="fp16")
    with pytest.raises(precaudit.UsageError, match="resolution"):
        precaudit.budget(net(), data()[0], resolution=5)

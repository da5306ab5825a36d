"""A difference in the update is told in the optimizer's terms: the parameter, the state, the setting."""

import pytest
import torch
from common import data, fit, net, traced_fit
from torch.optim import SGD, Adam, AdamW, RMSprop

from precaudit import compare

KERNELS = [{"foreach": False}, {"foreach": True}, {"fused": True}]


def trained(kind, *, last=None, **options):
    """`last` has the settings that only the last bias gets."""
    model = net()
    *others, bias = model.parameters()
    groups = [{"params": others}, {"params": [bias], **(last or {})}]
    return traced_fit(model, data(), optimizer=kind(groups, **{"lr": 0.01, **options}), steps=2)


@pytest.mark.parametrize("kernel", KERNELS, ids=str)
@pytest.mark.parametrize("kind", [SGD, Adam, AdamW])
def test_a_parameter_that_only_one_run_decays(kind, kernel):
    exempt = trained(kind, weight_decay=0.1, last={"weight_decay": 0.0}, foreach=False)
    decayed = trained(kind, weight_decay=0.1, **kernel)
    assert compare(exempt, decayed).difference == "down.bias is decayed only in b"
    assert compare(decayed, exempt).difference == "down.bias is decayed only in a"


@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    ("kind", "shared", "changed", "said"),
    [
        (
            SGD,
            {},
            {"lr": 0.02},
            "the step size (lr, with any bias correction) is 0.01 in a against 0.02 in b",
        ),
        (SGD, {"momentum": 0.9}, {"momentum": 0.8}, "beta1 (or momentum) is 0.9 in a against 0.8 in b"),
        (SGD, {"weight_decay": 0.1}, {"weight_decay": 0.2}, "weight_decay is 0.1 in a against 0.2 in b"),
        (Adam, {}, {"betas": (0.8, 0.999)}, "beta1 (or momentum) is 0.9 in a against 0.8 in b"),
        (Adam, {}, {"betas": (0.9, 0.95)}, "beta2 (or alpha) is 0.999 in a against 0.95 in b"),
        (Adam, {}, {"eps": 1e-6}, "eps is 1e-08 in a against 1e-06 in b"),
        (RMSprop, {}, {"alpha": 0.9}, "beta2 (or alpha) is 0.99 in a against 0.9 in b"),
        (AdamW, {}, {"weight_decay": 0.1}, "the decay factor (1 - lr * weight_decay) is 0.9999 in a"),
    ],
)
def test_a_setting_is_named(kind, shared, changed, said, foreach):
    diff = compare(*(trained(kind, last=last, foreach=foreach, **shared) for last in (None, changed)))
    assert f"for down.bias, {said}" in diff.difference and "the gradients agree" in diff.summary


def test_a_fused_kernel_names_its_own_settings():
    diff = compare(trained(Adam, fused=True), trained(Adam, last={"eps": 1e-6}, fused=True))
    assert diff.difference == "for down.bias, eps is 1e-08 in a against 1e-06 in b"


def test_a_decay_in_another_form_is_not_taken_for_none():
    class ByHand(SGD):
        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter.sub_(0.01 * (parameter.grad + 0.5 * parameter))

    diff = compare(trained(SGD, weight_decay=0.1), trained(ByHand))
    assert "decayed only" not in diff.difference and "in the update of up.weight" in diff.difference


def resumed(state, store):
    model = net()
    optimizer = AdamW(model.parameters())
    fit(model, data(), optimizer=optimizer, steps=2)
    moments = optimizer.state[model.down.weight]
    moments[state] = store(moments[state]).float()
    return traced_fit(model, data(), optimizer=optimizer)


@pytest.mark.parametrize(
    ("store", "verdict"),
    [(torch.zeros_like, "different_inputs"), (torch.Tensor.bfloat16, "reduced_precision")],
)
@pytest.mark.parametrize("state", ["exp_avg", "exp_avg_sq"])
def test_a_state_that_a_checkpoint_changed_is_named(state, store, verdict):
    diff = compare(resumed(state, torch.clone), resumed(state, store))
    assert diff.verdict == verdict and "optimizer state" in diff.summary
    assert f"{state} of down.weight" in diff.difference and "reference" not in diff.remedy
    assert diff.rerun is None


def test_an_update_that_is_scaled_before_it_is_added_shows_no_step_size():
    class Prescaled(SGD):
        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for parameter in group["params"]:
                    parameter.add_(parameter.grad * -0.02)

    diff = compare(trained(SGD), trained(Prescaled))
    assert diff.verdict == "different_math" and "step size" not in diff.difference

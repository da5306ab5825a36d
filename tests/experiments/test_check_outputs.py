"""`check_outputs`: arrays from a runtime that cannot be traced."""

import copy

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch
from common import data, net
from torch import nn

import precaudit

X = data()[0]


def ported(model, activation=np.tanh):
    """NumPy, with sums that run backwards."""

    def linear(layer, x):
        products = x[:, None] * layer.weight.detach().cpu().numpy()
        return products[..., ::-1].cumsum(2)[..., -1] + layer.bias.detach().cpu().numpy()

    up = linear(model.up, X.numpy())
    return {"up": up, "act": activation(up), "down": linear(model.down, activation(up))}


def test_a_sound_port_is_rounding_and_says_how_weak_that_is(device):
    model = net().to(device)
    diff = precaudit.check_outputs(model, X, ported(model)["down"])
    assert (diff.verdict, diff.basis) == ("reduction_order", "magnitude")
    assert 1e-7 < diff.resolution < 1e-5 and "weaker evidence" in str(diff)


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_modules_outputs_place_a_bug(suffix, tmp_path):
    model, path = net(), tmp_path / f"port{suffix}"
    arrays = dict(reversed(ported(model, lambda x: np.tanh(x * np.float32(1.001))).items()))
    np.savez(path, **arrays) if suffix == ".npz" else safetensors.numpy.save_file(arrays, path)
    diff = precaudit.check_outputs(model, X, path)
    assert (diff.verdict, diff.origin.module, diff.origin.op) == ("different_math", "act", "aten.tanh")
    diff.write_report(tmp_path / "report.html")
    assert "leaps after up" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("factor", "verdict"), [(1, "identical"), (1 + 2e-6, "undetermined"), (1.0001, "different_math")]
)
def test_a_gap_between_the_two_limits_is_undetermined(factor, verdict):
    model = net()
    assert precaudit.check_outputs(model, X, model(X).detach() * factor).verdict == verdict


def test_a_narrower_format_is_named_and_then_accepted():
    model = net()
    engine = copy.deepcopy(model).bfloat16()(X.bfloat16()).float().detach().numpy()
    diff = precaudit.check_outputs(model, X, engine)
    assert diff.verdict == "different_math" and 'mode="bf16"' in diff.remedy
    for array in (engine, engine.astype(ml_dtypes.bfloat16)):
        assert precaudit.check_outputs(model, X, array, mode="bf16").verdict == "reduced_precision"


@pytest.mark.parametrize("wrong", [1.0, np.nan])
def test_one_wrong_element_is_named(wrong):
    model = net()
    engine = copy.deepcopy(model).bfloat16()(X.bfloat16()).float().detach().numpy()
    engine[40, 3] += wrong
    diff = precaudit.check_outputs(model, X, engine, mode="bf16")
    assert diff.verdict == "different_math" and "at [40, 3]." in diff.evidence[0]


def test_outputs_by_name_or_by_position_and_integers_left_out():
    model = net()

    def named(x):
        return {"scores": model(x), "best": model(x).argmax(1)}

    scores = ported(model)["down"]
    for outputs in (scores, [scores], {"scores": scores.astype(">f4"), "best": scores.argmax(1)}):
        diff = precaudit.check_outputs(named, X, outputs)
        assert diff.verdict == "reduction_order"
    assert diff.skipped == ("best, which holds integers",)


def test_a_lists_positions_are_not_the_names_of_modules():
    model = torch.nn.Sequential(torch.nn.Linear(24, 24), torch.nn.Tanh())
    hidden, out = model[0](X).detach().numpy(), model(X).detach().numpy()
    for outputs in ([out], {"0": hidden, "1": out}):
        assert precaudit.check_outputs(model, X, outputs).verdict == "identical"


def test_a_model_that_draws_has_no_yardstick_and_is_left_as_it_was():
    model = net(norm=True, dropout=0.5)
    state, before = torch.get_rng_state(), copy.deepcopy(model.state_dict())
    diff = precaudit.check_outputs(model, X, ported(model)["down"])
    assert diff.verdict == "undetermined" and "eval" in diff.remedy
    assert torch.equal(state, torch.get_rng_state())
    assert all(map(torch.equal, before.values(), model.state_dict().values()))


@pytest.mark.parametrize(
    ("outputs", "said"),
    [
        (np.zeros((7, 64), np.float32), r"\(7, 64\), and the model gives \(64, 7\)"),
        ({"dwon": np.zeros((64, 7))}, "'dwon' in outputs is no"),
        (np.zeros((64, 7), int), "only integers"),
        (np.array(["a"]), "no numbers"),
        ([1.0, 2.0], "holds no array"),
        ("absent.npy", "cannot read absent.npy"),
        (__file__, "must end in .npy"),
    ],
)
def test_bad_outputs(outputs, said):
    with pytest.raises(precaudit.UsageError, match=said):
        precaudit.check_outputs(net(), X, outputs)


def test_the_suspects_are_the_ops_since_the_last_array_that_was_right():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), torch.randn(16, 8)
    with torch.no_grad():
        arrays = {"0": model[0](x).numpy(), "2": model[2](model[0](x).sigmoid()).numpy()}
    assert [site.module for site in precaudit.check_outputs(model, x, arrays).suspects] == ["2", "1"]


@pytest.mark.parametrize(
    ("mode", "fill"), [("fp32", -1e9), ("fp32", torch.finfo().min), ("bf16", -1e9), ("fp16", -1e4)]
)
@pytest.mark.parametrize("factor", [1.0, 1.5])
def test_a_mask_hides_no_bug(mode, fill, factor):
    torch.manual_seed(0)
    linear, x, masked = nn.Linear(16, 16), torch.randn(16, 16), torch.ones(16, 16).triu(1).bool()

    def scores(x, factor=1.0):
        return (linear(x) * factor).masked_fill(masked, fill)

    ported = scores(x, factor).detach().numpy()
    diff = precaudit.check_outputs(scores, x, ported, mode=mode)
    assert (diff.verdict == "different_math") == (factor != 1) and diff.verdict != "undetermined"


def test_a_running_sum_and_a_cancelling_formula_are_not_called_bugs():
    rows = torch.rand(50_000, 8, generator=torch.Generator().manual_seed(0))
    assert precaudit.check_outputs(lambda x: x.sum(0), rows, rows.numpy().sum(0)).verdict == "undetermined"
    small = rows[:32] / 100
    ported = 2 / (1 + np.exp(-2 * small.numpy())) - 1
    assert precaudit.check_outputs(torch.tanh, small, ported).verdict == "undetermined"


def test_a_model_that_autocast_does_not_reach_gives_no_yardstick():
    model = net()
    theirs = copy.deepcopy(model).bfloat16()(X.bfloat16()).detach().float()
    diff = precaudit.check_outputs(
        torch.autocast("cpu", enabled=False)(model.forward), X, theirs, mode="bf16"
    )
    assert diff.verdict == "undetermined" and "no op of the model ran in bf16" in diff.summary
    assert precaudit.check_outputs(model, X, theirs, mode="bf16").verdict == "reduced_precision"

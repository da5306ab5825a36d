"""Values that leave torch and come back in a form that the shadow cannot follow."""

import io
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from common import autocast, data, net, traced_fit
from compare_kit import BF16, Apply
from corpus import PAIRS, in_python, through_a_file, through_numpy, through_safetensors, trained

import precaudit
from precaudit import compare


def test_a_logged_norm_does_not_hide_a_small_change_in_the_optimizer():
    def log(model):
        in_python([p.grad for p in model.parameters()])

    assert compare(trained(before=log), trained(BF16, before=log, eps=2e-8)).verdict == "different_math"


def test_a_logged_loss_does_not_hide_a_constant_that_was_used_before_it():
    def run(smoothing, dtype):
        def loss_fn(model, batch):
            return F.cross_entropy(model(batch[0]).float(), batch[1], label_smoothing=smoothing)

        return traced_fit(net(), data(), parts=2, dtype=dtype, loss_fn=loss_fn)

    assert compare(run(0, None), run(1e-5 / 3, BF16)).verdict == "different_math"


@pytest.mark.parametrize(("square", "verdict"), [(3, "undetermined"), (3.001, "different_math")])
def test_a_constant_that_numpy_computed_in_fp32(square, verdict):
    scale = float(1 / np.sqrt(np.float32(square)))
    a = trained(loss=lambda out, y: F.cross_entropy(out / math.sqrt(3), y))
    assert compare(a, trained(BF16, loss=lambda out, y: F.cross_entropy(out * scale, y))).verdict == verdict


@pytest.mark.parametrize("reload", [through_a_file, through_numpy, through_safetensors])
def test_state_that_is_saved_and_loaded_inside_the_trace(reload):
    for first in (None, reload):
        diff = compare(trained(after=first), trained(BF16, after=reload))
        assert diff.verdict == "undetermined" and "its own results" in diff.summary
    same = compare(trained(), trained(after=reload))
    assert same.verdict == "identical" and "proves nothing" in same.warnings[0]


@pytest.mark.parametrize("whole", [False, True])
def test_a_checkpoint_that_is_evaluated_in_another_model(whole):
    x = data()[0]

    def evaluate(model):
        torch.save(model if whole else model.state_dict(), file := io.BytesIO())
        best = loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        if not whole:
            best = net(seed=1)
            best.load_state_dict(loaded)
        with torch.no_grad():
            best(x)

    diff = compare(trained(after=evaluate), trained(BF16, after=evaluate))
    assert diff.verdict == "undetermined" and "its own results" in diff.summary


def test_other_weights_in_a_model_that_joins_later_are_no_round_trip():
    def evaluating(seed):
        other, x = net(seed=seed), data()[0]
        return lambda model: other(x)

    assert (
        compare(trained(after=evaluating(1)), trained(BF16, after=evaluating(2))).verdict
        == "different_inputs"
    )


def test_a_layer_that_numpy_computes():
    """Even a large gap can come from rounding there: the trace cannot see a threshold in NumPy."""

    def run(act, dtype):
        model = net(act=Apply(act))
        with torch.no_grad(), precaudit.trace(model, quiet=True) as traced, autocast(dtype):
            model(data()[0])
        return traced

    smooth = run(torch.tanh, None), run(lambda h: torch.from_numpy(np.tanh(h.float().numpy())), BF16)
    step = (
        run(lambda h: (h > 0.5).float(), None),
        run(lambda h: torch.from_numpy(1.0 * (h.float().numpy() > 0.5)).float(), BF16),
    )
    for runs in (smooth, step):
        diff = compare(*runs)
        assert (diff.verdict, diff.origin.module) == ("undetermined", "act")


def test_a_size_that_python_read():
    def scaled(out, y):
        return F.cross_entropy(out, y) / len(out.detach().unique())

    diff = compare(trained(loss=scaled), trained(BF16, loss=scaled))
    assert diff.verdict == "undetermined" and "unique" in diff.origin.op


def test_inputs_that_differ_in_their_last_bits_are_not_called_more_than_that():
    x, y = data()
    diff = compare(traced_fit(net(), (x, y)), traced_fit(net(), (x / 3 * 3 + 1 - 1, y)))
    assert diff.verdict == "different_inputs" and diff.summary.startswith("Different inputs")


def test_a_logged_array_excuses_no_learning_rate():
    history = []

    def log(model):
        history.append(model.up.weight.grad.numpy().std())

    diff = compare(trained(BF16, before=log), trained(BF16, before=log, lr=0.0100031415926, loss=reordered))
    assert (diff.verdict, diff.origin.phase) == ("different_math", "optimizer")


def reordered(out, y):
    return F.cross_entropy(out.flip(0), y.flip(0))


@pytest.mark.parametrize("name", ["a number comes back unchanged", "a literal that equals a read"])
def test_a_bf16_number_that_comes_back_unchanged_keeps_its_shadow(name):
    diff = compare(PAIRS[name].a(), PAIRS[name].b())
    assert (diff.verdict, diff.basis) == ("reduced_precision", "shadows")


def test_a_read_with_the_same_bits_in_both_runs_hides_no_bug():
    def run(gain):
        return traced_fit(net(act=Apply(lambda h: h * math.tanh(h.std().item()) * gain)), data(), dtype=BF16)

    assert compare(run(1.0), run(1.02)).verdict == "different_math"


def test_a_read_excuses_nothing_that_parts_before_it():
    def run(gain, dtype):
        def scaled(out, y):
            return F.cross_entropy(out, y) / max(1, out.std().item())

        model = net(act=Apply(lambda h: h * gain))
        return traced_fit(model, data(), dtype=dtype, loss_fn=lambda m, b: scaled(m(b[0]).float(), b[1]))

    diff = compare(run(1.0, None), run(1.001, BF16))
    assert (diff.verdict, diff.origin.module) == ("different_math", "act")

"""What a comparison's report says must not seem to contradict its verdict."""

from dataclasses import replace

import pytest
import torch
from common import traced_call
from compare_kit import Apply
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

import precaudit
from precaudit.report import terminal
from precaudit.report.comparison import render_comparison

X = torch.linspace(20, 21, 64)


def compared(a, b):
    return precaudit.compare(traced_call(a), traced_call(b))


def said(diff):
    return " ".join(str(diff).split())


def softmax(x):
    return x.exp() / x.exp().sum()


def test_only_a_bug_has_an_origin():
    rounding, bug = compared(X.log, lambda: X.bfloat16().log()), compared(X.log, X.log1p)
    assert (rounding.verdict, bug.verdict) == ("reduced_precision", "different_math")
    assert "Runs part at aten._to_copy" in said(rounding) and "Origin" not in said(rounding)
    assert "Origin" in said(bug) and "Runs part at" not in said(bug)


def test_fp32_against_fp64_is_not_put_down_to_reduction_order():
    diff = compared(lambda: X.double().log(), X.log)
    assert diff.verdict == "reduced_precision"
    assert "Run a is closer to fp64" in said(diff) and "reduction order" not in said(diff)


@pytest.mark.parametrize(
    ("share", "words"),
    [(0.001, "makes only under 1% of"), (0.2, "makes only 20% of"), (0.9, "90% reduced precision")],
)
def test_a_small_share_of_the_narrower_format_is_explained(share, words):
    diff = compared(X.log, lambda: X.bfloat16().log())
    assert words in said(replace(diff, precision_share=share))


def test_a_share_of_nothing_is_not_mentioned():
    narrow = compared(X.log, lambda: X.bfloat16().log())
    reordered = compared(lambda: X.log().sum(), lambda: X.log().cumsum(0)[31] + sum(X.log()[32:]))
    assert (narrow.verdict, reordered.verdict) == ("reduced_precision", "reduction_order")
    assert "differ is reduced precision." in said(narrow) and "differ is reduction order." in said(reordered)
    assert "0%" not in said(narrow) + said(reordered)


def test_of_two_different_programs_neither_is_called_closer():
    report = said(compared(X.log1p, lambda: X.bfloat16().log()))
    assert "different_math" in report and "closer" not in report
    assert "Against its own shadow, run a is off by" in report


def test_printed_lines_end_without_padding(capsys):
    terminal.show(render_comparison(compared(X.log, X.log1p)))
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) > 5 and [line for line in lines if line.endswith(" ")] == []


@pytest.mark.parametrize("order", [1, -1])
def test_a_run_that_is_nan_in_fp64_too_is_not_closer_to_it(order):
    report = said(compared(*(X.log, lambda: (-X).log())[::order]))
    assert "Not finite even in fp64" in report and " to fp64" not in report


def test_two_runs_that_overflow_are_not_close_to_fp64():
    diff = compared(lambda: softmax(X * 9), lambda: softmax((X * 9).half()))
    assert "Neither run is close to fp64" in said(diff)


def test_a_row_of_many_tensors_says_how_many_differ():
    def trained(decay):
        torch.manual_seed(0)
        model = torch.nn.Linear(64, 2)
        groups = [{"params": [model.weight]}, {"params": [model.bias], "weight_decay": decay}]
        with precaudit.trace(model, quiet=True) as run:
            model(X).sum().backward()
            torch.optim.SGD(groups, 0.1).step()
        return run

    (row,) = (
        line for line in str(precaudit.compare(trained(0), trained(0.1))).splitlines() if "2 par" in line
    )
    assert row.split()[-3:] == ["differ", "in", "1"]


def test_equal_bits_warn_of_a_hidden_factor_also_after_python_has_read_a_value():
    def run(factor):
        model = torch.nn.Sequential(Apply(lambda x: x * factor), torch.nn.LayerNorm(64, eps=0.0)).bfloat16()
        with precaudit.trace(model, quiet=True) as traced:
            x = X.bfloat16()[None]
            model(x * (x / 3).mean().item())
        return traced

    diff = precaudit.compare(run(1.0), run(1 + 1e-5))
    assert diff.verdict == "identical" and "shadows of 0.<out>" in diff.warnings[0]
    assert not precaudit.compare(run(1.0), run(1.0)).warnings


def test_a_miscompile_is_said_once_and_not_looked_for_in_the_shadows():
    def wrong_backend(graph, examples):
        return aot_autograd(fw_compiler=lambda module, _: make_boxed_func(lambda x: (x * 3,)))(
            graph, examples
        )

    def double(x):
        return x * 2

    compiled = torch.compile(double, backend=wrong_backend)
    diff = compared(lambda: double(X), lambda: compiled(X))
    assert diff.cause == "miscompiled" and "Finding" not in said(diff)
    assert "need not show in the shadows" in said(diff) and "Run a is closer to fp64" in said(diff)


def test_errors_that_cannot_add_up_to_the_gap_name_no_closer_run():
    diff = compared(X.log, lambda: X.bfloat16().log())
    apart = replace(diff, values=tuple(replace(value, real_gap=1.0) for value in diff.values))
    assert "closer" in said(diff) and "closer" not in said(apart)


def test_another_runtime_has_no_suspect_to_look_at_first():
    model = torch.nn.Sequential(Apply(lambda x: x.log().exp()))
    report = said(precaudit.check_outputs(model, X, {"0": X.numpy() * 2}))
    assert "one of the ops at test_comparison_wording.py" in report and "First seen at aten.exp" in report


def test_a_port_that_returns_another_tensor_first_is_not_said_to_differ_inside():
    class Returning(torch.nn.Module):
        def __init__(self, layer, outputs):
            super().__init__()
            self.layer, self.outputs = layer, outputs

        def forward(self, x):
            return self.outputs(self.layer(x))

    layer = torch.nn.Linear(16, 16)
    original = Returning(layer, lambda hidden: {"last": hidden.softmax(1)})
    port = Returning(layer, lambda hidden: [hidden, hidden.log_softmax(1).exp()])
    diff = precaudit.check_models(original, port, torch.randn(4, 16))
    assert (diff.verdict, diff.warnings) == ("reduction_order", ())

"""Following a value that Python has read: whether it reaches an op or a branch, and the taint it leaves."""

import importlib
import json
import logging
import math
import random
from types import SimpleNamespace

import pytest
import torch
from common import traced_call

import precaudit
from precaudit.records.graph import Taint
from precaudit.records.values import Kind

LOGGER = logging.getLogger(__name__)
X = torch.rand(300, generator=torch.Generator().manual_seed(0))


def mean():
    """About 0.5, with a rounding error of about 1e-3."""
    return X.bfloat16().mean()


def taint_of(program):
    run = traced_call(program)
    return next(seen.taint for seen in run.record.observations if seen.kind is Kind.WATCHED)


def read_of(program):
    return next(node.read for node in traced_call(program).record.nodes.values() if node.read)


def twice(value):
    return 2 * value


class Meter:
    def update(self, value):
        self.latest = value

    def scale(self, x):
        return x * self.latest


def in_one_expression():
    return X * (1 + mean().item())


def through_a_helper():
    gain = twice(float(mean()))
    return X * gain


def through_a_generator():
    def total():
        return math.sqrt(sum(part.item() for part in (mean(), mean())))

    return X / total()


def through_an_attribute():
    meter = Meter()
    meter.update(mean().item())
    return meter.scale(X)


def through_numpy():
    return torch.from_numpy(X.bfloat16().float().numpy() * 2)


def printed():
    print(f"{mean().item():.3f}")
    return X * 2


def collected():
    history = []
    history.append(mean().item())
    return X * 2


def checked():
    assert math.isfinite(mean().item())
    return X * 2


@pytest.mark.parametrize(
    "program", [in_one_expression, through_a_helper, through_a_generator, through_an_attribute, through_numpy]
)
def test_a_value_that_comes_back_taints_the_result(program):
    assert taint_of(program) == Taint.HOST


def summed():
    total, by_name = 0.0, {}
    for _ in range(2):
        total += mean().item() * 32
    by_name["mean"] = round(total / 64, 3)
    LOGGER.info("%s", json.dumps(by_name))
    return X * 2


class Average:
    def __init__(self):
        self.readings = []

    def take(self, reading):
        self.readings.append(reading)

    def of_readings(self):
        return sum(self.readings) / len(self.readings)


def averaged():
    average = Average()
    average.take(mean().item())
    print(average.of_readings())
    return X * 2


def shown_as_text():
    value = mean()
    print(value, f"{value!r}", [value], "%s" % value)  # noqa: UP031
    LOGGER.error("%s", value)
    return X * 2


def test_printing_a_tensor_reaches_nothing(monkeypatch):
    monkeypatch.setattr(LOGGER, "propagate", False)  # to pytest's own handlers
    reads = [node.read for node in traced_call(shown_as_text).record.nodes.values() if node.read]
    assert len(reads) >= 5 and not any(read.reaches for read in reads)


def test_a_tensors_text_on_a_device(device):
    x = X.to(device)
    assert read_of(lambda: x * len(repr(x.bfloat16().mean()))).error > 0


def test_only_a_steered_trace_changes_a_tensors_text():
    def text(**options):
        with precaudit.trace(quiet=True, **options):
            return repr(mean())

    assert text() == repr(mean())
    assert text(steer=True) == f"tensor({X.double().mean():.4f}, dtype=torch.bfloat16)" != text()


@pytest.mark.parametrize(
    ("taken", "reaches"), [("logs.last", True), ("getattr(logs, 'last')", True), ("logs.other", False)]
)
def test_a_global_that_another_module_may_take(tmp_path, monkeypatch, taken, reaches):
    name = f"logs_{tmp_path.name}"
    (tmp_path / f"{name}.py").write_text("other = 1\ndef log(x):\n    global last\n    last = x.item()\n")
    program = f"import {name} as logs\ndef run(x, mean):\n    logs.log(mean)\n    return x * {taken}\n"
    (tmp_path / f"uses_{name}.py").write_text(program)
    monkeypatch.syspath_prepend(tmp_path)
    run = importlib.import_module(f"uses_{name}").run
    assert read_of(lambda: run(X, mean())).reaches is reaches


@pytest.mark.parametrize("program", [printed, collected, checked, summed, averaged])
def test_logging_reaches_nothing(program):
    assert taint_of(program) == 0 and not read_of(program).reaches


SETTINGS = SimpleNamespace(gain=1.0)


def in_a_far_branch():
    return X * 2 if mean().item() > 100 else X + 1


def as_a_count():
    for _ in range(int(mean() * 10)):
        pass
    return X * 2


def in_a_filter():
    return X * len([value for value in [mean().item()] if value > 0.5])


def in_anothers_attribute():
    SETTINGS.gain = mean().item()
    return X * 2


def in_a_list_with_two_names():
    first = []
    second = first
    second.append(mean().item())
    return X * 2


def in_a_list_that_was_passed(values=None):
    values = values or []
    values.append(mean().item())
    return X * 2


def as_a_key_for_sorting():
    tensors = [X, X + 1]
    tensors.sort(key=lambda _: mean().item())
    return tensors[0]


def given_to_a_library():
    random.Random(mean().item())
    return X * 2


def from_a_generator():
    def values():
        yield mean().item()

    list(values())
    return X * 2


@pytest.mark.parametrize(
    "program",
    [
        in_a_far_branch,
        as_a_count,
        in_a_filter,
        in_anothers_attribute,
        in_a_list_with_two_names,
        in_a_list_that_was_passed,
        as_a_key_for_sorting,
        given_to_a_library,
        from_a_generator,
        eval("lambda: X * mean().item()"),
    ],
)
def test_whatever_is_not_plainly_a_log_may_reach_anything(program):
    assert read_of(program).reaches


def test_taint_passes_from_op_to_op():
    assert taint_of(lambda: X[X.bfloat16() > 0.5].exp().sum()) == Taint.FORCED
    assert taint_of(lambda: (X / 3).view(torch.int32).float() + 1) == Taint.UNAUDITED

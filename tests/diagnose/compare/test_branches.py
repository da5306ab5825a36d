"""Python branches on floats, which rounding can flip out of the shadow's sight."""

import runpy

import pytest
import torch
from common import data, net, traced_fit
from compare_kit import Apply
from corpus import as_a_tensor, between_the_first_losses, halve, on_the_line, reacting, through_a_name

from precaudit import compare


@pytest.mark.parametrize("branch", [on_the_line, through_a_name, as_a_tensor])
def test_a_threshold_between_the_runs(branch, tmp_path):
    limit = between_the_first_losses()
    for name, dtype in (("a", None), ("b", torch.bfloat16)):
        reacting(lambda optimizer: lambda loss: branch(loss, limit, optimizer), dtype).save(tmp_path / name)
    diff = compare(tmp_path / "a", tmp_path / "b")
    assert diff.verdict == "undetermined"
    assert diff.origin.line - branch.__code__.co_firstlineno == 1


def test_a_branch_that_both_runs_take_alike_does_no_harm():
    def react(optimizer):
        return lambda loss: on_the_line(loss, 0.1, optimizer)

    assert compare(reacting(react, None), reacting(react, torch.bfloat16)).verdict == "reduced_precision"


@pytest.mark.parametrize("settled", [torch.equal, torch.allclose])
def test_a_loop_that_rounding_ends_sooner(settled):
    def solve(h):
        z = h * 0
        for _ in range(50):
            z, last = torch.tanh(0.5 * z + h), z
            if settled(z, last):
                break
        return z

    diff = compare(*(traced_fit(net(act=Apply(solve)), data(), dtype=d) for d in (None, torch.bfloat16)))
    assert diff.verdict == "undetermined" and diff.origin.op == f"aten.{settled.__name__}"


METER = """
class Meter:
    def __init__(self):
        self.total, self.count = 0.0, 0

    def update(self, value):
        self.total += value
        self.count += 1

    @property
    def average(self):
        return self.total / self.count
"""


def by_a_property(meter, loss, limit, optimizer):
    meter.update(loss.item())
    if meter.average > limit:
        halve(optimizer)


def test_a_threshold_on_a_meter_from_another_file(tmp_path):
    (tmp_path / "meter.py").write_text(METER)
    new_meter, limit = runpy.run_path(str(tmp_path / "meter.py"))["Meter"], between_the_first_losses()

    def react(optimizer):
        meter = new_meter()
        return lambda loss: by_a_property(meter, loss, limit, optimizer)

    diff = compare(reacting(react, None), reacting(react, torch.bfloat16))
    assert diff.verdict == "undetermined" and "may reach an op or a branch" in diff.summary

"""Ops that wait for the flush, and are measured together there, get the records that they would alone."""

import weakref
from contextlib import ExitStack
from dataclasses import asdict

import pytest
import torch
from torch.utils._pytree import tree_leaves

import precaudit
from precaudit.capture.dispatch import plan
from precaudit.capture.measure import ledger, measurement, setups, tally


@pytest.mark.parametrize("mode", ["fp32", "tf32", "bf16"])
@pytest.mark.parametrize("own_only", [False, True])
def test_a_record_does_not_depend_on_its_batch(mode, own_only, monkeypatch):
    pairs = []

    def both_ways(samples):
        together = tally.tally(samples)
        alone = [tally.tally([sample])[0] for sample in sorted(samples, key=lambda sample: sample.node)]
        pairs.extend(zip(*(sorted(found, key=place) for found in (together, alone)), strict=True))
        return together

    def place(record):
        return record.node, record.output

    monkeypatch.setattr(ledger, "tally", both_ways)
    w = torch.randn(32, 1)
    with precaudit.trace(quiet=True, own_only=own_only), precaudit.precision(mode):
        for n in (1, 2, 7, 9, 63, 65, 300, 600, 1000):
            y = (torch.randn(n, 32) @ w).exp() + 1
            (-y).mul_(1.5).log()
            y.add_(1e-9).half().mul(1e-7)
    assert len(pairs) > 50
    assert_alike(pairs)


def assert_alike(pairs):
    def figures(record):
        fields = asdict(record)
        for stats in filter(None, (fields["own"], fields["total"])):
            stats["bits"] = 2 ** stats["bits"]  # a logarithm near zero has no relative accuracy
        return tree_leaves(fields)

    for fast, plain in pairs:
        assert figures(fast) == [
            pytest.approx(x, rel=1e-11, abs=0, nan_ok=True) if isinstance(x, float) else x
            for x in figures(plain)
        ]


def awkward_ops(dtype):
    """Ordinary, vanishing, overflowing and lost results, of lengths on both sides of each limit."""
    torch.manual_seed(0)
    for shape in ((), (1,), (7, 9), (64, 64), (4097,), (30, 20, 3, 3)):
        for size in (1.0, 1e-7, 1e-30, 300.0, 1e25, 1e-170):
            x, y = ((torch.randn(shape, dtype=torch.float64) * size).to(dtype) for _ in range(2))
            if len(shape) == 4:
                x, y = (t.contiguous(memory_format=torch.channels_last) for t in (x, y))
            (x * y).relu().sqrt().add_(1).addcdiv_(x, y, value=0.1).sum()
            x.lerp_(y, 1e-3).add_(size * 1e-9)
            torch._foreach_mul_([x, y], [0.5, 3.0])
            torch._foreach_add([x, y], [y, x], alpha=2)
            for number in (0.3, 0.3, 7.0, 0.0, -0.0):
                torch._foreach_mul([x, y], torch.tensor(number, dtype=dtype))
                x / torch.tensor(number, dtype=torch.float64 if shape else dtype)

            for zero in (0.0, -0.0):
                x / zero
            if len(shape) == 2:
                x.T.tanh() - y.T
                x[::2].mul_(x[::2])
                (x * y[0] + y[:, :1]).masked_fill(x[0] > 0, 2.5).half().float()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("own_only", [False, True])
def test_ops_measured_together_get_the_records_that_they_would_alone(dtype, own_only, monkeypatch):
    runs, joined = [], []
    monkeypatch.setattr(
        ledger,
        "samples_of",
        lambda measurements: joined.append(len(measurements)) or measurement.samples_of(measurements),
    )
    for _ in range(2):
        with precaudit.trace(quiet=True, own_only=own_only) as run:
            awkward_ops(dtype)
        runs.append(run)
        monkeypatch.setattr(setups, "_can_be_joined", lambda *_: False)
        monkeypatch.setattr(plan, "_plans", {})
    assert max(joined) > 10 and not runs[0].unaudited
    assert_alike(zip(runs[0].ops, runs[1].ops, strict=True))


def test_a_failed_reference_of_joined_ops_is_listed(monkeypatch):
    monkeypatch.setattr(ledger, "samples_of", lambda measurements: 1 / 0)
    with precaudit.trace(quiet=True) as run:
        torch.ones(3).tanh().sum()
    assert [op.site.op for op in run.ops] == ["aten.ones", "aten.sum"]
    assert [(gap.site.op, "ZeroDivisionError" in gap.reason) for gap in run.unaudited] == [
        ("aten.tanh", True)
    ]


def test_a_waiting_op_keeps_no_tensor_of_the_run_alive():
    with precaudit.trace(quiet=True):
        x = torch.ones(5)
        y = x.tanh()
        storages = [weakref.ref(t.untyped_storage()) for t in (x, y)]
        del x, y
        assert [storage() for storage in storages] == [None, None]


def test_a_waiting_op_is_judged_in_the_denormal_mode_that_it_ran_in():
    x = torch.full((8,), 1e-40)
    with precaudit.trace(quiet=True) as run:
        try:
            torch.set_flush_denormal(True)
            x * 1e10
        finally:
            torch.set_flush_denormal(False)
    assert run.ops[0].own.rel < 1e-7 and not run.findings


def test_a_function_that_starts_a_trace_and_returns_frees_its_tensors():
    def start(stack):
        batch = torch.ones(3)
        stack.enter_context(precaudit.trace(quiet=True))
        return weakref.ref(batch)

    with ExitStack() as stack:
        assert start(stack)() is None


def test_a_number_that_is_filled_from_a_tensor_is_audited():
    x = torch.tensor(0.3)
    with precaudit.trace(quiet=True) as run:
        x.masked_fill(x > 0, x / 7)
    assert run.ops[-1].site.op == "aten.masked_fill" and not run.unaudited


def test_lists_that_overlap_get_their_shadows_and_no_false_finding():
    a, b = torch.randn(2, 5000)
    true = a.double() * 0.7 * 0.7
    with precaudit.trace(quiet=True) as run:
        torch._foreach_mul_([a, b, a], 0.7)
        assert run.shadow(a).equal(true)
    assert not run.findings and len(run.ops) == 1
    assert ["several positions" in gap.reason for gap in run.unaudited] == [True]


@torch.library.custom_op("measurements::linear", mutates_args=())
def linear_with_a_branch(x: torch.Tensor, weight: torch.Tensor, off_by: float) -> torch.Tensor:
    out = x @ weight
    if x.dtype is torch.float32:
        out *= 1 + off_by * torch.finfo().eps
    return out


@pytest.mark.parametrize(("off_by", "kinds"), [(0, []), (2, []), (7, ["inaccurate_op"])])
def test_a_branch_for_fp32_gets_no_allowance_for_the_rounding_of_a_sum(off_by, kinds):
    torch.manual_seed(0)
    x, weight = torch.randn(16, 32), torch.randn(32, 10)
    with precaudit.trace(quiet=True) as run:
        linear_with_a_branch(x, weight, off_by)
    assert [finding.kind for finding in run.findings] == kinds and not run.unaudited

"""Each fault is named where it starts, with its numbers, and its healthy twin is not."""

import json
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from common import autocast, data, loss_of, net, traced_call, traced_fit
from findings_kit import alarms, only
from torch import nn

import precaudit
from precaudit.diagnose.findings import findings
from precaudit.records.values import Kind


def overflowing():
    model = nn.Sequential(nn.Linear(256, 4, bias=False), nn.LayerNorm(4), nn.Linear(4, 2)).half()
    nn.init.constant_(model[0].weight, 14.0)
    return model, torch.full((2, 256), 20.0).half()


@pytest.mark.parametrize("options", [{}, {"own_only": True}])
@pytest.mark.parametrize("sign", [1, -1])
def test_an_overflow_is_named_once_and_not_the_nan_after_it(sign, options):
    model, x = overflowing()
    finding = only(traced_call(lambda: model(sign * x), model, **options), "overflow")
    assert (finding.site.module, finding.severity) == ("0", "error")
    assert "71,680" in finding.problem and "65,504" in finding.problem


def test_an_overflow_that_turns_into_zeros_is_still_an_error():
    x = (300 * torch.randn(4, 64)).half()
    run = traced_call(lambda: x * x.pow(2).mean(-1, keepdim=True).rsqrt())
    assert only(run, "overflow").site.op == "aten.pow"


def test_one_overflowing_element_of_a_large_tensor_is_found():
    x = torch.ones(300_000).half()
    x[123_457] = 400
    assert "160,000" in only(traced_call(lambda: x * x), "overflow").problem


def test_negative_data_that_overflows_in_a_cast_is_no_mask():
    x = torch.tensor([-7e4, 1.0])
    assert only(traced_call(lambda: x.half() * 2), "overflow").site.op == "aten._to_copy"


KEEP = torch.ones(8, 8).tril().bool()
LOWEST, LOWEST_HALF = torch.finfo(torch.float32).min, torch.finfo(torch.float16).min
GIVEN = {
    value: torch.zeros(8, 8).masked_fill(~KEEP, value) for value in (LOWEST, LOWEST_HALF, -1e9, -math.inf)
}
MASKS = {
    "filled": lambda s: s.masked_fill(~KEEP, -math.inf),
    "where": lambda s: torch.where(KEEP, s, -math.inf),
    "given": lambda s: s + GIVEN[-math.inf],
    "lowest cast to bf16": lambda s: s.bfloat16() + GIVEN[LOWEST].bfloat16(),
    "lowest added twice": lambda s: s + GIVEN[LOWEST] + GIVEN[LOWEST],
    "added in fp16": lambda s: (s - 40).half() + GIVEN[LOWEST_HALF].half(),
    "added twice in fp16": lambda s: s.half() + (~KEEP).half() * LOWEST_HALF + (~KEEP).half() * LOWEST_HALF,
    "minus a billion cast to fp16": lambda s: (s + GIVEN[-1e9]).half(),
    "logarithm": lambda s: s + KEEP.float().log(),
}


@pytest.mark.parametrize("then", [torch.softmax, torch.log_softmax])
@pytest.mark.parametrize("mask", MASKS)
def test_masks_are_nothing(mask, then):
    scores = torch.randn(8, 8, requires_grad=True)
    with precaudit.trace(quiet=True) as run:
        precaudit.watch("p", then(MASKS[mask](scores), -1))[:, 0].sum().backward()
    assert any(op.nonfinite for op in run.ops) and not run.findings


def test_a_fully_masked_row_names_the_softmax_and_the_mask():
    scores, nothing = torch.randn(8, 8), torch.ones(8, 8).triu().bool()
    finding = only(traced_call(lambda: scores.masked_fill(nothing, -math.inf).softmax(-1) @ scores), "nan")
    assert finding.site.op == "aten._softmax" and "aten.masked_fill" in finding.problem


def test_a_nan_of_the_mathematics_is_not_blamed_on_the_format():
    x = torch.zeros(5, requires_grad=True)
    with precaudit.trace(quiet=True) as run:
        x.square().sum().sqrt().backward()
    finding = only(run, "overflow")
    assert finding.site.phase == "backward" and "in fp64 too" in finding.problem


def test_a_nan_that_the_program_discards_is_a_note():
    x = torch.randn(50)
    run = traced_call(lambda: torch.where(x > 0, x.log(), 0))
    assert [(f.kind, f.severity) for f in run.findings] == [("nan", "note")]
    assert only(traced_call(x.log), "nan").site.op == "aten.log"


def test_a_nan_in_the_data_is_said_to_come_from_there():
    model, (x, _) = net(), data()
    x[3, 5] = math.nan
    assert "made before the trace" in only(traced_call(lambda: model(x), model), "nan").problem


def scaled_steps(model, batch, scale, steps=1, loss_scale=1.0):
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", scale)
    with precaudit.trace(model, quiet=True) as run:
        for _ in range(steps):
            optimizer.zero_grad()
            with autocast(torch.float16):
                loss = loss_of(model, batch) * loss_scale
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    return run


def test_an_overflow_that_the_scaler_skips_is_a_note():
    run = scaled_steps(net(), data(), 2.0**24, steps=3)
    assert run.steps[0].skipped and not alarms(run)
    assert run.findings[0].kind == "overflow" and run.findings[0].count > 1


def test_no_scaler_excuses_the_forward_pass():
    x, y = data()
    finding = only(scaled_steps(net(act=nn.ReLU()), (x * 1e5, y), 1024.0), "overflow")
    assert (finding.site.module, finding.site.phase) == ("up", "forward")


def test_underflow_is_named_where_it_starts_and_a_scaler_cures_it():
    finding = only(scaled_steps(net(), data(), 1.0, loss_scale=1e-5), "underflow")
    assert (finding.site.op, finding.site.phase) == ("aten._to_copy", "backward")
    assert not alarms(scaled_steps(net(), data(), 2.0**20, loss_scale=1e-5))


def test_zeros_that_do_not_matter_are_no_underflow():
    x = torch.randn(64, 64).half()
    run = traced_call(lambda: (30 * x).softmax(-1) + (x - 40).exp())
    assert max(op.symptoms.flushed for op in run.ops) == 1 and not run.findings


@pytest.mark.parametrize("foreach", [False, True])
def test_adam_on_fp16_parameters(foreach):
    model, (x, y) = net().half(), data()
    optimizer = torch.optim.Adam(model.parameters(), foreach=foreach)
    first, *others = alarms(traced_fit(model, (x.half(), y), steps=2, optimizer=optimizer))
    assert (first.severity, first.site.phase) == ("error", "optimizer")
    assert "starts with an underflow" in first.problem and "addcmul" in first.problem
    assert "epsilon 1e-08" in first.problem and "parameters" in first.remedy
    assert any(f.kind == "underflow" and "addcmul" in f.site.op for f in others)
    assert {f.site.phase for f in others} == {"optimizer"}


@pytest.mark.parametrize("offset", [300, 2000, 100_000])
def test_cancellation(offset):
    x = torch.randn(64, 32) + offset
    assert (
        only(traced_call(lambda: x.square().mean(1) - x.mean(1).square()), "cancellation").site.op
        == "aten.sub"
    )
    assert not alarms(traced_call(lambda: x.var(1)))


def test_a_logarithm_near_one_cancels():
    x = torch.rand(100) * 1e-6
    assert only(traced_call(lambda: (1 + x).log()), "cancellation").site.op == "aten.log"
    assert not traced_call(x.log1p).findings


def test_a_cast_to_fp8_that_leaves_its_range():
    x = torch.linspace(0, 1000, 50)
    assert "448" in only(traced_call(lambda: x.to(torch.float8_e4m3fn).float()), "overflow").problem


def test_cancellation_that_reaches_no_result_or_gives_a_true_zero_is_nothing():
    x = torch.randn(64, 32) + 2000
    assert not traced_call(lambda: x.square().mean(1) - x.mean(1).square() + 1e6).findings
    assert not traced_call(lambda: x.sum(1) / 32 - x.flip(1).mean(1)).findings


def test_a_nan_points_back_to_the_cancellation():
    x = torch.randn(256, 32) + 20_000
    first, second = traced_call(lambda: (x.square().mean(1) - x.mean(1).square()).sqrt()).findings
    assert (first.kind, second.kind) == (
        "nan",
        "cancellation",
    ) and "cancellation in aten.sub" in first.problem


POSITIONS = {
    "cast": lambda start: torch.arange(start, start + 256).bfloat16(),
    "made in bf16": lambda start: torch.arange(start, start + 256, dtype=torch.bfloat16),
}


@pytest.mark.parametrize("use", ["angles", "indices"])
@pytest.mark.parametrize("positions", POSITIONS)
def test_positions_collapse(positions, use):
    speeds, table = 2.0 ** -torch.arange(8.0), torch.randn(9000, 8)

    def encode(start):
        found = POSITIONS[positions](start)
        return (found[:, None] * speeds).cos() if use == "angles" else table[found.long()]

    finding = only(traced_call(lambda: encode(8192)), "precision_collapse")
    assert finding.site.op in ("aten._to_copy", "aten.arange") and finding.figures["merged"] > 0.97
    assert not traced_call(lambda: encode(0)).findings


def test_a_cast_that_merges_without_effect_is_nothing():
    run = traced_call(lambda: POSITIONS["cast"](8192).sqrt())
    assert run.ops[0].symptoms.merged > 0.97 and not run.findings


def test_a_long_sum_drifts():
    tenths, one_bin = torch.full((500_000,), 0.1), torch.zeros(500_000, dtype=torch.long)
    finding = only(traced_call(lambda: torch.zeros(1).index_add_(0, one_bin, tenths)), "inaccurate_op")
    assert finding.figures["probable"] > 1 and "drifts" in finding.remedy
    assert not traced_call(tenths.sum).findings


@pytest.mark.parametrize(("tokens", "severity"), [(270, []), (2000, ["warning"])])
def test_a_narrow_gradient_is_an_alarm_once_half_its_digits_are_gone(tokens, severity):
    table, same = torch.zeros(4, 8, dtype=torch.bfloat16, requires_grad=True), torch.zeros(tokens).long()
    with precaudit.trace(quiet=True) as run:
        F.embedding(same, table).sum().backward()
    if table.grad[0, 0] != 256:
        pytest.skip("this build sums the gradient in fp32")
    assert [finding.severity for finding in alarms(run)] == severity


def test_the_norm_of_thirty_million_values():
    x = torch.randn(30_000_000)
    if abs(x.norm() / x.square().sum().sqrt() - 1) < 5e-4:
        pytest.skip("this build's norm does not drift")
    finding = only(traced_call(x.norm, own_only=True), "inaccurate_op")
    assert finding.site.op == "aten.linalg_vector_norm" and "pairwise" in finding.remedy


def test_a_norm_that_only_clips_is_a_note():
    weight = nn.Parameter(torch.zeros(12_000_000))
    weight.grad = torch.full_like(weight, 0.001) * torch.randn_like(weight)
    run = traced_call(lambda: nn.utils.clip_grad_norm_([weight], 1.0), own_only=True)
    if not any(op.bound and op.bound.probable > 1 for op in run.ops):
        pytest.skip("this build's norm does not drift")
    assert [(f.kind, f.severity) for f in run.findings] == [("inaccurate_op", "note")]


def test_an_op_without_a_bound_that_loses_its_digits():
    x = torch.randn(40, 8)
    far = x + 1000
    assert "dist" in only(traced_call(lambda: torch.cdist(far, far[:30])), "inaccurate_op").site.op
    assert not traced_call(lambda: torch.cdist(x, x[:30] + 1)).findings


def test_hidden_precision_and_flips_are_notes():
    model, x = net(), torch.randn(20_000, 24)
    with precaudit.precision("tf32"):
        run = traced_call(lambda: model(x).argmax(1), model)
    found = [(f.kind, f.severity, f.site.module) for f in run.findings]
    assert found == [
        ("hidden_precision", "note", "up"),
        ("hidden_precision", "note", "down"),
        ("decision_flip", "note", ""),
    ]


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_noise_around_a_true_zero_is_no_alarm(dtype):
    model = net(norm=True)
    run = traced_fit(model, data(), steps=3, dtype=dtype, optimizer=torch.optim.Adam(model.parameters()))
    assert max(op.total.rel for op in run.ops) > 1e6 and not alarms(run)


def test_replicas_that_differ_are_one_finding():
    record = traced_fit(net(), data(), steps=2).record
    differing = [seen for seen in record.observations if seen.kind in (Kind.GRADIENT, Kind.PARAMETER)]
    (finding,) = findings(replace(record, replicas_differ=differing, world_size=2))
    assert (finding.kind, finding.severity, finding.count) == ("replicas_differ", "error", 2)
    assert "gradient of up.weight" in finding.problem


def test_a_fault_in_a_summarised_step_is_found():
    model, (x, y) = net(act=nn.ReLU()), data()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with precaudit.trace(model, quiet=True, detailed_steps=2) as run:
        for step in range(7):
            optimizer.zero_grad()
            with autocast(torch.float16):
                F.cross_entropy(model(x * (1e5 if step == 4 else 1)).float(), y).backward()
            optimizer.step()
    finding = only(run, "overflow")
    assert (finding.site.module, finding.site.step) == ("up", 4)


def test_the_report_leads_with_findings_and_keeps_names_as_text():
    model, x = overflowing()
    model = nn.ModuleDict({"[red]\x1b": model})
    run = traced_call(lambda: model["[red]\x1b"](x), model)
    lines = repr(run).splitlines()
    gap = lines.index("")
    assert lines[0].startswith("Found 1 error: a value overflows.") and lines[gap - 1].startswith("Next: ")
    assert lines[gap + 1].startswith("error: overflow at aten.mm in [red]\\x1b.0") and "\x1b" not in repr(run)
    (plain,) = json.loads(json.dumps(run.to_dict(), allow_nan=False))["findings"]
    assert plain["message"] == run.findings[0].message and plain["figures"]["true_high"] == 71_680
    assert repr(traced_fit(net(), data())).startswith("No errors or warnings.")


def test_results_that_are_nan_in_fp64_too_are_not_called_accurate():
    x = torch.randn(50)
    report = " ".join(repr(traced_call(x.log)).split())
    assert "NaN or infinite, and would be in fp64 too: out." in report
    assert "accurate to" not in report and "Relative error" not in report
    masked = traced_call(lambda: x.exp().masked_fill(x < 0, -math.inf))
    assert "The results are accurate to" in repr(masked)


def test_a_guard_that_meets_broken_weights_points_to_the_update_that_broke_them():
    def trained(around):
        torch.manual_seed(0)
        model, (x, y) = net().half(), data()
        optimizer = torch.optim.Adam(model.parameters())
        with around(model) as watcher:
            for _ in range(2):
                optimizer.zero_grad()
                loss_of(model, (x.half(), y)).backward()
                optimizer.step()
        return watcher

    (incident,) = trained(lambda model: precaudit.guard(model, folder=None, quiet=True)).incidents
    assert "start=0 and steps=1" in incident.findings[0].remedy
    run = trained(lambda model: precaudit.trace(model, start=0, steps=1, quiet=True))
    assert (run.findings[0].severity, run.findings[0].site.phase) == ("error", "optimizer")

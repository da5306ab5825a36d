"""Tracing a few steps of a long run."""

from contextlib import nullcontext

import pytest
import torch
from common import autocast, data, fit, loss_of, net
from compare_kit import BF16, Apply
from torch import nn

import precaudit
from precaudit import UsageError, _torch, compare


def train(model, around, steps=12, *, rows=1, scaler=None, device="cpu", dtype=None, each=lambda step: None):
    """Gives the block's value, and the steps that ran under a dispatch mode."""
    optimizer, dispatched = torch.optim.AdamW(model.parameters()), []
    scaler = scaler or torch.amp.GradScaler(device, enabled=False)
    with around as value:
        for step in range(steps):
            each(step)
            x, y = (t.to(device) for t in data(16, seed=step))
            optimizer.zero_grad()
            for part in zip(x.chunk(rows), y.chunk(rows), strict=True):
                with autocast(dtype, device):
                    loss = loss_of(model, part)
                scaler.scale(loss / rows).backward()
            dispatched += [step] * bool(_torch.active_modes())
            scaler.step(optimizer)
            scaler.update()
    return value, dispatched


def windows(model, **schedule):
    return precaudit.trace(model, quiet=True, **schedule)


def steps_of(run):
    return sorted({op.site.step for op in run.ops})


@pytest.mark.parametrize(
    ("schedule", "steps"),
    [
        ({"start": 3, "steps": 2, "every": 5}, [3, 4, 8, 9]),
        ({"steps": 2}, [0, 1]),
        ({"start": 10}, [10, 11]),
        ({"every": 5}, [0, 5, 10]),
        ({"start": 9, "steps": 2, "every": 2}, [9, 10, 11]),
    ],
    ids=str,
)
def test_only_the_windows_are_dispatched_and_no_bit_changes(schedule, steps, device, tmp_path):
    plain = net(norm=True, dropout=0.2).to(device)
    train(plain, nullcontext(), rows=2, device=device)
    model = net(norm=True, dropout=0.2).to(device)
    run, dispatched = train(model, windows(model, **schedule), rows=2, device=device)
    assert dispatched == steps == steps_of(run) and not run.unaudited
    assert all(map(torch.equal, model.state_dict().values(), plain.state_dict().values()))
    run.save(tmp_path / "run")
    loaded = precaudit.load(tmp_path / "run")
    assert (loaded.steps, loaded.windows, str(loaded)) == (run.steps, run.windows, str(run))
    assert "Not checked: the steps outside" in str(run)


def test_skipped_steps_count_as_they_do_in_a_whole_trace():
    def traced(**schedule):
        model, scaler = net(), torch.amp.GradScaler("cpu", init_scale=2.0**22)
        return train(model, windows(model, **schedule), scaler=scaler, dtype=torch.float16)[0]

    whole, part = traced(), traced(start=8, steps=2)
    assert whole.steps[0].skipped and steps_of(part) == [8, 9]
    assert [s.loss_scale for s in part.steps[8:]] == [s.loss_scale for s in whole.steps[8:10]]


def test_a_run_without_modules():
    weight = torch.ones(4, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    with windows(None, start=2, steps=1) as run:
        for _ in range(5):
            weight.sin().sum().backward()
            optimizer.step()
    assert steps_of(run) == [2] and [op.site.op for op in run.ops].count("aten.sin") == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("what", ["model", "step"])
def test_compiled_code(what):
    torch.compiler.reset()
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    called = torch.compile(model, backend="aot_eager") if what == "model" else model

    def step(batch):
        optimizer.zero_grad()
        loss_of(called, batch).backward()
        optimizer.step()

    step = torch.compile(step, backend="aot_eager") if what == "step" else step
    with windows(model, start=2, steps=1, every=3) as run:
        for _ in range(7):
            step(data())
    assert steps_of(run) == [2, 5] and not run.unaudited and any(n.fused for n in run.record.nodes.values())


def test_a_window_that_never_opens_is_no_all_clear():
    model = net()
    run = train(model, windows(model, start=50, steps=1), 3)[0]
    assert "no window has been traced" in str(run) and "No errors" not in str(run)
    assert compare(run, run).verdict == "undetermined"


def test_late_windows_keep_only_their_figures_and_each_is_saved_when_it_ends(tmp_path):
    model, seen = net(), []

    def look(step):
        seen.append(len(precaudit.load(tmp_path / "run").windows) if step > 1 else 0)

    run = train(model, windows(model, every=2, detailed_steps=2, save_to=tmp_path / "run"), each=look)[0]
    assert seen == [step // 2 for step in range(12)]
    assert [window.start for window in run.windows] == [0, 2, 4, 6, 8, 10] and steps_of(run) == [0, 2, 10]
    assert all(0 < window.error < 1e-5 and window.peaks for window in run.windows)


class Growing(nn.Module):
    gain = 1.0

    def forward(self, x):
        return (x.half() * self.gain).float() / self.gain


@pytest.mark.parametrize(("rate", "warned"), [(1.6, True), (1.0, False)])
def test_a_trend_is_announced_before_it_overflows(rate, warned, tmp_path):
    model = net(act=Growing())
    run = train(model, windows(model, every=3), 13, each=lambda step: setattr(model.act, "gain", rate**step))[
        0
    ]
    found = [finding for finding in run.findings if finding.kind == "overflow_ahead"]
    assert not any(op.nonfinite for op in run.ops) and len(found) == warned
    if warned:
        # The largest input is about 2, and 2 * 1.6^22 is just beyond fp16.
        assert found[0].site.module == "act" and 21 <= found[0].figures["step"] <= 24
    run.write_report(tmp_path / "run.html")
    assert "Headroom to overflow" in (tmp_path / "run.html").read_text() and "Across windows" in str(run)


def test_updates_that_are_lost_more_and_more():
    model = net().to(BF16)
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    with windows(model, every=1) as run:
        for step in range(5):
            optimizer.param_groups[0]["lr"] = 0.25**step
            optimizer.zero_grad()
            loss_of(model, (data()[0].to(BF16), data()[1])).backward()
            optimizer.step()
    shares = [window.lost_updates for window in run.windows]
    assert shares == sorted(shares) and shares[0] < 0.01 < 0.3 < shares[-1]
    assert any("more and more" in finding.problem for finding in run.findings)


def pair(schedule, **other):
    a, b = net(), net(**{key: other.pop(key) for key in ("act",) if key in other})
    return train(a, windows(a, **schedule))[0], train(b, windows(b, **schedule), **other)[0]


def test_runs_that_have_drifted_apart_are_told_to_start_from_one_checkpoint():
    diff = compare(*pair({"start": 6, "steps": 1}, dtype=BF16))
    assert (diff.verdict, diff.cause) == ("different_inputs", "drifted_before_window")
    assert "checkpoint" in diff.remedy and "step 6" in diff.summary


def test_rounding_in_the_first_window_explains_the_drift():
    diff = compare(*pair({"every": 6}, dtype=BF16))
    assert diff.verdict == "reduced_precision" and "By step 6 the runs have drifted" in diff.warnings[-1]


def against_resumed(checkpoint, restored=True):
    """The window at step 2 of an unbroken run, and three steps from a checkpoint."""

    def take(model, optimizer, steps):
        for step in steps:
            fit(model, data(16, seed=step), optimizer=optimizer)

    models = net(), net()
    optimizers = [torch.optim.AdamW(model.parameters()) for model in models]
    with windows(models[0], start=2, steps=2) as unbroken:
        take(models[0], optimizers[0], range(5))
    take(models[1], optimizers[1], range(checkpoint))
    if not restored:
        optimizers[1].state.clear()
    with precaudit.trace(models[1], quiet=True) as resumed:
        take(models[1], optimizers[1], range(2, 5))
    return unbroken, resumed


@pytest.mark.parametrize("order", [1, -1])
def test_a_resumed_run_is_paired_with_the_window_of_its_checkpoint(order):
    diff = compare(*against_resumed(2)[::order])
    assert diff.verdict == "identical" and "at step 2" in diff.evidence[0]
    assert {value.step for value in diff.values} == {2, 3}


def test_an_average_that_joins_later_does_not_keep_a_resumed_run_from_being_paired():
    def take(model, average, lr, steps):
        optimizer = torch.optim.SGD(model.parameters(), lr)
        for step in steps:
            fit(model, data(16, seed=step), optimizer=optimizer)
            with torch.no_grad():
                for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
                    mean.lerp_(parameter, 0.1)
                if step == 2:
                    average(data(16)[0])

    models = net(), net()
    with windows(models[0], start=1, steps=3) as unbroken:
        take(*models, 0.1, range(4))
    models = net(), net()
    take(*models, 0.1, range(1))
    with precaudit.trace(models[0], quiet=True) as resumed:
        take(*models, 0.2, range(1, 4))
    diff = compare(unbroken, resumed)
    assert diff.verdict == "different_math" and "scheduler" in diff.remedy


@pytest.mark.parametrize("prepare", [lambda x: (x - 0.3) / 0.7, lambda x: x + torch.randn_like(x)])
def test_a_batch_that_only_the_resumed_run_is_seen_to_prepare_is_not_blamed(prepare):
    def take(model, lr, steps):
        for step in steps:
            optimizer = torch.optim.SGD(model.parameters(), lr if step == 2 else 0.1)
            x, *rest = data(16, seed=step)
            fit(model, (prepare(x), *rest), optimizer=optimizer)

    model = net()
    with windows(model, start=1, steps=2) as unbroken:
        take(model, 0.1, range(3))
    model = net()
    take(model, 0.1, range(1))
    with precaudit.trace(model, quiet=True) as resumed:
        take(model, 0.2, range(1, 3))
    diff = compare(unbroken, resumed)
    assert diff.verdict == "undetermined" and "first training call" in diff.remedy


def test_a_resumed_run_without_its_optimizer_state():
    diff = compare(*against_resumed(2, restored=False))
    assert diff.verdict == "different_inputs" and "exp_avg of up.weight" in diff.difference


@pytest.mark.parametrize(
    ("dropout", "lr", "verdict", "remedy"),
    [(0.5, 0.1, "different_randomness", "get_rng_state"), (0.0, 0.2, "different_math", "scheduler")],
)
def test_a_resumed_run_without_its_random_state_or_its_schedule(dropout, lr, verdict, remedy):
    model = net(act=torch.nn.Dropout(dropout))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with windows(model, start=1, steps=1) as unbroken:
        fit(model, data(16), optimizer=optimizer)
        checkpoint = {name: value.clone() for name, value in model.state_dict().items()}
        fit(model, data(16), optimizer=optimizer)
    model.load_state_dict(checkpoint)
    optimizer.param_groups[0]["lr"] = lr
    with precaudit.trace(model, quiet=True) as resumed:
        fit(model, data(16), optimizer=optimizer)
    diff = compare(unbroken, resumed)
    assert diff.verdict == verdict and remedy in diff.remedy


@pytest.mark.parametrize("restored", [True, False])
def test_a_resumed_run_without_its_grad_scaler(restored):
    def take(model, scaler):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        optimizer.zero_grad()
        scaler.scale(loss_of(model, data(16))).backward()
        scaler.step(optimizer)
        scaler.update()

    model, scalers = net(), [torch.amp.GradScaler("cpu", 16, growth_interval=1) for _ in range(2)]
    with windows(model, start=1, steps=1) as unbroken:
        take(model, scalers[0])
        checkpoint = {name: value.clone() for name, value in model.state_dict().items()}
        if restored:
            scalers[1].load_state_dict(scalers[0].state_dict())
        take(model, scalers[0])
    model.load_state_dict(checkpoint)
    with precaudit.trace(model, quiet=True) as resumed:
        take(model, scalers[1])
    said = "The GradScaler of run b was not restored: at step 1 its scale is 16, and the other run's 32."
    assert [said in warning for warning in compare(unbroken, resumed).warnings] == (
        [] if restored else [True]
    )


def test_a_window_that_opens_inside_an_optimizers_closure_counts_that_step():
    def traced(with_closure):
        model = net()
        optimizer = torch.optim.AdamW(model.parameters())

        def closure():
            optimizer.zero_grad()
            loss_of(model, data(16)).backward()

        with windows(model, start=1, steps=2) as run:
            for _ in range(4):
                optimizer.step(closure if with_closure else closure())
        return run

    diff = compare(traced(False), traced(True))
    assert diff.verdict == "identical"
    assert {value.step for value in diff.values if value.kind == "parameter"} == {1, 2}


def test_a_run_from_another_checkpoint_is_not_paired():
    diff = compare(*against_resumed(1))
    assert diff.verdict == "undetermined" and "no traced step in common" in diff.summary


def test_a_late_bug_has_its_real_step():
    gain = [1.0]
    schedule, act = {"start": 2, "steps": 2, "every": 5}, Apply(lambda x: x.tanh() * gain[0])
    a, b = net(act=act), net(act=act)
    ours = train(a, windows(a, **schedule))[0]
    theirs = train(b, windows(b, **schedule), each=lambda step: gain.insert(0, 1.0 + (step >= 8)))[0]
    diff = compare(ours, theirs)
    assert (diff.verdict, diff.origin.module, diff.origin.step) == ("different_math", "act", 8)
    assert {value.step for value in diff.values} == {7, 8} and compare(ours, ours).verdict == "identical"


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"start": -1}, "start must be"),
        ({"steps": 1.5}, "steps must be"),
        ({"steps": 3, "every": 2}, "cannot begin every 2"),
        ({"start": 3, "reference": {}}, "window must be the one at step 0"),
        ({"save_to": "no/such/folder/run"}, "folder that exists"),
    ],
)
def test_misuse(options, said):
    with pytest.raises(UsageError, match=said):
        precaudit.trace(net(), **options)

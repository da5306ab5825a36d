"""Harmless rewrites, and what a comparison leaves out or refuses."""

import json

import pytest
import torch
import torch.nn.functional as F
from common import autocast, data, fit, loss_of, net, traced_call, traced_fit
from compare_kit import BF16, by_bits
from torch import nn
from torch.utils.checkpoint import checkpoint

import precaudit
from precaudit import compare


def test_equal_bits_are_identical():
    diff = compare(traced_fit(net(), data(), steps=2), traced_fit(net(), data(), steps=2))
    assert (diff.verdict, diff.basis, diff.origin, diff.skipped) == ("identical", "bits", None, ())
    assert {value.kind for value in diff.values} == {"output", "gradient", "parameter"}


def test_equal_bits_warn_when_rounding_hides_a_difference():
    x = torch.rand(50) + 1
    diff = compare(traced_call(lambda: x * 1.0), traced_call(lambda: x * (1 + 1e-9)))
    assert diff.verdict == "identical"
    assert "shadows of out differ" in diff.warnings[0]


@pytest.mark.parametrize("dtype", [None, BF16])
@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_accumulation_over_many_steps(dtype, optimizer):
    def run(parts):
        model = net()
        return traced_fit(
            model, data(), parts=parts, dtype=dtype, steps=12, optimizer=optimizer(model.parameters(), 0.02)
        )

    diff = compare(run(1), run(4))
    assert (diff.verdict, diff.basis) == ("reduction_order", "shadows")
    assert 0 <= diff.precision_share <= 1 and (diff.precision_share > 0.9) == (dtype is BF16)


def test_against_fp64_all_of_the_gap_is_precision():
    x, weight = torch.randn(32, 512), torch.randn(512, 8)
    diff = compare(traced_call(lambda: x @ weight), traced_call(lambda: x.double() @ weight.double()))
    assert diff.verdict == "reduced_precision" and diff.precision_share > 0.99


@pytest.mark.parametrize("kernels", [{"foreach": True}, {"fused": True}])
def test_optimizer_kernels(kernels):
    def run(**options):
        model = net()
        return traced_fit(model, data(), steps=3, optimizer=torch.optim.AdamW(model.parameters(), **options))

    diff = compare(run(foreach=False), run(**kernels))
    assert diff.verdict == by_bits(diff)


def test_an_update_by_hand_is_a_step():
    model, batch = net(), data()
    with precaudit.trace(model, quiet=True) as by_hand:
        for _ in range(3):
            model.zero_grad()
            loss_of(model, batch).backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.05 * parameter.grad
    diff = compare(traced_fit(net(), batch, steps=3), by_hand)
    assert diff.verdict == by_bits(diff)


def test_fp64_against_fp32():
    x, y = data()

    def loss(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    diff = compare(
        traced_fit(net().double(), (x.double(), y), loss_fn=loss), traced_fit(net(), (x, y), loss_fn=loss)
    )
    assert (diff.verdict, diff.basis, diff.origin_run) == ("reduced_precision", "shadows", "b")
    assert "Run a is closer to fp64" in str(diff)


def test_fp64_models_with_a_gradient_that_is_truly_zero():
    def run(rows):
        model, (x, y) = net(norm=True).double(), data()
        return traced_fit(
            model,
            (x.double()[rows], y[rows]),
            steps=3,
            optimizer=torch.optim.Adam(model.parameters()),
            loss_fn=lambda m, b: F.cross_entropy(m(b[0]), b[1]),
        )

    # Adam magnifies the noise, and an fp64 run has no real error to tell by how much.
    assert compare(run(torch.arange(64)), run(torch.randperm(64))).verdict == "undetermined"


def test_other_names_for_the_same_weights():
    class Named(nn.Module):
        def __init__(self, source, act):
            super().__init__()
            self.first, self.second, self.act = source.up, source.down, act

        def forward(self, features):
            return self.second(self.act(self.first(features)))

    reference = traced_fit(net(), data(), parts=2)
    assert compare(reference, traced_fit(Named(net(), torch.tanh), data())).verdict == "reduction_order"
    wrong = compare(traced_fit(net(), data()), traced_fit(Named(net(), torch.sigmoid), data()))
    assert (wrong.verdict, wrong.origin.op) == ("different_math", "aten.sigmoid")
    other = compare(reference, traced_fit(Named(net(seed=1), torch.tanh), data()))
    assert other.verdict == "different_inputs"


def test_fused_projections():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k = nn.Linear(24, 16), nn.Linear(24, 16)

        def forward(self, x):
            return (self.q(x) * self.k(x)).sum(1)

    class One(nn.Module):
        def __init__(self, two, join):
            super().__init__()
            self.qk, self.join = nn.Linear(24, 32), join
            self.qk.load_state_dict(
                {n: torch.cat([getattr(two.q, n), getattr(two.k, n)]) for n in ("weight", "bias")}
            )

        def forward(self, x):
            return self.join(*self.qk(x).chunk(2, 1)).flip(1).sum(1)

    two, x = Two(), data()[0]
    runs = [traced_call(lambda m=m: m(x), m) for m in (two, One(two, torch.mul), One(two, torch.add))]
    assert compare(runs[0], runs[1]).verdict == "reduction_order"
    assert compare(runs[0], runs[2]).verdict == "different_math"


class Decoder(nn.Module):
    def __init__(self, offset=0):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.place, self.qkv = nn.Embedding(30, 16), nn.Embedding(20, 16), nn.Linear(16, 48)
        self.offset = offset

    def forward(self, tokens, cache=None):
        start = len(cache) + self.offset * bool(cache) if cache is not None else 0
        q, k, v = self.qkv(self.embed(tokens) + self.place(torch.arange(tokens.shape[1]) + start)).chunk(
            3, -1
        )
        if cache is not None:
            cache.append((k, v))
            k, v = (torch.cat(parts, 1) for parts in zip(*cache, strict=True))
        return F.scaled_dot_product_attention(q, k, v, is_causal=cache is None)


@pytest.mark.parametrize("dtype", [None, BF16])
@pytest.mark.parametrize("offset", [0, 1])
def test_cached_decoding(dtype, offset):
    tokens, whole, stepwise, cache = torch.randint(30, (3, 9)), Decoder(), Decoder(offset), []
    with torch.no_grad(), autocast(dtype):
        once = traced_call(lambda: whole(tokens), whole)
        cached = traced_call(lambda: torch.cat([stepwise(t, cache) for t in tokens.split(1, 1)], 1), stepwise)
    diff = compare(once, cached)
    assert diff.verdict == ("different_math" if offset else by_bits(diff))
    assert not diff.skipped and sum(value.kind == "output" for value in diff.values) == 9


def test_the_last_op_s_other_outputs_do_not_follow_its_result():
    model, x = nn.LayerNorm(8), torch.randn(4, 8)
    with torch.no_grad():
        alone = traced_call(lambda: model(x), model)
        with precaudit.trace(model, quiet=True) as going_on:
            model(x).exp()
    assert not compare(alone, alone).skipped
    assert "from aten.exp" in compare(going_on, going_on).skipped[0]


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_repeats_draws(reentrant):
    def run(wrap):
        model = net(dropout=0.3)
        model.drop.forward = wrap(model.drop.forward)
        return traced_fit(model, data(), steps=2)

    recomputed = run(lambda forward: lambda x: checkpoint(forward, x, use_reentrant=reentrant))
    assert compare(run(lambda forward: forward), recomputed).verdict == "identical"


def test_a_validation_pass_in_one_run_is_skipped():
    model = net()
    with precaudit.trace(model, quiet=True) as validated:
        with torch.no_grad():
            model(data(seed=9)[0])
        fit(model, data(), parts=2)
    diff = compare(traced_fit(net(), data()), validated)
    assert diff.verdict == "reduction_order"
    assert any("run b" in skipped for skipped in diff.skipped)


def test_a_watched_value_is_combined_in_the_way_that_fits():
    model, (x, _) = net(), data()

    def run(parts):
        with precaudit.trace(model, quiet=True) as traced:
            for part in x.chunk(parts):
                out = model(part)
                precaudit.watch("v", {"rows": out, "mean": out.mean(), "sum": out.sum(0)})
        return traced

    diff = compare(run(1), run(4))
    combined = {value.name: value.combined for value in diff.values if value.kind == "watched"}
    assert diff.verdict == "reduction_order"
    assert combined == {"v.rows": "concatenation", "v.mean": "mean", "v.sum": "sum"}


@pytest.mark.parametrize("order", [1, -1], ids=["largest last", "largest first"])
def test_a_watched_value_that_combines_otherwise_is_no_bug(order):
    model, (x, _) = net(), data()

    def run(parts):
        with precaudit.trace(model, quiet=True) as traced:
            for part in x.chunk(parts)[::order]:
                precaudit.watch("largest", model(part).max())
        return traced

    assert compare(run(1), run(2)).verdict == "undetermined"


@pytest.mark.parametrize(
    ("order", "factor", "verdicts"),
    [
        (1, 1.0, ("identical", "reduction_order")),
        (1, 1.001, ("different_math",)),
        (-1, 1.0, ("undetermined",)),
    ],
)
def test_a_value_that_one_process_watches_in_columns(order, factor, verdicts):
    x = torch.rand(12, 40)

    def run(parts, order=1, factor=1.0):
        with precaudit.trace(quiet=True) as traced:
            for part in x.chunk(parts, 1)[::order]:
                precaudit.watch("y", part.exp() * factor)
        return traced

    assert compare(run(1), run(4, order, factor)).verdict in verdicts


def test_one_element_of_a_large_value_is_seen():
    x = torch.rand(3000, 1000)

    def nudged():
        y = x * 3
        y[1234, 567] += 1e-4
        return y

    assert compare(traced_call(lambda: x * 3), traced_call(nudged)).verdict == "different_math"


def test_a_forgotten_optimizer_step_is_not_a_pass():
    model = net()
    with precaudit.trace(model, quiet=True) as forgetful:
        loss_of(model, data()).backward()
    assert compare(traced_fit(net(), data()), forgetful).verdict == "undetermined"
    assert compare(traced_fit(net(), data(), steps=2), traced_fit(net(), data())).verdict == "undetermined"


def test_own_only_can_show_equal_bits_and_no_more():
    def run(parts):
        model = net()
        with precaudit.trace(model, quiet=True, own_only=True) as traced:
            fit(model, data(), parts=parts)
        return traced

    assert (
        compare(run(1), run(1)).verdict == compare(run(1), traced_fit(net(), data())).verdict == "identical"
    )
    assert compare(run(1), run(2)).verdict == "undetermined"


def test_summarised_steps():
    def run(parts, late_rate=0.05):
        model = net()
        with precaudit.trace(model, quiet=True, detailed_steps=2) as traced:
            fit(model, data(), steps=4, parts=parts)
            fit(model, data(), steps=2, parts=parts, optimizer=torch.optim.SGD(model.parameters(), late_rate))
        return traced

    healthy = compare(run(1), run(2))
    assert healthy.verdict == "reduction_order" and any(
        "summarised" in skipped for skipped in healthy.skipped
    )
    assert compare(run(1), run(2, late_rate=0.06)).verdict == "undetermined"


def test_masks_and_overflow():
    x, hidden = torch.randn(6, 400), torch.rand(6, 400) > 0.5

    def run(dtype, gain=1.0):
        return traced_call(lambda: (x.to(dtype) * gain).masked_fill(hidden, torch.finfo(dtype).min))

    assert compare(run(torch.float32), run(BF16)).verdict == "reduced_precision"
    assert compare(run(torch.float32), run(BF16, 1.001)).verdict == "different_math"
    overflowing = compare(*(traced_call(lambda t=t: x.to(t) * 5e4) for t in (torch.float32, torch.float16)))
    assert overflowing.verdict == "reduced_precision" and "overflowed" in overflowing.warnings[0]


def test_results_that_are_nan_in_both_runs_prove_nothing():
    x = -torch.rand(50) - 1
    assert compare(traced_call(x.sqrt), traced_call(lambda: x.bfloat16().log())).verdict == "undetermined"


def test_the_report_leads_with_the_verdict_and_keeps_names_as_text():
    def run(kind):
        model = nn.ModuleDict({"[red]\x1b[2J": nn.GELU(kind)})
        return traced_call(lambda: model["[red]\x1b[2J"](data()[0]), model)

    diff = compare(run("none"), run("tanh"))
    report = str(diff)
    assert report.startswith("Not rounding")
    assert "[red]\\x1b[2J" in report and "\x1b" not in report
    assert all(word in report for word in ("real gap", "shadows' gap", "Origin", "Remedy", "Not compared"))
    assert json.loads(json.dumps(diff.to_dict(), allow_nan=False))["origin"]["op"] == "aten.gelu"


@pytest.mark.parametrize("side", [3, [], None, torch.ones(1)])
def test_a_side_must_be_a_run(side):
    with pytest.raises(precaudit.UsageError):
        compare(traced_fit(net(), data()), side)

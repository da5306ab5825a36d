"""Verdicts on pairs of runs whose true relation is known by construction."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
from kit import autocast, data, fit, loss_of, net, traced_call, traced_fit
from torch import nn
from torch.utils.checkpoint import checkpoint

import precaudit
from precaudit import compare

BF16 = torch.bfloat16
ROUNDING = ("reduction_order", "reduced_precision")


class Apply(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def outcome(diff):
    return str(diff.verdict), diff.cause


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


@pytest.mark.parametrize("kernels", [{"foreach": True}, {"fused": True}])
def test_optimizer_kernels(kernels):
    def run(**options):
        model = net()
        return traced_fit(model, data(), steps=3, optimizer=torch.optim.AdamW(model.parameters(), **options))

    assert compare(run(foreach=False), run(**kernels)).verdict in ("identical", "reduction_order")


def test_an_update_by_hand_is_a_step():
    model, batch = net(), data()
    with precaudit.trace(model, quiet=True) as by_hand:
        for _ in range(3):
            model.zero_grad()
            loss_of(model, batch).backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.05 * parameter.grad
    assert compare(traced_fit(net(), batch, steps=3), by_hand).verdict in ("identical", "reduction_order")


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

    assert compare(run(torch.arange(64)), run(torch.randperm(64))).verdict == "reduction_order"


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
    assert diff.verdict in (("different_math",) if offset else ("identical", "reduction_order"))
    assert any("model outputs" in skipped for skipped in diff.skipped)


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


def test_a_watched_value_that_combines_otherwise_is_no_bug():
    model, (x, _) = net(), data()

    def run(parts):
        with precaudit.trace(model, quiet=True) as traced:
            for part in x.chunk(parts):
                precaudit.watch("largest", model(part).max())
        return traced

    assert compare(run(1), run(2)).verdict == "undetermined"


def test_one_element_of_a_large_value_is_seen():
    x = torch.rand(3000, 1000)

    def nudged():
        y = x * 3
        y[1234, 567] += 1e-4
        return y

    assert compare(traced_call(lambda: x * 3), traced_call(nudged)).verdict == "different_math"


@pytest.mark.parametrize(
    ("ours", "theirs", "said"),
    [
        (nn.GELU(), nn.GELU("tanh"), "approximate='none' in a against 'tanh' in b"),
        (nn.LeakyReLU(0.01), nn.LeakyReLU(0.011), "negative_slope=0.01 in a against 0.011 in b"),
        (nn.LayerNorm(48, 1e-5), nn.LayerNorm(48, 1e-6), "eps=1e-05 in a against 1e-06 in b"),
        (nn.Softmax(0), nn.Softmax(1), "dim=0 in a against 1 in b"),
        (nn.Dropout(0.1), nn.Dropout(0.2), "p=0.9 in a against 0.8 in b"),
    ],
)
@pytest.mark.parametrize("dtype", [None, BF16])
def test_other_arguments(ours, theirs, said, dtype):
    diff = compare(*(traced_fit(net(act=copy.deepcopy(act)), data(), dtype=dtype) for act in (ours, theirs)))
    assert outcome(diff) == ("different_math", "different_arguments")
    assert (diff.origin.module, diff.difference) == ("act", said)


@pytest.mark.parametrize("parts", [1, 2])
def test_the_origin_is_the_line_between_two_modules(parts):
    class Parent(nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.inner, self.gain = net(), gain

        def forward(self, x):
            hidden = self.inner.up(x).tanh()
            hidden = hidden * self.gain  # the line
            return self.inner.down(hidden.sin())

    diff = compare(traced_fit(Parent(1.0), data()), traced_fit(Parent(1.0001), data(), parts=parts))
    assert (diff.verdict, diff.origin.module, diff.origin.op) == ("different_math", "", "aten.mul")
    with open(diff.origin.file) as source:
        assert source.readlines()[diff.origin.line - 1].rstrip().endswith("# the line")


def test_a_harmless_rewrite_before_the_bug_is_passed_over():
    x, w = torch.randn(40, 30), torch.randn(30, 30)
    right = traced_call(lambda: (F.silu(x) @ w).var(1))
    wrong = traced_call(lambda: ((x * x.sigmoid()) @ w).var(1, correction=0))
    diff = compare(right, wrong)
    assert (diff.cause, diff.origin.op) == ("different_arguments", "aten.var")


def test_swapped_operands():
    a, b = torch.randn(2, 20, 20).unbind()
    diff = compare(traced_call(lambda: (a @ b).tanh()), traced_call(lambda: (a @ b.T).tanh()))
    assert (diff.verdict, diff.origin.op) == ("different_math", "aten.mm")


def test_a_detached_branch():
    diff = compare(
        traced_fit(net(act=Apply(torch.tanh)), data()),
        traced_fit(net(act=Apply(lambda x: x.tanh().detach())), data()),
    )
    assert (diff.verdict, diff.origin.phase) == ("different_math", "backward")


@pytest.mark.parametrize(
    "option", [{"lr": 2e-3}, {"betas": (0.9, 0.99)}, {"weight_decay": 0.02}, {"eps": 1e-6}]
)
def test_other_optimizer_settings(option):
    def run(**options):
        model = net()
        return traced_fit(model, data(), steps=3, optimizer=torch.optim.AdamW(model.parameters(), **options))

    diff = compare(run(), run(**option))
    assert (*outcome(diff), diff.origin.phase) == ("different_math", "different_arguments", "optimizer")


def test_learning_rates_swapped_between_groups():
    def run(rates):
        model = net()
        groups = [
            {"params": m.parameters(), "lr": lr} for m, lr in zip((model.up, model.down), rates, strict=True)
        ]
        return traced_fit(model, data(), optimizer=torch.optim.Adam(groups))

    assert compare(run((1e-3, 1e-2)), run((1e-2, 1e-3))).verdict == "different_math"


@pytest.mark.parametrize("options", [{"norm": True}, {"dropout": 0.2}])
def test_train_against_eval(options):
    diff = compare(traced_fit(net(**options), data()), traced_fit(net(**options).eval(), data()))
    assert outcome(diff) == ("different_math", "train_eval_mode")
    assert diff.origin.module == ("norm" if "norm" in options else "drop")


def test_stale_autocast_weights():
    model = net()
    with precaudit.trace(model, quiet=True) as stale, autocast(BF16):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for _ in range(2):
            optimizer.zero_grad()
            loss_of(model, data()).backward()
            optimizer.step()
    diff = compare(traced_fit(net(), data(), dtype=BF16, steps=2), stale)
    assert (*outcome(diff), diff.origin.module, diff.origin.step) == (
        "different_math",
        "stale_autocast_weights",
        "up",
        1,
    )


@pytest.mark.parametrize("parts", [1, 2])
def test_gradients_not_zeroed(parts):
    model = net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    optimizer.zero_grad = lambda: None
    diff = compare(
        traced_fit(model, data(), steps=3, parts=parts, optimizer=optimizer),
        traced_fit(net(), data(), steps=3),
    )
    assert (*outcome(diff), diff.origin_run, diff.origin.step) == (
        "different_math",
        "gradients_not_zeroed",
        "a",
        1,
    )


@pytest.mark.parametrize("how", ["checkpoint", "reentrant", "extra forward"])
def test_buffers_updated_twice(how):
    def loss(model, batch):
        if how == "extra forward":
            with torch.no_grad():
                model(batch[0])
            return loss_of(model, batch)
        x = batch[0].clone().requires_grad_()
        return F.cross_entropy(checkpoint(model, x, use_reentrant=how == "reentrant"), batch[1])

    diff = compare(traced_fit(net(norm=True), data()), traced_fit(net(norm=True), data(), loss_fn=loss))
    assert (*outcome(diff), diff.origin.module) == ("different_math", "buffers_updated_twice", "norm")


def test_accumulation_without_dividing():
    diff = compare(
        traced_fit(net(), data()), traced_fit(net(), data(), parts=4, loss_fn=lambda m, b: 4 * loss_of(m, b))
    )
    assert outcome(diff) == ("different_math", "gradient_scale")
    assert "times 4 (the ratio of the numbers of micro-batches)" in diff.difference


def masked_mean(model, batch):
    kept = batch[1] >= 0
    return (F.cross_entropy(model(batch[0]).float(), batch[1], reduction="none") * kept).sum() / kept.sum()


@pytest.mark.parametrize("loss_fn", [loss_of, masked_mean])
@pytest.mark.parametrize("dtype", [None, BF16])
def test_a_mean_of_means(loss_fn, dtype):
    diff = compare(
        *(traced_fit(net(), data(padded=3), parts=n, loss_fn=loss_fn, dtype=dtype) for n in (1, 2))
    )
    assert outcome(diff) == ("different_math", "unequal_loss_weights")
    assert diff.difference == "a divisor of 61 in a against 29 and 32 in b"


def test_a_short_last_micro_batch_is_a_mean_of_means():
    diff = compare(*(traced_fit(net(), data(50), parts=n) for n in (1, 3)))
    assert outcome(diff) == ("different_math", "unequal_loss_weights")


def test_correctly_weighted_means_are_not_blamed_for_another_bug():
    def weighted(smoothing):
        return lambda m, b: (
            F.cross_entropy(m(b[0]), b[1], label_smoothing=smoothing) * (b[1] >= 0).sum() * 2 / 61
        )

    whole = traced_fit(net(), data(padded=3))
    assert (
        compare(whole, traced_fit(net(), data(padded=3), parts=2, loss_fn=weighted(0))).verdict
        == "reduction_order"
    )
    diff = compare(whole, traced_fit(net(), data(padded=3), parts=2, loss_fn=weighted(0.1)))
    assert diff.verdict == "different_math" and diff.cause != "unequal_loss_weights"


def test_statistics_over_the_batch_without_batchnorm():
    diff = compare(*(traced_fit(net(act=Apply(lambda x: x - x.mean(0))), data(), parts=n) for n in (1, 2)))
    assert (*outcome(diff), diff.origin.op) == ("different_math", "per_shard_batch_statistics", "aten.mean")


def test_other_data():
    x, y = data()
    one_element, one_label = x.clone(), y.clone()
    one_element[5, 5] += 1e-3
    one_label[7] = (y[7] + 1) % 7
    whole = traced_fit(net(), (x, y))
    for batch in (
        (one_element, y),
        (x, one_label),
        (x, y.flip(0)),
        (x.flip(0), y),
        (x[:60], y[:60]),
        data(seed=4),
    ):
        assert compare(whole, traced_fit(net(), batch)).verdict == "different_inputs"
    for batch in ((one_element, y), (x, one_label), (x, y.flip(0)), (x[:60], y[:60])):
        assert compare(whole, traced_fit(net(), batch, parts=2)).verdict == "different_inputs"


def test_micro_batches_that_are_copies_have_the_same_data():
    def run(pieces, act):
        model = net(act=act)
        with precaudit.trace(model, quiet=True) as traced:
            for piece in pieces:
                F.cross_entropy(
                    model(piece[0]), piece[1], reduction="sum", label_smoothing=0.1 * len(pieces) - 0.1
                ).backward()
        return traced

    x, y = data()
    halves = [(x[i::2].clone(), y[i::2].clone()) for i in (0, 1)]
    assert compare(run([(x, y)], None), run(halves, None)).verdict == "different_math"


def test_data_drawn_inside_the_trace():
    def run(seed):
        model = net()
        torch.manual_seed(seed)
        return traced_call(lambda: model(torch.randn(8, 24)), model)

    assert compare(run(1), run(2)).verdict == "different_randomness"


def test_one_changed_weight():
    other = net()
    with torch.no_grad():
        other.down.weight[0, 0] += 1e-6
    diff = compare(traced_fit(net(), data()), traced_fit(other, data(), dtype=BF16))
    assert (diff.verdict, diff.origin.module) == ("different_inputs", "down")


def test_an_unused_weight_that_differs_excuses_nothing():
    models = [net(act=nn.GELU(kind)) for kind in ("none", "tanh")]
    for seed, model in enumerate(models):
        model.register_buffer("unused", torch.full((3,), float(seed)))
    assert compare(*(traced_fit(model, data()) for model in models)).verdict == "different_math"


def test_without_a_model_inputs_are_whole_storages():
    x, y = torch.rand(2, 500).unbind()
    assert (
        compare(traced_call(lambda: x.clone().exp()), traced_call(lambda: y.clone().exp())).verdict
        == "different_math"
    )
    x, y = x.clone(), y.clone()
    assert compare(traced_call(x.exp), traced_call(y.exp)).verdict == "different_inputs"
    rounded = x.bfloat16()
    diff = compare(traced_call(x.exp), traced_call(rounded.exp))
    assert (diff.verdict, diff.basis) == ("reduced_precision", "structure")


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_weights_rounded_before_the_trace(dtype):
    x, y = data()
    full = traced_fit(net(norm=True), (x, y), steps=2)
    diff = compare(full, traced_fit(net(norm=True).to(dtype), (x.to(dtype), y), steps=2))
    assert (diff.verdict, diff.basis) == ("reduced_precision", "structure")
    assert (
        compare(full, traced_fit(net(norm=True).to(dtype).float(), (x, y), steps=2)).verdict
        == "reduced_precision"
    )
    other = traced_fit(net(norm=True, act=nn.Hardtanh()).to(dtype), (x.to(dtype), y), steps=2)
    assert compare(full, other).verdict == "undetermined"
    assert ".float()" in compare(full, other).remedy


def test_the_remedy_for_rounded_weights_gives_a_verdict():
    x, y = data()
    wide = traced_fit(net().bfloat16().float(), (x.bfloat16().float(), y))
    assert compare(wide, traced_fit(net().bfloat16(), (x.bfloat16(), y))).basis == "shadows"
    assert (
        compare(wide, traced_fit(net(act=nn.Hardtanh()).bfloat16(), (x.bfloat16(), y))).verdict
        == "different_math"
    )


def test_two_different_roundings_are_not_other_inputs():
    x = data()[0]
    runs = [traced_call(lambda m=m, t=t: m(x.to(t)), m) for t in (BF16, torch.float16) for m in [net().to(t)]]
    assert compare(*runs).verdict in ("undetermined", "reduced_precision")


@pytest.mark.parametrize("change", [lambda n: 1 / n, lambda n: n**2, lambda n: 1 / (n + 1e-6)])
def test_a_scalar_that_comes_back_changed(change):
    x = torch.rand(1_000_000)
    forward, backward = (
        traced_call(lambda t=t: x * change(t(x).norm().item())) for t in (torch.clone, lambda x: x.flip(0))
    )
    diff = compare(forward, backward)
    assert (diff.verdict, diff.basis) == ("reduction_order", "structure")
    assert compare(traced_call(lambda: x * change(x.norm())), backward).verdict in (
        "undetermined",
        "reduction_order",
    )


def test_an_escape_does_not_excuse_a_typed_constant():
    x = torch.rand(1000)

    def run(gain):
        with autocast(BF16):
            return traced_call(lambda: ((x[None] @ x[:, None]).item(), x * gain)[1])

    assert compare(run(1.0), run(1.0001)).verdict == "different_math"


def test_a_constant_that_arrives_rounded_is_no_bug():
    x = torch.rand(1000)
    diff = compare(
        traced_call(lambda: (x * 0.1).flip(0).sum()),
        traced_call(lambda: (x * torch.tensor(0.1)).cumsum(0)[-1] * 1.0),
    )
    assert diff.verdict != "different_math"
    assert (
        compare(traced_call(lambda: x * 0.1), traced_call(lambda: x * torch.tensor(0.11))).verdict
        == "different_math"
    )


def test_a_table_computed_before_the_trace_is_no_bug():
    x, table = torch.rand(1000), torch.arange(1000.0).mul(0.01).sin()
    diff = compare(
        traced_call(lambda: x @ table),
        traced_call(lambda: (x * torch.arange(1000.0).mul(0.01).sin()).flip(0).sum()),
    )
    assert diff.verdict != "different_math"


def test_a_round_trip_through_numpy_is_not_other_data():
    x = torch.rand(200, 300)
    runs = [
        traced_call(lambda t=t: torch.from_numpy(t(x).sum(1).numpy() * 2).exp2().log())
        for t in (lambda x: x / 9, lambda x: x.flip(1) / 9)
    ]
    assert compare(*runs).verdict in ("undetermined", "reduction_order")


def test_a_flip_that_indexes_in_python_is_no_bug():
    scores, table = torch.tensor([[1.0, 1.001]]), torch.randn(2, 50)

    def run(dtype):
        return traced_call(lambda: table[scores.to(dtype).argmax().item()] * 2)

    diff = compare(run(torch.float32), run(BF16))
    assert diff.verdict == "undetermined" and "argmax" in diff.amplifier.op


def test_a_flip_that_sets_a_shape():
    x = torch.rand(5000)
    diff = compare(*(traced_call(lambda t=t: x[x.to(t) > 0.3].sum()) for t in (torch.float32, BF16)))
    assert (diff.verdict, diff.basis, diff.amplifier.op) == ("reduced_precision", "structure", "aten.gt")
    other = traced_call(lambda: x[x.bfloat16() > 0.4].sum())
    assert compare(traced_call(lambda: x[x > 0.3].sum()), other).verdict in ("undetermined", "different_math")


def test_an_unaudited_op_gives_no_verdict():
    x = torch.rand(100, 300)

    def run(order):
        def foreign():
            y = order(x).sum(1)
            y.numpy()[:] *= 2
            return y + 1

        return traced_call(foreign)

    assert compare(run(torch.clone), run(lambda x: x.flip(1))).verdict == "undetermined"


def test_a_sign_update_of_noise():
    class SignDescent(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                p.sub_(p.grad.sign(), alpha=1e-3)

    def run(rows):
        model = net(norm=True)
        return traced_fit(
            model, [t[rows] for t in data()], steps=3, optimizer=SignDescent(model.parameters(), {})
        )

    diff = compare(run(torch.arange(64)), run(torch.randperm(64)))
    assert (diff.verdict, diff.amplifier.op) == ("reduction_order", "aten.sign")


def test_chaos_is_not_a_bug():
    def run(rows):
        return traced_fit(
            net(norm=True),
            [t[rows] for t in data()],
            steps=90,
            optimizer=None,
            loss_fn=lambda m, b: 300 * loss_of(m, b),
        )

    diff = compare(run(torch.arange(64)), run(torch.arange(64).flip(0)))
    assert max(value.shadow_gap for value in diff.values if value.kind == "output") > 1e-3
    assert diff.verdict == "reduction_order"


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("scale", "skips"), [(256.0, False), (2.0**22, True)])
def test_loss_scaling(fused, scale, skips):
    def run(enabled, lr=1e-3):
        model, scaler = net(), torch.amp.GradScaler("cpu", scale, backoff_factor=2**-10, enabled=enabled)
        optimizer = torch.optim.Adam(model.parameters(), lr, fused=fused)
        with precaudit.trace(model, quiet=True) as traced:
            for _ in range(3):
                optimizer.zero_grad()
                with autocast(torch.float16 if enabled else None):
                    loss = loss_of(model, data())
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
        return traced

    scaled = run(True)
    assert scaled.steps[0].skipped == skips
    assert compare(run(False), scaled).verdict == "reduced_precision"
    assert compare(run(False, lr=2e-3), scaled).verdict not in ROUNDING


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

"""One process against ranks that split its tensors, and one layout against another."""

import layout_kit as kit
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from layout_kit import (
    CLASSES,
    LENGTH,
    assert_bug,
    assert_rounding,
    data,
    data_parallel,
    fit,
    loss_of,
    model_of,
    share,
    single,
    traced,
)
from torch import nn

import precaudit
from benchmarks.layouts import dtensor
from precaudit import compare
from precaudit.diagnose.compare import many_ranks


@pytest.mark.parametrize("how", ["even", "uneven", "reversed", "strided"])
def test_plain_shards_are_placed_however_they_were_cut(on_ranks, how):
    options = {"optimizer": torch.optim.Adam, "steps": 2}
    diff = compare(single(**options), on_ranks(kit.tensor, how=how, **options))
    assert_rounding(diff)
    assert not diff.skipped
    assert len([value for value in diff.values if value.kind == "gradient"]) == 20
    in_order = how in ("even", "uneven")
    assert ("down.weight in shards along dim 1" in " ".join(diff.evidence)) == in_order


@pytest.mark.parametrize("hidden", [24, 1024], ids=["small", "sampled"])
@pytest.mark.parametrize(
    "bug, cause, op, module",
    [
        ("bias", "bias_on_every_rank", "aten.addmm", "down"),
        ("no sum", "missing_reduction", "aten.mm", "down"),
        ("mean", "averaged_reduction", "c10d.allreduce_", "down"),
        ("no sum backward", "missing_reduction", "aten.mm", "up"),
        ("sum backward too", "doubled_reduction", "c10d.allreduce_", "down"),
    ],
)
def test_a_wrong_reduction_has_its_cause_and_op(on_ranks, hidden, bug, cause, op, module):
    one, many = single(hidden), on_ranks(kit.tensor, bug, hidden=hidden)
    for diff, label in ((compare(one, many), "b"), (compare(many, one), "a")):
        assert_bug(diff, cause, module)
        assert (diff.origin.op, diff.origin_run) == (op, label)


@pytest.mark.parametrize("bug, cause", [("bias", "bias_on_every_rank"), ("no sum", "missing_reduction")])
def test_a_forward_pass_is_enough(on_ranks, bug, cause):
    assert_bug(compare(single(optimizer=None), on_ranks(kit.tensor, bug, optimizer=None)), cause, "down")


class ScaledOnRankOne(nn.GELU):
    def forward(self, x):
        y = super().forward(x)
        return y * 1.001 if dist.get_rank() else y


def test_a_bug_on_one_rank_is_followed_back_across_the_sum(on_ranks):
    diff = compare(single(), on_ranks(kit.tensor, act=ScaledOnRankOne()))
    assert (diff.verdict, diff.origin.op, diff.origin.module) == ("different_math", "aten.mul", "act"), diff
    assert diff.origin.rank == 1 and "The origin is on rank 1 alone." in diff.evidence


@pytest.mark.parametrize(
    "right, wrong, cause",
    [
        (nn.Softmax(-1), nn.Softmax(-1), "per_shard_statistics"),
        (nn.GELU(), nn.GELU("tanh"), "different_arguments"),
    ],
)
def test_an_activation_that_is_wrong_on_shards(on_ranks, right, wrong, cause):
    assert_bug(compare(single(act=right), on_ranks(kit.tensor, act=wrong)), cause, "act")


class Gathering(kit.Column):
    def forward(self, x):
        return kit.gathered(super().forward(x), -1, backwards=self.bug == "order")


def split_head(kind, bug=None, how="even"):
    model, (x, _) = model_of(), data()
    model.head = kind(model.head, share(CLASSES, how=how), bug=bug)
    if bug == "scaled" and dist.get_rank():
        model.head.register_forward_hook(lambda module, args, out: out * 1.001)
    return traced(model, lambda: model(x), None)


def whole_head():
    model, (x, _) = model_of(), data()
    return traced(model, lambda: model(x), None)


def test_an_output_in_shards_is_compared(on_ranks):
    assert_rounding(compare(whole_head(), on_ranks(split_head, kit.Column)))
    assert compare(whole_head(), on_ranks(split_head, kit.Column, "scaled")).verdict == "different_math"


def test_an_output_in_an_unknown_order_is_skipped_and_not_judged(on_ranks):
    diff = compare(whole_head(), on_ranks(split_head, kit.Column, how="strided"))
    assert diff.verdict == "undetermined" and "in an order that was not found" in diff.skipped[0]


def test_shards_that_are_gathered_in_the_wrong_order(on_ranks):
    assert_bug(compare(whole_head(), on_ranks(split_head, Gathering, "order")), "misplaced_elements", "head")


def other_start(what):
    model, (x, y) = model_of(), data()
    if what == "weights":
        model.up = model_of(seed=dist.get_rank()).up
    if what == "rounded":
        model.bfloat16().float()
    if what == "lost layer":
        model.after = nn.LayerNorm(kit.WIDTH, bias=False)
    batch = data(2)[0] if what == "rows" else x, data(2)[1] if what == "labels" else y
    return fit(kit.divided(model), batch)


@pytest.mark.parametrize(
    "what, verdict",
    [
        ("weights", "different_inputs"),
        ("rows", "different_inputs"),
        ("labels", "different_inputs"),
        ("rounded", "undetermined"),
        ("lost layer", "undetermined"),
    ],
)
def test_what_does_not_start_alike_is_no_bug_and_no_rounding(on_ranks, what, verdict):
    assert compare(single(), on_ranks(other_start, what)).verdict == verdict


def test_dropout_on_shards_is_other_randomness(on_ranks):
    diff = compare(single(act=nn.Dropout()), on_ranks(kit.tensor, act=nn.Dropout()))
    assert diff.verdict == "different_randomness"


def clip(model, how):
    shards = [*model.up.parameters(), model.down.weight] if dist.is_initialized() else []
    norms = {p: p.grad.norm() for p in model.parameters()}
    total = sum(norms.pop(p) ** 2 for p in shards)
    total = kit.summed(total) if shards and how != "local" else total
    norm = (total + sum(norm**2 for norm in norms.values())).sqrt()
    for parameter in model.parameters():
        parameter.grad.mul_(0.01 / (norm.item() if how == "item" else norm))


def test_clipping_shards(on_ranks):
    def diff(how):
        after = lambda model: clip(model, how)  # noqa: E731
        return compare(single(after=after), on_ranks(kit.tensor, after=after))

    assert_rounding(diff("global"))
    assert_bug(diff("local"), "clipped_per_shard", "")
    assert diff("item").verdict in ("undetermined", "reduction_order", "identical")


def in_bfloat16():
    """Only the split run has an exact op outside its layers, and it clips by hand."""
    model, (x, y), split = model_of().bfloat16(), data(), dist.is_initialized()
    model, x = kit.divided(model) if split else model, x.bfloat16()

    def work():
        logits = model(x)
        if split:
            logits = logits * 1
        loss_of(logits.float(), y).backward()
        if split:
            for parameter in model.parameters():
                parameter.grad.clamp_(-0.01, 0.01)
        else:
            nn.utils.clip_grad_value_(model.parameters(), 0.01)

    return traced(model, work)


def test_two_runs_in_bfloat16_have_the_same_formats(on_ranks):
    assert compare(in_bfloat16(), on_ranks(in_bfloat16)).verdict == "reduction_order"


def sequence(how, act=None):
    batch = [t[:, share(LENGTH, how=how)].clone() for t in data()]
    return fit(model_of(act=act), batch, kit.sum_gradients)


@pytest.mark.parametrize("how", ["even", "strided"])
def test_whole_weights_on_parts_of_the_sequence(on_ranks, how):
    assert_rounding(compare(single(), on_ranks(sequence, how)))
    assert_bug(compare(single(), on_ranks(sequence, how, nn.GELU("tanh"))), "different_arguments", "act")


def test_dtensor_sequence_parallelism(on_ranks):
    one = dtensor.single("fp32")
    assert_rounding(compare(one, on_ranks(dtensor.sequence, "fp32", None)))
    assert_bug(compare(one, on_ranks(dtensor.sequence, "fp32", "no plan")), "replicas_differ", "norm")


def without_a_model(bug=False):
    torch.manual_seed(0)
    x, w = torch.randn(8, 16), torch.randn(12, 16)
    w = w[share(12)].clone() if dist.is_initialized() else w
    with precaudit.trace(quiet=True) as run:
        precaudit.watch("y", F.gelu(F.linear(x, w), approximate="tanh" if bug else "none"))
    return run


def test_watched_shards_without_a_model(on_ranks):
    assert_rounding(compare(without_a_model(), on_ranks(without_a_model)))
    assert_bug(compare(without_a_model(), on_ranks(without_a_model, True)), "different_arguments", "")


def llama(bug=False, generating=False):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    from benchmarks.verdicts import ports

    model = ports.llama(trained_norms=False)
    ids = torch.randint(3, ports.VOCABULARY, (2, 6), generator=torch.Generator().manual_seed(1))
    for layer in model.model.layers if dist.is_initialized() else ():
        plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
        plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
        plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
        parallelize_module(layer, init_device_mesh("cpu", (2,)), plan)
    if bug:  # as if the heads' size had been divided too
        model.model.layers[1].self_attn.scaling *= 2**0.5
    if generating:
        options = {"max_new_tokens": 3, "do_sample": False, "use_cache": True, "pad_token_id": 0}
        return traced(model, lambda: model.generate(ids, **options), None)
    return traced(model, lambda: model(ids, labels=ids).loss.backward(), torch.optim.AdamW)


@pytest.mark.parametrize("generating", [False, True])
def test_a_llama_under_tensor_parallelism(on_ranks, generating):
    pytest.importorskip("transformers")
    one = llama(generating=generating)
    assert_rounding(compare(one, on_ranks(llama, generating=generating)))
    diff = compare(one, on_ranks(llama, True, generating))
    assert_bug(diff, "different_arguments", "model.layers.1.self_attn")


@pytest.mark.parametrize("other", [kit.tensor, kit.pipeline, data_parallel])
def test_one_layout_against_another(on_ranks, other):
    theirs = on_ranks(other)
    assert_rounding(compare(theirs, on_ranks(kit.tensor)))
    assert_bug(compare(theirs, on_ranks(kit.tensor, "bias")), "bias_on_every_rank", "down")
    assert_bug(compare(theirs, on_ranks(kit.tensor, "sum backward too")), "doubled_reduction", "down")


def on_a_mesh(how, bug=None):
    """Two ranks share each half of the rows."""
    from benchmarks.layouts.talk import inner, outer

    batch = [t[share(kit.ROWS, outer(), how)].clone() for t in data()]
    model = kit.divided(model_of(), bug, group=inner())
    return fit(model, batch, lambda model: kit.sum_gradients(model, outer()))


@pytest.mark.parametrize("how", ["even", "strided"])
def test_data_and_tensor_parallelism_at_once(on_ranks, how):
    assert_rounding(compare(single(), on_ranks(on_a_mesh, how, world=4)))
    diff = compare(single(), on_ranks(on_a_mesh, how, "bias", world=4))
    assert_bug(diff, "bias_on_every_rank" if how == "even" else None, "down")


def test_ranks_that_look_alike_keep_their_graphs(on_ranks, monkeypatch):
    monkeypatch.setattr(many_ranks, "FEW", 1)
    diff = compare(single(), on_ranks(on_a_mesh, "even", "no sum", world=4))
    assert_bug(diff, "missing_reduction", "down")
    assert not any("Figures and counts of single ops" in said for said in diff.evidence)


def test_two_ranks_against_four(on_ranks):
    two = on_ranks(kit.tensor)
    assert_rounding(compare(two, on_ranks(kit.tensor, world=4)))
    assert_rounding(compare(on_ranks(on_a_mesh, "even", world=4), two))
    assert_bug(compare(two, on_ranks(kit.tensor, "no sum", world=4)), "missing_reduction", "down")


def shuffled(rows):
    order = torch.arange(kit.ROWS).flip(0)
    x, y = data()
    return fit(kit.divided(model_of()), (x[order], y[order]) if rows else (x.flip(-1), y))


def test_rows_may_come_in_another_order_but_their_elements_may_not(on_ranks):
    assert_rounding(compare(single(), on_ranks(shuffled, rows=True)))
    assert compare(single(), on_ranks(shuffled, rows=False)).verdict == "undetermined"


def bias_on_one_rank(frozen):
    model = kit.divided(model_of(), "bias")
    if dist.get_rank():
        model.down.bias.requires_grad_(not frozen).data.zero_()
    return fit(model, data())


def test_a_bias_that_is_zero_on_the_other_ranks_must_stay_so(on_ranks):
    assert_rounding(compare(single(), on_ranks(bias_on_one_rank, frozen=True)))
    assert compare(single(), on_ranks(bias_on_one_rank, frozen=False)).verdict == "different_math"


def row_parallel_product(reduced):
    torch.manual_seed(0)
    x, w = torch.randn(8, 64), torch.randn(64, 16)
    if dist.is_initialized():
        x, w = x[:, share(64)].clone(), w[share(64)].clone()
    with precaudit.trace(quiet=True) as run:
        y = x @ w
        precaudit.watch("y", kit.summed(y) if reduced else y)
    return run


def test_a_watched_tensor_that_no_rank_adds_up_is_no_all_clear(on_ranks):
    one = row_parallel_product(False)
    healthy = compare(one, on_ranks(row_parallel_product, True))
    assert healthy.verdict == "reduction_order" and not healthy.warnings
    diff = compare(one, on_ranks(row_parallel_product, False))
    assert "an all-reduce is missing" in diff.warnings[0] and "Nothing to fix" not in str(diff)


def watched_dtensor(reduce):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    x = data()[0]
    if dist.is_initialized():
        x = DTensor.from_local(x[share(kit.ROWS)], init_device_mesh("cpu", (2,)), [Shard(0)])
    with precaudit.trace(quiet=True) as run:
        precaudit.watch("y", reduce(x.exp()))
    return run


def test_a_dtensor_that_is_still_a_mean_or_a_maximum_of_parts(on_ranks):
    assert_rounding(compare(watched_dtensor(torch.mean), on_ranks(watched_dtensor, torch.mean)))
    assert compare(watched_dtensor(torch.max), on_ranks(watched_dtensor, torch.max)).verdict == "undetermined"


def same_bits_with_and_without_a_trace():
    """A boundary's sketch waits for a collective that the user has not waited for yet."""
    from torch.distributed.tensor import Shard, init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {"up": ColwiseParallel(input_layouts=Shard(1)), "down": RowwiseParallel(output_layouts=Shard(1))}
    x, y = (t[:, share(LENGTH)].clone() for t in data())
    plain, watched = (parallelize_module(model_of(), init_device_mesh("cpu", (2,)), plan) for _ in range(2))
    loss_of(plain(x), y).backward()
    with precaudit.trace(watched, quiet=True) as run:
        loss_of(watched(x), y).backward()
    for p, q in zip(plain.parameters(), watched.parameters(), strict=True):
        assert torch.equal(*(getattr(g, "to_local", g.clone)() for g in (p.grad, q.grad)))
    return run


def test_sketching_dtensor_boundaries_changes_no_bit_and_loses_no_shadow(on_ranks):
    for run in on_ranks(same_bits_with_and_without_a_trace):
        sources = [seen for seen in run.record.observations if seen.kind == "source"]
        assert len(sources) == 2, "only the batch is from before the trace"


def in_windows(bug=None):
    """Nothing is learnt, so that every window starts from the same weights."""
    model, (x, y) = model_of(), data()
    model = kit.divided(model) if dist.is_initialized() else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with precaudit.trace(model, quiet=True, start=1, steps=1, every=2) as run:
        for step in range(5):
            model.down.bug = bug if step == 3 else None
            model.zero_grad()
            loss_of(model(x), y).backward()
            optimizer.step()
    return run


def test_each_window_of_a_long_run_keeps_the_edges_between_its_ranks(on_ranks):
    diff = compare(in_windows(), on_ranks(in_windows, "mean"))
    assert_bug(diff, "averaged_reduction", "down")
    assert diff.origin.step == 3

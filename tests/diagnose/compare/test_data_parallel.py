"""What data-parallel scripts do beside their training step: evaluate, and report metrics."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from common import data, fit, loss_of, net
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

import precaudit
from precaudit import compare
from precaudit.records.comparison import EQUIVALENT


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def world():
    return dist.get_world_size() if dist.is_initialized() else 1


def own_rows(**options):
    return [t.chunk(world())[rank()].clone() for t in data(**options)]


def replicated(model):
    return DDP(model) if world() > 1 else model


def hybrid_sharded(frozen=False, evaluated=False, factor=1, second_rate=0.05):
    model = net()
    model.up.requires_grad_(not frozen)
    if world() > 1:
        mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        for module in (model.up, model.down, model):
            fully_shard(module, mesh=mesh)
    rate = second_rate if rank() >= 2 else 0.05
    optimizer = torch.optim.SGD(model.parameters(), rate)
    with precaudit.trace(model, quiet=True) as run:
        loss_of(model, own_rows()).backward()
        if factor != 1:
            with torch.no_grad():
                model.down.bias.grad *= factor
        if rate:
            optimizer.step()
        if evaluated:
            with torch.no_grad():
                model(own_rows(seed=4)[0])
    return run


@pytest.mark.parametrize("option", ["frozen", "evaluated"])
def test_a_replicated_shard_that_a_step_does_not_write_keeps_its_value(on_ranks, option):
    diff = compare(hybrid_sharded(**{option: True}), on_ranks(hybrid_sharded, world=4, **{option: True}))
    assert (diff.verdict, diff.basis) == ("reduction_order", "shadows")


def test_the_backward_passes_of_replicated_shards_are_not_called_discarded(on_ranks):
    diff = compare(hybrid_sharded(), on_ranks(hybrid_sharded, world=4, factor=3))
    assert (diff.verdict, diff.cause, diff.origin.op) == ("different_math", None, "aten.mul_")


@pytest.mark.parametrize("rate", [0.0501, 0])
def test_every_replica_of_a_shard_is_compared(on_ranks, rate):
    diff = compare(hybrid_sharded(), on_ranks(hybrid_sharded, world=4, second_rate=rate))
    assert (diff.verdict, diff.cause) == ("different_math", "replicas_differ")
    assert "rank 2" in diff.difference


def validated_by_all(training=(), parts=1):
    model = net(dropout=0.5).train(rank() in training)
    with precaudit.trace(model, quiet=True) as run, torch.no_grad():
        for rows in data()[0].chunk(parts):
            model(rows)
    return run


@pytest.mark.parametrize("parts", [1, 2])
def test_every_rank_that_reads_the_whole_batch_is_compared(on_ranks, parts):
    one = validated_by_all()
    healthy = compare(one, on_ranks(validated_by_all, parts=parts))
    assert healthy.verdict in EQUIVALENT and not healthy.skipped
    ranks = on_ranks(validated_by_all, training=(1,), parts=parts)
    for diff in (compare(one, ranks), compare(ranks, one)):
        assert (diff.cause, diff.origin.module, diff.origin.rank) == ("train_eval_mode", "drop", 1)


def test_ranks_that_all_read_the_whole_batch_in_other_parts(on_ranks):
    diff = compare(on_ranks(validated_by_all), on_ranks(validated_by_all, world=4, parts=2))
    assert diff.verdict in EQUIVALENT and not diff.skipped


def validated_between_steps(approximate="none"):
    model = net(act=nn.GELU())
    wrapper = replicated(model)
    with precaudit.trace(wrapper, quiet=True) as run:
        fit(wrapper, own_rows())
        model.act.approximate = approximate
        with torch.no_grad():
            model(data(seed=4)[0])
        model.act.approximate = "none"
        fit(wrapper, own_rows())
    return run


def test_an_evaluation_between_two_steps_is_compared(on_ranks):
    one = validated_between_steps()
    healthy = compare(one, on_ranks(validated_between_steps))
    assert healthy.verdict == "reduction_order" and not healthy.skipped
    assert compare(one, on_ranks(validated_between_steps, "tanh")).origin.op == "aten.gelu"


def metric(divisions=1, trained=False):
    model = net()
    wrapper = replicated(model)
    with precaudit.trace(wrapper, quiet=True) as run:
        if trained:
            fit(wrapper, own_rows())
        with torch.no_grad():
            loss = loss_of(model, own_rows(seed=4))
            if world() > 1:
                dist.all_reduce(loss)
            precaudit.watch("loss", loss / world() ** divisions)
    return run


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize(
    ("divisions", "cause"), [(0, "doubled_reduction"), (1, None), (2, "averaged_reduction")]
)
def test_an_all_reduced_metric_is_not_added_up_again(on_ranks, divisions, cause, trained):
    diff = compare(metric(trained=trained), on_ranks(metric, divisions, trained))
    assert (diff.cause, diff.verdict in EQUIVALENT) == (cause, cause is None)


def weight_norm(order):
    model = net()
    wrapper = replicated(model)
    with precaudit.trace(wrapper, quiet=True) as run:
        fit(wrapper, own_rows())
        precaudit.watch("norm", model.up.weight.detach().norm(order))
    return run


def test_a_value_that_is_the_same_on_all_ranks_must_fit(on_ranks):
    assert compare(weight_norm(2), on_ranks(weight_norm, 2)).verdict == "reduction_order"
    assert compare(weight_norm(2), on_ranks(weight_norm, 1)).cause == "different_arguments"


def share_of_rows():
    model, (x, y) = net(), own_rows()
    with precaudit.trace(model, quiet=True) as run:
        model(x)
        own = (y >= 0).float().sum()
        total = own.clone()
        if world() > 1:
            dist.all_reduce(total)
        precaudit.watch("share", own / total)
    return run


def test_parts_that_happen_to_be_equal_are_still_added_up(on_ranks):
    diff = compare(share_of_rows(), on_ranks(share_of_rows))
    assert diff.verdict in EQUIVALENT and [v.combined for v in diff.values if v.name == "share"] == ["sum"]


def validated_by_the_first(approximate="none"):
    model = net(act=nn.GELU())
    wrapper = replicated(model)
    with precaudit.trace(wrapper, quiet=True) as run:
        fit(wrapper, own_rows(), steps=2)
        if rank() == 0:
            model.act.approximate = approximate
            with torch.no_grad():
                model(data(seed=4)[0])
    return run


def test_one_rank_may_evaluate_alone_after_the_last_step(on_ranks):
    one = validated_by_the_first()
    healthy = compare(one, on_ranks(validated_by_the_first))
    assert healthy.verdict == "reduction_order" and not healthy.skipped
    diff = compare(one, on_ranks(validated_by_the_first, "tanh"))
    assert (diff.cause, diff.origin.step) == ("different_arguments", 2)


def uneven(**window):
    wrapper = DDP(net())
    with precaudit.trace(wrapper, quiet=True, **window) as run, wrapper.join():
        fit(wrapper, own_rows(), steps=3 if rank() else 5)
    return run


def test_ranks_that_train_for_different_numbers_of_steps_are_refused(on_ranks):
    ranks = on_ranks(uneven)
    with pytest.raises(precaudit.UsageError, match=r"rank 0: 5, rank 1: 3\); trace only the steps"):
        compare(ranks, ranks)


def uneven_in_windows():
    with pytest.warns(UserWarning, match="no window is traced from step"):
        return uneven(steps=1, every=2, timeout=2)


def test_a_rank_that_runs_out_of_data_inside_a_window_does_not_end_the_job(on_ranks):
    first, _ = on_ranks(uneven_in_windows)
    assert [window.start for window in first.windows] == [0, 2]
    assert any("from step 3 on: rank 1 did not end" in gap.reason for gap in first.unaudited)


def swapped(how, steps_after):
    model = net()
    wrapper, other = replicated(model), net(seed=1).state_dict()
    with precaudit.trace(wrapper, quiet=True) as run:
        fit(wrapper, own_rows())
        with torch.no_grad():
            if how == "loading" and rank() == 0:
                own = copy.deepcopy(model.state_dict())
                model.load_state_dict(other)
                model(data(seed=4)[0])
                model.load_state_dict(own)
            elif rank() == 0:
                torch.func.functional_call(model, other, data(seed=4)[0])
        fit(wrapper, own_rows(), steps=steps_after)
    return run


@pytest.mark.parametrize("steps_after", [0, 1])
def test_weights_that_are_swapped_in_to_evaluate_are_no_result_of_the_step(on_ranks, steps_after):
    ranks = on_ranks(swapped, "loading", steps_after)
    assert not [finding for run in ranks for finding in run.findings]
    for how in ("loading", "functional"):
        diff = compare(swapped(how, steps_after), ranks)
        assert (diff.verdict, diff.basis) == ("reduction_order", "shadows")
        assert sum(value.kind == "parameter" and value.step == 0 for value in diff.values) == 4


def hooked(hook=None, padded=0):
    wrapper = replicated(net(act=nn.LayerNorm(48)))
    if hook == "undivided":
        wrapper.register_comm_hook(None, summed)
    elif hook:
        wrapper._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    with precaudit.trace(wrapper, quiet=True) as run:
        fit(wrapper, own_rows(padded=padded))
    return run


def summed(state, bucket):
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])


def test_gradients_that_share_a_bucket_are_no_suspects_for_each_other(on_ranks):
    diff = compare(hooked(), on_ranks(hooked, "undivided"))
    assert (diff.cause, diff.origin.op) == ("gradient_scale", "c10d.allreduce_")
    assert "only b runs" not in diff.difference


def test_ranks_with_equal_bits_are_not_said_to_differ(on_ranks):
    assert compare(hooked(padded=9), on_ranks(hooked, "builtin", 9)).cause == "unequal_loss_weights"


def with_gradients_on_rank_zero(run):
    """As DeepSpeed's ZeRO records a small parameter: whole on each rank, with its gradient on one."""
    observations = []
    for seen in run.record.observations:
        if seen.kind != "gradient":
            observations.append(seen)
        elif run.record.rank == 0:
            observations.append(replace(seen, value=replace(seen.value, sharded=True)))
    return precaudit.Trace(replace(run.record, observations=observations))


def test_a_rank_without_a_shard_of_a_gradient_has_no_gradient_of_zero(on_ranks):
    ranks = [with_gradients_on_rank_zero(run) for run in on_ranks(hooked, "undivided")]
    assert compare(hooked(), ranks).cause == "gradient_scale"

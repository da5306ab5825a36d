"""One process against ranks that each update a part of the parameters."""

import layout_kit as kit
import torch
import torch.distributed as dist
from layout_kit import (
    assert_bug,
    assert_rounding,
    data,
    data_parallel,
    fit,
    loss_of,
    model_of,
    share,
    single,
)
from torch import nn

import precaudit
from benchmarks.layouts import model as language
from benchmarks.layouts import zero
from precaudit import compare


def redundant(lr):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def optimizer(parameters, **_):
        return ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=lr)

    batch = [t[share(kit.ROWS)] for t in data()]
    return fit(model_of(), batch, kit.sum_gradients, optimizer=optimizer, steps=2)


def owners(send=True):
    """Each rank gets the gradients of every other parameter, updates those, and sends them round."""
    model, (x, y) = model_of(), (t[share(kit.ROWS)] for t in data())
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters[dist.get_rank() :: 2], lr=0.1)
    with precaudit.trace(model, quiet=True) as run:
        loss_of(model(x), y).backward()
        for i, parameter in enumerate(parameters):
            dist.reduce(parameter.grad, i % 2)
        optimizer.step()
        for i, parameter in enumerate(parameters if send else parameters[:-1]):
            dist.broadcast(parameter.data, i % 2)
    return run


def test_torch_s_sharded_optimizer(on_ranks):
    one = single(optimizer=torch.optim.Adam, steps=2)
    assert_rounding(compare(one, on_ranks(redundant, 0.1)))
    assert compare(one, on_ranks(redundant, 0.2)).verdict == "different_math"


def test_gradients_that_only_their_owner_gets(on_ranks):
    assert_rounding(compare(single(), on_ranks(owners)))
    assert_bug(compare(single(), on_ranks(owners, send=False)), "replicas_differ", "")


def test_a_sharded_optimizer_that_never_sends_its_updates(on_ranks):
    def optimizer(parameters, lr):
        return torch.optim.SGD(list(parameters)[dist.get_rank() :: 2], lr=lr)

    diff = compare(single(), on_ranks(data_parallel, optimizer=optimizer))
    assert_bug(diff, "replicas_differ", "")
    assert "never writes it" in diff.difference


def flat_shard_alone():
    model, (x, y) = model_of(), (t[share(kit.ROWS)] for t in data())
    whole = nn.utils.parameters_to_vector(model.parameters()).detach()
    shard = nn.Parameter(whole[share(len(whole))].clone())
    optimizer = torch.optim.SGD([shard], lr=0.1)
    with precaudit.trace(model, quiet=True) as run:
        loss_of(model(x), y).backward()
        shard.grad = kit.summed(torch.cat([p.grad.flatten() for p in model.parameters()]))[share(len(whole))]
        optimizer.step()
    return run


def test_a_flat_shard_that_is_never_copied_back(on_ranks):
    one, many = single(), on_ranks(flat_shard_alone)
    for diff, label in ((compare(one, many), "b"), (compare(many, one), "a")):
        assert diff.verdict == "undetermined" and f"run {label} does not write" in diff.summary, diff


def test_an_optimizer_that_holds_a_flat_shard(on_ranks):
    one = language.single("fp32")
    assert_rounding(compare(one, on_ranks(zero.sharded, "fp32", None)))
    diff = compare(one, on_ranks(zero.sharded, "fp32", "shard overwritten, not accumulated"))
    assert_bug(diff, "discarded_gradients", "")

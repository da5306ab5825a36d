"""One process against ranks that each run some of the layers."""

import copy

import layout_kit as kit
import pytest
import torch
import torch.distributed as dist
from layout_kit import (
    assert_bug,
    assert_rounding,
    data,
    loss_of,
    model_of,
    single,
    traced,
)
from torch import nn

import precaudit
from precaudit import compare


@pytest.mark.parametrize("options", [{}, {"renumber": True}, {"renumber": True, "cut": 4}])
def test_a_pipeline_is_rounding_however_its_layers_are_named(on_ranks, options):
    stages = on_ranks(kit.pipeline, steps=2, **options)
    assert not stages[1].findings, "the stage's look at its shapes reads blank memory"
    assert_rounding(compare(single(steps=2), stages))


def test_a_pipeline_that_does_not_divide_by_its_micro_batches(on_ranks):
    diff = compare(single(), on_ranks(kit.pipeline, scale=False))
    assert_bug(diff, "gradient_scale", "")
    assert "times 4 (the ratio of the numbers of micro-batches)" in diff.difference and diff.origin.rank == 1


def test_a_bug_in_a_renumbered_stage_has_that_stage_s_name(on_ranks):
    diff = compare(single(), on_ranks(kit.pipeline, renumber=True, act=nn.GELU("tanh")))
    assert_bug(diff, "different_arguments", "0")
    assert diff.origin.rank == 1


class ThroughNumPy(nn.Module):
    def forward(self, x):
        (y := x.clone()).numpy()[:] *= 1.1
        return y


def test_an_unaudited_op_on_an_earlier_stage_leaves_it_undetermined(on_ranks):
    one = single(act=ThroughNumPy(), optimizer=None)
    diff = compare(one, on_ranks(kit.pipeline, cut=3, act=ThroughNumPy(), optimizer=None))
    assert diff.verdict in ("undetermined", "identical")


def stages_by_hand(act=None):
    """Both ranks build the whole model, and each runs a half."""
    model, (x, y) = model_of(act=act), data()

    def work():
        if dist.get_rank():
            dist.recv(hidden := torch.empty(*y.shape, 24), 0)
            loss_of(model.head(model.after(model.down(hidden.requires_grad_()))), y).backward()
            dist.send(hidden.grad, 0)
        else:
            dist.send((hidden := model.act(model.up(model.norm(x)))).detach(), 1)
            dist.recv(grad := torch.empty_like(hidden), 1)
            hidden.backward(grad)

    return traced(model, work)


def test_a_pipeline_written_with_send_and_receive(on_ranks):
    assert_rounding(compare(single(), on_ranks(stages_by_hand)))
    assert_bug(compare(single(), on_ranks(stages_by_hand, nn.GELU("tanh"))), "different_arguments", "act")


def received_twice():
    """The first message is still on its way when the second receive is posted."""
    third = torch.ones(4) / 3
    with precaudit.trace(quiet=True, timeout=5) as run:
        if dist.get_rank():
            buffer = torch.zeros(4)
            receipts = [dist.irecv(buffer, 0), dist.irecv(buffer, 0)]
            dist.barrier()
            for receipt in receipts:
                receipt.wait()
            assert torch.equal(run.shadow(buffer), third.double() / 7)
        else:
            dist.barrier()
            dist.send(third / 5, 1)
            dist.send(third / 7, 1)
    return run


def test_two_receives_into_one_tensor(on_ranks):
    assert not any(run.unaudited for run in on_ranks(received_twice))


def alike_stages(bug=None, steps=2):
    """All layers start as copies of one, and each stage numbers its own from zero."""
    (x, y), rank = data(), dist.get_rank() if dist.is_initialized() else None
    torch.manual_seed(0)
    layer = nn.Sequential(
        nn.Linear(kit.WIDTH, kit.WIDTH), nn.GELU("tanh" if bug == "act" and rank else "none")
    )
    model = nn.Sequential(*(copy.deepcopy(layer) for _ in range(4 if rank is None else 2)))

    def work():
        if rank is None:
            loss_of(model(x), y).backward()
        elif rank:
            dist.recv(hidden := torch.empty_like(x), 0)
            loss_of(model(hidden.requires_grad_()), y).backward()
            if bug != "no backward":
                dist.send(hidden.grad, 0)
        else:
            dist.send((hidden := model(x)).detach(), 1)
            if bug != "no backward":
                dist.recv(grad := torch.empty_like(hidden), 1)
                hidden.backward(grad)

    return traced(model, work, steps=steps)


def test_stages_that_start_alike_are_no_replicas(on_ranks):
    stages = on_ranks(alike_stages)
    diff = compare(alike_stages(), stages)
    assert diff.verdict == "identical" and not diff.skipped, diff
    assert not diff.findings and not any(stage.findings for stage in stages)
    assert compare(alike_stages(), on_ranks(alike_stages, "act")).verdict in (
        "different_math",
        "undetermined",
    )


def test_a_first_stage_that_never_runs_backward(on_ranks):
    one, stages = alike_stages(steps=1), on_ranks(alike_stages, "no backward", steps=1)
    for diff in (compare(one, stages), compare(stages, one)):
        assert_bug(diff, "detached_graph", "1.1")
        assert diff.origin.rank == 0


def interleaved():
    """Each rank has two stages, whose layers are all numbered from zero."""
    from torch.distributed.pipelining import PipelineStage, ScheduleInterleaved1F1B

    model, (x, y), rank = model_of(), data(), dist.get_rank()
    cuts = [nn.Sequential(*cut) for cut in (model[:2], model[2:4], model[4:5], model[5:])]
    stages = [PipelineStage(cuts[i], i, 4, torch.device("cpu")) for i in (rank, rank + 2)]
    schedule = ScheduleInterleaved1F1B(stages, 4, lambda logits, labels: 4 * loss_of(logits, labels))
    with precaudit.trace(quiet=True) as run:
        schedule.step(target=y) if rank else schedule.step(x)
        torch.optim.SGD([p for stage in stages for p in stage.submod.parameters()], lr=0.1).step()
    return run


def test_several_stages_on_each_rank(on_ranks):
    assert_rounding(compare(single(), on_ranks(interleaved)))

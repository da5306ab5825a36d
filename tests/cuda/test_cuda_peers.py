"""Data that moves between the devices of one process, and the ranks that `check_parallel` starts on them."""

import pytest
import standin
import torch
import torch.nn.functional as F
from common import data, loss_of, net
from cuda_kit import gap, reasons, standin_only, traced, train, transformer, two_devices
from torch import nn
from torch.cuda import comm, nccl

import precaudit
from precaudit.capture.intercept import patches
from precaudit.experiments import reruns
from precaudit.experiments.parallel import ranks
from precaudit.experiments.questions import examples

pytestmark = [pytest.mark.cuda, two_devices]


def filling(call, size):
    def run(inputs):
        outputs = [t.new_empty(size) for t in inputs]
        call(inputs, outputs)
        return outputs

    return run


CALLS = {
    "broadcast": lambda ts: comm.broadcast(ts[0], [0, 1]),
    "broadcast into": lambda ts: comm.broadcast(ts[0], out=ts[1:]),
    "coalesced": lambda ts: comm.broadcast_coalesced([ts[0], ts[0][:7] / 3, ts[0].view(2, -1).t()], [0, 1])[
        1
    ],
    "reduce_add": lambda ts: [comm.reduce_add(ts, 1)],
    "coalesced sum": lambda ts: comm.reduce_add_coalesced([[t, t[:7] / 3] for t in ts], 0),
    "nccl.broadcast": lambda ts: nccl.broadcast(ts, 1) or ts,
    "nccl.reduce": lambda ts: nccl.reduce(ts) or ts,
    "nccl.all_reduce": lambda ts: nccl.all_reduce(ts) or ts,
    "nccl.all_reduce, max": lambda ts: nccl.all_reduce(ts, op=2) or ts,
    "nccl.all_gather": filling(lambda *lists: nccl.all_gather(*lists), 12000),
    "nccl.reduce_scatter": filling(lambda *lists: nccl.reduce_scatter(*lists), 3000),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_shadow_of_a_call_between_devices_is_the_fp64_run(name):
    given = [torch.rand(6000).to(f"cuda:{index}") for index in (0, 1)]
    plain, wide = (CALLS[name]([t.to(dtype) / 3 for t in given]) for dtype in (torch.float32, torch.float64))
    with precaudit.trace(quiet=True) as run:
        results = [t * 1 for t in CALLS[name]([t / 3 for t in given])]
        shadows = [run.shadow(t) for t in results]
    assert all(map(torch.equal, results, plain)) and reasons(run) == []
    assert max(map(gap, shadows, wide)) < 1e-15
    records = [op for op in run.ops if op.site.op.startswith("nccl.")]
    assert records and all(op.bound.worst_case <= 1 for op in records)


def test_the_broadcasts_are_patched_for_the_block_only():
    def state():
        return [patch.current() for patch in patches.BY_A_TRACE_WITH_CUDA]

    before = state()
    with precaudit.trace(quiet=True):
        assert all(now is not old for now, old in zip(state(), before, strict=True))
    assert state() == before


@standin_only
def test_no_memory_for_a_sums_shadow_is_listed():
    with precaudit.trace(quiet=True) as run:
        parts = [torch.ones(1000, device=f"cuda:{index}") / 3 for index in (0, 1)]
        with standin.out_of_memory(above=4000):
            total = comm.reduce_add(parts, 0)
        assert gap(run.shadow(total), total) == 0
    assert any(reason.startswith("nccl.reduce: there was no memory") for reason in reasons(run))


@standin_only
def test_a_wrong_sum_between_devices_is_no_rounding(monkeypatch):
    single = traced(*transformer())
    right = torch._C._nccl_reduce
    monkeypatch.setattr(torch._C, "_nccl_reduce", lambda inputs, *rest: right(inputs[:1], *rest))
    model, tokens = transformer()
    diff = precaudit.compare(single, traced(nn.DataParallel(model), tokens))
    assert (diff.verdict, diff.cause, diff.origin.op) == ("different_math", "wrong_kernel", "nccl.reduce")


def test_data_parallel_keeps_its_bits_and_its_shadows_over_steps():
    (model, tokens), (plain, _) = transformer(), transformer()
    run = traced(nn.DataParallel(model, [0, 1]), tokens, steps=3)
    train(nn.DataParallel(plain, [0, 1]), tokens, steps=3)
    assert all(map(torch.equal, model.parameters(), plain.parameters())) and reasons(run) == []
    diff = precaudit.compare(traced(*transformer(), steps=3), run)
    assert (diff.verdict, diff.basis, diff.skipped) == ("reduction_order", "shadows", ())


def test_a_bug_under_data_parallel_is_found_at_its_module():
    model, tokens = transformer(gelu="tanh")
    diff = precaudit.compare(traced(*transformer()), traced(nn.DataParallel(model, [0, 1]), tokens))
    assert (diff.verdict, diff.origin.module) == ("different_math", "2.act")


def test_data_parallel_runs_its_replicas_in_fp16_under_bf16_autocast():
    batch = [t.cuda() for t in data()]

    def own_autocast(model, batch):
        with torch.autocast("cuda", torch.bfloat16):
            return loss_of(model, batch)

    as_written = precaudit.check_parallel(net().cuda(), batch, own_autocast, strategy="data_parallel")
    assert (as_written.verdict, as_written.difference) == ("reduced_precision", "bf16 in a against fp16")
    held = precaudit.check_parallel(net().cuda(), batch, loss_of, strategy="data_parallel", mode="bf16")
    assert held.verdict == "reduction_order" and "runs them in fp16" in held.evidence[1]


@pytest.fixture(scope="module")
def kept_ranks():
    with ranks.keeping_ranks():
        yield


def test_each_rank_gets_its_own_device_and_the_callers_settings(kept_ranks):
    weights = torch.rand(net().down.out_features).cuda()

    def loss_fn(model, batch):
        assert not torch.backends.cuda.flash_sdp_enabled() and torch.backends.cudnn.deterministic
        assert not torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction
        assert weights.device.index == (
            torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        )
        return (F.cross_entropy(model(batch[0]), batch[1], weights, reduction="none")).mean()

    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    try:
        with (
            nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
            torch.backends.cudnn.flags(enabled=True, deterministic=True),
        ):
            diff = precaudit.check_parallel(net().cuda(), [t.cuda() for t in data()], loss_fn)
    finally:
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True
    assert diff.verdict == "reduction_order"


def test_the_demo_uses_torchs_own_classes(kept_ranks, monkeypatch):
    seen = set()

    def compare(single, parallel):
        for run in parallel if isinstance(parallel, list) else [parallel]:
            seen.update(op.site.op for op in run.ops)
        return precaudit.compare(single, parallel)

    monkeypatch.setattr(reruns, "compare", compare)
    for question in (examples.data_parallel_against_one_gpu, examples.sync_batch_norm):
        list(question("cuda"))
    assert {
        "nccl.reduce",
        "aten.batch_norm_gather_stats_with_counts",
        "aten.batch_norm_backward_elemt",
    } <= seen

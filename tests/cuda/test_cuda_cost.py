"""Ceilings on the cost. The counts are of dispatched ops, not of launches."""

from contextlib import contextmanager, nullcontext

import pytest
import standin
import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import data, net
from cuda_kit import (
    standin_only,
    train,
    transformer,
)

import precaudit
from benchmarks import cuda as benchmark
from benchmarks import cuda_models

pytestmark = pytest.mark.cuda


def step_logs():
    logs = []
    for tracing in (False, True, True):  # the first trace fills caches
        model, tokens = transformer()
        optimizer = torch.optim.AdamW(model.parameters())
        with standin.log() as log, precaudit.trace(model, quiet=True) if tracing else nullcontext():
            train(model, tokens, steps=1, optimizer=optimizer)
        logs.append(log)
    return logs[0], logs[2]


@standin_only
def test_a_trace_launches_at_most_9_kernels_and_copies_for_each_of_the_users():
    plain, tracing = (len(log.of("kernel") + log.of("transfer")) for log in step_logs())
    assert tracing <= 9 * plain, f"{tracing / plain:.1f} times"


@standin_only
def test_large_results_take_at_most_8_kernels_each_and_one_wait_in_all():
    _, with_triton, _, _, waits = benchmark.counts(cuda_models.conv_net((32, 64), 8, 48, bf16=True))
    assert float(with_triton) <= 8 and int(waits) == 1


@standin_only
def test_a_traced_step_makes_the_host_wait_once():
    plain, tracing = (len(log.of("sync")) for log in step_logs())
    assert tracing <= plain + 1


@contextmanager
def no_waiting():
    if standin.install():
        with standin.log() as log:
            yield
        assert not log.of("sync")
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [256, 8192])
def test_no_op_makes_the_host_wait(dtype, rows):
    model, (x, y) = net(norm=True, dropout=0.2).cuda(), (t.cuda() for t in data(rows))
    for check in (nullcontext, no_waiting):  # the first trace fills the tables of sketch weights
        with precaudit.trace(model, quiet=True) as run, check():
            with torch.autocast("cuda", dtype, enabled=dtype is not None):
                logits = model(x)
                loss = F.cross_entropy(logits, y)
            loss.backward()
            (logits.argmax(1) == y).float().mean()
    assert not run.unaudited and {op.site.module for op in run.ops if op.site.phase == "backward"} >= {"up"}


@standin_only
def test_a_collective_does_not_make_the_host_wait(group):
    with precaudit.trace(quiet=True):
        x = torch.ones(1000, device="cuda") / 3
        with standin.log() as log:
            dist.all_reduce(x, async_op=True)
    assert len(log.of("sync")) == 0


def test_the_benchmark_times_a_step(monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "ROUNDS", 1)
    tiny = {"tiny": lambda: cuda_models.transformer(1, 32, 50, (2, 8))}
    assert benchmark.table(tiny, benchmark.RATIOS, benchmark.ratios)
    name, *figures = capsys.readouterr().out.splitlines()[-1].strip("| ").split("|")
    assert name.strip() == "tiny" and len(figures) == len(benchmark.RATIOS) and float(figures[1]) > 1

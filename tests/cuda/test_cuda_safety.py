"""Each way in which a shadow could hurt a run on a GPU, or go wrong there without a word."""

import gc
import os
import weakref
from contextlib import nullcontext

import pytest
import standin
import torch
import torch.nn.functional as F
from cuda_kit import (
    ROUNDING,
    both_devices,
    gap,
    lstm,
    lstm_loss,
    reasons,
    standin_only,
    token_loss,
    traced,
    train,
    transformer,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import precaudit
from precaudit.records.graph import Taint

pytestmark = pytest.mark.cuda


# ---- Values that kernels check


@torch.library.custom_op("safety::lookup", mutates_args=())
def lookup(table: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return table[index]


@torch.library.custom_op("safety::bucket", mutates_args=())
def bucket(table: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return table[x.ceil().long()]


@torch.library.custom_op("safety::ruled", mutates_args=())
def ruled(table: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return table[x.ceil().long()]


precaudit.register_rule(ruled)(lambda table, x: table[x.ceil().long()])

# Each takes a [2, 2] table, two indices that are 1 (and 2 in the shadow), and the floats behind them.
CHECKED = {
    "index": lambda t, i, x: t[:, i],
    "index_below": lambda t, i, x: t[-1 - i],
    "index_put_": lambda t, i, x: t.detach().clone().index_put_((i,), t[0], accumulate=True),
    "gather": lambda t, i, x: t.gather(1, i[None]),
    "index_select": lambda t, i, x: t.index_select(0, i),
    "scatter_add": lambda t, i, x: t.scatter_add(0, i[None], t[:1]),
    "scatter_reduce": lambda t, i, x: t.scatter_reduce(0, i[None], t, "amax"),
    "index_add": lambda t, i, x: t.index_add(0, i, t),
    "index_copy": lambda t, i, x: t.index_copy(0, i, t),
    "index_fill": lambda t, i, x: t.index_fill(0, i, 3.0),
    "take": lambda t, i, x: t.take(i * 3),
    "put": lambda t, i, x: t.put(i * 3, t[0], accumulate=True),
    "embedding": lambda t, i, x: F.embedding(i, t),
    "embedding_bag": lambda t, i, x: F.embedding_bag(i[None], t),
    "offsets": lambda t, i, x: F.embedding_bag(torch.zeros_like(i), t, i * 3 - 3),
    "cross_entropy": lambda t, i, x: F.cross_entropy(t, i),
    "multi_margin": lambda t, i, x: F.multi_margin_loss(t, i),
    "multilabel_margin": lambda t, i, x: F.multilabel_margin_loss(t, i.repeat(2, 1)),
    "max_unpool": lambda t, i, x: F.max_unpool2d(t[None, :1], (i * 7)[None, None], 2),
    "bce_target": lambda t, i, x: F.binary_cross_entropy(t[0].sigmoid(), x),
    "custom_op": lambda t, i, x: lookup(t.detach(), i),
    "inside_a_custom_op": lambda t, i, x: bucket(t.detach(), x),
    "inside_a_rule": lambda t, i, x: ruled(t.detach(), x),
}


@standin_only  # on a GPU, a failure would end every later test too
@pytest.mark.parametrize("name", CHECKED)
def test_no_kernel_gets_a_shadow_out_of_its_range(name):
    tenth, table = torch.full((2,), 0.1, device="cuda"), torch.randn(2, 2).cuda().requires_grad_()
    with standin.log() as log, precaudit.trace(quiet=True) as run:
        one = tenth * 10  # 1 in fp32, and 1 + 1.5e-8 in the shadow
        result = CHECKED[name](table, one.ceil().long(), one)
        precaudit.watch("result", result)
        if result.requires_grad:
            result.sum().backward()
    assert not log.of("assert")
    assert reasons(run) and all("could not safely be given" in reason for reason in reasons(run))
    (watched,) = (seen for seen in run.record.observations if seen.kind == "watched")
    assert watched.taint & Taint.UNAUDITED


def test_a_shadow_index_in_range_is_followed():
    tenth, table = torch.full((2,), 0.1, device="cuda"), torch.randn(3, 3, device="cuda")
    with precaudit.trace(quiet=True) as run:
        index = (tenth * 10).ceil().long()
        shadow = run.shadow(table[index])
        F.cross_entropy(
            table[:2], index * torch.tensor([1, 0], device="cuda") - torch.tensor([0, 100]).cuda()
        )
    assert shadow.equal(table[[2, 2]].double()) and not reasons(run)


# ---- Writes that the dispatcher does not see


class Extended(nn.Module):
    def __init__(self, extension, width):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.extension = nn.Linear(16, width), nn.Linear(width, 16), extension

    def forward(self, x):
        x = self.first(x)
        with standin.behind_the_dispatcher() if self.extension else nullcontext():
            x.data.add_(3)  # like a kernel that takes a pointer, it leaves no trace in the version counter
        return self.second(x.relu_() if x.shape[1] > 16 else x)


@pytest.mark.parametrize("width", [16, 512])
def test_training_goes_on_after_an_extensions_write(width):
    x, runs = torch.randn(8, 16, device="cuda"), []
    for extension in (False, True):
        model = Extended(extension, width).cuda()
        with precaudit.trace(model, quiet=True) as run:
            train(model, x, lambda model, x: model(x).square().mean() / 100, steps=3)
            shadows = list(map(run.shadow, model.parameters()))
        assert max(map(gap, model.parameters(), shadows)) < 1e-5
        runs.append(run)
    assert sum(gap.count for gap in run.unaudited if "behind PyTorch's dispatcher" in gap.reason) == 3
    assert not [(op.site, op.total.rel) for op in run.ops if op.total and op.total.rel > 1e-4]
    assert all(op.total for op in run.ops if op.site.step)
    assert not [finding for finding in run.findings if finding.severity != "note"]
    assert precaudit.compare(*runs).verdict in ("identical", "undetermined")


@both_devices
def test_a_shadow_is_not_handed_out_stale(device):
    with precaudit.trace(quiet=True) as run:
        x = torch.ones(8, device=device) / 3
        with standin.behind_the_dispatcher():
            x.mul_(2)
        assert run.shadow(x).equal(x.double())
    assert len(run.unaudited) == 1


def test_a_report_says_that_the_last_shadow_was_stale(tmp_path):
    with precaudit.trace(quiet=True) as run:
        x = torch.ones(8, device="cuda") / 3
        with standin.behind_the_dispatcher():
            x.mul_(2)
        x.exp()
    assert "could not be measured" in str(run) and "could not be measured" in run._repr_html_()
    run.save(tmp_path / "run.paudit")
    assert str(precaudit.load(tmp_path / "run.paudit")) == str(run)


# ---- Graphs


def test_a_model_in_a_graph_is_left_alone_and_gets_no_verdict():
    x, runs = torch.randn(8, 16, device="cuda"), []
    for graphed in (False, True):
        model, graph = Extended(False, 16).cuda(), torch.cuda.CUDAGraph()
        model(x)  # cuBLAS cannot start inside a capture
        with precaudit.trace(model, quiet=True) as run, torch.no_grad():
            with torch.cuda.graph(graph) if graphed else nullcontext():
                y = model(x)
            if graphed:
                graph.replay()
            precaudit.watch("y", y / 3)
        runs.append(run)
    assert all("CUDA graph" in reason for reason in reasons(run))
    assert str(run).startswith("What ran in CUDA graphs was not checked.")
    assert precaudit.compare(*runs).verdict in ("identical", "undetermined")


def test_a_tensor_first_seen_after_a_replay_is_no_input():
    x, runs = torch.ones(8, device="cuda"), []
    for factor in (2, 3):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x * factor
        with precaudit.trace(quiet=True) as run:
            graph.replay()
            precaudit.watch("z", y + 1)
        runs.append(run)
    assert precaudit.compare(*runs).verdict == "undetermined"


# ---- Streams


@standin_only
def test_a_model_that_forks_its_work_has_no_race():
    (model, tokens), streams = transformer(), [torch.cuda.Stream(), torch.cuda.Stream()]
    with standin.log() as log, precaudit.trace(model, quiet=True) as run:
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
        for stream, part in zip(streams, tokens.chunk(2), strict=True):
            with torch.cuda.stream(stream), torch.autocast("cuda", torch.bfloat16):
                token_loss(model, part).backward()
    assert not log.races() and not reasons(run)


def test_a_forked_loader_asks_for_no_stream(monkeypatch):
    parent, asked = os.getpid(), torch.accelerator.current_stream

    def current_stream(*args):
        assert os.getpid() == parent, "Cannot re-initialize CUDA in forked subprocess"
        return asked(*args)

    monkeypatch.setattr(torch.accelerator, "current_stream", current_stream)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: os.getpid() == parent)
    loader = DataLoader(
        [torch.ones(2)],
        num_workers=1,
        collate_fn=lambda rows: rows[0].tolist(),
        multiprocessing_context="fork",
    )
    with precaudit.trace(quiet=True):
        torch.ones(2, device="cuda").exp()
        assert list(loader) == [[1, 1]]


# ---- What a trace holds on to


@both_devices
def test_a_trace_keeps_no_tensor_alive(device):
    (model, tokens), made = transformer(device=device), []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not func.is_view:
                made.append((func, weakref.ref(result.untyped_storage())))
            return result

    def survivors(context):
        made.clear()
        with context, Noting():
            token_loss(model, tokens).backward()
            model.zero_grad()
            return [func for func, ref in made if ref() is not None]

    gc.disable()
    try:
        assert survivors(precaudit.trace(model, quiet=True)) == survivors(nullcontext())
    finally:
        gc.enable()


# ---- A device without fp64


@standin_only
def test_runs_without_fp64_get_no_verdict():
    with standin.without_fp64():
        runs = [traced(*transformer(gelu)) for gelu in ("none", "tanh")]
    assert all("no fp64" in reason for reason in reasons(runs[0]))
    assert "Relative error" not in str(runs[0]) and "why nothing was checked" in str(runs[0])
    assert precaudit.compare(*runs).verdict == "undetermined"


# ---- cuDNN's RNN


def test_weights_that_are_flattened_on_each_call_keep_their_shadows():
    def loss_fn(model, x):
        model.flatten_parameters()
        return lstm_loss(model, x)

    (model, x), (wide, wide_x) = lstm("cuda"), lstm("cpu")
    train(wide.double(), wide_x.double(), lstm_loss)
    with precaudit.trace(model, quiet=True) as run:
        train(model, x, loss_fn)
        assert max(map(gap, map(run.shadow, model.parameters()), wide.parameters())) < 1e-12
    assert not reasons(run)
    assert precaudit.compare(run, traced(*lstm("cuda"), lstm_loss, parts=2)).verdict in ROUNDING


# ---- Autograd's device threads


def test_a_second_backward_has_the_sites_it_has_on_the_cpu(in_processes):
    ((on_cpu, on_cuda),) = in_processes(penalised_sites_by_device)
    assert on_cuda == on_cpu


def penalised_sites_by_device():
    def sites(device):
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3))).to(device)
        x = torch.randn(4, 8).to(device).requires_grad_()
        with precaudit.trace(model, quiet=True) as run:
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            slope.square().sum().backward()
        # The order of a backward pass follows the nodes' numbers, which each thread counts by itself.
        return sorted(
            (op.site.module, op.site.line, op.site.op) for op in run.ops if op.site.op != "aten.add"
        )

    return [sites(device) for device in ("cuda", "cpu")][::-1]

"""The speed and memory targets, as ratios within one run. `make bench` runs them.

F is the floor for a shadowed step: the plain step plus the same step of `model.double()`.

A traced step is the best of five later steps of one trace, taking turns with its baselines. A compiled one is
the mean of eight, each on a new batch. Peak memory is the resident memory that the model and two steps add to
a new process.
"""

import cProfile
import pstats
import subprocess
import sys
import time
import tracemalloc
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from statistics import mean

import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

import precaudit
from benchmarks.workloads import WORKLOADS, Workload, language, vision

ROUNDS = 3


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def against(benchmark, work, *baselines, rounds=ROUNDS):
    """The best time of `work` and of each baseline. They take turns, so that a busy moment hits all alike."""
    times = [[] for _ in baselines]

    def setup():
        for found, baseline in zip(times, baselines, strict=True):
            found.append(timed(baseline))

    benchmark.pedantic(work, setup=setup, rounds=rounds, warmup_rounds=1)
    return benchmark.stats.stats.min, *map(min, times)


@pytest.mark.parametrize("name", WORKLOADS)
def test_steady_state(benchmark, figure, name):
    """The later steps of one trace. Its first step also creates the shadows and summarises the start."""
    workload, twin = WORKLOADS[name](), WORKLOADS[name]()
    baselines = [_disable_current_modes()(other.step) for other in (twin, twin.in_double())]
    workload.traced()  # so that the first step below loads no library
    with ExitStack() as stack:
        first = timed(lambda: stack.enter_context(precaudit.trace(workload.model, quiet=True)))
        first += timed(workload.step)
        traced, plain, double = against(benchmark, workload.step, *baselines, rounds=5)
    floor = plain + double
    beside = f"first step: {first / floor:.2f} F; F: {floor / plain:.1f} x plain"
    figure(f"time, {name} ({beside})", traced / floor, 1.5 if workload.optimizer else 1.4, "F")


@pytest.mark.parametrize("name", ["distilgpt2", "resnet-50"])
def test_one_step(benchmark, figure, name):
    """A whole trace, with its report."""
    workload = WORKLOADS[name]()
    traced, plain, double = against(benchmark, workload.traced, workload.step, workload.in_double().step)
    figure(f"a whole one-step trace, {name}", traced / (plain + double), 1.4, "F")


def small_llama(layers):
    torch.manual_seed(0)
    sizes = {"vocab_size": 200, "hidden_size": 96, "intermediate_size": 192, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=layers))


def test_python_calls(figure):
    """They bound a trace's speed on a GPU, and do not depend on the machine."""
    model, ids = small_llama(6), torch.randint(200, (4, 32))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    workload = Workload(model, {"input_ids": ids, "labels": ids, "use_cache": False}, optimizer)

    def traced():
        with precaudit.trace(model, quiet=True) as run:
            workload.step()
        return run

    def calls(work):
        work()
        with cProfile.Profile() as profile:
            work()
        return pstats.Stats(profile).total_calls

    plain = calls(workload.step)  # first, since it makes the optimizer's state
    added = calls(traced) - plain
    figure("Python calls for each result", added / len(traced().ops), 250, "calls")


def test_a_long_generation(figure, tmp_path):
    """Whatever is done with a trace should take less than making it."""
    model, prompt, runs = small_llama(4).eval(), torch.randint(200, (1, 8)), []

    def generate():
        with precaudit.trace(model, quiet=True) as run:
            model.generate(prompt, max_new_tokens=300, min_new_tokens=300, do_sample=False, pad_token_id=0)
        runs.append(run)

    generate()
    model.set_attn_implementation("eager")
    tracing, path = timed(generate), tmp_path / "run.precaudit"
    uses = {
        "saving": lambda: runs[1].save(path),
        "loading": lambda: precaudit.load(path),
        "`compare`": lambda: precaudit.compare(*runs),
        "the HTML report": lambda: runs[1].write_report(tmp_path / "run.html"),
    }
    for name, use in uses.items():
        what = f"{name}, {len(runs[1].ops):,} results of `generate` that took {tracing:.0f} s"
        figure(what, timed(use) / tracing, 1, "x tracing")


def test_sweep(benchmark, figure):
    """Beside the four traces that it is made of."""
    workload = vision()
    model, images = workload.model.eval(), workload.batch["pixel_values"]

    @torch.no_grad()
    def traces():
        for mode in ("fp32", "tf32", "fp16", "bf16"):
            with precaudit.precision(mode), precaudit.trace(model, quiet=True):
                model(images)

    swept, traced = against(benchmark, lambda: str(precaudit.sweep(model, images)), traces, rounds=2)
    figure(f"`sweep` of ResNet-50, which takes {swept:.0f} s", swept / traced, 1.5, "x its traces")


SCRIPT = """
import os, torch, transformers
torch.manual_seed(0)
kernel = os.environ.get("KERNEL", "sdpa")
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation=kernel)
ids, optimizer = torch.randint(50257, (2, 128)), torch.optim.AdamW(model.parameters(), 1e-6)
for _ in range(3):
    optimizer.zero_grad()
    model(ids, labels=ids).loss.backward()
    optimizer.step()
"""


def test_diff(figure, tmp_path):
    """Beside the two scripts, each run as it is and in fp64."""
    (tmp_path / "plain.py").write_text(SCRIPT)
    (tmp_path / "double.py").write_text(SCRIPT.replace("=kernel)", "=kernel).double()"))

    def python(*words):
        command = [sys.executable, *words]
        return timed(lambda: subprocess.run(command, cwd=tmp_path, check=True, capture_output=True))

    floor = 2 * (python("plain.py") + python("double.py"))
    took = python("-m", "precaudit", "diff", "plain.py", "KERNEL=eager plain.py")
    figure(f"`diff` of three AdamW steps of distilgpt2, which takes {took:.0f} s", took / floor, 1.5, "F")


def step_times(workload, steps):
    """Of one trace. Each step has a new batch, since what a region has settled may not hold for the next."""
    times = []
    torch.manual_seed(0)
    with precaudit.trace(workload.model, quiet=True) as run:
        for _ in range(steps):
            for tensor in workload.batch.values():
                tensor.normal_() if tensor.is_floating_point() else tensor.random_(1000)
            times.append(timed(workload.step))
    assert not run.unaudited
    return times


@pytest.mark.parametrize("name", ["distilgpt2", "resnet-50"])
def test_compiled(figure, name):
    eager = WORKLOADS[name]()
    compiled = replace(eager, model=torch.compile(eager.model))
    compiled.traced()  # this takes the compilation
    ours, theirs = step_times(compiled, 9), step_times(eager, 9)
    what = f"time with `torch.compile`, {name} (first step: {ours[0] / theirs[0]:.2f})"
    figure(what, mean(ours[1:]) / mean(theirs[1:]), 1.5, "x traced eager")


@pytest.mark.parametrize("name", ["distilgpt2, AdamW", "resnet-50, AdamW"])
def test_staying_on(benchmark, figure, name):
    workload = WORKLOADS[name]()

    def within(block):
        def step():
            with block():
                workload.step()

        return step

    guarded = within(lambda: precaudit.guard(workload.model, quiet=True))
    waiting = within(lambda: precaudit.trace(workload.model, quiet=True, start=1000))
    anomaly = within(torch.autograd.detect_anomaly)
    ours, plain, outside, theirs = against(benchmark, guarded, workload.step, waiting, anomaly, rounds=8)
    figure(
        f"time under `guard`, {name} (`detect_anomaly`: {theirs / plain:.2f})", ours / plain, 1.05, "x plain"
    )
    figure(f"time outside a window, {name}", outside / plain, 1.05, "x plain")


@cache
def peak_memory(name, how):
    command = [sys.executable, "-m", "benchmarks.peak_memory", name, how]
    return int(subprocess.run(command, check=True, capture_output=True).stdout)


@pytest.mark.parametrize("name", WORKLOADS)
@pytest.mark.parametrize(("how", "target"), [("default", 3.5), ("own_only", 1.2), ("guard", 1.05)])
def test_peak_memory(figure, name, how, target):
    what = "peak memory" if how == "default" else f"peak memory with `{how}`"
    figure(f"{what}, {name}", peak_memory(name, how) / peak_memory(name, "plain"), target, "x plain")


def test_tiny_ops(benchmark, figure):
    x, w, rounds = torch.randn(4, 8), torch.randn(8, 8), 500

    def ops():
        y = x
        for _ in range(rounds):
            y = ((y @ w).tanh() * 0.5 + x).softmax(-1)

    def traced():
        with precaudit.trace(quiet=True) as run:
            ops()
        str(run)

    with_trace, plain = against(benchmark, traced, ops, rounds=8)
    figure("cost of one op on tiny tensors", (with_trace - plain) / (5 * rounds) * 1e6, 150, "µs")


def test_compare_saved_steps(benchmark, figure, tmp_path):
    for kernel in ("eager", "sdpa"):
        torch.manual_seed(0)
        workload = language(attn_implementation=kernel, attn_pdrop=0.0).with_adamw()
        workload.traced().save(tmp_path / kernel)

    def compare():
        assert precaudit.compare(tmp_path / "eager", tmp_path / "sdpa").verdict == "reduction_order"

    compared, plain = against(benchmark, compare, workload.step)
    figure("`compare` of two saved steps, distilgpt2, AdamW", compared / plain, 1, "x plain")


def test_file_size(figure, tmp_path):
    language("openai-community/gpt2").with_adamw().traced().save(tmp_path / "step")
    figure("file of one step, GPT-2 (124M), AdamW", (tmp_path / "step").stat().st_size / 1e6, 25, "MB")


def small_training(steps=3, depth=4, rows=256):
    model = nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(128, 128), nn.GELU())))
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.randn(rows, 128)

    def run():
        with precaudit.trace(model, quiet=True) as traced:
            for _ in range(steps):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
        str(traced)

    return run


def python_peak(work):
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


@pytest.mark.parametrize("larger", [{"steps": 30}, {"depth": 40}, {"rows": 2560}], ids=str)
def test_ten_times_the_work(benchmark, figure, larger):
    """The target leaves a fifth for noise."""
    large, small = small_training(**larger), small_training()
    long, short = against(benchmark, large, small, rounds=3)
    figure(f"time at ten times the {next(iter(larger))}", long / short, 12, "x")
    figure(
        f"memory of the records at ten times the {next(iter(larger))}",
        python_peak(large) / python_peak(small),
        12,
        "x",
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("name", ["gpt2", "resnet-50"])
def test_cuda(benchmark, figure, name):
    workload = (
        language("openai-community/gpt2", (8, 1024), "cuda", attn_pdrop=0.0)
        if name == "gpt2"
        else vision(64, "cuda")
    )
    workload = replace(workload, bf16=True)
    traced, plain, double = against(benchmark, workload.traced, workload.step, workload.in_double().step)
    figure(f"time on CUDA under bf16 autocast, {name}", traced / (plain + double), 2, "F")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_long_attention(benchmark, figure):
    """The attention of a 1B Llama's 16 layers, at 16,384 tokens."""
    q, k, v = (torch.randn(1, heads, 16384, 64, dtype=torch.bfloat16, device="cuda") for heads in (32, 8, 8))

    def forward():
        with precaudit.trace(quiet=True) as run:
            for _ in range(16):
                torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        assert not run.unaudited

    figure("attention of a forward pass at 16,384 tokens", against(benchmark, forward)[0], 5, "s")

"""Scripts that know nothing of precaudit, and the processes that run them."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

SETUP = """
import atexit, os, signal, sys, threading, time, torch
import torch.distributed as dist, torch.multiprocessing as mp

class Net(torch.nn.Linear):
    pass

def train(steps, each_step=lambda step: None, ranks=False):
    model = Net(4, 1)
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if ranks else model
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(steps):
        wrapped(torch.ones(2, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        each_step(step)
    return model

def as_rank(rank, store, steps, each_step):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    train(steps, lambda step: each_step(rank, step), ranks=True)

def on_two_ranks(steps, each_step=lambda rank, step: None):
    store = os.path.abspath(f"store{time.time_ns()}")
    mp.start_processes(as_rank, (store, steps, each_step), 2, start_method="fork")

def kill(number):
    os.kill(os.getpid(), number)
"""
RUN = [sys.executable, "-m", "precaudit", "run", "-q"]


def script(body, name="train.py"):
    Path(name).write_text(SETUP + textwrap.dedent(body))
    return name


def finished(command, **environment):
    environment = os.environ | environment
    return subprocess.run(command, capture_output=True, text=True, timeout=200, env=environment)


def wait_until(holds, seconds=100):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.05)

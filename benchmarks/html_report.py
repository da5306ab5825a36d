"""How long the HTML report of 50,000 ops takes to write, open, sort and filter. Needs Chromium."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import precaudit

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from browser import chromium

UNTIL_DRAWN = "requestAnimationFrame(() => setTimeout(arguments[0]))"
SORT = "[...document.querySelectorAll('th button')].find((b) => b.textContent === 'module').click();"
FILTER = """const box = document.querySelector('.grid input');
box.value = 'linear1 backward'; box.dispatchEvent(new Event('input'));"""


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


torch.manual_seed(0)
model = nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 32) for _ in range(12)))
optimizer = torch.optim.AdamW(model.parameters())
with precaudit.trace(model, quiet=True) as run:
    while len(run.ops) < 50_000:
        model(torch.randn(8, 2, 16)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

with tempfile.TemporaryDirectory() as folder, chromium() as page:
    path = Path(folder, "report.html")
    writing = seconds(lambda: run.write_report(path))
    print(f"{len(run.ops):,} ops: {path.stat().st_size / 1e6:.1f} MB, written in {writing:.1f} s")
    actions = {
        "open": lambda: (page.get(path.as_uri()), page.execute_async_script(UNTIL_DRAWN)),
        "sort": lambda: page.execute_async_script(SORT + UNTIL_DRAWN),
        "filter": lambda: page.execute_async_script(FILTER + UNTIL_DRAWN),
    }
    for name, action in actions.items():
        times = [seconds(action) for _ in range(5)]
        print(f"{name}: median {statistics.median(times):.2f} s, slowest {max(times):.2f} s")

"""How the time and the memory of `compare` grow with the number of ranks: `python -m benchmarks.many_ranks`.

The ranks are real processes in DDP. Each measurement has a new interpreter, and is in CPU time.

The bug is another epsilon in one LayerNorm of the last rank, which every comparison must name. It fails if a
trace takes 1.25 times as long at 64 ranks as at 16, or if 64 ranks need the memory of more than 12 for each
side.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZES = (8, 16, 32, 64)
ROWS, STEPS, LAYERS, WIDTH = 128, 2, 4, 32
GROWTH, RANKS_OF_MEMORY = 1.25, 12
"""The targets: the time for each rank at most ranks, over that at 16, and the memory in ranks."""
CASES = {
    "one process against N ranks": ("one", "healthy", "reduction_order"),
    "the same, with a bug on the last rank": ("one", "bug", "different_math"),
    "N ranks against N with that bug": ("healthy", "bug", "different_math"),
}


def train(rank, size, path, *, bug):
    import torch
    import torch.nn.functional as F
    from torch import nn

    import precaudit

    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, 0.0, batch_first=True) for _ in range(LAYERS)]
    model = nn.Sequential(nn.Embedding(50, WIDTH), *layers, nn.Linear(WIDTH, 50))
    if bug and rank == size - 1:
        layers[2].norm1.eps = 1e-4
    tokens = torch.randint(50, (STEPS, ROWS, 9)).chunk(size, 1)[rank]
    batches = [(batch[:, :-1].clone(), batch[:, 1:].clone()) for batch in tokens]
    if size > 1:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    with precaudit.trace(model, quiet=True, timeout=900) as run:
        for x, y in batches:
            F.cross_entropy(model(x).flatten(0, 1), y.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
    run.save(path)


def on_rank(rank, size, folder):
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{folder}/store{size}", rank=rank, world_size=size)
    for name in ("healthy", "bug"):
        train(rank, size, folder / f"{name}{size}" / f"rank{rank}.precaudit", bug=name == "bug")
    dist.barrier()


def record(folder, sizes):
    """Forked ranks share the memory of their imports, so that 64 fit on one machine."""
    import torch
    import torch.multiprocessing as mp

    torch.set_num_threads(1)
    train(0, 1, folder / "one" / "rank0.precaudit", bug=False)
    for size in sizes:
        if not (folder / f"bug{size}").exists():
            mp.start_processes(on_rank, (size, folder), size, start_method="fork")


def peak():
    """In MB, on Linux."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(*paths):
    """Compare two jobs, or only load one."""
    import precaudit
    from precaudit.api.compare import records_of
    from precaudit.records import loading

    loading._schema()  # it is built once in a process
    before, began = peak(), time.process_time()
    found = precaudit.compare(*paths) if len(paths) == 2 else records_of(*paths)
    seconds, verdict = time.process_time() - began, getattr(found, "verdict", None)
    origin = found.origin and (found.origin.module, found.origin.rank) if verdict else None
    print(json.dumps({"seconds": seconds, "memory": peak() - before, "verdict": verdict, "origin": origin}))


def measured(*paths):
    command = [sys.executable, "-m", "benchmarks.many_ranks", "--measure", *map(str, paths)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def report(folder, sizes):
    """Returns the targets that are missed."""
    most, missed = sizes[-1], []
    unit = measured(folder / f"healthy{most}")["memory"] / most
    print(f"One loaded rank takes {unit:.1f} MB.\n")
    print(
        "| | ranks | CPU seconds | for each trace, ms | peak memory, MB | in ranks |\n" + "| --- " * 6 + "|"
    )
    for name, (a, b, verdict) in CASES.items():
        each = {}
        for size in sizes:
            found = measured(folder / (a if a == "one" else f"{a}{size}"), folder / f"{b}{size}")
            traces = size + (1 if a == "one" else size)
            each[size], in_ranks = found["seconds"] / traces, found["memory"] / unit
            figures = (
                f"{found['seconds']:.1f} | {1000 * each[size]:.0f} | {found['memory']:.0f} | {in_ranks:.1f}"
            )
            print(f"| {name * (size == sizes[0])} | {size} | {figures} |", flush=True)
            placed = b != "bug" or found["origin"] == ["3.norm1", size - 1]
            if found["verdict"] != verdict or not placed:
                missed.append(f"{name}, {size} ranks: {found['verdict']} at {found['origin']}")
        if each[most] > GROWTH * each.get(16, each[most]):
            missed.append(f"{name}: the time grows faster than the ranks")
        if in_ranks > RANKS_OF_MEMORY * (1 if a == "one" else 2):
            missed.append(f"{name}: the memory of {in_ranks:.1f} ranks")
    return missed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--sizes", type=int, nargs="+", default=SIZES, help="divisors of 128, in rising order"
    )
    parser.add_argument(
        "--keep", type=Path, help="a folder in which to keep the traces, and to find them again"
    )
    parser.add_argument("--measure", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return measure(*options.measure)
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute()
        record(folder, options.sizes)
        missed = report(folder, options.sizes)
    return "\n".join(f"missed: {target}" for target in missed) or None


if __name__ == "__main__":
    sys.exit(main())

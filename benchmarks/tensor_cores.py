"""Throughput of the tensor-core model, beside the `mmasim` package where that is installed.

python -m benchmarks.tensor_cores
"""

import time
from collections.abc import Callable

import torch
from torch import Tensor

import precaudit
from precaudit.emulate import tensor_cores

M, N, K = 256, 256, 512


def best_of_three(run: Callable[[], Tensor]) -> tuple[Tensor, float]:
    """The result, and millions of multiply-adds per second of CPU time."""
    seconds = []
    for _ in range(3):
        start = time.process_time()
        result = run()
        seconds.append(time.process_time() - start)
    return result, M * N * K / min(seconds) / 1e6


def mmasim_product(a: Tensor, b: Tensor, mode: str) -> Tensor:
    """`a @ b` from Hopper's largest instruction, which is mmasim's fastest."""
    from mmasim.nv_ptx.sim import WGMMA

    kind, depth = {"tf32": ("tf32", 8), "fp16": ("f16", 16), "bf16": ("bf16", 16)}[mode]
    instruction = WGMMA("Hopper", f"m64n{N}k{depth}.f32.{kind}.{kind}")
    tiles = []
    for rows in a.split(64):
        total = torch.zeros(64, N)
        for left, right in zip(rows.split(depth, 1), b.split(depth), strict=True):
            total = instruction(left, right, total)
        tiles.append(total)
    return torch.cat(tiles)


def row(mode: str) -> str:
    fmt, core = precaudit.FORMATS[mode], tensor_cores.GPUS["h100"]
    dtype = getattr(torch, fmt.dtype or "float32")
    a, b = (precaudit.round_to(torch.randn(shape), fmt).to(dtype) for shape in ((M, K), (K, N)))
    ours, plain = best_of_three(lambda: tensor_cores.matmul(a, b, fmt, core, tensor_cores.torch_kernel))
    fast, cells = plain, [mode, f"{plain:,.0f}", "not installed"]
    if tensor_cores.compiled_kernel():
        ours, fast = best_of_three(lambda: tensor_cores.matmul(a, b, fmt, core))
        cells[2] = f"{fast:,.0f}"
    try:
        theirs, peer = best_of_three(lambda: mmasim_product(a, b, mode))
    except ImportError:
        cells += ["not installed", "", ""]
    else:
        cells += [f"{peer:,.0f}", f"{fast / peer:.0f}x", "yes" if torch.equal(ours, theirs) else "NO"]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print(f"Millions of multiply-adds a second, {M}x{K} by {K}x{N}, one thread\n")
    print("| mode | torch kernel | numba kernel | mmasim | fastest against mmasim | same bits |")
    print("| --- " * 6 + "|")
    for mode in ("tf32", "fp16", "bf16"):
        print(row(mode), flush=True)

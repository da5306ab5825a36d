"""The accuracy report: four ops by mode as the reduction grows, with the measured error beside its bounds.

    python -m benchmarks.accuracy

prints the tables, draws docs/images/accuracy.png, and fails if a worst-case bound is broken. Each cell is the
measured error, the probable bound and the worst-case bound. A dagger marks an error beyond the probable one.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from matplotlib.figure import Figure

from precaudit import audit
from precaudit.api.sweep import Row, Sweep

COLORS = {"fp32": "#0072B2", "tf32": "#009E73", "fp16": "#E69F00", "bf16": "#CC79A7"}
WITHOUT_TF32 = ("fp32", "fp16", "bf16")


@dataclass(frozen=True)
class Study:
    title: str
    setup: str
    axis: str
    sizes: tuple[int, ...]
    run: Callable[[int], Sweep]
    contrast: str
    """An order whose fp32 error is shown beside the modes."""


def matmul(depth: int, draw: Callable[..., torch.Tensor], gpu: str | None = None) -> Sweep:
    return audit.matmul(draw(16, depth), draw(depth, 16), gpu=gpu)


def sync_batch_norm(ranks: int, mean: int) -> Sweep:
    return audit.sync_batch_norm(list(torch.randn(ranks, 4, 8, 16) + mean), modes=WITHOUT_TF32)


DEPTHS = (16, 64, 256, 1024, 4096, 16384, 65536)
RANKS = (2, 8, 32, 128, 512, 1024)
MEANS = (0, 1, 10, 100, 1000, 10000)

STUDIES = (
    Study(
        "matmul",
        "16xK by Kx16, standard normal.",
        "K",
        DEPTHS,
        lambda depth: matmul(depth, torch.randn),
        "sequential",
    ),
    Study(
        "matmul on H100 tensor cores, positive data",
        '16xK by Kx16, uniform on [0, 1), `gpu="h100"`. The fp32 column is the CPU\'s own kernel.',
        "K",
        DEPTHS,
        lambda depth: matmul(depth, torch.rand, "h100"),
        "sequential",
    ),
    Study(
        "all_reduce",
        "1,024 standard normal elements on each rank, summed by a ring from rank 0.",
        "ranks",
        RANKS,
        lambda ranks: audit.all_reduce(list(torch.randn(ranks, 1024)), modes=WITHOUT_TF32),
        "tree",
    ),
    Study(
        "batch_norm",
        "64x8x64, normal with standard deviation 1.",
        "mean",
        MEANS,
        lambda mean: audit.batch_norm(torch.randn(64, 8, 64) + mean, modes=WITHOUT_TF32),
        "one-pass",
    ),
    Study(
        "sync_batch_norm by mean",
        "8 ranks of 4x8x16, normal with standard deviation 1.",
        "mean",
        MEANS,
        lambda mean: sync_batch_norm(8, mean),
        "one-pass",
    ),
    Study(
        "sync_batch_norm by ranks",
        "4x8x16 on each rank, normal with mean 10 and standard deviation 1.",
        "ranks",
        RANKS,
        lambda ranks: sync_batch_norm(ranks, 10),
        "one-pass",
    ),
)


def cell(row: Row) -> str:
    if row.bound is None:
        return "overflow"
    mark = " †" if row.bound.probable > 1 else ""
    return f"**{row.error.rel:.1e}** / {row.probable_rel:.1e} / {row.worst_case_rel:.1e}{mark}"


def table(study: Study, sweeps: list[Sweep]) -> str:
    headers = [study.axis, *sweeps[0], f"fp32, {study.contrast}"]
    lines = [headers, ["---"] * len(headers)]
    for size, sweep in zip(study.sizes, sweeps, strict=True):
        contrast = sweep["fp32"].order_errors[study.contrast]
        lines.append([f"{size:,}", *map(cell, sweep.values()), f"{contrast:.1e}"])
    return f"### {study.title}\n\n{study.setup}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in lines)


def plot(results: dict[Study, list[Sweep]], path: Path) -> None:
    figure = Figure(figsize=(13, 7.5), layout="constrained")
    panels = figure.subplots(2, 3, sharey=True).flat
    for axes, (study, sweeps) in zip(panels, results.items(), strict=True):
        x = range(len(sweeps)) if 0 in study.sizes else study.sizes
        for mode in sweeps[0]:
            rows, color = [sweep[mode] for sweep in sweeps], COLORS[mode]
            axes.plot(x, [row.error.rel for row in rows], "o-", color=color, label=mode, markersize=4)
            axes.plot(x, [row.probable_rel for row in rows], "--", color=color, linewidth=1)
            axes.plot(x, [row.worst_case_rel for row in rows], ":", color=color, linewidth=1)
        contrast = [sweep["fp32"].order_errors[study.contrast] for sweep in sweeps]
        axes.plot(x, contrast, "x-", color="0.3", linewidth=1, label=f"fp32, {study.contrast}")
        axes.set(title=study.title, xlabel=study.axis, yscale="log", ylim=(1e-8, 1e2))
        axes.set_xscale("linear" if 0 in study.sizes else "log")
        axes.set_xticks(x, map(str, study.sizes))
        axes.minorticks_off()
        axes.grid(alpha=0.25)
        axes.legend(fontsize=8, loc="upper left", ncols=2)
    figure.supylabel("relative L2 error against fp64")
    figure.suptitle("Measured error (solid), probable bound (dashed) and worst-case bound (dotted)")
    figure.savefig(path, dpi=90)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    in_the_manual = Path(__file__).parents[1] / "docs" / "images" / "accuracy.png"
    parser.add_argument("--plot", type=Path, default=in_the_manual, help="where to draw")
    path = parser.parse_args().plot
    torch.set_num_threads(1)
    results = {}
    for study in STUDIES:
        print(study.title, file=sys.stderr)
        torch.manual_seed(0)
        results[study] = [study.run(size) for size in study.sizes]
    print(*(table(study, sweeps) for study, sweeps in results.items()), sep="\n")
    plot(results, path)
    rows = [(sweep.title, row) for sweeps in results.values() for sweep in sweeps for row in sweep.values()]
    broken = [f"{title}, {row.mode}: {row.failure}" for title, row in rows if row.failure]
    print(
        *broken,
        f"{len(rows) - len(broken)} of {len(rows)} results are within their worst-case bounds",
        sep="\n",
    )
    return bool(broken)


if __name__ == "__main__":
    sys.exit(main())

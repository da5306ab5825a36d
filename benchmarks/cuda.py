"""What one traced AdamW step costs on CUDA: `python -m benchmarks.cuda`.

On a GPU it prints time and memory. Without one it counts on the stand-in device of the tests.
"""

import gc
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

import precaudit
from benchmarks.cuda_models import COUNTED, TIMED, Training

sys.path.append(str(Path(__file__).parents[1] / "tests" / "cuda"))
import standin

ROUNDS = 3
COUNTS = ("results", "kernels for each", "without Triton", "copies to the host", "host waits")
RATIOS = (
    "plain step, ms",
    "traced, times plain",
    "traced, in F",
    "own_only, times plain",
    "guard, times plain",
    "peak memory, times plain",
)


class Incomplete(Exception):
    """A trace skipped some work, which would make it look cheap."""


def traced(training: Training, **options: bool) -> int:
    """Returns the number of results."""
    with precaudit.trace(training.model, quiet=True, **options) as run:
        training.step()
    if run.unaudited:
        raise Incomplete(f"{run.unaudited[0].site.op} was not audited: {run.unaudited[0].reason}")
    return len(run.ops)


def counts(training: Training) -> list[str]:
    traced(training)  # makes the optimizer's state, and the tables of sketch weights
    with standin.log() as plain:
        training.step()
    with standin.log() as in_torch:
        traced(training)
    with standin.scans_as_single_kernels(), standin.log() as log:
        results = traced(training)
    added = ((len(each.of("kernel")) - len(plain.of("kernel"))) / results for each in (log, in_torch))
    copies, waits = (len(log.of(kind)) - len(plain.of(kind)) for kind in ("transfer", "sync"))
    return [f"{results:,}", *(f"{kernels:.1f}" for kernels in added), str(copies), str(waits)]


def measured(step: Callable[[], object]) -> tuple[float, int]:
    """The best time after a warm-up, and the peak of the device's allocated memory."""
    step()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    times = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times), torch.cuda.max_memory_allocated()


def ratios(training: Training) -> list[str]:
    plain, plain_peak = measured(training.step)
    tracing, peak = measured(lambda: traced(training))
    own_only = measured(lambda: traced(training, own_only=True))[0]
    with precaudit.guard(training.model, quiet=True):
        guarded = measured(training.step)[0]
    double = measured(training.in_double().step)[0]
    figures = 1000 * plain, tracing / plain, tracing / (plain + double), own_only / plain, guarded / plain
    return [f"{figure:.2f}" for figure in (*figures, peak / plain_peak)]


def table(
    workloads: dict[str, Callable[[], Training]],
    header: tuple[str, ...],
    measure: Callable[[Training], list[str]],
) -> bool:
    """Print Markdown, a row at a time. False if a trace was incomplete."""
    widths = max(map(len, workloads)), *map(len, header)

    def show(*cells: str) -> None:
        padded = (cell.ljust(width) for cell, width in zip(cells, widths, strict=False))
        print(f"| {' | '.join(padded)} |", flush=True)

    complete = True
    show("", *header)
    show(*("-" * width for width in widths))
    for name, make in workloads.items():
        torch.manual_seed(0)
        try:
            cells = measure(make())
        except torch.OutOfMemoryError:
            cells = ["out of memory"]
        except Incomplete as error:
            cells, complete = [str(error)], False
        show(name, *cells)
        gc.collect()
    return complete


def main() -> bool:
    try:
        standing_in = standin.install()
    except OSError as error:
        sys.exit(f"No GPU, and the stand-in could not be built: {error}")
    if standing_in:
        print(f"No GPU: dispatched ops on the stand-in device, torch {torch.__version__}\n")
        return table(COUNTED, COUNTS, counts)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    return table(TIMED, RATIOS, ratios)


if __name__ == "__main__":
    sys.exit(not main())

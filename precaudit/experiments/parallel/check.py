"""`check_parallel`: train the same steps in one process and in parallel, and compare."""

import copy
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from precaudit.api.compare import Comparison
from precaudit.api.trace import Trace
from precaudit.capture.observe.models import is_wrapper
from precaudit.capture.reference.originals import Originals
from precaudit.emulate.precision import precision
from precaudit.errors import UsageError
from precaudit.experiments import reruns
from precaudit.experiments.parallel import batches, ranks
from precaudit.experiments.parallel.settings import Settings
from precaudit.experiments.parallel.training import InBfloat16, RankJob, Training, data_parallel, device_of
from precaudit.experiments.running import (
    LossFn,
    MakeOptimizer,
    check_model,
    check_training,
    left_alone,
    plain_sgd,
)
from precaudit.report import terminal

_STRATEGIES = {
    "ddp": "DDP",
    "fsdp": "FSDP",
    "data_parallel": "DataParallel",
    "accumulate": "gradient accumulation",
}
_HELD_TO_BF16 = (
    "The replicas were held to bf16 here. In your own code, DataParallel runs them in fp16 under any "
    "autocast that is outside it; put torch.autocast inside the model's forward."
)


def check_parallel(
    model: nn.Module,
    batch: Any,
    loss_fn: LossFn,
    *,
    world_size: int = 2,
    strategy: str = "ddp",
    sync_batchnorm: bool = False,
    optimizer: MakeOptimizer | None = None,
    steps: int = 1,
    mode: str | None = None,
    timeout: float = 300,
) -> Comparison:
    """Compare training on the whole batch (run a) with training on `world_size` shards of it (run b).

    `strategy` is "ddp", "fsdp", "data_parallel" or "accumulate"; the first two start real ranks, which get
    `timeout` seconds. `optimizer` maps parameters to an optimizer. Without one, a single step compares the
    gradients, and several use plain SGD. `mode` is the precision mode of both runs. `model` is left as it is.

    Is it safe to split this model's batch? No: BatchNorm would take its statistics from each part alone.

    Whatever in `batch` is as long as its first tensor is divided into consecutive rows. Ranks use NCCL if the
    model is on CUDA and each has a GPU, and otherwise Gloo over loopback. They get this process's random
    state, default dtype and backend flags. One that raises, dies or hangs gives a `RankError`, at most 15
    seconds after the timeout. "fsdp" shards the model as one unit; to check your own wrapping, trace your own
    job.

    "data_parallel" is torch's class if there are enough GPUs, and otherwise its arithmetic on one device.
    Under an outer bf16 autocast that class runs its replicas in fp16, but `mode="bf16"` holds them to bf16.
    To see what your own code does, put your `torch.autocast` in `loss_fn`.

    >>> import torch, precaudit
    >>> _ = torch.manual_seed(0)
    >>> model = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.BatchNorm1d(4))
    >>> batch = torch.randn(16, 8), torch.randint(4, (16,))
    >>> def loss_fn(model, batch):
    ...     return torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
    >>> diff = precaudit.check_parallel(model, batch, loss_fn, strategy="accumulate")
    >>> print(diff.verdict, diff.cause, "in module", diff.origin.module)
    different_math per_shard_batch_statistics in module 1
    """
    _check(model, batch, loss_fn, world_size, strategy, sync_batchnorm, optimizer, steps)
    if mode is not None:
        with precision(mode):  # an unknown mode is refused before any rank starts
            pass
    training = Training(loss_fn, optimizer or (plain_sgd if steps > 1 else None), steps, mode, {})
    notes: list[str] = []
    with ExitStack() as stack:
        group, device, unused = None, device_of(model), False
        if strategy in ("ddp", "fsdp"):
            on_gpus = device.type == "cuda" and torch.cuda.device_count() >= world_size
            backend = "nccl" if on_gpus and dist.is_nccl_available() else "gloo"
            group = stack.enter_context(ranks.started(world_size, backend, timeout))

        def attempt(index: int, plan: reruns.Plan) -> reruns.Traced:
            nonlocal unused
            planned, twin = replace(training, switches=plan.switches), _copied(model)
            side: Trace | list[Trace]
            if index == 0:
                side, unused = _alone(planned, twin, [batch])
            elif group is not None:
                settings = Settings.current(device)
                side = group.run(RankJob(planned, twin, batch, strategy, sync_batchnorm, settings, unused))
            elif strategy == "accumulate":
                side = _alone(planned, twin, batches.divide(batch, world_size))[0]
            else:
                wrapped = data_parallel(twin, world_size, mode)
                notes[:] = [_HELD_TO_BF16] if isinstance(wrapped, InBfloat16) else []
                side = _alone(planned, wrapped, [batch])[0]
            return reruns.Traced(side, Originals())  # both runs start from the same values

        comparison = reruns.settle(attempt, terminal.say)
    runs = f"Run a is one process; run b is {_STRATEGIES[strategy]} over {world_size} parts of the batch."
    return replace(comparison, evidence=(runs, *notes, *comparison.evidence))


def _copied(model: nn.Module) -> nn.Module:
    try:
        twin = copy.deepcopy(model)
    except Exception as error:
        raise UsageError(
            f"check_parallel trains copies of the model, and it cannot be copied: {error}"
        ) from error
    twin.zero_grad()
    return twin


def _alone(training: Training, model: nn.Module, parts: list[Any]) -> tuple[Trace, bool]:
    """A run in this process, and whether it left some parameter without a gradient."""
    with left_alone(model, training), torch.enable_grad():
        run = training.run(model, parts)
        return run, any(p.requires_grad and p.grad is None for p in model.parameters())


def _check(
    model: nn.Module,
    batch: Any,
    loss_fn: Any,
    world_size: int,
    strategy: str,
    sync_batchnorm: bool,
    optimizer: Any,
    steps: int,
) -> None:
    check_model(model, loss_fn)
    if loss_fn is None:
        raise UsageError(
            "check_parallel needs loss_fn(model, batch), which returns the scalar to differentiate"
        )
    if is_wrapper(model):
        raise UsageError(
            f"pass the model itself, not its {type(model).__name__}; check_parallel does the wrapping"
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError("the model has no parameter that requires a gradient")
    if strategy not in _STRATEGIES:
        raise UsageError(f"unknown strategy {strategy!r}; choose from {', '.join(_STRATEGIES)}")
    if not isinstance(world_size, int) or world_size < 1:
        raise UsageError(f"world_size must be a positive integer, not {world_size!r}")
    check_training(optimizer, steps)
    if (rows := batches.rows_of(batch)) < world_size:
        raise UsageError(f"the batch has {rows} rows, too few for a world_size of {world_size}")
    if sync_batchnorm and strategy not in ("ddp", "fsdp"):
        raise UsageError(
            f"sync_batchnorm needs real ranks, so the strategy 'ddp' or 'fsdp', not {strategy!r}"
        )

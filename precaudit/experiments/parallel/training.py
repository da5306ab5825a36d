"""The traced training loop that every strategy runs, and each strategy's wrapper."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from precaudit.api.trace import Trace, Tracing, watch
from precaudit.emulate.modes import get_mode
from precaudit.emulate.precision import precision
from precaudit.emulate.sync_batch_norm import SyncBatchNorm
from precaudit.experiments.parallel import batches, ranks
from precaudit.experiments.parallel.settings import Settings
from precaudit.experiments.running import LossFn, MakeOptimizer, fresh_copy, run_model


@dataclass(frozen=True)
class Training:
    loss_fn: LossFn
    optimizer: MakeOptimizer | None
    steps: int
    mode: str | None
    switches: dict[str, bool]
    """Options of the trace, which a rerun changes."""

    def run(self, model: nn.Module, parts: Sequence[Any]) -> Trace:
        """Trace the steps, accumulating the gradient of the mean loss over `parts`."""
        optimizer = self.optimizer(model.parameters()) if self.optimizer else None
        steps = [fresh_copy(list(parts)) for _ in range(self.steps)]
        options = {"own_only": False, "detailed_steps": self.steps, **self.switches}
        with Tracing(model, True, options) as run:
            for copies in steps:
                model.zero_grad()
                for part in copies:
                    with precision(self.mode) if self.mode else nullcontext():
                        loss = watch("loss", run_model(model, part, self._loss))
                        (loss / len(parts) if len(parts) > 1 else loss).backward()
                if optimizer:
                    optimizer.step()
        return run

    def _loss(self, model: nn.Module, batch: Any) -> Tensor:
        loss = self.loss_fn(model, batch)
        # A model that computes its own loss returns one for each replica, and its users take the mean.
        replicated = isinstance(model, nn.DataParallel) and isinstance(loss, Tensor) and loss.dim() == 1
        return loss.mean() if replicated and len(loss) <= len(model.device_ids) else loss  # type: ignore[arg-type]


class _Transparent(nn.Module):
    """Lets `loss_fn` read `model.config` and the like through a wrapper."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "module" or name.startswith("_"):
                raise
            return getattr(self.module, name)


class _DDP(nn.parallel.DistributedDataParallel, _Transparent):
    pass


class _DataParallel(nn.DataParallel, _Transparent):
    pass


class InBfloat16(_DataParallel):
    """Torch passes on to the replicas' threads that autocast is on, but not its dtype, so they get fp16."""

    def parallel_apply(self, replicas: Sequence[Any], inputs: Sequence[Any], kwargs: Any) -> list[Any]:
        dtype, enabled = torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda")

        def call(replica: nn.Module, /, *args: Any, **keywords: Any) -> Any:
            with torch.autocast("cuda", dtype, enabled):
                return replica(*args, **keywords)

        calls: list[Any] = [partial(call, replica) for replica in replicas]
        return super().parallel_apply(calls, inputs, kwargs)


class _Replicas(nn.DataParallel, _Transparent):
    """`DataParallel` on one device: the outputs are gathered, and only the first replica's buffers last."""

    def __init__(self, module: nn.Module, count: int) -> None:
        nn.Module.__init__(self)
        self.module, self.device_ids = module, [0] * count

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        first, *others = batches.divide((args, kwargs), len(self.device_ids))
        buffers = [{name: buffer.clone() for name, buffer in self.module.named_buffers()} for _ in others]
        outputs = [self.module(*first[0], **first[1])]
        outputs += [
            torch.func.functional_call(self.module, own, *part)
            for own, part in zip(buffers, others, strict=True)
        ]
        return batches.gather(outputs)


def data_parallel(model: nn.Module, count: int, mode: str | None) -> nn.Module:
    device = device_of(model)
    if device.type == "cuda" and torch.cuda.device_count() >= count:
        others = [index for index in range(torch.cuda.device_count()) if index != device.index]
        kind = InBfloat16 if mode is not None and get_mode(mode).dtype is torch.bfloat16 else _DataParallel
        return kind(model, [device.index, *others][:count])
    return _Replicas(model, count)


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


@dataclass(frozen=True)
class RankJob:
    """What each rank of a `ddp` or `fsdp` check does."""

    training: Training
    model: nn.Module
    batch: Any
    strategy: str
    sync_batchnorm: bool
    settings: Settings
    unused_parameters: bool

    def __call__(self) -> Trace:
        self.settings.apply()
        model, batch = self.model, batches.divide(self.batch, dist.get_world_size())[dist.get_rank()]
        device = device_of(model)
        if device.type == "cuda":
            device = ranks.own_gpu(device)
            torch.cuda.set_device(device)
            model, batch = model.to(device), batches.moved(batch, device)
        elif any(isinstance(module, nn.SyncBatchNorm) for module in model.modules()):
            model = _only_synchronised(model)
        if self.sync_batchnorm:
            kind = nn.SyncBatchNorm if device.type == "cuda" else SyncBatchNorm
            model = kind.convert_sync_batchnorm(model)
        if self.strategy == "ddp":
            model = _DDP(model, find_unused_parameters=self.unused_parameters)
        else:
            from torch.distributed.fsdp import fully_shard

            fully_shard(model, mesh=dist.init_device_mesh(device.type, (dist.get_world_size(),)))
        self.settings.seed(device)
        return self.training.run(model, [batch])


def _only_synchronised(module: nn.Module) -> nn.Module:
    """Swap torch's SyncBatchNorm, which refuses the CPU, for ours; other BatchNorm layers stay."""
    if isinstance(module, nn.SyncBatchNorm):
        return SyncBatchNorm.convert_sync_batchnorm(module)
    for name, child in module.named_children():
        module.add_module(name, _only_synchronised(child))
    return module

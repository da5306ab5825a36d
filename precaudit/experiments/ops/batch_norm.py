"""Training-mode BatchNorm, on one batch or across the shards of several ranks."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from precaudit.emulate import batch_statistics
from precaudit.emulate.modes import Mode
from precaudit.errors import UsageError
from precaudit.experiments.ops.problem import Exact, Orders, Problem, checked, read_as, shape_of
from precaudit.numerics.formats import FP32, FP64, Format
from precaudit.rules import norm_scales
from precaudit.rules.batch_norm import other_dims, per_channel

_MERGED = "merged per-rank statistics"
_CORNER_ELEMENTS = 1 << 20


class BatchNorm(Problem):
    """In a 16-bit mode the input is 16-bit, as a layer under autocast hands it over; the rest is fp32."""

    unsound = ("one-pass",)

    def __init__(self, shards: list[Tensor], weight: Any, bias: Any, eps: float, synced: bool) -> None:
        first, name = shards[0], "shards[0]" if synced else "x"
        if first.dim() < 2:
            raise UsageError(f"{name} has shape {tuple(first.shape)}; it must be (batch, channels, ...)")
        for rank, shard in enumerate(shards):
            if shard.shape[1:] != first.shape[1:]:
                raise UsageError(
                    f"shards[{rank}] has shape {tuple(shard.shape)} but shards[0] has {tuple(first.shape)}; "
                    "only the first dimension may differ"
                )
        if isinstance(eps, bool) or not isinstance(eps, int | float) or not 0 < eps < math.inf:
            raise UsageError(f"eps must be a positive number, not {eps!r}")
        self.shards, self.device = [shard.cpu() for shard in shards], first.device
        self.x, self.eps, self.synced = torch.cat(self.shards), eps, synced
        channels = first.shape[1]
        self.count = self.x.numel() // max(1, channels)
        if self.count < 2:
            raise UsageError(f"BatchNorm needs at least 2 values in each channel, and got {self.count}")
        self.weight, self.bias = _vector("weight", weight, channels, 1), _vector("bias", bias, channels, 0)
        ranks = f" over {len(shards)} rank{'s' * (len(shards) > 1)}"
        self.title = (
            f"sync_batch_norm of {shape_of(self.x)}{ranks}" if synced else f"batch_norm of {shape_of(first)}"
        )

    def exact(self, operands: Format) -> Exact:
        x, affine = read_as(self.x, operands), FP64 if operands is FP64 else FP32
        weight, bias = (per_channel(read_as(vector, affine), x) for vector in (self.weight, self.bias))
        # Measured from one of its own elements, a channel loses nothing to a large mean, even in fp64.
        origin = per_channel(x.movedim(1, 0).flatten(1)[:, 0], x)
        variance, mean = torch.var_mean(x - origin, other_dims(x), correction=0, keepdim=True)
        inverse = (variance + self.eps).rsqrt()
        scale = norm_scales.forward(x, origin + mean, inverse, weight, bias, self.count)
        assert scale.magnitude is not None
        return Exact((x - origin - mean) * inverse * weight + bias, scale.magnitude, scale.terms)

    def run(self, mode: Mode) -> Tensor:
        if self.synced:
            return self.orders(mode)[_MERGED]()
        x, weight, bias = (t.to(self.device, torch.float32) for t in (self.x, self.weight, self.bias))
        return torch.nn.functional.batch_norm(x.to(mode.dtype), None, None, weight, bias, True, eps=self.eps)

    def emulated(self, mode: Mode) -> str | None:
        return "SyncBatchNorm's merge of per-rank statistics" if self.synced else None

    def orders(self, mode: Mode) -> Orders:
        def run(way: batch_statistics.Statistics) -> Tensor:
            shards = [read_as(shard, self.reads_as(mode)).to(mode.dtype) for shard in self.shards]
            return batch_statistics.normalize(shards, self.weight.float(), self.bias.float(), self.eps, way)

        ways = {"one-pass": batch_statistics.one_pass, "two-pass": batch_statistics.two_pass}
        if self.synced:
            ways[_MERGED] = batch_statistics.merged
        return {name: partial(run, way) for name, way in ways.items()}

    def corner(self) -> tuple[Problem, Callable[[Tensor], Tensor]]:
        n = max(1, _CORNER_ELEMENTS // self.count)
        shards = [shard[:, :n] for shard in self.shards]
        return BatchNorm(shards, self.weight[:n], self.bias[:n], self.eps, self.synced), lambda out: out[
            :, :n
        ]


def _vector(name: str, value: Any, channels: int, default: float) -> Tensor:
    if value is None:
        return torch.full((channels,), default, dtype=torch.float32, device="cpu")
    vector = checked(name, value).cpu()
    if vector.shape != (channels,):
        raise UsageError(f"{name} has shape {tuple(vector.shape)} but the input has {channels} channels")
    return vector

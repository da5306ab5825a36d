"""Ways to get BatchNorm's mean and inverse standard deviation from per-rank shards, all in fp32."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from precaudit.emulate.orders import pairwise, sequential

Statistics = Callable[[Sequence[Tensor], float], tuple[Tensor, Tensor]]
"""(shards as [values, channels], eps) -> (mean, 1 / sqrt(variance + eps)), by channel."""


def _mean(shards: Sequence[Tensor]) -> Tensor:
    return sequential(torch.stack([pairwise(x) for x in shards])) / sum(map(len, shards))


def one_pass(shards: Sequence[Tensor], eps: float) -> tuple[Tensor, Tensor]:
    """E[x^2] - E[x]^2, which cancels when the mean is large against the spread."""
    mean = _mean(shards)
    variance = (_mean([x * x for x in shards]) - mean * mean).clamp(min=0)
    return mean, 1 / (variance + eps).sqrt()


def two_pass(shards: Sequence[Tensor], eps: float) -> tuple[Tensor, Tensor]:
    """The mean first, then the squares of the distances from it."""
    mean = _mean(shards)
    return mean, 1 / (_mean([(x - mean).square() for x in shards]) + eps).sqrt()


def merged(shards: Sequence[Tensor], eps: float) -> tuple[Tensor, Tensor]:
    """As `SyncBatchNorm`: each rank sends its mean and inverse deviation, and they are merged in turn."""
    seen, mean, squares = 0, shards[0].new_zeros(shards[0].shape[1]), shards[0].new_zeros(())
    for x in shards:
        # CUDA's running update is not reproduced: each rank's own statistics are correctly rounded.
        variance, center = torch.var_mean(x.double(), 0, correction=0)
        center, sent = center.float(), (variance + eps).rsqrt().float()
        count, total = len(x), seen + len(x)
        squares = squares + ((1 / sent).square() - eps) * count
        squares = squares + (mean - center).square() * (seen * count / total)
        seen, mean = total, mean * (seen / total) + center * (count / total)
    return mean, 1 / (squares / seen + eps).sqrt()


def normalize(
    shards: Sequence[Tensor], weight: Tensor, bias: Tensor, eps: float, statistics: Statistics
) -> Tensor:
    """Training-mode BatchNorm of the shards as one batch, in their dtype. Empty shards take no part."""
    rows = [x.float().movedim(1, -1).flatten(0, -2) for x in shards if x.numel()]
    mean, inverse = statistics(rows, eps)
    x = torch.cat(list(shards)).movedim(1, -1)
    return (weight * (x.float() - mean) * inverse + bias).to(x.dtype).movedim(-1, 1).contiguous()

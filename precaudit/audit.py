"""Instrumented ops. Each runs in several precision modes beside an fp64 reference and returns a `Sweep`.

`observed=` is a result that was computed elsewhere. It becomes the row "observed", which says what format
explains it and which orders, if any, reproduce its bits.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from precaudit.api.sweep import Sweep
from precaudit.emulate.modes import MODES
from precaudit.emulate.tensor_cores import get_gpu
from precaudit.errors import UsageError
from precaudit.experiments.ops.all_reduce import AllReduce
from precaudit.experiments.ops.auditing import audit
from precaudit.experiments.ops.batch_norm import BatchNorm
from precaudit.experiments.ops.matmul import Matmul
from precaudit.experiments.ops.problem import checked, checked_list

__all__ = ["all_reduce", "batch_norm", "matmul", "sync_batch_norm"]

_ALL = tuple(MODES)


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    modes: Iterable[str] = _ALL,
    observed: Tensor | None = None,
    gpu: str | None = None,
) -> Sweep:
    """Audit `a @ b`. `gpu` is as in `precision`.

    The orders are sequential, pairwise and split-K sums, and those of tensor cores.
    """
    return audit(Matmul(a, b, get_gpu(gpu)), modes, observed)


def batch_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    modes: Iterable[str] = _ALL,
    observed: Tensor | None = None,
) -> Sweep:
    """Audit training-mode BatchNorm of `x`, shaped (batch, channels, ...).

    The orders are one-pass and two-pass statistics.
    """
    return audit(BatchNorm([checked("x", x)], weight, bias, eps, synced=False), modes, observed)


def sync_batch_norm(
    shards: Sequence[Tensor],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    modes: Iterable[str] = _ALL,
    observed: Tensor | Sequence[Tensor] | None = None,
) -> Sweep:
    """Audit `SyncBatchNorm` of one shard per rank. Shards may be uneven or empty.

    Outputs are the ranks' outputs concatenated; `observed` is that, or a list of them. The orders are
    one-pass, two-pass and merged per-rank statistics.
    """
    problem = BatchNorm(checked_list("shards", shards), weight, bias, eps, synced=True)
    if isinstance(observed, Sequence):
        outputs = [checked(f"observed[{rank}]", out, finite=False).cpu() for rank, out in enumerate(observed)]
        found, wanted = ([tuple(x.shape) for x in tensors] for tensors in (outputs, shards))
        if found != wanted:
            raise UsageError(f"observed has shapes {found} but the shards have {wanted}")
        observed = torch.cat(outputs)
    return audit(problem, modes, observed)


def all_reduce(
    parts: Sequence[Tensor], *, modes: Iterable[str] = _ALL, observed: Tensor | None = None
) -> Sweep:
    """Audit the sum of one tensor per rank. The orders are a ring from each rank, and a tree."""
    return audit(AllReduce(checked_list("parts", parts)), modes, observed)

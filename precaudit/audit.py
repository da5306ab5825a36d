"""Instrumented ops. Each runs in several precision modes beside an fp64 reference and returns a `Sweep`.

`observed=` is a result that was computed elsewhere. It becomes the row "observed", which says what format
explains it and which orders, if any, reproduce its bits.

Each element is held to `|result - f(x~)| <= g S + u_out |f(x~)| + underflow`, where `f` is the exact op, `x~`
its operands as the kernel read them, and `S` the sum of the terms' absolute values. For `n` roundings, `g` is
`n u` in the worst case, and `sqrt(n) u` in the probable bound, which holds while the roundings share no sign.
The cost of rounding the operands is computed, not bounded. Since the bounds are generous for long sums, an
observed result is also flagged if it is 8 times further off than the worst sound order.

A match of bits shows that an order can give them, not that it ran. Within fp16's range, fp16 and TF32
operands are the same numbers, so an fp32 result is called TF32 unless an fp16 order reproduces it.

How accurate is one matrix product in each mode?

>>> import torch, precaudit
>>> _ = torch.manual_seed(0)
>>> a, b = torch.randn(8, 64), torch.randn(64, 8)
>>> result = precaudit.audit.matmul(a, b)
>>> result["fp32"].error.rel < 1e-5 < result["tf32"].error.rel < result["bf16"].error.rel
True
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

    A product from another machine looks slightly off. Which format was it computed in?

    >>> import torch, precaudit
    >>> _ = torch.manual_seed(0)
    >>> a, b = torch.randn(8, 64), torch.randn(64, 8)
    >>> with precaudit.precision("tf32"):  # stands for the other machine
    ...     mystery = a @ b
    >>> precaudit.audit.matmul(a, b, modes=["fp32"], observed=mystery)["observed"].effective_format
    'tf32'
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

    On data far from zero, a variance computed in one pass loses most of its digits:

    >>> import torch, precaudit
    >>> _ = torch.manual_seed(0)
    >>> x = torch.randn(64, 4) + 1000
    >>> errors = precaudit.audit.batch_norm(x, modes=["fp32"])["fp32"].order_errors
    >>> errors["two-pass"] < 1e-3 < errors["one-pass"]
    True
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

    Did the ranks really share their statistics? Here they did not, and no rounding explains the result:

    >>> import torch, precaudit
    >>> _ = torch.manual_seed(0)
    >>> shards = [torch.randn(40, 4), torch.randn(24, 4)]
    >>> unshared = [torch.nn.functional.batch_norm(x, None, None, training=True) for x in shards]
    >>> result = precaudit.audit.sync_batch_norm(shards, modes=["fp32"], observed=unshared)
    >>> result["fp32"].error.rel < 1e-5, result["observed"].error.rel < 1e-5
    (True, False)
    >>> result["observed"].effective_format is None
    True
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
    """Audit the sum of one tensor per rank. The orders are a ring from each rank, and a tree.

    In fp32, the order in which the ranks are added decides whether the 1 survives:

    >>> import torch, precaudit
    >>> parts = [torch.tensor([1e8]), torch.tensor([1.0]), torch.tensor([-1e8])]
    >>> result = precaudit.audit.all_reduce(parts, modes=["fp32"])
    >>> result.reference.item()
    1.0
    >>> orders = result["fp32"].orders
    >>> orders["ring from rank 0"].item(), orders["ring from rank 2"].item()
    (0.0, 1.0)
    """
    return audit(AllReduce(checked_list("parts", parts)), modes, observed)

"""The error scales that all normalisations share. Tensors arrive shaped to broadcast against the input."""

import math
from collections.abc import Container, Sequence

from torch import Tensor

from precaudit.rules.registry import Scale

_FIXED_TERMS = 8
"""Roundings outside the sums: the division, the root, the scaling and the shift."""


def _size(mean: Tensor | float) -> Tensor | float:
    return mean.abs() if isinstance(mean, Tensor) else abs(mean)


def _conditioned(x: Tensor, mean: Tensor | float, rstd: Tensor) -> Tensor:
    """A bound on `|x - mean| * rstd` that also covers kernels which multiply out before they subtract."""
    return (x.abs() + _size(mean)) * rstd


def forward(
    x: Tensor, mean: Tensor | float, rstd: Tensor, weight: Tensor | None, bias: Tensor | None, terms: int
) -> Scale:
    """A variance's relative error grows with `|mean| / std`; the output gets it times `|x - mean| / std`."""
    magnitude = ((x - mean).mul_(rstd).abs_() + 1).mul_(1 + _size(mean) * rstd)
    if weight is not None:
        magnitude.mul_(weight.abs())
    if bias is not None:
        magnitude.add_(bias.abs())
    return Scale(terms + _FIXED_TERMS, magnitude, staged=4)


def backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor | float,
    rstd: Tensor,
    weight: Tensor | None,
    over: Sequence[int],
    shared: Sequence[int],
    wanted: Container[str],
) -> dict[str, Scale]:
    """`over` are the dimensions of the statistics, and `shared` those that one weight serves."""
    size, spread = grad.abs(), _conditioned(x, mean, rstd)
    n, m = (math.prod(x.shape[dim] for dim in dims) + _FIXED_TERMS for dims in (over, shared))
    scales = {}
    if "grad_input" in wanted:
        weighted = size if weight is None else size * weight.abs()
        if over:
            along_x = (weighted * spread).mean(list(over), keepdim=True)
            weighted = (weighted + weighted.mean(list(over), keepdim=True)).addcmul_(spread, along_x)
        scales["grad_input"] = Scale(n, weighted * rstd, staged=4)
    if "grad_weight" in wanted:
        scales["grad_weight"] = Scale(m, _sum(size * spread, shared), staged=4)
    if "grad_bias" in wanted:
        scales["grad_bias"] = Scale(m, _sum(size, shared), staged=1)
    return scales


def _sum(x: Tensor, dims: Sequence[int]) -> Tensor:
    return x.sum(list(dims)) if dims else x

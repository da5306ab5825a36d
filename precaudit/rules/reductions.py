"""Sums, means, norms and variances along dimensions, and pooling."""

import math
from typing import Any

import torch

from precaudit.rules.call import Call, tensors_in
from precaudit.rules.registry import Results, Rule, Scale, absolute, register
from precaudit.rules.sampling import WORK, Grid, Piece, along, lanes, share_out


def _input(call: Call) -> torch.Tensor:
    return tensors_in(call["self"])[0]


def _reduced(call: Call) -> list[int]:
    dim, dims = call.get("dim"), _input(call).dim()
    if isinstance(dim, int):
        dim = [dim]
    return [d % dims for d in dim] if dim and dims else list(range(dims))


def _terms(call: Call) -> int:
    return math.prod(_input(call).shape[dim] for dim in _reduced(call))


def _sample(call: Call) -> list[Piece]:
    slices = lanes(_input(call).shape, _reduced(call), 128)
    keeps = call.get("keepdim", default=False)
    return [Piece({"self": along(slices)}, {"*": along(slices) if keeps else Grid(tuple(slices.values()))})]


def _sample_scan(call: Call) -> list[Piece]:
    cut = along(lanes(_input(call).shape, _reduced(call), 8))
    return [Piece({"self": cut}, {"*": cut})]


def _scale_sum(call: Call, results: Results) -> dict[str, Scale]:
    # Threads round their partial sums to a 16-bit result's format, and a mean rounds before it divides.
    return dict.fromkeys(results, Scale(_terms(call) + 1, absolute(call).run(), staged=2))


def scale_relative(call: Call, results: Results) -> dict[str, Scale]:
    """For terms of one sign, or factors: no cancellation, so the result is its own scale."""
    return dict.fromkeys(results, Scale(_terms(call) + 8, staged=2))


def _scale_variance(call: Call, results: Results) -> dict[str, Scale]:
    """A stable variance has a relative error of `n u` times its condition number, about `|mean| / std`."""
    name, result = next(iter(results.items()))
    size = _input(call).abs().mean(_reduced(call)).view(result.shape)
    magnitude = result + size if call.op.base.startswith("std") else result + size * result.sqrt()
    terms = _terms(call) + 8
    return dict.fromkeys(results, Scale(terms, size, staged=2)) | {name: Scale(terms, magnitude, staged=2)}


def _mean_divisor(call: Call, returned: Any) -> float:
    return float(_terms(call))


def _sample_planes(call: Call) -> list[Piece]:
    """Pooling treats the planes of the two leading dimensions alike."""
    x = call["self"]
    if x.dim() != 4:
        return [Piece()]
    planes = Grid(tuple(share_out(x.shape[:2], max(8, WORK // 2 // max(1, x[0, 0].numel())))))
    return [Piece(dict.fromkeys(("self", "grad_output", "indices"), planes), {"*": planes})]


def _scale_pool(call: Call, results: Results) -> dict[str, Scale]:
    window = call.get("kernel_size")
    terms = math.prod(window) ** (3 - len(window)) if window else call["self"].shape[-2:].numel()
    staged = terms if "backward" in call.op.base else 2  # gradients are added up in their own format
    name = next(iter(results))
    return {name: Scale(terms + 2, tensors_in(absolute(call).run())[0], staged)}


register("sum nansum", Rule(sample=_sample, scale=_scale_sum))
register("mean", Rule(sample=_sample, scale=_scale_sum, divisor=_mean_divisor))
register("cumsum cumsum_", Rule(sample=_sample_scan, scale=_scale_sum))
register("linalg_vector_norm norm", Rule(sample=_sample, scale=scale_relative))
register("var std var_mean std_mean", Rule(sample=_sample, scale=_scale_variance))
register("logsumexp prod", Rule(sample=_sample))
register("amax amin", Rule(sample=_sample, scale=lambda call, results: dict.fromkeys(results, Scale(1))))
register(
    """avg_pool2d avg_pool2d_backward _adaptive_avg_pool2d _adaptive_avg_pool2d_backward
    max_pool2d_with_indices max_pool2d_with_indices_backward""",
    Rule(sample=_sample_planes, scale=_scale_pool),
)

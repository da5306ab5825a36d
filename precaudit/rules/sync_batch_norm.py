"""The five CUDA kernels behind `torch.nn.SyncBatchNorm`."""

from typing import Any

import torch
from torch import Tensor

from precaudit.rules import norm_scales
from precaudit.rules.batch_norm import RUNNING, other_dims, per_channel, sample_channels
from precaudit.rules.call import Call
from precaudit.rules.registry import Results, Rule, Scale, register

_STATISTICS = ("mean", "invstd")
_SUMS = ("sum_dy", "sum_dy_xmu", "grad_weight", "grad_bias")


def _invstd(var: Tensor, eps: float) -> Tensor:
    """The kernels return 0, not infinity, for a constant channel without epsilon."""
    return (var + eps).rsqrt().masked_fill_(var + eps == 0, 0)


def _stats(call: Call) -> tuple[Tensor, Tensor]:
    var, mean = torch.var_mean(call["input"], other_dims(call["input"]), correction=0)
    return mean, _invstd(var, call["eps"])


def _scale_statistics(call: Call, results: Results) -> dict[str, Scale]:
    terms, size, invstd = call["input"][:, 0].numel(), results["mean"].abs(), results["invstd"]
    return {
        "mean": Scale(terms + 8, size + 1 / invstd),
        "invstd": Scale(terms + 8, invstd * (1 + size * invstd)),
    }


def _gather_stats(call: Call) -> tuple[Tensor, Tensor]:
    means, eps = call["mean"], call["eps"]
    counts = call.get("counts")
    counts = means.new_full((len(means), 1), call["count"]) if counts is None else counts.view(-1, 1)
    total = counts.sum()
    mean = (counts * means).sum(0) / total
    parts = call["invstd"] ** -2 - eps + (means - mean) ** 2
    squares = (counts * parts).masked_fill_(counts == 0, 0).sum(0)
    for name, fresh in zip(RUNNING, (mean, squares / (total - 1)), strict=True):
        if call[name] is not None:
            call[name].lerp_(fresh, call["momentum"])
    return mean, _invstd(squares / total, eps)


def _scale_gathered(call: Call, results: Results) -> dict[str, Scale]:
    terms = 8 * len(call["mean"])
    # Each rank's mean is known only to its own rounding, and its distance from the whole's is squared.
    size, std = call["mean"].abs().amax(0), 1 / results["invstd"]
    magnitudes = {"mean": size, "invstd": (1 + size / std) / std}
    for name, fresh in zip(RUNNING, (size, 2 * std * (size + std)), strict=True):
        if call[name] is not None:
            magnitudes[name] = call[name].abs() + fresh
    return {name: Scale(terms + 8, magnitude, staged=4) for name, magnitude in magnitudes.items()}


def _elemt(call: Call) -> Tensor:
    x = call["input"]
    out = (x - per_channel(call["mean"], x)) * per_channel(call["invstd"], x)
    if call["weight"] is not None:
        out.mul_(per_channel(call["weight"], x))
    return out if call["bias"] is None else out.add_(per_channel(call["bias"], x))


def _scale_elemt(call: Call, results: Results) -> dict[str, Scale]:
    x = call["input"]
    mean, invstd, weight, bias = (per_channel(call[name], x) for name in (*_STATISTICS, "weight", "bias"))
    return {"out": norm_scales.forward(x, mean, invstd, weight, bias, 0)}


def _backward_reduce(call: Call) -> tuple[Tensor, ...]:
    grad, x = call["grad_out"], call["input"]
    sum_dy = grad.sum(other_dims(x))
    sum_dy_xmu = (grad * (x - per_channel(call["mean"], x))).sum(other_dims(x))
    return sum_dy, sum_dy_xmu, sum_dy_xmu * call["invstd"], sum_dy.clone()


def _scale_reduce(call: Call, results: Results) -> dict[str, Scale]:
    x = call["input"]
    sums = _backward_reduce(
        call.replace(grad_out=call["grad_out"].abs(), input=x.abs(), mean=-call["mean"].abs())
    )
    return {name: Scale(x[:, 0].numel() + 8, size, 1) for name, size in zip(_SUMS, sums, strict=True)}


def _backward_terms(call: Call) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x, total = call["input"], call["count"].sum()
    mean, invstd, sum_dy, sum_dy_xmu = (per_channel(call[name], x) for name in (*_STATISTICS, *_SUMS[:2]))
    gain = invstd if call["weight"] is None else invstd * per_channel(call["weight"], x)
    return call["grad_out"], sum_dy / total, (x - mean) * (invstd**2 * sum_dy_xmu / total), gain


def _backward_elemt(call: Call) -> Any:
    grad, shift, along_x, gain = _backward_terms(call)
    return (grad - shift - along_x) * gain


def _scale_backward_elemt(call: Call, results: Results) -> dict[str, Scale]:
    grad, shift, along_x, gain = (term.abs() for term in _backward_terms(call))
    return {"grad_input": Scale(16, (grad + shift + along_x) * gain, 2)}


register(
    "batch_norm_stats",
    Rule(
        reference=_stats,
        sample=lambda call: sample_channels(call, _STATISTICS),
        scale=_scale_statistics,
        outputs=_STATISTICS,
    ),
)
register(
    "batch_norm_gather_stats batch_norm_gather_stats_with_counts",
    Rule(
        reference=_gather_stats,
        scale=_scale_gathered,
        outputs=_STATISTICS,
        writes=lambda call: RUNNING,
        overwrites=("input",),  # only its dtype and device matter
    ),
)
register(
    "batch_norm_elemt",
    Rule(reference=_elemt, sample=lambda call: sample_channels(call, ("out",)), scale=_scale_elemt),
)
register(
    "batch_norm_backward_reduce",
    Rule(
        reference=_backward_reduce,
        sample=lambda call: sample_channels(call, _SUMS),
        scale=_scale_reduce,
        outputs=_SUMS,
    ),
)
register(
    "batch_norm_backward_elemt",
    Rule(
        reference=_backward_elemt,
        sample=lambda call: sample_channels(call, ("grad_input",)),
        scale=_scale_backward_elemt,
        outputs=("grad_input",),
    ),
)

"""BatchNorm's native, cuDNN and MIOpen kernels, running statistics included."""

from typing import Any

import torch
from torch import Tensor

from precaudit.rules import norm_scales
from precaudit.rules.call import Call
from precaudit.rules.registry import Results, Rule, Scale, register
from precaudit.rules.sampling import ALL, WORK, Grid, Piece, spread

RUNNING = ("running_mean", "running_var")
GRADIENTS = ("grad_input", "grad_weight", "grad_bias")
_ACTIVATIONS = ("input", "grad_out", "grad_output", "out", "grad_input")


def other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def per_channel(vector: Tensor | None, x: Tensor) -> Any:
    return None if vector is None else vector.view(-1, *[1] * (x.dim() - 2))


def sample_channels(call: Call, outputs: tuple[str, ...]) -> list[Piece]:
    """Some whole channels. Arguments and results are activations, or have one value per channel."""
    x = call["input"]
    count = x.shape[1]
    channels = spread(count, max(4, WORK // 2 // max(1, x.numel() // count)))
    cuts = {}
    for name in call.op.tensors:
        tensor = call.args.get(name)
        if name in _ACTIVATIONS:
            cuts[name] = Grid((ALL, channels))
        elif tensor is not None and tensor.shape == (count,) and name != "count":
            cuts[name] = Grid((channels,))
    return [Piece(cuts, {n: Grid((ALL, channels) if n in _ACTIVATIONS else (channels,)) for n in outputs})]


def _training(call: Call) -> bool:
    implied = call.op.base not in ("_batch_norm_no_update", "_native_batch_norm_legit_no_training")
    return call.get("training", "train", "update", default=implied)


def _momentum(call: Call) -> float:
    return call.get("momentum", "exponential_average_factor")


def _epsilon(call: Call) -> float:
    return call.get("eps", "epsilon")


def _forward(call: Call) -> Any:
    x, weight, bias = (call.get(name) for name in ("input", "weight", "bias"))
    if _training(call):
        running = (call.get(name) for name in RUNNING)
        return torch.ops.aten.native_batch_norm(
            x, weight, bias, *running, True, _momentum(call), _epsilon(call)
        )
    # CUDA's fp64 kernel takes this root in fp32. What each kernel saves here, backward does not need.
    mean, invstd = _statistics(call, None)
    out = (x - mean).mul_(invstd if weight is None else invstd * per_channel(weight, x))
    return (out if bias is None else out.add_(per_channel(bias, x)),)


def _backward_in_eval(call: Call) -> Any:
    x, weight, grad = call["input"], call["weight"], call.get("grad_out", "grad_output")
    mean, invstd = _statistics(call, None)
    gain = invstd if weight is None else invstd * per_channel(weight, x)
    wanted = call.get("output_mask", default=[True] * 3)
    return (
        grad * gain if wanted[0] else None,
        (x - mean).mul_(grad).sum(other_dims(x)) * invstd.view(-1) if wanted[1] else None,
        grad.sum(other_dims(x)) if wanted[2] else None,
    )


def _backward(call: Call) -> Any:
    if not _training(call):
        return _backward_in_eval(call)
    saved = call["save_mean"], call.get("save_invstd", "save_var")
    return torch.ops.aten.native_batch_norm_backward(
        call.get("grad_out", "grad_output"),
        *(call[name] for name in ("input", "weight", *RUNNING)),
        *saved,
        True,
        _epsilon(call),
        call.get("output_mask", default=[True] * 3),
    )


def _statistics(call: Call, saved: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Tensor]:
    x, eps = call["input"], _epsilon(call)
    if not _training(call):
        saved = call["running_mean"], (call["running_var"] + eps).rsqrt()
    assert saved is not None
    return per_channel(saved[0], x), per_channel(saved[1], x)


def _scale_forward(call: Call, results: Results) -> dict[str, Scale]:
    x = call["input"]
    training = _training(call)
    mean, rstd = _statistics(call, (results["_1"], results["_2"]) if training else None)
    n = x.numel() // x.shape[1] if training else 0
    weight, bias = per_channel(call["weight"], x), per_channel(call["bias"], x)
    scales = {"out": norm_scales.forward(x, mean, rstd, weight, bias, n)}
    if training and call.get("running_mean") is not None:
        size, std = mean.view(-1).abs(), 1 / rstd.view(-1)
        fresh = {"running_mean": size + std, "running_var": 2 * std * (size + std)}
        scales |= {name: Scale(n + 8, call[name].abs() + fresh[name], staged=4) for name in RUNNING}
    return scales


def _scale_backward(call: Call, results: Results) -> dict[str, Scale]:
    x = call["input"]
    mean, rstd = _statistics(call, (call["save_mean"], call.get("save_invstd", "save_var")))
    grad, weight, dims = call.get("grad_out", "grad_output"), per_channel(call["weight"], x), other_dims(x)
    return norm_scales.backward(grad, x, mean, rstd, weight, dims if _training(call) else [], dims, results)


register(
    """native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit _batch_norm_with_update
    _native_batch_norm_legit_no_training _batch_norm_no_update""",
    Rule(
        reference=_forward,
        sample=lambda call: sample_channels(call, ("out", *RUNNING)),
        scale=_scale_forward,
        outputs=("out", None, None, None),
        writes=lambda call: RUNNING if _training(call) else (),
    ),
)
register(
    "native_batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward batch_norm_backward",
    Rule(
        reference=_backward,
        sample=lambda call: sample_channels(call, GRADIENTS),
        scale=_scale_backward,
        outputs=GRADIENTS,
    ),
)
register("batch_norm_update_stats", Rule(outputs=("mean", "var"), writes=lambda call: RUNNING))

"""Ops whose CUDA kernels keep a constant or a root in fp32, even when they are given fp64."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from precaudit.rules import elementwise
from precaudit.rules.call import Call, signature
from precaudit.rules.registry import Rule, register


def _hardsigmoid(call: Call) -> Tensor:
    return (call["self"] + 3).clamp_(0, 6).div_(6)


def _hardswish(call: Call) -> Tensor:
    return call["self"] * _hardsigmoid(call)


def _hardsigmoid_backward(call: Call) -> Tensor:
    return torch.where(call["self"].abs() < 3, call["grad_output"] / 6, 0)


def _writing(formula: Callable[[Call], Tensor]) -> Callable[[Call], Tensor]:
    """The formula for every overload: the plain one, the one in place, and the one with `out`."""

    def reference(call: Call) -> Tensor:
        result = formula(call)
        return call["self"].copy_(result) if "self" in call.op.written else result

    return reference


def _norm_dims(call: Call, v: Tensor) -> list[int]:
    return [dim for dim in range(v.dim()) if dim != call["dim"] % v.dim()]


def _total(values: Tensor, dims: list[int], like: Tensor) -> Tensor:
    return (values.sum(dims) if dims else values).reshape(like.shape)


def _weight_norm(call: Call) -> Any:
    v, g = call["v"], call["g"]
    norms = _total(v.square(), _norm_dims(call, v), g).sqrt()
    return v * (g / norms), norms


def _weight_norm_backward(call: Call) -> Any:
    grad, v, g, norms = (call[name] for name in ("grad_w", "saved_v", "saved_g", "saved_norms"))
    norms = norms.reshape(g.shape)
    grad_g = _total(grad * v, _norm_dims(call, v), g) / norms
    return (grad - v * (grad_g / norms)) * (g / norms), grad_g


for _name, _formula in (
    ("hardsigmoid", _hardsigmoid),
    ("hardsigmoid_", _hardsigmoid),
    ("hardsigmoid_backward", _hardsigmoid_backward),
    ("hardswish", _hardswish),
    ("hardswish_", _hardswish),
):
    _usual = elementwise.rule(signature(getattr(torch.ops.aten, _name).default))
    assert _usual is not None
    register(_name, replace(_usual, reference=_writing(_formula)))
register("_weight_norm_interface", Rule(_weight_norm))
register("_weight_norm_interface_backward", Rule(_weight_norm_backward))

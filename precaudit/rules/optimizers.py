"""Ops over lists of tensors: the foreach family, fused optimizers and `GradScaler`'s two ops."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from precaudit.rules import elementwise, movement, reductions
from precaudit.rules.call import Call, Signature
from precaudit.rules.registry import Rule, Scale, register


def _by_position(call: Call) -> list[Call]:
    lists = {name: value for name, value in call.args.items() if isinstance(value, (list, tuple)) and value}
    if isinstance(call.args.get("scalars"), Tensor):
        lists["scalars"] = call["scalars"]
    calls = []
    for i in range(max(map(len, lists.values()), default=0)):
        args = {**call.args}
        for name in lists:
            args[name] = lists[name][i : i + 1]
        calls.append(Call(call.op, args))
    return calls


def foreach_rule(op: Signature) -> Rule | None:
    if not op.name.startswith("aten._foreach_"):
        return None
    base = op.base.removeprefix("_foreach_")
    if base == "copy_":
        return replace(movement.COPY, split=_by_position)
    if base == "zero_":
        return Rule(split=_by_position, scale=movement.rounded_once, overwrites=("self",), moves=True)
    if base in ("norm", "powsum"):
        return Rule(split=_by_position, scale=reductions.scale_relative)
    if base in ("max", "mm") or "scalars" in op.tensors:
        return Rule(split=_by_position)
    return Rule(
        split=_by_position, sample=elementwise.sample, scale=elementwise.scale_of(base), elementwise=True
    )


def _fused(call: Call) -> Any:
    """The kernels take fp64 parameters, but only fp32 counters and flags."""
    args = dict(call.args)
    for name in ("grad_scale", "found_inf"):
        if args.get(name) is not None:
            args[name] = args[name].float()
    if "state_steps" in args:
        args["state_steps"] = torch.hstack(args["state_steps"]).float().unbind()
    # They walk memory in order, so every tensor needs the layout of the parameter.
    strays = []
    for name in call.op.written:
        if name != "state_steps":
            args[name] = list(args[name])
            for i, (tensor, like) in enumerate(zip(args[name], args["self"], strict=False)):
                if tensor.stride() != like.stride():
                    args[name][i] = torch.empty_like(like).copy_(tensor)
                    strays.append((tensor, args[name][i]))
    getattr(torch.ops.aten, call.op.base).default(**args | {"lr": float(args["lr"])})
    for stray, copy in strays:
        stray.copy_(copy)


def _unscale(call: Call) -> None:
    torch.ops.aten._foreach_mul_.Tensor(call["self"], call["inv_scale"].view(()))


def _sample_gradient(call: Call) -> Any:
    return elementwise.sample(call.replace(found_inf=None, inv_scale=None))


def _sample_fused(call: Call) -> Any:
    return elementwise.sample(call.replace(state_steps=None, grad_scale=None, found_inf=None, lr=None))


register(
    "_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_",
    Rule(
        reference=_fused,
        sample=_sample_fused,
        split=_by_position,
        ignores=lambda call: ("momentum_buffer_list",) if call.get("is_first_step") else (),
        follows=("state_steps",),
        elementwise=True,
    ),
)
register(
    "_amp_foreach_non_finite_check_and_unscale_",
    Rule(
        reference=_unscale,
        sample=_sample_gradient,
        scale=lambda call, results: {"self": Scale(2)},
        split=_by_position,
        overwrites=("found_inf",),
        follows=("found_inf",),
    ),
)
register("_amp_update_scale_", Rule(reference=lambda call: None, follows=("out", "growth_tracker")))

"""The oneDNN, cuDNN and MIOpen recurrent kernels, written out in fp64. Autograd gives their gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.rules.call import Call, tensors_in
from precaudit.rules.registry import Rule, Unsupported, register

_RELU, _TANH, _LSTM, _GRU = range(4)
_GATES = {_RELU: 1, _TANH: 1, _LSTM: 4, _GRU: 3}
Read = Callable[[Tensor], Tensor] | None


class _NarrowProduct(torch.autograd.Function):
    """`x @ w.T` as hardware computes it when it rounds the operands of every product, backward's too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, read: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.operands, ctx.read = (read(x), read(w)), read
        return ctx.operands[0] @ ctx.operands[1].T

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        (x, w), grad = ctx.operands, ctx.read(grads[0])
        return grad @ w, grad.T @ x, None


def _linear(x: Tensor, w: Tensor, b: Tensor | None, read: Read) -> Tensor:
    out = x @ w.T if read is None else _NarrowProduct.apply(x, w, read)
    return out if b is None else out + b


def _cell(mode: int, from_x: Tensor, from_h: Tensor, h: Tensor, c: Any) -> tuple[Tensor, Any]:
    if mode == _LSTM:
        enter, keep, fresh, leave = (from_x + from_h).chunk(4, 1)
        c = keep.sigmoid() * c + enter.sigmoid() * fresh.tanh()
        return leave.sigmoid() * c.tanh(), c
    if mode == _GRU:
        (reset_x, keep_x, fresh_x), (reset_h, keep_h, fresh_h) = from_x.chunk(3, 1), from_h.chunk(3, 1)
        fresh = (fresh_x + (reset_x + reset_h).sigmoid() * fresh_h).tanh()
        return torch.lerp(fresh, h, (keep_x + keep_h).sigmoid()), c
    return (from_x + from_h).relu() if mode == _RELU else (from_x + from_h).tanh(), c


def _direction(
    call: Call, x: Tensor, sizes: Sequence[int], weights: Sequence[Tensor], h: Tensor, c: Any, reverse: bool
) -> tuple[Tensor, Tensor, Any]:
    """One layer in one direction. `x` is packed: `sizes[t]` rows at time `t`, longest sequences first."""
    b_x, b_h = weights[2:4] if len(weights) >= 4 else (None, None)
    projection = weights[-1] if len(weights) % 2 else None
    inputs = _linear(x, weights[0], b_x, call.read).split(list(sizes))
    outputs = []
    for from_x in reversed(inputs) if reverse else inputs:
        n = len(from_x)
        from_h = _linear(h[:n], weights[1], b_h, call.read)
        out, cell = _cell(call["mode"], from_x, from_h, h[:n], None if c is None else c[:n])
        if projection is not None:
            out = _linear(out, projection, None, call.read)
        outputs.append(out)
        h, c = torch.cat([out, h[n:]]), None if c is None else torch.cat([cell, c[n:]])
    return torch.cat(outputs[::-1] if reverse else outputs), h, c


def _one_layer(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """oneDNN takes one layer and direction of an LSTM, always time first."""
    x, *weights, h, c = (call[name] for name in call.op.names[:7])
    weights = weights if call["has_biases"] else weights[:2]
    start = h.reshape(x.shape[1], -1), c.reshape(x.shape[1], -1)
    out, hy, cy = _direction(call, x.flatten(0, 1), [x.shape[1]] * len(x), weights, *start, call["reverse"])
    return out.unflatten(0, x.shape[:2]), hy.view(h.shape), cy.view(c.shape)


def _shaped(call: Call, weights: Sequence[Tensor]) -> list[Tensor]:
    """Under autocast, cuDNN's weights and biases arrive as columns: slices of one flat buffer."""
    rows = _GATES[call["mode"]] * call["hidden_size"]
    matrices = [weight.reshape(rows, -1) for weight in weights[:2]]
    biases = [bias.reshape(rows) for bias in weights[2:4]] if len(weights) >= 4 else []
    projection = [weights[-1].reshape(-1, call["hidden_size"])] if len(weights) % 2 else []
    return [*matrices, *biases, *projection]


def _all_layers(call: Call) -> tuple[Tensor, Tensor, Tensor | None]:
    if call["dropout"] > 0 and call["train"] and call["num_layers"] > 1:
        raise Unsupported("the RNN kernel draws its dropout masks inside, where they cannot be read")
    x, sizes, stride = call["input"], call["batch_sizes"], call["weight_stride0"]
    swapped = call["batch_first"] and not sizes
    x = x.transpose(0, 1) if swapped else x
    leading = x.shape[:-1]
    sizes = sizes or [x.shape[1]] * len(x)
    x = x.flatten(0, -2)
    directions = 2 if call["bidirectional"] else 1
    ends = []
    for layer in range(call["num_layers"]):
        for i in range(layer * directions, (layer + 1) * directions):
            weights = _shaped(call, call["weight"][i * stride : (i + 1) * stride])
            c = call["cx"][i] if call["mode"] == _LSTM else None
            ends.append(_direction(call, x, sizes, weights, call["hx"][i], c, i % directions == 1))
        x = torch.cat([end[0] for end in ends[-directions:]], 1)
    out = x.unflatten(0, leading)
    cy = torch.stack([end[2] for end in ends]) if call["mode"] == _LSTM else None
    return out.transpose(0, 1) if swapped else out, torch.stack([end[1] for end in ends]), cy


def _gradients(call: Call, forward: Callable[[Call], Any], names: Sequence[str]) -> list[Tensor]:
    with _torch.autograd_restored():
        tracked = call.map(lambda t: t.clone().requires_grad_() if t.is_floating_point() else t)
        grads = (call[name] for name in ("grad_output", "grad_hy", "grad_cy"))
        pairs = [
            (out, g)
            for out, g in zip(forward(tracked), grads, strict=True)
            if out is not None and g is not None
        ]
        total = torch.stack([(out * g.reshape(out.shape)).sum() for out, g in pairs]).sum()
        inputs = tensors_in([tracked[name] for name in names])
        return list(torch.autograd.grad(total, inputs, materialize_grads=True))


def _one_layer_backward(call: Call) -> Any:
    grads: list[Any] = _gradients(call, _one_layer, call.op.names[:7])
    if not call["has_biases"]:
        grads[3:5] = None, None
    return tuple(grads)


def _all_layers_backward(call: Call) -> Any:
    states = ("hx", "cx") if call["mode"] == _LSTM else ("hx",)
    dx, dh, *rest = _gradients(call, _all_layers, ("input", *states, "weight"))
    return dx, dh, rest.pop(0) if call["mode"] == _LSTM else None, rest


_OUTPUTS = ("out", "hy", "cy", None, None)
_UNREAD = ("output", "hy_", "cy_", "workspace", "reserve", "weight_buf", "dropout_state")
"""What the kernel keeps for itself. It is of use only with the inputs that made it, so those are taken."""
_LAYER = (
    "grad_input",
    "grad_weight_ih",
    "grad_weight_hh",
    "grad_bias_ih",
    "grad_bias_hh",
    "grad_hx",
    "grad_cx",
)

register("mkldnn_rnn_layer", Rule(_one_layer, outputs=_OUTPUTS))
register("mkldnn_rnn_layer_backward", Rule(_one_layer_backward, outputs=_LAYER, overwrites=_UNREAD))
register(
    "_cudnn_rnn miopen_rnn", Rule(_all_layers, outputs=_OUTPUTS, operands=("input",), overwrites=_UNREAD)
)
register(
    "_cudnn_rnn_backward miopen_rnn_backward",
    Rule(
        _all_layers_backward,
        outputs=("grad_input", "grad_hx", "grad_cx", "grad_weight"),
        operands=("input",),
        overwrites=_UNREAD,
    ),
)

"""Softmax and the losses."""

from typing import Any

import torch

from precaudit.rules.call import Call
from precaudit.rules.registry import Results, Rule, Scale, absolute, register
from precaudit.rules.sampling import WORK, Grid, Piece, along, lanes, spread

_NONE, _MEAN = 0, 1


def _sample(call: Call) -> list[Piece]:
    x = call.get("self", "output")
    rows = along(lanes(x.shape, [call["dim"]], 3, WORK // 4))
    return [Piece(dict.fromkeys(("self", "grad_output", "output"), rows), {"*": rows})]


def _same_dtype(call: Call) -> Call:
    return call.replace(half_to_float=False) if call.get("half_to_float") else call


def _top_scores(call: Call) -> torch.Tensor | None:
    return call["self"].amax(call["dim"]) if call["self"].numel() else None


def _terms(x: torch.Tensor, dim: int) -> int:
    return (x.shape[dim] if x.dim() else 1) + 8


def _scale_softmax(call: Call, results: Results) -> dict[str, Scale]:
    # Rounding x - max moves the exponential by |x - max| times as much, and that is at most |log p|.
    ((name, p),) = results.items()
    return {name: Scale(_terms(p, call["dim"]), p - torch.xlogy(p, p), staged=2)}


def _scale_log_softmax(call: Call, results: Results) -> dict[str, Scale]:
    ((name, log_p),) = results.items()
    return {name: Scale(_terms(log_p, call["dim"]), 1 - log_p, staged=3)}


def _scale_backward(call: Call, results: Results) -> dict[str, Scale]:
    grad, out, dim = call["grad_output"].abs(), call["output"], call["dim"]
    if "log" in call.op.base:
        magnitude = grad.addcmul(out.exp(), grad.sum(dim, keepdim=True))
    else:
        magnitude = out * (grad + (grad * out).abs_().sum(dim, keepdim=True))
    return dict.fromkeys(results, Scale(_terms(out, dim), magnitude, staged=3))


def _picked(call: Call) -> list[Piece] | None:
    """The loss reads one class of each row, so the others need no fp64 copy."""
    scores, target = call["self"], call["target"]
    if call["weight"] is not None or scores.dim() < 2:
        return None
    ignored = target == call["ignore_index"]
    picked = scores.gather(1, target.long().clamp(0, scores.shape[1] - 1).unsqueeze(1))
    return [Piece(changes={"self": picked, "target": ignored.long(), "ignore_index": 1})]


def _scale_nll(call: Call, results: Results) -> dict[str, Scale]:
    terms = 1 if call["reduction"] == _NONE else 2 * call["target"].numel()
    # The CPU kernel adds 16-bit losses in a 16-bit cascade.
    return {"out": Scale(terms + 1, absolute(call).run()[0], staged=terms.bit_length() + 16 * (terms > 1))}


def _sample_nll_backward(call: Call) -> list[Piece] | None:
    scores = call["self"]
    if scores.dim() < 2:
        return None
    rows = Grid((spread(len(scores), max(1, WORK // 2 // scores[0].numel())),))
    names = ("self", "target", "grad_output") if call["reduction"] == _NONE else ("self", "target")
    return [Piece(dict.fromkeys(names, rows), {"*": rows})]


def _elements(call: Call, returned: Any) -> float | None:
    return float(call["self"].numel()) if call["reduction"] == _MEAN else None


def _scale_distance(call: Call, results: Results) -> dict[str, Scale]:
    terms = 0 if call["reduction"] == _NONE else call["self"].numel()
    return dict.fromkeys(results, Scale(terms + 8, staged=6))


def _scale_binary(call: Call, results: Results) -> dict[str, Scale]:
    """Both of the loss's terms can be as large as the logit, and cancel."""
    size = call["self"].abs() + 1 if "logits" in call.op.base else torch.ones_like(call["self"])
    for name in ("weight", "pos_weight"):
        if call.get(name) is not None:
            size = size * (1 + call[name].abs())
    reduction = call["reduction"]
    magnitude = size if reduction == _NONE else size.mean() if reduction == _MEAN else size.sum()
    return dict.fromkeys(results, Scale(16 + (size.numel() if reduction else 0), magnitude, staged=8))


register(
    "_softmax _safe_softmax",
    Rule(sample=_sample, scale=_scale_softmax, resolve=_same_dtype, top_scores=_top_scores),
)
register("_log_softmax", Rule(sample=_sample, scale=_scale_log_softmax, resolve=_same_dtype))
register("_softmax_backward_data _log_softmax_backward_data", Rule(sample=_sample, scale=_scale_backward))
register(
    "nll_loss_forward nll_loss2d_forward",
    Rule(
        sample=_picked,
        scale=_scale_nll,
        outputs=("out", None),
        divisor=lambda call, returned: returned[1] if call["reduction"] == _MEAN else None,
    ),
)
register(
    "nll_loss_backward nll_loss2d_backward",
    Rule(
        sample=_sample_nll_backward,
        scale=lambda call, results: dict.fromkeys(results, Scale(4, staged=2)),
        sparse=True,
    ),
)
register("mse_loss smooth_l1_loss huber_loss", Rule(scale=_scale_distance, divisor=_elements))
register(
    "mse_loss_backward smooth_l1_loss_backward huber_loss_backward",
    Rule(scale=lambda call, results: dict.fromkeys(results, Scale(8, staged=4))),
)
register(
    "binary_cross_entropy binary_cross_entropy_with_logits", Rule(scale=_scale_binary, divisor=_elements)
)

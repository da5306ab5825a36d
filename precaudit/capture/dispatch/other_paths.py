"""The few places where torch itself computes differently as soon as any dispatch mode is active."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.records.ops import OTHER_PATH, Site
from precaudit.rules.call import Call

_REASON = OTHER_PATH + " {} another way, so its last bits can differ from an untraced run"
_NODES = {
    "ProdBackward0": "prod's gradient",
    "ProdBackward1": "prod's gradient",
    "CumprodBackward0": "cumprod's gradient",
    "MaskedFillBackward1": "the gradient of masked_fill's value",
}
_SPREADING = frozenset(("MaxBackward1", "MinBackward1", "MedianBackward0", "NanmedianBackward0"))


def _untracked(matrix: Tensor) -> bool:
    """Without a mode, the vectors of a decomposition are computed only if autograd will need them."""
    return not (matrix.requires_grad and torch.is_grad_enabled())


def _singular_values(call: Call) -> str | None:
    if call["compute_uv"] and not call["full_matrices"] and _untracked(call["A"]):
        return "svdvals, matrix_norm, matrix_rank and cond"
    return None


def _smoothed_loss(call: Call) -> str | None:
    if call["self"].is_floating_point() or _torch.calling_function() != "cross_entropy":
        return None
    if call["mask"].is_cpu and not call["mask"].any():
        return None
    return "cross_entropy with class weights, label smoothing and ignored labels"


def _normalisation(call: Call) -> str | None:
    return "the forward-mode derivative of a normalisation" if _torch.in_forward_ad() else None


_OPS: dict[str, Callable[[Call], str | None]] = {
    "aten._linalg_svd": _singular_values,
    "aten._linalg_eigh": lambda call: "eigvalsh" if call["compute_v"] and _untracked(call["A"]) else None,
    "aten.linalg_eig": lambda call: "eigvals" if _untracked(call["self"]) else None,
    "aten.masked_fill": _smoothed_loss,
    "aten.native_layer_norm": _normalisation,
    "aten.native_group_norm": _normalisation,
    "aten.native_batch_norm": _normalisation,
    "aten.cudnn_batch_norm": _normalisation,
}


def taken(call: Call, site: Site, node: Any) -> tuple[Site, str] | None:
    """What to list as unaudited if this op may be part of such a path. `node` is autograd's current one."""
    if node is not None and (name := node.name()) in _NODES:
        if "masked_fill" not in _NODES[name] or call.op.base == "sum":
            return replace(site, op=name), _REASON.format(_NODES[name])
    elif site.op in _OPS and (what := _OPS[site.op](call)):
        return site, _REASON.format(what)
    return None


def is_spreading(args: Any) -> bool:
    """Whether this `mul` is `mask * gradient` in the backward of a whole-tensor max, min or median.

    Without a mode the CPU fills zeros under the mask instead, so it gives no negative zeros and no NaN.
    """
    mask = args[0]
    if not isinstance(mask, Tensor) or mask.dtype is not torch.bool or not mask.is_cpu:
        return False
    node = _torch.current_node()
    return node is not None and node.name() in _SPREADING


def spread(mask: Tensor, gradient: Tensor) -> Tensor:
    return gradient.new_zeros(mask.shape).masked_fill_(mask, gradient)

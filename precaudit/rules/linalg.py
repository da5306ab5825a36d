"""Linear algebra whose cut-off for small singular values depends on the dtype. The rest is replayed."""

import torch

from precaudit.rules.call import Call
from precaudit.rules.registry import Rule, register


def _cutoff(call: Call) -> float:
    matrix = call["self"]
    return torch.finfo(matrix.dtype).eps * max(matrix.shape[-2:])


def _pinv(call: Call) -> torch.Tensor:
    atol, rtol = call["atol"], call["rtol"]
    if rtol is None:  # the default applies only where no absolute tolerance is given
        rtol = call["self"].new_full((), call.args["cutoff"], dtype=torch.float64)
        rtol = rtol if atol is None else rtol * (atol <= 0)
    return torch.linalg.pinv(call["self"], atol=atol, rtol=rtol, hermitian=call["hermitian"])


def _rcond(call: Call) -> Call:
    return call.replace(rcond=_cutoff(call)) if call["rcond"] is None else call


register("linalg_pinv", Rule(_pinv, resolve=lambda call: call.replace(cutoff=_cutoff(call))))
register("linalg_lstsq", Rule(resolve=_rcond))

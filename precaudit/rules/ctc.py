"""Connectionist temporal classification. cuDNN's and MIOpen's kernels take only fp32.

Their rules follow torch's source, and have never met a real kernel.
"""

from typing import Any

import torch
from torch import Tensor

from precaudit.rules.call import Call
from precaudit.rules.registry import Rule, register

aten = torch.ops.aten


def _with_gradient(call: Call) -> tuple[Tensor, Tensor]:
    """They take a softmax of their input first, and return the losses together with their gradients."""
    scores = call["log_probs"].log_softmax(-1)
    lengths = [call[name] for name in ("input_lengths", "target_lengths")]
    lengths = [given.tolist() if isinstance(given, Tensor) else given for given in lengths]
    shared = scores, call["targets"].to(scores.device, torch.int64), *lengths
    loss, table = aten._ctc_loss(*shared, call["blank"])
    gradient = aten._ctc_loss_backward(torch.ones_like(loss), *shared, loss, table, call["blank"], True)
    # A target that no path spells has an infinite loss, for which a kernel may return zero.
    return torch.where(loss.isinf() & (call.args["returned"] == 0), 0, loss), gradient


def _returned(call: Call, returned: Any) -> dict[str, Tensor]:
    return {"returned": returned[0]}


# Its second result is a table for backward, in which the places beyond each sequence's end have no values.
register("_ctc_loss", Rule(outputs=("out", None)))
register(
    "_cudnn_ctc_loss miopen_ctc_loss", Rule(_with_gradient, outputs=("out", "gradient"), drawn=_returned)
)

"""Memory for large shadows on the CPU.

Touching fresh memory for the first time can cost more than the op that fills it. NumPy asks Linux for huge
pages, which makes that several times cheaper; torch does so only under an environment variable.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from precaudit.rules.call import Call, Signature, signature
from precaudit.rules.sampling import is_dense

LARGE = 1 << 19
"""Elements from which NumPy asks for huge pages."""
_ALIGNMENT = 64

_WRITE_DIRECTLY = frozenset(
    (
        "mm",
        "addmm",
        "bmm",
        "_softmax",
        "_log_softmax",
        "_softmax_backward_data",
        "_log_softmax_backward_data",
        "nll_loss_backward",
    )
)
"""With the elementwise ops, those whose `out=` form computes into the tensor and does not copy to it."""


def empty(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if count < LARGE or dtype is not torch.float64 or device.type != "cpu":
        return torch.empty(count, dtype=dtype, device=device)
    block = np.empty(count + _ALIGNMENT // 8)
    start = -block.ctypes.data % _ALIGNMENT // 8
    return torch.from_numpy(block[start : start + count])


def copy(flat: Tensor, dtype: torch.dtype) -> Tensor:
    return empty(flat.shape[0], dtype, flat.device).copy_(flat)


def clone(tensor: Tensor) -> Tensor:
    """A copy in any dtype."""
    if tensor.nbytes < 8 * LARGE or not tensor.is_contiguous():
        return tensor.clone()
    block = empty(-(-tensor.nbytes // 8), torch.float64, tensor.device)
    return block.view(torch.uint8)[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def is_worth_ours(real: Tensor) -> bool:
    """Whether the shadow of this result should be written to such memory."""
    return real.numel() >= LARGE and real.is_cpu and real.is_floating_point() and is_dense(real)


def writing_like(call: Call, real: Tensor) -> Call:
    """The fp64 call in its `out=` form, if it has one, writing to such memory laid out like `real`."""
    form = _out_form(call.op)
    if form is None or not any(t.dtype is torch.float64 and t.dim() for t in call.tensors()):
        return call
    out = empty(real.numel(), torch.float64, real.device).as_strided(real.shape, real.stride())
    return Call(form, {**call.args, form.outs[0]: out})


@cache
def _out_form(op: Signature) -> Signature | None:
    if op.namespace != "aten" or op.written or not (op.is_pointwise or op.base in _WRITE_DIRECTLY):
        return None
    packet = op.func.overloadpacket
    for func in (getattr(packet, name) for name in packet.overloads()):
        form = signature(func)
        same = (
            form.names[:-1] == op.names and form.tensors[:-1] == op.tensors and form.outs == form.names[-1:]
        )
        if same and torch.Tag.generated not in func.tags:
            return form
    return None

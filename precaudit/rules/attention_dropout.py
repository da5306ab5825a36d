"""The dropout mask of a fused attention kernel, which draws it inside and never stores it.

The kernel shows its mask if it is called from the same random state with scores of zero, and with columns of
the identity as values: each feature of the result is then one key's weight, or zero if that was dropped.

That takes one call for every head's width of keys, and a byte for each score until backward. Two kernels draw
other masks from one seed, so such a pair of runs is `different_randomness`.
"""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from precaudit.rules.call import Call
from precaudit.rules.registry import Unsupported

_masks: WeakKeyDictionary[torch.UntypedStorage, Tensor] = WeakKeyDictionary()
"""By the memory of a forward pass's log-sum-exp, which autograd keeps until the backward pass."""


def read(call: Call, positions: int, biases: tuple[str, ...]) -> Tensor:
    """[batch, heads, queries, keys] of the mask that the call is about to draw.

    `positions` is the dimension of its tensors that counts queries and keys.
    """
    values = call["value"]
    keys, width = values.shape[positions], values.shape[-1]
    blanks = {
        name: _zeros_like(call[name]) for name in ("query", "key", *biases) if call.get(name) is not None
    }
    arguments = {name: value for name, value in call.args.items() if name in call.op.names} | blanks
    key_index, feature = torch.arange(keys, device=values.device), torch.arange(width, device=values.device)
    columns = []
    for first in range(0, keys, width):
        identity = key_index[:, None] == first + feature
        probe = torch.empty_like(values).copy_(identity if positions == 2 else identity[:, None])
        with torch.random.fork_rng([values.device] if values.is_cuda else []):
            columns.append(call.op.func(**arguments | {"value": probe})[0] != 0)
    return torch.cat(columns, -1)[..., :keys].transpose(2, positions).contiguous()


def _zeros_like(tensor: Tensor) -> Tensor:
    """With the same strides, which the kernels require to be aligned."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).zero_()


def remember(logsumexp: Tensor | None, mask: Tensor) -> None:
    if logsumexp is not None:
        _masks[logsumexp.untyped_storage()] = mask


def recall(logsumexp: Tensor) -> Tensor:
    mask = _masks.get(logsumexp.untyped_storage())
    if mask is None:
        raise Unsupported(
            "its dropout mask is not known: its log-sum-exp is not that of a traced forward pass"
        )
    return mask

"""What torch knows about a tensor and does not publish."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from precaudit._torch.hooking import located

_PLAIN = Tensor, torch.nn.Parameter

negated_view: Callable[[Tensor], Tensor] = torch._neg_view

storage_id: Callable[[Tensor], int] = torch._C._storage_id  # type: ignore[attr-defined]


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether this is one of autograd's zeros, which have no memory."""
    return tensor._is_zerotensor()


def may_be_lazy_view(tensor: Tensor) -> bool:
    """Whether an op on this tensor can need `lazy_views_restored`."""
    return tensor.is_complex() or tensor.is_neg() or tensor._is_zerotensor()


def has_own_dispatch(kind: type) -> bool:
    """Whether a tensor subclass handles ops itself, and so may have only a placeholder storage."""
    return kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl  # type: ignore[attr-defined]


def is_symbolic(kind: type) -> bool:
    """Whether a subclass is one of the compiler's stand-ins, which only their own mode can handle."""
    return kind.__module__ in ("torch._subclasses.fake_tensor", "torch._subclasses.functional_tensor")


def has_memory(tensor: Tensor) -> bool:
    """Whether this is an ordinary dense tensor whose storage may be touched."""
    kind = type(tensor)
    if kind is not Tensor and kind is not torch.nn.Parameter and (has_own_dispatch(kind) or is_lazy(tensor)):
        return False
    return (
        tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor())
        and torch._C._has_storage(tensor)
    )


def are_ordinary(tensors: list[Tensor]) -> bool:
    """Whether each `has_memory` and is no lazy view. It is one quick test, which nearly all pass."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN or tensor.layout is not torch.strided or tensor.dtype.is_complex:
            return False
        if tensor.is_meta or tensor.is_nested or tensor.is_quantized:
            return False
    lazy = True in map(Tensor.is_neg, tensors) or True in map(Tensor._is_zerotensor, tensors)
    return not lazy and False not in map(torch._C._has_storage, tensors)


def is_lazy(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin)  # type: ignore[attr-defined]


def sparse_values(tensor: Tensor) -> Tensor:
    """Of a COO tensor, as stored. The public `values()` needs it coalesced, which costs a sort."""
    return tensor._values()


def sparse_indices(tensor: Tensor) -> Tensor:
    return tensor._indices()


def local_part(tensor: Tensor) -> tuple[Tensor, tuple[int, ...] | None]:
    """The plain tensor behind a DTensor or a pending collective, and a shard's index in the whole.

    The index is None for a whole tensor.
    """
    kind = type(tensor).__name__
    if kind == "AsyncCollectiveTensor":
        return tensor.elem, None  # type: ignore[attr-defined]
    if kind != "DTensor":
        return tensor, None
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    sharded: Any = tensor
    local = local_part(sharded._local_tensor)[0]
    if all(placement.is_replicate() for placement in sharded.placements):
        return local, None
    mesh = sharded.device_mesh
    offset = compute_local_shape_and_global_offset(sharded.shape, mesh, sharded.placements)[1]
    return local, tuple(offset)


def parts_divisor(tensor: Any) -> int | None:
    """What the sum of a DTensor's parts must be divided by. None if they combine otherwise, as maxima do."""
    divisor = 1
    for placement, size in zip(tensor.placements, tensor.device_mesh.shape, strict=True):
        if placement.is_partial():
            if type(placement).__name__ != "Partial" or placement.reduce_op not in ("sum", "avg"):
                return None
            divisor *= size if placement.reduce_op == "avg" else 1
    return divisor


def first_of_mesh(tensor: Any) -> int:
    """The lowest rank that holds a part of this rank's replica of a DTensor."""
    axes = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    replica = tuple(position if placement.is_replicate() else slice(None) for placement, position in axes)
    return int(tensor.device_mesh.mesh[replica].min())


def plain_parts(tensor: Tensor, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensor or its local shard; of a subclass such as a quantised weight, the tensors inside it."""
    local = local_part(tensor)[0]
    if has_memory(local):
        yield name, local
    elif hasattr(local, "__tensor_flatten__"):
        for inner in local.__tensor_flatten__()[0]:
            yield from plain_parts(getattr(local, inner), f"{name}.{inner}")


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def version_of(tensor: Tensor) -> int:
    """It grows with every change in place."""
    return tensor._version


def set_version(tensor: Tensor, version: int) -> None:
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


as_array: Callable[[Tensor], Any] = torch._C.TensorBase.numpy
"""`Tensor.numpy`, past any patch of that."""
as_list: Callable[[Tensor], Any] = torch._C.TensorBase.tolist
"""The same for `Tensor.tolist`. A trace patches both, to see what Python reads."""

PRINTING = located("torch._tensor_str:", "_str")
"""What `repr` calls. It switches the dispatch modes off, and may be given the text of the elements."""


def elements_as_text(tensor: Tensor) -> str:
    return torch._tensor_str._tensor_str(tensor, len("tensor("))

"""Whether some tensors are finite, at the cost of one pass over each and one wait for a GPU."""

from collections.abc import Iterator

import torch
from torch import Tensor

from precaudit import _torch


@_torch.unobserved()
def are_finite(tensors: list[Tensor]) -> bool:
    parts = [part.detach() for tensor in tensors for part in _values(tensor)]
    sums = [part.sum() for part in parts if part.is_cpu]
    if on_devices := [part for part in parts if not part.is_cpu]:
        sums.append(torch.nn.utils.get_total_norm(on_devices).cpu())
    if not sums or torch.stack(sums).isfinite().all():
        return True
    return all(bool(part.isfinite().all()) for part in parts)  # a sum may overflow by itself


def _values(tensor: Tensor) -> Iterator[Tensor]:
    """Dense, real tensors with its numbers, in dtypes that every device can add."""
    if _torch.is_lazy(tensor) or tensor.is_meta or _torch.is_symbolic(type(tensor)):
        return
    if hasattr(tensor, "__tensor_flatten__"):  # such as a DTensor, or a quantised weight and its scale
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), Tensor):
                yield from _values(inner)
    elif tensor.is_sparse:
        yield from _values(_torch.sparse_values(tensor))
    elif tensor.is_mkldnn:
        yield from _values(tensor.to_dense())
    elif tensor.is_nested or tensor.layout is not torch.strided:
        yield from _values(tensor.values())
    elif tensor.is_complex():
        yield torch.view_as_real(tensor.resolve_conj())
    elif tensor.is_floating_point():
        yield tensor.bfloat16() if tensor.element_size() == 1 else tensor  # bf16 holds every fp8 number

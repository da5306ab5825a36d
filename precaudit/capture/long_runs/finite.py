"""Whether some tensors are finite, at the cost of one pass over each and one wait for a GPU."""

from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from precaudit import _torch

_SUMMED = {torch.float64, torch.float32, torch.float16, torch.bfloat16}


@_torch.unobserved()
def are_finite(tensors: list[Tensor]) -> bool:
    parts = tensors
    if not (_torch.are_ordinary(tensors) and {tensor.dtype for tensor in tensors} <= _SUMMED):
        parts = [part.detach() for tensor in tensors for part in _values(tensor)]
    sums = [part.sum() for part in parts if part.is_cpu]
    alike = defaultdict(list)
    for part in parts:
        if not part.is_cpu:
            alike[part.device, part.dtype].append(part)
    # One kernel reads many tensors. All are launched before the host waits for the first.
    norms = [torch.stack(torch.ops.aten._foreach_norm.Scalar(group)).sum() for group in alike.values()]
    sums += [norm.cpu() for norm in norms]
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

"""The values that kernels check for themselves.

The CPU raises on a bad index or probability, and only that op goes unchecked. A GPU fires a device-side
assert, or reads beyond its memory, and the process can never use it again. A shadow can be out of range where
the real value is not, so on a GPU it is brought into range first, and a flag says whether that changed it.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.rules.call import Call, Signature, tensors_in

Confine = Callable[[Call], dict[str, Any]]
"""Gives the arguments that have a range, inside it."""

_INDEX_TYPES = (torch.int64, torch.int32)
_LAYOUTS = frozenset(
    """offsets lengths input_lengths target_lengths sorter pivots LU_pivots cum_seq_q cum_seq_k
    cu_seqlens_q cu_seqlens_k cu_seq_q cu_seq_k seqused_k seqlen_k block_table""".split()  # noqa: SIM905
)


def _size(tensor: Tensor, dim: int) -> int:
    return tensor.shape[dim] if tensor.dim() else 1


def _below(index: Tensor, size: int, *, wraps: bool = False) -> Tensor:
    return index.clamp(-size if wraps else 0, size - 1)


def _along(*, wraps: bool) -> Confine:
    return lambda call: {"index": _below(call["index"], _size(call["self"], call["dim"]), wraps=wraps)}


def _flat(call: Call) -> dict[str, Any]:
    return {"index": _below(call["index"], call["self"].numel(), wraps=True)}


def _advanced(call: Call) -> dict[str, Any]:
    indices, dim = [], 0
    for index in call["indices"]:
        is_mask = index is not None and index.dtype not in _INDEX_TYPES
        indices.append(
            index if index is None or is_mask else _below(index, call["self"].shape[dim], wraps=True)
        )
        dim += index.dim() if is_mask else 1
    return {"indices": indices}


def _rows(call: Call) -> dict[str, Any]:
    count = call.get("num_weights") or len(call.get("weight", "self"))
    return {"indices": _below(call["indices"], count, wraps=call.op.base == "embedding_renorm_")}


def _classes(call: Call) -> dict[str, Any]:
    scores, target = call["self"], call["target"]
    count = _size(scores, 1 if scores.dim() > 1 else 0)
    if "multilabel" in call.op.base:  # -1 ends a row's labels
        return {"target": target.clamp(-1, count - 1)}
    inside, ignored = _below(target, count), call.get("ignore_index")
    return {"target": inside if ignored is None else torch.where(target == ignored, target, inside)}


def _labels(call: Call) -> dict[str, Any]:
    return {"targets": _below(call["targets"], call["log_probs"].shape[-1])}


def _unpooled(call: Call) -> dict[str, Any]:
    return {"indices": _below(call["indices"], torch.Size(call["output_size"]).numel())}


def _probabilities(call: Call) -> dict[str, Any]:
    return {name: call[name].nan_to_num(0.5).clamp_(0, 1) for name in ("self", "target")}


_CONFINED: dict[str, Confine] = {
    name: confine
    for names, confine in (
        ("gather index_select scatter scatter_add scatter_reduce", _along(wraps=False)),
        ("index_add index_copy index_reduce", _along(wraps=False)),
        ("index_fill", _along(wraps=True)),
        ("take put", _flat),
        ("index index_put _index_put_impl _unsafe_index _unsafe_index_put", _advanced),
        ("embedding embedding_dense_backward embedding_renorm _embedding_bag", _rows),
        ("_embedding_bag_forward_only _embedding_bag_backward _embedding_bag_dense_backward", _rows),
        ("_embedding_bag_per_sample_weights_backward", _rows),
        ("nll_loss_forward nll_loss2d_forward nll_loss_backward nll_loss2d_backward", _classes),
        ("multi_margin_loss multi_margin_loss_backward", _classes),
        ("multilabel_margin_loss_forward multilabel_margin_loss_backward", _classes),
        ("_ctc_loss _ctc_loss_backward _cudnn_ctc_loss miopen_ctc_loss", _labels),
        ("max_unpool2d max_unpool3d", _unpooled),
        ("binary_cross_entropy", _probabilities),
    )
    for name in names.split()
}


def _confine(op: Signature) -> Confine | None:
    return _CONFINED.get(op.base.removesuffix("_")) if op.namespace == "aten" else None


def confined(call: Call, is_real: Callable[[str], bool] = lambda name: False) -> tuple[Call, list[Tensor]]:
    """The call in range, and flags that are set where it was not. An argument that `is_real` is in range."""
    confine = _confine(call.op)
    checked = ("self", "target") if confine is _probabilities else ("index", "indices", "target", "targets")
    if confine is None or all(is_real(name) for name in checked if name in call.op.tensors):
        return call, []
    changes, flags = confine(call), []
    for name, value in changes.items():
        pairs = zip(value, call[name], strict=True) if isinstance(value, list) else [(value, call[name])]
        flags += [(inside != given).any() for inside, given in pairs if inside is not given]
    return call.replace(**changes), flags


def addressing(call: Call, written: Sequence[str]) -> list[str]:
    """The arguments that are only read, and that `addresses` holds for."""
    op, found = call.op, []
    for name in op.tensors:
        if name not in written and (name in _LAYOUTS or op.namespace != "aten"):
            given = tensors_in(call.args.get(name))
            if given and all(addresses(op, name, tensor) for tensor in given):
                found.append(name)
    return found


def addresses(op: Signature, name: str, tensor: Tensor) -> bool:
    """Whether a kernel may find its way through memory by this argument, which has no simple range.

    The shadow has to take the real one. Of another library's kernel, that may be any tensor of indices.
    A grouped product's `offs` is not one: its reference only slices by it, so a shadow may route otherwise.
    """
    return tensor.dtype in _INDEX_TYPES and (name in _LAYOUTS or op.namespace not in ("aten", "prims"))


class _Thread(threading.local):
    flags: list[Tensor] | None = None


_thread = _Thread()


@contextmanager
def collecting(flags: list[Tensor]) -> Iterator[None]:
    """Add to `flags` those of the ops that `run` is given in the block."""
    outer, _thread.flags = _thread.flags, flags
    try:
        yield
    finally:
        _thread.flags = outer


def run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run one op of another library's kernel, or of a user's rule, that was given fp64 arguments."""
    if (
        not isinstance(func, _torch.OpOverload)
        or not args
        or not isinstance(args[0], Tensor)
        or args[0].is_cpu
    ):
        return func(*args, **kwargs)
    call = Call.bind(func, args, kwargs)
    asserts = call.op.name == "aten._assert_async"
    call, flags = (call, [args[0] == 0]) if asserts else confined(call)
    if _thread.flags is not None:
        _thread.flags += flags
    return None if asserts else call.run() if flags else func(*args, **kwargs)


class _Confining(_torch.QuickMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return run(func, args, kwargs or {})


def confining(call: Call) -> AbstractContextManager[None]:
    """Context: if the call is on a device, every op goes through `run`."""
    return nullcontext() if all(t.is_cpu for t in call.tensors()) else _torch.only_mode(_Confining())

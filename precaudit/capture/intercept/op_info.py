"""Sorting ops by how the dispatch mode has to treat them."""

from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from precaudit import _torch
from precaudit.records.ops import WHOLE_LAYERS
from precaudit.rules import rule_for
from precaudit.rules.call import Signature, signature
from precaudit.rules.movement import UNINITIALISED
from precaudit.rules.random import is_draw, is_random
from precaudit.rules.registry import Rule, on_register, registered


class Way(Enum):
    AUDIT = auto()
    DRAW = auto()
    """Random: the real draw is its own shadow."""
    PASS = auto()
    """Views, and ops that touch no values."""
    BLANK = auto()
    LIFT = auto()
    """`torch.tensor(...)` arriving."""
    OPEN = auto()
    """Made of other ops, which are audited instead."""
    COLLECTIVE = auto()
    FLATTEN = auto()
    """cuDNN moving an RNN's weights."""


class OpInfo(NamedTuple):
    way: Way
    op: Signature
    rule: Rule
    kernel: str
    """The dispatch key of the kernel to call for `OPEN`, or for an op that is a composite on the CPU only."""
    autocasts: bool
    """It dispatches further ops, which autocast would have seen."""
    selects: bool
    """A view whose arguments choose elements or their order, and are not sizes."""
    reorders: bool
    """A view of a dense tensor, but a copy of a sparse one."""
    seeded: bool
    """It may move a generator."""


_VIEWS = """aten._unsafe_view aten.unsafe_split aten.unsafe_split_with_sizes aten.set_ aten.resize_
    aten.resize_as_ aten.record_stream aten.is_same_size aten.is_set_to aten.is_pinned
    aten._has_same_storage_numel aten._has_compatible_shallow_copy_type aten._assert_async
    aten._assert_tensor_metadata aten._linalg_check_errors aten._fused_sdp_choice aten._use_cudnn_ctc_loss
    aten._efficientzerotensor aten.sym_size aten.sym_stride aten.sym_numel aten.sym_storage_offset
    aten._sparse_coo_tensor_with_dims_and_tensors aten._nnz aten.is_coalesced aten.sparse_dim aten.dense_dim
    c10d.barrier c10d.monitored_barrier_ c10d.check_for_nan"""
_SELECTING = ("slice", "select", "transpose", "permute", "diagonal", "unfold")
_WRITTEN_IN_OPS = ("_c10d_functional", "_c10d_functional_autograd", "fsdp", "_dtensor")
_COMPOSITE, _EXPLICIT = "CompositeImplicitAutograd", "CompositeExplicitAutograd"
_FOR_ANY_DEVICE = _EXPLICIT, "CompositeExplicitAutogradNonFunctional", _COMPOSITE


@cache
def info_for(func: _torch.OpOverload) -> OpInfo:
    op = signature(func)
    way, kernel = _way(op)
    custom = op.namespace != "aten" and not any(
        _torch.has_kernel(func, f"Autocast{d}") for d in ("CPU", "CUDA")
    )
    selects = op.namespace == "aten" and op.base in _SELECTING
    reorders = op.name in ("aten.t", "aten.transpose", "aten.permute", "aten.select", "aten.unsqueeze")
    seeded = way is Way.DRAW or is_random(op)
    return OpInfo(way, op, rule_for(op), kernel, op.name in WHOLE_LAYERS or custom, selects, reorders, seeded)


def _way(op: Signature) -> tuple[Way, str]:
    func = op.func
    if op.name == "aten.lift_fresh":
        return Way.LIFT, ""
    if op.name == "aten._cudnn_rnn_flatten_weight":
        return Way.FLATTEN, ""
    if op.name in _VIEWS.split() or op.namespace in ("profiler", "prim"):
        return Way.PASS, ""
    if op.namespace == "c10d":
        return Way.COLLECTIVE, ""
    if op.namespace in _WRITTEN_IN_OPS:
        return Way.OPEN, next((key for key in _FOR_ANY_DEVICE if _torch.has_kernel(func, key)), "")
    # A composite arrives whole only where autograd is off. Its C++ kernel is what would have run.
    kernels = [key for key in (_COMPOSITE, _EXPLICIT, "CPU", "CUDA") if _torch.has_kernel(func, key)]
    if kernels == [_COMPOSITE] and (op.namespace == "aten" or not registered(op)):
        return Way.OPEN, _COMPOSITE
    if kernels == [_COMPOSITE, "CUDA"] and op.namespace == "aten":
        return Way.AUDIT, _COMPOSITE
    if op.is_view:
        return Way.PASS, ""
    if op.name in UNINITIALISED:
        return Way.BLANK, ""
    return Way.DRAW if is_draw(op) else Way.AUDIT, ""


on_register(info_for.cache_clear)

"""Sparse tensors. One is a few dense ones, its indices and its values, and each of those has a shadow.

An op on sparse tensors is audited as an op on those parts, which its reference puts together again.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from precaudit import _torch
from precaudit.rules.call import Call, tensors_in
from precaudit.rules.registry import Rule, Unsupported, register

_BY_ROWS, _BY_COLUMNS = (torch.sparse_csr, torch.sparse_bsr), (torch.sparse_csc, torch.sparse_bsc)
_GIVEN = WeakIdKeyDictionary()
"""The parts that stand for an op's sparse arguments."""


def is_sparse(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and (
        tensor.is_sparse or tensor.layout in _BY_ROWS or tensor.layout in _BY_COLUMNS
    )


def parts(tensor: Tensor) -> list[Tensor]:
    """The values, and then the indices."""
    with _torch.unobserved():
        if tensor.is_sparse:
            return [_torch.sparse_values(tensor), _torch.sparse_indices(tensor)]
        if tensor.layout in _BY_ROWS:
            return [tensor.values(), tensor.crow_indices(), tensor.col_indices()]
        return [tensor.values(), tensor.ccol_indices(), tensor.row_indices()]


def _assembler(like: Tensor) -> Callable[..., Tensor]:
    """It keeps no tensor alive."""
    options: dict[str, Any] = {"size": like.shape, "check_invariants": False}
    if like.is_sparse:
        options["is_coalesced"] = like.is_coalesced()
        return lambda values, indices: torch.sparse_coo_tensor(indices, values, **options)
    options["layout"] = like.layout
    return lambda values, starts, indices: torch.sparse_compressed_tensor(starts, indices, values, **options)


def _exposed(call: Call, results: dict[str, Tensor]) -> dict[str, Tensor]:
    """The parts of sparse results, but for those that are only an argument's memory."""
    given, found = {_torch.storage_id(t) for t in call.tensors() if not is_sparse(t)}, {}
    for name, result in results.items():
        if not is_sparse(result):
            found[name] = result
            continue
        for suffix, part in zip(("", " indices", " inner indices"), parts(result), strict=False):
            if _torch.storage_id(part) not in given:
                found[name + suffix] = part
    return found


def _reference(assemblers: dict[str, Callable[..., Tensor]], call: Call) -> Any:
    with _torch.below_autograd():
        return call.replace(**{name: assemble(*call[name]) for name, assemble in assemblers.items()}).run()


def _refuse(call: Call) -> Call:
    raise Unsupported("it writes to a sparse tensor, which has no shadow from then on")


_WRITING = Rule(resolve=_refuse, exposes=_exposed)
"""A write gives a sparse tensor new parts, of sizes that are not known beforehand. They are exposed all the
same, or they would pass for exact data from before the trace."""


def as_dense(call: Call) -> tuple[Call, Rule] | None:
    """The call on the parts of its sparse arguments, and its rule. None if it cannot be audited so."""
    arguments = {name: call.args.get(name) for name in call.op.tensors}
    sparse = {
        name: value for name, value in arguments.items() if isinstance(value, Tensor) and is_sparse(value)
    }
    others = tensors_in([value for name, value in arguments.items() if name not in sparse])
    if call.op.namespace != "aten" or not all(map(_torch.has_memory, others)):
        return None
    if any(name in call.op.written for name in sparse):
        return call, _WRITING
    reference = partial(_reference, {name: _assembler(tensor) for name, tensor in sparse.items()})
    unscaled = ("self",) if call.args.get("beta") == 0 and "self" not in sparse else ()
    # The shadow takes the real indices, which say how many values there are.
    rule = Rule(reference, exposes=_exposed, sets_shape=tuple(sparse), overwrites=unscaled)
    given = {name: parts(tensor) for name, tensor in sparse.items()}
    for part in chain(*given.values()):
        _GIVEN[part] = None
    return call.replace(**given), rule


def is_part(tensor: Tensor) -> bool:
    """The rest of its storage means nothing: `coalesce` leaves the duplicates' room uninitialised."""
    return tensor in _GIVEN


def to_dense(like: Tensor, values: Tensor, *indices: Tensor) -> Tensor:
    with _torch.below_autograd():
        assembled = _assembler(like)(values, *(index.to(values.device) for index in indices))
        # Without `coalesce`, a GPU adds duplicates in an order that changes from run to run.
        return (assembled.coalesce() if assembled.is_sparse else assembled).to_dense()


def exposes_parts(rule: Rule) -> bool:
    return rule.exposes is _exposed


register(
    "_to_sparse _to_sparse_csr _to_sparse_csc _to_sparse_bsr _to_sparse_bsc",
    Rule(partial(_reference, {}), exposes=_exposed),
)

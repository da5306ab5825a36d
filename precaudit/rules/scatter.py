"""Ops that add into indexed places."""

import torch

from precaudit.rules.call import Call, tensors_in
from precaudit.rules.registry import Results, Rule, Scale, absolute, register
from precaudit.rules.sampling import WORK, Piece, along, lanes, spread

_ADDENDS = ("source", "src", "values", "grad_output")


def _adds(call: Call) -> bool:
    plain = "replace" if call.op.base.removesuffix("_") == "scatter" else "sum"
    return call.get("reduce", default=plain) in ("sum", "add") and call.get("accumulate", default=True)


def _replaces(call: Call) -> bool:
    return not call.get("include_self", default=True) or (call.get("reduce") is None and not _adds(call))


def _scale(call: Call, results: Results) -> dict[str, Scale]:
    if not _adds(call):
        return dict.fromkeys(results, Scale(1)) if call.get("reduce") is None else {}
    # The fullest place gives the number of terms. On a GPU reading it would stall the stream, so the
    # number of indices stands in.
    indices = tensors_in(call.get("index", "indices"))
    terms = max((index.numel() for index in indices), default=1)
    if all(index.is_cpu for index in indices):
        counting = call.map(lambda t: torch.zeros_like(t) if t.is_floating_point() else t)
        ones = {name: torch.ones_like(call[name]) for name in _ADDENDS if name in call.args}
        neutral = {name: 1 for name in ("alpha", "value") if name in call.args}
        unscaled = {"scale_grad_by_freq": False} if "scale_grad_by_freq" in call.args else {}
        terms = int(counting.replace(**ones, **neutral, **unscaled).run().abs().max())
    # Every partial sum is stored, so a 16-bit result is rounded once for each term.
    return dict.fromkeys(results, Scale(terms + 2, absolute(call).run(), staged=terms + 1))


def _sample_index_add(call: Call) -> list[Piece]:
    cut = along(lanes(call["source"].shape, [call["dim"]], 8))
    return [Piece({"self": cut, "source": cut}, {"*": cut})]


def _sample_embedding(call: Call) -> list[Piece]:
    grad = call["grad_output"]
    columns = spread(grad.shape[-1], max(1, WORK // max(1, call["num_weights"], call["indices"].numel())))
    return [Piece({"grad_output": along({grad.dim() - 1: columns})}, {"*": along({1: columns})})]


register("index_add index_add_", Rule(sample=_sample_index_add, scale=_scale, sparse=True))
register("embedding_dense_backward", Rule(sample=_sample_embedding, scale=_scale, sparse=True))
register(
    "scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_",
    Rule(scale=_scale, patches=_replaces),
)
register(
    "index_put index_put_ _index_put_impl_", Rule(scale=_scale, patches=_replaces, sets_shape=("indices",))
)

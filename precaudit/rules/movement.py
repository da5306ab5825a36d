"""Ops that move, cast or create data without arithmetic."""

from dataclasses import replace
from typing import Any

import torch

from precaudit.rules import elementwise
from precaudit.rules.call import Call
from precaudit.rules.registry import Results, Rule, Scale, register
from precaudit.rules.sampling import Piece

UNINITIALISED = frozenset(
    f"aten.{name}"
    for name in ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
)
"""Ops whose results hold no values yet."""


def rounded_once(call: Call, results: Results) -> dict[str, Scale]:
    # Torch casts fp64 to a 16-bit format through fp32, which is the one extra term.
    return dict.fromkeys(results, Scale(1))


def always(call: Call) -> bool:
    return True


def _unpinned(call: Call) -> Call:
    """A shadow must hold its values when the op returns, and needs no page-locked memory."""
    return call.replace(**{name: False for name in ("non_blocking", "pin_memory") if call.args.get(name)})


def _sample_copy(call: Call) -> list[Piece] | None:
    """A sample has no dimensions left that could be laid out channels last."""
    pieces = elementwise.sample(call)
    return pieces and [replace(pieces[0], changes={"memory_format": None})]


def _constant(call: Call) -> Any:
    """Older kernels refuse to fill an fp64 tensor from a value on another device."""
    value = call["value"]
    return call["self"].copy_(value) if isinstance(value, torch.Tensor) else call.run()


COPY = Rule(
    sample=elementwise.sample,
    scale=rounded_once,
    resolve=_unpinned,
    overwrites=("self",),
    moves=True,
    elementwise=True,
)

register("copy_", COPY)
register(
    "_to_copy clone",
    Rule(sample=_sample_copy, scale=rounded_once, resolve=_unpinned, moves=True, elementwise=True),
)
register(
    """cat stack index_select gather embedding flip roll repeat tril triu tril_ triu_ take select_backward
    slice_backward slice_scatter select_scatter diagonal_backward diag_embed
    split_with_sizes_copy unbind_copy _chunk_cat pixel_shuffle pixel_unshuffle
    im2col reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
    replication_pad3d _pin_memory lift_fresh_copy""",
    Rule(scale=rounded_once, moves=True),
)
register("index", Rule(scale=rounded_once, moves=True, sets_shape=("indices",)))
register("masked_select", Rule(scale=rounded_once, moves=True, sets_shape=("mask",)))
register("index_copy index_copy_", Rule(scale=rounded_once, patches=always, moves=True))
register(
    "masked_scatter masked_scatter_",
    Rule(scale=rounded_once, patches=always, moves=True, sets_shape=("mask",)),
)
register("index_fill index_fill_", Rule(scale=rounded_once, patches=always))
register("zeros ones eye", Rule(scale=rounded_once, resolve=_unpinned, moves=True))
register(
    "zero_ zeros_like ones_like new_zeros new_ones",
    Rule(scale=rounded_once, resolve=_unpinned, overwrites=("self",), moves=True),
)
register(
    "fill_", Rule(reference=_constant, sample=elementwise.sample, scale=rounded_once, overwrites=("self",))
)
register("full_like new_full", Rule(scale=rounded_once, resolve=_unpinned, overwrites=("self",)))
register("full scalar_tensor constant_pad_nd", Rule(scale=rounded_once, resolve=_unpinned))
register("nonzero", Rule(sets_shape=("self",)))
register("repeat_interleave", Rule(sets_shape=("repeats",)))
register(
    "_unique _unique2 unique_dim unique_consecutive unique_dim_consecutive bincount",
    Rule(sets_shape=("self",)),
)

"""The fused attention kernels. None is replayed: they refuse fp64, or accept it and return NaN."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from precaudit.numerics.bounds import probable, worst_case
from precaudit.numerics.formats import FP16, FP32
from precaudit.rules import attention_dropout
from precaudit.rules.attention_math import SWALLOWING, Attention, joined
from precaudit.rules.call import Call
from precaudit.rules.registry import Results, Rule, Scale, Unsupported, register
from precaudit.rules.sampling import ALL, WORK, Grid, Piece, broadcast_cut, share_out

_GRADIENTS = ("grad_query", "grad_key", "grad_value", "grad_bias")
_BIASES = ("attn_mask", "attn_bias", "bias")
_LSE = "logsumexp"
_GRADS = ("grad_out", "grad_out_")
_UNSUPPORTED = ("seqused_k", "seqlen_k", "alibi_slopes", "block_table", "q_descale", "k_descale", "v_descale")
_MOST_SCORES = 1 << 24
"""Of one sequence's heads together. Beyond that, a sample has only some of those that share their keys."""
_BOTTOM_RIGHT = 2
"""The value of `custom_mask_type` that aligns a causal mask with the last key; 1 aligns it with the first."""


def _positions_first(call: Call) -> bool:
    """The low-level flash and efficient kernels take [batch, positions, heads, features]."""
    return call.op.base.startswith(("_flash", "_efficient", "_varlen"))


def _offsets(call: Call) -> tuple[Tensor, Tensor] | None:
    """Where each sequence of a packed batch starts."""
    q, k = (
        call.get("cum_seq_q", "cu_seqlens_q", "cu_seq_q"),
        call.get("cum_seq_k", "cu_seqlens_k", "cu_seq_k"),
    )
    return None if q is None or not q.numel() or call.op.base.startswith("_scaled") else (q, k)


def _attention(call: Call, q: Tensor, k: Tensor, v: Tensor) -> Attention:
    mask_type = call.get("custom_mask_type", default=0)
    left, right = (size if size is not None and size >= 0 else None for size in _window(call))
    flash = "varlen" in call.op.base or ("flash" in call.op.base and "cpu" not in call.op.base)
    bias = call.get(*_BIASES)
    return Attention(
        q,
        k,
        v,
        bias if bias is not None and bias.numel() else None,
        q.shape[-1] ** -0.5 if call["scale"] is None else call["scale"],
        left,
        0 if mask_type or call.get("is_causal") else right,
        k.shape[-2] - q.shape[-2] if flash or mask_type == _BOTTOM_RIGHT else 0,
        call.args.get("mask"),
        _dropout(call),
        score_roundoff=_score_roundoff(call),
        min_normal=FP16.min_normal if call["real_dtype"] is torch.float16 else 0.0,
    )


def _score_roundoff(call: Call) -> float:
    """The CPU's and CUDA's kernels keep their scores in fp32. Other vendors' may scale a 16-bit query."""
    if torch.version.hip or "overrideable" in call.op.base:
        return 1.0
    return min(1.0, worst_case(_terms(call), FP32) / (2 * _roundoff(call)))  # `staged` is 2 or more


def _roundoff(call: Call) -> float:
    return torch.finfo(call["real_dtype"]).eps / 2


def _window(call: Call) -> tuple[int | None, int | None]:
    if size := call.get("window_size"):
        return (size - 1, None) if isinstance(size, int) else tuple(size)
    return call.get("window_size_left"), call.get("window_size_right")


def _dropout(call: Call) -> float:
    return call.get("dropout_p", default=0.0)


def _spans(offsets: Tensor) -> list[slice]:
    return [slice(start, stop) for start, stop in pairwise(offsets.tolist())]


def _logsumexp_rows(call: Call, stored: Tensor) -> list[Tensor]:
    """Views of a kernel's log-sum-exp as [..., heads, positions, 1]: one, or one for each packed sequence."""
    if (offsets := _offsets(call)) is None:
        queries = call["query"].shape[1 if _positions_first(call) else 2]
        return [stored if stored.dim() == 4 else stored[..., :queries, None]]
    spans = _spans(offsets[0])
    if call.op.base.startswith("_efficient"):  # [sequences, heads, the longest's positions]
        return [stored[i : i + 1, :, : span.stop - span.start, None] for i, span in enumerate(spans)]
    by_head = stored.transpose(0, 1) if stored.dim() == 3 else stored[..., None]  # cuDNN has positions first
    return [by_head[:, span] for span in spans]


def _apply(call: Call, work: Callable[..., Sequence[Tensor | None]]) -> list[Any]:
    """Run `work` in the standard layout, and return its results in the kernel's.

    It gets an `Attention` and, in a backward pass, the gradient, the output and the log-sum-exp.
    """
    for name in _UNSUPPORTED:
        if call.get(name) is not None:
            raise Unsupported(f"fused attention with {name} has no fp64 reference")
    offsets = _offsets(call)

    def swap(t: Any) -> Any:
        return t.transpose(-3, -2) if t is not None and (offsets or _positions_first(call)) else t

    is_backward = call.op.base.endswith("_backward")
    q, k, v = (swap(call[name]) for name in ("query", "key", "value"))
    given = [swap(call.get(*_GRADS)), swap(call["out"])] if is_backward else []
    totals = _logsumexp_rows(call, call.get(_LSE, "lse")) if is_backward else []
    spans = zip(*map(_spans, offsets), strict=True) if offsets else [(ALL, ALL)]
    parts = []
    for i, (queries, keys) in enumerate(spans):
        attention = _attention(call, q[..., queries, :], k[..., keys, :], v[..., keys, :])
        parts.append(work(attention, *(t[..., queries, :] for t in given), *totals[i : i + 1]))
    if not is_backward:
        outputs, totals = zip(*parts, strict=True)  # type: ignore[assignment]
        return [swap(_joined(outputs)), totals]
    *gradients, bias = map(_joined, zip(*parts, strict=True))
    return [*map(swap, gradients), bias]


def _joined(parts: Sequence[Any]) -> Tensor | None:
    return None if parts[0] is None else joined(parts)


def _wants_bias(call: Call) -> bool:
    return bool(call.get("bias_requires_grad") or call.get("grad_input_mask", default=[False])[-1])


def _as_stored(call: Call, totals: Sequence[Tensor]) -> Tensor | None:
    """True log-sum-exps in the layout of the real one.

    Its padding stays as it is. So does the entry of a query that sees no key, which each kernel marks in its
    own way: 0, or an infinity of either sign.
    """
    real = call.args.get("real_logsumexp")
    if real is None or not real.numel():
        return None
    stored = real.to(torch.float64, copy=True)
    for place, true in zip(_logsumexp_rows(call, stored), totals, strict=True):
        is_marked = place.nan_to_num(nan=1, posinf=0, neginf=0) == 0
        torch.where((true < -SWALLOWING) & is_marked, place, true, out=place)
    return stored


def _forward(call: Call) -> Any:
    out, totals = _apply(call, Attention.forward)
    return out, _as_stored(call, totals)


def _forward_into(call: Call) -> Any:
    call["out"].copy_(_apply(call, Attention.forward)[0])


def _backward(call: Call) -> Any:
    return tuple(_apply(call, partial(Attention.backward, bias=_wants_bias(call))))


def _terms(call: Call) -> int:
    return max(call["key"].shape[-3:-1]) + max(call["query"].shape[-3:-1]) + call["query"].shape[-1] + 16


def _scale_forward(call: Call, results: Results) -> dict[str, Scale]:
    out, totals = _apply(call, partial(Attention.forward, absolute=True))
    scales = {"out": Scale(_terms(call), out, staged=2)}
    if (stored := _as_stored(call, totals)) is not None:
        # It is in fp32, but a 16-bit kernel needs its exponentials only as exact as its own format.
        rough = _roundoff(call) / probable(_terms(call), FP32)
        scales[_LSE] = Scale(_terms(call), _exposed(call, {_LSE: stored})[_LSE].abs() + rough)
    return scales


def _scale_backward(call: Call, results: Results) -> dict[str, Scale]:
    sizes = _apply(call, partial(Attention.backward, bias=_wants_bias(call), absolute=True))
    scales = {}
    for name, size in zip(_GRADIENTS, sizes, strict=True):
        scales[name] = Scale(_terms(call), size, staged=4 + _partial_sums(call, name))
    return scales


def _partial_sums(call: Call, gradient: str) -> int:
    """The CPU's kernel stores a gradient after each block of keys, or of each head's queries."""
    if "cpu" not in call.op.base:
        return 0
    (heads, queries), (key_heads, keys) = call["query"].shape[1:3], call["key"].shape[1:3]
    if gradient == "grad_query":
        return keys // 512
    block = 256 if queries >= 768 else 64 if queries >= 192 else 32
    return heads // key_heads * math.ceil(queries / block) - 1


def _with_dtype(call: Call) -> Call:
    return call.replace(real_dtype=call["query"].dtype)


def _with_mask(call: Call) -> Call:
    if not _dropout(call):
        return call
    if _offsets(call) or call["query"].dim() != 4:
        raise Unsupported(
            "the dropout mask of packed attention is drawn inside the kernel, and cannot be read"
        )
    if call.op.base.endswith("_backward"):
        return call.replace(mask=attention_dropout.recall(call.get(_LSE, "lse")))
    return call.replace(mask=attention_dropout.read(call, 1 if _positions_first(call) else 2, _BIASES))


def _resolved(call: Call) -> Call:
    return _with_dtype(_with_mask(call))


def _returned(call: Call, returned: Any) -> dict[str, Any]:
    if "mask" in call.args:
        attention_dropout.remember(returned[1], call.args["mask"])
    return {"real_logsumexp": returned[1]}


def _top_scores(call: Call) -> Tensor | None:
    """Only a bias can make them extreme."""
    bias = call.get(*_BIASES)
    return bias.amax(-1) if bias is not None and bias.numel() else None


def _exposed(call: Call, results: dict[str, Tensor]) -> dict[str, Tensor]:
    """The efficient kernel pads its log-sum-exp with infinities. The mask is a result, to be compared."""
    stored = results.get(_LSE)
    if stored is not None and stored.dim() == 3 and stored.numel() and not _offsets(call):
        unpadded = _logsumexp_rows(call, stored)[0][..., 0]
        results[_LSE] = stored if unpadded.shape == stored.shape else unpadded
    if "mask" in call.args:
        results["mask"] = call.args["mask"]
    return results


def _sample(call: Call) -> list[Piece] | None:
    """Some whole heads."""
    q, k = call["query"], call["key"]
    if q.dim() != 4 or _offsets(call) or _wants_bias(call):
        return None
    axis = 2 if _positions_first(call) else 1
    count = max(3, WORK // max(1, q.shape[3 - axis] * k.shape[3 - axis]))
    group = q.shape[axis] // k.shape[axis]
    if group == 1:
        batch, heads = share_out([len(q), q.shape[axis]], count)
        shared = heads
    else:
        (batch,), heads, shared = share_out([len(q)], count // q.shape[axis]), ALL, ALL
        if q.shape[axis] * q.shape[3 - axis] * k.shape[3 - axis] > _MOST_SCORES:
            # The last key head. Its gradient needs all the query heads that share it, and an output does not.
            taken = group if call.op.base.endswith("_backward") else min(group, count)
            heads, shared = slice(q.shape[axis] - taken, None), slice(k.shape[axis] - 1, None)
    cut, cut_of_keys = (Grid((batch, ALL, some) if axis == 2 else (batch, some)) for some in (heads, shared))
    cuts = dict.fromkeys(("query", "out", *_GRADS), cut) | {"key": cut_of_keys, "value": cut_of_keys}
    by_head = Grid((batch, heads))
    cuts |= dict.fromkeys((_LSE, "lse", "real_logsumexp", "mask"), by_head)
    for name in _BIASES:
        if call.get(name) is not None:
            cuts[name] = broadcast_cut(call[name], (batch, heads, ALL, ALL))
    return [Piece(cuts, {"*": cut, "grad_key": cut_of_keys, "grad_value": cut_of_keys, _LSE: by_head})]


_KERNELS = """_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
    _scaled_dot_product_fused_attention_overrideable _flash_attention _efficient_attention _cudnn_attention"""
_SEEDS = ("philox_seed", "philox_offset", "rng_state", "unused")
"""They stand for the dropout mask, which the reference is given instead."""

# These two are replayed. Rounding their weights explains enough of a narrower format's error to recognise it.
_PROJECTIONS = ("qkv_weight", "proj_weight")
register("_native_multi_head_attention", Rule(operands=(*_PROJECTIONS, "query", "key", "value")))
register("_transformer_encoder_layer_fwd", Rule(operands=(*_PROJECTIONS, "ffn_weight_1", "ffn_weight_2")))

_FORWARD = Rule(
    _forward,
    _sample,
    _scale_forward,
    ("out", _LSE, *[None] * 7),
    resolve=_resolved,
    drawn=_returned,
    top_scores=_top_scores,
    exposes=_exposed,
    follows=("mask",),
)
_BACKWARD = Rule(_backward, _sample, _scale_backward, _GRADIENTS, resolve=_resolved, overwrites=_SEEDS)
for _name in _KERNELS.split():
    register([_name if _name.startswith("_scaled") else f"{_name}_forward"], _FORWARD)
    register([f"{_name}_backward"], _BACKWARD)
register("torch_attn._varlen_attn", _FORWARD)
register("torch_attn._varlen_attn_backward", _BACKWARD)
register(
    "torch_attn._varlen_attn_out _flash_attention_forward_no_dropout_inplace",
    Rule(_forward_into, None, _scale_forward, (None,), resolve=_with_dtype, overwrites=("out",)),
)

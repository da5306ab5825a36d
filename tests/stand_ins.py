"""CPU kernels for ops that only CUDA has, written without precaudit's rules.

Like the real ones they are of no use in fp64. Autograd reaches them through torch's own formulas, and
attention's results take their shapes and strides from torch's meta kernels.
"""

from contextlib import contextmanager

import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from precaudit import _torch

aten = torch.ops.aten
KERNELS = {}


@contextmanager
def installed():
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in KERNELS.items():
        library.impl(name, _by_name(getattr(aten, name).default, kernel), "CPU")
    try:
        yield
    finally:
        _torch.destroy_library(library)


def _by_name(func, kernel):
    arguments = _torch.schema(func).arguments

    def run(*args, **kwargs):
        named = {a.name: a.default_value for a in arguments if a.has_default_value()}
        named |= dict(zip((a.name for a in arguments), args, strict=False)) | kwargs
        assert not any(getattr(t, "dtype", None) is torch.float64 for t in tree_leaves(named))
        return kernel(func, named)

    return run


def kernel(*names):
    def register(function):
        KERNELS.update(dict.fromkeys(names, function))
        return function

    return register


def _vjp(function, inputs, grads):
    with _torch.autograd_restored():
        inputs = [t.detach().float().requires_grad_() for t in inputs]
        pairs = [(out, g.float()) for out, g in zip(function(*inputs), grads, strict=False) if g is not None]
        return torch.autograd.grad([out for out, _ in pairs], inputs, [g for _, g in pairs])


def _first(a, *names):
    return next((a[name] for name in names if name in a), None)


def visible(queries, keys, *, lower_right, causal, left=None, right=None):
    """Which keys each query sees."""
    mask, diagonal = torch.ones(queries, keys, dtype=torch.bool), keys - queries if lower_right else 0
    if causal:
        mask = (causal_lower_right if lower_right else causal_upper_left)(queries, keys)._materialize()
    if left is not None and left >= 0:
        mask = mask.triu(diagonal - left)
    return mask.tril(diagonal + right) if right is not None and right >= 0 else mask


def _attend(func, a, q, k, v, bias=None):
    name = func.name()
    starts = _first(a, "cum_seq_q", "cu_seqlens_q"), _first(a, "cum_seq_k", "cu_seqlens_k")
    packed = "_scaled" not in name and starts[0] is not None
    swapped = packed or "::_flash" in name or "::_efficient" in name
    if swapped:
        q, k, v = (t.transpose(-3, -2) for t in (q, k, v))
    k, v = (t.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for t in (k, v))
    lengths = (
        zip(*(s.diff().tolist() for s in starts), strict=True) if packed else [(q.shape[-2], k.shape[-2])]
    )
    options = {
        "lower_right": "flash" in name or a.get("custom_mask_type") == 2,
        "causal": a.get("is_causal") or a.get("custom_mask_type"),
        "left": a["window_size"] - 1 if a.get("window_size") else a.get("window_size_left"),
        "right": a.get("window_size_right"),
    }
    mask = torch.block_diag(*(visible(*sizes, **options) for sizes in lengths))
    scores = q @ k.mT * (a["scale"] or q.shape[-1] ** -0.5) + (0 if bias is None else bias)
    scores = scores.masked_fill(~mask, -torch.inf)
    out = scores.softmax(-1) @ v
    return out.transpose(-3, -2) if swapped else out, scores.logsumexp(-1)


def _operands(a):
    found = a["query"], a["key"], a["value"], _first(a, "attn_bias", "bias")
    return [t for t in found if t is not None]


_SDPA = [f"_scaled_dot_product_{name}_attention" for name in ("flash", "efficient", "cudnn")]


@kernel(*_SDPA, "_flash_attention_forward", "_efficient_attention_forward")
def _attention(func, a):
    shapes = func(**tree_map_only(torch.Tensor, lambda t: t.to("meta"), a))
    out, total, *rest = tree_map_only(torch.Tensor, lambda t: torch.full_like(t, 7, device="cpu"), shapes)
    values, logsumexp = _attend(func, a, *(t.float() for t in _operands(a)))
    if total.dim() == 4:
        total.copy_(logsumexp[..., None])
    elif total.numel():
        total.fill_(torch.inf)[..., : logsumexp.shape[-1]] = logsumexp
    return out.copy_(values), total, *rest


@kernel(*(f"{name}_backward" for name in (*_SDPA, "_flash_attention", "_efficient_attention")))
def _attention_backward(func, a):
    grads = _vjp(lambda *t: _attend(func, a, *t)[:1], _operands(a), [_first(a, "grad_out", "grad_out_")])
    grads = [grad.to(a["query"].dtype) for grad in grads]
    wants_bias = a.get("bias_requires_grad") or a.get("grad_input_mask", [False])[-1]
    return (*grads[:3], grads[3] if wants_bias else None)[: len(_torch.schema(func).returns)]


def _recur(a, x, hx, *rest):
    function = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)[a["mode"]]
    state, weights = ((hx, rest[0]), rest[1:]) if a["mode"] == 2 else (hx, rest)
    options = weights, a["weight_stride0"] >= 4, a["num_layers"], 0.0, True, a["bidirectional"]
    before = _torch.set_onednn_enabled(False)
    try:
        if a["batch_sizes"]:
            return function(x, torch.tensor(a["batch_sizes"]), state, *options)
        return function(x, state, *options, a["batch_first"])
    finally:
        _torch.set_onednn_enabled(before)


def _rnn_inputs(a):
    return [t for t in (a["input"], a["hx"], a["cx"], *a["weight"]) if t is not None]


@kernel("_cudnn_rnn")
def _rnn(func, a):
    out, hy, *cy = tree_map(torch.clone, _recur(a, *_rnn_inputs(a)))
    buffer = torch.cat([w.flatten() for w in a["weight"]])
    return out, hy, cy[0] if cy else torch.empty(0), torch.ones(64, dtype=torch.uint8), buffer


@kernel("_cudnn_rnn_backward")
def _rnn_backward(func, a):
    dx, dh, *rest = _vjp(
        lambda *t: _recur(a, *t), _rnn_inputs(a), [a[f"grad_{n}"] for n in ("output", "hy", "cy")]
    )
    dc = rest.pop(0) if a["mode"] == 2 else None
    flat = torch.cat([g.flatten() for g in rest]).split([g.numel() for g in rest])  # views of one buffer
    return dx, dh, dc, [part.view(g.shape) for part, g in zip(flat, rest, strict=True)]


def _rows(x):
    """[values, channels], in fp32."""
    return x.float().movedim(1, -1).reshape(-1, x.shape[1])


def _like(rows, x):
    return torch.empty_like(x).copy_(rows.view(x.movedim(1, -1).shape).movedim(-1, 1))


def _track(a, momentum, mean, var):
    for name, fresh in (("running_mean", mean), ("running_var", var)):
        if a[name] is not None:
            a[name].data.mul_(1 - momentum).add_(momentum * fresh)


@kernel("batch_norm_stats")
def _stats(func, a):
    rows = _rows(a["input"])
    return rows.mean(0), 1 / (rows.var(0, correction=0) + a["eps"]).sqrt()


@kernel("batch_norm_gather_stats_with_counts")
def _gather(func, a):
    mean = squares = n = 0
    for m, invstd, count in zip(a["mean"], a["invstd"], a["counts"], strict=True):
        squares = squares + (invstd**-2 - a["eps"]) * count + (m - mean) ** 2 * n * count / (n + count)
        mean, n = (n * mean + count * m) / (n + count), n + count
    _track(a, a["momentum"], mean, squares / (n - 1))
    return mean, 1 / (squares / n + a["eps"]).sqrt()


@kernel("batch_norm_elemt")
def _elemt(func, a):
    return _like(a["weight"] * (_rows(a["input"]) - a["mean"]) * a["invstd"] + a["bias"], a["input"])


@kernel("batch_norm_backward_reduce")
def _reduce(func, a):
    dy = _rows(a["grad_out"])
    dot = (dy * (_rows(a["input"]) - a["mean"])).sum(0)
    return dy.sum(0), dot, dot * a["invstd"], dy.sum(0)


@kernel("batch_norm_backward_elemt")
def _backward_elemt(func, a):
    n, centred = a["count"].sum(), _rows(a["input"]) - a["mean"]
    rows = _rows(a["grad_out"]) - a["sum_dy"] / n - centred * a["invstd"] ** 2 * a["sum_dy_xmu"] / n
    return _like(rows * a["invstd"] * a["weight"], a["input"])


@kernel("cudnn_batch_norm")
def _batch_norm(func, a):
    rows, saved = _rows(a["input"]), (torch.empty(0), torch.empty(0))
    mean, var = a["running_mean"], a["running_var"]
    if a["training"]:
        mean, var = rows.mean(0), rows.var(0, correction=0)
        _track(a, a["exponential_average_factor"], mean, rows.var(0))
        saved = mean, 1 / (var + a["epsilon"]).sqrt()  # "save_var" is the inverse deviation
    out = (rows - mean) / (var + a["epsilon"]).sqrt() * a["weight"] + a["bias"]
    return _like(out, a["input"]), *saved, torch.empty(0, dtype=torch.uint8)


@kernel("cudnn_batch_norm_backward")
def _batch_norm_backward(func, a):
    a |= {"grad_out": a["grad_output"], "mean": a["save_mean"], "invstd": a["save_var"]}
    a["sum_dy"], a["sum_dy_xmu"], *grads = _reduce(func, a)
    return _backward_elemt(func, a | {"count": torch.tensor(len(_rows(a["input"])))}), *grads

"""The rules for CUDA's kernels: on the CPU with stand-ins and recordings, and on a GPU if there is one."""

import copy
import json
from pathlib import Path

import pytest
import stand_ins
import torch
import torch.nn.functional as F
from common import gap
from recorded import measure_op
from safetensors import safe_open
from stand_ins import visible
from standin import expect_on_a_gpu
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

import precaudit
from precaudit.capture.intercept.patches import Method

aten = torch.ops.aten
H100 = safe_open(Path(__file__).parents[1] / "data" / "h100_vectors.safetensors", "pt")
INDEX = json.loads(H100.metadata()["index"])
NORMS = [name for name, case in INDEX.items() if case["op"] == "batch_norm"]
recorded = H100.get_tensor
real_gpu = pytest.mark.real_gpu
"""The stand-in device has no such kernel. The `cpu` case has one, from `stand_ins`."""


@pytest.fixture(autouse=True)
def kernels():
    with stand_ins.installed():
        yield


def check(function, oracle, inputs, op, *, bounded=True):
    """The shadows of `function` and its gradients equal `oracle`'s in fp64, and no bound is broken."""
    wide = [t.detach().cpu().double().requires_grad_() for t in inputs]
    true = tree_leaves(oracle(*wide))
    roots = [t for t in true if t.requires_grad]
    seeds = [torch.randn(t.shape).to(inputs[0]) for t in roots]
    true += torch.autograd.grad(roots, wide, [seed.cpu().double() for seed in seeds])
    inputs = [t.detach().requires_grad_() for t in inputs]
    with precaudit.trace(quiet=True) as run:
        outputs = tree_leaves(function(*inputs))
        grads = torch.autograd.grad([t for t in outputs if t.requires_grad], inputs, seeds)
        shadows = [run.shadow(t).cpu() for t in (*outputs, *grads)]
    assert not run.unaudited
    assert max(gap(shadow, want) for shadow, want in zip(shadows, true, strict=True)) < 1e-13
    records = [record for record in run.ops if op in record.site.op]
    assert {record.site.phase for record in records} == {"forward", "backward"}
    for record in records:
        if bounded:
            assert record.bound.worst_case <= 1 and record.bound.probable <= 1, record
        else:
            assert record.own.rel < 64 * precaudit.FORMATS[record.effective_format].eps, record


def plain_attention(mask, swapped=False, scale=None):
    def oracle(q, k, v, bias=None):
        q, k, v = (t.transpose(-3, -2) if swapped else t for t in (q, k, v))
        total = mask if bias is None else bias.masked_fill(~mask, -torch.inf)
        with sdpa_kernel(SDPBackend.MATH):
            out = F.scaled_dot_product_attention(q, k, v, total, scale=scale, enable_gqa=True)
        return out.transpose(-3, -2) if swapped else out

    return oracle


def heads(device, *, swapped=False, kv_heads=4):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    shapes = (3, 4, 64, 16), (3, kv_heads, 128, 16), (3, kv_heads, 128, 16)
    tensors = [torch.randn(shape).to(device, dtype) for shape in shapes]
    return [t.transpose(1, 2).contiguous() if swapped else t for t in tensors]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "backend",
    ["flash", "flash_grouped", "efficient", "efficient_bias", pytest.param("cudnn", marks=real_gpu)],
)
def test_scaled_dot_product_kernels(backend, causal, device, request):
    def function(q, k, v, bias=None):
        if "flash" in backend:
            return aten._scaled_dot_product_flash_attention(q, k, v, 0.0, causal, scale=0.2)[0]
        kernel = getattr(aten, f"_scaled_dot_product_{backend.partition('_')[0]}_attention")
        return kernel(q, k, v, bias, True, 0.0, causal, scale=0.2)[0]

    if backend == "efficient_bias" and causal:
        expect_on_a_gpu(request, device, "it leaves a part of the bias's gradient unwritten")
    inputs = heads(device, kv_heads=2 if "grouped" in backend else 4)
    inputs += [torch.randn(3, 4, 64, 128).to(inputs[0])] if "bias" in backend else []
    mask = visible(64, 128, lower_right="flash" in backend, causal=causal)
    check(function, plain_attention(mask, scale=0.2), inputs, "attention")


@pytest.mark.parametrize(("left", "right"), [(None, None), (9, 0), (5, 3), (-1, -1)])
@real_gpu
def test_flash_attention_with_a_window(left, right, device):
    def function(q, k, v):
        window = {"window_size_left": left, "window_size_right": right}
        return aten._flash_attention_forward(q, k, v, None, None, 64, 128, 0.0, False, False, **window)[0]

    mask = visible(64, 128, lower_right=True, causal=False, left=left, right=right)
    check(function, plain_attention(mask, swapped=True), heads(device, swapped=True), "attention")


@real_gpu
def test_flash_attention_on_packed_sequences(device):
    starts = torch.tensor([0, 40, 47, 100], dtype=torch.int32, device=device)
    mask = torch.block_diag(*(torch.ones(n, n, dtype=torch.bool).tril() for n in (40, 7, 53)))
    inputs = [t[0, :100] for t in heads(device, swapped=True)[1:] * 2][:3]
    check(
        lambda *qkv: aten._flash_attention_forward(*qkv, starts, starts, 53, 53, 0.0, True, False)[0],
        plain_attention(mask, swapped=True),
        [t.clone() for t in inputs],
        "attention",
    )


@pytest.mark.parametrize("mask_type", [0, 1, 2])
@real_gpu
def test_efficient_attention_aligns_its_mask(mask_type, device):
    def function(q, k, v):
        return aten._efficient_attention_forward(q, k, v, None, None, None, None, None, 0.0, mask_type, True)[
            0
        ]

    mask = visible(64, 128, lower_right=mask_type == 2, causal=mask_type)
    check(function, plain_attention(mask, swapped=True), heads(device, swapped=True), "attention")


def test_attention_holds_no_whole_score_matrix(monkeypatch):
    sizes = []
    monkeypatch.setattr("precaudit.rules.attention_math._CHUNK", 4096)
    inputs, oracle = heads("cpu"), plain_attention(visible(64, 128, lower_right=False, causal=True))
    with Method(torch.Tensor, "amax").wrapped(
        lambda amax: lambda t, *a, **k: sizes.append(t.shape) or amax(t, *a, **k)
    ):
        check(lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True), oracle, inputs, "attention")
    scores = [size for size in sizes if len(size) == 4 and size[-2] <= 64]  # the keys have 128 rows
    assert 0 < max(size.numel() for size in scores) <= 4096


RNNS = {
    "lstm": (2, lambda: nn.LSTM(6, 8, 2, bidirectional=True, batch_first=True)),
    "lstm_projected": (2, lambda: nn.LSTM(6, 8, 2, proj_size=4)),
    "lstm_projected_no_bias": (2, lambda: nn.LSTM(6, 8, bias=False, proj_size=4)),
    "gru": (3, lambda: nn.GRU(6, 8, 2, bidirectional=True)),
    "tanh": (1, lambda: nn.RNN(6, 8, bias=False, batch_first=True)),
    "relu": (0, lambda: nn.RNN(6, 8, 3, nonlinearity="relu")),
}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", RNNS)
def test_cudnn_rnn(name, packed, device):
    mode, rnn = RNNS[name][0], RNNS[name][1]()
    names, cells = [name for name, _ in rnn.named_parameters()], rnn.num_layers * (1 + rnn.bidirectional)
    sizes = [3, 3, 2, 1] if packed else []
    x = torch.randn(9, 6) if packed else torch.randn(3, 5, 6) if rnn.batch_first else torch.randn(5, 3, 6)
    states = [torch.randn(cells, 3, rnn.proj_size or 8), torch.randn(cells, 3, 8)][: 1 + (mode == 2)]

    def function(x, *rest):
        (h, c), weights = (*rest[: len(states)], None)[:2], rest[len(states) :]
        shape = mode, 8, rnn.proj_size, rnn.num_layers, rnn.batch_first and not packed
        options = 0.0, True, rnn.bidirectional, sizes, None
        found = aten._cudnn_rnn(x, weights, len(weights) // cells, None, h, c, *shape, *options)
        return found[: 1 + len(states)]

    def oracle(x, *rest):
        x = nn.utils.rnn.PackedSequence(x, torch.tensor(sizes)) if packed else x
        weights = dict(zip(names, rest[len(states) :], strict=True))
        out, end = torch.func.functional_call(
            copy.deepcopy(rnn), weights, (x, rest[:2] if mode == 2 else rest[0])
        )
        return out.data if packed else out, end

    check(function, oracle, [t.to(device) for t in (x, *states, *rnn.parameters())], "rnn", bounded=False)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("training", [True, False])
@real_gpu
def test_cudnn_batch_norm(training, layout, device):
    running = torch.randn(96), torch.rand(96) + 0.5
    ours, theirs = [t.to(device, copy=True) for t in running], [t.double() for t in running]
    x = (torch.randn(8, 96, 9, 9) + 1).contiguous(memory_format=layout)
    check(
        lambda x, w, b: (aten.cudnn_batch_norm(x, w, b, *ours, training, 0.3, 1e-3)[0], *ours),
        lambda x, w, b: (F.batch_norm(x, *theirs, w, b, training, 0.3, 1e-3), *theirs),
        [t.to(device) for t in (x, torch.randn(96), torch.randn(96))],
        "batch_norm",
    )


def synchronised(shards, grads, weight, bias, running):
    """What `torch.nn.SyncBatchNorm` does on each rank, with a stack and a sum for its collectives."""
    counts = weight.new_tensor([x[:, 0].numel() for x in shards])
    means, invstds = map(torch.stack, zip(*(torch.batch_norm_stats(x, 1e-5) for x in shards), strict=True))
    both = torch.batch_norm_gather_stats_with_counts(shards[0], means, invstds, *running, 0.1, 1e-5, counts)
    pairs = list(zip(grads, shards, strict=True))
    sums = [torch.batch_norm_backward_reduce(*pair, *both, weight, True, True, True) for pair in pairs]
    sum_dy, sum_dy_xmu, dweight, dbias = (torch.stack(parts).sum(0) for parts in zip(*sums, strict=True))
    dx = [torch.batch_norm_backward_elemt(*p, *both, weight, sum_dy, sum_dy_xmu, counts.int()) for p in pairs]
    y = [torch.batch_norm_elemt(x, weight, bias, *both, 1e-5) for x in shards]
    return torch.cat(y), torch.cat(dx), dweight, dbias, *running


def check_synchronised(x, dy, weight, bias, sizes, device):
    wide = [t.double().requires_grad_() for t in (x, weight, bias)]
    running = [torch.zeros_like(weight).double(), torch.ones_like(weight).double()]
    moved = [t.float().to(device) for t in (x, dy, weight, bias, *running)]
    y = F.batch_norm(wide[0], *running, *wide[1:], True)
    true = y, *torch.autograd.grad(y, wide, dy.double()), *running
    with precaudit.trace(quiet=True) as run:
        results = synchronised(moved[0].split(sizes), moved[1].split(sizes), *moved[2:4], moved[4:])
        shadows = [run.shadow(t).cpu() for t in results]
    assert not run.unaudited and max(map(gap, shadows, true)) < 1e-11
    records = [op for op in run.ops if "batch_norm" in op.site.op]
    assert len({op.site.op for op in records}) == 5
    assert all(op.bound.worst_case <= 1 and op.bound.probable <= 1 for op in records)
    return records, results, shadows


def test_sync_batch_norm_is_sampled_by_channel(device):
    x, dy = torch.randn(2, 12, 96, 12, 12)
    records = check_synchronised(x + 1, dy, *torch.randn(2, 96), [8, 4], device)[0]
    assert all(op.own.sampled for op in records if "gather" not in op.site.op)


@pytest.mark.parametrize("name", NORMS)
def test_sync_batch_norm_against_the_h100(name, device):
    inputs = [recorded(f"{name}.{part}") for part in ("x", "dy", "weight", "bias")]
    _, results, shadows = check_synchronised(*inputs, INDEX[name]["rank_batch_sizes"], device)
    parts = ("y", "dx", "dweight", "dbias", "running_mean", "running_var")
    for part, result, shadow in zip(parts, results, shadows, strict=True):
        ranks = [recorded(f"{name}.sync{rank}.{part}") for rank in (0, 1)]
        real = torch.cat(ranks) if part in parts[:2] else sum(ranks) if part[0] == "d" else ranks[0]
        assert gap(real, shadow) < 16 * max(gap(result.cpu(), shadow), 2.0**-24), part


@pytest.mark.parametrize("name", NORMS)
def test_the_h100s_batch_norm_is_within_its_bounds(name):
    x, dy, weight, bias = (recorded(f"{name}.{part}") for part in ("x", "dy", "weight", "bias"))
    y, *grads = (recorded(f"{name}.single.{part}") for part in ("y", "dx", "dweight", "dbias"))
    var, mean = torch.var_mean(x.double(), (0, 2), correction=0)
    saved = mean.float(), (var + 1e-5).rsqrt().float()
    forward, backward = (
        (x, weight, bias, None, None, True, 0.1, 1e-5),
        (x, dy, weight, None, None, *saved, 1e-5),
    )
    records = measure_op(aten.cudnn_batch_norm.default, forward, None, (y, *saved, None))
    records += measure_op(aten.cudnn_batch_norm_backward.default, (*backward, torch.empty(0)), None, grads)
    assert len(records) == 4 and all(op.bound.worst_case <= 1 and op.bound.probable <= 1 for op in records)


@pytest.mark.parametrize("mode", ["fp32", "tf32", "bf16", "fp16"])
@pytest.mark.parametrize("name", [name for name in INDEX if name not in NORMS])
def test_the_h100s_format_is_read_from_its_numbers(name, mode):
    case, out = INDEX[name], recorded(f"{name}.{mode}")
    a, b = (recorded(f"{name}.{part}").to(out.dtype) for part in ("ab" if case["op"] == "mm" else "xw"))
    if case["op"] == "mm":
        (op,) = measure_op(aten.mm.default, (a, b), None, out)
    else:
        options = None, [1, 1], [case["padding"]] * 2, [1, 1], False, [0, 0], 1
        (op,) = measure_op(aten.convolution.default, (a, b, *options), None, out)
    stayed_fp32 = mode == "tf32" and name in ("mm_1x256x256", "conv_32x8x3")
    assert op.effective_format == ("fp32" if stayed_fp32 else mode)
    assert (op.split.operand_rounding > 0) == (op.effective_format == "tf32")
    assert op.bound.worst_case <= 1 and op.bound.probable <= 1


@pytest.mark.parametrize("eps", [None, 1e-3])
def test_fused_rms_norm(eps):
    x, weight = (torch.randn(5, 4, 6) * 1e-3).requires_grad_(), torch.randn(4, 6, requires_grad=True)
    out, grad = F.rms_norm(x, [4, 6], weight, eps), torch.randn(5, 4, 6)
    rstd = (x.square().mean((1, 2), keepdim=True) + (eps or 2.0**-23)).rsqrt()
    records = measure_op(aten._fused_rms_norm.default, (x, [4, 6], weight, eps), None, (out, rstd))
    arguments, grads = (
        (grad, x, [4, 6], rstd, weight, [True, True]),
        torch.autograd.grad(out, (x, weight), grad),
    )
    records += measure_op(aten._fused_rms_norm_backward.default, arguments, None, grads)
    assert len(records) == 3 and all(op.bound.worst_case <= 1 and op.own.rel < 1e-6 for op in records)

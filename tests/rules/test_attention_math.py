"""Attention in chunks that skip the keys which they do not see, against the whole matrix of scores."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import precaudit
from precaudit.rules import attention, attention_math
from precaudit.rules.attention_math import Attention


def whole(q, k, v, bias, left, right, shift, kept):
    k, v = (t.repeat_interleave(2, 1) for t in (k, v))
    ahead = torch.arange(k.shape[2]) - torch.arange(q.shape[2])[:, None] - shift
    hidden = (ahead > (99 if right is None else right)) | (ahead < -(99 if left is None else left))
    blind = hidden.all(1, keepdim=True)
    scores = (q @ k.mT * 0.3 + bias).masked_fill(hidden & ~blind, -torch.inf)
    return (scores.softmax(3) * kept * 2 @ v).masked_fill(blind, 0), scores.logsumexp(3, True).masked_fill(
        blind, -torch.inf
    )


@pytest.mark.parametrize(("left", "right"), [(None, None), (None, 0), (3, 0), (0, 2), (4, None), (0, 0)])
@pytest.mark.parametrize(("queries", "keys", "shift"), [(17, 17, 0), (9, 20, 11), (20, 9, -11), (20, 9, 0)])
@pytest.mark.parametrize("bias_shape", [(None, None), (1, None), (None, 1)], ids=str)
@pytest.mark.parametrize("step", [1, 4, 32])
def test_chunks_give_the_whole(left, right, queries, keys, shift, bias_shape, step, monkeypatch):
    monkeypatch.setattr(attention_math, "_CHUNK", step * 4 * keys)
    torch.manual_seed(0)
    shapes = (
        (1, 4, queries, 5),
        (1, 2, keys, 5),
        (1, 2, keys, 3),
        (bias_shape[0] or queries, bias_shape[1] or keys),
    )
    given = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    kept = torch.rand(1, 4, queries, keys) < 0.5
    out, total = whole(*given, left, right, shift, kept)
    grad = torch.randn_like(out)
    expected = out, total, *torch.autograd.grad(out, given, grad)
    with torch.no_grad():
        chunked = Attention(*given, 0.3, left, right, shift, kept, 0.5)
        found = *chunked.forward(), *chunked.backward(grad, out, total, bias=True)
        sizes = (
            chunked.forward(absolute=True)[0],
            *chunked.backward(grad, out, total, bias=True, absolute=True),
        )
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-13)
    assert all((size + 1e-13 >= x.abs()).all() for size, x in zip(sizes, (out, *expected[2:]), strict=True))


def test_causal_attention_skips_most_hidden_scores():
    q, flops = torch.zeros(1, 1, 1024, 4, dtype=torch.float64), []
    for right in (None, 0):
        with FlopCounterMode(display=False) as counter:
            Attention(q, q, q, None, 1.0, right=right).forward()
        flops.append(counter.get_total_flops())
    assert flops[1] == flops[0] * 5 // 8


def test_a_long_sequence_is_sampled_by_the_heads_of_one_key_head(monkeypatch):
    monkeypatch.setattr(attention, "_MOST_SCORES", 1000)
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, heads, 160, 8, requires_grad=True) for heads in (8, 2, 2))
    with precaudit.trace(quiet=True) as run:
        F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).square().sum().backward()
    ops = {op.output: op for op in run.ops if "attention" in op.site.op}
    assert not run.unaudited and not run.findings
    assert [ops[name].own.measured for name in ("logsumexp", "grad_key")] == [3 * 160, 160 * 8]
    assert all(op.own.sampled and 0 < op.own.rel < 1e-6 for op in ops.values())

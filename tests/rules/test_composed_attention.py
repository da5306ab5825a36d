"""Attention that is put together from blocks of keys, by the kernel's log-sum-exp."""

import pytest
import torch
import torch.nn.functional as F
from common import traced_call

import precaudit

FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def whole(q, k, v, grad):
    inputs = [t.detach().requires_grad_() for t in (q, k, v)]
    out = F.scaled_dot_product_attention(*inputs)
    return out, *torch.autograd.grad(out, inputs, grad)


def in_two_blocks(q, k, v, grad, *, merged_output=True):
    keys, values = k.chunk(2, 2), v.chunk(2, 2)
    (first, first_total), (second, second_total) = map(FORWARD, (q, q), keys, values)
    total = torch.logaddexp(first_total, second_total)
    out = torch.lerp(first.float(), second.float(), (second_total - total).exp()[..., None]).to(q.dtype)
    given = (out, out) if merged_output else (first, second)
    one, two = (
        BACKWARD(grad, q, *block, total, 0.0, False) for block in zip(keys, values, given, strict=True)
    )
    return out, one[0] + two[0], torch.cat([one[1], two[1]], 2), torch.cat([one[2], two[2]], 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("merged_output", [True, False])
def test_the_backward_kernel_is_held_to_the_statistics_that_it_is_given(dtype, merged_output):
    inputs = torch.randn(4, 1, 2, 48, 16).to(dtype)
    composed = traced_call(lambda: in_two_blocks(*inputs, merged_output=merged_output))
    diff = precaudit.compare(traced_call(lambda: whole(*inputs)), composed)
    assert not composed.unaudited and not composed.findings and diff.cause != "wrong_kernel"
    assert diff.verdict in (
        ("reduction_order", "reduced_precision") if merged_output else ("different_math",)
    )

"""One process against ranks that each hold some of the experts."""

import layout_kit as kit
import torch
import torch.distributed as dist
from layout_kit import (
    assert_bug,
    assert_rounding,
    data,
    share,
    traced,
)
from torch import nn

from benchmarks.layouts import experts
from precaudit import compare


def test_experts_that_each_rank_numbers_from_zero(on_ranks):
    one = experts.single("fp32")
    assert_rounding(compare(one, on_ranks(experts.parallel, "fp32", None)))
    diff = compare(one, on_ranks(experts.parallel, "fp32", "experts' gradients not divided"))
    assert_bug(diff, "gradient_scale", "moe.experts.0.0")


class Experts(nn.Module):
    """Each expert has rows of its own."""

    def __init__(self, layers, order):
        super().__init__()
        self.experts, self.order = nn.ModuleList(layers), order

    def forward(self, x):
        return torch.cat([self.experts[i](rows) for i, rows in zip(self.order, x.split(2), strict=True)])


def swapped_experts():
    torch.manual_seed(0)
    layers, x = [nn.Linear(kit.WIDTH, kit.WIDTH) for _ in range(4)], data()[0]
    if dist.is_initialized():
        model, x = Experts(layers[share(4)], (1, 0) if dist.get_rank() else (0, 1)), x[share(kit.ROWS)]
    else:
        model = Experts(layers, range(4))
    return traced(model, lambda: model(x), None)


def test_experts_that_one_rank_swaps_have_their_origin_there(on_ranks):
    diff = compare(swapped_experts(), on_ranks(swapped_experts))
    assert (diff.verdict, diff.origin.rank) == ("different_math", 1), diff

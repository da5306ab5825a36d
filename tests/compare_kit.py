"""What the tests of `compare` share."""

import torch
from torch import nn

BF16 = torch.bfloat16
ROUNDING = ("reduction_order", "reduced_precision")


class Apply(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


def outcome(diff):
    return str(diff.verdict), diff.cause

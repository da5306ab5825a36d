"""The same layers under other numbers. A number says nothing about which layer it is."""

from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import precaudit
from precaudit import compare

ARRANGEMENTS = {
    "shifted": lambda layers: nn.Sequential(nn.Identity(), *layers),
    "with a gap": lambda layers: nn.Sequential(layers[0], *(nn.Identity() for _ in range(3)), *layers[1:]),
    "nested": lambda layers: nn.Sequential(
        nn.Sequential(*layers[:3]), nn.Sequential(*layers[3:6]), layers[6]
    ),
    "reversed": lambda layers: nn.Sequential(OrderedDict(zip("6543210", layers, strict=True))),
}


def layers(eps=1e-5, bias=0.0):
    torch.manual_seed(0)
    first = nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU()
    second = nn.Linear(16, 16), nn.LayerNorm(16, eps), nn.Tanh()
    second[0].bias.data += bias
    return [*first, *second, nn.Linear(16, 4)]


def trained(model):
    generator = torch.Generator().manual_seed(1)
    x, y = torch.randn(8, 8, generator=generator), torch.randint(4, (8,), generator=generator)
    with precaudit.trace(model, quiet=True) as run:
        F.cross_entropy(model(x), y).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    return run


@pytest.mark.parametrize("arrangement", ARRANGEMENTS)
@pytest.mark.parametrize(
    ("change", "verdict", "cause"),
    [
        ({}, "identical", None),
        ({"eps": 1e-3}, "different_math", "different_arguments"),
        ({"bias": 0.1}, "different_inputs", None),
    ],
)
def test_layers_under_other_numbers(arrangement, change, verdict, cause):
    runs = trained(nn.Sequential(*layers())), trained(ARRANGEMENTS[arrangement](layers(**change)))
    for diff in (compare(*runs), compare(*runs[::-1])):
        assert (diff.verdict, diff.cause, diff.warnings) == (verdict, cause, ()), diff

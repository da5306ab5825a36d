"""A run that ends in NaN, and the finding that names its cause."""

import torch
from torch import nn

import precaudit

if __name__ == "__main__":
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10)).half()
    x, y = torch.randn(256, 32).half(), torch.randint(10, (256,))
    optimizer = torch.optim.Adam(model.parameters())

    with precaudit.trace(model, quiet=True) as run:
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    print(run)
    assert run.findings[0].site.phase == "optimizer"

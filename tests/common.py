"""Small models and training loops that the tests share."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn

import precaudit


def net(*, norm=False, act=None, dropout=0.0, seed=0):
    torch.manual_seed(seed)
    layers = OrderedDict(
        up=nn.Linear(24, 48),
        norm=nn.BatchNorm1d(48) if norm else nn.Identity(),
        act=act or nn.Tanh(),
        drop=nn.Dropout(dropout),
        down=nn.Linear(48, 7),
    )
    return nn.Sequential(layers)


def data(rows=64, *, padded=0, seed=3):
    """Features and labels; the first `padded` labels are ignored."""
    rng = torch.Generator().manual_seed(seed)
    x, y = torch.randn(rows, 24, generator=rng), torch.randint(7, (rows,), generator=rng)
    y[:padded] = -100
    return x, y


def loss_of(model, batch):
    return F.cross_entropy(model(batch[0]).float(), batch[1])


def autocast(dtype, device="cpu"):
    return torch.autocast(device, dtype, enabled=dtype is not None)


def fit(model, batch, *, steps=1, parts=1, dtype=None, optimizer=None, loss_fn=loss_of):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        for part in zip(*(t.chunk(parts) for t in batch), strict=True):
            with autocast(dtype, batch[0].device.type):
                loss = loss_fn(model, part)
            loss.item()
            (loss / parts).backward()
        optimizer.step()


def traced_fit(model, batch, **options):
    with precaudit.trace(model, quiet=True) as run:
        fit(model, batch, **options)
    return run


def traced_call(fn, model=None, **options):
    """Trace one call, and watch what it returns."""
    with precaudit.trace(model, quiet=True, **options) as run:
        precaudit.watch("out", fn())
    return run


def gap(a, b):
    return ((a - b).norm() / b.norm()).item()

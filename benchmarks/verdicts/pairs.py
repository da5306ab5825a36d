"""Making a pair: run a is plain; run b has a harmless rewrite and, in half of the pairs, one planted bug."""

import math
import random
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import precaudit
from benchmarks.verdicts.models import ARCHITECTURES, CLASSES, ROWS, Attention

MODES = ("fp32", "tf32", "bf16", "fp16")


@dataclass
class Program:
    model: nn.Module
    x: torch.Tensor
    y: torch.Tensor
    mode: str | None
    parts: int = 1
    loss: Callable = F.cross_entropy
    options: dict = field(default_factory=lambda: {"lr": 0.05, "momentum": 0.9, "foreach": False})

    def train(self, steps=2):
        """Returns the results that the other methods compare: the last gradients and the parameters."""
        optimizer = torch.optim.SGD(self.model.parameters(), **self.options)
        for _ in range(steps):
            optimizer.zero_grad()
            for x, y in zip(self.x.chunk(self.parts), self.y.chunk(self.parts), strict=True):
                with precaudit.precision(self.mode) if self.mode else nullcontext():
                    loss = self.loss(self.model(x), y)
                    loss.item()
                    (loss / self.parts).backward()
            optimizer.step()
        return [t.detach() for p in self.model.parameters() for t in (p, p.grad)]

    def traced(self):
        with precaudit.trace(self.model, quiet=True) as run:
            results = self.train()
        return run, results

    def in_double(self):
        self.model, self.mode = self.model.double(), None
        self.x = self.x.double() if self.x.is_floating_point() else self.x
        return self.train()


def accumulate(p):
    p.parts = 4


def shuffle(p):
    order = torch.randperm(ROWS, generator=torch.Generator().manual_seed(5))
    p.x, p.y = p.x[order], p.y[order]


def write_out(p):
    def layer_norm(m, x):
        x = x.to(m.weight.dtype)
        centred = x - x.mean(-1, keepdim=True)
        return centred / (centred.square().mean(-1, keepdim=True) + m.eps).sqrt() * m.weight + m.bias

    for m in p.model.modules():
        if isinstance(m, Attention):
            m.fused = False
        elif isinstance(m, nn.LayerNorm):
            m.forward = partial(layer_norm, m)
        elif isinstance(m, nn.GELU):
            m.forward = lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2)))
        elif isinstance(m, nn.SiLU):
            m.forward = lambda x: x * x.sigmoid()
    p.loss = lambda logits, y: -logits.log_softmax(-1).gather(1, y[:, None]).mean()


def split_products(p):
    def halves(m, x):
        half = m.in_features // 2
        return F.linear(x[..., half:], m.weight[:, half:], m.bias) + F.linear(
            x[..., :half], m.weight[:, :half]
        )

    for m in p.model.modules():
        if isinstance(m, nn.Linear):
            m.forward = partial(halves, m)


def recompute(p):
    p.model.forward = partial(checkpoint, p.model.forward, use_reentrant=False)


def other_kernels(p):
    p.options["foreach"] = True
    if p.x.dim() == 4:
        p.x = p.x.contiguous(memory_format=torch.channels_last)


def other_precision(p):
    p.mode = MODES[(MODES.index(p.mode or "fp32") + 1) % len(MODES)] if p.mode else None


REWRITES = (accumulate, shuffle, write_out, split_products, recompute, other_kernels, other_precision)


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


def _after(change):
    """A bug that changes what one module returns."""

    def plant(p, rng, size):
        leaves = [
            (n, m) for n, m in p.model.named_modules() if not any(m.children()) and not isinstance(m, nn.GRU)
        ]
        name, module = rng.choice(leaves)
        forward = module.forward
        module.forward = lambda x: change(forward(x), size)
        return name

    return plant


def _epsilon(p, rng, size):
    name, norm = rng.choice([(n, m) for n, m in p.model.named_modules() if hasattr(m, "eps")])
    norm.eps += size
    return name


def _smoothing(p, rng, size):
    p.loss = partial(F.cross_entropy, label_smoothing=size)
    return ""


def _learning_rate(p, rng, size):
    p.options["lr"] *= 1 + size
    return ""


def _one_channel(out, size):
    out = out.clone()
    out[:, 1] *= 1 + size
    return out


BUGS = {
    "scaled output": _after(lambda out, size: out * (1 + size)),
    "one scaled channel": _after(_one_channel),
    "added nonlinearity": _after(lambda out, size: out + size * out.sin()),
    "shifted features leak in": _after(lambda out, size: out + size * out.roll(1, -1)),
    "scaled gradient": _after(lambda out, size: _ScaledGradient.apply(out, 1 + size)),
    "norm epsilon": _epsilon,
    "label smoothing": _smoothing,
    "learning rate": _learning_rate,
}


@dataclass(frozen=True)
class Pair:
    seed: int
    architecture: str
    mode: str
    rewrite: Callable
    bug: str | None
    size: float

    @classmethod
    def numbered(cls, seed):
        """Even seeds are harmless. Every 32 cover each architecture in each mode, with and without a bug."""
        rng = random.Random(seed)
        architecture, mode = list(ARCHITECTURES)[seed // 2 % 4], MODES[seed // 8 % 4]
        bug = rng.choice(list(BUGS)) if seed % 2 else None
        return cls(seed, architecture, mode, rng.choice(REWRITES), bug, 10 ** rng.uniform(-6, 0))

    def programs(self):
        """Fresh programs for a and b, and the module that holds the bug."""
        a, b = self._program(), self._program()
        self.rewrite(b)
        return a, b, BUGS[self.bug](b, random.Random(self.seed), self.size) if self.bug else None

    def _program(self):
        torch.manual_seed(self.seed)
        model, x = ARCHITECTURES[self.architecture]()
        return Program(model, x, torch.randint(CLASSES, (ROWS,)), self.mode)

    def __str__(self):
        bug = f"{self.bug} of {self.size:.1e}" if self.bug else "no bug"
        return f"pair {self.seed}: {self.architecture}, {self.mode}, {self.rewrite.__name__}, {bug}"

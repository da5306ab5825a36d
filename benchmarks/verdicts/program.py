"""One run of a pair: a model, a batch and a short training loop."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn

import precaudit

MODES = ("fp32", "tf32", "bf16", "fp16")


@dataclass
class Program:
    model: nn.Module
    x: torch.Tensor
    y: torch.Tensor
    mode: str | None
    steps: int
    parts: int = 1
    loss: Callable = F.cross_entropy
    options: dict = field(default_factory=lambda: {"lr": 0.05, "momentum": 0.9, "foreach": False})
    log: Callable = lambda logits, y, loss: loss.item()
    clip: Callable = lambda parameters: None
    library: Callable = nullcontext
    """Opens the block in which the custom ops have this run's kernels."""

    def plain(self):
        with self.library():
            return self._train()

    def traced(self):
        with self.library(), precaudit.trace(self.model, quiet=True) as run:
            self._train()
        return run

    def in_double(self):
        self.model, self.mode = self.model.double(), None
        self.x = self.x.double() if self.x.is_floating_point() else self.x
        return self.plain()

    def _train(self):
        """Returns the results that the other methods compare: the last gradients and the parameters."""
        parameters = list(self.model.parameters())
        optimizer = torch.optim.SGD(parameters, **self.options)
        for _ in range(self.steps):
            optimizer.zero_grad()
            for x, y in zip(self.x.chunk(self.parts), self.y.chunk(self.parts), strict=True):
                with precaudit.precision(self.mode) if self.mode else nullcontext():
                    logits = self.model(x)
                    loss = self.loss(logits, y)
                    self.log(logits, y, loss)
                    (loss / self.parts).backward()
            self.clip(parameters)
            optimizer.step()
        return [t.detach() for p in parameters for t in (p, p.grad)]


def gap(ours, theirs):
    """The relative distance of two runs' gradients or of their parameters, whichever is larger."""
    gaps = []
    for start in (0, 1):
        a, b = (torch.cat([t.double().flatten() for t in results[start::2]]) for results in (ours, theirs))
        gaps.append(((a - b).norm() / a.norm()).item())
    return max(gaps)

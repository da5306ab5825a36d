"""Attention in fp64, a chunk of queries at a time, so that no full score matrix is held."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_CHUNK = 1 << 22
"""Scores held at once on the CPU; a GPU takes 16 times as many."""


@dataclass(frozen=True)
class Attention:
    """Tensors are [..., heads, positions, features]. A query whose keys are all masked gives zeros."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    scale: float
    left: int | None = None
    right: int | None = None
    """Query `i` sees keys `i + shift - left` to `i + shift + right`. Causal attention has `right=0`."""
    shift: int = 0

    def _shared(self, t: Tensor) -> Tensor:
        """Keys or values repeated for each query head of their group."""
        heads = self.q.shape[-3]
        return t if t.shape[-3] == heads else t.repeat_interleave(heads // t.shape[-3], -3)

    def _chunks(self, k: Tensor) -> Iterator[tuple[slice, Tensor]]:
        queries, keys = self.q.shape[-2], k.shape[-2]
        budget = _CHUNK if self.q.is_cpu else 16 * _CHUNK
        step = max(1, budget // max(1, self.q.shape[:-2].numel() * keys))
        for start in range(0, queries, step):
            rows = slice(start, min(start + step, queries))
            scores = (self.q[..., rows, :] @ k.mT).mul_(self.scale)
            if self.bias is not None:
                scores += self._bias(rows)
            if self.left is not None or self.right is not None:
                here = torch.arange(rows.start, rows.stop, device=k.device)[:, None] + self.shift
                ahead = torch.arange(keys, device=k.device) - here
                if self.right is not None:
                    scores.masked_fill_(ahead > self.right, -torch.inf)
                if self.left is not None:
                    scores.masked_fill_(ahead < -self.left, -torch.inf)
            unseeing = scores.amax(-1, keepdim=True) == -torch.inf
            yield rows, scores.softmax(-1).masked_fill_(unseeing, 0)

    def forward(self) -> Tensor:
        v = self._shared(self.v)
        return torch.cat([p @ v for _, p in self._chunks(self._shared(self.k))], -2)

    def magnitude(self) -> Tensor:
        """`sum(|terms|)` of the output, times what a relative error in the scores does to the weights."""
        k, v = self._shared(self.k), self._shared(self.v).abs()
        return torch.cat([(p @ v).mul_(self._gain(k, rows, p)) for rows, p in self._chunks(k)], -2)

    def _gain(self, k: Tensor, rows: slice, p: Tensor) -> Tensor:
        """One more than the size of the scores that carry weight, since a score is rounded at that size."""
        peak = k.abs().amax(-2, keepdim=True)
        gain = 1 + abs(self.scale) * (self.q[..., rows, :].abs() * peak).sum(-1, keepdim=True)
        if self.bias is None:
            return gain
        size = self._bias(rows).abs()
        # A bias beyond 2^53 swallows the score in fp64 too, so it explains no difference.
        return gain + (p * size.masked_fill_(size > 2.0**53, 0)).sum(-1, keepdim=True)

    def _bias(self, rows: slice) -> Tensor:
        assert self.bias is not None
        return self.bias if self.bias.shape[-2] == 1 else self.bias[..., rows, :]

    def backward(self, grad: Tensor, *, bias: bool = False, absolute: bool = False) -> list[Tensor | None]:
        """Gradients of the query, key, value and bias; with `absolute`, their `sum(|terms|)`."""
        q, k, v = self.q, self._shared(self.k), self._shared(self.v)
        chunks = self._chunks(k)
        if absolute:
            q, k, v, grad = q.abs(), k.abs(), v.abs(), grad.abs()
        dq, dk, dv, dbias = [], k.new_zeros(k.shape), v.new_zeros(v.shape), []
        for rows, p in chunks:
            g = grad[..., rows, :] * self._gain(k, rows, p) if absolute else grad[..., rows, :]
            dv += p.mT @ g
            ds = (g @ v.mT).mul_(p)
            ds.addcmul_(p, ds.sum(-1, keepdim=True), value=1 if absolute else -1)
            dq.append(ds @ k)
            dk += ds.mT @ q[..., rows, :]
            if bias:
                dbias.append(ds)
        dk, dv = (t.unflatten(-3, (self.k.shape[-3], -1)).sum(-3) for t in (dk, dv))
        grad_bias = (
            torch.cat(dbias, -2).sum_to_size(self.bias.shape) if dbias and self.bias is not None else None
        )
        return [torch.cat(dq, -2).mul_(self.scale), dk.mul_(self.scale), dv, grad_bias]

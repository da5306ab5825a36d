"""Attention in fp64, a chunk of queries at a time, so that no full score matrix is held."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_CHUNK = 1 << 22
"""Scores held at once on the CPU; a GPU takes 16 times as many."""
SWALLOWING = 2.0**53
"""A bias beyond this swallows the score in fp64 too, so it explains no difference."""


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
    kept: Tensor | None = None
    """Dropout's mask of the weights."""
    dropout: float = 0.0

    def _shared(self, t: Tensor) -> Tensor:
        """Keys or values repeated for each query head of their group."""
        heads = self.q.shape[-3]
        return t if t.shape[-3] == heads else t.repeat_interleave(heads // t.shape[-3], -3)

    def _scores(self, k: Tensor) -> Iterator[tuple[slice, Tensor]]:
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
            yield rows, scores

    def _dropped(self, weights: Tensor, rows: slice) -> Tensor:
        if self.kept is None:
            return weights
        return weights * self.kept[..., rows, :] * (1 / (1 - self.dropout) if self.dropout < 1 else 0.0)

    def forward(self, *, absolute: bool = False) -> list[Tensor | None]:
        """The output, and the scores' log-sum-exp as [..., positions, 1]; with `absolute`, their scales.

        That of the output is `sum(|terms|)`, times what a relative error in the scores does to the weights.
        """
        k, v = self._shared(self.k), self._shared(self.v.abs() if absolute else self.v)
        outputs, totals = [], []
        for rows, scores in self._scores(k):
            p, total = _softmax(scores)
            out = self._dropped(p, rows) @ v
            if absolute:
                gain = self._gain(k, rows, p)
                out, total = out.mul_(gain), gain + total.nan_to_num(0, 0, 0).abs()
            outputs.append(out)
            totals.append(total)
        return [torch.cat(outputs, -2), torch.cat(totals, -2)]

    def _gain(self, k: Tensor, rows: slice, p: Tensor) -> Tensor:
        """One more than the size of the scores that carry weight, since a score is rounded at that size."""
        peak = k.abs().amax(-2, keepdim=True)
        gain = 1 + abs(self.scale) * (self.q[..., rows, :].abs() * peak).sum(-1, keepdim=True)
        if self.bias is None:
            return gain
        size = self._bias(rows).abs()
        return gain + (p * size.masked_fill_(size > SWALLOWING, 0)).sum(-1, keepdim=True)

    def _bias(self, rows: slice) -> Tensor:
        assert self.bias is not None
        return self.bias if self.bias.shape[-2] == 1 else self.bias[..., rows, :]

    def backward(
        self, grad: Tensor, out: Tensor, logsumexp: Tensor, *, bias: bool = False, absolute: bool = False
    ) -> list[Tensor | None]:
        """Gradients of the query, key, value and bias; with `absolute`, their `sum(|terms|)`.

        `out` and `logsumexp` need not be those of these keys: ring attention passes those of all its blocks.
        """
        q, k, v = self.q, self._shared(self.k), self._shared(self.v)
        chunks = self._scores(k)
        if absolute:
            q, k, v, grad, out = q.abs(), k.abs(), v.abs(), grad.abs(), out.abs()
        dq, dk, dv, dbias = [], k.new_zeros(k.shape), v.new_zeros(v.shape), []
        for rows, scores in chunks:
            g = grad[..., rows, :]
            if absolute:
                g = g * self._gain(k, rows, _softmax(scores)[0])
            total = logsumexp[..., rows, :]
            p = scores.sub_(total.masked_fill(total == -torch.inf, 0)).exp_()
            # A log-sum-exp this large has lost the number of keys, in fp64 too. The true weights add up to 1.
            p /= torch.where(total.abs() > SWALLOWING, p.sum(-1, keepdim=True).clamp_min_(1), 1)
            weights = self._dropped(p, rows)
            dv += weights.mT @ g
            ds = (g @ v.mT).mul_(weights)
            ds.addcmul_(p, (g * out[..., rows, :]).sum(-1, keepdim=True), value=1 if absolute else -1)
            dq.append(ds @ k)
            dk += ds.mT @ q[..., rows, :]
            if bias:
                dbias.append(ds)
        dk, dv = (t.unflatten(-3, (self.k.shape[-3], -1)).sum(-3) for t in (dk, dv))
        grad_bias = (
            torch.cat(dbias, -2).sum_to_size(self.bias.shape) if dbias and self.bias is not None else None
        )
        return [torch.cat(dq, -2).mul_(self.scale), dk.mul_(self.scale), dv, grad_bias]


def _softmax(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The weights and the log-sum-exp: zeros and minus infinity where every key is masked."""
    peak = scores.amax(-1, keepdim=True)
    unseeing = peak == -torch.inf
    p = scores.softmax(-1).masked_fill_(unseeing, 0)
    # The largest weight is `exp(peak - logsumexp)`, which saves a second pass of exponentials.
    return p, (peak - p.amax(-1, keepdim=True).log_()).masked_fill_(unseeing, -torch.inf)

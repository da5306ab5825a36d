"""Attention in fp64, a chunk of queries at a time, so that no full score matrix is held."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_CHUNK = 1 << 22
"""Scores held at once on the CPU; a GPU takes 16 times as many."""
_FEWEST_QUERIES = 128
"""Of a chunk that is made short only so that it sees fewer keys."""
_FEWEST_ON_A_GPU = 1 << 24
"""Scores of such a chunk. A GPU works through fewer in less time than the chunk's launches take."""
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
    score_roundoff: float = 1.0
    """For the scales: how much a rounding of the scores counts, beside one of the weights."""
    min_normal: float = 0.0
    """For the scales: a smaller value that the kernel stores is rounded as coarsely as one of this size."""

    def _shared(self, t: Tensor) -> Tensor:
        """Keys or values repeated for each query head of their group."""
        heads = self.q.shape[-3]
        return t.contiguous() if t.shape[-3] == heads else t.repeat_interleave(heads // t.shape[-3], -3)

    def _scores(self, k: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
        """Chunks of queries, each with the keys that any of them sees, and its scores."""
        q, queries, count = self.q * self.scale, self.q.shape[-2], k.shape[-2]
        budget = _CHUNK if q.is_cpu else 16 * _CHUNK
        per_query = max(1, q.shape[:-2].numel() * count)
        step = max(1, budget // per_query)
        if self.left is not None or self.right is not None:
            fewest = _FEWEST_QUERIES if q.is_cpu else max(_FEWEST_QUERIES, _FEWEST_ON_A_GPU // per_query)
            step = min(step, max(fewest, queries // 4))
        for start in range(0, queries, step):
            rows = slice(start, min(start + step, queries))
            keys = self._seen(rows, count)
            scores = q[..., rows, :] @ k[..., keys, :].mT
            if self.bias is not None:
                scores += self._bias(rows, keys)
            self._hide(scores, rows, keys)
            yield rows, keys, scores

    def _seen(self, rows: slice, count: int) -> slice:
        """At least one key, even if it is then hidden from all these queries."""
        first = 0 if self.left is None else rows.start + self.shift - self.left
        end = count if self.right is None else rows.stop + self.shift + self.right
        first = max(0, min(first, count - 1))
        return slice(first, min(count, max(end, first + 1)))

    def _hide(self, scores: Tensor, rows: slice, keys: slice) -> None:
        """Mask what lies outside a query's window. That is at the two edges, so the rest is not read."""
        own = rows.start + self.shift - keys.start  # the column of the first query's own key
        if self.right is not None:
            start = max(0, own + self.right + 1)
            edge = scores[..., start:]
            edge.masked_fill_(_all_true(edge).triu_(own + self.right + 1 - start), -torch.inf)
        if self.left is not None:
            edge = scores[..., : max(0, own + scores.shape[-2] - 1 - self.left)]
            edge.masked_fill_(_all_true(edge).tril_(own - self.left - 1), -torch.inf)

    def _dropped(self, weights: Tensor, rows: slice, keys: slice) -> Tensor:
        if self.kept is None:
            return weights
        return weights * self.kept[..., rows, keys] * (1 / (1 - self.dropout) if self.dropout < 1 else 0.0)

    def forward(self, *, absolute: bool = False) -> list[Tensor | None]:
        """The output, and the scores' log-sum-exp as [..., positions, 1]; with `absolute`, their scales.

        That of the output is `sum(|terms|)`, times what a relative error in the scores does to the weights.
        """
        k, v = self._shared(self.k), self._shared(self.v.abs() if absolute else self.v)
        outputs, totals = [], []
        peak = k.abs().amax(-2, keepdim=True) if absolute else k
        for rows, keys, scores in self._scores(k):
            p, total = _softmax(scores)
            weights = self._dropped(p, rows, keys)
            out = (_at_least(weights, self.min_normal) if absolute else weights) @ v[..., keys, :]
            out.masked_fill_(total == -torch.inf, 0)
            if absolute:
                size = self._score_size(peak, rows, keys, p)
                out.addcmul_(out, size, value=self.score_roundoff)
                total = 1 + size + total.nan_to_num(0, 0, 0).abs()
            outputs.append(out)
            totals.append(total)
        return [joined(outputs), joined(totals)]

    def _score_size(self, peak: Tensor, rows: slice, keys: slice, p: Tensor | None) -> Tensor:
        """Of the scores that carry weight. Rounding one moves its weight by that many roundings.

        `peak` is the largest size of each feature of the keys. The weights `p` are needed only beside a bias.
        """
        product = abs(self.scale) * (self.q[..., rows, :].abs() * peak).sum(-1, keepdim=True)
        if self.bias is None or p is None:
            return product
        size = self._bias(rows, keys).abs()
        return product + (p * size.masked_fill_(size > SWALLOWING, 0)).nansum(-1, keepdim=True)

    def _bias(self, rows: slice, keys: slice) -> Tensor:
        assert self.bias is not None
        queries, count = self.bias.shape[-2:]
        return self.bias[..., rows if queries > 1 else slice(None), keys if count > 1 else slice(None)]

    def backward(
        self, grad: Tensor, out: Tensor, logsumexp: Tensor, *, bias: bool = False, absolute: bool = False
    ) -> list[Tensor | None]:
        """Gradients of the query, key, value and bias; with `absolute`, their `sum(|terms|)`.

        `out` and `logsumexp` need not be those of these keys: ring attention passes those of all its blocks.
        """
        q, k, v = self.q, self._shared(self.k), self._shared(self.v)
        chunks = self._scores(k)
        if absolute:
            q, k, v, grad, out = q.abs(), k.abs(), v.abs(), grad.abs(), out.abs().clamp_min_(self.min_normal)
        dq, dk, dv, dbias = [], k.new_zeros(k.shape), v.new_zeros(v.shape), []
        peak = k.amax(-2, keepdim=True) if absolute else k
        for rows, keys, scores in chunks:
            g = grad[..., rows, :]
            if absolute:
                size = self._score_size(peak, rows, keys, None if self.bias is None else scores.softmax(-1))
                g = g.addcmul(g, size, value=self.score_roundoff)
            total = logsumexp[..., rows, :]
            p = scores.sub_(total.masked_fill(total == -torch.inf, 0)).exp_()
            # A log-sum-exp this large has lost the number of keys, in fp64 too. The true weights add up to 1.
            # Dividing the gradient has the same effect as dividing them, and takes a smaller pass.
            g = g / torch.where(total.abs() > SWALLOWING, p.sum(-1, keepdim=True).clamp_min_(1), 1)
            weights = self._dropped(p, rows, keys)
            dv[..., keys, :].add_((_at_least(weights, self.min_normal) if absolute else weights).mT @ g)
            ds = (g @ v[..., keys, :].mT).mul_(weights)
            ds.addcmul_(p, (g * out[..., rows, :]).sum(-1, keepdim=True), value=1 if absolute else -1)
            if absolute and self.scale:  # some kernels scale it before they round it
                ds = _at_least(ds, self.min_normal / min(1, abs(self.scale)))
            dq.append(ds @ k[..., keys, :])
            dk[..., keys, :].add_(ds.mT @ q[..., rows, :])
            if bias:
                dbias.append(torch.nn.functional.pad(ds, (keys.start, k.shape[-2] - keys.stop)))
        if dk.shape[-3] != self.k.shape[-3]:
            dk, dv = (t.unflatten(-3, (self.k.shape[-3], -1)).sum(-3) for t in (dk, dv))
        grad_bias = (
            torch.cat(dbias, -2).sum_to_size(self.bias.shape) if dbias and self.bias is not None else None
        )
        return [joined(dq).mul_(self.scale), dk.mul_(self.scale), dv, grad_bias]


def joined(chunks: Sequence[Tensor]) -> Tensor:
    """Along the positions."""
    return chunks[0] if len(chunks) == 1 else torch.cat(list(chunks), -2)


def _softmax(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The weights and the log-sum-exp: NaN and minus infinity where every key is masked."""
    peak, p = scores.amax(-1, keepdim=True), scores.softmax(-1)
    # The largest weight is `exp(peak - logsumexp)`, which saves a second pass of exponentials.
    return p, (peak - p.amax(-1, keepdim=True).log_()).masked_fill_(peak == -torch.inf, -torch.inf)


def _at_least(sizes: Tensor, least: float) -> Tensor:
    """Zeros stay, since what is masked is not rounded."""
    return sizes.clamp_min(least).mul_(sizes.sign()) if least else sizes


def _all_true(like: Tensor) -> Tensor:
    return torch.ones(like.shape[-2:], dtype=torch.bool, device=like.device)

"""The sum of one tensor from each rank."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from precaudit.emulate import orders
from precaudit.emulate.modes import Mode
from precaudit.errors import UsageError
from precaudit.experiments.ops.problem import Exact, Orders, Problem, read_as, shape_of
from precaudit.numerics.exact import exact_sums, ill_conditioned
from precaudit.numerics.formats import Format

_RING_WORK = 1 << 25
"""Additions that may be spent on computing every ring at once."""


class AllReduce(Problem):
    """Partial sums travel in the tensors' own format, so in a 16-bit mode every hop rounds to 16 bits."""

    def __init__(self, parts: list[Tensor]) -> None:
        for rank, part in enumerate(parts):
            if part.shape != parts[0].shape:
                shapes = f"{tuple(part.shape)} but parts[0] has {tuple(parts[0].shape)}"
                raise UsageError(f"parts[{rank}] has shape {shapes}")
        if not parts[0].numel():
            raise UsageError("the parts have no elements, so there is nothing to measure")
        self.shape, self.ranks = parts[0].shape, len(parts)
        self.terms = torch.stack([part.cpu().flatten() for part in parts])
        self.affordable = max(32, _RING_WORK // self.ranks**2)
        self.title = f"all_reduce of {shape_of(parts[0])} over {self.ranks} rank{'s' * (self.ranks > 1)}"

    def exact(self, operands: Format) -> Exact:
        terms = read_as(self.terms, operands)
        value, magnitude = terms.sum(0), terms.abs().sum(0)
        hard = ill_conditioned(value, magnitude, self.ranks)
        value[hard] = exact_sums(terms.T[hard])
        return Exact(value.view(self.shape), magnitude.view(self.shape), self.ranks - 1, int(hard.sum()))

    def _sent(self, mode: Mode) -> Tensor:
        return read_as(self.terms, self.reads_as(mode)).to(mode.dtype)

    def run(self, mode: Mode) -> Tensor:
        return orders.sequential(self._sent(mode)).view(self.shape).clone()

    def emulated(self, mode: Mode) -> str | None:
        return "a ring from rank 0"

    def roundoff(self, operands: Format, stored: Format) -> float:
        return stored.unit_roundoff

    def orders(self, mode: Mode) -> Orders:
        every_ring = cache(lambda: orders.rings(self._sent(mode)))

        def ring(start: int) -> Tensor:
            few = self.terms.shape[1] <= self.affordable
            return (every_ring()[start] if few else orders.ring(self._sent(mode), start)).view(self.shape)

        found: Orders = {f"ring from rank {start}": partial(ring, start) for start in range(self.ranks)}
        return found | {"tree": lambda: orders.pairwise(self._sent(mode)).view(self.shape).clone()}

    def corner(self) -> tuple[Problem, Callable[[Tensor], Tensor]]:
        n = min(self.affordable, 1 << 16)
        return AllReduce(list(self.terms[:, :n])), lambda out: out.flatten()[:n]

    def patchwork(self, observed: Tensor, mode: Mode) -> list[str]:
        """A real ring cuts the tensor into chunks that start at different ranks, and may run either way."""
        sent, wanted, found = self._sent(mode), observed.flatten(), []
        # With few elements in a chunk, some ring would fit each of them by chance.
        allowed = min(4 * self.ranks, len(wanted) // 16)
        for direction, terms in (("ascending", sent), ("descending", sent.flip(0))):
            if chunks := _ring_chunks(terms, wanted, allowed, self.affordable):
                where = f"in {chunks} chunks that start at different ranks" if chunks > 1 else "in one chunk"
                found.append(f"a ring through {direction} ranks, {where}")
        return found


def _ring_chunks(terms: Tensor, wanted: Tensor, allowed: int, window: int) -> int | None:
    """The fewest runs of elements, each summed by one ring, that give `wanted`; None if more than allowed."""
    chunks, alive = 1, torch.ones(len(terms), 1, dtype=torch.bool)
    for some, want in zip(terms.split(window, 1), wanted.split(window), strict=True):
        fits = orders.rings(some) == want
        while fits.numel():
            lengths = (fits & alive).cumprod(1).sum(1, keepdim=True)
            alive, fits = alive & (lengths == fits.shape[1]), fits[:, int(lengths.max()) :]
            if fits.numel():
                chunks, alive = chunks + 1, torch.ones_like(alive)
            if chunks > allowed:
                return None
    return chunks

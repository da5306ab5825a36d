"""Giving the result of a communication its shadow and its record."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor

from precaudit.capture.measure import reference, samples
from precaudit.capture.measure.ledger import why_unchecked
from precaudit.capture.shadow import memory, probes
from precaudit.capture.shadow.provenance import Provenance
from precaudit.capture.shadow.storage import StorageState
from precaudit.records.graph import Role
from precaudit.records.ops import Site
from precaudit.rules.call import Call, signature
from precaudit.rules.registry import Scale
from precaudit.rules.sampling import SAMPLE, SMALL, Comb, comb_of, stride_for

_ADD = torch.ops.aten.add.Tensor


class Sum(NamedTuple):
    """A sample of a sum over ranks or devices, in fp64."""

    exact: Tensor
    magnitude: Tensor
    """`sum(|terms|)` of each element."""
    terms: int
    scaled: bool
    """Each term was multiplied by a factor first. That is also how NCCL takes an average."""


class Received(NamedTuple):
    """What is known of one result. Without a shadow, the real values are taken for it."""

    shadow: Tensor | None = None
    total: Sum | None = None


def comb(tensor: Tensor, exhaustive: bool) -> Comb:
    """Selects the same elements on every rank, whatever their layout."""
    n = tensor.numel()
    step = 1 if exhaustive or n <= SMALL else stride_for(n, SAMPLE)
    return comb_of(torch.empty(tensor.shape, device="meta"), step)


def wide(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.is_floating_point() else torch.int64


class Results:
    """No method here raises: a result that cannot be followed is listed as unaudited."""

    def __init__(self, provenance: Provenance, exhaustive: bool) -> None:
        self.provenance, self.builder, self.exhaustive = provenance, provenance.builder, exhaustive

    def announce(
        self, real: Tensor, state: StorageState, site: Site, role: Role, sources: dict[int, int]
    ) -> int | None:
        """Add the result's node. `sources` gives the taint of each node that it is made from."""
        taint = 0
        for its in sources.values():
            taint |= its
        before = state.node
        with suppress(Exception):  # only the checksum can fail, once the node is there
            self.provenance.wrote(real, state, site, role, tuple(sources), taint=taint)
        return None if state.node == before else state.node

    def accept(self, real: Tensor, state: StorageState, site: Site, node: int | None, got: Received) -> None:
        """Store the shadow of a result whose real values have arrived, and measure it."""
        try:
            shadow = None if got.shadow is None else got.shadow.view(real.shape)
            if shadow is not None and not _is_same_integers(shadow, real):
                memory.store(real, state, shadow)
            elif not self.provenance.own_only:
                memory.follow(real, state)
            known = shadow is not None or got.total is not None
            if known and node is not None and real.is_floating_point() and real.numel():
                stored = None if shadow is None else memory.peek(real, state)
                self._measure(real, site, node, stored, got.total)
        except Exception as error:
            self.lose(real, state, site, why_unchecked(error))

    def lose(self, real: Tensor, state: StorageState, site: Site, reason: str) -> None:
        """Restart a result's shadow from its real values, and taint whatever is computed from it."""
        self.builder.unaudited(site, reason)
        if not _succeeds(memory.follow, real, state):
            memory.restart(state)  # which needs no memory
        self.announce(
            real, state, site, Role.ADOPTED, {} if state.node is None else {state.node: state.taint}
        )

    def seal(self, states: list[StorageState]) -> None:
        """Note the real bytes, now that nothing writes to them any more."""
        if not self.provenance.own_only:
            for state in dict.fromkeys(states):
                if state.ref() is not None:
                    _succeeds(probes.remember, state)
                    if not state.on_cpu:
                        self.provenance.late_checks.written(state)

    def look(self) -> None:
        """Check what was just used on a device for foreign writes. A collective may be about to hide them."""
        if self.provenance.memory.devices.used:
            _succeeds(self.provenance.late_checks.look)

    def _measure(self, real: Tensor, site: Site, node: int, shadow: Tensor | None, total: Sum | None) -> None:
        if total is None:
            found = reference.moved(real)
        else:
            selector, magnitude = comb(real, self.exhaustive), total.magnitude.to(real.device)
            rows = {"real": selector(real), "exact": total.exact.to(real.device), "magnitude": magnitude}
            # Each partial sum travels in the tensor's own format, so each is rounded to it. So are a factor
            # and the products with it.
            scaling = 2 * total.scaled
            scale = Scale(total.terms + scaling, None, staged=total.terms - 1 + scaling)
            found = reference.Found(selector, rows, scale)
        call = Call(signature(_ADD), {})  # an op with no operands that a kernel might read narrowly
        ledger = self.builder.ledger
        ledger.add_sample(samples.sample(site, node, "out", found, real, shadow, call, ledger.scanner))


def _is_same_integers(shadow: Tensor, real: Tensor) -> bool:
    """Asked only on the host, since a device would have to be waited for."""
    return shadow.is_cpu and not real.is_floating_point() and torch.equal(shadow, real.cpu().long())


def _succeeds(work: Callable[..., object], *args: object) -> bool:
    try:
        work(*args)
    except Exception:
        return False
    return True

"""Auditing `c10d` ops. A result is finished when it is next used, since the real op may be asynchronous."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from precaudit import _torch
from precaudit.capture import measure, memory
from precaudit.capture.distributed import messages, plans
from precaudit.capture.distributed.channel import Channel
from precaudit.capture.ledger import describe
from precaudit.capture.memory import Entry
from precaudit.capture.provenance import Provenance
from precaudit.errors import RankError
from precaudit.records.graph import Role
from precaudit.records.ops import Site
from precaudit.rules.call import Call, tensors_in
from precaudit.rules.registry import Scale, Unsupported
from precaudit.rules.sampling import SAMPLE, SMALL, Comb, stride_for

_BYTES = (torch.bool, torch.uint8, torch.int8)
"""Masks and pickled objects, which are sent without a shadow."""


@dataclass(eq=False)
class _Flight:
    """One op whose results have not been used yet."""

    call: Call
    site: Site
    writes: list[Tensor]
    arrive: Callable[[], tuple[list[Tensor] | None, list[Tensor] | None]]
    """Waits for the flat shadows of `writes`, and for a sum, for the samples of its reference and scale."""
    terms: int = 0
    work: Any = None
    entries: list[Entry] = field(default_factory=list)
    nodes: list[int] = field(default_factory=list)
    deliveries: int = 0
    """Copies that Gloo's reduce-scatter has yet to make from its hidden buffer, inside `wait()`."""


class Collectives:
    def __init__(self, provenance: Provenance, exhaustive: bool, timeout: float) -> None:
        self.provenance, self.ledger = provenance, provenance.ledger
        self.exhaustive, self.timeout = exhaustive, timeout
        self.channels: dict[str, Channel] = {}
        self.fault: RankError | None = None
        self._raised = False
        self._flights: list[_Flight] = []

    def __call__(self, call: Call, site: Site, run: Callable[[], Any]) -> Any:
        """Start the shadow's exchange, then the real op."""
        self.raise_fault()
        with self.ledger.lock, _torch.unobserved():
            for finished in [flight for flight in self._flights if _is_done(flight.work)]:
                self._land(finished)
            flight, reason = None, None
            inputs: tuple[int, ...] = ()
            try:
                flight, inputs = self._start(call, site)
            except Unsupported as error:
                reason = str(error)
            except Exception as error:
                reason = f"its shadow could not be sent ({describe(error)})"
        returned = run()
        with self.ledger.lock, _torch.unobserved():
            if flight is None:
                writes = [] if call.op.base == "send" else tensors_in(call[call.op.names[0]])
                flight = _Flight(
                    call, site, [t for t in writes if _torch.has_memory(t)], lambda: (None, None)
                )
            if reason:
                self.ledger.unaudited(site, reason)
            self._take_off(
                flight,
                inputs,
                returned,
                Role.ADOPTED if reason else Role.COMPUTE if flight.terms else Role.MOVE,
            )
        return returned

    def _start(self, call: Call, site: Site) -> tuple[_Flight | None, tuple[int, ...]]:
        tensors = list(call.tensors())
        if not all(_torch.has_memory(t) and not t.is_complex() for t in tensors):
            raise Unsupported("it sends sparse or complex tensors, whose shadows are not exchanged")
        if self.fault:
            raise Unsupported(str(self.fault))
        if any(t.dtype in _BYTES for t in tensors):
            if any(not self.provenance.touch(t).exact for t in tensors if t.dtype is not torch.bool):
                raise Unsupported("it sends computed values as bytes, whose shadows are not exchanged")
            return None, ()
        group = dist.ProcessGroup.unbox(call["process_group"])
        if call.op.base in ("send", "recv_", "recv_any_source_"):
            return self._message(call, site, group, tensors[0])
        plan = plans.plan(call, group.rank(), group.size())
        entries = [self.provenance.read(tensor, site) for tensor in plan.reads]
        shadows = None if self.provenance.own_only else [*map(_on_host, plan.reads, entries)]
        sums = isinstance(plan, plans.Reduction) and plan.sums and plan.reads[0].is_floating_point()
        samples = [self._terms(tensor) for tensor in plan.reads] if sums else None
        sizes = [tensor.numel() for tensor in plan.writes]
        channel = self._channel(group)
        future = channel.submit(
            lambda gloo: [
                None if parts is None else plan.exchange(gloo, parts, sizes) for parts in (shadows, samples)
            ]
        )
        flight = _Flight(call, site, plan.writes, lambda: channel.result(future), group.size() if sums else 0)
        if "reduce_scatter" in call.op.base and _torch.backend_name(group, tensors[0].device) == "gloo":
            flight.deliveries = len(plan.writes)
        return flight, tuple(dict.fromkeys(entry.node for entry in entries if entry.node is not None))

    def _message(
        self, call: Call, site: Site, group: Any, tensor: Tensor
    ) -> tuple[_Flight | None, tuple[int, ...]]:
        if self.provenance.own_only or not tensor.numel():
            return None, ()
        if call.op.base == "send":
            messages.send(group, call["dst"], tensor, _on_host(tensor, self.provenance.read(tensor, site)))
            return None, ()

        def arrive() -> tuple[list[Tensor], None]:
            shadow = messages.receive(group, tensor, self.timeout)
            if shadow is None:
                source = call.get("src")
                sender = "its sender" if source is None else f"rank {dist.get_global_rank(group, source)}"
                raise RankError(
                    f"no shadow came from {sender} within {self.timeout:g} s; a sender must be tracing too"
                )
            return [shadow], None

        return _Flight(call, site, [tensor], arrive), ()

    def _channel(self, group: Any) -> Channel:
        if group.group_name not in self.channels:
            options = f"exhaustive={self.exhaustive},own_only={self.provenance.own_only}"
            self.channels[group.group_name] = Channel(group, options, self.timeout)
        return self.channels[group.group_name]

    def _selector(self, tensor: Tensor) -> Comb:
        """The same elements on every rank, whatever their layout."""
        n = tensor.numel()
        step = 1 if self.exhaustive or n <= SMALL else stride_for(n, SAMPLE)
        return Comb(step, torch.empty(tensor.shape, device="meta").stride())

    def _terms(self, tensor: Tensor) -> Tensor:
        """Adding these over the ranks gives the exact sum of a sample and its `sum(|terms|)`."""
        sample = self._selector(tensor)(tensor).to("cpu", torch.float64)
        return torch.cat([sample, sample.abs()])

    def _take_off(self, flight: _Flight, inputs: tuple[int, ...], returned: Any, role: Role) -> None:
        boxed = returned[-1] if isinstance(returned, tuple) else returned
        if not flight.call.op.base.startswith(("send", "recv")):  # waiting twice for those would hang
            with suppress(Exception):  # a blocking NCCL op returns no work
                flight.work = dist.Work.unbox(boxed)
        for tensor in flight.writes:
            entry = self.provenance.touch(tensor)
            flight.entries.append(entry)
            flight.nodes.append(self.provenance.wrote(tensor, entry, flight.site, role, inputs))
        for entry in flight.entries:
            entry.pending += [flight] * (flight not in entry.pending)
        self._flights.append(flight)

    def settle(self, tensor: Tensor, entry: Entry) -> None:
        for flight in [flight for flight in entry.pending if _writes_to(flight, tensor, entry)]:
            self._land(flight)

    def delivery(self, call: Call) -> bool:
        """Whether this copy is a collective handing over its result, whose shadow is on its own way."""
        if not self._flights:
            return False
        with self.ledger.lock:
            target, source = (self.provenance.memory.entry(call[name]) for name in ("self", "src"))
            for flight in target.pending:
                if flight.deliveries and source.node is None and _writes_to(flight, call["self"], target):
                    flight.deliveries -= 1
                    return True
        return False

    def _land(self, flight: _Flight) -> None:
        self._flights.remove(flight)
        for entry in flight.entries:
            entry.pending = [other for other in entry.pending if other is not flight]
        shadows = samples = None
        try:
            _wait(flight)
            if self.fault is None:
                shadows, samples = flight.arrive()
        except Exception as error:
            self.fault = self.fault or (error if isinstance(error, RankError) else None)
            self.ledger.unaudited(flight.site, f"its shadow did not arrive ({describe(error)})")
        for i, (real, entry) in enumerate(zip(flight.writes, flight.entries, strict=True)):
            shadow = shadows[i].view(real.shape).to(real.device) if shadows else None
            if shadow is not None and (real.is_floating_point() or not torch.equal(shadow, real.long())):
                memory.store(real, entry, shadow)
            elif not self.provenance.own_only:
                memory.follow(real, entry)
            if real.is_floating_point() and real.numel() and (samples or shadow is not None):
                self._measure(flight, i, real, shadow, samples[i] if samples else None)
        for entry in () if self.provenance.own_only else flight.entries:
            memory.remember(entry)

    def _measure(
        self, flight: _Flight, i: int, real: Tensor, shadow: Tensor | None, sample: Tensor | None
    ) -> None:
        if sample is None:
            found = measure.moved(real)
        else:
            # Each partial sum travels in the tensor's own format, so each is rounded to it.
            exact, magnitude = sample.to(real.device).chunk(2)
            selector = self._selector(real)
            rows = {"real": selector(real), "exact": exact, "magnitude": magnitude}
            found = measure.Found(selector, rows, Scale(flight.terms, magnitude, staged=flight.terms - 1))
        self.ledger.add_sample(
            measure.sample(flight.site, flight.nodes[i], "out", found, real, shadow, flight.call, False)
        )

    def land_all(self, *, patiently: bool) -> None:
        """Finish what is left at the end of the trace. After an exception, wait for no other rank."""
        for flight in () if patiently else self._flights:
            flight.work, flight.arrive = None, lambda: (None, None)
            self.ledger.unaudited(flight.site, "the block ended before its result was used")
        while self._flights:
            self._land(self._flights[0])

    def close(self, *, failed: bool) -> None:
        """Leave every group; `failed` if the block raised, when no rank is waited for."""
        for _, channel in sorted(self.channels.items()):
            try:
                channel.abandon() if failed or self.fault else channel.leave(wait=True)
            except RuntimeError as error:
                self.fault = self.fault or (error if isinstance(error, RankError) else None)
        self._flights.clear()

    def raise_fault(self) -> None:
        """Raise, once, what went wrong on another rank."""
        if self.fault is not None and not self._raised:
            self._raised = True
            raise self.fault


def _on_host(tensor: Tensor, entry: Entry) -> Tensor:
    wide = torch.float64 if tensor.is_floating_point() else torch.int64
    return (
        memory.peek(tensor, entry).to("cpu", wide, copy=True, memory_format=torch.contiguous_format).view(-1)
    )


def _is_done(work: Any) -> bool:
    try:
        return work is not None and work.is_completed()
    except RuntimeError:
        return False


def _wait(flight: _Flight) -> None:
    """Wait for the real result. Inside a future's callback, `work.wait()` would never return."""
    if flight.work is not None and (
        flight.deliveries or "reduce_scatter" not in flight.call.op.base or not flight.writes[0].is_cpu
    ):
        try:
            future = None if flight.deliveries else flight.work.get_future()
        except RuntimeError:
            future = None
        (future or flight.work).wait()


def _span(tensor: Tensor) -> tuple[int, int]:
    """The bytes of its storage that a tensor lies between."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset())
    return first * tensor.element_size(), (first + last + 1) * tensor.element_size()


def _writes_to(flight: _Flight, tensor: Tensor, entry: Entry) -> bool:
    start, stop = _span(tensor)
    spans = (
        _span(written) for written, its in zip(flight.writes, flight.entries, strict=True) if its is entry
    )
    return any(start < end and begin < stop for begin, end in spans)

"""Auditing `c10d` ops. A result is finished when it is next used, since the real op may be asynchronous."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from precaudit import _torch
from precaudit.capture.distributed import messages, plans, shipments
from precaudit.capture.distributed.channel import Channel
from precaudit.capture.distributed.exchanges import Exchange
from precaudit.capture.distributed.keys import Keys
from precaudit.capture.distributed.pending import PendingCollective, Target
from precaudit.capture.distributed.results import Received, Results
from precaudit.capture.distributed.shipments import Shipment
from precaudit.capture.measure.ledger import why_unchecked
from precaudit.capture.shadow import memory
from precaudit.capture.shadow.provenance import Provenance
from precaudit.capture.shadow.storage import StorageState
from precaudit.errors import RankError, describe
from precaudit.records.graph import Role, Transfer
from precaudit.records.ops import NOT_RECORDED, Site
from precaudit.rules.call import Call, tensors_in
from precaudit.rules.registry import Unsupported

_BYTES = (torch.bool, torch.uint8, torch.int8)
"""Masks and pickled objects, which are sent without a shadow."""
_MESSAGES = ("send", "recv_", "recv_any_source_")


class _Started:
    """What is known of a collective before the real op runs."""

    def __init__(self, call: Call) -> None:
        given = [] if call.op.base == "send" else tensors_in(call[call.op.names[0]])
        self.writes = [tensor for tensor in given if _torch.has_memory(tensor)]
        self.shipment, self.role = Shipment(), Role.MOVE
        self.sources: dict[int, int] = {}
        """The taint of each node that it reads."""
        self.key: str | None = None
        self.reduces = False


class Collectives:
    def __init__(self, provenance: Provenance, exhaustive: bool, timeout: float) -> None:
        self.provenance, self.builder = provenance, provenance.builder
        self.exhaustive, self.timeout = exhaustive, timeout
        self.results = Results(provenance, exhaustive)
        self.channels: dict[str, Channel] = {}
        self.fault: RankError | None = None
        self.transfers: list[Transfer] = []
        self.raising = True
        """Whether a fault is still to be raised into the user's code."""
        self._keys = Keys()
        self._pending: list[PendingCollective] = []
        self._early: list[PendingCollective] = []
        """Finished before the user waited for them. Gloo hands their results over once more when it does."""
        self._batching = False

    def __call__(self, call: Call, site: Site, run: Callable[[], Any]) -> Any:
        """Start the shadow's exchange, then the real op."""
        self.raise_fault()
        started = _Started(call)
        with self.builder.lock, _torch.unobserved():
            for finished in [pending for pending in self._pending if pending.is_over()]:
                self._finish(finished)
            try:
                self._make_way(started.writes if call.op.base in _MESSAGES else [])
                self._start(call, site, started)
            except Exception as error:
                started.role = Role.ADOPTED
                self.builder.unaudited(site, _why_lost(error, "its shadow could not be sent"))
            self.results.look()
        returned = run()
        if call.op.base != "send" and call.tensors():
            with self.builder.lock, _torch.unobserved():
                try:
                    self._register(call, site, started, returned)
                except Exception as error:
                    self.builder.unaudited(site, _why_lost(error, NOT_RECORDED))
                self.results.look()
        return returned

    def _make_way(self, buffers: list[Tensor]) -> None:
        """Drop the unread receives that new ones replace. Torch's pipelines post several into one tensor."""
        for buffer in buffers:
            for pending in self.provenance.memory.state(buffer).pending:
                pending.yield_to(buffer)

    def _start(self, call: Call, site: Site, started: _Started) -> None:
        """Whatever raises before the shipment is made must do so on every rank of the group."""
        tensors = call.tensors()
        if not all(_torch.has_memory(t) and not t.is_complex() for t in tensors):
            raise Unsupported("it sends sparse or complex tensors, whose shadows are not exchanged")
        if self.fault:
            raise Unsupported(str(self.fault))
        if any(t.dtype in _BYTES for t in tensors):
            if any(self._differs_from_shadow(t) for t in tensors if t.dtype is not torch.bool):
                raise Unsupported("it sends computed values as bytes, whose shadows are not exchanged")
            return
        group = dist.ProcessGroup.unbox(call["process_group"])
        started.key = self._keys.next(call, group)

        def shadow(tensor: Tensor) -> Tensor:
            state = self.provenance.read(tensor, site)
            if state.node is not None:
                started.sources[state.node] = state.taint
            return memory.peek(tensor, state)

        if call.op.base in _MESSAGES:
            started.shipment = self._message(call, group, tensors[0], shadow)
            if call.op.base == "send":
                self._note(started, (), message=True)
            return
        plan = plans.plan(call, group.rank(), group.size())
        started.reduces = isinstance(plan, plans.Reduction)

        def load(device: torch.device) -> Exchange | None:
            shadows = [shadow(tensor) for tensor in plan.inputs()]
            return plan.load(None if self.provenance.own_only else shadows, device, self.exhaustive)

        needed = tensors[0].is_floating_point() or not all(self.provenance.touch(t).exact for t in plan.reads)
        started.shipment = shipments.send(call, group, self._channel(group), load, needed=needed)
        started.writes, started.role = plan.writes, Role.COMPUTE if plan.rounds else Role.MOVE

    def _message(
        self, call: Call, group: Any, tensor: Tensor, shadow: Callable[[Tensor], Tensor]
    ) -> Shipment:
        if self.provenance.own_only or not tensor.numel():
            return Shipment()
        if call.op.base != "send":
            return shipments.Message(group, call.get("src"), self.timeout)
        messages.send(group, call["dst"], tensor, lambda: shadow(tensor))
        return Shipment()

    def _note(self, started: _Started, writes: tuple[int, ...], *, message: bool) -> None:
        # A stage posts its first real receive before its first real call.
        idle = self.builder.full or (self.builder.rehearsing and not message)
        if started.key is not None and not idle:
            self.transfers.append(
                Transfer(started.key, tuple(started.sources), writes, started.reduces, message)
            )

    def _channel(self, group: Any) -> Channel:
        if group.group_name not in self.channels:
            provenance = self.provenance
            options = (
                f"exhaustive={self.exhaustive},own_only={provenance.own_only},steer={provenance.steered}"
            )
            self.channels[group.group_name] = Channel(group, options, self.timeout)
        return self.channels[group.group_name]

    def _register(self, call: Call, site: Site, started: _Started, returned: Any) -> None:
        message = call.op.base in _MESSAGES
        pending = PendingCollective(site, started.shipment, message=message, batched=self._batching)
        for tensor in started.writes:
            state = self.provenance.touch(tensor)
            node = self.results.announce(tensor, state, site, started.role, started.sources)
            pending.targets.append(Target(tensor, state, node))
        for target in pending.targets:
            if pending not in target.state.pending:
                target.state.pending.append(pending)
        self._pending.append(pending)
        self._note(started, tuple(t.node for t in pending.targets if t.node is not None), message=message)
        if not message:
            device, group = call.tensors()[0].device, dist.ProcessGroup.unbox(call["process_group"])
            delivers = "reduce_scatter" in call.op.base and _torch.backend_name(group, device) == "gloo"
            pending.follow(
                returned[-1] if isinstance(returned, tuple) else returned, device, delivers=delivers
            )
            if pending.work is None and pending.is_over():
                self._finish(pending)

    def _differs_from_shadow(self, tensor: Tensor) -> bool:
        """Whether it may. A single byte, such as DeepSpeed's flag for overflow, is simply looked at."""
        state = self.provenance.touch(tensor)
        if not state.exact and tensor.is_cpu and tensor.numel() == 1 and tensor.dtype is state.dtype:
            return tensor.item() != memory.peek(tensor, state).item()
        return not state.exact

    def begin_batch(self) -> None:
        self._batching = True

    def end_batch(self, work: Any) -> None:
        """The ops since `begin_batch` have now been started, and `work` stands for all of them."""
        self._batching = False
        with self.builder.lock:
            for pending in self._pending:
                if pending.batched:
                    pending.batched, pending.work = False, None if pending.message else work

    def settle(self, tensor: Tensor, state: StorageState) -> None:
        for pending in [pending for pending in state.pending if pending.writes_to(tensor, state)]:
            self._finish(pending)

    def delivery(self, call: Call) -> bool:
        """Whether this copy is a collective handing over its result, whose shadow is on its own way."""
        if not self._pending and not self._early:
            return False
        with self.builder.lock:
            target, source = (self.provenance.memory.state(call[name]) for name in ("self", "src"))
            for pending in (*target.pending, *self._early):
                if pending.deliveries and source.node is None and pending.writes_to(call["self"], target):
                    pending.deliver()
                    return True
        return False

    def _finish(self, pending: PendingCollective, *, patiently: bool = True) -> None:
        self._pending.remove(pending)
        states = [target.state for target in pending.targets]
        for state in states:
            state.pending = [other for other in state.pending if other is not pending]
        reals = [target.tensor() for target in pending.targets]
        received = [Received()] * len(reals)
        reason = None
        if not patiently:
            reason = "the block ended before its result was used"
        elif pending.batched:
            reason = "its result was used before its batch of collectives had ended"
        elif self.fault is not None and pending.shipment.needs_others:
            reason = f"its shadow did not arrive ({describe(self.fault, RankError)})"
        try:
            if patiently:
                pending.wait()
            if reason is None:
                received = pending.shipment.receive(reals)
        except Exception as error:
            self.fault = self.fault or (error if isinstance(error, RankError) else None)
            reason = _why_lost(error, "its shadow did not arrive")
        if reason and not any(real is not None for real in reals):
            self.builder.unaudited(pending.site, reason)
        for real, target, got in zip(reals, pending.targets, received, strict=True):
            if real is not None and reason:
                self.results.lose(real, target.state, pending.site, reason)
            elif real is not None:
                self.results.accept(real, target.state, pending.site, target.node, got)
        self.results.seal(states)
        if pending.deliveries:
            pending.work, pending.shipment = None, Shipment()  # both hold buffers
            self._early = [*filter(_is_awaited, self._early), pending]

    def finish_all(self, *, patiently: bool) -> None:
        """Finish what is left at the end of the trace. After an exception, wait for no other rank."""
        while self._pending:
            self._finish(self._pending[0], patiently=patiently)

    def close(self, *, failed: bool) -> None:
        """Leave every group; `failed` if the block raised, when no rank is waited for."""
        for _, channel in sorted(self.channels.items()):
            try:
                channel.abandon() if failed or self.fault else channel.leave(wait=True)
            except RuntimeError as error:
                self.fault = self.fault or (error if isinstance(error, RankError) else None)
        self._pending.clear()

    def raise_fault(self) -> None:
        """Raise, once, what went wrong on another rank."""
        if self.fault is not None and self.raising:
            self.raising = False
            raise self.fault


def _is_awaited(pending: PendingCollective) -> bool:
    return pending.deliveries > 0 and any(target.state.ref() is not None for target in pending.targets)


def _why_lost(error: Exception, what: str) -> str:
    if isinstance(error, (Unsupported, MemoryError, torch.OutOfMemoryError)):
        return why_unchecked(error)
    return f"{what} ({describe(error, RankError)})"

"""Sending the shadow of a collective: on the device if all ranks can, and otherwise by way of the host."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from precaudit import _torch
from precaudit.capture.distributed import messages
from precaudit.capture.distributed.channel import Channel, ranks_named
from precaudit.capture.distributed.exchanges import Exchange
from precaudit.capture.distributed.meeting import Route
from precaudit.capture.distributed.results import Received
from precaudit.capture.measure.ledger import why_unchecked
from precaudit.errors import RankError
from precaudit.rules.call import Call
from precaudit.rules.registry import Unsupported

Load = Callable[[torch.device], Exchange | None]
"""Makes the buffers on a device. None if there is nothing to send, which is then so on every rank."""

_HOST = torch.device("cpu")


class Shipment:
    """Shadows on their way. This one brings none, so the real values are taken for them."""

    needs_others = False
    """Whether `receive` makes the host wait for other ranks."""

    def is_ready(self) -> bool:
        """Whether `receive` would return without making the host wait."""
        return True

    def receive(self, reals: list[Tensor | None]) -> list[Received]:
        return [Received()] * len(reals)


class _OnDevice(Shipment):
    """Through the user's own group, just before the real op. A second NCCL communicator could deadlock."""

    def __init__(self, exchange: Exchange, group: Any, asynchronous: bool) -> None:
        self._exchange, self._work = exchange, exchange.start(group, asynchronous)

    def receive(self, reals: list[Tensor | None]) -> list[Received]:
        if self._work is not None:
            self._work.wait()
        return self._exchange.received()


class _OnHost(Shipment):
    needs_others = True

    def __init__(self, channel: Channel, load: Load) -> None:
        exchange, self._failure = None, None
        try:
            exchange = load(_HOST)
        except Exception as error:
            self._failure = why_unchecked(error)
        # A rank that has nothing takes part too, or its next shadow would be paired with this one.
        job = partial(_through_gloo, exchange, self._failure is None)
        self._channel, self._future = channel, channel.submit(job)

    def is_ready(self) -> bool:
        return self._future.done()

    def receive(self, reals: list[Tensor | None]) -> list[Received]:
        lacking, received = self._channel.result(self._future)
        if lacking:
            others = ranks_named([self._channel.global_ranks[rank] for rank in lacking])
            raise Unsupported(self._failure or f"{others} could not send a shadow, and its trace says why")
        return super().receive(reals) if received is None else received


def _through_gloo(
    exchange: Exchange | None, able: bool, gloo: Any
) -> tuple[list[int], list[Received] | None]:
    """The ranks that have no shadow to send or, if there are none, what this one received."""
    unable = torch.zeros(gloo.size(), dtype=torch.uint8, device=_HOST)
    unable[gloo.rank()] = not able
    gloo.allreduce([unable]).wait()
    if exchange is None or unable.any():
        return unable.nonzero().flatten().tolist(), None
    exchange.start(gloo, True).wait()
    with torch.inference_mode():  # the buffers may have been made in that mode, by the user's thread
        return [], exchange.received()


class Message(Shipment):
    """The shadow of a receive, which its sender left in the store."""

    needs_others = True

    def __init__(self, group: Any, source: int | None, timeout: float) -> None:
        self._group, self._source, self._timeout = group, source, timeout

    def receive(self, reals: list[Tensor | None]) -> list[Received]:
        (real,) = reals
        if real is None:
            return [Received()]
        shadow = messages.receive(self._group, real, self._timeout)
        if shadow is None:
            known = self._source is not None
            sender = f"rank {dist.get_global_rank(self._group, self._source or 0)}" if known else "its sender"
            raise RankError(
                f"no shadow came from {sender} within {self._timeout:g} s; a sender must be tracing too"
            )
        return [Received(shadow)]


def send(call: Call, group: Any, channel: Channel, load: Load, *, needed: bool) -> Shipment:
    """Start the exchange. It is not `needed` by a rank whose inputs are integers that equal their shadows."""
    device = call.tensors()[0].device
    if device.type == "cpu":
        return _OnHost(channel, load)
    exchange, name = None, None
    # With this setting NCCL fires a device-side assert at a NaN, which a shadow may hold alone.
    if os.environ.get("TORCH_NCCL_NAN_CHECK", "0").lower() in ("0", "n", "no", "f", "false"):
        try:
            exchange = load(device)
            # The group's own count tells apart ranks whose traces began at different collectives.
            name = f"{_torch.collectives_so_far(group, device)} {call.op.base} {channel.options}"
        except Exception:  # no memory or no fp64, and the host may have both
            exchange = None
    route = channel.meetings.decide(name, needed=needed and exchange is not None)
    if route is Route.HOST:
        return _OnHost(channel, load)
    if route is Route.NONE or exchange is None:
        return Shipment()
    return _OnDevice(exchange, group, call.get("async_op", default=True))

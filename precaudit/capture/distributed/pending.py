"""A collective whose results have not been used yet. It keeps none of the user's tensors alive by itself."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from precaudit.capture.distributed.shipments import Shipment
from precaudit.capture.shadow.storage import StorageState
from precaudit.records.ops import Site


class Target:
    """Where in a storage a collective writes."""

    def __init__(self, tensor: Tensor, state: StorageState, node: int | None) -> None:
        self.state, self.node, self.span = state, node, _span(tensor)
        self._dtype, self._layout = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())
        self.overwritten = False

    def tensor(self) -> Tensor | None:
        """None if the user has freed or overwritten it unread."""
        storage = self.state.ref()
        if storage is None or self.overwritten or storage.nbytes() < self.span[1]:
            return None
        return torch.empty(0, dtype=self._dtype, device=storage.device).set_(storage, *self._layout)


@dataclass(eq=False)
class PendingCollective:
    site: Site
    shipment: Shipment
    targets: list[Target] = field(default_factory=list)
    message: bool = False
    """A receive, which only the user may wait for: waiting twice would hang."""
    batched: bool = False
    """Inside a batch that NCCL will start only at its end, whatever the op's own work says."""
    work: Any = None
    """The real op's work or future. A blocking op of NCCL's has none: it is in order on its stream."""
    deliveries: int = 0
    """Copies that Gloo's reduce-scatter has yet to make from its hidden buffer, inside `wait()`."""
    delivered: bool = False

    def follow(self, boxed: Any, device: torch.device, *, delivers: bool) -> None:
        """Take note of the real op, which has just been started and has returned this work."""
        with suppress(Exception):
            self.work = dist.Work.unbox(boxed)
        if self.work is None or _is_done(self.work):
            return
        if delivers:
            self.deliveries = len(self.targets)
        elif device.type == "cpu":
            with suppress(RuntimeError):  # Gloo's work holds the inputs, and its future only the results
                self.work = self.work.get_future()

    def deliver(self) -> None:
        self.deliveries -= 1
        if not self.deliveries:
            self.work, self.delivered = None, True  # the work holds a copy of the whole input

    def is_over(self) -> bool:
        """Whether it can be finished without waiting for the real op."""
        if self.batched:
            return False
        if self.message:
            return all(target.state.ref() is None for target in self.targets)
        if self.work is not None:
            return _is_done(self.work)
        return self.delivered or self.shipment.is_ready()

    def wait(self) -> None:
        """Wait for the real result. On a device it is the current stream that waits, and not the host."""
        if self.work is None:
            return
        awaited = self.work
        if isinstance(awaited, dist.Work) and not self.deliveries:
            with suppress(RuntimeError):  # inside a future's callback, `work.wait()` would never return
                awaited = awaited.get_future()
        awaited.wait()

    def yield_to(self, tensor: Tensor) -> None:
        """Another receive is about to fill that part of its storage.

        A message's shadow is found by its content, which may not have arrived yet and is now never read.
        """
        start, stop = _span(tensor)
        for target in self.targets if self.message and tensor.is_contiguous() else ():
            if start <= target.span[0] and target.span[1] <= stop:
                target.overwritten, self.batched = True, False

    def writes_to(self, tensor: Tensor, state: StorageState) -> bool:
        start, stop = _span(tensor)
        return any(t.state is state and start < t.span[1] and t.span[0] < stop for t in self.targets)


def _is_done(work: Any) -> bool:
    try:
        return work.is_completed() if isinstance(work, dist.Work) else work.done()
    except RuntimeError:
        return False


def _span(tensor: Tensor) -> tuple[int, int]:
    """The bytes of its storage that a tensor lies between."""
    if not tensor.numel():
        return 0, 0
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset())
    return first * tensor.element_size(), (first + last + 1) * tensor.element_size()

"""Bringing small tensors from a GPU to the host, with few kernels and without waiting.

`take` copies a tensor into a buffer on its device, and returns the host tensor that will hold it. A buffer
is sent whole, on the stream that filled it, so no stream reads what another wrote.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from precaudit.errors import Unsupported, describe
from precaudit.rules.sampling import is_dense

SENT_WHOLE = 1 << 15
"""Up to this many elements, passes over a copy on the host cost less than launching them on a GPU."""
_FIRST, _LARGEST = 1 << 16, 1 << 22
"""Bytes of a buffer. They grow, so that a short trace pins little memory and a long one sends seldom."""
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
"""Dtypes of one size share a buffer, and a kernel."""

Found = TypeVar("Found")


class _Buffer:
    """Memory on a device, and its twin on the host."""

    def __init__(self, count: int, word: torch.dtype, stream: torch.Stream) -> None:
        with torch.inference_mode(False):  # it may be written after the user's inference block has ended
            self.device = torch.empty(count, dtype=word, device=stream.device)
            try:
                self.host = torch.empty(count, dtype=word, device="cpu", pin_memory=True)
            except RuntimeError:  # a copy to ordinary memory waits, but is right
                self.host = torch.empty(count, dtype=word, device="cpu")
        self.stream, self.size, self.used = stream, count, 0
        self.packed = 0
        self.as_dtype = {word: self.host}
        self.queue: list[Tensor] = []
        """The vectors that belong at the end of the used part, and are not yet copied."""

    def pack(self) -> None:
        queue, self.queue = self.queue, []
        if queue:
            torch.cat(queue, out=self.device[self.packed : self.used])
            self.packed = self.used

    def send(self) -> None:
        with self.stream:
            self.pack()
            self.host[: self.used].copy_(self.device[: self.used], non_blocking=True)


class Staging:
    """One trace's copies. Inside `with staging:` they are made together at the end, so the tensors that
    were taken must not change before then."""

    def __init__(self) -> None:
        self.nbytes = 0
        """Of host memory that copies have come to hold. Whoever drops them sets it back."""
        self.used = False
        """Whether the trace has met a GPU."""
        self._open: dict[Any, _Buffer] = {}
        self._queued: list[_Buffer] = []
        self._current: dict[torch.device, torch.Stream] = {}
        """Each device's stream, for the length of a block. Asking for it costs as much as a copy."""
        self._streams: set[torch.Stream] = set()
        self._arrivals: list[Callable[[], None]] = []
        self._depth = 0
        self._failure: str | None = None

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._current and not self._depth:
            self._pack()

    def take(self, tensor: Tensor) -> Tensor:
        """A host tensor that holds the present values after `wait`. Until then, only take views of it."""
        if tensor.is_cpu:
            self.nbytes += tensor.nbytes
            return tensor.clone()
        try:
            return self._enqueue(tensor)
        except torch.OutOfMemoryError:  # a copy of its own needs no buffer, but makes the host wait
            return tensor.cpu()

    def fetch(self, tensor: Tensor) -> Tensor:
        """`take` for a tensor that nothing will change, so that the host's own needs no copy."""
        return tensor if tensor.is_cpu else self.take(tensor)

    def _enqueue(self, tensor: Tensor) -> Tensor:
        count, dtype, shape = tensor.numel(), tensor.dtype, tensor.shape
        if not count:
            return torch.empty(shape, dtype=dtype, device="cpu")
        if dtype.is_complex or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        vector: Tensor | None = tensor
        strides: tuple[int, ...] = (1,)
        if tensor.ndim != 1 and is_dense(tensor):
            vector, strides = tensor.as_strided((count,), (1,)), tensor.stride()
        elif tensor.ndim != 1:
            vector, strides = None, _in_order(shape)
        word = _WORDS[dtype.itemsize]
        buffer = self._room(tensor.device, word, count, vector is not None)
        start, buffer.used = buffer.used, buffer.used + count
        if vector is None:
            buffer.device.view(dtype).as_strided(shape, strides, start).copy_(tensor)
        else:
            if not buffer.queue:
                self._queued.append(buffer)
            buffer.queue.append(vector if dtype is word else vector.view(word))
        self.nbytes += count * dtype.itemsize
        if not self._depth:
            self._pack()
        if dtype not in buffer.as_dtype:
            buffer.as_dtype[dtype] = buffer.host.view(dtype)
        return buffer.as_dtype[dtype].as_strided(shape, strides, start)

    def on_arrival(self, work: Callable[[], None]) -> None:
        """Have the next `wait` do some work on the copies, which then need not be kept."""
        self._arrivals.append(work)

    def include(self, device: torch.device) -> torch.Stream:
        """Have `wait` cover the device's current stream."""
        stream = torch.accelerator.current_stream(device.index)
        self._streams.add(stream)
        self.used = True
        return stream

    def wait(self) -> None:
        """Let everything arrive, with one wait for each stream. It raises if a copy has failed."""
        buffers, streams, arrivals = self._open, self._streams, self._arrivals
        self._open, self._queued, self._streams, self._arrivals = {}, [], set(), []
        self._current = {}
        for buffer in buffers.values():
            self.nbytes += buffer.host[buffer.used :].nbytes  # its copies hold all of it
            self._attempt(buffer.send)
        for stream in streams:
            self._attempt(stream.synchronize)
        for work in arrivals:
            self._attempt(work)
        if self._failure is not None:
            raise Unsupported(self._failure)

    def _room(self, device: torch.device, word: torch.dtype, count: int, vector: bool) -> _Buffer:
        """Vectors are packed by one `cat`, so they have buffers of their own, with nothing in between."""
        if device not in self._current:
            self._current[device] = self.include(device)
        stream = self._current[device]
        full = self._open.get(key := (stream, word, vector))
        if full is not None and full.used + count <= full.size:
            return full
        nbytes = _FIRST if full is None else min(_LARGEST, 4 * full.size * word.itemsize)
        buffer = _Buffer(max(count, nbytes // word.itemsize), word, stream)
        if full is not None:
            self._attempt(full.send)
        self._open[key] = buffer
        return buffer

    def _pack(self) -> None:
        queued, self._queued, self._current = self._queued, [], {}
        for buffer in queued:
            self._attempt(buffer.pack)

    def _attempt(self, work: Callable[[], None]) -> None:
        """After a failure, which mostly means that the device is lost, no copy is trusted again."""
        try:
            work()
        except Exception as error:
            self._failure = self._failure or describe(error)


@lru_cache(maxsize=1024)
def _in_order(shape: torch.Size) -> tuple[int, ...]:
    """The strides of a contiguous tensor."""
    return torch.empty(shape, device="meta").stride()


def with_room(work: Callable[..., Found], *tensors: Tensor | None) -> Found:
    """`work(*tensors)`, or the same on copies on the host if one of them is there or the device is full."""
    if len({tensor.is_cpu for tensor in tensors if tensor is not None}) == 1:
        with suppress(torch.OutOfMemoryError):
            return work(*tensors)
    return work(*copied_once(tensors, lambda tensor: tensor.cpu()))


def copied_once(tensors: tuple[Tensor | None, ...], copy: Callable[[Tensor], Tensor]) -> list[Tensor | None]:
    """A copy of each. A tensor that is given twice is copied once, so its copies are one object too."""
    copies: dict[int, Tensor] = {}
    keys = list(map(id, tensors))
    for key, tensor in zip(keys, tensors, strict=True):
        if key not in copies and tensor is not None:
            copies[key] = copy(tensor)
    return list(map(copies.get, keys))

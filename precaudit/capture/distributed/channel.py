"""The shadows' own process group.

It is a Gloo group on the host whatever the user's backend, and its ops run in a thread of their own. So
they can neither deadlock against NCCL nor make the user's asynchronous ops wait. It connects only when it
is first needed, which for tensors on a GPU may be never.
"""

import itertools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeout
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from precaudit.capture.distributed.meeting import Meetings
from precaudit.capture.distributed.waiting import poll
from precaudit.errors import RankError, describe

_GLOO_TIMEOUT = timedelta(minutes=30)
"""Only a backstop: `Channel.result` gives up much sooner on a rank that is absent."""


def ranks_named(ranks: list[int]) -> str:
    listed = ", ".join(map(str, ranks[:8])) + (", ..." if len(ranks) > 8 else "")
    return f"rank{'s' * (len(ranks) > 1)} {listed}"


class Channel:
    """Follows one of the user's process groups for the length of one trace."""

    def __init__(self, group: Any, options: str, timeout: float) -> None:
        self.rank, self.size, self.timeout = group.rank(), group.size(), timeout
        self.options = options
        try:
            self.global_ranks = dist.get_process_group_ranks(group)
        except (KeyError, ValueError):
            self.global_ranks = list(range(self.size))
        self._root = dist.PrefixStore("precaudit", group.get_group_store())
        self.epoch = (self._root.add("joined", 1) - 1) // self.size
        """Counts the traces on this group, so that each has keys of its own."""
        self._store = dist.PrefixStore(str(self.epoch), self._root)
        self._store.set(f"here/{self.rank}", options)
        self._store.add(f"with/{options}", 1)
        self._store.add("present", 1)
        self._jobs: queue.SimpleQueue[tuple[Callable[[Any], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._closed, self._used = threading.Event(), False
        self._connected = threading.Event()
        self.meetings = Meetings(self._store, self.size, timeout)
        self._worker = threading.Thread(target=self._work, name="precaudit shadows", daemon=True)
        self._worker.start()

    def submit(self, job: Callable[[Any], Any]) -> "Future[Any]":
        """Run `job(gloo_group)` after those submitted before. Every rank must submit the same jobs."""
        future: Future[Any] = Future()
        self._jobs.put((job, future))
        self._used = True
        return future

    def result(self, future: "Future[Any]") -> Any:
        """Wait for a job whose real op has finished, so that every rank should have submitted it too."""
        for waits in itertools.count(1):
            try:
                return future.result(self.timeout)
            except FutureTimeout:
                if absent := self._absent():
                    raise RankError(absent) from None
                # A group that stands notices a dead rank by itself. One that is connecting waits for it.
                if waits > 1 and not self._connected.is_set():
                    raise RankError(
                        f"the shadows' group did not connect within {waits * self.timeout:g} s: a rank has "
                        "died, or Gloo cannot reach it (see GLOO_SOCKET_IFNAME)"
                    ) from None

    def leave(self, *, wait: bool) -> None:
        """End this rank's part. With `wait`, stay until all have: they may still need this one."""
        try:
            self._store.set(f"left/{self.rank}", "")
            self._store.add("left", 1)
            if wait:
                if not poll(lambda: self._store.add("left", 0) >= self.size, self.timeout):
                    late = ranks_named(self._lacking("left"))
                    raise RankError(
                        f"{late} did not end its trace within {self.timeout:g} s of this rank; {_ADVICE}"
                    )
                if self._used and not self._store.add("abandoned", 0):
                    self.result(self.submit(lambda gloo: gloo.barrier().wait()))
        finally:
            self._closed.set()
            self._jobs.put(None)
            self._worker.join(self.timeout if wait else 0.5)

    def abandon(self) -> None:
        """Tell the other ranks that this one's trace has failed."""
        self._store.add("abandoned", 1)
        self.leave(wait=False)

    def _lacking(self, key: str) -> list[int]:
        return [
            self.global_ranks[rank] for rank in range(self.size) if not self._store.check([f"{key}/{rank}"])
        ]

    def _absent(self) -> str | None:
        if self._store.add("present", 0) < self.size:
            missing = self._lacking("here")
            if self._store.add("given up", 1) == 1:
                self._root.add("joined", len(missing))  # so that the next trace starts afresh
            return (
                f"{ranks_named(missing)} ran a collective but did not join the trace within "
                f"{self.timeout:g} s; {_ADVICE}"
            )
        if differing := self._other_options():
            return differing
        if self._store.add("left", 0) and not self._store.check([f"left/{self.rank}"]):
            staying = self._lacking("left")
            gone = ranks_named([rank for rank in self.global_ranks if rank not in staying])
            return f"{gone} stopped tracing before this rank's collective; {_ADVICE}"
        return None

    def _other_options(self) -> str | None:
        """To be asked once all ranks are present."""
        if self._store.add(f"with/{self.options}", 0) >= self.size:
            return None
        others = [
            rank
            for i, rank in enumerate(self.global_ranks)
            if self._store.get(f"here/{i}").decode() != self.options
        ]
        return f"{ranks_named(others)} traces with other options; exhaustive, own_only and steer must match"

    def _connect(self) -> Any:
        while not poll(lambda: self._closed.is_set() or self._store.add("present", 0) >= self.size, 1):
            pass
        if self._closed.is_set():
            raise RankError("the trace ended before all ranks had joined it")
        if differing := self._other_options():
            raise RankError(differing)
        return dist.ProcessGroupGloo(
            dist.PrefixStore("gloo", self._store), self.rank, self.size, _GLOO_TIMEOUT
        )

    def _work(self) -> None:
        gloo, failure = None, None
        while (item := self._jobs.get()) is not None:
            job, future = item
            try:
                if failure is None:
                    gloo = gloo or self._connect()
                    self._connected.set()
                    future.set_result(job(gloo))
            except RankError as error:
                failure = error
            except Exception as error:
                failure = RankError(self._why(error))
            if failure is not None:
                future.set_exception(failure)
            del item, job, future

    def _why(self, error: Exception) -> str:
        try:
            absent = self._absent()
        except RuntimeError:  # the store went with its host
            absent = None
        return (
            absent
            or f"the shadows could not be exchanged, probably because another rank died: {describe(error)}"
        )


_ADVICE = "every rank of a group must be inside precaudit.trace for the same collectives"

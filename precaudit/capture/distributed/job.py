"""This process's part in a distributed job, from the start of a trace to its end."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from precaudit import _torch
from precaudit.capture.dispatch.mode import Tracer
from precaudit.capture.distributed import replicas
from precaudit.capture.distributed.collectives import Collectives
from precaudit.capture.distributed.peers import Peers
from precaudit.capture.intercept import patches
from precaudit.errors import RankError, UsageError, describe
from precaudit.records.ops import Phase, Site, Unaudited
from precaudit.records.trace import TraceRecord
from precaudit.rules.call import Call

_IS_DISTRIBUTED = dist.is_available()


class Job:
    def __init__(self, mode: Tracer, timeout: float) -> None:
        self.mode, self.builder, self.timeout = mode, mode.builder, timeout
        self.collectives = Collectives(mode.provenance, mode.exhaustive, timeout)
        self.world_size = 1
        self._world: Any = None
        self._store: Any = None
        self._late = False
        """The process group was made after the trace began, so the earlier records say rank 0."""
        mode.collective, mode.delivery = self.collectives, self.collectives.delivery
        mode.provenance.settle = self.collectives.settle
        self._look()
        self.builder.find_rank = self._look if self._world is None else None

    def keep_alone(self) -> None:
        """The other ranks are not tracing, and must not be sent anything or waited for."""

        def refuse(call: Call, site: Site, run: Callable[[], Any]) -> Any:
            raise UsageError(f"it calls {site.op}, which one rank cannot repeat alone")

        self.mode.collective, self._alone = refuse, True

    _alone = False

    def _look(self) -> None:
        if _IS_DISTRIBUTED and (world := dist.group.WORLD) is not None:
            self._late, self.builder.find_rank = self.builder.find_rank is not None, None
            self._world, self._store = world.group_name, world.get_group_store()
            self.builder.rank, self.world_size = world.rank(), world.size()

    def install(self, stack: ExitStack) -> None:
        for method in patches.CALLBACKS:
            stack.enter_context(method.wrapped(self._following))
        for method, wrap in zip(patches.BATCHING, (self._beginning_batch, self._ending_batch), strict=False):
            stack.enter_context(method.wrapped(wrap))
        Peers(self.mode).install(stack)

    def _beginning_batch(self, begin: Any) -> Any:
        def method(*args: Any, **kwargs: Any) -> None:
            begin(*args, **kwargs)
            self.collectives.begin_batch()

        return method

    def _ending_batch(self, end: Any) -> Any:
        def method(*args: Any, **kwargs: Any) -> Any:
            work = end(*args, **kwargs)
            self.collectives.end_batch(work)
            return work

        return method

    def _following(self, attach: Any) -> Any:
        """A future's callback, such as a DDP communication hook's, runs in a thread that has no mode."""

        def method(future: Any, callback: Callable[[Any], Any]) -> Any:
            if not _torch.is_dispatching(self.mode):
                return attach(future, callback)
            place = self.mode.locator.place()

            def traced(done: Any) -> Any:
                if not self.mode.open or self.mode in _torch.active_modes():
                    return callback(done)
                _torch.push_mode(self.mode)
                self.mode.locator.thread.inherited = place
                try:
                    return callback(done)
                finally:
                    self.mode.locator.thread.inherited = None
                    _torch.pop_mode()

            return attach(future, traced)

        return method

    def ranked(self, trace: TraceRecord) -> TraceRecord:
        rank = self.builder.rank
        trace = replace(trace, rank=rank, world_size=self.world_size, transfers=[*self.collectives.transfers])
        if not self._late or not rank:
            return trace

        def moved(item: Any) -> Any:
            return item if item.site.rank == rank else replace(item, site=replace(item.site, rank=rank))

        lists = {name: [*map(moved, getattr(trace, name))] for name in ("ops", "observations", "unaudited")}
        return replace(trace, nodes={key: moved(node) for key, node in trace.nodes.items()}, **lists)  # type: ignore[arg-type]

    def end(self, trace: TraceRecord) -> TraceRecord:
        """Leave the shadows' groups, and compare the replicas."""
        collectives = self.collectives
        collectives.close(failed=trace.error is not None)
        if self.world_size == 1 or self._alone or not any(step.backward for step in trace.steps):
            return trace
        channel = collectives.channels.get(self._world)
        try:
            if trace.error or collectives.fault:
                raise replicas.Unchecked("the trace ended early")
            epoch = None if channel is None else channel.epoch
            found = replicas.differing(trace, self.mode.observer.models, self._store, epoch, self.timeout)
            return replace(trace, replicas_differ=found)
        except (replicas.Unchecked, RuntimeError) as error:
            why = str(error) if isinstance(error, replicas.Unchecked) else describe(error, RankError)
            site = Site("replicas", "", "", 0, Phase.OPTIMIZER, len(trace.steps) - 1, trace.rank)
            gap = Unaudited(site, f"gradients and parameters were not compared across ranks: {why}")
            return replace(trace, unaudited=[*trace.unaudited, gap])

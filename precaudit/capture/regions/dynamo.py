"""Letting `torch.compile` work under a trace as it does without one, and making a region of each graph."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import CellType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from precaudit import _torch
from precaudit.capture.intercept import patches
from precaudit.capture.regions.backward import running_node
from precaudit.capture.regions.graphs import Graph
from precaudit.capture.regions.reference import Reference
from precaudit.capture.regions.region import Region
from precaudit.capture.regions.results import Results
from precaudit.records.ops import COMPILED_GRAPH, UNKNOWN_TORCH

if TYPE_CHECKING:
    from precaudit.capture.dispatch.mode import Tracer

_NO_GRAPH = (
    "the ops behind these compiled kernels are not known: torch.compile did not make them, or their forward "
    "pass ran before the trace"
)
_UNKNOWN_WRAPPER = f"{UNKNOWN_TORCH}: a compiled graph's kernels were not found, so they are not checked"
_PACKAGE = "an AOTInductor package does not keep the ops behind its kernels; check torch.compile of the model"


class CompiledGraphs:
    def __init__(self, tracer: "Tracer") -> None:
        self.tracer = tracer
        self._replaced: dict[int, tuple[CellType, Any]] = {}
        self._lock = threading.Lock()

    def install(self, stack: ExitStack) -> None:
        stack.callback(self._restore)
        stack.enter_context(patches.graph_prologue().wrapped(self._entering))
        stack.enter_context(patches.inductor_call().wrapped(partial(self._launching, _NO_GRAPH)))
        for method in patches.PACKAGE_RUNS:
            stack.enter_context(method.wrapped(partial(self._launching, _PACKAGE)))
        stack.enter_context(patches.recomputation().wrapped(self._recomputing))

    def _restore(self) -> None:
        for cell, kernel in self._replaced.values():
            cell.cell_contents = kernel
        self._replaced.clear()

    def _entering(self, prologue: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """This is the one call that every compiled graph makes, whenever and however it was compiled."""

        def entering(callback: Any) -> Any:
            if callback is None and _torch.is_dispatching(self.tracer):
                found = _torch.graph_about_to_run()
                with self._lock:
                    if found is not None and found.kernel is None:
                        self._lost()
                    elif (
                        found is not None
                        and found.kernel is not None
                        and id(found.kernel) not in self._replaced
                    ):
                        self._replaced[id(found.kernel)] = found.kernel, found.kernel.cell_contents
                        graph = Graph(self.tracer, found.module)
                        found.kernel.cell_contents = self._as_region(graph, found.kernel.cell_contents)
            return prologue(callback)

        return entering

    def _lost(self) -> None:
        builder = self.tracer.builder
        builder.unaudited(builder.site(COMPILED_GRAPH, self.tracer.locator.place()), _UNKNOWN_WRAPPER)

    def _as_region(self, graph: Graph, kernel: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
        def run(inputs: list[Any]) -> Any:
            if not (self.tracer.open and _torch.is_dispatching(self.tracer)):
                return kernel(inputs)
            with self.tracer.observer.observing(COMPILED_GRAPH):
                graph.find_modules()
            return Region(self.tracer, graph, inputs).run(lambda: kernel(inputs))

        return run

    def _launching(self, reason: str, launch: Callable[..., Any]) -> Callable[..., Any]:
        def launching(compiled: Any, inputs: list[Any], *args: Any, **kwargs: Any) -> Any:
            self.tracer.locator.thread.inductor = True
            if not (self.tracer.open and _torch.is_dispatching(self.tracer)):
                return launch(compiled, inputs, *args, **kwargs)
            # Outside a region. Unless it is listed, its results would pass for data from before the trace.
            site = self.tracer.builder.site(COMPILED_GRAPH, self.tracer.locator.place())
            results, given = Results(self.tracer, Reference(COMPILED_GRAPH, launch), site, ()), list(inputs)
            with self.tracer.observer.observing(COMPILED_GRAPH):
                results.read(value for value in given if isinstance(value, Tensor))
            others = [mode for mode in _torch.active_modes() if mode is not self.tracer]
            with _torch.with_modes(others), self.tracer.locator.thread.in_a_kernel():
                returned = launch(compiled, inputs, *args, **kwargs)
            results.adopt(_torch.tree_leaves([returned, given]), reason)
            return returned

        return launching

    def _recomputing(self, recompute: Callable[..., Any]) -> Callable[..., Any]:
        """A kernel's node may be the first to need what checkpointing has dropped, also for other nodes."""

        def recomputing(*args: Any, **kwargs: Any) -> Any:
            paused_at, modes = self.tracer.locator.thread.paused_at, _torch.active_modes()
            if paused_at is None or paused_at != running_node() or self.tracer in modes:
                return recompute(*args, **kwargs)
            with _torch.with_modes([*modes, self.tracer]):
                return recompute(*args, **kwargs)

        return recomputing

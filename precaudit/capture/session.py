"""One trace from start to end: it installs the mode and the hooks, and takes them away again."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from precaudit import _torch
from precaudit.capture import interrupts
from precaudit.capture.devices.streams import capturing
from precaudit.capture.dispatch.mode import Tracer
from precaudit.capture.distributed.job import Job
from precaudit.capture.intercept import patches, proofs
from precaudit.capture.intercept.sites import Locator
from precaudit.capture.keep.keeper import Keeper
from precaudit.capture.observe.hooks import Hooks
from precaudit.capture.observe.models import leaves
from precaudit.capture.observe.observer import Observer
from precaudit.capture.record import environment
from precaudit.capture.record.builder import TraceBuilder, describe
from precaudit.capture.reference.originals import Originals
from precaudit.capture.reference.packing import Packing
from precaudit.capture.reference.restorer import Restorer
from precaudit.capture.regions.dynamo import CompiledGraphs
from precaudit.capture.regions.kernels import CustomKernels
from precaudit.capture.scan import waves
from precaudit.capture.scan.twins import Twins
from precaudit.capture.shadow import host_reads, memory, steering
from precaudit.capture.shadow.provenance import Provenance
from precaudit.capture.triton.launches import TritonLaunches
from precaudit.emulate.state import Emulation
from precaudit.errors import UsageError
from precaudit.records.collector import collector_slowed
from precaudit.records.ops import IN_A_GRAPH
from precaudit.records.reproducer.requests import DEFAULT_MB, Request
from precaudit.records.trace import TraceRecord
from precaudit.rules.call import wide_dtype

_starting = threading.Lock()
_active: "Session | None" = None


def active() -> "Session | None":
    return _active


def drop_inherited() -> None:
    """Take away the hooks of the parent's trace, so that a forked rank can start its own."""
    if _active is not None and not _active.mode.open:
        _active._installed.close()


def refuse_nesting(running: bool = False) -> None:
    if running or _active is not None:
        raise UsageError("a trace is already running, and traces cannot be nested; end that one first")


def _forked() -> None:
    """A forked worker, such as a `DataLoader`'s, inherits the mode, but its records would go nowhere."""
    if _active is not None:
        _active.mode.open = False
        _active.provenance.memory.devices.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forked)


@contextmanager
def beneath_users_modes(ours: _torch.TorchDispatchMode) -> Iterator[None]:
    """A user's own mode, such as a FLOP counter, removes whichever mode is on top when its block ends."""
    lifted = []
    while (modes := _torch.active_modes()) and modes[-1] is not ours and not isinstance(modes[-1], Emulation):
        lifted.append(_torch.pop_mode())
    try:
        yield
    finally:
        for mode in reversed(lifted):
            _torch.push_mode(mode)


class Session:
    def __init__(
        self,
        *,
        exhaustive: bool,
        own_only: bool,
        detailed_steps: int,
        timeout: float = 30,
        originals: Originals | None = None,
        kept: Originals | None = None,
        unquantised: bool = False,
        requests: Sequence[Request] = (),
        keep_mb: float = DEFAULT_MB,
        steer: bool = False,
        heartbeat: Callable[[int], None] | None = None,
    ) -> None:
        """Shadows start from the `originals`, and `kept` receives what this run starts from."""
        if steer and own_only:
            raise UsageError("the shadows steer a run, and a trace with own_only keeps none")
        self.builder = TraceBuilder(detailed_steps, Twins(saving_memory=own_only), heartbeat)
        self.builder.keeper = Keeper(requests, keep_mb)
        self.provenance = Provenance(self.builder, own_only, steer)
        self.observer = Observer(self.provenance, Locator())
        self.restorer = Restorer(self.provenance, originals, kept)
        if not own_only:
            self.observer.restore, self.provenance.restore = self.restorer.start, self.restorer.source
            self.observer.partitions.restore = self.restorer.piece
            self.provenance.unquantised = unquantised
        self.host_reads = host_reads.HostReads(self.provenance)
        self.mode = Tracer(self.observer, self.host_reads, exhaustive)
        self.job = Job(self.mode, timeout)
        self._installed = ExitStack()
        self._error: str | None = None

    def start(self, model: nn.Module | None) -> None:
        global _active
        if _torch.dynamo_is_on() or torch.compiler.is_dynamo_compiling():
            raise UsageError("a trace cannot start inside torch.compile; put it around the call")
        with _starting:
            refuse_nesting()
            _active = self
        with ExitStack() as stack:
            stack.enter_context(interrupts.deferred())
            stack.enter_context(collector_slowed())
            stack.callback(self._release)
            self.observer.locator.begin()
            torch.clear_autocast_cache()  # its weights were rounded where the shadow could not see
            if model is not None:
                with self.observer.observing("start") as site:
                    self.observer.add_model(model, site)
                self.restorer.raise_refusals()
            hooks = Hooks(self.observer, self.mode)
            hooks.install(stack)
            self.mode.in_compiled_code = lambda: hooks.unseen.hidden
            CompiledGraphs(self.mode).install(stack)
            TritonLaunches().install(stack)
            CustomKernels(self.mode).install(stack)
            Packing(self.mode).install(stack)
            self.job.install(stack)
            for method in (*patches.SHARING, *patches.COPYING):
                stack.enter_context(method.wrapped(partial(self._noting_reads, method)))
            stack.enter_context(patches.PRINTING.wrapped(self._noting_prints))
            if self.provenance.steered:
                for method in patches.CONSTRUCTING:
                    stack.enter_context(method.wrapped(partial(self._keeping_numbers, method)))
                stack.enter_context(patches.ASSIGNING.wrapped(self._assigning_numbers))
            stack.enter_context(patches.graph_replay().wrapped(self._noting_replays))
            stack.enter_context(self.mode)
            self._installed = stack.pop_all()

    def stop(self, error: BaseException | None) -> TraceRecord:
        self._error = describe(error) if error else None
        with self._installed:
            with self.observer.observing("end") as site:
                self.job.collectives.finish_all(patiently=error is None)
                self.observer.end_step(site)
                for reason in proofs.failures():
                    self.builder.unaudited(replace(site, op="torch"), reason)
            record = self.record()
        if self.restorer.kept is not None:
            self.restorer.kept.note_factors(record)
        return self.job.end(record)

    def _release(self) -> None:
        global _active
        self.mode.open, _active = False, None
        self.provenance.memory.devices.finish()
        self.provenance.memory.clear()
        if self.provenance.memory.devices.used:
            waves.table.cache_clear()  # which may take megabytes of a device
        self.observer.locator.end()

    def record(self) -> TraceRecord:
        """Everything so far."""
        with self.builder.lock, _torch.unobserved():
            self.provenance.memory.devices.order()
            record = TraceRecord(
                **self.builder.contents(),
                environment=environment.describe(),
                emulated=self.mode.emulated,
                exhaustive=self.mode.exhaustive,
                own_only=self.provenance.own_only,
                steered=self.provenance.steered,
                error=self._error,
                models=tuple(prefix for prefix, _ in self.observer.models.roots),
            )
        return self.job.ranked(record)

    def watch(self, name: str, value: Any) -> None:
        with self.observer.observing("watch") as site:
            if capturing():
                self.builder.unaudited(site, IN_A_GRAPH)
                return
            for path, tensor in leaves(value, name):
                self.observer.watch(path, tensor, site)

    def shadow(self, tensor: Tensor) -> Tensor:
        if self.provenance.own_only:
            raise UsageError("a trace with own_only=True keeps no shadows")
        if not isinstance(tensor, Tensor):
            raise UsageError(f"shadow takes a tensor, not {type(tensor).__name__}")
        local = _torch.local_part(tensor)[0]
        if _torch.is_zero_tensor(local):
            with _torch.unobserved():
                return torch.zeros(local.shape, dtype=wide_dtype(local.dtype), device=local.device)
        if not _torch.has_memory(local):
            raise UsageError(
                "only dense tensors have shadows; this one is sparse, nested, quantized or without data"
            )
        site = self.builder.site("shadow", self.observer.locator.place())
        devices = self.provenance.memory.devices
        if capturing():
            raise UsageError("a tensor has no values, and so no shadow, while a CUDA graph is being captured")
        with self.builder.lock, _torch.unobserved():
            if devices.lack_fp64([local]):
                raise UsageError(f"{local.device} has no fp64, so its tensors have no shadows")
            devices.order()
            state = self.provenance.read(local, site)
            if not state.on_cpu:
                self.provenance.late_checks.settle()
            return memory.shadow(local, state).clone().detach()

    def _noting_replays(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def replay(*args: Any, **kwargs: Any) -> Any:
            # Under `torch.compile`, a graph is only how a region's kernel is launched.
            if not self.observer.locator.thread.is_in_a_kernel:
                with self.observer.observing("CUDAGraph.replay") as site:
                    self.provenance.give_up(site, IN_A_GRAPH, replayed=True)
            return original(*args, **kwargs)

        return replay

    def _noting_reads(self, method: patches.Method, original: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a `Tensor` method that reads memory without going through the dispatcher."""

        def noting(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if _torch.has_memory(tensor) and _torch.is_dispatching(self.mode) and not capturing():
                with self.observer.observing(f"Tensor.{method.name}") as site:
                    shared, steered = method in patches.SHARING, self.provenance.steers(site)
                    if steered and shared and method.name != "data_ptr":
                        state = self.provenance.touch(tensor)
                        if state.node is not None:
                            steering.overwrite(self.provenance, self.provenance.read(tensor, site))
                    self.host_reads.left(tensor, site, shared=shared)
                    if steered and not shared:
                        return steering.numbers(self.provenance, tensor, site)
            return original(tensor, *args, **kwargs)

        return noting

    def _noting_prints(self, original: Callable[..., str]) -> Callable[..., str]:
        def printing(tensor: Tensor, *, tensor_contents: str | None = None) -> str:
            if _torch.has_memory(tensor) and _torch.is_dispatching(self.mode) and not capturing():
                with self.observer.observing(host_reads.AS_TEXT) as site:
                    tensor_contents = tensor_contents or self.host_reads.printed(tensor, site)
            return original(tensor, tensor_contents=tensor_contents)

        return printing

    def _keeping_numbers(self, method: patches.Method, original: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function that rounds Python's numbers to a tensor's format before any op sees them."""
        position = 1 if method.owner is Tensor else 0

        def making(*args: Any, **kwargs: Any) -> Any:
            tensor = original(*args, **kwargs)
            if not torch.compiler.is_compiling() and _torch.is_dispatching(self.mode) and not capturing():
                with self.observer.observing("torch.tensor") as site:
                    if self.provenance.steers(site):
                        data = args[position] if len(args) > position else kwargs["data"]
                        steering.start_from_numbers(self.provenance, tensor, data, site)
            return tensor

        return making

    def _assigning_numbers(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """`x[i] = 0.1` makes a tensor of the number, and here that one keeps it in its shadow."""

        def assigning(tensor: Tensor, index: Any, value: Any) -> None:
            number = isinstance(value, float) and not torch.compiler.is_compiling()
            if number and _torch.has_memory(tensor) and tensor.is_floating_point() and not capturing():
                value = torch.tensor(value, dtype=tensor.dtype, device="cpu")
            original(tensor, index, value)

        return assigning


_torch.never_compile(Session.watch)

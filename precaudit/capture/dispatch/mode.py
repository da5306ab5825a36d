"""The one dispatch mode. It runs every op as it would have run, and audits it on the side."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.devices.streams import capturing
from precaudit.capture.dispatch import lists, other_paths, retry
from precaudit.capture.dispatch.audit import Audit
from precaudit.capture.dispatch.flatten import Flattening
from precaudit.capture.dispatch.inside import look_inside
from precaudit.capture.intercept import op_info
from precaudit.capture.intercept.op_info import OpInfo, Way
from precaudit.capture.intercept.sites import Locator
from precaudit.capture.measure.ledger import why_unchecked
from precaudit.capture.observe.frameworks import is_padding
from precaudit.capture.observe.models import leaves
from precaudit.capture.observe.observer import Observer
from precaudit.capture.record.builder import TraceBuilder
from precaudit.capture.scan.twins import Twins
from precaudit.capture.shadow import memory, probes, steering
from precaudit.capture.shadow.host_reads import HostReads
from precaudit.capture.shadow.provenance import Provenance
from precaudit.capture.shadow.room import NO_ROOM
from precaudit.emulate import state as emulation
from precaudit.emulate.emulator import is_emulated
from precaudit.records.graph import Role
from precaudit.records.ops import DRAWN_FROM, IN_A_GRAPH, NO_FP64, UNKNOWN_TORCH, WHILE_EMULATING, Phase, Site
from precaudit.rules import sparse
from precaudit.rules.call import Call, is_inexact, tensors_in
from precaudit.rules.registry import Rule

_NOT_DENSE = "it writes to a sparse tensor, or works on nested, quantized or other ones that have no shadow"
_NO_KERNEL = f"{UNKNOWN_TORCH}: this op's kernel was not found, so the ops inside it are not seen"
_MUL, _RECORD_STREAM = torch.ops.aten.mul.Tensor, torch.ops.aten.record_stream.default
_ONES_LIKE = torch.ops.aten.ones_like.default
_RESIZING = "resize_", "resize_as_"
_NUMBERS = frozenset((bool, int, float, complex))


class Tracer(_torch.QuickMode):
    def __init__(self, observer: Observer, host_reads: HostReads, exhaustive: bool) -> None:
        super().__init__()
        self.observer, self.host_reads, self.exhaustive = observer, host_reads, exhaustive
        self.provenance, self.builder, self.locator = observer.provenance, observer.builder, observer.locator
        self.devices, self.late_checks = self.provenance.memory.devices, self.provenance.late_checks
        self._emulating: dict[str, bool] = {}
        """Each emulation under which an op ran on the CPU, and whether it changed any."""
        self.collective: Callable[[Call, Site, Callable[[], Any]], Any] = lambda call, site, run: run()
        self.delivery: Callable[[Call], bool] = lambda call: False
        self.open = True
        self.in_compiled_code: Callable[[], bool] = lambda: False
        """Whether a compiled function is running, so that no hook fires."""
        self._ran_eagerly = False
        self._look_inside = None if self.provenance.own_only else partial(look_inside, _inner_tracer)

    @property
    def emulated(self) -> tuple[str, ...]:
        """Beside a GPU, the host loads batches and counts steps, which emulates nothing."""
        return tuple(sorted(p for p, changed in self._emulating.items() if changed or not self.devices.used))

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Mark the ops of a block as those of a region's reference."""
        thread = self.locator.thread
        before, thread.replaying = thread.replaying, True
        try:
            yield
        finally:
            thread.replaying = before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.open:
            return func(*args, **(kwargs or {}))
        returned = self._dispatch(func, types, args, kwargs or {})
        if self.locator.thread.made is not None:
            self.locator.returned(returned)
        return returned

    def _dispatch(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if type(func) is not _torch.OpOverload and not isinstance(func, _torch.OpOverload):
            return self._higher_order(func, args, kwargs)
        if types and any(map(_torch.has_own_dispatch, types)):
            if all(map(_torch.is_symbolic, filter(_torch.has_own_dispatch, types))):
                return func(*args, **kwargs)
            return NotImplemented  # a subclass such as DTensor unwraps itself, and its plain ops come back
        info = op_info.info_for(func)
        way = info.way
        if args and type(args[0]) in _NUMBERS and _torch.refuses_number(func):
            # TorchScript works on its constants, and torch hands those to a mode as Python numbers.
            return func(*_torch.numbers_as_tensors(func, args), **kwargs)
        if way is Way.PASS and not (info.reorders and sparse.is_sparse(args[0])):
            if info.selects and _torch.graph_task() == -1:
                self.builder.step.views[f"{info.op.base}{args[1:]}"] = None
            if self.locator.has_new_nodes():
                self.locator.place()
            if func is _RECORD_STREAM and _torch.has_memory(args[0]):
                self._record_stream(*args)
            if info.op.base in _RESIZING:
                return self._run_with_room(info, args, kwargs)
            return info.op.run(*args, **kwargs)
        if capturing():  # whatever was launched now would become a part of the user's graph
            self.builder.unaudited(self.builder.site("CUDAGraph.capture", self.locator.place()), IN_A_GRAPH)
            return self._run(info, args, kwargs)
        if self.devices.used:
            with self.builder.lock:
                self.devices.order()
        if way is Way.OPEN or (info.kernel and args[0].is_cpu):
            return self._open(info, args, kwargs)
        if way is Way.BLANK or way is Way.LIFT:
            return self._arrive(info, self._run_with_room(info, args, kwargs))
        if func is _MUL and other_paths.is_spreading(args):
            return self._inside(other_paths.spread, *args)
        if way is Way.COLLECTIVE and self.builder.find_rank:
            self.builder.find_rank()
        call = Call.of(info.op, args, kwargs)
        tensors = call.tensors()
        site = self._site(info, call, tensors)
        if func is _ONES_LIKE and site.phase is not Phase.BACKWARD and _torch.is_seeding_backward():
            self.observer.loss(args[0])
        if way is Way.COLLECTIVE:
            return self.collective(call, site, lambda: func(*args, **kwargs))
        if way is Way.FLATTEN:
            return self._flatten(call, site)
        if way is Way.DRAW and self.provenance.steers(site) and steering.is_shifted_normal(call):
            return self._inside(steering.shifted_normal, call)
        if _torch.are_ordinary(tensors):
            return self._audit(info, call, info.rule, site, args, kwargs)
        with _torch.lazy_views_restored() if any(map(_torch.may_be_lazy_view, tensors)) else nullcontext():
            if all(map(_torch.has_memory, tensors)):
                return self._audit(info, call, info.rule, site, args, kwargs)
            if way is not Way.DRAW and (dense := sparse.as_dense(call)) is not None:
                return self._audit(info, *dense, site, args, kwargs)
            return self._unshadowed(info, call, site, tensors, self._run(info, args, kwargs))

    def _site(self, info: OpInfo, call: Call, tensors: list[Tensor]) -> Site:
        """Where the op runs. The first op of a forward or backward pass after an update starts a new step."""
        builder, name = self.builder, info.op.name
        building = bool(builder.step.updaters) and torch.is_grad_enabled() and self.locator.has_new_nodes()
        place = self.locator.place()
        backward = place.phase is Phase.BACKWARD
        starting = backward or (place.phase is Phase.FORWARD and (building or info.way is Way.DRAW))
        if starting and builder.step.updaters:
            with self.observer.observing("step") as site:
                self.observer.advance(site, training=backward or building)
        site = builder.site(name, place)
        if backward:
            builder.step.backward = True
        elif info.op.written and builder.step.backward:
            site = self._as_update(call, site)
        if gap := other_paths.taken(call, site, _torch.current_node() if backward else None):
            builder.unaudited(*gap)
        if _torch.mode_count() and (phrase := emulation.describe()):
            if place.compiled and not self._ran_eagerly:
                self._ran_eagerly = True
                builder.unaudited(site, WHILE_EMULATING)
            if any(t.is_cpu for t in tensors):
                self._emulating[phrase] = self._emulating.get(phrase) or is_emulated(call.op.func, tensors)
        return site

    def _as_update(self, call: Call, site: Site) -> Site:
        if call.op.base == "_amp_update_scale_":
            with self.observer.observing(site.op):
                self.observer.scale_updated(call["self"], call["found_inf"])
            return site
        return self.as_update(tensors_in(call.args.get("self")), site)

    def as_update(self, written: list[Tensor], site: Site) -> Site:
        """After backward, a write to a parameter is an update, whether or not an optimizer makes it."""
        if (site.phase is Phase.FORWARD and not self.locator.thread.modules) or (
            site.phase is Phase.OPTIMIZER and self.in_compiled_code()
        ):
            targets = [t for t in written if _torch.has_memory(t)]
            if any(self.provenance.memory.state(t).parameter for t in targets):
                with self.observer.observing(site.op):
                    self.observer.updated_by_hand(site)
                return replace(site, phase=Phase.OPTIMIZER)
        return site

    def _audit(self, info: OpInfo, call: Call, rule: Rule, site: Site, args: Any, kwargs: Any) -> Any:
        """The usual way of an op: prepare, run it, and finish."""
        builder, tensors, drawing = self.builder, call.tensors(), info.way is Way.DRAW
        if self.devices.lack_fp64(tensors, kwargs.get("device") if kwargs else None):
            return self._unshadowed(info, call, site, tensors, self._run(info, args, kwargs), NO_FP64)
        if info.op.base == "copy_":
            if self.delivery(call):
                return self._run(info, args, kwargs)
            if all(t.dtype is torch.uint8 for t in tensors) and self._copied_storage(call, site):
                return args[0]
        audits = [
            Audit(part, rule, site, self.host_reads, self.exhaustive, self._look_inside)
            for part in (rule.split(call) if rule.split else (call,))
        ]
        with builder.lock, _torch.no_dispatch(), _torch.no_torch_function(), builder.staging:
            for audit in audits:
                try:
                    audit.prepare(drawing)
                except Exception as error:
                    audit.failure = why_unchecked(error)
            if self.devices.used and audits and rule.written(call):
                self._before_writing(audits, site, tensors)
            if drawing and audit.reads_floats and audit.failure is None:
                with suppress(RuntimeError):  # the real op then says what is wrong with its weights
                    return audit.draw_from_shadows()

        returned = self._run_with_room(info, args, kwargs, audits)

        made = tensors_in(returned)
        if not (_torch.are_ordinary(made) or all(map(_torch.has_memory, made)) or sparse.exposes_parts(rule)):
            return self._unshadowed(info, call, site, tensors, returned)
        with builder.lock, _torch.no_dispatch(), _torch.no_torch_function(), builder.staging:
            if self.devices.used:
                self.devices.order()  # another thread may have had a turn
            self._finish(audits, call, returned, drawing)
            if self.devices.used:
                self._attempt(site, self.late_checks.look)
                self._keep_free(site, tensors + made)
            if builder.is_flush_due():
                self._attempt(site, builder.flush)
        if audits and audits[0].answer is not None:
            return audits[0].answer
        return returned

    def _before_writing(self, audits: list[Audit], site: Site, tensors: list[Tensor]) -> None:
        """On a device. An op in place cannot be tried again, and its shadows may just have taken its room."""
        # Torch's optimizers write what the forward pass, or their own last op, has just looked at.
        if site.phase is not Phase.OPTIMIZER:
            self._attempt(site, self.late_checks.look)
        if not self._keep_free(site, tensors):
            for audit in audits:
                audit.drop(NO_ROOM)

    def _keep_free(self, site: Site, used: list[Tensor]) -> bool:
        nbytes = sum(tensor.nbytes for tensor in used if tensor.layout is torch.strided)
        return self.provenance.make_room(site, partial(self.provenance.room.keep_free, nbytes))

    def _finish(self, audits: list[Audit], call: Call, returned: Any, drawing: bool) -> None:
        """There is one audit, or one for each position in an op's lists. Each either finishes or resyncs."""
        failed_together = None
        if call.op.written and len(audits) > 1:
            failed_together = _failure(lists.skip_overlapping, call, audits) or _failure(
                lists.replay_whole, call, audits
            )
        for i, audit in enumerate(audits):
            own = returned[i : i + 1] if audit.rule.split and returned is not None else returned
            failure = audit.failure or failed_together
            if not failure and not drawing:
                try:
                    audit.finish(own)
                except Exception as error:
                    failure = why_unchecked(error)
            elif not failure and not audit.exact and call.op.base not in ("bernoulli", "bernoulli_"):
                failure = DRAWN_FROM if any(map(is_inexact, tensors_in(own))) else None
            if failure == NO_ROOM:
                self.provenance.give_up(audit.site, failure)
            if (drawing or failure) and (lost := _failure(audit.resync, own, failure)):
                self.builder.unaudited(audit.site, lost)

    def _attempt(self, site: Site, work: Callable[[], None]) -> None:
        if failure := _failure(work):
            self.builder.unaudited(site, failure)

    def _record_stream(self, tensor: Tensor, stream: torch.Stream) -> None:
        with self.observer.observing("aten.record_stream"):
            if (buffer := self.provenance.memory.state(tensor).buffer) is not None and not buffer.is_away:
                buffer.data.record_stream(stream)

    def _flatten(self, call: Call, site: Site) -> Any:
        flattening, prepared = Flattening(call["weight_arr"], site, self.provenance), False
        with self.observer.observing(site.op):
            flattening.prepare()
            prepared = True
        buffer = call.run()
        with self.observer.observing(site.op):
            self.provenance.memory.state(buffer).lost = site  # unless it is written below
            if prepared:
                flattening.finish(buffer)
        return buffer

    def _run_with_room(self, info: OpInfo, args: Any, kwargs: Any, audits: Sequence[Audit] = ()) -> Any:
        """Run the user's op. If the device has no memory for it, move the shadows out of its way."""
        if not self.devices.used:
            return self._run(info, args, kwargs)
        rewind = retry.rewinder(Call.bind(info.op.func, args, kwargs)) if info.seeded else None
        try:
            return self._run(info, args, kwargs)
        except torch.OutOfMemoryError:
            repeatable = False
            with self.observer.observing(info.op.name) as site:
                if not self.provenance.make_room(site, self.provenance.room.spill):
                    for audit in audits:
                        audit.drop(NO_ROOM)
                call = audits[0].call if len(audits) == 1 else Call.of(info.op, args, kwargs)
                repeatable = retry.made_repeatable(call, info.rule, self.provenance)
                self.builder.flush()
            if not repeatable:
                raise
        if rewind is not None:
            rewind()
        return self._run(info, args, kwargs)

    def _copied_storage(self, call: Call, site: Site) -> bool:
        """Do a `copy_` of all the bytes of a shadowed storage, as `deepcopy` does it, if this is one."""
        provenance, pair = self.provenance, tensors_in([call["self"], call["src"]])
        with self.builder.lock, _torch.unobserved():
            states = [provenance.touch(tensor) for tensor in pair]
            target, source = states[0], states[-1]
            whole = (
                len(pair) == 2 and all(map(memory.covers, pair, states)) and target.nbytes == source.nbytes
            )
            if not whole or source.exact or source.dtype is torch.uint8 or source.node is None:
                return False
            if not all(tensor.dim() == 1 for tensor in pair) or probes.was_overwritten(source):
                return False
            call.run()
            role = Role.MOVE
            if failure := _failure(memory.share_storage, target, source, pair[0].device):
                self.builder.unaudited(site, failure)
                memory.restart(target)
                role = Role.ADOPTED
            provenance.wrote(pair[0], target, site, role, (source.node,), taint=source.taint)
        return True

    def _run(self, info: OpInfo, args: Any, kwargs: Any) -> Any:
        if info.autocasts:
            with _torch.autocast_restored():
                return info.op.run(*args, **kwargs)
        return info.op.run(*args, **kwargs)

    def _open(self, info: OpInfo, args: Any, kwargs: Any) -> Any:
        func = info.op.func
        tensors = tensors_in([*args, *kwargs.values()])
        kernel = info.kernel or ("CPU" if all(tensor.is_cpu for tensor in tensors) else "CUDA")
        is_dense = all(map(_torch.has_memory, tensors))
        # Calling a kernel that is not there would crash the interpreter.
        if is_dense and (info.kernel or _torch.has_kernel(func, kernel)):
            return self._inside(_torch.call_kernel, func, kernel, args, kwargs)
        call, why = Call.bind(func, args, kwargs), _NO_KERNEL if is_dense else _NOT_DENSE
        return self._unshadowed(
            info, call, self._site(info, call, tensors), tensors, func(*args, **kwargs), why
        )

    def _inside(self, work: Callable[..., Any], *args: Any) -> Any:
        """Do an op's work with the mode back on, so that the ops it is made of are audited."""
        _torch.push_mode(self)
        try:
            with _torch.lazy_views_restored():
                return work(*args)
        finally:
            _torch.pop_mode()

    def _arrive(self, info: OpInfo, tensor: Tensor) -> Tensor:
        """A tensor that is new: still without values, or filled from Python."""
        if self.locator.has_new_nodes():
            self.locator.place()
        if not _torch.has_memory(tensor):
            return tensor
        if info.way is Way.BLANK and is_padding():
            # Whatever the memory held, perhaps a NaN, would pass for a value that a foreign kernel wrote.
            with self.observer.observing("padding") as site:
                self.provenance.wrote(tensor.zero_(), self.provenance.touch(tensor), site, Role.CONSTANT, ())
        elif info.way is Way.BLANK:
            blank = tensor.numel() > 0 and not (tensor.dim() == 1 and _torch.fills_by_hand(tensor))
            with self.builder.lock:
                state = self.provenance.memory.state(tensor)
                state.blank = state.partly_written = blank
        elif tensor.numel() == 1 and not tensor.is_complex():
            # On a GPU this waits only for the copy that has just made the host wait.
            with self.observer.observing("torch.tensor") as site:
                state, value = self.provenance.memory.state(tensor), tensor.item()
                if state.node is None:
                    arguments = (("value", value),)
                    returned = self.host_reads.gathered(tensor) or self.host_reads.behind(site)
                    read = returned.read if returned else None
                    self.provenance.wrote(tensor, state, site, Role.CONSTANT, (), arguments, returned=read)
        elif self.host_reads.has_numbers:
            with self.observer.observing("torch.tensor") as site:
                self.host_reads.gathered(tensor)
        return tensor

    def _unshadowed(
        self,
        info: OpInfo,
        call: Call,
        site: Site,
        tensors: list[Tensor],
        returned: Any,
        why: str = _NOT_DENSE,
    ) -> Any:
        everything = [*tensors, *tensors_in(returned)]
        if not any(t.is_meta or _torch.has_own_dispatch(type(t)) for t in everything):
            with self.observer.observing(site.op):
                audit = Audit(call, info.rule, site, self.host_reads, self.exhaustive, None)
                audit.resync(returned, why)
        return returned

    def _higher_order(self, func: Any, args: Any, kwargs: Any) -> Any:
        if kernel := _torch.dense_kernel(func):
            return self._inside(lambda: kernel(*args, **kwargs))
        returned = func(*args, **kwargs)
        with self.observer.observing(f"higher_order.{func.name()}") as site:
            self.builder.unaudited(site, "the ops inside a higher-order op are not seen")
            for _, tensor in leaves(returned):
                if _torch.has_memory(tensor) and (state := self.provenance.touch(tensor)).node is None:
                    self.provenance.wrote(tensor, state, site, Role.ADOPTED, ())
        return returned


_torch.never_compile(Tracer.__torch_dispatch__)


def _inner_tracer() -> Tracer:
    """A tracer with records and shadows of its own, and no hooks."""
    provenance = Provenance(TraceBuilder(1, Twins(saving_memory=True)), own_only=False)
    return Tracer(Observer(provenance, Locator()), HostReads(provenance), exhaustive=False)


def _failure(work: Callable[..., None], *args: Any) -> str | None:
    """Do a part of an audit, and say why if it could not be done. Nothing here may stop the user's run."""
    try:
        work(*args)
    except Exception as error:
        return why_unchecked(error)
    return None

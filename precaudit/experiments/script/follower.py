"""Starting a trace at a script's first model call, and ending it after enough steps.

Building the model, loading it and wrapping it come before that call, and so give the starting weights. Trial
calls inside a constructor do not count, and a compiled function does. One thread is traced: the main one, or
another that first calls a model in training mode with gradients on.

`--steps N` raises `SystemExit(0)` at the first model call after step N, so `finally` blocks run and later
checkpoints do not. Ranks end at their next call with gradients on, since one of them may evaluate alone.

Under `--precision`, each model call and backward pass runs in that mode, and an fp32 model's 16-bit outputs
are returned as fp32. A loss outside the model and the optimizer run as the script wrote them, without loss
scaling. The mode overrides an autocast around the model's call, but not one inside its `forward`.
"""

import gc
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from precaudit import _torch
from precaudit.capture import ending, session
from precaudit.capture.intercept import patches
from precaudit.capture.intercept.unseen import Unseen
from precaudit.capture.observe.models import leaves
from precaudit.emulate.precision import precision
from precaudit.errors import PrecauditError
from precaudit.experiments.script import signals
from precaudit.experiments.script.launch import Enough
from precaudit.experiments.script.main_thread import MainThread
from precaudit.records.trace import TraceRecord
from precaudit.report.terminal import contained

_HALVES = (torch.float16, torch.bfloat16)


class _Token:
    """Lives as long as a thread."""


class Follower:
    def __init__(
        self,
        *,
        steps: int | None,
        mode: str | None,
        from_launch: bool,
        options: dict[str, Any],
        keep: Callable[[TraceRecord, bool], None],
        began: Callable[[], None],
        ends_script: bool,
        lock: "threading.RLock",
    ) -> None:
        """`keep` receives the trace when it ends, and whether the script failed. `lock` is held meanwhile.

        `options` are those of a `Session`.
        """
        self.steps, self.mode, self.options, self.keep = steps, mode, options, keep
        self.began, self.ends_script, self._lock = began, ends_script, lock
        self.enough = False
        self.fault: PrecauditError | None = None
        self._from_launch = from_launch
        self._session: session.Session | None = None
        self._over = False
        self._inside = False
        self._thread = threading.main_thread().ident
        self._main = MainThread()
        self._of_thread = threading.local()
        self._unseen = Unseen(self._install_global)

    @property
    def _running(self) -> bool:
        return self._session is not None

    def install(self, stack: ExitStack) -> None:
        session.drop_inherited()
        if self.mode not in (None, "fp32"):
            # As in any precision mode. Now, since it cannot be done once a compiled model has been entered.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if self.steps and self.ends_script:
            self._main.install(stack)
        self._unseen.install(stack)
        self._unseen.before_compiled(stack, self._entering_compiled)
        if self.mode:
            for method in patches.DIFFERENTIATING:
                stack.enter_context(method.wrapped(self._differentiating))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)
        if self._from_launch:
            self._begin(None)

    def _install_global(self, stack: ExitStack) -> None:
        # A forward hook would run too late: the tracer's own hooks would miss the call that is under way.
        stack.enter_context(patches.MODULE_CALL.wrapped(self._calling))
        if self.steps:
            stack.enter_context(register_optimizer_step_pre_hook(lambda *_: self._stop_if_enough(False)))

    def _entering_compiled(self) -> None:
        """A compiled function may call the model, where that is not seen."""
        if self._is_outermost() and not _is_trial():
            self._stop_if_enough(True)
            if not self._running and not self._over and session.active() is None:
                self._begin(None)

    def finish(self, error: BaseException | None) -> None:
        """End the trace, if it is running."""
        with self._lock, contained("finish the trace"):
            self._over = True
            if (record := self._stop(error)) is not None:
                self.keep(record, error is not None)

    def _stop(self, error: BaseException | None) -> TraceRecord | None:
        running, self._session = self._session, None
        if running is None:
            return None
        with signals.taking(running.builder.lock) if ending.is_abrupt(running) else nullcontext():
            record = ending.end(running, error)
        self.fault = running.job.collectives.fault
        return _first_steps(record, self.steps) if self.steps else record

    def _begin(self, model: nn.Module | None) -> None:
        self._over = True  # unless it starts
        with contained("start the trace"):
            self._start(model)
            self._over = False

    def _start(self, model: nn.Module | None) -> None:
        starting = session.Session(**self.options)
        starting.job.collectives.raising = False  # the command says which rank did not take part
        with session.beneath_users_modes(starting.mode):
            starting.start(model)
        self._session = starting
        self.began()

    def _forked(self) -> None:
        """A `DataLoader`'s workers inherit the mode, and would audit ops that nobody reads."""
        if self._session is not None:
            self._session.mode.open = False
        self._session, self._over, self.enough = None, True, False

    def _stop_if_enough(self, at_model_call: bool) -> None:
        if self._session is not None and self.steps:
            builder = self._session.builder
            taken = len(builder.steps) + (at_model_call and bool(builder.step.updaters))
            # One rank may evaluate while the others wait for it, so ranks stop only where they train.
            together = self._session.job.world_size == 1 or torch.is_grad_enabled() or not at_model_call
            if taken >= self.steps and together:
                self.enough = True
                self.finish(None)
        self._end_script_if_enough()

    def _end_script_if_enough(self) -> None:
        if self.enough and self.ends_script:
            is_main = threading.current_thread() is threading.main_thread()
            self.ends_script = is_main or self._main.end()
            if self.ends_script:
                # Python prints a thread's traceback even for a subclass of `SystemExit`.
                raise Enough(0) if is_main else SystemExit(0)

    def _is_outermost(self) -> bool:
        return not self._inside and threading.get_ident() == self._thread and _torch.graph_task() == -1

    def _move_if_training(self, module: nn.Module) -> None:
        """Follow this thread in place of the main one, if it trains before anything is traced."""
        if self._thread != threading.main_thread().ident or threading.get_ident() == self._thread:
            return
        if not (torch.is_grad_enabled() and module.training and _is_model(module)):
            return
        with self._lock:
            is_free = not (self._running or self._over or self._inside) and session.active() is None
            if is_free and self._thread == threading.main_thread().ident:
                self._thread = threading.get_ident()
                self.ends_script = self.ends_script and self._main.can_be_ended
                # A dispatch mode can be left only in its own thread. Its locals are dropped there as it ends.
                self._of_thread.token = token = _Token()
                weakref.finalize(token, self.finish, None).atexit = False

    def _calling(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def __call__(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            # `torch.compile(model)` keeps this function, and calls it with Dynamo on.
            if torch.compiler.is_dynamo_compiling() or self._unseen.calls:
                return call(module, *args, **kwargs)
            self._move_if_training(module)
            if not self._is_outermost() or not _is_model(module):
                return call(module, *args, **kwargs)
            self._stop_if_enough(True)
            onward = call
            if not self._running and not self._over and session.active() is None:
                self._begin(_whole_model(module))
                onward = nn.Module.__call__  # windows and guards have just wrapped it in their turn
            with self._in_mode():
                output = onward(module, *args, **kwargs)
            widen = self.mode in ("fp16", "bf16") and self._running
            return _widened(output) if widen and next(module.parameters()).dtype not in _HALVES else output

        return __call__

    def _differentiating(self, differentiate: Callable[..., Any]) -> Callable[..., Any]:
        def in_mode(*args: Any, **kwargs: Any) -> Any:
            if not self._is_outermost():
                return differentiate(*args, **kwargs)
            with self._in_mode():
                return differentiate(*args, **kwargs)

        return in_mode

    @contextmanager
    def _in_mode(self) -> Iterator[None]:
        """For one call only: a block around the whole run would not nest with the script's own autocast."""
        with ExitStack() as stack:
            if self.mode and self._running:
                stack.enter_context(precision(self.mode))
            stack.callback(setattr, self, "_inside", False)
            self._inside = True
            yield


def _is_model(module: nn.Module) -> bool:
    weight = next(module.parameters(), None)
    if weight is None or weight.is_meta or isinstance(module, nn.utils.parametrize.ParametrizationList):
        return False
    return not _is_trial()


def _is_trial() -> bool:
    """Whether this call comes from a constructor, a parametrization or an exporter."""
    if torch.jit.is_tracing() or torch.compiler.is_compiling():
        return True
    frame: FrameType | None = sys._getframe(2)
    while frame is not None:
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), nn.Module):
            return True
        if frame.f_globals.get("__name__") == nn.utils.parametrize.__name__:
            return True
        frame = frame.f_back
    return False


def _whole_model(part: nn.Module) -> nn.Module:
    """The largest model that holds `part`, so that `model.encoder(x)` is named as `model` names it."""
    whole, size = part, 0
    for item in gc.get_objects():
        if issubclass(type(item), nn.Module):
            with suppress(AttributeError):  # its constructor failed
                modules = list(item.modules())
                if len(modules) > size and any(module is part for module in modules):
                    whole, size = item, len(modules)
    return whole


def _widened(output: Any) -> Any:
    """The script's own code after the model expects fp32."""
    if not any(tensor.dtype in _HALVES for _, tensor in leaves(output)):
        return output
    return _torch.tree_map(lambda x: x.float() if isinstance(x, Tensor) and x.dtype in _HALVES else x, output)


def _first_steps(trace: TraceRecord, steps: int) -> TraceRecord:
    """Without the start of the next step, such as the drawing of its batch."""
    return replace(
        trace,
        steps=trace.steps[:steps],
        ops=[op for op in trace.ops if op.site.step < steps],
        nodes={key: node for key, node in trace.nodes.items() if node.site.step < steps},
        observations=[seen for seen in trace.observations if seen.site.step < steps],
        replicas_differ=[seen for seen in trace.replicas_differ if seen.site.step < steps],
    )

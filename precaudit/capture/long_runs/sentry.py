"""Watching every backward pass for a loss or a gradient that is not finite, with no dispatch mode."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from precaudit import _torch
from precaudit.capture import interrupts
from precaudit.capture.intercept import patches
from precaudit.capture.intercept.unseen import Unseen
from precaudit.capture.long_runs.clock import Clock
from precaudit.capture.long_runs.finite import are_finite
from precaudit.capture.long_runs.tape import Line, Slot, Tape
from precaudit.capture.observe.models import is_wrapper, walk

_COLLECTING = ("DistributedDataParallel", "FullyShardedDataParallel", "DeepSpeedEngine")


@dataclass
class Failure:
    step: int
    what: str
    tape: Tape
    roots: list[tuple[Any, Any]]
    """What backward was called on, each with its gradient."""
    loss: int | None = None
    """Without a backward pass: the slot of the loss."""


class Sentry:
    def __init__(
        self,
        model: nn.Module,
        failed: Callable[[Failure], None],
        contained: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """Its own work runs inside `contained`, which keeps a failure from the user's code."""
        self.model, self._failed, self._contained = model, failed, contained
        self.clock = Clock(self._begun, self._around, self._stop_listening, self._drop)
        self.checked = 0
        """Backward passes so far."""
        self._parts = {id(module) for _, module in walk(model)}
        self._tape: Tape | None = None
        self._inside = False
        self._scaler: Any = None
        """The `GradScaler` of this step."""
        self._unscaled: list[Tensor] | None = None
        """The first losses that it was given since the last pass. Later ones may hold scaled gradients."""
        self._loss_lines: set[Line] = set()
        """The lines that have led to a backward pass. A scalar from any other is only a metric."""
        self._poisoned = False
        """This step's gradients have failed already."""

    def install(self, stack: ExitStack) -> None:
        stack.enter_context(interrupts.deferred())
        self.clock.install(stack, self.model)
        Unseen(self._install_global).install(stack)
        stack.callback(self._drop)

    def _begun(self, step: int) -> None:
        self._scaler, self._unscaled, self._poisoned = None, None, False

    def _install_global(self, stack: ExitStack) -> None:
        stack.enter_context(patches.TENSOR_BACKWARD.wrapped(self._unheard))
        stack.enter_context(patches.DIFFERENTIATING[0].wrapped(self._differentiating))
        stack.enter_context(patches.SCALER_SCALE.wrapped_with_overrides(self._scaling))

    def _around(self, module: nn.Module, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The tape listens only between modules. Inside one, it would switch off torch's fast paths."""
        if self._inside or not self.clock.is_ours or _torch.graph_task() != -1:
            return call(module, *args, **kwargs)
        self._stop_listening()
        self._inside = True
        try:
            if not torch.is_grad_enabled() or _torch.is_transforming() or torch.jit.is_tracing():
                return call(module, *args, **kwargs)
            if self._is_part(module):
                with self._contained():
                    self._begin_call()
            if self._tape is None:
                return call(module, *args, **kwargs)
            return self._tape.call(_local(module), partial(call, module, *args, **kwargs), args, kwargs)
        finally:
            self._inside = False
            if self._tape is not None:
                self._tape.listen()

    def _begin_call(self) -> None:
        if self._tape is not None and self._bad_loss(self._tape) is not None:
            self._drop()
        if self._tape is None:
            self._tape = Tape(self.model, {parameter.device for parameter in self.model.parameters()})
        self._tape.prune()

    def _is_part(self, module: nn.Module) -> bool:
        """Of the model, or a wrapper such as DDP or `torch.compile` around a part."""
        if id(module) in self._parts:
            return True
        return is_wrapper(module) and any(id(part) in self._parts for _, part in walk(module))

    def _stop_listening(self) -> None:
        if self._tape is not None:
            self._tape.stop()

    def _unheard(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        """`Tensor.backward` would run inside the tape's handler, where the tape cannot be taken off."""

        def unheard(*args: Any, **kwargs: Any) -> Any:
            if self.clock.is_ours:
                self._stop_listening()
            return backward(*args, **kwargs)

        return unheard

    def _scaling(self, scale: Callable[..., Any]) -> Callable[..., Any]:
        def scaling(scaler: Any, *args: Any, **kwargs: Any) -> Any:
            if self.clock.is_ours and scaler.is_enabled():
                self._scaler = scaler
                losses = [t for t in _torch.tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
                with _torch.no_torch_function():
                    self._unscaled = self._unscaled or [loss.detach() for loss in losses]
            return scale(scaler, *args, **kwargs)

        return scaling

    def _differentiating(self, backward: Callable[..., Any]) -> Callable[..., Any]:
        def differentiating(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> Any:
            if self._inside or not self.clock.is_ours or _torch.graph_task() != -1:
                return backward(tensors, grad_tensors, *args, **kwargs)
            self._stop_listening()
            tape, unscaled, self._unscaled = self._tape, self._unscaled, None
            losses = _torch.tree_leaves(tensors)
            roots: list[tuple[Any, Any]] = []
            with self._contained():
                tape, roots = self._before_backward(tape, losses, grad_tensors)
            result = backward(tensors, grad_tensors, *args, **kwargs)
            retained = kwargs.get("retain_graph") or any(args[:2]) or kwargs.get("create_graph")
            self._tape = self._tape if retained else None
            if tape is not None:
                with self._contained():
                    self._after_backward(tape, roots, unscaled or ([] if self._scaler else losses))
            return result

        return differentiating

    def _before_backward(
        self, tape: Tape | None, losses: list[Any], gradients: Any
    ) -> tuple[Tape, list[tuple[Any, Any]]]:
        tape = tape or Tape(self.model, set())
        given = [None] * len(losses) if gradients is None else _torch.tree_leaves(gradients)
        roots = [(tape.slot(loss), tape.slot(grad)) for loss, grad in zip(losses, given, strict=False)]
        slots = {root.number for root, _ in roots if isinstance(root, Slot)}
        self._loss_lines.update(entry.line for entry in tape.behind(slots))
        tape.before_backward()
        return tape, roots

    def _after_backward(self, tape: Tape, roots: list[tuple[Any, Any]], losses: list[Any]) -> None:
        tape.scalars.clear()
        what = self._check(losses, self._scaler)
        self.checked += 1
        is_new = not self._poisoned
        self._poisoned = what is not None
        if what and is_new:
            self._fail(Failure(self.clock.step, what, tape, roots))

    def _check(self, losses: list[Any], scaler: Any) -> str | None:
        """A `GradScaler` lowers its scale until the gradients fit. That mends no loss, and ends at 1."""
        losses = [loss for loss in losses if isinstance(loss, Tensor)]
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        if are_finite([*losses, *gradients]):
            return None
        if not are_finite(losses):
            return "the loss"
        return "a gradient" if scaler is None or scaler.get_scale() < 1 else None

    def _drop(self) -> None:
        """A loop that sees a NaN loss may skip backward, or raise."""
        tape, self._tape = self._tape, None
        if tape is not None:
            tape.stop()
            with self._contained():
                if (slot := self._bad_loss(tape)) is not None:
                    self._fail(Failure(self.clock.step, "the loss", tape, [], slot))

    def _bad_loss(self, tape: Tape) -> int | None:
        """The slot of the last scalar that is not finite, among those that may be the loss."""
        lines = self._loss_lines or tape.scalars.keys()
        candidates = sorted(
            (scalar for line, scalar in tape.scalars.items() if line in lines), key=itemgetter(0)
        )
        if are_finite([tensor for _, tensor in candidates]):
            return None
        return next(slot for slot, tensor in reversed(candidates) if not are_finite([tensor]))

    def _fail(self, failure: Failure) -> None:
        paused, self.clock.paused = self.clock.paused, True
        try:
            self._failed(failure)
        finally:
            self.clock.paused = paused


def _local(module: nn.Module) -> nn.Module:
    """The module to replay: what lies inside any wrapper that talks to other ranks."""
    wrappers = []
    for _, part in walk(module):
        wrappers.append(part)
        if not is_wrapper(part):
            break
    talking = [i for i, wrapper in enumerate(wrappers[:-1]) if type(wrapper).__name__ in _COLLECTING]
    return wrappers[talking[-1] + 1] if talking else module

"""Noting what it takes to repeat one forward pass: the model's calls, and the few ops that make the loss."""

import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from precaudit import _torch
from precaudit.capture.intercept.sites import user_frame
from precaudit.capture.observe.models import leaves
from precaudit.capture.regions.ambient import Ambient
from precaudit.rules.repeats.state import State

_LONGEST = 10_000
"""Entries. A loop that never calls backward must not fill the memory."""
_SMALL_BUFFER = 1 << 16
"""Running statistics are small. A larger buffer is taken to be a constant, such as a mask."""


Line = tuple[str, int] | None
"""Where an op was called. A module's call has none."""


class Slot(NamedTuple):
    """Stands for a tensor that an earlier entry returned."""

    number: int


@dataclass
class Entry:
    function: Callable[..., Any]
    """A module, or one of torch's functions."""
    inputs: list[Any]
    layout: Any
    ambient: Ambient
    line: Line
    outputs: list[int]


class Tape(TorchFunctionMode):
    """It holds no result of the run, so activations are freed as always."""

    def __init__(self, model: nn.Module, devices: set[torch.device]) -> None:
        super().__init__()
        self.entries: list[Entry] = []
        self.devices = devices
        self.buffers = {
            id(b): b.clone() for b in model.buffers() if not _torch.is_lazy(b) and b.numel() <= _SMALL_BUFFER
        }
        self.broken = False
        """Gradients pass through something that was not noted, such as a compiled loss."""
        self.gradients: dict[int, Tensor] = {}
        """If so, those that the model's outputs received, by slot."""
        self.scalars: dict[Line, tuple[int, Tensor]] = {}
        """The latest of each line, with its slot. One may be the loss, should backward never be called."""
        self._pruned = 0
        self._slots: dict[int, tuple[weakref.ref[Tensor], int, bool]] = {}
        self._outputs: list[tuple[int, Any]] = []
        self._count = 0

    def listen(self) -> None:
        if len(self.entries) < _LONGEST:
            _torch.add_function_mode(self)

    def stop(self) -> None:
        _torch.remove_function_mode(self)

    def slot(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        known = self._slots.get(id(value))
        if known is not None and known[0]() is value:
            self.broken |= value.requires_grad and not known[2]  # the result of an `autograd.Function`
            return Slot(known[1])
        if value.grad_fn is None:
            return value
        self.broken = True
        return value.detach()

    def call(self, function: Any, run: Callable[[], Any], args: Any, kwargs: Any) -> Any:
        inputs, layout = _torch.tree_flatten((args, kwargs))
        is_module = isinstance(function, nn.Module)
        if len(self.entries) >= _LONGEST or not (is_module or any(map(self._matters, inputs))):
            return run()
        # Layer drop and augmentations draw from Python's and NumPy's generators.
        inputs, ambient = list(map(self.slot, inputs)), Ambient(self.devices, State(only_torch=not is_module))
        returned = run()
        frame = None if is_module else user_frame(sys._getframe(1))
        line = None if frame is None else (frame.f_code.co_filename, frame.f_lineno)
        outputs = [self._note(tensor, is_module, line) for _, tensor in leaves(returned)]
        if outputs or function is Tensor.__setitem__:
            self.entries.append(Entry(function, inputs, layout, ambient, line, outputs))
        return returned

    def behind(self, slots: set[int]) -> list[Entry]:
        """The entries that these slots come from."""
        needed, found = set(slots), []
        for entry in reversed(self.entries):
            read = [value.number for value in entry.inputs if isinstance(value, Slot)]
            if needed.intersection(entry.outputs or read[:1]):  # without outputs, it changes its first input
                needed.update(read)
                found.append(entry)
        return found[::-1]

    def prune(self) -> None:
        """Forget the calls whose results have all been freed, as in an evaluation with gradients on."""
        if len(self.entries) > 2 * self._pruned + 16:
            self._slots = {key: known for key, known in self._slots.items() if known[0]() is not None}
            self.entries = self.behind({known[1] for known in self._slots.values()})
            kept = {slot for entry in self.entries for slot in entry.outputs}
            self._outputs = [output for output in self._outputs if output[0] in kept]
            self.scalars = {line: scalar for line, scalar in self.scalars.items() if scalar[0] in kept}
            self._pruned = len(self.entries)

    def _matters(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return False
        return id(value) in self._slots or (value.requires_grad and torch.is_grad_enabled())

    def _note(self, tensor: Tensor, of_module: bool, line: Line) -> int:
        self._count += 1
        self._slots[id(tensor)] = weakref.ref(tensor), self._count, tensor.requires_grad
        if of_module and tensor.grad_fn is not None:
            self._outputs.append((self._count, torch.autograd.graph.get_gradient_edge(tensor)))
        if tensor.dim() == 0 and tensor.requires_grad:
            self.scalars[line] = self._count, tensor.detach()
        return self._count

    def before_backward(self) -> None:
        """Where the tape does not lead to the loss, the gradients of the model's outputs have to do."""
        outputs, self._outputs = self._outputs, []
        for slot, edge in outputs if self.broken else ():
            edge.node.register_prehook(self._receiver(slot, edge.output_nr))

    def _receiver(self, slot: int, number: int) -> Callable[[Any], None]:
        gradients = self.gradients

        def receive(grads: Any) -> None:
            if grads[number] is not None:
                gradients[slot] = grads[number].clone()

        _torch.never_compile(receive)
        return receive

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _torch.is_transforming() or not _torch.is_computation(func):
            return func(*args, **kwargs)
        return self.call(func, lambda: func(*args, **kwargs), args, kwargs)

"""Running a tape again under a trace, on copies of the model's tensors, so that the run keeps its bits."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from precaudit import _torch
from precaudit.capture.intercept.sites import Place
from precaudit.capture.long_runs.sentry import Failure
from precaudit.capture.long_runs.tape import Entry, Slot, Tape
from precaudit.capture.observe.models import is_wrapper, leaves, walk
from precaudit.capture.session import Session
from precaudit.errors import Unsupported
from precaudit.records.ops import Phase
from precaudit.records.trace import TraceRecord
from precaudit.records.values import Kind, Observation
from precaudit.rules.repeats.reach import Reach
from precaudit.rules.repeats.state import State

_MACHINERY = vars(nn.Module()).keys() - {"_parameters", "_buffers"}
"""The attributes of every module, such as its hooks and its children."""


def replay(model: nn.Module, failure: Failure, options: dict[str, Any]) -> TraceRecord:
    """An exception ends up in the record."""
    tape = failure.tape
    session, error = Session(**options), None
    session.job.keep_alone()
    with ExitStack() as undo:
        undo.callback(torch.clear_autocast_cache)
        stand_ins = undo.enter_context(_standing_in(model, tape))
        undo.enter_context(_torch.saved_tensors_unhooked())
        session.start(model)
        try:
            _Player(session, tape, stand_ins).play(failure)
        except Exception as raised:
            error = raised
        finally:
            record = session.stop(error)
    return replace(record, observations=[*map(_whole, filter(_is_no_boundary, record.observations))])


def _is_no_boundary(seen: Observation) -> bool:
    return seen.kind not in (Kind.BOUNDARY, Kind.BOUNDARY_GRADIENT)


def _whole(seen: Observation) -> Observation:
    """What tells of single rows and tokens serves only to line up two runs, and an incident has no other."""
    by_row = "real_rows", "shadow_rows", "positions", "real_positions", "shadow_positions"
    dropped: dict[str, Any] = dict.fromkeys(by_row)
    return replace(seen, value=replace(seen.value, **dropped))


def refusal(model: nn.Module) -> str | None:
    """Why a model cannot be replayed by one rank alone."""
    for _, module in walk(model):
        if type(module).__name__.startswith(("FSDP", "FullyShardedDataParallel", "DeepSpeed")):
            return f"{type(module).__name__} gathers its weights from other ranks"
    if any(type(parameter).__name__ == "DTensor" for parameter in model.parameters()):
        return "its weights are sharded over ranks"
    return None


@contextmanager
def _standing_in(model: nn.Module, tape: Tape) -> Iterator["_StandIns"]:
    """Give each module copies of its tensors, which have neither gradients nor DDP's hooks.

    Whatever else the modules and their hooks can change is put back afterwards.
    """
    called = [value for entry in tape.entries for value in (entry.function, *entry.inputs) if callable(value)]
    code = [model, *called, *_torch.global_module_hooks()]
    with _torch.unobserved():
        roots = [value for value in Reach(code).objects.values() if issubclass(type(value), nn.Module)]
    stand_ins = _StandIns(tape)
    with ExitStack() as undo:
        for module in roots:
            if is_wrapper(module):
                continue
            state = vars(module)
            undo.callback(_reset, state, dict(state))
            state.update(
                {name: stand_ins.of(value) for name, value in state.items() if name not in _MACHINERY}
            )
        # A TorchScript module keeps its own parameters, which get gradients.
        parameters = [parameter for module in roots for parameter in module.parameters(recurse=False)]
        before = State([*code, *parameters], spared=stand_ins.made)
        before.check()
        undo.callback(before.restore)
        yield stand_ins


class _StandIns:
    def __init__(self, tape: Tape) -> None:
        self._buffers = tape.buffers
        self._copies: dict[int, tuple[Any, Any]] = {}

    @property
    def made(self) -> set[int]:
        """The `id` of each copy."""
        return {id(copied) for value, copied in self._copies.values() if copied is not value}

    def of(self, value: Any, *, deeply: bool = False) -> Any:
        """A copy of a tensor or a plain container; `deeply`, of any other object too."""
        if id(value) not in self._copies:
            with _torch.with_modes([]), torch.no_grad():
                self._copies[id(value)] = value, self._copy(value, deeply)
        return self._copies[id(value)][1]

    def _copy(self, value: Any, deeply: bool) -> Any:
        if isinstance(value, Tensor) and not _torch.is_lazy(value):
            data = self._buffers.get(id(value), value).detach().clone()
            is_parameter = isinstance(value, nn.Parameter)
            return (
                nn.Parameter(data, value.requires_grad)
                if is_parameter
                else data.requires_grad_(value.requires_grad)
            )
        if type(value) in (dict, OrderedDict):
            return type(value)((name, self.of(item)) for name, item in value.items())
        if type(value) in (list, set, tuple):
            return type(value)(map(self.of, value))
        shared = isinstance(value, (nn.Module, Tensor)) or callable(value)
        return copy.deepcopy(value) if deeply and not shared else value  # such as a cache that a call extends


def _reset(table: dict[str, Any], before: dict[str, Any]) -> None:
    table.clear()
    table.update(before)


class _Player:
    def __init__(self, session: Session, tape: Tape, stand_ins: _StandIns) -> None:
        self.session, self.tape, self.stand_ins = session, tape, stand_ins
        self.slots: dict[int, Tensor] = {}

    def play(self, failure: Failure) -> None:
        if not any(isinstance(entry.function, nn.Module) for entry in self.tape.entries):
            raise Unsupported("no call of the model with gradients on was seen since the last backward pass")
        for entry in self.tape.entries:
            self._run(entry)
        ends = [(self._value(root), self._value(gradient)) for root, gradient in failure.roots]
        for end, _ in ends:
            self.session.watch("loss", end)
        if failure.loss is not None:
            self.session.watch("loss", self.slots[failure.loss])
        if self.tape.broken:
            ends = [(self.slots[slot], gradient) for slot, gradient in self.tape.gradients.items()]
            for output, gradient in ends:  # it is the whole gradient, with what other outputs pass back
                output.register_hook(_constant(gradient))
        if ends:
            torch.autograd.backward([end for end, _ in ends], [gradient for _, gradient in ends])

    def _run(self, entry: Entry) -> None:
        args, kwargs = _torch.tree_unflatten(list(map(self._value, entry.inputs)), entry.layout)
        locator = self.session.observer.locator
        if entry.line is not None:
            locator.thread.inherited = locator.within(Place("", "", 0, Phase.FORWARD), [entry.line], "")
        try:
            with entry.ambient.restored(caching=True):
                returned = entry.function(*args, **kwargs)
                self.slots.update(
                    zip(entry.outputs, (tensor for _, tensor in leaves(returned)), strict=False)
                )
        finally:
            locator.thread.inherited = None

    def _value(self, value: Any) -> Any:
        return self.slots[value.number] if isinstance(value, Slot) else self.stand_ins.of(value, deeply=True)


def _constant(gradient: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda _: gradient

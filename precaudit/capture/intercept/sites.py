"""Finding the module, source line and phase of the op that is running."""

import dis
import inspect
import os
import sys
import sysconfig
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from functools import cache, lru_cache
from operator import attrgetter
from types import FrameType
from typing import Any, NamedTuple

import torch

from precaudit import _torch
from precaudit.capture.intercept.checksums import recorded_line, running_line
from precaudit.records.ops import Phase
from precaudit.records.source import SourceLine

_TORCH = os.path.dirname(torch.__file__) + os.sep
_PACKAGE = os.path.dirname(os.path.dirname(_torch.__file__)) + os.sep
_EXAMPLES = os.path.join(_PACKAGE, "experiments", "questions")
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_COMMANDS = sysconfig.get_path("scripts") + os.sep
_NOWHERE = SourceLine("", 0)
_OPTIMIZING = tuple(
    os.path.join(_TORCH, *part.split("/"))
    for part in ("optim/", "amp/grad_scaler.py", "nn/utils/clip_grad.py")
)
_COMPILING = os.path.join(_TORCH, "_dynamo", "eval_frame.py")
_BETWEEN = "_tensor.py _ops.py _compile.py _dynamo/ overrides.py utils/_ distributed/tensor/"
_DISPATCHING = (_PACKAGE, *(os.path.join(_TORCH, *part.split("/")) for part in _BETWEEN.split()))
"""The files that only pass a call on, from a `Tensor` method to the dispatch mode."""
_fields = attrgetter("file", "line", "checksum")
_REMEMBERED_NODES = 1 << 17
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class _Frame(IntEnum):
    USER = 0
    LIBRARY = 1
    OPTIMIZER = 2
    DYNAMO = 3


_USER, _LIBRARY, _OPTIMIZER, _DYNAMO = _Frame
"""Plain names are quicker to look up, which counts for every frame of every op."""


@cache
def _classify(file: str) -> _Frame:
    if file.startswith(_OPTIMIZING):
        return _OPTIMIZER
    if file == _COMPILING:
        return _DYNAMO
    if file.startswith((_TORCH, _PACKAGE, "<frozen ", "<eval_with_key>")) and not file.startswith(_EXAMPLES):
        return _LIBRARY
    # Its launcher lies between a kernel and its caller.
    if file.startswith(tuple(path + os.sep for path in getattr(sys.modules.get("triton"), "__path__", ()))):
        return _LIBRARY
    standard = file.startswith(_STDLIB) and "-packages" not in file[len(_STDLIB) :]
    return _LIBRARY if standard else _USER


def user_frame(frame: FrameType | None = None) -> FrameType | None:
    """The innermost frame outside torch, precaudit and the standard library, from here or from `frame`."""
    frame = frame or sys._getframe(1)
    while frame is not None and _classify(frame.f_code.co_filename) is not _USER:
        frame = frame.f_back
    return frame


def calling_frame() -> FrameType | None:
    """The frame that called the running op or `Tensor` method. It may be torch's own, as an optimizer's."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(_DISPATCHING):
        if frame.f_code.co_filename.startswith(_EXAMPLES):
            break
        frame = frame.f_back
    return frame


def is_library(file: str) -> bool:
    """Whether a file belongs to Python or to an installed package."""
    return _classify(file) is not _USER or f"-packages{os.sep}" in file


@cache
def _is_own(file: str) -> bool:
    """Whether the user wrote a file. The launchers of commands such as `pytest` are in no package."""
    return not is_library(file) and not file.startswith(_COMMANDS)


class Place(NamedTuple):
    module: str
    file: str
    line: int
    phase: Phase
    compiled: bool = False
    """Inside a function that was given to `torch.compile`."""
    checksum: int | None = None
    caller: tuple[str, int, int | None] | None = None
    """The fields of a `SourceLine`. Every op hashes its place, and a tuple takes no Python for that."""
    replayed: bool = False


@lru_cache(maxsize=4096)
def _in_backward(place: Place) -> Place:
    return place._replace(phase=Phase.BACKWARD, compiled=False)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.modules: list[tuple[torch.nn.Module, str]] = []
        self.number = _torch.sequence_number()
        self.last: Place | None = None
        self.inherited: Place | None = None
        """While a future's callback runs: where it was attached. In a graph's reference: the node's place."""
        self.replaying = False
        """The reference of a region is running."""
        self.watched: list[tuple[str, torch.Tensor]] = []
        """What that reference has passed to `watch`."""
        self.inductor = False
        """Inductor has launched kernels since a region last cleared this."""
        self.kernels = 0
        """How many kernels are running whose results are accounted for, whatever they launch."""
        self.paused_at: tuple[int, int] | None = None
        """The backward pass and the node of a region, while the mode is off for that node."""
        self.places: dict[int, Place] | None = None
        """A worker thread numbers its autograd nodes from zero again, so it needs a table of its own."""
        self.made: list[tuple[weakref.ref[torch.Tensor], Place]] | None = None
        """On one of autograd's own threads, while it builds a graph: results that are about to get a node."""

    @property
    def is_in_a_kernel(self) -> bool:
        return self.kernels > 0 or self.paused_at is not None

    @contextmanager
    def in_a_kernel(self) -> Iterator[None]:
        self.kernels += 1
        try:
            yield
        finally:
            self.kernels -= 1


class Locator:
    def __init__(self) -> None:
        self.thread = _Thread()
        self._places: dict[int, Place] = {}
        self._owners: dict[int, str] = {}
        self._lines: dict[str, Place] = {}
        self._sources: dict[tuple[str, int], SourceLine] = {}
        self._known: dict[Any, Place] = {}
        self._root: FrameType | None = None
        self._home = threading.get_ident()
        self.name_of: Callable[[torch.nn.Module], str | None] = lambda module: None

    def begin(self) -> None:
        """Note the frame whose `with` starts the trace. No op need look at its callers, which stay the same.

        Any other frame may return first, and keeping it would keep its tensors alive.
        """
        frame = root = user_frame()
        while frame is not None and _classify(frame.f_code.co_filename) in (_USER, _LIBRARY):
            frame = frame.f_back
        # If a package starts the trace, the user's own line is among its callers.
        if root is None or not _is_own(root.f_code.co_filename):
            return
        if frame is None and not root.f_code.co_flags & _RESUMABLE:
            self._root = root if dis.opname[root.f_code.co_code[root.f_lasti]] == "BEFORE_WITH" else None

    def end(self) -> None:
        self._root = None

    def own(self, parameter: torch.Tensor, module: str) -> None:
        """Say which module a parameter belongs to."""
        self._owners[id(parameter)] = module

    def owner(self, parameter: torch.Tensor) -> str | None:
        return self._owners.get(id(parameter))

    def place(self) -> Place:
        """Where this thread is. Autograd nodes made since the last call are noted as made here."""
        thread = self.thread
        backward = _torch.graph_task() != -1
        node = _torch.current_node() if backward else None
        if thread.made:
            self._mark_nodes(thread.made)
        # Checkpointing calls modules again during backward; those ops have frames and modules of their own.
        place = self._of_node(node) if node is not None and not thread.modules else thread.inherited
        if place is None:
            place = self._from_frames(thread, backward)
        if thread.replaying and not place.replayed:
            place = place._replace(replayed=True)
        number = _torch.sequence_number()
        if number == thread.number:
            if not thread.modules:
                thread.made = None
        elif backward and threading.get_ident() != self._home:
            thread.made, thread.number = [], number
        else:
            self._note_nodes(thread, number, place)
        thread.last = place
        return place

    def launching(self) -> Place:
        """Where a kernel is launched. In backward that is a line of its own, and not the forward pass's."""
        place = self.place()
        if place.phase is not Phase.BACKWARD or place.replayed:
            return place
        here = self._from_frames(self.thread, backward=True)
        return place._replace(file=here.file, line=here.line, checksum=here.checksum)

    def returned(self, result: Any) -> None:
        """Note an op's results, on a thread whose node numbers clash with those of the user's thread.

        A GPU's backward runs on such a thread. It builds nodes under checkpointing and with `create_graph`.
        """
        made, place = self.thread.made, self.thread.last
        if made is not None and place is not None:
            here = _in_backward(place)
            made += [
                (weakref.ref(t), here) for t in _torch.tree_leaves(result) if isinstance(t, torch.Tensor)
            ]

    def _mark_nodes(self, made: list[tuple["weakref.ref[torch.Tensor]", Place]]) -> None:
        self._threaded = True
        for ref, place in made:
            tensor = ref()
            with suppress(RuntimeError):  # a view whose base has changed since may refuse to give its node
                node: Any = None if tensor is None else tensor.grad_fn
                if node is not None:
                    node.metadata.setdefault("precaudit", place)
        made.clear()

    def has_new_nodes(self) -> bool:
        return _torch.sequence_number() != self.thread.number

    def begin_worker(self) -> None:
        self.thread.places = {}

    def end_worker(self, outputs: list[torch.Tensor]) -> None:
        """Move a worker thread's places onto the autograd nodes themselves."""
        places, self.thread.places = self.thread.places or {}, None
        todo, seen = [t.grad_fn for t in outputs], set()
        while todo:
            node: Any = todo.pop()
            if node is None or node in seen or node.name() in ("BroadcastBackward", "ScatterBackward"):
                continue
            seen.add(node)
            if (place := places.get(_torch.node_number(node))) is not None:
                node.metadata.setdefault("precaudit", place)
            todo += [following for following, _ in node.next_functions]
        self._threaded = True

    _threaded = False

    def _of_node(self, node: Any) -> Place | None:
        place = node.metadata.get("precaudit") if self._threaded else None
        if place is None:
            place = self._places.get(_torch.node_number(node))
        if place is None and hasattr(node, "variable"):
            place = self._lines.get(self._owners.get(id(node.variable), ""))
        return place

    def _from_frames(self, thread: _Thread, backward: bool) -> Place:
        inner: FrameType | None = None
        own: FrameType | None = None
        optimizing = compiled = False
        frame: FrameType | None = sys._getframe(2)
        # A GPU's backward has a thread of its own. Its callers are in the thread that waits for it.
        away = backward and threading.get_ident() != self._home
        while frame is not None:
            kind = _classify(frame.f_code.co_filename)
            if kind is _USER:
                if inner is None:
                    inner = frame
                if own is None and _is_own(frame.f_code.co_filename):
                    own = frame
                if frame is self._root:
                    break
            elif kind is _OPTIMIZER:
                optimizing = True
            elif kind is _DYNAMO and frame.f_code.co_name == "compile_wrapper":
                compiled = True
            frame = frame.f_back
            if frame is None and away and own is None:
                frame, away = sys._current_frames().get(self._home), False
        module = thread.modules[-1][1] if thread.modules else ""
        if compiled:  # between two graphs, modules run eagerly and without hooks
            names = map(self.name_of, _torch.modules_being_called())
            module = next((name for name in names if name is not None), module)
        if backward:
            phase = Phase.BACKWARD
        elif optimizing and not thread.modules and not (torch.is_grad_enabled() and self.has_new_nodes()):
            phase = Phase.OPTIMIZER  # and not a closure that the optimizer calls
        else:
            phase = Phase.FORWARD
        key: Any = module, phase, compiled
        if inner is not None:
            key += inner.f_code.co_filename, inner.f_lineno
        if own is not None and own is not inner:
            key += own.f_code.co_filename, own.f_lineno
        if key not in self._known:
            source = _NOWHERE if inner is None else self._source(inner)
            caller = None if own is None or own is inner else _fields(self._source(own))
            self._known[key] = Place(
                module, source.file, source.line, phase, compiled, source.checksum, caller
            )
        return self._known[key]

    def within(self, outer: Place, stack: list[tuple[str, int]], module: str) -> Place:
        """The place of an op in a compiled graph that is called at `outer`, from the op's recorded stack."""
        lines = [line for line in reversed(stack) if _classify(line[0]) is _USER]
        if not lines:
            return outer._replace(module=module)
        inner = recorded_line(*lines[0])
        own = next((_fields(recorded_line(*line)) for line in lines if _is_own(line[0])), outer.caller)
        if own is None and outer.file and _is_own(outer.file):
            own = outer.file, outer.line, outer.checksum
        caller = None if own == _fields(inner) else own
        return Place(module, inner.file, inner.line, outer.phase, False, inner.checksum, caller)

    def _source(self, frame: FrameType) -> SourceLine:
        """Only the first op of each line pays for reading its file."""
        file = frame.f_code.co_filename
        key = file, frame.f_lineno
        if (source := self._sources.get(key)) is None:
            source = self._sources[key] = running_line(frame, editable=_is_own(file))
        return source

    def _note_nodes(self, thread: _Thread, number: int, place: Place) -> None:
        # An op's node is made just before the op. Any earlier ones were made after the previous op, as
        # happens when it changed a view in place, or belong to a custom function that ran no op.
        places = self._places if thread.places is None else thread.places
        for earlier in range(thread.number, number - 1)[-63:]:
            places[earlier] = (thread.last or place)._replace(phase=Phase.BACKWARD)
        places[number - 1] = self._lines[place.module] = _in_backward(place)
        thread.number = number
        if len(places) > 2 * _REMEMBERED_NODES:
            for old in [n for n in places if n < number - _REMEMBERED_NODES]:
                del places[old]

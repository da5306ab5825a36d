"""Values that Python or NumPy reads, and the ops to which they may come back."""

import math
import sys
import traceback
from contextlib import suppress
from itertools import islice
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.intercept.sites import calling_frame, user_frame
from precaudit.capture.scan import whole
from precaudit.capture.shadow import memory, probes, ties
from precaudit.capture.shadow.provenance import Provenance
from precaudit.capture.shadow.reach import Reach, reach
from precaudit.capture.shadow.source import End, positions
from precaudit.numerics import sketch
from precaudit.numerics.formats import dtype_name
from precaudit.records.graph import Argument, HostRead, Node, Role
from precaudit.records.ops import Phase, Site
from precaudit.records.scalars import GIVEN
from precaudit.rules.call import Call, is_inexact

AS_TEXT = "Tensor.__repr__"
_REMEMBERED = 4096
_SIGNIFICANT_BITS = 16
"""A float with this many is recognised wherever it comes back. A shorter one, as every bf16 number is, could
equal a literal by chance, so it is recognised only where the source code hands it on unchanged."""
_CALLERS = 4
"""So many frames tell the places of two reads apart."""
_LISTED = 64
"""The numbers of a `tolist()` up to this length find their way back too."""
_MOST_INTEGERS, _MOST_FLOATS = 1 << 16, 1 << 8
"""The elements of a read that are listed as possible data. Each takes 100 bytes until the trace ends. Floats
get fewer, since large results are often read, and since `scalars.py` also knows floats by how they vary."""
_MAY_BE_DATA = Role.SOURCE, Role.MOVE, Role.CAST


class Returned(NamedTuple):
    """A read that may have come back to an op."""

    read: int
    """The key of its node."""
    shadows: dict[float, float]
    """The op's numbers that are the very ones that were read, and their shadows."""


class _Link(NamedTuple):
    read: int
    unchanged: tuple[float, float] | None
    """The number and its shadow, if nothing else that was computed from it gets to this expression."""


class HostReads:
    def __init__(self, provenance: Provenance) -> None:
        self.provenance, provenance.read_behind = provenance, self._read_behind
        self._numbers: dict[float, tuple[float, int]] = {}
        """For each long float that was read, its shadow and the key of the read."""
        self._links: dict[str, dict[End, _Link]] = {}
        """By file and by the end of an expression, the latest read that reaches it."""
        self._forward: dict[tuple[str, int, float], Returned] = {}
        """By line and number. Backward uses a number again, with no expression to show where it is from."""
        self._unclear: dict[object, Reach] = {}
        """By the place of the read. Only this answer is safe to repeat, whatever the variables hold now."""
        self.may_return = False
        """Whether any read so far could come back to an op. In most runs none does."""

    @property
    def has_numbers(self) -> bool:
        return bool(self._numbers)

    def left(self, tensor: Tensor, site: Site, *, shared: bool = False) -> None:
        """Note that a tensor's values left torch; `shared` if others can now write to their memory."""
        provenance = self.provenance
        if shared and not provenance.own_only:
            state = provenance.touch(tensor)
            if state.blank or state.node is None:
                return
            probes.guard(state)
        state = provenance.read(tensor, site)
        writer = provenance.builder.node(state.node)
        steered, role = provenance.steers(site), writer.role if writer else None
        if role in _MAY_BE_DATA and state.node is not None:
            self._note_given(tensor, state.node, site)
        # A steered value has no error, but the ops that made it still belong to the results that it reaches.
        computed = steered and role not in (Role.STATE, Role.SOURCE, Role.CONSTANT)
        notable = not state.exact or role is Role.DRAW or computed
        if not notable or state.node is None or site.op == "Tensor.data_ptr":
            return
        shadow = memory.peek(tensor, state)
        given = shadow if steered and not shared else tensor
        pair, digest, flips, error = None, None, 0, 0.0
        if tensor.numel() == 1 and not tensor.is_complex():
            pair = float(given.item()), float(shadow.item())
        elif not tensor.is_complex():
            digest = int(sketch.digest(given.double()))
        if not is_inexact(tensor):
            flips = int((given != shadow).sum())
        elif pair and 0 < abs(pair[0]) < math.inf and math.isfinite(pair[1]):  # spares a GPU another wait
            error = abs((pair[0] - pair[1]) / pair[0])
        elif given is not shadow and tensor.numel():
            error = float(whole.measure(tensor, shadow).rel)
        found = self._follow(site.op == AS_TEXT) if error or flips or computed else Reach()
        dtype, shape, read = dtype_name(tensor.dtype), tuple(tensor.shape), HostRead(error, found.unclear)
        node = Node(
            site,
            Role.ESCAPE,
            (state.node,),
            (),
            "out",
            dtype,
            shape,
            flips,
            digest=digest,
            escaped=pair,
            read=read,
        )
        key = provenance.builder.add_node(node)
        self._link(key, found, pair if error else None)
        if error and tensor.numel() <= _LISTED and not tensor.is_complex():
            for real, true in zip(tensor.reshape(-1).tolist(), shadow.reshape(-1).tolist(), strict=True):
                if _is_long(real):
                    _keep(self._numbers, real, (true, key))
                    self.may_return = True

    def printed(self, tensor: Tensor, site: Site) -> str | None:
        """A number may be parsed from a tensor's text. In a steered trace, gives the shadow's digits."""
        state = self.provenance.touch(tensor)
        if state.blank or state.node is None:
            return None
        self.left(tensor, site)
        if state.exact or not self.provenance.steers(site):
            return None
        shadow = memory.peek(tensor, state)
        return _torch.elements_as_text(ties.settle(shadow) if shadow.is_floating_point() else shadow)

    def _note_given(self, tensor: Tensor, writer: int, site: Site) -> None:
        """List the numbers that Python gets. If they turn out to be data, no op's arguments show them."""
        builder = self.provenance.builder
        if site.phase is Phase.OPTIMIZER or site.op == "Tensor.data_ptr" or builder.full:
            return
        numbers = []
        most = _MOST_FLOATS if is_inexact(tensor) else _MOST_INTEGERS
        if tensor.numel() <= most and tensor.dtype is not torch.bool and not tensor.is_complex():
            numbers = tensor.reshape(-1).tolist()
        arguments = tuple(("number", number) for number in set(numbers))
        builder.add_node(Node(site, Role.ESCAPE, (writer,), arguments, GIVEN, dtype_name(tensor.dtype), ()))

    def decided(self, site: Site, inputs: tuple[int, ...], given: bool, true: bool) -> None:
        """Note the answer that Python was given by an op such as `allclose`, and that of the shadows."""
        found = self._follow() if given != true or self.provenance.steers(site) else Reach()
        pair, read = (float(given), float(true)), HostRead(0.0, found.unclear)
        node = Node(
            site, Role.ESCAPE, inputs, (), "out", "bool", (), int(given != true), escaped=pair, read=read
        )
        self._link(self.provenance.builder.add_node(node), found, None)

    def _follow(self, as_text: bool = False) -> Reach:
        frame = calling_frame()
        if frame is None:
            return Reach(unclear=True)
        if as_text:  # the frames nearest to it are the same for every line that logs a tensor
            return reach(frame, as_text=True)
        callers = islice(traceback.walk_stack(frame), _CALLERS)
        place = tuple((each.f_code.co_filename, each.f_lineno, each.f_lasti) for each, _ in callers)
        found = self._unclear.get(place) or reach(frame)
        if found.unclear:
            _keep(self._unclear, place, found)
        return found

    def _link(self, key: int, found: Reach, pair: tuple[float, float] | None) -> None:
        for expression in found.unchanged | found.changed:
            file, line, column = expression
            link = _Link(key, None if expression in found.changed else pair)
            self._links.setdefault(file, {})[line, column] = link
            self.may_return = True

    def behind(self, site: Site, arguments: tuple[tuple[str, Argument], ...] = ()) -> Returned | None:
        """The read, if there is one, that may have set an argument or an input of the running op."""
        if not self.may_return:
            return None
        scalars = [value for _, value in arguments if isinstance(value, float)]
        if recognised := self.recognised(scalars):
            return recognised
        if site.phase is Phase.BACKWARD:
            earlier = (self._forward.get((site.file, site.line, x)) for x in scalars)
            return next(filter(None, earlier), None)
        link = self._running_link() if self._links else None
        if link is None:
            return None
        shadows = dict([link.unchanged]) if link.unchanged and link.unchanged[0] in scalars else {}
        returned = Returned(link.read, shadows)
        for scalar in shadows or scalars:
            _keep(self._forward, (site.file, site.line, scalar), returned)
        return returned

    def recognised(self, numbers: list[float]) -> Returned | None:
        """The latest read that gave any of these numbers."""
        known = {number: self._numbers[number] for number in numbers if number in self._numbers}
        if not known:
            return None
        latest = max(key for _, key in known.values())
        return Returned(latest, {number: true for number, (true, _) in known.items()})

    def _read_behind(self, site: Site) -> int | None:
        returned = self.behind(site)
        return returned.read if returned else None

    def _running_link(self) -> _Link | None:
        frame: FrameType | None = sys._getframe(1)
        innermost = True
        while frame is not None:
            ends = self._links.get(frame.f_code.co_filename)
            if ends and (link := ends.get(_end(frame))) is not None:
                # A function that is handed the number has literals of its own.
                return link if innermost else link._replace(unchanged=None)
            innermost = innermost and user_frame(frame) is not frame
            frame = frame.f_back
        return None

    def with_shadows(self, call: Call, returned: Returned | None) -> Call:
        """The call with each float that was read earlier replaced by its shadow."""
        changes: dict[str, Any] = {}
        if returned and returned.shadows:
            for name, value in call.args.items():
                if isinstance(value, float):
                    changes[name] = returned.shadows.get(value, value)
                elif name == "scalars" and isinstance(value, list):
                    changes[name] = [returned.shadows.get(item, item) for item in value]
        return call.replace(**changes) if changes else call

    def gathered(self, tensor: Tensor) -> Returned | None:
        """Give the floats in a new `torch.tensor(...)` that were read earlier their shadows back."""
        if not tensor.is_floating_point() or not 0 < tensor.numel() <= _LISTED:
            return None
        values, state = tensor.reshape(-1).tolist(), self.provenance.touch(tensor)
        returned = self.recognised(values)
        if returned and state.node is None:
            true = [returned.shadows.get(value, value) for value in values]
            memory.store(tensor, state, tensor.new_tensor(true, dtype=torch.float64).view(tensor.shape))
        return returned


def _is_long(number: float) -> bool:
    with suppress(OverflowError, ValueError):  # not finite
        numerator = abs(number.as_integer_ratio()[0])
        return bool(numerator) and (numerator // (numerator & -numerator)).bit_length() >= _SIGNIFICANT_BITS
    return False


def _keep(table: dict[Any, Any], key: Any, value: Any) -> None:
    """Add to a table that forgets its oldest entry when it is full."""
    table.pop(key, None)
    table[key] = value
    if len(table) > _REMEMBERED:
        del table[next(iter(table))]


def _end(frame: FrameType) -> End:
    _, line, _, column = positions(frame.f_code)[frame.f_lasti // 2]
    return line, column

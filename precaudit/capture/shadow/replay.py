"""Repeating one op on the shadows of its inputs."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.devices import allocation
from precaudit.capture.measure import reference
from precaudit.capture.shadow import memory, ties
from precaudit.capture.shadow.room import Room
from precaudit.capture.shadow.storage import StorageState, layout_of
from precaudit.rules import decisions, domains
from precaudit.rules.call import Call, is_inexact, tensors_in
from precaudit.rules.registry import Results, Rule, Unsupported


class Operands:
    """How the shadow op takes each of a call's tensors. They are named by their position among those."""

    def __init__(self, call: Call, rule: Rule) -> None:
        op = call.op
        self.on_cpu = all(tensor.is_cpu for tensor in call.tensors())
        self.nbytes = sum(tensor.nbytes for tensor in call.tensors())
        self.places, self.layouts = call.places(), list(map(layout_of, call.tensors()))
        self.changed: list[int] = []
        self.restartable: list[int] = []
        """Running statistics on a device. The op gets copies, so that it can be tried again."""
        self.outs: list[int] = []
        self.deciding: list[int] = []
        self.read: list[int] = []
        self.names = call.names()
        written = rule.written(call)
        for position, name in enumerate(self.names):
            if name in op.outs:
                kind = self.outs
            elif name in written:
                kind = self.changed if name in op.written or self.on_cpu else self.restartable
            else:
                kind = self.deciding if name in rule.sets_shape else self.read
            kind += [position]
        self.may_be_stepwise = ties.may_be_stepwise(op)


class Returns:
    """The same for its results."""

    def __init__(self, results: Results) -> None:
        self.on_cpu = all(real.is_cpu for real in results.values())
        self.nbytes = sum(real.nbytes for real in results.values())
        self.layouts = {name: layout_of(real) for name, real in results.items()}
        self.is_large = list(results) == ["out"] and allocation.is_worth_ours(results["out"])


class Replay:
    """The op in fp64. Between `protect` and `run`, the real op runs and the shadows may move to the host."""

    __slots__ = (
        "call",
        "flags",
        "forced",
        "on_host",
        "operands",
        "returned",
        "room",
        "rule",
        "states",
        "tensors",
        "wide",
    )

    def __init__(
        self,
        call: Call,
        tensors: list[Tensor],
        rule: Rule,
        operands: Operands,
        states: Sequence[StorageState],
        room: Room,
        returned: Callable[[Call], Call] | None,
    ) -> None:
        """`states` are those of the call's `tensors`. `returned` gives numbers from Python their shadows."""
        self.call, self.rule, self.operands, self.states = call, rule, operands, states
        self.tensors, self.room, self.returned = tensors, room, returned
        self.forced = self.on_host = False
        """The shadow had to follow a real decision; the op is replayed on the host, for want of room."""
        self.flags: list[Tensor] = []
        """On a device: whether the shadow was out of the kernel's range, and had to be changed."""

    def protect(self) -> None:
        """Give a shadow to what the real op is about to overwrite, unless it has one."""
        operands, tensors, states = self.operands, self.tensors, self.states
        needed = operands.changed + operands.restartable
        if operands.outs:
            inputs = [states[i] for i in operands.read + operands.deciding]
            needed += [i for i in operands.outs if states[i] in inputs]
        for i in needed:
            if states[i].buffer is None or tensors[i].dtype is not states[i].dtype:
                self.room.fit(
                    partial(memory.writable, tensors[i], states[i], layout=operands.layouts[i]),
                    operands.nbytes,
                )
            states[i].exact = False  # or it might be dropped for room, and made again from the new values

    def widened(self, on_host: bool = False) -> Call:
        """The call on the shadows."""
        operands, states, tensors = self.operands, self.states, self.tensors
        self.on_host, self.flags, wide = on_host, [], tensors[:]
        for i in operands.changed:  # first, so that inputs which alias them see the same memory
            wide[i] = memory.writable(tensors[i], states[i], on_host, operands.layouts[i])
        for i in operands.restartable:
            wide[i] = memory.shadow(tensors[i], states[i], on_host).clone()
        for i in operands.read:
            wide[i] = memory.shadow(tensors[i], states[i], on_host, operands.layouts[i])
        for i in operands.deciding:
            wide[i] = self._deciding(tensors[i], states[i])
        call = self.call.with_tensors(operands.places, wide)
        if self.returned is not None:
            call = self.returned(call)
        if not operands.on_cpu:
            call = self._confined(call)
        self.wide = call.on_the_host() if on_host else call
        return self.wide

    def _confined(self, wide: Call) -> Call:
        call, reals = self.call, {}
        states = dict(zip(map(id, self.tensors), self.states, strict=True))
        for name in domains.addressing(call, self.rule.written(call)):
            reals[name] = call[name]
            for real, shadow in zip(tensors_in(call[name]), tensors_in(wide[name]), strict=True):
                if not states[id(real)].exact:
                    self.flags.append((real.to(shadow.device) != shadow).any())

        def is_real(name: str) -> bool:
            return all(states[id(tensor)].exact for tensor in tensors_in(call.args.get(name)))

        wide, flags = domains.confined(wide.replace(**reals) if reals else wide, is_real)
        self.flags += flags
        return wide

    def _deciding(self, tensor: Tensor, state: StorageState) -> Tensor:
        """An argument that may set a shape. The shadow has to follow the real one if it does."""
        shadow, call = memory.shadow(tensor, state, self.on_host), self.call
        if is_inexact(tensor) or state.exact:
            return shadow
        fills = call.get("values") is not None and call["values"].numel() == 1
        if "indices" in self.rule.sets_shape and (fills or tensor.dtype not in (torch.bool, torch.uint8)):
            return shadow
        # The real op waits for a GPU too, to learn its result's shape.
        self.forced = self.forced or not tensor.to(shadow.device).equal(shadow)
        return tensor

    def run(
        self, results: Results, returns: Returns, states: dict[str, StorageState], exact: bool
    ) -> dict[str, Tensor]:
        """Give the results their shadows, and return those computed. `exact` inputs hold no fp64 noise."""
        operands, rule = self.operands, self.rule
        settle = operands.may_be_stepwise and not exact and ties.is_stepwise(self.call, results)
        like = results["out"] if returns.is_large else None
        if operands.on_cpu and (returns.on_cpu or operands.changed):
            shadows = self._computed(self.widened(), results, like, settle)
        elif operands.changed:  # once it has changed a shadow, it cannot start again
            shadows = self._computed(self.room.fit(self.widened, operands.nbytes), results, like, settle)
        else:
            shadows = self.room.fit(
                lambda on_host: self._computed(self.widened(on_host), results, like, settle),
                operands.nbytes + returns.nbytes,
            )
        given = self.wide.tensors()
        in_place = [id(given[i]) for i in operands.changed] if operands.changed else ()
        memories = set(map(_torch.storage_id, given))
        for name in results:
            real, state = results[name], states[name]
            shadow = shadows.get(name)
            if shadow is not None and shadow.shape != real.shape:
                self._accept_another_shape(name, real)
                shadow = None
            if shadow is None or name in rule.follows:
                memory.follow(real, state)
                shadows.pop(name, None)
            elif not in_place or id(shadow) not in in_place:
                reference.check_wide(real, shadow)
                place = _torch.storage_id(shadow)
                owned, layout = place not in memories, returns.layouts[name]
                store = partial(memory.store, real, state, shadow, owned=owned, layout=layout)
                if state.on_cpu or self.on_host:
                    store(self.on_host)
                else:
                    self.room.fit(store, real.nbytes)
                memories |= {place}
        return shadows

    def _computed(self, wide: Call, results: Results, like: Tensor | None, settle: bool) -> dict[str, Tensor]:
        if wide.op.namespace != "aten":
            with domains.collecting(self.flags):
                return reference.run_wide(wide, self.rule, results, like)
        if not settle:
            return reference.run_wide(wide, self.rule, results, like)
        self.wide = ties.settled(wide)
        shadows = reference.run_wide(self.wide, self.rule, results, like)
        if decisions.is_ranking(wide.op) and len(shadows) == 2:
            values, indices = shadows
            shadows[values] = decisions.picked(wide, shadows[indices])
        return shadows

    def _accept_another_shape(self, name: str, real: Tensor) -> None:
        if self.rule.sets_shape or torch.Tag.dynamic_output_shape in self.call.op.func.tags:
            self.forced = True
        elif reference.is_recorded(name, real, self.rule):
            raise Unsupported("in fp64 its result has another shape")

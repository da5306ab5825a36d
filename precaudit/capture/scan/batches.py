"""When the passes of a summary run: at once for a large tensor, and together for small ones that are alike.

A model has the same shapes in every layer, and a pass over a small tensor costs far more to start than to do.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from precaudit.capture.devices.staging import SENT_WHOLE, Staging, copied_once, with_room
from precaudit.capture.scan.elements import CPU_CHUNK
from precaudit.records.values import Value

Part = Callable[[], dict[str, Any]]
"""Gives some fields of the `Value`s, once the passes behind them have arrived on the host. Each is None, or
an iterable with an entry for each tensor."""
Passes = Callable[..., list[Part]]
"""Takes options, and then stacks of tensors, any of which may be None or the same as an earlier one."""
Tensors = tuple[Tensor | None, ...]


class Batch:
    """Summaries that are made by the same passes."""

    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self.members: list[Tensors] = []
        """Copies on the host, until the passes have run."""
        self._parts: list[Part] | None = None
        self.fields: list[dict[str, Any]] = []
        """Of each member, once it is finished."""

    def launch(self, tensors: Tensors) -> None:
        """Run the passes for one member, where its tensors are."""
        self._parts = with_room(
            lambda *given: self._passes(*copied_once(given, lambda tensor: tensor[None])), *tensors
        )

    def finish(self) -> None:
        """The members' values must be on the host by now."""
        columns: dict[str, Any] = {}
        for part in self._stacked_passes() if self._parts is None else self._parts:
            columns |= part()
        columns = {name: column for name, column in columns.items() if column is not None}
        self.fields = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        self.members, self._parts = [], []  # they hold the buffers that a GPU's copies arrived in

    def _stacked_passes(self) -> list[Part]:
        first = self.members[0]
        alike: dict[int, Any] = dict(zip(map(id, first), zip(*self.members, strict=True), strict=True))
        return self._passes(*copied_once(first, lambda tensor: torch.stack(alike[id(tensor)])))


class Pending:
    """A `Value` that can be called for once the staging has waited."""

    __slots__ = ("_batch", "_member", "_value", "fields")

    def __init__(self, batch: Batch, member: int, fields: dict[str, Any]) -> None:
        self._batch, self._member, self.fields = batch, member, fields
        self._value: Value | None = None

    def __call__(self) -> Value:
        if self._value is None:
            if not self._batch.fields:
                self._batch.finish()
            self._value = Value(**self._batch.fields[self._member] | self.fields)
        return self._value


class Batches:
    def __init__(self, staging: Staging) -> None:
        self._staging = staging
        self._open: dict[Hashable, Batch] = {}

    def add(
        self, passes: Passes, options: Hashable, tensors: Tensors, size: int, fields: dict[str, Any]
    ) -> Pending:
        """`size` is the number of elements that the passes work on. `fields` are known already."""
        real = tensors[0]
        assert real is not None
        if size > SENT_WHOLE:
            batch = Batch(partial(passes, options))
            with self._staging:
                batch.launch(tensors)
            if real.is_cpu:
                batch.finish()  # nothing is to be waited for, so nothing else is kept
            return Pending(batch, 0, fields)

        key: Any = passes, options, real.shape, real.device
        for tensor in tensors:
            key += (None,) if tensor is None else (tensor.dtype, tensor is real, tensor is tensors[-1])
        if not self._open:
            self._staging.on_arrival(self._open.clear)
        if key not in self._open or not self._open[key].members:  # it ends when a value is asked for
            self._open[key] = Batch(partial(passes, options))
        batch = self._open[key]
        member = len(batch.members)
        batch.members.append(tuple(copied_once(tensors, self._staging.take)))
        if (member + 1) * size >= CPU_CHUNK:
            del self._open[key]
            if real.is_cpu:
                batch.finish()
        return Pending(batch, member, fields)

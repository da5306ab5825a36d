"""Keeping the values that runs are compared by, and dividing a run into steps."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from precaudit import _torch
from precaudit.capture import memory
from precaudit.capture.ledger import describe
from precaudit.capture.models import Models
from precaudit.capture.provenance import Provenance
from precaudit.capture.sites import Locator
from precaudit.capture.summaries import Pending
from precaudit.records.graph import Role
from precaudit.records.ops import Phase, Site
from precaudit.records.values import Kind, Observation

_BY_HAND = 0
"""Stands for the optimizer when parameters are updated without one, or a `GradScaler` skipped it."""


class Observer:
    def __init__(self, provenance: Provenance, locator: Locator) -> None:
        self.provenance, self.ledger, self.locator = provenance, provenance.ledger, locator
        self.models = Models()
        self._names: dict[int, tuple[str, Tensor]] = {}
        self._loose: list[tuple[str, str, Tensor, bool]] = []
        """Parameters that an optimizer has and no model does."""
        self._seen: dict[tuple[Kind, str], int | None] = {}
        """The node that had written each parameter and buffer when it was last observed."""
        self._boundaries: dict[Any, Pending] = {}

    @contextmanager
    def observing(self, what: str) -> Iterator[Site]:
        """Do precaudit's own work from a hook. A failure is listed, and never stops the run."""
        site = self.ledger.site(what, self.locator.place())
        with self.ledger.lock, _torch.unobserved():
            try:
                yield site
            except Exception as error:
                self.ledger.unaudited(site, f"it could not be recorded: {describe(error)}")

    def observe(
        self, kind: Kind, name: str, tensor: Tensor, site: Site, call: int = 0, **options: Any
    ) -> None:
        local, index = _torch.local_part(tensor)
        if not _torch.has_memory(local):
            if not _torch.is_lazy(local):
                self.ledger.unaudited(site, f"{kind} {name} is not a dense tensor, so it cannot be compared")
            return
        entry = self.provenance.read(local, site)
        shadow, node = self.provenance.shadow(local, entry), entry.node
        if index is not None:
            options |= {"shard": (tuple(tensor.shape), index), "rows": 0}
        if (divisor := options.pop("divisor", None)) is not None:
            local, shadow = (
                local / divisor.to(local.dtype),
                shadow if shadow is None else shadow / divisor.double(),
            )
        if shadow is None and kind is not Kind.WATCHED:
            value = self.provenance.summaries.fingerprint(local)
        else:
            value = self.provenance.summaries.summarise(local, shadow, **options)
        if kind in (Kind.PARAMETER, Kind.BUFFER):
            self._seen[kind, name] = node
        self.ledger.add_observation(lambda: Observation(kind, name, site, value(), node, call))

    def boundary(self, kind: Kind, name: str, tensor: Tensor, site: Site, call: int, batch: int) -> None:
        """Sketch what crosses a module's boundary. A tensor that crosses several is sketched once."""
        entry = self.provenance.read(tensor, site)
        node = entry.node
        key = node, tensor.storage_offset(), tensor.shape, tensor.stride(), batch
        if key not in self._boundaries:
            self._boundaries[key] = _once(
                self.provenance.summaries.boundary(tensor, memory.peek(tensor, entry), batch)
            )
        value = self._boundaries[key]
        self.ledger.add_observation(lambda: Observation(kind, name, site, value(), node, call))

    def add_model(self, model: nn.Module, site: Site) -> None:
        self.models.add(model)
        for name, owner, tensor, trained in self.models.state():
            self._start(name, tensor, trained, replace(site, op="start", module=owner))

    def _start(self, name: str, tensor: Tensor, trained: bool, site: Site) -> None:
        local = _torch.local_part(tensor)[0]
        if id(tensor) in self._names or not _torch.has_memory(local):
            return
        self._names[id(tensor)] = name, tensor
        self.locator.own(tensor, site.module)
        entry = self.provenance.touch(local)
        entry.parameter = trained
        if entry.node is None:
            self.provenance.wrote(local, entry, site, Role.STATE, (), output=name)
        if not self.provenance.own_only:
            self.observe(Kind.START, name, tensor, site, identity=True)
        self._seen[Kind.PARAMETER if trained else Kind.BUFFER, name] = entry.node

    def before_update(self, optimizer: Any, site: Site) -> None:
        if id(optimizer) in self.ledger.step.updaters:
            self.advance(site)
        for parameter in _parameters(optimizer):
            if id(parameter) not in self._names and not self._adopted(parameter, site):
                self._loose.append((f"param{len(self._loose)}", "", parameter, True))
                self._start(self._loose[-1][0], parameter, True, replace(site, op="start"))
            local = _torch.local_part(parameter)[0]
            if not type(optimizer).__module__.startswith("torch.optim") and _torch.has_memory(local):
                self._guard(local, site)

    def _adopted(self, parameter: Tensor, site: Site) -> bool:
        """Whether the parameter belongs to a model that has gained or swapped it since the trace began."""
        for name, owner, tensor, trained in self.models.state():
            if tensor is parameter:
                self._start(name, tensor, trained, replace(site, op="start", module=owner))
                return True
        return False

    def _guard(self, tensor: Tensor, site: Site) -> None:
        """An optimizer from another library may write with kernels of its own; a GPU has no cheaper check."""
        if not tensor.is_cpu and not self.provenance.own_only:
            memory.guard(self.provenance.read(tensor, site))

    def received(self, optimizer: Any, site: Site) -> None:
        """Observe the gradients as an optimizer receives them. A fused one unscales them itself."""
        scale = getattr(optimizer, "grad_scale", None)
        self._gradients(
            [self._names[id(p)] for p in _parameters(optimizer) if id(p) in self._names], site, scale
        )

    def updated(self, optimizer: Any) -> None:
        self.ledger.step.updaters.add(id(optimizer))
        self.ledger.step.updated = True

    def updated_by_hand(self, site: Site) -> None:
        if _BY_HAND not in self.ledger.step.updaters:
            self._new_gradients(site)
            self.ledger.step.updaters.add(_BY_HAND)
            self.ledger.step.updated = True

    def scale_updated(self, scale: Tensor, found_inf: Tensor) -> None:
        step = self.ledger.step
        step.loss_scale, step.found_inf = scale.clone(), found_inf.clone()
        self._new_gradients(self.ledger.site("GradScaler.update", self.locator.place()))
        step.updaters.add(_BY_HAND)

    def _gradients(
        self, named: Iterable[tuple[str, Tensor]], site: Site, scale: Tensor | None = None
    ) -> None:
        for name, parameter in named:
            if parameter.grad is not None:
                here = replace(
                    site, op="gradient", module=self.locator.owner(parameter) or "", phase=Phase.BACKWARD
                )
                self.observe(Kind.GRADIENT, name, parameter.grad, here, divisor=scale)
                self.ledger.step.gradients.add(name)

    def _state(self) -> list[tuple[str, str, Tensor, bool]]:
        return [*self.models.state(), *self._loose]

    def _changed(self, kind: Kind, name: str, tensor: Tensor, site: Site) -> bool:
        local = _torch.local_part(tensor)[0]
        return _torch.has_memory(local) and self.provenance.read(local, site).node != self._seen.get(
            (kind, name)
        )

    def _new_gradients(self, site: Site) -> None:
        """Observe the gradients that backward left and no optimizer has received."""
        step = self.ledger.step
        if step.backward:
            fresh = [
                (name, tensor)
                for name, _, tensor, trained in self._state()
                if trained and name not in step.gradients and tensor.is_leaf and tensor.grad is not None
            ]
            self._gradients(fresh, site)

    def end_step(self, site: Site) -> None:
        site = replace(site, step=len(self.ledger.steps))
        self._new_gradients(site)
        for name, owner, tensor, trained in self._state():
            kind = Kind.PARAMETER if trained else Kind.BUFFER
            here = replace(
                site, op=kind.value, module=owner, phase=Phase.OPTIMIZER if trained else Phase.FORWARD
            )
            if trained and not tensor.requires_grad and self.ledger.step.backward:
                self.ledger.step.frozen.add(name)
            if self._changed(kind, name, tensor, here):
                self.observe(kind, name, tensor, here)
        self._boundaries.clear()

    def advance(self, site: Site) -> None:
        """Start the next step if an optimizer has ended this one."""
        if self.ledger.step.updaters:
            self.end_step(site)
            self.ledger.close_step()


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _once(pending: Pending) -> Pending:
    resolved: list[Any] = []

    def resolve() -> Any:
        if not resolved:
            resolved.append(pending())
        return resolved[0]

    return resolve

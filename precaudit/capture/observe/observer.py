"""Keeping the values that runs are compared by, and dividing a run into steps."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from precaudit import _torch
from precaudit.capture.devices.staging import with_room
from precaudit.capture.intercept.sites import Locator
from precaudit.capture.observe import frameworks
from precaudit.capture.observe.models import Models, leaves
from precaudit.capture.observe.partitions import Partitions
from precaudit.capture.scan.batches import Pending
from precaudit.capture.scan.summaries import Positions
from precaudit.capture.shadow import memory, probes
from precaudit.capture.shadow.provenance import Provenance
from precaudit.capture.shadow.storage import StorageState
from precaudit.errors import describe
from precaudit.records.graph import Role
from precaudit.records.ops import NOT_RECORDED, Phase, Site
from precaudit.records.plain import altered
from precaudit.records.values import Kind
from precaudit.rules import sparse

_EARLY_CALLS = 16
"""Padding shows in the first calls of a model. Later in a decoding loop, only the last token is new."""
_BY_HAND = 0
"""Stands for the optimizer when parameters are updated without one, or a `GradScaler` skipped it."""

State = list[tuple[str, str, Tensor, bool]]
"""Parameters and buffers, as `Models.state` gives them."""


class Observer:
    def __init__(self, provenance: Provenance, locator: Locator) -> None:
        self.provenance, self.builder, self.locator = provenance, provenance.builder, locator
        self.models, self.partitions = Models(), Partitions(provenance)
        locator.name_of = self.models.name
        self._names: dict[int, tuple[str, Tensor]] = {}
        self._loose: State = []
        """Parameters that an optimizer has and no model does."""
        self._seen: dict[tuple[Kind, str], int | None] = {}
        """The node that had written each parameter and buffer when it was last observed."""
        self._places: dict[tuple[object, object], int] = {}
        """A number for each place in a storage at which a parameter or buffer starts."""
        self._boundaries: dict[Any, Pending] = {}
        self.restore: Callable[..., set[int]] = lambda state, attributes: set()
        """Starts a model's shadows from its originals, and tells which tensors those now stand for."""
        self._replaced: set[int] = set()
        self._evaluating = False
        """An evaluation or a random draw has ended the last step, and no training has followed yet."""

    @contextmanager
    def observing(self, what: str) -> Iterator[Site]:
        """Do precaudit's own work from a hook. A failure is listed, and never stops the run."""
        if self.builder.find_rank:
            self.builder.find_rank()
        site = self.builder.site(what, self.locator.place())
        with self.builder.lock, _torch.unobserved():
            self.provenance.memory.devices.order()
            try:
                yield site
            except Exception as error:
                self.builder.unaudited(site, f"{NOT_RECORDED}: {describe(error)}")

    def observe(
        self, kind: Kind, name: str, tensor: Tensor, site: Site, call: int = 0, **options: Any
    ) -> None:
        local, index = _torch.local_part(tensor)
        scattered = None
        # Only the gradient of a dense parameter is sure to fit into memory when it is dense itself.
        if (
            kind is Kind.GRADIENT
            and sparse.is_sparse(local)
            and not sparse.is_sparse(options.get("weights", local))
        ):
            scattered, (local, *indices) = local, sparse.parts(local)
        if not _torch.has_memory(local):
            if not _torch.is_lazy(local):
                self.builder.unaudited(site, f"{kind} {name} is not a dense tensor, so it cannot be compared")
            return
        parts = 1 if index is None else _torch.parts_divisor(tensor)
        if parts is None:
            self.builder.unaudited(site, f"{kind} {name} is a DTensor whose parts do not add up to it")
            return
        state = self.provenance.read(local, site)
        shadow, node, taint = self.provenance.resident(local, state), state.node, state.taint
        if scattered is not None:
            local = sparse.to_dense(scattered, local, *indices)
            shadow = None if shadow is None else sparse.to_dense(scattered, shadow.double(), *indices)
        if not local.is_cpu and self.provenance.memory.devices.lack_fp64(
            [local]
        ):  # summaries are made in fp64
            local = local.cpu()
            shadow = None if shadow is None else local
        if index is not None:
            options |= {"shard": (tuple(tensor.shape), index), "rows": 0}
        options["waves"] = kind is not Kind.LOSS
        if (divisor := options.pop("divisor", None)) is not None:
            local, shadow = with_room(_divided, local, shadow, divisor)
        if parts != 1:
            local, shadow = local / parts, None if shadow is None else shadow / parts
        if options.pop("by_position", False) and index is None:
            options["positions"] = Positions.TOKENS if kind is Kind.INPUT else Positions.SKETCHES
        if "weights" in options:
            options["weights"] = (
                shadow if options["weights"] is local else self._weights(options["weights"], local)
            )
        options.setdefault("bag", kind in (Kind.START, Kind.GRADIENT, Kind.PARAMETER))
        if kind is Kind.START and shadow is not None and shadow is not local:
            options |= {"bag": False, "bag_of_shadow": True}
        if shadow is None and kind is not Kind.WATCHED:
            value = self.provenance.summaries.fingerprint(local)
        else:
            value = self.provenance.summaries.summarise(local, shadow, **options)
        if index is not None:
            value.fields["mesh"] = _torch.first_of_mesh(tensor)
        if kind in (Kind.PARAMETER, Kind.BUFFER):
            self._seen[kind, name] = node
        buffer = kind is Kind.START and not state.parameter
        place = None
        if kind is Kind.START and local.numel():
            place = self._places.setdefault((state.ref, local.storage_offset()), len(self._places))
        self.builder.add_observation(
            kind, name, site, value, node=node, call=call, taint=taint, buffer=buffer, memory=place
        )

    def watch(self, name: str, tensor: Tensor, site: Site) -> None:
        rows = len(tensor) if tensor.dim() and not tensor.is_nested else 0
        self.observe(Kind.WATCHED, name, tensor, site, self.builder.step.calls, rows=rows)

    def loss(self, tensor: Tensor) -> None:
        if self.provenance.own_only or self.builder.full or self.builder.rehearsing:
            return
        with self.observing("loss") as site:
            if not site.replayed:
                self.observe(Kind.LOSS, "", tensor, site, self.builder.step.calls)

    def _weights(self, parameter: Tensor | None, like: Tensor) -> Tensor | None:
        """The shadow of the parameter that a gradient belongs to, if they are laid out alike."""
        if parameter is None or self.provenance.own_only:
            return None
        local = _torch.local_part(parameter)[0]
        if not _torch.has_memory(local) or (local.shape, local.device) != (like.shape, like.device):
            return None
        return memory.resident(local, self.provenance.touch(local))

    def boundary(self, kind: Kind, name: str, crossing: Tensor, site: Site, call: int, batch: int) -> bool:
        """Sketch what crosses a module's boundary, once if it crosses several. False if it has no values."""
        tensor, index = _torch.local_part(crossing)
        if not _torch.has_memory(tensor) or 0 in crossing.shape:
            return False
        if index is not None and _torch.parts_divisor(crossing) != 1:
            return True
        state = self.provenance.read(tensor, site)
        if not tensor.is_cpu and self.provenance.memory.devices.lack_fp64([tensor]):
            return True
        node, taint = state.node, state.taint
        key = node, tensor.storage_offset(), tensor.shape, tensor.stride(), batch, index
        if key not in self._boundaries:
            summaries, shadow = self.provenance.summaries, memory.resident(tensor, state)
            if index is not None:
                self._boundaries[key] = summaries.boundary(tensor, shadow, 0, (tuple(crossing.shape), index))
                self._boundaries[key].fields["mesh"] = _torch.first_of_mesh(crossing)
            else:
                positions = None
                if kind is Kind.BOUNDARY and not self.builder.steps:
                    positions = Positions.EVERY if call < _EARLY_CALLS else Positions.LAST
                self._boundaries[key] = summaries.boundary(tensor, shadow, batch, positions=positions)
        value = self._boundaries[key]
        self.builder.add_observation(kind, name, site, value, node=node, call=call, taint=taint)
        return True

    def name(self, value: object) -> str | None:
        """Of a parameter or buffer."""
        known = self._names.get(id(value))
        return None if known is None else known[0]

    def meet(self, module: nn.Module) -> None:
        """Take a module that is called outside any other as a model, if it is new and has parameters."""
        if self.models.name(module) is None and next(module.parameters(), None) is not None:
            with self.observing("start") as site:
                self.add_model(module, site)

    def add_model(self, model: nn.Module, site: Site) -> None:
        self.models.add(model)
        state = [
            (name, tensor, trained, altered(site, op="start", module=owner))
            for name, owner, tensor, trained in self.models.state()
        ]
        self._replaced |= self.restore(state, self.models.attributes)
        with self.builder.staging:
            for name, tensor, trained, start in state:
                self._start(name, tensor, trained, start)

    def _start(self, name: str, tensor: Tensor, trained: bool, site: Site) -> None:
        local = _torch.local_part(tensor)[0]
        if id(tensor) in self._names or not _torch.has_memory(local):
            return
        self._names[id(tensor)] = name, tensor
        self.locator.own(tensor, site.module)
        if frameworks.is_partitioned(tensor):
            self.partitions.start(name, tensor, site)
            return
        state = self.provenance.touch(local)
        state.parameter = trained
        if state.node is None:
            self.provenance.wrote(local, state, site, Role.STATE, (), output=name)
        if not self.provenance.own_only and id(tensor) not in self._replaced:
            self.observe(Kind.START, name, tensor, site, identity=True)
        self._seen[Kind.PARAMETER if trained else Kind.BUFFER, name] = state.node

    def before_update(self, optimizer: Any, site: Site) -> None:
        if frameworks.is_deepspeed_stepping():  # once for each group, and with flat tensors of its own
            for flat in _parameters(optimizer):
                self._guard(flat, site)
            return
        if id(optimizer) in self.builder.step.updaters:
            self.advance(site)
        for parameter in _parameters(optimizer):
            if id(parameter) not in self._names and not self._adopted(parameter, site):
                self._loose.append((f"param{len(self._loose)}", "", parameter, True))
                self._start(self._loose[-1][0], parameter, True, altered(site, op="start"))
            local = _torch.local_part(parameter)[0]
            if not type(optimizer).__module__.startswith("torch.optim") and _torch.has_memory(local):
                self._guard(local, site)
        self.provenance.labels = dict(self._optimizer_state(optimizer))

    def _optimizer_state(self, optimizer: Any) -> Iterator[tuple[StorageState, str]]:
        """The names of the tensors that an optimizer keeps for its parameters."""
        for parameter, kept in getattr(optimizer, "state", {}).items():
            if isinstance(kept, dict) and (name := self.name(parameter)):
                for key, tensor in leaves(kept):
                    if _torch.has_memory(local := _torch.local_part(tensor)[0]):
                        yield self.provenance.memory.state(local), f"{key} of {name}"

    def _adopted(self, parameter: Tensor, site: Site) -> bool:
        """Whether the parameter belongs to a model that has gained or swapped it since the trace began."""
        for name, owner, tensor, trained in self.models.state():
            if tensor is parameter:
                self._start(name, tensor, trained, altered(site, op="start", module=owner))
                return True
        return False

    def _guard(self, tensor: Tensor, site: Site) -> None:
        """An optimizer from another library may write with kernels of its own; a GPU has no cheaper check."""
        if not tensor.is_cpu and not self.provenance.own_only:
            probes.guard(self.provenance.read(tensor, site))

    def received(self, optimizer: Any, site: Site) -> None:
        """Observe the gradients as an optimizer receives them. A fused one unscales them itself."""
        if frameworks.is_deepspeed_stepping():
            with self.builder.staging:
                self.partitions.receive(_parameters(optimizer), self.models.state(), site)
            return
        scale = getattr(optimizer, "grad_scale", None)
        self._gradients(
            [self._names[id(p)] for p in _parameters(optimizer) if id(p) in self._names], site, scale
        )

    def updated(self, optimizer: Any) -> None:
        self.builder.step.updaters.add(id(optimizer))
        self.builder.step.updated = True

    def updated_by_hand(self, site: Site) -> None:
        if _BY_HAND not in self.builder.step.updaters:
            self._new_gradients(site)
            self.builder.step.updaters.add(_BY_HAND)
            self.builder.step.updated = True

    def scale_updated(self, scale: Tensor, found_inf: Tensor) -> None:
        step = self.builder.step
        step.loss_scale, step.found_inf = map(self.builder.staging.take, (scale, found_inf))
        self._new_gradients(self.builder.site("GradScaler.update", self.locator.place()))
        step.updaters.add(_BY_HAND)

    def _gradients(
        self, named: Iterable[tuple[str, Tensor]], site: Site, scale: Tensor | None = None
    ) -> None:
        with self.builder.staging:
            for name, parameter in named:
                if parameter.grad is not None and not frameworks.has_gradient_elsewhere(parameter):
                    here = altered(
                        site, op="gradient", module=self.locator.owner(parameter) or "", phase=Phase.BACKWARD
                    )
                    self.observe(Kind.GRADIENT, name, parameter.grad, here, divisor=scale, weights=parameter)
                    self.builder.step.gradients.add(name)

    def _state(self) -> State:
        state = [*self.models.state(), *self._loose]
        if _torch.is_transforming():  # `functional_call` has put the transform's own tensors into the model
            own = dict(self._names.values())
            return [(name, owner, own.get(name, tensor), trained) for name, owner, tensor, trained in state]
        return state

    def _changed(self, kind: Kind, name: str, tensor: Tensor, site: Site) -> bool:
        local = _torch.local_part(tensor)[0]
        return _torch.has_memory(local) and self.provenance.read(local, site).node != self._seen.get(
            (kind, name)
        )

    def _new_gradients(self, site: Site, state: State | None = None) -> None:
        """Observe the gradients that backward left and no optimizer has received."""
        step = self.builder.step
        if step.backward:
            fresh = [
                (name, tensor)
                for name, _, tensor, trained in state or self._state()
                if trained and name not in step.gradients and tensor.is_leaf and tensor.grad is not None
            ]
            self._gradients(fresh, site)

    def end_step(self, site: Site) -> None:
        site = altered(site, step=len(self.builder.steps))
        self._take_back(site)
        self._new_gradients(site, state := self._state())
        with self.builder.staging:
            for name, owner, tensor, trained in state:
                kind, here = _as_state(site, owner, trained)
                if trained and not tensor.requires_grad and self.builder.step.backward:
                    self.builder.step.frozen.add(name)
                if not frameworks.is_partitioned(tensor) and self._changed(kind, name, tensor, here):
                    self.observe(kind, name, tensor, here, weights=tensor if trained else None)
            self.partitions.end_step(state[: len(state) - len(self._loose)], site)
        self._boundaries.clear()

    def advance(self, site: Site, *, training: bool = True) -> None:
        """Start the next step if an optimizer has ended this one."""
        if self.builder.step.updaters:
            self.end_step(site)
            self.builder.close_step()
            self._evaluating = not training
        elif training:
            self._take_back(site)

    def _take_back(self, site: Site) -> None:
        """Correct the last step's results if other weights had been swapped in for an evaluation."""
        evaluated, self._evaluating = self._evaluating, False
        if not evaluated or self.builder.step.backward:
            return
        last, restored = altered(site, step=len(self.builder.steps) - 1), []
        for name, owner, tensor, trained in self._state():
            kind, here = _as_state(last, owner, trained)
            local = _torch.local_part(tensor)[0]
            if not _torch.has_memory(local) or frameworks.is_partitioned(tensor):
                continue
            key = self.provenance.touch(local).node
            node = None if key == self._seen.get((kind, name)) else self.builder.node(key)
            if node and (node.site.step <= last.step or node.role in (Role.MOVE, Role.CAST)):
                restored.append((kind, name, tensor, here))
        self.builder.retract({(kind, name) for kind, name, _, _ in restored}, last.step)
        with self.builder.staging:
            for kind, name, tensor, here in restored:
                self.observe(kind, name, tensor, here, weights=tensor if kind is Kind.PARAMETER else None)


def _divided(real: Tensor, shadow: Tensor | None, divisor: Tensor) -> tuple[Tensor, Tensor | None]:
    return real / divisor.to(real.dtype), None if shadow is None else shadow / divisor.double()


def _as_state(site: Site, owner: str, trained: bool) -> tuple[Kind, Site]:
    kind, phase = (Kind.PARAMETER, Phase.OPTIMIZER) if trained else (Kind.BUFFER, Phase.FORWARD)
    return kind, altered(site, op=kind.value, module=owner, phase=phase)


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]

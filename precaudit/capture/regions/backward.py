"""The backward pass of a region: the kernel's own node runs untouched, and then that of the reference."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from precaudit import _torch
from precaudit.capture.measure.ledger import why_unchecked
from precaudit.capture.regions.copies import Copies
from precaudit.capture.regions.holding import grafted, without_values
from precaudit.capture.regions.reference import GRADIENT, Trial, gradients, key
from precaudit.capture.regions.results import Results
from precaudit.records.ops import Phase
from precaudit.rules.registry import Unsupported

if TYPE_CHECKING:
    from precaudit.capture.dispatch.mode import Tracer

_UNMATCHED = "its gradients could not be matched to those of its reference"
_TWICE = "its backward pass is itself differentiated"


class Backward:
    """The hooks on the kernel's node own this. It holds no real tensor, so the graph is freed as always."""

    def __init__(self, tracer: "Tracer", results: Results, inputs: Sequence[Any]) -> None:
        self.tracer, self.reference, self.names = tracer, results.reference, results.names
        self.site = results.site
        self._first = _torch.sequence_number()
        self._edges: list[Any] = []
        if torch.is_grad_enabled():
            with _torch.with_modes([]):  # a leaf's node is found through a view
                self._edges = [_edge(value) for value in inputs]
        self._ends: dict[int, int] = {}
        """For each output of the node, its position among the `differentiable` values."""
        self._inputs: list[int | None] = []
        """For each edge of the node, the position of its input."""
        self._leaves: list[Any] = []
        self._twins: tuple[Trial, list[Any]] | None = None
        self._failure = _UNMATCHED
        self.attached = False

    def attach(self, ends: Sequence[Any]) -> None:
        """Find the node that the kernel has made, and hook into it."""
        edges, self._edges, node = self._edges, [], None
        for position, value in enumerate(ends):
            if (found := self._own_edge(value)) and node in (None, found[0]):
                node = found[0]
                self._ends.setdefault(found[1], position)
        if node is None:
            return
        self._wanted = [following is not None for following, _ in node.next_functions]
        for edge in node.next_functions:
            matching = (i for i, own in enumerate(edges) if own == edge and i not in self._inputs)
            self._inputs.append(next(matching, None))
        self.attached = True
        node.register_prehook(self._before)
        node.register_hook(self._after)

    def _own_edge(self, value: Any) -> tuple[Any, int] | None:
        if not isinstance(value, Tensor) or value.grad_fn is None:
            return None
        node: Any = value.grad_fn
        number = value.output_nr
        if node.name() == "torch::autograd::CopyBackwards":  # a changed input gets its new value copied in
            node, number = node.next_functions[1]
        own = isinstance(node, BackwardCFunction) and _torch.node_number(node) >= self._first
        return (node, number) if own else None

    def with_leaves(self, inputs: list[Any]) -> list[Any]:
        """The reference's inputs, with gradients that go to leaves which keep none of their memory alive."""
        if not self.attached:
            return inputs
        inputs = inputs[:]
        self._leaves = [None] * len(inputs)
        for i, value in enumerate(inputs):
            if isinstance(value, Tensor):
                self._leaves[i] = without_values(value).requires_grad_(value.requires_grad)
                if value.requires_grad:
                    inputs[i] = grafted(value, self._leaves[i])
        return inputs

    def follow(self, trial: Trial, ends: list[Any]) -> None:
        if self.attached:
            kept: list[Any] = [None] * len(ends)
            for position in self._ends.values():
                if isinstance(end := ends[position], Tensor):
                    kept[position] = grafted(without_values(end), end)
            self._twins = trial, kept

    def give_up(self, reason: str) -> None:
        self._failure = reason

    def _before(self, grads: Sequence[Tensor | None]) -> None:
        self._pending: Any = None
        if not (self.tracer.open and _torch.is_dispatching(self.tracer)):
            return
        builder = self.tracer.builder
        if builder.step.updaters:
            with self.tracer.observer.observing("step") as site:
                self.tracer.observer.advance(site)
        builder.step.backward = True
        site = replace(self.site, phase=Phase.BACKWARD, step=len(builder.steps))
        results, cotangents = Results(self.tracer, self.reference, site, (), self.names), None
        given = [grad for grad in grads if grad is not None]
        try:
            with builder.lock, _torch.unobserved():
                results.read(given)
                if self._twins is not None:
                    cotangents = results.copies_of(grads)
        except Exception as error:
            self._twins, self._failure = None, why_unchecked(error)
        results.make_way(given)
        self._pending = results, cotangents, _torch.active_modes()
        # If the node raises, autograd puts the modes back by itself.
        _torch.set_modes([mode for mode in _torch.active_modes() if mode is not self.tracer])
        self.tracer.locator.thread.paused_at = running_node()

    def _after(self, grads: Sequence[Tensor | None], _: Any) -> None:
        pending, self._pending = self._pending, None
        if pending is None:
            return
        results, cotangents, modes = pending
        self.tracer.locator.thread.paused_at = None
        _torch.set_modes(modes)
        try:
            self._audit(results, cotangents, grads)
        except Exception as error:
            results.adopt(grads, why_unchecked(error).replace("its fp64 reference", "its reference"))
        if not _torch.keeps_graph():
            self._twins = None

    def _audit(self, results: Results, given: Copies, grads: Sequence[Tensor | None]) -> None:
        if self._twins is None:
            raise Unsupported(self._failure)
        if torch.is_grad_enabled():
            raise Unsupported(_TWICE)
        (trial, ends), leaves = self._twins, self._leaves
        cotangents, reals = {}, {}
        with _torch.unobserved():
            twins_of_given = given.inputs([stretch.data() for stretch in given.stretches])
        for number, grad in enumerate(twins_of_given):
            if grad is None:
                continue
            end = ends[self._ends[number]] if number in self._ends else None
            if end is None or end.shape != grad.shape:
                raise Unsupported(_UNMATCHED)
            cotangents[self._ends[number]] = grad
        for position, wanted, real in zip(self._inputs, self._wanted, grads, strict=True):
            if not wanted:  # autograd drops a gradient that no input needs
                continue
            if position is None and real is not None:
                raise Unsupported(_UNMATCHED)
            if position is not None and real is not None:
                reals[key(GRADIENT, position)] = real
            elif position is not None and not self.reference.compiled:  # None stands for zero
                with _torch.unobserved():
                    reals[key(GRADIENT, position)] = torch.zeros_like(leaves[position])
        first = self.tracer.builder.next_node
        with (
            trial.in_backward(_torch.active_modes()),
            _torch.saved_tensors_unhooked(),
            self.tracer.replaying(),
        ):
            twins = gradients(ends, cotangents, leaves, keep=_torch.keeps_graph())
        results.take(reals, twins, first, trial, cotangents)


_torch.never_compile(Backward._before)
_torch.never_compile(Backward._after)


def running_node() -> tuple[int, int] | None:
    node = _torch.current_node()
    return None if node is None else (_torch.graph_task(), _torch.node_number(node))


def _edge(value: Any) -> tuple[Any, int] | None:
    if not isinstance(value, Tensor) or not value.requires_grad:
        return None
    edge = get_gradient_edge(value)
    return edge.node, edge.output_nr

"""One call of a kernel: it runs untouched, and then its reference is traced on copies of the same inputs.

The reference's results are called twins. A real result takes over the shadow of its twin.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.devices.streams import capturing
from precaudit.capture.measure.ledger import why_unchecked
from precaudit.capture.regions.ambient import Ambient
from precaudit.capture.regions.backward import Backward
from precaudit.capture.regions.copies import Copies
from precaudit.capture.regions.draws import Seeds
from precaudit.capture.regions.holding import holding_saved_tensors
from precaudit.capture.regions.reference import INPUT, OUTPUT, Reference, Trial, differentiable, key, named
from precaudit.capture.regions.results import Results
from precaudit.records.ops import IN_A_GRAPH, NO_FP64
from precaudit.rules.registry import Unsupported
from precaudit.rules.repeats.state import State

if TYPE_CHECKING:
    from precaudit.capture.dispatch.mode import Tracer


_NEVER_STORED = (
    "{!r} is watched inside a compiled graph, which does not store it; return it, and watch it outside"
)


_ON_A_VIEW = "it changes a view in place, so its backward pass is not held against its reference"


class Region:
    def __init__(self, tracer: "Tracer", reference: Reference, inputs: Sequence[Any]) -> None:
        self.tracer, self.reference, self.inputs = tracer, reference, list(inputs)
        self.provenance, self.builder = tracer.provenance, tracer.builder
        self.tensors = [value for value in inputs if isinstance(value, Tensor)]
        if self.builder.step.updaters and torch.is_grad_enabled() and _need_gradients(self.tensors):
            with tracer.observer.observing("step") as site:  # before the kernel changes any buffer
                tracer.observer.advance(site)
        self.place = tracer.locator.place()._replace(compiled=False)
        self.site = self.builder.site(reference.op, self.place)
        self.results = Results(tracer, reference, self.site, self.inputs)
        self.failure = reference.refusal

    def run(self, kernel: Callable[[], Any]) -> Any:
        """Nothing here but the kernel itself may stop the user's run."""
        with self._attempt():
            others = [value for value in self.inputs if not isinstance(value, Tensor)]
            state = State([*self.reference.code, *others])
            ambient = Ambient((tensor.device for tensor in self.tensors), state)
            with self.builder.lock, _torch.unobserved():
                trial = self._copy(ambient)
        backward = Backward(self.tracer, self.results, self.inputs)
        self.results.make_way(self.tensors)
        spy = Seeds()
        others = [mode for mode in _torch.active_modes() if mode is not self.tracer]
        thread = self.tracer.locator.thread
        thread.inductor = False
        with _torch.with_modes([*others, spy] if self.reference.compiled else others), thread.in_a_kernel():
            returned = kernel()
        outputs = _torch.tree_leaves(returned)
        backward.attach(differentiable(outputs, self.inputs))
        if self.failure is None:
            with self._attempt():
                trial.drawn, trial.backend = spy.drawn, "inductor" if thread.inductor else "aot_eager"
                self._audit(trial, outputs, backward)
        if self.failure is not None:
            self.results.adopt([*outputs, *self.inputs], self.failure)
            backward.give_up(self.failure)
        return returned

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = self.failure or why_unchecked(error).replace("its fp64 reference", "its reference")

    def _copy(self, ambient: Ambient) -> Trial:
        """The inputs as they are now."""
        if capturing():
            raise Unsupported(IN_A_GRAPH)
        self.results.read(self.tensors)
        if self.failure is not None:
            raise Unsupported(self.failure)
        ambient.state.check()
        if self.tracer.devices.lack_fp64(self.tensors):
            raise Unsupported(NO_FP64)
        copies = self.results.copies_of(self.inputs)
        self._versions = {
            i: _torch.version_of(value) for i, value in enumerate(self.inputs) if _is_computed(value)
        }
        reference = self.reference
        return Trial(lambda inputs: reference(inputs, None), copies, ambient, set())

    def _memories(self, copies: Copies) -> list[Tensor]:
        """For the reference to work on: the copies, or copies of those that it may change."""
        written, memories = self.reference.written, []
        for stretch in copies.stretches:
            spared = written is not None and written.isdisjoint(stretch.positions)
            memories.append(stretch.data(fresh=not spared))
        return memories

    def _audit(self, trial: Trial, outputs: list[Any], backward: Backward) -> None:
        trial.computed = {
            i for i, version in self._versions.items() if _torch.version_of(self.inputs[i]) != version
        }
        with self.builder.lock, _torch.unobserved():
            memories = self._memories(trial.copies)
            given, states = trial.copies.inputs(memories), list(map(self.provenance.memory.state, memories))
        given = backward.with_leaves(given)
        is_held = self.tracer.devices.used and self.reference.takes_hooks and backward.attached
        first = self.builder.next_node
        thread = self.tracer.locator.thread
        try:
            with (
                trial.surroundings(_torch.active_modes()),
                holding_saved_tensors(self.provenance) if is_held else nullcontext(),
                self.tracer.replaying(),
            ):
                inputs = trial.arguments(given)
                cloned = self.builder.next_node
                twins = self.reference(inputs, self.place)
        finally:
            watched, thread.watched = thread.watched, []
        if len(twins) != len(outputs):
            raise Unsupported(f"it returns {len(outputs)} values, and its reference {len(twins)}")
        # A kernel may work in place, or use an input as scratch, where its reference does not.
        written = {i for i in trial.computed if (self.provenance.memory.state(inputs[i]).node or 0) >= cloned}
        self.results.hidden_call = first if self.reference.hides_model else None
        for stretch, state in zip(trial.copies.stretches, states, strict=True):
            if state.node is not None and state.node >= first:
                written.update(stretch.positions)
        if self.reference.compiled:  # a graph has no branches
            self.reference.written = written
        reals = {key(INPUT, i): self.inputs[i] for i in sorted(written)} | named(OUTPUT, outputs)
        self.results.take(reals, named(INPUT, inputs) | named(OUTPUT, twins), first, trial)
        backward.follow(trial, differentiable(twins, inputs))
        if not backward.attached and not self.reference.compiled and any(map(_is_computed, outputs)):
            self.builder.unaudited(self.site, _ON_A_VIEW)
        real_of = dict(zip(map(id, [*twins, *inputs]), [*outputs, *self.inputs], strict=True))
        for name, twin in watched:
            with self.tracer.observer.observing("watch") as site:
                if id(twin) in real_of:
                    self.tracer.observer.watch(name, real_of[id(twin)], site)
                else:
                    self.builder.unaudited(site, _NEVER_STORED.format(name))


def _need_gradients(tensors: list[Tensor]) -> bool:
    return any(tensor.requires_grad for tensor in tensors)


def _is_computed(value: Any) -> bool:
    return isinstance(value, Tensor) and value.grad_fn is not None

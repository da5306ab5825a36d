"""Recording what a region made: each result is judged against its twin, and takes over the twin's shadow."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.measure import reference as measuring
from precaudit.capture.measure import samples
from precaudit.capture.regions import judging
from precaudit.capture.regions.copies import NOT_DENSE, Copies
from precaudit.capture.regions.holding import Held
from precaudit.capture.regions.judging import Pair
from precaudit.capture.regions.reference import GRADIENT, INPUT, Reference, Trial
from precaudit.capture.shadow import memory, probes
from precaudit.capture.shadow.storage import StorageState
from precaudit.numerics.formats import Format
from precaudit.records.graph import Fused, Role
from precaudit.records.ops import Inside, Site
from precaudit.rules.call import is_inexact
from precaudit.rules.registry import Unsupported
from precaudit.rules.sampling import sample_of

if TYPE_CHECKING:
    from precaudit.capture.dispatch.mode import Tracer

OTHER_DRAWS = (
    "its random numbers could not be repeated, so its results were not checked; switch dropout off or, "
    "for compiled code, set torch._inductor.config.fallback_random = True"
)


_UNFILLED = "{} is a torch.empty tensor that is filled in parts; make it with torch.zeros to have it checked"


class Results:
    def __init__(
        self,
        tracer: "Tracer",
        reference: Reference,
        site: Site,
        inputs: Sequence[Any],
        names: dict[int, str] | None = None,
    ) -> None:
        self.tracer, self.reference, self.site = tracer, reference, site
        self.provenance, self.builder = tracer.provenance, tracer.builder
        self.names = names or {
            i: name for i, value in enumerate(inputs) if (name := tracer.observer.name(value))
        }
        """Of the inputs that are parameters or buffers."""
        self._given: dict[int, int | None] = {}
        """The storages that the kernel read, with the nodes that had written them."""
        self._taint = 0
        self.hidden_call: int | None = None

    def read(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            for _, part in _torch.plain_parts(tensor):
                state = self.provenance.touch(part)
                if not state.blank:  # a buffer for the kernel to fill has nothing to read
                    self.provenance.read(part, self.site)
                self._given[_torch.storage_id(part)] = state.node
                self._taint |= state.taint
        if self.tracer.devices.used:  # now, or what the kernel writes would seem to have been there before it
            self.provenance.late_checks.look()

    def copies_of(self, values: Sequence[Any]) -> Copies:
        """They stand for the tensors, with the same shadows."""
        provenance, states = self.provenance, self.provenance.memory

        def twin_of(source: Tensor) -> Tensor:
            copy = source.clone()
            if provenance.own_only:
                states.state(copy).node = states.state(source).node
            else:
                memory.mirror(copy, states.state(copy), source, states.state(source))
            return copy

        return Copies(
            values, lambda source: Held(provenance, provenance.room.fit(lambda _: twin_of(source), 0))
        )

    def make_way(self, tensors: Iterable[Tensor]) -> None:
        """For a kernel that is about to run on these. If it found no memory, it could not be tried again."""
        if self.tracer.devices.used:
            nbytes = sum(part.nbytes for tensor in tensors for _, part in _torch.plain_parts(tensor))
            with self.tracer.observer.observing(self.site.op):
                room = self.provenance.room
                self.provenance.make_room(self.site, partial(room.keep_free, nbytes, self.reference.nbytes))

    def adopt(self, values: Iterable[Any], reason: str, behind: Iterable[int] = ()) -> None:
        """List the region as unchecked. The shadows of what it made restart from the real values."""
        inputs = tuple(sorted({*behind, *(node for node in self._given.values() if node is not None)}))
        with self.tracer.observer.observing(self.site.op):
            self.builder.unaudited(self.site, reason)
            for tensor in (value for value in values if isinstance(value, Tensor)):
                for _, part in _torch.plain_parts(tensor):
                    state = self.provenance.touch(part)
                    given = _torch.storage_id(part) in self._given
                    if not given or state.blank or probes.was_overwritten(state):
                        memory.restart(state)
                        self.provenance.wrote(part, state, self.site, Role.ADOPTED, inputs, taint=self._taint)

    def take(
        self,
        reals: dict[str, Tensor],
        twins: dict[str, Tensor],
        first: int,
        trial: Trial,
        cotangents: dict[int, Tensor] | None = None,
    ) -> None:
        """`first` is the key of the reference's first node."""
        made = filter(None, map(self.builder.node, range(first, self.builder.next_node)))
        dtypes, drew = {t.dtype for t in reals.values()}, False
        for node in made:
            dtypes.add(getattr(torch, node.dtype))
            drew |= node.role is Role.DRAW
        working = judging.narrowest(dtypes)
        with self.builder.lock, _torch.unobserved():
            pairs = [self._pair(name, real, twins.get(name)) for name, real in reals.items() if real.numel()]
            pairs = [pair for pair in pairs if not self._only_passed_on(pair, first)]
            unfilled = [pair for pair in pairs if self._is_unfilled(pair.twin)]
            pairs = judging.measure([pair for pair in pairs if not self._is_unfilled(pair.twin)])
            suspects = judging.suspects(pairs, working)
        for pair in unfilled:
            self._pass_unfilled(pair)
        if suspects:
            self._settle(suspects, working, trial, cotangents)
        pairs = judging.most_telling(pairs)
        # Other numbers would explain any gap, unless some ops are wrong on their own.
        if drew and any(
            p.inside is not Inside.ROUNDS and not self.reference.faulty.get(p.name) for p in pairs
        ):
            self.reference.refusal = OTHER_DRAWS
            # The twins' nodes lead back to the draws, by which a comparison sees that those differ.
            nodes = (self.provenance.memory.state(pair.twin).node for pair in pairs)
            self._given |= {-i: node for i, node in enumerate(nodes, 1)}
            raise Unsupported(OTHER_DRAWS)
        with self.builder.lock, _torch.unobserved(), self.builder.staging:
            keys = {pair.name: self._record(pair, working) for pair in pairs}
        for pair in pairs:
            if pair.inside is Inside.DIFFERS and (narrowed := self.reference.faulty.get(pair.name)):
                narrowed.keep(keys[pair.name])
        with self.builder.lock, _torch.unobserved():
            if self.builder.is_flush_due():
                self.builder.flush()

    def _pair(self, name: str, real: Tensor, twin: Tensor | None) -> Pair:
        # A user's reference may return a wider format. A graph's would then not have run as the graph did.
        kind: Any = attrgetter("dtype") if self.reference.compiled else is_inexact
        if twin is None or twin.shape != real.shape or kind(twin) != kind(real):
            theirs = "none" if twin is None else f"{twin.dtype} of shape {tuple(twin.shape)}"
            ours = f"{real.dtype} of shape {tuple(real.shape)}"
            raise Unsupported(f"{self._words(name)} is {ours}, and its reference gives {theirs}")
        if not (_torch.has_memory(real) and _torch.has_memory(twin)):
            raise Unsupported(NOT_DENSE)
        state = self.provenance.read(twin, self.site)
        shadow = self.provenance.resident(twin, state)
        return Pair(name, real, twin, twin if shadow is None else shadow)

    def _only_passed_on(self, pair: Pair, first: int) -> bool:
        """Whether the result is a view of an input that was left alone, and so has its shadow already."""
        node = self.provenance.memory.state(pair.twin).node
        return _torch.storage_id(pair.real) in self._given and (node is None or node < first)

    def _is_unfilled(self, twin: Tensor) -> bool:
        state = self.provenance.memory.state(twin)
        return state.blank or state.partly_written

    def _pass_unfilled(self, pair: Pair) -> None:
        """Some of its elements are whatever was in memory, in the kernel and in the reference alike."""
        with self.builder.lock, _torch.unobserved():
            twin_state, state = self.provenance.memory.state(pair.twin), self.provenance.touch(pair.real)
            if not twin_state.blank:
                self.builder.unaudited(self.site, _UNFILLED.format(self._words(pair.name)))
                memory.restart(state)
                inputs = () if twin_state.node is None else (twin_state.node,)
                self.provenance.wrote(
                    pair.real, state, self.site, Role.ADOPTED, inputs, taint=twin_state.taint
                )
            state.blank, state.partly_written = twin_state.blank, True

    def _settle(
        self,
        suspects: list[Pair],
        working: Format,
        trial: Trial,
        cotangents: dict[int, Tensor] | None,
    ) -> None:
        """Noise and narrowing are slow, so what they have shown in one call holds for the later ones."""
        reference, unknown = self.reference, []
        for pair in suspects:
            cleared = pair.floor.plus(pair.size, reference.cleared.get(pair.name, 0.0))
            if pair.off.over(cleared) <= 1:
                pair.allowed = cleared
            elif (narrow := reference.narrow_noise.get(pair.name)) and pair.relative(pair.off) <= 2 * narrow[
                1
            ]:
                pair.inside, pair.narrow = Inside.NARROW, narrow[0]
            elif pair.name in reference.faulty and pair.off.over(pair.allowed) > 1:
                pair.inside = Inside.DIFFERS
            elif (
                pair.name in reference.doubtful
                and pair.relative(pair.off) <= 4 * reference.doubtful[pair.name]
            ):
                pair.inside = Inside.UNSTABLE
            else:
                unknown.append(pair)
        if not unknown:
            return
        self.make_way(pair.real for pair in unknown)  # the reference now runs without the tracer
        with _torch.with_modes([]), torch.no_grad():
            unsure = judging.settle(unknown, trial, cotangents, working, is_custom=not reference.compiled)
            wrong = [pair for pair in unknown if pair.inside is Inside.DIFFERS]
            found = reference.narrow(trial, cotangents is not None, self.builder.site) if wrong else None
        for pair in unknown:
            if pair.inside is Inside.ROUNDS:  # as a rule, and not by the one decision that noise has flipped
                reference.cleared[pair.name] = min(pair.relative(pair.allowed), 2 * pair.relative(pair.off))
            elif pair.narrow is not None:
                reference.narrow_noise[pair.name] = pair.narrow, pair.relative(pair.off)
            elif pair.inside is Inside.UNSTABLE or (found.unsure if found else unsure):
                pair.inside, reference.doubtful[pair.name] = Inside.UNSTABLE, pair.relative(pair.off)
            else:
                reference.faulty[pair.name] = found

    def _record(self, pair: Pair, working: Format) -> int:
        provenance, real = self.provenance, pair.real
        twin_state, state = provenance.memory.state(pair.twin), provenance.touch(real)
        if not provenance.own_only:
            _give_shadow(pair, state, twin_state)
        narrowed = self.reference.faulty.get(pair.name) if pair.inside is Inside.DIFFERS else None
        site, writer = self.site, self.builder.node(twin_state.node)
        if narrowed:
            site = replace(narrowed.ops[-1], step=site.step, phase=site.phase, replayed=False)
        elif writer is not None and writer.site.replayed and self.reference.compiled:
            site = replace(writer.site, op=site.op, replayed=False)
        inputs = () if twin_state.node is None else (twin_state.node,)
        key = provenance.wrote(real, state, site, Role.MOVE, inputs, taint=twin_state.taint)
        state.levels = twin_state.levels
        if twin_state.whole is not None:  # or the next op would seem to make the error that it inherits
            state.whole = pair.whole_error
        fused = Fused(
            self.reference.compiled,
            self._words(pair.name),
            pair.inside,
            pair.relative(pair.gap),
            pair.relative(pair.allowed),
            4 * pair.error.norm < pair.twin_error.norm,
            narrowed.ops if narrowed else (),
            self.hidden_call,
        )
        self.builder.note(key, "fused", fused)
        if is_inexact(real):
            self._add_sample(pair, site, key, working)
        return key

    def _add_sample(self, pair: Pair, site: Site, key: int, working: Format) -> None:
        """Its own error is its distance from the twin or from the shadow, whichever is closer."""
        selector = sample_of(pair.real)
        exact = pair.twin if pair.gap <= pair.error else pair.shadow
        found = measuring.Found(selector, {"real": selector(pair.real), "exact": selector(exact)}, None)
        shadow = None if self.provenance.own_only else pair.shadow
        sample = samples.sample(site, key, "out", found, pair.real, shadow, None, self.builder.ledger.scanner)
        self.builder.ledger.add_sample(
            replace(sample, inside=pair.inside, working_format=pair.narrow or working)
        )

    def _words(self, name: str) -> str:
        kind, position = name.split()
        given = self.names.get(int(position), f"input {position}")
        return {GRADIENT: f"the gradient of {given}", INPUT: f"the new value of {given}"}.get(kind, name)


def _give_shadow(pair: Pair, state: StorageState, twin_state: StorageState) -> None:
    real, shadow = pair.real, pair.shadow
    if not pair.error.norm and twin_state.exact:
        memory.follow(real, state)
    elif not memory.share(real, state, pair.twin, twin_state):
        for dim, stride in enumerate(real.stride()):
            if stride == 0:  # an expanded result cannot be written to
                real, shadow = real.narrow(dim, 0, 1), shadow.narrow(dim, 0, 1)
        memory.store(real, state, shadow)

"""Auditing one call of an op: its shadow, its own error and its nodes."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.keep.suspects import Suspect
from precaudit.capture.measure import reference
from precaudit.capture.measure.choices import wrong_choices
from precaudit.capture.measure.own_error import LookInside, OwnError
from precaudit.capture.measure.watching import Watch
from precaudit.capture.record.arguments import scalar_arguments
from precaudit.capture.scan.whole import Whole
from precaudit.capture.shadow import following, memory, steering
from precaudit.capture.shadow.host_reads import HostReads, Returned
from precaudit.capture.shadow.memory import StorageState
from precaudit.capture.shadow.provenance import REINTERPRETED, Provenance
from precaudit.capture.shadow.replay import Replay
from precaudit.numerics import sketch
from precaudit.records.graph import Argument, Role, Taint
from precaudit.records.ops import Site
from precaudit.rules import decisions
from precaudit.rules.call import Call, is_inexact, tensors_in
from precaudit.rules.registry import Rule
from precaudit.rules.sampling import SMALL


class Audit:
    """Made before the real op runs, and finished with what it returned."""

    def __init__(
        self,
        call: Call,
        rule: Rule,
        site: Site,
        host_reads: HostReads,
        exhaustive: bool,
        look_inside: LookInside | None,
    ) -> None:
        self.call, self.rule, self.site = call, rule, site
        self.host_reads, self.exhaustive, self.look_inside = host_reads, exhaustive, look_inside
        self.provenance: Provenance = host_reads.provenance
        self.written = rule.written(call)
        self.states: dict[int, StorageState] = {}
        self.inputs: tuple[int, ...] = ()
        self.taint = 0
        self._arguments: tuple[tuple[str, Argument], ...] = ()
        self._returned: Returned | None = None
        self.steered = self.provenance.steers(site)
        self.answer: Any = None
        """In a steered trace: the number that Python gets in place of the op's own."""
        self.reads_floats = False
        """Known only in a steered trace."""
        self.given: list[Whole | Watch] = []
        """The errors of the inputs that were watched."""
        self.exact = True
        """No input differs from its shadow."""
        self.own: OwnError | None = None
        self.replay: Replay | None = None
        """Like `own`, made early for an op that overwrites its inputs."""
        self.following: following.Following | None = None
        self.patching = False
        """It fills part of a new tensor. The rest is whatever was in memory, so the result gets no record."""
        self.reshaped = False
        """Steering replaced its results, so nothing is left of the kernel's work to measure."""
        self.suspect = Suspect(self.provenance.builder, call, rule, site)

    def prepare(self, drawing: bool) -> None:
        """Check the inputs, and copy whatever the op is about to overwrite."""
        rule, provenance = self.rule, self.provenance
        call = self.call = rule.resolve(self.call) if rule.resolve else self.call
        inputs: dict[int, None] = {}
        unread = rule.overwrites + call.op.outs + (rule.ignores(call) if rule.ignores else ())
        if rule.patches and rule.patches(call):
            state = provenance.touch(call["self"])
            self.patching, unread = state.patchy, (*unread, "self") if state.blank else unread
        for name in call.op.tensors:
            for tensor in tensors_in(call.args.get(name)):
                if name in unread:
                    state = provenance.touch(tensor)
                    if name in self.written and not state.exact and memory.is_reinterpreted(tensor, state):
                        provenance.builder.unaudited(self.site, REINTERPRETED)
                else:
                    state = provenance.read(tensor, self.site)
                    if self.steered:
                        self._steer_input(name, tensor, state)
                    self.exact = self.exact and state.exact
                    self.taint |= state.taint
                    if state.whole is not None:
                        self.given.append(state.whole)
                    if state.node is not None:
                        inputs[state.node] = None
                self.states[id(tensor)] = state
        self.inputs = tuple(inputs)
        self.suspect.prepare(call)
        self._arguments = scalar_arguments(call)
        self._returned = self.host_reads.behind(self.site, self._arguments)
        if not provenance.own_only and not drawing and self._has_levels():
            self.following = following.Following(call, rule, self.site, self.states, provenance)
            self.inputs, self.taint = self.following.origin or (self.inputs, self.taint)
        if self.written and not drawing:
            self.own = self._new_own({})
            if not provenance.own_only and not self._keeps_exact():
                self.replay = self._new_replay()
                if self._updates():
                    self.own.keep_shadow(tensors_in(self.replay.wide["self"])[0])

    def _steer_input(self, name: str, tensor: Tensor, state: StorageState) -> None:
        self.reads_floats = self.reads_floats or is_inexact(tensor)
        if name in self.rule.sets_shape and not is_inexact(tensor) and not state.exact:
            steering.overwrite(self.provenance, state)  # a compiled kernel's choice, which was not steered
        elif name == "self" and self.call.op.base == "_amp_foreach_non_finite_check_and_unscale_":
            steering.mend_overflow(self.provenance, tensor, state)

    def draw_from_shadows(self) -> Tensor:
        """In place of the real op and of `finish`."""
        real, shadow = steering.draw(self.call, self._new_replay().wide)
        self.resync(real, None)
        if is_inexact(real) and shadow is not real and self.call.op.base != "bernoulli":
            memory.store(real, self.provenance.memory.state(real), shadow)
        return real

    def finish(self, returned: Any) -> None:
        rule, provenance = self.rule, self.provenance
        results = rule.results(self.call, returned)
        if isinstance(returned, bool) and not self.written:
            if (self.steered or not self.exact) and not provenance.own_only:
                true = self._new_replay().wide.run()
                self.answer = true if self.steered else None
                self.host_reads.decided(self.site, self.inputs, true if self.steered else returned, true)
            return
        if not results:
            for tensor in self.call.tensors():
                self.host_reads.left(tensor, self.site)
            if self.steered and not self.exact and self.call.op.base == "_local_scalar_dense":
                self.answer = steering.numbers(provenance, self.call["self"].reshape(()), self.site)
            return
        if self.steered and not self.exact and "self" in rule.sets_shape and not self.written:
            shadows = reference.run_wide(self._new_replay().wide, rule, results, shadow=True)
            self.reshaped = steering.reshape(results, shadows)
        if rule.resolve and rule.moves:
            _await_copy(self.call, results)
        if rule.drawn:
            self.call = self.call.replace(**rule.drawn(self.call, returned))
        states = {name: provenance.memory.state(real) for name, real in results.items()}
        own = None if self.patching or self.reshaped else self._measure(results)
        shadows = {} if provenance.own_only else self._replay(results, states)
        first = next(iter(results))
        if self.following:
            self.following.finish(results[first], states[first])
        arguments, read = self._arguments, self._returned.read if self._returned else None
        if self.replay and self.replay.forced:
            self.taint |= Taint.FORCED.value
        roles = {name: self._role(name, real) for name, real in results.items()}
        # A kernel's own draw, such as a dropout mask, comes first: its other results are computed from that.
        for name in sorted(results, key=lambda name: roles[name] is not Role.DRAW) if rule.drawn else results:
            real, state, role = results[name], states[name], roles[name]
            key = provenance.wrote(
                real, state, self.site, role, self.inputs, arguments, name, self.taint, read
            )
            self.suspect.nodes.append(key)
            if role is Role.DRAW:
                self.inputs = (*self.inputs, key)
            if self.following and name == first:
                self.following.written(real, state)
            for flag in self.replay.flags if self.replay else ():
                provenance.doubts.flag(flag, self.site, key)
            if self._restored:
                provenance.builder.fill_later(key, "restored", bool, True)
            state.opaque = (
                name[0] == "_" and not provenance.own_only and shadows.get(name) is None and is_inexact(real)
            )
            state.patchy = self.patching or (state.patchy and not memory.covers(real, state))
            self._annotate(key, role, real, returned)
            if name in shadows and (role is Role.DECISION or decisions.is_rounding(self.call.op)):
                self._check_choices(key, name, results, shadows[name])
            if role is not Role.DRAW and not is_inexact(real) and decisions.is_ranking(self.call.op):
                self._note_ties(key, shadows.get(name, real))
            if own and own.covers(name):
                shadow = None if provenance.own_only else memory.peek(real, state)
                state.whole = own.record(self.site, key, name, shadow, self.given)
            elif (
                self._is_recorded(name, real)
                and self.call.get("output_mask") is None
                and not (rule.outputs or self.patching or self.reshaped)
            ):
                provenance.builder.unaudited(self.site, f"its reference gives no result for {name}")
        self.suspect.finish(own, returned, results, self.given, states[first].whole)
        if self.steered:
            self._steer_results(results, states)

    def _steer_results(self, results: dict[str, Tensor], states: dict[str, StorageState]) -> None:
        """After the kernel's own choices have been checked."""
        for name, real in results.items():
            state = states[name]
            if is_inexact(real):
                if state.guarded:  # NumPy may look at this memory again
                    steering.overwrite(self.provenance, state)
            elif not state.exact and steering.is_choice(self.call):
                steering.overwrite(self.provenance, state)

    def resync(self, returned: Any, reason: str | None) -> None:
        """Take the real results as their shadows: a random draw or, with a `reason`, an unchecked op."""
        provenance = self.provenance
        if reason:
            provenance.builder.unaudited(self.site, reason)
        for name, real in self.rule.results(self.call, returned).items():
            if _torch.has_memory(real):
                state = provenance.memory.state(real)
                memory.follow(real, state)
                state.patchy = state.patchy and not memory.covers(real, state)
                role, arguments = Role.ADOPTED if reason else Role.DRAW, scalar_arguments(self.call)
                key = provenance.wrote(real, state, self.site, role, self.inputs, arguments, name, self.taint)
                self._annotate(key, role, real, None)
                is_mask = self.call.op.base.startswith("bernoulli")  # which every format holds exactly
                if role is Role.DRAW and not self.inputs and real.is_floating_point() and not is_mask:
                    provenance.drew(real, state, self.site)

    def drop(self) -> None:
        """Free the copies and shadows that were prepared. All that is left to do is to `resync`."""
        self.own = self.replay = self.following = None
        self.given, self.suspect.asked = [], None

    def _has_levels(self) -> bool:
        if following.may_quantise(self.call.op) or following.casts_to_fp8(self.call):
            return True
        return any(state.levels is not None for state in self.states.values())

    def _same_dtype(self, results: Any = ()) -> bool:
        """Whether every floating-point tensor has one dtype, so that moving data rounds nothing."""
        return len({t.dtype for t in (*self.call.tensors(), *results) if is_inexact(t)}) <= 1

    def _moves_much(self, results: Any = ()) -> bool:
        if not self.rule.moves or self.exhaustive or not self._same_dtype(results) or self._converts(results):
            return False
        return any(t.numel() > SMALL for t in (*self.call.tensors(), *results))

    def _converts(self, results: Any) -> bool:
        """Whether this is a copy between an integer and a floating-point dtype."""
        return self.rule.elementwise and len({t.dtype for t in (*self.call.tensors(), *results)}) > 1

    def _keeps_exact(self, results: Any = ()) -> bool:
        """Whether the results equal their shadows without any need to compute them."""
        if not self.exact or self._restored:
            return False
        if self.rule.moves:
            return self._same_dtype(results) and not self._converts(results)
        return bool(results) and not any(map(is_inexact, (*self.call.tensors(), *results)))

    def _updates(self) -> bool:
        """Whether this is an in-place change of values that were there, which rounding might swallow."""
        if self.own is None or self.own.exact or not self.rule.elementwise or "self" not in self.written:
            return False
        target = tensors_in(self.call["self"])[0]
        state = self.states[id(target)]
        # A copy into a buffer that is filled piece by piece may land on whatever was in memory.
        return target.is_floating_point() and not state.blank and not (state.patchy and self.rule.moves)

    def _is_recorded(self, name: str, real: Tensor) -> bool:
        """MX scales are powers of two, with no digits to measure, and rearranging them is exact."""
        if real.dtype is torch.float8_e8m0fnu and self.rule.moves and self._same_dtype([real]):
            return False
        return reference.is_recorded(name, real, self.rule)

    def _measure(self, results: dict[str, Tensor]) -> OwnError | None:
        recorded = [name for name, real in results.items() if self._is_recorded(name, real)]
        if not recorded:
            return None
        own = self.own or self._new_own(results)
        own.evaluate(results, recorded, self._updates())
        return own

    def _new_own(self, results: dict[str, Tensor]) -> OwnError:
        builder, exact = self.provenance.builder, self._moves_much(results.values())
        return OwnError(
            self.call, self.rule, self.exhaustive, self.look_inside, builder, results, exact=exact
        )

    def _new_replay(self) -> Replay:
        returned = partial(self.host_reads.with_shadows, returned=self._returned)
        return Replay(self.call, self.rule, self.states, self.inputs, returned)

    @property
    def _restored(self) -> bool:
        return self._returned is not None and bool(self._returned.shadows)

    def _replay(self, results: dict[str, Tensor], states: dict[str, StorageState]) -> dict[str, Tensor]:
        """Give the results their shadows, and return those that were computed."""
        call, rule = self.call, self.rule
        if self.replay is None and self._keeps_exact(results.values()):
            for name, real in results.items():
                memory.follow(real, states[name])
            return results
        if rule.moves and rule.elementwise and not self.written:
            ((name, real),), source = results.items(), call["self"]
            if memory.share(real, states[name], source, self.states[id(source)]):
                return results
        self.replay = self.replay or self._new_replay()
        return self.replay.run(results, states, self.exact)

    def _role(self, name: str, real: Tensor) -> Role:
        rule = self.rule
        if rule.drawn and name in rule.follows:
            return Role.DRAW
        if rule.moves and not self._converts((real,)):
            return Role.MOVE
        if is_inexact(real):
            return Role.CAST if rule.moves else Role.COMPUTE
        return Role.DECISION if any(map(is_inexact, self.call.tensors())) else Role.COMPUTE

    def _annotate(self, key: int, role: Role, real: Tensor, returned: Any) -> None:
        builder = self.provenance.builder
        if role is Role.DRAW:
            values = torch.view_as_real(real) if real.is_complex() else real
            builder.fill_later(key, "digest", int, sketch.digest(values.float()))
        elif self.call.op.name == "aten.cat" and real.dtype is torch.int64 and real.dim() == 2:
            # A sampler's model never reads its last token. This shows that another run scores what it drew.
            builder.fill_later(key, "digest", int, sketch.digest(real))
        if self.replay and self.replay.forced:
            builder.fill_later(key, "forced", bool, True)
        if self.rule.divisor and returned is not None:
            divisor = self.rule.divisor(self.call, returned)
            if divisor is not None:
                builder.fill_later(
                    key, "divisor", float, divisor.clone() if isinstance(divisor, Tensor) else divisor
                )

    def _check_choices(self, key: int, name: str, results: dict[str, Tensor], shadow: Tensor) -> None:
        """Count where the shadow chose otherwise, and ask whether rounding is the reason."""
        builder, real = self.provenance.builder, results[name]
        flips = ((real != shadow) & ~shadow.isnan()).sum()
        if real.is_cpu and not flips:
            return
        builder.fill_later(key, "flips", int, flips)
        if not is_inexact(real) and not self.reshaped and not (self.replay and self.replay.forced):
            wrong = wrong_choices(self.call, self.rule, results, name)
            builder.fill_later(key, "wrong_choices", int, wrong)
            self.suspect.chose_wrongly |= real.is_cpu and bool(wrong)

    def _note_ties(self, key: int, chosen: Tensor) -> None:
        if self.provenance.own_only:
            return
        builder, count = (
            self.provenance.builder,
            decisions.ties(self.replay.wide if self.replay else self.call),
        )
        if not chosen.is_cpu or count:
            builder.fill_later(key, "ties", int, count)
            builder.fill_later(key, "digest", int, sketch.digest(chosen))


def _await_copy(call: Call, results: dict[str, Tensor]) -> None:
    """A non-blocking copy to the host returns before its values arrive."""
    for source in call.tensors():
        if source.is_cuda and any(real.is_cpu for real in results.values()):
            torch.cuda.current_stream(source.device).synchronize()

"""Auditing one call of an op: its shadow, its own error and its nodes. `finish` tells the whole story."""

from collections.abc import Iterator
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.dispatch import notes
from precaudit.capture.dispatch.plan import Outcome, Output, plan_for, scalar_arguments
from precaudit.capture.keep import suspects
from precaudit.capture.measure import reference
from precaudit.capture.measure.own_error import LookInside, OwnError
from precaudit.capture.scan.whole import Whole
from precaudit.capture.shadow import following, memory, steering
from precaudit.capture.shadow.host_reads import HostReads, Returned
from precaudit.capture.shadow.late_checks import OVERWRITTEN
from precaudit.capture.shadow.provenance import REINTERPRETED, Provenance
from precaudit.capture.shadow.replay import Replay
from precaudit.capture.shadow.storage import Layout, StorageState
from precaudit.errors import Unsupported
from precaudit.records.graph import Role, Taint
from precaudit.records.ops import Site
from precaudit.rules.call import Call, is_inexact
from precaudit.rules.registry import Rule

Results = dict[str, Tensor]
States = dict[str, StorageState]


class Audit:
    """Made before the real op runs, and finished with what it returned."""

    # Most calls keep these as they are, and it takes time to set them for each.
    inputs: tuple[int, ...] = ()
    """The nodes that it reads."""
    taint = 0
    failure: str | None = None
    """Why it could not be prepared."""
    exact = True
    """No input differs from its shadow."""
    answer: Any = None
    """In a steered trace: the number that Python gets in place of the op's own."""
    reads_floats = False
    """Known only in a steered trace."""
    own: OwnError | None = None
    replay: Replay | None = None
    """Like `own`, made early for an op that overwrites its inputs."""
    replayed = False
    """Its shadow op has run, in one piece with those of the other tensors in its lists."""
    following: "following.Following | None" = None
    patching = False
    """It fills part of a new tensor. The rest is whatever was in memory, so the result gets no record."""
    is_lost = False
    """The kernel's work cannot be measured: steering replaced its results, or its lists overlap."""
    asked: Call | None = None
    """If the user asked to keep this call: with copies of its inputs, should it change any."""
    _updates = False
    """It changes values that were there, in place, so that rounding might swallow the change."""
    _chose_wrongly = False
    _returned: Returned | None = None

    def __init__(
        self,
        call: Call,
        rule: Rule,
        site: Site,
        host_reads: HostReads,
        exhaustive: bool,
        look_inside: LookInside | None,
    ) -> None:
        self.dispatched = self.call = call
        self.rule, self.site = rule, site
        self.host_reads, self.exhaustive, self.look_inside = host_reads, exhaustive, look_inside
        self.provenance: Provenance = host_reads.provenance
        self.steered = self.provenance.steered and self.provenance.steers(site)

    # ---- Before the real op

    def prepare(self, drawing: bool) -> None:
        """Check the inputs, and copy whatever the op is about to overwrite."""
        rule, provenance = self.rule, self.provenance
        if rule.resolve:
            self.call = rule.resolve(self.call)
        call, keeper = self.call, provenance.builder.keeper
        self.tensors = call.tensors()
        plan = self.plan = plan_for(call, self.tensors, rule, self.exhaustive)
        has_levels = self._read_inputs()
        if keeper.requests and keeper.is_asked_for(self.site):
            self.asked = call.map(Tensor.clone) if plan.written else call
        if self.host_reads.may_return:
            self._returned = self.host_reads.behind(self.site, plan.arguments)
        if drawing:
            return
        if (has_levels or plan.may_quantise) and not provenance.own_only:
            states = dict(zip(map(id, self.tensors), self.states, strict=True))
            self.following = following.Following(call, rule, self.site, states, provenance)
            self.inputs, self.taint = self.following.origin or (self.inputs, self.taint)
        if plan.written:
            self._prepare_to_be_overwritten()

    def _read_inputs(self) -> bool:
        """Returns whether any of them holds quantised values."""
        plan, provenance, tensors = self.plan, self.provenance, self.tensors
        reads, has_levels = plan.reads, False
        inputs: dict[int, None] = {}
        if plan.patches:
            state = provenance.touch(self.call["self"])
            self.patching = state.partly_written
            if state.blank:
                reads = [is_read and name != "self" for is_read, name in zip(reads, plan.names, strict=True)]
        self.states: list[StorageState] = []
        self.given: list[Whole] = []
        """The errors of the inputs that were scanned."""
        for tensor, name, is_read in zip(tensors, plan.names, reads, strict=True):
            if is_read:
                state = provenance.read(tensor, self.site)
                if self.steered:
                    self._steer_input(name, tensor, state)
                self.exact = self.exact and state.exact
                self.taint |= state.taint
                if state.whole is not None:
                    self.given += (state.whole,)
                if state.node is not None:
                    inputs[state.node] = None
            else:
                state = provenance.touch(tensor)
                if name in plan.written and not state.exact and memory.is_reinterpreted(tensor, state):
                    provenance.builder.unaudited(self.site, REINTERPRETED)
            has_levels = has_levels or state.levels is not None
            self.states += (state,)
        self.inputs = tuple(inputs)
        return has_levels

    def _steer_input(self, name: str, tensor: Tensor, state: StorageState) -> None:
        self.reads_floats = self.reads_floats or is_inexact(tensor)
        if name in self.rule.sets_shape and not is_inexact(tensor) and not state.exact:
            steering.overwrite(self.provenance, state)  # a compiled kernel's choice, which was not steered
        elif name == "self" and self.call.op.base == "_amp_foreach_non_finite_check_and_unscale_":
            steering.mend_overflow(self.provenance, tensor, state)

    def _prepare_to_be_overwritten(self) -> None:
        plan = self.plan
        self.own = self._new_own(plan.before, {})
        if plan.target is not None:
            state = self.states[plan.target]
            # A copy into a buffer that is filled piece by piece may land on whatever was in memory.
            self._updates = not state.blank and not (state.partly_written and self.rule.moves)
        if self.provenance.own_only or self._stays_exact(plan.before):
            return
        self.replay = self._new_replay()
        self.replay.protect()
        if self._updates and (i := plan.target) is not None:
            was = memory.resident(self.tensors[i], self.states[i], plan.operands.layouts[i])
            self.own.measurement.keep_shadow(was)

    def draw_from_shadows(self) -> Tensor:
        """In place of the real op and of `finish`."""
        replay = self._new_replay()
        replay.protect()
        real, shadow = steering.draw(self.call, replay.widened())
        self.resync(real, None)
        if is_inexact(real) and shadow is not real and self.call.op.base != "bernoulli":
            memory.store(real, self.provenance.memory.state(real), shadow)
        return real

    # ---- After the real op

    def finish(self, returned: Any) -> None:
        rule, provenance, plan = self.rule, self.provenance, self.plan
        resolved = self.call
        results = rule.results(resolved, returned)
        if not results:
            return self._leave_for_python(returned)
        if self.steered and not self.exact and "self" in rule.sets_shape and not plan.written:
            shadows = reference.run_wide(self._new_replay().widened(), rule, results)
            self.is_lost = steering.reshape(results, shadows)
        if rule.resolve and rule.moves and not plan.operands.on_cpu:
            _await_copy(resolved, results)
        if rule.drawn:
            self.call = resolved.replace(**rule.drawn(resolved, returned))
        outcome = plan.outcome(self.call, results)
        states: States = {}
        for name in results:
            if plan.target is not None and results[name] is self.tensors[plan.target]:
                states[name] = self.states[plan.target]
            else:
                states[name] = provenance.memory.state(results[name])

        # The op on the real inputs in fp64, for a sample. Mostly this only copies, and runs at the flush.
        own = None
        if outcome.recorded and not (self.patching or self.is_lost):
            own = self.own or self._new_own(outcome, results)
            targets = outcome.targets or outcome.new_targets(own.setup, self.call, results)
            own.evaluate(results, targets, self._updates)

        # The op on the shadows.
        shadows = {} if provenance.own_only else self._replay(outcome, results, states)
        if self.following:
            first = next(iter(results))
            self.following.finish(results[first], states[first])

        # A node for each result, and its scan.
        keys: tuple[int, ...] = ()
        for output in outcome.outputs:
            name = output.name
            real, state, layout = results[name], states[name], outcome.returns.layouts[name]
            key = self._add_node(output, results, state, layout, shadows, returned)
            keys += (key,)
            if own and name in own.covered:
                shadow = None if provenance.own_only else memory.resident(real, state, layout)
                state.whole = own.add(key, name, shadow, self.given)
                if state.whole is None and provenance.builder.windowed:
                    notes.largest(provenance.builder, key, real)
            elif own and output.is_recorded and not own.setup.is_optional:
                provenance.builder.unaudited(self.site, f"its reference gives no result for {name}")
        if own:
            own.finish()
            if own.has_grown and not plan.written:
                self._verify_inputs()

        keeper = provenance.builder.keeper
        if self.asked or keeper.watching:
            subject = suspects.Subject(self.dispatched, self.asked or resolved, rule, returned, results)
            suspects.consider(keeper, self.site, keys, subject, own, bool(self.asked), self._chose_wrongly)
        if self.steered:
            self._steer_results(results, states)

    def _verify_inputs(self) -> None:
        """An error grows too if the shadow op has read stale values."""
        verified = [self.provenance.verify(tensor, state, self.site) for tensor, state in self._inputs_read()]
        if not all(verified):
            raise Unsupported(OVERWRITTEN)

    def _leave_for_python(self, returned: Any) -> None:
        """The op has given a number or a boolean, and no tensor."""
        provenance, call = self.provenance, self.call
        if isinstance(returned, bool) and not self.plan.written:
            if (self.steered or not self.exact) and not provenance.own_only:
                replay = self._new_replay()
                true = provenance.room.fit(
                    lambda on_host: replay.widened(on_host).run(), replay.operands.nbytes
                )
                self.answer = true if self.steered else None
                self.host_reads.decided(self.site, self.inputs, true if self.steered else returned, true)
            return
        for tensor in call.tensors():
            self.host_reads.left(tensor, self.site)
        if self.steered and not self.exact and call.op.base == "_local_scalar_dense":
            self.answer = steering.numbers(provenance, call["self"].reshape(()), self.site)

    def _stays_exact(self, outcome: Outcome) -> bool:
        """Whether the results equal their shadows without any need to compute them."""
        return outcome.keeps_exact and self.exact and not (self._returned and self._returned.shadows)

    def _new_own(self, outcome: Outcome, results: Results) -> OwnError:
        setup = outcome.setup or outcome.new_setup(self.call, results)
        if setup.exact and not self.exact:
            self.given = [
                self.provenance.error_of(tensor, state)
                for tensor, state in self._inputs_read()
                if not state.exact and is_inexact(tensor) and tensor.nbytes
            ]
        return OwnError(setup, self.call, self.site, self.provenance.builder.ledger, self.look_inside)

    def _inputs_read(self) -> Iterator[tuple[Tensor, StorageState]]:
        return compress(zip(self.tensors, self.states, strict=True), self.plan.reads)

    def _new_replay(self) -> Replay:
        restore = None
        if self._returned and self._returned.shadows:
            restore = partial(self.host_reads.with_shadows, returned=self._returned)
        operands, room = self.plan.operands, self.provenance.room
        return Replay(self.call, self.tensors, self.rule, operands, self.states, room, restore)

    def _replay(self, outcome: Outcome, results: Results, states: States) -> Results:
        """Give the results their shadows, and return those that were computed."""
        rule = self.rule
        if self.replayed:
            for name in rule.follows:
                if name in results:
                    memory.follow(results[name], states[name])
            return {}
        if self.replay is None:
            if outcome.keeps_exact and self._stays_exact(outcome):
                for name, real in results.items():
                    memory.follow(real, states[name])
                return results
            if rule.moves and rule.elementwise and not self.plan.written and self._shares(results, states):
                return results
            self.replay = self._new_replay()
        return self.replay.run(results, outcome.returns, states, self.exact)

    def _shares(self, results: Results, states: States) -> bool:
        """Let a copy or a cast have its input's shadow."""
        ((name, real),) = results.items()
        work = partial(memory.share, real, states[name], self.call["self"], self.states[0])
        return work(False) if real.is_cpu else self.provenance.room.fit(work, real.nbytes)

    def _add_node(
        self,
        output: Output,
        results: Results,
        state: StorageState,
        layout: Layout,
        shadows: Results,
        returned: Any,
    ) -> int:
        provenance, builder, replay = self.provenance, self.provenance.builder, self.replay
        name, role, behind = output.name, output.role, self._returned
        real, forced = results[name], replay is not None and replay.forced
        taint = self.taint | Taint.FORCED.value if forced else self.taint
        arguments, read = self.plan.arguments, behind.read if behind else None
        key = provenance.wrote(
            real, state, self.site, role, self.inputs, arguments, name, taint, read, layout
        )
        if role is Role.DRAW:
            self.inputs = (*self.inputs, key)
        if self.following and name == next(iter(results)):
            self.following.written(real, state)
        state.opaque = (
            name[0] == "_" and output.is_inexact and not provenance.own_only and name not in shadows
        )
        state.partly_written = self.patching or (state.partly_written and not memory.covers(real, state))
        if replay is not None:
            for flag in replay.flags:
                provenance.late_checks.flag(flag, self.site, key)
        if forced:
            builder.note(key, "forced", True)
        if behind and behind.shadows:
            builder.note(key, "restored", True)
        if output.has_notes:
            notes.values(builder, key, output, self.call, self.rule, real, returned)
        if output.is_chosen and name in shadows:
            judged = not (output.is_inexact or self.is_lost or forced)
            self._chose_wrongly |= notes.choices(
                builder, key, self.call, self.rule, results, name, shadows[name], judged
            )
        if output.is_ranked and not provenance.own_only:
            notes.ties(builder, key, replay.wide if replay else self.call, shadows.get(name, real))
        return key

    def _steer_results(self, results: Results, states: States) -> None:
        """After the kernel's own choices have been checked."""
        for name, real in results.items():
            state = states[name]
            if is_inexact(real):
                if state.guarded:  # NumPy may look at this memory again
                    steering.overwrite(self.provenance, state)
            elif not state.exact and steering.is_choice(self.call):
                steering.overwrite(self.provenance, state)

    # ---- In place of `finish`

    def resync(self, returned: Any, reason: str | None) -> None:
        """Take the real results as their shadows: a random draw or, with a `reason`, an unchecked op."""
        provenance, call = self.provenance, self.call
        if reason:
            provenance.builder.unaudited(self.site, reason)
        for name, real in self.rule.results(call, returned).items():
            if _torch.has_memory(real):
                state = provenance.memory.state(real)
                memory.follow(real, state)
                state.partly_written = state.partly_written and not memory.covers(real, state)
                role, arguments = Role.ADOPTED if reason else Role.DRAW, scalar_arguments(call)
                key = provenance.wrote(real, state, self.site, role, self.inputs, arguments, name, self.taint)
                if role is Role.DRAW:
                    notes.draw(provenance.builder, key, real)
                is_mask = call.op.base.startswith("bernoulli")  # which every format holds exactly
                if role is Role.DRAW and not self.inputs and real.is_floating_point() and not is_mask:
                    provenance.drew(real, state, self.site)

    def drop(self, reason: str) -> None:
        """Free the copies that were prepared. All that is left to do is to `resync`."""
        self.own = self.replay = self.following = self.asked = None
        self.failure = reason


def _await_copy(call: Call, results: Results) -> None:
    """A non-blocking copy to the host returns before its values arrive."""
    for source in call.tensors():
        if source.is_cuda and any(real.is_cpu for real in results.values()):
            torch.cuda.current_stream(source.device).synchronize()

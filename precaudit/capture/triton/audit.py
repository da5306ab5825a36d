"""Auditing one launch: which memory it reads and writes, its shadows, and its nodes.

A kernel has no schema. It wrote whatever it or its twin changed, and memory that holds no values yet gets a
filler in the twin, so that every write there is a change.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from precaudit.capture.measure.ledger import why_unchecked
from precaudit.capture.shadow import memory, steering
from precaudit.capture.triton.launch import Launch, view_like
from precaudit.capture.triton.own_error import OwnErrors, Result
from precaudit.capture.triton.twin import Twin
from precaudit.errors import Unsupported
from precaudit.numerics.formats import dtype_name
from precaudit.records.graph import CUT_OFF, Argument, Node, Role
from precaudit.records.ops import NO_FP64, Phase, Site

if TYPE_CHECKING:
    from precaudit.capture.dispatch.mode import Tracer

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NOTHING = 0x7FF8_0000_0BAD_F00D
"""The bits of a NaN that no arithmetic makes. It spoils any result that depends on it."""

_NOT_WRITTEN = "in fp64 it does not write {}, so its code depends on the dtype"
_READS_BLANKS = (
    "its results depend on what a torch.empty tensor held, which no traced op wrote; if the kernel adds to "
    "that tensor, make it with torch.zeros"
)
_HOOKED = "it differs from its twin, for which its pre-run hooks are not called"
_REMEDY = "{}. To have it checked, name its reference: {}"


class LaunchAudit:
    """`prepare` comes before the real launch and `finish` after it. Lists have an item for each storage."""

    def __init__(self, tracer: "Tracer", launch: Launch, site: Site) -> None:
        self.tracer, self.launch, self.site = tracer, launch, site
        self.provenance, self.builder = tracer.provenance, tracer.builder
        self.flats = [storage.flat for storage in launch.storages]
        self.states = [self.provenance.touch(flat) for flat in self.flats]
        self.blank = [state.blank for state in self.states]
        self.failure: str | None = None
        self.inputs: dict[int, None] = {}
        self.taint = 0
        self.before: list[Tensor] = []
        """Copies of the real values."""
        self.given: list[Tensor] = []
        """The same with the filler: what the twin starts from."""
        self.exact: list[Tensor] = []
        """What the twin makes of those."""
        self.shadows: list[Tensor] = []
        """What it makes of the shadows."""
        self.changed: list[Tensor] = []

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.failure = self.failure or why_unchecked(error)

    # ---- Before the real launch

    def prepare(self, tuned: bool) -> None:
        """If the kernel was just `tuned`, the trials have written its results already."""
        unread: set[int] = set()
        with self._attempt():
            self._run_on_real_values()
            unread = {i for i in range(len(self.flats)) if self._is_only_overwritten(i, tuned)}
        self._read(unread)
        self.arguments = self._arguments()
        self.returned = self.tracer.host_reads.behind(self.site, self.arguments)
        if self.failure is None:
            with self._attempt():
                self._run_on_shadows()
        if self.site.phase is Phase.BACKWARD:
            self.builder.step.backward = True
        elif self.builder.step.backward and self.failure is None:
            written = [flat for flat, changed in zip(self.flats, self.changed, strict=True) if changed.any()]
            self.site = self.tracer.as_update(written, self.site)
        if self.tracer.devices.used:  # now, or what the kernel writes would seem to have been there before it
            self.provenance.late_checks.look()

    def _run_on_real_values(self) -> None:
        if self.tracer.devices.lack_fp64(self.flats):
            raise Unsupported(NO_FP64)
        self.before = [flat.clone() for flat in self.flats]
        self.given = [_filler(x) if blank else x for x, blank in zip(self.before, self.blank, strict=True)]
        self.twin = Twin(self.launch)
        self.exact = self.shadows = self.twin(self.given)
        self.changed = list(map(_differs, self.given, self.exact))

    def _is_only_overwritten(self, i: int, tuned: bool) -> bool:
        """Whether an output that is not known to be blank is as good as that.

        Or a `torch.empty` from before the trace would be an input, and a trial's write a foreign one.
        """
        state, written = self.states[i], self.changed[i]
        is_new = state.node is None and bool(written.any())
        if state.blank or not (is_new or tuned):
            return False
        given = [*self.given[:i], _filler(self.before[i]), *self.given[i + 1 :]]
        again = self.twin(given)
        written = written | _differs(given[i], again[i])
        again[i] = torch.where(written, again[i], self.exact[i])
        if any(_differs(x, y).any() for x, y in zip(self.exact, again, strict=True)):
            return False
        self.changed[i] = written
        return state.node is not None or bool(written.all())

    def _read(self, unread: set[int]) -> None:
        for i, storage in enumerate(self.launch.storages):
            if not self.blank[i] and i not in unread:
                state = self.provenance.read(next(iter(storage.arguments.values())), self.site)
                self.taint |= state.taint
                if state.node is not None:
                    self.inputs[state.node] = None

    def _arguments(self) -> tuple[tuple[str, Argument], ...]:
        """Its integers are left out. Most are sizes, strides and blocks, which are no mathematics."""
        found: dict[str, Argument] = {name: x for name, x in self.launch.leaves.items() if type(x) is bool}
        found |= self.launch.floats
        if self.failure is None and (self.twin.facts.cut_off or self.twin.meant):
            return (*found.items(), CUT_OFF)
        return tuple(found.items())

    def _run_on_shadows(self) -> None:
        known = self.returned.shadows if self.returned else {}
        scalars = {name: known[x] for name, x in self.launch.floats.items() if x in known}
        if self.provenance.own_only or (not scalars and all(state.exact for state in self.states)):
            return
        starts = []
        for flat, state, given in zip(self.flats, self.states, self.given, strict=True):
            starts.append(given if state.exact or state.blank else memory.shadow(flat, state))
        self.shadows = self.twin(starts, scalars)
        for changed, start, shadow in zip(self.changed, starts, self.shadows, strict=True):
            changed |= _differs(start, shadow)

    # ---- After it

    def finish(self) -> None:
        if self.failure is None:
            with self._attempt():
                results = self._results()
                errors = OwnErrors(self.twin, self.given, results, self.tracer.exhaustive)
                has_blank_integers = any(
                    blank and not flat.is_floating_point()
                    for blank, flat in zip(self.blank, self.flats, strict=True)
                )
                if errors.unusual or has_blank_integers:
                    self._check_filler(results)
                if errors.unusual and self.launch.kernel.pre_run_hooks:
                    raise Unsupported(_HOOKED)
                errors.estimate()
                self._record(results, errors)
        if self.failure is not None:
            self._adopt(self.failure)
        if self.tracer.devices.used:
            self.provenance.late_checks.look()
        if self.builder.is_flush_due():
            self.builder.flush()

    def _results(self) -> list[Result]:
        results = []
        for i, storage in enumerate(self.launch.storages):
            really = _differs(self.before[i], storage.flat)
            name = next(iter(storage.arguments))
            if really.any() and not self.changed[i].any():
                # A filler that is added to stays the filler.
                raise Unsupported(_READS_BLANKS if self._is_filled_in(i) else _NOT_WRITTEN.format(name))
            self.changed[i] |= really
            left, found = self.changed[i].clone(), []
            for argument, tensor in storage.arguments.items():
                if view_like(tensor, left).any():
                    view_like(tensor, left).fill_(False)
                    found.append((argument, tensor))
            if left.any():  # it writes beyond the views that it is given
                found = [(name, storage.flat)]
            for argument, tensor in found:
                written, exact = view_like(tensor, self.changed[i]), view_like(tensor, self.exact[i])
                has_gaps = self.states[i].partly_written and not written.all()
                results.append(Result(argument, i, tensor, exact, written, has_gaps))
        return results

    def _is_filled_in(self, i: int) -> bool:
        """Whether the twin does write a storage if the blank ones hold what they really did."""
        return any(self.blank) and bool(_differs(self.before[i], self.twin(self.before)[i]).any())

    def _check_filler(self, results: list[Result]) -> None:
        """The kernel is not to blame for a difference that the filler has made."""
        if any(self.blank):
            again = self.twin(self.before)
            if any(result.is_moved_by(view_like(result.real, again[result.storage])) for result in results):
                raise Unsupported(_READS_BLANKS)

    def _record(self, results: list[Result], errors: OwnErrors) -> None:
        provenance = self.provenance
        inputs = (*self.inputs, *self._draws())
        for i in dict.fromkeys(result.storage for result in results):
            if not provenance.own_only:
                self._give_shadow(i)
            self.states[i].partly_written &= not self.changed[i].all()
        reads_floats = any(flat.is_floating_point() for flat in self.flats)
        for result in results:
            real, state = result.real, self.states[result.storage]
            role = Role.DECISION if reads_floats and not real.is_floating_point() else Role.COMPUTE
            output = result.name if len(results) > 1 else "out"
            read = self.returned.read if self.returned else None
            key = provenance.wrote(
                real, state, self.site, role, inputs, self.arguments, output, self.taint, read
            )
            if self.returned and self.returned.shadows:
                self.builder.note(key, "restored", True)
            state.levels = None
            shadow = provenance.shadow(real, state)
            if real.is_floating_point():
                ledger = self.builder.ledger
                ledger.add_sample(errors.sample(result, self.site, key, output, shadow, ledger.scanner))
                state.whole = errors.total(result, shadow)
                continue
            self.builder.fill_later(key, "wrong_choices", int, errors.wrong_choices(result))
            if shadow is not None and role is Role.DECISION:
                self.builder.fill_later(key, "flips", int, (real != shadow).sum())
        for result in results if provenance.steers(self.site) else ():
            if not result.real.is_floating_point():  # after the kernel's own choices have been checked
                steering.overwrite(provenance, self.states[result.storage])

    def _give_shadow(self, i: int) -> None:
        flat, state, shadow = self.flats[i], self.states[i], self.shadows[i]
        if self.blank[i]:  # as in any tensor that is filled in parts, the rest is whatever was in memory
            shadow = torch.where(self.changed[i], shadow, flat.to(shadow.dtype))
        if _differs(flat, shadow).any():
            memory.store(flat, state, shadow)
        else:
            memory.restart(state)

    def _draws(self) -> tuple[int, ...]:
        """The node of its random numbers. Triton makes those from a seed, which is one of the integers."""
        if not self.twin.facts.draws:
            return ()
        integers = [x for x in self.launch.leaves.values() if type(x) is int]
        for before, blank in zip(self.before, self.blank, strict=True):
            if len(before) == 1 and not before.is_floating_point() and not blank:
                integers.append(int(before))
        digest = zlib.crc32(repr(integers).encode())
        node = Node(self.site, Role.DRAW, (), (), "out", dtype_name(torch.int32), (), digest=digest)
        return (self.builder.add_node(node),)

    def _adopt(self, reason: str) -> None:
        """List the launch as unchecked. The shadows of what it wrote restart from the real values."""
        if reason != NO_FP64:
            reason = _REMEDY.format(reason, self.launch.line_to_write())
        self.builder.unaudited(self.site, reason)
        for i, (flat, state) in enumerate(zip(self.flats, self.states, strict=True)):
            if state.blank or not self.before or _differs(self.before[i], flat).any():
                memory.restart(state)
                tensor = next(iter(self.launch.storages[i].arguments.values()))
                inputs = tuple(self.inputs)
                self.provenance.wrote(tensor, state, self.site, Role.ADOPTED, inputs, taint=self.taint)


def _filler(flat: Tensor) -> Tensor:
    """For integers, which have no NaN: other values than the real ones, so that either run sees a write."""
    if flat.is_floating_point():
        return torch.full((1,), _NOTHING, device=flat.device).view(torch.float64).expand(len(flat))
    return (_bits(flat) ^ 1).view(flat.dtype)


def _differs(x: Tensor, y: Tensor) -> Tensor:
    """Where the bits are others, which holds for no NaN against itself. `y` may be the wider."""
    return _bits(x.to(y.dtype)) != _bits(y)


def _bits(values: Tensor) -> Tensor:
    return values.view(_WORDS[values.element_size()])

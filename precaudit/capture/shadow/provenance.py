"""Where each storage's values came from: a traced op, the time before the trace, or a foreign write."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from precaudit.capture.record.builder import TraceBuilder
from precaudit.capture.scan.batches import Pending
from precaudit.capture.scan.summaries import Summaries
from precaudit.capture.scan.whole import Whole
from precaudit.capture.shadow import memory, probes
from precaudit.capture.shadow.late_checks import OVERWRITTEN, LateChecks
from precaudit.capture.shadow.memory import ShadowMemory
from precaudit.capture.shadow.packed import PackedTensors
from precaudit.capture.shadow.room import Room
from precaudit.capture.shadow.storage import Layout, StorageState, whole_storage
from precaudit.errors import Unsupported
from precaudit.numerics.formats import FP32, dtype_name
from precaudit.records.graph import Argument, Node, Role, Taint
from precaudit.records.ops import Phase, Site
from precaudit.records.plain import altered
from precaudit.records.values import Kind, Value
from precaudit.rules import sparse
from precaudit.rules.call import is_inexact

_LARGEST_SOURCE = 1 << 27
"""Of a storage with more bytes than this, only the part that is read first is summarised."""

REINTERPRETED = "it uses a tensor's bits as another dtype, so the shadow restarts from the real values"
OPAQUE = "it reads a fused kernel's internal result, such as its workspace, which has no shadow"


class Provenance:
    def __init__(self, builder: TraceBuilder, own_only: bool, steered: bool = False) -> None:
        self.builder, self.own_only, self.steered = builder, own_only, steered
        self.memory, self.summaries = ShadowMemory(), Summaries(builder.twins, builder.staging)
        self.room = Room(self.memory)
        self.late_checks = LateChecks(builder, self.memory)
        self._replayed: Site | None = None
        """Where a CUDA graph last ran. It may have written any tensor on a device, seen so far or not."""
        self.settle: Callable[[Tensor, StorageState], None] = lambda tensor, state: None
        """Finishes the collectives that were writing to a tensor."""
        self.read_behind: Callable[[Site], int | None] = lambda site: None
        """The host read that may have reached the running line."""
        self.restore: Callable[[Tensor, Tensor, Site], None] = lambda whole, read, site: None
        """May start the shadow of a storage from before the trace with its unrounded values."""
        self.labels: dict[StorageState, str] = {}
        """What to call a storage from before the trace, should it be read. These are an optimizer's."""
        self.packed = PackedTensors()
        self.unquantised = False
        """The shadows skip the rounding of whatever is quantised inside the trace."""

    def steers(self, site: Site) -> bool:
        """The reference of a kernel is not steered, since the kernel that it is held against cannot be."""
        return self.steered and not site.replayed

    def read(self, tensor: Tensor, site: Site) -> StorageState:
        """The state of a tensor that is about to be read, with a node, and a shadow that can be trusted."""
        state = self.memory.state(tensor)
        if state.pending:
            self.settle(tensor, state)
        if state.lost is not None:
            self._adopt(tensor, state, state.lost)
        elif state.node is None and not state.blank:
            if self._replayed is None or state.on_cpu:
                self._introduce(tensor, state, site)
            else:
                self._adopt(tensor, state, self._replayed)
        elif self.own_only or not tensor.nbytes or state.pending:
            pass
        elif (
            state.blank
            or probes.was_overwritten(state)
            or (not state.on_cpu and self.late_checks.was_overwritten(state, site))
        ):
            memory.restart(state)
            self._resync(tensor, state, site, OVERWRITTEN)
        elif not state.exact and tensor.dtype is not state.dtype and memory.is_reinterpreted(tensor, state):
            self._resync(tensor, state, site, REINTERPRETED)
        elif state.opaque and site.phase is Phase.FORWARD:
            self._resync(tensor, state, site, OPAQUE)
        return state

    def touch(self, tensor: Tensor) -> StorageState:
        """The state of a tensor whose values are not read."""
        state = self.memory.state(tensor)
        if state.pending:
            self.settle(tensor, state)
        return state

    def wrote(
        self,
        tensor: Tensor,
        state: StorageState,
        site: Site,
        role: Role,
        inputs: tuple[int, ...],
        arguments: tuple[tuple[str, Argument], ...] = (),
        output: str = "out",
        taint: int = 0,
        returned: int | None = None,
        layout: Layout | None = None,
    ) -> int:
        """Add the node of a result. Where only part of a storage was written, the rest is an input too.

        `taint` is that of the inputs, and `returned` the host read that may have come back to the op.
        """
        if state.node is not None and not memory.covers(tensor, state, layout):
            inputs = inputs if state.node in inputs else (*inputs, state.node)
            taint |= state.taint | (0 if state.lost is None else Taint.UNAUDITED.value)
        if role is Role.ADOPTED:
            taint |= Taint.UNAUDITED.value
        if returned is not None and not self.steers(site):
            taint |= Taint.HOST.value
        dtype, shape = dtype_name(tensor.dtype), layout.shape if layout else tuple(tensor.shape)
        node = Node(site, role, inputs, arguments, output, dtype, shape, taint=taint, returned=returned)
        state.node = key = self.builder.add_node(node)
        state.taint, state.whole, state.lost = taint, None, None
        state.blank = state.opaque = False
        if not self.own_only:
            probes.remember(state)
            if not state.on_cpu:
                self.late_checks.written(state)
        return key

    def give_up(self, site: Site, reason: str, *, replayed: bool = False) -> None:
        """Free all the shadows on devices. After a graph was `replayed`, no value there is known either."""
        self.builder.unaudited(site, reason)
        if not replayed:
            self.room.stash.give_up()
        if self.own_only:
            return
        if replayed:
            self._replayed = site
        for state in self.memory.states():
            if not state.on_cpu:
                if replayed or not state.exact or state.levels is not None:
                    state.lost, state.guard = site, None
                if replayed:
                    state.look = None
                state.whole = state.levels = None
                memory.restart(state)

    def make_room(self, site: Site, work: Callable[[], object]) -> bool:
        """Do work that moves shadows to the host. If that is full too, give them up and return False."""
        try:
            work()
        except Unsupported as error:
            self.give_up(site, str(error))
            return False
        return True

    def _adopt(self, tensor: Tensor, state: StorageState, site: Site) -> None:
        inputs = () if state.node is None else (state.node,)
        self.wrote(tensor, state, site, Role.ADOPTED, inputs, taint=state.taint)

    def shadow(self, tensor: Tensor, state: StorageState) -> Tensor | None:
        """The shadow to summarise: the tensor itself if they are equal, None if there is none."""
        return None if self.own_only else tensor if state.exact else memory.shadow(tensor, state)

    def resident(self, tensor: Tensor, state: StorageState) -> Tensor | None:
        """The same where it is, which may be on the host."""
        return None if self.own_only else tensor if state.exact else memory.resident(tensor, state)

    def error_of(self, tensor: Tensor, state: StorageState) -> Whole:
        """A scan that covers the tensor: the last one of its storage, or else a new one."""
        if _is_scanned(state):
            return state.whole
        return self.builder.ledger.scanner.scan(tensor, memory.resident(tensor, state))

    def verify(self, tensor: Tensor, state: StorageState, site: Site) -> bool:
        """Scan an input on the host again. False if it was overwritten where the probes do not look."""
        is_known = state.exact or _is_scanned(state)
        has_shadow = state.buffer is not None and is_inexact(tensor) and tensor.nbytes
        if not (is_known and state.on_cpu and has_shadow):
            return True
        before = 0.0 if state.exact else state.whole.worst
        now = self.builder.ledger.scanner.scan(tensor, memory.resident(tensor, state)).worst
        # Under `set_flush_denormal`, a subnormal may have become a zero in the shadow.
        if not now > before + FP32.min_normal:
            return True
        memory.restart(state)
        self._resync(tensor, state, site, OVERWRITTEN)
        return False

    def _resync(self, tensor: Tensor, state: StorageState, site: Site, reason: str) -> None:
        if not (state.blank and self.builder.rehearsing):
            self.builder.unaudited(site, reason)
        self._adopt(tensor, state, site)

    def drew(self, tensor: Tensor, state: StorageState, site: Site) -> None:
        """Random floats are an input like any other: the other run may have the same ones with more bits."""
        if self._summarises(tensor) and not site.replayed:
            self.restore(tensor, tensor, site)
            key = state.node
            value = self.summaries.summarise(tensor, self.resident(tensor, state), identity=True)
            self.builder.add_observation(Kind.DRAW, "", site, value, node=key)

    def _summarises(self, tensor: Tensor) -> bool:
        if self.own_only or self.builder.full or not tensor.numel():
            return False
        return not self.memory.devices.lack_fp64([tensor])

    def _introduce(self, tensor: Tensor, state: StorageState, site: Site) -> None:
        if tensor.dtype is torch.uint8 and site.op == "aten._local_scalar_dense":
            return  # `torch.asarray` looks at a byte of a loaded buffer, whose real dtype is yet to be seen
        whole = tensor
        if (
            not memory.covers(tensor, state)
            and state.nbytes <= _LARGEST_SOURCE
            and not sparse.is_part(tensor)
        ):
            whole = whole_storage(state, tensor.dtype)
        site = altered(site, op="source")
        label = self.labels.get(state, "out")
        key = self.wrote(whole, state, site, Role.SOURCE, (), output=label, returned=self.read_behind(site))
        if self._summarises(whole):
            if state.exact:  # or it has a shadow already, from the Python numbers that it was made of
                self.restore(whole, tensor, site)
            value = self.summaries.summarise(whole, self.resident(whole, state), identity=True, bag=True)
            stored = None
            if not whole.is_contiguous() and memory.covers(whole, state):
                stored = self.summaries.fingerprint(whole_storage(state, tensor.dtype))
            self.builder.add_observation(Kind.SOURCE, "", site, partial(_source, value, stored), node=key)


def _source(value: Pending, stored: Pending | None) -> Value:
    return value() if stored is None else altered(value(), stored=stored().digest)


def _is_scanned(state: StorageState) -> bool:
    """Whether its last scan covers all of the storage."""
    return state.whole is not None and state.whole.nbytes == state.nbytes

"""Where each storage's values came from: a traced op, the time before the trace, or a foreign write."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import Tensor

from precaudit.capture import memory
from precaudit.capture.ledger import Ledger
from precaudit.capture.memory import Entry, ShadowMemory
from precaudit.capture.summaries import Summaries
from precaudit.numerics.formats import dtype_name
from precaudit.records.graph import Argument, Node, Role
from precaudit.records.ops import Phase, Site
from precaudit.records.values import Kind, Observation

_LARGEST_SOURCE = 1 << 27
"""Of a storage with more bytes than this, only the part that is read first is summarised."""

OVERWRITTEN = (
    "it reads memory that was written behind PyTorch's dispatcher (by NumPy, Triton or an extension), "
    "so the shadow restarts from the real values"
)
REINTERPRETED = "it uses a tensor's bits as another dtype, so the shadow restarts from the real values"
OPAQUE = "it reads a fused kernel's internal result, such as a log-sum-exp, which has no shadow"


class Provenance:
    def __init__(self, ledger: Ledger, own_only: bool) -> None:
        self.ledger, self.own_only = ledger, own_only
        self.memory, self.summaries = ShadowMemory(), Summaries(ledger.shortcuts)
        self.settle: Callable[[Tensor, Entry], None] = lambda tensor, entry: None
        """Finishes the collectives that were writing to a tensor."""

    def read(self, tensor: Tensor, site: Site) -> Entry:
        """The entry of a tensor that is about to be read, with a node, and a shadow that can be trusted."""
        entry = self.touch(tensor)
        if entry.node is None and not entry.blank:
            self._introduce(tensor, entry, site)
        elif self.own_only or not tensor.numel() or entry.pending:
            pass
        elif entry.blank or memory.was_overwritten(entry):
            memory.restart(entry)
            self._adopt(tensor, entry, site, OVERWRITTEN)
        elif not entry.exact and tensor.dtype is not entry.dtype and memory.is_reinterpreted(tensor, entry):
            self._adopt(tensor, entry, site, REINTERPRETED)
        elif entry.opaque and site.phase is Phase.FORWARD:
            self._adopt(tensor, entry, site, OPAQUE)
        return entry

    def touch(self, tensor: Tensor) -> Entry:
        """The entry of a tensor whose values are not read."""
        entry = self.memory.entry(tensor)
        if entry.pending:
            self.settle(tensor, entry)
        return entry

    def wrote(
        self,
        tensor: Tensor,
        entry: Entry,
        site: Site,
        role: Role,
        inputs: tuple[int, ...],
        arguments: tuple[tuple[str, Argument], ...] = (),
        output: str = "out",
        **more: Any,
    ) -> int:
        """Add the node of a result. Where only part of a storage was written, the rest is an input too."""
        if entry.node is not None and entry.node not in inputs and not memory.covers(tensor, entry):
            inputs = (*inputs, entry.node)
        node = Node(
            site, role, inputs, arguments, output, dtype_name(tensor.dtype), tuple(tensor.shape), **more
        )
        entry.node = key = self.ledger.add_node(node)
        entry.blank = entry.opaque = False
        if not self.own_only:
            memory.remember(entry)
        return key

    def shadow(self, tensor: Tensor, entry: Entry) -> Tensor | None:
        """The shadow to summarise: the tensor itself if they are equal, None if there is none."""
        return None if self.own_only else tensor if entry.exact else memory.shadow(tensor, entry)

    def _adopt(self, tensor: Tensor, entry: Entry, site: Site, reason: str) -> None:
        self.ledger.unaudited(site, reason)
        self.wrote(tensor, entry, site, Role.ADOPTED, () if entry.node is None else (entry.node,))

    def _introduce(self, tensor: Tensor, entry: Entry, site: Site) -> None:
        whole = tensor
        if not memory.covers(tensor, entry) and entry.nbytes <= _LARGEST_SOURCE:
            whole = memory.whole_storage(entry, tensor.dtype)
        site = replace(site, op="source")
        key = self.wrote(whole, entry, site, Role.SOURCE, ())
        if not self.own_only and not self.ledger.full and whole.numel():
            value = self.summaries.summarise(whole, whole, identity=True, bag=True)
            self.ledger.add_observation(lambda: Observation(Kind.SOURCE, "", site, value(), key))

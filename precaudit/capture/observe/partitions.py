"""Observing the parameters and gradients that DeepSpeed's ZeRO keeps in flat partitions.

Each rank sketches its piece among zeros, so the ranks' sketches add up to the whole's, as a DTensor's do.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor

from precaudit.capture.observe import frameworks
from precaudit.capture.observe.frameworks import Master, Piece
from precaudit.capture.shadow import memory
from precaudit.capture.shadow.provenance import Provenance
from precaudit.records.graph import Role
from precaudit.records.ops import GRADIENTS_UNSEEN, Phase, Site
from precaudit.records.values import Kind

State = Iterable[tuple[str, str, Tensor, bool]]
"""Each tensor's name, its module's, the tensor, and whether it is trained."""


class Partitions:
    def __init__(self, provenance: Provenance) -> None:
        self.provenance, self.builder = provenance, provenance.builder
        self.restore: Callable[[str, Tensor, int, Site], None] = lambda name, values, start, site: None
        """May start a piece's shadow from the original of that name."""
        self._written: dict[str, int | None] = {}
        """The node that had written each piece when it was last observed."""
        self._flats: dict[int, bool] = {}
        """For each of the optimizer's tensors, whether its layout is understood."""
        self._received: int | None = None
        """The last step whose gradients were seen."""

    def start(self, name: str, parameter: Tensor, site: Site) -> None:
        """Observe a partitioned parameter before the first op."""
        if parameter.numel():  # a small one is also kept whole
            self._begin(parameter, name, site)
        piece = frameworks.own_piece(parameter)
        if piece is None or not frameworks.spans_all_ranks(parameter):
            self.builder.unaudited(site, "its parameters are on a disk, or split over only some of the ranks")
            return
        if piece.values.numel():
            self.restore(name, piece.values, piece.start, site)
        self._written[name] = self._begin(piece.values, name, site)
        if not self.provenance.own_only:
            self._observe(Kind.START, name, piece, site, identity=True)

    def receive(self, flats: list[Tensor], state: State, site: Site) -> None:
        """Observe the gradients as DeepSpeed's optimizer receives them, in its own flat tensors."""
        trained = [(name, owner, tensor) for name, owner, tensor, _ in state if tensor.requires_grad]
        if not all(
            frameworks.has_gradient_elsewhere(p) and frameworks.spans_all_ranks(p) for *_, p in trained
        ):
            self._give_up(flats, site)
            return
        found = ((name, owner, frameworks.master_of(parameter, flats)) for name, owner, parameter in trained)
        masters = [(name, owner, master) for name, owner, master in found if master is not None]
        for flat in flats:
            if id(flat) not in self._flats:
                its = [master for *_, master in masters if master.flat is flat]
                self._flats[id(flat)] = self._begin_master(flat, its, site)
            if not self._flats[id(flat)] or flat.grad is None:
                self._give_up(flats, site)
                return
        for name, owner, master in masters:
            assert master.flat.grad is not None
            gradient = master.piece._replace(values=master.within(master.flat.grad))
            here = replace(site, op="gradient", module=owner, phase=Phase.BACKWARD)
            self._observe(Kind.GRADIENT, name, gradient, here)
            self.builder.step.gradients.add(name)
        self._received = len(self.builder.steps)

    def end_step(self, state: State, site: Site) -> None:
        for name, owner, parameter, _ in state:
            if not frameworks.has_gradient_elsewhere(parameter):
                continue
            if self.builder.step.backward and self._received != site.step:
                self._note_unseen(site)
            piece = frameworks.own_piece(parameter) if name in self._written else None
            here = replace(site, op="parameter", module=owner, phase=Phase.OPTIMIZER)
            if (
                piece is not None
                and (node := self.provenance.touch(piece.values).node) != self._written[name]
            ):
                self._written[name] = node
                self._observe(Kind.PARAMETER, name, piece, here)

    def _give_up(self, flats: list[Tensor], site: Site) -> None:
        """Master weights that cannot be traced to the model's would pass for state that one run alone has."""
        self._note_unseen(site)
        for flat in flats:
            if (state := self.provenance.touch(flat)).node is None:
                here = replace(site, op="master weights")
                self.builder.unaudited(here, "DeepSpeed's copies of the weights could not be matched to them")
                self.provenance.wrote(flat, state, here, Role.ADOPTED, ())

    def _note_unseen(self, site: Site) -> None:
        nowhere = Site("gradient", "", "", 0, Phase.BACKWARD, site.step, site.rank)
        self.builder.unaudited(nowhere, GRADIENTS_UNSEEN)

    def _begin(self, tensor: Tensor, name: str, site: Site) -> int | None:
        state = self.provenance.touch(tensor)
        if state.node is None:
            self.provenance.wrote(tensor, state, site, Role.STATE, (), output=name)
        return state.node

    def _begin_master(self, flat: Tensor, masters: list[Master], site: Site) -> bool:
        """Whether it holds the model's values where DeepSpeed says so. Its layout is no public interface."""
        pairs = [(master.within(flat), master.piece.values) for master in masters]
        if not pairs or not all(torch.equal(copy.to(values), values) for copy, values in pairs):
            return False
        # A copy is the same state as the model's. One with more digits, as from a checkpoint, is an input.
        state = self.provenance.touch(flat)
        if state.node is None and all(torch.equal(copy, values.to(copy)) for copy, values in pairs):
            for copy, values in pairs:
                source = self.provenance.touch(values)
                if not source.exact:  # it was started from its unrounded original
                    memory.store(copy, state, memory.shadow(values, source).to(copy.device))
            self._begin(flat, "master weights", replace(site, op="start"))
        return True

    def _observe(self, kind: Kind, name: str, piece: Piece, site: Site, *, identity: bool = False) -> None:
        state = self.provenance.read(piece.values, site)
        shadow, node, taint = self.provenance.shadow(piece.values, state), state.node, state.taint
        real = _among_zeros(piece, piece.values)
        if shadow is not None:
            shadow = real if shadow is piece.values else _among_zeros(piece, shadow)
        shard = piece.shape, (0,) * len(piece.shape)
        value = self.provenance.summaries.summarise(real, shadow, identity=identity, shard=shard)
        self.builder.add_observation(kind, name, site, value, node=node, taint=taint)


def _among_zeros(piece: Piece, values: Tensor) -> Tensor:
    whole = values.new_zeros(piece.shape)
    whole.view(-1)[piece.start : piece.start + len(values)] = values
    return whole

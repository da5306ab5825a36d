"""Everything that one traced block leaves behind."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from precaudit.numerics.formats import get_format
from precaudit.records.graph import Node, Transfer
from precaudit.records.ops import OpRecord, Site, Unaudited
from precaudit.records.plain import Record, plain
from precaudit.records.reproducer.kept import Kept
from precaudit.records.rounded import Rounded
from precaudit.records.values import Observation

WITH_SITES = ("ops", "unaudited", "observations", "replicas_differ", "rounded", "kept")
"""The fields of a trace whose items have a site."""


@dataclass(frozen=True, slots=True)
class Step(Record):
    """One step: up to and including the optimizers' updates, and whatever follows before the next forward."""

    ops: int
    own_rel: float
    """The largest finite own error of an op in this step."""
    total_rel: float | None
    """The median total error of its ops."""
    backward: bool = False
    updated: bool = False
    """An optimizer stepped, or the parameters were updated in place after a backward pass."""
    loss_scale: float | None = None
    """A `GradScaler`'s scale, if one was in use."""
    skipped: bool = False
    """The `GradScaler` found non-finite gradients and skipped the update."""
    summarised: bool = False
    """The trace was full; of this step it holds only the ops that were the worst yet at their place."""
    evaluating: tuple[str, ...] = ()
    """The modules that were called in eval mode."""
    frozen: tuple[str, ...] = ()
    """The parameters that required no gradient."""
    views: int = 0
    """A checksum of the distinct slices and transpositions outside backward, which have no nodes."""
    traced: bool = True
    """False outside the windows of a long run."""
    switched: tuple[str, ...] = ()
    """Those of the `evaluating` modules that were called in train mode too."""


UNTRACED = Step(0, 0.0, None, traced=False)


@dataclass(frozen=True, slots=True)
class Peak(Record):
    """The largest finite value that the op at one place gave in a window."""

    site: Site
    dtype: str
    largest: float

    @property
    def headroom(self) -> float:
        """In bits: how many times it can double before it overflows."""
        return math.log2(get_format(self.dtype).max) - math.log2(self.largest) if self.largest else math.inf


@dataclass(frozen=True, slots=True)
class Window(Record):
    """The steps from `start` up to `stop`, which were traced together."""

    start: int
    stop: int
    error: float | None = None
    """The relative error of the model's outputs or, without any, the largest of a result."""
    lost_updates: float | None = None
    """The share of the parameters' updates, by squared size, that rounding swallowed."""
    peaks: tuple[Peak, ...] = ()
    """The places that are nearest to overflow, the nearest first."""
    narrow_weights: bool = False
    """Some parameters are updated in a format narrower than fp32."""


@dataclass(frozen=True, eq=False)
class TraceRecord(Record):
    ops: list[OpRecord] = field(default_factory=list)
    unaudited: list[Unaudited] = field(default_factory=list)
    nodes: dict[int, Node] = field(default_factory=dict)
    """Keys grow in the order of execution. A summarised trace lacks some of the nodes that others name."""
    observations: list[Observation] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    emulated: tuple[str, ...] = ()
    """The precision modes that were emulated on the CPU during the trace."""
    exhaustive: bool = False
    own_only: bool = False
    steered: bool = False
    """The shadow made every choice, so the real values are not those of the program without a trace."""
    rank: int = 0
    world_size: int = 1
    replicas_differ: list[Observation] = field(default_factory=list)
    """This rank's gradients and parameters that should equal the other ranks' and do not."""
    error: str | None = None
    """The exception that ended the block early."""
    rounded: list[Rounded] = field(default_factory=list)
    """The quantised tensors, and those whose shadows start from a reference."""
    transfers: list[Transfer] = field(default_factory=list)
    kept: list[Kept] = field(default_factory=list)
    """The few ops whose real inputs it holds, for reproducers."""
    windows: list[Window] = field(default_factory=list)
    """Empty unless the trace was given a schedule, or is a guard's. Its `steps` then have gaps."""
    incident: str | None = None
    """If a guard replayed this step: what was not finite in the run, "the loss" or "a gradient"."""
    models: tuple[str, ...] = ()
    """The prefixes of the models' names, in the order of their first calls. The first is empty."""

    def with_sites(self, change: Callable[[Site], Site]) -> "TraceRecord":
        """The same trace, with the site of every record changed."""

        def changed(item: Any) -> Any:
            return replace(item, site=change(item.site))

        lists: Any = {name: list(map(changed, getattr(self, name))) for name in WITH_SITES}
        return replace(self, nodes={key: changed(node) for key, node in self.nodes.items()}, **lists)

    def summary(self) -> dict[str, Any]:
        """As plain data, without the sketches, the graph and the kept inputs."""
        bulky = ("nodes", "observations", "replicas_differ", "transfers", "kept")
        traced = replace(self, steps=[step for step in self.steps if step.traced])
        return {f.name: plain(getattr(traced, f.name)) for f in fields(self) if f.name not in bulky}

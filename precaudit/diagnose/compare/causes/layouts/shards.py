"""Recognising an op that needs a whole tensor and gets a shard, and shards that end up in the wrong place."""

import math
from collections.abc import Iterable, Iterator

from precaudit.diagnose.compare import messages
from precaudit.diagnose.compare.causes.view import REDUCTIONS, View
from precaudit.diagnose.compare.locate.divergence import Divergence
from precaudit.diagnose.compare.locate.suspects import with_suspects
from precaudit.diagnose.compare.match.results import Result
from precaudit.diagnose.compare.match.runs import Ref
from precaudit.diagnose.compare.outcome import Outcome
from precaudit.records.graph import Role
from precaudit.records.ops import Phase
from precaudit.records.values import Kind

_ALONG_A_DIM = ("_softmax", "_log_softmax", "native_layer_norm", "_fused_rms_norm")


def statistics(fork: Divergence) -> Outcome | None:
    """The runs part at a norm or a softmax that covers fewer elements, and that no collective completes."""
    if not fork.divided or (
        isinstance(fork.first, Result) and fork.first.kind not in (Kind.OUTPUT, Kind.WATCHED)
    ):
        return None
    for view in View.both(fork):
        other = view.other
        theirs = {(name, extent) for _, name, extent in _extents(other, other.suspects)}
        for ref, name, extent in _extents(view, view.unconfirmed):
            whole = [extent * size for size in view.group_sizes if (name, extent * size) in theirs]
            if not whole or (name, extent) in theirs:
                continue
            if view.run.descendants([ref]).isdisjoint(view.suspects & view.run.joint_of.keys()):
                facts = {"run": view.run, "other": other.run, "shard": extent, "whole": whole[0]}
                return messages.SHARD_STATISTICS.at(view.origin([ref]), **facts)
    return None


def _extents(view: View, refs: Iterable[Ref]) -> Iterator[tuple[Ref, str, int]]:
    """The forward ops that normalise or reduce, and the number of elements behind each result."""
    for ref in refs:
        node, given, name = view.run.node(ref), view.run.inputs(ref), view.name(ref)
        if node.site.phase is not Phase.FORWARD or not given or math.prod(node.shape) < 2:
            continue
        if name in _ALONG_A_DIM and node.output == "out":
            dim = dict(node.arguments).get("dim")
            yield ref, name, node.shape[dim if isinstance(dim, int) else -1]
        elif name in REDUCTIONS:
            yield ref, name, math.prod(view.run.node(given[0]).shape) // math.prod(node.shape)


def misplaced(fork: Divergence) -> Outcome | None:
    if fork.first_diff is None or fork.first_diff.ordered or not fork.first_diff.misfit:
        return None
    view = View.both(fork)[0]
    nodes = {ref: view.run.node(ref) for ref in view.suspects}
    moves = [ref for ref, node in nodes.items() if node.role is Role.MOVE and "float" in node.dtype]
    origin = view.origin([view.last(moves or view.suspects)] if view.suspects else [])
    return messages.MISPLACED.at(origin and with_suspects(fork, origin), what=fork.first_diff.what)

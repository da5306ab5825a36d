"""Checking that gradients and parameters which should be equal on all ranks are.

Each rank puts its digests in the store and reads those of rank 0 and of its neighbour, so the cost does not
grow with the number of ranks.

It covers the first 32 steps and the last, of models in DDP, and of other models if all ranks started from
equal parameters and took an optimizer step.
"""

import hashlib
import json
from collections import Counter
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from precaudit.capture.distributed.channel import ranks_named
from precaudit.capture.distributed.waiting import poll
from precaudit.capture.observe.models import Models, walk
from precaudit.records.trace import TraceRecord
from precaudit.records.values import Kind, Observation

_PATIENCE = 5.0
"""Seconds to wait for ranks that no collective has shown to be tracing."""
_STEPS_CHECKED = 32
"""The first steps, beside the last; replicas that have parted stay apart."""

_rounds: Counter[str] = Counter()


class Unchecked(Exception):
    """Why the replicas could not be compared."""


def differing(
    trace: TraceRecord, models: Models, store: Any, epoch: int | None, timeout: float
) -> list[Observation]:
    """`epoch` numbers the trace among those that ran collectives; None if this one ran none."""
    wrappers = [
        (name, m)
        for prefix, root in models.roots
        for name, m in walk(root, prefix)
        if isinstance(m, DistributedDataParallel)
    ]
    if any(wrapper.process_group.size() != trace.world_size for _, wrapper in wrappers):
        raise Unchecked("DDP runs on a subgroup")
    # Gradients that no optimizer has received may be waiting, inside no_sync, for a later pass.
    synced = bool(wrappers) and all(wrapper.require_forward_param_sync for _, wrapper in wrappers)
    last = max((i for i, step in enumerate(trace.steps) if step.backward), default=0)
    steps = {
        i
        for i, step in enumerate(trace.steps)
        if (i < _STEPS_CHECKED or i == last) and (step.updated or synced)
    }
    own = {
        f"{seen.site.step} {seen.kind} {seen.name}": seen
        for seen in trace.observations
        if seen.kind in (Kind.GRADIENT, Kind.PARAMETER) and seen.site.step in steps and not seen.value.sharded
    }
    if not own and epoch is None:
        return []
    trained = {seen.name for seen in own.values()}
    start = [
        (s.name, s.value.digest) for s in trace.observations if s.kind is Kind.START and s.name in trained
    ]
    mine = {
        "start": hashlib.sha256(repr(start).encode()).hexdigest(),
        "digests": {k: s.value.digest for k, s in own.items()},
    }
    others = _exchange(trace, store, mine, epoch, timeout)
    if own and not wrappers and (trace.own_only or any(other["start"] != mine["start"] for other in others)):
        raise Unchecked(
            "the model is not wrapped in DDP, and the ranks were not seen to start from equal parameters"
        )
    found = [
        seen
        for key, seen in own.items()
        if any(o["digests"].get(key, seen.value.digest) != seen.value.digest for o in others)
    ]
    # Local gradients are by design where the parameters are averaged after the step.
    apart = {(seen.site.step, seen.name) for seen in found if seen.kind is Kind.PARAMETER}
    return [seen for seen in found if wrappers or (seen.site.step, seen.name) in apart]


def _exchange(
    trace: TraceRecord, store: Any, mine: dict[str, Any], epoch: int | None, timeout: float
) -> list[dict[str, Any]]:
    name = f"after/{epoch}" if epoch is not None else f"alone/{mine['start']}"
    if epoch is None:
        _rounds[name] += 1
        name, timeout = f"{name}/{_rounds[name]}", min(timeout, _PATIENCE)
    store = dist.PrefixStore(f"precaudit/replicas/{name}", store)
    store.set(str(trace.rank), json.dumps(mine))
    peers = sorted({0, (trace.rank + 1) % trace.world_size} - {trace.rank})
    if not poll(lambda: store.check([str(peer) for peer in peers]), timeout):
        raise Unchecked(f"{ranks_named(peers)} traced no step from the same parameters within {timeout:g} s")
    others = [json.loads(store.get(str(peer))) for peer in peers]
    store.add("read", 1)
    if trace.rank == 0:  # it may host the store
        poll(lambda: store.add("read", 0) >= trace.world_size, timeout)
    return others

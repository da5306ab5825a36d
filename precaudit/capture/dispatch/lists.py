"""Ops that change lists of tensors, as optimizers do. They have an audit for each position in the lists."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from precaudit import _torch
from precaudit.capture.dispatch.audit import Audit
from precaudit.capture.dispatch.plan import operands_of
from precaudit.capture.shadow.replay import Replay
from precaudit.capture.shadow.storage import StorageState
from precaudit.rules.call import Call

_OVERLAPPING = "it changes a tensor that is at several positions of its lists, so its own error is not known"


def skip_overlapping(call: Call, audits: Sequence[Audit]) -> None:
    """What one position has made of such a tensor before the next reads it is never seen."""
    storages = list(map(_torch.storage_id, call.tensors()))
    if len(set(storages)) == len(storages):
        return
    users, written = defaultdict(set), set()
    for audit in audits:
        if audit.failure:
            return
        for tensor, name in zip(audit.tensors, audit.plan.names, strict=True):
            # One flag for all positions is no overlap.
            if tensor.nbytes and name not in audit.rule.follows:
                place = _torch.storage_id(tensor), tensor.storage_offset()
                users[place].add(audit)
                if name in audit.plan.written:
                    written.add(place)
    for place in written:
        if len(users[place]) > 1:
            for audit in users[place]:
                audit.is_lost = True
                audit.provenance.builder.unaudited(audit.site, _OVERLAPPING)


def replay_whole(call: Call, audits: Sequence[Audit]) -> None:
    """Run the shadow op as one kernel for all positions. Where that cannot be done, each runs its own."""
    rule, room = audits[0].rule, audits[0].provenance.room
    if call.op.outs or rule.moves or "scalars" in call.op.tensors:
        return
    states: dict[int, StorageState] = {}
    for audit in audits:
        replay = audit.replay
        if audit.failure or audit.following or replay is None or replay.returned:
            return
        states |= zip(map(id, audit.tensors), audit.states, strict=True)
    given = list(map(states.__getitem__, map(id, call.tensors())))
    try:
        wide = Replay(call, call.tensors(), rule, operands_of(call, rule), given, room, None).widened()
    except torch.OutOfMemoryError:
        return
    rule.reference(wide)
    for audit in audits:
        audit.replayed = True

"""Running an op of the user's again after it found no memory, which the shadows may have taken."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from precaudit import _torch
from precaudit.capture.shadow.provenance import Provenance
from precaudit.rules.call import BEFORE, Call, tensors_in
from precaudit.rules.registry import Rule


def made_repeatable(call: Call, rule: Rule, provenance: Provenance) -> bool:
    """Whether the op can start again. One that changes its inputs may have changed some before it failed."""
    op = call.op
    if op.namespace != "aten":
        before = call.args.get(BEFORE)
        if before is None or before.one_way or op.written:
            return False
        before.restore()  # whatever its Python has counted or drawn so far
        return True
    if op.base not in ("copy_", "resize_", "resize_as_") and op.written != op.outs:
        return False
    # BatchNorm allocates a large result. Its running statistics are changed as a whole, so a look shows it.
    statistics = tensors_in([call.args.get(name) for name in rule.undeclared(call)])
    return all(provenance.late_checks.is_unchanged(provenance.touch(tensor)) for tensor in statistics)


def rewinder(call: Call) -> Callable[[], Any] | None:
    """For an op that draws on a GPU: a function that puts its generator back. The state is on the host."""
    device = call.args.get("device") or next((tensor.device for tensor in call.tensors()), None)
    if device is None or device.type != "cuda":
        return None
    generator = call.args.get("generator")
    with _torch.unobserved():
        state = torch.cuda.get_rng_state(device) if generator is None else generator.get_state()
    return (
        partial(torch.cuda.set_rng_state, state, device)
        if generator is None
        else partial(generator.set_state, state)
    )

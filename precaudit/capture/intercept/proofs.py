"""Whether the hooks into torch's private code work in this release. What one would miss is listed."""

from collections.abc import Iterator

import torch
import torch.distributed as dist

from precaudit import _torch
from precaudit.capture.intercept import patches
from precaudit.capture.intercept.patches import Method
from precaudit.records.ops import UNKNOWN_TORCH


def failures() -> list[str]:
    """A reason for each hook that this process needs, and that is not there or would not be called."""
    return [
        f"{UNKNOWN_TORCH}, {torch.__version__}: its {method.name} has gone or is not called, so {lost}"
        for method, caller, lost in _needed()
        if not method.exists or (caller and not _torch.is_called_by(method.owner, method.name, caller))
    ]


def _needed() -> Iterator[tuple[Method, str, str]]:
    """Each hook, the function of its module that must call it, and what is lost without it."""
    yield patches.PRINTING, "", "a number that is parsed from a tensor's text is not followed"
    if _torch.has_compiled():
        unchecked = "compiled code is not checked"
        yield patches.dynamo_switch(), _torch.COMPILED_FUNCTION, unchecked
        yield patches.compiled_prologue(), _torch.COMPILED_FUNCTION, unchecked
        yield patches.graph_prologue(), _torch.GRAPH_LAUNCHER, unchecked
        yield patches.inductor_call(), "", unchecked
        yield patches.recomputation(), "", "a checkpoint's recomputation in compiled code is not checked"
        for method in patches.PACKAGE_RUNS:
            yield method, "", "an AOTInductor package would run unseen"
    if dist.is_available() and dist.is_initialized():
        for method in patches.BATCHING:
            yield method, "", "batched collectives are not followed"

"""Copies and sums between the GPUs of one process, as `DataParallel` makes them.

They are NCCL calls that no dispatch mode sees, so the functions that make them are wrapped instead.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.dispatch.mode import Tracer
from precaudit.capture.distributed.results import Received, Results, Sum, comb, wide
from precaudit.capture.intercept import patches
from precaudit.capture.measure.ledger import why_unchecked
from precaudit.capture.shadow import memory
from precaudit.records.graph import Role
from precaudit.records.ops import Site
from precaudit.rules.registry import Unsupported

# NCCL's `ncclRedOp_t`.
_SUM, _PRODUCT, _MAX, _MIN, _AVERAGE = range(5)
_COMBINE: dict[int, Callable[[Tensor, Tensor], Tensor]] = {
    _SUM: torch.add,
    _PRODUCT: torch.mul,
    _MAX: torch.maximum,
    _MIN: torch.minimum,
    _AVERAGE: torch.add,
}


class _Transfer(NamedTuple):
    """`target` receives its one source, or the reduction of its several."""

    target: Tensor
    sources: Sequence[Tensor]
    op: int = _SUM


class _Expected(NamedTuple):
    target: Tensor
    role: Role
    sources: dict[int, int]
    received: Received
    failure: str | None


class Peers:
    def __init__(self, mode: Tracer) -> None:
        self.mode, self.provenance = mode, mode.provenance
        self.results = Results(mode.provenance, mode.exhaustive)

    def install(self, stack: ExitStack) -> None:
        for method in patches.NCCL_CALLS:
            stack.enter_context(method.wrapped(partial(self._following_nccl, method.name)))
        for method in patches.PEER_BROADCASTS:
            stack.enter_context(method.wrapped(self._following_broadcast))

    def _following_nccl(self, name: str, original: Callable[..., None]) -> Callable[..., None]:
        """These write to tensors that they are given, perhaps the inputs, so the shadows are taken first."""

        def function(*args: Any, **kwargs: Any) -> None:
            if not _torch.is_dispatching(self.mode):
                return original(*args, **kwargs)
            expected, streams = [], None
            with self.mode.observer.observing(f"nccl.{name}") as site:
                given = inspect.signature(original).bind(*args, **kwargs).arguments
                with self._on(streams := given.get("streams")):
                    expected = [self._expect(transfer, site) for transfer in _transfers(name, given)]
                    self.results.look()
            original(*args, **kwargs)
            with self.mode.observer.observing(site.op) as site, self._on(streams):
                self._accept(expected, site)

        return function

    def _following_broadcast(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """These return their copies. Where NCCL cannot serve, they make them with ops, which were audited."""

        def function(source: Any, places: Any, *args: Any, **kwargs: Any) -> Any:
            returned = original(source, places, *args, **kwargs)
            if not _torch.is_dispatching(self.mode):
                return returned
            with self.mode.observer.observing("nccl.broadcast") as site:
                if isinstance(source, Tensor):
                    pairs = [(copy, source) for copy in returned]
                else:
                    pairs = [pair for copies in returned for pair in zip(copies, source, strict=True)]
                given = bool(places) and isinstance(places[0], Tensor)
                unseen = [
                    _Transfer(copy, [tensor])
                    for copy, tensor in pairs
                    if copy is not tensor
                    and _torch.has_memory(copy)
                    and (given or self.provenance.touch(copy).blank)
                ]
                self._accept([self._expect(transfer, site) for transfer in unseen], site)
            return returned

        return function

    def _on(self, streams: Sequence[torch.cuda.Stream | None] | None) -> ExitStack:
        """Context: work on the streams that the real call was given."""
        with ExitStack() as stack:
            for stream in streams or ():
                stack.enter_context(torch.cuda.stream(stream))
            self.provenance.memory.devices.order()
            return stack.pop_all()

    def _expect(self, transfer: _Transfer, site: Site) -> _Expected:
        target, tensors, op = transfer
        rounds = len(tensors) > 1 and target.is_floating_point() and op in (_SUM, _AVERAGE)
        sources: dict[int, int] = {}
        try:
            if target.is_complex() or op not in _COMBINE:
                raise Unsupported("this NCCL call has no rule")
            states = [self.provenance.read(tensor, site) for tensor in tensors]
            sources = {state.node: state.taint for state in states if state.node is not None}
            shadow = total = None
            if not self.provenance.own_only and (
                rounds or op == _PRODUCT or not all(s.exact for s in states)
            ):
                shadows = [memory.peek(*pair).reshape(-1) for pair in zip(tensors, states, strict=True)]
                shadow = _combined(shadows, op, target)
            if rounds:
                terms = [comb(target, self.mode.exhaustive)(t.reshape(target.shape)) for t in tensors]
                sizes = _combined([term.abs() for term in terms], op, target)
                total = Sum(_combined(terms, op, target), sizes, len(terms), scaled=op == _AVERAGE)
        except Exception as error:
            return _Expected(target, Role.MOVE, sources, Received(), why_unchecked(error))
        return _Expected(
            target, Role.COMPUTE if rounds else Role.MOVE, sources, Received(shadow, total), None
        )

    def _accept(self, expected: list[_Expected], site: Site) -> None:
        for target, role, sources, received, failure in expected:
            state = self.provenance.touch(target)
            node = self.results.announce(target, state, site, role, sources)
            if failure:
                self.results.lose(target, state, site, failure)
            else:
                self.results.accept(target, state, site, node, received)
            state.partly_written = (
                False  # a buffer of several tensors is filled whole, though its parts come singly
            )
        self.results.look()


def _combined(parts: list[Tensor], op: int, target: Tensor) -> Tensor:
    """A new wide tensor on the target's device."""
    first, *others = parts
    start = first.to(target.device, wide(target), copy=True)
    total = reduce(lambda a, b: _COMBINE[op](a, b.to(a.device, a.dtype)), others, start)
    if op == _AVERAGE:
        total.div_(len(parts), rounding_mode=None if total.is_floating_point() else "trunc")
    return total


def _transfers(name: str, given: dict[str, Any]) -> list[_Transfer]:
    """What a function of `torch.cuda.nccl` does with these arguments."""
    inputs, outputs = list(given["inputs"]), given.get("outputs")
    op, root = given.get("op", _SUM), given.get("root", 0)
    if name == "broadcast":
        return [_Transfer(tensor, [inputs[root]]) for i, tensor in enumerate(inputs) if i != root]
    if name == "reduce":
        choices = (given.get("output"), outputs, inputs)
        output = next(choice for choice in choices if choice is not None)
        return [_Transfer(output if isinstance(output, Tensor) else output[root], inputs, op)]
    if name == "all_reduce":
        return [_Transfer(output, inputs, op) for output in (inputs if outputs is None else outputs)]
    transfers = []
    for i, output in enumerate(given["outputs"]):
        if name == "reduce_scatter":
            transfers.append(_Transfer(output, [tensor.view(len(inputs), -1)[i] for tensor in inputs], op))
        else:
            parts = output.view(len(inputs), -1)
            transfers += [_Transfer(part, [tensor]) for part, tensor in zip(parts, inputs, strict=True)]
    return transfers

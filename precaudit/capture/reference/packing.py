"""Taking torchao's 4-bit quantisation as one cast there and one back.

Its methods work on the bits of floats, which no shadow can follow. They run unaudited, and their result is
checked as a whole instead.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.devices.streams import capturing
from precaudit.capture.dispatch.mode import Tracer
from precaudit.capture.intercept.unseen import Unseen
from precaudit.capture.reference import codebooks, libraries
from precaudit.capture.shadow import memory
from precaudit.capture.shadow.packed import Packed
from precaudit.records.graph import Role
from precaudit.records.ops import Site
from precaudit.records.rounded import Rounded, Standing


class Packing:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.provenance = tracer, tracer.provenance

    def install(self, stack: ExitStack) -> None:
        stack.callback(self.provenance.packed.clear)
        methods = [] if self.provenance.own_only else libraries.methods()

        def wrap(patched: ExitStack) -> None:
            for quantise, dequantise in methods:
                if quantise.exists and dequantise.exists:
                    # It is called on the class and on tensors alike, and takes neither as an argument.
                    wrapper = partial(self._quantising, getattr(quantise.owner, quantise.name))
                    patched.enter_context(quantise.replaced(staticmethod(wrapper)))
                    patched.enter_context(dequantise.wrapped(self._dequantising))

        if methods:
            Unseen(wrap).install(stack)

    def _is_tracing(self) -> bool:
        return _torch.is_dispatching(self.tracer) and not capturing()

    def _unaudited(self) -> AbstractContextManager[None]:
        return _torch.with_modes([mode for mode in _torch.active_modes() if mode is not self.tracer])

    def _quantising(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        source = args[0] if args else None
        if isinstance(source, Tensor) and _torch.has_memory(source) and self._is_tracing():
            with self._unaudited():
                quantised = method(*args, **kwargs)
            with self.tracer.observer.observing("torchao.quantize") as site:
                if self._follow(source, quantised, site):
                    return quantised
        return method(*args, **kwargs)  # it changes nothing, so it can run again, now op by op

    def _follow(self, source: Tensor, quantised: Tensor, site: Site) -> bool:
        """Check the quantised tensor, and keep the source's shadow for when it is dequantised."""
        provenance, found = self.provenance, libraries.unpacked(quantised)
        if found is None or found.values.shape != source.shape or not source.isfinite().all():
            return False
        unit = max(torch.finfo(t.dtype).eps for t in (source, found.values)) / 2
        losses = codebooks.fit(found.values, source, found.book, unit)
        if losses is None and codebooks.could_fit(found.values, source, found.book):
            return False
        state = provenance.read(source, site)
        inputs = () if state.node is None else (state.node,)
        parts = [part for _, part in _torch.plain_parts(quantised)]
        for part in parts:
            # Real rounding chose the codes, so whatever else reads them is tainted.
            if (stored := provenance.touch(part)).node is None:
                provenance.wrote(part, stored, site, Role.ADOPTED, inputs, taint=state.taint)
        if losses is None:
            packed = Packed(found.values, found.values, inputs, state.taint)
            rounded = Rounded("", site, state.node, found.book.name, Standing.MISFIT)
        else:
            packed = Packed(
                found.values, memory.shadow(source, state).clone(), inputs, state.taint, losses.error
            )
            rounded = Rounded("", site, state.node, found.book.name, Standing.RESTORED, *losses)
        provenance.packed.add(packed, max(parts, key=Tensor.numel))
        provenance.builder.add_rounded(rounded)
        return True

    def _dequantising(self, method: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def dequantise(*args: Any, **kwargs: Any) -> Tensor:
            provenance = self.provenance
            if provenance.packed and self._is_tracing():
                with self._unaudited():
                    values = method(*args, **kwargs)
                with self.tracer.observer.observing("torchao.dequantize") as site:
                    if found := provenance.packed.find(values):
                        (packed, shadow), state = found, provenance.touch(values)
                        memory.store(values, state, shadow)
                        key = provenance.wrote(
                            values, state, site, Role.CAST, packed.inputs, taint=packed.taint
                        )
                        provenance.builder.fill_later(key, "brought", float, packed.error)
                        return values
            return method(*args, **kwargs)

        return dequantise

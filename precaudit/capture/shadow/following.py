"""Quantisation as a cast with a scale: following levels from their rounding to the op that scales them back.

That op shows that they were a quantisation, and its shadow may then be computed from their unrounded values.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from precaudit.capture.shadow import memory
from precaudit.capture.shadow.levels import Levels, Quantiser, attach, format_between, view
from precaudit.capture.shadow.losses import losses_of, relative_error, share
from precaudit.capture.shadow.provenance import Provenance
from precaudit.capture.shadow.storage import StorageState
from precaudit.numerics.formats import format_of
from precaudit.records.graph import Node, Role
from precaudit.records.ops import Site
from precaudit.records.rounded import Rounded, Standing
from precaudit.rules import domains, quantization
from precaudit.rules.call import Call, Signature, is_inexact, map_tensors, tensors_in
from precaudit.rules.registry import Rule, Unsupported

_CLAMPS = ("clamp", "clip", "clamp_min", "clamp_max", "minimum", "maximum")
_CARRYING = ("add", "sub", "rsub", "neg", "sum", "_int_mm", "embedding", *_CLAMPS)
_SCALING = ("mul", "div", "addcmul", "addcdiv")
_SELECTING = ("index", "indices", "mask", "condition")
_WRAPPING = (torch.int8, torch.uint8, torch.int16)
_MOST_SATURATED, _MOST_FLUSHED = 0.25, 0.99
"""Beyond these shares a quantiser does not round: its scale or zero point is not that of its tensor."""
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_STOCHASTIC = "Compare with rounding to nearest: the shadow cannot skip a stochastic rounding."
_CLIPPED = "Clamp the levels to their format's range, after dividing by the scale, for the shadow to skip it."
_NOT_VALUES = "it uses quantised weights as codes or bits, which their unrounded values cannot follow"
_UNKNOWN_CODES = "it reads 4-bit codes, and nothing shows what they were made from"


@cache
def may_quantise(op: Signature) -> bool:
    if quantization.rule(op):
        return True
    base = op.base.removesuffix("_")
    return op.namespace == "aten" and (base in ("round", "floor", "clamp", "clip") or "fake_quantize" in base)


def casts_to_fp8(call: Call) -> bool:
    if call.op.base == "_to_copy":
        return call.args.get("dtype") in _FP8 and call["self"].dtype not in _FP8
    if call.op.base == "copy_" and isinstance(call["src"], Tensor):
        return call["self"].dtype in _FP8 and call["src"].dtype not in _FP8
    return False


class Following:
    """One op that makes or reads levels. Made before the real op runs, which may overwrite its inputs."""

    def __init__(
        self, call: Call, rule: Rule, site: Site, states: dict[int, StorageState], provenance: Provenance
    ) -> None:
        self.call, self.rule, self.site, self.states, self.provenance = call, rule, site, states, provenance
        self.base = call.op.base.removesuffix("_") if call.op.namespace == "aten" else call.op.name
        self.source = call.get("src") if self.base == "copy" else call.get("self")
        self.given = [
            levels for tensor in call.tensors() if (levels := self._levels(tensor)) and levels.rounded
        ]
        self.before = self._levels(call["self"]) if "self" in call.op.written else None
        self.levels: Levels | None = None
        """Those of the result."""
        self.scales_back = False
        self.brought = 0.0
        """The error that the result has for its shadow's skipping the rounding."""
        self.origin: tuple[tuple[int, ...], int] | None = None
        """The nodes that the result's shadow comes from and their taint, if it bypasses some arguments."""
        self._unwrapped: Tensor | None = None
        """What the op gives on the rounded levels if no integer overflows."""
        self._ended: list[tuple[Quantiser, Standing, float]] = []
        self._prepare()

    def _prepare(self) -> None:
        call, base = self.call, self.base
        if quantization.DEQUANTISED in call.args:
            self._unpacking()
        elif base == quantization.INT8_ROWS:
            self._quantising_rows()
        elif casts_to_fp8(call):
            pending = self._levels(self.source)
            self.levels = pending and replace(pending, unrounded=self._unrounded(self.source))
        elif "fake_quantize" in base and "backward" not in base:
            self._fake_quantising()
        elif base == "round" and not call.get("decimals"):
            self._rounding()
        elif base == "floor" and self._adds_a_half(self.source):
            self._rounding(0.5)
        elif base == "floor" and any(node.role is Role.DRAW for node in self._earlier(self.source, 2)):
            self._rounding(obstacle=_STOCHASTIC)
        elif base in _CLAMPS and (bounds := self._bounds()) and (name := format_between(*bounds)):
            self._clamping(name, *bounds)
        elif self.given:
            self._reading()

    def _unpacking(self) -> None:
        call = self.call
        found = self.provenance.packed.find(call[quantization.DEQUANTISED])
        if found is None:
            raise Unsupported(_UNKNOWN_CODES)
        packed, unrounded = found
        given = {name: call[name] for name in (*self.rule.operands, "bias") if call.get(name) is not None}
        shadows = {name: self._shadow(tensor) for name, tensor in given.items()}
        result = self.rule.reference(call.replace(**shadows, **{quantization.DEQUANTISED: unrounded}))
        self.levels, self.scales_back = Levels(result, of_weights=True), True
        inputs, taint = packed.inputs, packed.taint
        for state in (self.states[id(tensor)] for tensor in given.values()):
            if state.node is not None:
                inputs, taint = (*inputs, state.node), taint | state.taint
        self.origin = inputs, taint

    def _quantising_rows(self) -> None:
        """The shadow always skips this rounding, which the outliers of the batch's other rows change."""
        unrounded = quantization.unrounded_rows(self.call.replace(A=self._shadow(self.call["A"])))[0]
        self.levels = Levels(unrounded, quantisers=(Quantiser(self.site, format="int8"),), of_weights=True)

    def _fake_quantising(self) -> None:
        call = self.call
        if (name := format_between(call.get("quant_min"), call.get("quant_max"))) and call.op.returns[1:]:
            self.levels = Levels(
                self._unrounded(self.source), quantisers=(Quantiser(self.site, format=name),)
            )
            self.scales_back = True

    def _adds_a_half(self, tensor: Tensor) -> bool:
        node = self.provenance.builder.node(self.states[id(tensor)].node)
        return (
            node is not None
            and node.site.op in ("aten.add", "aten.add_")
            and ("other", 0.5) in node.arguments
        )

    def _bounds(self) -> tuple[float, float] | None:
        """Of a clamp. One that has only one takes the other from the format that it suggests."""
        call = self.call
        low = call["other"] if self.base == "maximum" else call.get("min")
        high = call["other"] if self.base == "minimum" else call.get("max")
        typed = isinstance(low, (int, float)) and isinstance(high, (int, float))
        several = any(isinstance(bound, Tensor) and bound.numel() != 1 for bound in (low, high))
        if several or not (typed or self.given):
            return None
        low, high = (None if bound is None else float(bound) for bound in (low, high))
        if high is None:
            return (
                None if low is None else (low, 255 if low == 0 else 2 ** math.ceil(math.log2(abs(low))) - 1)
            )
        return (-high - 1 if low is None else low), high

    def _rounding(self, added: float = 0.0, obstacle: str = "") -> None:
        x, pending = self.source, self._levels(self.source)
        if x.is_floating_point() and x.numel() > 1 and (pending or self._is_scaled(x)):
            clamp = pending.quantisers[0] if pending and not pending.rounded else Quantiser(self.site)
            quantiser = replace(
                clamp, site=self.site, flushed=share((x != added) & ((x - added).abs() <= 0.5))
            )
            clipped = (n.shape == x.shape and "clamp" in n.site.op for n in self._earlier(x, 2)[1:])
            quantiser.obstacle = obstacle or (_CLIPPED if not pending and any(clipped) else "")
            self.levels = Levels(self._unrounded(x) - added, quantisers=(quantiser,))

    def _clamping(self, name: str, bottom: float, top: float) -> None:
        x, levels = self.source, self._levels(self.source)
        if not self.given and not (x.is_floating_point() and x.numel() > 1 and self._is_scaled(x)):
            return
        # A rounded zero point, or a scale of peak / 127.5, puts the extremes up to one level beyond.
        slack = 1.0 if name.startswith("int") else top / 32
        saturated = share((x.float() > top + slack) | (x.float() < bottom - slack))
        if self.given and not (levels and levels.rounded):  # the levels are the bound
            return
        if not (levels and levels.rounded):
            levels = Levels(x, quantisers=(Quantiser(self.site),), rounded=False)
        for quantiser in levels.quantisers:
            quantiser.format, quantiser.saturated = name, max(quantiser.saturated, saturated)
        self.levels = replace(levels, unrounded=self._unrounded(x).clone(), packed=False)

    def _reading(self) -> None:
        call, rule, base = self.call, self.rule, self.base
        of_weights = any(levels.of_weights for levels in self.given)
        floats = any(map(is_inexact, call.tensors())) or base == "div" or isinstance(call.get("other"), float)
        carries = rule.moves or base in _CARRYING or (base in ("mul", "mm", "bmm") and not floats)
        self.scales_back = not carries and floats and (of_weights or base in _SCALING or bool(rule.operands))
        selecting = (
            t for name in _SELECTING if name in call.op.tensors for t in tensors_in(call.args.get(name))
        )
        codes = any(map(self._levels, selecting)) or "bitwise" in base or "shift" in base
        if codes or not (carries or self.scales_back):
            if of_weights and (codes or floats):
                raise Unsupported(_NOT_VALUES)
            self.scales_back = False
            for quantiser in self._quantisers() if codes else ():
                if quantiser.format:  # packed, or looked up in a table: quantised, and out of sight from here
                    self._record(quantiser, Standing.REPEATED, None)
            return
        if any(levels.packed for levels in self.given) and not rule.operands:
            raise Unsupported(_NOT_VALUES)
        self.levels = Levels(
            self._computed(self._unrounded), quantisers=self._quantisers(), of_weights=of_weights
        )
        target = call.args.get("dtype") or (call["self"].dtype if base == "copy" else None)
        if not rule.operands and any(d in _WRAPPING for d in (target, *(t.dtype for t in call.tensors()))):
            self._unwrapped = self._computed(lambda tensor: self._shadow(tensor).double())
        if target in (torch.int8, torch.uint8):
            for quantiser in self.levels.quantisers:
                quantiser.format = quantiser.format or "int8"

    def _computed(self, values: Callable[[Tensor], Tensor]) -> Tensor:
        if self.base in ("_to_copy", "copy", "clone"):
            return values(self.source).clone()
        call = self.call
        args: dict[str, Any] = {
            name: value for name, value in call.args.items() if name not in call.op.dtypes
        }
        for name in call.op.tensors:
            if name in args:
                convert = self._shadow if name in _SELECTING else values
                args[name] = map_tensors(convert, args[name])
                if name in call.op.written:
                    args[name] = map_tensors(Tensor.clone, args[name])
        wide = Call(call.op, args)
        on_cpu = all(state.on_cpu for state in self.states.values())
        result = self.rule.reference(wide if on_cpu else domains.confined(wide)[0])
        return result if isinstance(result, Tensor) else result[0]

    def finish(self, real: Tensor, state: StorageState) -> None:
        """After the first result has its shadow, and before it is measured against that."""
        levels = self.levels
        if casts_to_fp8(self.call):
            self._cast(real, state)
        elif levels and self._unwrapped is not None and real.dtype in _WRAPPING:
            # An integer that wraps around is no rounding, so the unrounded values wrap with it.
            wrapped = memory.shadow(real, state) - self._unwrapped.to(real.device).trunc()
            self.levels = replace(levels, unrounded=levels.unrounded.to(real.device) + wrapped)
        elif levels and self.scales_back and real.is_floating_point():
            broken = any(
                q.saturated > _MOST_SATURATED or q.flushed > _MOST_FLUSHED for q in levels.quantisers
            )
            clear = not broken and not any(q.obstacle for q in levels.quantisers)
            restoring = (levels.of_weights or self.provenance.unquantised) and clear
            error = relative_error(memory.shadow(real, state), levels.unrounded)
            standing = Standing.MISFIT if broken else Standing.RESTORED if restoring else Standing.REPEATED
            self._ended = [(quantiser, standing, error) for quantiser in levels.quantisers]
            if restoring:
                memory.store(real, state, levels.unrounded)
                self.brought = error
            self.levels = None

    def _cast(self, real: Tensor, state: StorageState) -> None:
        fmt, levels, source = format_of(real.dtype), self.levels, self.source
        assert fmt is not None
        if levels and not levels.rounded and levels.quantisers[0].format == fmt.name:
            source = levels.unrounded  # the clamp only does what a saturating cast would
            memory.store(real, state, source)
            self.brought = relative_error(real, source.expand_as(real))
        source = source.expand_as(real)
        losses = losses_of(real, source, source.double().abs() > fmt.max * (1 + fmt.unit_roundoff))
        self.provenance.builder.add_rounded(
            Rounded("", self.site, None, fmt.name, Standing.RESTORED, *losses)
        )
        self.levels = None

    def written(self, real: Tensor, state: StorageState) -> None:
        """After the first result has its node."""
        if self.brought and state.node is not None:
            self.provenance.builder.fill_later(state.node, "brought", float, self.brought)
        for quantiser, standing, error in self._ended:
            quantiser.node = state.node if quantiser.node is None else quantiser.node
            self._record(quantiser, standing, error)
        if self.levels is not None:
            for quantiser in self.levels.quantisers:
                quantiser.node = state.node if quantiser.site is self.site else quantiser.node
            attach(real, state, self.levels, self.before)

    def _record(self, quantiser: Quantiser, standing: Standing, error: float | None) -> None:
        if not quantiser.recorded:
            quantiser.recorded = True
            name, shares = quantiser.format or "int", (quantiser.saturated, quantiser.flushed)
            rounded = Rounded(
                "", quantiser.site, quantiser.node, name, standing, error, *shares, quantiser.obstacle
            )
            self.provenance.builder.add_rounded(rounded)

    def _quantisers(self) -> tuple[Quantiser, ...]:
        return tuple(
            {id(q): q for levels in self.given for q in levels.quantisers if not q.recorded}.values()
        )

    def _levels(self, tensor: Any) -> Levels | None:
        state = self.states.get(id(tensor))
        levels: Levels | None = state and state.levels  # type: ignore[assignment]
        if state is None or levels is None or levels.node != state.node or tensor.dtype is not state.dtype:
            return None
        return levels

    def _shadow(self, tensor: Tensor) -> Tensor:
        return memory.shadow(tensor, self.states[id(tensor)])

    def _unrounded(self, tensor: Tensor) -> Tensor:
        levels = self._levels(tensor)
        if levels is None or (not levels.rounded and tensor is not self.source):
            return self._shadow(tensor).double()
        return levels.unrounded if levels.packed else view(levels.unrounded, tensor)

    def _earlier(self, tensor: Tensor, depth: int) -> list[Node]:
        """The node that wrote it, and those up to `depth` ops back, the nearest first."""
        builder, keys, found = self.provenance.builder, [self.states[id(tensor)].node], []
        for _ in range(depth):
            nodes = [node for key in keys if (node := builder.node(key))]
            found += nodes
            keys = [key for node in nodes for key in node.inputs]
        return found

    def _is_scaled(self, tensor: Tensor) -> bool:
        """Whether it was divided by a step, perhaps with a zero point added or a cast made since."""
        builder, keys = self.provenance.builder, [self.states[id(tensor)].node]
        for _ in range(3):
            nodes = [node for key in keys if (node := builder.node(key))]
            names = [node.site.op.removeprefix("aten.").removesuffix("_") for node in nodes]
            if "mul" in names or "div" in names:
                return True
            passing = ("add", "sub", "_to_copy", *_CLAMPS)
            nodes = [node for node, name in zip(nodes, names, strict=True) if name in passing]
            keys = [key for node in nodes for key in node.inputs]
        return False

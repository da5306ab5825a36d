"""Small summaries of a tensor and its shadow. None makes the host wait for a GPU."""

import math
from collections.abc import Callable
from enum import Enum, auto
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.devices.staging import SENT_WHOLE, Staging, copied_once, with_room
from precaudit.capture.scan.elements import Elements, components
from precaudit.capture.scan.twins import Twins
from precaudit.numerics.formats import dtype_name
from precaudit.numerics.waves import as_complex, as_reals, from_products, turns
from precaudit.records.values import WHOLE, Array, Value
from precaudit.rules.sampling import share_out

Shard = tuple[tuple[int, ...], tuple[int, ...]]
"""The shape of a whole, and the index in it at which a part starts."""
Part = Callable[[], dict[str, Any]]
"""Gives some fields of a `Value`, once the passes behind them have arrived on the host."""

MAX_ROWS = 1 << 16
_MAX_BOUNDARY_ROWS = 1 << 13
_MAX_TOKENS = 1024
_CHECKED = 256
"""Elements of each row whose bits make a boundary's checksum."""
_NARROWER = {
    torch.float64: (torch.float32, torch.float16, torch.bfloat16),
    torch.float32: (torch.float16, torch.bfloat16),
}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Positions(Enum):
    """What to keep of the positions along a tensor's second axis, to line up calls that share only some."""

    TOKENS = auto()
    """Of an argument: the id at each, or a projection of its embedding."""
    SKETCHES = auto()
    """Of an output: a sketch of each."""
    EVERY = auto()
    """Of a boundary: a projection of each if they are few, and else of the last."""
    LAST = auto()


class Pending:
    """A `Value` that can be called for once the staging has waited."""

    __slots__ = ("_parts", "_value", "fields")

    def __init__(self, parts: list[Part], **fields: Any) -> None:
        self._parts, self.fields = parts, fields
        self._value: Value | None = None

    def __call__(self) -> Value:
        if self._value is None:
            self._value = Value(**_joined(self._parts) | self.fields)
            self._parts = []  # they hold the buffers that a GPU's copies arrived in
        return self._value


class Summaries:
    """Makes one trace's summaries."""

    def __init__(self, twins: Twins, staging: Staging) -> None:
        self._twins, self._staging = twins, staging

    def summarise(
        self,
        real: Tensor,
        shadow: Tensor | None,
        *,
        weights: Tensor | None = None,
        shard: Shard | None = None,
        **wanted: Any,
    ) -> Pending:
        """A `Value` that sees every element. `shadow` may be `real`. `_of_values` says what may be wanted."""
        shape = shard[0] if shard else tuple(real.shape)
        parts = self._launch(partial(self._of_values, shard=shard, **wanted), shape, real, shadow, weights)
        return Pending(parts, shape=shape, dtype=dtype_name(real.dtype), sharded=shard is not None)

    def fingerprint(self, real: Tensor) -> Pending:
        """A `Value` that can only tell whether the bits are the same."""
        shape = tuple(real.shape)
        return Pending(self._launch(self._of_bits, shape, real), shape=shape, dtype=dtype_name(real.dtype))

    def boundary(
        self,
        real: Tensor,
        shadow: Tensor,
        batch: int,
        shard: Shard | None = None,
        positions: Positions | None = None,
    ) -> Pending:
        """A `Value` that locates a difference: two projections of each row of the shadow."""
        shape = shard[0] if shard else tuple(real.shape)
        parts = self._launch(partial(self._of_boundary, batch, shard, positions), real.shape, real, shadow)
        return Pending(parts, shape=shape, dtype=dtype_name(real.dtype), sharded=shard is not None)

    def _launch(self, passes: Callable[..., list[Part]], shape: tuple[int, ...], *tensors: Any) -> list[Part]:
        """Run the passes where the tensors are. A small one on a GPU is sent to the host, and waits there."""
        if all(tensor is None or tensor.is_cpu for tensor in tensors):
            return [_joined(passes(*tensors)).copy]  # nothing is to be waited for, so nothing else is kept
        with self._staging:
            if math.prod(shape) > SENT_WHOLE:
                return with_room(passes, *tensors)
            sent = copied_once(tensors, self._staging.take)
        return [lambda: _joined(passes(*sent))]

    def _elements(self, tensor: Tensor) -> Elements:
        return Elements(tensor, self._twins, self._staging)

    def _of_bits(self, real: Tensor) -> list[Part]:
        digest = self._elements(real).digest()
        return [lambda: {"digest": digest()}]

    def _of_values(
        self,
        real: Tensor,
        shadow: Tensor | None,
        weights: Tensor | None,
        *,
        shard: Shard | None,
        rows: int = 0,
        identity: bool = False,
        bag: bool = False,
        bag_of_shadow: bool = False,
        waves: bool = False,
        positions: Positions | None = None,
    ) -> list[Part]:
        """`rows` asks for a sketch of each of that many rows, `identity` for what recognises a rounded copy,
        and `bag` for the order-free hash. `waves` asks for the sketches by which a plain tensor can be placed
        in a larger one, and `weights` for the sums by which it is compared with one that is fused.
        """
        given = self._elements(real)
        true = given if shadow is real else None if shadow is None else self._elements(shadow)
        parts = [self._sketches(given, true, shard, identity, bag)]
        if 0 < rows <= MAX_ROWS and given.flat.shape[0]:
            parts.append(_by_row(given, true, rows, "real_rows", "shadow_rows"))
        if true is None or shadow is None:
            return parts
        if bag_of_shadow:
            bagged = true.bag()
            parts.append(lambda: {"bag": bagged()})
        if waves:
            parts += _waves(given, true, shard)
        if weights is not None:
            moments = true.moments(self._elements(weights))
            parts.append(lambda: {"moments": moments()})
        if positions is Positions.TOKENS:
            parts += self._tokens(shadow)
        elif positions and real.dim() == 3 and real.shape[1] > 1 and real.is_floating_point():
            count = real.shape[0] * real.shape[1]
            if count <= MAX_ROWS and real.numel():
                parts.append(_by_row(given, true, count, "real_positions", "shadow_positions"))
        return parts

    def _sketches(
        self, given: Elements, true: Elements | None, shard: Shard | None, identity: bool, bag: bool
    ) -> Part:
        own = given.flat.dtype
        hashed = (own, *_NARROWER.get(own, ())) if identity else (own,)
        placed, offset, numel = self._in_the_whole(given, shard)
        scanned = placed.scan(offset, numel, hashed, bag)
        true_scanned = None
        if true is not None and true is not given:
            true_scanned = self._in_the_whole(true, shard)[0].scan(offset, numel)
        is_exact = true is given

        def part() -> dict[str, Any]:
            found = scanned()
            wide = found if is_exact else true_scanned() if true_scanned else None
            fields = {
                "digest": int(found.digests[own]),
                "real": found.sketch,
                "shadow": wide.sketch if wide else None,
                "nonfinite": (found.masked, wide.masked if wide else 0),
                "bag": int(found.bag) if bag else None,
            }
            if identity:
                fitting = [own, *(kind for kind, fits in found.fits.items() if fits)]
                fields["total"], fields["fits"] = found.total, tuple(map(dtype_name, fitting))
                fields["rounded"] = tuple((dtype_name(kind), int(x)) for kind, x in found.digests.items())
            return fields

        return part

    def _in_the_whole(self, part: Elements, shard: Shard | None) -> tuple[Elements, int, int]:
        """The elements to sketch, how far into the whole they start, and the number of the whole's."""
        if shard is None:
            return part, 0, part.flat.shape[0]
        (shape, index), last = shard, (2,) if part.is_complex else ()
        numel = math.prod(shape + last)
        if numel > WHOLE and shape and part.shape[1:] == shape[1:]:
            return part, index[0] * numel // shape[0], numel
        whole = part.flat.new_zeros(shape + last)
        place = tuple(slice(i, i + n) for i, n in zip(index, part.shape, strict=True))
        whole[place] = part.flat.view(part.shape + last)
        return self._elements(whole), 0, numel

    def _of_boundary(
        self, batch: int, shard: Shard | None, positions: Positions | None, real: Tensor, shadow: Tensor
    ) -> list[Part]:
        true, shape = self._elements(shadow), real.shape
        if shard is not None:  # rows do not line up with the whole's, so it has only waves
            no_rows = {"real_rows": np.zeros((1, 1)), "shadow_rows": np.zeros((1, 2))}
            return [no_rows.copy, *_waves(None, true, shard)]
        rows = batch if shape and 0 < batch <= _MAX_BOUNDARY_ROWS and shape[0] % batch == 0 else 1
        real, projected = components(real), true.projections(rows, 2)
        some = real[_some_of_each_row(real.shape, rows)].view(_BITS[real.itemsize])
        checksums = self._staging.fetch(some.reshape(rows, -1).sum(1, keepdim=True))

        def part() -> dict[str, Any]:
            projections, squares = projected()
            exact_in_fp64 = (_torch.as_array(checksums) % (1 << 53)).astype(np.float64)
            return {"real_rows": exact_in_fp64, "shadow_rows": projections, "length": squares**0.5}

        parts = [part, *_waves(None, true, None)]
        if positions and len(shape) == 3 and shape[1] > 1 and shape[0] <= _MAX_TOKENS:
            few = positions is Positions.EVERY and shape[0] * shape[1] <= _MAX_TOKENS
            parts.append(_by_position(true if few else self._elements(shadow[:, -1:])))
        return parts

    def _tokens(self, shadow: Tensor) -> list[Part]:
        if shadow.is_complex() or not 0 < math.prod(shadow.shape[:2]) <= MAX_ROWS or not shadow.numel():
            return []
        if shadow.dim() == 3 and shadow.is_floating_point():
            return [_by_position(self._elements(shadow))]
        if shadow.dim() != 2:
            return []
        tokens = self._staging.take(shadow)
        return [lambda: {"positions": _torch.as_array(tokens.double()).copy()}]


def _joined(parts: list[Part]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for part in parts:
        fields |= part()
    return fields


def _by_row(given: Elements, true: Elements | None, rows: int, real_field: str, shadow_field: str) -> Part:
    """Four projections of each row."""
    passes = {real_field: given.projections(rows, 4)}
    if true is not None:
        passes[shadow_field] = passes[real_field] if true is given else true.projections(rows, 4)
    return lambda: {name: projected()[0] for name, projected in passes.items()}


def _by_position(true: Elements) -> Part:
    rows, positions = true.shape[:2]
    projected = true.projections(rows * positions, 1)
    return lambda: {"positions": projected()[0].reshape(rows, positions)}


def _waves(given: Elements | None, true: Elements, shard: Shard | None) -> list[Part]:
    of_shadow = true.wave_products()
    if of_shadow is None:
        return []
    of_real = of_shadow if given is true else given.wave_products() if given else None

    def part() -> dict[str, Any]:
        products, mass, squares = of_shadow()
        return {
            "shadow_waves": _placed(products, shard),
            "real_waves": _placed(of_real()[0], shard) if of_real else None,
            "length": squares**0.5,
            "mass": mass,
        }

    return [part]


def _placed(products: Array, shard: Shard | None) -> Array:
    """The waves, and those of a shard moved to its place."""
    waves = from_products(products)
    if shard is None:
        return waves
    return as_reals(as_complex(waves) * turns(np.array([shard[1]], dtype=np.int64))[0])


@lru_cache(maxsize=1024)
def _some_of_each_row(shape: torch.Size, rows: int) -> tuple[slice, ...]:
    if shape.numel() <= _CHECKED * rows or len(shape) < 2:
        return ()
    return slice(None), *share_out(shape[1:], _CHECKED)

"""Small summaries of a tensor and its shadow. None makes the host wait for a GPU."""

import math
from enum import StrEnum, auto
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.devices.staging import SENT_WHOLE, Staging
from precaudit.capture.scan.batches import Batches, Part, Pending
from precaudit.capture.scan.elements import Elements, components
from precaudit.capture.scan.twins import Twins
from precaudit.numerics.formats import dtype_name
from precaudit.numerics.waves import as_complex, as_reals, from_products, turns
from precaudit.records.values import WHOLE, Array
from precaudit.rules.sampling import share_out

Shard = tuple[tuple[int, ...], tuple[int, ...]]
"""The shape of a whole, and the index in it at which a part starts."""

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


class Positions(StrEnum):
    """What to keep of the positions along a tensor's second axis, to line up calls that share only some."""

    TOKENS = auto()
    """Of an argument: the id at each, or a projection of its embedding."""
    SKETCHES = auto()
    """Of an output: a sketch of each."""
    EVERY = auto()
    """Of a boundary: a projection of each if they are few, and else of the last."""
    LAST = auto()


class Wanted(NamedTuple):
    """What a summary has besides a digest and the sketches of all elements."""

    shard: Shard | None = None
    rows: int = 0
    """A sketch of each of that many rows."""
    identity: bool = False
    """What recognises a rounded copy."""
    bag: bool = False
    """The order-free hash."""
    bag_of_shadow: bool = False
    waves: bool = False
    """The sketches by which a plain tensor can be placed in a larger one."""
    positions: Positions | None = None


class Summaries:
    """Makes one trace's summaries. Its private methods take stacks of tensors, as `Batches` forms them."""

    def __init__(self, twins: Twins, staging: Staging) -> None:
        self._twins, self._staging, self._batches = twins, staging, Batches(staging)

    def summarise(
        self, real: Tensor, shadow: Tensor | None, *, weights: Tensor | None = None, **options: Any
    ) -> Pending:
        """A `Value` that sees every element. `shadow` may be `real`, and the options are those of `Wanted`.

        With `weights` it has the sums by which it is compared with a tensor that is fused.
        """
        wanted = Wanted(**options)
        shape = wanted.shard[0] if wanted.shard else tuple(real.shape)
        known = {"shape": shape, "dtype": dtype_name(real.dtype), "sharded": wanted.shard is not None}
        return self._batches.add(self._of_values, wanted, (real, shadow, weights), math.prod(shape), known)

    def fingerprint(self, real: Tensor) -> Pending:
        """A `Value` that can only tell whether the bits are the same."""
        known = {"shape": tuple(real.shape), "dtype": dtype_name(real.dtype)}
        return self._batches.add(self._of_bits, None, (real,), real.numel(), known)

    def boundary(
        self,
        real: Tensor,
        shadow: Tensor,
        batch: int,
        shard: Shard | None = None,
        positions: Positions | None = None,
    ) -> Pending:
        """A `Value` that locates a difference: two projections of each row of the shadow."""
        shape, wanted = shard[0] if shard else tuple(real.shape), Wanted(shard, batch, positions=positions)
        known = {"shape": shape, "dtype": dtype_name(real.dtype), "sharded": shard is not None}
        return self._batches.add(self._of_boundary, wanted, (real, shadow), real.numel(), known)

    def _elements(self, stack: Tensor) -> Elements:
        return Elements(stack, self._twins, self._staging)

    def _of_bits(self, _: None, real: Tensor) -> list[Part]:
        digests = self._elements(real).digests()
        return [lambda: {"digest": digests()}]

    def _of_values(
        self, wanted: Wanted, real: Tensor, shadow: Tensor | None, weights: Tensor | None
    ) -> list[Part]:
        given = self._elements(real)
        true = given if shadow is real else None if shadow is None else self._elements(shadow)
        parts, shape = [self._sketches(given, true, wanted)], given.shape
        if 0 < wanted.rows <= MAX_ROWS and given.length:
            parts.append(_by_row(given, true, wanted.rows, "real_rows", "shadow_rows"))
        if true is None or shadow is None:
            return parts
        if wanted.bag_of_shadow:
            bags = true.bags()
            parts.append(lambda: {"bag": bags()})
        if wanted.waves:
            parts += _waves(given, true, wanted.shard)
        if weights is not None:
            moments = true.moments(true if weights is shadow else self._elements(weights))
            parts.append(lambda: {"moments": map(tuple, moments().T.tolist())})
        if wanted.positions is Positions.TOKENS:
            parts += self._tokens(true, shadow)
        elif wanted.positions and len(shape) == 3 and shape[1] > 1 and real.is_floating_point():
            count = shape[0] * shape[1]
            if count <= MAX_ROWS and given.length:
                parts.append(_by_row(given, true, count, "real_positions", "shadow_positions"))
        return parts

    def _sketches(self, given: Elements, true: Elements | None, wanted: Wanted) -> Part:
        own = given.flat.dtype
        hashed = (own, *_NARROWER.get(own, ())) if wanted.identity else (own,)
        placed, offset, numel = self._in_the_whole(given, wanted.shard)
        scanned = placed.scan(offset, numel, hashed, wanted.bag)
        true_scanned = None
        if true is not None and true is not given:
            true_scanned = self._in_the_whole(true, wanted.shard)[0].scan(offset, numel)
        is_exact, count = true is given, given.count

        def part() -> dict[str, Any]:
            found = scanned()
            wide = found if is_exact else true_scanned() if true_scanned else None
            sketches = list(found.sketches)
            fields = {
                "digest": found.digests[own],
                "real": sketches,
                "shadow": sketches if is_exact else wide.sketches if wide else None,
                "nonfinite": zip(found.masked, wide.masked if wide else [0] * count, strict=True),
                "bag": found.bags,
            }
            if wanted.identity:
                names = list(map(dtype_name, hashed))
                digests = zip(*found.digests.values(), strict=True)
                fits = zip([True] * count, *found.fits.values(), strict=True)
                fields["total"] = found.totals
                fields["fits"] = [tuple(compress(names, fitting)) for fitting in fits]
                fields["rounded"] = [tuple(zip(names, row, strict=True)) for row in digests]
            return fields

        return part

    def _in_the_whole(self, part: Elements, shard: Shard | None) -> tuple[Elements, int, int]:
        """The elements to sketch, how far into the whole they start, and the number of the whole's."""
        if shard is None:
            return part, 0, part.length
        (shape, index), last = shard, (2,) if part.is_complex else ()
        numel = math.prod(shape + last)
        if numel > WHOLE and shape and part.shape[1:] == shape[1:]:
            return part, index[0] * numel // shape[0], numel
        whole = part.flat.new_zeros(part.count, *shape, *last)
        place = tuple(slice(i, i + n) for i, n in zip(index, part.shape, strict=True))
        whole[:, *place] = part.flat.view(part.count, *part.shape, *last)
        return self._elements(whole), 0, numel

    def _of_boundary(self, wanted: Wanted, real: Tensor, shadow: Tensor) -> list[Part]:
        true, batch = self._elements(shadow), wanted.rows
        count, shape = true.count, true.shape
        if wanted.shard is not None:  # rows do not line up with the whole's, so it has only waves
            no_rows = {"real_rows": np.zeros((count, 1, 1)), "shadow_rows": np.zeros((count, 1, 2))}
            return [no_rows.copy, *_waves(None, true, wanted.shard)]
        rows = batch if shape and 0 < batch <= _MAX_BOUNDARY_ROWS and shape[0] % batch == 0 else 1
        real, projected = components(real), true.projections(rows, 2)
        some = real[:, *_some_of_each_row(real.shape[1:], rows)].view(_BITS[real.itemsize])
        if not some.is_cpu and some.numel() <= SENT_WHOLE:  # sending them takes a launch less
            terms = self._staging.take(some)
        else:
            terms = self._staging.fetch(some.reshape(count, rows, -1).sum(2))

        def part() -> dict[str, Any]:
            projections, squares = projected()
            checksums = terms.reshape(count, rows, -1).sum(2, keepdim=True)
            exact_in_fp64 = (_torch.as_array(checksums) % (1 << 53)).astype(np.float64)
            return {"real_rows": exact_in_fp64, "shadow_rows": projections, "length": _roots(squares)}

        parts = [part, *_waves(None, true, None)]
        if wanted.positions and len(shape) == 3 and shape[1] > 1 and shape[0] <= _MAX_TOKENS:
            few = wanted.positions is Positions.EVERY and shape[0] * shape[1] <= _MAX_TOKENS
            parts.append(_by_position(true if few else self._elements(shadow[:, :, -1:])))
        return parts

    def _tokens(self, true: Elements, shadow: Tensor) -> list[Part]:
        if true.is_complex or not 0 < math.prod(true.shape[:2]) <= MAX_ROWS or not true.length:
            return []
        if len(true.shape) == 3 and shadow.is_floating_point():
            return [_by_position(true)]
        if len(true.shape) != 2:
            return []
        tokens = self._staging.take(shadow)
        return [lambda: {"positions": _torch.as_array(tokens.double()).copy()}]


def _by_row(given: Elements, true: Elements | None, rows: int, real_field: str, shadow_field: str) -> Part:
    """Four projections of each row."""
    passes = {real_field: given.projections(rows, 4)}
    if true is not None:
        passes[shadow_field] = passes[real_field] if true is given else true.projections(rows, 4)
    return lambda: {name: projected()[0] for name, projected in passes.items()}


def _by_position(true: Elements) -> Part:
    rows, positions = true.shape[:2]
    projected = true.projections(rows * positions, 1)
    return lambda: {"positions": projected()[0].reshape(-1, rows, positions)}


def _waves(given: Elements | None, true: Elements, shard: Shard | None) -> list[Part]:
    of_shadow = true.wave_products()
    if of_shadow is None:
        return []
    of_real = of_shadow if given is true else given.wave_products() if given else None

    def part() -> dict[str, Any]:
        products, masses, squares = of_shadow()
        return {
            "shadow_waves": _placed(products, shard),
            "real_waves": _placed(of_real()[0], shard) if of_real else None,
            "length": _roots(squares),
            "mass": masses.tolist(),
        }

    return [part]


def _roots(squares: Array) -> list[float]:
    return np.sqrt(squares).tolist()


def _placed(products: Array, shard: Shard | None) -> Array:
    """The waves, and those of a shard moved to its place."""
    waves = from_products(products)
    if shard is None:
        return waves
    return as_reals(as_complex(waves) * turns(np.array([shard[1]], dtype=np.int64)))


@lru_cache(maxsize=1024)
def _some_of_each_row(shape: torch.Size, rows: int) -> tuple[slice, ...]:
    if shape.numel() <= _CHECKED * rows or len(shape) < 2:
        return ()
    return slice(None), *share_out(shape[1:], _CHECKED)

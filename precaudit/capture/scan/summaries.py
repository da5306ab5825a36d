"""Small summaries of a tensor and its shadow. None makes the host wait for a GPU."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from precaudit.capture.devices.staging import SENT_WHOLE, Staging
from precaudit.capture.scan import scans
from precaudit.capture.scan.twins import NumbaTwins
from precaudit.capture.scan.waves import products
from precaudit.numerics import sketch
from precaudit.numerics.formats import dtype_name
from precaudit.numerics.waves import COUNT, as_complex, as_reals, from_products, turns
from precaudit.records.values import WHOLE, Value
from precaudit.rules.sampling import share_out

Pending = Callable[[], Value]
Shard = tuple[tuple[int, ...], tuple[int, ...]]
"""The shape of a whole, and the index in it at which a part starts."""

MAX_ROWS = 1 << 16
_MAX_BOUNDARY_ROWS = 1 << 13
_MAX_TOKENS = 1024
_NARROWER = {
    torch.float64: (torch.float32, torch.float16, torch.bfloat16),
    torch.float32: (torch.float16, torch.bfloat16),
}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Summaries:
    """Makes one trace's summaries."""

    def __init__(self, twins: NumbaTwins, staging: Staging | None = None) -> None:
        """A GPU's summaries can be asked for once `staging` has waited."""
        self._twins, self._staging = twins, staging or Staging()

    def summarise(
        self,
        real: Tensor,
        shadow: Tensor | None,
        *,
        rows: int = 0,
        identity: bool = False,
        bag: bool = False,
        shard: Shard | None = None,
        waves: bool = False,
    ) -> Pending:
        """A `Value` that sees every element.

        `shadow` may be `real` itself. `rows` asks for a sketch of each of that many rows, `identity` for
        what recognises a rounded copy, and `bag` for the order-free hash. `waves` asks for the sketches by
        which a plain tensor can be placed in a larger one.
        """
        if _is_sent(real):
            work = partial(self.summarise, rows=rows, identity=identity, bag=bag, shard=shard, waves=waves)
            if shard is None or math.prod(shard[0]) <= SENT_WHOLE:
                return self._on_host(work, real, shadow)
        shape, dtype = shard[0] if shard else tuple(real.shape), dtype_name(real.dtype)
        numel = math.prod(shape) * (2 if real.is_complex() else 1)
        flat, offset = _flattened(real, shard, numel)
        own, roundings = flat.dtype, _NARROWER.get(flat.dtype, ()) if identity else ()
        scanned = self._scan(flat, offset, numel, (own, *roundings), identity, bag)
        by_row = self._by_row(flat, rows)
        wide_scanned, true_by_row = (scanned, by_row) if shadow is real else (None, None)
        if shadow is not None and shadow is not real:
            wide = _flattened(shadow, shard, numel)[0]
            wide_scanned = self._scan(wide, offset, numel, (), False, False)
            true_by_row = self._by_row(wide, rows)

        def resolve() -> Value:
            found = scanned()
            true = found if wide_scanned is scanned else wide_scanned() if wide_scanned else None
            digests = {dtype_name(kind): int(digest) for kind, digest in found.digests.items()}
            fitting = (dtype_name(kind) for kind, fit in found.fits.items() if fit)
            return Value(
                shape=shape,
                dtype=dtype,
                digest=digests[dtype_name(own)],
                real=_array(found.sketch),
                shadow=_array(true.sketch) if true else None,
                real_rows=_array(by_row),
                shadow_rows=_array(true_by_row),
                nonfinite=(int(found.masked), int(true.masked) if true else 0),
                total=float(found.total) if identity else None,
                bag=int(found.bag) if bag else None,
                rounded=tuple(digests.items()) if identity else (),
                fits=(dtype_name(own), *fitting) if identity else (),
                sharded=shard is not None,
            )

        return self._with_waves(resolve, real, shadow, shard) if waves and shadow is not None else resolve

    def fingerprint(self, real: Tensor) -> Pending:
        """A `Value` that can only tell whether the bits are the same."""
        if _is_sent(real):
            return self._on_host(self.fingerprint, real)
        shape, dtype, flat = tuple(real.shape), dtype_name(real.dtype), _flattened(real, None, 0)[0]
        digest = self._first(lambda twin: twin.digest(flat), flat) or self._fetched(sketch.digest(flat))
        return lambda: Value(shape, dtype, int(digest))

    def boundary(self, real: Tensor, shadow: Tensor, batch: int, shard: Shard | None = None) -> Pending:
        """A `Value` that locates a difference: two projections of each row of the shadow."""
        if _is_sent(real):
            return self._on_host(partial(self.boundary, batch=batch, shard=shard), real, shadow)
        shape, dtype = shard[0] if shard else tuple(real.shape), dtype_name(real.dtype)
        if shard is not None:  # rows do not line up with the whole's, so it has only waves
            no_rows = Value(shape, dtype, None, None, None, np.zeros((1, 1)), np.zeros((1, 2)), sharded=True)
            return self._with_waves(lambda: no_rows, None, shadow, shard)
        rows = batch if shape and 0 < batch <= _MAX_BOUNDARY_ROWS and shape[0] % batch == 0 else 1
        matrix = _components(shadow).reshape(rows, -1)
        quick = self._first(lambda twin: twin.project_rows(matrix, 2), matrix)
        projections, squares = quick or scans.project_rows(matrix, 2)
        real = _components(real)
        if real.numel() > 256 * rows and real.dim() > 1:
            real = real[_some_of_each_row(real.shape)]
        bits = real.view(_BITS[real.element_size()]).reshape(rows, -1).sum(1, keepdim=True) % (1 << 53)
        if not real.is_cpu:
            with self._staging:
                bits, projections, squares = map(self._staging.take, (bits, projections, squares))

        def resolve() -> Value:
            length = math.sqrt(squares)
            return Value(shape, dtype, real_rows=_array(bits), shadow_rows=_array(projections), length=length)

        return self._with_waves(resolve, None, shadow, None)

    def _with_waves(
        self, value: Pending, real: Tensor | None, shadow: Tensor, shard: Shard | None
    ) -> Pending:
        with self._staging:
            true = self._products(shadow)
            given = true if real is shadow else None if real is None else self._products(real)
        if true is None:
            return value

        def resolve() -> Value:
            waves = {"shadow_waves": _waves(true, shard), "real_waves": _waves(given, shard)}
            return replace(value(), length=math.sqrt(true[-1]), mass=float(true[-2]), **waves)

        return resolve

    def _products(self, tensor: Tensor) -> Any:
        quick = self._first(lambda twin: twin.wave_products(tensor), tensor)
        return self._fetched(products(tensor)) if quick is None else quick

    def with_tokens(self, value: Pending, shadow: Tensor) -> Pending:
        """Adds one number for each position of an argument: its id, or a projection of its embedding."""
        if shadow.is_complex() or not 0 < math.prod(shadow.shape[:2]) <= MAX_ROWS or not shadow.numel():
            return value
        if shadow.dim() == 3 and shadow.is_floating_point():
            return self._with_projections(value, shadow)
        if shadow.dim() != 2:
            return value
        found = self._staging.take(shadow)
        return lambda: replace(value(), positions=_array(found))

    def with_positions(self, value: Pending, shadow: Tensor, *, every: bool) -> Pending:
        """Adds a projection of `every` position of a boundary, if they are few, or else of the last."""
        if shadow.dim() != 3 or shadow.shape[1] == 1 or len(shadow) > _MAX_TOKENS:
            return value
        few = every and math.prod(shadow.shape[:2]) <= _MAX_TOKENS
        return self._with_projections(value, shadow if few else shadow[:, -1:])

    def with_position_sketches(self, value: Pending, real: Tensor, shadow: Tensor) -> Pending:
        """Adds a sketch of each position of an output, to compare calls that share only some tokens."""
        if real.dim() != 3 or real.shape[1] == 1 or not real.is_floating_point():
            return value
        if _is_sent(real):
            return self._on_host(partial(self.with_position_sketches, value), real, shadow)
        x, y = (self._by_row(_flattened(t, None, 0)[0], math.prod(real.shape[:2])) for t in (real, shadow))
        return lambda: replace(value(), real_positions=_array(x), shadow_positions=_array(y))

    def with_bag(self, value: Pending, shadow: Tensor) -> Pending:
        """Adds the order-free hash of a shadow that differs from the real values."""
        if _is_sent(shadow):
            return self._on_host(partial(self.with_bag, value), shadow)
        flat = _flattened(shadow, None, 0)[0]
        bag = self._fetched(sum(sketch.bag(block.double()) for _, block in sketch.blocks(flat)))
        return lambda: replace(value(), bag=int(bag))

    def with_moments(self, value: Pending, shadow: Tensor, weights: Tensor) -> Pending:
        """Adds the sums by which a tensor is compared with one that is fused or transposed."""
        if _is_sent(shadow):
            return self._on_host(partial(self.with_moments, value), shadow, weights)
        x, w = (_flattened(t, None, 0)[0] for t in (shadow, weights))
        sums = self._first(lambda twin: twin.moments(x, w), x)
        if sums is None:
            sums = self._fetched(scans.moments(x, w))
        return lambda: replace(value(), moments=tuple(sums.tolist()))

    def _with_projections(self, value: Pending, shadow: Tensor) -> Pending:
        if _is_sent(shadow):
            return self._on_host(partial(self._with_projections, value), shadow)
        found = self._fetched(scans.project_rows(shadow.flatten(0, 1).double(), 1)[0].view(shadow.shape[:2]))
        return lambda: replace(value(), positions=_array(found))

    def _on_host(self, work: Callable[..., Pending], first: Tensor, *others: Tensor | None) -> Pending:
        """Do the work on copies, once they have arrived."""
        with self._staging:
            copy = self._staging.take(first)
            copies = [copy if t is first else None if t is None else self._staging.take(t) for t in others]
        return lambda: work(copy, *copies)()

    def _fetched(self, value: Any) -> Any:
        return self._staging.take(value) if isinstance(value, Tensor) and not value.is_cpu else value

    def _by_row(self, flat: Tensor, rows: int) -> Any:
        """Four projections of each row."""
        if not 0 < rows <= MAX_ROWS or not flat.shape[0]:
            return None
        matrix = flat.view(rows, -1)
        quick = self._first(lambda twin: twin.project_rows(matrix, 4), matrix)
        return quick[0] if quick else self._fetched(scans.sketch_rows(matrix, 4))

    def _scan(self, flat: Tensor, offset: int, numel: int, *options: Any) -> Callable[[], scans.Scan]:
        if not flat.is_cpu:
            with self._staging:
                return scans.scan_later(self._staging.take, flat, offset, *options)
        args: Any = flat, offset, numel, *options
        found = self._first(lambda twin: twin.scan(*args), flat) or scans.scan(*args)
        return lambda: found

    def _first(self, work: Callable[[ModuleType], Any], tensor: Tensor) -> Any:
        """Try the numba twin. None if it does not apply."""
        twin = self._twins.scans(tensor.numel()) if tensor.is_cpu else None
        return None if twin is None else work(twin)


def _is_sent(tensor: Tensor) -> bool:
    return not tensor.is_cpu and tensor.numel() <= SENT_WHOLE


@lru_cache(maxsize=1024)
def _some_of_each_row(shape: tuple[int, ...]) -> tuple[slice, ...]:
    return slice(None), *share_out(shape[1:], 256)


def _components(tensor: Tensor) -> Tensor:
    tensor = tensor.resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _waves(found: Any, shard: Shard | None) -> Any:
    """The waves in what `products` found. A shard's are moved to its place."""
    if found is None:
        return None
    waves = from_products(_array(found)[:-2].reshape(2 * COUNT, -1))
    if shard is None:
        return waves
    return as_reals(as_complex(waves) * turns(np.array([shard[1]], dtype=np.int64))[0])


def _flattened(part: Tensor, shard: Shard | None, numel: int) -> tuple[Tensor, int]:
    """The elements in row-major order, and how far into the whole they start."""
    if shard is not None:
        shape, index = shard
        if numel > WHOLE and shape and part.shape[1:] == shape[1:]:
            return _components(part).contiguous().view(-1), index[0] * numel // shape[0]
        whole = part.new_zeros(shape)
        whole[tuple(slice(i, i + n) for i, n in zip(index, part.shape, strict=True))] = part
        part = whole
    return _components(part).contiguous().view(-1), 0


def _array(values: Any) -> Any:
    return values.to("cpu", torch.float64).numpy().copy() if isinstance(values, Tensor) else values

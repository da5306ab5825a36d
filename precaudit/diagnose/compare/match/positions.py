"""Reading the sketches of single positions, for calls that share only some of their tokens."""

import math

import numpy as np

from precaudit.diagnose.compare.match.alignment import Places
from precaudit.diagnose.compare.match.gaps import Vector
from precaudit.records.values import Array, Observation, Value

Sides = tuple[list[Observation], list[Observation]]


def of_outputs(sides: Sides, at: tuple[Places, Places]) -> tuple[Vector, Vector] | None:
    """None if the runs return none of these positions, or have no sketches of them."""
    if len({seen.value.shape[-1:] for side in sides for seen in side}) > 1:
        return None
    real, shadow = (
        _common(sides, at, [[_output(s.value, true) for s in side] for side in sides])
        for true in (False, True)
    )
    if real is None or shadow is None:
        return None
    vectors = []
    for side, x, y in zip(sides, real, shadow, strict=True):
        # The counts are the whole tensor's. Only what the real run alone suffers from is carried over.
        broken = sum(max(0, seen.value.nonfinite[0] - seen.value.nonfinite[1]) for seen in side)
        scale = math.sqrt(x.shape[1])
        vectors.append(Vector(x / scale, y / scale, side[0].value.dtype, None, (broken, 0)))
    return vectors[0], vectors[1]


def of_boundaries(sides: Sides, at: tuple[Places, Places]) -> tuple[Array, Array] | None:
    if len({seen.value.shape[2:] for side in sides for seen in side}) > 1:
        return None
    return _common(sides, at, [[_boundary(seen.value) for seen in side] for side in sides])


def returned(seen: Observation, length: int) -> int:
    """How many of a call's last positions an output has sketches of."""
    grid = _output(seen.value, True)
    return grid.shape[1] if grid is not None and grid.shape[1] in (1, length) else 0


def _output(value: Value, true: bool) -> Array | None:
    """By row, position and projection. An output with one vector for each row is the last position's."""
    if value.sealed:
        return None
    if len(value.shape) == 2 or value.shape[1:-1] == (1,):
        found = value.shadow_rows if true else value.real_rows
    else:
        found = value.shadow_positions if true else value.real_positions
    return None if found is None else found.reshape(value.shape[0], -1, found.shape[1])


def _boundary(value: Value) -> Array | None:
    if len(value.shape) != 3:
        return None
    if value.positions is not None:
        return value.positions[..., None]
    # A row of one position has the same first projection as that position.
    rows = value.shadow_rows
    return rows[:, None, :1] if rows is not None and value.shape[:2] == (len(rows), 1) else None


def _common(
    sides: Sides, at: tuple[Places, Places], grids: list[list[Array | None]]
) -> tuple[Array, Array] | None:
    """Each grid holds the last positions of a call, or all of them."""
    joined = []
    for side, places, parts in zip(sides, at, grids, strict=True):
        present = [grid for grid in parts if grid is not None]
        lengths = {seen.value.shape[1] for seen in side if len(seen.value.shape) == 3}
        if (
            len(present) < len(parts)
            or len({g.shape[1] for g in present}) > 1
            or lengths - {1, places.length}
        ):
            return None
        grid = np.concatenate(present)
        # All rows may share one, as they do a table of positions.
        rows = places.rows if len(grid) > 1 else np.zeros_like(places.rows)
        if rows.max(initial=0) >= len(grid):
            return None
        columns = places.columns - (places.length - grid.shape[1])
        if not lengths and places.last is not None:
            columns = np.where(places.last, 0, -1)  # one vector for a row needs all its tokens
        joined.append((grid, rows, columns))
    kept = (joined[0][2] >= 0) & (joined[1][2] >= 0)
    x, y = (grid[rows[kept], columns[kept]] for grid, rows, columns in joined)
    return (x, y) if kept.any() else None

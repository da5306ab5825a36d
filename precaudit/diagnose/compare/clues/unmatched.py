"""The outputs of calls whose arguments have no match in the other run."""

import math
from dataclasses import replace

import numpy as np

from precaudit.diagnose.compare.match import alignment, gaps
from precaudit.diagnose.compare.match.alignment import Match, Part
from precaudit.diagnose.compare.match.gaps import Vector
from precaudit.diagnose.compare.match.results import Result, StepResults
from precaudit.records.values import Kind


def differing_outputs(step: StepResults) -> list[Result]:
    """Those that disagree when the calls are paired in their order.

    Nothing says that they ought to agree. They only show where to look for other inputs.
    """
    found: list[Result] = []
    if step.alignment.by_token:
        return found  # decoding goes on with other tokens once rounding has changed one
    for module in dict.fromkeys(part.module for part in step.alignment.left[0]):
        ours, theirs = ([part for part in parts if part.module == module] for parts in step.alignment.left)
        if not theirs or _shared_rows(ours, theirs):
            continue
        for first, second in zip(ours, theirs, strict=False):
            for name, x, y in Match([first], [second]).observations(Kind.OUTPUT):
                pair = Vector.of(x[0].value), Vector.of(y[0].value)
                gap = gaps.between(*pair)
                if not gaps.comparable(x[0].value, y[0].value):
                    gap = replace(gap, real=math.inf, shadow=math.inf, identical=False)
                if not gap.agrees:
                    found.append(Result(Kind.OUTPUT, name, step.step, x, y, gap, pair))
    return found


def _shared_rows(ours: list[Part], theirs: list[Part]) -> list[np.ndarray] | None:
    """If one run reads all the other's rows and further ones: where each run has the shared ones."""
    keys = alignment.row_keys(ours, theirs)
    if keys is None or len(keys[0]) == len(keys[1]):
        return None
    few, many = sorted(keys, key=len)
    if not np.isin(few, many).all():
        return None
    return [np.intersect1d(few, key, return_indices=True)[2] for key in keys]


def at_shared_rows(step: StepResults) -> list[Result]:
    """Where one run reads some of the other's rows: the outputs at those rows, if all of them agree."""
    ours, theirs = step.alignment.left
    one_model = len({part.module for part in (*ours, *theirs)}) == 1
    if not (ours and theirs and one_model) or (orders := _shared_rows(ours, theirs)) is None:
        return []
    found = []
    for name, x, y in Match(ours, theirs).observations(Kind.OUTPUT):
        values = [seen.value for seen in (*x, *y)]
        if any(value.shadow_rows is None for value in values):
            continue  # such as a mean, which is over other rows
        first, second = gaps.stacked(values[: len(x)], orders[0]), gaps.stacked(values[len(x) :], orders[1])
        if first is None or second is None or not (gap := gaps.between(first, second)).agrees:
            return []
        found.append(Result(Kind.OUTPUT, name, step.step, x, y, gap, (first, second), "the rows in common"))
    return found

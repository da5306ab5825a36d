"""The outputs of calls whose arguments have no match in the other run."""

import math
from dataclasses import replace

from precaudit.diagnose.compare.match import alignment, gaps
from precaudit.diagnose.compare.match.alignment import Match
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
        if not theirs or _is_one_among_the_other(ours, theirs):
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


def _is_one_among_the_other(ours: list[alignment.Part], theirs: list[alignment.Part]) -> bool:
    """Whether one run reads all the other's rows, and further ones."""
    keys = alignment.row_keys(ours, theirs)
    if keys is None or len(keys[0]) == len(keys[1]):
        return False
    few, many = sorted(keys, key=len)
    return alignment.shared_rows(few, many)[0] == len(few)

"""The decision table, row by row, and what holds over all evidence."""

from dataclasses import fields
from enum import Enum
from itertools import product

import pytest

from precaudit.diagnose.compare.decide import Evidence, Ground, Kernels, Match, Shadows, Tainted, decide
from precaudit.records.comparison import EQUIVALENT

PART = {"shadows": Shadows.PART}
EXPLAINED = {**PART, "tainted": Tainted.EXPLAINS}
ROWS = [
    ({"compared": False}, "undetermined", "none", Ground.RESULTS),
    ({"equal_bits": True, "as_untraced": False}, "undetermined", "none", Ground.PATH),
    ({"equal_bits": True, "finished": False}, "undetermined", "none", Ground.ENDING),
    ({"equal_bits": True}, "identical", "bits", Ground.RESULTS),
    ({"equal_bits": True, **PART}, "identical", "bits", Ground.RESULTS),
    ({"drifted": True}, "different_inputs", "shadows", Ground.WINDOW),
    ({"shadows": Shadows.MISSING}, "undetermined", "none", Ground.SHADOWS),
    ({**PART, "inputs": Match.DIFFERENT}, "different_inputs", "shadows", Ground.INPUTS),
    (
        {**PART, "inputs": Match.DIFFERENT, "draws": Match.DIFFERENT},
        "different_inputs",
        "shadows",
        Ground.INPUTS,
    ),
    ({**PART, "draws": Match.DIFFERENT}, "different_randomness", "shadows", Ground.DRAWS),
    ({**PART, "draws": Match.UNKNOWN}, "undetermined", "none", Ground.DRAWS),
    ({**PART, "inputs": Match.UNKNOWN}, "undetermined", "none", Ground.INPUTS),
    (PART, "different_math", "shadows", Ground.SHADOWS),
    ({**PART, "kernels": Kernels.UNCHECKED}, "different_math", "shadows", Ground.SHADOWS),
    ({"shadows": Shadows.CLOSE, "other_arguments": True}, "different_math", "shadows", Ground.SHADOWS),
    ({"kernels": Kernels.FAULTY}, "different_math", "shadows", Ground.KERNELS),
    ({**EXPLAINED, "kernels": Kernels.FAULTY}, "different_math", "shadows", Ground.KERNELS),
    ({**PART, "tainted": Tainted.MAYBE}, "undetermined", "none", Ground.TAINT),
    ({"shadows": Shadows.CLOSE}, "undetermined", "none", Ground.SHADOWS),
    ({"kernels": Kernels.UNCHECKED}, "undetermined", "none", Ground.KERNELS),
    ({**EXPLAINED, "kernels": Kernels.UNCHECKED}, "undetermined", "none", Ground.KERNELS),
    ({"finished": False}, "undetermined", "none", Ground.ENDING),
    ({}, "reduction_order", "shadows", Ground.SHADOWS),
    ({"narrower": True}, "reduced_precision", "shadows", Ground.SHADOWS),
    (EXPLAINED, "reduction_order", "structure", Ground.TAINT),
    ({**EXPLAINED, "narrower": True}, "reduced_precision", "structure", Ground.TAINT),
]


@pytest.mark.parametrize(("facts", "verdict", "basis", "ground"), ROWS)
def test_each_row(facts, verdict, basis, ground):
    assert decide(Evidence(**facts)) == (verdict, basis, ground)


def test_rounding_needs_all_three_terms_whatever_else_is_known():
    choices = [list(f.type) if issubclass(f.type, Enum) else [False, True] for f in fields(Evidence)]
    rounding = 0
    for evidence in (Evidence(*values) for values in product(*choices)):
        decision = decide(evidence)
        assert (decision.verdict == "undetermined") == (decision.basis == "none")
        if decision.verdict in EQUIVALENT and not evidence.equal_bits:
            rounding += 1
            assert evidence.kernels is Kernels.SOUND and evidence.finished
            assert evidence.inputs is Match.SAME and evidence.draws is Match.SAME
            assert evidence.shadows is Shadows.AGREE or decision.basis == "structure"
    assert rounding

"""Triton's twin of the scans, in the interpreter, against their definition in torch."""

import math
import os
import subprocess
import sys
from dataclasses import astuple
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves

from precaudit.capture.scan import elements, twins, whole
from precaudit.numerics import sketch

pytest.importorskip("triton")
twin = twins.load("triton_twin")

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
LENGTHS = [1, 1023, 1025, 3 * 8192 + 5]
"""The last takes three programs, each of several blocks."""
PAIRS = [
    (1.5, 1.25),
    (-math.inf, -math.inf),
    (math.inf, -math.inf),
    (math.inf, 1e300),
    (math.nan, math.nan),
    (math.nan, 1),
    (0, math.nan),
    ("lowest", "lowest"),
]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy, on infinities


def vectors(length, dtype, pair):
    """Positive values, so that a padding of zeros would show in the extremes."""
    true = torch.rand(length, dtype=torch.float64, generator=torch.Generator().manual_seed(length)) + 1
    real = true.to(dtype)
    real[-1], true[-1] = (torch.finfo(dtype).min if x == "lowest" else x for x in pair)
    return real, true


def meaning(table):
    whole._fold(found := whole.Whole(), [table])
    return [*tree_leaves(astuple(found)), *table[:, 4:6].amin(0).tolist(), *table[:, 6:].amax(0).tolist()]


@pytest.mark.parametrize("pair", PAIRS, ids=str)
@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_kernels_equal_their_definitions(dtype, length, pair):
    real, true = vectors(length, dtype, pair)
    expected = meaning(whole.figures(real, true))
    assert meaning(twin.figures(real, true)) == pytest.approx(expected, rel=1e-12, abs=0, nan_ok=True)
    (wide, sums), (defined, defined_sums) = (
        twin.cleaned(real[None]),
        elements.cleaned(real[None], twins.Twins()),
    )
    assert wide.equal(defined)
    torch.testing.assert_close(sums.sum(1), defined_sums.sum(1), rtol=1e-12, atol=0)
    moments = (each.moments(real[None], true[None]).sum(1) for each in (twin, elements))
    torch.testing.assert_close(*moments, rtol=1e-12, atol=0, equal_nan=True)
    if dtype is not torch.float64 and not real.isnan().any():  # each device gives a NaN bits of its own
        assert_same_hashes(real)


def assert_same_hashes(real):
    narrower = (torch.float16, torch.bfloat16) if real.dtype is torch.float32 else ()
    for dtypes in {(real.dtype,), (real.dtype, *narrower)}:
        (words, (bag,)), (defined, bags) = (each.hashes(real[None], dtypes) for each in (twin, elements))
        assert [sketch.digest_of(words[d]) for d in dtypes] == [sketch.digest_of(defined[d]) for d in dtypes]
        assert bag == sum(bags)


def test_the_hashes_round_ties_as_torch_does():
    words = torch.arange(-(1 << 15), 1 << 15, 37).short()
    for dtype in (torch.float16, torch.bfloat16):
        ties = (words.view(dtype).double() + (words + 1).view(dtype).double()).div(2).float()
        assert_same_hashes(ties[ties.isfinite()])


def test_one_wrong_element_shows_wherever_it_is():
    true = torch.ones(5 * 8192, dtype=torch.float64)
    for position in (0, 1023, 1024, 20_000, len(true) - 1):
        real = true.bfloat16().index_fill(0, torch.tensor(position), 0)
        assert twin.figures(real, true)[:, 3].max() == 1


def test_a_twin_that_is_wrong_is_not_taken(monkeypatch):
    cpu, figures = torch.device("cpu"), twin.figures
    assert all(twin.works(cpu, dtype) for dtype in DTYPES)
    monkeypatch.setattr(twin, "figures", lambda real, true: figures(real[:-1], true[:-1]))
    assert twins._proven.__wrapped__(cpu, torch.float32) is None
    monkeypatch.setattr(twin, "figures", lambda real, true: 1 / 0)
    assert twins._proven.__wrapped__(cpu, torch.float32) is None


def test_the_kernels_compile_for_an_h100(tmp_path):
    plain = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compiled_scan.py")]
    done = subprocess.run(
        command, env=plain | {"TRITON_CACHE_DIR": str(tmp_path)}, capture_output=True, text=True
    )
    assert done.stdout.split() == ["cubin"] * 16, done.stderr

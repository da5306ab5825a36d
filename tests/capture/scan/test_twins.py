"""numba's twin of the scans gives the answers of their definition in torch."""

import gc
import math
import threading
from dataclasses import asdict, astuple

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import precaudit
from precaudit import _torch
from precaudit.capture.devices.staging import Staging
from precaudit.capture.scan import summaries, twins, whole

LARGE = twins.WORTHWHILE_FROM
SEVERAL_CHUNKS = 9 * LARGE + 3
SUMS = ("real", "shadow", "shadow_rows", "total", "length")
WAVES = ("real_waves", "shadow_waves", "mass")


def every_rounding_case():
    """Each finite fp16 and bf16 number below 1e30, the tie above it, and the neighbours of both."""
    words = torch.arange(-(1 << 15), 1 << 15).short()
    found = []
    for dtype in (torch.float16, torch.bfloat16):
        x, above = (w.view(dtype).double() for w in (words, words + 1))
        found += [x.float(), ((x + above) / 2).float()]
    x = torch.cat([*found, torch.tensor([65520.0, -65520.0])])
    x = x[x.abs() < 1e30]
    return torch.cat([x, x.nextafter(x + math.inf), x.nextafter(x - math.inf), torch.zeros(1024)])


def with_one(value):
    return torch.randn(LARGE).index_fill(0, torch.tensor(5000), value)


def misaligned():
    return torch.frombuffer(bytearray(4 * LARGE + 5), dtype=torch.float32, offset=5).normal_()


CASES = {
    "roundings": (every_rounding_case, None, True),
    "a tail": (lambda: torch.randn(LARGE + 7), None, True),
    "several chunks": (lambda: torch.randn(SEVERAL_CHUNKS), None, True),
    "few enough to keep": (lambda: torch.randn(16, 16), None, True),
    "a scalar": (lambda: torch.tensor(0.1), None, True),
    "one element with a stride": (lambda: torch.randn(8)[3::8], None, True),
    "less than a row": (lambda: torch.randn(257), None, True),
    "nothing": (lambda: torch.randn(0, 3), None, False),
    "a transpose": (lambda: torch.randn(1031, 517).T, None, True),
    "a shard": (lambda: torch.randn(512, 1024), ((1024, 1024), (512, 0)), True),
    "a shard that starts within a row": (lambda: torch.randn(LARGE), ((2 * LARGE,), (100,)), False),
    "an odd address": (misaligned, None, True),
    "NaN": (lambda: with_one(math.nan), None, False),
    "a mask": (lambda: with_one(torch.finfo().min), None, False),
}


@pytest.fixture
def both_scans(monkeypatch):
    """Makes a value with numba and without, and says whether numba took every pass."""
    pytest.importorskip("numba")
    compiled, taken = twins.load("numba_twin"), []

    def noting(work):
        return lambda *args: taken.append(found := work(*args)) or found

    for name in ("scan", "digest", "project_rows", "wave_products", "moments"):
        monkeypatch.setattr(compiled, name, noting(getattr(compiled, name)))

    def make(summarise, sums=SUMS):
        monkeypatch.setattr(twins, "WORTHWHILE_FROM", 0)
        fast = asdict(summarise(summaries.Summaries(twins.Twins(), Staging()))())
        monkeypatch.setattr(twins, "WORTHWHILE_FROM", math.inf)
        plain = asdict(summarise(summaries.Summaries(twins.Twins(), Staging()))())
        size = max(
            (np.abs(v).max(initial=0) for k, v in plain.items() if k in sums and v is not None), default=0
        )
        for name in sums:
            x, y = fast.pop(name), plain.pop(name)
            assert (x is None) == (y is None)
            if y is not None:
                np.testing.assert_allclose(x, y, rtol=0, atol=1e-13 * size)
        np.testing.assert_equal(fast, plain)
        return bool(taken) and all(found is not None for found in taken)

    return make


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("identity", [False, True])
def test_the_compiled_scan_equals_the_torch_one(case, identity, both_scans):
    make, shard, compiles = CASES[case]
    x = make()
    shadow = x.double() * (1 + 1e-7)
    assert (
        both_scans(lambda s: s.summarise(x, shadow, identity=identity, bag=identity, shard=shard)) == compiles
    )


@pytest.mark.parametrize(
    "value", [1.0, 1 + 2.0**-7, 1 + 2.0**-8, 1 + 2.0**-11, 2.0**-24, 2.0**-25, 3 * 2.0**-25, 65504.0, 65536.0]
)
@pytest.mark.parametrize("index", [0, 4095, 4096])
def test_the_compiled_scan_knows_which_formats_fit(value, index, both_scans):
    x = torch.zeros(5000).index_fill(0, torch.tensor(index), -value)
    assert both_scans(lambda s: s.summarise(x, x, identity=True))


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.int64, torch.complex128])
@pytest.mark.parametrize("shape", [(), (3,), (1024,), (33, 65), (SEVERAL_CHUNKS,)])
def test_the_compiled_digest_equals_the_torch_one(dtype, shape, both_scans):
    x = (torch.randn(shape) * 9 + 0.5).to(dtype).t()
    assert both_scans(lambda s: s.fingerprint(x))


@pytest.mark.parametrize(
    ("make", "compiles"),
    [
        (lambda: torch.randn(4, 16, 28, 28), True),
        (lambda: torch.randn(4, 1100, 1000), True),
        (lambda: torch.randn(4, 100), False),
        (lambda: with_one(-math.inf).view(4, -1), False),
    ],
)
def test_the_compiled_boundary_equals_the_torch_one(make, compiles, both_scans):
    x = make()
    assert both_scans(lambda s: s.boundary(x, x.double(), 4), (*SUMS, *WAVES)) == compiles


@pytest.mark.parametrize(
    ("make", "compiles"),
    [
        (lambda: torch.randn(2, 128, 29 * 41), True),
        (lambda: torch.randn(4, 1100, 1000), True),
        (lambda: torch.randn(4, 100), False),
        (lambda: torch.randn(4, 8192).bfloat16(), False),
        (lambda: misaligned().view(4, -1), True),
        (lambda: with_one(math.nan).view(4, -1), False),
        (lambda: with_one(torch.finfo().min).view(4, -1), False),
    ],
)
def test_the_compiled_row_sketches_equal_the_torch_ones(make, compiles, both_scans):
    x = make()
    shadow = x.double() * (1 + 1e-7)
    assert both_scans(lambda s: s.summarise(x, shadow, rows=len(x)), (*SUMS, "real_rows")) == compiles


LAYOUTS = {
    "a scalar": (lambda: torch.tensor(0.1), True),
    "a vector": (lambda: torch.randn(1031), True),
    "several chunks and tiles": (lambda: torch.randn(3, 700, 2051), True),
    "a convolution's weight": (lambda: torch.randn(64, 32, 3, 3), True),
    "an odd address": (lambda: misaligned().view(512, -1), True),
    "a transpose": (lambda: torch.randn(40, 50).T, True),
    "bf16": (lambda: torch.randn(40, 50).bfloat16(), False),
    "NaN": (lambda: with_one(math.nan).view(512, -1), False),
    "a mask": (lambda: with_one(torch.finfo().min).view(512, -1), False),
}


@pytest.mark.parametrize("case", LAYOUTS)
def test_the_compiled_waves_equal_the_torch_ones(case, both_scans):
    make, compiles = LAYOUTS[case]
    x = make()
    shadow = x.double() * (1 + 1e-7)
    assert both_scans(lambda s: s.summarise(x, shadow, waves=True), (*SUMS, *WAVES)) == compiles


@pytest.mark.parametrize("case", ["a scalar", "several chunks and tiles", "an odd address", "a transpose"])
def test_the_compiled_moments_equal_the_torch_ones(case, both_scans):
    weights = LAYOUTS[case][0]()
    shadow = torch.randn(weights.shape, dtype=torch.float64)
    real = shadow.float()
    assert both_scans(lambda s: s.summarise(real, shadow, weights=weights), (*SUMS, "moments"))


@pytest.mark.parametrize("case", LAYOUTS)
@pytest.mark.parametrize("last", [1 + 1e-7, -3.0, math.inf, math.nan])
def test_the_compiled_error_of_every_element_equals_the_torch_one(case, last, monkeypatch):
    pytest.importorskip("numba")
    monkeypatch.setattr(twins, "WORTHWHILE_FROM", 0)
    real = LAYOUTS[case][0]()
    shadow = real.double() * (1 + 1e-7)
    shadow[(-1,) * real.dim()] *= last
    assert twins.load("numba_twin").whole_error(*whole.flattened(real, shadow))
    fast, plain = whole.Scanner(twins.Twins(), Staging()).scan(real, shadow), whole.Whole(nbytes=real.nbytes)
    whole._fold(plain, [whole.figures(*whole.flattened(real, shadow))])
    assert tree_leaves(astuple(fast)) == pytest.approx(
        tree_leaves(astuple(plain)), rel=1e-11, abs=0, nan_ok=True
    )


@pytest.mark.parametrize("enabled", [False, True])
def test_a_trace_leaves_the_garbage_collector_as_it_was(enabled):
    gc.enable() if enabled else gc.disable()
    try:
        with precaudit.trace(quiet=True):
            torch.ones(3).tanh()
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_a_sketch_does_not_depend_on_the_number_of_threads(set_threads):
    x, found = torch.randn(SEVERAL_CHUNKS), []
    for threads in (1, 3):
        set_threads(threads)
        made = summaries.Summaries(twins.Twins(), Staging())
        found.append(asdict(made.summarise(x, x.double(), identity=True, bag=True)()))
    np.testing.assert_equal(*found)


def test_torchs_threads_share_a_pass_and_its_error_reaches_the_caller(set_threads):
    set_threads(2)
    order, threads = zip(*_torch.parallel_map(lambda i: (i, threading.get_ident()), range(6)), strict=True)
    assert order == tuple(range(6)) and len(set(threads)) == 2
    with pytest.raises(ZeroDivisionError):
        _torch.parallel_map(lambda i: 1 / (i - 5), range(6))


@pytest.mark.parametrize(
    ("own_only", "affordable", "loads"), [(False, False, True), (True, False, False), (True, True, True)]
)
def test_own_only_loads_numba_only_for_a_large_model(own_only, affordable, loads, monkeypatch):
    loaded = set()
    monkeypatch.setattr(twins, "load", loaded.add)
    monkeypatch.setattr(twins, "AFFORDABLE_FROM", LARGE if affordable else LARGE + 1)
    model = torch.nn.Linear(1024, LARGE // 1024)
    with precaudit.trace(model, quiet=True, own_only=own_only):
        y = model(torch.randn(4, 1024))
        for _ in range(100):
            y = y.tanh()
        y.sum().backward()
    assert loaded == ({"numba_twin"} if loads else set())


def test_a_scanned_weight_can_still_be_resized():
    model = torch.nn.Linear(1024, LARGE // 1024)
    with precaudit.trace(model, quiet=True):
        model(torch.randn(1, 1024)).sum().backward()
    assert model.weight.untyped_storage().resizable() and model.weight.grad.untyped_storage().resizable()


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_opposite_infinities_in_a_large_tensor_raise_no_numpy_warning():
    x = torch.randn(SEVERAL_CHUNKS)
    x[3], x[9], x[-1], x[-1025] = math.inf, -math.inf, math.inf, -math.inf
    with np.errstate(all="raise"), precaudit.trace(quiet=True) as run:
        x.abs()
    assert len(run.ops) == 1 and not run.unaudited

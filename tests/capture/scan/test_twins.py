"""The fast ways to summarise and to tally give the answers of the plain ways."""

import gc
import math
import threading
import weakref
from contextlib import ExitStack
from dataclasses import asdict

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

import precaudit
from precaudit.capture.measure import batched, columns, tally
from precaudit.capture.record import builder
from precaudit.capture.scan import summaries, twins, whole
from precaudit.numerics import sketch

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
    compiled, taken = twins.load("scan.numba_twin"), []

    def noting(work):
        return lambda *args: taken.append(found := work(*args)) or found

    for name in ("scan", "digest", "project_rows", "wave_products", "moments"):
        monkeypatch.setattr(compiled, name, noting(getattr(compiled, name)))

    def make(summarise, sums=SUMS):
        monkeypatch.setattr(twins, "WORTHWHILE_FROM", 0)
        fast = asdict(summarise(summaries.Summaries(twins.NumbaTwins()))())
        monkeypatch.setattr(twins, "WORTHWHILE_FROM", math.inf)
        plain = asdict(summarise(summaries.Summaries(twins.NumbaTwins()))())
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
    "a transpose": (lambda: torch.randn(40, 50).T, False),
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
    assert both_scans(lambda s: s.with_moments(s.fingerprint(shadow), shadow, weights), ("moments",))


@pytest.mark.parametrize("case", LAYOUTS)
@pytest.mark.parametrize("last", [1 + 1e-7, -3.0, math.inf, math.nan])
def test_the_compiled_error_of_every_element_equals_the_torch_one(case, last, monkeypatch):
    pytest.importorskip("numba")
    monkeypatch.setattr(twins, "WORTHWHILE_FROM", 0)
    real = LAYOUTS[case][0]()
    shadow = real.double() * (1 + 1e-7)
    shadow[(-1,) * real.dim()] *= last
    assert (twins.load("scans").whole_error(*whole.flattened(real, shadow)) is None) == (case == "bf16")
    fast, plain = whole.measure(real, shadow, twins.NumbaTwins()), whole.measure(real, shadow)
    assert fast == pytest.approx(plain, rel=1e-11, abs=0, nan_ok=True)


@pytest.mark.parametrize("enabled", [False, True])
def test_a_trace_leaves_the_garbage_collector_as_it_was(enabled):
    gc.enable() if enabled else gc.disable()
    try:
        with precaudit.trace(quiet=True):
            torch.ones(3).tanh()
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_a_sketch_does_not_depend_on_the_number_of_threads(monkeypatch):
    x, found = torch.randn(SEVERAL_CHUNKS), []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        found.append(
            asdict(
                summaries.Summaries(twins.NumbaTwins()).summarise(x, x.double(), identity=True, bag=True)()
            )
        )
    np.testing.assert_equal(*found)


def test_a_scan_needs_no_new_thread(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    x = torch.randn(SEVERAL_CHUNKS)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert summaries.Summaries(twins.NumbaTwins()).fingerprint(x)().digest == sketch.digest(x)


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
    assert loaded == ({"scans", "columns"} if loads else set())


def test_a_scanned_weight_can_still_be_resized():
    model = torch.nn.Linear(1024, LARGE // 1024)
    with precaudit.trace(model, quiet=True):
        model(torch.randn(1, 1024)).sum().backward()
    assert model.weight.untyped_storage().resizable() and model.weight.grad.untyped_storage().resizable()


@pytest.mark.parametrize("mode", ["fp32", "tf32", "bf16"])
@pytest.mark.parametrize("own_only", [False, True])
def test_a_record_does_not_depend_on_its_batch(mode, own_only, monkeypatch):
    pairs = []

    def both_ways(samples, _):
        together = tally.tally(samples)
        alone = [tally.tally([sample])[0] for sample in sorted(samples, key=lambda sample: sample.node)]
        pairs.extend(zip(*(sorted(found, key=place) for found in (together, alone)), strict=True))
        return together

    def place(record):
        return record.node, record.output

    monkeypatch.setattr(builder, "tally", both_ways)
    w = torch.randn(32, 1)
    with precaudit.trace(quiet=True, own_only=own_only), precaudit.precision(mode):
        for n in (1, 2, 7, 9, 63, 65, 300, 600, 1000):
            y = (torch.randn(n, 32) @ w).exp() + 1
            (-y).mul_(1.5).log()
            y.add_(1e-9).half().mul(1e-7)
    assert len(pairs) > 50
    assert_alike(pairs)


def assert_alike(pairs):
    def figures(record):
        fields = asdict(record)
        for stats in filter(None, (fields["own"], fields["total"])):
            stats["bits"] = 2 ** stats["bits"]  # a logarithm near zero has no relative accuracy
        return tree_leaves(fields)

    for fast, plain in pairs:
        assert figures(fast) == [
            pytest.approx(x, rel=1e-11, abs=0, nan_ok=True) if isinstance(x, float) else x
            for x in figures(plain)
        ]


def awkward_ops(dtype):
    """Ordinary, vanishing, overflowing and lost results, of lengths on both sides of each limit."""
    torch.manual_seed(0)
    for shape in ((), (1,), (7, 9), (64, 64), (4097,), (30, 20, 3, 3)):
        for size in (1.0, 1e-7, 1e-30, 300.0, 1e25, 1e-170):
            x, y = ((torch.randn(shape, dtype=torch.float64) * size).to(dtype) for _ in range(2))
            if len(shape) == 4:
                x, y = (t.contiguous(memory_format=torch.channels_last) for t in (x, y))
            (x * y).relu().sqrt().add_(1).addcdiv_(x, y, value=0.1).sum()
            x.lerp_(y, 1e-3).add_(size * 1e-9)
            torch._foreach_mul_([x, y], [0.5, 3.0])
            torch._foreach_add([x, y], [y, x], alpha=2)
            torch._foreach_mul([x, y], torch.tensor(0.3, dtype=dtype))

            for zero in (0.0, -0.0):
                x / zero
            if len(shape) == 2:
                x.T.tanh() - y.T
                x[::2].mul_(x[::2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("own_only", [False, True])
def test_the_compiled_statistics_equal_the_torch_ones(dtype, own_only, monkeypatch):
    pytest.importorskip("numba")
    pairs, slow, in_torch = [], [], columns.columns

    def both_ways(samples, _):
        plain = [tally.tally([sample])[0] for sample in samples]
        with monkeypatch.context() as patch:
            patch.setattr(twins, "WORTHWHILE_FROM", 0)
            patch.setattr(columns, "columns", lambda *args: slow.append(1) or in_torch(*args))
            pairs.extend(zip([tally.tally([sample])[0] for sample in samples], plain, strict=True))
            together = {(op.node, op.output): op for op in tally.tally(samples[::5])}
        pairs.extend((together[op.node, op.output], op) for op in plain[::5])
        return plain

    monkeypatch.setattr(builder, "tally", both_ways)
    with precaudit.trace(quiet=True, own_only=own_only) as run:
        awkward_ops(dtype)
    assert not run.unaudited and 0 < len(slow) < 0.7 * len(run.ops)
    assert_alike(pairs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("own_only", [False, True])
def test_ops_measured_together_get_the_records_that_they_would_alone(dtype, own_only, monkeypatch):
    runs, joined, samples = [], [], batched.Batch.samples
    monkeypatch.setattr(batched.Batch, "samples", lambda b: joined.append(len(b.results)) or samples(b))
    for _ in range(2):
        with precaudit.trace(quiet=True, own_only=own_only) as run:
            awkward_ops(dtype)
        runs.append(run)
        monkeypatch.setattr(batched, "take", lambda *_: None)
    assert max(joined) > 20 and not runs[0].unaudited
    assert_alike(zip(runs[0].ops, runs[1].ops, strict=True))


def test_a_failed_reference_of_joined_ops_is_listed(monkeypatch):
    monkeypatch.setattr(batched.Batch, "samples", lambda batch: 1 / 0)
    with precaudit.trace(quiet=True) as run:
        torch.ones(3).tanh().sum()
    assert [op.site.op for op in run.ops] == ["aten.ones", "aten.sum"]
    assert [(gap.site.op, "ZeroDivisionError" in gap.reason) for gap in run.unaudited] == [
        ("aten.tanh", True)
    ]


def test_a_waiting_op_keeps_no_tensor_of_the_run_alive():
    with precaudit.trace(quiet=True):
        x = torch.ones(5)
        y = x.tanh()
        storages = [weakref.ref(t.untyped_storage()) for t in (x, y)]
        del x, y
        assert [storage() for storage in storages] == [None, None]


def test_a_waiting_op_is_judged_in_the_denormal_mode_that_it_ran_in():
    x = torch.full((8,), 1e-40)
    with precaudit.trace(quiet=True) as run:
        try:
            torch.set_flush_denormal(True)
            x * 1e10
        finally:
            torch.set_flush_denormal(False)
    assert run.ops[0].own.rel < 1e-7 and not run.findings


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_opposite_infinities_in_a_large_tensor_raise_no_numpy_warning():
    x = torch.randn(SEVERAL_CHUNKS)
    x[3], x[9], x[-1], x[-1025] = math.inf, -math.inf, math.inf, -math.inf
    with np.errstate(all="raise"), precaudit.trace(quiet=True) as run:
        x.abs()
    assert len(run.ops) == 1 and not run.unaudited


def test_a_function_that_starts_a_trace_and_returns_frees_its_tensors():
    def start(stack):
        batch = torch.ones(3)
        stack.enter_context(precaudit.trace(quiet=True))
        return weakref.ref(batch)

    with ExitStack() as stack:
        assert start(stack)() is None

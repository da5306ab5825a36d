"""A GPU's samples take another way to their records than the CPU's, and must end up the same."""

import math
import sys
import weakref
from contextlib import nullcontext
from dataclasses import asdict, astuple

import numpy as np
import pytest
import standin
import torch
import torch.nn.functional as F
from cuda_kit import reasons, standin_only
from torch import nn
from torch.utils._pytree import tree_leaves

import precaudit
from precaudit.capture.devices import staging
from precaudit.capture.dispatch import plan
from precaudit.capture.measure import ledger, reference, setups
from precaudit.capture.record import builder
from precaudit.capture.scan import batches, elements, whole
from precaudit.numerics.rounding import difference
from precaudit.numerics.stats import ratio

pytestmark = pytest.mark.cuda

LIMITS = (
    (setups, "MOST_SENT"),
    (batches, "SENT_WHOLE"),
    (whole, "SENT_WHOLE"),
    (ledger, "_LONGEST_SENT"),
)
"""The sizes up to which work is done on the host."""


def flattened(value, path=""):
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, (dict, list, tuple)):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, item in items for key, leaf in flattened(item, f"{path}/{name}").items()}


def agree(a, b):
    if not isinstance(a, float) or not isinstance(b, float):
        return a == b
    return math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-12) or (math.isnan(a) and math.isnan(b))


def figures(device, dtype, **options):
    """Of a step in which both devices run the same ops, and a few results that are not finite."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Softplus(), nn.Flatten(), nn.Linear(800, 96)
    model = nn.Sequential(*layers, nn.LayerNorm(96), nn.GELU(), nn.Linear(96, 10)).to(device, dtype)
    x, y = torch.randn(64, 3, 12, 12).to(device, dtype), torch.randint(10, (64,)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    with precaudit.trace(model, quiet=True, **options) as run:
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        (x * 90).exp().transpose(0, 3).sum(0).mul(0)
        for fill in (-torch.inf, torch.finfo(dtype).min):
            precaudit.watch(f"masked by {fill}", (x / 3).repeat(2, 1, 1, 1).masked_fill_(x[:1] > 1, fill))
    assert not run.unaudited, reasons(run)
    ops = {f"{i} {op.site.op}": asdict(op) for i, op in enumerate(run.ops)}
    for op in ops.values():
        del op["node"], op["site"], op["on_gpu"]
        if op["bound"] and dtype is not torch.float32:  # a GPU's 16-bit products are allowed other roundings
            op["bound"] = op["bound"]["terms"]
    seen = {f"{i} {o.name}": asdict(o.value) for i, o in enumerate(run.record.observations)}
    largest = [run.record.nodes[op.node].largest for op in run.ops]
    return flattened({"ops": ops, "seen": seen, "largest": largest})


@standin_only
@pytest.mark.parametrize(
    ("where", "dtype", "options"),
    [
        ("by size", torch.float32, {}),
        ("by size", torch.bfloat16, {}),
        ("by size", torch.float32, {"own_only": True}),
        ("on the host", torch.float32, {}),
        ("on the host", torch.float32, {"exhaustive": True}),
        ("on the device", torch.float32, {}),
        ("in single kernels", torch.bfloat16, {}),
        ("on the device", torch.bfloat16, {"own_only": True}),
    ],
)
def test_the_records_are_those_of_the_cpu(where, dtype, options, monkeypatch):
    if where != "by size":
        # An op without a bound always gets an estimate on a device, and on the host only if it needs one.
        monkeypatch.setattr(reference, "is_unusual", lambda error, fmt: True)
        for module, name in LIMITS:
            monkeypatch.setattr(module, name, 1 << 30 if where == "on the host" else 256)
        for module in (whole, elements):
            monkeypatch.setattr(module, "_GPU_CHUNK", 10_000)
        monkeypatch.setattr(plan, "_plans", {})
    with standin.scans_as_single_kernels() if where == "in single kernels" else nullcontext():
        found, expected = figures("cuda", dtype, **options), figures("cpu", dtype, **options)
    pairs = {key: (found.get(key), expected.get(key)) for key in found | expected}
    differing = {key: pair for key, pair in pairs.items() if not agree(*pair)}
    assert len(pairs) > 5000 and not differing, list(differing.items())[:12]


@pytest.mark.parametrize(
    ("real", "true"),
    [
        ([1, 2, 3], [1, 2.5, 3]),
        ([0, 0], [0, 0]),
        ([0, 0], [0, 1]),
        ([-torch.inf, 2], [-torch.inf, 2.5]),
        ([torch.inf, 2], [1e300, 2]),
        ([torch.inf, 2], [-torch.inf, 2]),
        ([torch.nan, 2], [torch.nan, 2.5]),
        ([torch.nan, 2], [1, 2]),
        ([0, 2], [torch.nan, 2]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_scan_gives_the_error_of_the_whole(real, true, dtype, monkeypatch):
    monkeypatch.setattr(whole, "SENT_WHOLE", 0)
    real, true = torch.tensor(real, dtype=dtype), torch.tensor(true, dtype=torch.float64)
    found, expected = whole.measure(real.cuda(), true.cuda()), whole.measure(real, true)
    assert tree_leaves(astuple(found)) == pytest.approx(tree_leaves(astuple(expected)), nan_ok=True)
    errors, sizes = difference(real.double(), true).abs(), real.double().nan_to_num(0, 0, 0).abs()
    assert found.peak == ratio(errors.max(), sizes.max()) and found.largest == sizes.max()


def test_copies_keep_the_values_from_when_they_were_taken():
    copies, base = staging.Staging(), torch.randn(300, 200)
    views = [
        lambda t: t,
        lambda t: t.t(),
        lambda t: t[3::7, 5::3],
        lambda t: t[:, 9],
        lambda t: t[4, 4],
        lambda t: t[:0],
        lambda t: t[0].expand(5, -1),
        lambda t: t.conj(),
    ]
    pairs = []
    for dtype in (torch.bool, torch.bfloat16, torch.float32, torch.int32, torch.float64, torch.complex128):
        host = base.mul(9).round().to(dtype)
        tensor = host.cuda()
        with copies:
            pairs += [(copies.take(view(tensor)), view(host)) for view in views]
        tensor.zero_()
    copies.wait()
    assert all(found.is_cpu and found.dtype is true.dtype and found.equal(true) for found, true in pairs)


def test_flushing_subnormals_on_the_host_changes_no_record():
    x = torch.full((64,), 1e-20, device="cuda")
    try:
        with precaudit.trace(quiet=True) as run:
            x * x
            supported = torch.set_flush_denormal(True)
        assert (sys.float_info.min / 2 == 0) == supported
    finally:
        torch.set_flush_denormal(False)
    assert run.ops[0].symptoms.flushed == 0 and run.ops[0].own.rel < 1e-4


@pytest.mark.parametrize("size", [64, 5000, 50_000])
def test_a_buffer_from_inference_mode_serves_afterwards(size):
    x = torch.randn(size, device="cuda")
    with precaudit.trace(quiet=True) as run:
        with torch.inference_mode():
            x.exp()
        x.sin()
    assert [op.site.op for op in run.ops] == ["aten.exp", "aten.sin"] and not run.unaudited


def test_copies_that_fail_are_listed_and_give_no_record(monkeypatch):
    x = torch.randn(64, device="cuda")
    monkeypatch.setattr(staging._Buffer, "pack", lambda _: 1 / 0)
    with precaudit.trace(quiet=True) as run:
        x.exp()
    assert not run.ops and any("aten.exp: its values did not arrive" in reason for reason in reasons(run))


@standin_only
@pytest.mark.parametrize("exhaustive", [False, True])
def test_no_stream_reads_what_another_is_still_writing(exhaustive):
    tensors = [torch.randn(n, device="cuda") for n in (64, 200_000)]
    with standin.log() as log, precaudit.trace(quiet=True, exhaustive=exhaustive) as run:
        for x in tensors:
            with torch.cuda.stream(torch.cuda.Stream()):
                x.exp().argmax()
    assert len(run.ops) == 2 and not log.races()


@pytest.mark.parametrize("reading", [False, True])
def test_the_pinned_memory_is_bounded(reading, monkeypatch):
    """Also when results are kept, and when copies to the host wait between flushes."""
    x, kept, buffers, held = torch.randn(8192, device="cuda"), [], [], []
    make = staging._Buffer.__init__

    def noting(buffer, *args):
        make(buffer, *args)
        buffers.append(weakref.ref(buffer.host.untyped_storage()))
        held.append(sum(storage.nbytes() for ref in buffers if (storage := ref()) is not None))

    monkeypatch.setattr(staging._Buffer, "__init__", noting)
    monkeypatch.setattr(staging, "_LARGEST", 1 << 18)
    monkeypatch.setattr(builder, "_WAITING_BYTES", 1 << 20)
    with precaudit.trace(quiet=True) as run:
        for _ in range(150):
            kept.append(x.softmax(0))
            if reading:
                kept[-1].cpu()
    assert len(run.ops) >= 150 and len(buffers) > 100 and max(held) < 3 << 20

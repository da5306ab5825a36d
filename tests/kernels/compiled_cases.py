"""Twins compiled for an H100, and never launched. `test_twins.py` runs this file, without the interpreter."""

import os
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
import twin_kernels as kernels
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel
from triton.language.extra import libdevice
from triton.runtime.jit import JITFunction
from triton.tools.tensor_descriptor import TensorDescriptor

import precaudit
from precaudit.capture.triton import compiled
from precaudit.capture.triton.launch import Launch
from precaudit.capture.triton.twin import Twin
from precaudit.errors import Unsupported

SM_90 = GPUTarget("cuda", 90, 32)
X, SQUARE = torch.ones(4, 200), torch.ones(16, 16, dtype=torch.bfloat16)


@pytest.fixture(autouse=True)
def launches(monkeypatch, tmp_path):
    """The twins that would have been launched, each with its grid and arguments."""
    found = []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        compiled, "driver", SimpleNamespace(active=SimpleNamespace(get_current_target=lambda: SM_90))
    )
    monkeypatch.setattr(
        CompiledKernel, "__getitem__", lambda twin, grid: lambda *args: found.append((twin, grid, args))
    )
    return found


def run_twin(kernel, *args):
    launch = Launch(kernel, args, {"grid": (4,), "num_warps": 2})
    twin = Twin(launch)
    twin([storage.flat for storage in launch.storages])
    return twin.facts


@triton.jit
def with_libdevice(row):
    return libdevice.tanh(row.to(tl.float32)) + tl.sort(row) + tl.erf(row.to(tl.float32))


@triton.jit
def with_assembly(row):
    return tl.inline_asm_elementwise("ex2.approx.f32 $0, $1;", "=r,r", [row], tl.float32, True, 1)


@triton.jit
def annotated(tensors, factor: tl.float32):
    tl.store(tensors[1], tl.load(tensors[0]) * factor)


DESCRIPTOR = TensorDescriptor.from_tensor(SQUARE, [16, 16])
CASES = {
    "calls": (kernels.rms_forward, X.half(), X.half(), X, 200, 1e-6, tl.float16),
    "atomics": (kernels.column_sums, X, X, X, 200),
    "product": (kernels.product, SQUARE, SQUARE, SQUARE, 16),
    "descriptors": (kernels.through_descriptors, DESCRIPTOR, DESCRIPTOR),
    "own descriptors": (kernels.with_own_descriptors, X, X, 16),
    "fp32 only": (kernels.mapped, X, X, 200, kernels.precise),
    "libdevice": (kernels.mapped, X.bfloat16(), X, 200, with_libdevice),
    "tuples and annotations": (annotated, (X, X), 0.1),
    "random": (kernels.dropout, X, X, 200, 7),
}


@pytest.mark.parametrize("name", CASES)
def test_a_twin_computes_only_in_fp64_and_leaves_no_file(name, launches, tmp_path):
    facts = run_twin(*CASES[name])
    ((twin, grid, args),) = launches
    assert "f64" in twin.asm["ptx"] and "xf32" not in twin.asm["ttir"] and twin.asm["cubin"]
    assert grid == (4, 1, 1) and len(args) == len(CASES[name]) - 1
    assert all(x.dtype is torch.float64 for x in args if isinstance(x, torch.Tensor))
    assert (facts.draws, facts.tf32) == (name == "random", name == "product")
    assert not os.listdir(tmp_path)


def test_a_twin_is_compiled_once_and_keeps_its_facts(launches):
    first, second = (run_twin(*CASES["calls"]) for _ in range(2))
    assert launches[0][0] is launches[1][0] and first == second and first.narrowest.name == "fp16"


def test_the_users_own_fp64_launch_still_rounds():
    run_twin(kernels.mapped, X.double(), X.double(), 200, kernels.third)
    signature = {"x": "*fp64", "out": "*fp64", "width": "i32", "FUNCTION": "constexpr"}
    real = triton.compile(ASTSource(kernels.mapped, signature, {"FUNCTION": kernels.third}), SM_90)
    assert "xf32" in real.asm["ttir"] and not kernels.mapped.device_caches


@pytest.mark.parametrize(
    ("launch", "reason"),
    [
        ((kernels.mapped, X, X, 200, with_assembly), "inline assembly"),
        (
            (kernels.mapped, X, X, 200, kernels.by_bits),
            rf"bits of a float.*twin_kernels.py:{kernels.by_bits.fn.__code__.co_firstlineno + 2}",
        ),
        ((kernels.by_address, X, torch.zeros(1, dtype=torch.int64), 200), "pointer from an integer"),
    ],
)
def test_refusals(launch, reason, launches):
    for _ in range(2):  # the second time from memory
        with pytest.raises(Unsupported, match=reason):
            run_twin(*launch)
    assert not launches


def test_blocks_that_are_too_large_in_fp64(monkeypatch):
    def load(twin, grid):
        raise triton.OutOfResources(262144, 232448, "shared memory")

    monkeypatch.setattr(CompiledKernel, "__getitem__", load)
    with pytest.raises(Unsupported, match="too large for the GPU"):
        run_twin(*CASES["calls"])


def test_a_compiled_launch_is_intercepted(monkeypatch, launches):
    real = []
    monkeypatch.setattr(JITFunction, "run", lambda kernel, *args, **kwargs: real.append(args) or "handle")
    with precaudit.trace(quiet=True) as run:
        returned = kernels.mapped[(4,)](X, X, 200, kernels.third)
        kernels.mapped.run(X, X, 200, kernels.third, grid=(4,), warmup=True)
    assert returned == "handle" and len(real) == 2 and real[0][0] is X
    assert len(launches) == 1 and launches[0][2][0].data_ptr() != X.data_ptr() and not run.unaudited

"""An fp32 kernel that passes through 16 bits inside must fail both gates, which name the format."""

import itertools
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from common import traced_call

import precaudit
from precaudit.testing import assert_accurate

NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_numbers = itertools.count()


def as_a_function(dtype):
    class Silu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return F.silu(x).to(dtype).float()

    precaudit.register_rule(Silu)(F.silu)
    return lambda x: Silu.apply(x)


def as_an_op(dtype):
    @torch.library.custom_op(f"narrow::silu{next(_numbers)}", mutates_args=())
    def silu(x: torch.Tensor) -> torch.Tensor:
        return F.silu(x).to(dtype).to(x.dtype)

    return silu


def as_an_op_with_a_bound(dtype):
    silu = as_an_op(dtype)
    precaudit.register_rule(silu, scale=lambda x: (8, x.abs()))(lambda x: F.silu(x))
    return silu


@pytest.mark.parametrize("make", [as_a_function, as_an_op, as_an_op_with_a_bound])
@pytest.mark.parametrize("dtype", NAMES)
@pytest.mark.parametrize("size", [32, 1000])  # too few elements to tell noise from a fault, and enough
def test_assert_accurate(make, dtype, size):
    x = torch.randn(size, generator=torch.Generator().manual_seed(0))
    sound, narrow = make(torch.float32), make(dtype)
    assert_accurate(traced_call(lambda: sound(x * 1.1)))
    with pytest.raises(AssertionError, match=rf"(in|to) {NAMES[dtype]}"):
        assert_accurate(traced_call(lambda: narrow(x * 1.1)))


def test_the_marker(tmp_path):
    source = """
import pytest, torch, precaudit

class Silu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x * x.sigmoid()).bfloat16().float()

precaudit.register_rule(Silu)(torch.nn.functional.silu)

@pytest.mark.precaudit
@pytest.mark.parametrize("size", [32, 1000])
def test_silu(size):
    Silu.apply(torch.linspace(-3, 3, size))
"""
    (tmp_path / "test_kernel.py").write_text(source)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "2 failed" in done.stdout
    assert "size of rounding to bf16" in done.stdout and "arithmetic in bf16" in done.stdout

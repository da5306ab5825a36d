"""Compiles the scan's kernels for an H100. `test_scan.py` runs this file, without the interpreter."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from precaudit.capture.scan import triton_twin as twin
from precaudit.numerics import sketch

KERNELS = [
    (twin.figures_kernel, ["*fp64", "*fp64"], {}),
    (twin.cleaned_kernel, ["*fp64", "*fp64"], {"MASKS": sketch.MASKS}),
    (twin.moments_kernel, ["*fp64", "*fp64"], {}),
    (twin.hashes_kernel, ["*i64", "*i64"], {"NARROWER": False, "FACTORS": sketch.BAG_FACTORS}),
]

for kernel, pointers, constants in KERNELS:
    for dtype in ("fp64", "fp32", "fp16", "bf16"):
        given = constants | {"BLOCK": 1024}
        if kernel is twin.hashes_kernel and dtype == "fp64":  # it takes no fp64, but fp32 in two ways
            dtype, given["NARROWER"] = "fp32", True
        types = [f"*{dtype}", *pointers, "i32", *["constexpr"] * len(given)]
        source = ASTSource(kernel, dict(zip(kernel.arg_names, types, strict=True)), given)
        compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": 8})
        assert kernel is not twin.cleaned_kernel or "1.790000e+308" in compiled.asm["ttir"]  # beyond fp32
        print("cubin" if compiled.asm["cubin"] else "nothing")

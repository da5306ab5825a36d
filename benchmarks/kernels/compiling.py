"""Compiling the twin of each kernel that the cases launch, for an H100. Nothing is launched."""

import torch
from triton.backends.compiler import GPUTarget

from benchmarks.kernels import without_a_gpu
from precaudit.capture.triton.compiled import compile_twin
from precaudit.capture.triton.launch import Launch
from precaudit.capture.triton.twin import Facts
from precaudit.rules.call import wide_dtype

SM_90 = GPUTarget("cuda", 90, 32)
SHARED_MEMORY = 227 * 1024
"""Bytes that one block can have there."""


def report(cases):
    failures = {}

    def compile_instead(run, kernel, args, kwargs):
        launch, facts = Launch(kernel, args, kwargs), Facts()
        memories = [storage.flat.to(wide_dtype(storage.flat.dtype)) for storage in launch.storages]
        failures.setdefault(kernel, None)
        try:
            twin = compile_twin(launch, launch.arguments_on(memories, {}), 1 << 40, facts, SM_90)
            if twin.metadata.shared > SHARED_MEMORY:
                failures[kernel] = f"it needs {twin.metadata.shared:,} bytes of shared memory"
        except Exception as error:
            failures[kernel] = facts.refusal or repr(error)

    without_a_gpu.launching(compile_instead)
    for case in cases:
        print(case.name, flush=True)
        case.run(case.fused, torch.bfloat16)
    failed = {kernel: reason for kernel, reason in failures.items() if reason}
    print(f"\n{len(failures) - len(failed)} of {len(failures)} twins compile for sm_90")
    for kernel, reason in failed.items():
        print(f"  {kernel.__name__}: {reason}")
    return bool(failed)

"""Verdicts on the kernels of Liger and flash-linear-attention, sound and with planted bugs.

    python -m benchmarks.kernels [NAME ...]             # in Triton's interpreter
    python -m benchmarks.kernels --compile [NAME ...]   # compile each twin for sm_90, and launch nothing

It needs `pip install triton einops` and `pip install --no-deps liger-kernel fla-core`, and no GPU.

Each function runs forward and backward, at tiny shapes and with an autotuner's first configuration, against
plain PyTorch in fp32. The interpreter has no bf16 arithmetic, so the 16-bit runs are in fp16. Each bug is
planted in turn in each kernel that it fits, and left out if it moves no result by 1e-6. A model wrote the
bugs and chose the functions, which are not all that the libraries have.
"""

import argparse
import os
import sys
import warnings


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="run only the cases whose names hold one of these")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--sound", action="store_true", help="plant no bugs")
    options = parser.parse_args()
    os.environ["TRITON_INTERPRET"] = "0" if options.compile else "1"  # read when a kernel is defined
    warnings.simplefilter("ignore")
    from benchmarks.kernels import cases, compiling, verdicts, without_a_gpu

    without_a_gpu.first_configuration()
    chosen = [
        case for case in [*cases.liger(), *cases.fla()] if any(n in case.name for n in options.names or [""])
    ]
    without_a_gpu.two_processors()
    return compiling.report(chosen) if options.compile else verdicts.report(chosen, not options.sound)


if __name__ == "__main__":
    sys.exit(main())

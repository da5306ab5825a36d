"""What it takes to run the two libraries on a CPU. None of it touches precaudit."""

import sys

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner


def first_configuration():
    """There is no device to time an autotuner's configurations on."""
    Autotuner._bench = lambda self, *args, config, **meta: [self.configs.index(config)] * 3
    Autotuner.check_disk_cache = lambda self, key, configs, benchmark: benchmark()
    prune = Autotuner.prune_configs
    Autotuner.prune_configs = lambda self, kwargs: prune(self, kwargs)[:1]


def two_processors():
    """Liger's DyT asks for their number, and knows no CPU."""
    dyt = sys.modules["liger_kernel.ops.dyt"]
    dyt.infer_device, dyt.get_npu_core_count = lambda: "npu", lambda: 2


def libdevice_in_numpy():
    """The interpreter has no libdevice, from which Liger takes two functions."""

    def tanh(x):
        handle = x.handle.clone()
        handle.data = np.tanh(handle.data)
        return tl.tensor(handle, x.type)

    for name, module in list(sys.modules.items()):
        if name.startswith("liger_kernel.ops."):
            for function, substitute in (("tanh", tanh), ("rsqrt", lambda x: tl.rsqrt(x))):
                if function in vars(module):
                    setattr(module, function, substitute)


def numbers_as_tensors():
    """The interpreter leaves float arguments and loop counters as Python's numbers, which have no `to`."""
    convert = interpreter._implicit_cvt

    def converted(value):
        if isinstance(value, float):
            return tl.tensor(interpreter.interpreter_builder.get_fp32(value), tl.float32)
        return convert(value)

    interpreter._implicit_cvt = converted
    builtins = {"range": lambda *limits: map(convert, range(*limits))}
    vars(sys.modules["fla.ops.common.chunk_h"]).update(builtins)


def launching(replacement):
    """Have `replacement(run, kernel, args, kwargs)` called for every launch."""
    kind = type(triton.jit(launching))
    run = kind.run
    kind.run = lambda kernel, *args, **kwargs: replacement(run, kernel, args, kwargs)

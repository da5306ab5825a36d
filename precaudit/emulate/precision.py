"""`precision`: run a block of code in fp32, TF32, fp16 or bf16, on any device."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from precaudit import _torch
from precaudit.emulate.emulator import Emulator, at_the_bottom
from precaudit.emulate.flags import tf32_allowed
from precaudit.emulate.modes import Mode, get_mode
from precaudit.emulate.overrides import cuda_kernels, no_attention_fast_path
from precaudit.emulate.products import Hardware
from precaudit.emulate.tensor_cores import TensorCore, get_gpu
from precaudit.numerics.formats import FP32, TF32


def precision(mode: str | torch.dtype, gpu: str | None = None) -> AbstractContextManager[None]:
    """Run a block in "fp32", "tf32", "fp16" or "bf16"; the last two mean autocast.

    CUDA tensors get the real flags and the real autocast. CPU tensors get an emulation of them: TF32
    operands, CUDA's autocast policy, and 16-bit products accumulated in fp32. With `gpu` ("h100",
    "a100" or "b200"), CPU matmuls follow that GPU's tensor cores bit for bit.

    The innermost block wins, and everything is restored on exit. Call `backward()` inside the block.

    A whole training loop may run in one block: unlike `torch.autocast`, it forgets its cast weights after
    each `optimizer.step()`. After an update by hand, call `torch.clear_autocast_cache()`. Autocast and the
    emulation belong to the thread that entered the block, while the TF32 flags are global.

    Except in "fp32", the block runs under a dispatch mode, also on CUDA. So `torch.compile` runs eagerly,
    higher-order ops such as `torch.cond` are not supported, and timings mean nothing. On a CPU:

    - Matrix-vector products stay in fp32 under TF32, as recorded on an H100. So do depthwise convolutions and
      fused attention, and a 16-bit convolution is rounded before its bias is added; these follow torch's CUDA
      design, and like the backward pass have not been checked against recordings.
    - cuBLAS and cuDNN choose kernels by shape. A product whose sum cuBLAS splits has other bits, and an H100
      ran a small convolution in fp32 where the CPU predicts TF32.
    - Elementwise ops, norms and reductions use the CPU's kernels in CUDA's dtypes. Attention that the CPU
      cannot fuse runs as plain matmuls, and recurrent layers step by step. Complex and sparse products are
      not emulated.
    - A hard-coded `torch.autocast("cuda", enabled=False)` does not reach CPU tensors; use `x.device.type`.
    - `gpu` has no effect on fp32, convolutions, attention, `mv`, `dot` or `addbmm`. Only "h100" has been
      checked against hardware; the others come from published parameters.

    See on a CPU what TF32 does on a GPU. It keeps 11 bits of each operand, so the `2**-12` is lost:

    >>> import torch, precaudit
    >>> a, identity = torch.full((8, 8), 1 + 2**-12), torch.eye(8)
    >>> (a @ identity)[0, 0].item()
    1.000244140625
    >>> with precaudit.precision("tf32"):
    ...     (a @ identity)[0, 0].item()
    1.0
    """
    return _precision(get_mode(mode), get_gpu(gpu))


def phrase_for(mode: Mode, core: TensorCore | None) -> str | None:
    """How reports name the emulation of a mode. fp32 needs none."""
    if mode.operands is FP32:
        return None
    return f"{mode.name} on {core}" if core else mode.name


@contextmanager
def _precision(mode: Mode, core: TensorCore | None) -> Iterator[None]:
    tf32, phrase = mode.operands is TF32, phrase_for(mode, core)
    with ExitStack() as stack:
        stack.enter_context(tf32_allowed(tf32))
        stack.enter_context(at_the_bottom(Emulator(Hardware(tf32, core), phrase) if phrase else None))
        if phrase:
            stack.enter_context(cuda_kernels())
            if not _torch.dynamo_is_on():  # a compiled kernel's products would not be emulated
                stack.enter_context(torch.compiler.set_stance("force_eager"))
        if mode.autocasts:
            stack.enter_context(no_attention_fast_path())
        stack.enter_context(autocast(mode.dtype if mode.autocasts else None))
        yield


@contextmanager
def autocast(dtype: torch.dtype | None) -> Iterator[None]:
    """Autocast to `dtype` on the CPU and on CUDA, or to nothing."""
    with ExitStack() as stack:
        for device in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
            stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            # Only the outermost autocast clears the cache of cast weights. If this one counted, a training
            # loop inside it would go on using the weights of its first step.
            torch.autocast_decrement_nesting()
            stack.callback(torch.autocast_increment_nesting)
        if dtype is not None:
            stack.enter_context(register_optimizer_step_post_hook(lambda *_: torch.clear_autocast_cache()))
        torch.clear_autocast_cache()  # its weights are kept without their dtype
        stack.callback(torch.clear_autocast_cache)
        yield

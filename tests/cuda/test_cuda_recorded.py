"""Calls of real H100 kernels, answered with their recorded bits, and held against perfectly rounded ones.

`tests/cuda/record_kernels.py` makes the file on a GPU.
"""

from pathlib import Path

import pytest
import torch
from cuda_kit import ROUNDING, reasons
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import precaudit

pytestmark = pytest.mark.cuda
CALLS = torch.load(Path(__file__).parents[1] / "data" / "h100_kernels.pt", mmap=True)


def tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def placed(call, part):
    """The recorded tensors on their devices. Those that shared memory still do."""
    on_gpu, memories = iter(call[f"{part} on the GPU"]), {}

    def place(tensor):
        device, key = "cuda" if next(on_gpu) else "cpu", (tensor.untyped_storage().data_ptr(), tensor.dtype)
        if key not in memories or not tensor.numel():
            memories[key] = tensor.new_empty(0).set_(tensor.untyped_storage()).to(device, copy=True)
        return memories[key].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return tree_map_only(torch.Tensor, place, call[part])


class Answering(TorchDispatchMode):
    """It lies beneath the trace, in the kernel's place."""

    def __init__(self, op, answer):
        super().__init__()
        self.op, self.answer = op, answer

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is not self.op:
            return func(*args, **(kwargs or {}))
        self.op = None
        return self.answer()


def traced(call, change=None):
    """The trace, and the shadows of all that the kernel made. `change` may alter that in place first."""
    name, overload = call["op"].split(".")
    op, (args, kwargs) = getattr(getattr(torch.ops.aten, name), overload), placed(call, "arguments")
    results, given = placed(call, "results"), tensors((args, kwargs))
    returned = tensors(results)[: 3 if name == "_cudnn_rnn" else None]  # the rest is cuDNN's workspace
    written = {i: values.cuda() for i, values in call["written"].items()}

    def measured(values):
        return [tensor for tensor in values if tensor.is_floating_point() and tensor.numel()]

    def answer():
        for i, values in written.items():
            given[i].copy_(values)
        return results

    if change is not None:
        change(measured([*returned, *written.values()]))
    made = measured([*returned, *(given[i] for i in written)])
    with Answering(op, answer), precaudit.trace(quiet=True) as run:
        op(*args, **kwargs)
        precaudit.watch("made", made)
        shadows = [run.shadow(tensor) for tensor in made]
    assert not reasons(run)
    return run, shadows


def against_a_perfect_kernel(call, change=None):
    real, shadows = traced(call, change)
    perfect, _ = traced(call, lambda made: torch._foreach_copy_(made, shadows))
    return precaudit.compare(perfect, real)


@pytest.mark.parametrize("name", CALLS)
def test_a_kernel_is_wrong_only_where_torch_has_a_fault(name):
    diff = against_a_perfect_kernel(CALLS[name])
    if CALLS[name]["faulty"]:
        assert diff.cause == "wrong_kernel"
    else:
        assert diff.verdict in ROUNDING, diff.summary


@pytest.mark.parametrize(
    ("name", "narrow"),
    [
        ("cumsum fp16/cumsum", "fp16"),
        ("cumprod bf16/cumprod", "bf16"),
        ("conv3d tf32/convolution_backward", "tf32"),
        ("experts tf32/_grouped_mm", "tf32"),
        ("GRU tf32/_cudnn_rnn", "tf32"),
        ("batch norm bf16/native_batch_norm_backward", "bf16"),
    ],
)
def test_narrow_arithmetic_is_named(name, narrow):
    diff = against_a_perfect_kernel(CALLS[name])
    assert diff.verdict == "reduced_precision" and narrow in str(diff)


@pytest.mark.parametrize(
    ("name", "factor"),
    [
        ("adam beta2 0.9999/_fused_adam_", 1.001),
        ("conv3d tf32/convolution_backward", 1.002),
        ("conv3d tf32/convolution_backward", 0.995),
        ("experts tf32/_grouped_mm", 1.003),
        ("LSTM tf32/_cudnn_rnn", 1.005),
        ("batch norm bf16/native_batch_norm_backward", 1.02),
        ("efficient fp32/_scaled_dot_product_efficient_attention", 1.001),
    ],
)
def test_what_excuses_a_sound_kernel_excuses_no_small_fault(name, factor):
    diff = against_a_perfect_kernel(CALLS[name], lambda made: made[min(1, len(made) - 1)].mul_(factor))
    assert diff.cause == "wrong_kernel"

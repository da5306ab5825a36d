"""Steering: the shadow makes every choice, so that no real rounding gets into it.

| what chooses | what it is given |
| --- | --- |
| `item`, `tolist`, `bool`, `allclose` | the shadow's numbers or answer |
| `numpy`, DLPack | the tensor's own memory, overwritten with the rounded shadow |
| a comparison, `argmax`, `topk`, a cast to integers | the real result is overwritten with the shadow's |
| `nonzero`, `unique` | the real result takes the shadow's shape and values |
| `multinomial` and other draws from weights | the shadow's weights |
| a `GradScaler`'s check for overflow | gradients that overflow only where the shadow's do |

A tensor that is made from Python's numbers also starts its shadow from them, unrounded.

All ranks of a job must be steered alike. Choices inside a compiled graph or a custom kernel, pivots, and what
`torch.save` writes are not steered, and NumPy still computes in its array's format. Since `numpy()`
overwrites its tensor, a rank that alone calls it on a parameter gets the finding `replicas_differ`.
"""

from typing import Any

import torch
from torch import Tensor

from precaudit import _torch
from precaudit.capture.shadow import memory, probes, ties
from precaudit.capture.shadow.provenance import Provenance
from precaudit.capture.shadow.storage import StorageState, whole_storage
from precaudit.records.graph import Role
from precaudit.records.ops import Site
from precaudit.rules.call import Call, is_inexact, tensors_in


def numbers(provenance: Provenance, tensor: Tensor, site: Site) -> Any:
    """What `tolist` gives for the shadow."""
    return _settled(memory.peek(tensor, provenance.read(tensor, site)).tolist())


def _settled(value: Any) -> Any:
    if isinstance(value, list):
        return [_settled(item) for item in value]
    return ties.settled_number(value) if isinstance(value, float) else value


def overwrite(provenance: Provenance, state: StorageState) -> None:
    """Replace a storage's real values with its shadow's, rounded to their format."""
    if state.exact or state.buffer is None or state.pending:
        return
    real = whole_storage(state, state.dtype)
    real.copy_(memory.shadow(real, state))
    if not state.dtype.is_floating_point:
        memory.restart(state)
    _changed(provenance, state)


def _changed(provenance: Provenance, state: StorageState) -> None:
    """Or the write would be taken for a foreign kernel's."""
    probes.remember(state)
    if not state.on_cpu:
        provenance.late_checks.written(state)


def is_choice(call: Call) -> bool:
    """Whether the op's integer results can be replaced alone. Pivots make sense only with their factors."""
    return not any(word in call.op.base for word in ("linalg", "_lu", "ldl", "attention", "rnn"))


def mend_overflow(provenance: Provenance, gradient: Tensor, state: StorageState) -> None:
    """Where a real gradient is not finite, give it the shadow's value."""
    if not state.exact:
        gradient.copy_(torch.where(gradient.isfinite(), gradient, memory.shadow(gradient, state)))
        _changed(provenance, state)


def reshape(results: dict[str, Tensor], shadows: dict[str, Tensor]) -> bool:
    """Give new results the shadows' shapes and values, if any shape differs."""
    if all(shadows[name].shape == real.shape for name, real in results.items()):
        return False
    for name, real in results.items():
        real.resize_(shadows[name].shape).copy_(shadows[name])
    return True


def draw(real: Call, wide: Call) -> tuple[Tensor, Tensor]:
    """Draw from the shadow's weights. Gives what the op returns, and the same in fp64."""
    drawn = wide.run()
    if "self" in real.op.written:
        return real["self"].copy_(drawn), drawn
    if real.op.outs or not is_inexact(drawn):
        return drawn, drawn
    return drawn.to(next(t.dtype for t in real.tensors() if is_inexact(t))), drawn


def is_shifted_normal(call: Call) -> bool:
    return call.op.base == "normal" and bool(tensors_in([call["mean"], call["std"]])) and not call.op.outs


def shifted_normal(call: Call) -> Tensor:
    """`torch.normal` as its kernel computes it, in ops that the shadow can follow."""
    mean, std = call["mean"], call["std"]
    given = tensors_in([mean, std])
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in given))
    # In 16 bits the same generator gives other numbers.
    dtype = torch.promote_types(given[0].dtype, torch.float32)
    noise = torch.randn(shape, generator=call["generator"], dtype=dtype, device=given[0].device)
    return (noise * std + mean).to(given[0].dtype)


def start_from_numbers(provenance: Provenance, tensor: Tensor, data: Any, site: Site) -> None:
    """Give the result of `torch.tensor(data)` the shadow that `data` would have made in fp64."""
    if not isinstance(data, (int, float, list, tuple)) or not _torch.has_memory(tensor):
        return
    if not tensor.is_floating_point() or tensor.dtype is torch.float64 or not tensor.numel():
        return

    def unrounded(item: Any) -> Any:
        if isinstance(item, (list, tuple)):
            return [unrounded(each) for each in item]
        return numbers(provenance, item, site) if isinstance(item, Tensor) else item

    true = torch.tensor(unrounded(data), dtype=torch.float64, device="cpu").view(tensor.shape)
    state, builder = provenance.touch(tensor), provenance.builder
    if not true.equal(tensor.to("cpu", torch.float64)):
        memory.store(tensor, state, true.to(tensor.device))
    key, node = state.node, builder.node(state.node)
    if node is not None and node.inputs:  # it was made on the host, and copied to a device
        key, node = node.inputs[0], builder.node(node.inputs[0])
    if key is not None and node is not None and node.role is Role.CONSTANT and key not in builder.nodes:
        builder.fill_later(key, "arguments", tuple, [("value", true.item())])
        builder.note(key, "restored", True)

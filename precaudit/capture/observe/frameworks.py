"""What precaudit knows of the insides of DeepSpeed and Lightning. It imports neither.

Under Lightning, the model's calls are those inside `training_step`. Under DeepSpeed:

- The gradients cannot be read in a step without an update, in 16 bits without ZeRO, or if the data-parallel
  group is not the whole world. They are then listed as not compared.
- Stages 1 and 3 take the gradients' norm in different formats, so the gap between them is
  `reduced_precision`.
- On a GPU, the flag for overflow that stages 1 and 2 exchange counts as computed bytes, and is unchecked.
- ZeRO 3 sends padding that it never writes. The trace sets that to zero, since it could hold a NaN.
- A difference in the update itself is placed at the all-gather that follows it.
"""

import math
import sys
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor, nn

WRAPPERS = {("deepspeed", "DeepSpeedEngine"): "module"}
"""Wrapper classes by package and name, and the child that each wraps."""
_OPTIMIZERS = tuple(f"deepspeed.runtime.{part}" for part in ("zero.", "fp16.", "bf16_optimizer", "zenflow."))


class Piece(NamedTuple):
    """Consecutive elements of a parameter, in row-major order."""

    values: Tensor
    start: int
    shape: tuple[int, ...]
    """Of the whole."""


class Master(NamedTuple):
    """Where an optimizer's flat tensor holds this rank's `piece` of a parameter."""

    piece: Piece
    flat: Tensor
    offset: int

    def within(self, flat: Tensor) -> Tensor:
        return flat.detach()[self.offset : self.offset + len(self.piece.values)]


def is_redirected(module: nn.Module) -> bool:
    """Whether this call is Lightning's way of running `training_step` inside DDP, and no model call."""
    forward = module.__dict__.get("forward")
    if forward is None or getattr(forward, "__name__", "") != "wrapped_forward":
        return False
    return "lightning" in getattr(forward, "__module__", "").partition(".")[0]


def is_deepspeed_stepping() -> bool:
    """Whether one of DeepSpeed's wrappers is stepping an optimizer. The engine alone changes nothing."""
    frame: FrameType | None = sys._getframe(1) if "deepspeed" in sys.modules else None
    while frame is not None:
        if frame.f_code.co_name == "step" and _module(frame).startswith(_OPTIMIZERS):
            return True
        frame = frame.f_back
    return False


def is_padding() -> bool:
    """Whether ZeRO is allocating padding, which it sends to the other ranks without ever writing it."""
    frame: FrameType | None = sys._getframe(1) if "deepspeed" in sys.modules else None
    while frame is not None and _module(frame).startswith(("precaudit.", "torch.")):
        frame = frame.f_back
    if frame is None or frame.f_code.co_name != "reduce_scatter_coalesced":
        return False
    return _module(frame).startswith("deepspeed.")


def has_gradient_elsewhere(parameter: Tensor) -> bool:
    """Whether ZeRO keeps its gradient, so that `.grad` is empty or only this rank's term."""
    return hasattr(parameter, "_hp_mapping") or is_partitioned(parameter)


def is_partitioned(parameter: Tensor) -> bool:
    """Under ZeRO 3 a parameter is empty, except while its module runs."""
    return getattr(parameter, "ds_tensor", None) is not None


def spans_all_ranks(parameter: Any) -> bool:
    """Whether the pieces of all ranks make up the parameter once, and not once for each group of ranks."""
    group = getattr(parameter, "ds_process_group" if is_partitioned(parameter) else "_dp_group", None)
    return dist.get_world_size(group) == dist.get_world_size()


def own_piece(parameter: Any) -> Piece | None:
    """This rank's piece of a partitioned parameter, without its padding. None if it is on a disk."""
    shape, length = tuple(parameter.ds_shape), parameter.ds_tensor.ds_numel
    if parameter.ds_tensor.numel() != length:
        return None
    start = min(dist.get_rank(parameter.ds_process_group) * length, math.prod(shape))
    return Piece(parameter.ds_tensor.detach()[: math.prod(shape) - start], start, shape)


def master_of(parameter: Any, flats: list[Tensor]) -> Master | None:
    """None if none of the optimizer's flat tensors holds any of it on this rank."""
    if is_partitioned(parameter):
        zero, piece = getattr(parameter, "_z3_optimizer", None), own_piece(parameter)
        position = zero and zero.grad_position.get(zero.get_param_id(parameter))
        if zero is None or piece is None or not position:
            return None
        holder, offset = zero.fp32_partitioned_groups_flat[position[0]], position[1]
        begins = holder.storage_offset()
    elif (mapping := getattr(parameter, "_hp_mapping", None)) is not None:
        start, length = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
        piece = Piece(parameter.detach().reshape(-1)[start : start + length], start, tuple(parameter.shape))
        holder, offset = mapping.hp_fragment, mapping.hp_fragment_address.start
        begins = holder.storage_offset() - offset
    else:
        return None
    for flat in flats:  # the flat tensors of several groups may lie in one storage
        if flat.untyped_storage() is holder.untyped_storage() and flat.storage_offset() == begins:
            return Master(piece, flat, offset)
    return None


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "")

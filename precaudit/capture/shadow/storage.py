"""What is known about one storage of the run: its shadow, its writer, and the marks that checks leave."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from precaudit.rules.sampling import is_dense


class Layout(NamedTuple):
    """How a tensor lies in its storage, but for its offset.

    Every op needs those of its tensors, so its plan keeps them. Where none is given, it is looked up.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_dense: bool
    is_plain: bool
    """It is neither complex nor a negated view."""


def layout_of(tensor: Tensor) -> Layout:
    is_plain = not (tensor.dtype.is_complex or tensor.is_neg())
    return Layout(tuple(tensor.shape), tensor.stride(), is_dense(tensor), is_plain)


class Buffer:
    """A storage's shadow, dense and of any shape. A cast shares its input's until one is written."""

    __slots__ = ("data", "is_away", "layout", "users")

    def __init__(self, data: Tensor, is_away: bool = False, layout: Layout | None = None) -> None:
        self.data, self.layout = data, layout
        """Most tensors are read as they were made. If they have this layout, `data` is their shadow."""
        self.is_away = is_away
        """It belongs to a device's storage, and waits on the host for want of room."""
        self.users = 0

    def move(self, device: torch.device, *, away: bool) -> None:
        self.data, self.is_away = self.data.to(device), away

    @property
    def flat(self) -> Tensor:
        return self.data.as_strided((self.data.numel(),), (1,))


class StorageState:
    """What is known about one storage. It dies with the storage."""

    __slots__ = (
        "blank",
        "buffer",
        "dtype",
        "exact",
        "guard",
        "guarded",
        "levels",
        "look",
        "lost",
        "nbytes",
        "node",
        "on_cpu",
        "opaque",
        "parameter",
        "partly_written",
        "pending",
        "probe",
        "ref",
        "taint",
        "whole",
        "widened",
    )

    def __init__(self, ref: "weakref.ref[Any]", dtype: torch.dtype, nbytes: int, on_cpu: bool) -> None:
        self.ref, self.dtype, self.nbytes, self.on_cpu = ref, dtype, nbytes, on_cpu
        self.buffer: Buffer | None = None
        self.exact = True
        """The shadow equals the real values, so it need not exist."""
        self.node: int | None = None
        """The node that wrote it last."""
        self.taint = 0
        self.whole: Any = None
        """The error of all its elements, if it was large enough to be scanned."""
        self.levels: Any = None
        """If it holds quantised values, what they would be without rounding."""
        self.blank = False
        """Allocated, and not yet written by any op."""
        self.partly_written = False
        """Allocated, and since then written only in parts, so some elements may still have no values."""
        self.opaque = False
        """A kernel's private result, for which the rule computes no shadow."""
        self.parameter = False
        self.widened = 0
        """How often its values were converted for an op, and not kept."""
        self.pending: list[Any] = []
        """Collectives that are still writing to it."""
        self.probe: bytes | None = None
        self.look: Any = None
        """On a device, what stands for the `probe`."""
        self.lost: Any = None
        """The site at which its shadow was given up, until the next op reads it."""
        self.guarded = False
        """Code outside torch can reach the memory, so every element is checked on each use."""
        self.guard: Tensor | None = None

    def hold(self, buffer: Buffer | None) -> None:
        if self.buffer is not None:
            self.buffer.users -= 1
        if buffer is not None:
            buffer.users += 1
        self.buffer = buffer


def whole_storage(state: StorageState, dtype: torch.dtype) -> Tensor:
    storage: Any = state.ref()
    return torch.empty(0, dtype=dtype, device=storage.device).set_(
        storage, 0, (state.nbytes // dtype.itemsize,), (1,)
    )

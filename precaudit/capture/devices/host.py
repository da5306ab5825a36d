"""Reading the host's tensors by address. After `Tensor.numpy`, a storage could no longer be resized."""

import ctypes
import sys
from typing import Any

import numpy as np
from torch import Tensor

MEMORY: Any = (ctypes.c_char * sys.maxsize).from_address(0)
"""The address space as one array. A slice of it is the quickest way to read a storage's bytes."""


def view_of(tensor: Tensor, dtype: type[np.generic]) -> np.ndarray:
    """The memory of a contiguous tensor, as a vector. The caller must keep the tensor alive."""
    start = tensor.untyped_storage().data_ptr() + int(tensor.storage_offset()) * tensor.itemsize
    return np.frombuffer(MEMORY, dtype, tensor.nbytes // np.dtype(dtype).itemsize, start)

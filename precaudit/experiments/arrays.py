"""Another runtime's arrays, by name, from memory or from a file."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from precaudit.capture.observe.models import leaves
from precaudit.errors import UsageError


def named_arrays(outputs: Any) -> dict[str, Tensor]:
    """By their path in `outputs`, such as "logits" or "hidden_states.2". A bare array's is ""."""
    if isinstance(outputs, (str, os.PathLike)):
        outputs = _read(Path(outputs))
    found = dict(leaves(_as_tensors(outputs)))
    if not found:
        raise UsageError(
            "outputs must be an array, a list or a dict of arrays, or a .npy, .npz or .safetensors "
            f"file; this {type(outputs).__name__} holds no array"
        )
    return {name: tensor.detach().cpu() for name, tensor in found.items()}


def _as_tensors(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _as_tensors(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return dict(zip(getattr(value, "_fields", range(len(value))), map(_as_tensors, value), strict=True))
    if isinstance(value, Tensor) or not hasattr(value, "__array__"):
        return value
    array = np.asarray(value)
    if array.dtype.name == "bfloat16":  # JAX's, which NumPy itself does not know
        return torch.from_numpy(array.astype(np.float32)).bfloat16()
    if array.dtype.kind not in "fiub":
        raise UsageError(f"an array of {array.dtype} holds no numbers that can be checked")
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def _read(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".npz", ".safetensors"):
        raise UsageError(f"cannot read {path}: its name must end in .npy, .npz or .safetensors")
    try:
        if suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            # `np.savez(path, a, b)` names its arrays arr_0 and arr_1.
            return loaded if suffix == ".npy" else {key.removeprefix("arr_"): loaded[key] for key in loaded}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, safetensors.SafetensorError) as error:
        raise UsageError(f"cannot read {path}: {error}") from error

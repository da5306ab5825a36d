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
    """By their path in `outputs`, such as "hidden_states.2", or else by `position`."""
    if isinstance(outputs, (str, os.PathLike)):
        outputs = _read(Path(outputs))
    found = dict(leaves(_as_tensors(outputs)))
    if not found:
        raise UsageError(
            "outputs must be an array, a list or a dict of arrays, or a .npy, .npz or .safetensors "
            f"file; this {type(outputs).__name__} holds no array"
        )
    # A list's "0" would pass for the name of a module.
    names = found if isinstance(outputs, Mapping) else map(position, range(len(found)))
    return {name: tensor.detach().cpu() for name, tensor in zip(names, found.values(), strict=True)}


def position(index: int) -> str:
    return f"output {index}"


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
            if suffix == ".npy":
                return loaded
            is_list = all(key.startswith("arr_") for key in loaded)  # as `np.savez(path, a, b)` names them
            return list(loaded.values()) if is_list else dict(loaded)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, safetensors.SafetensorError) as error:
        raise UsageError(f"cannot read {path}: {error}") from error

"""Writing a reproducer's two files, without replacing any of the user's."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from precaudit.errors import UsageError
from precaudit.records import outputs
from precaudit.records.reproducer import script
from precaudit.records.reproducer.kept import Kept, Program
from precaudit.records.reproducer.source import DTYPES, Inexpressible

_SIGNATURE = "precaudit script"
"""The key, in the data file's metadata, of the hash of the script that was written with it."""
_LONGEST_HEADER = 1 << 24


@dataclass(frozen=True, slots=True)
class Reproducer:
    """What can be written for one finding or origin."""

    kept: Kept | None = None
    missing: str = "it does not come from a trace"
    """Without `kept`: why there is none, and how to get it."""
    finite: bool = False
    """The fault is a NaN or an infinity, which fp64 may have too."""

    def write(self, path: str | os.PathLike[str]) -> Path:
        script_path, data_path = destinations(path)
        kept = self.kept
        if kept is None or kept.program is None:
            raise UsageError(f"there is no reproducer, because {self.missing}")
        try:
            text = script.render(kept.site, kept.program, finite=self.finite).encode()
            header = _header(kept.program, len(kept.data), _hash(text))
        except ValueError as error:
            raise UsageError(f"cannot write the reproducer, because {error}") from error
        try:
            with (
                outputs.replacing(script_path, _SCRIPT) as script_file,
                outputs.replacing(data_path, _DATA) as data_file,
            ):
                script_file.write(text)
                data_file.write(len(header).to_bytes(8, "little") + header)
                data_file.write(kept.data)
        except OSError as error:
            raise UsageError(f"cannot write the reproducer to {path}: {outputs.reason(error)}") from error
        return script_path


def destinations(path: str | os.PathLike[str]) -> tuple[Path, Path]:
    """The script's path and its data's, if they are free or hold a reproducer that nobody has edited."""
    if not isinstance(path, (str, os.PathLike)):
        raise UsageError(f"a reproducer needs a path, not {type(path).__name__}")
    script_path = Path(path)
    if script_path.suffix != ".py":
        raise UsageError(f"a reproducer is a Python file, such as repro.py, and {os.fspath(path)!r} is not")
    data_path = script_path.with_suffix(".safetensors")
    for target, kind in ((script_path, _SCRIPT), (data_path, _DATA)):
        try:
            outputs.check(target, kind)
        except OSError as error:
            raise UsageError(f"cannot write the reproducer to {target}: {outputs.reason(error)}") from error
    return script_path, data_path


def _is_unedited(script_path: Path) -> bool:
    return _signature(script_path.with_suffix(".safetensors")) == _hash(script_path.read_bytes())


_SCRIPT = outputs.Kind("an unedited reproducer", _is_unedited)
_DATA = outputs.Kind("a reproducer's data", lambda path: _signature(path) is not None)


def _hash(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()


def _signature(data_path: Path) -> object:
    if not data_path.is_file():
        return None
    with open(data_path, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        try:
            return json.loads(file.read(min(length, _LONGEST_HEADER)))["__metadata__"][_SIGNATURE]
        except (ValueError, KeyError, TypeError):
            return None


def _header(program: Program, size: int, signature: str) -> bytes:
    """Of a safetensors file in which the blocks lie end to end."""
    header: dict[str, object] = {"__metadata__": {_SIGNATURE: signature}}
    start = 0
    for block in program.blocks:
        if block.dtype not in DTYPES or block.name in header or block.length < 0:
            raise Inexpressible(f"its tensor {block.name!r} is malformed")
        itemsize, code = DTYPES[block.dtype]
        end = start + block.length * itemsize
        shape = [block.length if code else end - start]
        header[block.name] = {"dtype": code or "U8", "shape": shape, "data_offsets": [start, end]}
        start = end
    if start != size:
        raise Inexpressible("its data are not as long as its tensors")
    text = json.dumps(header, separators=(",", ":")).encode()
    return text + b" " * (-len(text) % 8)

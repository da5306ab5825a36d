"""Writing the trace file, and its limits. `docs/file-format.md` describes the format."""

import json
import os
import zipfile
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.numpy

from precaudit.errors import TraceFileError
from precaudit.records import outputs
from precaudit.records.collector import collector_paused
from precaudit.records.destination import HEADER, RECORDS, TRACE
from precaudit.records.plain import as_dict, plain
from precaudit.records.sealing import without_indices
from precaudit.records.trace import TraceRecord
from precaudit.records.values import Array, Observation
from precaudit.records.windows import traced_steps

FORMAT, VERSION = "precaudit trace", 3
SUFFIX = ".precaudit"
ARRAYS = "arrays.safetensors"
LIMITS = {HEADER: 1 << 12, RECORDS: 1 << 29, ARRAYS: 1 << 30}
"""The most bytes that each member may unpack to."""

ARRAY_FIELDS = (
    "real",
    "shadow",
    "real_rows",
    "shadow_rows",
    "positions",
    "real_positions",
    "shadow_positions",
    "real_waves",
    "shadow_waves",
)
OBSERVATION_LISTS = ("observations", "replicas_differ")


class _Values:
    """The distinct values of a trace, with their arrays laid end to end."""

    def __init__(self) -> None:
        self.stored: list[dict[str, Any]] = []
        self.arrays = [np.zeros(0)]
        self._index: dict[int, int] = {}
        self._length = 0

    def observation(self, seen: Observation) -> dict[str, Any]:
        if id(seen.value) not in self._index:
            self._index[id(seen.value)] = len(self.stored)
            stored = as_dict(seen.value)
            for name in ARRAY_FIELDS:
                if stored[name] is not None:
                    stored[name] = self._span(stored[name])
            self.stored.append(stored)
        return as_dict(seen) | {"value": self._index[id(seen.value)]}

    def _span(self, item: Array) -> dict[str, Any]:
        self.arrays.append(item.ravel())
        self._length += item.size
        return {"start": self._length - item.size, "shape": list(item.shape)}


@collector_paused()
def _members(trace: TraceRecord) -> dict[str, bytes]:
    ops = [without_indices(op) for op in trace.ops]
    trace = replace(trace, ops=ops, kept=[kept.to_save() for kept in trace.kept])
    values = _Values()
    body = {name: [values.observation(seen) for seen in getattr(trace, name)] for name in OBSERVATION_LISTS}
    body = as_dict(trace) | body | {"steps": traced_steps(trace), "kept": plain(trace.kept)}
    body["values"] = values.stored
    arrays = {"numbers": np.concatenate(values.arrays)}
    for i, kept in enumerate(trace.kept):
        if kept.data:
            arrays[f"kept.{i}"] = np.frombuffer(kept.data, np.uint8)
    return {
        HEADER: json.dumps({"format": FORMAT, "version": VERSION}).encode(),
        RECORDS: _encode(body),
        ARRAYS: safetensors.numpy.save(arrays),
    }


def _encode(body: Any) -> bytes:
    from pydantic_core import PydanticSerializationError, to_json  # which is needed only here

    try:
        return to_json(body, inf_nan_mode="strings", fallback=plain)
    except PydanticSerializationError:
        # A file name that is not valid UTF-8 holds surrogates, which no strict JSON reader accepts.
        return json.dumps(plain(body), ensure_ascii=False).encode(errors="replace")


def save(trace: TraceRecord, path: str | os.PathLike[str], *, keep_old: bool = False) -> None:
    members = _members(trace)
    for name, content in members.items():
        if len(content) > LIMITS[name]:
            raise TraceFileError(
                f"cannot save the trace to {path}: {name} would take {len(content) >> 20} MiB, and the "
                "limit is "
                f"{LIMITS[name] >> 20} MiB; trace with fewer detailed_steps or a smaller keep_mb"
            )
    try:
        with (
            outputs.replacing(path, TRACE, keep_old=keep_old) as file,
            zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=3) as archive,
        ):
            for name, content in members.items():
                archive.writestr(name, content, zipfile.ZIP_STORED if name == ARRAYS else None)
    except OSError as error:
        raise TraceFileError(f"cannot save the trace to {path}: {outputs.reason(error)}") from error

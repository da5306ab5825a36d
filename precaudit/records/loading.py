"""Reading the trace file. It holds only JSON and numbers, so loading never runs code."""

import json
import math
import os
import zipfile
import zlib
from dataclasses import field, fields, make_dataclass, replace
from functools import cache
from typing import Annotated, Any

import numpy as np
import safetensors.numpy
from pydantic import FailFast, Field, TypeAdapter, ValidationError

from precaudit.errors import TraceFileError
from precaudit.numerics import digests, waves
from precaudit.numerics.formats import FORMATS, find_format
from precaudit.records import file, migration
from precaudit.records.collector import collector_paused
from precaudit.records.graph import Node, Role
from precaudit.records.ops import ULP_BINS, OpRecord, Unaudited
from precaudit.records.trace import Step, TraceRecord
from precaudit.records.values import WHOLE, Kind, Observation, Value
from precaudit.records.windows import padded

_MAX_RATIO = 500
"""No real trace packs this well; a file that does is built to exhaust memory."""
_MAX_STEPS = 1 << 26
_MAX_RANKS = 1 << 20
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


class _Invalid(Exception):
    pass


@collector_paused()
def load(path: str | os.PathLike[str]) -> TraceRecord:
    try:
        if not os.path.isfile(path):
            raise _Invalid("it is a folder" if os.path.isdir(path) else "there is no such file")
        if os.path.getsize(path) > sum(file.LIMITS.values()):
            raise _Invalid(f"it is larger than the limit of {sum(file.LIMITS.values()) >> 20} MiB")
        with zipfile.ZipFile(path) as archive:
            version = _version(_member(archive, file.HEADER))
            records, arrays = _member(archive, file.RECORDS), _member(archive, file.ARRAYS)
        trace = _assemble(_schema().validate_json(records), safetensors.numpy.load(arrays))
        _check(trace)
        return migration.up_to_date(trace, version)
    except _Invalid as error:
        reason = str(error)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        reason = f"it is damaged ({'.'.join(map(str, first['loc'])) or file.RECORDS}: {first['msg']})"
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        reason = f"it is truncated, damaged or not a precaudit trace ({error})"
    except OSError as error:
        reason = error.strerror or str(error)
    except (safetensors.SafetensorError, ValueError, KeyError, OverflowError, RuntimeError) as error:
        reason = f"it is damaged ({error})"
    raise TraceFileError(f"cannot load {os.fspath(path)}: {reason}")


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    if name not in archive.namelist():
        raise _Invalid(f"it is not a precaudit trace (the archive has no {name})")
    info = archive.getinfo(name)
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise _Invalid(f"it is not a precaudit trace ({name} uses another compression)")
    if info.file_size > file.LIMITS[name]:
        raise _Invalid(f"{name} unpacks to {info.file_size:,} bytes, over the limit of {file.LIMITS[name]:,}")
    if info.file_size > max(1 << 20, _MAX_RATIO * info.compress_size):
        raise _Invalid(f"{name} unpacks to over {_MAX_RATIO} times its size, which is the limit")
    with archive.open(info) as member:
        return member.read(info.file_size + 1)


def _version(content: bytes) -> int:
    header = json.loads(content)
    if not isinstance(header, dict) or header.get("format") != file.FORMAT:
        raise _Invalid("it is not a precaudit trace")
    version = header.get("version")
    if not isinstance(version, int) or version < 1:
        raise _Invalid(f"it is damaged (its format version is {version!r})")
    if version > file.VERSION:
        raise _Invalid(
            f"its format version {version} is newer than this release's {file.VERSION}; upgrade precaudit"
        )
    return version


def _mirror(record: Any, **changed: Any) -> Any:
    """A dataclass like `record`, with some fields in their stored form: a type, or one and a default."""
    kept = [
        (f.name, f.type, field(default=f.default, default_factory=f.default_factory))
        for f in fields(record)
        if f.name not in changed
    ]
    stored: list[Any] = [
        (name, *spec) if isinstance(spec, tuple) else (name, spec) for name, spec in changed.items()
    ]
    return make_dataclass(record.__name__, [*kept, *stored], kw_only=True)


def _many(item: Any) -> Any:
    return Annotated[list[item], FailFast()]


@cache
def _schema() -> TypeAdapter[Any]:
    count = Annotated[int, Field(ge=0)]
    span = make_dataclass("Span", [("start", count), ("shape", Annotated[list[count], Field(max_length=2)])])
    arrays = {name: (span | None, field(default=None)) for name in file.ARRAY_FIELDS}
    observations = _many(_mirror(Observation, value=count))
    return TypeAdapter(
        _mirror(
            TraceRecord,
            ops=_many(OpRecord),
            unaudited=_many(Unaudited),
            steps=_many(Step),
            values=_many(_mirror(Value, **arrays)),
            **dict.fromkeys(file.OBSERVATION_LISTS, observations),
        )
    )


def _assemble(stored: Any, arrays: dict[str, Any]) -> TraceRecord:
    numbers = arrays.get("numbers")
    if numbers is None or numbers.dtype != np.float64 or numbers.ndim != 1:
        raise _Invalid("it is damaged (its arrays are missing)")

    def array(span: Any) -> Any:
        return span and numbers[span.start : span.start + math.prod(span.shape)].reshape(span.shape)

    parts = vars(stored)
    values = [
        Value(**vars(value) | {name: array(getattr(value, name)) for name in file.ARRAY_FIELDS})
        for value in parts.pop("values")
    ]
    for name in file.OBSERVATION_LISTS:
        _require(all(seen.value < len(values) for seen in parts[name]), "an observation has no value")
        parts[name] = [Observation(**vars(seen) | {"value": values[seen.value]}) for seen in parts[name]]
    parts["nodes"] = {key: _with_floats(node) for key, node in parts["nodes"].items()}
    for i, kept in enumerate(parts["kept"]):
        data = arrays.get(f"kept.{i}")
        parts["kept"][i] = replace(kept, data=b"" if data is None else data.tobytes())
    if windows := parts["windows"]:
        ends = [0, *(end for window in windows for end in (window.start, window.stop)), _MAX_STEPS]
        lengths = [window.stop - window.start for window in windows]
        _require(ends == sorted(ends) and min(lengths) > 0, "its windows overlap or are too late")
        _require(sum(lengths) == len(parts["steps"]), "its windows and its steps do not agree")
        for peak in (peak for window in windows for peak in window.peaks):
            _require(find_format(peak.dtype) is not None and peak.largest >= 0, "a window is malformed")
        parts["steps"] = padded(windows, parts["steps"])
    return TraceRecord(**parts)


def _with_floats(node: Node) -> Node:
    """An argument may be a string, so validation leaves "NaN" and the infinities as strings."""
    if not any(value in _NOT_FINITE for _, value in node.arguments):
        return node
    arguments = tuple((name, _NOT_FINITE.get(str(value), value)) for name, value in node.arguments)
    return replace(node, arguments=arguments)


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise _Invalid(f"it is damaged ({otherwise})")


def _check(trace: TraceRecord) -> None:
    """What reports and `compare` rely on beyond the types."""
    _require(0 <= trace.rank < trace.world_size <= _MAX_RANKS, "its rank is not within its world size")
    _require(bool(trace.steps), "it has no steps")
    for item in (*trace.ops, *trace.nodes.values(), *trace.observations, *trace.replicas_differ):
        _require(0 <= item.site.step < len(trace.steps), "a record is in a step that does not exist")  # type: ignore[attr-defined]
    for key, node in trace.nodes.items():
        _require(all(earlier < key for earlier in node.inputs), "a node depends on a later one")
        _require(bool(node.inputs) or node.role is not Role.ESCAPE, "a value left that no node wrote")
    for op in trace.ops:
        _require(op.node in trace.nodes, "an op has no node")
        _require(
            {op.effective_format, op.working_format or "fp64"} <= FORMATS.keys()
            and find_format(op.dtype) is not None,
            "an op has an unknown format",
        )
        for bound in filter(None, (op.bound, op.estimate)):
            _require(bound.terms >= 0, "an op has a negative number of terms")
        for stats in filter(None, (op.own, op.total)):
            _require(
                len(stats.histogram) == len(ULP_BINS) + 1 and stats.rel >= 0,
                "an op's statistics are malformed",
            )
    for seen in (*trace.observations, *trace.replicas_differ):
        _require(_is_well_formed(seen), f"the {seen.kind} {seen.name!r} is malformed")


def _is_well_formed(seen: Observation) -> bool:
    value = seen.value
    if any(not 0 <= size < 1 << 48 for size in value.shape) or len(value.shape) > 64:
        return False
    length = min(WHOLE, value.numel * (2 if "complex" in value.dtype else 1))
    if value.sealed:
        length = digests.COUNT
    if any(flat is not None and flat.shape != (length,) for flat in (value.real, value.shadow)):
        return False
    if any(w is not None and w.shape != (2 * waves.COUNT,) for w in (value.real_waves, value.shadow_waves)):
        return False
    if not _has_its_positions(value):
        return False
    real, shadow = value.real_rows, value.shadow_rows
    if seen.kind in (Kind.BOUNDARY, Kind.BOUNDARY_GRADIENT):
        return (
            real is not None
            and shadow is not None
            and real.shape[1:] == (1,)
            and shadow.shape == (len(real), 2)
        )
    rows = (*value.shape[:1], 4)
    if value.real is None:
        return value.shadow is None and real is None and shadow is None
    return all(part is None or part.shape == rows for part in (real, shadow)) and (
        (shadow is None) == (real is None or value.shadow is None)
    )


def _has_its_positions(value: Value) -> bool:
    shape = value.shape
    if value.positions is not None:
        last_only = (shape[0], 1) if len(shape) == 3 else None
        if len(shape) not in (2, 3) or not value.numel or value.positions.shape not in (shape[:2], last_only):
            return False
    sketches = value.real_positions, value.shadow_positions
    if all(found is None for found in sketches):
        return True
    expected = (math.prod(shape[:2]), 4)
    return (
        len(shape) == 3 and value.numel > 0 and all(x is not None and x.shape == expected for x in sketches)
    )

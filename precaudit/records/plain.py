"""Records as plain data that strict JSON can hold."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from enum import Enum
from functools import cache
from operator import attrgetter
from typing import Any, TypeVar

OMITTED = {"omitted": True}
"""The metadata of a field that holds tensors, which no report does."""
_AS_THEY_ARE = frozenset((bool, int, str, type(None)))

Altered = TypeVar("Altered")


def plain(value: Any) -> Any:
    """`value` as dicts, lists and scalars. NaN and infinities become "NaN", "Infinity" and "-Infinity"."""
    if type(value) in _AS_THEY_ARE:
        return value
    if isinstance(value, float):
        if math.isfinite(value):
            return float(value)
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    if isinstance(value, Enum):
        return value.value
    if value is None or isinstance(value, (int, str)):
        return value
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {name: plain(getattr(value, name)) for name in _shown(value.__class__)}
    return plain(value.tolist())


@cache
def _shown(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.metadata != OMITTED]


def as_dict(record: Any) -> dict[str, Any]:
    """A record's fields, as they are."""
    return dict(zip(record.__dataclass_fields__, _reader(record.__class__)(record), strict=True))


def altered(record: Altered, **changes: Any) -> Altered:
    """`dataclasses.replace` in less time, for the records that are changed by the thousand."""
    return type(record)(**as_dict(record) | changes)


@cache
def _reader(kind: Any) -> Callable[[Any], tuple[Any, ...]]:
    return attrgetter(*kind.__dataclass_fields__)


class Record:
    """Base of the frozen records."""

    __slots__ = ()

    def to_dict(self) -> dict[str, Any]:
        """The fields as dicts, lists and scalars that strict JSON can hold. For a comparison:

        >>> import json, torch, precaudit
        >>> with precaudit.trace(quiet=True) as run:
        ...     y = precaudit.watch("y", torch.ones(4) / 3)
        >>> text = json.dumps(precaudit.compare(run, run).to_dict(), allow_nan=False)
        >>> json.loads(text)["verdict"]
        'identical'
        """
        return plain(self)

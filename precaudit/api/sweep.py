"""`Sweep`: the plain record of a sweep or an audit, with its tensors and a way to print it."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from torch import Tensor

from precaudit.api.reportable import Reportable
from precaudit.api.trace import Trace
from precaudit.errors import UsageError
from precaudit.records.plain import plain
from precaudit.records.sweep import RowRecord, SweepRecord
from precaudit.report.document import Page
from precaudit.report.screen import render, render_blocks
from precaudit.report.sweep import module_blocks, sweep_page
from precaudit.report.text import as_text

Output = Any
"""A tensor; or, from a model that returns several, a dict of them by name."""


class LazyOutputs(Mapping[str, Tensor]):
    """Results by name, each computed when it is first read."""

    def __init__(self, makers: Mapping[str, Callable[[], Tensor]] | None = None) -> None:
        self._makers = dict(makers or {})
        self._made: dict[str, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._made:
            self._made[name] = self._makers[name]()
        return self._made[name]

    def __contains__(self, name: object) -> bool:
        return name in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)

    def __repr__(self) -> str:
        return f"<outputs of {', '.join(self) or 'no orders'}>"


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Row(RowRecord):
    """One mode of a `Sweep`."""

    output: Output = None
    orders: Mapping[str, Tensor] = field(default_factory=LazyOutputs)
    """One op only: its output under other orders of summation."""
    trace: Trace | None = None
    """A model only: the `Trace` of this mode's run."""

    def to_dict(self) -> dict[str, Any]:
        return {f.name: plain(getattr(self, f.name)) for f in fields(RowRecord)}

    def __repr__(self) -> str:
        return as_text(render(sweep_page(SweepRecord(title=self.mode, rows=(self,)))))


class _NoSuchRow(UsageError, KeyError):
    __str__ = UsageError.__str__  # KeyError's would put the message in quotes


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Sweep(SweepRecord, Reportable, Mapping[str, Row]):
    """One computation in several precision modes. `sweep["bf16"]` is a `Row`.

    `sweep` and the functions of `precaudit.audit` give one. Print it for a table, or read a row:

    >>> import torch, precaudit
    >>> _ = torch.manual_seed(0)
    >>> model, x = torch.nn.Linear(16, 4), torch.randn(8, 16)
    >>> result = precaudit.sweep(model, x, modes=["fp32", "bf16"])
    >>> list(result)
    ['fp32', 'bf16']
    >>> result["bf16"].output.dtype, result.reference.dtype
    (torch.bfloat16, torch.float64)
    >>> 1e-4 < result["bf16"].error.rel < 1e-2  # relative to the fp64 reference
    True
    """

    rows: tuple[Row, ...]
    reference: Output
    """The output in fp64."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __getitem__(self, mode: str) -> Row:
        for row in self.rows:
            if row.mode == mode:
                return row
        raise _NoSuchRow(f"there is no row {mode!r}; the rows are {', '.join(self)}")

    def __iter__(self) -> Iterator[str]:
        return (row.mode for row in self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def by_module(self) -> str:
        """A table of every module's errors in every mode.

        >>> import torch, precaudit
        >>> _ = torch.manual_seed(0)
        >>> model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.LayerNorm(16))
        >>> x = torch.randn(32, 16)
        >>> table = precaudit.sweep(model, x, modes=["fp32", "bf16"]).by_module()
        >>> print(table)  # doctest: +ELLIPSIS +NORMALIZE_WHITESPACE
        output error  fp32  bf16
        (model)       ...   ...
        0             ...   ...
        1             ...   ...
        """
        return as_text(render_blocks(module_blocks(self)))

    def to_dict(self) -> dict[str, Any]:
        """The figures, without tensors or traces.

        >>> import torch, precaudit
        >>> _ = torch.manual_seed(0)
        >>> model, x = torch.nn.Linear(16, 4), torch.randn(8, 16)
        >>> result = precaudit.sweep(model, x, modes=["fp32", "bf16"])
        >>> [(row["mode"], row["error"]["rel"] < 1e-5) for row in result.to_dict()["rows"]]
        [('fp32', True), ('bf16', False)]
        """
        rows = [row.to_dict() for row in self.rows]
        return {"title": self.title, "rows": rows, "mpmath_elements": self.mpmath_elements}

    def _page(self) -> Page:
        return sweep_page(self)

    def __repr__(self) -> str:
        return as_text(render(self._page()))

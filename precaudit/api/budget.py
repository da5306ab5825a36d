"""`Budget`: the plain record of an error budget, with a way to print it."""

from dataclasses import dataclass

from precaudit.api.reportable import Reportable
from precaudit.records.budget import BudgetRecord
from precaudit.report.budget import budget_page
from precaudit.report.document import Page
from precaudit.report.screen import render
from precaudit.report.text import as_text


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Budget(BudgetRecord, Reportable):
    """The error of one result, by module and by cause.

    `budget` gives one. Print it for a report, or read its fields:

    >>> import torch, precaudit
    >>> _ = torch.manual_seed(0)
    >>> model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.LayerNorm(16))
    >>> x = torch.randn(32, 16)
    >>> budget = precaudit.budget(model, x, mode="bf16")
    >>> 1e-3 < budget.rel < 1e-2  # the output's relative error against fp64
    True
    >>> max(budget.modules, key=budget.modules.get), max(budget.causes, key=budget.causes.get)
    ('0', 'reduced precision')
    >>> budget.top_in_fp32 < 1e-5  # the error with module "0" kept in fp32
    True
    """

    def _page(self) -> Page:
        return budget_page(self)

    def __repr__(self) -> str:
        return as_text(render(self._page()))

"""`Budget`: the plain record of an error budget, with a way to print it."""

from dataclasses import dataclass

from precaudit.api.reportable import Reportable
from precaudit.records.budget import BudgetRecord
from precaudit.report.budget import render_budget
from precaudit.report.document import Page
from precaudit.report.pages.remedies import budget_page
from precaudit.report.text import as_text


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Budget(BudgetRecord, Reportable):
    """The error of one result, by module and by cause."""

    def _page(self) -> Page:
        return budget_page(self)

    def __repr__(self) -> str:
        return as_text(render_budget(self))

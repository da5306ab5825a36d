"""`Budget`: the plain record of an error budget, with a way to print it."""

from dataclasses import dataclass

from precaudit.records.budget import BudgetRecord
from precaudit.report.budget import render_budget
from precaudit.report.text import as_text


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Budget(BudgetRecord):
    """The error of one result, by module and by cause."""

    def __repr__(self) -> str:
        return as_text(render_budget(self))

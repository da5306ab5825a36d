"""The pages of advice and of an error budget."""

from precaudit.records.advice import AdviceRecord
from precaudit.records.budget import BudgetRecord
from precaudit.report.advice import render_advice
from precaudit.report.budget import render_budget
from precaudit.report.document import Bar, Bars, Page
from precaudit.report.pages.common import from_terminal

_MODULES_SHOWN = 15


def advice_page(advice: AdviceRecord) -> Page:
    headline, *rest = render_advice(advice)
    return Page("precaudit: advice", str(headline), "good" if advice.met else "bad", [*from_terminal(rest)])


def budget_page(budget: BudgetRecord) -> Page:
    headline, *rest = render_budget(budget)
    blocks = [*from_terminal(rest)]
    if shown := budget.shares[:_MODULES_SHOWN]:
        bars = [Bar(part.module or "(no submodule)", part.share, f"{part.share:.1%}", (1,)) for part in shown]
        caption = f"{len(shown)} of {len(budget.shares):,}, the largest first."
        blocks.append(Bars("Error by module", caption, ("share of the squared error",), bars))
    return Page("precaudit: error budget", str(headline), "neutral", blocks)

"""The report of an error budget."""

from collections.abc import Iterator

from precaudit.records.budget import BudgetRecord, Share
from precaudit.report import text
from precaudit.report.document import Bar, Bars, Block, Break, Page, Paragraph, Part, Table, detail

_SHOWN = 8
_BARS_SHOWN = 15
_WORTHWHILE = 0.9
"""A module is worth keeping in fp32 if that leaves less than this much of the error."""
_LEGEND = (
    "Shares are of the squared error, which is how independent errors add up. Alone is the relative error "
    "if only that module rounded."
)


def _name(part: Share) -> str:
    name = part.module or "(the model's own forward, and the loss)"
    return f"{name} (with {text.count(part.inside, 'submodule')})" if part.inside else name


def _in_a_sentence(part: Share) -> str:
    """A bare name such as `up` or `0` would read as a word or a number."""
    return f"the module {_name(part)}" if part.module else "the model's own forward and the loss"


def headline(budget: BudgetRecord) -> str:
    subject = budget.result + (f" in {budget.mode}" if budget.mode else "")
    if not budget.shares:
        return f"No op adds error to {subject}; its relative error is {text.number(budget.rel)}."
    top = budget.shares[0]
    return (
        f"The largest share of the error of {subject}, {top.share:.0%}, comes from {_in_a_sentence(top)}. "
        f"In all, the relative error against fp64 is {text.number(budget.rel)}."
    )


def next_step(budget: BudgetRecord) -> str:
    if not budget.shares:
        return "Next: nothing to fix in this result. Name another with result=, or a format with mode=."
    top, kept = _in_a_sentence(budget.shares[0]), budget.top_in_fp32
    if kept is None:
        return f"Next: if that is too much, precaudit.trace shows which ops of {top} add it."
    advise = "precaudit.advise finds a set of modules that meets a target."
    if kept < _WORTHWHILE * budget.rel:
        return f"Next: keep {top} in fp32. A real run with that gives {text.number(kept)}. {advise}"
    return (
        f"Next: fp32 for {top} alone is not enough. A real run with that gives {text.number(kept)}. {advise}"
    )


def budget_page(budget: BudgetRecord) -> Page:
    blocks: list[Part] = [Break()]
    if budget.shares:
        blocks += _shares(budget)
    blocks += [Paragraph(f"Caution: {caveat}.", "warning") for caveat in budget.caveats]
    blocks.append(Paragraph(f"From {text.count(budget.runs, 'run')}.{text.emulated(budget.emulated)}"))
    if budget.shares:
        blocks.append(detail(_bars(budget.shares)))
    return Page("precaudit: error budget", headline(budget), "neutral", blocks, next_step(budget))


def _shares(budget: BudgetRecord) -> Iterator[Block]:
    rows = [(f"{part.share:.1%}", text.number(part.rel), _name(part)) for part in budget.shares[:_SHOWN]]
    if rest := budget.shares[_SHOWN:]:
        rows.append((f"{sum(part.share for part in rest):.1%}", "", f"{len(rest):,} more in .shares"))
    yield Table(("share", "alone", "module"), rows, (True, True, False))
    yield Paragraph(_LEGEND, "muted")
    yield Break()
    causes = ", ".join(f"{cause} {share:.0%}" for cause, share in budget.causes.items())
    yield Paragraph(f"By cause: {causes}.")
    if budget.without_top is not None:
        removed = 1 - (budget.without_top / budget.rel) ** 2
        change = f"removes {removed:.0%} of" if removed >= 0 else f"adds {-removed:.0%} to"
        yield Paragraph(
            f"Checked: making {_in_a_sentence(budget.shares[0])} exact {change} the squared error, and "
            f"leaves {text.number(budget.without_top)}."
        )


def _bars(shares: tuple[Share, ...]) -> Bars:
    shown = shares[:_BARS_SHOWN]
    bars = [Bar(part.module or "(no submodule)", part.share, f"{part.share:.1%}", (1,)) for part in shown]
    caption = f"{len(shown)} of {len(shares):,}, the largest first."
    return Bars("Error by module", caption, ("share of the squared error",), bars)

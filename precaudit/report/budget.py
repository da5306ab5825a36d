"""An error budget in the terminal."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.table import Column, Table
from rich.text import Text

from precaudit.records.budget import BudgetRecord, Share
from precaudit.report import text

_SHOWN = 8


def _name(part: Share) -> str:
    name = text.safe(part.module) or "(the model's own forward, and the loss)"
    return f"{name} (with {text.count(part.inside, 'submodule')})" if part.inside else name


def render_budget(budget: BudgetRecord) -> Iterator[RenderableType]:
    subject = text.safe(budget.result) + (f" in {budget.mode}" if budget.mode else "")
    if not budget.shares:
        yield Text(f"No op adds error to {subject}; its error is {text.number(budget.rel)}.", style="bold")
    else:
        top = budget.shares[0]
        opening = (
            f"The error of {subject} is {text.number(budget.rel)}; {top.share:.0%} comes from {_name(top)}."
        )
        yield Text(opening, style="bold")
        yield Text(
            f"By cause: {', '.join(f'{cause} {share:.0%}' for cause, share in budget.causes.items())}.\n"
        )
        yield _table(budget.shares)
        yield Text("Shares are of the squared error. Alone is the error if only that module rounded.", "dim")
        if budget.without_top is not None:
            removed = 1 - (budget.without_top / budget.rel) ** 2
            change = f"removes {removed:.0%} of" if removed >= 0 else f"adds {-removed:.0%} to"
            yield Text(
                f"\nChecked: making {_name(top)} exact {change} the squared error, and leaves "
                f"{text.number(budget.without_top)}."
            )
        if budget.top_in_fp32 is not None:
            yield Text(f"A real run with it kept in fp32 gives {text.number(budget.top_in_fp32)}.")
    for caveat in budget.caveats:
        yield Text(f"Caution: {text.safe(caveat)}.", style="yellow")
    emulated = f" Emulated on the CPU, not run on a GPU: {budget.emulated}." if budget.emulated else ""
    yield Text(f"From {text.count(budget.runs, 'run')}.{emulated}")


def _table(shares: tuple[Share, ...]) -> Table:
    figures = [Column(name, justify="right", no_wrap=True) for name in ("share", "alone")]
    table = Table(
        *figures, Column("module", overflow="fold"), box=None, pad_edge=False, header_style="underline"
    )
    for part in shares[:_SHOWN]:
        table.add_row(f"{part.share:.1%}", text.number(part.rel), Text(_name(part)))
    if rest := shares[_SHOWN:]:
        table.add_row(f"{sum(part.share for part in rest):.1%}", "", f"{len(rest):,} more in .shares")
    return table

"""One document, drawn by the terminal, Markdown and HTML."""

from html import unescape

import pytest
from markdown_it import MarkdownIt

from precaudit.report import screen, text
from precaudit.report.document import (
    Callout,
    Code,
    Detail,
    Facts,
    Heading,
    LogPlot,
    Page,
    Paragraph,
    Quote,
    Table,
    abridged,
)
from precaudit.report.html import as_html
from precaudit.report.markdown import as_markdown

RENDERERS = {
    "terminal": lambda page: text.as_text(screen.render(page)),
    "markdown": lambda page: MarkdownIt("commonmark").enable("table").render(as_markdown(page)),
    "html": as_html,
}
NAME = "[red]a[/red] <img src=x> *b* :smile: \x1b[2J"
BLOCKS = {
    "heading": Heading(NAME),
    "paragraph": Paragraph(NAME, "muted"),
    "aside": Paragraph("first", aside=NAME),
    "code": Code(NAME),
    "title": Callout(NAME, [], "bad"),
    "where": Callout("title", [], "bad", where=NAME),
    "line": Callout("title", [NAME], "bad"),
    "quote": Callout("title", [Quote([NAME], 1, 1)], "bad"),
    "name of a fact": Facts([(NAME, "said")]),
    "fact": Facts([("name", NAME)]),
    "header": Table([NAME], [["cell"]], [False]),
    "cell": Table(["header"], [[NAME]], [False]),
}


def page_of(*blocks):
    return Page("precaudit: test", "The verdict.", "good", blocks)


@pytest.mark.parametrize("form", RENDERERS)
@pytest.mark.parametrize("place", BLOCKS)
def test_text_stays_text_in_every_block(place, form):
    shown = RENDERERS[form](page_of(BLOCKS[place]))
    assert NAME.replace("\x1b", "\\x1b") in unescape(shown)
    assert form == "terminal" or "<img" not in shown


@pytest.mark.parametrize("form", RENDERERS)
def test_the_terminal_counts_the_rows_that_a_file_shows(form):
    rows = abridged([("alpha",), ("beta",), ("gamma",)], 1, lambda hidden: (f"and {hidden} more",))
    shown = RENDERERS[form](page_of(Table(["name"], rows, [False])))
    found = [said for said in ("alpha", "beta", "gamma", "and 2 more") if said in shown]
    assert found == (["alpha", "and 2 more"] if form == "terminal" else ["alpha", "beta", "gamma"])


def test_the_terminal_does_not_pay_for_detail():
    page = page_of(Detail(lambda: pytest.fail("it was made")), Paragraph("The end."))
    assert RENDERERS["terminal"](page) == "The verdict.\nThe end."


def test_a_chart_outside_detail_is_not_dropped_in_silence():
    with pytest.raises(TypeError, match="LogPlot"):
        RENDERERS["terminal"](page_of(LogPlot("title", "", [], [], [])))

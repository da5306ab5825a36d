"""What each cast or quantised tensor has lost."""

from collections.abc import Iterator, Sequence

from precaudit.records.rounded import Rounded, Standing
from precaudit.report import text
from precaudit.report.document import Break, Grid, Heading, Paragraph, Part, Table, detail

_SHOWN = 5
_LEGEND = (
    "Error is relative to the unrounded tensor. Saturated elements lay beyond the format's range, and "
    "flushed ones became zero."
)


def rounded_blocks(rounded: Sequence[Rounded]) -> Iterator[Part]:
    ranked = sorted((each for each in rounded if each.error is not None), key=lambda each: -(each.error or 0))
    # Casts to 16 bits all lose about the same, so one stands for them, unless something is quantised.
    shown = [each for each in ranked if each.is_quantised][:_SHOWN] or ranked[:1]
    if shown:
        rows = [
            (text.number(each.error), _share(each.saturated), _share(each.flushed), each.format, _label(each))
            for each in shown
        ]
        yield Heading(f"Rounded tensors that lose most ({len(shown)} of {len(ranked):,} in .rounded)")
        yield Table(
            ("error", "saturated", "flushed", "format", "tensor"), rows, (True, True, True, False, False)
        )
        yield Paragraph(_LEGEND, "muted")
    if len(ranked) > len(shown):
        yield detail(_grid(ranked))
    if unchecked := _unchecked(rounded):
        yield Break()
        yield Paragraph(unchecked)


def _grid(ranked: list[Rounded]) -> Grid:
    return Grid(
        "tensor",
        {"tensor": "path", "format": "text", "error": "error", "saturated": "error", "flushed": "error"},
        [(_label(each), each.format, each.error, each.saturated, each.flushed) for each in ranked],
        "the largest error first",
    )


def _unchecked(rounded: Sequence[Rounded]) -> str:
    names = [_label(each) for each in rounded if each.standing is Standing.UNCHECKED]
    if not names:
        return ""
    more = f" and {text.count(len(names) - 1, 'other weight')}" if len(names) > 1 else ""
    return f"What {names[0]}{more} lost before the trace was not measured: that needs a readable original."


def _label(each: Rounded) -> str:
    label = each.name or text.place(each.site)
    return f"{label} (run {each.run})" if each.run else label


def _share(share: float) -> str:
    return "0" if not share else f"{share:.1%}" if share >= 0.001 else "<0.1%"

"""A long run's windows: a table of a few, and plots of all."""

from collections.abc import Iterator, Sequence

from precaudit.diagnose.findings.wording import percent
from precaudit.records.trace import TraceRecord, Window
from precaudit.report import text
from precaudit.report.document import Detail, Heading, LogPlot, Paragraph, Part, Row, Series, Table

_ROWS = 6


def outside_windows(trace: TraceRecord) -> str | None:
    if trace.incident:
        return "the update, and every other step of the run"
    if len(trace.windows) == 1:
        return f"the steps outside the window at {_steps(trace.windows[0])}"
    return f"the steps outside the {len(trace.windows):,} windows" if trace.windows else None


def _steps(window: Window) -> str:
    return (
        f"step {window.start:,}"
        if window.stop == window.start + 1
        else f"steps {window.start:,} to {window.stop - 1:,}"
    )


def window_blocks(trace: TraceRecord) -> Iterator[Part]:
    windows = trace.windows
    if len(windows) < 2:
        return
    shown = sorted({round(i * (len(windows) - 1) / (_ROWS - 1)) for i in range(_ROWS)})
    headers = "step", "error", "updates lost", "headroom", "nearest to overflow"
    yield Heading(f"Across windows ({len(shown)} of {len(windows):,})")
    yield Table(headers, [_row(windows[i]) for i in shown], (True, True, True, True, False))
    yield Paragraph(
        "Headroom is how many times the largest value can double before its format overflows.", "muted"
    )
    yield Detail(lambda: _plots(windows))


def _row(window: Window) -> Row:
    peak = window.peaks[0] if window.peaks else None
    return (
        f"{window.start:,}",
        "" if window.error is None else text.number(window.error),
        "" if window.lost_updates is None else percent(window.lost_updates),
        f"{peak.headroom:.1f} bits" if peak else "",
        text.place(peak.site) if peak else "",
    )


def _plots(windows: Sequence[Window]) -> Iterator[LogPlot]:
    names, ticks = list(map(_steps, windows)), [f"{window.start:,}" for window in windows]
    errors = Series("error of the outputs, against fp64", [window.error or None for window in windows])
    lost = Series("share of the updates that rounding swallowed", [w.lost_updates or None for w in windows])
    if series := [one for one in (errors, lost) if any(one.values)]:
        caption = "By step. Each window's fp64 run starts afresh from the real weights. Zeros are left out."
        yield LogPlot("Error and lost updates across windows", caption, names, ticks, series)
    peaks = [window.peaks[0] if window.peaks else None for window in windows]
    if any(peaks):
        yield LogPlot(
            "Headroom to overflow across windows",
            "By step: the value that is nearest to overflow, as a share of its format's largest number. It "
            "overflows at 1. Point at the plot for its op and line.",
            [
                f"{name}: {text.place(peak.site)}" if peak else name
                for name, peak in zip(names, peaks, strict=True)
            ],
            ticks,
            [Series("share of the format's range in use", [2.0**-p.headroom if p else None for p in peaks])],
        )

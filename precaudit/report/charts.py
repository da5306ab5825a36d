"""Charts as inline SVG. Colours come from the page's style sheet, so they follow light and dark."""

import itertools
import math
import re
from collections.abc import Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from precaudit.report import text
from precaudit.report.document import Bars, Chart, Histogram, LogPlot

_WIDTH, _LEFT, _RIGHT = 1000, 62, 990
_TOP, _BOTTOM = 26, 250
_POSITIONS = 460
"""A longer sequence is drawn by the largest value of each stretch."""
_DECADES = 24
_CHARACTER = 6.6
_TICKS, _TICK_LINES, _LINE_HEIGHT = 7, 3, 14
_TICK_LINE = re.compile(r".{1,19}$|.{1,18}\.|.{1,18}[_ ]|.{1,19}")
"""What fits between two ticks: all that is left, or up to a dot, or up to a word's end, or else a piece."""


def svg(chart: Chart) -> str:
    if isinstance(chart, LogPlot):
        root = _log_plot(chart)
    else:
        root = _histogram(chart) if isinstance(chart, Histogram) else _bars(chart)
    root.attrib |= {"role": "img", "aria-label": text.safe(chart.title)}
    return ElementTree.tostring(root, encoding="unicode")


def legend(chart: Chart) -> list[tuple[str, str]]:
    """What each colour stands for, and its class in the style sheet."""
    if isinstance(chart, Bars):
        return [(part, "fault" if part == chart.alarming else f"c{i}") for i, part in enumerate(chart.parts)]
    names = [series.name for series in chart.series] if isinstance(chart, LogPlot) else list(chart.counts)
    return [(name, f"c{i}") for i, name in enumerate(names)]


def _add(parent: Element, tag: str, style: str = "", said: str = "", **attributes: float | str) -> Element:
    written = {name: x if isinstance(x, str) else f"{x:.1f}" for name, x in attributes.items()}
    element = ElementTree.SubElement(parent, tag, written | ({"class": style} if style else {}))
    element.text = text.safe(said)
    return element


def _tip(element: Element, *lines: str) -> None:
    _add(element, "title").text = "\n".join(map(text.safe, lines))


def _canvas(height: float) -> Element:
    return Element("svg", viewBox=f"0 0 {_WIDTH} {height:.0f}")


def _rule(root: Element, y: float, name: str) -> None:
    _add(root, "line", "rule", x1=_LEFT, x2=_RIGHT, y1=y, y2=y)
    _add(root, "text", "end", name, x=_LEFT - 8, y=y + 4)


class _LogAxis:
    """Whole decades, with a row of its own for zero below them and one for non-finite values above."""

    def __init__(self, values: list[float], headroom: int) -> None:
        logs = [math.log10(x) for x in values if 0 < x < math.inf]
        self.high = math.ceil(max(logs, default=0))
        self.low = max(min(math.floor(min(logs, default=0)), self.high - 1), self.high - _DECADES)
        self.any_between = bool(logs)
        self.zero, self.broken = 0 in values, not all(map(math.isfinite, values))
        self.top, self.bottom = _TOP + max(22 * self.broken, headroom), _BOTTOM - 22 * self.zero

    def y(self, value: float) -> float:
        if not 0 < value < math.inf:
            return _BOTTOM if value == 0 else _TOP
        return self._at(max(math.log10(value), self.low))

    def _at(self, exponent: float) -> float:
        return self.bottom - (exponent - self.low) / (self.high - self.low) * (self.bottom - self.top)

    def draw(self, root: Element) -> None:
        if self.any_between:
            for exponent in range(self.high, self.low - 1, -math.ceil((self.high - self.low) / 9)):
                _rule(root, self._at(exponent), f"1e{exponent}" if exponent else "1")
        if self.zero:
            _rule(root, _BOTTOM, "0")
        if self.broken:
            _rule(root, _TOP, "inf, NaN")


def _size(value: float) -> float:
    return math.inf if math.isnan(value) else value


def _log_plot(plot: LogPlot) -> Element:
    count = len(plot.labels)
    ticks = {i: _tick_lines(plot.ticks[i]) for i in range(0, count, math.ceil(count / _TICKS))}
    root = _canvas(_BOTTOM + 20 + _LINE_HEIGHT * max(map(len, ticks.values())))
    pitch = (_RIGHT - _LEFT) / count
    stride = math.ceil(count / _POSITIONS)
    stretches = [range(start, min(start + stride, count)) for start in range(0, count, stride)]

    def x(position: float) -> float:
        return _LEFT + (position + 0.5) * pitch

    largest = [
        [
            max(((_size(v), i) for i in stretch if (v := series.values[i]) is not None), default=None)
            for stretch in stretches
        ]
        for series in plot.series
    ]
    headroom = 8 + 16 * len(plot.marks) if plot.marks else 0  # so that no mark's name covers a line
    axis = _LogAxis([point[0] for points in largest for point in points if point], headroom)
    _bands(root, plot.bands, pitch)
    axis.draw(root)
    for tick, lines in ticks.items():
        _add(root, "line", "rule", x1=x(tick), x2=x(tick), y1=_BOTTOM, y2=_BOTTOM + 8)
        half = max(map(len, lines)) * _CHARACTER / 2
        centre = min(max(x(tick), half), _WIDTH - half)
        for row, line in enumerate(lines):
            _add(root, "text", "middle", line, x=centre, y=_BOTTOM + 22 + _LINE_HEIGHT * row)
    radius = 4.5 if count < 60 else 2.0  # a line's own dots are smaller, and hide no other series'
    for colour, (series, points) in reversed(list(enumerate(zip(plot.series, largest, strict=True)))):
        group = _add(root, "g", f"series c{colour}")
        drawn = [(x(point[1]), axis.y(point[0])) for point in points if point]
        if not series.dots:
            _add(group, "polyline", points=" ".join(f"{a:.1f},{b:.1f}" for a, b in drawn))
        for a, b in drawn if series.dots or count < 60 else ():
            _add(group, "circle", cx=a, cy=b, r=radius if series.dots else radius - 1.5)
    for row, (position, name) in enumerate(plot.marks):
        at, name = x(position), name if len(name) <= 64 else f"{name[:24]}…{name[-39:]}"
        side = -1 if at > _WIDTH / 2 else 1
        _add(root, "line", "mark", x1=at, x2=at, y1=_TOP, y2=_BOTTOM)
        _add(root, "text", "mark end" if side < 0 else "mark", name, x=at + 6 * side, y=_TOP + 15 + 16 * row)
    for stretch, tops in zip(stretches, zip(*largest, strict=True), strict=True):
        if shown := next((point[1] + 1 for point in tops if point), 0):
            figures = [
                f"{s.name}: {text.number(v)}" for s in plot.series if (v := s.values[shown - 1]) is not None
            ]
            left, width = _LEFT + stretch.start * pitch, len(stretch) * pitch
            area = _add(root, "rect", "hover", x=left, y=_TOP, width=width, height=_BOTTOM - _TOP)
            _tip(area, plot.labels[shown - 1], *figures)
    return root


def _tick_lines(name: str) -> list[str]:
    """A long name takes several lines. Of a very long one the end is kept, which tells modules apart."""
    lines = _TICK_LINE.findall(text.safe(name)) or [""]
    if len(lines) <= _TICK_LINES:
        return lines
    first, *others = lines[-_TICK_LINES:]
    return [f"…{first}", *others]


def _bands(root: Element, bands: Sequence[str], pitch: float) -> None:
    left, shaded = float(_LEFT), False
    for name, members in itertools.groupby(bands):
        width = len(list(members)) * pitch
        if shaded and width > 1:
            _add(root, "rect", "band", x=left, y=_TOP, width=width, height=_BOTTOM - _TOP)
        if width > len(name) * _CHARACTER:
            _add(root, "text", "middle", name, x=left + width / 2, y=_TOP - 9)
        left, shaded = left + width, not shaded


def _histogram(chart: Histogram) -> Element:
    bottom = 150
    root, pitch = _canvas(bottom + 26), (_RIGHT - _LEFT) / len(chart.bins)
    width = pitch * 0.86 / len(chart.counts)
    for share in (0, 0.5, 1):
        _rule(root, bottom - share * (bottom - 18), f"{share:.0%}")
    for i, name in enumerate(chart.bins):
        _add(root, "text", "middle", name, x=_LEFT + (i + 0.5) * pitch, y=bottom + 18)
    for colour, (name, counts) in enumerate(chart.counts.items()):
        for i, count in enumerate(counts):
            if count > 0:
                share = count / sum(map(abs, counts))
                left, height = _LEFT + (i + 0.07) * pitch + colour * width, max(share * (bottom - 18), 1)
                bar = _add(
                    root, "rect", f"c{colour}", x=left, y=bottom - height, width=width - 2, height=height
                )
                _tip(bar, f"{name}, {chart.bins[i]} ULPs: {text.count(count, 'element')}")
                if width > 30:
                    figure = f"{share:.0%}" if share >= 0.01 else "<1%"
                    _add(root, "text", "middle", figure, x=left + width / 2 - 1, y=bottom - height - 4)
    return root


def _bars(chart: Bars) -> Element:
    start, room, pitch = 330, 600, 22
    root = _canvas(len(chart.bars) * pitch + 4)
    longest = max(bar.size for bar in chart.bars) or 1.0
    for row, bar in enumerate(chart.bars):
        top, left = row * pitch + 3, float(start)
        _tip(_add(root, "text", "end name", text.tail(bar.label, 46), x=start - 8, y=top + 12), bar.label)
        for (part, colour), share in zip(legend(chart), bar.shares, strict=True):
            if (width := share * bar.size / longest * room) > 0:
                piece = _add(root, "rect", colour, x=left, y=top, width=width, height=pitch - 6)
                _tip(piece, bar.label, f"{part}: {share:.0%}")
                left += width
        _add(root, "text", "", bar.figure, x=left + 6, y=top + 12)
    return root

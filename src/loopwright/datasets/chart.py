"""Where the lines, intervals and labels of a chart go. The macro `chart` draws them as SVG."""

from __future__ import annotations

import colorsys
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

# The first colours are the easiest to tell apart. All show on a light and on a dark page.
_COLOURS = ("#3b7be8", "#d97a0b", "#1f9d63", "#db4a6b", "#9163e0", "#17a0b3", "#a08a14", "#cc55c0")
_GOLDEN_SHARE = (math.sqrt(5) - 1) / 2  # of a turn, so that no two hues ever coincide


def colour(index: int) -> str:
    """Return a colour that no other index has."""
    if index < len(_COLOURS):
        return _COLOURS[index]
    shares = colorsys.hls_to_rgb(index * _GOLDEN_SHARE % 1, 0.42 + index % 3 * 0.08, 0.55)
    return "#" + "".join(f"{round(share * 255):02x}" for share in shares)


def percent_tick(share: float) -> str:
    return f"{100 * share:.4g}%"


def spending_tick(unit: str | None, amount: float) -> str:
    digits = f"{amount:,.9f}".rstrip("0").rstrip(".")
    return f"${digits}" if unit == "cost" else digits


class Point(NamedTuple):
    x: float
    y: float
    interval: tuple[float, float] | None = None
    hint: str = ""  # shown under the pointer
    label: str = ""
    is_marked: bool = False


class Axis:
    """A range that is widened to round numbers."""

    def __init__(
        self, values: Sequence[float], show: Callable[[float], str], *, whole: bool = False
    ) -> None:
        finite = list(filter(math.isfinite, values))
        low, high = min(finite), max(finite)
        rough = (high - low or abs(high) or 1) / (10 if whole else 5)
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * each for each in (1, 2, 5, 10) if power * each >= rough * 0.999)
        step = max(step, 1) if whole else step
        first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
        first -= first == last
        self.low, self.high = (low, high) if whole else (first * step, last * step)
        ticks = (count * step for count in range(first, last + 1))
        self.ticks = {tick: show(tick) for tick in ticks if self.low <= tick <= self.high}

    def place(self, value: float, start: float, end: float) -> float:
        share = min(max((value - self.low) / (self.high - self.low), 0), 1)
        return round(start + share * (end - start), 1)


class Series(NamedTuple):
    """Points that a line joins. With a `name` it is in the legend.

    `style` is `"dotted"`, `"faint"`, `"scatter"` (with no line) or nothing.
    """

    points: Sequence[Point]
    axis: Axis
    colour: str
    name: str = ""
    style: str = ""


class Dot(NamedTuple):
    x: float
    y: float
    radius: int
    hint: str
    is_marked: bool
    label: str
    label_y: float


class Drawing(NamedTuple):
    """A series in the picture's own units. `band` goes round its intervals."""

    colour: str
    style: str
    band: str
    line: str
    dots: list[Dot]


class Chart:
    """The first series' axis stands on the left, and any other on the right."""

    width = 520
    height = 300
    left = 48
    right = 478
    top = 14
    bottom = 258

    def __init__(
        self, title: str, x: Axis, x_title: str, series: Sequence[Series], note: str = ""
    ) -> None:
        self.title = title
        self.x_title = x_title
        self.series = series
        self.note = note
        self._x = x
        first = series[0].axis
        other = next((each.axis for each in series if each.axis is not first), None)
        self.left_ticks = self._ticks(first, self.bottom, self.top)
        self.right_ticks = self._ticks(other, self.bottom, self.top) if other else []
        self.bottom_ticks = self._ticks(x, self.left, self.right)
        # Earlier series are drawn in front, but a line behind every lone dot, which it would hide.
        front_first = sorted(series, key=lambda each: len(each.points) > 1)
        self.drawings = [self._drawing(each) for each in reversed(front_first)]

    @staticmethod
    def _ticks(axis: Axis, start: float, end: float) -> list[tuple[float, str]]:
        return [(axis.place(tick, start, end), text) for tick, text in axis.ticks.items()]

    def _drawing(self, series: Series) -> Drawing:
        def at(point: Point, value: float) -> tuple[float, float]:
            across = self._x.place(point.x, self.left, self.right)
            return across, series.axis.place(value, self.bottom, self.top)

        points = series.points
        lows = [at(point, point.interval[0]) for point in points if point.interval]
        highs = [at(point, point.interval[1]) for point in points if point.interval]
        dots = []
        labelled = -math.inf  # where the latest label is, so that the next does not cover it
        for point in points:
            x, y = at(point, point.y)
            radius = 6 if point.is_marked else 4 if len(points) <= 30 else 2
            label = point.label if x - labelled > 14 else ""
            labelled = x if label else labelled
            label_y = y + (20 if y < 30 else -11)
            dots.append(Dot(x, y, radius, point.hint, point.is_marked, label, label_y))
        line = _path([(dot.x, dot.y) for dot in dots])
        return Drawing(series.colour, series.style, _path(lows + highs[::-1]), line, dots)


def _path(places: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x},{y}" for x, y in places)

"""The part of a report that shows the call tree on a timeline."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from ...core.values.result import Result
from ...core.values.text import shorten
from ...core.values.traits import Shape
from ...core.values.usage import NOTHING_SPENT
from ..formatting import format_cost, format_count, format_duration, pretty_text
from ..status import REPLIED, ending
from .markup import Html, tag

_LONG_WAIT = 30  # seconds
_GROUP = 100  # children to a fold
_OPEN_ROWS = 60  # rows that show before anything is clicked
_MOST_ROWS = 20_000  # beyond these, only calls that went wrong get one
_MOST_TEXT = 4_000_000  # characters of outputs, shared among the rows


def _interval(call: Result[Any]) -> tuple[float, float]:
    return call.started, call.started + call.time_taken


class _Scale:
    """Maps a moment to a share of the width. Long waits for a person are drawn shorter."""

    def __init__(self, calls: Sequence[Result[Any]]) -> None:
        times = sorted({moment for call in calls for moment in _interval(call)})
        asks = [_interval(call) for call in calls if call.shape is Shape.QUESTION]
        resumed = {start for start, _ in asks} if calls[0].run_id else set()  # a resume asks again
        self._waits = [
            (start, end)
            for start, end in pairwise(times)
            if end - start > _LONG_WAIT and (end in resumed or any(a <= start < b for a, b in asks))
        ]
        self._start, self.seconds = times[0], times[-1] - times[0]
        self.waited = sum(end - start for start, end in self._waits)
        working = max(self.seconds - self.waited, 1e-6)
        self._kept = min(working / 4 / self.waited, 1) if self.waited else 1
        self._width = working + self.waited * self._kept

    def share(self, moment: float) -> float:
        waited = sum(min(end, moment) - start for start, end in self._waits if start < moment)
        return (moment - self._start - waited * (1 - self._kept)) / self._width


class Timeline:
    """The call tree as nested `details`, which a browser lays out only when they are opened."""

    def __init__(self, root: Result[Any]) -> None:
        calls = [call for _, call in root.walk()]
        self._root = root
        self._scale = _Scale(calls)
        self._excerpt = max(min(_MOST_TEXT // len(calls), 20_000), 200)
        self._open_rows, self._rows = _OPEN_ROWS, 0

    def section(self) -> Html:
        scale = [tag("span", "0"), tag("span", format_duration(self._scale.seconds))]
        note = (
            f"Waiting for answers took {format_duration(self._scale.waited)}, and is drawn shorter."
        )
        head = tag(
            "div.row.head",
            tag("span", "step"),
            tag("span.scale", scale),
            tag("span.n", "time"),
            tag("span.n", "cost"),
        )
        return tag(
            "section.card.timeline",
            tag("h2", "Timeline"),
            head,
            self._call(self._root, 0),
            tag("p.note", note) if self._scale.waited else None,
        )

    def _call(self, call: Result[Any], depth: int) -> Html:
        self._rows += 1
        status, reason = ending(call) if call.error or not call.completed else ("finished", "")
        reason = reason or (str(call.stopped) if call.stopped not in (None, REPLIED) else "")
        rows = len(call.steps) if len(call.steps) <= _GROUP else len(call.steps) // _GROUP
        shows_output = not call.steps or call.shape in (Shape.MODEL, Shape.TOOL)
        opened = depth == 0 or (not shows_output and rows <= self._open_rows)
        self._open_rows -= rows if opened else 0
        name = [tag("i", call.label, " ") if call.label else "", call.name]
        style = status if status != "finished" else "llm" if call.shape is Shape.MODEL else "flow"
        style = "step" if style == "flow" and not call.steps else style
        output = shorten(pretty_text(call.output), self._excerpt) if shows_output else ""
        return tag(
            "details",
            self._row(name, [call], style),
            tag("div.text.said", shorten(reason, self._excerpt)) if reason else None,
            self._children(call.steps, depth + 1),
            tag("div.text.said.output", output or "No output.") if shows_output else None,
            open=opened,
            style=f"--depth:{depth}",
        )

    def _children(self, steps: Sequence[Result[Any]], depth: int) -> Iterator[Html]:
        if len(steps) <= _GROUP:
            shown = 0
            for step in steps:
                if self._rows < _MOST_ROWS or (step.error and self._rows < _MOST_ROWS * 1.5):
                    shown += 1
                    yield self._call(step, depth)
            if shown < len(steps):
                yield tag(
                    "div.said", f"{format_count(len(steps) - shown, 'step')} left out for size"
                )
            return
        self._open_rows = 0
        size = _GROUP if len(steps) <= _GROUP**2 else _GROUP**2
        for start in range(0, len(steps), size):
            group = steps[start : start + size]
            failed = sum(step.error is not None for step in group)
            name = f"steps {start + 1:,} to {start + len(group):,}"
            name += f", {failed:,} failed" if failed else ""
            row = self._row([tag("i", name)], group, "failed" if failed else "flow")
            yield tag("details", row, self._children(group, depth + 1), style=f"--depth:{depth}")

    def _row(self, name: list[str], calls: Sequence[Result[Any]], style: str) -> Html:
        start = min(call.started for call in calls)
        took = max(call.started + call.time_taken for call in calls) - start
        usage = sum((call.usage for call in calls), NOTHING_SPENT)
        left, right = self._scale.share(start), self._scale.share(start + took)
        place = f"left:{left:.2%};width:{right - left:.2%}"
        return tag(
            f"summary.row.{style}",
            tag("span.name", name),
            tag("span.track", tag("b", style=place)),
            tag("span.n", format_duration(took)),
            tag("span.n", "" if usage.cost == 0 else format_cost(usage.cost)),
        )

"""The part of a report that shows the call tree on a timeline."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from ...core.values.result import Result
from ...core.values.text import shorten
from ...core.values.traits import Shape
from ...core.values.usage import NOTHING_SPENT
from ..formatting import format_cost, format_duration, pretty_text
from ..status import REPLIED, ending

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
        self._start = times[0]
        self.seconds = times[-1] - times[0]
        self.waited = sum(end - start for start, end in self._waits)
        working = max(self.seconds - self.waited, 1e-6)
        self._kept = min(working / 4 / self.waited, 1) if self.waited else 1
        self._width = working + self.waited * self._kept

    def share(self, moment: float) -> float:
        waited = sum(min(end, moment) - start for start, end in self._waits if start < moment)
        return (moment - self._start - waited * (1 - self._kept)) / self._width


@dataclass(slots=True)
class TimelineRow:
    """A call, or a group of a hundred. `left` and `width` place its bar, as shares of the whole."""

    label: str
    name: str
    style: str
    left: float
    width: float
    time: str
    cost: str
    call: Result[Any] | None = None
    path: str = ""
    reason: str = ""
    output: str | None = None
    is_open: bool = False
    children: list[TimelineRow] = field(default_factory=list)
    left_out: int = 0  # of its steps, for size


class Timeline:
    """The call tree as rows that open. A browser lays one out only when it is opened."""

    def __init__(self, root: Result[Any]) -> None:
        calls = [call for _, call in root.walk()]
        self._scale = _Scale(calls)
        self._open_rows = _OPEN_ROWS
        self._rows = 0
        self.excerpt = max(min(_MOST_TEXT // len(calls), 20_000), 200)
        self.seconds = self._scale.seconds
        self.waited = self._scale.waited
        self.root = self._call(root, root.name, is_root=True)

    def _call(self, call: Result[Any], path: str, *, is_root: bool = False) -> TimelineRow:
        self._rows += 1
        status, reason = ending(call) if call.error or not call.completed else ("finished", "")
        if not reason and call.stopped not in (None, REPLIED):
            reason = str(call.stopped)
        row = self._row(call.label, call.name, [call], _style(call, status))
        row.call = call
        row.path = path
        row.reason = shorten(reason, self.excerpt)
        if not call.steps or call.shape in (Shape.MODEL, Shape.TOOL):
            row.output = shorten(pretty_text(call.output), self.excerpt)
        shown = len(call.steps) if len(call.steps) <= _GROUP else len(call.steps) // _GROUP
        row.is_open = is_root or (row.output is None and shown <= self._open_rows)
        if row.is_open:
            self._open_rows -= shown
        self._add_children(row, path, call.steps)
        return row

    def _add_children(self, row: TimelineRow, path: str, steps: Sequence[Result[Any]]) -> None:
        if len(steps) <= _GROUP:
            for step in steps:
                if self._rows < _MOST_ROWS or (step.error and self._rows < _MOST_ROWS * 1.5):
                    own_path = "/".join(filter(None, [path, step.label, step.name]))
                    row.children.append(self._call(step, own_path))
            row.left_out = len(steps) - len(row.children)
            return
        self._open_rows = 0
        size = _GROUP if len(steps) <= _GROUP**2 else _GROUP**2
        for start in range(0, len(steps), size):
            group = steps[start : start + size]
            label = f"steps {start + 1:,} to {start + len(group):,}"
            if failed := sum(step.error is not None for step in group):
                label += f", {failed:,} failed"
            row.children.append(self._row(label, "", group, "failed" if failed else "flow"))
            self._add_children(row.children[-1], path, group)

    def _row(self, label: str, name: str, calls: Sequence[Result[Any]], style: str) -> TimelineRow:
        start = min(call.started for call in calls)
        end = max(call.started + call.time_taken for call in calls)
        usage = sum((call.usage for call in calls), NOTHING_SPENT)
        left = self._scale.share(start)
        width = self._scale.share(end) - left
        cost = "" if usage.cost == 0 else format_cost(usage.cost)
        return TimelineRow(label, name, style, left, width, format_duration(end - start), cost)


def _style(call: Result[Any], status: str) -> str:
    if status != "finished":
        return status
    if call.shape is Shape.MODEL:
        return "llm"
    return "flow" if call.steps else "step"

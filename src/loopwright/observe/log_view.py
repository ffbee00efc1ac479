"""Progress as plain lines, for a log or a pipe."""

from __future__ import annotations

from collections.abc import Iterator
from time import monotonic

from ..core.kernel.failure import mark_of
from ..core.values.events import (
    CallFinished,
    CallStarted,
    CycleFinished,
    Event,
    QuestionAsked,
    Retrying,
)
from ..core.values.span import Role
from ..core.values.traits import Shape
from ..core.values.verdict import Review
from .formatting import (
    changed_lines,
    format_count,
    format_duration,
    format_error,
    format_retry,
    format_score,
    format_usage,
    one_line,
)
from .status import ending
from .tracker import TrackedCall

_BURST, _PER_SECOND = 200, 5  # lines, so that a fast endless cycle cannot fill a disk
_MAP_INTERVAL = 2.0  # seconds


class LogView:
    """Turns events into log lines, at a limited rate."""

    def __init__(self) -> None:
        self._allowance = float(_BURST)
        self._checked = self._map_reported = monotonic()
        self._left_out = 0

    def lines_for(self, event: Event, call: TrackedCall) -> Iterator[str]:
        if isinstance(event, CallStarted):
            if call.parent is None:
                yield f"{one_line(event.path)}: started"
            yield from self._task(call.parent)  # which this call may have shown to be a loop
            yield from self._task(call)
        if not isinstance(event, CallFinished | CycleFinished | Retrying | QuestionAsked):
            return
        parent = call.parent
        now = monotonic()
        if isinstance(event, CallFinished) and parent is None:
            yield from self._skipped()
            yield from _checks(event)
        elif call.in_map and not _is_problem(event):
            if parent and parent.shape is Shape.MAP and now > self._map_reported + _MAP_INTERVAL:
                self._map_reported = now
                yield _items(parent)
        elif self._allowed(now):
            yield from self._skipped()
            yield f"{one_line(event.path)}: {one_line(_news(event, call), 300)}"
            yield from _checks(event)
            if isinstance(event, CycleFinished):
                yield from (f"  | {line}" for line in changed_lines(event.changes, 20))

    def _task(self, call: TrackedCall | None) -> Iterator[str]:
        if call is None or call.in_map or call.has_shown_task or not (task := call.task):
            return
        call.has_shown_task = True
        if self._allowed(monotonic()):
            yield f"{one_line(call.start.path)}: task: {task}"

    def _allowed(self, now: float) -> bool:
        self._allowance = min(self._allowance + (now - self._checked) * _PER_SECOND, _BURST)
        self._checked = now
        if self._allowance < 1:
            self._left_out += 1
            return False
        self._allowance -= 1
        return True

    def _skipped(self) -> Iterator[str]:
        if left_out := self._left_out:
            self._left_out = 0
            yield f"({format_count(left_out, 'line')} left out)"


def last_line(event: CallFinished) -> str:
    """Return why a run stopped, with its time and cost."""
    status, reason = ending(event.result, event.error)
    why = f": {one_line(reason, 500)}" if reason else ""
    verb = {"incomplete": "is incomplete", "unfinished": "stopped"}.get(status, status)
    return f"{one_line(event.name)} {verb}{why} ({_figures(event)})"


def _checks(event: Event) -> Iterator[str]:
    """Yield the result of each criterion, once: where the review was made, or a panel joined it."""
    result = event.result if isinstance(event, CallFinished) else None
    if result is None or not isinstance(result.output, Review):
        return
    if result.source is None and result.role is not Role.HELPER:
        for check in result.output.checks:
            word = "pass" if check.passed else "fail"
            yield f"{one_line(event.path)}: {word}: {one_line(check.name)}"


def _is_problem(event: Event) -> bool:
    if isinstance(event, CallFinished):
        return event.error is not None
    return not isinstance(event, CycleFinished)


def _figures(event: CallFinished) -> str:
    unpriced = "cost unknown" if event.usage.cost is None else ""
    return ", ".join(
        filter(None, [format_duration(event.duration), format_usage(event.usage), unpriced])
    )


def _items(call: TrackedCall) -> str:
    of = f" of {call.start.total:,}" if call.start.total else ""
    spent = f" ({spent})" if (spent := format_usage(call.usage)) else ""
    return f"{one_line(call.start.path)}: {call.finished:,}{of} items{spent}"


def _news(event: CallFinished | CycleFinished | Retrying | QuestionAsked, call: TrackedCall) -> str:
    match event:
        case CallFinished(error=Exception() as error):
            status = ending(None, error).status
            began_here = status == "failed" and mark_of(error).path == event.path
            return f"failed: {format_error(error)}" if began_here else status
        case CallFinished(result=None):
            return "paused" if call.paused else "cancelled"
        case CallFinished() if call.tool_error:
            return f"told the model: {call.tool_error}"
        case CallFinished():
            word = "replayed" if event.replayed else ending(event.result).status
            return f"{word} ({_figures(event)})" + (f": {call.judged}" if call.judged else "")
        case CycleFinished():
            of = f" of {call.start.total:,}" if call.start.total else ""
            score = "" if event.score is None else f", score {format_score(event.score)}"
            spent = f" ({spent} so far)" if (spent := format_usage(call.usage)) else ""
            writer = call.author
            return f"cycle {event.number:,}{of}{score}{spent}{writer and f', by {writer}'}"
        case Retrying():
            return format_retry(event)
        case QuestionAsked():
            return f"asks: {event.question.text}"

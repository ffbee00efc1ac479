"""Printing a stored run's events as they come, for `show --follow`."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING

import anyio

from ..core.values import events
from ..observe.formatting import (
    escape_controls,
    format_duration,
    format_error,
    format_retry,
    format_score,
    format_usage,
    one_line,
)
from .streams import print_result

if TYPE_CHECKING:
    from ..stores import SQLStore

_POLL_SECONDS = 0.25


async def print_events(store: SQLStore, run_id: str, *, as_json: bool) -> None:
    """Print a line for each event until the run ends, or waits for a person."""
    replies: dict[int, str] = {}  # the unfinished line of each call that streams
    async for event in _across_sleeps(store, run_id):
        if as_json:
            print_result(event.to_json())
            continue
        for line in _lines(event, replies):
            print_result(f"{one_line(event.path)}: {line}")


async def _across_sleeps(store: SQLStore, run_id: str) -> AsyncIterator[events.Event]:
    """Follow a run, and again whenever it wakes: `store.follow` ends at every pause."""
    position = 0
    while True:
        # Asked first, or a run could wake and end between the last event and the question.
        goes_on = await _goes_on_by_itself(store, run_id)
        async for event in store.follow(run_id, after=position):
            position = event.position
            yield event
        if not goes_on:
            return
        await anyio.sleep(_POLL_SECONDS)


async def _goes_on_by_itself(store: SQLStore, run_id: str) -> bool:
    info = await store.run(run_id)
    if info.status in ("pending", "running"):
        return True
    if info.due is None:
        return False
    # A run is also due when its question expires, but until then it waits for a person.
    return not await store.questions(run_id=run_id)


def _lines(event: events.Event, replies: dict[int, str]) -> Iterator[str]:
    """Yield a reply by whole lines, each behind a bar, so that no text can pass for an event."""
    text = replies.pop(event.call_id, "")
    if isinstance(event, events.TextDelta):
        *lines, replies[event.call_id] = (text + event.text).split("\n")
        yield from (f"| {escape_controls(line)}" for line in lines)
        return
    if text:
        yield f"| {escape_controls(text)}"
    if said := _describe(event):
        yield said


def _describe(event: events.Event) -> str:
    match event:
        case events.CallStarted():
            return "started"
        case events.CallFinished(error=Exception() as error):
            return one_line(format_error(error), 500)
        case events.CallFinished(result=None):
            return "stopped"
        case events.CallFinished():
            notes = filter(None, [format_duration(event.duration), format_usage(event.usage)])
            return f"finished ({', '.join(notes)})"
        case events.CycleFinished():
            score = "" if event.score is None else f", score {format_score(event.score)}"
            return f"cycle {event.number}{score}: {one_line(event.draft)}"
        case events.ToolCalled():
            return f"calls {one_line(event.call.name)} {one_line(event.call.args)}"
        case events.ToolReturned():
            return f"{one_line(event.call.name)} gave {one_line(event.text)}"
        case events.Retrying():
            return one_line(format_retry(event), 500)
        case events.QuestionAsked():
            return f"asks {one_line(event.question.text)} (id {event.question.id})"
        case events.Emitted():
            return f"emits {one_line(event.data)}"
    return ""

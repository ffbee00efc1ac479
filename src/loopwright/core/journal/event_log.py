"""Keeping a run's events in its store, for followers in any process.

A write of their own would double the cost of a step, so events wait for the journal's next batch,
and those of quick steps share one row. A kill therefore loses the events of the last few steps
that were recorded. A resume goes over those steps again, so it stores the replayed events that the
store lacks, and no others.
"""

from __future__ import annotations

import time
from typing import Any

from ..kernel.call import CURRENT, Call
from ..values.events import (
    CallFinished,
    CallStarted,
    CycleFinished,
    Event,
    QuestionAsked,
    ReasoningDelta,
    TextDelta,
    ToolCalled,
    ToolReturned,
)
from ..values.usage import NOTHING_SPENT, spent_since
from .format.entries import ROOT, dump, load, usage_to_json
from .format.events import StoredEvent, fields_to_json, finished_to_json, started_to_json
from .journal import Journal
from .notices import fields_of, notice_key
from .record import CallRecord, record_of

SHARING = 0.1  # seconds for which the starts and ends of calls wait for others to share a row
_LOOK_BACK = 2000  # events; far more than a kill can lose
_NEWEST = 2**62
_DELTAS = (TextDelta.type, ReasoningDelta.type)
# The events that a replay sends again, and what tells one from the others of its call.
_MARKS: dict[str, Any] = {
    CallStarted.type: lambda _: None,
    CallFinished.type: lambda values: "ending" in values or "error" in values,
    CycleFinished.type: lambda values: values["number"],
    ToolCalled.type: lambda values: values["call"][2],
    ToolReturned.type: lambda values: values["call"][2],
    QuestionAsked.type: lambda values: values["question"]["id"],
}


class _Open:
    """A call that has started and not finished."""

    __slots__ = ("key", "parent", "record", "unsaid")
    key: str
    parent: _Open | None
    record: CallRecord
    unsaid: CallStarted | None  # a replayed start, which is stored only if the call does more


class EventLog:
    """The `Channel` of a stored run, and the source of its `BatchWriter`'s notices of events."""

    is_full = False
    keeps_text = True  # a reply that did not stream is stored whole

    def __init__(self, journal: Journal, root: Call) -> None:
        self._journal = journal
        self._root = root
        self._writer = journal.writer
        self._open: dict[int, _Open] = {}
        self._waiting: list[StoredEvent] = []
        self._position = 0  # of the last event that has gone to the writer
        self._due = 0.0  # from when a batch takes the waiting events along, by `perf_counter`
        self._spent = NOTHING_SPENT  # as of that event
        self._stored: _Stored | None = None  # if an earlier owner may have lost some

    @property
    def wants_text(self) -> bool:
        return self._writer.is_followed

    async def open(self, *, is_new: bool) -> None:
        """Find out where the events of earlier owners end."""
        if is_new:
            self._due = time.perf_counter() + SHARING
            return
        self._stored = stored = _Stored()
        journal = self._journal
        before = _NEWEST
        while row := await journal.store.find(journal.run_id, notice_key("events", before)):
            last = fields_of(row.key)[1]
            body = load(journal.run_id, row.key, row.body)
            self._position = self._position or last
            stored.add(body["events"])
            before = last - len(body["events"])
            if body.get("is_whole") and last == self._position:
                self._stored = None
                return
            stored.since = body["at"] if before else None
            if self._position - before >= _LOOK_BACK:
                return

    def put(self, event: Event) -> None:
        if type(event) is CallStarted:
            self._start(event)
        elif (call := self._open.get(event.call_id)) is None:
            return
        elif type(event) is CallFinished:
            del self._open[event.call_id]
            if not event.replayed or self._stored is not None:
                self._add(call, event, finished_to_json(event, with_output=call.key == ROOT))
        elif event.replayed and self._stored is None:
            return
        elif (values := fields_to_json(event)) is not None:
            # No event can be emptied later, so it leaves out what a guard is about to check.
            if type(event) is CycleFinished and call.record.call.starts_rounds_with_guard:
                values["feedback" if "feedback" in values else "draft"] = None
            self._add(call, event, values)
            if event.type not in _MARKS:  # no replay would bring it back
                self._due = 0.0

    async def room(self) -> None:
        pass

    def _start(self, event: CallStarted) -> None:
        record = record_of(CURRENT.get())
        if record is None or record.call.id != event.call_id:
            return
        call = _Open()
        call.key = record.key
        if (journal := record.journal) is not self._journal:  # of a run inside this one
            if journal.store.identity != self._journal.store.identity:
                return  # what it says belongs in its own store alone
            call.key = f"{journal.run_id} {record.key}"
        call.parent = self._open.get(event.parent_id or 0)
        call.record = record
        call.unsaid = event
        self._open[event.call_id] = call
        if not event.replayed:
            self._say_started(call)

    def _say_started(self, call: _Open) -> None:
        event = call.unsaid
        parent = call.parent
        assert event is not None
        call.unsaid = None
        if parent is not None and parent.unsaid is not None:
            self._say_started(parent)
        values = started_to_json(event, None if parent is None else parent.key)
        self._append([event.type, event.path, call.key, values], event.replayed)

    def _add(self, call: _Open, event: Event, values: Any) -> None:
        stored = [event.type, event.path, call.key, values]
        if event.replayed and not (self._stored and self._stored.lacks(stored, call.record)):
            return
        if call.unsaid is not None:
            self._say_started(call)
        if event.type in _DELTAS and self._waiting and self._waiting[-1][:3] == stored[:3]:
            self._waiting[-1][3]["text"] += values["text"]
        else:
            self._append(stored, event.replayed)

    def _append(self, stored: StoredEvent, is_replayed: bool) -> None:
        if is_replayed:
            stored.append(True)
        self._waiting.append(stored)
        if self._writer.is_followed:
            self._writer.write_soon()

    def hurry(self) -> None:
        self._due = 0.0

    def take(self, *, at_once: bool, is_last: bool = False) -> tuple[str, str] | None:
        """Return the notice of the events that wait, if it is time for one."""
        # Spending goes with the entry that records it, so that a killed run's cost is whole.
        spent = self._root.result.usage
        is_due = self._waiting and (at_once or time.perf_counter() >= self._due)
        if not is_due and (spent is self._spent or not (self._waiting or self._position)):
            return None
        self._spent = spent
        journal, events, self._waiting = self._journal, self._waiting, []
        self._due = time.perf_counter() + SHARING
        self._position += len(events)
        if journal.redactions.rewrite is not None:
            events = journal.redactions.hide(events)
        body: dict[str, Any] = {"at": time.time(), "events": events}
        # A resume that was cut short may not have come to the events that were lost.
        if is_last and (self._stored is None or not journal.unreached_of(ROOT)):
            body["is_whole"] = True
        # A replay has yet to count some of what earlier owners spent.
        if journal.recorded is not NOTHING_SPENT:
            spent = journal.recorded + spent_since(journal.counted, spent)
        figures = None if spent is NOTHING_SPENT else usage_to_json(spent)
        return notice_key("events", self._position, figures), dump(body)


class _Stored:
    """The latest events in the store: all of those that came after the time `since`."""

    def __init__(self) -> None:
        self.since: float | None = None  # if there are older ones
        self._marks: set[tuple[str, str, object]] = set()
        self._caught_up: set[str] = set()  # the calls whose replay has come to these events

    def add(self, events: list[StoredEvent]) -> None:
        for kind, _, key, values, *_ in events:
            if kind in _MARKS:
                self._marks.add((kind, key, _MARKS[kind](values)))

    def lacks(self, event: StoredEvent, record: CallRecord) -> bool:
        """Say whether a replayed event was lost."""
        kind, _, key, values = event
        if kind not in _MARKS:
            return False
        if (kind, key, _MARKS[kind](values)) in self._marks:
            self._caught_up.add(key)
            return False
        if self.since is None or (entry := record.entry) is None:
            return True
        if kind == CallFinished.type:
            return bool(entry["at"] + entry.get("took", 0) > self.since)
        return entry["at"] > self.since or key in self._caught_up

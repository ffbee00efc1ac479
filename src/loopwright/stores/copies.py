"""Emptying the events and the questions of calls whose entries have lost a guard's unchecked text.

No replay reads those copies, so they go in the transaction that empties the entries. What stays is
that each thing happened: positions, names, times, usage, who answered, and a yes or a no.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from ..core.journal.answers import emptied_offer
from ..core.journal.format.entries import ROOT, Entry, dump
from ..core.journal.format.events import StoredEvent
from ..core.journal.unchecked import emptied, keys_above
from .database import Connection
from .encoding import checksum

_PAGE = 16  # rows of events; most guards look back over only a few


def empty_copies(db: Connection, run: int, body: str) -> None:
    """File the notice `emptied`, whose body is from `UncheckedText.copies`."""
    db.drop_old_copies()
    with suppress(json.JSONDecodeError):  # a store's own `append` has made the bodies unreadable
        if copies := json.loads(body):
            _empty_events(db, run, set(copies["calls"]), copies["since"])
            for question_id in copies["questions"]:
                _empty_question(db, run, question_id)
                _empty_answer(db, run, f"?{question_id}")


def _empty_events(db: Connection, run: int, calls: set[str], since: float) -> None:
    above = {ROOT, *(key for call in calls for key in keys_above(call))}
    sql = "UPDATE loopwright_events SET body = ?, checksum = ? WHERE run = ? AND position = ?"
    for position, old in _latest_events(db, run):
        row = json.loads(old)
        if row["at"] < since:
            return
        for event in row["events"]:
            if event[2] in calls:
                _empty_event(event)
            elif event[2] in above and "error" in event[3]:  # which a step's failure has reached
                event[3]["error"] = _BLANKS["error"](event[3]["error"])
        if (body := dump(row)) != old:
            db.execute(sql, (body, checksum(position, body), run, position))


def _latest_events(db: Connection, run: int) -> Iterator[tuple[int, str]]:
    """Yield the positions and the bodies of a run's rows of events, the newest first."""
    sql = (
        "SELECT position, body FROM loopwright_events WHERE run = ? AND position < ? "
        "ORDER BY position DESC LIMIT ?"
    )
    before = 2**62
    while rows := db.execute(sql, (run, before, _PAGE)).fetchall():
        yield from rows
        before = rows[-1][0]


def _empty_event(event: StoredEvent) -> None:
    if isinstance(values := event[3], dict):  # a start is a list of names
        for name in values.keys() & _BLANKS.keys():
            values[name] = _BLANKS[name](values[name])


def _empty_question(db: Connection, run: int, key: str) -> None:
    where = "WHERE run = ? AND id = ?"
    found = db.execute(f"SELECT body, answer FROM loopwright_questions {where}", (run, key))
    for old, answer in found.fetchall():
        body = dump(_emptied_question(json.loads(old)))
        answer = answer and dump(emptied_offer(json.loads(answer)))
        sql = f"UPDATE loopwright_questions SET body = ?, checksum = ?, answer = ? {where}"
        db.execute(sql, (body, checksum(key, body), answer, run, key))


def _empty_answer(db: Connection, run: int, key: str) -> None:
    where = f"WHERE run = ? AND {db.same_key}"
    for (old,) in db.execute(f"SELECT body FROM loopwright_entries {where}", (run, key)).fetchall():
        body = dump(emptied_offer(json.loads(old)))
        sql = f"UPDATE loopwright_entries SET body = ?, checksum = ? {where}"
        db.execute(sql, (body, checksum(key, body), run, key))


def _emptied_question(question: Entry) -> Entry:
    kept = {name: value for name, value in question.items() if name not in ("refusal", "schemas")}
    data = question["data"] | {"args": {}} if question["form"] == "ToolCall" else None
    return kept | {"text": "(withheld by a guardrail)", "data": data}


_BLANKS: dict[str, Callable[[Any], Any]] = {
    "text": lambda _: "",
    "call": lambda call: [call[0], {}, call[2]],
    "error": lambda error: error and emptied({"error": error})["error"],
    "ending": emptied,
    "question": _emptied_question,
    **dict.fromkeys(("output", "data", "draft", "feedback", "changes"), lambda _: None),
}

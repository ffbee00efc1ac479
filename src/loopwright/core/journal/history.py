"""The stored form of a loop's records and of its state.

A run's outcome holds its loop's records if they are short, or if an evaluation asks for them. The
journal's entries give less: they hold a draft as a change to the one before, or
only as a preview, and only the flow's code could put it together again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from ..kernel.call import Call
from ..values.changes import changes_from_json, changes_to_json
from ..values.errors import StoreError
from ..values.history import CycleRecord, LoopState
from ..values.result import Result
from ..values.text import room_after, to_plain, to_text
from ..values.usage import NOTHING_SPENT, spent_since
from .format.entries import (
    Entry,
    stopped_from_json,
    stopped_to_json,
    usage_of,
    usage_to_json,
)
from .record import record_of

STATE_VERSION = 1
_LONGEST_HISTORY = 50_000  # characters; a reader rebuilds a longer one from the steps

Convert = Callable[[Any], Any]


def _as_it_is(value: Any) -> Any:
    return value


def records_to_json(records: list[CycleRecord], encode: Convert = to_plain) -> list[Entry]:
    """Return the stored form of records. Each has the usage of all up to and including itself."""
    entries = []
    spent = NOTHING_SPENT
    for record in records:
        if record.usage is not NOTHING_SPENT:
            spent += record.usage
        said = [encode(record.draft), encode(record.feedback)]
        score = None if record.score is None else to_plain(float(record.score))
        done = None if record.interrupted else record.done
        entry: Entry = {"values": [record.number, *said, score, done, record.duration]}
        if spent is not NOTHING_SPENT:
            entry["usage"] = usage_to_json(spent)
        if record.rejected:
            entry["rejected"] = True
        if record.sent:
            entry["sent"] = list(map(encode, record.sent))
        if record.approval is not None:
            entry["approval"] = stopped_to_json(record.approval)
        if record.amended:
            entry["amended"] = list(map(encode, record.amended))
        if record.changes is not None:
            entry["changes"] = changes_to_json(record.changes)
        if record.start is not None:
            [entry["start"]] = records_to_json([record.start], encode)
        entries.append(entry)
    return entries


def records_from_json(entries: list[Entry], decode: Convert = _as_it_is) -> list[CycleRecord]:
    records = []
    spent = NOTHING_SPENT
    for entry in entries:
        number, draft, feedback, score, done, duration = entry["values"]
        record = CycleRecord(
            number,
            decode(draft),
            decode(feedback),
            score=None if score is None else float(score),
            done=bool(done),
            usage=spent_since(spent, usage_of(entry)),
            duration=duration,
            interrupted=done is None,
            rejected=entry.get("rejected", False),
            sent=tuple(map(decode, entry.get("sent", ()))),
            approval=stopped_from_json(entry["approval"]) if "approval" in entry else None,
            changes=changes_from_json(entry.get("changes")),
            amended=tuple(map(decode, entry.get("amended", ()))),
        )
        if "start" in entry:
            [record.start] = records_from_json([entry["start"]], decode)
        records.append(record)
        spent = usage_of(entry)
    return records


def state_to_json(state: LoopState, encode: Convert = to_plain) -> Entry:
    """Return all that a loop needs to go on. `encode` stores its task, drafts and messages."""
    return {
        "version": STATE_VERSION,
        "task": encode(state.task),
        "number": state.number,
        "cycles": records_to_json(state.records, encode),
        "sent": list(map(encode, state.sent)),
        "judged": state.is_judged,
        "notes": to_plain(state.notes),
    }


def state_from_json(entry: Entry, decode: Convert = _as_it_is) -> LoopState:
    if entry["version"] > STATE_VERSION:
        raise StoreError(
            f"A loop's state has version {entry['version']}, and this release reads versions up "
            f"to {STATE_VERSION}. Upgrade loopwright."
        )
    return LoopState(
        task=decode(entry["task"]),
        number=entry["number"],
        records=records_from_json(entry["cycles"], decode),
        sent=tuple(map(decode, entry["sent"])),
        is_judged=entry["judged"],
        notes=dict(entry["notes"]),
    )


def began_in_an_old_format(call: Call) -> bool:
    """Say whether the call is part of a run that a release up to 0.2.0 began."""
    if (record := record_of(call)) is None:
        return False
    header = record.journal.header
    return bool((header.get("first_format") or header["format"]) < 3)


def short_history_to_json(result: Result[Any]) -> Entry:
    """Return an outcome's field, unless the history is so large that it is not worth a copy."""
    # The steps cannot give a cycle's files, so a history that has them is always worth it.
    if result.changes is None and not _are_short(result.history):
        return {}
    cycles = records_to_json(list(result.history))
    return {"history": {"returns": result.returns, "cycles": cycles}} if cycles else {}


def _are_short(records: Iterable[CycleRecord]) -> bool:
    room = _LONGEST_HISTORY
    for record in records:
        if room_after(record.draft, room) < 0:  # so that a long one is not written out in vain
            return False
        room -= len(to_text(record.draft)) + len(to_text(record.feedback))
    return room >= 0


def history_to_json(result: Result[Any]) -> Entry:
    """Return an outcome's field. What was spent outside the loop counts in its first cycle."""
    if not result.history:
        return {}
    loop = result
    while inner := [step for step in loop.steps if step.span.cycles is loop.span.cycles]:
        loop = inner[-1]
    first, *rest = result.history
    first = replace(first, usage=first.usage + spent_since(loop.usage, result.usage))
    return {"history": {"returns": loop.span.returns, "cycles": records_to_json([first, *rest])}}


def restore_history(result: Result[Any], entry: Entry, decode: Convert = _as_it_is) -> None:
    """Give a result the history in an outcome, if that has one. `decode` is for the drafts."""
    if "history" not in entry:
        return
    records = records_from_json(entry["history"]["cycles"])
    for record in records:
        record.draft = decode(record.draft)
        record.amended = tuple(map(decode, record.amended))
    result.span.keep_history(records, entry["history"]["returns"])

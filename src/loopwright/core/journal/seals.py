"""Deleting unchecked text from a journal, once the checks have had their say.

A resume needs every reply beneath a guard while the guard is at work. Afterwards it needs only what
came of them. A *seal* records that: the checked value, the conversations and the usage. The entries
of the withheld steps are emptied in the same write, and a replay skips those steps.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from copy import deepcopy
from typing import Any

from ..kernel.once import is_in_series
from ..layers.memory.checkpoint import LoopConversations
from ..layers.withholding import WITHHELD
from ..values.approval import Deny
from ..values.assignment import is_same
from ..values.snapshot import fingerprint
from ..values.span import UNPLANNED
from ..values.text import to_plain
from ..values.usage import spent_since
from .format.codec import Unstorable
from .format.entries import (
    HEADER,
    Entry,
    dump,
    ending_to_json,
    load,
    restore_ending,
    usage_of,
    usage_to_json,
)
from .format.untyped import UntypedSeries
from .reader import each_page
from .record import CallRecord
from .store import Row

# Listed is what stays of an entry, so that a new field cannot leak.
_SAYS_NOTHING = (
    *("state", "name", "kind", "at", "took", "shape", "role", "label", "outer", "model", "calls"),
    *("withheld", "usage", "budgets", "once", "revision", "completed", "rejected", "cycles"),
    "score",
)
_MAY_QUOTE = ("StoppedByFinish", "StoppedByError", "StoppedByPermission")
SEAL = "#seal-"


def message_hash(header: Entry, value: Any) -> str:
    """Return what stands for a run's message, in its JSON form, once that has been replaced."""
    return fingerprint([header["nonce"], value])


async def sealed(
    record: CallRecord, work: Callable[[], Awaitable[Any]], notes: list[Entry], *, is_input: bool
) -> Any:
    """Return what `work` gives, from its seal if it has one. See `FlowContext.seal`.

    `notes` are those of the loops round it, in which a skipped `Escalate` has kept its level.
    """
    call, journal = record.call, record.journal
    key = f"{record.key}{SEAL}{'input' if is_input else 'output'}"
    conversations = LoopConversations(call)
    check = record.given_hash
    if (entry := await journal.find(key)) is not None:
        journal.advance_revision(entry)
        if entry["check"] == check:
            for own, changes in zip(notes, entry.get("notes", ()), strict=False):
                own.update(changes)
            return await _replay(record, entry, conversations)
        journal.raise_if_binding(call, entry, "it was given another message")

    given, usage, first = call.given, call.result.usage, len(call.result.steps)
    notes_before = deepcopy(notes)
    value = await work()
    if is_input and is_same(value, given):  # so all that is stored has passed as it is
        return value
    is_unfinished = not call.result.completed and value is not None  # a resume may go on with it
    if is_unfinished or record.has_ended or WITHHELD.of(call):  # the guard above will seal it
        return value
    try:
        seal = {"check": check, "value": UntypedSeries().encode(value)}
        seal["said"] = conversations.to_json()
        dump(seal)
    except (Unstorable, TypeError, ValueError):
        return value
    steps = [step.span for step in call.result.steps[first:] if step.span.place[2] != UNPLANNED]
    rows = await _rows_of(record, [f"{record.key}/{record.segment_at(span)}" for span in steps])
    if seal["said"] is None or any(_is_still_needed(record, row.body) for row in rows):
        return value

    seal["spent"] = usage_to_json(spent_since(usage, call.result.usage))
    seal["ending"] = ending_to_json(call.result) if call.has_ending else None
    if notes != notes_before:
        seal["notes"] = to_plain(list(map(_changes, notes_before, notes)))
    journal.note(key, seal)
    for row in rows:
        journal.note(row.key, _emptied(load(journal.run_id, row.key, row.body)))
    record.forget_outputs()
    if is_input and record.parent is None and "screens" in journal.header:
        _replace_message(record, value)
    return value


def _changes(before: Entry, after: Entry) -> Entry:
    return {name: value for name, value in after.items() if value != before.get(name)}


async def _replay(record: CallRecord, entry: Entry, conversations: LoopConversations) -> Any:
    call, journal = record.call, record.journal
    try:
        value = UntypedSeries().decode(entry["value"])
    except Unstorable as problem:
        journal.fail(journal.replay_error(call, str(problem)))
    if (restore := conversations.restoring(entry["said"])) is not None:  # unless it was erased
        await restore()
    record.count(usage_of(entry, "spent"))
    if entry["ending"] is not None:
        restore_ending(call.result, entry["ending"])
        call.has_ending = True
    return value


async def _rows_of(record: CallRecord, steps: list[str]) -> list[Row]:
    """Return the entries of these steps and of all beneath them, but not the markers."""
    journal = record.journal
    await journal.writer.flush()
    own = await journal.store.find(journal.run_id, record.key)
    beneath = tuple(f"{step}{mark}" for step in steps for mark in "/:")
    found: list[Row] = []

    def take(rows: list[Row]) -> None:
        for row in rows:
            if (row.key in steps or row.key.startswith(beneath)) and "#" not in row.key:
                found.append(row)

    if own is not None:
        await each_page(journal.store, journal.run_id, take, after=own.position)
    return found


def _is_still_needed(record: CallRecord, body: str) -> bool:
    """Say whether an entry holds files, a failure to retry, or a start that attempts share."""
    if '"claim":' in body and is_in_series(record.call):
        return True
    return body.startswith('{"state":"collected"') or '"refusal":[' in body or '"edit":{' in body


def _emptied(entry: Entry) -> Entry:
    kept = {name: value for name, value in entry.items() if name in _SAYS_NOTHING}
    if "check" in entry:  # which marks an effect; a hash of a short secret would give it away
        kept["check"] = ""
    if "error" in entry:
        kept["error"] = {"classes": entry["error"]["classes"], "text": ""}
    if "stopped" in entry and entry["stopped"]["type"] not in _MAY_QUOTE:
        kept["stopped"] = entry["stopped"]
    return kept


def _replace_message(record: CallRecord, checked: Any) -> None:
    header = record.journal.header
    header["screens"] = message_hash(header, header["message"]["value"])
    header["message"] = {"value": None if isinstance(checked, Deny) else to_plain(checked)}
    record.journal.note(HEADER, header)

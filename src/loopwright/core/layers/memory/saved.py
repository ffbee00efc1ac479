"""A memory as one JSON text.

It is an object with `version` (1) and `conversations`, which are lists of messages by agent name.
A *writer* is a hash of one call of a stored run and an agent's name. These fields are optional:

    entries    by agent name, [id, time, run id] for each message. Another length is ignored
    marks      by writer, [hash, id] for each message that it has added. 0.2.0's third is ignored
    ended      by writer that has finished: the run's `revision` with a hash of its last turn, and
               whether it compacted
    receipts   the first release's form of those two: the number of messages, their hash, the
               `revision` with a hash of the last reply, and whether it compacted
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from heapq import merge
from typing import Any

from ...values.conversation import check_conversation, checked_message
from ...values.errors import ConfigError
from ...values.messages import message_from_json, message_to_json
from ...values.snapshot import fingerprint
from .legacy import read_legacy_receipts
from .log import Change, Contents, LogEntry, Mark, Messages, Receipt

FORMAT = 1


def contents_to_json(contents: Contents) -> str:
    conversations = contents.conversations
    # Only a call of a stored run can come back, so other writers' marks would serve nobody.
    writers = {entry.writer for each in conversations.values() for entry in each if entry.run_id}
    writers |= contents.receipts.keys()
    optional = {
        "entries": {
            agent: [[entry.id, entry.at, entry.run_id] for entry in entries]
            for agent, entries in conversations.items()
        },
        "marks": {writer: marks for writer, marks in contents.marks.items() if writer in writers},
        "ended": {
            writer: [receipt.outcome, receipt.compacted]
            for writer, receipt in contents.receipts.items()
        },
        "receipts": contents.legacy_receipts,
    }
    messages = conversations_to_json({agent: contents.messages(agent) for agent in conversations})
    data = {"version": FORMAT, "conversations": messages}
    return json.dumps(data | {name: value for name, value in optional.items() if value})


def changes_from_json(text: str | bytes, *, strict: bool = True) -> list[Change]:
    """Return a log with the contents that any release saved, or raise `ConfigError`.

    What a store already holds is not read strictly, so that it can always be shown and cleared.
    """
    try:
        data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        if not isinstance(data, dict) or "version" not in data:
            raise ValueError('it is no JSON object with a "version"')
        if not isinstance(data["version"], int | float):
            raise TypeError('its "version" is no number')
        if data["version"] == FORMAT:
            return _changes(data, strict)
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError) as e:
        cause = e if isinstance(e, ConfigError) else f"{type(e).__name__}: {e}"
        raise ConfigError(
            f"This is not a saved Memory ({str(cause).rstrip('.')}). Pass the text that "
            "memory.to_json() returned. To bring in other messages, use memory.extend."
        ) from None
    raise ConfigError(
        f"This Memory has format {data['version']!r}, and this release reads format {FORMAT}. "
        "Upgrade loopwright."
    )


def _changes(data: dict[str, Any], strict: bool) -> list[Change]:
    marks = {writer: marks_from_json(each) for writer, each in data.get("marks", {}).items()}
    writers = {mark.id: (writer, mark.digest) for writer, each in marks.items() for mark in each}
    conversations = [_entries(data, agent, strict) for agent in data["conversations"]]
    changes: list[Change] = []
    for entry in merge(*conversations, key=lambda entry: entry.at or 0):
        writer, digest = writers.get(entry.id, ("", ""))
        changes.append(entry._replace(writer=writer, digest=digest))
    changes += read_legacy_receipts(data)
    for writer, (outcome, compacted) in data.get("ended", {}).items():
        changes.append(Receipt(writer, marks.get(writer, []), outcome, compacted))
    return changes


def _entries(data: dict[str, Any], agent: str, strict: bool) -> list[LogEntry]:
    items = data["conversations"][agent]
    where = f"the conversation of {agent!r}"
    if not isinstance(items, list):
        raise TypeError(f"{where} is no list")
    if strict:
        messages = [checked_message(m, f"Message {n} of {where}") for n, m in enumerate(items)]
        check_conversation(messages, where)
    else:
        messages = list(map(message_from_json, items))
    details = data.get("entries", {}).get(agent, [])
    if len(details) != len(messages):  # there are none, or someone has edited the messages
        ids = (fingerprint([agent, n, m.role, m.text])[:16] for n, m in enumerate(messages))
        details = [(each, None, None) for each in ids]
    entries = []
    for message, (entry_id, at, run_id) in zip(messages, details, strict=True):
        if at is not None:
            datetime.fromtimestamp(at, UTC)  # refuse a bad time now, rather than in a transcript
        entries.append(LogEntry(str(entry_id), at, agent, message, run_id))
    return entries


def marks_from_json(data: Any) -> list[Mark]:
    return [Mark(digest, entry_id) for digest, entry_id, *_ in data]


def conversations_to_json(conversations: Mapping[str, Messages]) -> dict[str, Any]:
    return {name: list(map(message_to_json, each)) for name, each in conversations.items()}


def conversations_from_json(data: Mapping[str, Any]) -> dict[str, Messages]:
    return {name: tuple(map(message_from_json, each)) for name, each in data.items()}

"""What a run tells its store for other processes to find: events, questions, its memory.

A notice is written by `append`, as an entry is, so it is fenced and committed with the work that
it reports, and passes through a store's own `append`. No replay needs one. All that a store may
index is in the key, which is `#` and a JSON list. All that was said is in the body.

| key | body | says |
|---|---|---|
| `["events", last, spent]` | the events | these are the run's events up to position `last` |
| `["asked", id, expires]` | the question | it waits, unless an answer has been handed in |
| `["reopened", id, expires]` | the question | it waits, and any answer was refused |
| `["started", id]` | the question | an effect's outcome is unknown, if the run's owner dies |
| `["ended", id]` | | that effect has its outcome |
| `["closed", id, state]` | | it is `taken`, `expired` or `withdrawn` |
| `["waiting", ids]` | | the run has paused, and waits for no other questions |
| `["inside", id]` | | the run is a step of this one |
| `["memory", id]` | | the run was given this memory |
| `["emptied", n]` | its copies | this write overwrites unchecked text, and they must go too |
"""

from __future__ import annotations

import json
from typing import Any

from .format.entries import Entry, dump

_parse = json.JSONDecoder().raw_decode


def notice_key(kind: str, *fields: object) -> str:
    return f"#{dump([kind, *fields])}"


def notices_of(header: Entry) -> list[tuple[str, str]]:
    """Return what goes with a header that is written for another process to resume."""
    kinds = [kind for kind in ("memory", "inside") if header.get(kind)]
    return [(notice_key(kind, header[kind]), "{}") for kind in kinds]


def is_notice(key: str) -> bool:
    return key.startswith("#[")


def fields_of(key: str) -> list[Any]:
    """Return a notice's kind, followed by its fields."""
    fields: list[Any] = _parse(key, 1)[0]
    return fields

"""Filling format 3's tables from the journals that earlier releases wrote.

The migration leaves each old run with `indexed = 0`. Whoever first needs those tables works through
them in batches, and sets it to 2. A kill loses only the batch under way.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..core.journal.format.entries import HEADER, OUTCOME, Entry, dump, usage_of, usage_to_json
from ..core.journal.format.errors import error_from_json
from ..core.journal.questions import listing_of_unknown
from ..core.values.errors import OutcomeUnknown
from ..core.values.usage import NOTHING_SPENT
from .database import Connection, Database
from .encoding import checksum
from .memories import link_memory
from .pool import Pool

_BATCH = 200  # runs
_UNINDEXED = "SELECT number, status, updated FROM loopwright_runs WHERE indexed = 0 ORDER BY number"


async def index_old_runs(pool: Pool) -> None:
    while await pool.select(f"{_UNINDEXED} LIMIT 1"):
        await pool.write(lambda db: index_batch(db, pool.database))


def index_batch(db: Connection, database: Database) -> bool:
    """Index some old runs, and say whether there were any."""
    runs = db.execute(f"{_UNINDEXED} LIMIT {_BATCH} {{lock}}").fetchall()
    for number, status, updated in runs:
        if memory_id := _entry(db, database, number, HEADER).get("memory"):
            link_memory(db, number, memory_id)
        outcome = _entry(db, database, number, OUTCOME)
        for listing in _questions(outcome, status):
            key = listing["id"]
            body = dump(listing)
            if _entry(db, database, number, f"?{key}").get("state") == "asked":
                db.execute(
                    "INSERT INTO loopwright_questions (run, id, state, body, checksum, asked) "
                    "VALUES (?, ?, 'open', ?, ?, ?) ON CONFLICT DO NOTHING",
                    (number, key, body, checksum(key, body), updated),
                )
        db.execute(
            "UPDATE loopwright_runs SET indexed = 2, spent = coalesce(spent, ?) WHERE number = ?",
            (spent_by(db, database, number, status), number),
        )
    return bool(runs)


def spent_by(db: Connection, database: Database, number: int, status: str) -> str | None:
    """Return the `spent` of a run that has not been indexed."""
    outcome = _entry(db, database, number, OUTCOME)
    usage = usage_of(outcome)
    if not outcome or status not in ("finished", "paused", "failed"):  # it may have gone on since
        sql = "SELECT body FROM loopwright_entries WHERE run = ? AND key NOT IN (?, ?)"
        entries = (_parsed(body) for (body,) in db.execute(sql, (number, HEADER, OUTCOME)))
        usage = sum((usage_of(each) for each in entries if "check" in each), NOTHING_SPENT)
    return None if usage == NOTHING_SPENT else dump(usage_to_json(usage))


def _questions(outcome: Entry, status: str) -> Iterator[Entry]:
    if status == "paused":
        yield from (question | {"kind": "question"} for question in outcome.get("questions", ()))
    elif status == "failed" and "error" in outcome:
        error = error_from_json(outcome["error"])
        if isinstance(error, OutcomeUnknown):
            yield listing_of_unknown(error, {})


def _entry(db: Connection, database: Database, number: int, key: str) -> Entry:
    sql = f"SELECT body FROM loopwright_entries WHERE run = ? AND {database.same_key}"
    return next((_parsed(body) for (body,) in db.execute(sql, (number, key)).fetchall()), {})


def _parsed(body: Any) -> Entry:
    with suppress(ValueError, TypeError):  # one damaged run must not hide the others
        return dict(json.loads(body))
    return {}

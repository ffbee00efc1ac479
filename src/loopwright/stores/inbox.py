"""Messages that any process sends to a run, and that its owner takes in order."""

from __future__ import annotations

import os
from typing import Any

from ..core.layers.inbox import MOST_UNREAD
from ..core.values.errors import ConfigError, InboxFullError, RunFinishedError
from .database import Connection
from .encoding import check_ascii, checksum, escape, verified
from .pool import Pool
from .runs import LockedRun, Runs, SQLLease, aborted, lock, lock_own

LARGEST_MESSAGE = 10_000_000  # characters of JSON

_UNREAD = (
    "SELECT position, body, checksum FROM loopwright_runs JOIN loopwright_inbox ON run = number "
    "WHERE id = ? AND position > taken AND position > ? ORDER BY position"
)


class Inboxes:
    """The table `loopwright_inbox`, and a run's `sent` and `taken`.

    Sending and releasing both lock the run's row. So a message either is refused or can be read
    once the run has finished, however it races with the run's end.
    """

    def __init__(self, pool: Pool, runs: Runs) -> None:
        self._pool = pool
        self._runs = runs

    async def post(self, run_id: str, body: str) -> int:
        name = escape(run_id)
        token = os.urandom(8).hex()
        tried_at = 0
        if len(body) > LARGEST_MESSAGE:
            raise ConfigError(
                f"A message to a run takes at most {LARGEST_MESSAGE:,} characters of JSON, and "
                f"this one has {len(body):,}. Keep it elsewhere and send a reference."
            )
        check_ascii("The message", body)

        def work(db: Connection) -> int:
            nonlocal tried_at
            if (run := lock(db, name)) is None:
                raise self._runs.unknown(run_id)
            number = run.info.position
            sql = "SELECT 1 FROM loopwright_inbox WHERE run = ? AND position = ? AND token = ?"
            if tried_at and db.execute(sql, (number, tried_at, token)).fetchall():
                return tried_at
            _refuse_unless_open(run)
            tried_at = run.signals.sent + 1
            db.execute(
                "INSERT INTO loopwright_inbox (run, position, token, body, checksum) "
                "VALUES (?, ?, ?, ?, ?)",
                (number, tried_at, token, body, checksum(tried_at, body)),
            )
            db.execute("UPDATE loopwright_runs SET sent = ? WHERE number = ?", (tried_at, number))
            return tried_at

        return await self._pool.write(work)

    async def read(self, run_id: str, after: int) -> list[tuple[int, str]]:
        return _messages(run_id, await self._pool.select(_UNREAD, escape(run_id), after))

    async def acknowledge(self, claim: SQLLease, through: int) -> None:
        def work(db: Connection) -> None:
            run = lock_own(db, claim)
            taken = max(run.taken, min(through, run.signals.sent))
            sql = "UPDATE loopwright_runs SET taken = ? WHERE number = ?"
            db.execute(sql, (taken, run.info.position))
            # The journal has them now, and empties those that a guard does not pass. The rows stay
            # for their tokens.
            sql = "UPDATE loopwright_inbox SET body = '' WHERE run = ? AND position BETWEEN ? AND ?"
            db.execute(sql, (run.info.position, run.taken + 1, taken))

        await self._pool.write(work)


def _refuse_unless_open(run: LockedRun) -> None:
    run_id = run.info.run_id
    if run.info.status == "aborted":
        raise aborted(run_id)
    if run.info.status == "finished":
        raise RunFinishedError(
            f"Run {run_id!r} has finished, so the message was not sent. Start a new run with it."
        )
    if run.signals.sent - run.taken >= MOST_UNREAD:
        raise InboxFullError(
            f"Run {run_id!r} has {MOST_UNREAD} unread messages, so this one was not sent. "
            "Wait until the run has taken some, or resume it if it is not running."
        )


def _messages(run_id: str, rows: list[Any]) -> list[tuple[int, str]]:
    return [(row[0], verified(f"A message to run {run_id!r}", *row)) for row in rows]

"""The entries of the runs' journals."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ..core.journal.format.entries import HEADER, OUTCOME, ROOT, dump, load
from ..core.journal.notices import fields_of, is_notice, notice_key
from ..core.journal.store import Row, Signals
from ..core.values.changes import Displaced, add_displaced
from ..core.values.errors import OwnershipError
from .database import Connection
from .encoding import check_ascii, checksum, damaged, escape, is_intact, unescape, verified
from .notices import Notices
from .owner import Owner
from .pool import Job, Pool
from .runs import SQLLease, ended, lock

_OF_RUN = "run = (SELECT number FROM loopwright_runs WHERE id = ?)"
_SELECT = f"SELECT position, key, body, checksum FROM loopwright_entries WHERE {_OF_RUN}"
_STARTED_FROM = f"{ROOT}:memory-1"  # the conversations that a run's outermost call was given
_new = tuple.__new__  # `Row(...)` takes twice as long
_NO_NOTICES = Notices([], [])
_SCAN = 2000  # runs in one query, so that other work gets its turn


class Entries:
    """The table `loopwright_entries`."""

    def __init__(self, pool: Pool, lease: float) -> None:
        self._pool = pool
        self._database = pool.database
        self._lease = lease

    def append(self, claim: SQLLease, entries: Sequence[tuple[str, str]]) -> Job[bool]:
        """Begin to write entries. The job's value says whether the run has been aborted."""
        database = self._database
        fence = claim.fence
        lease = self._lease
        latest: dict[str, str] = {}
        given: dict[str, str] = {}  # the notices
        for key, body in entries:
            check_ascii("The journal entry {!r}", key, body)
            (given if key[:1] == "#" and is_notice(key) else latest)[key] = body
        notices = Notices.of(given.items()) if given else _NO_NOTICES

        def work(db: Connection) -> bool:
            if (state := database.append(db, fence, lease, latest, notices.events)) is None:
                Owner.parse(claim.holder).retire()
                raise ended(claim)
            notices.file_others(db, fence[0])
            if claim.signals[0] != state[1:]:
                claim.signals[0] = Signals(*state[1:])
            return state[0] == "aborted"

        def shortcut(db: Connection) -> bool | None:
            written = database.append_if_usual(db, fence, lease, entries[0], claim.signals[0])
            return False if written else None

        return self._pool.submit(
            work,
            transaction=database.appends_in_transaction or bool(notices.others),
            shortcut=shortcut if len(entries) == 1 and latest else None,
        )

    async def amend(self, run_id: str, key: str, old: str, new: str) -> None:
        check_ascii("The journal entry {!r}", key, new)
        sql = (
            "UPDATE loopwright_entries SET body = ?, checksum = ? "
            f"WHERE run = ? AND {self._database.same_key} AND body = ?"
        )

        def work(db: Connection) -> None:
            if (run := lock(db, escape(run_id))) and run.info.status != "aborted":
                db.execute(sql, (new, checksum(key, new), run.info.position, key, old))

        await self._pool.write(work)

    async def read(self, run_id: str, after: int, limit: int) -> list[Row]:
        sql = f"{_SELECT} AND position > ? ORDER BY position LIMIT ?"
        rows = await self._pool.select(sql, escape(run_id), after, limit)
        return _checked(run_id, rows)

    async def find(self, run_id: str, key: str) -> Row | None:
        if is_notice(key):
            return await self._find_events(run_id, fields_of(key)[1])
        sql = f"{_SELECT} AND {self._database.same_key}"
        rows = await self._pool.select(sql, escape(run_id), key)
        return _checked(run_id, rows)[0] if rows else None

    async def _find_events(self, run_id: str, through: int) -> Row | None:
        sql = (
            f"SELECT position, body, checksum FROM loopwright_events WHERE {_OF_RUN} "
            "AND position <= ? ORDER BY position DESC LIMIT 1"
        )
        for last, body, stored in await self._pool.select(sql, escape(run_id), through):
            text = verified(f"An event of run {run_id!r}", last, body, stored)
            return Row(0, notice_key("events", last), text)
        return None

    async def runs_given(self, memory_id: str) -> list[str]:
        """Return the ids of the runs whose header names this memory. It reads every header."""
        field = dump({"memory": memory_id})[1:-1]
        sql = (
            "SELECT id, body FROM loopwright_runs JOIN loopwright_entries ON run = number "
            f"WHERE {self._database.same_key} AND number > ? AND number <= ? "
            "AND replace(body, ?, '') <> body"
        )
        [(last,)] = await self._pool.select("SELECT coalesce(max(number), 0) FROM loopwright_runs")
        found = []
        for start in range(0, last, _SCAN):
            for name, body in await self._pool.select(sql, HEADER, start, start + _SCAN, field):
                if load(run_id := unescape(name), HEADER, body).get("memory") == memory_id:
                    found.append(run_id)
        return found

    async def clear_copy(self, run_id: str, agent: str | None) -> None:
        """Take one conversation, or all, out of the copy that a run of format 1 started from."""
        where = f"WHERE {_OF_RUN} AND {self._database.same_key}"
        values = escape(run_id), _STARTED_FROM

        def work(db: Connection) -> None:
            for (body,) in db.execute(
                f"SELECT body FROM loopwright_entries {where} {{lock}}", values
            ).fetchall():
                entry = load(run_id, _STARTED_FROM, body)
                copies = entry.get("conversations", {})
                kept = {name: copy for name, copy in copies.items() if agent not in (None, name)}
                if kept != copies:
                    body = dump(entry | {"conversations": kept})
                    sql = f"UPDATE loopwright_entries SET body = ?, checksum = ? {where}"
                    db.execute(sql, (body, checksum(_STARTED_FROM, body), *values))

        await self._pool.write(work)

    async def note_displaced(self, run_id: str, displaced: Displaced) -> None:
        """Add to the `changes` that an aborted run reports. A live owner does so itself."""
        where = f"WHERE run = ? AND {self._database.same_key}"

        def work(db: Connection) -> None:
            run = lock(db, escape(run_id))
            if run is None or run.info.status != "aborted":
                return
            run.refuse_if_owned()
            for key in (HEADER, OUTCOME):
                values = run.info.position, key
                found = db.execute(f"SELECT body FROM loopwright_entries {where}", values)
                for (body,) in found.fetchall():
                    entry = load(run_id, key, body)
                    add_displaced(entry, displaced)
                    body = dump(entry)
                    sql = f"UPDATE loopwright_entries SET body = ?, checksum = ? {where}"
                    db.execute(sql, (body, checksum(key, body), *values))

        with suppress(OwnershipError):
            await self._pool.write(work)


def _checked(run_id: str, rows: list[Any]) -> list[Row]:
    for _, key, body, stored in rows:
        if not is_intact(key, body, stored):
            raise damaged(f"The entry {key!r} of run {run_id!r}")
    return [_new(Row, row[:3]) for row in rows]
